"""Products of queries and keys within a chunk, when every key channel decays at its own rate.

The decay from token j to token i then sits inside the sum over channels. Written as exp(G_i) exp(-G_j) it makes a
matmul, but overflows within a few tokens; kept whole it takes a [chunk, chunk, key dim] array. So it is split at a
point between the two tokens, where both factors are at most 1. One point serves all pairs across two neighbouring
runs of tokens, and runs of 1, 2, 4, ... cover every pair once.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from zoo.layers.kernels.dispatch import on_cpu
from zoo.layers.linear import contract


class Overlaps(NamedTuple):
    """All float32. Entry (i, j) is token i's query or key times what is left at i of key j."""

    queries: jax.Array  # [..., chunk, chunk], 0 above the diagonal
    keys: jax.Array  # [..., chunk, chunk], 0 on and above the diagonal
    from_start: jax.Array  # [..., chunk, key dim]: the decay up to and including each token
    to_end: jax.Array  # [..., chunk, key dim]: the decay after each token


# Rematerialised, so that a gradient does not keep the factors of every run length.
@jax.checkpoint
def decayed_overlaps(queries: jax.Array, keys: jax.Array, log_decay: jax.Array) -> Overlaps:
    """From three arrays [..., chunk, key dim], for a chunk that is a power of two."""
    size = keys.shape[-2]
    token = jnp.arange(size)

    def join_runs(within: Overlaps, run: jax.Array) -> tuple[Overlaps, None]:
        """From the result within each run of this length to the result within each pair of them."""
        later = (token & run != 0)[:, None]
        neighbour_ends = (token ^ run) | (run - 1)
        across = later & (neighbour_ends[:, None] == token | (run - 1))
        to_boundary = jnp.where(later, within.from_start, within.to_end)
        near_queries, near_keys = ((x * to_boundary).astype(x.dtype) for x in (queries, keys))
        over_neighbour = within.from_start.at[..., neighbour_ends, :].get(mode="promise_in_bounds")
        joined = Overlaps(
            jnp.where(across, _products(near_queries, near_keys), within.queries),
            jnp.where(across, _products(near_keys, near_keys), within.keys),
            within.from_start * jnp.where(later, over_neighbour, 1),
            within.to_end * jnp.where(later, 1, over_neighbour),
        )
        return joined, None

    # As a sum over channels, this would take a GPU longer than all the other products together.
    own = jnp.where(np.eye(size, dtype=bool), _products(queries, keys), 0)
    single = Overlaps(own, jnp.zeros_like(own), jnp.exp(log_decay), jnp.ones_like(log_decay))
    # A loop compiles faster; unrolled, an accelerator can fuse one step into the next.
    return lax.scan(join_runs, single, 1 << jnp.arange(size.bit_length() - 1), unroll=not on_cpu())[0]


def _products(left: jax.Array, right: jax.Array) -> jax.Array:
    return contract("...id,...jd->...ij", left, right, jnp.float32)
