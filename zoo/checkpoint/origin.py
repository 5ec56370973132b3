"""Turning weights back into the tensors of the checkpoint that they came from."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator, Mapping

import numpy as np

from zoo.checkpoint.names import NameTable
from zoo.checkpoint.shards import open_tensors
from zoo.checkpoint.source import Source
from zoo.checkpoint.tensors import StoredTensor, read_header
from zoo.errors import CheckpointError
from zoo.layers.weights import Params, leaves_of, shape_of


@dataclasses.dataclass(frozen=True, eq=False)
class Origin:
    """What saving needs besides the weights: the small files, the tensor names, and the tensors as they were read.

    `twins` maps a tensor's name to that of a stored copy of it, as a tied head is of the embedding.
    `head_reduced` means that the model holds a choice of the stored head's rows.
    """

    files: Mapping[str, bytes]
    table: NameTable
    tensors: Mapping[str, StoredTensor] = dataclasses.field(default_factory=dict)
    stem: str = "model"
    twins: Mapping[str, str] = dataclasses.field(default_factory=dict)
    head_reduced: bool = False

    def check(self, params: Params) -> None:
        if self.head_reduced:
            raise CheckpointError(
                "this model was loaded with lm_head_token_ids, and its checkpoint cannot describe such a head; "
                "load it without them to save it"
            )
        given = {path: tuple(leaf.shape) for path, leaf in leaves_of(params)}
        expected = {path: shape_of(weight) for path, weight in self.table.weights.items()}
        for path in {**expected, **given}:
            if given.get(path) != expected.get(path):
                found, wanted = (list(shapes[path]) if path in shapes else "absent" for shapes in (given, expected))
                raise CheckpointError(f"weight {'.'.join(map(str, path))} is {found}, but {wanted} in the config")

    def tensors_of(self, params: Params) -> Iterator[tuple[str, np.ndarray]]:
        """Every tensor to save, by name. Those that the model does not use are copied, so other engines keep them."""
        leaves, on_disk, lost = dict(leaves_of(params)), self._find_again(), []
        for path, entries in self.table.entries.items():
            # A fresh array over the same buffer: JAX keeps the host copy of whichever array it fetched.
            weight = np.asarray(leaves[path][...])
            for entry in entries:
                tensor, stored = entry.from_weight(weight), self.tensors.get(entry.name)
                if stored is not None and stored.dtype != tensor.dtype and stored.dtype.itemsize >= tensor.itemsize:
                    lost += [] if entry.name in on_disk else [entry.name]
                    tensor = _before_rounding(tensor, on_disk.get(entry.name))
                elif stored is not None:
                    tensor = _narrowed_if_exact(tensor, stored.dtype)
                for name in (entry.name, *([self.twins[entry.name]] if entry.name in self.twins else [])):
                    yield name, np.ascontiguousarray(tensor)
        for name in sorted(self.tensors.keys() - self.table.by_name().keys() - set(self.twins.values())):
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

    def _find_again(self) -> dict[str, StoredTensor]:
        """The files may have been saved over or deleted since they were loaded."""
        files = {tensor.file for tensor in self.tensors.values()}
        found: dict[str, StoredTensor] = {}
        for file in files:
            with contextlib.suppress(CheckpointError):
                found |= read_header(file)
        for folder in {file.parent for file in files}:
            with contextlib.suppress(CheckpointError):
                found |= open_tensors(Source(str(folder), folder), self.stem)
        return found


def _before_rounding(tensor: np.ndarray, stored: StoredTensor | None) -> np.ndarray:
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
