"""The backward pass of the chunked delta rule on Hopper, for one decay a head.

In a chunk that starts from the state S, with decays a from its start, e to its end and D between its tokens:

    errors = V - a K S        updates = T (beta errors), where T inverts I + beta (K K' D) below the diagonal
    outputs = a Q S + (Q K' D) updates        the next state = a[-1] S + K' (e updates)

One kernel carries S forwards, and then its gradient backwards. Another takes all chunks' gradients side by side.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from zoo.layers.kernels import delta_chunks, mosaic
from zoo.layers.kernels.delta_chunks import CHUNK, SQUARE, VALUE_BLOCK, by_chunk, padded
from zoo.layers.kernels.mosaic import product, spread


def supports(values: jax.Array, log_decay: jax.Array) -> bool:
    """Of what `delta_chunks` supports. Shared memory holds two states of a whole head."""
    return log_decay.ndim == 3 and values.shape[-1] <= 128


def gradients(cotangents: tuple[jax.Array, jax.Array], *operands: jax.Array) -> tuple[jax.Array, ...]:
    """Of each operand of `zoo.layers.mixers.delta_rule.delta_rule`, from those of its two results."""
    queries, keys, values, log_decay, beta, state = operands
    (batch, length, heads, _), (key_heads, key_dim) = values.shape, keys.shape[2:]
    queries, keys, values, d_outputs = (padded(x.astype(values.dtype)) for x in (queries, keys, values, cotangents[0]))
    beta, sums = by_chunk(beta), delta_chunks.running_sums(by_chunk(log_decay))
    from_start, to_end = delta_chunks.decays_at_ends(*sums)
    inverse, read = delta_chunks.solve_chunks(queries, keys, key_dim, *sums, beta, times_beta=False)
    decay = from_start[..., -1]
    states, errors, updates, _ = _carry(state, decay, (-from_start, beta, to_end), keys, inverse, values)
    factors = to_end, from_start, -from_start * beta
    d_states, _, d_written, d_state = _carry(cotangents[1], decay, factors, keys, inverse, d_outputs, queries, read)
    per_token = *sums, *sums, from_start, to_end, beta
    d_queries, d_keys, d_running, d_to_end, d_beta = _within_chunks(
        (queries, keys), (d_outputs, updates, d_written), (states, d_states), per_token
    )

    def by_head(x: jax.Array, count: int = heads) -> jax.Array:
        return x[:, :length].reshape(batch, length, count, -1).astype(jnp.float32)

    def by_token(x: jax.Array) -> jax.Array:
        return x.reshape(batch, heads, -1).swapaxes(1, 2)[:, :length]

    # A token's decay acts on what later ones read, on what earlier ones leave, and on the chunk's first state.
    d_decay = jnp.sum((states.astype(jnp.float32) * d_states).reshape(*decay.shape, -1), axis=-1) * decay
    d_log_decay = lax.cumsum(d_running, 3, reverse=True) + (jnp.cumsum(d_to_end, 3) - d_to_end) + d_decay[..., None]
    return (
        *(by_head(x).reshape(batch, length, key_heads, -1, key_dim).sum(axis=3) for x in (d_queries, d_keys)),
        by_head(d_written) * operands[4][..., None],
        by_token(d_log_decay),
        by_token(d_beta) + jnp.sum(by_head(d_written) * by_head(errors), axis=-1),
        d_state,
    )


def _carry(
    state: jax.Array, decay: jax.Array, factors: tuple[jax.Array, ...], *streams: jax.Array
) -> tuple[jax.Array, ...]:
    """`streams` are the keys, T and the values. To go backwards: the keys, T, the outputs' gradient, Q and Q K' D.

    Returns the state that each chunk is entered with [batch, heads, chunks * key dim, value dim]; what T is applied to
    and what it gives, both laid out as the values are; and the last state.
    """
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    batch, heads, key_dim, value_dim = state.shape
    values, backwards, count = streams[2], len(streams) > 3, decay.shape[-1]
    dtype, group, blocks = values.dtype, heads * key_dim // streams[0].shape[-1], value_dim // VALUE_BLOCK
    tile, inputs = (CHUNK, VALUE_BLOCK), (*(x.reshape(batch, heads, -1) for x in factors), *streams)

    def body(first_state: Any, decay: Any, *refs: Any) -> None:
        *piped, last_state, state_buffer, solving, writing, reading = refs
        row, head, block = map(lax.axis_index, ("row", "head", "block"))
        own = row, head, slice(None), pl.ds(block * VALUE_BLOCK, VALUE_BLOCK)

        def chunk(turn: jax.Array) -> jax.Array:
            return count - 1 - turn if backwards else turn

        def step(index: Any, *buffers: Any) -> jax.Array:
            recall, between, write, keys, inverse, values, *others, entered, errors, solved, state = buffers
            entered[...] = state_buffer[...] = state.astype(dtype)
            if backwards:
                reading[...] = (values[...].astype(jnp.float32) * spread(between, 0, tile)).astype(dtype)
            plgpu.commit_smem()
            error = spread(recall, 0, tile) * product(keys, state_buffer)
            error += product(others[1].transpose((1, 0)), values) if backwards else values[...].astype(jnp.float32)
            errors[...] = error.astype(dtype)
            solving[...] = (error if backwards else error * spread(between, 0, tile)).astype(dtype)
            plgpu.commit_smem()
            update = product(inverse.transpose((1, 0)) if backwards else inverse, solving)
            solved[...], writing[...] = update.astype(dtype), (update * spread(write, 0, tile)).astype(dtype)
            plgpu.commit_smem()
            state = state * decay[row, head, chunk(index[0])] + product(keys.transpose((1, 0)), writing)
            state = state + product(others[0].transpose((1, 0)), reading) if backwards else state
            # No warp may write the next chunk's buffers while another still multiplies these.
            plgpu.commit_smem()
            return state

        by_key = plgpu.BlockSpec((CHUNK, key_dim), lambda turn: (chunk(turn), lax.div(head, group)))
        by_value = plgpu.BlockSpec(tile, lambda turn: (chunk(turn), head * blocks + block))
        by_pair = plgpu.BlockSpec(SQUARE, lambda turn: (chunk(turn), 0))
        by_state = plgpu.BlockSpec((key_dim, VALUE_BLOCK), lambda turn: (chunk(turn), block))
        vector = plgpu.BlockSpec((CHUNK,), lambda turn: (chunk(turn),))
        in_specs = [vector, vector, vector, by_key, by_pair, by_value, by_key, by_pair][: len(inputs)]
        out_specs = [by_state, by_value, by_value]
        last_state[own] = plgpu.emit_pipeline(
            step,
            grid=(count,),
            in_specs=in_specs,
            out_specs=out_specs,
            max_concurrent_steps=2,
            init_carry=mosaic.fetched(first_state.at[own]),
        )(
            *(
                ref.at[row] if spec is by_key or spec is by_value else ref.at[row, head]
                for ref, spec in zip(piped, in_specs + out_specs, strict=True)
            )
        )

    by_token = jax.ShapeDtypeStruct(values.shape, dtype)
    states = jax.ShapeDtypeStruct((batch, heads, count * key_dim, value_dim), dtype)
    return mosaic.launch(
        body,
        (states, by_token, by_token, jax.ShapeDtypeStruct(state.shape, state.dtype)),
        {"row": batch, "head": heads, "block": blocks},
        scratch_types=[plgpu.SMEM((height, VALUE_BLOCK), dtype) for height in (key_dim, CHUNK, CHUNK, CHUNK)],
    )(state, decay, *inputs)


def _within_chunks(
    by_key: tuple[jax.Array, ...],
    by_value: tuple[jax.Array, ...],
    states: tuple[jax.Array, ...],
    per_token: tuple[jax.Array, ...],
) -> list[jax.Array]:
    """The gradients of queries and keys, [batch, length, heads * key dim], and then [batch, heads, chunks, chunk] those
    of the log-decay's sums from the chunk's start and to its end, and of the beta in T.
    """
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    batch, heads, count, _ = per_token[0].shape
    key_dim, value_dim, dtype = states[0].shape[2] // count, states[0].shape[3], states[0].dtype
    group, tile = heads * key_dim // by_key[0].shape[-1], (CHUNK, key_dim)

    def body(*refs: Any) -> None:
        inputs, outputs, (buffers, results, (by_read, by_overlap), arrived) = refs[:14], refs[14:19], refs[19:]
        row, head, chunk = map(lax.axis_index, ("row", "head", "chunk"))

        def part(index: jax.Array, width: int) -> Any:
            return row, pl.ds(chunk * CHUNK, CHUNK), pl.ds(index * width, width)

        places = [part(lax.div(head, group), key_dim)] * 2 + [part(head, value_dim)] * 3
        places += [(row, head, pl.ds(chunk * key_dim, key_dim))] * 2 + [(row, head, chunk)] * 7
        for ref, place, buffer in zip(inputs, places, buffers, strict=True):
            plgpu.copy_gmem_to_smem(ref.at[place], buffer, arrived)
        plgpu.barrier_wait(arrived)
        queries, keys, d_outputs, updates, d_written, state, d_state, *sums, from_start, to_end, beta = buffers

        def across(left: Any, right: Any) -> jax.Array:
            return product(left, right.transpose((1, 0)))

        def dotted(buffer: Any, gradient: jax.Array) -> jax.Array:
            return jnp.sum(buffer[...].astype(jnp.float32) * gradient, axis=1)

        (later, earlier), decay = delta_chunks.pairs_of_tokens(), delta_chunks.decay_between(sums[:2], sums[2:])
        by_read[...] = (across(d_outputs, updates) * decay).astype(dtype)
        d_overlap = jnp.where(later > earlier, -across(d_written, updates) * decay, 0.0)
        by_overlap[...] = (d_overlap * spread(beta, 0, SQUARE)).astype(dtype)
        results[4][...] = jnp.sum(d_overlap * across(keys, keys), axis=1)
        plgpu.commit_smem()
        d_queries = product(by_read, keys, across(d_outputs, state) * spread(from_start, 0, tile))
        results[0][...], d_running = d_queries.astype(dtype), dotted(queries, d_queries)
        # A key acts as the later of two tokens, as the earlier, and on the next state.
        recalling = -spread(from_start, 0, tile) * spread(beta, 0, tile)
        d_keys = product(by_overlap, keys, across(d_written, state) * recalling)
        as_earlier = product(by_overlap.transpose((1, 0)), keys, product(by_read.transpose((1, 0)), queries))
        results[2][...] = d_running + dotted(keys, d_keys - as_earlier)
        d_keys += as_earlier
        as_writer = across(updates, d_state) * spread(to_end, 0, tile)
        results[1][...], results[3][...] = (d_keys + as_writer).astype(dtype), dotted(keys, as_writer)
        plgpu.commit_smem()
        for buffer, ref, place in zip(results, outputs, [part(head, key_dim)] * 2 + places[-3:], strict=True):
            plgpu.copy_smem_to_gmem(buffer, ref.at[place])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    key_tile, vector = [plgpu.SMEM(tile, dtype)], [plgpu.SMEM((CHUNK,), jnp.float32)]
    value_tile, whole_state = ([plgpu.SMEM((height, value_dim), dtype)] for height in (CHUNK, key_dim))
    return mosaic.launch(
        body,
        [jax.ShapeDtypeStruct((batch, count * CHUNK, heads * key_dim), dtype)] * 2
        + [jax.ShapeDtypeStruct(per_token[0].shape, jnp.float32)] * 3,
        {"row": batch, "head": heads, "chunk": count},
        scratch_types=[
            key_tile * 2 + value_tile * 3 + whole_state * 2 + vector * 7,
            key_tile * 2 + vector * 3,
            [plgpu.SMEM(SQUARE, dtype)] * 2,
            plgpu.Barrier(num_arrivals=14),
        ],
    )(*by_key, *by_value, *states, *per_token)
