"""Where a step's tokens lie in their sequences."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from zoo.configs.rope import RopeConfig
from zoo.layers.rope import Rotation, text_rotation

_NARROWEST_ROPE = RopeConfig(2)


class Span(NamedTuple):
    """Row b holds `counts[b]` real tokens and then padding, and follows `starts[b]` earlier tokens.

    The rest is there only for layers whose configs ask for it: `positions` [3, batch, length], the layer's
    `own_input` [batch, length, input width], and what it has `borrowed` from an earlier one.

    Where a row packs several texts, `firsts` [batch, length] has the column at which each token's own begins.
    """

    starts: jax.Array
    counts: jax.Array
    rotation: Rotation
    positions: jax.Array | None = None
    own_input: jax.Array | None = None
    borrowed: Any = None
    firsts: jax.Array | None = None

    @classmethod
    def of(cls, x: jax.Array, rope: RopeConfig = _NARROWEST_ROPE) -> "Span":
        """For x [batch, length, ...] that is a whole text, without padding."""
        batch, length = x.shape[:2]
        positions = jnp.broadcast_to(jnp.arange(length), (3, batch, length))
        rotation = text_rotation(rope, positions)
        return cls(jnp.zeros(batch, jnp.int32), jnp.full(batch, length, jnp.int32), rotation, positions)

    def valid(self, length: int) -> jax.Array:
        """[batch, length]"""
        return jnp.arange(length) < self.counts[:, None]

    def append(self, stored: jax.Array, fresh: jax.Array) -> jax.Array:
        """Write the real tokens of [batch, length, ...] into a cache [batch, capacity, ...]."""
        batch, length = fresh.shape[:2]
        slots = jnp.where(self.valid(length), self.starts[:, None] + jnp.arange(length), stored.shape[1])
        return stored.at[jnp.arange(batch)[:, None], slots].set(fresh.astype(stored.dtype), mode="drop")


def real_first(valid: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The stable order that puts the real entries of [batch, length] first, and its inverse."""
    batch, length = valid.shape
    index, real_so_far = jnp.arange(length), jnp.cumsum(valid, axis=1)
    places = jnp.where(valid, real_so_far - 1, real_so_far[:, -1:] + index - real_so_far)
    return jnp.zeros_like(places).at[jnp.arange(batch)[:, None], places].set(index), places
