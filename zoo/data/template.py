"""A text with the names of columns in braces."""

import string
from collections.abc import Mapping
from typing import Any

from zoo.errors import InputError

BRACES = "to write a brace itself, double it: {{ and }}"


class Template:
    """What is filled in is never read as a template again."""

    def __init__(self, field: str, text: Any) -> None:
        if not isinstance(text, str) or not text:
            raise InputError(f'{field} must be a text such as "Is the {{part}} damaged?", not {text!r:.80}')
        try:
            parts = list(string.Formatter().parse(text))
        except ValueError as error:
            raise InputError(f"the braces of {field} do not enclose names of columns ({error}); {BRACES}") from None
        self.text = text
        # All that is between the braces is the name: there are no formats, attributes or indices.
        self._parts = [
            (literal, name if name is None else name + (f"!{flag}" if flag else "") + (f":{spec}" if spec else ""))
            for literal, name, spec, flag in parts
        ]
        self.names = [name for _, name in self._parts if name is not None]

    def filled(self, texts: Mapping[str, str]) -> str:
        return "".join(literal + ("" if name is None else texts[name]) for literal, name in self._parts)
