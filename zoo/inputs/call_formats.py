"""How each family spells a tool call. A reader raises `ValueError` for text that is not a whole call."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from zoo.configs.fields import load_json

# A function's name and its arguments.
Call = tuple[str, Any]
# The JSON schema of each function's arguments, by its name.
Schemas = Mapping[str, Any]

_NAME = r"[\w.:/-]+"
_WORDS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_NUMBER = r"-?\d+(?:\.\d+)?(?:[eE][+-]?\d+)?"
_GEMMA_QUOTE = '<|"|>'
_ESCAPE = re.compile(r"""(?:\\u[0-9a-fA-F]{4})+|\\x[0-9a-fA-F]{2}|\\[\\'"bfnrt]""")
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}


class CallFormat(NamedTuple):
    """Calls lie between one of `openers` and the `closer`. Without either, they reach to that end of the answer.

    `write` spells what lies between, for templates that have no place for calls. `quote` is a further marker.
    """

    openers: tuple[str, ...]
    closer: str
    read: Callable[[str, Schemas], list[Call]]
    write: Callable[[Sequence[Call]], str] | None = None
    quote: str = ""

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(filter(None, (*self.openers, self.closer, self.quote)))


# JSON: Qwen2.5, Qwen3, Qwen3-VL, Granite and Llama


def _read_json(text: str, schemas: Schemas) -> list[Call]:
    # Models break lines inside strings.
    value = load_json(text, strict=False)
    return [_json_call(entry) for entry in (value if isinstance(value, list) else [value])]


def _json_call(entry: Any) -> Call:
    if not isinstance(entry, dict) or not isinstance(name := entry.get("name"), str) or not name:
        raise ValueError("no name")
    # Arguments under any other key would be lost.
    if len(keys := entry.keys() - {"name", "type", "id"}) > 1 or not keys <= {"arguments", "parameters"}:
        raise ValueError("unknown keys")
    arguments = entry[keys.pop()] if keys else {}
    return name, load_json(arguments, strict=False) if isinstance(arguments, str) else arguments


def _read_bare_json(text: str, schemas: Schemas) -> list[Call]:
    """With no marker, only a tool's name tells a call from an answer in JSON."""
    calls = _read_json(text, schemas)
    if any(name not in schemas for name, _ in calls):
        raise ValueError("not a tool")
    return calls


def _write_json(calls: Sequence[Call]) -> str:
    return json.dumps([{"name": name, "arguments": arguments} for name, arguments in calls], ensure_ascii=False)


# Tags: Qwen3.5 and its successors; Ling and GLM


def _read_tagged(text: str, schemas: Schemas) -> list[Call]:
    """Three spellings share the marker <tool_call>, and their first character tells them apart."""
    if (text := text.strip()).startswith(("{", "[")):
        return _read_json(text, schemas)
    if function := re.fullmatch(rf"<function=({_NAME})>(.*)</function>", text, re.DOTALL):
        opening, rest = "<parameter=", r"([^<>\n]+)>\n?(.*?)\n?</parameter>\s*"
    elif function := re.fullmatch(rf"({_NAME})\s*(<arg_key>.*|)", text, re.DOTALL):
        opening, rest = "<arg_key>", r"([^<>\n]+)</arg_key>\s*<arg_value>(.*)</arg_value>\s*"
    else:
        raise ValueError("no function")
    name, (before, *parts) = function[1], function[2].split(opening)
    pairs = [pair for part in parts if (pair := re.fullmatch(rest, part, re.DOTALL))]
    # A bare word is a call only if it is a tool's name.
    if before.strip() or len(pairs) < len(parts) or (text == name and name not in schemas):
        raise ValueError("text outside the arguments")
    return [(name, {pair[1]: _typed(pair[2], pair[1], schemas.get(name)) for pair in pairs})]


def _typed(text: str, key: str, schema: Any) -> Any:
    """Tags hold strings without quotes, so only the tool's schema says whether 007 or true is one."""
    try:
        value = _WORDS[text.strip()] if text.strip() in _WORDS else load_json(text, strict=False)
        json.dumps(value, allow_nan=False)
    except ValueError:
        return text
    types = _types_of(_at(schema, "properties", key), schema)
    kind = _JSON_TYPES.get(type(value))
    is_allowed = kind in types or (kind == "integer" and "number" in types)
    return value if kind and (is_allowed or "string" not in types) else text


