"""No reply depends on its neighbours, on what was reused, or on where and when it ran."""

import collections
import concurrent.futures
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import zoo
from tests.support.engine import assert_same_reply, drain, only_caches_count
from tests.support.script import saying
from tests.support.tiny import picture, token_ids
from tests.support.tokenizer import IM_END, IMAGE_PAD
from zoo.engine import room

DRAWN = {"temperature": 1.0, "seed": 0, "ignore_eos": True, "logprobs": True}


def random_request(rng, seeing):
    """Many begin alike, and some outgrow the smallest cache."""
    stem = token_ids(230, seed=rng.integers(2))[: rng.choice([0, 40, 100, 230])].tolist()
    prompt, options = stem + token_ids(rng.choice([1, 12, 20]), seed=rng.integers(3)).tolist(), {}
    if seeing and rng.random() < 0.3:
        prompt.insert(rng.choice([0, len(stem), len(prompt)]), IMAGE_PAD)
        options["images"] = [picture(64, 64, rng.integers(2))]
    kinds = [
        {"temperature": 0},
        {"top_k": 5, "repetition_penalty": 1.4},
        {"top_p": 0.8, "presence_penalty": 0.7},
        {"stop": list("aeiou")},
        {"stop_token_ids": list(range(30))},
    ]
    sizes = {"max_new_tokens": int(rng.choice([1, 5, 30, 60])), "seed": int(rng.integers(100))}
    return prompt, DRAWN | options | kinds[rng.integers(len(kinds))] | sizes


@pytest.mark.parametrize("name", ["hybrid", "dense"])
@pytest.mark.slow
def test_random_traffic_gives_each_request_the_reply_that_it_has_alone(request, name, monkeypatch):
    model, seen = request.getfixturevalue(name), collections.Counter()
    monkeypatch.setattr("zoo.engine.request.RESERVED_TOKENS", 2)
    monkeypatch.setattr(room, "_LONE_CAPACITY", 1)

    for seed, rows_that_fit in enumerate([100, 7]):
        rng, submitted = np.random.default_rng(seed), {}
        with monkeypatch.context() as patch:
            only_caches_count(patch, rows_that_fit * model.plan(context=256).cache)
            engine, ended = model.engine(slots=4), []
            while len(submitted) < 25:
                for _ in range(rng.choice([0, 0, 1, 5])):
                    prompt, options = random_request(rng, model.config.vision is not None)
                    submitted[engine.submit(prompt, **options)] = prompt, options
                if submitted and rng.random() < 0.2:
                    engine.cancel(list(submitted)[-rng.integers(min(len(submitted), 4)) - 1])
                ended += engine.step()
                assert engine.prefix_bytes <= engine.room.for_prefixes
            ended += drain(engine)
        assert collections.Counter(ended) == collections.Counter(list(submitted))
        for one, (prompt, options) in submitted.items():
            assert_same_reply(one.reply, model.generate(prompt, **options))
            seen.update([one.reply.finish_reason, "reused" if one.reply.cached_tokens else "fresh"])
    assert seen.keys() == {"stop", "length", "cancelled", "reused", "fresh"}


@pytest.mark.parametrize(("rows_that_fit", "recomputed"), [(100, False), (7, True)])
def test_rows_that_outgrow_their_memory_wait_and_lose_nothing(dense, passes, monkeypatch, rows_that_fit, recomputed):
    monkeypatch.setattr("zoo.engine.request.RESERVED_TOKENS", 2)
    monkeypatch.setattr(room, "_LONE_CAPACITY", 1)
    only_caches_count(monkeypatch, rows_that_fit * dense.plan(context=256).cache)
    prompts, options = [token_ids(240 + n, seed=n) for n in range(4)], DRAWN | {"max_new_tokens": 40}
    replies = dense.generate_batch(prompts, **options, presence_penalty=1.0)
    assert (sum(tokens for *_, tokens in passes) > sum(map(len, prompts))) == recomputed
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_same_reply(reply, dense.generate(prompt, **options, presence_penalty=1.0))


@pytest.mark.slow
def test_requests_of_every_kind_run_together(hybrid):
    kinds = [
        {"logprobs": 3, "temperature": 1.0, "seed": 1},
        {"choices": ["yes", "no", "maybe"], "logprobs": 1},
        {"json_schema": {"type": "array", "items": {"type": "boolean"}, "minItems": 3}},
        {"logits_processor": saying("Hi", IM_END)},
        {"record": "final_hidden", "edit": zoo.Edit("hidden", lambda x: 2 * x, layers=0)},
        {},
    ]
    engine = hybrid.engine()
    requests = [engine.submit("Well?", max_new_tokens=10, **options) for options in kinds]
    drain(engine)
    for request, options in zip(requests, kinds, strict=True):
        expected = hybrid.generate("Well?", max_new_tokens=10, **options)
        assert_same_reply(request.reply, expected)
        assert [list(top) for top in request.reply.top_logprobs or ()] == [list(t) for t in expected.top_logprobs or ()]
        jax.tree.map(
            lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), request.reply.recorded, expected.recorded
        )
    # What an edit made must serve nobody else, and the other way round.
    assert requests[4].reply.cached_tokens == 0 and requests[4].token_ids != requests[5].token_ids
    assert_same_reply(engine.generate("Well?", max_new_tokens=10), requests[5].reply)


