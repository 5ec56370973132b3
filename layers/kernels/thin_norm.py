"""RMS norm of a few tokens on Hopper, with the addition before it. XLA takes two kernels for the norm alone."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from zoo.configs.decoder import NormConfig
from zoo.layers.kernels.threads import kernel
from zoo.layers.kernels.threads.kernel import WARP, Thread, added, dot

_RUN = 8
_MOST_TOKENS = 256


def supports(x: jax.Array, *operands: jax.Array) -> bool:
    """Narrow rows, such as heads, are left to XLA, which fuses them with their neighbours."""
    width = x.shape[-1]
    sized = width % _RUN == 0 and 512 <= width <= 1024 * _RUN and x.size <= _MOST_TOKENS * width
    return sized and kernel.available(x, operands)


@functools.partial(jax.jit, static_argnums=0)
def normalize(config: NormConfig, gain: jax.Array, *terms: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The sum of the terms [..., width], and its norm."""
    like, width = terms[0], len(gain)
    warps = 1 << (math.ceil(width / (_RUN * WARP)) - 1).bit_length()

    def thin_norm(thread: Thread, inputs: Any, _: Any, results: Any, squares: Any) -> None:
        (gain, terms), inside = inputs, thread.index * _RUN < width
        column = thread.least(thread.index * _RUN, width - _RUN)
        gains = gain[column].load(4) + (gain[column] + 4).load(4)
        x = [added(parts) for parts in zip(*(term[thread.block, column].load(_RUN) for term in terms), strict=True)]
        squares[thread.warp].store([thread.total(thread.where(inside, dot(x, x), 0.0))], thread.lane == 0)
        thread.barrier()
        mean = added(squares[warp].get() for warp in range(warps)) * (1 / width)
        scale = thread.approximate("rsqrt", mean + config.eps)
        normed = [one * scale * (weight + float(config.zero_centered)) for one, weight in zip(x, gains, strict=True)]
        for result, numbers in zip(results, (normed, x), strict=False):
            result[thread.block, column].store(numbers, inside)

    rows = [term.reshape(-1, width) for term in terms]
    (normed, *total), _ = kernel.launch(
        thin_norm,
        blocks=len(rows[0]),
        warps=warps,
        inputs=(gain.astype(jnp.float32), rows),
        outputs=rows[:2],
        shared=jax.ShapeDtypeStruct((warps,), jnp.float32),
    )
    return total[0].reshape(like.shape) if total else like, normed.reshape(like.shape)
