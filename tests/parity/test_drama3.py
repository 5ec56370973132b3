"""Drama3's backbone against transformers' Qwen3.5-MoE, whose tensors are rewritten in Drama3's layout."""

import copy
import json
import math
import re

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import zoo
from tests.support.compare import assert_close, relative_error
from tests.support.fp8 import write_fp8
from tests.support.stored import as_bits, read_tensors, with_tensors
from tests.support.tiny import VOCAB, token_ids
from tests.support.tokenizer import tokenizer_files
from zoo.configs.presets import PRESETS
from zoo.families.prefixes import Prefixes
from zoo.families.registry import family_of, read_config, write_config
from zoo.language_model import LanguageModel
from zoo.layers.weights import shape_of, weights_of

torch = pytest.importorskip("torch")
reference = pytest.importorskip("tests.support.reference")
pytestmark = pytest.mark.filterwarnings("error:config.json has keys")

ROOT = "model.language_model."
TEXT = reference.HYBRID_MOE | {
    "model_type": "fish_omni_text",
    "rope_parameters": {"rope_theta": 300.0, "partial_rotary_factor": 0.5},
    "mlp_layer_types": ["moe"] * 4,
    "linear_conv_kernel_dim": 4,
    "mamba_ssm_dtype": "float32",
    "rotary_interleaved": False,
    **dict.fromkeys(("layernorm_zero_centered_gamma", "attn_output_gate", "use_qk_norm", "shared_expert_gate"), True),
}
CONFIG = {
    "model_type": "fish_omni",
    "speech_template_version": "reference-bracket-v1",
    "eos_token_id": 270,
    "semantic_start_token_id": 200,
    "semantic_end_token_id": 211,
    "audio_decoder_config": {"num_hidden_layers": 13},
    "text_config": TEXT,
}
SPEECH_IDS = [270, *range(200, 212)]
TOWER = {f"audio_decoder{part}.norm.weight": np.arange(5, dtype=np.float32) for part in ("", "_mtp", "_mtp_shared")}
EMBEDDINGS = np.random.default_rng(0).normal(size=(1, 70, 60)).astype(np.float32)


@pytest.fixture(scope="module")
def peer(saved):
    return saved("qwen3_5_moe_text").peer


def write(folder, peer, kept=None, head=slice(None), **changes):
    """`kept` lists each layer's surviving experts."""
    tensors = {name.replace("model.", ROOT, 1): weight.numpy() for name, weight in peer.state_dict().items()}
    tensors["lm_head.weight"] = tensors["lm_head.weight"][head]
    for layer, experts in enumerate(kept or [list(range(7))] * 4):
        mlp = f"{ROOT}layers.{layer}.mlp."
        gate_up, down = (tensors.pop(f"{mlp}experts.{name}_proj") for name in ("gate_up", "down"))
        tensors[f"{mlp}gate.weight"] = tensors[f"{mlp}gate.weight"][experts]
        for new, old in enumerate(experts):
            for name, matrix in zip(("gate", "up", "down"), (*np.split(gate_up[old], 2), down[old]), strict=True):
                tensors[f"{mlp}experts.{new}.{name}_proj.weight"] = matrix
    text = TEXT | ({"num_experts_per_layer": list(map(len, kept))} if kept else {})
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG | {"text_config": text} | changes))
    save_file({name: tensor.copy() for name, tensor in (tensors | TOWER).items()}, folder / "model.safetensors")
    return folder


def trunk(peer):
    return peer.model(inputs_embeds=torch.tensor(EMBEDDINGS)).last_hidden_state


def test_the_trunk(peer, tmp_path):
    model, expected, ids = zoo.load(write(tmp_path / "full", peer)), trunk(peer), token_ids(1, 70)
    hidden, cache = model.forward_embeddings(model.params, EMBEDDINGS)
    assert cache is None
    assert_close(hidden, expected.numpy())
    assert_close(model.lm_head(model.params, hidden), peer.lm_head(expected).numpy())
    assert np.array_equal(model.token_embedding(model.params, ids), peer.model.embed_tokens.weight.numpy()[ids])


def test_pruned_layers_and_a_speech_head(peer, tmp_path, monkeypatch):
    kept = [[0, 2, 3, 6], list(range(7)), [1, 2, 4, 5], [6, 5, 1, 0]]
    model = zoo.load(write(tmp_path / "small", peer, kept, SPEECH_IDS, semantic_head_rows=13))
    unpruned = trunk(peer)
    for layer, experts in zip(peer.model.layers, kept, strict=True):
        mask = torch.full((7,), -math.inf)
        mask[experts] = 0

        def masked_router(x, weight=layer.mlp.gate.weight, mask=mask):
            logits = x.reshape(-1, 60) @ weight.T + mask
            scores, ids = logits.softmax(-1).topk(3)
            return logits, scores / scores.sum(-1, keepdim=True), ids

        monkeypatch.setattr(layer.mlp.gate, "forward", masked_router)
    expected = trunk(peer)
    hidden, _ = model.forward_embeddings(model.params, EMBEDDINGS)
    assert relative_error(unpruned, expected) > 1e-2
    assert_close(hidden, expected.numpy())
    assert_close(model.lm_head(model.params, hidden), peer.lm_head(expected).numpy()[..., SPEECH_IDS])
    assert model.lm_head_token_ids == tuple(SPEECH_IDS)


