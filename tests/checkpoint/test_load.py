import dataclasses
import json
import os
import re
import shutil
import tracemalloc

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import zoo
from tests.support.stored import read_tensors, with_tensors
from tests.support.tiny import DENSE, HYBRID, edit_json, picture
from zoo.checkpoint.tensors import read_header
from zoo.checkpoint.write import write_checkpoint
from zoo.families.prefixes import Prefixes

HEAD, EMBEDDING = "lm_head.weight", "model.language_model.embed_tokens.weight"
NORM = "model.language_model.norm.weight"


def same_params(first, second):
    return jax.tree.all(jax.tree.map(np.array_equal, first, second))


@pytest.fixture
def copy(hybrid_folder, tmp_path):
    return shutil.copytree(hybrid_folder, tmp_path / "copy")


@pytest.fixture
def sharded(hybrid_folder, tmp_path):
    model = zoo.load(hybrid_folder)
    write_checkpoint(tmp_path / "sharded", model.origin, model.params, shard_bytes=100_000)
    return tmp_path / "sharded"


def old_prefixes(tensors):
    return {n.replace("model.language_model", "model").replace("model.visual", "visual"): t for n, t in tensors.items()}


def transposed_experts(tensors):
    return {name: t.swapaxes(1, 2) if ".experts." in name else t for name, t in tensors.items()}


def separate_experts(tensors):
    result = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for name in tensors.keys() - result.keys():
        root, kinds = name.removesuffix("_proj").rsplit(".", 1)
        for expert, matrix in enumerate(tensors[name]):
            for kind, part in zip(kinds.split("_"), np.split(matrix, len(kinds.split("_"))), strict=True):
                result[f"{root}.{expert}.{kind}_proj.weight"] = part
    return result


def with_unused(tensors):
    return tensors | dict.fromkeys(["mtp.fc.weight", "model.layers.1.self_attn.rotary_emb.inv_freq"], np.ones(3))


@pytest.mark.parametrize("respell", [old_prefixes, transposed_experts, separate_experts, with_unused])
def test_every_spelling_gives_the_same_weights(hybrid_folder, tmp_path, respell):
    folder = with_tensors(hybrid_folder, tmp_path / "respelt", respell(read_tensors(hybrid_folder)))
    assert same_params(zoo.load(folder).params, zoo.load(hybrid_folder).params)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({HEAD: None}, "missing tensors (1): lm_head.weight"),
        ({"model.visual.merger.norm.bias": None}, "missing tensors (1): model.visual.merger.norm.bias"),
        ({"score.weight": np.ones(3)}, "unexpected tensors (1): score.weight"),
        ({"model.norm.weight": np.ones(40)}, "unexpected tensors (1): model.norm.weight"),
        ({NORM: np.ones(41)}, f"{NORM} is [41], but the config gives [40]"),
        ({NORM: np.ones(40, np.int8)}, f"{NORM} is int8"),
    ],
)
def test_a_wrong_tensor_is_named(hybrid_folder, tmp_path, changes, message):
    tensors = {name: tensor for name, tensor in (read_tensors(hybrid_folder) | changes).items() if tensor is not None}
    with pytest.raises(zoo.CheckpointError, match=re.escape(message)):
        zoo.load(with_tensors(hybrid_folder, tmp_path / "wrong", tensors))


@pytest.mark.parametrize("stored", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD]])
def test_tied_heads(hybrid_folder, tmp_path, stored):
    tensors = read_tensors(hybrid_folder)
    table = tensors.pop(EMBEDDING)
    del tensors[HEAD]
    folder = with_tensors(hybrid_folder, tmp_path / "tied", tensors | dict.fromkeys(stored, table))
    params = zoo.load(folder, overrides={"tie_word_embeddings": True}).params["decoder"]
    assert "head" not in params and np.array_equal(params["embedding"]["weight"], table)


def test_a_head_of_its_own_is_not_dropped_for_a_stale_flag(hybrid_folder):
    with pytest.warns(UserWarning, match="lm_head.weight differs"):
        model = zoo.load(hybrid_folder, overrides={"tie_word_embeddings": True})
    assert same_params(model.params, zoo.load(hybrid_folder).params)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-10], r"truncated inside tensor \S+\.\w+"),
        (lambda content: content[:100], "cut off"),
        (lambda content: b"", "cut off"),
        (lambda content: content[:8] + b"]" + content[9:], "damaged safetensors header"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda content: content.replace(b'"zoo_format":"1"', b'"zoo_format":"2"'), "format version 2"),
    ],
)
def test_a_damaged_file_is_named(copy, damage, message):
    file = copy / "model.safetensors"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(zoo.CheckpointError, match=rf"model\.safetensors .*{message}"):
        zoo.load(copy)


def test_shards(hybrid_folder, sharded):
    assert same_params(zoo.load(sharded).params, zoo.load(hybrid_folder).params)
    index = sharded / "model.safetensors.index.json"
    files = json.loads(index.read_text())["weight_map"]
    other = next(file for file in files.values() if file != files[NORM])
    for file, message in [(other, "is missing from"), ("gone.safetensors", "gone"), ("../x", "outside the checkpoint")]:
        edit_json(index, weight_map=files | {NORM: file})
        with pytest.raises(zoo.CheckpointError, match=message):
            zoo.load(sharded)


