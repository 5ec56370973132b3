"""Matrices in 8 or 4 bits. They stand in `params` where the arrays would, and activations keep the model's type."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from zoo.configs.quantization import Format
from zoo.layers.kernels.dispatch import on_cpu

_STORAGE = {"int8": (jnp.int8, jnp.float32), "int4": (jnp.uint8, jnp.bfloat16), "fp8": (jnp.float8_e4m3fn, jnp.float32)}
# In columns and in groups: the fastest of those tried on an H200. int8 experts were fastest unfolded.
_INT8_RUN, _INT4_RUN = 1024, 32


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized:
    """A matrix [..., rows, columns] in `dtype`: `values` [..., rows, bytes] times `scales` [..., rows, groups].

    int4 rows are padded to whole groups. Byte i of a group holds value i in its low half and value i + group / 2 in
    its high half, each plus 8.
    """

    values: Any
    scales: Any
    format: Format = dataclasses.field(metadata={"static": True})
    columns: int = dataclasses.field(metadata={"static": True})
    dtype: jnp.dtype = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.values.shape[:-1], self.columns)

    def __getitem__(self, rows: Any) -> "Quantized":
        """Indexes the axes before the last."""
        return self if rows is ... else dataclasses.replace(self, values=self.values[rows], scales=self.scales[rows])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stacked:
    """A fused matrix whose runs of rows differ in format, as where FP8 checkpoints keep small projections whole."""

    parts: tuple[Any, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return sum(part.shape[0] for part in self.parts), self.parts[0].shape[1]

    @property
    def dtype(self) -> jnp.dtype:
        return self.parts[0].dtype

    def __getitem__(self, whole: Any) -> "Stacked":
        assert whole is ...
        return self


Matrix = jax.Array | Quantized


def layout(shape: tuple[int, ...], format: Format | None, dtype: DTypeLike) -> Any:
    """The leaf of this shape, with a `ShapeDtypeStruct` for each of its arrays."""
    if format is None:
        return jax.ShapeDtypeStruct(shape, dtype)
    *rows, columns = shape
    groups = math.ceil(columns / (group := format.group or columns))
    value_type, scale_type = _STORAGE[format.kind]
    values = jax.ShapeDtypeStruct((*rows, groups * group // 2 if format.kind == "int4" else columns), value_type)
    return Quantized(values, jax.ShapeDtypeStruct((*rows, groups), scale_type), format, columns, jnp.dtype(dtype))


def formats_in(tree: Any) -> set[Format]:
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Quantized))
    return {leaf.format for leaf in leaves if isinstance(leaf, Quantized)}


def bytes_of(tree: Any) -> int:
    """Of arrays, or of their descriptions."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def take_rows(matrix: Matrix, ids: jax.Array, **options: Any) -> Matrix:
    """`matrix[ids]`, with the options of `Array.at[].get`."""
    return jax.tree.map(lambda part: part.at[ids].get(**options), matrix)


def dense(matrix: Matrix, dtype: DTypeLike | None = None) -> jax.Array:
    """The array that a leaf stands for, by default in the model's type."""
    if not isinstance(matrix, Quantized):
        return matrix.astype(dtype or matrix.dtype)
    levels, scales = _levels(matrix), matrix.scales.astype(jnp.float32)[..., None, None]
    return (levels * scales).astype(dtype or matrix.dtype).reshape(*matrix.shape[:-1], -1)[..., : matrix.columns]


