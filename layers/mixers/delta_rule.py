"""The gated delta rule, token by token and in chunks.

For each head, with a float32 state S [key, value]:  S <- exp(g) S;  S <- S + beta k (v - S'k)';  out = S'q.
g is one number, or one for each key channel (each row of S).
A token with g = 0 and beta = 0 leaves the state as it was, which is how padding passes through.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from zoo.layers.kernels import delta_backward, delta_chunks
from zoo.layers.kernels.backward import with_backward
from zoo.layers.kernels.dispatch import cuda_generation, on_cpu, with_gradient_of
from zoo.layers.kernels.threads.kernel import FEW_TOKENS
from zoo.layers.linear import contract, precision_for
from zoo.layers.mesh import per_head_share
from zoo.layers.mixers.channel_decay import decayed_overlaps

CHUNK = 64


class Chunks(NamedTuple):
    """What a chunk needs besides the state at its start. Every field begins [chunks, batch, heads]."""

    queries: jax.Array  # [chunk, key dim], decayed from the chunk's start
    recall_keys: jax.Array  # [chunk, key dim], decayed from the chunk's start
    write_keys: jax.Array  # [chunk, key dim], decayed to the chunk's end
    values: jax.Array  # [chunk, value dim]
    solve: jax.Array  # [chunk, chunk]: errors against the old state -> the updates that the tokens write
    read: jax.Array  # [chunk, chunk]: updates -> their share of the outputs
    decay: jax.Array  # over the whole chunk: a scalar, or [key dim]


@jax.named_scope("delta_rule")
def delta_rule(
    queries: jax.Array, keys: jax.Array, values: jax.Array, log_decay: jax.Array, beta: jax.Array, state: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns outputs [batch, length, heads, value dim] and the last state.

    queries, keys [batch, length, key heads, key dim]; values [batch, length, heads, value dim];
    log_decay, beta [batch, length, heads], float32; state [batch, heads, key dim, value dim], float32.
    log_decay may also be [batch, length, heads, key dim].
    Neighbouring heads share a key head. Products take their operands in the type of `values`.
    """
    few = values.shape[1] <= (FEW_TOKENS if cuda_generation() else 1)
    rule = recurrent_delta_rule if few else chunked_delta_rule
    if rule is chunked_delta_rule and delta_chunks.supports(keys, values, log_decay):
        if delta_backward.supports(values, log_decay):
            rule = with_backward(rule, delta_chunks.chunked_delta_rule, delta_backward.gradients, range(6))
        else:
            rule = with_gradient_of(rule, delta_chunks.chunked_delta_rule)
    operands = queries, keys, values, log_decay, beta, state
    return per_head_share(rule, operands, keys.shape[2], (2, 2, 2, 2, 2, 1), (2, 1))


