"""What the endpoints share: the model, its engine, and the way from a request's fields to the engine's requests."""

import asyncio
import dataclasses
import os
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from zoo.api.model import Model
from zoo.arguments import whole_number
from zoo.engine.request import Request
from zoo.engine.settings import Settings, split_options
from zoo.errors import CapacityError, InputError
from zoo.inputs.prompt import Prompt, build_prompt
from zoo.inputs.row_fields import with_system
from zoo.serving.body import Body
from zoo.serving.errors import RequestError
from zoo.serving.logprobs import MOST_ALTERNATIVES, Spelling
from zoo.serving.media import GuardedProcessor
from zoo.serving.stepper import Result, Stepper

MOST_REPLIES, MOST_STOPS, LONGEST_STOP = 128, 16, 256
_REALS = ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty")


class Service:
    """`options` are those of `generate`, and stand wherever a request says nothing."""

    def __init__(
        self,
        model: Model,
        name: str,
        *,
        slots: int | None = None,
        queue: int = 256,
        system: str | None = None,
        media_root: str | os.PathLike[str] | None = None,
        allow_urls: bool = False,
        **options: Any,
    ) -> None:
        if model.tokenizer is None:
            raise InputError("serving needs a tokenizer, and this model has none")
        if media_root is not None and not os.path.isdir(media_root):
            raise InputError(f"the media folder {media_root} does not exist")
        self.model, self.name, self.system, self.options = model, name, system, options
        self.created, self.tokenizer, self.spelling = int(time.time()), model.tokenizer, Spelling(model.tokenizer)
        self.engine = model.engine(slots=slots, speculate=options.get("speculate"))
        if self.engine.runner.spans_processes:
            raise InputError('a server runs on one host; load the model with mesh="local"')
        self.stepper = Stepper(self.engine, self.engine.slots + whole_number("queue", queue, 0))
        self._turn = asyncio.Lock()
        root = None if media_root is None else Path(media_root).resolve()
        self.processor = GuardedProcessor(**vars(model.processor), media_root=root, allow_urls=allow_urls)
        # A mistake in the options would otherwise be every client's error.
        rendering, settings = split_options(self.engine.defaults, options)
        self.processor.check_options(rendering)
        self.engine.request_for(build_prompt([0], None), settings, watched=False)
        self.processor.prepare(with_system("" if self.processor.takes("audio") else "?", None, system), rendering)

    def check_name(self, name: str | None) -> None:
        if name is not None and name != self.name:
            message = f"this server has the model {self.name!r}, and not {name[:100]!r}"
            raise RequestError(message, "model", status=404, code="model_not_found")

    async def between_steps(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """One at a time, so that running replies take a step after each, however many clients wait."""
        async with self._turn:
            return await self.stepper.run(function, *arguments)

    def requests_for(self, prompts: Sequence[Prompt], settings: Settings) -> list[Request]:
        if settings.logprobs:
            # Each number of alternatives would be another program, which every running reply would wait for.
            settings = dataclasses.replace(settings, logprobs=max(settings.logprobs, MOST_ALTERNATIVES))
        requests = self.engine.requests_for(prompts, settings, watched=False)
        for request in requests:
            # It would share a batch with others, and running out of memory would end them too.
            if not self.engine.room.holds(len(request.prompt) + request.budget, request.pixels):
                raise CapacityError(
                    f"{len(request.prompt)} tokens and a reply of up to {request.budget} do not fit the device's "
                    "memory; lower max_tokens, or send a shorter prompt or smaller pictures"
                )
            # Pictures take a while to digest, and this is not the thread that feeds the device.
            assert len(request.contents)
        return requests


def sampling_options(body: Body) -> dict[str, Any]:
    """Those that chat completions and completions share, under our names."""
    body.only(frequency_penalty=0, logit_bias={}, min_tokens=0)
    body.drop(stop="")
    options: dict[str, Any] = {name: body.take(name, float) for name in _REALS}
    options |= {
        "top_k": 0 if (top_k := body.take("top_k", int)) == -1 else top_k,
        "ignore_eos": body.take("ignore_eos", bool),
    }
    # OpenAI's seeds have a sign.
    options["seed"] = (seed := body.count("seed", -(2**63), 2**64 - 1)) and seed % 2**64
    options["stop"] = stops = [stop] if isinstance(stop := body.take("stop", str, list), str) else stop
    # They are looked for after every token, while all other replies wait.
    if len(stops or ()) > MOST_STOPS or any(len(str(stop)) > LONGEST_STOP for stop in stops or ()):
        raise body.error("stop", f"may have at most {MOST_STOPS} strings of {LONGEST_STOP} characters")
    return given(options)


def given(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
