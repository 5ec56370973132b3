"""Flax as people know it: layers, `model.module()` and `model.with_module()`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import zoo
from tests.support.compare import assert_close, relative_error
from tests.support.devices import on_devices
from tests.support.jobs import folder_of
from tests.support.tiny import HYBRID, picture, token_ids
from tests.support.training import chat
from zoo.configs import decoder as configs
from zoo.configs.presets import PRESETS
from zoo.configs.vae import VaeConfig
from zoo.language_model import LanguageModel
from zoo.layers.block import Block
from zoo.layers.kernels import dispatch
from zoo.layers.linear import Linear
from zoo.layers.moe import MixtureOfExperts
from zoo.layers.weights import leaves_of
from zoo.training import partition

IDS, NORM = token_ids(2, 9), configs.NormConfig()
GREEDY = {"max_new_tokens": 4, "ignore_eos": True}


@pytest.mark.parametrize(
    "mixer",
    [
        configs.AttentionConfig(2, 1, 6),
        configs.LatentAttentionConfig(2, 6, 4, 4, 6),
        configs.DeltaNetConfig(1, 2, 4, 6),
        configs.KdaConfig(2, 4),
        configs.GatedConvConfig(10),
    ],
    ids=lambda mixer: type(mixer).__name__,
)
def test_layers_are_built_with_rngs_and_called(mixer):
    x = jax.random.normal(jax.random.key(0), (1, 5, 12))
    first, same, other = (
        Block(configs.BlockConfig(mixer, configs.MoeConfig(3, 2, 4)), 12, NORM, rngs=nnx.Rngs(n)) for n in (0, 0, 1)
    )
    run = nnx.jit(lambda block: block(x)[0])
    np.testing.assert_array_equal(run(first), run(same))
    assert relative_error(run(first), run(other)) > 0.1
    assert nnx.jit(lambda own: own(x)[0])(type(first.mixer)(mixer, 12, NORM, rngs=nnx.Rngs(0))).shape == x.shape


def test_a_full_size_model_allocates_nothing():
    leaves = jax.tree.leaves(nnx.state(LanguageModel(PRESETS["qwen3.5-35b-a3b"])))
    assert sum(leaf.size for leaf in leaves) > 3e10 and all(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves)


def test_the_module_shares_the_arrays_and_gives_the_logits(hybrid, capsys):
    module, inputs = hybrid.module(), hybrid.prepare("What?", images=[picture(64, 32)])
    assert (
        module.decoder.blocks[0].mixer.out.weight.get_value()
        is hybrid.params["decoder"]["blocks"][0]["mixer"]["out"]["weight"]
    )
    run = nnx.jit(lambda module, inputs: module(inputs))
    assert_close(run(nnx.merge(*nnx.split(module)), IDS), hybrid.logits(IDS))
    assert_close(run(module, inputs), hybrid.logits(inputs))
    again = hybrid.with_module(module)
    assert (
        again.config == hybrid.config and dict(leaves_of(again.params)).keys() == dict(leaves_of(hybrid.params)).keys()
    )
    nnx.display(module.decoder.blocks[0].mixer)
    assert "GatedDeltaNet" in capsys.readouterr().out


def test_an_optimizer_trains_the_module_and_leaves_the_model_alone(dense, tmp_path):
    module, before = dense.module(), dense.logits(IDS)
    optimizer = nnx.Optimizer(module, optax.adam(0.01), wrt=nnx.Param)

    @nnx.jit
    def step(module, optimizer):
        def loss(module):
            return optax.softmax_cross_entropy_with_integer_labels(module(IDS[:, :-1]), IDS[:, 1:]).mean()

        optimizer.update(module, nnx.grad(loss)(module))

    for _ in range(40):
        step(module, optimizer)
    dense.with_module(module).save(tmp_path)
    assert zoo.load(tmp_path, dtype="float32").generate(IDS[0, :5], **GREEDY).token_ids == IDS[0, 5:].tolist()
    np.testing.assert_array_equal(dense.logits(IDS), before)


class Bottleneck(nnx.Module):
    def __init__(self, inner, rngs):
        self.inner, self.extra, self.dropout = inner, nnx.Linear(40, 40, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.inner(x) + self.dropout(self.extra(x))


class Doubled(nnx.Module):
    def __init__(self, inner):
        self.inner = inner

    def __call__(self, x, span, state, tap):
        mixed, state = self.inner(x, span, state)
        return 2 * mixed, state


@pytest.fixture(scope="module")
def edited(hybrid):
    module, rngs = hybrid.module(), nnx.Rngs(0)
    first, second, third = module.decoder.blocks
    first.feed_forward, first.mixer.norm = Bottleneck(first.feed_forward, rngs), nnx.LayerNorm(14, rngs=rngs)
    second.mixer.qkv, second.feed_forward_norm = nnx.Linear(40, 384, rngs=rngs), nnx.RMSNorm(40, rngs=rngs)
    third.mixer, third.feed_forward.shared.down = Doubled(third.mixer), nnx.Linear(20, 40, rngs=rngs)
    module.decoder.embedding, module.decoder.head = nnx.Embed(277, 40, rngs=rngs), None
    module.tower.merger.mlp = nnx.Linear(96, 40, rngs=rngs)
    model = hybrid.with_module(module)
    module.eval()
    return module, model


def test_a_model_with_a_users_modules_generates(edited):
    module, model = edited
    inputs = model.prepare("What?", images=[picture(64, 32)])
    run = nnx.jit(lambda module, inputs: module(inputs))
    assert_close(model.logits(inputs), run(module, inputs))
    assert_close(run(model.module(), IDS), model.logits(IDS))
    reply = model.generate(IDS[0], **GREEDY)
    assert reply.token_ids == model.logits([*IDS[0], *reply.token_ids])[0, 8:-1].argmax(axis=-1).tolist()
    assert next(model.generate_rows([{"prompt": IDS[0]}], logprobs=True, **GREEDY))["token_ids"] == reply.token_ids


@pytest.mark.slow
def test_it_is_probed_and_trained_and_says_why_it_cannot_be_saved(edited, tmp_path):
    _, model = edited
    assert model.probe(IDS, record="feed_forward_output")["feed_forward_output"][0].shape == (2, 9, 40)
    assert model.named_values["expert_ids"].layers == (1, 2) and model.plan().fits and "parameters" in repr(model)
    with pytest.raises(zoo.InputError, match="does not show beta"):
        model.probe(IDS, edit=zoo.Edit("beta", lambda beta: 0, layers=2))
    trainable = partition(model.params)[0]
    assert "decoder.blocks.0.feed_forward.extra.kernel" in trainable and not any(
        "dropout" in name for name in trainable
    )
    trained = zoo.finetune(
        model.with_lora(2), [{"messages": chat("a", "b")}], tmp_path / "run", steps=2, learning_rate=0.1
    )
    assert relative_error(trained.logits(IDS), model.logits(IDS)) > 0.01
    model.run_job([], tmp_path / "job/")
    with pytest.raises(zoo.InputError, match=r"is a changed module \(\w+\), whose code a checkpoint cannot hold"):
        model.save(tmp_path / "saved")


def test_our_own_layers_in_another_order_are_saved(hybrid, tmp_path):
    module = hybrid.module()
    module.decoder.blocks = nnx.List([module.decoder.blocks[1], module.decoder.blocks[0]])
    module.decoder.blocks[0].mixer.out = Linear(144, 40, ("embed", "heads"), rngs=nnx.Rngs(0))
    hybrid.with_module(module).save(tmp_path)
    assert_close(zoo.load(tmp_path, dtype="float32").logits(IDS), nnx.jit(lambda module: module(IDS))(module))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda decoder: setattr(decoder.blocks[0], "mixer", nnx.Linear(40, 40, rngs=nnx.Rngs(0))),
            "decode from a cache",
        ),
        (lambda decoder: setattr(decoder.blocks[0].mixer, "out", Linear(84, 40, (None, None))), "with rngs="),
        (lambda decoder: setattr(decoder.blocks[0], "mixer_norm", decoder.norm), "are one object"),
        (lambda decoder: setattr(decoder, "extra", nnx.Param(jnp.ones(2))), "decoder itself was changed"),
    ],
)
def test_a_change_that_a_model_cannot_keep_is_refused(hybrid, change, message):
    module = hybrid.module()
    change(module.decoder)
    with pytest.raises(zoo.InputError, match=message):
        hybrid.with_module(module)


def test_no_kernel_passes_over_a_users_module(monkeypatch):
    monkeypatch.setattr(dispatch, "cuda_generation", lambda: 9)
    layer = MixtureOfExperts(configs.MoeConfig(4, 2, 128, shared=configs.MlpConfig(128)), 512, rngs=nnx.Rngs(0))
    layer, x = jax.tree.map(lambda weight: weight.astype(jnp.bfloat16), layer), jnp.ones((1, 1, 512), jnp.bfloat16)
    routing = jax.eval_shape(layer.router, x)
    assert layer._fits_one_kernel(x, routing)
    layer.shared.down = nnx.Linear(128, 512, rngs=nnx.Rngs(0))
    assert not layer._fits_one_kernel(x, routing)


def test_the_vae_as_a_module(tmp_path):
    vae, pixels = zoo.random(VaeConfig((4, 4), 1, norm_groups=2), dtype="float32"), picture(8, 8)[None] / 255 - 0.5
    module, run = vae.module(), nnx.jit(lambda module: module(jnp.asarray(pixels, jnp.float32)))
    assert_close(run(module), vae.decode(vae.encode(pixels)))
    vae.with_module(module).save(tmp_path)
    module.decoder.levels[0].resample.conv = nnx.Conv(4, 4, (5, 5), rngs=nnx.Rngs(0))
    changed = vae.with_module(module)
    assert_close(changed.decode(latents := changed.encode(pixels)), run(module))
    with pytest.raises(zoo.InputError, match="tiles cannot know"):
        changed.decode(latents, tile=2)


def test_profiles_carry_named_scopes(hybrid):
    inputs = hybrid.prepare("What?", images=[picture(64, 32)])
    text = jax.jit(hybrid.logits_fn).lower(hybrid.params, inputs).as_text(debug_info=True)
    assert all(
        scope in text for scope in ("layer_2/", "mixer/attend", "delta_rule/", "router/", "experts/", "tower/", "head/")
    )


def test_partition_specs(hybrid):
    on_devices(4, check_partition_specs, folder_of(hybrid))


def check_partition_specs(folder):
    model = zoo.load(folder, dtype="float32", mesh="expert=4")
    module = model.module()
    specs = nnx.to_pure_dict(nnx.get_partition_spec(nnx.state(module)))
    assert specs["decoder"]["blocks"][0]["feed_forward"]["experts"]["down"][0] in ("expert", ("expert",))
    module.decoder.blocks[0].mixer.out = nnx.Linear(84, HYBRID.decoder.width, rngs=nnx.Rngs(0))
    assert_close(model.with_module(module).logits(IDS), nnx.jit(lambda module: module(IDS))(module))
