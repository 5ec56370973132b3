"""Matrices in fewer bits. They stand in `params` where the arrays would, and activations keep the model's type."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from zoo.configs.quantization import QUANTIZE_OPTIONS, Format
from zoo.layers.kernels.dispatch import on_cpu

# In columns and in groups: the fastest of those tried on an H200. int8 experts were fastest unfolded.
_INT8_RUN, _INT4_RUN = 1024, 32


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized:
    """A matrix [..., rows, columns] in `dtype`: its format explains `values` and `scales` [..., rows, ...]."""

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


class WeightFormat:
    """Subclass it as `class Mine(WeightFormat, kind="mine", group=32)`, which makes `quantize="mine"` an option.

    Rows are held apart from one another, so gathering, sharding, offloading, counting and saving need no code here.
    """

    def __init_subclass__(cls, kind: str | None = None, group: int | None = None) -> None:
        if kind is None:
            return
        WEIGHT_FORMATS[kind] = cls()
        if cls.quantize is not WeightFormat.quantize:
            QUANTIZE_OPTIONS[kind] = Format(kind, group)

    def row_layout(self, columns: int, group: int | None) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
        """The values of one row, which have one axis, and its scales, which are floats."""
        raise NotImplementedError

    def widen(self, matrix: Quantized) -> jax.Array:
        """Float32 [..., rows, columns or more]."""
        raise NotImplementedError

    def quantize(self, rows: jax.Array, group: int | None) -> tuple[jax.Array, jax.Array]:
        """The values and scales for float32 [..., rows, columns]. A format that is only ever read has none."""
        raise NotImplementedError

    def row_products(self, matrix: Quantized, x: jax.Array) -> jax.Array:
        """As the function of that name, for a format that has a faster way."""
        return jnp.sum(dense(matrix, jnp.float32) * x, axis=-1)


WEIGHT_FORMATS: dict[str, WeightFormat] = {}


def layout(shape: tuple[int, ...], format: Format | None, dtype: DTypeLike) -> Any:
    """The leaf of this shape, with a `ShapeDtypeStruct` for each of its arrays."""
    if format is None:
        return jax.ShapeDtypeStruct(shape, dtype)
    *rows, columns = shape
    one_row = WEIGHT_FORMATS[format.kind].row_layout(columns, format.group)
    values, scales = (jax.ShapeDtypeStruct((*rows, *part.shape), part.dtype) for part in one_row)
    return Quantized(values, scales, format, columns, jnp.dtype(dtype))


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
    return WEIGHT_FORMATS[matrix.format.kind].widen(matrix).astype(dtype or matrix.dtype)[..., : matrix.columns]


def row_products(matrix: Matrix, x: jax.Array) -> jax.Array:
    """Float32 `sum(matrix * x, axis=-1)`, for x that broadcasts against the rows. No widened matrix is stored."""
    x = x.astype(jnp.float32)
    if not isinstance(matrix, Quantized):
        return jnp.sum(matrix.astype(jnp.float32) * x, axis=-1)
    return WEIGHT_FORMATS[matrix.format.kind].row_products(matrix, x)


@functools.partial(jax.jit, static_argnums=(1, 2))
def quantize(matrix: Matrix, format: Format, dtype: DTypeLike) -> Quantized:
    """Round [..., rows, columns] to the format's levels. A row with NaN or infinity stays non-finite."""
    wide = dense(matrix, jnp.float32)
    values, scales = WEIGHT_FORMATS[format.kind].quantize(wide, format.group)
    finite = jnp.expand_dims(jnp.isfinite(wide).all(axis=-1), range(wide.ndim - 1, scales.ndim))
    return Quantized(values, jnp.where(finite, scales, jnp.nan), format, wide.shape[-1], jnp.dtype(dtype))


