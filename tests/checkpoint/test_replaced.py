"""`save` writes the model as it is, after `dataclasses.replace` too."""

import dataclasses
import json

import numpy as np
import pytest

import zoo
from tests.support.tiny import edit_json, replaced, token_ids
from zoo.inputs.chat import ChatTemplate


def reloaded(model, folder):
    model.save(folder)
    return zoo.load(folder, dtype="float32")


@pytest.mark.parametrize("name", ["hybrid", "dense"])
@pytest.mark.parametrize(("path", "value"), [("norm.eps", 0.1), ("rope.theta", 7.0), ("context_length", 64)])
def test_another_config_is_saved(request, tmp_path, name, path, value):
    model = replaced(request.getfixturevalue(name), f"config.decoder.{path}", value)
    again = reloaded(model, tmp_path / "saved")
    assert again.config == model.config == model.processor.config
    np.testing.assert_array_equal(again.logits(token_ids(1, 5)), model.logits(token_ids(1, 5)))


def test_other_keys_stay_and_pruning_keeps_the_change(hybrid, tmp_path):
    hybrid.save(tmp_path / "first")
    edit_json(tmp_path / "first/config.json", architectures=["Mine"])
    model = replaced(zoo.load(tmp_path / "first", dtype="float32"), "config.decoder.norm.eps", 0.1)
    pruned = model.prune_experts({layer: range(4) for layer in range(3)})
    assert reloaded(pruned, tmp_path / "second").config == pruned.config
    assert json.loads((tmp_path / "second/config.json").read_text())["architectures"] == ["Mine"]


def test_a_model_with_fewer_layers_is_saved_without_the_others(dense, tmp_path):
    decoder = dense.params["decoder"]
    model = replaced(dense, "config.decoder.blocks", dense.config.decoder.blocks[:1])
    model = dataclasses.replace(model, params={"decoder": decoder | {"blocks": {0: decoder["blocks"][0]}}})
    assert reloaded(model, tmp_path / "saved").config == model.config


def test_a_config_that_its_family_cannot_describe_is_refused(dense, tmp_path):
    with pytest.raises(zoo.ConfigError, match="cannot describe"):
        replaced(dense, "config.decoder.norm.zero_centered", True).save(tmp_path / "saved")
    assert not list(tmp_path.iterdir())


def test_another_processor_and_other_defaults_are_saved(hybrid, tmp_path):
    model = replaced(hybrid, "processor.template", ChatTemplate("{{ messages[0].content }}!"))
    model = replaced(model, "processor.tokenizer", zoo.load("demo").tokenizer)
    model = replaced(model, "processor.sight.images.max_pixels", 2**12)
    eos = (model.tokenizer.eos_token_id,)
    model = dataclasses.replace(model, defaults=dataclasses.replace(model.defaults, temperature=0.5, eos_token_ids=eos))
    again = reloaded(model, tmp_path / "saved")
    assert (again.processor.sight, again.defaults) == (model.processor.sight, model.defaults)
    assert again.processor.template.sources == model.processor.template.sources
    assert again.tokenizer.encode("How many") == model.tokenizer.encode("How many") != list(b"How many")
    with pytest.warns(UserWarning, match="no place for this model's defaults.seed$"):
        replaced(model, "defaults.seed", 3).save(tmp_path / "seeded")
