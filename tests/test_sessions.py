"""Embeddings in, hidden states out: the pure functions, and sessions against one full pass."""

import copy
import dataclasses
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import zoo
from tests.support.compare import assert_close, compilations, relative_error
from tests.support.tiny import VOCAB, token_ids
from zoo.models.programs import ProgramCache
from zoo.steps import embedded

CAPACITY = 16


@pytest.fixture(params=["hybrid", "dense"])
def model(request):
    return request.getfixturevalue(request.param)


def vectors(model, steps=CAPACITY, seed=0):
    return np.random.default_rng(seed).normal(size=(steps, model.config.decoder.width)).astype(np.float32)


def full_pass(model, x, **options):
    return np.asarray(model.forward_embeddings(model.params, x[None], **options)[0])[0]


def feed(session, x, prompt=10):
    return np.vstack([session.prefill_embeddings(x[:prompt]), *map(session.run_embedding_step, x[prompt:])])


def test_a_session_equals_one_full_pass(model):
    x, session = vectors(model), model.create_decode_session(capacity=CAPACITY)
    expected = full_pass(model, x)
    assert_close(np.stack([session.run_embedding_step(row) for row in x]), expected)
    assert session.valid_steps() == CAPACITY
    assert_close(feed(session, x), expected)
    session.reset()
    assert session.valid_steps() == 0
    assert_close(session.run_embedding_step(x[0]), expected[0])


@pytest.mark.parametrize("fork", [zoo.DecodeSession.fork, copy.copy])
def test_forks_share_a_prefix_and_nothing_else(hybrid, fork):
    x = vectors(hybrid)
    y = np.vstack([x[:10], vectors(hybrid, 6, seed=1)])
    session = hybrid.create_decode_session(capacity=CAPACITY)
    session.prefill_embeddings(x[:10])
    twin = fork(session)
    hybrid.create_decode_session(capacity=CAPACITY).prefill_embeddings(y[6:])
    assert_close(np.stack([session.run_embedding_step(row) for row in x[10:]]), full_pass(hybrid, x)[10:])
    assert twin.valid_steps() == 10
    assert_close(twin.prefill_embeddings(y[10:], append=True), full_pass(hybrid, y)[10:])


def test_a_refused_call_leaves_the_session_as_it_was(hybrid):
    x, session = vectors(hybrid), hybrid.create_decode_session(capacity=CAPACITY)
    session.prefill_embeddings(x[:10])
    for error, message, call in [
        (zoo.InputError, r"must be \[40\].*\[39\]", lambda: session.run_embedding_step(x[0, 1:])),
        (zoo.InputError, r"must be \[40\].*\[2, 40\]", lambda: session.run_embedding_step(x[:2])),
        (zoo.InputError, r"must be \[steps, 40\].*\[16, 39\]", lambda: session.prefill_embeddings(x[:, 1:])),
        (zoo.InputError, "not empty", lambda: session.prefill_embeddings(x[:0])),
        (zoo.InputError, "floating-point", lambda: session.run_embedding_step(token_ids(40))),
        (zoo.InputError, "cannot be traced", lambda: jax.jit(session.run_embedding_step)(x[0])),
        (zoo.CapacityError, "capacity of 16", lambda: session.prefill_embeddings(vectors(hybrid, 17))),
        (zoo.CapacityError, "10 steps and 7 more", lambda: session.prefill_embeddings(x[:7], append=True)),
    ]:
        with pytest.raises(error, match=message):
            call()
        assert session.valid_steps() == 10
    assert_close(np.stack([session.run_embedding_step(row) for row in x[10:]]), full_pass(hybrid, x)[10:])
    with pytest.raises(zoo.CapacityError, match="16 steps and 1 more"):
        session.run_embedding_step(x[0])
    assert session.valid_steps() == CAPACITY


def test_the_pure_functions_check_their_input(dense):
    x, params = vectors(dense, 17)[None], dense.params
    for message, call in [
        (r"\[batch, length, 36\]", lambda: dense.forward_embeddings(params, x[..., 1:])),
        ("the mask is", lambda: dense.forward_embeddings(params, x, valid=[True])),
        ("capacity of 16", lambda: dense.forward_embeddings(params, x, cache=dense.init_cache(1, CAPACITY))),
        (r"\[\.\.\., 36\]", lambda: dense.lm_head(params, x[..., 1:])),
        ("outside the vocabulary", lambda: dense.token_embedding(params, [VOCAB])),
        ("at least one", lambda: dense.token_embedding(params, [])),
        ("cache_buckets", lambda: dense.create_decode_session(cache_buckets=8)),
        ("dtype must be", lambda: dense.create_decode_session(cache_dtype="int8")),
    ]:
        with pytest.raises(zoo.InputError, match=message):
            call()


