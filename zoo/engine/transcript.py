"""Turns the tokens of one reply into text as they arrive, keeping its reasoning apart from its answer."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from zoo.errors import InputError
from zoo.inputs.calls import CallSplitter, Toolbox, ToolCall
from zoo.inputs.tokenizer import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_CONTEXT_TOKENS = 4  # A character has at most four bytes, so it spans at most four tokens.


@dataclass(frozen=True)
class Piece:
    """A stretch of a reply, never empty. `tool_calls` is None unless it spells calls, or is the whitespace by them."""

    text: str
    reasoning: bool
    tool_calls: list[ToolCall] | None = None


class Transcript:
    """One reply. `push` each token, then `finish`; both return the pieces that can no longer change.

    Reasoning lies between a `<think>` token, which starts the reply or is left open by the prompt, and `</think>`,
    or between the tokenizer's own such markers.
    Whitespace around those two is dropped. The answer ends before its first stop string, which sets `stopped`;
    `finish` can set it too. Without reasoning or a stop, the pieces join to `tokenizer.decode(ids)`.
    Unless `eager`, the text comes in a few large pieces at the end, or from `catch_up`, which is much cheaper.
    With a `toolbox`, each whole call is one piece, and the markers of calls are text even if they are control tokens.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        *,
        stop_strings: Sequence[str] = (),
        eager: bool = True,
        toolbox: Toolbox | None = None,
    ) -> None:
        self._stop_strings = (stop_strings,) if isinstance(stop_strings, str) else tuple(stop_strings)
        for stop in self._stop_strings:
            if not isinstance(stop, str) or not stop:
                raise InputError(f"a stop string must be a string that is not empty, not {stop!r}")
        self.stopped, self._eager = False, eager or bool(self._stop_strings or (toolbox and toolbox.only_one))
        self._decoder = _IncrementalDecoder(tokenizer, toolbox.format.markers if toolbox else ())
        self._splitter = toolbox and CallSplitter(toolbox, np.array(prompt_ids, np.int32).tobytes())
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

    @property
    def content(self) -> str:
        return "".join(piece.text for piece in self._pieces if not piece.reasoning and piece.tool_calls is None)

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [call for piece in self._pieces for call in piece.tool_calls or ()]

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
        self._decoder.hold(token_id)
        return self.catch_up() if self._eager or self._phase == "undecided" else []

    def catch_up(self) -> list[Piece]:
        """What an eager transcript would have returned by now."""
        return self._accept(self._decoder.release())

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
        if self._splitter is not None and self._phase == "answer":
            pieces = [
                Piece(part, False, calls) for part, calls in self._splitter.push(text[:end], final or self.stopped)
            ]
            self.stopped |= self._splitter.ended
        else:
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

    def __init__(self, tokenizer: Tokenizer, shown: Collection[str]) -> None:
        """Control tokens have no text, except those that are `shown`."""
        self._tokenizer, self._hidden = tokenizer, tokenizer.control_ids
        if shown:
            self._hidden -= set(map(tokenizer.token_id, shown))
        self._window: list[int] = []
        self._released = 0  # Characters of the window's text that have been returned.
        self._is_ready = False

    def hold(self, token_id: int) -> None:
        if token_id not in self._hidden and (token := self._tokenizer.token(token_id)) is not None:
            self._window.append(token_id)
            # Sentencepiece bytes decode as a run, and one bad byte spoils all of it, so wait for the run's end.
            self._is_ready = not _BYTE_TOKEN.fullmatch(token)

    def release(self) -> str:
        """The text of the held tokens, as far as later ones cannot change it."""
        if not self._is_ready:
            return ""
        pending, self._is_ready = self.pending(), False
        text = pending.removesuffix("\ufffd")  # It may be a character that the next token completes.
        self._released += len(text)
        if len(self._window) > 2 * _CONTEXT_TOKENS:
            del self._window[:-_CONTEXT_TOKENS]
            self._released = len(self._window_text()) - (len(pending) - len(text))
        return text

    def pending(self) -> str:
        return self._window_text()[self._released :]

    def flush(self) -> str:
        text = self.pending()
        self._window, self._released, self._is_ready = [], 0, False
        return text

    def _window_text(self) -> str:
        return self._tokenizer.decode(self._window, skip_special_tokens=False)
