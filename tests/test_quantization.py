"""int8, mixed4 and int4. A quantised model must equal the float model that has its rounded weights."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import zoo
from tests.support.compare import assert_close, compilations
from tests.support.stored import read_tensors, with_tensors
from tests.support.tiny import DENSE, edit_json, token_ids, widened, write_checkpoint
from zoo.checkpoint import read
from zoo.configs.quantization import INT4, INT8, MIXED4, Format
from zoo.layers.experts import apply_by_tiles, apply_per_token
from zoo.layers.quantized import Quantized, dense, formats_in, quantize, row_products
from zoo.layers.weights import leaves_of

IDS = token_ids(1, 13)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def same(one, other):
    return jax.tree.all(jax.tree.map(np.array_equal, one, other))


def test_the_stored_layout():
    """Version 1 of the format: byte i of a group holds values i and i + 16."""
    row = np.arange(40, dtype=np.float32) % 15 - 8
    int4 = quantize(row[None] * 0.5, INT4, jnp.float32)
    assert int4.values[0, :16].tolist() == [(i % 15) | ((i + 16) % 15) << 4 for i in range(16)]
    assert (int4.values.shape, int4.scales.dtype, int4.scales[0, 0]) == ((1, 32), jnp.bfloat16, 0.5)
    int8 = quantize(np.array([[-254.0, 2, 100]], np.float32), INT8, jnp.float32)
    assert (int8.values.tolist(), int8.scales.tolist()) == ([[-127, 1, 50]], [[2.0]])


@pytest.mark.parametrize(("format", "levels"), [(INT8, 254), (INT4, 8)])
def test_rounding(format, levels):
    matrix = normal(3, 5, 75) * 10.0 ** np.arange(-6, 4, 2)[:, None].astype(np.float32)
    matrix[0, 0], matrix[1, 1, 40] = 0, np.nan
    found = quantize(matrix, format, jnp.float32)
    rounded = np.asarray(jax.jit(dense)(found))
    assert np.isnan(rounded[1, 1]).all() and not rounded[0, 0].any()
    assert (np.abs(rounded - matrix) <= 1.04 * np.abs(matrix).max(axis=-1, keepdims=True) / levels)[::2].all()
    assert_close(jax.jit(row_products)(found[2], normal(75)), rounded[2] @ normal(75))


@pytest.mark.parametrize("format", [INT8, INT4])
def test_the_folded_sums_of_an_accelerator(format, monkeypatch):
    monkeypatch.setattr("zoo.layers.quantized.on_cpu", lambda: False)
    matrix, x = quantize(normal(3, 3072), format, jnp.float32), normal(3072, seed=1)
    assert_close(jax.jit(lambda: row_products(matrix, x))(), jax.jit(dense)(matrix) @ x)


@pytest.mark.parametrize("format", [INT8, INT4, Format("fp8", 16)])
def test_both_ways_of_applying_quantised_experts(format):
    def bank(*shape):
        if format.kind != "fp8":
            return quantize(normal(*shape), format, jnp.float32)
        values, scales = normal(*shape).astype(jnp.float8_e4m3fn), normal(*shape[:2], -(-shape[2] // 16))
        return Quantized(values, scales, format, shape[2], jnp.dtype("float32"))

    banks = bank(5, 28, 40), bank(5, 40, 14)
    operands = normal(9, 40), np.random.default_rng(0).integers(0, 5, (9, 2), dtype=np.int32), normal(9, 2)
    expected = jax.jit(lambda *banks: apply_per_token(*operands, *map(dense, banks)))(*banks)
    for apply in (apply_per_token, apply_by_tiles):
        assert_close(jax.jit(apply)(*operands, *banks), expected)


def test_an_int4_model_and_its_saved_copy(hybrid_folder, hybrid, tmp_path):
    model = zoo.load(hybrid_folder, quantize="int4")
    kinds = {path[-2:]: leaf.format.kind for path, leaf in leaves_of(model.params) if isinstance(leaf, Quantized)}
    assert (kinds["experts", "down"], kinds["qkv", "weight"], kinds["head", "weight"]) == ("int4", "int8", "int8")
    assert ("router", "weight") not in kinds and not formats_in(model.params["tower"])
    assert "float32 and int4 and int8" in repr(model) and repr(model).split(",")[1:-2] == repr(hybrid).split(",")[1:-2]

    reference = widened(model)
    assert_close(model.logits(IDS), reference.logits(IDS))
    ours, theirs = (m.generate(IDS[0], max_new_tokens=5, temperature=0, logprobs=True) for m in (model, reference))
    assert ours.token_ids == theirs.token_ids
    assert_close(np.array(ours.logprobs), np.array(theirs.logprobs))

    model.save(tmp_path / "saved")
    settings = json.loads((tmp_path / "saved/config.json").read_text())["quantization_config"]
    assert settings == {"quant_method": "zoo", "version": 1, "quantize": "int4"}
    quantize.clear_cache()
    for options in ({}, {"quantize": "int4"}):
        with compilations() as compiled:
            assert same(zoo.load(tmp_path / "saved", **options).params, model.params)
        assert not compiled
    with pytest.raises(zoo.InputError, match="is int4"):
        zoo.load(tmp_path / "saved", quantize="int8")

    again = zoo.load(tmp_path / "saved")
    widened(again).save(tmp_path / "wide")
    assert "quantization_config" not in json.loads((tmp_path / "wide/config.json").read_text())
    assert same(zoo.load(tmp_path / "wide").params, reference.params)


@pytest.mark.parametrize(("kind", "bits"), [("fit4", 4), ("fit5", 5)])
def test_fitted_grids_beat_the_one_from_least_to_most(kind, bits):
    rows = np.random.default_rng(0).laplace(0.3, 1, (40, 1120)).astype(np.float32)
    runs = rows.reshape(40, -1, 32)
    least, step = runs.min(-1, keepdims=True), np.ptp(runs, -1, keepdims=True) / (2**bits - 1)
    plain = np.round((runs - least) / step) * step + least
    fitted = dense(quantize(rows, Format(kind, 1024), jnp.float32))
    assert np.mean((fitted - rows) ** 2) < 0.95 * np.mean((plain - runs) ** 2)


def test_fitted_grids_keep_rows_that_are_flat():
    rows = np.array([[0.0] * 40, [-0.5] * 40], np.float32)
    np.testing.assert_allclose(dense(quantize(rows, MIXED4, jnp.float32)), rows, rtol=2**-8)


def test_a_mixed4_model_and_its_saved_copy(hybrid_folder, tmp_path):
    def kinds_of(model):
        return {path[-2:]: leaf.format.kind for path, leaf in leaves_of(model.params) if isinstance(leaf, Quantized)}

    kinds = kinds_of(model := zoo.load(hybrid_folder, quantize="mixed4"))
    assert (kinds["experts", "gate_up"], kinds["experts", "down"], kinds["qkv", "weight"]) == ("fit4", "fit5", "int8")
    assert_close(model.logits(IDS), widened(model).logits(IDS))
    model.save(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["quantization_config"]["version"] == 2
    for options in ({}, {"quantize": "mixed4"}):
        assert same(zoo.load(tmp_path, **options).params, model.params)
    kinds = kinds_of(zoo.random(DENSE, quantize="mixed4"))
    assert kinds.pop(("gate_up", "weight")) == "fit4" and set(kinds.values()) == {"fit5"}


def test_a_weight_is_quantised_piece_by_piece(tmp_path, monkeypatch):
    folder = write_checkpoint(DENSE, tmp_path / "dense")
    whole = zoo.load(folder, quantize="int4")
    assert whole.params["decoder"]["blocks"][0]["mixer"]["qkv"]["weight"].format == INT4
    sizes = []
    monkeypatch.setattr(read, "_QUANTIZED_AT_ONCE", 36 * 100)
    monkeypatch.setattr(read, "quantize", lambda piece, *rest: sizes.append(piece.size) or quantize(piece, *rest))
    assert same(zoo.load(folder, quantize="int4").params, whole.params)
    assert max(sizes) == 36 * 100

    chosen = zoo.load(folder, quantize="int4", lm_head_token_ids=[9, 2])
    assert same(chosen.params["decoder"]["head"]["weight"], whole.params["decoder"]["head"]["weight"][np.array([9, 2])])
    assert np.isnan(jax.jit(whole.token_embedding)(whole.params, np.array([277]))).all()


@pytest.mark.parametrize("own_head", [False, True])
def test_tied_checkpoints_that_store_a_head(tmp_path, own_head, recwarn):
    tensors = read_tensors(write_checkpoint(DENSE, tmp_path / "dense"))
    tensors |= {} if own_head else {"lm_head.weight": tensors["model.embed_tokens.weight"]}
    edit_json(with_tensors(tmp_path / "dense", tmp_path / "tied", tensors) / "config.json", tie_word_embeddings=True)
    model = zoo.load(tmp_path / "tied", quantize="int8")
    assert ("head" in model.params["decoder"]) == own_head
    model.save(tmp_path / "saved")
    assert same(zoo.load(tmp_path / "saved").params, model.params)


def test_random_models_and_bad_options(tmp_path):
    model = zoo.random(DENSE, quantize="int8")
    model.save(tmp_path)
    assert formats_in(model.params) == {INT8} and same(zoo.load(tmp_path).params, model.params)
    for bad in ("int2", 8, ["int8"]):
        with pytest.raises(zoo.InputError, match='quantize must be "int8" or "int4" or "mixed4"'):
            zoo.load(tmp_path, quantize=bad)
    with pytest.raises(zoo.InputError, match="did you mean quantize"):
        zoo.load(tmp_path, quantise="int8")
