"""What the expert caches share: slots on the device, which threads take turns at, and which experts these hold.

The choice is written for numpy and JAX alike, since the host or the device may be in charge.
"""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from zoo.configs.decoder import Gating
from zoo.layers.experts import NO_EXPERT
from zoo.layers.weights import Params
from zoo.models.offloaded import CacheLease, OffloadedExperts


class Directory(NamedTuple):
    """`owners` and `last_used` are [slots]. The counts are of experts, once for each time that they are wanted."""

    owners: Any
    last_used: Any
    hits: Any
    misses: Any

    @classmethod
    def empty(cls, slots: int) -> "Directory":
        return cls(np.full(slots, NO_EXPERT, np.int32), np.zeros(slots, np.uint32), np.uint32(0), np.uint32(0))


class Admission(NamedTuple):
    """The first `arrivals` of `oldest` [slots] are to be filled with their new owners.

    `slot_of` [experts] is `NO_EXPERT` for all but those admitted, and `waiting` [experts] marks those left out.
    """

    directory: Directory
    oldest: Any
    arrivals: Any
    slot_of: Any
    waiting: Any

    def slots(self, ids: Any) -> Any:
        xp = self.slot_of.__array_namespace__()
        return xp.where(ids < len(self.slot_of), self.slot_of[xp.minimum(ids, len(self.slot_of) - 1)], NO_EXPERT)


def admit(directory: Directory, wanted: Any) -> Admission:
    """As many of the `wanted` [experts] as fit, those that are there first, in place of the least recently used."""
    xp, (owners, last_used, hits, misses) = wanted.__array_namespace__(), directory
    experts, now = xp.arange(len(wanted)), last_used.max() + 1
    found = (owners[:, None] == experts) & wanted
    present, absent = found.any(axis=0), wanted & ~found.any(axis=0)
    last_used = xp.where(found.any(axis=1), now, last_used)
    oldest, turn = xp.argsort(last_used, stable=True), xp.cumsum(absent) - 1
    arriving = absent & (turn < len(owners) - present.sum())
    slot_of = xp.where(arriving, oldest[turn % len(owners)], xp.where(present, found.argmax(axis=0), NO_EXPERT))
    taken = xp.arange(len(owners))[:, None] == slot_of
    directory = Directory(
        xp.where(taken.any(axis=1), taken.argmax(axis=1), owners).astype(np.int32),
        xp.where(taken.any(axis=1), now, last_used),
        hits + present.sum(dtype=np.uint32),
        misses + arriving.sum(dtype=np.uint32),
    )
    return Admission(directory, oldest, arriving.sum(), slot_of.astype(np.int32), absent & ~arriving)


@dataclass(frozen=True)
class CacheCounts:
    """By layer. An expert counts once for each step or prefill chunk that needs it."""

    hits: dict[int, int]
    misses: dict[int, int]

    @property
    def hit_rate(self) -> float:
        hits = sum(self.hits.values())
        return hits / max(hits + sum(self.misses.values()), 1)


class Contents(NamedTuple):
    """`held` is a bank with one expert for each slot."""

    directory: Directory
    held: Params


class CachedExperts(OffloadedExperts):
    """One layer's cache, with room for `slots` experts. What it holds is committed to `device`, if there is one."""

    def __init__(self, layout: Params, slots: int, gating: Gating, device: object = None) -> None:
        self.layout, self.slots, self._gating, self._device = layout, slots, gating, device
        self._lock = threading.Lock()
        self._loan = CacheLease(self._blank())

    @contextlib.contextmanager
    def lent(self) -> Iterator[CacheLease]:
        with self._lock:
            # Writing consumes the arrays, so one that was interrupted leaves nothing to go on with.
            if any(leaf.is_deleted() for leaf in jax.tree.leaves(self._loan.contents.held)):
                self._loan.contents = self._blank()
            yield self._loan

    @property
    def hits(self) -> int:
        return int(self._directory().hits)

    @property
    def misses(self) -> int:
        return int(self._directory().misses)

    def clear(self) -> None:
        with self.lent() as loan:
            loan.contents = Contents(self._empty_directory(), loan.contents.held)

    def _directory(self) -> Directory:
        with self.lent() as loan:
            return jax.device_get(loan.contents.directory)

    def _empty_directory(self) -> Directory:
        empty = Directory.empty(self.slots)
        return empty if self._device is None else jax.device_put(empty, self._device)

    def _blank(self) -> Contents:
        def slots_like(part: jax.ShapeDtypeStruct) -> jax.Array:
            return jax.device_put(jnp.zeros((self.slots, *part.shape[1:]), part.dtype), self._device)

        return Contents(self._empty_directory(), jax.tree.map(slots_like, self.layout))