@pytest.mark.parametrize("stored", [np.float32, ml_dtypes.bfloat16, np.float16])
def test_saving_keeps_the_speech_tower_and_every_bit(peer, tmp_path, stored):
    small = write(tmp_path / "small", peer, [[0, 1, 2]] * 4, SPEECH_IDS, semantic_head_rows=13)
    tensors = {name: tensor.astype(stored) for name, tensor in read_tensors(small).items()}
    model = zoo.load(with_tensors(small, tmp_path / "source", tensors), lm_head_token_ids=SPEECH_IDS)
    model.save(tmp_path / "again")
    assert as_bits(read_tensors(tmp_path / "again")) == as_bits(tensors)
    assert zoo.load(tmp_path / "again").config == model.config
    assert set(zoo.inspect(tmp_path / "again").skipped_tensors) == set(TOWER)


def test_rows_of_a_stored_speech_head_are_chosen_by_token_id(peer, tmp_path):
    folder = write(tmp_path / "small", peer, head=SPEECH_IDS, semantic_head_rows=13)
    model = zoo.load(folder, lm_head_token_ids=[205, 270])
    assert np.array_equal(model.params["decoder"]["head"]["weight"], peer.lm_head.weight.numpy()[[205, 270]])
    assert model.lm_head_token_ids == (205, 270)
    with pytest.raises(zoo.InputError, match="has 5, which is not among the stored head's 13"):
        zoo.load(folder, lm_head_token_ids=[5])


@pytest.mark.parametrize("name", ["qwen2", "qwen3_5_moe_text"])
@pytest.mark.parametrize("ids", [[276, 3, 90, 3], np.arange(VOCAB)[::-1]])
def test_a_reduced_head_tied_or_not(saved, name, ids, tmp_path):
    peer, folder, _ = saved(name)
    model = zoo.load(folder, lm_head_token_ids=ids)
    assert model.params["decoder"]["head"]["weight"].shape == (len(ids), 60)
    assert_close(model.lm_head(model.params, EMBEDDINGS), peer.lm_head(torch.tensor(EMBEDDINGS)).numpy()[..., ids])
    for call in (lambda: model.generate([1, 2]), lambda: model.generate_batch(["a"]), model.chat):
        with pytest.raises(zoo.InputError, match="generating needs the whole head"):
            call()
    with pytest.raises(zoo.CheckpointError, match="loaded with lm_head_token_ids"):
        model.save(tmp_path / "reduced")
    assert not (tmp_path / "reduced").exists()


@pytest.mark.parametrize(
    ("ids", "message"),
    [([3, VOCAB], "277, outside"), ([-1], "-1, outside"), ([], "at least one"), (4, "a list"), ([1.0], "whole")],
)
def test_bad_head_ids_are_refused_before_weights_are_looked_for(tmp_path, ids, message):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    with pytest.raises(zoo.InputError, match=message):
        zoo.load(tmp_path, lm_head_token_ids=ids)


@pytest.mark.parametrize("prefix", ["speech.trunk", ""])
def test_prefixes(peer, tmp_path, prefix):
    usual, options = write(tmp_path / "usual", peer), {"weight_prefix": prefix, "lm_head_prefix": "speech.out"}
    tensors = {
        name.replace(ROOT, prefix and f"{prefix}.").replace("lm_head", "speech.out"): tensor
        for name, tensor in read_tensors(usual).items()
    }
    moved = with_tensors(usual, tmp_path / "moved", tensors)
    model = zoo.load(moved, only="text", **options)
    assert_close(model.params, zoo.load(usual).params, 0)
    assert zoo.inspect(moved, **options).problems == ()
    model.save(tmp_path / "again")
    assert as_bits(read_tensors(tmp_path / "again")) == as_bits(tensors)
    with pytest.raises(zoo.CheckpointError, match=r"missing tensors.*wrong\.layers\.0"):
        zoo.load(usual, weight_prefix="wrong")


