"""Sorting a call's keywords into how the prompt is rendered and how tokens are chosen."""

import dataclasses
import difflib
from collections.abc import Mapping
from typing import Any

from zoo.errors import InputError
from zoo.generation.settings import Settings
from zoo.inputs.processor import PromptOptions

_PROMPT_KEYS = tuple(field.name for field in dataclasses.fields(PromptOptions))
_SETTING_KEYS = tuple(field.name for field in dataclasses.fields(Settings))
_OTHER_NAMES = {
    "do_sample": "temperature (0 is greedy)",
    "max_tokens": "max_new_tokens",
    "max_length": "max_new_tokens",
    "stop_strings": "stop",
    "chat_template_kwargs": "template_options",
}


def prompt_options(options: Mapping[str, Any]) -> PromptOptions:
    check_names(options, _PROMPT_KEYS)
    for key in ("template_options", "image_options", "video_options"):
        if not isinstance(options.get(key) or {}, Mapping):
            raise InputError(f"{key} must be a dict, not {options[key]!r}")
    return PromptOptions(**{key: value for key, value in options.items() if value is not None})


def split_options(defaults: Settings, options: Mapping[str, Any]) -> tuple[PromptOptions, Settings]:
    """An option that is None keeps its default."""
    check_names(options, _PROMPT_KEYS + _SETTING_KEYS)
    changes = {key: value for key, value in options.items() if key in _SETTING_KEYS and value is not None}
    rendering = {key: value for key, value in options.items() if key in _PROMPT_KEYS}
    return prompt_options(rendering), dataclasses.replace(defaults, **changes)


def check_names(options: Mapping[str, Any], known: tuple[str, ...]) -> None:
    for name in options:
        if name not in known:
            close = _OTHER_NAMES.get(name) or "".join(difflib.get_close_matches(name, known, n=1))
            hint = f"did you mean {close}?" if close else f"the options are {', '.join(known)}"
            raise InputError(f"unknown option {name}; {hint}")
