"""Softmax attention, in memory linear in the number of keys."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from zoo.layers.kernels import attention_step, causal_attention, cudnn_attention, tpu
from zoo.layers.kernels.dispatch import cuda_generation, in_place_of, on_cpu, with_gradient_of
from zoo.layers.linear import contract
from zoo.layers.mesh import per_head_share

# Scores held at once. A CPU does best when they stay in its cache; an accelerator needs large steps.
_CPU_SCORES, _ACCELERATOR_SCORES = 2**22, 2**27
_FEWEST_QUERIES = 32
# Keys in a block, which is skipped if it is hidden. A GPU waits for the host at each branch, so its blocks are large.
_CPU_KEYS, _GPU_KEYS = 128, 1024
# Few enough that the early queries of a prompt skip its late keys.
_CPU_CAUSAL_QUERIES = 256
# Not -inf: a padding row sees no key at all, and must stay finite.
_HIDDEN = -1e30


@jax.named_scope("attend")
def attend(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    key_counts: jax.Array,
    query_starts: jax.Array | None = None,
    *,
    window: int | None = None,
    scale: float | None = None,
    ahead: jax.Array | None = None,
    firsts: jax.Array | None = None,
) -> jax.Array:
    """queries [batch, q, heads, dim], keys and values [batch, k, kv heads, dim] -> [batch, q, heads, value dim].

    Row b sees its first `key_counts[b]` keys. With `query_starts` [batch] attention is causal, query i standing
    at key `query_starts[b] + i`, and seeing `ahead[b, i]` keys beyond that. It sees none before `firsts[b, i]`.
    """
    scale = queries.shape[-1] ** -0.5 if scale is None else scale
    plain = functools.partial(plain_attend, window=window, scale=scale)

    def run(queries: jax.Array, keys: jax.Array, values: jax.Array, ahead: Any, firsts: Any, *extent: Any) -> jax.Array:
        if firsts is not None:
            return plain(queries, keys, values, *extent, ahead=ahead, firsts=firsts)
        chosen: Callable[..., jax.Array] = plain
        if attention_step.supports(queries, values):
            chosen = in_place_of(plain, functools.partial(attention_step.attend, window=window, scale=scale))
        elif query_starts is not None and causal_attention.supports(queries, values):
            chosen = with_gradient_of(plain, functools.partial(causal_attention.attend, window=window, scale=scale))
        elif cudnn_attention.supports(queries, values) or tpu.supports_attention(queries, values):
            chosen = with_gradient_of(plain, functools.partial(_fused_attend, window=window, scale=scale))
        if ahead is None:
            return chosen(queries, keys, values, *extent)
        # No kernel looks ahead, so text alone keeps its kernel.
        looking = functools.partial(plain, ahead=ahead)
        run = looking if chosen is plain else functools.partial(lax.cond, ahead.any(), looking, chosen)
        return run(queries, keys, values, *extent)

    operands = (
        queries,
        keys.astype(queries.dtype),
        values.astype(queries.dtype),
        ahead,
        firsts,
        key_counts,
        query_starts,
    )
    return per_head_share(run, operands, keys.shape[2], (2, 2, 2, None, None, None, None), 2)


def pattern_of(
    queries: jax.Array,
    keys: jax.Array,
    counts: jax.Array,
    *,
    window: int | None = None,
    scale: float | None = None,
    ahead: jax.Array | None = None,
) -> jax.Array:
    """The float32 weights [batch, q, heads, k] by which `attend` sums the values of a whole text."""
    (batch, length, heads, dim), columns = queries.shape, jnp.arange(queries.shape[1])
    visible = _visible(
        counts, jnp.zeros_like(counts), columns, columns, window, 0 if ahead is None else ahead[..., None]
    )
    scores = _scores(_grouped(queries, keys), keys, visible, dim**-0.5 if scale is None else scale)
    weights = jax.nn.softmax(scores, axis=-1)
    return weights.reshape(batch, heads, length, -1).swapaxes(1, 2)


def weighted_values(pattern: jax.Array, values: jax.Array) -> jax.Array:
    """[batch, q, heads, k] and [batch, k, kv heads, dim] -> [batch, q, heads, dim]"""
    of_each_head = jnp.repeat(values, pattern.shape[2] // values.shape[2], axis=2)
    return contract("bqhk,bkhd->bqhd", pattern, of_each_head, values.dtype)


def score_bytes(query_heads: int, keys: int) -> int:
    """At most what `attend` holds at once, for this many heads of all queries: two float32 copies of some scores."""
    return 8 * min(query_heads * keys, _CPU_SCORES if on_cpu() else _ACCELERATOR_SCORES)


def plain_attend(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    key_counts: jax.Array,
    query_starts: jax.Array | None,
    *,
    window: int | None,
    scale: float,
    ahead: jax.Array | None = None,
    firsts: jax.Array | None = None,
) -> jax.Array:
    (batch, count, heads, _), key_length = queries.shape, keys.shape[1]
    key_block, budget = (min(key_length, _CPU_KEYS), _CPU_SCORES) if on_cpu() else (key_length, _ACCELERATOR_SCORES)
    if cuda_generation() and query_starts is not None and count >= _GPU_KEYS and key_length > 2 * _GPU_KEYS:
        key_block, budget = _GPU_KEYS, min(budget, batch * heads * _GPU_KEYS**2)
    if on_cpu() and query_starts is not None:
        budget = min(budget, batch * heads * key_block * _CPU_CAUSAL_QUERIES)

    def attend_block(block: jax.Array, first: jax.Array | int) -> jax.Array:
        length, grouped = block.shape[1], _grouped(block, keys)

        def visible(key_indices: jax.Array) -> jax.Array:
            indices = first + jnp.arange(length)
            beyond = 0 if ahead is None else jnp.take(ahead, indices, axis=1, mode="clip")[..., None]
            seen = _visible(key_counts, query_starts, indices, key_indices, window, beyond)
            if firsts is None:
                return seen
            return seen & (key_indices >= jnp.take(firsts, indices, axis=1, mode="clip")[..., None])

        if key_block < key_length:
            mixed = _over_key_blocks(grouped, keys, values, visible, scale, key_block)
        else:
            weights = jax.nn.softmax(_scores(grouped, keys, visible(jnp.arange(key_length)), scale), axis=-1)
            mixed = contract("bhgqk,bkhd->bqhgd", weights.astype(values.dtype), values)
        return mixed.reshape(batch, length, heads, -1)

    return _by_query_blocks(attend_block, queries, budget // (batch * heads * key_block))


def _grouped(queries: jax.Array, keys: jax.Array) -> jax.Array:
    """[batch, kv heads, group, q, dim]. Transposing the scores instead makes a CPU's softmax a scalar loop."""
    return queries.reshape(*queries.shape[:2], keys.shape[2], -1, queries.shape[-1]).transpose(0, 2, 3, 1, 4)