@pytest.mark.parametrize("preset", ["qwen2.5-vl-7b", "ling-3.0-tiny"])
def test_prefixes_serve_other_families(preset):
    config = PRESETS[preset]
    listing = {
        re.sub(r"^model\.(language_model\.)?(?!visual)", "trunk.", name): entry.shape
        for name, entry in family_of(config).name_table(config, {}).by_name().items()
        if name != "lm_head.weight"
    } | {"out.weight": (config.decoder.vocab_size, config.decoder.width)}
    assert Prefixes("trunk", "out").name_table(config, listing).problems(listing) == []


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_experts_per_layer": [7, 7, 7]}, "num_experts_per_layer lists 3 layers, but num_hidden_layers is 4"),
        ({"num_experts_per_layer": [7, 2, 7, 7]}, "gives layer 1 2 experts"),
        ({"num_experts_per_layer": [7, 7, 7, 8]}, "gives layer 3 8 experts"),
        ({"semantic_head_rows": 12}, "semantic_head_rows is 12, but .* make 13"),
        ({"semantic_head_rows": 13, "tie_word_embeddings": True}, "needs a head of its own"),
        ({"semantic_head_rows": 13, "eos_token_id": VOCAB}, "eos_token_id is 277, outside"),
        ({"mlp_layer_types": ["moe", "dense", "moe", "moe"]}, "mlp_layer_types"),
        ({"layernorm_zero_centered_gamma": False}, "layernorm_zero_centered_gamma"),
        ({"norm_topk_prob": False}, "norm_topk_prob"),
    ],
)
def test_bad_configs(changes, message):
    with pytest.raises(zoo.ConfigError, match=message):
        read_config(CONFIG, changes)


def test_fp8_experts_equal_transformers_on_their_dequantised_values(peer, tmp_path):
    fp8, dequantized = write_fp8(write(tmp_path / "source", peer), tmp_path, r"\.experts\.", method="bsgemm-moe")
    tensors, rounded = read_tensors(dequantized), copy.deepcopy(peer)
    for index, layer in enumerate(rounded.model.layers):
        gate, up, down = (
            np.stack([tensors[f"{ROOT}layers.{index}.mlp.experts.{e}.{name}_proj.weight"] for e in range(7)])
            for name in ("gate", "up", "down")
        )
        layer.mlp.experts.gate_up_proj.copy_(torch.tensor(np.concatenate([gate, up], axis=1)))
        layer.mlp.experts.down_proj.copy_(torch.tensor(down))
    model = zoo.load(fp8)
    assert_close(model.forward_embeddings(model.params, EMBEDDINGS)[0], trunk(rounded))
    assert relative_error(trunk(peer), trunk(rounded)) > 1e-3


@pytest.mark.parametrize("preset", ["qwen3-30b-a3b", "qwen3-vl-30b-a3b", "qwen3.5-35b-a3b"])
def test_every_routed_qwen_reads_and_writes_expert_counts(preset):
    counts = [8 + index for index in reversed(range(len(PRESETS[preset].decoder.blocks)))]
    config = read_config(write_config(PRESETS[preset]), {"num_experts_per_layer": counts})
    assert [block.feed_forward.experts for block in config.decoder.blocks] == counts
    assert read_config(write_config(config)) == config


def test_the_presets_have_the_published_sizes():
    def parameters(config):
        sizes = {path: math.prod(shape_of(weight)) for path, weight in weights_of(LanguageModel(config)).items()}
        return sum(sizes.values()), sum(size for path, size in sizes.items() if "experts" in path)

    small = PRESETS["drama3-small"]
    assert parameters(PRESETS["drama3"]) == (34_676_863_616, 32_212_254_720)
    assert round(parameters(small)[0] / 1e9, 1) == 16.5
    assert write_config(small)["semantic_head_rows"] == 4097


def test_audio_cpps_gguf_layout(peer, tmp_path):
    """Written here from a description of it: real names and shapes in keys, experts stacked, and the files inside."""
    files = pytest.importorskip("tests.support.gguf_files")
    kept = [[0, 2, 3, 6], list(range(7)), [1, 2, 4, 5], [6, 5, 1, 0]]
    folder = write(tmp_path / "small", peer, kept, SPEECH_IDS, semantic_head_rows=13)
    tensors = read_tensors(folder)
    for name in [name for name in tensors if ".experts.0." in name]:
        experts = [tensors.pop(name.replace("experts.0", f"experts.{e}"), None) for e in range(7)]
        tensors[name.replace("experts.0", "experts")] = np.stack([one for one in experts if one is not None])
    tensors = {f"model_weights/{name}": one for name, one in tensors.items()} | {"codec_weights/a": np.ones(3, "f")}
    inside = {"config.json": (folder / "config.json").read_bytes(), "codec/config.json": b"{}", **tokenizer_files()}
    keys = {
        "tensor_names": list(tensors),
        "tensor_ranks": [one.ndim for one in tensors.values()],
        "tensor_shapes": [size for one in tensors.values() for size in one.shape],
        "embedded_files.names": list(inside),
        "embedded_files.offsets": np.cumsum([0, *map(len, inside.values())]).tolist(),
        "embedded_files.data": b"".join(inside.values()),
    }
    stored = {f"t{i}": (np.squeeze(one).view(np.uint8), "F32") for i, one in enumerate(tensors.values())}
    files.write(tmp_path / "small.gguf", {f"audiocpp.{key}": value for key, value in keys.items()}, stored, "audiocpp")
    model, expected = zoo.load(tmp_path / "small.gguf"), zoo.load(folder)
    assert model.config == expected.config and model.tokenizer.encode("a") == [97]
    np.testing.assert_array_equal(model.logits([[1, 2, 3]]), expected.logits([[1, 2, 3]]))
