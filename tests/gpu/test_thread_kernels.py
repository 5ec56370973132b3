"""The decoding kernels, through their layers' entry points, against the plain versions in float32.

Without a Hopper card these tests still run: each kernel is lowered for CUDA, and its source is run by an emulator.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import zoo
from tests.gpu.operands import ROUNDING, Hopper, lowered_for_hopper, normal, random_params, widened
from tests.support import threads
from tests.support.compare import assert_close
from zoo.configs.decoder import DeltaNetConfig, Gating, MlpConfig, MoeConfig, NormConfig
from zoo.configs.quantization import INT4, INT8, Format
from zoo.layers.attend import attend
from zoo.layers.experts import NO_EXPERT, apply_experts
from zoo.layers.fitted import mixed_format
from zoo.layers.kernels.dispatch import cuda_generation, tracing_for
from zoo.layers.kernels.threads import call
from zoo.layers.linear import project, widened_for
from zoo.layers.mixers.delta_net import GatedDeltaNet, RecurrentState
from zoo.layers.mlp import GatedMlp
from zoo.layers.moe import MixtureOfExperts
from zoo.layers.norms import RmsNorm
from zoo.layers.quantized import Quantized, dense, layout, quantize
from zoo.layers.router import Router, Routing
from zoo.layers.span import Span
from zoo.layers.taps import Tap
from zoo.layers.weights import bind, leaves_of, nest


@pytest.fixture(autouse=True)
def require_gpu():
    """Takes the place of the folder's."""


@pytest.fixture
def run(monkeypatch):
    """Runs a function, having made sure that the named kernel is in it and that the switch takes the kernels out."""

    def checked(kernel, function, *operands):
        assert kernel in lowered_for_hopper(function, *operands)
        with zoo.use_kernels(False):
            assert call.TARGET not in (plain := lowered_for_hopper(function, *operands)) and "@mosaic" not in plain
        if cuda_generation() == 9:
            return jax.jit(function)(*operands)
        with monkeypatch.context() as patch, tracing_for(Hopper("emulation")):
            patch.setattr(call, "run", threads.run)
            return jax.block_until_ready(jax.jit(function)(*operands))

    return checked


