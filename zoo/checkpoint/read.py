"""Streaming a checkpoint onto the device. The host holds the weight that it reads, and the one that it sends."""

import collections
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from zoo.checkpoint.formats import tensor_names
from zoo.checkpoint.names import Entry, NameTable
from zoo.checkpoint.reader import Tensor
from zoo.checkpoint.tensors import on_threads
from zoo.configs.quantization import Format
from zoo.display import byte_bar
from zoo.errors import CheckpointError, NumericsError
from zoo.layers.quantized import Quantized, Stacked, bytes_of, layout, quantize
from zoo.layers.weights import Params, Path, dtype_of, nest, shape_of

# Values that are in full precision at once while a weight is quantised.
_QUANTIZED_AT_ONCE = 2**26
_FEW_ENTRIES, _SMALL_BYTES, _LARGE_BYTES = 8, 2**16, 2**24


class WeightReader:
    """Reads runs of a weight's first axis, its rows or its experts, from tensors that have passed `table.check`.

    Weights in `targets` are quantised to that format. `fetch(tensor, rows)` gets the bytes.
    """

    def __init__(
        self,
        table: NameTable,
        tensors: Mapping[str, Tensor],
        dtype: DTypeLike,
        targets: Mapping[Path, Format] | None = None,
        fetch: Callable[[Tensor, range | None], np.ndarray] = lambda tensor, rows: tensor.read(rows),
    ) -> None:
        self.table, self.tensors, self.dtype = table, tensors, jnp.dtype(dtype)
        self.targets, self.fetch = targets or {}, fetch
        # By their rows, so that reading one expert does not go through every other's entries.
        self._entries: dict[Path, dict[range, list[Entry]]] = {}
        for path, entries in table.entries.items():
            self._entries[path] = collections.defaultdict(list)
            for entry in entries:
                _check_types(entry, tensors, self.dtype)
                self._entries[path][entry.rows].append(entry)

    def stored_bytes(self, path: Path) -> int:
        return sum(self.tensors[name].nbytes for entry in self.table.entries[path] for name in entry.stored_shapes())

    def whole(self, path: Path, place: Callable[[Callable[[range], Any], range], Any] | None = None) -> Any:
        """The weight, each part of which is `place(read, rows)`: by default, those rows on the default device."""
        place = place or (lambda read, rows: jax.device_put(read(rows)))
        runs = [range(shape_of(self.table.weights[path])[0])] if path in self.targets else self.table.runs(path)
        parts = tuple(place(lambda rows: self.read(path, rows), run) for run in runs)
        return parts[0] if len(parts) == 1 else Stacked(parts)

    def read(self, path: Path, rows: range) -> Any:
        """These rows as the model holds them. They are on the host, unless the device had to quantise them."""
        target = self.targets.get(path)
        if target is None or all(entry.format == target for entry in self._within(path, rows)):
            return self._assemble(path, rows)
        step = max(_QUANTIZED_AT_ONCE // math.prod(shape_of(self.table.weights[path])[1:]), 1)
        pieces = []
        for run in self.table.runs(path):
            shared = _overlap(run, rows)
            for start in range(0, len(shared), step):
                stored = self._assemble(path, shared[start : start + step])
                pieces.append(jax.block_until_ready(quantize(stored, target, self.dtype)))
        return pieces[0] if len(pieces) == 1 else jax.tree.map(lambda *parts: jnp.concatenate(parts), *pieces)

    def _within(self, path: Path, rows: range) -> list[Entry]:
        groups = self._entries[path].items()
        return [entry for own, group in groups if own.start < rows.stop and rows.start < own.stop for entry in group]

    def _assemble(self, path: Path, rows: range) -> Any:
        """Rows that are stored in one format, in that format."""
        weight, entries = self.table.weights[path], self._within(path, rows)
        dtype = dtype_of(weight, self.dtype)
        if len(entries) == 1:
            return self._read_entry(entries[0], rows, dtype)
        described = layout((len(rows), *shape_of(weight)[1:]), entries[0].format, dtype)
        whole = jax.tree.map(lambda part: np.empty(part.shape, part.dtype), described)

        def fill(entry: Entry) -> None:
            shared = _overlap(entry.rows, rows)
            region = slice(shared.start - rows.start, shared.stop - rows.start), *entry.region[1:]
            # The last axis of a quantised matrix is always whole, and its arrays have other widths.
            region = region[:-1] if entry.format else region
            pieces = jax.tree.leaves(self._read_entry(entry, rows, dtype))
            for part, piece in zip(jax.tree.leaves(whole), pieces, strict=True):
                part[region] = piece

        # The few experts of a cache miss are on threads already.
        is_large_matrix = len(described.shape) == 2 and bytes_of(described) >= _LARGE_BYTES
        on_threads(fill, entries) if len(entries) > _FEW_ENTRIES or is_large_matrix else list(map(fill, entries))
        return whole

    def _read_entry(self, entry: Entry, rows: range, dtype: np.dtype) -> Any:
        shared = _overlap(entry.rows, rows)
        own = range(shared.start - entry.rows.start, shared.stop - entry.rows.start)
        if entry.format is None:
            return _converted(self._read_values(entry, entry.name, own), dtype, entry.name)
        value_name, scale_name = tensor_names(entry.name, entry.format)
        if entry.format.kind == "fp8":
            values, blocks = self._read_values(entry, value_name, own), self.fetch(self.tensors[scale_name], None)
            blocks = blocks.transpose(entry.order).astype(np.float32)
            if entry.is_one_expert or blocks.ndim == 3:
                blocks, own = blocks[None] if entry.is_one_expert else blocks[own], range(values.shape[1])
            scales = blocks[..., np.arange(own.start, own.stop) // entry.format.stored_rows, :]
        else:
            tensors = self.tensors[value_name], self.tensors[scale_name]
            values, scales = (self.fetch(t, None)[None] if entry.is_one_expert else self.fetch(t, own) for t in tensors)
        return Quantized(values, scales, entry.format, entry.region_shape[-1], dtype)

    def _read_values(self, entry: Entry, name: str, own: range) -> np.ndarray:
        """The entry's own rows, from a tensor in the family's layout."""
        tensor = self.tensors[name]
        if entry.is_one_expert:
            return entry.to_region(self.fetch(tensor, None))[None]
        if entry.order[:1] == (0,) and entry.shape[0] == entry.region_shape[0]:
            return self.fetch(tensor, own).transpose(entry.order).reshape(len(own), *entry.region_shape[1:])
        return entry.to_region(self.fetch(tensor, None))[own.start : own.stop]


def read_params(
    table: NameTable,
    tensors: Mapping[str, Tensor],
    dtype: DTypeLike,
    *,
    progress: bool | None = None,
) -> Params:
    """`params` in `dtype` on the default device."""
    reader = WeightReader(table, tensors, dtype)
    return nest(read_each(reader, {path: functools.partial(reader.whole, path) for path in table.weights}, progress))


def read_each(reader: WeightReader, jobs: Mapping[Path, Callable[[], Any]], progress: bool | None) -> dict[Path, Any]:
    """Runs the job of each path, which reads the weights under it, behind one progress bar."""
    sizes: collections.Counter[Path] = collections.Counter()
    for path in reader.table.weights:
        sizes[path if path in jobs else path[:-1]] += reader.stored_bytes(path)
    loaded, sending = {}, list[Any]()
    with byte_bar("Loading weights", sum(sizes[path] for path in jobs), progress) as bar:
        for path, job in jobs.items():
            loaded[path] = job()
            # Waiting for those before lets their host copies go. A small one would not keep the device's link busy.
            if sizes[path] > _SMALL_BYTES:
                jax.block_until_ready(sending)
                sending.clear()
            sending.append(loaded[path])
            bar.update(sizes[path])
        return jax.block_until_ready(loaded)


def _overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


def _check_types(entry: Entry, tensors: Mapping[str, Tensor], dtype: np.dtype) -> None:
    stored = [tensors[name] for name in entry.stored_shapes()]
    held = jax.tree.leaves(layout((1, 1), entry.format, dtype))
    for tensor, wanted in zip(stored, held, strict=True):
        converts = entry.format is None or (entry.format.kind == "fp8" and tensor is stored[1])
        is_wide = jnp.issubdtype(tensor.dtype, jnp.floating) and tensor.dtype.itemsize > 1
        if converts and not is_wide and not (entry.format and tensor.dtype == jnp.float8_e8m0fnu):
            raise CheckpointError(f"tensor {tensor.name} is {tensor.dtype}, but the checkpoint has no scales for it")
        if not converts and tensor.dtype != wanted.dtype:
            raise CheckpointError(f"the quantised tensor {tensor.name} is {tensor.dtype}, not {wanted.dtype}")


def _converted(stored: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        converted = stored.astype(dtype, copy=False)
    if dtype == np.float16 and converted is not stored and np.isinf(converted).any():
        raise NumericsError(f'tensor {name} has values beyond float16; use dtype="bfloat16" or "float32"')
    return converted
