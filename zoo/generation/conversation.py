"""A chat that remembers its messages, and reuses its cache wherever that gives exactly a fresh run's result."""

import dataclasses
import time
from collections.abc import Generator, Mapping, Sequence
from typing import Any

from zoo.errors import InputError
from zoo.generation.engine import Engine
from zoo.generation.options import split_options
from zoo.generation.prefix import KeptCache, has_recurrent_state, take_snapshot, usable_length
from zoo.generation.reply import Reply
from zoo.generation.run import Run
from zoo.generation.settings import Settings
from zoo.generation.stream import Stream
from zoo.generation.transcript import Piece
from zoo.inputs.cells import from_cell
from zoo.inputs.processor import Processor, PromptOptions
from zoo.inputs.prompt import Prompt
from zoo.models.explicit import steps_with_auto_axes


class Conversation:
    """Made by `Model.chat`. `messages` may be edited between turns; a turn that fails leaves it as it was.

    Media are read once, when their turn is first sent. One conversation serves one thread at a time.
    """

    def __init__(
        self,
        engine: Engine,
        processor: Processor,
        defaults: Settings,
        messages: Sequence[Mapping[str, Any]],
        options: Mapping[str, Any],
    ) -> None:
        split_options(defaults, options)
        self.messages: list[Any] = list(messages)
        self._engine, self._processor, self._defaults, self._options = engine, processor, defaults, options
        self._kept: KeptCache | None = None

    def send(self, message: Any, *, images: Any = None, videos: Any = None, **options: Any) -> Reply:
        """Add a user's text, a message or several (such as tool results), and the model's reply to them."""
        return self.stream(message, images=images, videos=videos, **options).reply

    def stream(self, message: Any, *, images: Any = None, videos: Any = None, **options: Any) -> Stream:
        """As `send`. The turn joins `messages` when the stream ends."""
        rendering, settings = split_options(self._defaults, {**self._options, **options})
        if rendering.continue_final_message or rendering.raw:
            raise InputError("raw and continue_final_message apply to generate, not to a conversation")
        if isinstance(message := from_cell(message), str):
            message = {"role": "user", "content": message}
        turn = [message] if isinstance(message, Mapping) else message
        messages = [
            *(self._processor.with_clips(self.messages, rendering) if self.messages else []),
            *self._processor.with_clips(turn, rendering, images=images, videos=videos),
        ]
        prompt = self._processor.prepare(messages, rendering)
        return Stream(steps_with_auto_axes(self._take_turn(self.messages, messages, prompt, rendering, settings)))

    def _take_turn(
        self,
        earlier: list[Any],
        messages: list[dict[str, Any]],
        prompt: Prompt,
        rendering: PromptOptions,
        settings: Settings,
    ) -> Generator[Piece, None, Reply]:
        engine, began = self._engine, time.perf_counter()
        # Generating consumes the cache, so an interrupted turn must not leave it behind.
        kept, self._kept = self._kept, None
        # A probed turn must see every token, and an edited cache must serve no other turn.
        cache, reused = kept.rewound_for(prompt) if kept and not settings.probed else (None, 0)
        cache, done, snapshot = engine.cache_for([prompt], settings, cache), reused, None
        if has_recurrent_state(cache) and not settings.probed:
            # Templates rewrite the opening of a past reply, so the next turn may share only what precedes it.
            history = self._processor.prepare(messages, dataclasses.replace(rendering, add_generation_prompt=False))
            done = max(reused, usable_length(history.fingerprints(), prompt))
            if done > reused:
                _, cache = engine.prefill(cache, [prompt.part(reused, done)])
            snapshot = take_snapshot(cache, done)
        run = Run(engine, [prompt], settings, streaming=True, cache=cache, done=done)
        seconds_before = time.perf_counter() - began
        reply = yield from run.follow()

        if self.messages is not earlier:
            raise InputError("the conversation moved on while this stream was open; send its message again")
        assert run.cache is not None
        self._kept = None if settings.probed else KeptCache.after(prompt, reply.token_ids, run.cache, snapshot)
        answer = {"role": "assistant", "content": reply.text}
        self.messages = [*messages, answer | ({"reasoning_content": reply.reasoning} if reply.reasoning else {})]
        return dataclasses.replace(reply, cached_tokens=reused, prefill_seconds=reply.prefill_seconds + seconds_before)

    def __repr__(self) -> str:
        return f"Conversation({len(self.messages)} messages)"
