"""Name tables: where each tensor of a checkpoint lies in our weights. They run both ways and change no value."""

import copy
import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from flax import nnx

from zoo.checkpoint.formats import tensor_names, tensor_shapes
from zoo.checkpoint.reader import Listing
from zoo.configs.quantization import Format
from zoo.errors import CheckpointError
from zoo.layers.weights import Path, shape_of, weights_of


@dataclass(frozen=True)
class Entry:
    """The stored tensor `name`, with its axes put in `order` and reshaped, is `weight[region]`.

    With a `format` it is quantised, and stored as `zoo.checkpoint.formats` says.
    """

    name: str
    shape: tuple[int, ...]
    order: tuple[int, ...]
    region: tuple[int | slice, ...]
    region_shape: tuple[int, ...]
    format: Format | None = None

    @property
    def is_one_expert(self) -> bool:
        return not isinstance(self.region[0], slice)

    @property
    def rows(self) -> range:
        """The run of the weight's first axis that the region lies in."""
        first = self.region[0]
        return range(first.start, first.stop) if isinstance(first, slice) else range(first, first + 1)

    def cut_at(self, rows: int) -> "Entry":
        """The entry for a weight whose first axis ends at `rows`."""
        if self.rows.stop <= rows:
            return self
        kept = rows - self.rows.start
        shape = tuple(kept if axis == self.order[0] else size for axis, size in enumerate(self.shape))
        region = slice(self.rows.start, rows), *self.region[1:]
        return replace(self, shape=shape, region=region, region_shape=(kept, *self.region_shape[1:]))

    def stored_shapes(self) -> dict[str, tuple[int, ...]]:
        if self.format is None:
            return {self.name: self.shape}
        shapes = tensor_shapes(self.region_shape, self.order, self.format)
        return dict(zip(tensor_names(self.name, self.format), shapes, strict=True))

    def to_region(self, stored: np.ndarray) -> np.ndarray:
        return stored.transpose(self.order).reshape(self.region_shape)

    def from_region(self, region: np.ndarray) -> np.ndarray:
        return region.reshape([self.shape[axis] for axis in self.order]).transpose(np.argsort(self.order))


