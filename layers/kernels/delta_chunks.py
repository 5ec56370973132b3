"""The chunked delta rule on Hopper, for one decay a head or one for each key channel.

One kernel solves all chunks' inner dependencies side by side. A second carries the state through the chunks, in
registers. Both read the tokens where they lie, so nothing is transposed or repeated.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from zoo.layers.kernels import mosaic
from zoo.layers.kernels.mosaic import product, spread

CHUNK = 64
VALUE_BLOCK = 64
SQUARE, _LEVELS = (CHUNK, CHUNK), CHUNK.bit_length() - 1
# Nothing is left after it, and unlike -inf it can be multiplied by 0.
_LEAST_LOG_DECAY = -1e4


def supports(keys: jax.Array, values: jax.Array, log_decay: jax.Array) -> bool:
    return (
        mosaic.available(values.dtype)
        and (log_decay.ndim == 3 or log_decay.shape == keys.shape)
        and keys.shape[-1] in (64, 128)
        and values.shape[-1] % VALUE_BLOCK == 0
    )


def chunked_delta_rule(
    queries: jax.Array, keys: jax.Array, values: jax.Array, log_decay: jax.Array, beta: jax.Array, state: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """As `zoo.layers.mixers.delta_rule.delta_rule`."""
    batch, length, heads, _ = values.shape
    key_dim, beta = keys.shape[-1], by_chunk(beta)
    queries, keys, flat_values = (padded(x.astype(values.dtype)) for x in (queries, keys, values))
    if log_decay.ndim == 3:
        sums = running_sums(by_chunk(log_decay))
        decays, (solve, read) = decays_at_ends(*sums), solve_chunks(queries, keys, key_dim, *sums, beta)
    else:
        log_decay = padded(log_decay)
        solve, read, queries, keys, write_keys = _solve_by_channel(queries, keys, log_decay, beta)
        decays = write_keys, jnp.exp(log_decay.reshape(batch, -1, CHUNK, heads, key_dim).sum(axis=2)).swapaxes(1, 2)
    outputs, state = _scan_chunks(queries, keys, flat_values, solve, read, decays, state)
    return outputs[:, :length].reshape(values.shape), state


def padded(x: jax.Array) -> jax.Array:
    """[batch, length, ...] -> [batch, whole chunks of tokens, the rest]"""
    return jnp.pad(x.reshape(*x.shape[:2], -1), ((0, 0), (0, -x.shape[1] % CHUNK), (0, 0)))


def by_chunk(x: jax.Array) -> jax.Array:
    """[batch, length, heads] -> [batch, heads, chunks, chunk]"""
    return padded(x).swapaxes(1, 2).reshape(len(x), x.shape[2], -1, CHUNK)


def running_sums(log_decay: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Of the whole numbers and of the rest, which are summed apart for the same reason as in the plain version."""
    whole = jnp.round(log_decay)
    return jnp.cumsum(whole, axis=-1), jnp.cumsum(log_decay - whole, axis=-1)


def decays_at_ends(whole: jax.Array, rest: jax.Array) -> tuple[jax.Array, jax.Array]:
    """From the chunk's start to each token, and from there to its end."""
    return jnp.exp(whole + rest), jnp.exp((whole[..., -1:] - whole) + (rest[..., -1:] - rest))


