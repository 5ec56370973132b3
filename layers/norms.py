"""Norms. Statistics and gains are float32 in every mode."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from zoo.configs.decoder import NormConfig
from zoo.layers.kernels import thin_norm
from zoo.layers.kernels.dispatch import in_place_of
from zoo.layers.rounding import rounded
from zoo.layers.weights import Layer, ones, weight, zeros


def l2_normalize(x: jax.Array, eps: float = 1e-6) -> jax.Array:
    wide = x.astype(jnp.float32)
    return wide * lax.rsqrt(jnp.sum(wide * wide, axis=-1, keepdims=True) + eps)


def unit_rms(x: jax.Array, eps: float) -> jax.Array:
    """An RMS norm without a gain, in float32."""
    wide = x.astype(jnp.float32)
    return wide * lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + eps)


class RmsNorm(Layer):
    def __init__(self, width: int, config: NormConfig) -> None:
        self.config = config
        self.weight = weight((width,), (None,), zeros if config.zero_centered else ones, precise=True)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.of_sum(x)[1]

    def of_sum(self, x: jax.Array, *addend: jax.Array) -> tuple[jax.Array, jax.Array]:
        """`x` plus at most one more array of its shape and type, and the norm of that."""
        run = functools.partial(_sum_and_norm, self.config)
        if thin_norm.supports(x, self.weight[...], *addend):
            run = in_place_of(run, functools.partial(thin_norm.normalize, self.config))  # type: ignore[assignment]
        return run(self.weight[...], x, *addend)


def _sum_and_norm(config: NormConfig, gain: jax.Array, x: jax.Array, *addend: jax.Array) -> tuple[jax.Array, jax.Array]:
    x = rounded(x + addend[0]) if addend else x
    return x, rounded((unit_rms(x, config.eps) * (1 + gain if config.zero_centered else gain)).astype(x.dtype))


def through(norm: Any, x: jax.Array) -> jax.Array:
    """For a norm that only some models have."""
    return x if norm is None else norm(x).astype(x.dtype)


class LayerNorm(Layer):
    def __init__(self, width: int, eps: float = 1e-6) -> None:
        self.eps = eps
        self.weight = weight((width,), (None,), ones, precise=True)
        self.bias = weight((width,), (None,), zeros, precise=True)

    def __call__(self, x: jax.Array) -> jax.Array:
        centred = x - jnp.mean(x, axis=-1, keepdims=True, dtype=jnp.float32)
        standard = centred * lax.rsqrt(jnp.mean(centred * centred, axis=-1, keepdims=True) + self.eps)
        return (standard * self.weight[...] + self.bias[...]).astype(x.dtype)


# Each channel's mean and variance over a picture, both [batch, channels].
Moments = tuple[jax.Array, jax.Array]


def channel_moments(x: jax.Array) -> Moments:
    """Of [batch, h, w, channels]."""
    wide = x.astype(jnp.float32)
    mean = wide.mean(axis=(1, 2))
    if x.dtype.itemsize == 2:
        # One pass over memory. What it loses to cancellation is far below the rounding of a 16-bit input.
        return mean, jnp.maximum(jnp.square(wide).mean(axis=(1, 2)) - jnp.square(mean), 0)
    # Centred first: the mean of squares minus the squared mean cancels when a channel has a large offset.
    return mean, jnp.square(wide - mean[:, None, None]).mean(axis=(1, 2))


def pool_moments(means: Any, variances: Any, shares: Any) -> Moments:
    """The moments of parts [..., parts], whose `shares` add up to 1 -> those of their union [...]. NumPy or JAX."""
    mean = (means * shares).sum(axis=-1)
    return mean, ((variances + (means - mean[..., None]) ** 2) * shares).sum(axis=-1)


class GroupNorm(Layer):
    """Channels are reduced first and grouped afterwards, so that no full-size array is reshaped."""

    def __init__(self, width: int, groups: int, eps: float = 1e-6) -> None:
        self.groups = groups
        self.eps = eps
        self.weight = weight((width,), (None,), ones, precise=True)
        self.bias = weight((width,), (None,), zeros, precise=True)

    def __call__(self, x: jax.Array, moments: Moments | None = None) -> jax.Array:
        """[batch, h, w, channels] -> the same. If `x` is part of a picture, `moments` are those of the whole."""
        group_width = x.shape[-1] // self.groups
        means, variances = (moment.reshape(len(x), self.groups, -1) for moment in moments or channel_moments(x))
        pooled = pool_moments(means, variances, 1 / group_width)
        mean, variance = (jnp.repeat(moment, group_width, axis=-1)[:, None, None] for moment in pooled)
        # An overflowed variance would give a gain of 0, and so a flat picture that passes for a result.
        gain = jnp.where(jnp.isinf(variance), jnp.nan, lax.rsqrt(variance + self.eps)) * self.weight[...]
        return ((x.astype(jnp.float32) - mean) * gain + self.bias[...]).astype(x.dtype)
