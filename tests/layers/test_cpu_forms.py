"""Forms that only a CPU chooses, against the plain ones."""

import functools

import jax
import numpy as np
import pytest

import zoo
from tests.support.compare import assert_close, relative_error
from zoo.configs.quantization import INT4, INT8, Format
from zoo.layers.conv import convolve
from zoo.layers.experts import apply_by_tiles, apply_per_token
from zoo.layers.fitted import mixed_format
from zoo.layers.kernels import cpu_products, winograd
from zoo.layers.linear import project
from zoo.layers.mixers import delta_rule
from zoo.layers.quantized import dense, layout, quantize


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def convolutions(function, *arrays):
    return str(jax.make_jaxpr(lambda *arrays: function(*arrays))(*arrays)).count("conv_general_dilated")


@pytest.fixture
def small_winograd(monkeypatch):
    for name, value in {"_FEWEST_CHANNELS": 1, "_FEWEST_PIXELS": 1, "_BAND_TILES": 6}.items():
        monkeypatch.setattr(winograd, name, value)


@pytest.mark.parametrize("shape", [(2, 18, 9), (1, 8, 32), (1, 1, 1)], ids=["uneven", "wider than a band", "one pixel"])
def test_winograd_equals_the_plain_convolution(small_winograd, shape):
    arrays = normal(*shape, 5), normal(7, 3, 3, 5), normal(7)
    with zoo.use_kernels(False):
        assert convolutions(convolve, *arrays) == 1
        expected = jax.jit(convolve)(*arrays)
    assert convolutions(convolve, *arrays) == 0
    assert relative_error(jax.jit(convolve)(*arrays), expected) < 3e-6


def test_winograd_is_differentiated_in_both_modes(small_winograd):
    arrays = normal(1, 6, 5, 3), normal(4, 3, 3, 3), normal(4)

    @jax.jit
    def derivatives(*arrays):
        y, tangent = jax.jvp(convolve, arrays, arrays)
        return tangent, *jax.vjp(convolve, *arrays)[1](y)

    with zoo.use_kernels(False):
        expected = derivatives(*arrays)
    for found, wanted in zip(derivatives(*arrays), expected, strict=True):
        assert relative_error(found, wanted) < 1e-6


@pytest.mark.parametrize(
    ("size", "options", "plain"), [(3, {}, 0), (1, {}, 1), (3, {"stride": 2}, 1), (3, {"padding": 0}, 1)]
)
def test_winograd_serves_only_its_own_window(size, options, plain):
    arrays = normal(1, 64, 64, 128), normal(128, size, size, 128), normal(128)
    assert convolutions(lambda *arrays: convolve(*arrays, **options), *arrays) == plain


@pytest.mark.parametrize(("count", "outputs", "served"), [(1, 514, True), (5, 514, True), (1, 513, False)])
def test_few_rows_times_a_large_matrix(count, outputs, served):
    rows, matrix = normal(count, 520), normal(outputs, 520)
    assert cpu_products.supports(*jax.device_put((rows, matrix))) == served
    found, pull_back = jax.vjp(jax.jit(project), rows, matrix)
    expected = rows.astype(np.float64) @ matrix.T
    for array, wanted in zip((found, *pull_back(found)), (expected, expected @ matrix, expected.T @ rows), strict=True):
        assert relative_error(array, wanted) < 1e-6


@pytest.mark.parametrize("channels", [(), (6,)], ids=["one decay", "a decay for each channel"])
def test_the_recurrent_step_equals_an_accelerators(monkeypatch, channels):
    queries, keys = normal(2, 2, 3, 2, 6)
    arrays = queries, keys, normal(2, 3, 4, 5), -abs(normal(2, 3, 4, *channels)), normal(2, 3, 4), normal(2, 4, 6, 5)
    found = delta_rule.recurrent_delta_rule(*arrays)
    monkeypatch.setattr(delta_rule, "on_cpu", lambda: False)
    for array, wanted in zip(found, delta_rule.recurrent_delta_rule(*arrays), strict=True):
        assert relative_error(array, wanted) < 1e-6


@pytest.mark.optimized
@pytest.mark.parametrize(
    ("format", "count", "columns"),
    [
        *((INT8, 1, 19 * 32), (INT8, 5, 17 * 32), (INT8, 1, 523), (INT8, 5, 523)),
        *((INT4, 3, 523), (mixed_format(("down",), routed=False), 1, 523)),
    ],
)
def test_quantised_products_equal_those_of_the_widened_matrix(format, count, columns):
    rng = np.random.default_rng(0)
    matrix = quantize(rng.normal(size=(515, columns)).astype(np.float32), format, np.float32)
    rows, wide = rng.normal(size=(count, columns)).astype(np.float32), np.asarray(dense(matrix), np.float64)
    run = jax.jit(lambda rows, matrix: project(rows, matrix))
    assert cpu_products.supports_quantized(jax.device_put(rows), matrix) == ((format, columns) != (INT8, 523))
    # Trained models have a few channels that dwarf the others.
    for given in (rows, rows * 1e-20, rows * np.where(np.arange(columns) == 7, 1e4, 1).astype(np.float32)):
        assert relative_error(np.asarray(run(given, matrix), np.float64), given @ wide.T) < 1e-5
    assert not run(0 * rows, matrix).any()
    for bad in (np.nan, np.inf):
        assert not np.isfinite(run(np.where(np.arange(columns) == 300, bad, rows), matrix)).any()
    assert_close(jax.grad(lambda rows: run(rows, matrix).sum())(rows), np.tile(wide.sum(axis=0), (count, 1)))


@pytest.mark.parametrize(
    ("kind", "group"),
    [
        *((kind, 256) for kind in ("q2_k", "q3_k", "q5_k", "q6_k", "iq4_xs")),
        *(("int8", None), ("q5_0", 32), ("q8_0", 32), ("uint4", 128), ("sint4", 8), ("uint2", 32)),
    ],
)
def test_one_row_times_a_packed_matrix(kind, group):
    rng = np.random.default_rng(0)
    matrix = jax.tree.map(
        lambda part: (rng.integers(0, 256, part.shape) / (1 if part.dtype.itemsize == 1 else 999)).astype(part.dtype),
        layout((115, 2560), Format(kind, group), np.float32),
    )
    row = normal(1, 2560)
    assert cpu_products.supports_quantized(*jax.device_put((row, matrix)))
    assert relative_error(jax.jit(project)(row, matrix), row @ np.asarray(jax.jit(dense)(matrix), np.float64).T) < 1e-5


@pytest.mark.optimized
@pytest.mark.parametrize("count", [1, 8, 16])
def test_a_loop_does_not_hold_all_its_matrices_widened(count):
    def loop(matrices, x, steps):
        return jax.lax.fori_loop(0, steps, lambda _, x: functools.reduce(project, matrices, x), x)

    compiled = jax.jit(loop).lower([layout((512, 512), INT4, np.float32)] * 6, normal(count, 512), 2).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 3 * 512 * 512 * 4


@pytest.mark.optimized
@pytest.mark.parametrize("format", [INT8, INT4])
def test_a_token_through_large_quantised_experts(format):
    banks = [quantize(normal(3, rows, 512) / 20, format, np.float32) for rows in (1024, 512)]
    routed = normal(1, 512), np.array([[2, 0]], np.int32), normal(1, 2)
    assert_close(jax.jit(apply_by_tiles)(*routed, *banks), jax.jit(apply_per_token)(*routed, *map(dense, banks)))
