"""Recording and editing named values on the device.

A position here is a token's index among the real tokens of its row, so neither padding nor chunking moves it.
Values come as [batch, length, ...], in which row b holds `counts[b]` real tokens, from position `starts[b]` on.
"""

import dataclasses
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from zoo.layers.taps import Recurrence, Tap
from zoo.models.computation import Computation

TOWER_VALUES = ("tower_hidden", "tower_features", "deepstack_features")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Change:
    """`function(arrays, one token's value, row, position)` replaces the value from each of `firsts` up to its end."""

    function: Computation = dataclasses.field(metadata={"static": True})
    arrays: list[jax.Array]
    rows: Any  # [batch]: what the function is told that each row is
    firsts: Any  # [batch, ranges]
    ends: Any  # [batch, ranges]


class Site(NamedTuple):
    """What happens to one value of one layer.

    `wanted` has the positions [batch, n] to record under each name, or None for the value just as the pass has it.
    """

    changes: tuple[Change, ...]
    wanted: dict[str, Any]


# Both by name and layer, which is 0 for a value that has none. A position that a pass does not hold records zeros.
Probe = dict[tuple[str, int], Site]
Recorded = dict[tuple[str, int], jax.Array]


class ProbeTap(Tap):
    """One pass of a probe over a run of tokens. It lives inside a pure function, which returns its `recorded`."""

    def __init__(self, probe: Probe, starts: jax.Array, counts: jax.Array) -> None:
        self.recorded: Recorded = {}
        self.seen: set[str] = set()
        self._probe, self._starts, self._counts = probe, starts, counts

    def __call__(self, name: str, value: jax.Array, layer: int = 0) -> jax.Array:
        self.seen.add(name)
        if (site := self._probe.get((name, layer))) is None:
            return value
        value, kept = _visit(site, value, self._starts, self._counts)
        self.recorded |= {(label, layer): array for label, array in kept.items()}
        return value

    def recurrence(self, name: str, rule: Recurrence) -> Recurrence:
        self.seen.add(name)
        if (site := self._probe.get((name, 0))) is None:
            return rule

        def token_by_token(*arguments: jax.Array) -> tuple[jax.Array, jax.Array]:
            outputs, state, kept = _recur(site, rule, arguments[:-1], arguments[-1], self._starts, self._counts)
            self.recorded |= {(label, 0): array for label, array in kept.items()}
            return outputs, state

        return token_by_token

    def watches(self, *names: str) -> bool:
        return any((name, 0) in self._probe for name in names)

    def take(self, recorded: Recorded, layer: int) -> None:
        """Adds what a `part` of the probe recorded."""
        self.recorded |= {(label, layer): array for (label, _), array in recorded.items()}


def column_positions(valid: Any) -> Any:
    """The positions that record a pass without a cache column by column, from its mask [batch, length]."""
    return valid.cumsum(axis=1, dtype=jnp.int32) * valid - 1


def keys_by_column(pattern: jax.Array, positions: Any) -> jax.Array:
    """[batch, queries, heads, keys], with the keys moved from their `column_positions` back to their columns."""
    return jnp.take_along_axis(pattern, positions[:, None, None], axis=-1) * (positions >= 0)[:, None, None]


def part(probe: Probe, names: Collection[str], layer: int) -> Probe:
    """These values of one layer, as if it were layer 0, so that layers that are probed alike share a program."""
    return {(name, 0): probe[name, layer] for name in names if (name, layer) in probe}


def of_rows(probe: Probe, rows: Any) -> Probe:
    """The probe for a batch of these rows [n]."""

    def cut(one: Change) -> Change:
        return Change(one.function, one.arrays, one.rows[rows], one.firsts[rows], one.ends[rows])

    return {
        key: Site(tuple(map(cut, site.changes)), {label: wanted[rows] for label, wanted in site.wanted.items()})
        for key, site in probe.items()
    }


def at_positions(probe: Probe, positions: jax.Array) -> Probe:
    """The same probe, recording at `positions` [batch, n] instead."""
    return {key: site._replace(wanted=dict.fromkeys(site.wanted, positions)) for key, site in probe.items()}


