"""A chat that remembers its messages. Its engine keeps the last turn's cache for the next one."""

import dataclasses
from collections.abc import Generator, Mapping, Sequence
from typing import Any

from zoo.engine.engine import Engine
from zoo.engine.prefixes import common_length
from zoo.engine.reply import Reply, Stream
from zoo.engine.request import Request
from zoo.engine.settings import split_options
from zoo.engine.transcript import Piece
from zoo.errors import InputError
from zoo.inputs.cells import from_cell
from zoo.models.cache import reversible_length


class Conversation:
    """Made by `Model.chat`. `messages` may be edited between turns; a turn that fails leaves it as it was.

    Media are read once, when their turn is first sent. One conversation serves one thread at a time.
    """

    def __init__(self, engine: Engine, messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any]) -> None:
        split_options(engine.defaults, options)
        self.messages: list[Any] = list(messages)
        self._engine, self._options = engine, options

    def send(
        self, message: Any, *, images: Any = None, videos: Any = None, audios: Any = None, **options: Any
    ) -> Reply:
        """Add a user's text, a message or several (such as tool results), and the model's reply to them."""
        return self.stream(message, images=images, videos=videos, audios=audios, **options).reply

    def stream(
        self, message: Any, *, images: Any = None, videos: Any = None, audios: Any = None, **options: Any
    ) -> Stream:
        """As `send`. The turn joins `messages` when the stream ends."""
        engine, processor = self._engine, self._engine.processor
        rendering, settings = split_options(engine.defaults, {**self._options, **options})
        if rendering.continue_final_message or rendering.raw:
            raise InputError("raw and continue_final_message apply to generate, not to a conversation")
        if isinstance(message := from_cell(message), str):
            message = {"role": "user", "content": message}
        turn = [message] if isinstance(message, Mapping) else message
        messages = [
            *(processor.with_clips(self.messages, rendering) if self.messages else []),
            *processor.with_clips(turn, rendering, images=images, videos=videos, audios=audios),
        ]
        prompt = processor.prepare(messages, rendering)
        request = engine.request_for(prompt, settings, watched=True)
        if len(prompt) + request.budget > reversible_length(processor.config.decoder):
            # Templates rewrite the opening of a past reply, so the next turn may share only what precedes it.
            history = processor.prepare(messages, dataclasses.replace(rendering, add_generation_prompt=False))
            request.marks = [common_length(history.contents[: len(prompt) - 1], prompt.contents)]
        return Stream(self._take_turn(self.messages, messages, request))

    def _take_turn(self, earlier: list[Any], messages: list[Any], request: Request) -> Generator[Piece, None, Reply]:
        reply = yield from self._engine.follow(request)
        if self.messages is not earlier:
            raise InputError("the conversation moved on while this stream was open; send its message again")
        # Programs look for calls in this content. The template is shown each of them once.
        self.messages = [*messages, reply.message | {"content": reply.text}]
        return reply

    def __repr__(self) -> str:
        return f"Conversation({len(self.messages)} messages)"