def test_a_jitted_sampling_loop_agrees_with_the_logits_of_token_ids(dense):
    @jax.jit
    def speak(params, cache, prompt):
        def choose(cache, ids):
            hidden, cache = dense.forward_embeddings(params, dense.token_embedding(params, ids), cache=cache)
            return cache, dense.lm_head(params, hidden[:, -1:]).argmax(-1)

        return jax.lax.scan(lambda carry, _: (choose(*carry), carry[1][0, 0]), choose(cache, prompt), length=6)[1]

    prompt = token_ids(1, 10)
    tokens = np.asarray(speak(dense.params, dense.init_cache(1, CAPACITY), prompt))
    logits = np.asarray(dense.logits(np.hstack([prompt, tokens[None]])))
    assert tokens.tolist() == logits[0, 9:-1].argmax(-1).tolist()


def test_chunks_and_padding_change_nothing(dense, monkeypatch):
    monkeypatch.setattr(embedded, "default_chunk", lambda batch: 16)
    x, valid, empty = vectors(dense), np.arange(40) % 5 < 2, dense.init_cache(1, CAPACITY)
    padded = np.full((40, 36), np.nan, np.float32)
    padded[valid] = x
    hidden, cache = dense.forward_embeddings(dense.params, padded[None], cache=empty, valid=valid[None])
    assert_close(np.asarray(hidden)[0, valid], full_pass(dense, x))
    assert (cache.lengths.tolist(), np.asarray(empty.layers[0].keys).any()) == ([16], False)


def test_buckets_lose_no_history(dense):
    x, model = vectors(dense), dataclasses.replace(dense, programs=ProgramCache())
    assert_close(feed(model.create_decode_session(capacity=CAPACITY, cache_buckets=[12, 99]), x), full_pass(dense, x))
    assert len(model.programs) == 3


def test_the_cache_type_applies_to_keys_and_values_alone(hybrid):
    recurrent, attention, _ = hybrid.init_cache(1, CAPACITY, dtype="bfloat16").layers
    assert [leaf.dtype.name for leaf in (*recurrent, *attention)] == ["float32"] * 2 + ["bfloat16"] * 2


def test_a_float16_cache_is_close_and_reports_overflow(dense):
    x, options = vectors(dense), {"capacity": CAPACITY, "cache_dtype": "float16"}
    assert 1e-5 < relative_error(feed(dense.create_decode_session(**options), x), full_pass(dense, x)) < 2e-3
    session = dense.create_decode_session(**options)
    session.prefill_embeddings(x[:10])
    expected = session.fork().run_embedding_step(x[10])
    with pytest.raises(zoo.NumericsError, match="float16 cache"):
        session.run_embedding_step(x[10] * np.inf)
    assert np.array_equal(session.run_embedding_step(x[10]), expected)


def test_bfloat16_rounding(hybrid):
    def is_rounded(values):
        return np.array_equal(np.asarray(values).astype(jnp.bfloat16).astype(np.float32), values)

    x, empty = vectors(hybrid), hybrid.init_cache(1, CAPACITY)
    hidden, cache = hybrid.forward_embeddings(hybrid.params, x[None], cache=empty, round_bf16_activations=True)
    plain = full_pass(hybrid, x, cache=empty)
    assert hidden.dtype == jnp.float32
    assert all(map(is_rounded, jax.tree.leaves((hidden, cache.layers)))) and not is_rounded(plain)
    # The median, because rounding may flip a token's choice of experts.
    assert 1e-3 < np.median([relative_error(*pair) for pair in zip(np.asarray(hidden)[0], plain, strict=True)]) < 5e-2
    session = hybrid.create_decode_session(capacity=CAPACITY, round_bf16_activations=True)
    assert np.array_equal(session.prefill_embeddings(x), hidden[0])
    with pytest.raises(zoo.InputError, match="float32"):
        dataclasses.replace(hybrid, dtype=jnp.dtype("bfloat16")).create_decode_session(round_bf16_activations=True)


@pytest.mark.slow
def test_programs_are_bounded_and_can_be_released(dense):
    def executables():
        gc.collect()
        return len(jax.devices()[0].client.live_executables())

    x, model = vectors(dense), dataclasses.replace(dense, programs=ProgramCache())
    expected, session = full_pass(dense, x), model.create_decode_session(capacity=CAPACITY)
    feed(session, x[:11])
    with compilations() as names:
        feed(session, x[:12])
    assert (names, len(model.programs)) == ([], 2)

    both = executables()
    model.programs.limit = 1
    assert len(model.programs) == 1 and executables() < both
    model.programs.release(keep_steps=True)
    with compilations() as names:
        session.run_embedding_step(x[12])
    assert names == []

    one = executables()
    model.programs.release()
    assert len(model.programs) == 0 and executables() < one
    assert_close(session.run_embedding_step(x[13]), expected[13])
    with pytest.raises(zoo.InputError, match="at least 1"):
        model.programs.limit = 0