def matrix_in(kind, seed, *shape):
    if kind == "float16":
        return normal(seed, *shape, scale=shape[-1] ** -0.5, dtype=jnp.float16)
    if kind == "fp8":
        scales = jnp.abs(normal(seed + 1, *shape[:-1], -(-shape[-1] // 128), scale=1e-3, dtype=jnp.float32))
        values = normal(seed, *shape, scale=40, dtype=jnp.float8_e4m3fn)
        return Quantized(values, scales, Format("fp8", 128), shape[-1], jnp.dtype(jnp.bfloat16))
    if isinstance(kind, Format):
        return random_packed(kind, seed, shape)
    matrix = normal(seed, *shape, scale=shape[-1] ** -0.5)
    return matrix if kind == "bfloat16" else quantize(matrix, {"int8": INT8, "int4": INT4}[kind], jnp.bfloat16)


def random_packed(format, seed, shape):
    empty = layout(shape, format, jnp.bfloat16)
    values = jnp.asarray(np.random.default_rng(seed).integers(0, 256, empty.values.shape, np.uint8))
    scales = normal(seed + 1, *empty.scales.shape, scale=1e-4, dtype=empty.scales.dtype)
    return dataclasses.replace(empty, values=values, scales=scales)


def routing_among(favourites, tokens, k):
    rng = np.random.default_rng(0)
    ids = np.argsort(rng.random((tokens, favourites)), axis=1)[:, :k].astype(np.int32) + 1
    ids[::3, 0] = NO_EXPERT
    return Routing(jnp.asarray(ids), jnp.asarray(rng.random((tokens, k), np.float32)))


@pytest.mark.parametrize(
    ("kind", "tokens", "rows", "columns"),
    [
        ("bfloat16", 1, 37, 4096),
        ("bfloat16", 11, 1, 96),
        ("float16", 3, 16, 1184),
        ("int8", 37, 21, 576),
        ("int4", 2, 35, 1408),
        ("bfloat16", 1, 4250, 320),
        ("bfloat16", 1, 20, 1056),
        ("fp8", 9, 17, 320),
        (Format("q6_k", 256), 2, 32, 768),
        (Format("uint4", 128), 9, 19, 512),
    ],
)
def test_projection(run, kind, tokens, rows, columns):
    matrix = matrix_in(kind, 1, rows, columns)
    x = normal(0, tokens, columns, dtype=matrix.dtype)
    function = functools.partial(project, out_dtype=jnp.float32)
    # Only weights with a scale for each group are rounded on their way.
    tolerance = 1e-5 if kind in ("bfloat16", "float16", "int8") else ROUNDING
    assert_close(run("thin_products", function, x, matrix), function(*widened((x, matrix))), tolerance)


PACKED = {"q4_0": 32, "q5_1": 32, "q8_0": 32, "q2_k": 256, "q4_k": 256, "q5_k": 256, "q6_k": 256}
PACKED |= {"sint2": 64, "sint4": None, "uint4": 128, "uint8": 64}


@pytest.mark.parametrize(
    "kind", ["int8", "fp8", mixed_format((), False), *map(Format, PACKED, PACKED.values())], ids=str
)
def test_widening(run, kind):
    matrix = matrix_in(kind, 1, 2, 3, 1536)
    found = run("widen_matrix", widened_for, normal(0, 1), matrix).astype(jnp.float32)
    expected = jax.jit(dense, static_argnums=1)(matrix, jnp.float32)
    # Half a unit in bfloat16's last place, and a trace of the row's size for a sum that cancels.
    assert (jnp.abs(found - expected) <= 2**-8 * jnp.abs(expected) + 2**-14 * jnp.abs(expected).max()).all()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_int4_widens_exactly(run, dtype):
    matrix = quantize(normal(1, 5, 96, scale=0.02), INT4, dtype)
    np.testing.assert_array_equal(run("widen_matrix", widened_for, normal(0, 1, dtype=dtype), matrix), dense(matrix))


@pytest.mark.parametrize(
    ("kind", "tokens", "favourites", "gating"),
    [("bfloat16", 2, 5, Gating(limit=0.5)), ("bfloat16", 31, 3, Gating("gelu_tanh")), ("int4", 37, 3, Gating())],
)
def test_experts_with_empty_and_overfull_groups(run, kind, tokens, favourites, gating):
    banks = matrix_in(kind, 2, 7, 256, 128), matrix_in(kind, 4, 7, 128, 128)
    operands = normal(1, tokens, 128), routing_among(favourites, tokens, 3), *banks
    function = functools.partial(apply_experts, gating=gating)
    assert_close(run("thin_products", function, *operands), jax.jit(function)(*widened(operands)), ROUNDING)


@pytest.mark.parametrize(
    ("kind", "width", "inner", "gating"),
    [
        ("int4", 288, 160, Gating()),
        ("int8", 80, 48, Gating("gelu_tanh")),
        ("fp8", 128, 16, Gating(limit=0.5)),
        (Format("q4_k", 256), 256, 256, Gating()),
        (Format("uint4", 64), 256, 256, Gating()),
    ],
    ids=str,
)
def test_quantised_experts_by_tiles(run, kind, width, inner, gating):
    banks = matrix_in(kind, 2, 7, 2 * inner, width), matrix_in(kind, 4, 7, width, inner)
    operands = normal(1, 101, width), routing_among(4, 101, 3), *banks
    function = functools.partial(apply_experts, gating=gating)
    assert_close(run("quantized_tiles", function, *operands), jax.jit(function)(*widened(operands)), ROUNDING)


def test_gate_and_up_projections_are_one_kernel(run):
    config = MlpConfig(96, limit=0.7)

    def feed(params, x):
        return bind(GatedMlp, config, 64, params=params)(x)

    operands = random_params(GatedMlp(config, 64)), normal(9, 3, 1, 64)
    assert "logistic" not in lowered_for_hopper(feed, *operands)
    assert_close(run("thin_products", feed, *operands), jax.jit(feed)(*widened(operands)), ROUNDING)


def test_shared_and_routed_experts_in_different_formats(run):
    config = MoeConfig(experts=5, top_k=2, width=128, shared=MlpConfig(64, limit=0.7))
    formats = {"experts": INT4, "shared": INT8}
    params = nest(
        {
            path: quantize(leaf, formats[path[0]], jnp.bfloat16) if path[0] in formats else leaf
            for path, leaf in leaves_of(random_params(MixtureOfExperts(config, 128)))
        }
    )

    def feed(params, x, routing):
        return bind(MixtureOfExperts, config, 128, params=params)(x, routing)

    operands = params, normal(9, 2, 128), routing_among(4, 2, 2)
    assert lowered_for_hopper(feed, *operands).count(call.TARGET) == 2
    assert_close(run("thin_products", feed, *operands), jax.jit(feed)(*widened(operands)), ROUNDING)


@pytest.mark.parametrize(("experts", "k"), [(256, 8), (100, 3)])
def test_routing_with_ties_and_nan(run, experts, k):
    logits = np.random.default_rng(0).standard_normal((7, experts), np.float32)
    logits[1], logits[2], logits[3], logits[6] = np.round(logits[1]), -9 - np.abs(logits[2]), 0, np.nan

    def route(x, logits):
        params = {"weight": jnp.zeros((experts, 8), x.dtype)}
        router = bind(Router, MoeConfig(experts, k, 8), 8, params=params)
        return router(x, lambda name, value: logits if name == "router_logits" else value)

    ids, weights = run("choose_experts", route, normal(0, 7, 8), logits)
    expected = route(normal(0, 6, 8, dtype=jnp.float32), logits[:6])
    np.testing.assert_array_equal(ids[:6], expected.ids)
    assert_close(weights[:6], expected.weights)
    assert (ids[6] >= 0).all() and (ids[6] < experts).all() and np.isnan(weights[6]).all()


def test_delta_inputs(run):
    setting = DeltaNetConfig(2, 4, 128, 128), 24, NormConfig(1e-6)

    def heads(params, x, tail):
        seen = []

        class Spy(Tap):
            def recurrence(self, name, rule):
                return lambda *operands: (seen.extend(operands[:3]), (operands[2], operands[-1]))[1]

        span, state = Span(jnp.zeros(2, jnp.int32), jnp.array([37, 37]), None), RecurrentState(tail, jnp.zeros(()))
        bind(GatedDeltaNet, *setting, params=params)(x, span, state, Spy())
        return seen

    operands = random_params(GatedDeltaNet(*setting)), normal(0, 2, 37, 24), normal(1, 2, 3, setting[0].conv_channels)
    assert_close(run("delta_inputs", heads, *operands), jax.jit(heads)(*widened(operands)), ROUNDING)


# With many rows, a block serves all the value heads of a key head.
@pytest.mark.parametrize(
    ("key_heads", "value_heads", "length", "rows"), [(2, 2, 1, 3), (2, 4, 3, 3), (2, 6, 2, 23), (2, 4, 1, 34)]
)
def test_delta_step_leaves_a_padding_row_alone(run, key_heads, value_heads, length, rows):
    setting = DeltaNetConfig(key_heads, value_heads, 128, 128), 24, NormConfig(1e-6)
    params = random_params(GatedDeltaNet(*setting))
    params["step_bias"] = jnp.linspace(-9, 2, value_heads)
    memory = normal(2, rows, value_heads, 128, 128, scale=0.1, dtype=jnp.float32)
    state = RecurrentState(normal(1, rows, 3, setting[0].conv_channels), memory)

    def mix(params, x, state):
        span = Span(jnp.zeros(rows, jnp.int32), jnp.resize(jnp.array([length, 0, 1]), rows), None)
        mixed, state = bind(GatedDeltaNet, *setting, params=params)(x, span, state)
        return (mixed[0], mixed[2, 0]), state

    operands = params, normal(0, rows, length, 24), state
    found = run("delta_step", mix, *operands)
    assert_close(found, jax.jit(mix)(*widened(operands)), ROUNDING)
    for new, old in zip(found[1], state, strict=True):
        np.testing.assert_array_equal(new[1], old[1])


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "capacity", "window"),
    [
        (8, 1, 256, 384, None),
        (9, 3, 64, 100, None),
        (11, 1, 128, 700, 150),
        (34, 34, 64, 300, None),
        (4, 2, 512, 160, None),
    ],
)
def test_attention_step_reads_only_what_it_sees(run, heads, kv_heads, dim, capacity, window):
    counts = jnp.array([capacity - 27, 1, 0] if kv_heads < 34 else [capacity, 17])
    keys, values = (normal(seed, len(counts), capacity, kv_heads, dim) for seed in (1, 2))
    queries, function = normal(0, len(counts), 1, heads, dim, scale=2), functools.partial(attend, window=window)
    unfilled = (jnp.arange(capacity) >= counts[:, None])[..., None, None]
    spoiled = (jnp.where(unfilled, jnp.nan, part) for part in (keys, values))
    found = run("attention_step", function, queries, *spoiled, counts, counts - 1)
    assert_close(found[:2], jax.jit(function)(*widened((queries, keys, values)), counts, counts - 1)[:2], ROUNDING)
    assert np.isfinite(np.asarray(found, np.float32)).all()


@pytest.mark.parametrize("window", [None, 5])
def test_attention_step_takes_a_few_queries(run, window):
    operands = normal(0, 2, 3, 4, 64, scale=2), normal(1, 2, 40, 2, 64), normal(2, 2, 40, 2, 64)
    function = functools.partial(attend, key_counts=jnp.array([3, 33]), query_starts=jnp.array([0, 30]), window=window)
    assert_close(run("attention_step", function, *operands), jax.jit(function)(*widened(operands)), ROUNDING)


@pytest.mark.parametrize(("width", "zero_centered"), [(2048, True), (576, False)])
def test_norm(run, width, zero_centered):
    def normalize(params, x, addend):
        norm = bind(RmsNorm, width, NormConfig(1e-2, zero_centered), params=params)
        return norm(x), norm.of_sum(x, addend)

    operands = (
        {"weight": normal(0, width, dtype=jnp.float32)},
        *(normal(seed, 3, 1, width, scale=0.1) for seed in (1, 2)),
    )
    assert_close(run("thin_norm", normalize, *operands), jax.jit(normalize)(*widened(operands)), ROUNDING)


def test_derivatives_and_vmap_take_the_plain_version(run):
    def function(x, matrix):
        gradient = jax.grad(lambda x: jnp.sum(project(x, matrix, jnp.float32) ** 2))(x[0])
        second = jax.jvp(jax.grad(lambda x: jnp.sum(project(x, matrix, jnp.float32) ** 3)), (x[0],), (x[1],))[1]
        return gradient, second, jax.vmap(project, (0, None))(x, matrix)

    operands = normal(0, 3, 2, 64), matrix_in("int8", 1, 20, 64)
    assert_close(run("thin_products", function, *operands), jax.jit(function)(*widened(operands)), ROUNDING)