def test_threads_share_an_engine(dense):
    engine, prompts = dense.engine(slots=4), [token_ids(20, seed=number) for number in range(12)]

    def ask(number):
        options = DRAWN | {"max_new_tokens": 5 + number}
        if number % 3 == 0:
            return engine.generate(prompts[number], **options)
        if number % 3 == 1:
            return engine.stream(prompts[number], **options).reply
        request = engine.submit(prompts[number], **options)
        while not request.done:
            engine.step()
        return request.reply

    with concurrent.futures.ThreadPoolExecutor(6) as threads:
        for number, reply in enumerate(threads.map(ask, range(12))):
            assert_same_reply(reply, dense.generate(prompts[number], **DRAWN, max_new_tokens=5 + number))


def test_a_long_prefill_does_not_stall_a_running_reply(dense):
    engine = dense.engine()
    running = engine.submit(token_ids(20), **DRAWN, max_new_tokens=200)
    engine.step()
    long, counts = engine.submit(token_ids(2000), max_new_tokens=1), []
    while not long.done:
        engine.step()
        counts.append(len(running.token_ids))
    assert len(counts) >= 4 and (np.diff(counts) > 0).all()


def test_a_long_row_neither_sizes_the_other_slots_nor_keeps_them_stepping(dense, bursts):
    rows = [{"prompt": token_ids(20, seed=number), "max_new_tokens": 5} for number in range(32)]
    rows[0]["max_new_tokens"], rows[1]["max_new_tokens"] = 600, 150
    assert [record["new_tokens"] for record in dense.generate_rows(rows, ignore_eos=True)][-2:] == [150, 600]
    assert {burst[:2] for burst in bursts} == {(16, 256), (4, 256), (1, 1024)}
    assert sum(slots > 1 and active == 1 for slots, _, active in bursts) <= 1


def test_cancelling_keeps_the_text_so_far_and_frees_the_slot(dense):
    engine = dense.engine(slots=1)
    first, second, never = (engine.submit(token_ids(20), **DRAWN, max_new_tokens=n) for n in (500, 3, 3))
    engine.cancel(never)
    assert engine.step() == [never] and never.reply.token_ids == [] and never.reply.prefill_tokens_per_second == 0
    engine.step()
    with pytest.raises(zoo.InputError, match="has not ended"):
        first.reply  # noqa: B018
    engine.cancel(first)
    assert drain(engine) == [first, second] and first.reply.finish_reason == "cancelled"
    assert "".join(piece.text for piece in first.pieces()) == first.text == dense.tokenizer.decode(first.token_ids)


def test_dropping_a_stream_cancels_it(dense):
    engine = dense.engine(slots=1)
    stream = engine.stream("Hi", logits_processor=saying("a"), max_new_tokens=5000)
    next(stream)
    (request,) = engine.scheduler.everyone
    del stream
    assert engine.generate("Hi", max_new_tokens=2).new_tokens and request.reply.new_tokens < 100


def test_one_requests_fault_harms_no_other(dense):
    engine = dense.engine()
    good = engine.submit(token_ids(20), **DRAWN, max_new_tokens=20)
    for options, message in [({"top_p": 2}, "top_p"), ({"logits_processor": lambda x, _: x[0]}, "shape")]:
        with pytest.raises(zoo.InputError, match=message):
            engine.submit("Hi", **options)
    spoilt = engine.submit("Hi", logits_processor=lambda x, _: x * jnp.nan)
    # This one passes its trial with one row, and fails with two.
    crashing = [engine.submit("Hi", logits_processor=only_for_one_row) for _ in range(2)]
    drain(engine)
    assert_same_reply(good.reply, dense.generate(token_ids(20), **DRAWN, max_new_tokens=20))
    for request, error in [(spoilt, zoo.InputError), *((request, ZeroDivisionError) for request in crashing)]:
        with pytest.raises(error):
            request.reply  # noqa: B018


def only_for_one_row(logits, _):
    return logits + 1 / (len(logits) == 1)


def test_an_interrupted_step_ends_what_had_started_and_the_engine_goes_on(dense, monkeypatch):
    engine = dense.engine(slots=1)
    started, waiting = (engine.submit(token_ids(20, seed=seed), **DRAWN, max_new_tokens=20) for seed in (1, 0))
    engine.step()

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("zoo.engine.runner.Runner.burst", interrupt)
        engine.step()
    assert drain(engine) == [started, waiting] and "interrupted" in str(started.error)
    assert_same_reply(waiting.reply, dense.generate(token_ids(20), **DRAWN, max_new_tokens=20))


@pytest.mark.parametrize("options", [{}, {"record": "final_hidden"}])
def test_nothing_stays_on_the_device_after_a_call(hybrid, options):
    def run():
        hybrid.generate_batch([token_ids(40)] * 3, max_new_tokens=3, **options)
        return sum(array.nbytes for array in jax.live_arrays())

    run()
    gc.collect()
    gc.disable()
    try:
        assert run() == run()
    finally:
        gc.enable()
