"""The one engine. Replies, streams, batches, conversations, scores and jobs are all its clients."""

import collections
import contextlib
import threading
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from zoo.arguments import whole_number
from zoo.compiling import watch_compiling
from zoo.engine import scoring
from zoo.engine.loop import trace_hook
from zoo.engine.prefixes import Prefixes
from zoo.engine.recording import Recording
from zoo.engine.reply import Reply, Stream
from zoo.engine.request import Gang, Request, random_keys
from zoo.engine.room import Room, most_slots
from zoo.engine.runner import Runner
from zoo.engine.scheduler import Scheduler
from zoo.engine.settings import History, Settings, prompt_options, split_options
from zoo.engine.transcript import Piece
from zoo.errors import InputError
from zoo.inputs.buckets import power_of_two
from zoo.inputs.cells import from_cell, is_table
from zoo.inputs.processor import Processor
from zoo.inputs.prompt import Prompt
from zoo.memory.plan import MemoryPlan
from zoo.models.explicit import with_auto_axes

# What the store holds for an engine that lasts, and for one batch or job.
MOST_PREFIXES, _MOST_STEMS = 128, 8


class Engine:
    """Made by `Model.engine`. Any thread may call any method. Whichever one steps serves every request.

    `remembers` is how many finished requests may leave their caches for later ones to go on from.
    """

    def __init__(
        self,
        runner: Runner,
        processor: Processor,
        defaults: Settings,
        plan: MemoryPlan | None = None,
        *,
        slots: int | None = None,
        remembers: int = 0,
        prefix_bytes: int | None = None,
    ) -> None:
        self.runner, self.processor, self.defaults = runner, processor, defaults
        self.room, self.slots = Room(runner, plan, prefix_bytes), slots or most_slots()
        self._prefixes = Prefixes(runner, remembers or _MOST_STEMS, self.room.for_features)
        self._remembering = bool(remembers)
        self.scheduler = Scheduler(runner, self.room, self.slots, self._prefixes, remembering=self._remembering)
        self._turn, self._stepping = threading.Condition(), False
        self._inbox: collections.deque[Request] = collections.deque()
        # Those that `step` has yet to return, in the order of their submission.
        self._submitted: dict[Request, None] = {}

    # Requests that share the device

    @with_auto_axes
    def submit(
        self, prompt: Any, *, images: Any = None, videos: Any = None, audios: Any = None, **options: Any
    ) -> Request:
        """Queue a reply, with the arguments of `generate`. A mistake in them is raised here, and harms nobody else."""
        request = self._request(prompt, images, videos, audios, options, watched=True)
        history: Any = np.zeros((1, len(request.prompt) + 1), np.int32), *np.zeros((2, 1), np.int32)
        trace_hook(request.settings.logits_processor, History(*history), self.runner.config.decoder.vocab_size)
        return self.enqueue(request)

    def step(self) -> list[Request]:
        """A chunk of prefill and a few tokens for each request. Returns the submitted ones that have ended."""
        self._step()
        with self._turn:
            ended = [request for request in self._submitted if request.done]
            for request in ended:
                del self._submitted[request]
        return ended

    def cancel(self, request: Request) -> None:
        """The next step ends it with the tokens that it has, and frees its place."""
        if not isinstance(request, Request):
            raise InputError(f"cancel takes what submit returned, not a {type(request).__name__}")
        request.cancelled = True

    @property
    def busy(self) -> bool:
        """Whether `step` has a request still to return."""
        return bool(self._submitted)

    @property
    def prefix_bytes(self) -> int:
        """What the kept prefixes and pictures take of each device's memory."""
        with self._alone():
            return self._prefixes.bytes

    def clear(self) -> None:
        """Forget the kept prefixes and pictures."""
        with self._alone():
            self._prefixes.trim(0)

    # Calls that wait for their results

    def generate(
        self, prompt: Any, *, images: Any = None, videos: Any = None, audios: Any = None, **options: Any
    ) -> Reply:
        """As `Model.generate`."""
        return self.complete([self._request(prompt, images, videos, audios, options, watched=False)])[0]

    def stream(
        self, prompt: Any, *, images: Any = None, videos: Any = None, audios: Any = None, **options: Any
    ) -> Stream:
        """As `Model.stream`. Dropping the stream cancels its reply."""
        if self.runner.tokenizer is None:
            raise InputError("streaming needs a tokenizer, and this model has none")
        return Stream(self.follow(self._request(prompt, images, videos, audios, options, watched=True)))

    def generate_batch(
        self,
        prompts: Iterable[Any],
        *,
        images: Sequence[Any] | None = None,
        videos: Sequence[Any] | None = None,
        audios: Sequence[Any] | None = None,
        n: int = 1,
        **options: Any,
    ) -> list[Reply]:
        """As `Model.generate_batch`."""
        if isinstance(prompts, str | Mapping):
            raise InputError("generate_batch takes a list of prompts; use generate for one")
        if is_table(prompts):
            raise InputError("generate_batch takes one column of prompts; for a table's rows, use generate_rows")
        prompts, n = list(prompts), whole_number("n", n)
        given = {"images": from_cell(images), "videos": from_cell(videos), "audios": from_cell(audios)}
        for name, media in given.items():
            if media is not None and (not isinstance(media, list | tuple) or len(media) != len(prompts)):
                raise InputError(f"{name} must be a list with one entry for each of the {len(prompts)} prompts")
        rendering, settings = split_options(self.defaults, options)
        prepared = []
        for index, prompt in enumerate(prompts):
            try:
                media_of_row = {name: media and media[index] for name, media in given.items()}
                prepared += [self.processor.prepare(prompt, rendering, **media_of_row)] * n
            except InputError as error:
                raise type(error)(f"prompt {index}: {error}") from None
        requests = self.requests_for(prepared, settings, watched=False)
        # Prompts of similar length go together, so that little is padding.
        order = sorted(range(len(requests)), key=lambda index: len(prepared[index]))
        in_gangs = settings.probed or settings.logits_processor is not None
        size = self.slots if in_gangs else max(len(order), 1)
        for start in range(0, len(order), size):
            numbers = order[start : start + size]
            together = [requests[index] for index in numbers]
            self.complete(self._gang(together, numbers, len(requests)) if in_gangs else together)
        return [request.reply for request in requests]

    @with_auto_axes
    def score(
        self,
        prompt: Any,
        continuations: Iterable[Any],
        *,
        images: Any = None,
        videos: Any = None,
        audios: Any = None,
        edit: Any = None,
        batch_size: int = 8,
        **options: Any,
    ) -> list[scoring.Score]:
        """As `Model.score`."""
        rendering = prompt_options(options)
        given = scoring.continuation_ids(self.runner, continuations, rendering.control_tokens)
        if not given:
            return []
        prepared = self.processor.prepare(prompt, rendering, images=images, videos=videos, audios=audios)
        probe, batch_size = (
            scoring.edits_for(self.runner, prepared, given, edit),
            whole_number("batch_size", batch_size),
        )
        with self._alone(), watch_compiling():
            logits, cache = self.scheduler.prefilled(prepared, probe)
            return scoring.score(self.runner, logits, cache, len(prepared), given, probe, batch_size)

    def __repr__(self) -> str:
        return f"Engine({len(self._inbox) + len(self.scheduler.everyone)} requests, at most {self.slots} at once)"

    # For conversations and jobs, which prepare their own prompts

    def requests_for(self, prompts: Sequence[Prompt], settings: Settings, *, watched: bool) -> list[Request]:
        keys = self.runner.of_first_process(random_keys(prompts, settings.seed)) if prompts else ()
        return [Request(self.runner, *pair, settings, watched=watched) for pair in zip(prompts, keys, strict=True)]

    def request_for(self, prompt: Prompt, settings: Settings, *, watched: bool) -> Request:
        requests = self.requests_for([prompt], settings, watched=watched)
        return (self._gang(requests, [0], 1) if settings.probed else requests)[0]

    def enqueue(self, request: Request) -> Request:
        with self._turn:
            self._submitted[request] = None
            self._inbox.append(request)
        return request

    def follow(self, request: Request) -> Generator[Piece, None, Reply]:
        """The pieces of its reply, and at the end the reply."""
        with self._running([request]):
            while not request.done:
                self._step()
                yield from request.pieces()
        yield from request.pieces()
        return request.reply

    def _request(
        self, prompt: Any, images: Any, videos: Any, audios: Any, options: Mapping[str, Any], *, watched: bool
    ) -> Request:
        rendering, settings = split_options(self.defaults, options)
        prepared = self.processor.prepare(prompt, rendering, images=images, videos=videos, audios=audios)
        return self.request_for(prepared, settings, watched=watched)

    @with_auto_axes
    def _gang(self, requests: list[Request], numbers: Sequence[int], count: int) -> list[Request]:
        """They are `numbers` among the `count` that the caller gave."""
        gang = Gang(len(requests))
        if requests[0].settings.probed:
            gang.recording = Recording(self.runner, requests, power_of_two(len(requests)), numbers, count)
        for request in requests:
            request.gang = gang
        return requests

    def complete(self, requests: Sequence[Request]) -> list[Reply]:
        with self._running(requests):
            for request in requests:
                while not request.done:
                    self._step()
                if request.error is not None:
                    raise request.error
        return [request.reply for request in requests]

    @contextlib.contextmanager
    def _running(self, requests: Sequence[Request]) -> Iterator[None]:
        # In one call, so that no step finds only a part of a gang.
        self._inbox.extend(requests)
        try:
            yield
        finally:
            for request in requests:
                request.cancelled |= not request.done

    @with_auto_axes
    def _step(self) -> None:
        """If another thread is stepping, that step counts as this one."""
        with self._turn:
            if self._stepping:
                self._turn.wait()
                return
            self._stepping = True
        with self._alone(has_turn=True):
            while self._inbox:
                self.scheduler.waiting.append(self._inbox.popleft())
            present = self.scheduler.everyone
            # A notice would be written over a reply that is being printed.
            is_read = any(request.watched and request.token_ids for request in present)
            with watch_compiling(False if is_read else None) as watch:
                ended = self.scheduler.step()
            for request in present if (seconds := watch.seconds) else ():
                request.seconds["compile_seconds"] += seconds
            for request in ended:
                request.close()

    @contextlib.contextmanager
    def _alone(self, *, has_turn: bool = False) -> Iterator[None]:
        with self._turn:
            self._turn.wait_for(lambda: has_turn or not self._stepping)
            self._stepping = True
        try:
            yield
        finally:
            with self._turn:
                self._stepping = False
                self._turn.notify_all()
