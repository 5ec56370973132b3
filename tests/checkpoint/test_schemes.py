"""Checkpoints that other tools quantised. `compressed-tensors` writes its own; the rest are packed here."""

import functools
import json
import re
import shutil

import ml_dtypes
import numpy as np
import pytest

import zoo
from tests.support.compare import assert_close
from tests.support.fp8 import raw_tensors, to_fp8
from tests.support.published import published_folder
from tests.support.stored import read_tensors
from tests.support.tiny import edit_json, token_ids
from zoo.checkpoint.quantized import safetensors_reader
from zoo.checkpoint.source import Source
from zoo.layers.adapted import as_array
from zoo.layers.quantized import bytes_of, formats_in
from zoo.layers.weights import leaves_of

torch, ct = pytest.importorskip("torch"), pytest.importorskip("compressed_tensors")
reference, save_file = (
    pytest.importorskip("tests.support.reference"),
    pytest.importorskip("safetensors.torch").save_file,
)

IDS = token_ids(1, 20)
# Layer 0's values stay whole beside its quantised queries and keys. Routers are plain arrays in our layers.
QUANTIZED = r"(?!.*layers\.0\.self_attn\.v_proj).*(_proj|layers\.0\.mlp\.gate)\.weight"
GROUP = 32


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    sizes = {"hidden_size": 96, "moe_intermediate_size": 64, "head_dim": 16, "num_hidden_layers": 2, "num_experts": 8}
    reference.save_model(
        "qwen3_moe", folder := tmp_path_factory.mktemp("source"), reference.TEXT | reference.EXPERTS | sizes
    )
    return folder


def write(source, folder, tensors, settings=None):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    save_file({name: as_torch(tensor) for name, tensor in tensors.items()}, folder / "model.safetensors")
    edit_json(folder / "config.json", **({"quantization_config": settings} if settings else {}))
    return folder


def as_torch(tensor):
    if isinstance(tensor, np.ndarray) and tensor.dtype.name.startswith("float8"):
        return torch.tensor(tensor.view(np.uint8)).view(getattr(torch, tensor.dtype.name))
    return torch.as_tensor(tensor).clone(memory_format=torch.contiguous_format)


def quantized(source, folder, settings, pack):
    """`pack(matrix)` gives a layer's tensors and the matrix that they stand for. The two checkpoints' folders."""
    stored, wide = read_tensors(source), read_tensors(source)
    for name in [name for name in wide if re.fullmatch(QUANTIZED, name)]:
        parts, wide[name] = pack(stored.pop(name))
        stored |= {name.removesuffix("weight") + part: tensor for part, tensor in parts.items()}
    return write(source, folder / "packed", stored, settings), write(source, folder / "wide", wide)


def assert_opens(packed, wide, kinds, tolerance=0.0):
    """Its weights are the reference's, and so are those of a saved copy."""
    model, expected = zoo.load(packed), dict(leaves_of(zoo.load(wide).params))
    assert {format.kind for format in formats_in(model.params)} == kinds
    report = zoo.inspect(packed)
    assert not report.problems and report.weight_bytes == bytes_of(model.params)
    model.save(packed.with_name("saved"))
    for one in (model, zoo.load(packed.with_name("saved"))):
        assert bytes_of(one.params) == report.weight_bytes
        for path, leaf in leaves_of(one.params):
            np.testing.assert_allclose(as_array(leaf), expected[path], rtol=tolerance, err_msg=str(path))
    return model


