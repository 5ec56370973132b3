"""Drafts change how long a reply takes, and nothing else."""

import json

import jax
import numpy as np
import pytest

import zoo
from tests.support.engine import assert_same_reply
from tests.support.script import saying
from tests.support.tiny import VOCAB, picture, token_ids
from tests.support.tokenizer import END_THINK, IMAGE_PAD, THINK
from zoo.engine import drafts, room
from zoo.engine.drafts import NO_DRAFT, Drafting, look_up

DRAWN = {"temperature": 1.0, "seed": 3, "ignore_eos": True, "logprobs": 2, "max_new_tokens": 25}
OPTIONS = [
    {"temperature": 0},
    {"top_k": 5, "repetition_penalty": 1.4, "presence_penalty": 0.7},
    {"stop": list("aeiou")},
    {"stop_token_ids": list(range(30))},
]
SCHEMA = {"type": "object", "properties": {"colour": {"enum": ["red", "green"]}}, "required": ["colour"]}
SCHEMA |= {"additionalProperties": False}


class Oracle:
    """Drafts the replies that it `knows`, but for the positions that are `wrong`."""

    def __init__(self):
        self.knows, self.wrong = {}, lambda position: False

    def drafts(self, token_ids, lengths, prompt_lengths):
        rows = np.zeros((len(lengths), 3), np.int32)
        for row, ids, length, given in zip(rows, np.asarray(token_ids), lengths, prompt_lengths, strict=True):
            reply = [*self.knows.get(tuple(ids[given - 4 : given]), []), *[0] * 300]
            row[:] = [(reply[i] + self.wrong(i)) % VOCAB for i in range(length - given, length - given + 3)]
        return rows


ORACLE = Oracle()


@pytest.fixture
def oracle(monkeypatch):
    def ask(history, count):
        return jax.pure_callback(ORACLE.drafts, jax.ShapeDtypeStruct((len(history.lengths), count), "int32"), *history)

    for module in ("loop", "batch"):
        monkeypatch.setattr(f"zoo.engine.{module}.look_up", ask)
    # Free rounds never back off, and are a program of their own, which no other test will be handed.
    monkeypatch.setattr("zoo.engine.batch.drafting_for", lambda config, rows, by_head: Drafting(3, 0.0))
    ORACLE.__init__()
    return ORACLE


@pytest.mark.parametrize("name", ["hybrid", "dense"])
def test_right_wrong_and_partly_right_drafts_give_the_plain_reply(request, name, oracle):
    model = request.getfixturevalue(name)
    seeing = {"images": [picture(64, 64)]} if model.config.vision else {}
    prompt = [IMAGE_PAD] * len(seeing) + token_ids(12).tolist()
    for options in OPTIONS:
        plain = model.generate(prompt, **DRAWN | seeing | options)
        oracle.knows, accepted = {tuple(prompt[-4:]): plain.token_ids}, []
        for oracle.wrong in (lambda i: False, lambda i: i % 3 == 0 or i % 7 == 0, lambda i: True):
            reply = model.generate(prompt, speculate="ngram", **DRAWN | seeing | options)
            assert_same_reply(reply, plain)
            assert [list(top) for top in reply.top_logprobs] == [list(top) for top in plain.top_logprobs]
            accepted.append((reply.accepted_tokens, reply.acceptance))
        if plain.finish_reason == "length":
            assert accepted[0] == (18, 1.0) and 0 < accepted[1][1] < 1 and accepted[2] == (0, 0.0)
    assert plain.acceptance is None


@pytest.mark.parametrize("name", ["hybrid", "dense"])
@pytest.mark.slow
def test_rows_advance_apart_and_outgrow_their_cache(request, name, oracle, monkeypatch):
    model, options = request.getfixturevalue(name), DRAWN | {"max_new_tokens": 30}
    prompts = [token_ids(length, seed=length).tolist() for length in (238, 241, 246)]
    plain = [model.generate(prompt, **options) for prompt in prompts]
    oracle.knows = {tuple(prompt[-4:]): reply.token_ids for prompt, reply in zip(prompts[1:], plain[1:], strict=True)}
    oracle.wrong = lambda i: i % 6 == 0
    monkeypatch.setattr("zoo.engine.request.RESERVED_TOKENS", 2)
    monkeypatch.setattr(room, "_LONE_CAPACITY", 1)
    replies = model.generate_batch(prompts, speculate="ngram", **options)
    for reply, expected in zip(replies, plain, strict=True):
        assert_same_reply(reply, expected)
    assert replies[0].accepted_tokens < 3 and replies[1].accepted_tokens > 12


