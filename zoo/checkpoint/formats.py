"""How a quantised matrix is spelled in a checkpoint: one tensor of values and one of scales.

FP8 values lie where the matrix would, and `<name>_scale_inv` has a factor for each block. Our own formats store the
arrays of a `Quantized` as `<name>_int8` or `<name>_int4` and `<name>_scale`, so an index alone tells them apart. Packed
formats come in many groups, so they give theirs too: `<name>_q4_k_g256`.
"""

import math
import re
from collections.abc import Sequence

import numpy as np

from zoo.checkpoint.reader import Listing
from zoo.configs.quantization import QUANTIZE_OPTIONS, Format
from zoo.layers.packed import is_packed
from zoo.layers.quantized import layout

_PACKED_VALUES = re.compile(r".*(?:\.weight|_proj)_(?P<kind>\w+)_g(?P<group>\d{1,9})")


def tensor_names(name: str, format: Format) -> tuple[str, str]:
    """The names of the values and of the scales."""
    if format.kind == "fp8":
        return name, f"{name}_scale_inv"
    return f"{name}_{format.kind}" + (f"_g{format.group or 0}" if is_packed(format.kind) else ""), f"{name}_scale"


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
    matches = filter(None, map(_PACKED_VALUES.fullmatch, listing))
    packed = {Format(match["kind"], int(match["group"]) or None) for match in matches if is_packed(match["kind"])}
    for format in {*QUANTIZE_OPTIONS.values(), *packed, *([fp8] if fp8 else [])}:
        value_suffix, scale_suffix = tensor_names("", format)
        telling = value_suffix or scale_suffix
        for name in [name.removesuffix(telling) for name in listing if name.endswith(telling)]:
            formats[name] = format
            for stored in tensor_names(name, format):
                plain.pop(stored, None)
            plain[name] = listing.get(name)
    return plain, formats
