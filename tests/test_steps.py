"""The pure steps: every way of feeding the same tokens gives the same logits."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import zoo
from tests.support.compare import assert_close, relative_error
from tests.support.tiny import HYBRID, VOCAB, picture, token_ids
from zoo.steps import tokens as steps


@pytest.fixture(params=["hybrid", "dense"])
def model(request):
    return request.getfixturevalue(request.param)


def test_whole_chunked_and_token_by_token_agree(model):
    ids = token_ids(1, 100)
    expected = model.logits(ids)
    whole, whole_cache = model.prefill(model.params, model.init_cache(1, 256), ids)
    chunked, chunked_cache = model.prefill(model.params, model.init_cache(1, 256), ids, chunk_size=16)
    cache, stepped = model.init_cache(1, 256), []
    for column in ids.T:
        logits, cache = model.decode_step(model.params, cache, column)
        stepped.append(logits)
    assert_close(np.stack(stepped, axis=1), expected)
    assert_close([whole, chunked], [expected[:, -1]] * 2)
    assert_close([chunked_cache.layers, cache.layers], [whole_cache.layers] * 2)
    assert cache.lengths.tolist() == chunked_cache.lengths.tolist() == [100]


def test_chunks_may_cut_through_pictures(hybrid):
    inputs = hybrid.prepare("Compare", images=[picture(200, 170), picture(100, 230)])
    logits, cache = hybrid.prefill(hybrid.params, hybrid.init_cache(1, 256), inputs, chunk_size=16)
    assert_close(logits, hybrid.logits(inputs)[:, -1])
    assert cache.next_positions.tolist() == inputs.advance.tolist() != cache.lengths.tolist()


@pytest.mark.parametrize("filler", [0, 200, -100])
def test_padding_touches_nothing_wherever_it_lies(model, filler):
    real = token_ids(1, 12)
    alone, alone_cache = model.prefill(model.params, model.init_cache(1, 256), real)
    valid = np.ones((4, 17), bool)
    valid[0, :5] = valid[1, 12:] = valid[2, [0, 3, 4, 9, 16]] = False
    ids = np.where(valid, token_ids(4, 17, seed=1), filler)
    for row in range(3):
        ids[row, valid[row]] = real[0]
    inputs = zoo.Inputs.from_token_ids(ids, valid)
    logits, cache = model.prefill(model.params, model.init_cache(4, 256), inputs)
    everywhere = model.logits(inputs)
    for row in range(3):
        assert_close(logits[row], alone[0], 1e-5)
        assert_close(everywhere[row, valid[row]], model.logits(real)[0], 1e-5)
        assert_close(cache.take_rows([row]).layers, alone_cache.layers, 1e-5)
    assert cache.lengths.tolist() == [12, 12, 12, 17]


def test_a_row_of_padding_keeps_its_cache_bit_for_bit(model):
    _, before = model.prefill(model.params, model.init_cache(4, 256), token_ids(4, 17))
    only_first = zoo.Inputs.from_token_ids(token_ids(4, 17), np.arange(4)[:, None].repeat(17, 1) == 0)
    _, after = model.prefill(model.params, before, only_first)
    assert jax.tree.all(jax.tree.map(lambda old, new: np.array_equal(old[1:], new[1:]), before, after))


def test_positions_after_a_picture_belong_to_the_cache(hybrid):
    large, small = picture(200, 170), picture(70, 64, seed=1)
    first, second = [1, 2, HYBRID.media_tokens.image, 3], [4, HYBRID.media_tokens.image, 5, 6]
    _, cache = hybrid.prefill(hybrid.params, hybrid.init_cache(1, 256), hybrid.prepare(first, images=[large]))
    hybrid.generate("Another conversation", images=[picture(64, 300)], max_new_tokens=2)
    _, cache = hybrid.prefill(hybrid.params, cache, hybrid.prepare(second, images=[small]))
    logits, _ = hybrid.decode_step(hybrid.params, cache, [7])
    assert_close(logits, hybrid.logits(hybrid.prepare([*first, *second, 7], images=[large, small]))[:, -1])


def test_rows_move_between_caches(model):
    ids = token_ids(1, 12)
    _, small = model.prefill(model.params, model.init_cache(1, 16), ids)
    _, busy = model.prefill(model.params, model.init_cache(4, 256), token_ids(4, 17, seed=2))
    logits, _ = model.decode_step(model.params, busy.put_rows([2], small).take_rows([2]), [9])
    assert_close(logits, model.logits(np.append(ids, 9))[:, -1])
    with pytest.raises(zoo.InputError, match=r"rows \[4\]"):
        busy.put_rows([4], small)
    with pytest.raises(zoo.CapacityError, match="256"):
        small.put_rows([0], busy.take_rows([0]))


def test_steps_inside_a_callers_jit_and_scan(hybrid):
    prompt = {"prompt": "What is it?", "images": [picture(100, 70)]}

    @jax.jit
    def generate(params, inputs):
        def step(carry, key):
            token = zoo.sample(key, carry[0], temperature=0)
            return hybrid.decode_step(params, carry[1], token), token[0]

        start = hybrid.prefill(params, hybrid.init_cache(1, 128), inputs)
        return jax.lax.scan(step, start, jax.random.split(jax.random.key(0), 9))[1]

    expected = hybrid.generate(**prompt, max_new_tokens=9, ignore_eos=True).token_ids
    assert generate(hybrid.params, hybrid.prepare(**prompt)).tolist() == expected


def test_vmap(hybrid):
    ids = token_ids(4, 17)
    mapped = jax.jit(jax.vmap(hybrid.logits_fn, (None, 0)))(hybrid.params, ids[:, None])
    assert_close(mapped[:, 0], hybrid.logits(ids))


def test_logits_at_chosen_positions(dense):
    ids = token_ids(4, 17)
    everywhere = np.asarray(dense.logits(ids))
    assert_close(dense.logits(ids, positions=[3, -1]), everywhere[:, [3, 16]])
    assert_close(dense.logits(ids, positions=[[0], [5], [9], [-2]])[:, 0], everywhere[range(4), [0, 5, 9, 15]])
    with pytest.raises(zoo.InputError, match="position 17"):
        dense.logits(ids, positions=[17])


def test_prefill_passes_are_bounded_in_length(dense, monkeypatch):
    lengths, forward = [], steps.decoder.forward
    monkeypatch.setattr(steps.decoder, "forward", lambda *a, **k: lengths.append(a[2].shape[1]) or forward(*a, **k))
    dense.generate(token_ids(1150), max_new_tokens=1)
    assert lengths == [512, 512, 128]


def test_a_cache_can_be_passed_twice_unless_it_was_donated(model):
    _, cache = model.prefill(model.params, model.init_cache(1, 256), token_ids(1, 12))
    for step, ids in ((model.prefill, [[1, 2]]), (model.decode_step, [3])):
        assert np.array_equal(step(model.params, cache, ids)[0], step(model.params, cache, ids)[0])
        _, newer = step(model.params, cache, ids, donate=True)
        with pytest.raises(zoo.InputError, match="donated"):
            step(model.params, cache, ids)
        assert "donated" in repr(cache)
        cache = newer


def test_a_full_cache_raises_or_under_a_trace_is_flagged(hybrid):
    ids = token_ids(1, 20)
    with pytest.raises(zoo.CapacityError, match="20 more exceed the cache's capacity of 16"):
        hybrid.prefill(hybrid.params, hybrid.init_cache(1, 16), ids)
    _, full = hybrid.prefill(hybrid.params, hybrid.init_cache(1, 16), ids[:, :16])
    with pytest.raises(zoo.CapacityError, match="holds 16 tokens"):
        hybrid.decode_step(hybrid.params, full, [1])
    _, traced = jax.jit(hybrid.prefill)(hybrid.params, hybrid.init_cache(1, 16), ids)
    assert (traced.overflowed.tolist(), full.overflowed.tolist(), traced.lengths.tolist()) == ([True], [False], [16])
    assert_close(traced.layers, full.layers)


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([[1, VOCAB]], f"token id {VOCAB} is outside"),
        ([[-1]], "token id -1 is outside"),
        ([[2**40]], f"token id {2**40} is outside"),
        ([[1.5]], "must be integers"),
        ([[1, 2], [3]], "rectangular"),
        ([[]], "not empty"),
        ("text", "model.prepare"),
        (np.zeros((1, 8193), int), "8193 tokens do not fit the model's context of 8192"),
    ],
)
def test_bad_token_ids(dense, ids, message):
    with pytest.raises(zoo.InputError, match=message):
        dense.logits(ids)
    with pytest.raises(zoo.InputError, match=message):
        dense.prefill(dense.params, dense.init_cache(1, 16), ids)


def test_a_mismatched_cache(dense, hybrid):
    with pytest.raises(zoo.InputError, match="2 rows, but the cache has 1"):
        dense.decode_step(dense.params, dense.init_cache(1, 16), [1, 2])
    with pytest.raises(zoo.InputError, match="3 layers"):
        dense.decode_step(dense.params, hybrid.init_cache(1, 16), [1])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_keeps_what_must_be_precise(dtype):
    exact, half = zoo.random(HYBRID, dtype="float32"), zoo.random(HYBRID, dtype=dtype)
    ids = token_ids(1, 12)
    logits, cache = half.prefill(half.params, half.init_cache(1, 16), ids[:, :11])
    logits, cache = half.decode_step(half.params, cache, ids[:, 11])
    assert 0 < relative_error(logits, exact.logits(ids)[:, -1]) < 20 * jnp.finfo(dtype).eps
    assert (logits.dtype, cache.layers[0].memory.dtype, cache.layers[1].keys.dtype) == ("float32", "float32", dtype)


def test_float32_asks_for_float32_products_everywhere(hybrid):
    inputs = hybrid.prepare("Hi", images=[picture(64, 64)])
    lines = jax.jit(hybrid.logits_fn).lower(hybrid.params, inputs).as_text().splitlines()
    products = [line for line in lines if "dot_general" in line]
    assert len(products) > 20 and all("HIGHEST" in line for line in products)
    assert jax.config.jax_default_matmul_precision is None


def test_a_step_that_would_be_one_cuda_graph_still_works_inside_a_callers_jit(dense, monkeypatch):
    """JAX refuses compiler options below the top level."""
    cache, token = dense.init_cache(1, 16), np.array([3])
    expected = dense.decode_step(dense.params, cache, token)[0]
    monkeypatch.setattr(steps, "mosaic", types.SimpleNamespace(available=lambda dtype: True))
    assert steps.runs_as_one_graph(dense.params["decoder"])
    closed = jax.jit(lambda: dense.decode_step(dense.params, cache, token)[0])
    embedded = jax.jit(lambda: dense.forward_embeddings(dense.params, np.ones((1, 1, 36), np.float32), cache=cache)[0])
    assert_close(dense.decode_step(dense.params, cache, token)[0], expected)
    assert_close(closed(), expected)
    assert embedded().shape == (1, 1, 36)