def recurrent_delta_rule(
    queries: jax.Array, keys: jax.Array, values: jax.Array, log_decay: jax.Array, beta: jax.Array, state: jax.Array
) -> tuple[jax.Array, jax.Array]:
    def step(state: jax.Array, token: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
        query, key, value, log_decay, beta = token
        decay = jnp.exp(log_decay).reshape(*state.shape[:2], -1, 1)
        decayed = state * decay
        # Both reads use the old state, so that one pass over it serves them.
        if on_cpu():
            # There a sum over a middle axis is fifteen times slower than a matmul.
            both = contract("bhnk,bhkv->nbhv", jnp.stack([key, query], axis=2) * decay.mT, state)
            recalled, read = jnp.unstack(both)
        else:
            recalled, read = jnp.sum(decayed * key[..., None], axis=-2), jnp.sum(decayed * query[..., None], axis=-2)
        update = beta[..., None] * (value - recalled)
        output = read + jnp.sum(query * key, axis=-1, keepdims=True) * update
        return decayed + key[..., None] * update[..., None, :], output

    queries, keys = (jnp.repeat(x, values.shape[2] // x.shape[2], axis=2) for x in (queries, keys))
    tokens = [x.astype(jnp.float32).swapaxes(0, 1) for x in (queries, keys, values, log_decay, beta)]
    state, outputs = lax.scan(step, state, tokens, unroll=values.shape[1] <= FEW_TOKENS)
    return outputs.swapaxes(0, 1).astype(values.dtype), state


def chunked_delta_rule(
    queries: jax.Array, keys: jax.Array, values: jax.Array, log_decay: jax.Array, beta: jax.Array, state: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Solves all chunks' inner dependencies at once, which leaves one sequential step for each chunk."""
    batch, length, heads, _ = values.shape
    dtype, group = values.dtype, heads // keys.shape[2]
    queries, keys, values, log_decay, beta = map(
        _to_chunks, (queries.astype(dtype), keys.astype(dtype), values, log_decay, beta)
    )

    def per_head(x: jax.Array) -> jax.Array:
        return jnp.repeat(x, group, axis=2)

    if log_decay.ndim == beta.ndim:
        decay = _decay_between(log_decay)
        from_start, to_end = jnp.exp(jnp.cumsum(log_decay, axis=-1))[..., None], decay[..., -1, :, None]
        key_overlap = per_head(contract("...id,...jd->...ij", keys, keys, jnp.float32)) * decay
        query_overlap = per_head(contract("...id,...jd->...ij", queries, keys, jnp.float32)) * decay
        whole_decay = from_start[..., -1, 0]
    else:
        query_overlap, key_overlap, from_start, to_end = decayed_overlaps(per_head(queries), per_head(keys), log_decay)
        whole_decay = from_start[..., -1, :]
    solve = _invert_unit_lower(beta[..., None] * key_overlap, precision_for(dtype)) * beta[..., None, :]
    queries, keys = per_head(queries), per_head(keys)
    chunks = Chunks(
        queries=(queries * from_start).astype(dtype),
        recall_keys=(keys * from_start).astype(dtype),
        write_keys=(keys * to_end).astype(dtype),
        values=values,
        solve=solve.astype(dtype),
        read=query_overlap.astype(dtype),
        decay=whole_decay,
    )
    outputs, state = (_scan_states if cuda_generation() else _scan_chunks)(chunks, state)
    return outputs.transpose(1, 0, 3, 2, 4).reshape(batch, -1, heads, outputs.shape[-1])[:, :length], state


def _scan_chunks(chunks: Chunks, state: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Carries the state through the chunks. Outputs are [chunks, batch, heads, chunk, value dim]."""
    dtype = chunks.values.dtype

    def step(state: jax.Array, chunk: Chunks) -> tuple[jax.Array, jax.Array]:
        updates = _matmul(chunk.solve, chunk.values - _matmul(chunk.recall_keys, state))
        outputs = _matmul(chunk.queries, state) + _matmul(chunk.read, updates)
        state = state * chunk.decay.reshape(*state.shape[:2], -1, 1)
        state += _matmul(chunk.write_keys.swapaxes(-1, -2), updates)
        return state, outputs.astype(dtype)

    state, outputs = lax.scan(step, state, chunks)
    return outputs, state


def _scan_states(chunks: Chunks, state: jax.Array) -> tuple[jax.Array, jax.Array]:
    """As `_scan_chunks`, with one product in each sequential step. That is more work, but a GPU waits for launches."""
    dtype, writing = chunks.values.dtype, chunks.write_keys.mT
    # A chunk's updates are `fresh - recall @ state`, so the next state is affine in this one.
    fresh, recall = _matmul(chunks.solve, chunks.values), _matmul(chunks.solve, chunks.recall_keys).astype(dtype)

    def step(state: jax.Array, chunk: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        decay, written, erasing = chunk
        return state * decay.reshape(*state.shape[:2], -1, 1) + written - _matmul(erasing, state), state.astype(dtype)

    maps = chunks.decay, _matmul(writing, fresh), _matmul(writing, recall).astype(dtype)
    state, states = lax.scan(step, state, maps, unroll=4)
    outputs = _matmul(chunks.queries, states) + _matmul(chunks.read, fresh - _matmul(recall, states))
    return outputs.astype(dtype), state


def _matmul(left: jax.Array, right: jax.Array) -> jax.Array:
    return contract("...ij,...jk->...ik", left, right, jnp.float32)


def _to_chunks(x: jax.Array) -> jax.Array:
    """[batch, length, heads, ...] -> [chunks, batch, heads, chunk, ...]"""
    x = jnp.pad(x, [(0, -x.shape[1] % CHUNK if axis == 1 else 0) for axis in range(x.ndim)])
    return jnp.moveaxis(x.reshape(len(x), -1, CHUNK, *x.shape[2:]), (1, 3), (0, 2))


def _decay_between(log_decay: jax.Array) -> jax.Array:
    """[..., chunk] -> [..., chunk, chunk]: what is left at token i of something written at token j <= i, else 0."""
    # Running sums lose small decays that follow a huge one. Whole numbers add exactly, so they are summed apart.
    whole = lax.stop_gradient(jnp.round(log_decay))
    totals = [jnp.cumsum(part, axis=-1) for part in (whole, log_decay - whole)]
    between = sum(total[..., :, None] - total[..., None, :] for total in totals)
    # Subtract and mask before exp: the other order overflows, in the gradient too.
    return jnp.exp(jnp.where(np.tri(CHUNK, dtype=bool), between, -jnp.inf))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _invert_unit_lower(matrix: jax.Array, precision: lax.Precision) -> jax.Array:
    """The inverse of I plus the part of [..., n, n] below the diagonal, for n a power of two.

    Joins the inverses of ever larger diagonal blocks. Unlike a power series, whose terms reach 1e17 when one key
    repeats, every intermediate value here is an entry of the result.
    """
    size = matrix.shape[-1]
    row, column = np.indices((size, size))

    def joining(block: int) -> jax.Array:
        return jnp.where((row // block == column // block + 1) & (row // block % 2 == 1), matrix, 0).astype(held)

    # Entries are at most about 1, so float16 holds them as precisely as the TF32 that a GPU would round them to.
    held = jnp.float16 if cuda_generation() and precision == lax.Precision.DEFAULT else matrix.dtype
    inverse = jnp.eye(size, dtype=held) - joining(1)
    for level in range(1, size.bit_length() - 1):
        inverse -= jnp.matmul(jnp.matmul(inverse, joining(2**level), precision=precision), inverse, precision=precision)
    return inverse.astype(matrix.dtype)


@_invert_unit_lower.defjvp
def _inverse_and_tangent(precision: lax.Precision, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """Two products, where going back through the levels would take twenty and keep them all."""
    inverse, times = _invert_unit_lower(*primals, precision), functools.partial(jnp.matmul, precision=precision)
    return inverse, -times(times(inverse, jnp.tril(tangents[0], -1)), inverse)
