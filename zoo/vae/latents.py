"""Between the autoencoder's raw latents and a denoiser's. `params` are those of the whole autoencoder."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from zoo.configs.vae import VaeConfig
from zoo.errors import ConfigError
from zoo.layers.weights import Layer, Params, bind, ones, weight, zeros


def offset_and_scale(config: VaeConfig, params: Params) -> tuple[ArrayLike, ArrayLike]:
    """A denoiser's latent is (raw - offset) * scale, after packing. Each is one number, or one for each channel."""
    if config.patch is not None:
        norm = bind(LatentNorm, config.latent_channels, config.patch, config.patch_eps, params=params["latent_norm"])
        return norm.offset_and_scale()
    if config.scaling_factor is None:
        raise unknown_scale(config)
    offset = np.asarray(config.latents_mean or config.shift_factor, np.float32)
    return offset, np.asarray(np.divide(config.scaling_factor, config.latents_std or 1.0), np.float32)


def normalize_posterior(
    config: VaeConfig, params: Params, mean: jax.Array, log_variance: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Of raw latents [batch, h, w, latent] -> of a denoiser's."""
    offset, scale = offset_and_scale(config, params)
    if config.patch is not None:
        mean, log_variance = pack_patches(mean, config.patch), pack_patches(log_variance, config.patch)
    return (mean - offset) * scale, log_variance + 2 * jnp.log(scale)


def denormalize_latents(config: VaeConfig, params: Params, latents: jax.Array) -> jax.Array:
    """A denoiser's latents -> float32 raw ones [batch, h, w, latent]."""
    offset, scale = offset_and_scale(config, params)
    raw = latents.astype(jnp.float32) / scale + offset
    return raw if config.patch is None else unpack_patches(raw, config.patch)


def unknown_scale(config: VaeConfig) -> ConfigError:
    known = " or ".join(config.lookalikes())
    return ConfigError(
        "this VAE's file does not say how its latents are scaled; load it with "
        f'overrides={{"scaling_factor": ..., "shift_factor": ...}} (--overrides){known and f", which are {known}"}; '
        "or use raw latents (raw=True, --raw)"
    )


def pack_patches(x: jax.Array, patch: tuple[int, int]) -> jax.Array:
    """[batch, h, w, c] -> [batch, h / rows, w / columns, c * rows * columns], with `c` varying slowest."""
    (batch, height, width, channels), (rows, columns) = x.shape, patch
    cells = x.reshape(batch, height // rows, rows, width // columns, columns, channels)
    return cells.transpose(0, 1, 3, 5, 2, 4).reshape(batch, height // rows, width // columns, -1)


def unpack_patches(x: jax.Array, patch: tuple[int, int]) -> jax.Array:
    """The inverse of `pack_patches`."""
    (batch, height, width, _), (rows, columns) = x.shape, patch
    cells = x.reshape(batch, height, width, -1, rows, columns)
    return cells.transpose(0, 1, 4, 2, 5, 3).reshape(batch, height * rows, width * columns, -1)


class LatentNorm(Layer):
    """A frozen batch norm without gains, over the channels of packed latents."""

    def __init__(self, channels: int, patch: tuple[int, int], eps: float) -> None:
        self.eps = eps
        self.mean = weight((channels * math.prod(patch),), (None,), zeros, precise=True)
        self.variance = weight((channels * math.prod(patch),), (None,), ones, precise=True)

    def offset_and_scale(self) -> tuple[jax.Array, jax.Array]:
        """Each [packed channels]. They were measured, not learnt, so they get no gradient."""
        return lax.stop_gradient((self.mean[...], 1 / jnp.sqrt(self.variance[...] + self.eps)))
