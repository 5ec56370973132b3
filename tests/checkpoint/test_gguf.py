"""GGUF files against the `gguf` package's own reading of their blocks."""

import json
import shutil
import struct
import subprocess
import sys
import types

import jax.numpy as jnp
import numpy as np
import pytest

import zoo
from tests.checkpoint.test_hub import closed_address, hub, outcomes
from tests.support.compare import assert_close
from tests.support.devices import on_devices
from tests.support.tiny import token_ids
from zoo.layers.quantized import Quantized, bytes_of, dense

gguf, files = pytest.importorskip("gguf"), pytest.importorskip("tests.support.gguf_files")

IDS = token_ids(2, 20)
PACKED = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS IQ3_XXS MXFP4".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    return files.write(tmp_path_factory.mktemp("gguf") / "tiny.gguf", files.model_keys(), files.model_tensors())


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """The model whose weights the package widened."""
    path = tmp_path_factory.mktemp("wide") / "wide.gguf"
    return zoo.load(files.write(path, files.model_keys(), files.widened(files.model_tensors())))


@pytest.mark.parametrize("name", PACKED)
def test_blocks_are_held_exactly_and_about_as_small(name):
    from zoo.checkpoint.gguf.blocks import foreign

    blocks = files.random_blocks((3, 5, 512), name)
    stored = types.SimpleNamespace(type=files.TYPES[name], shape=(3, 5, 512), rows=blocks.reshape(15, -1).__getitem__)
    matrix, expected = foreign(stored), gguf.dequantize(blocks, files.TYPES[name])

    def held(matrix):
        arrays = (tensor.read(range(1, 3)) for tensor in matrix.tensors("down_proj").values())
        return Quantized(*arrays, matrix.format, 512, jnp.dtype("float32"))

    np.testing.assert_array_equal(dense(held(matrix)), expected[1:])
    assert bytes_of(held(matrix)) <= {"IQ3_XXS": 1.41, "Q2_K": 1.2}.get(name, 1.06) * blocks[1:].nbytes
    order = np.array([2, 0, 3, 1])
    moved = expected.reshape(3, 5, 4, -1)[:, :, order].reshape(expected.shape)
    np.testing.assert_array_equal(dense(held(matrix.columns(order))), moved[1:])


def test_it_equals_its_widened_weights(packed, wide):
    model = zoo.load(packed)
    assert_close(model.logits(IDS), wide.logits(IDS))
    replies = [one.generate("What is that?", max_new_tokens=6, temperature=1, seed=1) for one in (model, wide)]
    assert replies[0].token_ids == replies[1].token_ids
    assert model.config.decoder.norm.eps == 1e-6
    assert model.defaults.eos_token_ids == (258, 256)
    assert model.tokenizer.encode("cat") == [99, 263]
    report = zoo.inspect(packed)
    assert not report.problems and report.weight_bytes == bytes_of(model.params)
    assert_close(zoo.load(packed.parent, dtype="bfloat16").logits(IDS[:1, :1]), wide.logits(IDS[:1, :1]), 0.05)


@pytest.mark.parametrize(
    "options", [{"disk_experts": True, "expert_cache_size": 2}, {"cpu_expert_layers": 1}], ids=["disk", "cpu"]
)
def test_it_is_offloaded(packed, wide, options):
    assert_close(zoo.load(packed, **options).logits(IDS), wide.logits(IDS))


def check_on_a_mesh(file):
    spread, single = (zoo.load(file, mesh=mesh) for mesh in ("expert=2,tensor=2", "single"))
    assert_close(spread.logits(IDS), single.logits(IDS))
    bank = spread.params["decoder"]["blocks"][0]["feed_forward"]["experts"]["down"]
    assert 4 * bank.values.addressable_shards[0].data.nbytes == bank.values.nbytes


def test_it_is_sharded(packed):
    on_devices(4, check_on_a_mesh, str(packed))