class Int8(WeightFormat, kind="int8"):
    """One scale for each row."""

    def row_layout(self, columns: int, group: int | None) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
        return jax.ShapeDtypeStruct((columns,), jnp.int8), jax.ShapeDtypeStruct((1,), jnp.float32)

    def widen(self, matrix: Quantized) -> jax.Array:
        return matrix.values.astype(jnp.float32) * matrix.scales

    def quantize(self, rows: jax.Array, group: int | None) -> tuple[jax.Array, jax.Array]:
        scales = jnp.max(jnp.abs(rows), axis=-1, keepdims=True) / 127
        return _nearest(rows, scales, -127, 127).astype(jnp.int8), scales

    def row_products(self, matrix: Quantized, x: jax.Array) -> jax.Array:
        run = _INT8_RUN if len(matrix.shape) == 2 else matrix.columns
        return jnp.sum(_folded(matrix.values.astype(jnp.float32) * x, run, -1), axis=-1) * matrix.scales[..., 0]


class Int4(WeightFormat, kind="int4", group=32):
    """Rows are padded to whole groups.

    Byte i of a group holds value i in its low half and value i + group / 2 in its high half, each plus 8.
    """

    def row_layout(self, columns: int, group: Any) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
        groups = math.ceil(columns / group)
        return jax.ShapeDtypeStruct((groups * group // 2,), jnp.uint8), jax.ShapeDtypeStruct((groups,), jnp.bfloat16)

    def widen(self, matrix: Quantized) -> jax.Array:
        packed = matrix.values.reshape(*matrix.scales.shape, 1, -1)
        levels = (packed >> jnp.array([[0], [4]], jnp.uint8) & 15).astype(jnp.float32) - 8
        return (levels * matrix.scales.astype(jnp.float32)[..., None, None]).reshape(*matrix.shape[:-1], -1)

    def quantize(self, rows: jax.Array, group: Any) -> tuple[jax.Array, jax.Array]:
        """A scale takes the sign that sends a group's largest value to the negative side, which has one more level."""
        groups = in_groups(rows, group)
        least, most = groups.min(axis=-1, keepdims=True), groups.max(axis=-1, keepdims=True)
        scales = lax.reduce_precision(jnp.where(most > -least, most, least) / -8, exponent_bits=8, mantissa_bits=7)
        low, high = jnp.split((_nearest(groups, scales, -8, 7) + 8).astype(jnp.uint8), 2, axis=-1)
        return (low | high << 4).reshape(*groups.shape[:-2], -1), scales[..., 0].astype(jnp.bfloat16)

    def row_products(self, matrix: Quantized, x: jax.Array) -> jax.Array:
        """Summed byte by byte, so that each is read once."""
        scales = matrix.scales.astype(jnp.float32)
        packed, halves = matrix.values.reshape(*scales.shape, -1), in_groups(x, matrix.format.group or 0)
        first, second = jnp.split(halves, 2, axis=-1)
        products = (_int4_level(packed & 15) * first + _int4_level(packed >> 4) * second) * scales[..., None]
        return jnp.sum(_folded(products, _INT4_RUN, -2), axis=(-2, -1))


class Fp8(WeightFormat, kind="fp8"):
    """As published checkpoints have it. Nothing is rounded to it here."""

    def row_layout(self, columns: int, group: Any) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
        scales = jax.ShapeDtypeStruct((math.ceil(columns / group),), jnp.float32)
        return jax.ShapeDtypeStruct((columns,), jnp.float8_e4m3fn), scales

    def widen(self, matrix: Quantized) -> jax.Array:
        levels = in_groups(matrix.values.astype(jnp.float32), matrix.format.group or 0)
        return (levels * matrix.scales[..., None]).reshape(*matrix.shape[:-1], -1)

    def row_products(self, matrix: Quantized, x: jax.Array) -> jax.Array:
        levels, x = (in_groups(part, matrix.format.group or 0) for part in (matrix.values.astype(jnp.float32), x))
        return jnp.sum(levels * x * matrix.scales[..., None], axis=(-2, -1))


def _nearest(x: jax.Array, scales: jax.Array, lowest: int, highest: int) -> jax.Array:
    return jnp.clip(jnp.round(x / jnp.where(scales == 0, 1, scales)), lowest, highest)


def in_groups(x: jax.Array, size: int) -> jax.Array:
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
