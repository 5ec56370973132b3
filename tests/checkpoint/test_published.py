"""Configs and tensor indexes of real checkpoints. Their chat templates are in tests/inputs."""

import dataclasses
import json
import re

import pytest

import zoo
from tests.support.published import published_files, published_folder
from zoo.configs.fields import Fields
from zoo.configs.presets import PRESETS
from zoo.configs.quantization import Format, read_fp8_format
from zoo.engine.settings import read_defaults
from zoo.families.prefixes import Prefixes
from zoo.families.registry import family_of, read_config, read_sight
from zoo.inputs.chat import read_chat_template

pytestmark = pytest.mark.filterwarnings("error:config.json has keys", "error:generation_config.json sets")


def published_config(name, *without):
    values = json.loads(published_files(name)["config.json"])
    return read_config({key: value for key, value in values.items() if key not in without})


@pytest.mark.parametrize(
    ("name", "preset"),
    [
        *((name, name) for name in ("qwen3-0.6b", "qwen3-4b", "qwen3-30b-a3b", "qwen3.5-0.8b", "qwen3.5-9b")),
        ("qwen3.5-35b-a3b", "qwen3.5-35b-a3b"),
        ("qwen3.6-35b-a3b", "qwen3.5-35b-a3b"),
        ("qwen2.5-vl-7b-instruct", "qwen2.5-vl-7b"),
        ("qwen3-vl-8b-instruct", "qwen3-vl-8b"),
        ("qwen3-vl-8b-finetune", "qwen3-vl-8b"),
        ("qwen3-vl-30b-a3b-thinking", "qwen3-vl-30b-a3b"),
    ],
)
def test_presets_are_the_published_configs(name, preset):
    assert published_config(name) == PRESETS[preset]


@pytest.mark.parametrize(
    "name",
    [
        *("qwen3-0.6b", "qwen3-30b-a3b", "qwen3-embedding-0.6b", "qwen3.5-0.8b", "qwen3.5-35b-a3b"),
        *("qwen2.5-vl-3b-instruct", "qwen3-vl-2b-instruct", "qwen3-vl-4b-instruct", "qwen3-vl-8b-instruct"),
        *("../published-next/lfm2-350m", "../published-next/lfm2.5-24b-a2b"),
        *(f"../published-next/{name}" for name in ("glm-ocr", "lfm2-vl-d1-3b")),
    ],
)
def test_without_an_index_the_parameter_count_is_transformers(name):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = transformers.AutoConfig.from_pretrained(published_folder(name))
    with torch.device("meta"):
        peer = getattr(transformers, config.architectures[0])(config)
    report = zoo.inspect(published_folder(name))
    biases = sum(buffer.numel() for key, buffer in peer.named_buffers() if key.endswith("expert_bias"))
    assert sum(report.parameters.values()) == peer.num_parameters() + biases
    assert "has neither model.safetensors" in report.problems[0]


@pytest.mark.parametrize(
    ("name", "skipped"),
    [
        ("qwen3-4b", 0),
        ("qwen3.5-9b", 15),
        ("qwen3.6-35b-a3b", 19),
        ("qwen3.5-18b-reap-a3b", 0),
        ("qwen2.5-vl-7b-instruct", 0),
        ("qwen3-vl-8b-finetune", 0),
        ("qwen3-vl-30b-a3b-thinking", 0),
    ],
)
def test_every_name_is_accounted_for(tmp_path, name, skipped):
    files = published_files(name)
    for file in ("config.json", "model.safetensors.index.json"):
        (tmp_path / file).write_bytes(files[file])
    index, report = json.loads(files["model.safetensors.index.json"]), zoo.inspect(tmp_path)
    assert report.problems == ()
    assert (report.used_tensors, len(report.skipped_tensors)) == (len(index["weight_map"]) - skipped, skipped)
    if not skipped:
        assert 2 * sum(report.parameters.values()) == index["metadata"]["total_size"]


