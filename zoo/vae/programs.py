"""Decoding and encoding as compiled programs: whole, split over a mesh, or by tiles."""

import dataclasses
import functools
import operator
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from zoo.configs.vae import VaeConfig
from zoo.layers.mesh import DATA
from zoo.layers.modules import refuse_replacements
from zoo.layers.weights import Params, bind
from zoo.vae.autoencoder import VaeDecoder, VaeEncoder, split_posterior
from zoo.vae.latents import denormalize_latents, normalize_posterior
from zoo.vae.tiles import run_in_bands


@dataclasses.dataclass(frozen=True)
class Pass:
    """One direction through a VAE. Pixels become the latents' mean and log-variance, joined along the channels."""

    config: VaeConfig
    dtype: jnp.dtype
    decodes: bool
    raw: bool
    frugal: bool = False  # One picture at a time, and a gradient keeps only each stage's input.

    def enter(self, params: Params, x: jax.Array) -> jax.Array:
        scaled = self.decodes and not self.raw
        return (denormalize_latents(self.config, params, x) if scaled else x).astype(self.dtype)

    def half(self, params: Params) -> VaeDecoder | VaeEncoder:
        if self.decodes:
            return bind(VaeDecoder, self.config, params=params["decoder"])
        return bind(VaeEncoder, self.config, params=params["encoder"])

    def leave(self, params: Params, y: jax.Array) -> jax.Array:
        if self.decodes:
            return y.astype(jnp.float32)
        posterior = split_posterior(y)
        return jnp.concatenate(posterior if self.raw else normalize_posterior(self.config, params, *posterior), -1)


def run(way: Pass, params: Params, x: jax.Array, mesh: Mesh | None, tile: int | None) -> jax.Array:
    """[batch, h, w, channels] -> float32. A tile has about the area of `tile` x `tile` raw latents."""
    if tile is not None and (rows := _band_rows(way, x, tile)):
        if not _is_traced(params, x):
            refuse_replacements(params, "and tiles cannot know how far it looks; leave tile out")
            # Tiles use one device, which a caller's `jax.set_mesh` would forbid.
            with jax.set_mesh(None):
                y = _by_tiles(way, params, x, rows)
            mesh = mesh or jax.sharding.get_mesh()
            return y if mesh.empty else jax.device_put(y, NamedSharding(mesh, PartitionSpec()))
        warnings.warn(
            "under jit, scan, vmap or grad, tile= saves memory only by taking one picture at a time and "
            "rematerialising: a picture's whole feature maps stay on the device",
            stacklevel=3,
        )
        way = dataclasses.replace(way, frugal=True)
    return _whole(way, params, x) if mesh is None else _over_mesh(way, params, x, mesh)


@functools.partial(jax.jit, static_argnums=0)
def _whole(way: Pass, params: Params, x: jax.Array) -> jax.Array:
    half, x = way.half(params), way.enter(params, x)
    if not way.frugal:
        return way.leave(params, half(x))

    def one_picture(picture: jax.Array) -> jax.Array:
        y = picture[None]
        for stage in half.stages():
            y = jax.checkpoint(operator.call)(stage, y)
        return y[0]

    return way.leave(params, jax.lax.map(jax.checkpoint(one_picture), x) if len(x) > 1 else one_picture(x[0])[None])


def _over_mesh(way: Pass, params: Params, x: jax.Array, mesh: Mesh) -> jax.Array:
    """A batch that the devices cannot share evenly is padded, and its result is replicated."""
    batch, spare = len(x), -len(x) % mesh.shape[DATA]
    if spare:
        x = jnp.pad(x, ((0, spare), (0, 0), (0, 0), (0, 0)))
    y = _sharded(way, mesh, params, jax.device_put(x, NamedSharding(mesh, PartitionSpec(DATA))))
    return jax.device_put(y, NamedSharding(mesh, PartitionSpec()))[:batch] if spare else y


@functools.partial(jax.jit, static_argnums=(0, 1))
def _sharded(way: Pass, mesh: Mesh, params: Params, x: jax.Array) -> jax.Array:
    rows = PartitionSpec(DATA)
    # Unchecked, because attention's loops start from constants, which the check would have us mark as varying.
    each = jax.shard_map(
        functools.partial(_whole, way), mesh=mesh, in_specs=(PartitionSpec(), rows), out_specs=rows, check_vma=False
    )
    return each(params, x)


def _band_rows(way: Pass, x: jax.Array, tile: int) -> int | None:
    """The rows of the first feature map in each band, or None if one tile holds the picture."""
    side, (cell_rows, cell_columns, _) = way.config.pixels_per_latent, way.config.latent_cell(way.raw)
    height, width = (x.shape[1] * cell_rows, x.shape[2] * cell_columns) if way.decodes else x.shape[1:3]
    height, width = height // side, width // side
    count = -(-height // max(tile * tile // width, 1))
    return None if count == 1 else -(-height // count) * (1 if way.decodes else side)


def _by_tiles(way: Pass, params: Params, x: jax.Array, rows: int) -> jax.Array:
    """One picture at a time, on the first of this process's devices that holds the weights."""
    weight = jnp.asarray(jax.tree.leaves(params)[0])
    # An array on a mesh goes by way of the host: copied directly, it would keep the mesh in its type.
    arrays = jax.tree.map(lambda leaf: leaf if jax.typeof(leaf).sharding.mesh.empty else np.asarray(leaf), (params, x))
    params, x = jax.device_put(arrays, weight.addressable_shards[0].device)
    stages = way.half(params).stages()
    pictures = (way.enter(params, x[index : index + 1]) for index in range(len(x)))
    return jnp.concatenate([way.leave(params, run_in_bands(stages, picture, rows)) for picture in pictures])


def _is_traced(params: Params, x: jax.Array) -> bool:
    # A new array is a tracer under `jit`, even where every argument is a constant.
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((params, x, jnp.zeros(()) + 0)))
