"""The sequential part of the chunked delta rule as one Hopper kernel, with the state in registers throughout."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from zoo.layers.kernels import mosaic

_VALUE_BLOCK = 64


class Chunks(NamedTuple):
    """What a chunk needs besides the state at its start. Every field begins [batch, heads, chunks]."""

    queries: jax.Array  # [chunk, key dim], decayed from the chunk's start
    recall_keys: jax.Array  # [chunk, key dim], decayed from the chunk's start
    write_keys: jax.Array  # [chunk, key dim], decayed to the chunk's end
    values: jax.Array  # [chunk, value dim]
    solve: jax.Array  # [chunk, chunk]: errors against the old state -> the updates that the tokens write
    read: jax.Array  # [chunk, chunk]: updates -> their share of the outputs
    decay: jax.Array  # over the whole chunk: a scalar, or [key dim]


def supports(chunks: Chunks) -> bool:
    return (
        mosaic.available(chunks.values.dtype)
        and chunks.decay.ndim == 3
        and chunks.queries.shape[-1] in (64, 128)
        and chunks.values.shape[-1] % _VALUE_BLOCK == 0
    )


def scan_chunks(chunks: Chunks, state: jax.Array) -> tuple[jax.Array, jax.Array]:
    """As `zoo.layers.delta_rule.scan_chunks`. One block serves 64 value channels of one head."""
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    batch, heads, count, size, key_dim = chunks.queries.shape
    dtype, value_dim = chunks.values.dtype, chunks.values.shape[-1]

    def products(*pairs: tuple[Any, Any]) -> jax.Array:
        def accumulate(total: Any) -> jax.Array:
            for left, right in pairs:
                plgpu.wgmma(total, left, right)
            return total[...]

        return pl.run_scoped(accumulate, plgpu.ACC((pairs[0][0].shape[0], _VALUE_BLOCK)))

    def publish(buffer: Any, value: jax.Array) -> None:
        buffer[...] = value.astype(dtype)
        plgpu.commit_smem()

    def body(*refs: Any) -> None:
        *streams, decay, first_state, outputs, last_state, state_buffer, error_buffer, update_buffer = refs
        head, block = lax.axis_index("head"), lax.axis_index("block")
        columns = pl.ds(block * _VALUE_BLOCK, _VALUE_BLOCK)

        def step(index: Any, *buffers: Any) -> jax.Array:
            queries, recall_keys, write_keys, values, solve, read, output, state = buffers
            publish(state_buffer, state)
            publish(error_buffer, values[...].astype(jnp.float32) - products((recall_keys, state_buffer)))
            publish(update_buffer, products((solve, error_buffer)))
            output[...] = products((read, update_buffer), (queries, state_buffer)).astype(dtype)
            return state * decay[head, index[0]] + products((write_keys.transpose((1, 0)), update_buffer))

        def fetch_state(buffer: Any, arrived: Any) -> jax.Array:
            plgpu.copy_gmem_to_smem(first_state.at[head, :, columns], buffer, arrived)
            plgpu.barrier_wait(arrived)
            return plgpu.layout_cast(buffer[...], plgpu.Layout.WGMMA)

        state = pl.run_scoped(fetch_state, plgpu.SMEM((key_dim, _VALUE_BLOCK), jnp.float32), plgpu.Barrier())
        plgpu.commit_smem()  # The pipeline's buffers reuse that memory, so every read of it must be over.
        by_key = plgpu.BlockSpec((size, key_dim), lambda chunk: (chunk, 0))
        by_value = plgpu.BlockSpec((size, _VALUE_BLOCK), lambda chunk: (chunk, block))
        by_token = plgpu.BlockSpec((size, size), lambda chunk: (chunk, 0))
        last_state[head, :, columns] = plgpu.emit_pipeline(
            step,
            grid=(count,),
            in_specs=[by_key, by_key, by_key, by_value, by_token, by_token],
            out_specs=[by_value],
            max_concurrent_steps=2,
            init_carry=state,
        )(*(stream.at[head] for stream in streams), outputs.at[head])

    rows = batch * heads
    outputs, last_state = mosaic.launch(
        body,
        (
            jax.ShapeDtypeStruct((rows, count * size, value_dim), dtype),
            jax.ShapeDtypeStruct((rows, key_dim, value_dim), jnp.float32),
        ),
        {"head": rows, "block": value_dim // _VALUE_BLOCK},
        scratch_types=[plgpu.SMEM((height, _VALUE_BLOCK), dtype) for height in (key_dim, size, size)],
    )(
        *(stream.reshape(rows, count * size, -1) for stream in chunks[:-1]),
        chunks.decay.reshape(rows, count),
        state.reshape(rows, key_dim, value_dim),
    )
    return outputs.reshape(chunks.values.shape), last_state.reshape(state.shape)
