"""`zoo verify` passes what is right, and names the place of a fault that is planted on our side."""

import dataclasses
import gc
import json
import shutil
import sys
import weakref

import numpy as np
import pytest

import zoo
from tests.support.fp8 import write_fp8
from tests.support.stored import read_tensors, with_tensors
from tests.support.tiny import DENSE, HYBRID, edit_json
from zoo.checkpoint.read import WeightReader
from zoo.cli import main
from zoo.configs.presets import PRESETS
from zoo.families.registry import write_config
from zoo.inputs.tokenizer import Tokenizer
from zoo.verification import trace
from zoo.verification.report import Step


@pytest.fixture
def reference():
    return pytest.importorskip("tests.support.reference")


@pytest.fixture
def plant(monkeypatch):
    """Changes one weight as we read it."""

    def plant(dotted, change=lambda weight: weight * 1.01):
        whole = WeightReader.whole

        def faulty(self, path, *others):
            weight = whole(self, path, *others)
            return change(weight) if ".".join(map(str, path)) == dotted else weight

        monkeypatch.setattr(WeightReader, "whole", faulty)

    return plant


def differing(result):
    return [step.name for step in result.steps if step.error > result.tolerance]


@pytest.mark.usefixtures("reference")
def test_the_demo_passes_and_the_command_reports_a_fault(plant, capsys):
    assert main(["verify", "demo"]) == 0
    *steps, verdict = capsys.readouterr().out.splitlines()
    expected = "token ids, pixels, positions, tower block 0, tower merger, embeddings, layer 0, layer 1, final norm"
    assert ", ".join(line.split("  ")[0] for line in steps) == f"{expected}, logits"
    assert verdict.startswith("Every step agrees with transformers")
    plant("decoder.blocks.1.mixer.out.weight")
    assert main(["verify", "demo"]) == 3
    assert capsys.readouterr().out.endswith("is: layer 1.\n")


