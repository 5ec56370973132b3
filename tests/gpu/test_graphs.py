"""The decode loop as a CUDA graph. Only calls after the first use the graph, which is patched as buffers move."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import zoo
from zoo.configs.presets import PRESETS
from zoo.engine import batch, loop
from zoo.engine.drafts import Drafting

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
