"""Projections and embeddings, over the one contraction helper."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

from zoo.layers.adapted import Adapted
from zoo.layers.kernels import cpu_products, thin_products, weight_runs
from zoo.layers.kernels.dispatch import cuda_generation, in_place_of, on_cpu, with_gradient_of
from zoo.layers.mesh import by_rows, mesh_of
from zoo.layers.quantized import Matrix, Quantized, Stacked, dense, row_products, take_rows
from zoo.layers.rounding import rounded
from zoo.layers.weights import Layer, weight, zeros

_MANY_ROWS = 512
# Up to where the kernel beats XLA, which has to widen a quantised matrix first.
_THIN_ROWS, _THIN_QUANTIZED_ROWS = 16, 64


def precision_for(dtype: DTypeLike) -> lax.Precision:
    """GPUs and TPUs round the operands of a float32 product unless told not to."""
    return lax.Precision.HIGHEST if jnp.dtype(dtype).itemsize >= 4 else lax.Precision.DEFAULT


def contract(subscripts: str, left: jax.Array, right: jax.Array, out_dtype: DTypeLike | None = None) -> jax.Array:
    """An einsum of two arrays in the type of `left`, accumulated in float32."""
    run = functools.partial(_contract, subscripts, out_dtype or left.dtype)
    if left.dtype == jnp.bfloat16 and out_dtype == jnp.float32 and cuda_generation():
        # A float32 gradient would have the backward pass widen both operands, and multiply at half the speed.
        run = with_gradient_of(lambda *pair: _contract(subscripts, jnp.bfloat16, *pair).astype(jnp.float32), run)  # type: ignore[assignment]
    return run(left, right.astype(left.dtype))


def _contract(subscripts: str, out_dtype: DTypeLike, left: jax.Array, right: jax.Array) -> jax.Array:
    product = jnp.einsum(
        subscripts,
        left,
        right,
        precision=precision_for(left.dtype),
        preferred_element_type=jnp.float32 if on_cpu() else out_dtype,
    )
    return product.astype(out_dtype)


def project(x: jax.Array, matrix: Matrix | Stacked | Adapted, out_dtype: DTypeLike | None = None) -> jax.Array:
    """[..., in] times the transpose of [out, in]."""
    if isinstance(matrix, Adapted):
        y = project(x, matrix.base, out_dtype)
        for update in matrix.updates:
            y += update.widened(project(project(x, update.a) * update.scale, update.b, out_dtype), y.shape[-1], -1)
        return y
    if isinstance(matrix, Stacked):
        return jnp.concatenate([project(x, part, out_dtype) for part in matrix.parts], axis=-1)
    rows, dtype = x.reshape(-1, x.shape[-1]), jnp.dtype(out_dtype or x.dtype)
    run = functools.partial(_project_rows, dtype)
    if dtype in (x.dtype, jnp.float32) and is_thin(rows, matrix):
        run = in_place_of(run, functools.partial(thin_products.project, dtype))  # type: ignore[assignment]
    elif cpu_products.supports_quantized(rows, matrix):
        run = in_place_of(run, functools.partial(cpu_products.project_quantized, dtype))  # type: ignore[assignment]
    return run(rows, matrix).reshape(*x.shape[:-1], matrix.shape[0])


def is_thin(rows: jax.Array, matrix: Any) -> bool:
    """Whether the kernel for a few tokens serves this product."""
    few = len(rows) <= (_THIN_QUANTIZED_ROWS if isinstance(matrix, Quantized) else _THIN_ROWS)
    return few and thin_products.supports(rows, matrix)


def _project_rows(out_dtype: jnp.dtype, rows: jax.Array, matrix: Matrix) -> jax.Array:
    count = len(rows)
    if isinstance(matrix, Quantized):
        matrix = cpu_products.only_after(rows, matrix) if on_cpu() else matrix
        if count == 1:
            return row_products(matrix, rows).astype(out_dtype)[None]
        matrix = widened_for(rows, matrix)
    if cpu_products.supports(rows, matrix):
        return cpu_products.project(rows, matrix).astype(out_dtype)
    if count == 1 and rows.dtype.itemsize == 2 and on_cpu():
        # For a single row XLA widens the whole matrix first, which is seven times slower than two rows.
        rows = jnp.pad(rows, ((0, 1), (0, 0)))
    if count >= _MANY_ROWS and (spare := -rows.shape[-1] % 8) and cuda_generation():
        # Rows that do not start at multiples of 16 bytes rule out the fast matmuls, which costs more than a copy.
        rows, matrix = (jnp.pad(operand, ((0, 0), (0, spare))) for operand in (rows, matrix))
    return contract("ri,oi->ro", rows, matrix, out_dtype)[:count]


def widened_for(x: jax.Array, matrix: Matrix) -> jax.Array:
    """The matrix in the type of activations `x`."""
    if weight_runs.can_widen(x, matrix):
        return in_place_of(dense, weight_runs.widened)(matrix)
    return dense(matrix, x.dtype)


def project_on_mesh(x: jax.Array, matrix: Matrix | Stacked, out_dtype: DTypeLike | None = None) -> jax.Array:
    """`project`, with each device making its own share of the outputs, so that no weight has to move."""
    mesh = mesh_of(matrix)
    return by_rows(project(by_rows(x, mesh), matrix, out_dtype), mesh, split_last=True)


class Linear(Layer):
    """`outputs` is a width, or the named widths of several projections that are fused because they share an input."""

    def __init__(
        self,
        inputs: int,
        outputs: int | Mapping[str, int],
        axes: tuple[str | None, str | None],
        *,
        bias: bool = False,
    ) -> None:
        segments = None if isinstance(outputs, int) else outputs
        width = outputs if isinstance(outputs, int) else sum(outputs.values())
        self.weight = weight((width, inputs), axes, quantizable=True, segments=segments)
        self.bias = weight((width,), axes[:1], zeros, segments=segments) if bias else None

    def __call__(self, x: jax.Array, out_dtype: DTypeLike | None = None) -> jax.Array:
        """[..., in] -> [..., out]. A result whose type is asked for is never `rounded`."""
        y = project_on_mesh(x, self.weight[...], out_dtype)
        y = y if self.bias is None else y + self.bias[...].astype(y.dtype)
        return rounded(y) if out_dtype is None else y


class Clipped(Layer):
    """As `Linear`. `bounds` are the least and the most of its input, and then of its output."""

    def __init__(self, inputs: int, outputs: int, axes: tuple[str | None, str | None], *, bias: bool = False) -> None:
        self.linear = Linear(inputs, outputs, axes, bias=bias)
        self.bounds = weight((4,), (None,), _wide_bounds, precise=True)

    def __call__(self, x: jax.Array) -> jax.Array:
        bounds = self.bounds[...].astype(x.dtype)
        return jnp.clip(self.linear(jnp.clip(x, *bounds[:2])), *bounds[2:])


class ClippedSegments(Layer):
    """Each segment clips the input in its own way, so they cannot be fused."""

    def __init__(self, inputs: int, outputs: Mapping[str, int], axes: Any, *, bias: bool = False) -> None:
        self.parts = nnx.List([Clipped(inputs, width, axes, bias=bias) for width in outputs.values()])

    def __call__(self, x: jax.Array) -> jax.Array:
        return jnp.concatenate([part(x) for part in self.parts], axis=-1)


def clipped_linear(inputs: int, outputs: Any, axes: Any, *, bias: bool = False) -> Clipped | ClippedSegments:
    return (Clipped if isinstance(outputs, int) else ClippedSegments)(inputs, outputs, axes, bias=bias)


def _wide_bounds(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jnp.array([-1, 1, -1, 1]) * 2.0**15


def in_float32(projection: Callable[..., jax.Array], x: jax.Array) -> jax.Array:
    """Ours gives its sums without rounding them first. A user's module takes no such argument."""
    return projection(x, jnp.float32) if type(projection) is Linear else projection(x).astype(jnp.float32)


def split_segments(y: jax.Array, widths: Iterable[int]) -> list[jax.Array]:
    """A fused projection's result [..., out] -> one [..., width] for each of its segments."""
    return jnp.split(y, list(itertools.accumulate(widths))[:-1], axis=-1)


class Embedding(Layer):
    def __init__(self, rows: int, width: int, row_axis: str | None = "vocab") -> None:
        self.weight = weight((rows, width), (row_axis, "embed"), quantizable=True)

    def __call__(self, ids: jax.Array) -> jax.Array:
        """[...] -> [..., width]. An id outside the table gives NaN, never another row."""
        return dense(take_rows(self.weight[...], ids, mode="fill", wrap_negative_indices=False))

    def attend(self, hidden: jax.Array) -> jax.Array:
        """As a tied head: [..., width] -> float32 [..., rows]."""
        return project_on_mesh(hidden, self.weight[...], jnp.float32)
