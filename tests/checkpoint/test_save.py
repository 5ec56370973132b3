import dataclasses
import errno
import shutil

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import zoo
from tests.checkpoint.test_load import (
    EMBEDDING,
    HEAD,
    NORM,
    old_prefixes,
    separate_experts,
    transposed_experts,
    with_unused,
)
from tests.support.stored import as_bits, read_tensors, with_tensors
from tests.support.tiny import DENSE, HYBRID, edit_json
from zoo.checkpoint import write


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("respell", [dict, old_prefixes, transposed_experts, separate_experts, with_unused])
def test_tensors_come_back_bit_for_bit(hybrid_folder, tmp_path, respell, dtype):
    # As published: bfloat16, but for the decay rates.
    tensors = {
        n: t if n.endswith("A_log") else t.astype(ml_dtypes.bfloat16) for n, t in read_tensors(hybrid_folder).items()
    }
    source = with_tensors(hybrid_folder, tmp_path / "source", respell(tensors))
    zoo.load(source, dtype=dtype).save(tmp_path / "saved")
    assert as_bits(read_tensors(tmp_path / "saved")) == as_bits(respell(tensors))
    for file in source.glob("*.j*"):
        assert (tmp_path / "saved" / file.name).read_bytes() == file.read_bytes()


def test_changed_weights_are_not_rounded_to_the_stored_type(hybrid_folder, tmp_path):
    tensors = {name: tensor.astype(ml_dtypes.bfloat16) for name, tensor in read_tensors(hybrid_folder).items()}
    model = zoo.load(with_tensors(hybrid_folder, tmp_path / "source", tensors), dtype="float32")
    nudged = jax.tree.map(lambda weight: np.asarray(weight) * np.float32(1.0001), model.params)
    dataclasses.replace(model, params=nudged).save(tmp_path / "saved")
    assert jax.tree.all(jax.tree.map(np.array_equal, zoo.load(tmp_path / "saved", dtype="float32").params, nudged))


def test_a_narrower_dtype_does_not_round_the_checkpoint(hybrid_folder, tmp_path):
    folder = shutil.copytree(hybrid_folder, tmp_path / "copy")
    zoo.load(folder, dtype="bfloat16").save(folder, overwrite=True)
    assert as_bits(read_tensors(folder)) == as_bits(read_tensors(hybrid_folder))


def test_a_stored_copy_of_a_tied_head_follows_the_embedding(hybrid_folder, tmp_path):
    tensors = read_tensors(hybrid_folder)
    folder = with_tensors(hybrid_folder, tmp_path / "tied", tensors | {HEAD: tensors[EMBEDDING]})
    model = zoo.load(folder, dtype="float32", overrides={"tie_word_embeddings": True})
    dataclasses.replace(model, params=jax.tree.map(lambda weight: 2 * np.asarray(weight), model.params)).save(
        tmp_path / "out"
    )
    assert all(
        np.array_equal(read_tensors(tmp_path / "out")[name], 2 * tensors[EMBEDDING]) for name in (HEAD, EMBEDDING)
    )


def test_a_weight_of_another_shape_is_refused(hybrid_folder, tmp_path):
    model = zoo.load(hybrid_folder)
    model.params["decoder"]["embedding"]["weight"] = np.ones((280, 40), np.float32)
    with pytest.raises(zoo.CheckpointError, match=r"decoder\.embedding\.weight is \[280, 40\], but \[277, 40\]"):
        model.save(tmp_path / "out")


def test_oddly_named_shards_and_the_tool_template_are_kept(hybrid_folder, tmp_path):
    folder = shutil.copytree(hybrid_folder, tmp_path / "copy")
    (folder / "model.safetensors").rename(folder / "trunk.safetensors")
    save_file({"mtp.fc.weight": np.ones(3)}, folder / "mtp.safetensors")
    files = dict.fromkeys(read_tensors(hybrid_folder), "trunk.safetensors") | {"mtp.fc.weight": "mtp.safetensors"}
    edit_json(folder / "model.safetensors.index.json", weight_map=files)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text(
        "{{ messages[0].content }}, {{ tools | length }} tool"
    )
    (tmp_path / "out").mkdir()
    zoo.load(folder).save(tmp_path / "out")
    assert read_tensors(tmp_path / "out").keys() == files.keys()
    assert zoo.load(tmp_path / "out").prepare("Hi", tools=[{"name": "clock"}]).token_ids.tolist() == [
        list(b"Hi, 1 tool")
    ]


def test_overrides_are_saved(hybrid_folder, tmp_path):
    model = zoo.load(hybrid_folder, overrides={"rope_scaling": {"type": "yarn", "factor": 4}})
    model.save(tmp_path / "saved")
    assert zoo.load(tmp_path / "saved").config == model.config != HYBRID


def test_nothing_is_overwritten_unasked(hybrid_folder, tmp_path):
    model = zoo.load(hybrid_folder)
    write.write_checkpoint(tmp_path / "out", model.origin, model.params, shard_bytes=100_000)
    (tmp_path / "out" / "notes.txt").write_text("mine")
    with pytest.raises(zoo.CheckpointError, match="overwrite=True"):
        model.save(tmp_path / "out")
    zoo.random(DENSE).save(tmp_path / "out", overwrite=True)
    assert sorted(file.name for file in (tmp_path / "out").iterdir()) == [
        "config.json",
        "model.safetensors",
        "notes.txt",
    ]


def test_saving_over_the_source_twice_keeps_unused_tensors(hybrid_folder, tmp_path):
    tensors = with_unused(read_tensors(hybrid_folder))
    folder = with_tensors(hybrid_folder, tmp_path / "source", tensors)
    model = zoo.load(folder, dtype="float32")
    for _ in range(2):
        model.save(folder, overwrite=True)
    assert as_bits(read_tensors(folder)) == as_bits(tensors)
    shutil.rmtree(folder)
    with pytest.warns(UserWarning, match="source files of 2 tensors"):
        model.save(folder)
    assert NORM in read_tensors(folder)


def test_a_full_disk_leaves_the_old_checkpoint(hybrid_folder, tmp_path, monkeypatch):
    def full(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    folder = shutil.copytree(hybrid_folder, tmp_path / "old")
    before = {file.name: file.read_bytes() for file in folder.iterdir()}
    monkeypatch.setattr(write, "save_file", full)
    for target in (folder, tmp_path / "new"):
        with pytest.raises(zoo.CheckpointError, match="No space left"):
            zoo.random(DENSE).save(target, overwrite=True)
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == before
    assert list(tmp_path.iterdir()) == [folder]


def test_a_config_that_its_family_cannot_spell_is_refused(tmp_path):
    with pytest.raises(zoo.ConfigError, match="cannot describe"):
        zoo.random(dataclasses.replace(DENSE, family="qwen2")).save(tmp_path / "out")


def test_weights_are_as_readable_as_any_new_file(hybrid_folder, tmp_path):
    (tmp_path / "plain").touch()
    assert (hybrid_folder / "model.safetensors").stat().st_mode == (tmp_path / "plain").stat().st_mode
