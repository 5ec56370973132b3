"""Causal flash attention on Hopper, for queries whose first position is data. Hidden blocks of keys are never read."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from zoo.layers.kernels import mosaic

_BLOCK = 64
_HIDDEN = -1e30
# A block has registers for the sums of this many value channels.
_MOST_VALUES = 256


def supports(queries: jax.Array, values: jax.Array) -> bool:
    sized = {queries.shape[-1], values.shape[-1]} <= {64, 128, 192, 256, 512} and values.shape[1] % _BLOCK == 0
    return mosaic.available(queries.dtype) and sized


def attend(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    key_counts: jax.Array,
    query_starts: jax.Array,
    *,
    window: int | None,
    scale: float,
) -> jax.Array:
    """As `zoo.layers.attend.attend`."""
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    batch, length, heads, dim = queries.shape
    blocks, group, square, dtype = math.ceil(length / _BLOCK), heads // keys.shape[2], (_BLOCK, _BLOCK), queries.dtype
    width = min(values.shape[-1], _MOST_VALUES)
    parts = values.shape[-1] // width

    def body(*refs: Any) -> None:
        queries, keys, values, key_counts, query_starts, results, query_buffer, key_buffer, value_buffer = refs[:9]
        queries_arrived, keys_arrived, values_arrived = refs[9:12]
        result_buffer = query_buffer if width == dim else refs[12]
        # The last queries have the most keys, so they start first.
        row, work, part = (
            lax.axis_index("row"),
            lax.div(lax.axis_index("work"), parts),
            lax.rem(lax.axis_index("work"), parts),
        )
        block, head = blocks - 1 - lax.div(work, heads), lax.rem(work, heads)
        own, kv_head = (row, pl.ds(block * _BLOCK, _BLOCK)), lax.div(head, group)
        start, count = query_starts[row] + block * _BLOCK, key_counts[row]
        # A block of padding still takes one block of keys, so that it stays finite.
        last = lax.div(jnp.maximum(jnp.minimum(count, start + _BLOCK) - 1, 0), _BLOCK)
        first = last * 0 if window is None else jnp.minimum(lax.div(jnp.maximum(start + 1 - window, 0), _BLOCK), last)

        def fetch(source: Any, buffer: Any, arrived: Any, index: jax.Array) -> None:
            @pl.when(index <= last)
            def _() -> None:
                run, size = kv_head if source is keys else kv_head * parts + part, buffer.shape[1]
                plgpu.copy_gmem_to_smem(
                    source.at[row, pl.ds(index * _BLOCK, _BLOCK), pl.ds(run * size, size)], buffer, arrived
                )

        def step(index: jax.Array, sums: Any) -> Any:
            # Each buffer is refilled while the other is in use, which leaves room for two blocks on a multiprocessor.
            peak, total, mixed = sums
            plgpu.barrier_wait(keys_arrived)
            scores = mosaic.product(query_buffer, key_buffer.transpose((1, 0))) * (scale * math.log2(math.e))
            fetch(keys, key_buffer, keys_arrived, index + 1)
            query, key = (plgpu.broadcasted_iota(jnp.int32, square, axis, layout=plgpu.Layout.WGMMA) for axis in (0, 1))
            distance = query - key + (start - index * _BLOCK)
            visible = (distance >= 0) & (key < count - index * _BLOCK)
            scores = jnp.where(visible if window is None else visible & (distance < window), scores, _HIDDEN)
            new_peak = jnp.maximum(peak, scores.max(axis=1))
            kept, weights = jnp.exp2(peak - new_peak), jnp.exp2(scores - lax.broadcast_in_dim(new_peak, square, (0,)))
            mixed *= lax.broadcast_in_dim(kept, mixed.shape, (0,))
            plgpu.barrier_wait(values_arrived)
            mixed = mosaic.product(weights.astype(dtype), value_buffer, mixed)
            fetch(values, value_buffer, values_arrived, index + 1)
            return new_peak, total * kept + weights.sum(axis=1), mixed

        plgpu.copy_gmem_to_smem(queries.at[(*own, pl.ds(head * dim, dim))], query_buffer, queries_arrived)
        fetch(keys, key_buffer, keys_arrived, first)
        fetch(values, value_buffer, values_arrived, first)
        plgpu.barrier_wait(queries_arrived)
        by_query = plgpu.Layout.WGMMA.reduce(1)
        nothing = (
            plgpu.layout_cast(jnp.full(_BLOCK, _HIDDEN, jnp.float32), by_query),
            plgpu.layout_cast(jnp.zeros(_BLOCK, jnp.float32), by_query),
            plgpu.layout_cast(jnp.zeros((_BLOCK, width), jnp.float32), plgpu.Layout.WGMMA),
        )
        _, total, mixed = lax.fori_loop(first, last + 1, step, nothing)
        result_buffer[...] = (mixed * lax.broadcast_in_dim(1 / total, mixed.shape, (0,))).astype(dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(result_buffer, results.at[(*own, pl.ds((head * parts + part) * width, width))])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    queries, keys, values = (x.reshape(*x.shape[:2], -1) for x in (queries, keys, values))
    queries = jnp.pad(queries, ((0, 0), (0, blocks * _BLOCK - length), (0, 0)))
    by_key, by_value = (plgpu.SMEM((_BLOCK, size), dtype) for size in (dim, width))
    mixed = mosaic.launch(
        body,
        jax.ShapeDtypeStruct((batch, blocks * _BLOCK, heads * parts * width), dtype),
        {"row": batch, "work": blocks * heads * parts},
        approximate=True,
        scratch_types=[by_key, by_key, by_value, *[plgpu.Barrier()] * 3, *[by_value] * (width != dim)],
    )(queries, keys, values, jnp.minimum(key_counts, keys.shape[1]).astype(jnp.int32), query_starts.astype(jnp.int32))
    return mixed[:, :length].reshape(batch, length, heads, -1)