def joined(earlier: Recorded, later: Recorded) -> Recorded:
    """The records of two passes over different tokens."""
    return earlier | {key: earlier[key] + array if key in earlier else array for key, array in later.items()}


@jax.jit
def _visit(
    site: Site, value: jax.Array, starts: jax.Array, counts: jax.Array
) -> tuple[jax.Array, dict[str, jax.Array]]:
    for change in site.changes:
        value = _changed(change, value, starts, counts)
    return value, {
        label: value if wanted is None else _picked(value, wanted - starts[:, None], counts)
        for label, wanted in site.wanted.items()
    }


def _changed(change: Change, value: jax.Array, starts: jax.Array, counts: jax.Array) -> jax.Array:
    batch, length = value.shape[:2]
    positions = starts[:, None] + jnp.arange(length)
    in_range = (change.firsts[:, None] <= positions[..., None]) & (positions[..., None] < change.ends[:, None])
    chosen = in_range.any(axis=-1) & (jnp.arange(length) < counts[:, None])
    # A chosen token stands in for the others: on padding the function could give NaN, which a gradient would keep.
    rows, columns = jnp.divmod(jnp.where(chosen.ravel(), jnp.arange(batch * length), chosen.argmax()), length)
    each_token = jax.vmap(change.function, in_axes=(None, 0, 0, 0))
    changed = each_token(change.arrays, value[rows, columns], change.rows[rows], positions[rows, columns])
    return _where(chosen, changed.reshape(value.shape).astype(value.dtype), value)


def _picked(value: jax.Array, columns: jax.Array, counts: jax.Array) -> jax.Array:
    """These `columns` [batch, n] of the value, and zeros for those that are not among the first `counts`."""
    picked = value[jnp.arange(len(value))[:, None], jnp.clip(columns, 0, value.shape[1] - 1)]
    return _where((columns >= 0) & (columns < counts[:, None]), picked, 0)


def _where(mask: jax.Array, chosen: jax.Array, otherwise: Any) -> jax.Array:
    return jnp.where(jnp.expand_dims(mask, range(mask.ndim, chosen.ndim)), chosen, otherwise)


def _recur(
    site: Site, rule: Recurrence, tokens: tuple[jax.Array, ...], state: jax.Array, starts: jax.Array, counts: jax.Array
) -> tuple[jax.Array, jax.Array, dict[str, jax.Array]]:
    """Runs the rule one token at a time, because its chunked form never makes the states in between.

    Only the wanted states are held, each in the first slot that asks for it.
    """
    batch, length = tokens[0].shape[:2]
    columns = {label: wanted - starts[:, None] for label, wanted in site.wanted.items()}

    def step(carry: Any, token: Any) -> tuple[Any, jax.Array]:
        (state, kept), (column, parts) = carry, token
        output, state = rule(*(one[:, None] for one in parts), state)
        for change in site.changes:
            state = _changed(change, state[:, None], starts + column, counts - column)[:, 0]
        for label, wanted in columns.items():
            slots = jnp.where((wanted == column).any(axis=1), (wanted == column).argmax(axis=1), wanted.shape[1])
            kept = kept | {label: kept[label].at[jnp.arange(batch), slots].set(state, mode="drop")}
        return (state, kept), output[:, 0]

    blank = {label: jnp.zeros((*wanted.shape, *state.shape[1:]), state.dtype) for label, wanted in columns.items()}
    by_token = jnp.arange(length), [one.swapaxes(0, 1) for one in tokens]
    (state, kept), outputs = lax.scan(step, (state, blank), by_token)
    for label, wanted in columns.items():
        first_slots = (wanted[:, :, None] == wanted[:, None]).argmax(axis=-1)
        states = kept[label][jnp.arange(batch)[:, None], first_slots]
        kept[label] = _where((wanted >= 0) & (wanted < counts[:, None]), states, 0)
    return outputs.swapaxes(0, 1), state, kept
