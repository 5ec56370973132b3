"""Checks a prompt or a list of messages, and separates its text from its media."""

import numbers
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from zoo.errors import InputError
from zoo.inputs.cells import file_in, from_cell, is_gap
from zoo.inputs.tools import read_tool_calls

MediaKind = Literal["image", "video", "audio"]

# OpenAI's other names for two roles. Templates tend to drop a role they don't know without a word.
_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system", "function": "tool"}
_TEXT_TYPES = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_MEDIA_TYPES: dict[str, MediaKind] = {
    **dict.fromkeys(("image", "image_url", "input_image"), "image"),
    **dict.fromkeys(("video", "video_url"), "video"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "audio"),
}
# Other tools read these beside a message's content, and no template here would.
_MISPLACED = {
    **dict.fromkeys(("images", "image", "image_url"), "put media in its content as parts, or pass images="),
    **dict.fromkeys(("videos", "video", "video_url"), "put media in its content as parts, or pass videos="),
    **dict.fromkeys(("audios", "audio", "audio_url"), "put media in its content as parts, or pass audios="),
    **dict.fromkeys(("attachments", "files"), "no model here takes such input"),
    **dict.fromkeys(("tools", "functions"), "pass tools="),
}


@dataclass(frozen=True)
class MediaPart:
    """An image, a video or a sound as the caller gave it. `options` holds its part's other keys, such as fps."""

    kind: MediaKind
    source: Any
    options: dict[str, Any] = field(default_factory=dict)


_Parts = list[str | MediaPart]


def read_messages(
    prompt: str | Sequence[Mapping[str, Any]], *, images: Any = None, videos: Any = None, audios: Any = None
) -> tuple[list[dict[str, Any]], list[MediaPart]]:
    """New messages for a chat template, and their media in order of appearance.

    Content without media becomes one string, which every template accepts. Other content becomes a list of
    {"type": "text", "text": ...}, {"type": "image"} and so on. Tool calls get the form that templates read,
    and a message's other keys pass through.

    `images`, `videos` and `audios` are each one source or a list of them. They fill the parts that name no source, in
    order; where there are no such parts, they go before the text of the last user turn.
    """
    if isinstance(prompt := from_cell(prompt), str):
        prompt = [{"role": "user", "content": prompt}]
    if not isinstance(prompt, Sequence) or isinstance(prompt, bytes | bytearray):
        raise InputError(f"a prompt must be a string or a list of messages, not {type(prompt).__name__}")
    if not prompt:
        raise InputError("the list of messages is empty")
    messages = [from_cell(message) for message in prompt]
    # Only a table gives a user's message the keys of an assistant's.
    padded = any(isinstance(m, Mapping) and m.get("role") == "user" and "tool_calls" in m for m in messages)
    turns = [_read_message(message, f"messages[{index}]", padded) for index, message in enumerate(messages)]
    given: dict[MediaKind, Any] = {"image": images, "video": videos, "audio": audios}
    for kind, sources in given.items():
        _attach(turns, kind, as_sources(sources, kind))
    media = [part for _, parts in turns for part in parts if isinstance(part, MediaPart)]
    return [{**message, "content": _template_content(parts)} for message, parts in turns], media


def _read_message(message: Any, where: str, padded: bool) -> tuple[dict[str, Any], _Parts]:
    if not isinstance(message, Mapping):
        raise InputError(f"{where} must be a dict with a role and content, not {type(message).__name__}")
    message = _without_nulls(message)
    role = message.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        raise InputError(f"{where} has the role {role!r}; the roles are {', '.join(_ROLES)}")
    if "function_call" in message:
        legacy = {"type": "function", "function": message.pop("function_call")}
        message["tool_calls"] = message.get("tool_calls") or [legacy]
    if "refusal" in message and not message.get("content"):
        message["content"] = message.pop("refusal")
    if not message.keys() & {"content", "tool_calls", "reasoning_content", "reasoning", "thinking"}:
        raise InputError(f"{where} has no content; its keys are {list(message)}")
    # Clients send an empty list for no calls, and Llama 3's template looks only for the key.
    if calls := read_tool_calls(message.pop("tool_calls", []), f"{where}.tool_calls", padded=padded):
        message["tool_calls"] = calls
    for key, remedy in _MISPLACED.items():
        if is_given(message.get(key)):
            raise InputError(f"{where} has the key {key!r}; {remedy}")
    content = message.get("content", "")
    if isinstance(content, str):
        content = [content]
    if not isinstance(content, list | tuple):
        raise InputError(f"{where}.content must be a string or a list of parts, not {type(content).__name__}")
    parts = [_read_part(part, f"{where}.content[{index}]") for index, part in enumerate(content)]
    return {**message, "role": _ROLES[role]}, parts