def test_it_is_probed(packed, wide):
    ours, theirs = (one.probe(IDS, list(one.named_values)) for one in (zoo.load(packed), wide))
    assert len(theirs) > 10
    for name, value in theirs.items():
        assert_close(ours[name], value)


def test_it_is_saved_whole_after_its_file_has_gone(packed, wide, tmp_path):
    model = zoo.load(copy := shutil.copy(packed, tmp_path))
    (tmp_path / copy).unlink()
    model.save(tmp_path / "saved")
    saved = zoo.load(tmp_path / "saved")
    np.testing.assert_array_equal(saved.logits(IDS), model.logits(IDS))
    assert bytes_of(saved.params) == bytes_of(model.params)
    assert saved.prepare("A cat").token_ids.tolist() == model.prepare("A cat").token_ids.tolist()
    assert json.loads((tmp_path / "saved/config.json").read_text())["quantization_config"]["version"] == 2


def test_it_takes_lora_and_runs_jobs(packed, wide, tmp_path):
    rows = [{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "A cat"}]}] * 2
    models = {"packed": zoo.load(packed), "wide": wide}
    tuned = [
        zoo.finetune(one.with_lora(rank=2), rows, tmp_path / name, steps=2, learning_rate=1e-2)
        for name, one in models.items()
    ]
    assert_close(tuned[0].logits(IDS), tuned[1].logits(IDS), 1e-3)
    assert not np.allclose(tuned[0].logits(IDS), wide.logits(IDS), atol=1e-2)
    for name, one in models.items():
        one.run_job([{"prompt": "Hi"}], tmp_path / f"{name}.jsonl", max_new_tokens=3)
    assert (tmp_path / "packed.jsonl").read_text() == (tmp_path / "wide.jsonl").read_text()


def test_it_is_quantised_again_only_to_become_smaller(packed):
    with pytest.raises(zoo.InputError, match="would only make it larger"):
        zoo.load(packed, quantize="int8")


def test_a_split_model_opens_from_any_part(packed, tmp_path):
    files.write(tmp_path / "big.gguf", files.model_keys(), files.model_tensors(), split_max_tensors=10)
    first, second, third = sorted(tmp_path.iterdir())
    for target in (tmp_path, second):
        np.testing.assert_array_equal(zoo.load(target).logits(IDS), zoo.load(packed).logits(IDS))
    shutil.copy(packed, tmp_path)
    with pytest.raises(zoo.CheckpointError, match=r"(?s)give one of.*big-00001-of-00003.gguf  \d.*B"):
        zoo.load(tmp_path)
    third.unlink()
    with pytest.raises(zoo.CheckpointError, match=r"has no file big-00003-of-00003\.gguf"):
        zoo.load(first)
    with pytest.raises(zoo.ConfigError, match=r"split\.count is 3; keep the parts' names"):
        zoo.load(first.rename(tmp_path / "renamed.gguf"))


