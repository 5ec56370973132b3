"""The loss, the split of the weights, and the step."""

import dataclasses
import functools

import jax
import numpy as np
import optax
import pytest

import zoo
from tests.support.compare import assert_close, compilations
from tests.support.tiny import VOCAB, token_ids, widened
from tests.support.training import stirred
from zoo.layers.rounding import bfloat16_rounding
from zoo.steps.logprobs import logprobs_of
from zoo.training import Batch, TrainState, compiled_step, gradients, partition, train_step

IDS = token_ids(4, 16)
VALID = np.arange(16) < np.array([[16], [3], [9], [0]])


def gradients_of(model, batches, **options):
    return jax.jit(functools.partial(gradients, model.config, **options))(*partition(model.params), batches)


def test_accumulating_rematerialising_and_scaling_leave_the_gradient_as_it_is(small):
    whole, metrics = gradients_of(small, Batch.from_token_ids(IDS, VALID), remat=False)
    halves = [Batch.from_token_ids(IDS[rows], VALID[rows]) for rows in (slice(2), slice(2, 4))]
    summed, summed_metrics = gradients_of(small, halves, loss_scale=256.0)
    assert metrics.tokens == summed_metrics.tokens == 15 + 2 + 8
    assert_close((summed, summed_metrics.loss), (whole, metrics.loss))


def test_the_loss_in_runs_is_the_whole_loss_and_never_holds_all_logits(small):
    rng = np.random.default_rng(0)
    hidden, targets = rng.normal(size=(2, 501, 36)).astype(np.float32), token_ids(2, 501)
    weights, head = rng.random((2, 501), np.float32), small.params["decoder"]["head"]

    def in_runs(head, hidden):
        found = logprobs_of(small.config.decoder, {"head": head}, hidden, targets, most_logits=20 * VOCAB)
        return -(found * weights).sum()

    def whole(head, hidden):
        return (optax.softmax_cross_entropy_with_integer_labels(hidden @ head["weight"].T, targets) * weights).sum()

    ours, plain = (jax.jit(jax.value_and_grad(f, (0, 1))).lower(head, hidden).compile() for f in (in_runs, whole))
    assert_close(ours(head, hidden), plain(head, hidden))
    assert ours.memory_analysis().temp_size_in_bytes < targets.size * VOCAB * 4


def test_any_optimiser_learns_and_a_step_that_is_not_finite_changes_nothing(small):
    optimizer, (trainable, frozen) = optax.lion(3e-3), partition(small.params, freeze=["embedding", "*_norm"])
    step = jax.jit(functools.partial(train_step, small.config, optimizer))
    state, batch, seen = TrainState.start(trainable, optimizer), Batch.from_token_ids(IDS, VALID), []
    for _ in range(20):
        state, metrics = step(state, frozen, batch)
        seen.append(metrics.loss)
    assert state.step == 20 and seen[-1] < seen[0] / 4
    after, metrics = step(state, frozen, dataclasses.replace(batch, weights=batch.weights * np.nan))
    assert not metrics.finite
    jax.tree.map(np.testing.assert_array_equal, after, state)


@pytest.mark.parametrize("optimizer", [optax.contrib.prodigy(estim_lr0=0.01), optax.polyak_sgd(), optax.lbfgs()])
def test_optimisers_that_keep_the_weights_or_need_the_loss(small, optimizer):
    trainable, frozen = partition(small.params, freeze=["embedding", "blocks"])
    step = jax.jit(functools.partial(train_step, small.config, optimizer), donate_argnums=0)
    state, batch, seen = TrainState.start(trainable, optimizer), Batch.from_token_ids(IDS, VALID), []
    for _ in range(15):
        state, metrics = step(state, frozen, batch)
        seen.append(metrics.loss)
    assert seen[-1] < 0.9 * seen[0]


def test_an_adapter_over_a_quantised_base_has_the_gradient_of_one_over_its_rounded_weights(small_folder):
    quantized = zoo.load(small_folder, dtype="float32", quantize="int4")
    with pytest.raises(zoo.InputError, match="quantised, and cannot train"):
        partition(quantized.params)
    over, plain = (stirred(model.with_lora(2)) for model in (quantized, widened(quantized)))
    batch = Batch.from_token_ids(IDS, VALID)
    found, expected = gradients_of(over, batch)[0], gradients_of(plain, batch)[0]
    assert len(found) == 2 * 7
    assert_close(found, expected)
    assert_close(over.merged().params, plain.merged().params)


def test_patterns_match_whole_steps_of_a_name(hybrid):
    trainable, _ = partition(hybrid.params, freeze=["tower", "blocks.1", "router"])
    assert not [name for name in trainable if name.startswith(("tower", "decoder.blocks.1")) or "router" in name]
    assert "decoder.blocks.2.feed_forward.experts.down" in trainable
    with pytest.raises(zoo.InputError, match="'towe' matches no weight"):
        partition(hybrid.params, freeze="towe")
    with pytest.raises(zoo.InputError, match="nothing to train"):
        partition(hybrid.params, freeze="*")


def test_a_compiled_step_equals_the_pure_one_and_compiles_each_kind_of_layer_once(small):
    decoder = dataclasses.replace(small.config.decoder, blocks=small.config.decoder.blocks * 4)
    model = zoo.random(dataclasses.replace(small.config, decoder=decoder), dtype="float32")
    optimizer, (trainable, frozen) = optax.polyak_sgd(), partition(model.params, freeze=["embedding", "blocks.0"])
    state = TrainState.start(trainable, optimizer)
    halves = [Batch.from_token_ids(IDS[rows], VALID[rows]) for rows in (slice(2), slice(2, 4))]
    expected = jax.jit(functools.partial(train_step, model.config, optimizer))(state, frozen, halves)
    step = compiled_step(model.config, optimizer, state, frozen)
    with compilations() as names:
        state, metrics, _ = step(state, halves)
        assert_close((state.trainable, metrics.loss), (expected[0].trainable, expected[1].loss))
        count = len(names)
        step(state, halves)
    # Forwards for the frozen layer and for the others, and backwards for those alone.
    assert names.count("jit(layer)") == 3 and len(names) == count


def test_a_compiled_step_takes_a_lone_batch_and_follows_the_callers_context(small):
    optimizer, (trainable, frozen) = optax.sgd(0.0), partition(small.params, freeze=["embedding", "blocks"])
    state, batch = TrainState.start(trainable, optimizer), Batch.from_token_ids(IDS, VALID)
    step = compiled_step(small.config, optimizer, state, frozen)
    state, exact, _ = step(state, batch)
    with bfloat16_rounding(True):
        assert 1e-6 < abs(step(state, batch)[1].loss / exact.loss - 1) < 1e-2