@pytest.mark.parametrize(("respell", "tables"), [(dict, 1), (transposed_experts, 2)])
def test_the_table_is_made_again_only_if_the_shapes_call_for_it(
    hybrid, hybrid_folder, tmp_path, monkeypatch, respell, tables
):
    tensors, made, make = respell(read_tensors(hybrid_folder)), [], Prefixes.name_table
    # As on the hub, where only the index is known before the download.
    monkeypatch.setattr("zoo.checkpoint.shards.SafetensorsReader.listing", lambda *_, **__: dict.fromkeys(tensors))
    monkeypatch.setattr(Prefixes, "name_table", lambda *args: made.append(args) or make(*args))
    assert same_params(zoo.load(with_tensors(hybrid_folder, tmp_path / "model", tensors)).params, hybrid.params)
    assert len(made) == tables


def test_the_tower_loads_without_the_decoders_files(hybrid_folder, sharded):
    files = json.loads((sharded / "model.safetensors.index.json").read_text())["weight_map"]
    for file in set(files.values()) - {file for name, file in files.items() if "visual" in name}:
        (sharded / file).unlink()
    tower, image = zoo.load(sharded, only="vision"), picture(100, 70)
    assert list(tower.params) == ["tower"]
    assert np.array_equal(tower.encode_image(image), zoo.load(hybrid_folder).encode_image(image))
    with pytest.raises(zoo.InputError, match='only="vision"'):
        tower.generate("Hi")
    with pytest.raises(zoo.InputError, match="would lose the rest"):
        tower.save(sharded / "again")
    with pytest.raises(zoo.CheckpointError, match="model-0000"):
        zoo.load(sharded)


def test_the_decoder_loads_without_the_tower(hybrid_folder, tmp_path):
    tensors = {name: tensor for name, tensor in read_tensors(hybrid_folder).items() if "visual" not in name}
    model = zoo.load(with_tensors(hybrid_folder, tmp_path / "text", tensors), only="text")
    assert same_params(model.params, {"decoder": zoo.load(hybrid_folder).params["decoder"]})
    with pytest.raises(zoo.InputError, match="no vision tower"):
        model.generate("Hi", images=[picture(64, 64)])


def test_a_folder_without_a_tokenizer_serves_ids_and_images(hybrid_folder, copy):
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (copy / name).unlink()
    prompt = {"prompt": [1, HYBRID.media_tokens.image, 2], "images": [picture(64, 64)], "max_new_tokens": 3}
    assert zoo.load(copy).generate(**prompt).token_ids == zoo.load(hybrid_folder).generate(**prompt).token_ids


def test_what_is_no_checkpoint(copy, tmp_path):
    (copy / "model.safetensors").rename(copy / "pytorch_model.bin")
    for model, message in [
        (copy, r"pytorch_model\.bin is not read"),
        (copy / "config.json", "is a file"),
        (tmp_path, r"has no config\.json"),
        (tmp_path / "nowhere", "nowhere is neither a folder nor a hub id"),
    ]:
        with pytest.raises(zoo.CheckpointError, match=message):
            zoo.load(model)
    with pytest.raises(zoo.InputError, match="dtype must be one of"):
        zoo.load(copy, dtype="int8")
    with pytest.raises(zoo.InputError, match=r"qwen3\.5-35b-a3b"):
        zoo.random("qwen9")


def test_a_weight_beyond_float16(hybrid_folder, tmp_path):
    tensors = read_tensors(hybrid_folder)
    tensors[HEAD] = (tensors[HEAD] * 1e6).astype(ml_dtypes.bfloat16)
    with pytest.raises(zoo.NumericsError, match=r"lm_head\.weight has values beyond float16"):
        zoo.load(with_tensors(hybrid_folder, tmp_path / "large", tensors), dtype="float16")


class InTransit:
    """As an accelerator's array, it holds the host's until it is waited for. A CPU device may adopt that instead."""

    def __init__(self, host, device):
        self.host = host

    def block_until_ready(self):
        self.host = None
        return jax.numpy.zeros(())


def test_the_host_holds_about_two_tensors(tmp_path, monkeypatch, capsys):
    decoder = dataclasses.replace(DENSE.decoder, width=4096, blocks=DENSE.decoder.blocks * 8)
    zoo.random(dataclasses.replace(DENSE, decoder=decoder), dtype="float32").save(tmp_path / "wide")
    sizes = [tensor.nbytes for tensor in read_tensors(tmp_path / "wide").values()]
    monkeypatch.setattr(jax, "device_put", InTransit)
    zoo.load(tmp_path / "wide")
    tracemalloc.start()
    zoo.load(tmp_path / "wide", dtype="float32", progress=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert max(sizes) < peak < 2.5 * max(sizes) < sum(sizes) / 7
    assert "Loading weights" in capsys.readouterr().err


def test_a_large_tensor_is_read_in_pieces_and_a_short_one_is_refused(tmp_path):
    values = np.arange(3 * 2**20 + 5, dtype=np.int32)
    save_file({"values": values}, tmp_path / "large.safetensors")
    (tensor,) = read_header(tmp_path / "large.safetensors").values()
    np.testing.assert_array_equal(tensor.read(range(3, len(values))), values[3:])
    os.truncate(tensor.file, tensor.offset + 2**23 + 1)
    with pytest.raises(zoo.CheckpointError, match="truncated inside tensor values"):
        tensor.read()
