"""A mixer that is defined here, and nowhere in the package, works everywhere."""

import dataclasses
import json
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import zoo
from tests.support.compare import assert_close
from tests.support.devices import on_devices
from tests.support.engine import assert_drafts_change_nothing
from tests.support.tiny import VOCAB, token_ids
from tests.support.tokenizer import write_tokenizer
from tests.support.training import chat
from zoo.configs.decoder import AttentionConfig, MlpConfig
from zoo.layers.block import MIXERS
from zoo.layers.linear import Linear
from zoo.layers.weights import weight


@dataclasses.dataclass(frozen=True)
class EchoConfig:
    heads: int
    delay: int = 0
    flavour: str = "plain"


class Echo(zoo.Mixer, config=EchoConfig, kind="echo"):
    """Adds the mean of the tokens so far to an earlier one, so its state has a fixed part and a growing one."""

    named_values = {"running_mean": "the mean of the values so far"}  # noqa: RUF012

    def __init__(self, config, width, norm, *, rngs):
        self.config = config
        self.values = Linear(width, 4 * config.heads, ("heads", "embed"))
        self.out = nnx.Linear(4 * config.heads, width, rngs=rngs)

    @staticmethod
    def empty_state(config, batch, capacity, dtype):
        return {
            "sum": jnp.zeros((batch, config.heads, 4)),
            "past": jnp.zeros((batch, config.heads, capacity, 4), dtype),
        }

    @staticmethod
    def head_axes(config):
        return config.heads, {"sum": 1, "past": 1}

    def __call__(self, x, span, state, tap):
        batch, length, _ = x.shape
        state = state or self.empty_state(self.config, batch, length, x.dtype)
        values = self.values(x).reshape(batch, length, -1, 4) * span.valid(length)[..., None, None]
        past, positions = span.append(state["past"].swapaxes(1, 2), values), span.starts[:, None] + jnp.arange(length)
        sums = state["sum"][:, None] + values.cumsum(axis=1)
        means = tap("running_mean", sums / (positions + 1)[..., None, None])
        echoes = past[jnp.arange(batch)[:, None], jnp.maximum(positions - self.config.delay, 0)]
        return self.out((means + echoes).reshape(batch, length, -1)), {"sum": sums[:, -1], "past": past.swapaxes(1, 2)}


def config_with(*mixers):
    return zoo.hybrid(vocab_size=VOCAB, width=20, mixers=mixers, feed_forwards=MlpConfig(24))


CONFIG, IDS = config_with(EchoConfig(2, 3), AttentionConfig(2, 1, 8), EchoConfig(2, flavour="other")), token_ids(2, 14)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    zoo.random(CONFIG, dtype="float32").save(folder := tmp_path_factory.mktemp("echo"))
    return write_tokenizer(folder)


@pytest.fixture(scope="module")
def model(folder):
    return zoo.load(folder, dtype="float32")


def assert_steps_equal_one_pass(model):
    """Through a cache that is grown and forked on the way."""
    _, cache = model.prefill(model.params, model.init_cache(2, 8), IDS[:, :7])
    _, cache = model.prefill(model.params, cache.grown(32).take_rows([1, 0, 1]), IDS[[1, 0, 1], 7:13])
    logits, _ = model.decode_step(model.params, cache, IDS[[1, 0, 1], 13])
    assert_close(logits, np.asarray(model.logits(IDS))[[1, 0, 1], -1])


def test_a_grown_and_forked_cache_and_padding(model):
    assert_steps_equal_one_pass(model)
    valid = np.arange(14) % 3 != 1
    padded = model.logits(zoo.Inputs.from_token_ids(IDS[:1], valid[None]))
    assert_close(padded[:, valid], model.logits(IDS[:1, valid]))