class NameTable:
    """The entries that fill each weight of `module`. Stored tensors that match `skipped` have no part in the model."""

    def __init__(self, module: nnx.Module, skipped: str = "(?!)") -> None:
        self.weights = weights_of(module)
        self.entries: dict[Path, list[Entry]] = {path: [] for path in self.weights}
        self.skipped = re.compile(skipped)

    def add(
        self,
        name: str,
        weight: str,
        *,
        segment: str | None = None,
        expert: int | None = None,
        columns: slice | None = None,
        shape: Sequence[int] | None = None,
        order: Sequence[int] | None = None,
    ) -> None:
        """Map a tensor to the weight at a dotted path, or to one segment, expert or run of last-axis `columns` of it.

        The stored `shape` is needed only where it has other axes than the weight, not just another order.
        """
        path = _parse(weight)
        described = self.weights[path]
        region: list[int | slice] = [slice(0, size) for size in shape_of(described)]
        if segment is not None:
            names, widths = zip(*described.segments, strict=True)
            start = sum(widths[: names.index(segment)])
            region[max(len(region) - 2, 0)] = slice(start, start + widths[names.index(segment)])
        if expert is not None:
            region[0] = expert
        if columns is not None:
            region[-1] = columns
        region_shape = tuple(part.stop - part.start for part in region if isinstance(part, slice))
        order = tuple(range(len(region_shape if shape is None else shape)) if order is None else order)
        shape = tuple((region_shape[order.index(axis)] for axis in range(len(order))) if shape is None else shape)
        self.entries[path].append(Entry(name, shape, order, tuple(region), region_shape))

    def add_module(self, name: str, module: str, *, segment: str | None = None) -> None:
        """Map the weight and the bias of a projection or norm, each if the config gives the module one."""
        for leaf in ("weight", "bias"):
            if _parse(f"{module}.{leaf}") in self.weights:
                self.add(f"{name}.{leaf}", f"{module}.{leaf}", segment=segment)

    def add_modules(self, stored_root: str, our_root: str, modules: dict[str, str]) -> None:
        """`add_module` for each stored name -> our path, which may end in ":segment"."""
        for name, target in modules.items():
            module, _, segment = target.partition(":")
            self.add_module(f"{stored_root}{name}", f"{our_root}{module}", segment=segment or None)

    def skip(self, pattern: str) -> None:
        """Skip the stored tensors that match this too."""
        self.skipped = re.compile(f"{self.skipped.pattern}|{pattern}")

    def rename(self, root: str, new_name: Callable[[str], str]) -> None:
        """Change the stored names of the weights in `params[root]`."""
        for path, entries in self.entries.items():
            if path[0] == root:
                entries[:] = [replace(entry, name=new_name(entry.name)) for entry in entries]

    def keep(self, root: str) -> None:
        """Forget every weight outside `params[root]`."""
        self.weights = {path: weight for path, weight in self.weights.items() if path[0] == root}
        self.entries = {path: self.entries[path] for path in self.weights}

    def shortened(self, module: nnx.Module) -> "NameTable":
        """The same names for a module in which some weights have fewer experts, or fewer rows, than here."""
        table, weights = copy.copy(self), weights_of(module)
        table.weights = {path: weights[path] for path in self.weights}
        table.entries = {}
        for path, entries in self.entries.items():
            rows = shape_of(weights[path])[0]
            table.entries[path] = [entry.cut_at(rows) for entry in entries if entry.rows.start < rows]
        return table

    def set_formats(self, formats: Mapping[str, Format]) -> None:
        """Mark the tensors that are stored quantised."""
        for path, entries in self.entries.items():
            entries[:] = [replace(e, format=formats[e.name]) if e.name in formats else e for e in entries]
            if (first := next((entry for entry in entries if entry.format), None)) is None:
                continue
            shape = shape_of(self.weights[path])
            if not self.weights[path].quantizable or len(first.shape) != len(first.region_shape):
                raise CheckpointError(f"tensor {first.name} is quantised, which only projections and experts may be")
            if len(shape) > 2 and (other := next((e for e in entries if e.format != first.format), None)):
                raise CheckpointError(f"the experts' tensors {first.name} and {other.name} differ in format")

    def runs(self, path: Path) -> dict[range, Format | None]:
        """A weight's rows, in the longest runs that are stored in one format."""
        runs = {}
        by_row = sorted(self.entries[path], key=lambda entry: entry.rows.start)
        for format, group in itertools.groupby(by_row, lambda entry: entry.format):
            entries = list(group)
            runs[range(entries[0].rows.start, entries[-1].rows.stop)] = format
        return runs

    def stored_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor that the weights are made from."""
        return {name: shape for entry in self.by_name().values() for name, shape in entry.stored_shapes().items()}

    def by_name(self) -> dict[str, Entry]:
        return {entry.name: entry for entries in self.entries.values() for entry in entries}

    def problems(self, listing: Listing) -> list[str]:
        """Every way in which these tensors fail to fill each weight exactly once."""
        expected = self.stored_shapes()
        unfilled = [
            ".".join(map(str, path))
            for path, weight in self.weights.items()
            if sum(math.prod(entry.shape) for entry in self.entries[path]) != math.prod(shape_of(weight))
        ]
        misshapen = [
            f"{name} is {list(shape)}, but the config gives {list(expected[name])}"
            for name, shape in listing.items()
            if name in expected and shape is not None and shape != expected[name]
        ]
        kinds = {
            "weights with no stored name": unfilled,
            "missing tensors": [name for name in expected if name not in listing],
            "unexpected tensors": [name for name in listing if name not in expected and not self.skipped.match(name)],
            "misshapen tensors": misshapen,
        }
        return [
            f"{kind} ({len(found)}): {'; '.join(found[:4])}{'; ...' if len(found) > 4 else ''}"
            for kind, found in kinds.items()
            if found
        ]

    def check(self, listing: Listing, source: str) -> None:
        if problems := self.problems(listing):
            raise CheckpointError("\n  ".join([f"the tensors of {source} do not match its config:", *problems]))


def _parse(dotted: str) -> Path:
    return tuple(int(step) if step.isdigit() else step for step in dotted.split("."))
