"""Adapters that cannot be made, loaded or saved say why."""

import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import zoo
from tests.support.tiny import HYBRID, edit_json, replaced, token_ids
from tests.support.training import stirred
from zoo.training import partition


@pytest.fixture
def adapter(small, tmp_path):
    small.with_lora(2).save_adapter(tmp_path / "adapter")
    return tmp_path / "adapter"


def test_a_new_adapter_changes_nothing(small):
    np.testing.assert_array_equal(small.with_lora(2).logits(token_ids(1, 5)), small.logits(token_ids(1, 5)))


def test_experts_and_the_tower_are_adapted_only_when_named(hybrid):
    def names(**options):
        return " ".join(partition(hybrid.with_lora(1, **options).params)[0])

    assert "experts" not in names() + names(targets="down_proj") and "tower" not in names()
    assert "experts.gate_up" in names(targets="experts") and "tower" in names(targets="visual")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 0}, "rank must be"),
        ({"alpha": -1}, "alpha must be"),
        ({"targets": "query"}, "'query' matches no"),
        ({"targets": None}, "targets must be a pattern"),
    ],
)
def test_bad_options(small, options, message):
    with pytest.raises(zoo.InputError, match=message):
        small.with_lora(**options)


def test_nothing_is_dropped_or_overwritten_without_a_word(small, adapter, tmp_path):
    adapted = small.with_adapter(adapter)
    for call, message in [
        (lambda: adapted.save(tmp_path / "model"), "save_adapter"),
        (lambda: adapted.save_adapter(adapter), "holds an adapter already"),
        (adapted.with_lora, "has an adapter already"),
        (small.merged, "has no adapter"),
        (lambda: zoo.load(adapter), "is an adapter"),
        (lambda: small.with_adapter(tmp_path), "has no adapter_config.json"),
    ]:
        with pytest.raises(zoo.ZooError, match=message):
            call()


@pytest.mark.parametrize(("key", "value"), [("use_dora", True), ("peft_type", "IA3"), ("init_lora_weights", "pissa")])
def test_other_kinds_of_adapter_are_refused(small, adapter, key, value):
    edit_json(adapter / "adapter_config.json", **{key: value})
    with pytest.raises(zoo.ConfigError, match=key):
        small.with_adapter(adapter)


def test_settings_and_files_that_are_not_applied_get_a_warning(small, adapter):
    edit_json(adapter / "adapter_config.json", use_future=True, other_future=None)
    (adapter / "chat_template.jinja").write_text("{{ messages[0].content }}")
    with pytest.warns(UserWarning) as caught:
        small.with_adapter(adapter)
    settings, template = (str(warning.message) for warning in caught)
    assert settings.endswith("does not know: use_future") and "another chat_template.jinja" in template


@pytest.mark.parametrize("square", [False, True])
@pytest.mark.parametrize("version", [None, "0.18.1"])
def test_expert_factors_in_pefts_older_layout(tmp_path, square, version):
    """There an expert's B @ A is [inputs, outputs], and A is the factor that has the outputs."""
    block = HYBRID.decoder.blocks[1]
    block = replaced(block, "feed_forward.width", 20) if square else block
    base = zoo.random(replaced(HYBRID, "decoder.blocks", (block,)), dtype="float32")
    assert (
        len(set(base.params["decoder"]["blocks"][0]["feed_forward"]["experts"]["gate_up"].shape[1:])) == 1
    ) == square
    model = stirred(base.with_lora(2, targets="experts"))
    model.save_adapter(tmp_path)
    ours, older = load_file(tmp_path / "adapter_model.safetensors"), {}
    for name in (name for name in ours if "lora_A" in name):
        a, b = ours[name], ours[name.replace("lora_A", "lora_B")]
        older[name] = b.reshape(len(b), 2, 7).transpose(2, 1, 0).reshape(14, -1).copy()
        older[name.replace("lora_A", "lora_B")] = a.reshape(7, 2, -1).transpose(2, 1, 0).reshape(-1, 14).copy()
    save_file(older, tmp_path / "adapter_model.safetensors")
    edit_json(tmp_path / "adapter_config.json", peft_version=version)
    jax.tree.map(np.testing.assert_array_equal, base.with_adapter(tmp_path).params, model.params)


def test_tensors_that_do_not_fit_are_named(small, adapter):
    file = adapter / "adapter_model.safetensors"
    tensors, name = load_file(file), "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"
    for change, message in [
        ({name: np.zeros((2, 5), np.float32)}, r"q_proj.lora_A.weight is \[2, 5\]"),
        ({name: tensors[name] * np.nan}, "holds NaN"),
        ({name.replace(".0.", ".7."): tensors[name]}, r"no LoRA factors .*layers\.7"),
    ]:
        save_file(tensors | change, file)
        with pytest.raises(zoo.CheckpointError, match=message):
            small.with_adapter(adapter)
    shutil.move(file, adapter / "adapter_model.bin")
    with pytest.raises(zoo.CheckpointError, match="pickled"):
        small.with_adapter(adapter)
