import dataclasses

import jax
import numpy as np
import pytest

import zoo
from tests.support.compare import assert_close
from tests.support.engine import assert_same_reply
from tests.support.tiny import DENSE, picture, replaced, token_ids
from tests.support.tokenizer import IMAGE_PAD
from zoo.engine import prefill

DRAWN = {"temperature": 1.0, "seed": 0, "ignore_eos": True, "logprobs": True, "max_new_tokens": 6}
STEM = token_ids(100).tolist()


@pytest.fixture(scope="module")
def plain():
    """Attention alone, whose cache can be cut anywhere."""
    return zoo.random(replaced(DENSE, "decoder.blocks", DENSE.decoder.blocks[:1] * 2), dtype="float32")


@pytest.fixture
def model(request):
    return request.getfixturevalue(request.param)


def reused(engine, model, prompt, **options):
    reply = engine.generate(prompt, **DRAWN | options)
    assert_same_reply(reply, model.generate(prompt, **DRAWN | options))
    return reply.cached_tokens


@pytest.mark.parametrize(
    ("model", "expected"),
    # A recurrent state or a window serves only where it was saved: where prompts were seen to part, and at their ends.
    [("plain", [0, 100, 100, 100, 50]), ("hybrid", [0, 0, 100, 101, 0]), ("dense", [0, 0, 100, 101, 0])],
    indirect=["model"],
)
def test_calls_go_on_from_earlier_ones(model, expected):
    engine = model.engine()
    prompts = [*([*STEM, last] for last in (1, 2, 3, 1)), [*STEM[:50], 1]]
    assert [reused(engine, model, prompt) for prompt in prompts] == expected
    answered = [*STEM, 9, *engine.generate([*STEM, 9], **DRAWN).token_ids, 5]
    assert reused(engine, model, answered) == len(answered) - 2
    engine.clear()
    assert engine.prefix_bytes == 0 and reused(engine, model, answered) == 0


def test_a_system_message_is_shared_from_the_second_call(hybrid):
    engine, system = hybrid.engine(), {"role": "system", "content": "Be brief. " * 8}
    counts = [reused(engine, hybrid, [system, {"role": "user", "content": text}]) for text in ("One?", "Two?")]
    assert counts[0] == 0 and counts[1] > 80


@pytest.mark.parametrize("model", ["plain", "hybrid", "dense"], indirect=True)
def test_a_batch_computes_what_it_shares_once(model, passes):
    prompts = [STEM + token_ids(10, seed=number + 1).tolist() for number in range(4)]
    replies = model.generate_batch(prompts, **DRAWN)
    assert sum(tokens for *_, tokens in passes) == 100 + 4 * 10
    assert [reply.cached_tokens for reply in replies] == [0, 100, 100, 100]
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_same_reply(reply, model.generate(prompt, **DRAWN))


def test_n_replies_take_one_prefill(hybrid, passes):
    prompts = [STEM[:9], STEM[50:55]]
    replies = hybrid.generate_batch(prompts, n=3, **DRAWN)
    assert sum(tokens for *_, tokens in passes) == 9 + 5
    assert [reply.prompt_tokens for reply in replies] == [9, 9, 9, 5, 5, 5]
    assert len({tuple(reply.token_ids) for reply in replies}) == 6
    # A processor keeps the rows together in one plain prefill.
    apart = hybrid.generate_batch([p for p in prompts for _ in range(3)], **DRAWN, logits_processor=lambda x, _: x)
    for reply, expected in zip(replies, apart, strict=True):
        assert_same_reply(reply, expected)
    with pytest.raises(zoo.InputError, match=r"generate_batch\(\[prompt\], n="):
        hybrid.generate(STEM, n=2)


def test_a_picture_is_known_by_its_pixels_and_shape_and_encoded_once(hybrid, monkeypatch):
    encoded, encode = [], prefill.encode
    monkeypatch.setattr(prefill, "encode", counted := lambda *args: encoded.append(1) or encode(*args))
    counted.lower = encode.lower
    engine, grey = hybrid.engine(), np.full((64, 128, 3), 99, np.uint8)
    images = [picture(64, 64, 0), picture(64, 64, 1), grey, grey.swapaxes(0, 1)]
    asked = [([*STEM[:start], IMAGE_PAD, *STEM[:30]], image) for start in (1, 1, 5) for image in images]
    replies = [engine.generate(prompt, images=[image], **DRAWN) for prompt, image in asked]
    assert (
        len(encoded) == 4 and [reply.cached_tokens > 30 for reply in replies] == [False] * 4 + [True] * 4 + [False] * 4
    )
    for (prompt, image), reply in zip(asked, replies, strict=True):
        assert_same_reply(reply, hybrid.generate(prompt, images=[image], **DRAWN))


def test_the_store_keeps_to_its_bound_and_drops_what_was_used_longest_ago(plain):
    one = plain.plan(context=1024).cache
    engine, prompts = plain.engine(prefix_bytes=int(2.5 * one)), [[n, *STEM] for n in range(3)]
    assert [reused(engine, plain, prompts[n]) for n in (0, 1, 0, 2, 0, 1)] == [0, 0, 100, 0, 100, 0]
    assert engine.prefix_bytes == 2 * one
    forgetful = plain.engine(prefix_bytes=0)
    assert [reused(forgetful, plain, STEM) for _ in range(2)] == [0, 0]


def test_scores_share_a_prompt_between_calls(hybrid, passes):
    engine = hybrid.engine()
    first, second = (engine.score(STEM, [[1], [2]]) for _ in range(2))
    assert sum(tokens for *_, tokens in passes) == 100 and first == second == hybrid.score(STEM, [[1], [2]])


def test_a_window_keeps_only_its_tokens(dense):
    ids = token_ids(2, 40)
    cache = dense.init_cache(2, 6)
    _, cache = dense.prefill(dense.params, cache, ids[:, :5])
    cache = cache.grown(64)
    assert [leaf.shape[1] for leaf in jax.tree.leaves(cache.layers)] == [64, 64, 9, 9]
    expected, done = dense.logits(ids), 5
    # Chunks that are shorter than the window, that wrap around it, and that are longer.
    for size in (3, 1, 1, 7, 1, 20, 2):
        chunk, done = ids[:, done : done + size], done + size
        step = dense.prefill if size > 1 else dense.decode_step
        logits, cache = step(dense.params, cache, chunk if size > 1 else chunk[:, 0])
        assert_close(logits, expected[:, done - 1])


def test_an_engine_belongs_to_its_weights(plain):
    engine = plain.engine()
    engine.generate(STEM, **DRAWN)
    other = dataclasses.replace(plain, params=jax.tree.map(lambda leaf: 2 * leaf, plain.params))
    assert reused(other.engine(), other, STEM) == 0 and reused(engine, plain, STEM) == 99
