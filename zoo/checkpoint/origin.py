"""Turning weights back into the tensors of the checkpoint that they came from."""

import contextlib
import dataclasses
import json
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from zoo.checkpoint.formats import tensor_names
from zoo.checkpoint.names import Entry, NameTable
from zoo.checkpoint.reader import Tensor
from zoo.checkpoint.shards import open_tensors
from zoo.checkpoint.source import Source
from zoo.checkpoint.tensors import StoredTensor, read_header
from zoo.configs import quantization
from zoo.configs.fields import parse_json
from zoo.configs.model import ModelConfig
from zoo.errors import CheckpointError
from zoo.layers.packed import is_packed
from zoo.layers.quantized import Quantized, Stacked, formats_in
from zoo.layers.weights import Params, leaves_of, shape_of


@dataclasses.dataclass(frozen=True, eq=False)
class Deferred:
    """Stands in `params` for a weight that is fetched only when its turn to be saved comes."""

    layout: Any
    fetch: Callable[[], Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Origin:
    """What saving needs besides the weights: the small files, the tensor names, and the tensors as they were read.

    `twins` maps a tensor's name to that of a stored copy of it, as a tied head is of the embedding.
    `head_reduced` means that the model holds a choice of the stored head's rows. `config` is the language model's
    that the files describe.
    """

    files: Mapping[str, bytes]
    table: NameTable
    tensors: Mapping[str, Tensor] = dataclasses.field(default_factory=dict)
    stem: str = "model"
    twins: Mapping[str, str] = dataclasses.field(default_factory=dict)
    head_reduced: bool = False
    config: ModelConfig | None = None

    def check(self, params: Params) -> None:
        if self.head_reduced:
            raise CheckpointError(
                "this model was loaded with lm_head_token_ids, and its checkpoint cannot describe such a head; "
                "load it without them to save it"
            )
        given = {path: tuple(leaf.shape) for path, leaf in leaves_of(layouts(params))}
        expected = {path: shape_of(weight) for path, weight in self.table.weights.items()}
        for path in {**expected, **given}:
            if given.get(path) != expected.get(path):
                found, wanted = (list(shapes[path]) if path in shapes else "absent" for shapes in (given, expected))
                raise CheckpointError(f"weight {'.'.join(map(str, path))} is {found}, but {wanted} in the config")

    def files_for(self, params: Params) -> Mapping[str, bytes]:
        """The small files, with a config that tells how these weights are quantised."""
        held = {format.kind for format in formats_in(layouts(params))}
        if held == {entry.format.kind for entry in self.table.by_name().values() if entry.format}:
            return self.files
        if "fp8" in held:
            raise CheckpointError(
                "FP8 weights can be saved only as they were loaded, not beside those of another format"
            )
        values = parse_json(self.files["config.json"], "config.json")
        values.pop(quantization.KEY, None)
        if held:
            rarest = min((kind for kind in held - {"int8"} if not is_packed(kind)), default="int8")
            values |= quantization.write_quantization(rarest, packed=any(map(is_packed, held)))
        return {**self.files, "config.json": json.dumps(values, indent=2).encode()}

    def tensors_of(self, params: Params) -> Iterator[tuple[str, np.ndarray]]:
        """Every tensor to save, by name. Those that the model does not use are copied, so other engines keep them."""
        leaves, on_disk, lost = dict(leaves_of(params)), self.find_again(), []
        for path, entries in self.table.entries.items():
            leaf = leaves[path]
            # A fresh array over the same buffer: JAX keeps the host copy of whichever array it fetched.
            weight = jax.tree.map(
                lambda part: np.asarray(part[...]), leaf.fetch() if isinstance(leaf, Deferred) else leaf
            )
            for entry in entries:
                region = _region_of(weight, entry)
                if isinstance(region, Quantized):
                    yield from self._quantized_tensors(entry, region)
                    continue
                tensor, stored = entry.from_region(region), None if entry.format else self.tensors.get(entry.name)
                if stored is not None and stored.dtype != tensor.dtype and stored.dtype.itemsize >= tensor.itemsize:
                    lost += [] if entry.name in on_disk else [entry.name]
                    tensor = _before_rounding(tensor, on_disk.get(entry.name))
                elif stored is not None:
                    tensor = _narrowed_if_exact(tensor, stored.dtype)
                for name in (entry.name, *([self.twins[entry.name]] if entry.name in self.twins else [])):
                    yield name, np.asarray(tensor, order="C")
        for name in sorted(self.tensors.keys() - self.table.stored_shapes().keys() - set(self.twins.values())):
            if name in on_disk:
                yield name, on_disk[name].read()
            else:
                lost.append(name)
        if lost:
            warnings.warn(
                f"the source files of {len(lost)} tensors ({lost[0]}, ...) are gone, so those that the model does "
                "not use are left out, and those that loading rounded are saved rounded",
                stacklevel=2,
            )

    def stored_files(self) -> set[Path]:
        """The safetensors files that the tensors lie in."""
        return {tensor.file for tensor in self.tensors.values() if isinstance(tensor, StoredTensor)}

    def find_again(self) -> dict[str, Tensor]:
        """The files may have been saved over or deleted since they were loaded."""
        files, found = self.stored_files(), dict[str, Tensor]()
        for file in files:
            with contextlib.suppress(CheckpointError):
                found |= read_header(file)
        for folder in {file.parent for file in files}:
            with contextlib.suppress(CheckpointError):
                found |= open_tensors(Source(str(folder), folder), self.stem)
        found |= {name: tensor for name, tensor in self.tensors.items() if not isinstance(tensor, StoredTensor)}
        return {name: found[name] for name in self.tensors if name in found}

    def _quantized_tensors(self, entry: Entry, region: Quantized) -> Iterator[tuple[str, np.ndarray]]:
        names, values, scales = tensor_names(entry.name, region.format), region.values, region.scales
        if region.format.kind == "fp8":
            blocks = scales[..., :: region.format.stored_rows, :].transpose(np.argsort(entry.order))
            values, scales = entry.from_region(values), _narrowed_if_exact(blocks, self.tensors[names[1]].dtype)
        yield from zip(names, map(np.ascontiguousarray, (values, scales)), strict=True)


def layouts(params: Params) -> Params:
    """`params`, with a description in place of each deferred weight."""
    return jax.tree.map(lambda leaf: leaf.layout if isinstance(leaf, Deferred) else leaf, params)


def _region_of(weight: Any, entry: Entry) -> Any:
    if not isinstance(weight, Stacked):
        return weight[entry.region[:-1] if isinstance(weight, Quantized) else entry.region]
    start, parts = entry.rows.start, iter(weight.parts)
    while start >= (part := next(parts)).shape[0]:
        start -= part.shape[0]
    return part[start : start + len(entry.rows)]


def _before_rounding(tensor: np.ndarray, stored: Tensor | None) -> np.ndarray:
    """The stored tensor, if the weight is still just what loading rounded it to."""
    if stored is None:
        return tensor
    original = stored.read()
    return original if np.array_equal(original.astype(tensor.dtype), tensor, equal_nan=True) else tensor


def _narrowed_if_exact(tensor: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype == tensor.dtype:
        return tensor
    with np.errstate(over="ignore"):
        narrow = tensor.astype(dtype)
    return narrow if np.array_equal(narrow.astype(tensor.dtype), tensor, equal_nan=True) else tensor