def _read_part(part: Any, where: str) -> str | MediaPart:
    if isinstance(part := from_cell(part), str):
        return part
    if not isinstance(part, Mapping):
        raise InputError(f"{where} must be a dict with a type, not {type(part).__name__}")
    keys = _without_nulls(part)
    part_type = keys.pop("type", next((name for name in (*_MEDIA_TYPES, "text") if name in keys), None))
    if not isinstance(part_type, str) or part_type not in (*_TEXT_TYPES, *_MEDIA_TYPES):
        raise InputError(f"{where} has the type {part_type!r}; the types are text, {', '.join(_MEDIA_TYPES)}")
    if key := _TEXT_TYPES.get(part_type):
        if not isinstance(keys.get(key), str):
            raise InputError(f"{where}.{key} must be a string, not {type(keys.get(key)).__name__}")
        if media := [name for name in _MISPLACED if is_given(keys.get(name))]:
            raise InputError(f"{where} is text, but has the key {media[0]!r}; give that a part of its own")
        return keys[key]
    kind = _MEDIA_TYPES[part_type]
    if isinstance(keys.get("input_audio"), Mapping) and "base64" not in keys:
        # The content says what its format is.
        keys["base64"] = keys.pop("input_audio").get("data")
    given = [key for key in (kind, f"{kind}_url", "url", "path", "base64") if key in keys]
    if len(given) > 1:
        raise InputError(f"{where} names its {kind} more than once: {' and '.join(given)}")
    source = keys.pop(given[0]) if given else None
    if given == [f"{kind}_url"] and isinstance(source, Mapping):
        keys |= _without_nulls(source)
        if (source := keys.pop("url", None)) is None:
            raise InputError(f"{where}.{kind}_url has no url")
    if keys.pop("detail", None) == "low":
        warnings.warn('"detail": "low" does not shrink a picture here; use max_pixels', stacklevel=2)
    # A table of text and pictures may fill the other kind's key with an empty string.
    keys = {key: value for key, value in keys.items() if key != "text" or value != ""}
    if given == ["base64"] and isinstance(source, str) and not source.startswith("data:"):
        source = f"data:;base64,{source}"  # Bare, it would be taken for a path.
    return MediaPart(kind, file_in(source), keys)


def is_given(value: Any) -> bool:
    """Tables write an absent value as null, as an empty list or as an empty string."""
    value = from_cell(value)
    return value is not None and not (isinstance(value, str | list | tuple) and not value)


def _without_nulls(values: Mapping[str, Any]) -> dict[str, Any]:
    """API clients and Arrow data sets write every absent key as null."""
    return {key: from_cell(value) for key, value in values.items() if not is_gap(value)}


def as_sources(given: Any, kind: MediaKind) -> list[Any]:
    is_pair = isinstance(given, tuple) and any(isinstance(item, numbers.Number) for item in given)
    if kind == "audio" and (is_pair or getattr(getattr(given, "dtype", None), "kind", "O") in "fiu"):
        raise InputError("samples need their rate: give zoo.Audio(samples, rate)")
    if (given := from_cell(given)) is None:
        return []
    # An open file is an iterator and a named tuple is a tuple, yet each is a single source.
    several = (
        isinstance(given, list | tuple | Iterator) and not hasattr(given, "read") and not hasattr(given, "_fields")
    )
    sources = list(given) if several else [given]
    for index, source in enumerate(sources):
        if source is None:
            raise InputError(f"{kind}s[{index}] is None")
    return [file_in(from_cell(source)) for source in sources]


def _attach(turns: list[tuple[dict[str, Any], _Parts]], kind: MediaKind, sources: list[Any]) -> None:
    placeholders = [
        (parts, index, part)
        for _, parts in turns
        for index, part in enumerate(parts)
        if isinstance(part, MediaPart) and part.kind == kind and part.source is None
    ]
    if placeholders:
        if len(placeholders) != len(sources):
            raise InputError(
                f"the messages have {len(placeholders)} {kind} part(s) without a source, "
                f"but {kind}s= gives {len(sources)}"
            )
        for (parts, index, part), source in zip(placeholders, sources, strict=True):
            parts[index] = replace(part, source=source)
    elif sources:
        user_turns = [parts for message, parts in turns if message["role"] == "user"]
        if not user_turns:
            raise InputError(f"{kind}s= was given, but there is no user message to put them in")
        parts = user_turns[-1]
        first_text = next((index for index, part in enumerate(parts) if isinstance(part, str)), len(parts))
        parts[first_text:first_text] = [MediaPart(kind, source) for source in sources]


def _template_content(parts: _Parts) -> str | list[dict[str, str]]:
    texts = [part for part in parts if isinstance(part, str)]
    if len(texts) == len(parts):
        return "".join(texts)
    return [{"type": "text", "text": part} if isinstance(part, str) else {"type": part.kind} for part in parts]
