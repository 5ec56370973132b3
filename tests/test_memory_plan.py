"""The plan against real arrays and XLA's own accounts, and what it refuses."""

import ast
import dataclasses
import json

import jax
import jax.numpy as jnp
import pytest

import zoo
from zoo.checkpoint.source import Source
from zoo.cli import main
from zoo.configs.presets import PRESETS
from zoo.configs.quantization import INT4
from zoo.families.registry import published_origin
from zoo.language_model import LanguageModel, quantized_formats
from zoo.layers.quantized import bytes_of, layout
from zoo.layers.weights import dtype_of, nest, shape_of, weights_of
from zoo.memory import footprint
from zoo.memory import plan as memory
from zoo.models import decoder
from zoo.models.cache import empty_cache
from zoo.models.offloaded import offloaded_experts

GB = 10**9


def write_index(folder, preset):
    """A checkpoint's config and index, without its weights."""
    origin = published_origin(PRESETS[preset], jnp.dtype("bfloat16"))
    (folder / "config.json").write_bytes(origin.files["config.json"])
    index = {"weight_map": dict.fromkeys(origin.table.by_name(), "absent.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def arguments(text):
    return {word.arg: word.value.value for word in ast.parse(f"f({text})").body[0].value.keywords}


@pytest.fixture
def t4(monkeypatch):
    """The memory of a free Colab runtime."""
    monkeypatch.setattr(memory, "free_device_bytes", lambda: 15 * GB)
    monkeypatch.setattr(memory, "free_host_bytes", lambda: 12 * GB)
    for module in ("memory.plan", "memory.remedies", "inputs.buckets", "layers.attend", "layers.experts"):
        monkeypatch.setattr(f"zoo.{module}.on_cpu", lambda: False)


@pytest.mark.parametrize(
    "options", [{}, {"lm_head_token_ids": [4]}, {"only": "text"}, {"cpu_expert_layers": 2}, {"quantize": "int4"}]
)
def test_weights_and_cache_are_exact(hybrid_folder, options):
    model, workload = zoo.load(hybrid_folder, **options), {"context": 300, "batch": 3}
    elsewhere = sum(bytes_of(experts.layout) for experts in offloaded_experts(model.params["decoder"]).values())
    for plan in (zoo.inspect(hybrid_folder, **options, **workload).plan, model.plan(**workload)):
        assert plan.weights == sum(leaf.nbytes for leaf in jax.tree.leaves(model.params))
        assert plan.cache == sum(leaf.nbytes for leaf in jax.tree.leaves(model.init_cache(4, 512)))
        assert (plan.host_weights, plan.fits) == (elsewhere, True)


def test_the_expert_cache_counts_on_the_device(hybrid_folder):
    model = zoo.load(hybrid_folder, disk_experts=True, expert_cache_size=4)
    held = [experts._loan.contents.held for experts in offloaded_experts(model.params["decoder"]).values()]
    assert model.plan().weights == bytes_of((model.params, held))


@pytest.mark.parametrize("quantize", [None, INT4])
def test_the_work_space_is_estimated_from_above(quantize):
    whole, dtype = PRESETS["qwen3.5-35b-a3b"], jnp.dtype("float32")
    config = dataclasses.replace(whole.decoder, blocks=whole.decoder.blocks[2:4])
    weights = weights_of(LanguageModel(dataclasses.replace(whole, decoder=config)))
    formats = quantized_formats(weights, quantize)
    params = nest({path: layout(shape_of(w), formats.get(path), dtype_of(w, dtype)) for path, w in weights.items()})

    def chunk(params, cache):
        inputs = jnp.zeros((1, 512, config.width)), jnp.zeros((3, 1, 512), int), jnp.ones((1, 512), bool)
        return decoder.forward(config, params, *jax.lax.optimization_barrier(inputs), cache)

    lowered = jax.jit(chunk, donate_argnums=1).lower(params["decoder"], empty_cache.eval_shape(config, 1, 2048, dtype))
    needed = lowered.compile().memory_analysis().temp_size_in_bytes
    assert needed < footprint.decoder_work(config, 1, 512, 2048, dtype, quantize is not None) < 4 * needed


def test_most_rows(hybrid, monkeypatch):
    plan = hybrid.plan(context=8192, batch=64, pixels=64**2)
    for spare, rows in ((0, 64), (-1, 32), (-plan.total, 0)):
        monkeypatch.setattr(memory, "free_device_bytes", lambda spare=spare: plan.total - plan.weights + spare)
        assert hybrid.plan(context=8192, pixels=64**2).most_rows == rows


def test_a_large_model_is_refused_before_any_weight_is_fetched(tmp_path, t4, monkeypatch):
    folder, fetched = write_index(tmp_path, "qwen3.5-35b-a3b"), []
    monkeypatch.setattr(Source, "fetch", lambda self, names: fetched.append(names))
    with pytest.raises(zoo.MemoryPlanError, match=r"(?s)of 15\.00 GB.*does NOT fit.*weights 70\.2\d GB") as refusal:
        zoo.load(folder, dtype="float16")
    assert not fetched
    remedies = [arguments(line) for line in str(refusal.value).splitlines() if line.startswith("  ")]
    assert all(zoo.inspect(folder, dtype="float16", **remedy).plan.fits for remedy in remedies)
    # The experts do not fit this host even in int4, so only some can move there, or all stay on disk.
    assert not any("pin_experts" in remedy for remedy in remedies)
    assert {"disk_experts": True, "expert_cache_size": 16} in remedies and "cpu_expert_layers" in remedies[0]
    with pytest.raises(zoo.CheckpointError, match=r"absent\.safetensors"):
        zoo.load(folder, check_memory=False)


def test_pinning_needs_room_for_the_allocators_reserve(tmp_path, t4, monkeypatch):
    folder = write_index(tmp_path, "qwen3.5-35b-a3b")
    for host, fits in ((29, False), (40, True)):
        monkeypatch.setattr(memory, "free_host_bytes", lambda host=host: host * GB)
        assert (
            zoo.inspect(folder, dtype="float16", quantize="int4", disk_experts=True, pin_experts=True).plan.fits == fits
        )


def test_offload_is_offered_in_place_of_a_mesh(tmp_path, t4):
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("expert",))
    remedies = zoo.inspect(write_index(tmp_path, "qwen3.5-35b-a3b"), dtype="float16", mesh=mesh).remedies
    assert 'mesh="single", disk_experts=True, expert_cache_size=16' in remedies


def test_inspect_shows_the_plan_and_each_remedy_fits(tmp_path, t4, capsys):
    folder = write_index(tmp_path, "qwen3-4b")
    assert zoo.inspect(folder, dtype="float16").plan.fits
    workload = {"dtype": "float16", "context": 16384, "batch": 2}
    report = zoo.inspect(folder, **workload)
    assert report.remedies == ("batch=1", 'quantize="int8"', 'quantize="mixed4"', 'quantize="int4"')
    assert all(zoo.inspect(folder, **workload | arguments(remedy)).plan.fits for remedy in report.remedies)
    assert main(["inspect", str(folder), "--dtype", "float16", "--context", "16384", "--batch", "2"]) == 0
    assert capsys.readouterr().out == f"{report}\n"
    assert "for 2 x 16,384 tokens: does NOT fit" in str(report) and "fits with   batch=1" in str(report)
    with pytest.raises(zoo.InputError, match="context must be a whole number"):
        zoo.inspect(folder, context=0)


@pytest.fixture
def ladder(tmp_path):
    names = "qwen3.5-35b-a3b", "qwen3.5-9b", "qwen3.5-0.8b"
    for name in names:
        (tmp_path / name).mkdir()
    return [write_index(tmp_path / name, name) for name in names]


@pytest.mark.parametrize(
    ("settings", "rung", "changes"),
    [
        ({}, 2, set()),
        ({"allow": ["int8", "int4"]}, 1, {("quantize", "int8")}),
        ({"allow": ["int4", "mixed4"]}, 1, {("quantize", "mixed4")}),
        ({"allow": ["int8", "int4"], "share": 0.7}, 1, {("quantize", "int4")}),
        ({"allow": ["int8"], "share": 0.7}, 2, set()),
        ({"allow": ["offload"]}, 0, {("disk_experts", True), ("expert_cache_size", 16)}),
    ],
)
def test_choose_takes_the_first_that_fits_by_the_allowed_means(ladder, t4, settings, rung, changes):
    chosen = zoo.choose(ladder, dtype="float16", **settings)
    assert set(chosen.items()) == {("model", ladder[rung]), ("dtype", "float16"), *changes}
    assert zoo.inspect(**chosen).plan.total <= settings.get("share", 1) * 15 * GB


def test_choose_never_shrinks_the_workload(ladder, t4):
    with pytest.raises(zoo.MemoryPlanError, match=r"(?s)none of these.*9b needs .*0\.8b needs .* for 64 x 32,768"):
        zoo.choose(ladder[1:], allow=["int8", "int4", "offload"], batch=64, context=32768)


def test_what_choose_returns_loads(hybrid_folder, hybrid):
    assert repr(zoo.load(**zoo.choose([hybrid_folder], dtype="float32", context=64))) == repr(hybrid)


@pytest.mark.parametrize(
    ("models", "settings", "message"),
    [
        ("demo", {}, "takes a list"),
        ([], {}, "takes a list"),
        (["demo-vae"], {}, "is a VAE"),
        (["demo"], {"allow": "int8"}, "allow must be a list"),
        (["demo"], {"allow": ["int2"]}, "allow must be a list"),
        (["demo"], {"share": 0}, "share must be above 0"),
    ],
)
def test_choose_refuses(models, settings, message):
    with pytest.raises(zoo.InputError, match=message):
        zoo.choose(models, **settings)
