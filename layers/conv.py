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
    """The kernel is [out, size, size, in], as cuDNN wants it. With a stride of 2, the padding goes after the data."""

    def __init__(self, inputs: int, outputs: int, size: int = 3, *, stride: int = 1) -> None:
        self.stride = stride
        self.weight = weight((outputs, size, size, inputs), (None,) * 4, _kernel_uniform)
        self.bias = weight((outputs,), (None,), zeros)

    def __call__(self, x: jax.Array) -> jax.Array:
        """[batch, h, w, in] -> [batch, h / stride, w / stride, out]"""
        return convolve(x, self.weight[...], self.bias[...], stride=self.stride)
