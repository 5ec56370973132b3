"""The Hopper kernels lower for CUDA with this JAX, under each of its transforms. That needs no card."""

import functools

import jax
import jax.numpy as jnp
import pytest

from tests.gpu.operands import Hopper, lowered_for_hopper, random_params
from zoo.configs.decoder import (
    AttentionConfig,
    BlockConfig,
    DeltaNetConfig,
    MlpConfig,
    MoeConfig,
    NormConfig,
)
from zoo.configs.quantization import INT8
from zoo.layers.attend import attend
from zoo.layers.block import Block
from zoo.layers.experts import apply_experts
from zoo.layers.kernels import dispatch
from zoo.layers.kernels.threads import call
from zoo.layers.mixers.delta_rule import delta_rule
from zoo.layers.quantized import quantize
from zoo.layers.rope import Rotation
from zoo.layers.router import Routing
from zoo.layers.span import Span
from zoo.layers.weights import bind
from zoo.models.programs import ONE_GRAPH

WIDTH, MOE = 512, MoeConfig(experts=4, top_k=2, width=128, shared=MlpConfig(128))
MIXERS = DeltaNetConfig(2, 2, 128, 128), AttentionConfig(2, 1, 64)


def two_layers(x):
    starts, turns = jnp.zeros(1, jnp.int32), jnp.ones((1, x.shape[1], 8), jnp.float32)
    for mixer in MIXERS:
        setting = BlockConfig(mixer, MOE), WIDTH, NormConfig(1e-6)
        block = bind(Block, *setting, params=random_params(Block(*setting)))
        x = block(x, Span(starts, starts + x.shape[1], Rotation(turns, turns)), None)[0]
    return jnp.sum(x.astype(jnp.float32))


TRANSFORMS = {
    "vmap": lambda x: jax.vmap(two_layers)(jnp.stack([x, x])),
    "forward mode": lambda x: jax.jvp(two_layers, (x,), (x,)),
    "gradient": jax.value_and_grad(two_layers),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("length", [1, 64])
def test_kernels_lower_under(transform, length):
    text = lowered_for_hopper(TRANSFORMS[transform], jnp.zeros((1, length, WIDTH), jnp.bfloat16))
    # Under vmap, a single step takes the plain versions.
    assert (call.TARGET in text) == (transform != "vmap" or length > 1)
    assert ("mosaic_gpu" in text) == (length > 1)


@pytest.mark.parametrize("length", [1, 64])
def test_kernels_can_be_exported(length):
    with dispatch.tracing_for(Hopper("lowering")):
        exported = jax.export.export(jax.jit(two_layers), platforms=["cuda"])(jnp.zeros((1, length, WIDTH), "bfloat16"))
    assert "mosaic_gpu" in exported.mlir_module()


def test_kernels_lower_in_64_bit_mode_and_can_be_switched_off():
    x = jnp.zeros((1, 64, WIDTH), jnp.bfloat16)
    with jax.enable_x64(True):
        assert "mosaic_gpu" in lowered_for_hopper(two_layers, x)
    with dispatch.use_kernels(False):
        text = lowered_for_hopper(two_layers, x)
    assert "mosaic_gpu" not in text and call.TARGET not in text


def test_the_kernels_for_lings_layers_lower():
    heads, state, counts = jnp.zeros((1, 64, 2, 128), jnp.bfloat16), jnp.zeros((1, 2, 128, 128)), jnp.zeros(1, int)
    operands = heads, heads, heads, jnp.zeros(heads.shape), jnp.zeros(heads.shape[:3]), state
    assert "mosaic_gpu" in lowered_for_hopper(delta_rule, *operands)
    keys = jnp.zeros((1, 64, 2, 192), jnp.bfloat16)
    assert "mosaic_gpu" in lowered_for_hopper(attend, keys, keys, heads, counts, counts)


def test_one_quantised_bank_beside_a_plain_one():
    routing, bank = Routing(jnp.zeros((200, 2), jnp.int32), jnp.ones((200, 2))), jnp.ones((4, 256, 128), jnp.bfloat16)
    operands = bank[0, :200], routing, quantize(bank, INT8, jnp.bfloat16), bank[:, :128]
    assert "thin_products" in lowered_for_hopper(apply_experts, *operands)


def test_only_a_backward_pass_widens_a_whole_layers_banks_and_never_a_caches():
    routing, bank = Routing(jnp.zeros((200, 2), jnp.int32), jnp.ones((200, 2))), jnp.ones((4, 256, 128), jnp.bfloat16)
    operands = bank[0, :200], routing, *(quantize(one, INT8, jnp.bfloat16) for one in (bank, bank[:, :128]))

    def total(*operands, among=4):
        return apply_experts(*operands, among=among).sum()

    forwards = lowered_for_hopper(total, *operands)
    assert "quantized_tiles" in forwards and "widen_matrix" not in forwards
    assert "widen_matrix" in lowered_for_hopper(jax.grad(total), *operands)
    assert "widen_matrix" not in lowered_for_hopper(jax.grad(functools.partial(total, among=None)), *operands)


def test_frozen_experts_have_their_own_backward_pass_whatever_the_type_of_their_weights():
    ids, bank = jnp.zeros((200, 2), jnp.int32), jnp.ones((4, 256, 128), jnp.bfloat16)

    def total(x, weights):
        return apply_experts(x, Routing(ids, weights), bank, bank[:, :128]).sum()

    text = lowered_for_hopper(jax.grad(total, (0, 1)), bank[0, :200], jnp.ones((200, 2), jnp.bfloat16))
    assert "mosaic_gpu" in text and "dot_general" not in text


def test_this_xla_knows_the_decode_loops_options():
    assert jax.jit(jnp.negative, compiler_options=ONE_GRAPH)(1) == -1
    with pytest.raises(jax.errors.JaxRuntimeError):
        jax.jit(jnp.negative, compiler_options={"xla_gpu_enable_command_buffer": "UNKNOWN"})(1)
