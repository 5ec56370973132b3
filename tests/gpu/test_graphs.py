"""The decode loop as a CUDA graph. Only calls after the first use the graph, which is patched as buffers move."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import zoo
from tests.gpu.operands import ROUNDING
from tests.support.compare import assert_close
from zoo.configs.presets import PRESETS
from zoo.engine import batch, loop
from zoo.engine.drafts import Drafting
from zoo.models.programs import ONE_GRAPH
from zoo.steps.tokens import decode_step

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def model():
    config = PRESETS["qwen3.5-0.8b"]
    decoder = dataclasses.replace(config.decoder, blocks=config.decoder.blocks[:4])
    return zoo.random(dataclasses.replace(config, decoder=decoder, vision=None), dtype="bfloat16")


@pytest.mark.parametrize(("rows", "speculate"), [(1, False), (32, False), (1, "ngram"), (2, "ngram"), (1, "mtp")])
def test_later_calls_repeat_the_first_exactly(model, rows, speculate, monkeypatch):
    monkeypatch.setattr(batch, "drafting_for", lambda config, rows, by_head: Drafting(3, 0.0, by_head))
    monkeypatch.setattr(loop, "look_up", lambda history, depth: history.lengths[:, None] * 97 + jnp.arange(depth))
    prompts, rng, ballast, found = [[10 + row] * 32 for row in range(rows)], np.random.default_rng(0), [], []
    for _ in range(4):
        for sampling in ({"temperature": 0}, {"temperature": 1, "top_k": 20}, {"temperature": 1, "top_p": 0.9}):
            options = {"max_new_tokens": 40, "ignore_eos": True, "seed": 0, "logprobs": 1, "speculate": speculate}
            replies = model.generate_batch(prompts, **options, **sampling)
            assert bool(replies[0].drafted_tokens) == bool(speculate)
            found.append([(reply.token_ids, reply.logprobs) for reply in replies])
            fresh = [jax.device_put(np.full(2**bits, np.nan, np.float32)) for bits in rng.integers(6, 22, 25)]
            ballast = ballast[::2] + fresh
    assert found == found[:3] * 4


@pytest.mark.parametrize("rows", [1, 4])
def test_kernels_that_start_early_change_no_bit(rows):
    config = PRESETS["qwen3.5-35b-a3b"]
    decoder = dataclasses.replace(config.decoder, blocks=config.decoder.blocks[2:4], vocab_size=4096)
    model = zoo.random(dataclasses.replace(config, decoder=decoder, vision=None, media_tokens=None), dtype="bfloat16")

    def steps(params, cache):
        def step(cache, token_ids):
            logits, cache = decode_step(model.config, params, cache, token_ids)
            return cache, logits

        return jax.lax.scan(step, cache, jnp.arange(500 * rows).reshape(-1, rows))[1]

    # Tuning could order a sum differently in the two programs.
    options = [ONE_GRAPH | {"xla_gpu_autotune_level": 0, "xla_gpu_enable_pdl": early} for early in (False, True)]
    in_turn, overlapping = (jax.jit(steps, compiler_options=one) for one in options)
    expected = in_turn(model.params, model.init_cache(rows, 512))
    assert jnp.isfinite(expected).all()
    for _ in range(4):
        np.testing.assert_array_equal(overlapping(model.params, model.init_cache(rows, 512)), expected)


def test_an_exported_step_gives_the_same_logits(model):
    @jax.jit
    def two_steps(params, cache, token_ids):
        return decode_step(model.config, params, decode_step(model.config, params, cache, token_ids)[1], token_ids)[0]

    operands = model.params, model.init_cache(2, 512), jnp.array([11, 12])
    assert_close(jax.export.export(two_steps)(*operands).call(*operands), two_steps(*operands), ROUNDING)