def solve_chunks(
    queries: jax.Array, keys: jax.Array, key_dim: int, *per_token: jax.Array, times_beta: bool = True
) -> list[jax.Array]:
    """From [batch, length, key heads * key dim] and, each [batch, heads, chunks, chunk], the two running sums and beta.

    Returns `solve` and `read` of the plain version's `Chunks`, both [batch, heads, length, chunk].
    """
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    batch, heads, count, _ = per_token[0].shape
    dtype, group = keys.dtype, heads * key_dim // keys.shape[-1]

    def body(*refs: Any) -> None:
        inputs, outputs, buffers, scratch, arrived = refs[:5], refs[5:7], refs[7], refs[8], refs[9]
        row, head, chunk = map(lax.axis_index, ("row", "head", "chunk"))
        tokens, channels = pl.ds(chunk * CHUNK, CHUNK), pl.ds(lax.div(head, group) * key_dim, key_dim)
        sources = [ref.at[row, tokens, channels] for ref in inputs[:2]] + [
            ref.at[row, head, chunk] for ref in inputs[2:]
        ] * 2
        for source, buffer in zip(sources, buffers, strict=False):
            plgpu.copy_gmem_to_smem(source, buffer, arrived)
        plgpu.barrier_wait(arrived)
        queries, keys, *vectors, solve_buffer, read_buffer = buffers
        # Each vector is fetched twice, because Mosaic finds no layout for one buffer read along both axes.
        by_row, by_column = vectors[:3], vectors[3:]

        decay = decay_between(by_row, by_column)
        read_buffer[...] = (product(queries, keys.transpose((1, 0))) * decay).astype(dtype)
        overlap = product(keys, keys.transpose((1, 0))) * decay * spread(by_row[2], 0, SQUARE)
        inverse = _inverted(overlap, scratch)
        solve_buffer[...] = (inverse * spread(by_column[2], 1, SQUARE) if times_beta else inverse).astype(dtype)
        plgpu.commit_smem()
        for buffer, output in zip((solve_buffer, read_buffer), outputs, strict=True):
            plgpu.copy_smem_to_gmem(buffer, output.at[row, head, tokens])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    return mosaic.launch(
        body,
        [jax.ShapeDtypeStruct((batch, heads, count * CHUNK, CHUNK), dtype)] * 2,
        {"row": batch, "head": heads, "chunk": count},
        scratch_types=[
            [plgpu.SMEM((CHUNK, key_dim), dtype)] * 2
            + [plgpu.SMEM((CHUNK,), jnp.float32)] * 6
            + [plgpu.SMEM(SQUARE, dtype)] * 2,
            [[plgpu.SMEM(SQUARE, jnp.float16)] * 2] * 2,
            plgpu.Barrier(num_arrivals=8),
        ],
    )(queries, keys, *per_token)


