"""What the expert caches share: slots on the device, which threads take turns at."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from zoo.layers.weights import Params
from zoo.memory.offload.lru import Directory
from zoo.models.offloaded import CacheLease, OffloadedExperts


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

    def __init__(self, layout: Params, slots: int, limit: float | None, device: object = None) -> None:
        self.layout, self.slots, self._limit, self._device = layout, slots, limit, device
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
