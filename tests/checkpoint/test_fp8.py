"""FP8 checkpoints against the same weights dequantised."""

import json

import jax
import numpy as np
import pytest

import zoo
from tests.support.compare import assert_close
from tests.support.fp8 import raw_tensors, to_fp8, write_fp8
from tests.support.stored import read_tensors, with_tensors
from tests.support.tiny import edit_json, token_ids
from zoo.layers.quantized import Quantized, Stacked
from zoo.layers.weights import leaves_of

# As Qwen publishes its hybrids: the small projections of DeltaNet, the routers and the tower stay whole.
QWEN = r"language_model.*(_proj|in_proj_qkv|in_proj_z)\.weight"
EXPERTS = r"mlp\.experts\."
IDS = token_ids(1, 13)


@pytest.fixture(scope="module")
def separate(hybrid_folder, tmp_path_factory):
    """The checkpoint with a tensor for each expert's each projection."""
    tensors = read_tensors(hybrid_folder)
    for name in [name for name in tensors if name.endswith("experts.gate_up_proj")]:
        root = name.removesuffix("gate_up_proj")
        for index, (gate_up, down) in enumerate(zip(tensors.pop(name), tensors.pop(f"{root}down_proj"), strict=True)):
            parts = zip(("gate", "up", "down"), (*np.split(gate_up, 2), down), strict=True)
            tensors |= {f"{root}{index}.{part}_proj.weight": matrix for part, matrix in parts}
    assert any("experts.6.up_proj" in name for name in tensors)
    return with_tensors(hybrid_folder, tmp_path_factory.mktemp("separate") / "model", tensors)


def host_widened(leaf):
    if isinstance(leaf, Stacked):
        return np.concatenate([host_widened(part) for part in leaf.parts])
    if not isinstance(leaf, Quantized):
        return np.asarray(leaf)
    scales = np.repeat(leaf.scales, leaf.format.group, axis=-1)[..., : leaf.columns]
    return np.asarray(leaf.values).astype(np.float32) * scales


def assert_same_weights(model, reference):
    expected = dict(leaves_of(reference.params))
    for path, leaf in leaves_of(model.params):
        assert np.array_equal(host_widened(leaf), expected[path]), path


def test_results_equal_the_dequantised_weights(separate, tmp_path):
    fp8, dequantized = write_fp8(separate, tmp_path, QWEN)
    model, reference = zoo.load(fp8), zoo.load(dequantized)
    layer = model.params["decoder"]["blocks"][0]
    assert layer["feed_forward"]["experts"]["down"].values.dtype == "float8_e4m3fn"
    assert [type(part) is Quantized for part in layer["mixer"]["inputs"]["weight"].parts] == [True, False]
    assert_same_weights(model, reference)
    assert_close(model.logits(IDS), reference.logits(IDS))
    ours, theirs = (m.generate(IDS[0], max_new_tokens=5, temperature=0, logprobs=True) for m in (model, reference))
    assert ours.token_ids == theirs.token_ids
    assert_close(np.array(ours.logprobs), np.array(theirs.logprobs))

    model.save(tmp_path / "again")
    assert raw_tensors(tmp_path / "again") == raw_tensors(fp8)
    assert (tmp_path / "again/config.json").read_bytes() == (fp8 / "config.json").read_bytes()
    report = zoo.inspect(fp8)
    assert not report.problems and report.weight_bytes == sum(leaf.nbytes for leaf in jax.tree.leaves(model.params))


@pytest.mark.parametrize("transposed", [False, True])
def test_fused_experts_in_both_axis_orders(hybrid_folder, tmp_path, transposed):
    tensors = read_tensors(hybrid_folder)
    assert sum(".experts." in name for name in tensors) == 6
    tensors |= {name: t.swapaxes(1, 2) for name, t in tensors.items() if ".experts." in name and transposed}
    fp8, dequantized = write_fp8(
        with_tensors(hybrid_folder, tmp_path / "source", tensors), tmp_path, EXPERTS, block=(16, 16)
    )
    reference = zoo.load(dequantized)
    assert_same_weights(zoo.load(fp8), reference)
    assert_close(zoo.load(fp8, disk_experts=True, expert_cache_size=7).logits(IDS), reference.logits(IDS))
    zoo.load(fp8).save(tmp_path / "again")
    assert raw_tensors(tmp_path / "again") == raw_tensors(fp8)


def test_fp8_can_be_quantised_further(separate, tmp_path):
    fp8, dequantized = write_fp8(separate, tmp_path, QWEN, method="bsgemm-moe")
    model, reference = (zoo.load(folder, quantize="int4") for folder in (fp8, dequantized))
    model.save(tmp_path / "int4")
    assert json.loads((tmp_path / "int4/config.json").read_text())["quantization_config"]["quant_method"] == "zoo"
    assert jax.tree.all(jax.tree.map(np.array_equal, zoo.load(tmp_path / "int4").params, reference.params))


def test_damaged_fp8_checkpoints(separate, tmp_path):
    fp8, _ = write_fp8(separate, tmp_path, EXPERTS)
    tensors, root = read_tensors(separate), "model.language_model.layers.0."

    def load_with(label, name, *, scales):
        values, found, _ = to_fp8(tensors[root + name], (7, 16))
        changes = {root + name: values} | ({f"{root}{name}_scale_inv": scales(found)} if scales else {})
        zoo.load(with_tensors(fp8, tmp_path / label, tensors | changes))

    with pytest.raises(zoo.CheckpointError, match=r"out_proj\.weight is float8_e4m3fn, but .* no scales"):
        load_with("bare", "linear_attn.out_proj.weight", scales=None)
    with pytest.raises(zoo.CheckpointError, match=r"out_proj\.weight_scale_inv is \[5, 6\], but .* \[6, 6\]"):
        load_with("short", "linear_attn.out_proj.weight", scales=lambda scales: scales[1:])
    with pytest.raises(zoo.CheckpointError, match=r"mlp\.gate\.weight is quantised"):
        load_with("router", "mlp.gate.weight", scales=np.copy)
    with pytest.raises(zoo.CheckpointError, match=r"experts\.2\.up_proj.* differ in format"):
        load_with("one", "mlp.experts.2.up_proj.weight", scales=np.copy)
    for settings, message in [
        ({"quant_method": "bsgemm-moe"}, "weight_block_size"),
        ({"quant_method": "zoo", "version": 3}, "later zoo"),
    ]:
        edit_json(fp8 / "config.json", quantization_config=settings)
        with pytest.raises(zoo.ConfigError, match=message):
            zoo.load(fp8)
