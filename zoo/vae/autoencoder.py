"""The autoencoder between pixels and latents. Both halves compute in the type of their input."""

import jax
import jax.numpy as jnp
from flax import nnx

from zoo.configs.vae import VaeConfig
from zoo.layers.conv import Conv
from zoo.layers.weights import Layer
from zoo.vae.latents import LatentNorm
from zoo.vae.layers import Downsample, Level, MidBlock, NormConv, Stage, Upsample

# The bounds that these models were trained with.
_LOG_VARIANCE_RANGE = (-30.0, 20.0)


def _levels(
    widths: tuple[int, ...], blocks: int, groups: int, resample: type[Downsample | Upsample]
) -> nnx.List[Level]:
    return nnx.List(
        Level(widths[max(index - 1, 0)], width, blocks, groups, resample if index + 1 < len(widths) else None)
        for index, width in enumerate(widths)
    )


class VaeHalf(Layer):
    """A sequence of stages, listed so that `vae_tiles` can run the same ones by bands."""

    def stages(self) -> list[Stage]:
        raise NotImplementedError

    def __call__(self, x: jax.Array) -> jax.Array:
        for stage in self.stages():
            with jax.named_scope(type(stage).__name__):
                x = stage(x)
        return x


class VaeEncoder(VaeHalf):
    """Pixels [batch, H, W, channels] -> [batch, h, w, 2 * latent], for `split_posterior`."""

    def __init__(self, config: VaeConfig) -> None:
        widths, groups, moments = config.widths, config.norm_groups, 2 * config.latent_channels
        self.stem = Conv(config.in_channels, widths[0])
        self.levels = _levels(widths, config.blocks_per_level, groups, Downsample)
        self.mid = MidBlock(widths[-1], groups, attention=config.mid_attention)
        self.head = NormConv(widths[-1], moments, groups)
        self.quant_conv = Conv(moments, moments, 1) if config.quant_conv else None

    def stages(self) -> list[Stage]:
        levels = [stage for level in self.levels for stage in level.stages()]
        return _present(self.stem, *levels, *self.mid.stages(), self.head, self.quant_conv)


class VaeDecoder(VaeHalf):
    """Raw latents [batch, h, w, latent] -> pixels [batch, H, W, channels]."""

    def __init__(self, config: VaeConfig) -> None:
        widths = (config.decoder_widths or config.widths)[::-1]
        groups, latent = config.norm_groups, config.latent_channels
        self.post_quant_conv = Conv(latent, latent, 1) if config.post_quant_conv else None
        self.stem = Conv(latent, widths[0])
        self.mid = MidBlock(widths[0], groups, attention=config.mid_attention)
        self.levels = _levels(widths, config.blocks_per_level + 1, groups, Upsample)
        self.head = NormConv(widths[-1], config.out_channels, groups)

    def stages(self) -> list[Stage]:
        levels = [stage for level in self.levels for stage in level.stages()]
        return _present(self.post_quant_conv, self.stem, *self.mid.stages(), *levels, self.head)


class Autoencoder(Layer):
    def __init__(self, config: VaeConfig) -> None:
        self.encoder = VaeEncoder(config)
        self.decoder = VaeDecoder(config)
        self.latent_norm = LatentNorm(config.latent_channels, config.patch, config.patch_eps) if config.patch else None

    def __call__(self, pixels: jax.Array) -> jax.Array:
        """[batch, H, W, channels] -> the same, by way of the most likely latents."""
        return self.decoder(split_posterior(self.encoder(pixels))[0].astype(pixels.dtype))


def split_posterior(encoded: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The encoder's result -> the raw latents' mean and log-variance, each float32 [batch, h, w, latent]."""
    mean, log_variance = jnp.split(encoded.astype(jnp.float32), 2, axis=-1)
    return mean, jnp.clip(log_variance, *_LOG_VARIANCE_RANGE)


def _present(*stages: Stage | None) -> list[Stage]:
    return [stage for stage in stages if stage is not None]
