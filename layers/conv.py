"""Convolution over channels-last pictures."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from zoo.layers.kernels import winograd
from zoo.layers.kernels.dispatch import on_cpu, with_derivatives_of
from zoo.layers.linear import precision_for
from zoo.layers.weights import Layer, fan_in_uniform, weight, zeros


def _kernel_uniform(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return fan_in_uniform(key, (shape[0], math.prod(shape[1:]))).reshape(shape)


def convolve(
    x: jax.Array, kernel: jax.Array, bias: jax.Array, *, stride: int = 1, padding: int | None = None
) -> jax.Array:
    """[batch, h, w, in] with a kernel [out, rows, columns, in]. By default the padding keeps h and w / stride."""
    # A CPU has no fast 16-bit convolution.
    dtype = jnp.float32 if on_cpu() else x.dtype
    run: Callable[..., jax.Array] = functools.partial(
        lax.conv_general_dilated,
        window_strides=(stride, stride),
        padding="SAME" if padding is None else [(padding, padding)] * 2,
        dimension_numbers=("NHWC", "OHWI", "NHWC"),
        precision=precision_for(dtype),
    )
    if stride == 1 and padding is None and winograd.supports(x, kernel):
        run = with_derivatives_of(run, winograd.convolve)
    return (run(x.astype(dtype), kernel.astype(dtype)) + bias.astype(dtype)).astype(x.dtype)


class Conv(Layer):
    """The kernel is [out, size, size, in], as cuDNN wants it. By default a stride of 2 pads after the data."""

    def __init__(
        self, inputs: int, outputs: int, size: int = 3, *, stride: int = 1, padding: int | None = None
    ) -> None:
        self.stride, self.padding = stride, padding
        self.weight = weight((outputs, size, size, inputs), (None,) * 4, _kernel_uniform)
        self.bias = weight((outputs,), (None,), zeros)

    def __call__(self, x: jax.Array) -> jax.Array:
        """[batch, h, w, in] -> [batch, h / stride, w / stride, out]"""
        return convolve(x, self.weight[...], self.bias[...], stride=self.stride, padding=self.padding)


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
