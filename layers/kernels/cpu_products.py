"""A few rows times a large matrix, in the forms that XLA runs fastest on a CPU."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from zoo.layers.kernels.dispatch import cpu_kernels
from zoo.layers.kernels.threads.kernel import added, dot
from zoo.layers.packed import Packed
from zoo.layers.quantized import WEIGHT_FORMATS, Quantized, formats_in, in_groups

_MOST_ROWS, _MOST_QUANTIZED_ROWS = 64, 8
_FEWEST_WEIGHTS = 2**18
# The fastest of those tried with AVX2.
_INT8_STRETCHES, _PACKED_STRETCHES = 18, 6
_LONGEST_RUN, _INT8_RUN, _FEWEST_LANES = 128, 32, 8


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
    in_runs = matrix.columns % _INT8_RUN == 0 if matrix.format.kind == "int8" else _packing(matrix) is not None
    return whole and in_runs and math.prod(matrix.shape) >= _FEWEST_WEIGHTS and len(rows) <= _MOST_QUANTIZED_ROWS


def project_quantized(out_dtype: jnp.dtype, rows: jax.Array, matrix: Quantized) -> jax.Array:
    """As `project`, a row at a time and without widening the matrix."""
    run = _project_int8 if matrix.format.kind == "int8" else _project_packed

    def of_row(row: jax.Array) -> jax.Array:
        # Without the barrier, XLA unpacks the codes once before a decode loop, and holds them in float32.
        return run(*lax.optimization_barrier((row.astype(jnp.float32), matrix))).astype(out_dtype)

    return of_row(rows[0])[None] if len(rows) == 1 else lax.map(of_row, rows)


def only_after(rows: jax.Array, matrix: Quantized) -> Quantized:
    """The matrix, behind a test of the rows that always passes. XLA would otherwise widen all of a step's at once."""
    passed = lax.population_count(lax.bitcast_convert_type(rows[:1, :1].astype(jnp.float32).sum(), jnp.int32)) <= 32
    return jax.tree.map(lambda part: jnp.where(passed, part, jnp.zeros((), part.dtype)), matrix)


def copy_of(bank: Any, expert: jax.Array) -> Any:
    """`bank[expert]`. XLA vectorises no loop over codes whose start is data, and only a branch makes it copy them."""
    if not (cpu_kernels() and formats_in(bank)):
        return bank[expert]
    return lax.cond(expert >= 0, lambda: bank[expert], lambda: jax.tree.map(jnp.zeros_like, bank[0]))


@jax.jit
def _project_int8(row: jax.Array, matrix: Quantized) -> jax.Array:
    runs, x = matrix.values.reshape(matrix.shape[0], -1, _INT8_RUN), row.reshape(-1, _INT8_RUN)
    sums = _summed(lambda own, fields, _: runs[:, own] * fields[0], x, _INT8_RUN, _INT8_STRETCHES)
    return sums * matrix.scales[:, 0]


def _packing(matrix: Quantized) -> Packed | None:
    """Of a format whose runs are of a length to be unrolled, and whose narrow planes fit in a word."""
    packed = Packed(4, zero=8) if matrix.format.kind == "int4" else WEIGHT_FORMATS[matrix.format.kind]
    if not isinstance(packed, Packed) or type(packed).widen is not Packed.widen:
        return None
    size = packed.runs(matrix.columns, matrix.format.group)[1]
    counts = [size * width // 8 for width in packed.planes]
    lanes = max(counts[0], _FEWEST_LANES)
    return packed if size <= _LONGEST_RUN and size % lanes == 0 and {*counts} <= {1, 2, 4, lanes} else None


@jax.jit
def _project_packed(row: jax.Array, matrix: Quantized) -> jax.Array:
    packed = _packing(matrix)
    assert packed is not None
    planes, zeros, steps, minimums = packed.parts(matrix)
    runs, size = packed.runs(matrix.columns, matrix.format.group)
    origins = -zeros * steps if minimums is None else minimums if packed.zero == 0 else minimums - zeros * steps
    lanes = max(planes[0].shape[-1], _FEWEST_LANES)

    def products(own: slice, fields: list[jax.Array], total: jax.Array) -> jax.Array:
        codes: list[Any] = [0] * len(fields)
        for index, width in enumerate(packed.planes):
            lowest, count = sum(packed.planes[:index]), planes[index].shape[-1]
            first = runs * size * lowest // 8 + own.start * count
            bits = _spread(matrix.values, first, own.stop - own.start, count, width, lanes)
            for place in range(len(fields)):
                down = place * lanes // count * width - lowest
                codes[place] |= (bits >> down if down >= 0 else bits << -down) & (2**width - 1) << lowest
        return dot([packed.levels(code) for code in codes], fields) * steps[:, own] + origins[:, own] * total

    return _summed(products, in_groups(row, size), lanes, _PACKED_STRETCHES)


def _spread(values: jax.Array, first: int, runs: int, count: int, width: int, lanes: int) -> jax.Array:
    """A plane's runs of `count` bytes -> int32 [rows, runs, lanes], with a run's first codes in the lowest bits."""
    last, lane = first + runs * count, jnp.arange(lanes)
    if count == lanes:
        return values[:, first:last].reshape(-1, runs, lanes).astype(jnp.int32)
    # Too few bytes to fill a vector, so every lane shifts the word that they make.
    word = added(lax.slice_in_dim(values, first + i, last, count, 1).astype(jnp.int32) << 8 * i for i in range(count))
    return word[..., None] >> (lane & count - 1) * 8 + (lane >> count.bit_length() - 1) * width


def _summed(products: Callable[..., jax.Array], x: jax.Array, lanes: int, stretches: int) -> jax.Array:
    """XLA vectorises widening in a loop over the lanes of a run, but not inside a sum.

    So a few stretches of `x` [runs, size] are added up lane by lane, and a product with ones sums what that leaves.
    `products` takes a stretch's slice of the runs, its fields of [runs, lanes] and their sum, to [rows, runs, lanes].
    """
    (runs, size), length = x.shape, math.ceil(len(x) / stretches)
    # The last stretch reaches back into the one before it, where its numbers are zeros.
    starts = {first: min(first, runs - length) for first in range(0, runs, length)}
    ends = [x[start : start + length].at[: first - start].set(0) for first, start in starts.items()]
    # A product is stored, where XLA would work any other operation out again for each row of the matrix.
    stored = jnp.stack(ends) @ np.hstack([np.eye(size), np.tile(np.eye(lanes), (size // lanes, 1))]).astype(x.dtype)
    terms = []
    for start, numbers in zip(starts.values(), stored, strict=True):
        *fields, total = jnp.split(numbers, size // lanes + 1, axis=1)
        terms.append(products(slice(start, start + length), fields, total))
    sums = added(terms).reshape(-1, lanes) @ lax.optimization_barrier(jnp.ones(lanes, x.dtype))
    return sums.reshape(-1, length).sum(axis=1)