@pytest.mark.hub
@pytest.mark.usefixtures("reference")
def test_trained_weights_pass():
    result = zoo.verify("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert result.passed and len(result.steps) == 34, result


@pytest.mark.parametrize(
    ("name", "weight", "step"),
    [
        ("qwen3_moe", "decoder.embedding.weight", "embeddings"),
        ("qwen3_moe", "decoder.blocks.0.feed_forward.experts.down", "layer 0"),
        ("qwen3_moe", "decoder.blocks.2.mixer.qkv.weight", "layer 2"),
        ("qwen3_moe", "decoder.norm.weight", "final norm"),
        ("qwen3_moe", "decoder.head.weight", "logits"),
        ("qwen3_vl", "tower.deepstack_mergers.1.mlp.up.weight", "deepstack merger 1"),
        ("qwen2_5_vl", "tower.blocks.2.mlp.down.weight", "tower block 2"),
    ],
)
def test_a_fault_shows_in_its_own_step_and_no_other(saved, plant, name, weight, step):
    folder = saved(name).folder
    plant(weight)
    result = zoo.verify(folder)
    assert not result and result.first_difference == step and differing(result) == [step]


def test_wrong_tokens_are_shown_and_the_layers_still_compared(saved, monkeypatch):
    encode = Tokenizer.encode_escaped

    def wrongly(*given, **options):
        ids = encode(*given, **options)
        return [*ids[:5], 7, *ids[6:]]

    monkeypatch.setattr(Tokenizer, "encode_escaped", wrongly)
    result = zoo.verify(saved("qwen3_moe").folder)
    assert differing(result) == ["token ids"] and result.steps[-1].name == "logits"
    assert result.steps[0].note.startswith("from token 5 on, ours are [7, ")


def test_a_picture_of_another_size_ends_the_comparison(saved, monkeypatch):
    prepare = zoo.Model.prepare
    smaller = {"image_options": {"max_pixels": 150**2}}
    monkeypatch.setattr(zoo.Model, "prepare", lambda *given, **options: prepare(*given, **options, **smaller))
    result = zoo.verify(saved("qwen2_5_vl").folder)
    assert differing(result) == [step.name for step in result.steps] == ["token ids", "pixels"]


def test_a_tie_between_experts_is_no_difference_but_a_wrong_choice_is(saved, plant, tmp_path, monkeypatch):
    routing, tensors = (
        pytest.importorskip("zoo.verification.reference.routing"),
        read_tensors(saved("qwen3_moe").folder),
    )
    router = tensors["model.layers.2.mlp.gate.weight"]
    router[1:] = router[0] * (1 + 1e-7 * np.arange(1, 7, dtype=np.float32))[:, None]
    folder = with_tensors(saved("qwen3_moe").folder, tmp_path / "tied", tensors)
    plant("decoder.blocks.2.feed_forward.router.weight", lambda weight: weight[::-1])
    result = zoo.verify(folder)
    assert result.passed and result.steps[4].note.startswith("experts tied for"), result

    wrong = zoo.verify(saved("qwen3_moe").folder)
    assert differing(wrong) == ["layer 2"] and wrong.steps[4].note.startswith("other experts for")
    monkeypatch.setattr(routing, "TIE", 0.0)
    assert differing(zoo.verify(folder)) == ["layer 2"]


def test_neither_side_holds_all_its_layers(saved, monkeypatch, quick_collections):
    streamed = pytest.importorskip("zoo.verification.reference.streamed")
    monkeypatch.setattr(streamed, "BYTES_AT_ONCE", 1)
    ours, theirs, alive = [], [], []
    read, load = trace._BlocksOnDisk.__getitem__, streamed.Streamed._load

    def watched_read(self, index):
        layer = read(self, index)
        ours.append(weakref.ref(layer["mixer"]["out"]["weight"]))
        alive.append(sum(one() is not None for one in ours))
        return layer

    def watched_load(self, names):
        weights = load(self, names)
        theirs.extend(weakref.ref(one.untyped_storage()) for name, one in weights.items() if "o_proj" in name)
        gc.collect()
        alive.append(sum(one() is not None for one in theirs))
        return weights

    monkeypatch.setattr(trace._BlocksOnDisk, "__getitem__", watched_read)
    monkeypatch.setattr(streamed.Streamed, "_load", watched_load)
    assert zoo.verify(saved("qwen3_moe").folder).passed
    assert len(alive) == 6 and max(alive[:3]) <= 2 and alive[3:] == [1, 1, 1]


def test_fp8_with_no_tokenizer_and_an_override(saved, tmp_path):
    folder, _ = write_fp8(saved("qwen3_moe").folder, tmp_path, r"proj\.weight", block=(2, 2))
    (folder / "tokenizer.json").unlink()
    result = zoo.verify(folder, overrides={"rms_norm_eps": 0.1})
    assert result.passed and result.steps[0].name == "embeddings", result


def test_the_code_in_a_checkpoint_is_not_run(saved, tmp_path):
    folder = shutil.copytree(saved("qwen3_moe").folder, tmp_path / "custom")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_json(folder / "config.json", auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.Tokenizer", None]})
    assert zoo.verify(folder).passed and not (tmp_path / "ran").exists()


@pytest.mark.usefixtures("reference")
def test_lings_text_model(tmp_path):
    from tests.support import ling

    sizes = {"num_hidden_layers": 2, "expert_swiglu_limit_list": [0, 0.6], "share_expert_swiglu_limit_list": [0, 0.4]}
    result = zoo.verify(
        ling.write_published(tmp_path, ling.text_peer(**sizes), ling.TEXT | ling.PUBLISHED_TEXT | sizes)
    )
    assert result.passed, result


@pytest.mark.usefixtures("reference")
def test_a_vae_as_a_folder_and_as_one_file(plant, tmp_path):
    from tests.vae.support import VARIANTS, build_reference
    from tests.vae.test_single_file import in_ldm_layout, save_file

    peer = build_reference(tmp_path / "vae", VARIANTS["plain"][0])
    small = np.random.default_rng(0).integers(0, 256, (15, 22, 3), np.uint8)
    save_file(in_ldm_layout(peer, "first_stage_model."), tmp_path / "whole.sft")
    assert zoo.verify(tmp_path / "whole.sft", image=small, overrides={"norm_num_groups": 3}).passed
    plant("encoder.mid.attention.out.weight")
    plant("decoder.levels.1.blocks.0.second.conv.weight")
    faults = ["encoder.mid_block.attentions.0", "decoder.up_blocks.1.resnets.0"]
    assert differing(zoo.verify(tmp_path / "vae", image=small)) == faults


def uneven(config):
    first, *others = config.decoder.blocks
    first = dataclasses.replace(first, feed_forward=dataclasses.replace(first.feed_forward, experts=5))
    return dataclasses.replace(config, decoder=dataclasses.replace(config.decoder, blocks=(first, *others)))


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        *(
            (write_config(next(c for c in PRESETS.values() if c.family == family)), f"transformers has no {family}")
            for family in ("bailing_moe_v3_vl", "fish_omni")
        ),
        (write_config(uneven(HYBRID)), "unequal numbers of experts"),
        (write_config(DENSE) | {"quantization_config": {"quant_method": "zoo", "version": 1}}, "quantised by zoo"),
    ],
)
def test_no_reference_is_said_before_any_weight_is_needed(tmp_path, values, reason):
    (tmp_path / "config.json").write_text(json.dumps(values))
    with pytest.raises(zoo.NoReferenceError, match=reason):
        zoo.verify(tmp_path)


@pytest.mark.parametrize("model", ["demo", "demo-vae"])
def test_a_missing_extra_is_named(model, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert main(["verify", model]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "torch" in line and "`reference` extra" in line


def test_one_huge_token_hides_no_other_and_nan_differs():
    theirs = np.array([[1e6, 0], [3, 4], [0, 0]])
    assert Step.of_vectors("", theirs * [[1], [0.9], [1]], theirs).error == pytest.approx(0.1 / 3**0.5)
    assert Step.of_vectors("", theirs * np.nan, theirs).error == np.inf