@pytest.mark.parametrize("name", ["qwen3-4b", "qwen3.6-35b-a3b", "qwen2.5-vl-7b-instruct", "qwen3-vl-30b-a3b-thinking"])
def test_a_random_model_is_saved_under_the_published_names(name):
    config, index = published_config(name), json.loads(published_files(name)["model.safetensors.index.json"])
    assert set(family_of(config).name_table(config, {}).by_name()) == {
        tensor for tensor in index["weight_map"] if not tensor.startswith("mtp.")
    }


@pytest.mark.parametrize("name", ["qwen3.5-9b", "qwen3.6-35b-a3b"])
def test_the_draft_head_takes_every_published_tensor_of_its_own(name):
    config, index = published_config(name), json.loads(published_files(name)["model.safetensors.index.json"])
    listing = dict.fromkeys(tensor for tensor in index["weight_map"] if tensor.startswith("mtp."))
    assert family_of(config).draft_head(config.decoder, listing)[1].problems(listing) == []


def test_the_qwen2_decoder_against_the_one_inside_qwen2_5_vl():
    files = published_files("qwen2.5-vl-7b-instruct")
    values = {k: v for k, v in json.loads(files["config.json"]).items() if k not in ("vision_config", "rope_scaling")}
    config = read_config(values | {"model_type": "qwen2"})
    names = [name for name in json.loads(files["model.safetensors.index.json"])["weight_map"] if "visual" not in name]
    assert family_of(config).name_table(config, {}).problems(dict.fromkeys(names)) == []
    seeing = PRESETS["qwen2.5-vl-7b"].decoder
    assert dataclasses.replace(config.decoder, rope=seeing.rope) == seeing


def fp8_listing():
    listing = published_files("qwen3-vl-30b-a3b-thinking-fp8")["tensor-listing.txt"].decode()
    found = re.findall(r"^((?:model|lm_head)\.[\w.]+)\D+?([\d, ]+)[\])]", listing, re.MULTILINE)
    return {name: tuple(map(int, re.findall(r"\d+", shape))) for name, shape in found}


def test_shapes_of_fused_experts_in_both_orders():
    rows = published_files("qwen3.6-35b-a3b")["shard-25-shapes.tsv"].decode().splitlines()
    newer = {name: tuple(map(int, shape.split(","))) for name, _, shape in map(str.split, rows) if "mtp" not in name}
    older = {name: shape for name, shape in fp8_listing().items() if "scale_inv" not in name}
    assert (len(newer), len(older)) == (19, 882)
    for preset, shapes in (("qwen3.5-35b-a3b", newer), ("qwen3-vl-30b-a3b", older)):
        for known in (shapes, {}):
            entries = family_of(PRESETS[preset]).name_table(PRESETS[preset], known).by_name()
            assert {name: entries[name].shape for name in shapes} == shapes


def test_published_fp8():
    for name in ("qwen3-30b-a3b-fp8", "qwen3-vl-30b-a3b-thinking-fp8"):
        files = published_files(name)
        fp8 = read_fp8_format(Fields(json.loads(files["config.json"])))
        assert fp8 == Format("fp8", 128, 128)
    listing = fp8_listing()
    table = Prefixes().name_table(published_config(name), listing, fp8)
    assert (table.stored_shapes(), len(listing)) == (listing, 882 + 48 * 6)


def test_generation_defaults():
    vl = read_defaults(published_files("qwen2.5-vl-7b-instruct"), None)
    assert (vl.temperature, vl.repetition_penalty, vl.eos_token_ids) == (1e-6, 1.05, (151_645, 151_643))
    assert read_defaults(published_files("qwen3.5-0.8b"), 248_046).eos_token_ids == (248_046, 248_044)


def listing_of(name):
    lines = published_files(name)["tensor-listing.txt"].decode().splitlines()
    return {line.split()[0]: tuple(json.loads(line.split(maxsplit=2)[2])) for line in lines}


