"""Checks that the arguments of many calls share."""

import difflib
import math
import operator
from collections.abc import Mapping
from typing import Any

from zoo.errors import InputError


def is_count(value: Any, least: int = 1, most: float = math.inf) -> bool:
    """Whether it is a whole number in this range. NumPy's and JAX's count, but True and 2.0 do not."""
    try:
        return not isinstance(value, bool) and least <= operator.index(value) <= most
    except TypeError:
        return False


def whole_number(name: str, value: Any, least: int = 1, most: float = math.inf, meaning: str = "") -> int:
    """`meaning` explains the range in the error."""
    if not is_count(value, least, most):
        bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise InputError(f"{name} must be a whole number {bounds}{meaning and f' ({meaning})'}, not {value!r}")
    return int(value)


def check_names(options: Mapping[str, Any], known: tuple[str, ...], ours_for: Mapping[str, str] | None = None) -> None:
    """`ours_for` has what to use in place of other libraries' names."""
    for name in options:
        if name not in known:
            close = (ours_for or {}).get(name) or "".join(difflib.get_close_matches(name, known, n=1))
            hint = f"did you mean {close}?" if close else f"the options are {', '.join(known)}"
            raise InputError(f"unknown option {name}; {hint}")