def words(codes, bits, order=None):
    """Along the last axis."""
    fields = codes.reshape(len(codes), -1, 32 // bits).astype(np.uint32)[..., order or slice(None)]
    return (fields << bits * np.arange(32 // bits, dtype=np.uint32)).sum(axis=-1, dtype=np.uint32).view(np.int32)


def random_groups(matrix, bits, group, symmetric, scattered=False):
    """Codes, zeros, scales and each column's group, and the matrix that they stand for."""
    rng = np.random.default_rng(matrix.view(np.uint32).flat[0])
    groups = np.arange(matrix.shape[1], dtype=np.int32) // (group if group > 0 else matrix.shape[1])
    groups, shape = rng.permutation(groups) if scattered else groups, (len(matrix), groups.max() + 1)
    codes, scales = rng.integers(0, 2**bits, matrix.shape), (rng.uniform(0.1, 0.4, shape) / 2**bits).astype(np.float16)
    zeros = np.full(shape, 2 ** (bits - 1)) if symmetric else rng.integers(0, 2**bits, shape)
    return (
        codes,
        zeros,
        scales,
        groups,
        ((codes - zeros[:, groups]) * scales[:, groups].astype(float)).astype(np.float32),
    )


def awq(matrix):
    codes, zeros, scales, _, wide = random_groups(matrix, 4, GROUP, False)
    interleaved = functools.partial(words, bits=4, order=[0, 2, 4, 6, 1, 3, 5, 7])
    return {"qweight": interleaved(codes.T), "qzeros": interleaved(zeros.T), "scales": scales.T}, wide


def gptq(matrix, settings, less):
    bits = settings["bits"]
    codes, zeros, scales, groups, wide = random_groups(
        matrix, bits, *map(settings.get, ("group_size", "sym", "desc_act"))
    )
    zeros = words((zeros.T - less) % 2**bits, bits)
    return {"qweight": words(codes, bits).T, "qzeros": zeros, "scales": scales.T, "g_idx": groups}, wide


AWQ = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True, "desc_act": False}


def test_awq(source, tmp_path):
    packed, wide = quantized(source, tmp_path, AWQ, awq)
    model, expected = assert_opens(packed, wide, {"uint4"}), zoo.load(wide).logits(IDS)
    assert_close(model.logits(IDS), expected)
    assert_close(zoo.load(packed, disk_experts=True, expert_cache_size=3).logits(IDS), expected)
    model.save(packed, overwrite=True)
    model.save(tmp_path / "again")
    assert raw_tensors(tmp_path / "again") == raw_tensors(packed) == raw_tensors(tmp_path / "saved")
    with pytest.raises(zoo.NoReferenceError, match="verify the"):
        zoo.verify(packed)


@pytest.mark.parametrize(
    ("changes", "less", "kinds"),
    [
        ({}, 1, {"sint4"}),
        pytest.param({}, 0, {"sint4"}, id="Qwen3.5's zeros"),
        ({"sym": False}, 1, {"uint4"}),
        ({"sym": False, "checkpoint_format": "gptq_v2", "bits": 8}, 0, {"uint8"}),
        ({"group_size": -1, "desc_act": True}, 1, {"sint4"}),
        ({"sym": False, "desc_act": True}, 1, set()),
    ],
)
def test_gptq(source, tmp_path, changes, less, kinds):
    settings = GPTQ | changes
    assert_opens(*quantized(source, tmp_path, settings, lambda matrix: gptq(matrix, settings, less)), kinds)


def test_gptq_with_its_settings_in_their_own_file_and_overrides(source, tmp_path):
    wider = GPTQ | {"bits": 8, "group_size": 16}
    folders = quantized(source, tmp_path, None, lambda m: gptq(m, wider if m.shape == (96, 64) else GPTQ, 1))
    dynamic = {"-:.*layers.0.self_attn.v": {}, "+:.*down_proj": {"bits": 8, "group_size": 16}, ".*down": {"bits": 2}}
    edit_json(folders[0] / "quantize_config.json", **GPTQ, dynamic=dynamic)
    assert_opens(*folders, {"sint4", "sint8"})


def compressed(scheme, format, matrix):
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight, weights = torch.tensor(matrix), scheme.weights
    rows, columns = weights.block_structure or (len(matrix) if weights.strategy == "tensor" else 1, None)
    blocks = weight.reshape(len(matrix) // rows, rows, -1, columns or weights.group_size or matrix.shape[1])
    overall = {"global_scale": generate_gparam(weight.min(), weight.max())} if "nvfp4" in format else {}
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), weights, **overall)
    state = {"weight": weight, "weight_scale": scale.reshape(1) if weights.strategy == "tensor" else scale}
    state |= {f"weight_{key}": value for key, value in overall.items()}
    state |= {} if weights.symmetric else {"weight_zero_point": zero}
    compressor = ct.compressors.BaseCompressor.get_value_from_registry(format)
    parts = compressor.compress(state, scheme)
    wide = compressor.decompress(dict(parts), scheme)["weight"].float().numpy()
    return parts | {"input_scale": torch.ones(1)}, wide


def described(preset, format, **changes):
    scheme = ct.quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    groups = {"group_0": json.loads(scheme.model_dump_json())}
    return scheme, {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


# The package gives FP4 back in bfloat16, after two roundings.
BFLOAT16 = 2**-7


@pytest.mark.parametrize(
    ("preset", "format", "changes", "kind", "tolerance"),
    [
        ("W4A16", "pack-quantized", {"group_size": GROUP}, "sint4", 0),
        ("W4A16_ASYM", "pack-quantized", {"group_size": GROUP}, "uint4", 0),
        ("W8A16", "pack-quantized", {"group_size": None, "strategy": "channel"}, "sint8", 0),
        ("W8A8", "int-quantized", {}, "int8", 0),
        ("FP8", "float-quantized", {}, "fp8", 0),
        ("FP8_DYNAMIC", "float-quantized", {}, "fp8", 0),
        ("FP8_BLOCK", "float-quantized", {"block_structure": [8, 32]}, "fp8", 0),
        ("NVFP4A16", "nvfp4-pack-quantized", {}, "nvfp4", BFLOAT16),
        ("MXFP4A16", "mxfp4-pack-quantized", {}, "mxfp4", 0),
    ],
)
def test_compressed_tensors(source, tmp_path, preset, format, changes, kind, tolerance):
    scheme, settings = described(preset, format, **changes)
    folders = quantized(source, tmp_path, settings, functools.partial(compressed, scheme, format))
    assert_opens(*folders, {kind}, tolerance)


def test_modelopt_mixes_nvfp4_and_fp8(source, tmp_path):
    scheme, _ = described("NVFP4A16", "nvfp4-pack-quantized")

    def pack(matrix):
        if 64 not in matrix.shape:
            values, scale, wide = to_fp8(matrix, matrix.shape)
            return {"weight": values, "weight_scale": scale[0, 0], "k_scale": np.float32(1)}, wide
        parts, wide = compressed(scheme, "nvfp4-pack-quantized", matrix)
        overall = 1 / parts["weight_global_scale"][0]
        return {
            "weight": parts["weight_packed"],
            "weight_scale": parts["weight_scale"],
            "weight_scale_2": overall,
        }, wide

    packed, wide = quantized(source, tmp_path, None, pack)
    edit_json(packed / "hf_quant_config.json", quantization={"quant_algo": "MIXED_PRECISION"})
    assert_opens(packed, wide, {"nvfp4", "fp8"}, BFLOAT16)


@pytest.mark.parametrize("by_block", [True, False], ids=["E8M0 blocks", "static, by tensor"])
def test_fp8(source, tmp_path, by_block):
    def pack(matrix):
        values = (256 * matrix).astype(ml_dtypes.float8_e4m3fn)
        if len(matrix) == 8:
            return {"weight": matrix}, matrix
        if not by_block:
            scales = {"weight_scale": np.float32(2**-8), "input_scale": np.float32(3)}
            return {"weight": values, **scales}, values.astype(np.float32) / 256
        scales = 2.0 ** np.random.default_rng(0).integers(-10, -6, (len(matrix) // 16, matrix.shape[1] // 32))
        wide = (values.astype(float) * np.kron(scales, np.ones((16, 32)))).astype(np.float32)
        return {"weight": values, "weight_scale_inv": scales.astype(ml_dtypes.float8_e8m0fnu)}, wide

    settings = {"weight_block_size": [16, 32], "scale_fmt": "ue8m0"} if by_block else {"activation_scheme": "static"}
    assert_opens(*quantized(source, tmp_path, {"quant_method": "fp8", **settings}, pack), {"fp8"})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method is 'bitsandbytes'"),
        (AWQ | {"version": "gemv"}, "version is 'gemv'"),
        (GPTQ | {"bits": 3}, "bits is 3"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        (GPTQ | {"dynamic": {"+:(": {}}}, "no regular expression"),
        ({"quant_method": "compressed-tensors", "transform_config": {"config_groups": {}}}, "transform_config"),
        (described("W4A16", "marlin-24")[1], "format is 'marlin-24'"),
        ({"producer": {"name": "modelopt"}, "quant_algo": "W4A8_AWQ"}, "quant_algo is 'W4A8_AWQ'"),
        ({"quant_method": "fp8", "weight_block_size": [128, 128], "routed_experts_quant_method": "mxfp4"}, "routed_ex"),
    ],
)
def test_other_schemes_are_refused_from_the_config_alone(source, tmp_path, settings, message):
    edit_json(shutil.copy(source / "config.json", tmp_path / "config.json"), quantization_config=settings)
    with pytest.raises(zoo.ConfigError, match=message):
        zoo.load(tmp_path)


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("scales", lambda scales: scales[1:], r"scales is \[2, \d+\], but its quantisation gives \[3, "),
        ("qweight", lambda words: words.view(np.float32), "qweight is float32, not int32"),
        ("qzeros", np.zeros_like, "varies, though the config says that it is symmetric"),
        ("g_idx", lambda groups: groups[::-1].copy(), "g_idx does not give the groups"),
        ("pre_quant_scale", lambda _: np.ones(3), "pre_quant_scale scales the layer's input"),
    ],
)
def test_tensors_that_contradict_the_config(source, tmp_path, part, change, message):
    def pack(matrix):
        parts, wide = gptq(matrix, GPTQ, 1)
        return parts | ({part: change(parts.get(part))} if matrix.shape[1] == 96 else {}), wide

    with pytest.raises(zoo.CheckpointError, match=message):
        zoo.load(quantized(source, tmp_path, GPTQ, pack)[0])


@pytest.mark.parametrize(
    ("name", "layer", "parts", "kind"),
    [
        ("qwen2-vl-2b-instruct-awq", "mlp.up_proj", ["qweight"], "uint4"),
        ("qwen3-235b-a22b-nvfp4", "mlp.experts.0.up_proj", ["weight", "weight_scale_2"], "nvfp4"),
        ("qwen3.6-35b-a3b-nvfp4", "linear_attn.out_proj", ["weight", "weight_scale"], "fp8"),
        ("qwen3.8-27b-nvfp4", "linear_attn.out_proj", ["weight", "weight_scale"], "fp8"),
        ("qwen3.8-27b-nvfp4", "mlp.up_proj", ["weight_packed", "weight_global_scale"], "nvfp4"),
    ],
)
def test_published_settings(name, layer, parts, kind):
    folder = published_folder(name)
    scheme = safetensors_reader(Source(name, folder)).scheme
    assert scheme.format(f"model.language_model.layers.1.{layer}", parts).kind == kind
