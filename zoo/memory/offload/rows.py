"""Each expert as one row of bytes, so that a miss is one transfer."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from zoo.checkpoint.read import WeightReader
from zoo.layers.weights import Params, Path


class StoredBank(NamedTuple):
    """The experts under `path` in a checkpoint."""

    reader: WeightReader
    path: Path
    layout: Params

    @property
    def experts(self) -> range:
        return range(self.layout["down"].shape[0])

    def read(self, name: str, experts: range) -> Any:
        return self.reader.read((*self.path, name), experts)

    def rows(self, experts: range) -> np.ndarray:
        """uint8 [experts, bytes]"""
        parts = jax.tree.leaves({name: self.read(name, experts) for name in self.layout})
        return np.concatenate([np.ascontiguousarray(one).reshape(len(one), -1).view(np.uint8) for one in parts], axis=1)


def unpack(row: Any, layout: Params) -> Params:
    """One expert's weights from its row, on the host or under a trace. `layout` is that of any bank."""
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
