"""Nearest-neighbour doubling followed by a 3x3 convolution."""

import jax
import jax.numpy as jnp

from zoo.layers.conv import convolve


def upsample_plainly(x: jax.Array, kernel: jax.Array, bias: jax.Array) -> jax.Array:
    """[batch, h, w, in] with a kernel [out, 3, 3, in] -> [batch, 2h, 2w, out]"""
    return convolve(x.repeat(2, axis=1).repeat(2, axis=2), kernel, bias)


def upsample_by_phases(x: jax.Array, kernel: jax.Array, bias: jax.Array) -> jax.Array:
    """The same in 4/9 of the work.

    A 3x3 window on the doubled picture covers 2x2 pixels of `x`. Which taps share a pixel depends on whether the
    output's row and column are even or odd, so there are four 2x2 kernels, run here as one convolution.
    """
    batch, height, width, _ = x.shape
    # Summed in float32, so that a 16-bit kernel is rounded only once more.
    phases = [both for by_row in _merge_taps(kernel.astype(jnp.float32), 1) for both in _merge_taps(by_row, 2)]
    parts = jnp.split(convolve(x, jnp.concatenate(phases), jnp.tile(bias, 4), padding=1), 4, axis=-1)
    rows = [
        jnp.stack([parts[2 * row + column][:, row : row + height, column : column + width] for column in (0, 1)], 3)
        for row in (0, 1)
    ]
    return jnp.stack(rows, 2).reshape(batch, 2 * height, 2 * width, -1)


def _merge_taps(kernel: jax.Array, axis: int) -> tuple[jax.Array, jax.Array]:
    """Three taps along `axis` -> the two of an even output, and the two of an odd one."""
    before, centre, after = jnp.split(kernel, 3, axis)
    return jnp.concatenate([before, centre + after], axis), jnp.concatenate([before + centre, after], axis)
