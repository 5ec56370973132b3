"""Forms of layers that only an accelerator chooses, run here by force."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.compare import assert_close, relative_error
from zoo.configs.decoder import Gating, GroupedRouting, LatentAttentionConfig, MoeConfig, NormConfig
from zoo.configs.rope import RopeConfig
from zoo.layers import attend, experts, router
from zoo.layers.kernels import cudnn_attention, dispatch
from zoo.layers.mixers import delta_rule, short_conv
from zoo.layers.mixers.latent_attention import LatentAttention
from zoo.layers.rope import text_rotation
from zoo.layers.span import Span
from zoo.layers.weights import bind, nest, shape_of, weights_of


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def test_latent_attention_pads_its_values_for_the_fused_kernel(monkeypatch):
    arguments = LatentAttentionConfig(3, 22, 16, 8, 14), 20, NormConfig()
    described = weights_of(LatentAttention(*arguments))
    params = nest({path: 0.3 * normal(*shape_of(weight)) for path, weight in described.items()})

    def run():
        rotation = text_rotation(RopeConfig(8), jnp.broadcast_to(jnp.arange(72), (3, 1, 72)))
        span = Span(jnp.array([0]), jnp.array([72]), rotation)
        return bind(LatentAttention, *arguments, params=jax.tree.map(jnp.asarray, params))(
            normal(1, 72, 20), span, None
        )[0]

    widths = []

    def kernel(queries, keys, values, key_counts, visible, scale):
        widths.append(values.shape[-1])
        return jax.nn.dot_product_attention(queries, keys, values, mask=visible[:, None], scale=scale)

    expected = jax.jit(lambda: run())()
    monkeypatch.setattr(cudnn_attention, "kernel_generation", lambda dtype: 9)
    monkeypatch.setattr(cudnn_attention, "attend", kernel)
    assert_close(jax.jit(lambda: run())(), expected)
    assert set(widths) == {24}


def test_grouped_routing_by_rank(monkeypatch):
    config = MoeConfig(15, 4, 8, grouped=GroupedRouting(5, 2, 2.5))
    scores, bias = 1 / (1 + np.exp(normal(40, 15))), normal(15, seed=1) - 1
    expected = jax.jit(lambda: router.route_in_groups(config, scores, bias))()
    monkeypatch.setattr(router, "top_k", router.top_k_by_rank)
    assert_close(jax.jit(lambda: router.route_in_groups(config, scores, bias))(), expected)


def test_the_limit_applies_per_token_as_in_tiles():
    ids = np.random.default_rng(0).integers(0, 5, (9, 2), dtype=np.int32)
    arrays = normal(9, 12), ids, normal(9, 2), normal(5, 14, 12, seed=1), normal(5, 12, 7, seed=2)
    per_token, by_tiles = (jax.jit(f, static_argnums=5) for f in (experts.apply_per_token, experts.apply_by_tiles))
    assert_close(per_token(*arrays, Gating(limit=0.7)), by_tiles(*arrays, Gating(limit=0.7)))
    assert relative_error(per_token(*arrays, Gating()), by_tiles(*arrays, Gating(limit=0.7))) > 0.1


def test_the_limit_reaches_the_hopper_kernel(monkeypatch):
    monkeypatch.setattr(dispatch, "cuda_generation", lambda: 9)
    x, gate_up, down = (jnp.zeros(shape, jnp.bfloat16) for shape in ((64, 128), (4, 256, 128), (4, 128, 128)))
    arrays = x, np.zeros((64, 2), np.int32), normal(64, 2), gate_up, down
    traced = jax.jit(lambda *arrays: experts.apply_by_tiles(*arrays, Gating("gelu_tanh", 4.25))).trace(*arrays)
    assert "4.25" in str(traced.jaxpr)
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("skew", [0, 9], ids=["even", "overflowing"])
def test_experts_in_place_equal_those_per_token(monkeypatch, skew):
    ids = np.argsort(normal(120, 17) + skew * normal(17, seed=3), axis=1)[:, :2].astype(np.int32)
    assert (np.bincount(ids.ravel())[:16].max() > 96) == bool(skew)
    # The last id is past the end of the bank.
    arrays = (
        normal(120, 12),
        ids,
        normal(120, 2),
        normal(16, 14, 12, seed=1),
        normal(16, 12, 7, seed=2),
        Gating(limit=0.7),
    )
    monkeypatch.setattr(experts, "_SPILLED_TILES", 5)
    assert_close(*(jax.jit(f, static_argnums=5)(*arrays) for f in (experts.apply_in_place, experts.apply_per_token)))
    narrow = [jnp.asarray(x, jnp.bfloat16) if index in (0, 3, 4) else x for index, x in enumerate(arrays)]
    found, expected = (jax.jit(f, static_argnums=5)(*narrow) for f in (experts.apply_in_place, experts.apply_by_tiles))
    assert_close(found, expected, 1e-2)


@pytest.mark.parametrize("channels", [(), (6,)], ids=["a decay for each head", "for each channel"])
def test_the_delta_rule_with_one_product_a_step(monkeypatch, channels):
    keys = normal(2, 330, 3, 6) + 2
    keys /= np.linalg.norm(keys, axis=-1, keepdims=True)
    decay, beta = -np.exp(normal(2, 330, 3, *channels, seed=1) - 4), 1 / (1 + np.exp(normal(2, 330, 3, seed=2)))
    arrays = normal(2, 330, 3, 6, seed=3), keys, normal(2, 330, 3, 5, seed=4), decay, beta, normal(2, 3, 6, 5, seed=5)

    def results(rule):
        outputs, backward = jax.vjp(rule, *arrays)
        return outputs, backward(outputs)

    monkeypatch.setattr(delta_rule, "cuda_generation", lambda: 8)
    rules = delta_rule.chunked_delta_rule, delta_rule.recurrent_delta_rule
    assert_close(*(jax.jit(results, static_argnums=0)(rule) for rule in rules))


@pytest.mark.parametrize("spread", [1, 0], ids=["many keys", "one key"])
def test_inverting_in_float16_costs_less_than_the_rounding_to_bfloat16_after_it(monkeypatch, spread):
    keys = spread * normal(64, 32) + 1
    keys /= np.linalg.norm(keys, axis=-1, keepdims=True)
    overlap = 0.99 * keys @ keys.T
    monkeypatch.setattr(delta_rule, "cuda_generation", lambda: 7)
    found = jax.jit(lambda: delta_rule._invert_unit_lower(overlap, jax.lax.Precision.DEFAULT))()
    expected = np.linalg.inv(np.eye(64) + np.tril(overlap, -1))
    assert 0 < relative_error(found, expected) < relative_error(expected.astype(jnp.bfloat16), expected)


def test_a_long_prompt_goes_through_its_keys_in_blocks(monkeypatch):
    arrays = normal(2, 70, 4, 8), normal(2, 120, 2, 8, seed=1), normal(2, 120, 2, 8, seed=2), [70, 101], [0, 40]

    def run():
        return attend.plain_attend(*map(jnp.asarray, arrays), window=None, scale=0.3)

    monkeypatch.setattr(attend, "on_cpu", lambda: False)
    monkeypatch.setattr(attend, "_GPU_KEYS", 32)
    whole = jax.jit(lambda: run()).lower()
    monkeypatch.setattr(attend, "cuda_generation", lambda: 7)
    in_blocks = jax.jit(lambda: run()).lower()
    assert "while" in in_blocks.as_text() and "while" not in whole.as_text()
    assert_close(in_blocks.compile()(), whole.compile()())


@pytest.mark.parametrize("length", [1, 2, 7])
def test_a_convolutions_inputs_by_padding(monkeypatch, length):
    arrays = jnp.asarray(normal(2, length, 5)), jnp.asarray(normal(2, 3, 5, seed=1))
    expected = short_conv._shifts(*arrays)
    monkeypatch.setattr(short_conv, "cuda_generation", lambda: 7)
    np.testing.assert_array_equal(short_conv._shifts(*arrays), expected)
