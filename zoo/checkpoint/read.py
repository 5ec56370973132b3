"""Streaming a checkpoint onto the device. The host holds one weight at a time."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from tqdm.auto import tqdm

from zoo.checkpoint.names import Entry, NameTable
from zoo.checkpoint.tensors import StoredTensor
from zoo.errors import CheckpointError, NumericsError
from zoo.layers.weights import Params, Path, dtype_of, nest, shape_of


def progress_bar(description: str, total_bytes: int, shown: bool | None) -> tqdm:
    """`shown=None` shows it on terminals and in notebooks, but not in logs."""
    hidden = None if shown is None else not shown
    return tqdm(desc=description, total=total_bytes, unit="B", unit_scale=True, leave=False, disable=hidden)


def read_params(
    table: NameTable,
    tensors: Mapping[str, StoredTensor],
    dtype: DTypeLike,
    *,
    rows: Mapping[Path, Sequence[int]] | None = None,
    progress: bool | None = None,
) -> Params:
    """`params` in `dtype`, from tensors that have passed `table.check`. A weight in `rows` keeps only those."""
    needed = [tensors[name] for name in table.by_name()]
    for tensor in needed:
        if not jnp.issubdtype(tensor.dtype, jnp.floating) or tensor.dtype.itemsize < 2:
            raise CheckpointError(f"tensor {tensor.name} is {tensor.dtype}; quantised checkpoints are not supported")
    loaded = {}
    with progress_bar("Loading weights", sum(tensor.nbytes for tensor in needed), progress) as bar:
        for path, weight in table.weights.items():
            entries = table.entries[path]
            host = _assemble(entries, tensors, shape_of(weight), dtype_of(weight, dtype))
            if rows and path in rows:
                host = host[np.asarray(rows[path])]
            # Waiting lets the host copy go before the next one is made.
            loaded[path] = jax.device_put(host).block_until_ready()
            del host
            bar.update(sum(tensors[entry.name].nbytes for entry in entries))
    return nest(loaded)


def _assemble(
    entries: list[Entry], tensors: Mapping[str, StoredTensor], shape: tuple[int, ...], dtype: np.dtype
) -> np.ndarray:
    if len(entries) == 1:
        return _read_region(entries[0], tensors, dtype)
    weight = np.empty(shape, dtype)
    for entry in entries:
        weight[entry.region] = _read_region(entry, tensors, dtype)
    return weight


def _read_region(entry: Entry, tensors: Mapping[str, StoredTensor], dtype: np.dtype) -> np.ndarray:
    stored = entry.to_region(tensors[entry.name].read())
    with np.errstate(over="ignore"):
        converted = stored.astype(dtype, copy=False)
    if dtype == np.float16 and converted is not stored and np.isinf(converted).any():
        raise NumericsError(f'tensor {entry.name} has values beyond float16; use dtype="bfloat16" or "float32"')
    return converted
