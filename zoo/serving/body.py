"""The fields of a request. Each is taken once, so that one which nothing reads is an error."""

import json
import reprlib
from collections.abc import Mapping
from typing import Any

from zoo.serving.errors import RequestError

_KINDS = {
    str: "a string",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
    bytes: "a file",
}


class Body:
    """A field that is null counts as absent. `path` leads to these fields from the top of the request."""

    def __init__(self, values: Mapping[str, Any], path: str = "") -> None:
        self._left, self._path = {name: value for name, value in values.items() if value is not None}, path

    def take(self, name: str, *kinds: type, default: Any = None) -> Any:
        value = self._left.pop(name, None)
        value = int(value) if int in kinds and type(value) is float and value.is_integer() else value
        if value is not None and type(value) not in kinds and not (type(value) is int and float in kinds):
            raise self.error(name, f"must be {' or '.join(_KINDS[kind] for kind in kinds)}, not {reprlib.repr(value)}")
        return default if value is None else value

    def need(self, name: str, *kinds: type) -> Any:
        if (value := self.take(name, *kinds)) is None:
            raise self.error(name, "is required")
        return value

    def count(self, name: str, least: int, most: int) -> int | None:
        if (value := self.take(name, int)) is not None and not least <= value <= most:
            raise self.error(name, f"must be from {least} to {most}, not {value}")
        return value

    def choice(self, name: str, *choices: str) -> str:
        """The first is the default."""
        if (value := self.take(name, str, default=choices[0])) not in choices:
            raise self.error(name, f"must be {' or '.join(choices)}, not {reprlib.repr(value)}")
        return value

    def section(self, name: str) -> "Body":
        return Body(self.take(name, dict, default={}), f"{self._path}{name}.")

    def only(self, **neutral: Any) -> None:
        """Fields that are not implemented, each with the value that asks for nothing, or a tuple of such."""
        for name, value in neutral.items():
            values = value if isinstance(value, tuple) else (value,)
            if self._left.pop(name, values[0]) not in values:
                listed = " or ".join(map(json.dumps, values))
                raise self.error(name, f"is not supported, except as {listed}", "unsupported_value")

    def drop(self, **unset: Any) -> None:
        """Fields, each with a value by which some clients say that it is not set."""
        for name, value in unset.items():
            if type(self._left.get(name)) is type(value) and self._left[name] == value:
                del self._left[name]

    def allow(self, *names: str) -> None:
        """Fields that by their meaning have no effect on the answer."""
        self._left = {name: value for name, value in self._left.items() if name not in names}

    def finish(self) -> None:
        # Clients send an empty list for what they do not use, such as "functions".
        for name in (name for name, value in self._left.items() if value != []):
            raise self.error(name[:100], "is not supported", "unsupported_parameter")

    def error(self, name: str, problem: str, code: str | None = None) -> RequestError:
        return RequestError(f"{self._path}{name} {problem}", f"{self._path}{name}", code=code)
