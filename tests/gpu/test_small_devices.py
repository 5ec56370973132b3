"""Quantised weights and offloaded experts, where the device and the host are really apart."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import zoo
from tests.gpu.test_kernels import ROUNDING, expert_operands, normal
from tests.support.compare import assert_close
from tests.support.tiny import HYBRID, token_ids
from zoo.configs.quantization import INT4, INT8, Format
from zoo.layers.experts import apply_by_tiles, apply_per_token
from zoo.layers.quantized import Quantized, dense, quantize

pytestmark = pytest.mark.gpu

SETTINGS = {"max_new_tokens": 12, "temperature": 1.0, "seed": 0, "ignore_eos": True, "logprobs": True}


@pytest.mark.parametrize("format", [INT8, INT4, Format("fp8", 128)], ids=lambda format: format.kind)
def test_quantised_experts(format):
    def held(bank):
        if format.kind != "fp8":
            return quantize(bank, format, bank.dtype)
        scales = 1 + normal(7, *bank.shape[:2], bank.shape[2] // 128, scale=0.2, dtype=jnp.float32)
        return Quantized(bank.astype(jnp.float8_e4m3fn), scales, format, bank.shape[2], bank.dtype)

    x, ids, weights, *banks = expert_operands(37, 20)
    banks = [held(bank) for bank in banks]
    wide = [jax.jit(dense, static_argnums=1)(bank, jnp.float32) for bank in banks]
    expected = jax.jit(apply_per_token)(x.astype(jnp.float32), ids, weights, *wide)
    for apply in (apply_per_token, apply_by_tiles):
        assert_close(jax.jit(apply)(x, ids, weights, *banks), expected, ROUNDING)


def test_cached_experts_with_the_kernels(tmp_path):
    experts = dataclasses.replace(HYBRID.decoder.blocks[1].feed_forward, width=128)
    block = dataclasses.replace(HYBRID.decoder.blocks[1], feed_forward=experts)
    config = dataclasses.replace(HYBRID.decoder, width=256, blocks=(block,))
    config = dataclasses.replace(HYBRID, decoder=config, vision=None, media_tokens=None)
    resident, ids = zoo.random(config, dtype="bfloat16", quantize="int4"), token_ids(1, 13)
    resident.save(tmp_path)
    on_disk, pinned = (
        zoo.load(tmp_path, dtype="bfloat16", disk_experts=True, expert_cache_size=4, pin_experts=pin)
        for pin in (False, True)
    )
    assert_close(pinned.logits(ids), resident.logits(ids), ROUNDING)
    found, expected = (model.generate(ids, **SETTINGS) for model in (pinned, on_disk))
    assert found.token_ids == expected.token_ids
    assert_close(np.array(found.logprobs), np.array(expected.logprobs), ROUNDING)


def test_offloaded_experts_equal_resident_ones(tmp_path):
    config = dataclasses.replace(HYBRID.decoder, blocks=HYBRID.decoder.blocks[1:2] * 2)
    resident = zoo.random(dataclasses.replace(HYBRID, decoder=config), dtype="float32", quantize="int4")
    resident.save(tmp_path)
    ids = token_ids(1, 13)
    expected = resident.generate(ids, **SETTINGS)
    for options in ({"cpu_expert_layers": 1}, {"pin_experts": True}):
        model = zoo.load(tmp_path, dtype="float32", disk_experts=True, expert_cache_size=4, **options)
        assert_close(np.asarray(model.logits(ids)), resident.logits(ids))
        reply = model.generate(ids, **SETTINGS)
        assert reply.token_ids == expected.token_ids
        assert_close(np.array(reply.logprobs), np.array(expected.logprobs))
        first = model.params["decoder"]["blocks"][0]["feed_forward"]["experts"]
        if "pin_experts" in options:
            assert first.server.words.sharding.memory_kind == "pinned_host"
            bank = resident.params["decoder"]["blocks"][0]["feed_forward"]["experts"]["down"]
            np.testing.assert_array_equal(first.bank("down").values, bank.values)
        else:
            assert {device.platform for leaf in jax.tree.leaves(first.layout) for device in leaf.devices()} == {"cpu"}
