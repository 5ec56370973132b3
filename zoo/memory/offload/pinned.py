"""Experts in page-locked host memory. The device keeps the cache and fetches its own misses, so no layer waits for
Python, which would take several times as long as the transfers."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from zoo.configs.decoder import Gating, MoeConfig
from zoo.errors import InputError
from zoo.layers.experts import apply_experts
from zoo.layers.quantized import bytes_of
from zoo.layers.router import Routing
from zoo.layers.weights import Params
from zoo.memory.offload.cached import CachedExperts, Contents, admit
from zoo.memory.offload.rows import StoredBank, unpack

# Rows are words, which a GPU reads over the bus faster than bytes, in whole tiles, as a TPU needs.
_TILE = 8, 128
_BYTES_AT_ONCE = 2**28


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PinnedRows:
    """`words` is uint32 [experts, any, 128], in host memory."""

    words: jax.Array
    gating: Gating = dataclasses.field(metadata={"static": True})

    def __call__(self, contents: Contents, x: jax.Array, routing: Routing) -> tuple[Contents, jax.Array]:
        return _serve(self, contents, x, routing)


class PinnedExperts(CachedExperts):
    def __init__(self, config: MoeConfig, stored: StoredBank, slots: int, device: Any) -> None:
        if "pinned_host" not in {memory.kind for memory in device.addressable_memories()}:
            raise InputError(f"pin_experts needs pinned host memory, which {device.device_kind} does not offer")
        super().__init__(stored.layout, slots, config.gating, device)
        # From an array, since JAX's versions have no constructor for this sharding in common.
        pinned = jax.device_put(np.uint8(0), device).sharding.with_memory_kind("pinned_host")
        self.server: PinnedRows = PinnedRows(jax.device_put(_words(stored), pinned).block_until_ready(), config.gating)

    def apply(self, x: jax.Array, routing: Routing) -> jax.Array:
        with self.lent() as loan:
            loan.contents, total = self.server(loan.contents, x, routing)
        return total

    def bank(self, name: str) -> Any:
        # Through the device, since JAX keeps the host copy of whichever array it fetched.
        rows = (np.asarray(_fetch(self.server.words, expert)) for expert in range(len(self.server.words)))
        return jax.tree.map(lambda *parts: np.stack(parts), *(unpack(row, self.layout)[name] for row in rows))


def _words(stored: StoredBank) -> np.ndarray:
    experts, size = stored.experts, bytes_of(stored.layout) // len(stored.experts)
    words = np.zeros((len(experts), math.ceil(size / (4 * math.prod(_TILE))) * _TILE[0], _TILE[1]), np.uint32)
    rows, step = words.reshape(len(experts), -1).view(np.uint8), max(_BYTES_AT_ONCE // size, 1)
    for start in experts[::step]:
        rows[start : start + step, :size] = stored.rows(experts[start : start + step])
    return words


@jax.jit
def _fetch(words: jax.Array, expert: jax.Array) -> jax.Array:
    row = jax.device_put(lax.dynamic_index_in_dim(words, expert), jax.memory.Space.Device)
    return lax.bitcast_convert_type(row, jnp.uint8).ravel()


@jax.jit(donate_argnums=1)
def _serve(rows: PinnedRows, contents: Contents, x: jax.Array, routing: Routing) -> tuple[Contents, jax.Array]:
    State = tuple[Contents, jax.Array, jax.Array]

    def add_cacheful(state: State) -> State:
        (directory, held), total, wanted = state
        admission = admit(directory, wanted)

        def fill(arrival: jax.Array, held: Params) -> Params:
            slot = admission.oldest[arrival]
            fresh = unpack(_fetch(rows.words, admission.directory.owners[slot]), held)
            return jax.tree.map(lambda part, new: lax.dynamic_update_index_in_dim(part, new, slot, 0), held, fresh)

        held = lax.fori_loop(0, admission.arrivals, fill, held)
        added = apply_experts(x, routing._replace(ids=admission.slots(routing.ids)), **held, gating=rows.gating)
        return Contents(admission.directory, held), total + added, admission.waiting

    wanted = (routing.ids.reshape(-1, 1) == jnp.arange(len(rows.words))).any(axis=0)
    state = contents, jnp.zeros(x.shape, jnp.float32), wanted
    if routing.ids.size <= len(contents.directory.owners):
        return add_cacheful(state)[:2]
    return lax.while_loop(lambda state: state[2].any(), add_cacheful, state)[:2]
