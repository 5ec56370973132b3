"""Norms over the last axis. Statistics and gains are float32 in every mode."""

import functools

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
    wide = x.astype(jnp.float32)
    normed = wide * lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + config.eps)
    return x, rounded((normed * (1 + gain if config.zero_centered else gain)).astype(x.dtype))


class LayerNorm(Layer):
    def __init__(self, width: int, eps: float = 1e-6) -> None:
        self.eps = eps
        self.weight = weight((width,), (None,), ones, precise=True)
        self.bias = weight((width,), (None,), zeros, precise=True)

    def __call__(self, x: jax.Array) -> jax.Array:
        centred = x - jnp.mean(x, axis=-1, keepdims=True, dtype=jnp.float32)
        standard = centred * lax.rsqrt(jnp.mean(centred * centred, axis=-1, keepdims=True) + self.eps)
        return (standard * self.weight[...] + self.bias[...]).astype(x.dtype)
