"""A few tokens through Gated DeltaNet on Hopper, from the input projection to the output projection.

A block serves one key head's value heads, or just one of them while the card has room. For each token, a state is
read once and written in place.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from zoo.configs.decoder import DeltaNetConfig
from zoo.layers.kernels.threads import kernel
from zoo.layers.kernels.threads.kernel import MULTIPROCESSORS, WARP, Place, Thread, added, dot

# A lane holds four columns of a state, and a warp eight rows.
DIM, _WARPS, COLUMNS, _ROWS = 128, 16, 4, 8
_L2_EPS = 1e-6


class Weights(NamedTuple):
    taps: Any
    log_rate: Any
    step_bias: Any
    gain: Any


def supports(config: DeltaNetConfig, projected: jax.Array, state: Any) -> bool:
    """For this kernel with a few tokens, and for that of `delta_inputs` with any number."""
    return (
        kernel.available(projected, state)
        and config.key_dim == config.value_dim == DIM
        and projected.shape[-1] % COLUMNS == 0
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def step(
    config: DeltaNetConfig, eps: float, weights: Weights, projected: jax.Array, counts: jax.Array, state: Any
) -> tuple[jax.Array, Any]:
    """[batch, length, the input projection's width] -> the gated heads [batch, length, heads * dim], and the state."""
    (batch, length, _), heads, group = projected.shape, config.value_heads, config.value_heads // config.key_heads
    gates_at, betas_at = config.conv_channels, config.conv_channels + heads * DIM
    members = 1 if batch * heads <= MULTIPROCESSORS else group
    # Blocks that share a key head all read its part of the tail, so none may write that in place.
    in_place = members == group

    def delta_step(thread: Thread, inputs: Any, state: Any, results: Any, shared: Any) -> None:
        (weights, projected, counts, _), outputs, (convolved, partial, summed) = inputs, results[0], shared
        tail, new_tail = (state.conv_tail, state.conv_tail) if in_place else (inputs[-1], results[-1])
        row, first_head = thread.block * members // heads, thread.block * members % heads
        channels = _own_channels(thread, config, first_head, members)

        def one_token(position: Any, tails: Any) -> Any:
            column, token = thread.lane * COLUMNS, projected[row, position]

            def memory_rows(member: int) -> list[Place]:
                first = state.memory[row, first_head + member, thread.warp * _ROWS, column]
                return [first + index * DIM for index in range(_ROWS)]

            def fetch(member: int) -> list[Any]:
                head = first_head + member
                scalars = token[betas_at + head], token[betas_at + heads + head], weights.log_rate[head]
                return [
                    [place.load(COLUMNS, once=True) for place in memory_rows(member)],
                    token[gates_at + head * DIM + column].load(COLUMNS),
                    *(place.get() for place in (*scalars, weights.step_bias[head])),
                ]

            # Each head's loads start while the head before it is being worked on.
            fetched = [fetch(0)]
            real, gain = counts[row].get() > position, weights.gain[column].load(COLUMNS)
            tails = [
                _convolve(thread, *own, weights.taps, token, real, convolved)
                for own in zip(channels, tails, strict=True)
            ]
            fetched += [fetch(1)] if members > 1 else []
            thread.barrier()
            queries, keys, overlap = _normalized(thread, convolved)

            for member in range(members):
                memory, gates, beta, step, log_rate, step_bias = fetched[member]
                fetched += [fetch(member + 2)] if member + 2 < members else []
                decay = thread.exp(0.0 - thread.exp(log_rate) * _softplus(thread, step + step_bias))
                recalled, read = _probe(thread, memory, (keys, queries), partial[member], summed[member])
                values, strength = convolved[2 + member, column].load(COLUMNS), thread.sigmoid(beta)
                updates = [strength * (value - decay * old) for value, old in zip(values, recalled, strict=True)]
                for place, olds, key in zip(memory_rows(member), memory, keys, strict=True):
                    place.store([decay * old + key * update for old, update in zip(olds, updates, strict=True)], real)

                mixed = [decay * old + overlap * update for old, update in zip(read, updates, strict=True)]
                scale = thread.approximate("rsqrt", thread.total(dot(mixed, mixed)) * (1 / DIM) + eps)
                gated = [
                    x * scale * weight * thread.silu(gate) for x, weight, gate in zip(mixed, gain, gates, strict=True)
                ]
                outputs[row, position, (first_head + member) * DIM + column].store(gated, thread.warp == 0)
            if length > 1:
                thread.barrier()
            return tails

        tails = [[tail[row, age, one.index].get() for age in range(tail.shape[1])] for one in channels]
        for one, numbers in zip(channels, thread.loop(length, one_token, tails), strict=True):
            # A key head's first block writes the query's and the key's channels.
            for age, number in enumerate(numbers):
                new_tail[row, age, one.index].store([number], one.inside & ((one.part > 1) | (first_head % group == 0)))

    tail_apart = None if in_place else state.conv_tail
    scratch = (2 + members, DIM), (members, _WARPS, 2 * DIM), (members, 2 * DIM)
    (gated, new_tail), new_state = kernel.launch(
        delta_step,
        blocks=batch * heads // members,
        warps=_WARPS,
        inputs=(weights, projected, counts, tail_apart),
        updated=state if in_place else state._replace(conv_tail=None),
        outputs=(jax.ShapeDtypeStruct((batch, length, heads * DIM), projected.dtype), tail_apart),
        shared=[jax.ShapeDtypeStruct(shape, jnp.float32) for shape in scratch],
    )
    return gated, new_state if in_place else new_state._replace(conv_tail=new_tail)


class _Channel(NamedTuple):
    """One that a thread convolves. A block's parts are the query, the key and each value."""

    part: Any
    index: Any
    inside: Any  # If not, it only repeats another thread's work.


def _own_channels(thread: Thread, config: DeltaNetConfig, first_head: Any, members: int) -> list[_Channel]:
    key_head, channels = first_head // (config.value_heads // config.key_heads), []
    for start in range(0, (2 + members) * DIM, _WARPS * WARP):
        part = thread.least((thread.index + start) // DIM, 1 + members)
        head = thread.where(part < 2, part * config.key_heads + key_head, 2 * config.key_heads + first_head + part - 2)
        channels.append(_Channel(part, head * DIM + thread.index % DIM, thread.index + start < (2 + members) * DIM))
    return channels


def _convolve(
    thread: Thread, channel: _Channel, tail: list[Any], taps: Place, token: Place, real: Any, convolved: Place
) -> list[Any]:
    """Fills the channel's place in `convolved`, and returns its next tail."""
    history = [*tail, token[channel.index].get()]
    mixed = dot(history, [taps[age, channel.index].get() for age in range(len(history))])
    convolved[channel.part, thread.index % DIM].store([thread.silu(mixed)], channel.inside)
    return [thread.where(real, new, old) for new, old in zip(history[1:], tail, strict=True)]


def inverse_length(thread: Thread, vector: list[Any]) -> Any:
    """Of a vector that a warp holds between its lanes, as `l2_normalize` takes it."""
    return thread.approximate("rsqrt", thread.total(dot(vector, vector)) + _L2_EPS)


def _normalized(thread: Thread, convolved: Place) -> tuple[list[Any], list[Any], Any]:
    """The query's and the key's entries for this warp's rows, and the product of the whole two."""
    query, key = (convolved[part, thread.lane * COLUMNS].load(COLUMNS) for part in range(2))
    query_scale, key_scale = inverse_length(thread, query) * DIM**-0.5, inverse_length(thread, key)
    queries, keys = (
        [x * scale for at in range(0, _ROWS, 4) for x in (convolved[part, thread.warp * _ROWS] + at).load(4)]
        for part, scale in enumerate((query_scale, key_scale))
    )
    return queries, keys, thread.total(dot(query, key)) * query_scale * key_scale


def _probe(thread: Thread, memory: Any, vectors: Any, partial: Place, summed: Place) -> list[list[Any]]:
    """Two vectors times the whole state, at this lane's columns."""
    column = thread.lane * COLUMNS
    for index, vector in enumerate(vectors):
        (partial[thread.warp, column] + index * DIM).store([dot(x, vector) for x in zip(*memory, strict=True)])
    thread.barrier()
    own = thread.index % (2 * DIM)
    summed[own].store([added(partial[warp, own].get() for warp in range(_WARPS))], thread.index < 2 * DIM)
    thread.barrier()
    return [(summed[column] + index * DIM).load(COLUMNS) for index in range(2)]


def _softplus(thread: Thread, x: Any) -> Any:
    small = thread.exp(thread.least(x, 0.0 - x))
    # The logarithm of 1 + small would lose the slowest decays.
    series = small * (1.0 - small * (0.5 - small * (1 / 3)))
    return thread.most(x, 0.0) + thread.where(
        small < 0.01, series, thread.approximate("lg2", 1.0 + small) * math.log(2)
    )