def test_the_hub_is_asked_for_headers_and_then_for_one_file(packed, tmp_path):
    (repository := tmp_path / "repository").mkdir()
    shutil.copy(packed, repository / "tiny-Q4.gguf")
    files.write(repository / "tiny-Q8.gguf", files.model_keys(), files.model_tensors(), "gemma")
    load = "zoo.load('a/b-GGUF/tiny-Q4.gguf').config.family"
    with hub(repository) as (address, downloaded):
        calls = "zoo.load('a/b-GGUF')", "zoo.load('a/b')", "zoo.load('a/b/tiny-Q8.gguf')", "zoo.load('a/b/tiny.gguf')"
        sized = "zoo.inspect('a/b-GGUF/tiny-Q4.gguf').download.size"
        named, unnamed, unsupported, absent, size = outcomes(address, tmp_path / "cache", *calls, sized)
        assert all("/tiny-Q4.gguf  " in text and "/tiny-Q8.gguf  " in text for text in (named, unnamed, absent))
        assert "general.architecture is 'gemma'" in unsupported
        assert int(size) == packed.stat().st_size and not downloaded
        assert outcomes(address, tmp_path / "cache", load) == ["'qwen3_moe'"]
        assert downloaded == ["tiny-Q4.gguf"]
    assert outcomes(closed_address(), tmp_path / "cache", load) == ["'qwen3_moe'"]


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"tokenizer.ggml.pre": "tekken"}, {}, "tokenizer.ggml.pre is 'tekken'"),
        ({"tokenizer.ggml.merges": ["a zz"]}, {}, "which its vocabulary cannot"),
        ({"tokenizer.ggml.eos_token_id": 999}, {}, "eos_token_id"),
        ({"prism.hadamard.version": 1}, {}, "rotated"),
        ({"general.type": "adapter"}, {}, "general.type"),
        ({"qwen3moe.block_count": 2**30}, {}, "block_count"),
        ({"qwen3moe.expert_count": 5}, {}, "misshapen tensors"),
        ({"qwen3moe.rope.scaling.type": "longrope"}, {}, "longrope"),
        ({}, {"blk.0.attn_q.scale": (np.zeros(4, np.uint8), "F32")}, r"blk\.0\.attn_q\.scale has no place"),
        ({}, {"blk.0.attn_q.weight": (np.zeros((256, 292), np.uint8), "Q8_K")}, "unsupported type Q8_K"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, keys, tensors, message):
    path = files.write(tmp_path / "odd.gguf", files.model_keys() | keys, files.model_tensors() | tensors)
    with pytest.raises(zoo.ZooError, match=message):
        zoo.load(path)


def test_a_key_that_no_reader_knows_gets_a_warning(tmp_path):
    path = files.write(tmp_path / "odd.gguf", files.model_keys() | {"qwen3moe.gain": 2.0}, files.model_tensors())
    with pytest.warns(UserWarning, match=r"does not use: qwen3moe\.gain"):
        zoo.inspect(path)


UNDER_A_CAP = """
import resource, sys, zoo, psutil, gguf
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**31, resource.RLIM_INFINITY))
resource.setrlimit(resource.RLIMIT_CPU, (120, 120))
for path in sys.argv[1:]:
    try:
        print(zoo.inspect(path, dtype="float32").problems)
    except zoo.ZooError as error:
        print(repr(error))
"""


def test_damaged_files_get_a_clear_error_under_a_memory_cap(packed, tmp_path):
    content, huge = packed.read_bytes(), struct.pack("<Q", 2**60)
    tensor = content.index(b"output.weight") + len(b"output.weight")
    texts, numbers = (content.index(key) + len(key) + 8 for key in (b"ggml.tokens", b"ggml.token_type"))

    def patched(place, new):
        return content[:place] + new + content[place + len(new) :]

    cases = [
        (b"", "no GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (content[:3000], "past the end of the file"),
        (content[:-100], "runs past the end of the file"),
        (patched(4, b"\x09"), "version 9"),
        (patched(4, b"\0\0\0\3"), "big-endian"),
        (patched(8, huge), "more than the limit"),
        (patched(16, huge), "more than the limit"),
        (patched(24, huge), "past the end of the file"),
        (patched(texts, huge), "more texts than the limit"),
        (patched(numbers, huge), "past the end of the file"),
        (patched(tensor + 12, huge), "output.weight runs past the end"),
        (patched(tensor + 20, b"\x63"), "unsupported type number 99"),
        (patched(tensor + 24, huge), "output.weight runs past the end"),
    ]
    rng = np.random.default_rng(0)
    # Any byte of the model's keys and of the tensors' descriptions.
    places = rng.integers(content.index(b"qwen3moe.block_count"), content.index(b"blk.1.attn_k_norm"), 60)
    cases += [(patched(place, rng.bytes(1)), "") for place in places]
    paths = [tmp_path / f"{number}.gguf" for number in range(len(cases))]
    for path, (damaged, _) in zip(paths, cases, strict=True):
        path.write_bytes(damaged)
    result = subprocess.run([sys.executable, "-c", UNDER_A_CAP, *paths], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for line, (_, message) in zip(result.stdout.splitlines(), cases, strict=True):
        assert message in line
