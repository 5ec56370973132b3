"""A few rows times a large matrix, in the forms that XLA runs fastest on a CPU."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from zoo.configs.quantization import Format
from zoo.layers.kernels.dispatch import cpu_kernels
from zoo.layers.kernels.threads.kernel import added, dot
from zoo.layers.packed import Packed
from zoo.layers.quantized import WEIGHT_FORMATS, Quantized, in_groups

_MOST_ROWS, _MOST_PACKED_ROWS = 64, 4
_FEWEST_WEIGHTS = 2**18
_STRETCHES, _LONGEST_RUN, _INT8_RUN = 8, 128, 64
# Four digits of 7 bits hold more than float32's mantissa. An int32 holds the sum of so many products.
_DIGITS, _BASE, _MOST_COLUMNS = 4, 128, 2**17


def supports(rows: jax.Array, matrix: Any) -> bool:
    if not (cpu_kernels() and isinstance(matrix, jax.Array)):
        return False
    plain = all(x.dtype == jnp.float32 and jax.typeof(x).sharding.mesh.empty for x in (rows, matrix))
    return plain and len(rows) <= _MOST_ROWS and matrix.size >= _FEWEST_WEIGHTS and len(matrix) % 2 == 0


def project(rows: jax.Array, matrix: jax.Array) -> jax.Array:
    """[rows, in] times the transpose of [out, in]."""
    if len(rows) == 1:
        # As a batch of two halves, which streams a narrow matrix a tenth faster than one product does.
        halves = matrix.reshape(2, -1, matrix.shape[1])
        return jnp.einsum("hoi,hi->ho", halves, jnp.tile(rows, (2, 1))).reshape(1, -1)
    # XLA repacks the right operand, so that is the small one. The barrier keeps it from swapping them back.
    return lax.optimization_barrier(lax.dot_general(matrix, rows, (((1,), (1,)), ((), ())))).T


def supports_quantized(rows: jax.Array, matrix: Any) -> bool:
    if not (cpu_kernels() and isinstance(matrix, Quantized)):
        return False
    whole = all(jax.typeof(x).sharding.mesh.empty for x in (rows, matrix.values))
    large = math.prod(matrix.shape) >= _FEWEST_WEIGHTS and matrix.columns <= _MOST_COLUMNS
    most_rows = _MOST_ROWS if matrix.format.kind == "int8" else _MOST_PACKED_ROWS if _packing(matrix) else 0
    return whole and large and len(rows) <= most_rows


def project_quantized(out_dtype: jnp.dtype, rows: jax.Array, matrix: Quantized) -> jax.Array:
    """As `project`, without widening the matrix."""
    if matrix.format.kind == "int8" and (len(rows) > 1 or matrix.columns % _INT8_RUN):
        return _project_int8(rows.astype(jnp.float32), matrix).astype(out_dtype)

    def of_row(row: jax.Array) -> jax.Array:
        # Without the barrier, XLA unpacks the codes once before a decode loop, and holds them in float32.
        return _project_packed(*lax.optimization_barrier((row.astype(jnp.float32), matrix))).astype(out_dtype)

    return of_row(rows[0])[None] if len(rows) == 1 else lax.map(of_row, rows)


def only_after(rows: jax.Array, matrix: Quantized) -> Quantized:
    """The matrix, behind a test of the rows that always passes. XLA would otherwise widen all of a step's at once."""
    passed = lax.population_count(lax.bitcast_convert_type(rows[:1, :1].astype(jnp.float32).sum(), jnp.int32)) <= 32
    return jax.tree.map(lambda part: jnp.where(passed, part, jnp.zeros((), part.dtype)), matrix)


def _project_int8(rows: jax.Array, matrix: Quantized) -> jax.Array:
    """XLA multiplies int8 quickly only by int8, so each row is written as digits."""
    units = jnp.abs(rows).max(axis=1, keepdims=True) / (_BASE - 1)
    rest, digits = rows / jnp.where(units == 0, 1, units), []
    for _ in range(_DIGITS):
        digits.append(jnp.round(rest))
        rest = (rest - digits[-1]) * _BASE
    operands = matrix.values, jnp.concatenate(digits).astype(jnp.int8)
    sums = lax.optimization_barrier(
        lax.dot_general(*operands, (((1,), (1,)), ((), ())), preferred_element_type="int32")
    )
    parts = jnp.split(sums.T.astype(jnp.float32), _DIGITS)
    return sum(part / _BASE**place for place, part in enumerate(parts)) * units * matrix.scales.T


def _as_packed(int8: Quantized) -> Quantized:
    """For one row, digits are as fast only where the processor multiplies int8 itself."""
    scales = jnp.repeat(int8.scales, int8.columns // _INT8_RUN, axis=1)
    codes = lax.bitcast_convert_type(int8.values, jnp.uint8) ^ 128
    return Quantized(codes, scales, Format("sint8", _INT8_RUN), int8.columns, int8.dtype)


def _packing(matrix: Quantized) -> Packed | None:
    """Of a format whose runs are of a length to be unrolled."""
    packed = Packed(4, zero=8) if matrix.format.kind == "int4" else WEIGHT_FORMATS[matrix.format.kind]
    if not isinstance(packed, Packed) or type(packed).widen is not Packed.widen:
        return None
    return packed if packed.runs(matrix.columns, matrix.format.group)[1] <= _LONGEST_RUN else None


def _project_packed(row: jax.Array, matrix: Quantized) -> jax.Array:
    """XLA vectorises bit operations in a loop over the bytes of a run, but not inside a sum.

    So a few stretches of the row are added up byte by byte, and a product with ones sums what that leaves.
    """
    matrix = _as_packed(matrix) if matrix.format.kind == "int8" else matrix
    packed = _packing(matrix)
    assert packed is not None
    planes, zeros, steps, minimums = packed.parts(matrix)
    runs, size = packed.runs(matrix.columns, matrix.format.group)
    length, x = math.ceil(runs / _STRETCHES), in_groups(row, size)
    # The last stretch reaches back into the one before it, where its numbers are zeros.
    starts = {first: min(first, runs - length) for first in range(0, runs, length)}
    ends = [x[start : start + length].at[: first - start].set(0) for first, start in starts.items()]
    # A product is stored, where XLA would work any other operation out again for each row of the matrix.
    stored = jnp.stack(ends) @ jnp.eye(size, dtype=x.dtype)
    stretches = dict(zip(starts.values(), stored, strict=True))
    total = 0
    for index, (plane, width) in enumerate(zip(planes, packed.planes, strict=True)):
        terms = []
        for start, numbers in stretches.items():
            own, fields = plane[:, start : start + length].astype(jnp.int32), jnp.split(numbers, 8 // width, axis=1)
            levels = (packed.levels(own >> place * width & 2**width - 1) for place in range(len(fields)))
            terms.append(dot(list(levels), fields) * steps[:, start : start + length])
        sums = added(terms).reshape(-1, plane.shape[-1]) @ lax.optimization_barrier(jnp.ones(plane.shape[-1], x.dtype))
        total += sums.reshape(len(plane), -1).sum(axis=1) * 2 ** sum(packed.planes[:index])
    origins = -zeros * steps if minimums is None else minimums - zeros * steps
    return total + origins[..., 0] @ x.sum(axis=1)
