"""Drafts from the multi-token head. tests/parity has whether they are the right ones."""

import shutil

import jax
import numpy as np
import pytest

import zoo
from tests.support.compare import assert_close
from tests.support.engine import assert_same_reply
from tests.support.fp8 import write_fp8
from tests.support.stored import with_draft_head
from tests.support.tiny import HYBRID, picture, token_ids
from tests.support.tokenizer import IMAGE_PAD
from zoo.engine import room
from zoo.inputs.batch import Inputs
from zoo.steps.tokens import prefill

DRAWN = {"temperature": 1.0, "seed": 3, "ignore_eos": True, "logprobs": True, "max_new_tokens": 12}


@pytest.fixture(scope="module")
def folder(hybrid_folder, tmp_path_factory):
    return with_draft_head(hybrid_folder, tmp_path_factory.mktemp("head") / "model")


@pytest.fixture(scope="module")
def model(folder):
    return zoo.load(folder, dtype="float32")


def assert_drafted_and_same(model, prompt, **options):
    reply = model.generate(prompt, speculate="mtp", **DRAWN | options)
    assert_same_reply(reply, model.generate(prompt, **DRAWN | options))
    assert reply.drafted_tokens
    return reply


def test_replies_are_the_plain_ones_and_a_poor_head_is_soon_left_alone(model):
    assert_drafted_and_same(model, [IMAGE_PAD, 3, 4], images=[picture(64, 64)], repetition_penalty=1.3)
    assert assert_drafted_and_same(model, token_ids(9).tolist(), max_new_tokens=200).drafted_tokens <= 4 * 3
    assert_drafted_and_same(model, "Which?", choices=["the first one", "the second one"], ignore_eos=False)


@pytest.mark.slow
def test_rows_that_share_a_stem_and_outgrow_their_cache(model, monkeypatch):
    prompts = [token_ids(230).tolist() + token_ids(length, seed=length).tolist() for length in (18, 21, 24)]
    plain = model.generate_batch(prompts, **DRAWN)
    monkeypatch.setattr("zoo.engine.request.RESERVED_TOKENS", 2)
    monkeypatch.setattr(room, "_LONE_CAPACITY", 1)
    replies = model.generate_batch(prompts, speculate="mtp", **DRAWN)
    for reply, expected in zip(replies, plain, strict=True):
        assert_same_reply(reply, expected)
    assert all(reply.drafted_tokens for reply in replies) and any(reply.cached_tokens for reply in replies)


def test_chunks_and_padding_leave_the_same_state_in_the_head(model):
    runner, ids = model.engine(speculate="mtp").runner, token_ids(1, 20)
    padded = Inputs.from_token_ids(np.tile(np.pad(ids, ((0, 0), (17, 0))), (2, 1)), [np.arange(37) >= 17, [True] * 37])
    whole, pieces = (
        prefill(runner.config, runner.params, runner.empty_cache(batch, 64), inputs, chunk=chunk)[1].take_rows(0)
        for batch, inputs, chunk in ((1, Inputs.from_token_ids(ids), 32), (2, padded, 16))
    )
    jax.tree.map(assert_close, pieces.layers[-2:], whole.layers[-2:])
    assert np.asarray(whole.layers[-2].keys[0]).any(axis=(1, 2)).sum() == 19


def test_an_engine_a_chat_and_a_job_take_the_head_when_they_begin(model):
    engine = model.engine(speculate="mtp")
    assert engine.generate("Hi", **DRAWN).drafted_tokens
    assert not engine.generate("Hi", speculate=False, **DRAWN).drafted_tokens
    chats = model.chat(speculate="mtp", **DRAWN), model.chat(**DRAWN)
    for text in ("Hi", "And then?"):
        drafted, plain = (chat.send(text) for chat in chats)
        assert_same_reply(drafted, plain)
    assert drafted.drafted_tokens and drafted.cached_tokens == plain.cached_tokens > 0
    jobs = (model.generate_rows(["Hi"], max_new_tokens=9, speculate=way) for way in ("mtp", False))
    assert len({record["text"] for job in jobs for record in job}) == 1
    with pytest.raises(zoo.InputError, match="has to see whole prompts"):
        model.engine().submit("Hi", speculate="mtp")


@pytest.mark.slow
def test_random_quantised_and_pruned_models_draft(model, folder, tmp_path):
    fp8, _ = write_fp8(folder, tmp_path, r"self_attn\..*_proj\.weight")
    others = zoo.random(HYBRID), zoo.load(fp8), model.prune_experts(dict.fromkeys(range(3), range(4)))
    for other in others:
        assert_drafted_and_same(other, [1, 2, 3])


def test_a_model_without_a_head_says_why(dense, hybrid, folder, tmp_path):
    gone = zoo.load(shutil.copytree(folder, tmp_path / "model"))
    shutil.rmtree(tmp_path / "model")
    offloaded = zoo.load(folder, cpu_expert_layers=1)
    reasons = {dense: "qwen3 models lack", hybrid: "not in the files", gone: "not in the files", offloaded: "offloaded"}
    for other, reason in reasons.items():
        with pytest.raises(zoo.ZooError, match=reason):
            other.generate("Hi", speculate="mtp")
