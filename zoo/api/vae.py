"""The VAE that users hold."""

import dataclasses
import functools
import json
import os
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from zoo.api.dtypes import resolve_dtype
from zoo.checkpoint.origin import Origin
from zoo.checkpoint.read import read_params
from zoo.checkpoint.shards import open_tensors
from zoo.checkpoint.source import Source
from zoo.checkpoint.write import write_checkpoint
from zoo.configs.fields import Fields
from zoo.configs.vae import VaeConfig
from zoo.errors import InputError, NumericsError
from zoo.families import autoencoder_kl
from zoo.layers.weights import Params, bind, initialize
from zoo.models.vae import Autoencoder, VaeDecoder, VaeEncoder, denormalize_latents, normalize_latents


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Vae:
    """Pixels to latents and back, channels last. It computes in `dtype`, and its results are float32.

    Latents are a denoiser's, shifted and scaled as the config says, unless a call is given `raw=True`.
    """

    config: VaeConfig
    params: Params
    dtype: jnp.dtype
    origin: Origin

    def decode(self, latents: ArrayLike, *, tile: int | None = None, raw: bool = False) -> jax.Array:
        """[batch, h, w, latent channels] -> pixels [batch, 8h, 8w, 3] in about [-1, 1], checked to be finite."""
        pixels = self.decode_fn(self.params, latents, tile=tile, raw=raw)
        self._check_finite(pixels, latents, "latents")
        return pixels

    def encode(self, pixels: ArrayLike, *, key: jax.Array | None = None, raw: bool = False) -> jax.Array:
        """[batch, 8h, 8w, 3] in [-1, 1] -> [batch, h, w, latent channels]: the mode, or with `key` a sample."""
        latents = self.encode_fn(self.params, pixels, key=key, raw=raw)
        self._check_finite(latents, pixels, "pixels")
        return latents

    def decode_fn(self, params: Params, latents: ArrayLike, *, tile: int | None = None, raw: bool = False) -> jax.Array:
        """`decode` as a pure function, for a caller's `jit`, `scan` or `grad`. It checks shapes, but no values."""
        if tile is not None:
            raise InputError(f"tile={tile!r}: tiled decoding is not implemented; pass tile=None")
        latents = _checked_batch(latents, "latents", self.config.latent_channels)
        return _decode(params["decoder"], latents, self.config, self.dtype, raw)

    def encode_fn(
        self, params: Params, pixels: ArrayLike, *, key: jax.Array | None = None, raw: bool = False
    ) -> jax.Array:
        """`encode` as a pure function, for a caller's `jit`, `scan` or `grad`. It checks shapes, but no values."""
        pixels = _checked_batch(pixels, "pixels", self.config.in_channels)
        (height, width), multiple = pixels.shape[1:3], self.config.pixels_per_latent
        if height % multiple or width % multiple:
            raise InputError(
                f"the picture is {width} wide and {height} high, but each side must be a multiple of {multiple}; "
                "crop, pad or resize it"
            )
        if key is not None and not _is_key(key):
            raise InputError(f"key must be one JAX random key, such as jax.random.key(0), not {key!r}")
        return _encode(params["encoder"], pixels, key, self.config, self.dtype, raw)

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write a diffusers folder, with the tensor names that were loaded."""
        write_checkpoint(folder, self.origin, self.params, overwrite=overwrite)

    def __repr__(self) -> str:
        count = sum(leaf.size for leaf in jax.tree.leaves(self.params))
        latents = f"{self.config.latent_channels} latent channels at 1/{self.config.pixels_per_latent} size"
        return f"Vae({latents}, {count:,} parameters, {self.dtype})"

    def _check_finite(self, result: jax.Array, given: ArrayLike, name: str) -> None:
        """A NaN or infinity in the input reaches the result, so the input is looked at only to name the cause."""
        finite = jnp.isfinite(result).all()
        if isinstance(finite, jax.core.Tracer) or finite:
            return
        if not isinstance(given, jax.core.Tracer) and not np.isfinite(np.asarray(given)).all():
            raise InputError(
                f"the {name} contain NaN or infinity; if float16 code produced them, run that in bfloat16 or float32"
            )
        if self.dtype == jnp.float16:
            raise NumericsError('the VAE overflowed float16; load it with dtype="bfloat16" or "float32"')
        raise NumericsError(f"the VAE's result is not finite in {self.dtype}; check its weights and the {name}' scale")


def load_vae(source: Source, config_values: dict[str, Any], *, dtype: DTypeLike | None, progress: bool | None) -> Vae:
    config = autoencoder_kl.read_config(Fields(config_values))
    dtype = _working_dtype(config, dtype)
    tensors = open_tensors(source, autoencoder_kl.weights_stem(source))
    listing = {name: tensor.shape for name, tensor in tensors.items()}
    table = autoencoder_kl.name_table(config, listing)
    table.check(listing, source.name)
    origin = Origin(_small_files(config_values), table, tensors, autoencoder_kl.STEM)
    return Vae(config, read_params(table, tensors, dtype, progress=progress), dtype, origin)


def random_vae(config: VaeConfig, *, dtype: DTypeLike | None, seed: int) -> Vae:
    dtype = _working_dtype(config, dtype)
    files = _small_files(autoencoder_kl.write_config(config))
    origin = Origin(files, autoencoder_kl.name_table(config, {}), stem=autoencoder_kl.STEM)
    return Vae(config, initialize(Autoencoder(config), key=jax.random.key(seed), dtype=dtype), dtype, origin)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _decode(params: Params, latents: jax.Array, config: VaeConfig, dtype: jnp.dtype, raw: bool) -> jax.Array:
    if not raw:
        latents = denormalize_latents(config, latents.astype(jnp.float32))
    return bind(VaeDecoder, config, params=params)(latents.astype(dtype))


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _encode(
    params: Params, pixels: jax.Array, key: jax.Array | None, config: VaeConfig, dtype: jnp.dtype, raw: bool
) -> jax.Array:
    latents, log_variance = bind(VaeEncoder, config, params=params)(pixels.astype(dtype))
    if key is not None:
        latents += jnp.exp(log_variance / 2) * jax.random.normal(key, latents.shape, latents.dtype)
    return latents if raw else normalize_latents(config, latents)


def _working_dtype(config: VaeConfig, dtype: DTypeLike | None) -> jnp.dtype:
    resolved = resolve_dtype(dtype)
    return jnp.dtype(jnp.float32) if resolved == jnp.float16 and config.force_upcast else resolved


def _small_files(config_values: Mapping[str, Any]) -> dict[str, bytes]:
    return {"config.json": json.dumps(config_values, indent=2).encode() + b"\n"}


def _is_key(key: Any) -> bool:
    if not isinstance(key, jax.Array | np.ndarray):
        return False
    if jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        return key.ndim == 0
    return key.dtype == np.uint32 and key.ndim == 1


def _checked_batch(given: ArrayLike, name: str, channels: int) -> jax.Array:
    """`given` as a floating-point [batch, h, w, channels]. The channel axis is never guessed."""
    try:
        array = given if isinstance(given, jax.Array) else np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} must be a JAX or NumPy array: {error}") from None
    if not jnp.issubdtype(array.dtype, jnp.floating):
        remedy = "; scale 8-bit values with `pixels / 127.5 - 1`" if name == "pixels" else ""
        raise InputError(f"{name} must be an array of floating-point numbers, not of {array.dtype}{remedy}")
    problem = f"{name} must be [batch, height, width, {channels}], not {list(array.shape)}"
    if array.ndim != 4:
        one_picture = array.ndim == 3 and array.shape[-1] == channels
        raise InputError(f"{problem}; add the batch axis with `{name}[None]`" if one_picture else problem)
    if array.shape[1] == channels != array.shape[-1]:
        raise InputError(f"{problem}; if they are channels first, pass `{name}.transpose(0, 2, 3, 1)`")
    if array.shape[-1] != channels:
        remedy = "use the VAE that their denoiser was trained with" if name == "latents" else "convert the picture"
        raise InputError(f"{problem}; {remedy}")
    if array.size == 0:
        raise InputError(f"{name} of shape {list(array.shape)} are empty")
    return jnp.asarray(array)
