"""Experts that stay in the checkpoint. The host looks at each layer's routing, and reads what the cache lacks."""

import functools
from concurrent.futures import Executor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from zoo.configs.decoder import Gating, MoeConfig
from zoo.layers.experts import apply_experts
from zoo.layers.router import Routing
from zoo.layers.weights import Params
from zoo.memory.offload.cached import Admission, CachedExperts, Contents, admit
from zoo.memory.offload.rows import StoredBank, unpack


class DiskExperts(CachedExperts):
    def __init__(self, config: MoeConfig, stored: StoredBank, slots: int, threads: Executor | None) -> None:
        super().__init__(stored.layout, slots, config.gating)
        self._top_k, self._stored, self._threads = config.top_k, stored, threads

    def apply(self, x: jax.Array, routing: Routing) -> jax.Array:
        ids, total = np.asarray(routing.ids), None
        wanted = np.isin(self._stored.experts, ids)
        with self.lent() as loan:
            while total is None or wanted.any():
                admission = admit(loan.contents.directory, wanted)
                held, wanted = self._filled(loan.contents.held, admission), admission.waiting
                loan.contents = Contents(admission.directory, held)
                total = _add_experts(total, x, routing._replace(ids=admission.slots(ids)), held, self._gating)
        return total

    def bank(self, name: str) -> Any:
        return self._stored.read(name, self._stored.experts)

    def _filled(self, held: Params, admission: Admission) -> Params:
        slots = admission.oldest[: admission.arrivals]
        each = self._threads.map if self._threads and len(slots) > 1 else map
        experts = [range(expert, expert + 1) for expert in admission.directory.owners[slots].tolist()]
        rows = jax.device_put([rows[0] for rows in each(self._stored.rows, experts)])
        for start in range(0, len(rows), self._top_k):
            # The last is repeated, so that one program serves any number.
            group = np.minimum(np.arange(start, start + self._top_k), len(rows) - 1)
            held = _write(held, slots[group], [rows[index] for index in group])
        return held


@functools.partial(jax.jit, donate_argnums=0)
def _write(held: Params, slots: jax.Array, rows: list[jax.Array]) -> Params:
    """All rows at once: the host waits for each layer, so every kernel that it has to launch counts."""
    fresh = jax.vmap(lambda row: unpack(row, held))(jnp.stack(rows))
    return jax.tree.map(lambda part, new: part.at[slots].set(new, mode="promise_in_bounds"), held, fresh)


@functools.partial(jax.jit, static_argnums=4)
def _add_experts(total: jax.Array | None, x: jax.Array, routing: Routing, held: Params, gating: Gating) -> jax.Array:
    added = apply_experts(x, routing, **held, gating=gating)
    return added if total is None else total + added
