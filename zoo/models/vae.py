"""The autoencoder between pixels and latents. Both halves compute in the type of their input."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from zoo.configs.vae import VaeConfig
from zoo.layers.conv import Conv
from zoo.layers.vae_blocks import Downsample, Level, MidBlock, NormConv, Upsample

# The bounds that these models were trained with.
_LOG_VARIANCE_RANGE = (-30.0, 20.0)


def _levels(
    widths: tuple[int, ...], blocks: int, groups: int, resample: type[Downsample | Upsample]
) -> nnx.List[Level]:
    return nnx.List(
        Level(widths[max(index - 1, 0)], width, blocks, groups, resample if index + 1 < len(widths) else None)
        for index, width in enumerate(widths)
    )


class VaeEncoder(nnx.Module):
    def __init__(self, config: VaeConfig) -> None:
        widths, groups, moments = config.widths, config.norm_groups, 2 * config.latent_channels
        self.stem = Conv(config.in_channels, widths[0])
        self.levels = _levels(widths, config.blocks_per_level, groups, Downsample)
        self.mid = MidBlock(widths[-1], groups, attention=config.mid_attention)
        self.head = NormConv(widths[-1], moments, groups)
        self.quant_conv = Conv(moments, moments, 1) if config.quant_conv else None

    def __call__(self, pixels: jax.Array) -> tuple[jax.Array, jax.Array]:
        """[batch, H, W, channels] -> the raw latents' mean and log-variance, each float32 [batch, h, w, latent]."""
        x = self.stem(pixels)
        for level in self.levels:
            x = level(x)
        x = self.head(self.mid(x))
        if self.quant_conv is not None:
            x = self.quant_conv(x)
        mean, log_variance = jnp.split(x.astype(jnp.float32), 2, axis=-1)
        return mean, jnp.clip(log_variance, *_LOG_VARIANCE_RANGE)


class VaeDecoder(nnx.Module):
    def __init__(self, config: VaeConfig) -> None:
        widths, groups, latent = config.widths[::-1], config.norm_groups, config.latent_channels
        self.post_quant_conv = Conv(latent, latent, 1) if config.post_quant_conv else None
        self.stem = Conv(latent, widths[0])
        self.mid = MidBlock(widths[0], groups, attention=config.mid_attention)
        self.levels = _levels(widths, config.blocks_per_level + 1, groups, Upsample)
        self.head = NormConv(widths[-1], config.out_channels, groups)

    def __call__(self, latents: jax.Array) -> jax.Array:
        """Raw latents [batch, h, w, latent] -> float32 [batch, H, W, channels]."""
        x = self.mid(self.stem(latents if self.post_quant_conv is None else self.post_quant_conv(latents)))
        for level in self.levels:
            x = level(x)
        return self.head(x).astype(jnp.float32)


class Autoencoder(nnx.Module):
    def __init__(self, config: VaeConfig) -> None:
        self.encoder = VaeEncoder(config)
        self.decoder = VaeDecoder(config)


def normalize_latents(config: VaeConfig, raw: jax.Array) -> jax.Array:
    """The autoencoder's own latents [..., latent] -> a denoiser's."""
    offset, scale = _offset_and_scale(config)
    return (raw - offset) * scale


def denormalize_latents(config: VaeConfig, latents: jax.Array) -> jax.Array:
    """The inverse of `normalize_latents`."""
    offset, scale = _offset_and_scale(config)
    return latents / scale + offset


def _offset_and_scale(config: VaeConfig) -> tuple[np.ndarray, np.ndarray]:
    offset = np.asarray(config.latents_mean or config.shift_factor, np.float32)
    return offset, np.asarray(np.divide(config.scaling_factor, config.latents_std or 1.0), np.float32)
