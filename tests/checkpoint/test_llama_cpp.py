"""Files that llama.cpp wrote, against the checkpoints that it wrote them from."""

import json
import shutil
import unicodedata

import jax
import numpy as np
import pytest

import zoo
from tests.support import llama_cpp
from tests.support.compare import assert_close
from tests.support.stored import with_draft_head
from tests.support.tiny import edit_json, picture, token_ids
from zoo.api import drafting
from zoo.checkpoint.gguf.container import Container
from zoo.checkpoint.gguf.files import find_gguf
from zoo.checkpoint.gguf.vocabulary import tokenizer_files
from zoo.configs.fields import Fields
from zoo.configs.quantization import Format
from zoo.inputs.tokenizer import read_tokenizer

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
reference, ling = pytest.importorskip("tests.support.reference"), pytest.importorskip("tests.support.ling")

IDS = token_ids(2, 40)
TEXT, EXPERTS = reference.TEXT, reference.EXPERTS
LLAMA3 = reference.LLAMA3 | {"original_max_position_embeddings": 8192, "rope_theta": 500_000.0}
QWEN2_5_VL = reference.seeing(
    TEXT | {"rope_parameters": {"rope_theta": 300.0, "mrope_section": [1, 2, 2]}},
    reference.TOWER | {"depth": 4, "fullatt_block_indexes": [1, 3], "tokens_per_second": 2},
)
# The reference models, less what a GGUF file has no key for.
OPTIONS = {
    "llama": reference.MODELS["llama"][1]
    | {"rope_parameters": LLAMA3, "head_dim": 32, "max_position_embeddings": 2**16},
    "qwen2": TEXT | {"tie_word_embeddings": True},
    "qwen3_moe": TEXT | EXPERTS | {"norm_topk_prob": True},
    "qwen2_5_vl": QWEN2_5_VL,
    **dict.fromkeys(("qwen3", "granitemoe", "qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe")),
}
# No file holds these.
LIMITS = {"min_pixels": 4096, "max_pixels": 40_000}
SEEING = [*reference.VISION_MODELS, "ling"]


def conversions(source, target, *, sees, options=()):
    target.mkdir()
    # A GGUF vocabulary has to have a merge.
    pipeline = json.loads((source / "tokenizer.json").read_text())
    vocabulary = pipeline["model"]["vocab"] | {token["content"]: token["id"] for token in pipeline["added_tokens"]}
    merging = {"vocab": vocabulary | {"at": len(vocabulary)}, "merges": [["a", "t"]]}
    edit_json(source / "tokenizer.json", model=pipeline["model"] | merging)
    text = [source, "--outtype", "f32", "--outfile", target / "model.gguf", *options]
    return [text, [source, "--outtype", "f32", "--mmproj", "--outfile", target / "mmproj-F32.gguf"]][: 1 + sees]


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """A folder with each model under its name, and its GGUF files under "name-gguf"."""
    llama_cpp.source_tree()
    root, commands = tmp_path_factory.mktemp("converted"), []
    for name, options in OPTIONS.items():
        reference.save_model(name, root / name, options)
    shutil.move(with_draft_head(root / "qwen3_5_moe", root / "headed"), root / "qwen3_5_moe-headed")
    text = json.loads((root / "qwen3_5_moe/config.json").read_text())["text_config"]
    edit_json(root / "qwen3_5_moe-headed/config.json", text_config=text | {"mtp_num_hidden_layers": 1})
    ling.SeeingPeer().write(root / "ling")
    tower = ling.PUBLISHED_SEEING["vision_config"] | {"deepstack_visual_indexes": [], "patch_size": 16}
    edit_json(root / "ling/config.json", architectures=["BailingMoeV3VLForConditionalGeneration"], vision_config=tower)
    ling.IMAGE_PROCESSOR.save_pretrained(root / "ling")
    # The converter remembers --no-mtp, so the model that has a head goes first.
    for name in ("qwen3_5_moe-headed", *OPTIONS, "ling"):
        options = ["--no-mtp"] if name in ("qwen3_5", "qwen3_5_moe", "ling") else []
        commands += conversions(root / name, root / f"{name}-gguf", sees=name in SEEING, options=options)
    llama_cpp.convert(*commands)
    return root


@pytest.mark.parametrize("name", [*OPTIONS, "ling"])
def test_a_converted_model_is_the_one_that_it_was_made_from(converted, name):
    original, model = zoo.load(converted / name), zoo.load(converted / f"{name}-gguf/model.gguf")
    assert_close(model.logits(IDS), original.logits(IDS))
    media = {"images": [picture(128, 192)], "image_options": LIMITS} if name in SEEING else {}
    ours, theirs = (one.prepare("What is it? 12 ä", **media) for one in (model, original))
    np.testing.assert_array_equal(ours.token_ids, theirs.token_ids)
    assert_close(model.logits(ours), original.logits(theirs))


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl_moe", "qwen3_5", "ling"])
def test_without_its_tower_it_reads_text(converted, name, tmp_path):
    model = zoo.load(shutil.copy(converted / f"{name}-gguf/model.gguf", tmp_path))
    assert model.config.vision is None
    assert_close(model.logits(IDS), zoo.load(converted / name).logits(IDS))


