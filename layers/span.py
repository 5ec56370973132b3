"""Where a step's tokens lie in their sequences."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from zoo.layers.rope import Rotation


class Span(NamedTuple):
    """Row b holds `counts[b]` real tokens and then padding, and follows `starts[b]` earlier tokens."""

    starts: jax.Array
    counts: jax.Array
    rotation: Rotation

    def valid(self, length: int) -> jax.Array:
        """[batch, length]"""
        return jnp.arange(length) < self.counts[:, None]

    def append(self, stored: jax.Array, fresh: jax.Array) -> jax.Array:
        """Write the real tokens of [batch, length, ...] into a cache [batch, capacity, ...]."""
        batch, length = fresh.shape[:2]
        slots = jnp.where(self.valid(length), self.starts[:, None] + jnp.arange(length), stored.shape[1])
        return stored.at[jnp.arange(batch)[:, None], slots].set(fresh.astype(stored.dtype), mode="drop")