@pytest.mark.parametrize("name", ["granite-3.1-1b-a400m-instruct", "smolvlm-256m-instruct", "gemma-4-26b-a4b"])
def test_names_and_shapes_of_published_listings(name):
    config = published_config(f"../published-next/{name}")
    assert family_of(config).name_table(config, {}).stored_shapes() == listing_of(f"../published-next/{name}")


def test_gemma_e2b_has_transformers_parameters_but_for_its_audio_tower():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    name = "../published-next/gemma-4-e2b-it"
    with torch.device("meta"):
        peer = transformers.Gemma4ForConditionalGeneration(
            transformers.AutoConfig.from_pretrained(published_folder(name))
        )
    theirs = {key: tuple(value.shape) for key, value in peer.state_dict().items() if key != "lm_head.weight"}
    table = family_of(config := published_config(name)).name_table(config, theirs)
    assert table.stored_shapes() == {key: shape for key, shape in theirs.items() if "audio" not in key}
    assert table.problems(theirs) == []


def test_qwen3_asr_in_the_publishers_layout():
    """transformers reads this config only once it is taken out from under "thinker_config"."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    name = "../published-next/qwen3-asr-0.6b"
    inner = json.loads(published_files(name)["config.json"])["thinker_config"]
    parts = {
        key: inner[key] | {"model_type": kind}
        for key, kind in [("text_config", "qwen3"), ("audio_config", "qwen3_asr_encoder")]
    }
    with torch.device("meta"):
        peer = transformers.Qwen3ASRForConditionalGeneration(transformers.Qwen3ASRConfig(**parts))
    theirs = {key: tuple(value.shape) for key, value in peer.state_dict().items() if key != "lm_head.weight"}
    assert family_of(config := published_config(name)).name_table(config, {}).stored_shapes() == theirs


@pytest.mark.parametrize(
    ("name", "unusual"), [("gemma-4-e2b-it", {}), ("lfm2-vl-450m", {"use_thumbnail": False}), ("qwen3-asr-0.6b", {})]
)
def test_published_settings_of_media(name, unusual):
    config = published_config(name := f"../published-next/{name}")
    assert read_sight(config, published_files(name)) == dataclasses.replace(read_sight(config, {}), **unusual)


def test_minicpm4():
    decoder = published_config("../published-next/minicpm4-8b").decoder
    assert (decoder.embedding_scale, decoder.logit_divisor, decoder.context_length) == (12, 16, 32_768)
    assert decoder.blocks[0].branch_scale == pytest.approx(0.24749, rel=1e-4)
    assert (decoder.rope.scaling.magnitude, len(decoder.rope.scaling.factors)) == (1, 64)


@pytest.mark.parametrize(("name", "model"), [("hunyuanocr-1.5", "HunyuanOCR"), ("deepseek-ocr-2", "DeepSeek-OCR")])
def test_models_that_are_still_to_come_are_refused_by_name(name, model):
    with pytest.raises(zoo.ConfigError, match=f"this is {model}"):
        published_config(f"../published-next/{name}")


def test_qwen3_8_and_its_reasoning_effort(hybrid):
    name = "../published-next/qwen3.8-27b"
    assert published_config(name).family == "qwen3_5"
    processor = dataclasses.replace(hybrid.processor, template=read_chat_template(published_files(name)))
    model = dataclasses.replace(hybrid, processor=processor)

    def shown(**options):
        return model.tokenizer.decode(model.prepare("Hi", **options).token_ids[0])

    assert shown() == shown(reasoning_effort="xhigh") != shown(reasoning_effort="low")
    assert shown(reasoning_effort="low") == shown(template_options={"reasoning_effort": "low"})
    (record,) = model.generate_rows([{"prompt": "Hi", "reasoning_effort": "medium"}], max_new_tokens=1)
    assert record["prompt_tokens"] == model.prepare("Hi", reasoning_effort="medium").token_ids.size
    with pytest.raises(zoo.InputError, match="Unexpected reasoning effort high"):
        shown(reasoning_effort="high")
    with pytest.raises(zoo.InputError, match="does not use reasoning_effort"):
        hybrid.prepare("Hi", reasoning_effort="low")
