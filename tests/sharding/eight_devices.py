"""Meshes against one device. test_meshes.py runs this file with eight simulated devices."""

import dataclasses
import functools
import re
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import zoo
from benchmarks.demo_accuracy import Quiz
from tests.support.compare import assert_close, compilations
from tests.support.fp8 import raw_tensors, write_fp8
from tests.support.sharded import CONFIG, EXPERTS
from tests.support.stored import with_draft_head
from tests.support.tiny import DENSE, picture, token_ids, write_checkpoint
from tests.support.training import chat, stirred
from zoo.configs.decoder import BlockConfig, KdaConfig, LatentAttentionConfig, MlpConfig
from zoo.configs.rope import RopeConfig
from zoo.layers.experts import Experts
from zoo.layers.router import Routing
from zoo.layers.weights import bind, leaves_of
from zoo.memory.footprint import device_bytes
from zoo.training import Batch, TrainState, compiled_step, partition

IDS = token_ids(4, 13)
PROMPTS = [IDS[0], IDS[1, :5], IDS[2, :9], IDS[3]]
MESHES = ["data=2,expert=4", "tensor=4,expert=2", "expert=8"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with jax.default_device(jax.devices()[0]):
        return write_checkpoint(CONFIG, tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def on(folder):
    return functools.cache(lambda mesh, **options: zoo.load(folder, mesh=mesh, **options))


def replies(model):
    found = model.generate_batch(PROMPTS, max_new_tokens=7, temperature=0.8, seed=3, ignore_eos=True, logprobs=True)
    return [reply.token_ids for reply in found], np.array([reply.logprobs for reply in found])


def experts_of(params, layer):
    return params["decoder"]["blocks"][layer]["feed_forward"]["experts"]


@pytest.mark.parametrize("mesh", MESHES)
def test_logits_and_tokens_equal_one_device(on, mesh):
    assert_close(on(mesh).logits(IDS), on("single").logits(IDS))
    (tokens, logprobs), expected = replies(on(mesh)), replies(on("single"))
    assert tokens == expected[0]
    assert_close(logprobs, expected[1])
    with compilations() as compiled:
        replies(on(mesh))
    assert not compiled


def test_drafts_of_the_head_on_a_mesh(on, folder, tmp_path):
    model = zoo.load(with_draft_head(folder, tmp_path / "model"), mesh=MESHES[0])
    found = model.generate_batch(PROMPTS, max_new_tokens=7, temperature=0.8, seed=3, ignore_eos=True, speculate="mtp")
    assert [reply.token_ids for reply in found] == replies(on("single"))[0]
    assert all(reply.drafted_tokens for reply in found)


def test_a_job_equals_one_device_and_compiles_one_loop(on):
    def answers(model):
        rows = [{"prompt": prompt.tolist(), "max_new_tokens": 3 + len(prompt) % 4} for prompt in PROMPTS * 2]
        return {record["id"]: record["text"] for record in model.generate_rows(rows, slots=4, temperature=0.8)}

    with compilations() as compiled:
        found = answers(on(MESHES[0]))
    assert compiled.count("jit(burst)") <= 1
    assert found == answers(on("single")) and len(found) == 8


def test_gradients_equal_one_device(on):
    def gradients(model):
        loss = jax.grad(lambda params: jnp.sum(jnp.sin(model.logits_fn(params, IDS))))
        return dict(leaves_of(jax.device_get(jax.jit(loss)({"decoder": model.params["decoder"]}))))

    on_one = gradients(on("single"))
    for found in (gradients(on(mesh)) for mesh in MESHES[:2]):
        for path, expected in on_one.items():
            assert_close(found[path][: len(expected)], expected)
            assert not found[path][len(expected) :].any()


def test_the_trained_demo_is_right_on_a_mesh():
    quiz = Quiz.unseen(6)
    assert quiz.replies(zoo.load("demo", mesh=MESHES[0])) == quiz.answers


@pytest.fixture(scope="module")
def last_layer_on(tmp_path_factory):
    """The first two meshes pad its ten experts to 12 and to 16."""
    config = dataclasses.replace(CONFIG, decoder=dataclasses.replace(CONFIG.decoder, blocks=CONFIG.decoder.blocks[1:]))
    with jax.default_device(jax.devices()[0]):
        folder = write_checkpoint(config, tmp_path_factory.mktemp("layer"))
    return functools.cache(lambda mesh: zoo.load(folder, mesh=mesh))


def test_a_compiled_step_takes_a_new_state_to_the_mesh(last_layer_on):
    model, optimizer = last_layer_on(MESHES[0]), optax.adam(0.1)
    trainable, frozen = partition(model.params, freeze=["tower", "embedding", "blocks"])
    state = TrainState.start(trainable, optimizer)
    state, metrics, _ = compiled_step(model.config, optimizer, state, frozen)(
        state, Batch.from_token_ids(token_ids(2, 5))
    )
    assert metrics.finite and state.step.sharding.mesh == model.mesh


def test_a_run_carries_on_on_another_mesh_and_on_one_device(last_layer_on, tmp_path):
    rows = [{"messages": chat("?", word), "images": [picture(32, 64, len(word))]} for word in ("a", "be", "sea")]
    # Adam would turn the rounding of a gradient that is about 0 into a whole step.
    recipe = {"steps": 4, "batch_size": 2, "save_every": 2, "optimizer": optax.sgd(0.05, momentum=0.9)}

    def weights_after(mesh, *removed):
        for name in removed:
            shutil.rmtree(tmp_path / name)
        assert zoo.finetune(last_layer_on(mesh), rows, tmp_path, **recipe).mesh == last_layer_on(mesh).mesh
        return zoo.load(tmp_path / "model", mesh="single").params

    expected = weights_after(MESHES[0])
    assert_close(weights_after(MESHES[1], "model"), expected, tolerance=0)
    assert_close(weights_after("single", "model", "checkpoints/4"), expected)


def test_adapters_on_a_mesh_equal_one_device(last_layer_on, tmp_path):
    adapted = stirred(last_layer_on(MESHES[0]).with_lora(2, targets=["k_proj", "experts"]))
    adapted.save_adapter(tmp_path)
    merged = last_layer_on("single").with_adapter(tmp_path).merged()
    assert_close(adapted.logits(IDS), merged.logits(IDS))
    bank = np.asarray(experts_of(adapted.merged().params, 0)["down"])
    assert_close(bank[: EXPERTS[1]], experts_of(merged.params, 0)["down"])


@pytest.mark.parametrize("mesh", MESHES)
def test_each_device_holds_its_share(on, folder, mesh):
    model, ways = on(mesh), 4 if "data" in mesh else 8
    for layer, count in enumerate(EXPERTS):
        whole, bank = (experts_of(m.params, layer)["gate_up"] for m in (on("single"), model))
        assert {shard.data.nbytes for shard in bank.addressable_shards} == {whole.nbytes // count * -(-count // ways)}
    decoder, cache = model.params["decoder"], model.init_cache(8, 256)
    for leaf in (decoder["embedding"], decoder["head"], decoder["blocks"][1]["mixer"]["qkv"]):
        assert device_bytes(leaf) * ways == leaf["weight"].nbytes
    for leaf in (cache.layers[0].memory, cache.layers[1].keys):
        assert device_bytes(leaf) * 8 == leaf.nbytes
    for plan in (model.plan(batch=8, context=256), zoo.inspect(folder, mesh=mesh, batch=8, context=256).plan):
        assert (plan.weights, plan.cache) == (device_bytes(model.params), device_bytes(cache))
    assert repr(model).split(" parameters")[0] == repr(on("single")).split(" parameters")[0]


@pytest.mark.parametrize("mesh", MESHES[:2])
def test_no_weight_and_no_cache_travels(on, mesh):
    model = on(mesh)
    step = jax.jit(model.decode_step).lower(model.params, model.init_cache(8, 256), np.zeros(8, np.int32))
    moves = re.findall(
        r"= (.*?) (?:all-gather|all-to-all|all-reduce|collective-permute)\S*\(", step.compile().as_text()
    )
    shapes = {tuple(map(int, shape.split(","))) for move in moves for shape in re.findall(r"\[([\d,]+)\]", move)}
    # The largest activation is the logits. The widths of experts and of the cache are those of nothing else.
    assert shapes and max(map(np.prod, shapes)) <= 8 * CONFIG.decoder.vocab_size
    assert not any({19, 38, 256} & set(shape) for shape in shapes)


def test_no_token_is_dropped_when_one_device_gets_all(on):
    moe, rng = CONFIG.decoder.blocks[0].feed_forward, np.random.default_rng(0)
    x, weights = rng.normal(size=(2, 150, 48)).astype(np.float32), rng.random((2, 150, 3), np.float32)
    routing = Routing(np.broadcast_to(np.arange(4, 7, dtype=np.int32), weights.shape), weights)
    apply = jax.jit(lambda params: bind(Experts, moe, 48, params=params)(jnp.asarray(x), routing))
    assert_close(*(apply(experts_of(on(mesh).params, 0)) for mesh in (MESHES[0], "single")))


def test_quantised_weights_and_saving(on, folder, tmp_path):
    fp8, _ = write_fp8(folder, tmp_path, r"language_model.*(_proj|in_proj_qkv)\.weight|mlp\.experts", block=(16, 16))
    for source, quantize in ((folder, "int4"), (folder, "mixed4"), (fp8, None)):
        models = [zoo.load(source, mesh=mesh, quantize=quantize) for mesh in (MESHES[0], "single")]
        assert_close(*(model.logits(IDS) for model in models))
        assert device_bytes(experts_of(models[0].params, 0)) * 4 == device_bytes(experts_of(models[1].params, 0))
        for index, model in enumerate(models):
            model.save(tmp_path / f"{quantize}{index}")
        assert raw_tensors(tmp_path / f"{quantize}0") == raw_tensors(tmp_path / f"{quantize}1")


def test_a_picture_a_reduced_head_and_a_session(on):
    found = []
    for mesh in (MESHES[1], "single"):
        model = on(mesh, lm_head_token_ids=tuple(range(9, 1, -1)))
        session = model.create_decode_session(capacity=64)
        session.prefill_embeddings(model.encode_image(picture(70, 50)))
        found.append(model.lm_head(model.params, session.run_embedding_step(model.token_embedding(model.params, 5))))
    assert_close(*found)


def test_other_mixers_with_random_weights_on_the_default_mesh():
    blocks = tuple(BlockConfig(m, MlpConfig(40)) for m in (KdaConfig(8, 6), LatentAttentionConfig(8, 22, 6, 4, 6)))
    config = dataclasses.replace(DENSE, decoder=dataclasses.replace(DENSE.decoder, blocks=blocks, rope=RopeConfig(4)))
    spread, single = zoo.random(config), zoo.random(config, mesh="single")
    assert (dict(spread.mesh.shape), single.mesh) == ({"tensor": 8}, None)
    assert_close(*(model.prefill(model.params, model.init_cache(1, 32), IDS[:1])[0] for model in (spread, single)))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_the_callers_own_mesh_and_context(on, folder, kind):
    mesh = jax.make_mesh((2, 4), ("data", "expert"), (kind, kind))
    expected, expected_tokens = np.asarray(on("single").logits(IDS)), replies(on("single"))[0]
    with jax.set_mesh(mesh):
        model, ids = zoo.load(folder, mesh=mesh), jax.device_put(IDS, NamedSharding(mesh, P("data")))
        assert_close(model.logits(ids) + jnp.zeros(expected.shape), expected)
        assert replies(model)[0] == expected_tokens

        @jax.jit
        def last_logits(params, cache, ids):
            _, cache = model.prefill(params, cache, ids[:, :-1])
            return model.decode_step(params, cache, ids[:, -1])[0] + 0 * ids[:, :1]

        assert_close(last_logits(model.params, model.init_cache(4, 32), ids), expected[:, -1])


def test_the_default_mesh_and_bad_ones(on, folder):
    assert dict(on(None).mesh.shape) == {"expert": 8} and on(None, cpu_expert_layers=1).mesh is None
    assert on(Mesh(jax.devices()[2:4], ("tensor",))).mesh.size == 2
    for mesh, message in [
        ("data=2,expert=3", "needs 6 devices, but JAX has 8"),
        ("data=2,model=4", "among data, fsdp, expert, tensor"),
        ("data=2,data=4", "each once"),
        (Mesh(jax.devices(), ("x",)), r"it has \['x'\]"),
        ("data=0", "must be a jax.sharding.Mesh"),
        (8, "must be a jax.sharding.Mesh"),
    ]:
        with pytest.raises(zoo.InputError, match=message):
            zoo.load(folder, mesh=mesh)
    with pytest.raises(zoo.InputError, match="do not go with a mesh"):
        zoo.load(folder, mesh="expert=8", disk_experts=True)


def test_pruned_experts_are_padded_and_split_again(on, tmp_path):
    kept = {0: [15, 2, 9, 4, 7], 1: [9, 0, 3]}
    pruned = on("expert=8").prune_experts(kept)
    assert [shard.data.shape[0] for shard in experts_of(pruned.params, 0)["down"].addressable_shards] == [1] * 8
    pruned.save(tmp_path / "split")
    on(None).prune_experts(kept).save(tmp_path / "whole")
    assert raw_tensors(tmp_path / "split") == raw_tensors(tmp_path / "whole")