def _scores(grouped: jax.Array, keys: jax.Array, visible: jax.Array, scale: float) -> jax.Array:
    """Float32 [batch, kv heads, group, q, k]."""
    return jnp.where(visible[:, None, None], contract("bhgqd,bkhd->bhgqk", grouped, keys, jnp.float32) * scale, _HIDDEN)


def _over_key_blocks(
    grouped: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    visible: Callable[[jax.Array], jax.Array],
    scale: float,
    size: int,
) -> jax.Array:
    """A running softmax that skips the blocks of keys that no query sees, such as the unfilled part of a cache."""
    Sums = tuple[jax.Array, jax.Array, jax.Array]

    def include(sums: Sums, start: jax.Array, seen: jax.Array) -> Sums:
        peak, total, mixed = sums
        some_keys, some_values = (lax.dynamic_slice_in_dim(x, start, size, axis=1) for x in (keys, values))
        scores = _scores(grouped, some_keys, seen, scale)
        new_peak = lax.stop_gradient(jnp.maximum(peak, scores.max(axis=-1, keepdims=True)))
        kept, weights = jnp.exp(peak - new_peak), jnp.exp(scores - new_peak)
        added = contract("bhgqk,bkhd->bhgqd", weights.astype(values.dtype), some_values, jnp.float32)
        return new_peak, total * kept + weights.sum(axis=-1, keepdims=True), mixed * kept + added

    def step(sums: Sums, first: jax.Array) -> tuple[Sums, None]:
        # The last block reaches back into the one before it, and must not count those keys twice.
        start = jnp.minimum(first, keys.shape[1] - size)
        indices = start + jnp.arange(size)
        seen = visible(indices) & (indices >= first)
        return lax.cond(seen.any(), include, lambda sums, *_: sums, sums, start, seen), None

    each = jnp.ones((*grouped.shape[:-1], 1), jnp.float32)
    nothing = each * _HIDDEN, each, jnp.zeros((*each.shape[:-1], values.shape[-1]), jnp.float32)
    (_, total, mixed), _ = lax.scan(jax.checkpoint(step), nothing, jnp.arange(0, keys.shape[1], size))
    return (mixed / total).astype(values.dtype).transpose(0, 3, 1, 2, 4)


