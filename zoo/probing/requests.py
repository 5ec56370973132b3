"""What a caller asks of a pass: values to record, values to edit, and their positions as arrays for a batch."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from zoo.errors import InputError
from zoo.inputs.batch import is_traced
from zoo.probing.values import SOURCES, check_name

_NO_END = 2**31 - 1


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


@dataclasses.dataclass(frozen=True)
class Extent:
    """Row b has a prompt of `prompts[b]` tokens, and at most `totals[b]` in all. Both may be traced.

    `longest` bounds the totals. The caller gave `count` rows, and knows this one as `rows[b]`.
    """

    prompts: Any
    totals: Any
    longest: int
    rows: np.ndarray
    count: int

    def ranges(self, name: str, positions: Any) -> tuple[Any, Any]:
        """The first position of each chosen run, and the one after its last, both [batch, runs]."""
        if positions is not None and not isinstance(positions, slice):
            listed = self._listed(name, positions)
            return listed, listed + 1
        start, stop = _bounds(name, positions or slice(None))
        xp = jnp if is_traced(self.prompts) else np
        bounds = (xp.maximum(self.prompts * (bound < 0) + bound, 0) for bound in (start, stop))
        firsts, ends = (bound.astype(np.int32)[:, None] for bound in bounds)
        return firsts, ends

    def wanted(self, name: str, positions: Any) -> Any:
        """The chosen positions [batch, n]. A row that has fewer than another ends in -1."""
        if positions is not None and not isinstance(positions, slice):
            return self._listed(name, positions)
        firsts, ends = self.ranges(name, positions)
        xp = jnp if is_traced(self.prompts) else np
        ends = xp.minimum(ends, self.totals[:, None])
        if is_traced(self.prompts):
            most = max(len(range(length)[positions or slice(None)]) for length in range(self.longest + 1))
        else:
            most = (ends - firsts).max()
        if most <= 0:
            raise InputError(f"the positions {positions} of {name} hold none of the {self.longest} tokens")
        listed = firsts + np.arange(most, dtype=np.int32)
        return xp.where(listed < ends, listed, -1)

    def _listed(self, name: str, positions: Any) -> Any:
        xp = jnp if is_traced(positions, self.prompts) else np
        try:
            given = xp.atleast_1d(xp.asarray(positions))
        except (ValueError, TypeError):
            given = np.zeros(0)
        if (
            not jnp.issubdtype(given.dtype, jnp.integer)
            or not given.size
            or given.shape[:-1] not in ((), (self.count,))
        ):
            raise InputError(
                f"the positions of {name} must be a slice or whole numbers, [n] or [{self.count}, n], not {positions!r}"
            )
        given = xp.broadcast_to(given, (self.count, given.shape[-1]))[self.rows]
        listed = xp.where(given < 0, given + self.prompts[:, None], given)
        if xp is np and (outside := np.argwhere((listed < 0) | (listed >= self.totals[:, None]))).size:
            row, column = outside[0]
            tokens = (self.prompts if given[row, column] < 0 else self.totals)[row]
            raise InputError(
                f"position {given[row, column]} of {name} is outside the {tokens} tokens of row {self.rows[row]}"
            )
        return listed.astype(np.int32)


def _bounds(name: str, positions: slice) -> tuple[int, int]:
    start, stop = positions.start or 0, _NO_END if positions.stop is None else positions.stop
    if positions.step not in (None, 1) or not all(isinstance(bound, numbers.Integral) for bound in (start, stop)):
        raise InputError(f"a slice of positions of {name} needs plain whole numbers and no step; give a list instead")
    return max(min(int(start), _NO_END), -_NO_END), max(min(int(stop), _NO_END), -_NO_END)
