"""Between the autoencoder's raw latents and a denoiser's. `params` are those of the whole autoencoder."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from zoo.configs.vae import VaeConfig
from zoo.errors import ConfigError
from zoo.layers.latent_norm import LatentNorm, pack_patches, unpack_patches
from zoo.layers.weights import Params, bind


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