def _types_of(schema: Any, root: Any) -> set[str]:
    """Empty if the schema does not say."""
    types, parts, seen = set[str](), [schema], set[int]()
    while parts:
        # References may go round.
        if not isinstance(part := parts.pop(), dict) or id(part) in seen:
            continue
        seen.add(id(part))
        named = part.get("type", [])
        types |= {str(kind).lower() for kind in (named if isinstance(named, list) else [named])}
        values = [*_listed(part.get("enum")), *([part["const"]] if "const" in part else ())]
        types |= {_JSON_TYPES.get(type(value), "string") for value in values}
        parts += [other for key in ("anyOf", "oneOf", "allOf") for other in _listed(part.get(key))]
        parts += [_at(root, *str(part["$ref"]).split("/")[1:])] if "$ref" in part else []
    return types


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _at(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


# Literals: LFM2's are Python's, and Gemma's have bare keys and a token for a quote


class _Literals:
    """Python's own parser will not do: names may have dashes, and LFM2's template escapes no quote or line break."""

    def __init__(self, text: str, *, gemma: bool) -> None:
        self._text, self._at, self._gemma = text, 0, gemma

    def take(self, pattern: str) -> re.Match[str] | None:
        if found := re.compile(rf"\s*(?:{pattern})", re.DOTALL).match(self._text, self._at):
            self._at = found.end()
        return found

    def need(self, pattern: str) -> re.Match[str]:
        if (found := self.take(pattern)) is None:
            raise ValueError(f"expected {pattern}")
        return found

    def until(self, closing: str, read: Callable[[], Any]) -> list[Any]:
        items = []
        while not self.take(closing):
            items.append(read())
            self.need(rf",|(?={closing})")
        return items

    def value(self) -> Any:
        if (text := self._string()) is not None:
            return text
        if self.take(r"\["):
            return self.until(r"\]", self.value)
        if self.take(r"\{"):
            return dict(self.until(r"\}", self._entry))
        word = self.need("|".join([_NUMBER, *_WORDS]))[0].strip()
        return _WORDS[word] if word in _WORDS else json.loads(word)

    def _entry(self) -> tuple[str, Any]:
        key = self._string()
        key = self.need(r"[^:,{}]+")[0].strip() if key is None else key
        self.need(":")
        return key, self.value()

    def _string(self) -> str | None:
        if self._gemma:
            found = self.take(f"{re.escape(_GEMMA_QUOTE)}(.*?){re.escape(_GEMMA_QUOTE)}")
            return found and found[1]
        # A quote ends the string only where a value may end.
        found = self.take(r"""(['"])((?:\\.|[^\\])*?)\1(?=\s*[,:)\]}])""")
        return found and _ESCAPE.sub(_unescaped, found[2])


def _unescaped(escape: re.Match[str]) -> str:
    return "'" if escape[0] == r"\'" else json.loads('"' + escape[0].replace(r"\x", r"\u00") + '"')


def _read_gemma(text: str, schemas: Schemas) -> list[Call]:
    literals = _Literals(text, gemma=True)
    call = literals.need(f"call:({_NAME})")[1], literals.value()
    literals.need(r"\Z")
    return [call]


def _read_python(text: str, schemas: Schemas) -> list[Call]:
    """LFM2 writes JSON if its system message asks for that."""
    if re.match(r"\s*\[?\s*\{", text):
        return _read_json(text, schemas)
    literals = _Literals(text, gemma=False)

    def call() -> Call:
        name = literals.need(rf"({_NAME})\(")[1]
        return name, dict(literals.until(r"\)", lambda: (literals.need(rf"({_NAME})\s*=")[1], literals.value())))

    calls = literals.until(r"\]", call) if literals.take(r"\[") else [call()]
    literals.need(r"\Z")
    return calls


def _write_python(calls: Sequence[Call]) -> str:
    def spelt(arguments: Any) -> str:
        is_parsed = isinstance(arguments, dict)
        return ", ".join(f"{key}={value!r}" for key, value in arguments.items()) if is_parsed else str(arguments)

    return f"[{', '.join(f'{name}({spelt(arguments)})' for name, arguments in calls)}]"


TAGGED = CallFormat(("<tool_call>",), "</tool_call>", _read_tagged, _write_json)
BARE_JSON = CallFormat((), "", _read_bare_json)
_MARKED = (
    CallFormat(("<|tool_call>",), "<tool_call|>", _read_gemma, quote=_GEMMA_QUOTE),
    CallFormat(("<|tool_call_start|>",), "<|tool_call_end|>", _read_python, _write_python),
    # Granite 3.1 is told to write the first, and writes the second.
    CallFormat(("<|tool_call|>", "<tool_call>"), "", _read_json, _write_json),
    TAGGED,
)


def find_format(template: str, has_token: Callable[[str], bool]) -> CallFormat | None:
    """By the marker that a template with tools writes. Some leave that to the model, whose vocabulary has it."""
    if written := next((one for one in _MARKED if one.openers[0] in template), None):
        return written
    if '"parameters": ' in template:  # Llama 3
        return BARE_JSON
    return next((one for one in _MARKED if has_token(one.openers[0])), None)
