"""What a caller asks of a pass: values to record, and values to edit."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from zoo.errors import InputError
from zoo.probing.values import SOURCES, check_name


class Place(NamedTuple):
    """Where an edited value lies. `row` and `position` are traced scalars; `layer` is None for a value without one."""

    row: jax.Array
    position: jax.Array
    layer: int | None


@dataclasses.dataclass(frozen=True, eq=False)
class Record:
    """Keep the value `name`, as it is after any edits.

    Args:
        layers: A number, a list or a slice. By default every layer that has the value.
        positions: A number, a list [n] or [batch, n], or a slice. They count a row's real tokens, back from the end
            of the prompt if negative. By default all.
    """

    name: str
    layers: Any = None
    positions: Any = None

    def __post_init__(self) -> None:
        check_name(self.name)


@dataclasses.dataclass(frozen=True, eq=False)
class Edit:
    """Replace the value `name` by `function(value)`, or by `function(value, place)` if it needs two arguments.

    The function is traced, and sees one token's value. `layers` and `positions` are as in `Record`.
    """

    name: str
    function: Callable[..., Any]
    layers: Any = None
    positions: Any = None

    def __post_init__(self) -> None:
        check_name(self.name)
        if self.name in SOURCES:
            raise InputError(f"{self.name} can only be recorded; edit {SOURCES[self.name]}, which it comes from")
        if not callable(self.function):
            raise InputError(f"an edit of {self.name} needs a function, not {type(self.function).__name__}")


def as_records(record: Any) -> tuple[Record, ...]:
    """From a name, a `Record`, or a list of either."""
    records = tuple(one if isinstance(one, Record) else Record(one) for one in _listed(record))
    names = [one.name for one in records]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"{repeated[0]} is recorded twice; list its layers and positions in one Record")
    return records


def as_edits(edit: Any) -> tuple[Edit, ...]:
    """From an `Edit` or a list of them."""
    for one in _listed(edit):
        if not isinstance(one, Edit):
            raise InputError(f"edit takes zoo.Edit(name, function) or a list of them, not a {type(one).__name__}")
    return _listed(edit)


def _listed(given: Any) -> tuple[Any, ...]:
    return () if given is None else tuple(given) if isinstance(given, list | tuple) else (given,)
