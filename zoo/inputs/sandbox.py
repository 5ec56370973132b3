"""The Jinja dialect of chat templates. They come with checkpoints, so they run sandboxed and see only plain data."""

import json
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import numpy as np
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


class _GenerationTag(jinja2.ext.Extension):
    """{% generation %} marks the assistant's words for training and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = parser.stream.expect("name:generation").lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which is not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _format_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def template_environment() -> jinja2.Environment:
    environment = ImmutableSandboxedEnvironment(
        extensions=[jinja2.ext.loopcontrols, _GenerationTag], trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(tojson=_to_json)
    environment.globals.update(raise_exception=_refuse, strftime_now=_format_now)
    return environment


def plain_data(value: Any, edit_text: Callable[[str], str] = str.__str__) -> Any:
    """A copy of `value` made of JSON's types, with `edit_text` applied to every string and key.

    Any other object is reduced to the name of its type: the sandbox would let a template call `image.save`.
    """
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str):
        return edit_text(value)
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, Mapping):
        return {plain_data(key, edit_text): plain_data(item, edit_text) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [plain_data(item, edit_text) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if hasattr(value, "model_dump"):  # Tool calls as API clients return them.
        return plain_data(value.model_dump(), edit_text)
    return f"<{type(value).__name__}>"
