"""A few rows times a large matrix, in the forms that XLA runs fastest on a CPU."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from zoo.layers.kernels.dispatch import cpu_kernels
from zoo.layers.quantized import Quantized, in_groups

_MOST_ROWS = 64
_FEWEST_WEIGHTS = 2**18
_MOST_QUANTIZED_ROWS = {"int8": 64, "int4": 1}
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
    return whole and large and len(rows) <= _MOST_QUANTIZED_ROWS.get(matrix.format.kind, 0)


def project_quantized(out_dtype: jnp.dtype, rows: jax.Array, matrix: Quantized) -> jax.Array:
    """As `project`, without widening the matrix."""
    run = _project_int8 if matrix.format.kind == "int8" else _project_int4
    return run(rows.astype(jnp.float32), matrix).astype(out_dtype)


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


def _project_int4(row: jax.Array, matrix: Quantized) -> jax.Array:
    """XLA's fast reductions take no bit operations. A byte is low + 16 high, so the low halves are never formed."""
    first, second = jnp.split(in_groups(row[0], matrix.format.group or 0), 2, axis=-1)
    of_bytes, of_highs, offsets = lax.optimization_barrier((first, second - 16 * first, 8 * (first + second)))
    packed = matrix.values.reshape(*matrix.scales.shape, -1).astype(jnp.float32)
    products = packed * of_bytes + jnp.floor(packed * (1 / 16)) * of_highs - offsets
    return jnp.sum(products * matrix.scales.astype(jnp.float32)[..., None], axis=(-2, -1))[None]
