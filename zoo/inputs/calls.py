"""Finding the tool calls in an answer as it is written, and putting them back into a conversation."""

import contextlib
import hashlib
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from zoo.configs.fields import is_too_deep
from zoo.inputs.call_formats import CallFormat, Schemas
from zoo.inputs.tools import function_of

# As OpenAI spells it: {"id", "type": "function", "function": {"name", "arguments"}}, with arguments as JSON text.
ToolCall = dict[str, Any]
# A stretch of an answer with its calls: None for ordinary text, and none for the whitespace that follows calls.
Stretch = tuple[str, list[ToolCall] | None]

# An argument may quote the closing marker, so a call that does not end at the first may end at a later one.
_CLOSERS_TRIED = 8


class Toolbox(NamedTuple):
    """The tools that a prompt offers, and how a reply would call them. With `only_one`, it ends at its first call."""

    format: CallFormat
    schemas: Schemas
    only_one: bool = False

    @classmethod
    def of(cls, format: CallFormat, tools: Sequence[Any]) -> "Toolbox":
        return cls(format, {str(tool.get("name")): tool.get("parameters") for tool in map(function_of, tools)})


class CallSplitter:
    """The stretches that `push` returns join to the text it was given. What is no whole call is ordinary text.

    A call's id comes from `seed` and the call, so that a reply is the same in every run.
    """

    def __init__(self, toolbox: Toolbox, seed: bytes = b"") -> None:
        self._toolbox, self._format, self._seed = toolbox, toolbox.format, hashlib.sha256(seed).digest()
        self._held, self._count, self._closers_tried = "", 0, 0
        self._after_call = self._has_text = False

    @property
    def ended(self) -> bool:
        return self._toolbox.only_one and self._count > 0

    def push(self, text: str, final: bool = False) -> list[Stretch]:
        self._held += text
        stretches: list[Stretch] = []
        while not self.ended and (opener := self._next_opener()) is not None:
            start = len(self._held[: self._held.index(opener)].rstrip())
            stretches += self._text(start)
            body = self._held.index(opener) + len(opener)
            if found := self._first_call(body, final):
                stretches.append((self._held[: found[0]], found[1]))
                self._held, self._after_call = self._held[found[0] :], True
            elif final or self._closers_tried == _CLOSERS_TRIED:
                stretches += self._text(body if opener else len(self._held))
            else:
                return stretches
            self._closers_tried = 0
        return stretches if self.ended else stretches + self._text(len(self._held) if final else self._settled())

    def _next_opener(self) -> str | None:
        if not self._format.openers:
            return "" if not self._has_text and self._held.lstrip().startswith("{") else None
        return min((one for one in self._format.openers if one in self._held), key=self._held.index, default=None)

    def _settled(self) -> int:
        """Up to where the held text can be no part of a call, or of the whitespace before one."""
        held, openers = self._held, self._format.openers
        sizes = [size for opener in openers for size in range(len(opener)) if held.endswith(opener[:size])]
        return len(held[: len(held) - max(sizes, default=0)].rstrip())

    def _text(self, end: int) -> list[Stretch]:
        text, self._held = self._held[:end], self._held[end:]
        is_blank = not text.strip()
        spare = len(text) - len(text.lstrip()) if self._after_call and (is_blank or not self._has_text) else 0
        self._has_text, self._after_call = self._has_text or not is_blank, self._after_call and is_blank
        stretches: list[Stretch] = [(text[:spare], []), (text[spare:], None)]
        return [stretch for stretch in stretches if stretch[0]]

    def _first_call(self, body: int, final: bool) -> tuple[int, list[ToolCall]] | None:
        """Where the calls that begin at `body` end, and what they are."""
        for end in itertools.islice(self._ends(body, final), self._closers_tried, _CLOSERS_TRIED):
            self._closers_tried += 1
            with contextlib.suppress(ValueError, RecursionError):
                return end + len(self._format.closer), self._calls_in(self._held[body:end])
        return None

    def _ends(self, start: int, final: bool) -> Iterator[int]:
        if not (closer := self._format.closer):
            yield from [len(self._held)] * final
        while closer and (start := self._held.find(closer, start)) >= 0:
            yield start
            start += len(closer)

    def _calls_in(self, text: str) -> list[ToolCall]:
        read = self._format.read(text, self._toolbox.schemas)
        if not read or not all(isinstance(arguments, dict) and not is_too_deep(arguments) for _, arguments in read):
            raise ValueError("no arguments")
        calls = []
        for number, (name, arguments) in enumerate(read[:1] if self._toolbox.only_one else read, self._count):
            function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False, allow_nan=False)}
            # Encoding also refuses half of a surrogate pair, which no file or client could take.
            digest = hashlib.sha256(self._seed + f"{number} {name} {function['arguments']}".encode()).hexdigest()
            calls.append({"id": f"call_{digest[:24]}", "type": "function", "function": function})
        self._count += len(calls)
        return calls


def with_calls_once(turn: Mapping[str, Any], format: CallFormat) -> Mapping[str, Any]:
    """A reply's `text` spells its calls too, so a message that is made of both would say each twice."""
    if not (calls := turn.get("tool_calls")) or not isinstance(content := turn.get("content"), str):
        return turn
    stretches = CallSplitter(Toolbox.of(format, calls)).push(content, final=True)
    spelt = [call for _, found in stretches for call in found or ()]
    if [call["function"]["name"] for call in spelt] != [function_of(call).get("name") for call in calls]:
        return turn
    return {**turn, "content": "".join(text for text, found in stretches if found is None)}


def with_calls_as_text(turn: Mapping[str, Any], format: CallFormat) -> Mapping[str, Any]:
    """For templates that expect calls in a message's content, as Granite's does."""
    if not (calls := turn.get("tool_calls")) or not isinstance(turn.get("content"), str) or format.write is None:
        return turn
    body = format.write([(function["name"], function.get("arguments", {})) for function in map(function_of, calls)])
    others = {key: value for key, value in turn.items() if key != "tool_calls"}
    return others | {"content": f"{turn['content']}{format.openers[0]}{body}{format.closer}"}


def with_results_matched(turns: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """A result that names no call answers the next one. Gemma's template finds a tool's name by that id."""
    matched, unanswered = [], list[Any]()
    for turn in turns:
        if turn.get("role") != "tool":
            unanswered = [call["id"] for call in turn.get("tool_calls") or () if "id" in call]
        elif turn.get("tool_call_id") in unanswered:
            unanswered.remove(turn["tool_call_id"])
        elif unanswered and not turn.keys() & {"tool_call_id", "name"}:
            turn = {**turn, "tool_call_id": unanswered.pop(0)}
        matched.append(turn)
    return matched
