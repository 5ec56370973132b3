"""A few tokens through Gated DeltaNet on Hopper, from the input projection to the output projection.

A block serves one key head and its value heads. For each token, a state is read once and written in place.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from zoo.configs.decoder import DeltaNetConfig
from zoo.layers.kernels.threads import kernel
from zoo.layers.kernels.threads.kernel import WARP, Place, Thread, added, dot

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

    def delta_step(thread: Thread, *places: Any) -> None:
        def in_turn(position: Any, nothing: Any) -> Any:
            one_token(thread, position, *places)
            thread.barrier()
            return nothing

        if length == 1:
            one_token(thread, 0, *places)
        else:
            thread.loop(length, in_turn)

    def one_token(thread: Thread, position: Any, inputs: Any, state: Any, outputs: Place, shared: Any) -> None:
        row, key_head = thread.block // config.key_heads, thread.block % config.key_heads
        (weights, projected, counts), (convolved, partial, summed) = inputs, shared
        column, token = thread.lane * COLUMNS, projected[row, position]

        def memory_rows(member: int) -> list[Place]:
            first = state.memory[row, key_head * group + member, thread.warp * _ROWS, column]
            return [first + index * DIM for index in range(_ROWS)]

        def fetch(member: int) -> list[Any]:
            head = key_head * group + member
            scalars = token[betas_at + head], token[betas_at + heads + head], weights.log_rate[head]
            return [
                [place.load(COLUMNS, once=True) for place in memory_rows(member)],
                token[gates_at + head * DIM + column].load(COLUMNS),
                *(place.get() for place in (*scalars, weights.step_bias[head])),
            ]

        # Each head's loads start while the head before it is being worked on.
        fetched = [fetch(0)]
        real, gain = counts[row].get() > position, weights.gain[column].load(COLUMNS)
        _convolve(thread, config, key_head, weights.taps, token, state.conv_tail[row], real, convolved)
        fetched += [fetch(1)] if group > 1 else []
        thread.barrier()
        queries, keys, overlap = _normalized(thread, convolved)

        for member in range(group):
            memory, gates, beta, step, log_rate, step_bias = fetched[member]
            fetched += [fetch(member + 2)] if member + 2 < group else []
            decay = thread.exp(0.0 - thread.exp(log_rate) * _softplus(thread, step + step_bias))
            recalled, read = _probe(thread, memory, (keys, queries), partial[member], summed[member])
            values, strength = convolved[2 + member, column].load(COLUMNS), thread.sigmoid(beta)
            updates = [strength * (value - decay * old) for value, old in zip(values, recalled, strict=True)]
            for place, olds, key in zip(memory_rows(member), memory, keys, strict=True):
                place.store([decay * old + key * update for old, update in zip(olds, updates, strict=True)], real)

            mixed = [decay * old + overlap * update for old, update in zip(read, updates, strict=True)]
            scale = thread.approximate("rsqrt", thread.total(dot(mixed, mixed)) * (1 / DIM) + eps)
            gated = [x * scale * weight * thread.silu(gate) for x, weight, gate in zip(mixed, gain, gates, strict=True)]
            outputs[row, position, (key_head * group + member) * DIM + column].store(gated, thread.warp == 0)

    scratch = (2 + group, DIM), (group, _WARPS, 2 * DIM), (group, 2 * DIM)
    return kernel.launch(
        delta_step,
        blocks=batch * config.key_heads,
        warps=_WARPS,
        inputs=(weights, projected, counts),
        updated=state,
        outputs=jax.ShapeDtypeStruct((batch, length, heads * DIM), projected.dtype),
        shared=[jax.ShapeDtypeStruct(shape, jnp.float32) for shape in scratch],
    )


def _convolve(
    thread: Thread,
    config: DeltaNetConfig,
    key_head: Any,
    taps: Place,
    token: Place,
    tail: Place,
    real: Any,
    convolved: Place,
) -> None:
    """Fills `convolved` with the query, the key and each value, and moves their part of the tail on."""
    parts, key_width = convolved.shape[0], config.key_heads * DIM
    for start in range(0, parts * DIM, _WARPS * WARP):
        inside = thread.index + start < parts * DIM
        part, within = thread.least((thread.index + start) // DIM, parts - 1), thread.index % DIM
        among_values = 2 * key_width + (key_head * (parts - 2) + part - 2) * DIM
        channel = thread.where(part < 2, part * key_width + key_head * DIM, among_values) + within
        history = [*(tail[age, channel].get() for age in range(tail.shape[0])), token[channel].get()]
        mixed = dot(history, [taps[age, channel].get() for age in range(len(history))])
        convolved[part, within].store([thread.silu(mixed)], inside)
        for age, number in enumerate(history[1:]):
            tail[age, channel].store([number], real & inside)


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