def test_generating_a_job_and_a_later_turn(model):
    options = {"max_new_tokens": 5, "ignore_eos": True, "logprobs": True}
    reply = model.generate(IDS[0], **options)
    assert reply.token_ids == model.logits([*IDS[0], *reply.token_ids])[0, 13:-1].argmax(axis=-1).tolist()
    records = model.generate_rows([{"prompt": IDS[0]}, {"prompt": IDS[1, :5]}] * 2, slots=2, **options)
    assert {record["id"]: record["token_ids"] for record in records}[2] == reply.token_ids
    talk = model.chat(**options)
    talk.send("One")
    second = talk.send("Two")
    assert second.cached_tokens > 0
    assert_close(second.logprobs, model.generate(talk.messages[:-1], **options).logprobs)


def test_wrong_drafts_are_taken_back(model):
    assert_drafts_change_nothing(model)


def test_probing(model):
    assert (
        repr(model.named_values["running_mean"]) == "<float32 [2, 4] in layers [0, 2]: the mean of the values so far>"
    )
    silenced = zoo.Edit("running_mean", lambda mean: 0 * mean, layers=0)
    means = model.probe(IDS, record="running_mean", edit=silenced)["running_mean"]
    assert means[2].shape == (2, 14, 2, 4) and means[2].any() and not means[0].any()


def test_every_weight_has_a_gradient_and_trains(model, tmp_path):
    gradients = jax.grad(lambda params: model.logits_fn(params, IDS).var())(model.params)["decoder"]["blocks"][0]
    assert gradients["mixer"]["out"].keys() == {"kernel", "bias"} and all(map(np.any, jax.tree.leaves(gradients)))
    trained = zoo.finetune(model, [{"messages": chat("a", "b")}], tmp_path, steps=2)
    assert_close(zoo.load(tmp_path / "model", dtype="float32").logits(IDS), trained.logits(IDS))


def test_the_memory_plan_counts_its_state(model):
    assert model.plan(context=256, batch=2).cache == sum(
        leaf.nbytes for leaf in jax.tree.leaves(model.init_cache(2, 256))
    )


def test_saving_and_loading(model, folder, monkeypatch):
    assert model.config == CONFIG and "2 Echo and 1 Attention" in model._repr_html_()
    assert json.loads((folder / "config.json").read_text())["decoder"]["blocks"][0]["mixer"]["kind"] == "echo"
    monkeypatch.delitem(MIXERS, EchoConfig)
    with pytest.raises(zoo.ConfigError, match="of the kind 'echo', which no mixer has; import the code"):
        zoo.load(folder)


def test_a_mesh(folder):
    on_devices(4, check_a_mesh, str(folder))


def check_a_mesh(folder):
    model = zoo.load(folder, dtype="float32", mesh="data=2,tensor=2")
    assert model.init_cache(2, 8).layers[0]["past"].addressable_shards[0].data.shape == (1, 1, 8, 4)
    assert_close(model.logits(IDS), zoo.load(folder, dtype="float32", mesh="single").logits(IDS))
    assert_steps_equal_one_pass(model)


@dataclasses.dataclass(frozen=True)
class ShiftConfig:
    slots: int = 0


class Shifted(NamedTuple):
    last: jax.Array


class Shift(nnx.Module):
    """As the first release's manual had it: any module, put in `MIXERS`."""

    def __init__(self, config, width, norm):
        self.gain = weight((width,), (None,))

    @staticmethod
    def empty_state(config, batch, capacity, dtype):
        return Shifted(jnp.zeros((batch, 1 + config.slots * capacity, 20), dtype))

    def __call__(self, x, span, state, tap):
        history = jnp.concatenate([(state or self.empty_state(ShiftConfig(), len(x), 0, x.dtype)).last, x], axis=1)
        return history[:, :-1] * self.gain[...], Shifted(history[jnp.arange(len(x)), span.counts, None])


def test_the_first_releases_recipe(monkeypatch, tmp_path):
    monkeypatch.setitem(MIXERS, ShiftConfig, Shift)
    zoo.random(config_with(ShiftConfig()), dtype="float32").save(tmp_path)
    assert_steps_equal_one_pass(zoo.load(tmp_path, dtype="float32"))
    with pytest.raises(zoo.ConfigError, match=r"state of Shift .* one is \(3, 11, 20\)"):
        zoo.random(config_with(ShiftConfig(2))).init_cache()
