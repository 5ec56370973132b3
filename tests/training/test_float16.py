"""The loss scale of float16 follows the gradients."""

import dataclasses
import functools
import json

import jax
import numpy as np
import optax

import zoo
from tests.support.tiny import token_ids
from tests.support.training import chat
from zoo.training import Batch, TrainState, partition, train_step, trainer
from zoo.training.checkpoints import restore_state, save_state

ROWS = [{"messages": chat(word, word.upper())} for word in ("ant", "bee")]


def logged(folder):
    return [json.loads(line) for line in (folder / "loss.jsonl").read_text().splitlines()]


def test_an_overflow_lowers_the_scale_and_no_example_is_lost(small, small_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "_FIRST_LOSS_SCALE", 2.0**24)
    half, recipe = zoo.load(small_folder, dtype="float16"), {"batch_size": 1, "learning_rate": 0.001}
    zoo.finetune(half, ROWS, tmp_path / "half", steps=3, **recipe)
    zoo.finetune(small, ROWS, tmp_path / "whole", steps=3, **recipe)
    found, expected = logged(tmp_path / "half"), logged(tmp_path / "whole")
    assert found[0]["overflows"] > 0 and found[0]["loss_scale"] == 2.0 ** (24 - found[0]["overflows"])
    for key in ("step", "loss", "gradient_norm"):
        np.testing.assert_allclose([entry[key] for entry in found], [entry[key] for entry in expected], rtol=0.02)
    zoo.finetune(half, ROWS, tmp_path / "half", steps=4, resume=True, **recipe)
    *_, third, fourth = logged(tmp_path / "half")
    assert fourth["loss_scale"] == third["loss_scale"] / 2 ** fourth["overflows"]


def test_the_scale_rises_again_and_a_checkpoint_without_one_restores(small, tmp_path):
    optimizer, (trainable, frozen) = optax.sgd(0.1), partition(small.params)
    start = TrainState.start(trainable, optimizer, loss_scale=8)
    step, batch = jax.jit(functools.partial(train_step, small.config, optimizer)), Batch.from_token_ids(token_ids(1, 5))
    state, _ = step(dataclasses.replace(start, step=start.step + 98), frozen, batch)
    assert state.loss_scale == 8 and step(state, frozen, batch)[0].loss_scale == 16
    save_state(tmp_path, dataclasses.replace(state, loss_scale=None))
    restored, _ = restore_state(tmp_path, start)
    assert (restored.step, restored.loss_scale) == (99, 8)
