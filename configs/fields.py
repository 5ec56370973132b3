"""JSON from outside: held to a depth that can be recursed through, and read with errors that name file and key."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from zoo.errors import ConfigError

MAX_NESTING = 100
TOO_DEEP = f"nested deeper than the limit of {MAX_NESTING} levels"

# Far above any real model's sizes, and small enough that whatever is made from them overflows nothing.
MAX_SIZE, MAX_MAGNITUDE = 2**24, 1e30
_REQUIRED: Any = object()


def parse_json(content: bytes, source: str) -> dict[str, Any]:
    """The object in a JSON file. UTF-8, UTF-16 and UTF-32 are read, with or without a byte-order mark."""
    try:
        values = load_json(content)
    except ValueError as error:
        raise ConfigError(f"{source} is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise ConfigError(f"{source} must hold a JSON object, not a {type(values).__name__}")
    return values


class Fields:
    """One JSON object. A key whose value is null counts as absent; a getter without a default requires its key.

    `consulted` collects the dotted keys that were looked at, here or in a section, so that the rest can be reported.
    """

    def __init__(self, values: Mapping[str, Any], source: str = "config.json", prefix: str = "") -> None:
        self.values = values
        self.source = source
        self.prefix = prefix
        self.consulted: set[str] = set()

    def __contains__(self, key: str) -> bool:
        self.consulted.add(self.prefix + key)
        return self.values.get(key) is not None

    def error(self, key: str, problem: str) -> ConfigError:
        return ConfigError(f"{self.source}: {self.prefix}{key} {problem}")

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        if key in self:
            return self.values[key]
        if default is _REQUIRED:
            raise self.error(key, "is missing")
        return default

    def section(self, key: str, default: Mapping[str, Any] = _REQUIRED) -> "Fields":
        value = self.get(key, default)
        if not isinstance(value, Mapping):
            raise self.error(key, f"must be an object, not {value!r}")
        section = Fields(value, self.source, f"{self.prefix}{key}.")
        section.consulted = self.consulted
        return section

    def ignore(self, *keys: str) -> None:
        """Mark keys that are known not to affect the result."""
        self.consulted.update(self.prefix + key for key in keys)

    def integer(self, key: str, default: int = _REQUIRED, *, minimum: int = 1, maximum: int = MAX_SIZE) -> int:
        return self._as_integer(key, self.get(key, default), minimum, maximum)

    def integers(self, key: str, default: Collection[int] = _REQUIRED, *, minimum: int = 0) -> tuple[int, ...]:
        return tuple(self._as_integer(key, item, minimum, MAX_SIZE) for item in self.sequence(key, default))

    def number(self, key: str, default: float = _REQUIRED, *, positive: bool = True) -> float:
        return self._as_number(key, self.get(key, default), positive)

    def numbers(self, key: str, default: Collection[float] = _REQUIRED) -> tuple[float, ...]:
        return tuple(self._as_number(key, item, False) for item in self.sequence(key, default))

    def sequence(self, key: str, default: Collection[Any] = _REQUIRED) -> tuple[Any, ...]:
        value = self.get(key, default)
        if not isinstance(value, list | tuple):
            raise self.error(key, f"must be a list, not {value!r}")
        return tuple(value)

    def flag(self, key: str, default: bool = _REQUIRED) -> bool:
        value = self.get(key, default)
        if value not in (True, False):
            raise self.error(key, f"must be true or false, not {value!r}")
        return bool(value)

    def choice(self, key: str, options: Collection[str], default: str = _REQUIRED) -> str:
        value = self.get(key, default)
        if not isinstance(value, str) or value not in options:
            raise self.error(key, f"is {value!r}, which is not implemented; supported: {', '.join(options)}")
        return value

    def expect(self, **implemented: Any) -> None:
        """Refuse each of these keys unless it is absent or has the one value that is implemented."""
        for key, value in implemented.items():
            if key in self and self.values[key] != value:
                supported = json.dumps(value)
                raise self.error(key, f"is {self.values[key]!r}, which is not implemented; only {supported} is")

    def _as_integer(self, key: str, value: Any, minimum: int, maximum: int) -> int:
        whole = isinstance(value, int) or (isinstance(value, float) and value.is_integer())
        if isinstance(value, bool) or not whole or value < minimum:
            raise self.error(key, f"must be a whole number of at least {minimum}, not {value!r}")
        if value > maximum:
            raise self.error(key, f"is {value}, above the limit of {maximum:,}")
        return int(value)

    def _as_number(self, key: str, value: Any, positive: bool) -> float:
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise self.error(key, f"must be a number, not {value!r}")
        if value and not 1 / MAX_MAGNITUDE <= abs(value) <= MAX_MAGNITUDE:
            raise self.error(key, f"is {value}, outside the limits of {1 / MAX_MAGNITUDE:.0e} to {MAX_MAGNITUDE:.0e}")
        if positive and value <= 0:
            raise self.error(key, f"must be above 0, not {value!r}")
        return float(value)


def load_json(text: str | bytes, *, strict: bool = True) -> Any:
    """As `json.loads`. Whatever is wrong with the text, the error is a `ValueError`."""
    try:
        value = json.loads(text, strict=strict)
        if not is_too_deep(value):
            return value
    except RecursionError:
        pass
    raise ValueError(f"it is {TOO_DEEP}")


def is_too_deep(value: Any, levels: int = MAX_NESTING) -> bool:
    """Whether lists and dicts are nested beyond `levels`, as they are in one that contains itself."""
    if isinstance(value, str | int | float) or not isinstance(value, list | tuple | Mapping):
        return False
    children = value.values() if isinstance(value, Mapping) else value
    return not levels or any(is_too_deep(child, levels - 1) for child in children)
