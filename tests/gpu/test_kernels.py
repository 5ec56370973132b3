"""Each fast path in 16 bits against its plain version in float32, on the same operands."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import zoo
from tests.gpu.operands import ROUNDING, normal, widened
from tests.support.compare import assert_close
from zoo.configs.quantization import INT4
from zoo.layers.attend import attend
from zoo.layers.experts import apply_by_tiles, apply_experts, apply_per_token
from zoo.layers.kernels.dispatch import cuda_generation
from zoo.layers.kernels.threads import call
from zoo.layers.mixers.delta_rule import delta_rule, recurrent_delta_rule
from zoo.layers.norms import l2_normalize
from zoo.layers.quantized import quantize
from zoo.layers.router import Routing

pytestmark = pytest.mark.gpu


def run_kernel(function, marker, *arrays):
    """Runs `function`, having made sure that a kernel is part of it and that the switch takes the kernel out."""
    if marker == "mosaic" and cuda_generation() != 9:
        pytest.skip("needs Hopper")
    jitted = jax.jit(function)
    assert marker in jitted.lower(*arrays).as_text()
    with zoo.use_kernels(False):
        assert marker not in (plain := jitted.lower(*arrays).as_text()) and call.TARGET not in plain
    return jitted(*arrays)


def expert_operands(tokens, favourites, dtype=jnp.bfloat16, inner=384):
    rng = np.random.default_rng(0)
    ids = jnp.asarray(np.argsort(rng.random((tokens, favourites)), axis=1)[:, :3] + 2, jnp.int32)
    weights = jnp.asarray(rng.random((tokens, 3), np.float32))
    banks = (
        normal(2, 24, 2 * inner, 256, scale=1 / 16, dtype=dtype),
        normal(3, 24, 256, inner, scale=1 / 20, dtype=dtype),
    )
    return normal(1, tokens, 256, dtype=dtype), ids, weights, *banks


@pytest.mark.parametrize(
    ("tokens", "favourites", "dtype"),
    [(37, 20, jnp.bfloat16), (1001, 20, jnp.bfloat16), (1001, 3, jnp.bfloat16), (333, 9, jnp.float16)],
)
def test_experts_with_empty_and_overfull_groups(tokens, favourites, dtype):
    operands = expert_operands(tokens, favourites, dtype, inner=320)
    expected = jax.jit(apply_per_token)(*widened(operands))
    assert_close(run_kernel(apply_by_tiles, "mosaic", *operands), expected, ROUNDING)
    with zoo.use_kernels(False):
        assert_close(jax.jit(apply_by_tiles)(*operands), expected, ROUNDING)


def test_expert_gradients():
    def loss(apply, x, ids, weights, gate_up, down):
        return jnp.sum(apply(x, ids, weights, gate_up, down) ** 2)

    operands = expert_operands(100, 9)
    fast, plain = (jax.grad(functools.partial(loss, f), (0, 2, 3, 4)) for f in (apply_by_tiles, apply_per_token))
    assert_close(run_kernel(fast, "mosaic", *operands), jax.jit(plain)(*widened(operands)), 2 * ROUNDING)


@pytest.mark.parametrize(("inner", "quantized"), [(320, False), (256, True)])
def test_the_backward_pass_through_frozen_experts(inner, quantized):
    x, ids, weights, *banks = expert_operands(333, 9, inner=inner)
    banks = [quantize(bank, INT4, jnp.bfloat16) for bank in banks] if quantized else banks
    ids, d_sum = ids.at[5, 1].set(99), normal(7, *x.shape, dtype=jnp.float32)

    def gradients(x, weights, *banks):
        return jax.vjp(lambda x, w: apply_experts(x, Routing(ids, w), *banks, among=24), x, weights)[1](d_sum)

    found, expected = (
        run_kernel(gradients, "mosaic", x, weights, *banks),
        jax.jit(gradients)(*widened([x, weights, *banks])),
    )
    for one, wanted in zip(found, expected, strict=True):
        assert_close(one, wanted, ROUNDING)


def delta_operands(case, by_channel):
    batch, length, heads, key_heads = 2, 333, 4, 4 if by_channel else 2
    queries, keys = (l2_normalize(normal(seed, batch, length, key_heads, 128)).astype(jnp.bfloat16) for seed in (0, 1))
    log_decay = -jnp.exp(
        normal(3, batch, length, heads, *[128] * by_channel, scale=1 + by_channel, dtype=jnp.float32) - 4
    )
    beta = jax.nn.sigmoid(normal(4, batch, length, heads, dtype=jnp.float32))
    if case == "fast decay":
        log_decay = jnp.full_like(log_decay, -30)
    if case == "one key":
        keys, log_decay, beta = jnp.broadcast_to(keys[:, :1], keys.shape), 0 * log_decay, jnp.full_like(beta, 0.99)
    state = normal(5, batch, heads, 128, 128, scale=0.1, dtype=jnp.float32)
    return queries, keys, normal(2, batch, length, heads, 128), log_decay, beta, state


@pytest.mark.parametrize("case", ["ordinary", "fast decay", "packed"])
def test_the_delta_rules_backward_pass(case):
    operands = list(delta_operands(case, by_channel=False))
    if case == "packed":
        operands[3:5] = operands[3].at[:, 70].set(-1e4).at[:, 300:].set(0), operands[4].at[:, 300:].set(0)
    cotangents = normal(6, *operands[2].shape), normal(7, *operands[5].shape, dtype=jnp.float32)

    def gradients(rule, operands, cotangents):
        return jax.vjp(rule, *operands)[1](cotangents)

    found = run_kernel(functools.partial(gradients, delta_rule), "mosaic", operands, cotangents)
    expected = jax.jit(functools.partial(gradients, recurrent_delta_rule))(*widened([operands, cotangents]))
    if case == "fast decay":
        # Nothing of a state is left after a token, so these two are 0 but for rounding.
        assert all(jnp.abs(found[index]).max() < 1e-3 for index in (3, 5))
    for index in (0, 1, 2, 4) if case == "fast decay" else range(6):
        assert_close(found[index], expected[index], ROUNDING)


@pytest.mark.parametrize("case", ["ordinary", "fast decay", "one key"])
@pytest.mark.parametrize("by_channel", [False, True])
def test_delta_rule(case, by_channel):
    operands = delta_operands(case, by_channel)
    # With one key, 64 rounded updates of the state's own size nearly cancel, which multiplies the rounding by 8.
    tolerance = ROUNDING * (8 if case == "one key" else 1)
    assert_close(run_kernel(delta_rule, "mosaic", *operands), jax.jit(recurrent_delta_rule)(*operands), tolerance)


@pytest.mark.parametrize(
    ("kernel", "dim", "causal", "window"),
    [
        ("cudnn", 72, False, None),
        ("cudnn", 80, True, 50),
        ("mosaic", 64, True, None),
        ("mosaic", 128, True, 50),
        ("mosaic", 256, True, None),
        ("mosaic", (192, 128), True, None),
        ("mosaic", 512, True, None),
    ],
)
def test_attention(kernel, dim, causal, window):
    if cuda_generation() < 8:
        pytest.skip("cuDNN has no kernel for this card")
    dim, width = np.broadcast_to(dim, 2)
    operands = [normal(0, 2, 96, 6, dim), normal(1, 2, 256, 2, dim), normal(2, 2, 256, 2, width), jnp.array([96, 227])]
    operands += [jnp.array([0, 131])] if causal else []
    function = functools.partial(attend, window=window)
    assert_close(run_kernel(function, kernel, *operands), jax.jit(function)(*widened(operands)), ROUNDING)
