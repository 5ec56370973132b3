"""How a quantised matrix is spelled in a checkpoint: one tensor of values and one of scales.

FP8 values lie where the matrix would, and `<name>_scale_inv` has a factor for each block. Our own formats store the
arrays of a `Quantized` as `<name>_int8` or `<name>_int4` and `<name>_scale`, so an index alone tells them apart.
"""

import math
from collections.abc import Sequence

import numpy as np

from zoo.checkpoint.reader import Listing
from zoo.configs.quantization import QUANTIZE_OPTIONS, Format
from zoo.layers.quantized import layout


def tensor_names(name: str, format: Format) -> tuple[str, str]:
    """The names of the values and of the scales."""
    return (name, f"{name}_scale_inv") if format.kind == "fp8" else (f"{name}_{format.kind}", f"{name}_scale")


def tensor_shapes(shape: tuple[int, ...], order: Sequence[int], format: Format) -> list[tuple[int, ...]]:
    """Their shapes, for a matrix of `shape` that the family stores with its axes in the inverse of `order`."""
    held = layout(shape, format, np.float32)
    if format.kind != "fp8":
        return [held.values.shape, held.scales.shape]
    *experts, rows, groups = held.scales.shape
    blocks = (*experts, math.ceil(rows / format.stored_rows), groups)
    return [tuple(sizes[axis] for axis in np.argsort(order)) for sizes in (shape, blocks)]


def as_unquantized(listing: Listing, fp8: Format | None) -> tuple[Listing, dict[str, Format]]:
    """The listing that the same model would have in 16 bits, and the format of each of its quantised tensors."""
    plain, formats = dict(listing), {}
    for format in (*QUANTIZE_OPTIONS.values(), *([fp8] if fp8 else [])):
        value_suffix, scale_suffix = tensor_names("", format)
        telling = value_suffix or scale_suffix
        for name in [name.removesuffix(telling) for name in listing if name.endswith(telling)]:
            formats[name] = format
            for stored in tensor_names(name, format):
                plain.pop(stored, None)
            plain[name] = listing.get(name)
    return plain, formats
