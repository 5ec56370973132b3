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
    *leading, size, dim = keys.shape
    token = np.arange(size)
    own = jnp.sum(queries.astype(jnp.float32) * keys, axis=-1, keepdims=True)
    query_overlap = jnp.where(np.eye(size, dtype=bool), own, 0)
    key_overlap = jnp.zeros_like(query_overlap)
    # Both are counted within a token's run. `whole` [..., runs, key dim] is the decay over each run.
    whole = from_start = jnp.exp(log_decay)
    to_end = jnp.ones_like(from_start)
    for level in range(size.bit_length() - 1):
        run = token[:, None] >> level
        later = run % 2 == 1
        across = later & (run - 1 == run.T)
        to_boundary = jnp.where(later, from_start, to_end)
        near_queries, near_keys = ((x * to_boundary).astype(x.dtype) for x in (queries, keys))
        query_overlap = jnp.where(across, _products(near_queries, near_keys), query_overlap)
        key_overlap = jnp.where(across, _products(near_keys, near_keys), key_overlap)

        pairs = whole.reshape(*leading, -1, 2, dim)
        neighbour = jnp.repeat(jnp.flip(pairs, axis=-2).reshape(whole.shape), 1 << level, axis=-2)
        from_start, to_end = from_start * jnp.where(later, neighbour, 1), to_end * jnp.where(later, 1, neighbour)
        whole = pairs[..., 0, :] * pairs[..., 1, :]
    return Overlaps(query_overlap, key_overlap, from_start, to_end)


def _products(left: jax.Array, right: jax.Array) -> jax.Array:
    return contract("...id,...jd->...ij", left, right, jnp.float32)
