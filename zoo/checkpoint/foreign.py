"""Tensors that another tool laid out, presented as the ones that we would have saved. They convert as they are read."""

import dataclasses
import math
import mmap
import os
import re
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from zoo.checkpoint.formats import tensor_names
from zoo.checkpoint.reader import Tensor
from zoo.checkpoint.tensors import on_threads
from zoo.configs.quantization import Format
from zoo.errors import CheckpointError
from zoo.layers.packed import Packed
from zoo.layers.quantized import WEIGHT_FORMATS, Quantized, dense, layout

_VALUES_AT_ONCE = 2**20
# Routers, gates, convolutions and towers are plain arrays in our layers, or too small to matter.
_NEVER_PACKED = re.compile(r"visual\.|^linear_proj\.|conv1d|router|[._]gate\.weight$")
_dense = jax.jit(dense)


class OpenFile:
    """Stays readable if the file is deleted or replaced."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._descriptor = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
        weakref.finalize(self, os.close, self._descriptor)

    def array(self, offset: int, dtype: Any, shape: tuple[int, ...]) -> np.ndarray:
        """In a memory map of its own, so that the pages that were read leave the process with the array."""
        before, count = offset % mmap.ALLOCATIONGRANULARITY, math.prod(shape)
        length = before + count * np.dtype(dtype).itemsize
        try:
            pages = mmap.mmap(self._descriptor, length, access=mmap.ACCESS_READ, offset=offset - before)
        except (OSError, ValueError) as error:
            raise CheckpointError(f"cannot map {self.path} into memory: {error}") from None
        return np.frombuffer(pages, dtype, count, before).reshape(shape)


@dataclasses.dataclass(frozen=True, eq=False)
class Foreign:
    """`decode(rows)` gives these rows of [all axes but the last, columns], as `Terms` if it has a format."""

    shape: tuple[int, ...]
    decode: Callable[[np.ndarray], Any]
    format: Format | None = None
    dtype: Any = np.float32

    @property
    def row_numbers(self) -> np.ndarray:
        return np.arange(math.prod(self.shape[:-1])).reshape(self.shape[:-1])

    def rows(self, choose: Callable[[np.ndarray], np.ndarray]) -> "Foreign":
        """The tensor whose `row_numbers` are `choose` of these."""
        chosen = choose(self.row_numbers)
        shape, numbers = (*chosen.shape, self.shape[-1]), chosen.ravel()
        return dataclasses.replace(self, shape=shape, decode=lambda rows: self.decode(numbers[rows]))

    def item(self, index: int) -> "Foreign":
        """`self[index]`, of a stack of matrices."""
        first = index * self.shape[1]
        return dataclasses.replace(self, shape=self.shape[1:], decode=lambda rows: self.decode(first + rows))

    def columns(self, order: np.ndarray) -> "Foreign":
        """With the columns cut into `len(order)` equal parts, and those put in this order."""
        format, group = self.format, None
        if format:
            group = math.gcd(format.group or self.shape[-1], self.shape[-1] // len(order))
            if group % (getattr(WEIGHT_FORMATS[format.kind], "run", None) or 8):
                return self.widened().columns(order)
            format = Format(format.kind, group)

        def moved(term: np.ndarray) -> np.ndarray:
            if group and term.shape[-1] * group < self.shape[-1]:
                term = term.repeat(self.shape[-1] // group // term.shape[-1], axis=-1)
            return term.reshape(len(term), len(order), -1)[:, order].reshape(term.shape)

        return dataclasses.replace(self, format=format, decode=lambda rows: jax.tree.map(moved, self.decode(rows)))

    def widened(self) -> "Foreign":
        if (format := self.format) is None:
            return self

        def decode(rows: np.ndarray) -> np.ndarray:
            values, scales = self.held(rows)
            return np.asarray(_dense(Quantized(values, scales, format, self.shape[-1], np.dtype("float32"))))

        return Foreign(self.shape, decode)

    def whole(self) -> np.ndarray:
        return self.widened().decode(self.row_numbers.ravel()).reshape(self.shape)

    def held(self, rows: np.ndarray) -> tuple[np.ndarray, ...]:
        """These rows as an array, or as values and scales."""
        decoded = self.decode(rows)
        if self.format is None:
            return (decoded,)
        if isinstance(kind := WEIGHT_FORMATS[self.format.kind], Packed):
            return kind.pack(decoded, self.format.group)
        return decoded.codes, decoded.scales

    def tensors(self, name: str) -> dict[str, Tensor]:
        if self.format and (len(self.shape) < 2 or held_format(name, self.format) is None):
            return self.widened().tensors(name)
        names = tensor_names(name, self.format) if self.format else (name,)
        parts, spare = jax.tree.leaves(layout(self.shape, self.format, self.dtype)), {}  # type: ignore[var-annotated]
        return {
            name: _Converted(name, part.dtype, part.shape, self, index, spare)
            for index, (name, part) in enumerate(zip(names, parts, strict=True))
        }


def held_format(name: str, format: Format | None) -> Format | None:
    """None for a tensor that is widened as it is read."""
    return None if _NEVER_PACKED.search(name) else format


def computed(shape: tuple[int, ...], make: Callable[[], np.ndarray], dtype: Any = np.float32) -> Foreign:
    """A small tensor, which `make` gives whole."""
    return Foreign(shape, lambda rows: make().reshape(-1, shape[-1])[rows], dtype=dtype)


def joined(first: Foreign, second: Foreign) -> Foreign:
    """Two tensors of one shape, concatenated along their rows. They are widened if their formats differ."""
    if first.format != second.format:
        first, second = first.widened(), second.widened()
    *stack, height, width = first.shape

    def decode(rows: np.ndarray) -> Any:
        side, own = rows // height % 2, rows // (2 * height) * height + rows % height
        parts = [part.decode(own[side == index]) for index, part in enumerate((first, second)) if index in side]
        places = np.argsort(np.argsort(side, kind="stable"))
        return parts[0] if len(parts) == 1 else jax.tree.map(lambda *terms: np.concatenate(terms)[places], *parts)

    dtype = first.dtype if first.dtype == second.dtype else np.float32
    return Foreign((*stack, 2 * height, width), decode, first.format, dtype)


@dataclasses.dataclass(frozen=True, eq=False)
class _Converted(Tensor):
    """Array `index` of `source.held`. Scales are read after their values, which leave them in `spare`."""

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    source: Foreign
    index: int
    spare: dict[range | None, np.ndarray]

    def read(self, rows: range | None = None) -> np.ndarray:
        if self.index and (scales := self.spare.pop(rows, None)) is not None:
            return scales
        *leading, columns = self.source.shape
        if not leading:
            return np.asarray(self.source.whole(), self.dtype)[slice(rows and rows.start, rows and rows.stop)]
        wanted, inner = range(leading[0]) if rows is None else rows, math.prod(leading[1:])
        numbers, step = np.arange(wanted.start * inner, wanted.stop * inner), max(_VALUES_AT_ONCE // columns, 1)
        described = layout((len(numbers), columns), self.source.format, self.source.dtype)
        arrays: Sequence[np.ndarray] = [np.empty(part.shape, part.dtype) for part in jax.tree.leaves(described)]

        def fill(start: int) -> None:
            for array, piece in zip(arrays, self.source.held(numbers[start : start + step]), strict=True):
                array[start : start + step] = piece

        on_threads(fill, range(0, len(numbers), step))
        arrays = [array.reshape(len(wanted), *leading[1:], *array.shape[1:]) for array in arrays]
        if self.source.format and not self.index:
            self.spare.clear()
            self.spare[rows] = arrays[1]
        return arrays[self.index]
