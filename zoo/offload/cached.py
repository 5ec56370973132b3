"""Experts behind a least-recently-used cache on the device."""

import functools
import threading
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from zoo.configs.decoder import MoeConfig
from zoo.layers.experts import NO_EXPERT, apply_experts
from zoo.layers.router import Routing
from zoo.layers.weights import Params
from zoo.models.offloaded import OffloadedExperts
from zoo.offload.stores import Store, unpack

_EMPTY = -1


@dataclass(frozen=True)
class CacheCounts:
    """By layer. An expert counts once for each step or prefill chunk that needs it."""

    hits: dict[int, int]
    misses: dict[int, int]

    @property
    def hit_rate(self) -> float:
        hits = sum(self.hits.values())
        return hits / max(hits + sum(self.misses.values()), 1)


class CachedExperts(OffloadedExperts):
    """One layer's cache, with room for `slots` experts. Threads take turns at it."""

    def __init__(self, config: MoeConfig, layout: Params, store: Store, slots: int) -> None:
        self.layout, self.slots = layout, slots
        self._config, self._store, self._lock = config, store, threading.Lock()
        self._held: Params | None = self._blank_slots()
        self.clear()

    def clear(self) -> None:
        with self._lock:
            self.hits = self.misses = 0
            self._owners, self._last_used = np.full(self.slots, _EMPTY), np.zeros(self.slots, np.int64)

    def apply(self, x: jax.Array, routing: Routing) -> jax.Array:
        ids = np.minimum(np.asarray(routing.ids), self._config.experts)
        needed = np.flatnonzero(np.bincount(ids.ravel(), minlength=self._config.experts)[: self._config.experts])
        total = None
        with self._lock:
            # More experts than fit go through a cacheful at a time, starting with those that are there.
            needed = needed[np.argsort(self._slot_of()[needed] == NO_EXPERT, kind="stable")]
            for start in range(0, max(len(needed), 1), self.slots):
                slot_of = self._make_resident(needed[start : start + self.slots])
                total = _add_experts(total, x, routing._replace(ids=slot_of[ids]), self._held, self._config.limit)
        assert total is not None
        return total

    def bank(self, name: str) -> Any:
        return self._store.bank(name)

    def _blank_slots(self) -> Params:
        return jax.tree.map(lambda part: jnp.zeros((self.slots, *part.shape[1:]), part.dtype), self.layout)

    def _slot_of(self) -> np.ndarray:
        """Each expert's slot, and one more entry for choices of no expert."""
        slot_of = np.full(self._config.experts + 1, NO_EXPERT, np.int32)
        slot_of[self._owners] = np.arange(self.slots)
        slot_of[_EMPTY] = NO_EXPERT
        return slot_of

    def _make_resident(self, experts: np.ndarray) -> np.ndarray:
        """As `_slot_of`, for these experts alone."""
        slots = self._slot_of()[experts]
        absent = slots == NO_EXPERT
        now = self._last_used.max() + 1
        self._last_used[slots[~absent]] = now
        slots[absent] = np.argsort(self._last_used, kind="stable")[: absent.sum()]
        rows = self._store.upload(experts[absent].tolist()) if absent.any() else []
        # Writing consumes the held arrays, so an interruption must leave an empty cache, not a broken one.
        held, owners, self._held, self._owners = self._held, self._owners, None, np.full(self.slots, _EMPTY)
        held = held or self._blank_slots()
        for start in range(0, len(rows), size := self._config.top_k):
            # The last is repeated, so that one program serves any number.
            group = np.minimum(np.arange(start, start + size), len(rows) - 1)
            held = _write(held, slots[absent][group], [rows[index] for index in group])
        owners[slots], self._last_used[slots] = experts, now
        self._held, self._owners = held, owners
        self.hits, self.misses = self.hits + len(experts) - len(rows), self.misses + len(rows)
        slot_of = np.full(self._config.experts + 1, NO_EXPERT, np.int32)
        slot_of[experts] = slots
        return slot_of


@functools.partial(jax.jit, donate_argnums=0)
def _write(held: Params, slots: jax.Array, rows: list[jax.Array]) -> Params:
    """All rows at once: the host waits for each layer, so every kernel that it has to launch counts."""
    fresh = jax.vmap(lambda row: unpack(row, held))(jnp.stack(rows))
    return jax.tree.map(lambda part, new: part.at[slots].set(new, mode="promise_in_bounds"), held, fresh)


@functools.partial(jax.jit, static_argnums=4)
def _add_experts(
    total: jax.Array | None, x: jax.Array, routing: Routing, held: Params, limit: float | None
) -> jax.Array:
    added = apply_experts(x, routing, **held, limit=limit)
    return added if total is None else total + added
