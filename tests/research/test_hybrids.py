"""New decoders: made from a config, trained and saved."""

import dataclasses
import json

import jax
import numpy as np
import optax
import pytest

import zoo
from tests.research.support import IDS, LING_LIKE
from tests.support.tiny import edit_json
from zoo.configs.decoder import AttentionConfig, DeltaNetConfig, MlpConfig, MoeConfig
from zoo.configs.presets import PRESETS
from zoo.configs.rope import RopeConfig, YarnScaling
from zoo.families.registry import read_config, write_config

PARTS = {"vocab_size": 256, "width": 24, "mixers": [AttentionConfig(2, 1, 8)], "feed_forwards": MlpConfig(20)}


def test_plain_optax_trains_a_hybrid_that_then_saves(tmp_path):
    layers = {
        "mixers": [DeltaNetConfig(1, 2, 6, 6), *PARTS["mixers"]],
        "feed_forwards": [MlpConfig(20), MoeConfig(4, 2, 8)],
    }
    model, optimizer = zoo.random(zoo.hybrid(**PARTS | layers), dtype="float32"), optax.adam(1e-2)
    # What follows a 0 depends on the token before it.
    ids = np.array([[1, 0, 2, 0, 3, 0, 4, 0] * 2])

    def loss(params):
        return optax.softmax_cross_entropy_with_integer_labels(model.logits_fn(params, ids)[:, :-1], ids[:, 1:]).mean()

    @jax.jit
    def step(params, state):
        value, gradient = jax.value_and_grad(loss)(params)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(params, updates), state, value

    params, state, losses = model.params, jax.jit(optimizer.init)(model.params), []
    for _ in range(60):
        params, state, value = step(params, state)
        losses.append(float(value))
    assert abs(losses[0] - np.log(256)) < 1.5
    assert losses[-1] < 0.05
    assert not any(map(np.array_equal, jax.tree.leaves(params), jax.tree.leaves(model.params)))

    dataclasses.replace(model, params=params).prune_experts({1: range(4)}).save(tmp_path / "trained")
    loaded = zoo.load(tmp_path / "trained", dtype="float32")
    assert loaded.config == model.config
    assert all(map(np.array_equal, jax.tree.leaves(loaded.params), jax.tree.leaves(params)))
    loaded.prune_experts({1: [0, 3]}).save(tmp_path / "pruned")
    assert zoo.load(tmp_path / "pruned").config.decoder.blocks[1].feed_forward.experts == 2
    edit_json(tmp_path / "trained/config.json", version=2)
    with pytest.raises(zoo.ConfigError, match="version is 2, written by a later zoo"):
        zoo.load(tmp_path / "trained")


def test_the_residual_stream_starts_at_unit_size_at_any_depth():
    model = zoo.random(zoo.hybrid(**PARTS | {"mixers": PARTS["mixers"] * 24}), dtype="float32")
    assert all(0.8 < np.std(np.asarray(hidden)) < 1.5 for hidden in model.probe(IDS, "hidden")["hidden"].values())


def test_the_format_holds_every_decoder():
    stretched = zoo.hybrid(**PARTS, rope=RopeConfig(4, scaling=YarnScaling(4.0, 64, 1.1)), tied_head=True)
    for decoder in (stretched.decoder, LING_LIKE.decoder, *(preset.decoder for preset in PRESETS.values())):
        config = dataclasses.replace(LING_LIKE, decoder=decoder)
        assert read_config(json.loads(json.dumps(write_config(config)))) == config
    assert stretched.decoder.rope.scaling == YarnScaling(4.0, 64, 1.1)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("kind", "mamba", r"decoder.blocks\[1\].mixer is of the kind 'mamba', which no mixer has"),
        ("haeds", 3, "haeds is not known; the keys here are heads"),
        ("heads", None, "heads is missing"),
        ("heads", 0.5, "heads must be a whole number"),
    ],
)
def test_bad_files(key, value, message):
    values = write_config(LING_LIKE)
    values["decoder"]["blocks"][1]["mixer"][key] = value
    with pytest.raises(zoo.ConfigError, match=message):
        read_config(values)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mixers": []}, "mixers must be a list of one or more of AttentionConfig"),
        ({"mixers": ["attention"]}, "mixers must be"),
        ({"feed_forwards": [MlpConfig(8)] * 2}, "1 mixers, but 2 feed_forwards"),
        ({"width": 0}, "width must be a whole number of at least 1"),
        ({"rope": RopeConfig(10)}, "rotary width 10"),
    ],
)
def test_bad_configs(changes, message):
    with pytest.raises(zoo.ConfigError, match=message):
        zoo.hybrid(**PARTS | changes)
