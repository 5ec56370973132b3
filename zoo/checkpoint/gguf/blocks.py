"""GGUF's types. Each function takes blocks [n, bytes] apart into the terms of the packed format of its name."""

import functools
import math
from collections.abc import Callable

import gguf
import jax
import ml_dtypes
import numpy as np

from zoo.checkpoint.foreign import Foreign, computed
from zoo.checkpoint.gguf.container import Stored
from zoo.configs.quantization import Format
from zoo.errors import CheckpointError
from zoo.layers.packed import IQ3_MAGNITUDES, Terms

_FLOATS = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
# These have no format, and the package widens them.
_RARE = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_S", "TQ1_0", "TQ2_0", "NVFP4")


def foreign(stored: Stored) -> Foreign:
    name, shape = stored.type.name, stored.shape
    if name not in (*_FLOATS, *_PACKED, *_RARE):
        raise CheckpointError(f"tensor {stored.name} has the unsupported type {name}")
    if name in _FLOATS:
        return Foreign(shape, lambda rows: stored.rows(rows).view(_FLOATS[name]), dtype=_FLOATS[name])
    if name in _RARE:
        return Foreign(shape, lambda rows: gguf.dequantize(stored.rows(rows), stored.type))
    values, size = gguf.GGML_QUANT_SIZES[stored.type]

    def decode(rows: np.ndarray) -> Terms:
        terms = _PACKED[name](stored.rows(rows).reshape(-1, size))
        return jax.tree.map(lambda term: term.reshape(len(rows), -1), terms)

    return Foreign(shape, decode, Format(name.lower(), values))


def reshaped(tensor: Foreign, shape: tuple[int, ...], name: str) -> Foreign:
    if math.prod(shape) != math.prod(tensor.shape):
        raise CheckpointError(f"tensor {name} is {list(tensor.shape)}, where {list(shape)} is expected")
    if shape[-1] == tensor.shape[-1]:
        return tensor.rows(lambda rows: rows.reshape(shape[:-1]))
    return computed(shape, tensor.whole, tensor.dtype)


def _cut(blocks: np.ndarray, *sizes: int) -> list[np.ndarray]:
    """Fields of these sizes, and then the rest."""
    return np.split(blocks, np.cumsum(sizes), axis=1)


def _half(field: np.ndarray) -> np.ndarray:
    return field.view(np.float16)


def _bits(field: np.ndarray, width: int, run: int) -> np.ndarray:
    """Each run of bytes gives all its lowest `width` bits, then all its next."""
    runs = field.reshape(len(field), -1, 1, run)
    return (runs >> np.arange(0, 8, width, dtype=np.uint8)[:, None] & (2**width - 1)).reshape(len(field), -1)


def _small(blocks: np.ndarray, *, minimum: bool = False, fifth: bool = False) -> Terms:
    scale, least, high, low = _cut(blocks, 2, 2 * minimum, 4 * fifth)
    codes = _bits(low, 4, 16) | (_bits(high, 1, 1) << 4 if fifth else 0)
    return Terms(codes, _half(scale), _half(least) if minimum else None)


def _q8_0(blocks: np.ndarray) -> Terms:
    return Terms(blocks[:, 2:] ^ 128, _half(blocks[:, :2]))


def _q2_k(blocks: np.ndarray) -> Terms:
    factors, codes, scale, least = _cut(blocks, 16, 64, 2)
    return Terms(_bits(codes, 2, 32), _half(scale), -_half(least), factors & 15, factors >> 4)


def _q3_k(blocks: np.ndarray) -> Terms:
    high, low, low_factors, high_factors, scale = _cut(blocks, 32, 64, 8, 4)
    factors = (_bits(low_factors, 4, 8) | _bits(high_factors, 2, 4) << 4).astype(np.int8) - 32
    return Terms(_bits(low, 2, 32) | _bits(high, 1, 32) << 2, _half(scale), factors=factors)


def _q4_k(blocks: np.ndarray, *, fifth: bool = False) -> Terms:
    scale, least, of_scale, of_least, later, high, low = _cut(blocks, 2, 2, 4, 4, 4, 32 * fifth)
    factors = np.hstack([of_scale & 63, later & 15 | of_scale >> 6 << 4])
    minimum_factors = np.hstack([of_least & 63, later >> 4 | of_least >> 6 << 4])
    codes = _bits(low, 4, 32) | (_bits(high, 1, 32) << 4 if fifth else 0)
    return Terms(codes, _half(scale), -_half(least), factors, minimum_factors)


def _q6_k(blocks: np.ndarray) -> Terms:
    low, high, factors, scale = _cut(blocks, 128, 64, 16)
    return Terms(_bits(low, 4, 64) | _bits(high, 2, 32) << 4, _half(scale), factors=factors.view(np.int8))


def _iq4_xs(blocks: np.ndarray) -> Terms:
    scale, high, low, codes = _cut(blocks, 2, 2, 4)
    factors = (_bits(low, 4, 1) | _bits(high, 2, 1) << 4).astype(np.int8) - 32
    return Terms(_bits(codes, 4, 16), _half(scale), factors=factors)


def _iq3_xxs(blocks: np.ndarray) -> Terms:
    scale, indices, rest = _cut(blocks, 2, 64)
    words = np.ascontiguousarray(rest).view(np.uint32)
    sevens = (words[..., None] >> np.arange(0, 28, 7, dtype=np.uint32) & 127).astype(np.uint8).reshape(len(blocks), -1)
    signs = _bits(sevens | np.bitwise_count(sevens) << 7, 1, 1)
    codes = _iq3_grid()[indices].reshape(len(blocks), -1) | signs << 3
    return Terms(codes, _half(scale), factors=2 * (words >> 28) + 1)


@functools.cache
def _iq3_grid() -> np.ndarray:
    """The codes [256, 4] of the magnitudes that an index stands for."""
    gguf.quants.IQ3_XXS.init_grid()
    return np.searchsorted(IQ3_MAGNITUDES, np.reshape(gguf.quants.IQ3_XXS.grid, (256, 4)) / 4).astype(np.uint8)  # type: ignore[arg-type]


def _mxfp4(blocks: np.ndarray) -> Terms:
    return Terms(_bits(blocks[:, 1:], 4, 16), blocks[:, :1].view(ml_dtypes.float8_e8m0fnu).astype(np.float32))


_PACKED: dict[str, Callable[[np.ndarray], Terms]] = {
    "Q4_0": _small,
    "Q4_1": functools.partial(_small, minimum=True),
    "Q5_0": functools.partial(_small, fifth=True),
    "Q5_1": functools.partial(_small, minimum=True, fifth=True),
    "Q8_0": _q8_0,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": functools.partial(_q4_k, fifth=True),
    "Q6_K": _q6_k,
    "IQ4_NL": _small,
    "IQ4_XS": _iq4_xs,
    "IQ3_XXS": _iq3_xxs,
    "MXFP4": _mxfp4,
}
