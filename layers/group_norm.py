"""Group norm over channels-last pictures. Statistics and gains are float32 in every mode."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from zoo.layers.weights import ones, weight, zeros


def channel_moments(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """[batch, h, w, channels] -> float32 mean and variance, each [batch, channels]."""
    wide = x.astype(jnp.float32)
    mean = wide.mean(axis=(1, 2))
    # Centred first: the mean of squares minus the squared mean cancels when a channel has a large offset.
    return mean, jnp.square(wide - mean[:, None, None]).mean(axis=(1, 2))


def pool_moments(means: jax.Array, variances: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The moments of equally large parts [..., parts] -> those of their union [...]."""
    mean = means.mean(axis=-1)
    return mean, (variances + jnp.square(means - mean[..., None])).mean(axis=-1)


class GroupNorm(nnx.Module):
    """Channels are reduced first and grouped afterwards, so that no full-size array is reshaped."""

    def __init__(self, width: int, groups: int, eps: float = 1e-6) -> None:
        self.groups = groups
        self.eps = eps
        self.weight = weight((width,), (None,), ones, precise=True)
        self.bias = weight((width,), (None,), zeros, precise=True)

    def __call__(self, x: jax.Array) -> jax.Array:
        """[batch, h, w, channels] -> the same"""
        batch, group_width = len(x), x.shape[-1] // self.groups
        pooled = pool_moments(*(moment.reshape(batch, self.groups, group_width) for moment in channel_moments(x)))
        mean, variance = (jnp.repeat(moment, group_width, axis=-1)[:, None, None] for moment in pooled)
        # An overflowed variance would give a gain of 0, and so a flat picture that passes for a result.
        gain = jnp.where(jnp.isinf(variance), jnp.nan, lax.rsqrt(variance + self.eps)) * self.weight[...]
        return ((x.astype(jnp.float32) - mean) * gain + self.bias[...]).astype(x.dtype)
