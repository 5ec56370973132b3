"""Making a `Vae` from a diffusers folder, a single file or a config."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from zoo.checkpoint.origin import Origin
from zoo.checkpoint.read import read_params
from zoo.checkpoint.shards import open_tensors
from zoo.checkpoint.source import Source
from zoo.checkpoint.tensors import read_header
from zoo.configs.fields import Fields
from zoo.configs.overrides import apply_overrides
from zoo.configs.vae import VaeConfig
from zoo.errors import InputError
from zoo.layers.mesh import DATA
from zoo.layers.weights import Params, initialize
from zoo.models.dtypes import resolve_dtype
from zoo.vae import checkpoint, single_file
from zoo.vae.autoencoder import Autoencoder
from zoo.vae.model import Vae


def load_vae(
    source: Source | Path,
    config_values: Mapping[str, Any],
    overrides: Mapping[str, Any],
    *,
    dtype: DTypeLike | None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> Vae:
    """`source` is a folder with the `config_values` of its config.json, or a single file with none."""
    _check_mesh(mesh)
    if isinstance(source, Path):
        tensors = read_header(source)
        found = single_file.describe({name: tensor.shape for name, tensor in tensors.items()}, overrides, source)
        config, table, listing, origin = found.config, found.table, found.listing, _fresh_origin(found.config)
        tensors = {name: dataclasses.replace(tensor, shape=listing[name]) for name, tensor in tensors.items()}
    else:
        fields = Fields(apply_overrides(config_values, overrides))
        config = checkpoint.read_config(fields)
        checkpoint.check_overrides(overrides, fields)
        tensors = open_tensors(source, checkpoint.weights_stem(source))
        listing = {name: tensor.shape for name, tensor in tensors.items()}
        table = checkpoint.name_table(config, listing)
        origin = Origin(checkpoint.small_files(fields.values), table, tensors, checkpoint.STEM)
    table.check(listing, source.name)
    dtype = _working_dtype(config, dtype)
    params = _replicated(read_params(table, tensors, dtype, progress=progress), mesh)
    return Vae(config, params, dtype, origin, mesh, Origin({}, table, tensors))


def random_vae(config: VaeConfig, *, dtype: DTypeLike | None, seed: int, mesh: Mesh | None = None) -> Vae:
    _check_mesh(mesh)
    dtype = _working_dtype(config, dtype)
    params = initialize(Autoencoder(config), key=jax.random.key(seed), dtype=dtype)
    return Vae(config, _replicated(params, mesh), dtype, _fresh_origin(config), mesh)


def _check_mesh(mesh: Mesh | None) -> None:
    if mesh is not None and DATA not in mesh.axis_names:
        raise InputError(f"a VAE splits batches over the axis {DATA!r}, but the mesh has {list(mesh.axis_names)}")


def _replicated(params: Params, mesh: Mesh | None) -> Params:
    return params if mesh is None else jax.device_put(params, NamedSharding(mesh, PartitionSpec()))


def _working_dtype(config: VaeConfig, dtype: DTypeLike | None) -> jnp.dtype:
    resolved = resolve_dtype(dtype)
    return jnp.dtype(jnp.float32) if resolved == jnp.float16 and config.force_upcast else resolved


def _fresh_origin(config: VaeConfig) -> Origin:
    files = checkpoint.small_files(checkpoint.write_config(config))
    return Origin(files, checkpoint.name_table(config, {}), stem=checkpoint.STEM)