def test_the_tower_is_chosen_by_kind_and_then_by_name(converted, tmp_path):
    shutil.copy(converted / "qwen3_5-gguf/model.gguf", tmp_path / "Mine-2B-Q8_0.gguf")
    shutil.copy(converted / "qwen2_5_vl-gguf/mmproj-F32.gguf", tmp_path / "mmproj-Older-F32.gguf")
    with pytest.warns(UserWarning, match="mmproj-Older-F32.gguf is no tower for"):
        assert zoo.load(tmp_path).config.vision is None
    for name in ("Theirs", "Yours"):
        shutil.copy(converted / "qwen3_vl-gguf/mmproj-F32.gguf", tmp_path / f"mmproj-{name}-F32.gguf")
    with pytest.raises(zoo.CheckpointError, match="several mmproj files suit"):
        zoo.load(tmp_path)
    shutil.copy(converted / "qwen3_5-gguf/mmproj-F32.gguf", tmp_path / "mmproj-Mine-2B-F32.gguf")
    assert zoo.load(tmp_path).config.vision == zoo.load(converted / "qwen3_5").config.vision


def test_the_draft_head_comes_along(converted):
    ours, theirs = (
        drafting.with_draft_head(zoo.load(converted / f"qwen3_5_moe-headed{end}"))[1] for end in ("-gguf", "")
    )
    jax.tree.map(assert_close, ours["decoder"]["draft_head"], theirs["decoder"]["draft_head"])


@pytest.mark.slow
def test_a_quantised_and_split_qwen3_5_equals_transformers_on_the_same_file(tmp_path, monkeypatch):
    """Its value heads are half a K block wide, as in the published models."""
    llama_cpp.run("llama-gguf-split", "--version")
    sizes = {"hidden_size": 256, "moe_intermediate_size": 256, "shared_expert_intermediate_size": 256, "head_dim": 128}
    sizes |= {"linear_num_value_heads": 4, "linear_value_head_dim": 128, "linear_key_head_dim": 128, "num_experts": 4}
    sizes |= {
        "layer_types": ["linear_attention", "full_attention"],
        "num_hidden_layers": 2,
        "full_attention_interval": 2,
    }
    sizes |= {"rope_parameters": {"rope_theta": 300.0, "partial_rotary_factor": 0.5, "mrope_section": [11, 11, 10]}}
    options = reference.seeing(reference.HYBRID_MOE | sizes, reference.QWEN3_TOWER | {"out_hidden_size": 256})
    reference.save_model("qwen3_5_moe", tmp_path / "source", options)
    llama_cpp.convert(*conversions(tmp_path / "source", folder := tmp_path / "gguf", sees=True, options=["--no-mtp"]))
    llama_cpp.run("llama-quantize", folder / "model.gguf", folder / "q.gguf", "Q4_K_M", 1)
    llama_cpp.run("llama-gguf-split", "--split-max-tensors", 15, folder / "q.gguf", folder / "part")
    model = zoo.load(min(folder.glob("part-00002-*")))
    assert model.params["decoder"]["blocks"][0]["mixer"]["out"]["weight"].format == Format("q4_k", 128)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    peer = transformers.AutoModelForCausalLM.from_pretrained(folder, gguf_file="q.gguf", dtype=torch.float32)
    with torch.no_grad():
        assert_close(model.logits(IDS), peer(torch.tensor(IDS)).logits.numpy())
    assert model.generate("What?", images=[picture(64, 64)], max_new_tokens=2).token_ids


@pytest.mark.parametrize("name", ["gpt-2", "llama-bpe", "llama-spm", "qwen2", "qwen35", "refact", "starcoder"])
def test_vocabularies_give_the_tokens_that_llama_cpp_recorded_from_the_originals(name):
    file = llama_cpp.source_tree() / f"models/ggml-vocab-{name}.gguf"
    files = tokenizer_files(Fields(Container(*find_gguf(file, None, None)).keys))
    assert json.loads(files["generation_config.json"])["eos_token_id"]
    tokenizer = read_tokenizer(files)
    texts = file.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [list(map(int, line.split())) for line in file.with_suffix(".gguf.out").read_text().split("\n")[:-1]]
    # llama.cpp leaves out Qwen's composing of accents.
    cases = {text: ids for text, ids in zip(texts, expected, strict=True) if unicodedata.is_normalized("NFC", text)}
    assert len(cases) > 40
    assert {text: tokenizer.encode(text) for text in cases} == cases
    assert [tokenizer.decode(ids) for ids in cases.values()] == list(cases)