def test_a_later_prompt_goes_on_from_accepted_tokens_alone(hybrid, oracle):
    engine, prompt = hybrid.engine(), token_ids(20).tolist()
    oracle.knows, oracle.wrong = {tuple(prompt[-4:]): hybrid.generate(prompt, **DRAWN).token_ids}, lambda i: i % 3 == 0
    longer = [*prompt, *engine.generate(prompt, speculate="ngram", **DRAWN | {"max_new_tokens": 11}).token_ids, 5]
    reply = engine.generate(longer, **DRAWN)
    assert reply.cached_tokens == 30
    assert_same_reply(reply, hybrid.generate(longer, **DRAWN))


def test_under_a_grammar_forced_tokens_are_drafted_and_forbidden_ones_are_not(dense, oracle):
    prompt, options = token_ids(9).tolist(), {"json_schema": SCHEMA, "temperature": 9.0, "logprobs": True}
    for seed in range(4):
        plain = dense.generate(prompt, seed=seed, max_new_tokens=40, **options)
        oracle.knows = {tuple(prompt[-4:]): plain.token_ids}
        for oracle.wrong in (lambda i: False, lambda i: i % 2, lambda i: True):
            reply = dense.generate(prompt, seed=seed, max_new_tokens=40, speculate="ngram", **options)
            assert_same_reply(reply, plain)
            assert json.loads(reply.text)["colour"] in ("red", "green") and reply.accepted_tokens >= 8


def test_drafted_reasoning_ends_in_time_for_the_answer(dense):
    def prefers(logits, history):
        return logits + 100 * (saying(THINK, "hm")(logits, history) == 0)

    options = {"choices": ["yes", "no"], "logits_processor": prefers, "raw": True, "max_new_tokens": 40}
    reply = dense.generate("Which?", speculate="ngram", **options)
    assert_same_reply(reply, dense.generate("Which?", **options))
    assert reply.token_ids.index(END_THINK) == 19 and reply.accepted_tokens > 8


def test_drafts_come_from_the_longest_and_then_the_latest_match():
    rows = {
        "abcXY zbcW abc": "XY z",
        "abX abY ab": "Y ab",
        "zababa": "baba",
        "aaa": "aaaa",
        "aX ba": None,
        "ab": None,
    }
    ids = np.array([list(text.encode().ljust(16, b"a")) for text in rows], np.int32)
    found = look_up(zoo.History(ids, np.array([len(text) for text in rows]), np.zeros(len(rows), np.int32)), 4)
    assert found.tolist() == [list(text.encode()) if text else [NO_DRAFT] * 4 for text in rows.values()]


def test_wrong_drafts_back_off_and_right_ones_go_on(dense):
    # In the first script every pair has come before, and was followed by something else.
    misleading = [token for third in range(3, 100) for token in (1, 2, third)]
    count, cost, _ = drafts.drafting_for(dense.config.decoder, 1)
    wrong, right = (
        dense.generate([7], logits_processor=saying(*script), speculate="ngram", max_new_tokens=290, ignore_eos=True)
        for script in (misleading, [*range(20)] * 15)
    )
    lost = wrong.drafted_tokens / count * (cost - 1)
    assert wrong.token_ids == misleading[:290] and wrong.accepted_tokens == 0 and 0 < lost < 0.05 * 290
    assert right.accepted_tokens > 0.8 * 270 and right.acceptance == 1


def test_large_batches_and_probes_do_not_draft(dense):
    options = {"logits_processor": saying(1), "speculate": "ngram", "max_new_tokens": 8}
    assert not any(reply.drafted_tokens for reply in dense.generate_batch([[1, 1, 1]] * 5, **options))
    assert not dense.generate([1, 1, 1], record="hidden", **options).drafted_tokens


def test_a_job_resumes_with_or_without_drafts(dense, tmp_path):
    source, output = tmp_path / "rows.jsonl", tmp_path / "results.jsonl"
    source.write_text('{"prompt": "Hi"}\n')
    dense.run_job(source, output, max_new_tokens=3)
    source.write_text('{"prompt": "Hi"}\n{"prompt": "Ho"}\n')
    dense.run_job(source, output, max_new_tokens=3, speculate="ngram")
    assert len(output.read_text().splitlines()) == 2


@pytest.mark.parametrize("value", [True, "eagle", 0])
def test_an_unknown_way_to_draft_is_refused(dense, value):
    with pytest.raises(zoo.InputError, match="speculate must be"):
        dense.generate("Hi", speculate=value)
