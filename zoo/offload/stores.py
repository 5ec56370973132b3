"""Where a cache gets its experts from. Each comes as one row of bytes, so that a miss is one transfer."""

import math
from collections.abc import Sequence
from concurrent.futures import Executor
from typing import Any, Protocol

import jax
import numpy as np
from jax import lax

from zoo.checkpoint.read import WeightReader
from zoo.errors import InputError
from zoo.layers.quantized import bytes_of
from zoo.layers.weights import Params, Path


def pack(params: Params) -> np.ndarray:
    """Weights [experts, ...] -> uint8 [experts, bytes]."""
    parts = [np.ascontiguousarray(part) for part in jax.tree.leaves(params)]
    return np.concatenate([part.reshape(len(part), -1).view(np.uint8) for part in parts], axis=1)


def unpack(row: Any, layout: Params) -> Params:
    """One expert's weights from its row of `pack`, on the host or under a trace. `layout` is that of any bank."""
    parts, structure = jax.tree.flatten(layout)
    pieces, start = [], 0
    for part in parts:
        size = part.dtype.itemsize
        piece = row[start : (start := start + math.prod(part.shape[1:]) * size)]
        if isinstance(piece, np.ndarray):
            piece = piece.view(part.dtype)
        else:
            piece = lax.bitcast_convert_type(piece.reshape(-1, size) if size > 1 else piece, part.dtype)
        pieces.append(piece.reshape(part.shape[1:]))
    return jax.tree.unflatten(structure, pieces)


class Store(Protocol):
    def upload(self, experts: Sequence[int]) -> list[jax.Array]:
        """These experts' rows, on the device."""

    def bank(self, name: str) -> Any:
        """As `OffloadedExperts.bank`."""


class DiskStore:
    """The experts under `path` stay in the checkpoint."""

    def __init__(self, reader: WeightReader, path: Path, layout: Params, threads: Executor | None) -> None:
        self._reader, self._path, self._layout, self._threads = reader, path, layout, threads

    def read(self, experts: range) -> np.ndarray:
        return pack({name: self._reader.read((*self._path, name), experts) for name in self._layout})

    def upload(self, experts: Sequence[int]) -> list[jax.Array]:
        each = self._threads.map if self._threads and len(experts) > 1 else map
        return jax.device_put([rows[0] for rows in each(self.read, [range(e, e + 1) for e in experts])])

    def bank(self, name: str) -> Any:
        return self._reader.read((*self._path, name), range(self._layout[name].shape[0]))


class PinnedStore:
    """A copy of the experts in page-locked host memory, which the device reads without the CPU's help."""

    _BYTES_AT_ONCE = 2**28

    def __init__(self, disk: DiskStore, layout: Params, device: Any) -> None:
        if "pinned_host" not in {memory.kind for memory in device.addressable_memories()}:
            raise InputError(f"pin_experts needs pinned host memory, which {device.device_kind} does not offer")
        # From an array, since JAX's versions have no constructor for this sharding in common.
        self._layout, self._device = layout, jax.device_put(np.uint8(0), device).sharding.with_memory_kind("device")
        pinned, experts = self._device.with_memory_kind("pinned_host"), range(layout["down"].shape[0])
        step = max(self._BYTES_AT_ONCE * len(experts) // bytes_of(layout), 1)
        self._rows: list[jax.Array] = []
        for start in experts[::step]:
            self._rows += jax.block_until_ready(jax.device_put(list(disk.read(experts[start : start + step])), pinned))

    def upload(self, experts: Sequence[int]) -> list[jax.Array]:
        return jax.device_put([self._rows[expert] for expert in experts], self._device)

    def bank(self, name: str) -> Any:
        # Through the device, since JAX keeps the host copy of whichever array it fetched.
        rows = (np.asarray(self.upload([expert])[0]) for expert in range(len(self._rows)))
        return jax.tree.map(lambda *parts: np.stack(parts), *(unpack(row, self._layout)[name] for row in rows))
