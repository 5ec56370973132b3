"""Recording and editing while generating, against one pass over the finished text."""

import dataclasses

import jax
import numpy as np
import pytest

import zoo
from tests.research.support import IDS
from tests.support.compare import assert_close, compilations, relative_error
from tests.support.tiny import picture
from zoo import Edit, Record

GREEDY = {"max_new_tokens": 7, "ignore_eos": True, "logprobs": True}
SHIFT = np.random.default_rng(0).normal(size=36).astype(np.float32)


def steering(start, shift=SHIFT):
    return Edit("hidden", lambda hidden, place: hidden + shift * (1 + place.row), 0, slice(start, None))


def test_a_reply_records_what_one_pass_does(linear):
    prompt, image = [5, linear.config.media_tokens.image, 7], picture(96, 64)
    record = ["tower_features", "router_logits", "expert_load", Record("state", 0, [12, 2])]
    edit = Edit("state", lambda state: 0, layers=0, positions=[4, 11])
    reply = linear.generate(prompt, images=[image], record=record, edit=edit, **GREEDY)
    whole = linear.prepare(prompt + reply.token_ids[:-1], images=[image])
    assert (reply.prompt_tokens, whole.token_ids.shape) == (10, (1, 16))
    expected = jax.tree.map(lambda leaf: np.asarray(leaf)[0], linear.probe(whole, [*record, "logits"], edit=edit))
    logits = expected.pop("logits")
    assert logits[9:].argmax(axis=-1).tolist() == reply.token_ids
    assert_close(reply.recorded, expected)

    # The state is cleared after the token has read it, so only later tokens notice.
    later = linear.probe(whole, [*record, "logits"], edit=dataclasses.replace(edit, positions=[14, 15]))["logits"]
    assert_close(logits[:5], np.asarray(later)[0, :5])
    assert relative_error(logits[5], np.asarray(later)[0, 5]) > 0.01
    # What is left after one more token is that token's write alone.
    assert [np.linalg.matrix_rank(state).max() for state in reply.recorded["state"][0]] == [1, 3]


def test_steered_rows_keep_their_numbers_and_agree_with_scores(plain):
    prompts, record = [IDS[0], IDS[0, :5]], Record("logits", positions=slice(-1, None))
    replies = plain.generate_batch(prompts, record=record, edit=steering(-2), batch_size=1, **GREEDY)
    for number, (prompt, reply) in enumerate(zip(prompts, replies, strict=True)):
        edit = steering(-2, SHIFT * (1 + number))
        (score,), (unedited,) = (plain.score(prompt, [reply.token_ids], edit=one) for one in (edit, None))
        assert score.greedy
        assert_close(np.array(reply.logprobs), np.array(score.logprobs))
        assert relative_error(reply.logprobs, unedited.logprobs) > 0.01
        assert reply.recorded["logits"].argmax(axis=-1).tolist() == reply.token_ids

    with compilations() as compiled:
        plain.generate(IDS[0], record=record, edit=steering(3, -SHIFT), **GREEDY)
    assert not compiled
    ending = {"stop_token_ids": replies[0].token_ids[:1], **GREEDY}
    short = plain.generate(IDS[0], record=Record("hidden", 0, [15, 3]), edit=steering(-2), **ending)
    assert_close(short.recorded["hidden"][0], plain.probe(IDS, Record("hidden", 0, 3))["hidden"][0][0])


def test_an_edited_turn_leaves_no_trace_in_a_chat(plain):
    chat, reused = plain.chat(max_new_tokens=1), []
    for edit in (None, None, steering(0), None):
        chat.messages = []
        reused.append(chat.send("One", edit=edit).cached_tokens > 0)
    assert reused == [False, True, False, False]


def test_bad_requests(plain):
    with pytest.raises(zoo.InputError, match="position 20 of hidden is outside the 20 tokens"):
        plain.stream(IDS[0], record=Record("hidden", positions=20), **GREEDY)
    with pytest.raises(zoo.InputError, match="a job cannot record or edit"):
        plain.generate_rows([{"id": 1, "prompt": "One"}], edit=steering(0))
