"""What a generation returns: a reply, or a stream of it as it is being written."""

import dataclasses
import reprlib
import textwrap
from collections.abc import Generator, Iterator
from typing import Any, Literal

from zoo.display import card
from zoo.engine.transcript import Piece
from zoo.errors import InputError
from zoo.inputs.calls import ToolCall
from zoo.inputs.prompt import SeenMedia

FinishReason = Literal["stop", "length", "cancelled"]

_SHOWN_REASONING = 300


@dataclasses.dataclass(frozen=True, repr=False)
class Reply:
    """`token_ids` are the new tokens, with the one that ended the reply. `text` has neither it nor the reasoning.

    `text` spells any `tool_calls` as the model wrote them, and `content` is the rest of it.
    Without a tokenizer, `text` is empty. The times are wall-clock. They include compiling when a shape is new,
    and `compile_seconds` says how long the reply waited for that.
    """

    text: str
    reasoning: str
    token_ids: list[int]
    finish_reason: FinishReason
    prompt_tokens: int
    cached_tokens: int
    prefill_seconds: float
    decode_seconds: float
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None
    media: tuple[SeenMedia, ...] = ()
    recorded: dict[str, Any] = dataclasses.field(default_factory=dict)
    compile_seconds: float = 0.0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    tool_calls: list[ToolCall] = dataclasses.field(default_factory=list)
    _content: str = ""

    @property
    def content(self) -> str:
        return self._content if self.tool_calls else self.text

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, to append to the messages that it answers."""
        others = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.content} | {key: value for key, value in others.items() if value}

    @property
    def new_tokens(self) -> int:
        return len(self.token_ids)

    @property
    def acceptance(self) -> float | None:
        """The share of the drafted tokens that were right, if `speculate` drafted any."""
        return self.accepted_tokens / self.drafted_tokens if self.drafted_tokens else None

    @property
    def prefill_tokens_per_second(self) -> float:
        return (self.prompt_tokens - self.cached_tokens) / self.prefill_seconds if self.prefill_seconds else 0.0

    @property
    def tokens_per_second(self) -> float:
        """Of the tokens after the first, which the prefill gives; 0 if there are none."""
        return (self.new_tokens - 1) / self.decode_seconds if self.new_tokens > 1 else 0.0

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return (
            f"Reply({self.text!r}, finish_reason={self.finish_reason!r}, "
            f"{self.prompt_tokens} + {self.new_tokens} tokens, {self.tokens_per_second:.1f} tok/s)"
        )

    def _repr_html_(self) -> str:
        cached = f" ({self.cached_tokens:,} cached)" if self.cached_tokens else ""
        speed = f" at {self.tokens_per_second:,.1f} a second" if self.new_tokens > 1 else ""
        facts = {
            "reasoning": textwrap.shorten(self.reasoning, _SHOWN_REASONING),
            "saw": "\n".join(map(_described, self.media)),
            "tokens": f"{self.prompt_tokens:,} in the prompt{cached}, and {self.new_tokens:,} new{speed}",
            "cut off": "at the token limit" if self.finish_reason == "length" else None,
            "compiling": f"{self.compile_seconds:.0f} s" if self.compile_seconds >= 1 else None,
            "drafts": f"{self.accepted_tokens:,} of {self.drafted_tokens:,} right" if self.drafted_tokens else None,
            "recorded": ", ".join(self.recorded),
        }
        return card(self.text or f"No text; the token ids are {reprlib.repr(self.token_ids)}", facts)


def _described(seen: SeenMedia) -> str:
    if seen.seconds is not None:
        return f"{seen.seconds:.1f} s of sound, as {seen.tokens:,} tokens"
    what = "an image" if seen.fps is None else f"{seen.frames} frames"
    return f"{what} of {seen.width} x {seen.height}, as {seen.tokens:,} tokens"


class Stream:
    """Yields the pieces of `reply.text`. `pieces()` yields the reasoning too, and marks that and the tool calls."""

    def __init__(self, pieces: Generator[Piece, None, Reply]) -> None:
        # The generator must not refer to this object, or dropping that would not close it.
        self._replies: list[Reply] = []
        self._pieces = _noting_result(pieces, self._replies)

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> str:
        return next(piece.text for piece in self._pieces if not piece.reasoning)

    def pieces(self) -> Iterator[Piece]:
        return self._pieces

    @property
    def reply(self) -> Reply:
        """The whole reply. Asking for it early generates the rest."""
        for _ in self._pieces:
            pass
        if not self._replies:
            raise InputError("this stream was interrupted, so it has no reply")
        return self._replies[0]


def _noting_result(pieces: Generator[Piece, None, Reply], replies: list[Reply]) -> Iterator[Piece]:
    replies.append((yield from pieces))