def _solve_by_channel(queries: jax.Array, keys: jax.Array, log_decay: jax.Array, beta: jax.Array) -> list[jax.Array]:
    """As `solve_chunks`, in the way of `decayed_overlaps`, for a log-decay that is laid out as the keys are.

    Then come, laid out likewise, the queries and keys decayed from the chunk's start, and the keys decayed to its end.
    """
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    batch, heads, count, _ = beta.shape
    dtype, tile = keys.dtype, (CHUNK, keys.shape[-1] // heads)

    def body(*refs: Any) -> None:
        inputs, outputs, (buffers, halves, near, results, scratch, arrived) = refs[:4], refs[4:9], refs[9:]
        row, head, chunk = map(lax.axis_index, ("row", "head", "chunk"))
        own = row, pl.ds(chunk * CHUNK, CHUNK), pl.ds(head * tile[1], tile[1])
        sources = [ref.at[own] for ref in inputs[:3]] + [inputs[3].at[row, head, chunk]] * 2
        for source, buffer in zip(sources, buffers, strict=True):
            plgpu.copy_gmem_to_smem(source, buffer, arrived)
        plgpu.barrier_wait(arrived)
        queries, keys, log_decay, beta_by_row, beta_by_column = buffers
        # The tensor core sums the logarithms, each as two bfloat16 numbers. All have one sign, so nothing cancels.
        logs = jnp.maximum(plgpu.layout_cast(log_decay[...], plgpu.Layout.WGMMA), _LEAST_LOG_DECAY)
        halves[0][...] = high = logs.astype(jnp.bfloat16)
        halves[1][...] = (logs - high.astype(jnp.float32)).astype(jnp.bfloat16)
        plgpu.commit_smem()
        later, earlier = pairs_of_tokens()

        def decayed(over: jax.Array, *buffers: Any) -> list[jax.Array]:
            """Row i of each, after the decay of the tokens that row i of `over` marks."""
            marks = jnp.where(over, 1.0, 0.0).astype(jnp.bfloat16)
            left = jnp.exp(product(marks, halves[1], product(marks, halves[0])))
            return [(buffer[...].astype(jnp.float32) * left).astype(dtype) for buffer in buffers]

        read = jnp.where(later == earlier, product(queries, keys.transpose((1, 0))), 0.0)
        overlap = plgpu.layout_cast(jnp.zeros(SQUARE, jnp.float32), plgpu.Layout.WGMMA)
        for level in range(_LEVELS):
            in_second_run = (later >> level) & 1 == 1
            to_boundary = ((later ^ earlier) >> level == 0) & ((earlier > later) ^ in_second_run)
            near_queries, near_keys = decayed(to_boundary, queries, keys)
            # Buffers alternate, as in `_inverted`.
            near[level % 2][...] = near_keys
            plgpu.commit_smem()
            transposed = near[level % 2].transpose((1, 0))
            read = jnp.where(_across(level), product(near_queries, transposed), read)
            overlap = jnp.where(_across(level), product(near_keys, transposed), overlap)
        solve = _inverted(overlap * spread(beta_by_row, 0, SQUARE), scratch) * spread(beta_by_column, 1, SQUARE)
        results = *results[:2], *near, results[2]
        results[0][...], results[1][...] = solve.astype(dtype), read.astype(dtype)
        results[2][...], results[3][...] = decayed(earlier <= later, queries, keys)
        (results[4][...],) = decayed(earlier > later, keys)
        plgpu.commit_smem()
        for index, (buffer, output) in enumerate(zip(results, outputs, strict=True)):
            plgpu.copy_smem_to_gmem(buffer, output.at[(row, head, own[1]) if index < 2 else own])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    by_pair = jax.ShapeDtypeStruct((batch, heads, count * CHUNK, CHUNK), dtype)
    by_key = [plgpu.SMEM(tile, dtype)]
    return mosaic.launch(
        body,
        [by_pair] * 2 + [jax.ShapeDtypeStruct(keys.shape, dtype)] * 3,
        {"row": batch, "head": heads, "chunk": count},
        approximate=True,
        scratch_types=[
            by_key * 2 + [plgpu.SMEM(tile, jnp.float32)] + [plgpu.SMEM((CHUNK,), jnp.float32)] * 2,
            [plgpu.SMEM(tile, jnp.bfloat16)] * 2,
            by_key * 2,
            [plgpu.SMEM(SQUARE, dtype)] * 2 + by_key,
            [[plgpu.SMEM(SQUARE, jnp.float16)] * 2] * 2,
            plgpu.Barrier(num_arrivals=5),
        ],
    )(queries, keys, log_decay, beta)


def pairs_of_tokens() -> tuple[jax.Array, ...]:
    """The row and the column of each entry of a chunk's square."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    return tuple(plgpu.broadcasted_iota(jnp.int32, SQUARE, axis, layout=plgpu.Layout.WGMMA) for axis in (0, 1))


def decay_between(by_row: Any, by_column: Any) -> jax.Array:
    """What is left at each row's token of each column's, from two copies of the `running_sums`."""
    later, earlier = pairs_of_tokens()
    between = sum(spread(by_row[part], 0, SQUARE) - spread(by_column[part], 1, SQUARE) for part in (0, 1))
    return jnp.where(later >= earlier, jnp.exp(jnp.minimum(between, 0.0)), 0.0)


def _across(level: int) -> jax.Array:
    """The entries below the diagonal that join two neighbouring runs of 2**level tokens."""
    later, earlier = pairs_of_tokens()
    return (later > earlier) & ((later ^ earlier) >> level == 1)


def _inverted(overlap: jax.Array, scratch: Any) -> jax.Array:
    """The plain version's inversion. Entries are at most about 1, so float16 holds them as precisely as TF32."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    later, earlier = pairs_of_tokens()
    inverse = jnp.where(later == earlier, 1.0, -jnp.where(_across(0), overlap, 0.0))
    for level in range(1, _LEVELS):
        # Buffers alternate, because a slower warp may still be reading the last level's.
        joined, known = scratch[level % 2]
        joined[...], known[...] = (
            jnp.where(_across(level), overlap, 0.0).astype(jnp.float16),
            inverse.astype(jnp.float16),
        )
        plgpu.commit_smem()
        inverse -= product(product(known, joined).astype(jnp.float16), known)
    return inverse


def _scan_chunks(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    solve: jax.Array,
    read: jax.Array,
    decays: tuple[jax.Array, jax.Array],
    state: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """One block serves 64 value channels of one head. Outputs are laid out as the values are.

    `decays` [batch, heads, chunks, chunk] are from the chunk's start and to its end. If queries and keys have been
    decayed by channel, they are the keys to write with, and each chunk's whole decay [batch, heads, chunks, key dim].
    """
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    batch, heads, key_dim, value_dim = state.shape
    dtype, group, blocks = values.dtype, heads * key_dim // keys.shape[-1], value_dim // VALUE_BLOCK
    tile, by_channel = (CHUNK, VALUE_BLOCK), decays[0].ndim == 3

    def body(*refs: Any) -> None:
        *streams, chunk_decay, first_state, outputs, last_state = refs[:-4]
        state_buffer, error_buffer, update_buffer, written_buffer = refs[-4:]
        row, head, block = map(lax.axis_index, ("row", "head", "block"))
        columns = pl.ds(block * VALUE_BLOCK, VALUE_BLOCK)

        def step(index: Any, *buffers: Any) -> jax.Array:
            queries, keys, values, solve, read, *decays, output, state = buffers
            state_buffer[...] = state.astype(dtype)
            plgpu.commit_smem()
            remaining = 1.0 if by_channel else spread(decays[0], 0, tile)
            errors = values[...].astype(jnp.float32) - remaining * product(keys, state_buffer)
            error_buffer[...] = errors.astype(dtype)
            plgpu.commit_smem()
            updates = product(solve, error_buffer)
            update_buffer[...] = updates.astype(dtype)
            if not by_channel:
                written_buffer[...] = (updates * spread(decays[1], 0, tile)).astype(dtype)
            plgpu.commit_smem()
            output[...] = (remaining * product(queries, state_buffer) + product(read, update_buffer)).astype(dtype)
            if by_channel:
                return state * spread(decays[1], 0, state.shape) + product(decays[0].transpose((1, 0)), update_buffer)
            return state * chunk_decay[row, head, index[0]] + product(keys.transpose((1, 0)), written_buffer)

        by_key = plgpu.BlockSpec((CHUNK, key_dim), lambda chunk: (chunk, lax.div(head, group)))
        by_value = plgpu.BlockSpec(tile, lambda chunk: (chunk, head * blocks + block))
        by_pair = plgpu.BlockSpec((CHUNK, CHUNK), lambda chunk: (chunk, 0))
        vector = plgpu.BlockSpec((key_dim if by_channel else CHUNK,), lambda chunk: (chunk,))
        all_heads = True, True, True, False, False, by_channel, False
        last_state[row, head, :, columns] = plgpu.emit_pipeline(
            step,
            grid=(values.shape[1] // CHUNK,),
            in_specs=[by_key, by_key, by_value, by_pair, by_pair, by_key if by_channel else vector, vector],
            out_specs=[by_value],
            max_concurrent_steps=2,
            init_carry=mosaic.fetched(first_state.at[row, head, :, columns]),
        )(
            *(ref.at[row] if whole else ref.at[row, head] for ref, whole in zip(streams, all_heads, strict=True)),
            outputs.at[row],
        )

    return mosaic.launch(
        body,
        (jax.ShapeDtypeStruct(values.shape, dtype), jax.ShapeDtypeStruct(state.shape, state.dtype)),
        {"row": batch, "head": heads, "block": blocks},
        scratch_types=[plgpu.SMEM((height, VALUE_BLOCK), dtype) for height in (key_dim, CHUNK, CHUNK, CHUNK)],
    )(
        *(queries, keys, values, solve, read),
        *(decay if decay.ndim == 3 else decay.reshape(batch, heads, -1) for decay in decays),
        # A head's decay over each chunk. By channel, it is not read.
        (decays[1] if by_channel else decays[0])[..., -1],
        state,
    )
