"""Offloaded experts against the resident model."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import numpy as np
import pytest

import zoo
from tests.support.compare import assert_close
from tests.support.fp8 import raw_tensors
from tests.support.tiny import DENSE, token_ids, write_checkpoint
from zoo.engine import runner
from zoo.layers.router import Routing
from zoo.memory.offload import cached, on_disk, pinned
from zoo.models.offloaded import offloaded_experts

IDS = token_ids(1, 13)
SMALL_CACHE = {"disk_experts": True, "expert_cache_size": 4}


def reply_of(model, prompt=IDS[0]):
    reply = model.generate(prompt, max_new_tokens=9, temperature=0.8, seed=1, ignore_eos=True, logprobs=True)
    return reply.token_ids, np.array(reply.logprobs)


def assert_same_reply(found, expected):
    assert found[0] == expected[0]
    assert_close(found[1], expected[1])


@pytest.mark.parametrize(
    "options",
    [
        {"cpu_expert_layers": 2},
        SMALL_CACHE,
        SMALL_CACHE | {"pin_experts": True},
        SMALL_CACHE | {"cpu_expert_layers": 1, "disk_expert_read_threads": 3},
    ],
    ids=str,
)
def test_results_and_saving_equal_the_resident_model(hybrid, hybrid_folder, tmp_path, options):
    model = zoo.load(hybrid_folder, **options)
    assert list(offloaded_experts(model.params["decoder"])) == ([0, 1, 2] if "disk_experts" in options else [0, 1])
    assert_close(model.logits(IDS), hybrid.logits(IDS))
    assert_same_reply(reply_of(model), reply_of(hybrid))
    model.save(tmp_path)
    assert raw_tensors(tmp_path) == raw_tensors(hybrid_folder)
    assert repr(model) == repr(hybrid)


def test_quantised_experts_from_every_source(hybrid_folder, tmp_path):
    resident = zoo.load(hybrid_folder, quantize="int4")
    expected = resident.logits(IDS)
    in_memory = zoo.load(hybrid_folder, quantize="int4", pin_experts=True, **SMALL_CACHE)
    in_memory.save(tmp_path / "int4")
    assert jax.tree.all(jax.tree.map(np.array_equal, zoo.load(tmp_path / "int4").params, resident.params))
    on_each_miss = zoo.load(hybrid_folder, quantize="int4", **SMALL_CACHE)
    stored = zoo.load(tmp_path / "int4", cpu_expert_layers=1, **SMALL_CACHE)
    shutil.rmtree(tmp_path / "int4")
    for model in (in_memory, on_each_miss, stored):
        assert_close(model.logits(IDS), expected)


def test_steps_and_sessions(hybrid, hybrid_folder):
    model = zoo.load(hybrid_folder, **SMALL_CACHE)
    expected = hybrid.logits(IDS)[0, -1]
    _, cache = model.prefill(model.params, model.init_cache(1, 256), IDS[:, :-1])
    for donate in (False, True):
        assert_close(model.decode_step(model.params, cache, IDS[:, -1], donate=donate)[0][0], expected)

    session, embeddings = model.create_decode_session(capacity=256), model.token_embedding(model.params, IDS[0])
    session.prefill_embeddings(embeddings[:-1])
    assert_close(model.lm_head(model.params, session.run_embedding_step(embeddings[-1])), expected)
    session.reset()
    assert model.expert_cache_counts().hit_rate > 0
    session.reset(invalidate_experts=True)
    assert model.expert_cache_counts() == cached.CacheCounts(*[{0: 0, 1: 0, 2: 0}] * 2)
    with pytest.raises(zoo.InputError, match="cannot run inside jit"):
        jax.jit(model.logits_fn)(model.params, IDS)


@pytest.mark.parametrize("pin", [False, True])
def test_the_least_recently_used_expert_leaves(hybrid_folder, pin):
    model = zoo.load(hybrid_folder, pin_experts=pin, **SMALL_CACHE)
    experts = offloaded_experts(model.params["decoder"])[1]

    def misses(*ids):
        before = experts.misses
        experts(np.ones((1, 1, 40), np.float32), Routing(np.array([[ids]], np.int32), np.ones((1, 1, 3), np.float32)))
        return experts.misses - before

    # 0 is the oldest in the third step, but is needed there, so 3 takes the free slot and 4 that of 1.
    assert [misses(0, 1, 2), misses(2, 1, 0), misses(0, 3, 4), misses(0, 2, 4), misses(1, 2, 4)] == [3, 0, 2, 0, 1]
    assert [misses(0, 1, 2), misses(3, 1, 2)] == [0, 1]
    counts = model.expert_cache_counts()
    assert (counts.hits[1], counts.misses[1], counts.hit_rate) == (14, 7, 14 / 21)
    model.clear_expert_cache()
    assert model.expert_cache_counts() == cached.CacheCounts(*[{0: 0, 1: 0, 2: 0}] * 2)
    assert [misses(3, 1, 2), misses(3, 1, 2)] == [3, 0]


def test_padding_asks_for_no_expert(hybrid_folder):
    model = zoo.load(hybrid_folder, **SMALL_CACHE)
    model.logits(IDS[:, :1])
    assert model.expert_cache_counts().misses == {0: 3, 1: 3, 2: 3}


def test_the_device_counts_as_the_host_does(hybrid_folder):
    models = [zoo.load(hybrid_folder, pin_experts=pin, **SMALL_CACHE) for pin in (False, True)]
    assert_same_reply(*map(reply_of, models))
    assert models[0].expert_cache_counts() == models[1].expert_cache_counts()
    assert 0 < models[1].expert_cache_counts().hit_rate < 1


@pytest.mark.parametrize(("module", "writer"), [(on_disk, "_write"), (pinned, "_serve")])
def test_threads_and_interruptions(hybrid, hybrid_folder, monkeypatch, module, writer):
    model = zoo.load(hybrid_folder, pin_experts=module is pinned, **SMALL_CACHE)
    prompts, write = list(token_ids(3, 13, seed=5)), getattr(module, writer)

    def interrupted(*arguments):
        write(*arguments)
        raise KeyboardInterrupt

    reply_of(model)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(module, writer, interrupted)
        reply_of(model)
    with ThreadPoolExecutor(3) as threads:
        for prompt, found in zip(prompts, threads.map(lambda prompt: reply_of(model, prompt), prompts), strict=True):
            assert_same_reply(found, reply_of(hybrid, prompt))


def test_an_interruption_while_compiling_keeps_the_caches(hybrid_folder, monkeypatch):
    model = zoo.load(hybrid_folder, pin_experts=True, **SMALL_CACHE)
    monkeypatch.setattr(runner, "_burst_with_caches", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        reply_of(model)
    assert all(model.expert_cache_counts().misses.values())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"disk_experts": True, "expert_cache_size": 2}, r"expert_cache_size must be .* from 3 to 7 \(from top-k"),
        ({"disk_experts": True, "expert_cache_size": 8}, "from 3 to 7"),
        ({"disk_experts": True, "disk_expert_read_threads": 0}, "from 1 to 64"),
        ({"pin_experts": True}, "pin_experts applies only with disk_experts"),
        ({"cpu_expert_layers": 4}, "from 0 to 3"),
        ({"cpu_expert_layers": True}, "whole number"),
        ({"only": "vision", "disk_experts": True}, "disk_experts applies to the decoder"),
    ],
)
def test_bad_options(hybrid_folder, options, message):
    with pytest.raises(zoo.InputError, match=message):
        zoo.load(hybrid_folder, **options)


def test_a_model_without_experts(tmp_path):
    with pytest.raises(zoo.InputError, match="this model has none"):
        zoo.load(write_checkpoint(DENSE, tmp_path), disk_experts=True)
