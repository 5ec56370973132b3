"""The fields of a job's or a training set's row that shape its prompt, under the names that other tools give them."""

import dataclasses
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from zoo.configs.fields import load_json
from zoo.errors import InputError
from zoo.inputs.cells import from_cell, is_gap
from zoo.inputs.messages import is_given
from zoo.inputs.processor import THINKING, PromptOptions
from zoo.inputs.tools import read_tools

# Our name comes first.
PROMPT_FIELDS = (
    ("images", "image"),
    ("videos", "video"),
    ("audios", "audio"),
    ("system", "system_prompt"),
    ("tools", "functions"),
    ("template_options", "chat_template_kwargs"),
    ("enable_thinking",),
    ("reasoning_effort",),
    ("image_options",),
    ("video_options",),
    ("audio_options",),
)
_MERGED = ("template_options", "image_options", "video_options", "audio_options")
_SWITCHES = ("enable_thinking", "raw", "add_generation_prompt", "continue_final_message")


def given_fields(row: Mapping[Any, Any], fields: tuple[tuple[str, ...], ...]) -> dict[str, Any]:
    """Those of `fields` that the row has a value for, each under its first name."""
    found = {}
    for names in fields:
        if present := [name for name in names if name in row and is_given(row[name])]:
            value = from_cell(row[present[0]])
            # A value may be gone through more than once. An open file is an iterator too, but is one source.
            value = list(value) if isinstance(value, Iterator) and not hasattr(value, "read") else value
            found[names[0]] = (
                [_wrapped(tool) for tool in read_tools(value) or ()] if present[0] == "functions" else value
            )
            for other in present[1:]:
                warnings.warn(f'a row\'s "{other}" is not read beside its "{present[0]}"', stacklevel=2)
    return found


def unread_inputs(row: Mapping[Any, Any], fields: Mapping[str, Any]) -> dict[str, str]:
    """Fields that other tools would show to the model, each with what to do in its place."""
    remedies = {"multi_modal_data": 'use "images", "videos" and "audios"'}
    # Beside the media themselves, these only say where they came from.
    if not fields.keys() & {"images", "videos", "audios"} and not _has_parts(row):
        for kind in ("image", "video", "audio"):
            names = (f"{kind}_{suffix}" for suffix in ("url", "urls", "path", "paths"))
            remedies |= dict.fromkeys(names, f'use "{kind}s"')
    for name, remedy in (("history", 'write the turns as "messages"'), ("documents", 'use "template_options"')):
        if name in row and isinstance(from_cell(row[name]), list | tuple):
            remedies[name] = remedy
    return {name: remedy for name, remedy in remedies.items() if name in row and is_given(row[name])}


def options_with(options: PromptOptions, fields: Mapping[str, Any]) -> PromptOptions:
    """`options`, overruled by what a row says."""
    changes = {name: fields[name] for name in ("tools", "reasoning_effort", *_SWITCHES) if name in fields}
    for name in _MERGED:
        if name in fields:
            own = _dict_in(fields[name], name)
            for key in own.keys() & THINKING if name == "template_options" else ():
                changes.setdefault(key, own.pop(key))
            changes[name] = {**getattr(options, name), **own}
    for name in changes.keys() & _SWITCHES:
        if changes[name] not in (True, False):
            raise InputError(f'"{name}" must be true or false, not {changes[name]!r}')
        changes[name] = bool(changes[name])
    return dataclasses.replace(options, **changes)


def with_system(prompt: Any, own: Any, default: str | None = None) -> Any:
    """The prompt, opened by a row's `own` system message, or by `default` if it has none."""
    if own is None and default is None:
        return prompt
    if not isinstance(own, str | None):
        raise InputError(f'"system" must be text, not {type(own).__name__}')
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt := from_cell(prompt), str) else prompt
    opening = from_cell(turns[0]) if isinstance(turns, list | tuple) and turns else None
    if not isinstance(opening, Mapping):
        raise InputError("a system message needs a prompt that is text or a list of messages")
    if opening.get("role") not in ("system", "developer"):
        return [{"role": "system", "content": default if own is None else own}, *turns]
    if own is not None and own != opening.get("content"):
        raise InputError('the row has "system", and its messages open with another system message; keep one')
    return turns


def _wrapped(function: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's older "functions" are its tools without their wrapping."""
    return function if "function" in function else {"type": "function", "function": function}


def _has_parts(row: Mapping[Any, Any]) -> bool:
    turns = from_cell(row.get("messages"))
    contents = (turn.get("content") for turn in turns if isinstance(turn, Mapping)) if isinstance(turns, list) else ()
    lists = (parts for parts in map(from_cell, contents) if isinstance(parts, list))
    return any(isinstance(part, Mapping) and part.get("type") != "text" for parts in lists for part in parts)


def _dict_in(value: Any, name: str) -> dict[str, Any]:
    try:
        parsed = load_json(value, strict=False) if isinstance(value, str) else value
    except ValueError:
        parsed = None
    if not isinstance(parsed, Mapping):
        raise InputError(f'"{name}" must be an object or its JSON text, not {value!r}')
    return {key: from_cell(item) for key, item in parsed.items() if not is_gap(item)}