def _fused_attend(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    key_counts: jax.Array,
    query_starts: jax.Array | None,
    *,
    window: int | None,
    scale: float,
) -> jax.Array:
    on_tpu = tpu.supports_attention(queries, values)
    if query_starts is None and not on_tpu:
        return cudnn_attention.attend(queries, keys, values, key_counts, None, scale)
    batch, key_length = keys.shape[:2]

    def attend_block(block: jax.Array, first: jax.Array | int) -> jax.Array:
        # A kernel's own causal mask cannot start at a position that is data, so it gets an explicit one.
        visible = _visible(key_counts, query_starts, first + jnp.arange(block.shape[1]), jnp.arange(key_length), window)
        if on_tpu:
            return tpu.attend(block, keys, values, jnp.broadcast_to(visible, (*block.shape[:2], key_length)), scale)
        assert query_starts is not None
        reached = jnp.minimum(key_counts, query_starts + first + block.shape[1])
        return cudnn_attention.attend(block, keys, values, reached, visible, scale)

    return _by_query_blocks(attend_block, queries, max(_ACCELERATOR_SCORES // (batch * key_length), tpu.LANES))


def _visible(
    key_counts: jax.Array,
    query_starts: jax.Array | None,
    query_indices: jax.Array,
    key_indices: jax.Array,
    window: int | None,
    beyond: jax.Array | int = 0,
) -> jax.Array:
    """[batch, queries or 1, keys]"""
    visible = key_indices < key_counts[:, None, None]
    if query_starts is None:
        return visible
    distance = (query_starts[:, None] + query_indices)[..., None] - key_indices
    visible &= distance >= -beyond
    return visible if window is None else visible & (distance < window)


def _by_query_blocks(
    attend_block: Callable[[jax.Array, jax.Array | int], jax.Array], queries: jax.Array, most: int
) -> jax.Array:
    batch, length, heads, dim = queries.shape
    most = max(most, _FEWEST_QUERIES)
    if length <= most:
        return attend_block(queries, 0)
    size = 1 << (most.bit_length() - 1)
    count = -(-length // size)
    padded = jnp.pad(queries, ((0, 0), (0, count * size - length), (0, 0), (0, 0)))
    blocks = padded.reshape(batch, count, size, heads, dim).swapaxes(0, 1)
    # Rematerialised, so that a gradient does not keep every block's scores either.
    mixed = lax.map(jax.checkpoint(lambda pair: attend_block(*pair)), (blocks, jnp.arange(count) * size))
    return mixed.swapaxes(0, 1).reshape(batch, count * size, heads, -1)[:, :length]
