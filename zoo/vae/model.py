"""The VAE that users hold."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike
from PIL import Image

from zoo.arguments import is_count
from zoo.checkpoint.origin import Origin
from zoo.checkpoint.write import write_checkpoint
from zoo.configs.fields import Fields, parse_json
from zoo.configs.vae import VaeConfig
from zoo.display import byte_size, card
from zoo.errors import CapacityError, InputError, NumericsError
from zoo.layers.modules import UNSAVABLE, params_of, refuse_replacements, with_partition_specs
from zoo.layers.quantized import bytes_of
from zoo.layers.weights import Params, bind
from zoo.models.placing import describe_devices, onto_mesh
from zoo.vae import checkpoint
from zoo.vae.autoencoder import Autoencoder
from zoo.vae.latents import offset_and_scale
from zoo.vae.pixels import Crop, size_rule, to_images, to_pixels
from zoo.vae.programs import Pass, run

_FAR_OUT_OF_RANGE = 16


@contextlib.contextmanager
def explaining_memory() -> Iterator[None]:
    """Names the remedy when the device runs out of memory inside the block."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise CapacityError(
            "the VAE ran out of memory; use a smaller batch, or tiles such as tile=64 (--tile 64) or less"
        ) from error


class Posterior(NamedTuple):
    """The encoder's diagonal Gaussian over latents. Both fields are float32 [batch, h, w, channels]."""

    mean: jax.Array
    log_variance: jax.Array

    def sample(self, key: jax.Array) -> jax.Array:
        if not _is_key(key):
            raise InputError(f"key must be one JAX random key, such as jax.random.key(0), not {key!r}")
        return self.mean + jnp.exp(self.log_variance / 2) * jax.random.normal(key, self.mean.shape, self.mean.dtype)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Vae:
    """Pixels to latents and back, channels last. It computes in `dtype`, and its results are float32.

    Latents are a denoiser's, normalised as the checkpoint says, unless a call is given `raw=True`. `tile` bounds
    device memory to about that of `tile` x `tile` raw latents, and changes the result by rounding only.
    The calls that end in `_fn` are pure, for a caller's `jit`, `scan` or `grad`: they check shapes, but no values.
    """

    config: VaeConfig
    params: Params
    dtype: jnp.dtype
    origin: Origin
    mesh: Mesh | None = None
    read_from: Origin | None = None  # It differs from `origin` for a single file, which is saved under other names.

    @explaining_memory()
    def decode(self, latents: ArrayLike, *, tile: int | None = None, raw: bool = False) -> jax.Array:
        """[batch, h, w, latent channels] -> pixels [batch, 8h, 8w, 3] in about [-1, 1], checked to be finite."""
        pixels = self.decode_fn(self.params, latents, tile=tile, raw=raw)
        self._check_finite(pixels, latents, "latents")
        return pixels

    @explaining_memory()
    def encode(
        self, pixels: ArrayLike, *, key: jax.Array | None = None, tile: int | None = None, raw: bool = False
    ) -> jax.Array:
        """[batch, 8h, 8w, 3] in [-1, 1] -> [batch, h, w, latent channels]: the mode, or with `key` a sample."""
        latents = self.encode_fn(self.params, pixels, key=key, tile=tile, raw=raw)
        _check_range(pixels)
        self._check_finite(latents, pixels, "pixels")
        return latents

    @explaining_memory()
    def posterior(self, pixels: ArrayLike, *, tile: int | None = None, raw: bool = False) -> Posterior:
        """The distribution that `encode` takes its mode or sample from."""
        posterior = self.posterior_fn(self.params, pixels, tile=tile, raw=raw)
        _check_range(pixels)
        self._check_finite(posterior.mean + posterior.log_variance, pixels, "pixels")
        return posterior

    def decode_fn(self, params: Params, latents: ArrayLike, *, tile: int | None = None, raw: bool = False) -> jax.Array:
        channels, other = (self.config.latent_cell(kind)[2] for kind in (raw, not raw))
        remedy = "use the VAE that their denoiser was trained with"
        if other != channels:
            remedy += f", or raw={not raw} for its {'packed' if raw else 'raw'} latents of {other} channels"
        latents = _checked_batch(latents, "latents", channels, remedy)
        return run(Pass(self.config, self.dtype, True, raw), params, latents, self.mesh, _checked_tile(tile))

    def encode_fn(
        self,
        params: Params,
        pixels: ArrayLike,
        *,
        key: jax.Array | None = None,
        tile: int | None = None,
        raw: bool = False,
    ) -> jax.Array:
        posterior = self.posterior_fn(params, pixels, tile=tile, raw=raw)
        return posterior.mean if key is None else posterior.sample(key)

    def posterior_fn(
        self, params: Params, pixels: ArrayLike, *, tile: int | None = None, raw: bool = False
    ) -> Posterior:
        pixels = _checked_batch(pixels, "pixels", self.config.in_channels, "convert the picture")
        (height, width), multiple = pixels.shape[1:3], self.size_multiple(raw=raw)
        if width % multiple[0] or height % multiple[1]:
            raise InputError(
                f"the picture is {width} wide and {height} high, but {size_rule(multiple)}; "
                'crop, pad or resize it, as `vae.to_pixels(image, crop="multiple")` does'
            )
        both = run(Pass(self.config, self.dtype, False, raw), params, pixels, self.mesh, _checked_tile(tile))
        return Posterior(*jnp.split(both, 2, axis=-1))

    def to_pixels(self, images: Any, *, resize: int | None = None, crop: Crop = None, raw: bool = False) -> np.ndarray:
        """Whatever `zoo.read_image` takes, or a list or stack of such -> float32 [batch, h, w, 3] in [-1, 1].

        Args:
            resize: The length to give the shorter side first.
            crop: What to keep of the centre: a side, (width, height), or "multiple" for the most that can be encoded.
            raw: Whether the pixels are for raw latents, which in FLUX.2 allows more sizes.
        """
        return to_pixels(images, self.size_multiple(raw=raw), resize=resize, crop=crop)

    def to_images(self, pixels: ArrayLike) -> list[Image.Image]:
        """What `decode` returns -> one PIL image for each row."""
        return to_images(pixels)

    def size_multiple(self, *, raw: bool = False) -> tuple[int, int]:
        """What a picture's width and height must be multiples of."""
        rows, columns, _ = self.config.latent_cell(raw)
        return columns, rows

    def normalization(self) -> dict[str, Any]:
        """As JSON values: a denoiser's latent is (raw - offset) * scale, once raw is packed by `patch`, if any."""
        offset, scale = (np.asarray(part).tolist() for part in offset_and_scale(self.config, self.params))
        return {"offset": offset, "scale": scale, "patch": self.config.patch and list(self.config.patch)}

    def module(self) -> Autoencoder:
        """An ordinary Flax module that shares this VAE's arrays. Its `encoder` and `decoder` work on raw latents."""
        return with_partition_specs(bind(Autoencoder, self.config, params=self.params))

    def with_module(self, module: Autoencoder) -> "Vae":
        """The VAE that `module` now is, after training it or replacing parts of it. This one stays as it was."""
        if not isinstance(module, Autoencoder):
            raise InputError(f"with_module takes what vae.module() gave, not a {type(module).__name__}")
        return dataclasses.replace(
            self, params=onto_mesh(params_of(module, Autoencoder(self.config), ((),)), self.mesh)
        )

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write a diffusers folder. One that was loaded from such a folder keeps its tensor names."""
        refuse_replacements(self.params, UNSAVABLE)
        # An unknown scale is refused here, because a config without one would mean 0.18215.
        self.normalization()
        origin, stored = self.origin, parse_json(self.origin.files["config.json"], "config.json")
        # As after `dataclasses.replace`, to give a VAE the scale that was measured on its latents.
        if checkpoint.read_config(Fields(stored)) != self.config:
            files = checkpoint.small_files(stored | checkpoint.write_config(self.config))
            origin = dataclasses.replace(origin, files=files)
        write_checkpoint(folder, origin, self.params, overwrite=overwrite)

    def __repr__(self) -> str:
        count = sum(leaf.size for leaf in jax.tree.leaves(self.params))
        latents = f"{self.config.latent_channels} latent channels at 1/{self.config.pixels_per_latent} size"
        return f"Vae({latents}, {count:,} parameters, {self.dtype})"

    def _repr_html_(self) -> str:
        return vae_card(self)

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


def _check_range(pixels: ArrayLike) -> None:
    """8-bit values held as floats give latents that look sound. A sample of the batch tells."""
    bounds = jax.jit(_sampled_bounds)(pixels) if isinstance(pixels, jax.Array) else _sampled_bounds(np.asarray(pixels))
    if not isinstance(bounds[0], jax.core.Tracer):
        least, most = map(float, jax.device_get(bounds))
        if least >= 0 and _FAR_OUT_OF_RANGE < most <= 255:
            raise InputError(f"pixels must be in about [-1, 1], and these reach {most:g}; use `/ 127.5 - 1`")


def _sampled_bounds(pixels: Any) -> tuple[Any, Any]:
    sample = pixels[:, ::16, ::16]
    return sample.min(), sample.max()


def _checked_tile(tile: int | None) -> int | None:
    if tile is not None and not is_count(tile):
        raise InputError(f"tile must be a positive number of latent pixels, such as 64, or None; not {tile!r}")
    return tile and int(tile)


def _is_key(key: Any) -> bool:
    if not isinstance(key, jax.Array | np.ndarray):
        return False
    if jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        return key.ndim == 0
    return key.dtype == np.uint32 and key.ndim == 1


def _checked_batch(given: ArrayLike, name: str, channels: int, remedy: str) -> jax.Array:
    """`given` as a floating-point [batch, h, w, channels]. The channel axis is never guessed."""
    try:
        array = given if isinstance(given, jax.Array) else np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} must be a JAX or NumPy array: {error}") from None
    if not jnp.issubdtype(array.dtype, jnp.floating):
        hint = "; convert images with `vae.to_pixels`, or 8-bit values with `/ 127.5 - 1`" if name == "pixels" else ""
        raise InputError(f"{name} must be an array of floating-point numbers, not of {array.dtype}{hint}")
    problem = f"{name} must be [batch, height, width, {channels}], not {list(array.shape)}"
    if array.ndim != 4:
        one_picture = array.ndim == 3 and array.shape[-1] == channels
        raise InputError(f"{problem}; add the batch axis with `{name}[None]`" if one_picture else problem)
    if array.shape[1] == channels != array.shape[-1]:
        raise InputError(f"{problem}; if they are channels first, pass `{name}.transpose(0, 2, 3, 1)`")
    if array.shape[-1] != channels:
        raise InputError(f"{problem}; {remedy}")
    if array.size == 0:
        raise InputError(f"{name} of shape {list(array.shape)} are empty")
    return jnp.asarray(array)


def vae_card(vae: Any) -> str:
    rows, columns, channels = vae.config.latent_cell(False)
    weights = jax.tree.leaves(vae.params)
    facts = {
        "latents": f"{channels} channels for each {columns} x {rows} pixels",
        "weights": f"{byte_size(bytes_of(weights))} in {vae.dtype.name}",
        "devices": describe_devices(vae),
    }
    return card(f"VAE, {sum(leaf.size for leaf in weights):,} parameters", facts)
