"""Block-scaled FP8 copies of a checkpoint, made without the product's code."""

import re

import ml_dtypes
import numpy as np

from tests.support.stored import read_tensors, with_tensors
from tests.support.tiny import edit_json

# Unequal, and no divisor of any width, so that every block boundary and ragged edge shows.
BLOCK = 7, 16


def to_fp8(matrix, block):
    """Values, a scale for each block of the last two axes, and the float32 matrix that the two stand for."""
    *banks, rows, columns = matrix.shape
    scales = np.empty((*banks, -(-rows // block[0]), -(-columns // block[1])), np.float32)
    values, rounded = np.empty(matrix.shape, ml_dtypes.float8_e4m3fn), np.empty(matrix.shape, np.float32)
    for index in np.ndindex(scales.shape):
        where = *index[:-2], *(slice(i * size, (i + 1) * size) for i, size in zip(index[-2:], block, strict=True))
        scales[index] = np.abs(matrix[where]).max() / 448
        values[where] = np.clip(matrix[where] / scales[index], -448, 448)
        rounded[where] = values[where].astype(np.float32) * scales[index]
    return values, scales, rounded


def write_fp8(source, folder, pattern, *, block=BLOCK, method="fp8"):
    """The folders of a copy whose matching tensors are FP8, and of a float32 copy with the same values."""
    stored, reference = read_tensors(source), read_tensors(source)
    for name in [name for name in stored if re.search(pattern, name)]:
        stored[name], stored[f"{name}_scale_inv"], reference[name] = to_fp8(stored[name], block)
    fp8 = with_tensors(source, folder / "fp8", stored)
    settings = {"quant_method": method, "weight_block_size": block, "activation_scheme": "dynamic"}
    edit_json(fp8 / "config.json", quantization_config=settings)
    return fp8, with_tensors(source, folder / "dequantized", reference)


def raw_tensors(folder):
    """Name -> type, shape and bytes. The safetensors library cannot hand FP8 to numpy, but it can parse it."""
    from safetensors import deserialize

    found = (pair for file in folder.glob("*.safetensors") for pair in deserialize(file.read_bytes()))
    return {name: (tensor["dtype"], tensor["shape"], bytes(tensor["data"])) for name, tensor in found}
