"""Turns the tokens of one reply into text as they arrive, keeping its reasoning apart from its answer."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from zoo.errors import InputError
from zoo.inputs.tokenizer import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_CONTEXT_TOKENS = 4  # A character has at most four bytes, so it spans at most four tokens.


@dataclass(frozen=True)
class Piece:
    """A stretch of a reply, never empty."""

    text: str
    reasoning: bool


class Transcript:
    """One reply. `push` each token, then `finish`; both return the pieces that can no longer change.

    Reasoning lies between a `<think>` token, which starts the reply or is left open by the prompt, and `</think>`,
    or between the tokenizer's own such markers.
    Whitespace around those two is dropped. The answer ends before its first stop string, which sets `stopped`;
    `finish` can set it too. Without reasoning or a stop, the pieces join to `tokenizer.decode(ids)`.
    Unless `eager`, the text comes in a few large pieces at the end, which is much cheaper.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt_ids: Sequence[int], *, stop_strings: Sequence[str] = (), eager: bool = True
    ) -> None:
        self._stop_strings = (stop_strings,) if isinstance(stop_strings, str) else tuple(stop_strings)
        for stop in self._stop_strings:
            if not isinstance(stop, str) or not stop:
                raise InputError(f"a stop string must be a string that is not empty, not {stop!r}")
        self.stopped, self._eager = False, eager or bool(self._stop_strings)
        self._decoder = _IncrementalDecoder(tokenizer)
        self._think, self._end_think = map(tokenizer.token_id, tokenizer.reasoning_markers)
        self._pieces: list[Piece] = []
        self._held = ""
        self._after_marker = False
        self._label = tokenizer.reasoning_label
        self._phase: Literal["undecided", "reasoning", "answer"] = "answer" if self._think is None else "undecided"
        self._resume_reasoning(tokenizer, prompt_ids)

    @property
    def reasoning_open(self) -> bool:
        return self._phase == "reasoning"

    @property
    def text(self) -> str:
        return "".join(piece.text for piece in self._pieces if not piece.reasoning)

    @property
    def reasoning(self) -> str:
        return "".join(piece.text for piece in self._pieces if piece.reasoning)

    def push(self, token_id: int) -> list[Piece]:
        token_id = int(token_id)
        if self._phase == "reasoning" and token_id == self._end_think:
            pieces = self._accept(self._decoder.flush())
            self._phase, self._held, self._after_marker = "answer", "", True
            return pieces
        if self._phase == "undecided" and token_id == self._think and not self._decoder.pending().strip():
            self._decoder.flush()
            self._phase, self._held, self._after_marker = "reasoning", "", True
            return []
        if not self._eager and self._phase != "undecided":
            self._decoder.hold(token_id)
            return []
        return self._accept(self._decoder.push(token_id))

    def finish(self) -> list[Piece]:
        """Release what was held back: an unfinished character, or the start of a stop string that never came."""
        return self._accept(self._decoder.flush(), final=True)

    def _resume_reasoning(self, tokenizer: Tokenizer, prompt_ids: Sequence[int]) -> None:
        for position in reversed(range(len(prompt_ids))):
            token_id = int(prompt_ids[position])
            if token_id == self._think:
                self._phase = "reasoning"
                self._after_marker = not self._past_label(tokenizer.decode(prompt_ids[position + 1 :])).strip()
                return
            # A control token is a turn's boundary: a `<think>` before it is one that somebody typed.
            if token_id == self._end_think or token_id in tokenizer.control_ids:
                return

    def _past_label(self, text: str) -> str:
        """The label may arrive in pieces."""
        shared = min(len(text), len(self._label))
        is_label = text[:shared] == self._label[:shared]
        self._label = self._label[shared:] if is_label else ""
        return text[shared:] if is_label else text

    def _accept(self, text: str, final: bool = False) -> list[Piece]:
        if self.stopped:
            return []
        text = self._past_label(text) if self._phase == "reasoning" else text
        if self._after_marker:
            text = text.lstrip()
            self._after_marker = not text
        if self._phase != "answer" and not text.strip() and not final:
            self._held += text  # Whitespace is dropped if a marker follows.
            return []
        if self._phase == "undecided":
            self._phase = "answer"
        text = self._held + text
        end = len(text.rstrip()) if self._phase == "reasoning" else self._answer_end(text, final)
        self._held = text[end:]
        pieces = [Piece(text[:end], self._phase == "reasoning")] if end else []
        self._pieces += pieces
        return pieces

    def _answer_end(self, text: str, final: bool) -> int:
        """Where a stop string begins in `text`, or may turn out to."""
        if found := [text.index(stop) for stop in self._stop_strings if stop in text]:
            self.stopped = True
            return min(found)
        if not final:
            longest = max(map(len, self._stop_strings), default=0)
            for start in range(max(len(text) - longest + 1, 0), len(text)):
                if any(stop.startswith(text[start:]) for stop in self._stop_strings):
                    return start
        return len(text)


class _IncrementalDecoder:
    """Decodes each token behind a few earlier ones, which settle its leading space and its share of a character.

    tokenizers' `DecodeStream` cannot be flushed, and holds back a run of broken bytes at a cost that grows with it.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._window: list[int] = []
        self._released = 0  # Characters of the window's text that have been returned.

    def push(self, token_id: int) -> str:
        token = self._tokenizer.token(token_id)
        if token is None or token_id in self._tokenizer.control_ids:
            return ""
        self._window.append(token_id)
        if _BYTE_TOKEN.fullmatch(token):
            # Sentencepiece bytes decode as a run, and one bad byte spoils all of it, so wait for the run's end.
            return ""
        pending = self.pending()
        text = pending.removesuffix("\ufffd")  # It may be a character that the next token completes.
        self._released += len(text)
        if len(self._window) > 2 * _CONTEXT_TOKENS:
            del self._window[:-_CONTEXT_TOKENS]
            self._released = len(self._tokenizer.decode(self._window)) - (len(pending) - len(text))
        return text

    def hold(self, token_id: int) -> None:
        """Leave the token to `flush`."""
        self._window.append(token_id)

    def pending(self) -> str:
        return self._tokenizer.decode(self._window)[self._released :]

    def flush(self) -> str:
        text = self.pending()
        self._window, self._released = [], 0
        return text
