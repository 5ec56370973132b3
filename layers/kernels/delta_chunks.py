"""The chunked delta rule on Hopper, for one decay a head.

One kernel solves all chunks' inner dependencies side by side. A second carries the state through the chunks, in
registers. Both read the tokens where they lie, so nothing is transposed or repeated.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from zoo.layers.kernels import mosaic
from zoo.layers.kernels.mosaic import product

_CHUNK = 64
_VALUE_BLOCK = 64


def supports(keys: jax.Array, values: jax.Array, log_decay: jax.Array) -> bool:
    return (
        mosaic.available(values.dtype)
        and log_decay.ndim == 3
        and keys.shape[-1] in (64, 128)
        and values.shape[-1] % _VALUE_BLOCK == 0
    )


def chunked_delta_rule(
    queries: jax.Array, keys: jax.Array, values: jax.Array, log_decay: jax.Array, beta: jax.Array, state: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """As `zoo.layers.mixers.delta_rule.delta_rule`."""
    batch, length, heads, _ = values.shape

    def padded(x: jax.Array) -> jax.Array:
        return jnp.pad(x.reshape(batch, length, -1), ((0, 0), (0, -length % _CHUNK), (0, 0)))

    log_decay, beta = (padded(x).swapaxes(1, 2).reshape(batch, heads, -1, _CHUNK) for x in (log_decay, beta))
    # Summed apart for the same reason as in the plain version.
    whole, rest = (jnp.cumsum(part, axis=-1) for part in (jnp.round(log_decay), log_decay - jnp.round(log_decay)))
    from_start, to_end = jnp.exp(whole + rest), jnp.exp((whole[..., -1:] - whole) + (rest[..., -1:] - rest))
    key_dim = keys.shape[-1]
    queries, keys, flat_values = (padded(x.astype(values.dtype)) for x in (queries, keys, values))
    solve, read = _solve_chunks(queries, keys, key_dim, whole, rest, beta)
    outputs, state = _scan_chunks(queries, keys, flat_values, solve, read, from_start, to_end, state)
    return outputs[:, :length].reshape(values.shape), state


def _solve_chunks(queries: jax.Array, keys: jax.Array, key_dim: int, *per_token: jax.Array) -> list[jax.Array]:
    """From [batch, length, key heads * key dim] and, each [batch, heads, chunks, chunk], the two running sums and beta.

    Returns `solve` and `read` of the plain version's `Chunks`, both [batch, heads, length, chunk].
    """
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    batch, heads, count, _ = per_token[0].shape
    dtype, group, square = keys.dtype, heads * key_dim // keys.shape[-1], (_CHUNK, _CHUNK)

    def body(*refs: Any) -> None:
        inputs, outputs, buffers, scratch, arrived = refs[:5], refs[5:7], refs[7], refs[8], refs[9]
        row, head, chunk = map(lax.axis_index, ("row", "head", "chunk"))
        tokens, channels = pl.ds(chunk * _CHUNK, _CHUNK), pl.ds(lax.div(head, group) * key_dim, key_dim)
        sources = [ref.at[row, tokens, channels] for ref in inputs[:2]] + [
            ref.at[row, head, chunk] for ref in inputs[2:]
        ] * 2
        for source, buffer in zip(sources, buffers, strict=False):
            plgpu.copy_gmem_to_smem(source, buffer, arrived)
        plgpu.barrier_wait(arrived)
        queries, keys, *vectors, solve_buffer, read_buffer = buffers
        # Each vector is fetched twice, because Mosaic finds no layout for one buffer read along both axes.
        by_row, by_column = vectors[:3], vectors[3:]

        later, earlier = (plgpu.broadcasted_iota(jnp.int32, square, axis, layout=plgpu.Layout.WGMMA) for axis in (0, 1))
        between = sum(_spread(by_row[part], 0, square) - _spread(by_column[part], 1, square) for part in (0, 1))
        decay = jnp.where(later >= earlier, jnp.exp(jnp.minimum(between, 0.0)), 0.0)
        read_buffer[...] = (product(queries, keys.transpose((1, 0))) * decay).astype(dtype)
        overlap = product(keys, keys.transpose((1, 0))) * decay * _spread(by_row[2], 0, square)

        def joining(level: int) -> jax.Array:
            return jnp.where((later > earlier) & ((later ^ earlier) >> level == 1), overlap, 0.0)

        # The plain version's inversion. Entries are at most about 1, so float16 holds them as precisely as TF32.
        inverse = jnp.where(later == earlier, 1.0, -joining(0))
        for level in range(1, _CHUNK.bit_length() - 1):
            # Buffers alternate, because a slower warp may still be reading the last level's.
            joined, known = scratch[level % 2]
            joined[...], known[...] = joining(level).astype(jnp.float16), inverse.astype(jnp.float16)
            plgpu.commit_smem()
            inverse -= product(product(known, joined).astype(jnp.float16), known)
        solve_buffer[...] = (inverse * _spread(by_column[2], 1, square)).astype(dtype)
        plgpu.commit_smem()
        for buffer, output in zip((solve_buffer, read_buffer), outputs, strict=True):
            plgpu.copy_smem_to_gmem(buffer, output.at[row, head, tokens])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    return mosaic.launch(
        body,
        [jax.ShapeDtypeStruct((batch, heads, count * _CHUNK, _CHUNK), dtype)] * 2,
        {"row": batch, "head": heads, "chunk": count},
        scratch_types=[
            [plgpu.SMEM((_CHUNK, key_dim), dtype)] * 2
            + [plgpu.SMEM((_CHUNK,), jnp.float32)] * 6
            + [plgpu.SMEM(square, dtype)] * 2,
            [[plgpu.SMEM(square, jnp.float16)] * 2] * 2,
            plgpu.Barrier(num_arrivals=8),
        ],
    )(queries, keys, *per_token)


def _scan_chunks(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    solve: jax.Array,
    read: jax.Array,
    from_start: jax.Array,
    to_end: jax.Array,
    state: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """One block serves 64 value channels of one head. Outputs are laid out as the values are."""
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    batch, heads, key_dim, value_dim = state.shape
    dtype, group, blocks = values.dtype, heads * key_dim // keys.shape[-1], value_dim // _VALUE_BLOCK
    tile = (_CHUNK, _VALUE_BLOCK)

    def body(*refs: Any) -> None:
        *streams, chunk_decay, first_state, outputs, last_state = refs[:-4]
        state_buffer, error_buffer, update_buffer, written_buffer = refs[-4:]
        row, head, block = map(lax.axis_index, ("row", "head", "block"))
        columns = pl.ds(block * _VALUE_BLOCK, _VALUE_BLOCK)

        def fetch_state(buffer: Any, arrived: Any) -> jax.Array:
            plgpu.copy_gmem_to_smem(first_state.at[row, head, :, columns], buffer, arrived)
            plgpu.barrier_wait(arrived)
            return plgpu.layout_cast(buffer[...], plgpu.Layout.WGMMA)

        def step(index: Any, *buffers: Any) -> jax.Array:
            queries, keys, values, solve, read, from_start, to_end, output, state = buffers
            state_buffer[...] = state.astype(dtype)
            plgpu.commit_smem()
            remaining = _spread(from_start, 0, tile)
            error_buffer[...] = (values[...].astype(jnp.float32) - remaining * product(keys, state_buffer)).astype(
                dtype
            )
            plgpu.commit_smem()
            updates = product(solve, error_buffer)
            update_buffer[...] = updates.astype(dtype)
            written_buffer[...] = (updates * _spread(to_end, 0, tile)).astype(dtype)
            plgpu.commit_smem()
            output[...] = (remaining * product(queries, state_buffer) + product(read, update_buffer)).astype(dtype)
            return state * chunk_decay[row, head, index[0]] + product(keys.transpose((1, 0)), written_buffer)

        state = pl.run_scoped(fetch_state, plgpu.SMEM((key_dim, _VALUE_BLOCK), jnp.float32), plgpu.Barrier())
        plgpu.commit_smem()  # The pipeline's buffers reuse that memory, so every read of it must be over.
        by_key = plgpu.BlockSpec((_CHUNK, key_dim), lambda chunk: (chunk, lax.div(head, group)))
        by_value = plgpu.BlockSpec(tile, lambda chunk: (chunk, head * blocks + block))
        by_pair = plgpu.BlockSpec((_CHUNK, _CHUNK), lambda chunk: (chunk, 0))
        by_token = plgpu.BlockSpec((_CHUNK,), lambda chunk: (chunk,))
        last_state[row, head, :, columns] = plgpu.emit_pipeline(
            step,
            grid=(values.shape[1] // _CHUNK,),
            in_specs=[by_key, by_key, by_value, by_pair, by_pair, by_token, by_token],
            out_specs=[by_value],
            max_concurrent_steps=2,
            init_carry=state,
        )(*(ref.at[row] for ref in streams[:3]), *(ref.at[row, head] for ref in streams[3:]), outputs.at[row])

    return mosaic.launch(
        body,
        (jax.ShapeDtypeStruct(values.shape, dtype), jax.ShapeDtypeStruct(state.shape, state.dtype)),
        {"row": batch, "head": heads, "block": blocks},
        scratch_types=[plgpu.SMEM((height, _VALUE_BLOCK), dtype) for height in (key_dim, _CHUNK, _CHUNK, _CHUNK)],
    )(
        *(queries, keys, values, solve, read),
        *(decay.reshape(batch, heads, -1) for decay in (from_start, to_end)),
        from_start[..., -1],
        state,
    )


def _spread(vector: Any, axis: int, shape: tuple[int, int]) -> jax.Array:
    """A vector in shared memory, laid along one axis of a matrix."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    loaded = plgpu.layout_cast(vector[...], plgpu.Layout.WGMMA.reduce(1 - axis))
    return plgpu.layout_cast(lax.broadcast_in_dim(loaded, shape, (axis,)), plgpu.Layout.WGMMA)