def row_products(matrix: Matrix, x: jax.Array) -> jax.Array:
    """Float32 `sum(matrix * x, axis=-1)`, for x that broadcasts against the rows. No widened matrix is stored."""
    x = x.astype(jnp.float32)
    if not isinstance(matrix, Quantized):
        return jnp.sum(matrix.astype(jnp.float32) * x, axis=-1)
    scales = matrix.scales.astype(jnp.float32)
    if matrix.format.group is None:
        run = _INT8_RUN if len(matrix.shape) == 2 else matrix.columns
        return jnp.sum(_folded(matrix.values.astype(jnp.float32) * x, run, -1), axis=-1) * scales[..., 0]
    x = _in_groups(x, matrix.format.group)
    if matrix.format.kind == "fp8":
        products = _in_groups(matrix.values.astype(jnp.float32), matrix.format.group) * x
        return jnp.sum(products * scales[..., None], axis=(-2, -1))
    # Summed byte by byte, so that each is read once.
    packed, (first, second) = matrix.values.reshape(*scales.shape, -1), jnp.split(x, 2, axis=-1)
    products = (_int4_level(packed & 15) * first + _int4_level(packed >> 4) * second) * scales[..., None]
    return jnp.sum(_folded(products, _INT4_RUN, -2), axis=(-2, -1))


@functools.partial(jax.jit, static_argnums=(1, 2))
def quantize(matrix: Matrix, format: Format, dtype: DTypeLike) -> Quantized:
    """Round [..., rows, columns] to the nearest int8 or int4 levels. A row with NaN or infinity stays non-finite."""
    wide = dense(matrix, jnp.float32)
    values, scales = _to_int8(wide) if format.kind == "int8" else _to_int4(_in_groups(wide, format.group or 0))
    scales = jnp.where(jnp.isfinite(wide).all(axis=-1, keepdims=True), scales, jnp.nan)
    return Quantized(values, scales, format, wide.shape[-1], jnp.dtype(dtype))


def _to_int8(rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    scales = jnp.max(jnp.abs(rows), axis=-1, keepdims=True) / 127
    return _nearest(rows, scales, -127, 127).astype(jnp.int8), scales


def _to_int4(groups: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A scale takes the sign that sends the group's largest value to the negative side, which has one more level."""
    least, most = groups.min(axis=-1, keepdims=True), groups.max(axis=-1, keepdims=True)
    scales = lax.reduce_precision(jnp.where(most > -least, most, least) / -8, exponent_bits=8, mantissa_bits=7)
    low, high = jnp.split((_nearest(groups, scales, -8, 7) + 8).astype(jnp.uint8), 2, axis=-1)
    return (low | high << 4).reshape(*groups.shape[:-2], -1), scales[..., 0].astype(jnp.bfloat16)


def _nearest(x: jax.Array, scales: jax.Array, lowest: int, highest: int) -> jax.Array:
    return jnp.clip(jnp.round(x / jnp.where(scales == 0, 1, scales)), lowest, highest)


def _in_groups(x: jax.Array, size: int) -> jax.Array:
    """[..., n] -> [..., groups, size], padded with zeros."""
    padded = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % size)])
    return padded.reshape(*x.shape[:-1], -1, size)


def _folded(terms: jax.Array, run: int, axis: int) -> jax.Array:
    """The sum of the axis's runs of this length. XLA gives a GPU thread 16 terms, which is too few narrow ones."""
    if on_cpu() or terms.shape[axis] % run:
        return terms
    first, *rest = jnp.split(terms, terms.shape[axis] // run, axis=axis)
    return sum(rest, first)


def _int4_level(half: jax.Array) -> jax.Array:
    """`half - 8` in float32, by writing it into the mantissa of 2**23, since a GPU converts integers slowly."""
    return lax.bitcast_convert_type(half.astype(jnp.uint32) | jnp.uint32(0x4B000000), jnp.float32) - (2.0**23 + 8)


def _levels(matrix: Quantized) -> jax.Array:
    """The unscaled values, as float32 [..., groups, 1 or 2, n]."""
    if matrix.format.kind != "int4":
        return _in_groups(matrix.values.astype(jnp.float32), matrix.format.group or matrix.columns)[..., None, :]
    packed = matrix.values.reshape(*matrix.scales.shape, 1, -1)
    return (packed >> jnp.array([[0], [4]], jnp.uint8) & 15).astype(jnp.float32) - 8
