"""An encoder that is defined here, and nowhere in the package, works everywhere."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import zoo
from tests.support.compare import assert_close, relative_error
from tests.support.devices import on_devices
from tests.support.tiny import VOCAB, picture, replaced
from tests.support.tokenizer import IMAGE_PAD, write_tokenizer
from zoo.configs.decoder import AttentionConfig, DeltaNetConfig, MlpConfig
from zoo.configs.model import MediaTokens
from zoo.inputs.processor import PromptOptions


@dataclasses.dataclass(frozen=True)
class StripesConfig:
    out_width: int
    stripes: int = 3


@dataclasses.dataclass(frozen=True)
class StripeColours(zoo.Preprocessor):
    """A picture becomes a piece for its left half and one for its right: the mean colour of each stripe."""

    gamma: float = 1.0

    def load(self, kind, source, options):
        return zoo.Clip(zoo.read_image(source)[None], None, None, "picture", 1)

    def cut(self, config, clip):
        halves = np.array_split((clip.frames[0] / 255) ** self.gamma, 2, axis=1)
        return [
            {"colours": np.float32([s.mean((0, 1)) for s in np.array_split(h, config.vision.stripes)])} for h in halves
        ]

    def token_count(self, config, clip):
        return 2 * config.vision.stripes

    def read(self, config, files):
        return StripeColours(**json.loads(files.get("preprocessor_config.json", "{}")))

    def files(self):
        return {"preprocessor_config.json": json.dumps(vars(self)).encode()}


class Stripes(zoo.Encoder, config=StripesConfig, kind="stripes"):
    def __init__(self, config, *, rngs):
        self.first, self.last = nnx.Linear(3, 5, rngs=rngs), nnx.Linear(5, config.out_width, rngs=rngs)

    def __call__(self, piece, watchers=None):
        hidden = jnp.sin(20 * self.first(piece["colours"]))
        return self.last(watchers[0](hidden) if watchers else hidden)[None]

    @staticmethod
    def preprocessor(config):
        return StripeColours()

    @staticmethod
    def value_shapes(config):
        return {"tower_hidden": {0: (5,)}}

    @staticmethod
    def work_bytes(config, pixels):
        return 1000 * pixels


MIXERS, PICTURES = [DeltaNetConfig(1, 2, 4, 6), AttentionConfig(2, 1, 8)], [picture(6, 6), picture(4, 9, 1)]
CONFIG = zoo.hybrid(
    vocab_size=VOCAB,
    width=20,
    mixers=MIXERS,
    feed_forwards=MlpConfig(24),
    vision=StripesConfig(20),
    media_tokens=MediaTokens(IMAGE_PAD),
)
OPTIONS = {"max_new_tokens": 4, "ignore_eos": True, "logprobs": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    replaced(zoo.random(CONFIG, dtype="float32"), "processor.sight.gamma", 2.2).save(
        folder := tmp_path_factory.mktemp("stripes")
    )
    return write_tokenizer(folder)


@pytest.fixture(scope="module")
def model(folder):
    return zoo.load(folder, dtype="float32")


def test_it_is_saved_and_loaded_with_its_settings_and_planned_for(model):
    assert (model.config, model.processor.sight) == (CONFIG, StripeColours(2.2))
    assert model.plan(pixels=10**7).work >= 10**10 > model.plan(pixels=1).work
    with pytest.raises(zoo.InputError, match="takes no video"):
        model.prepare("?", videos=[PICTURES[:1]])


def test_its_features_reach_the_decoder_and_can_be_probed(model):
    inputs = model.prepare("What?", images=PICTURES)
    values = model.probe(inputs, ["embeddings", "tower_hidden"])
    places = np.asarray(inputs.token_ids[0]) == IMAGE_PAD
    assert_close(values["embeddings"][0, places], jnp.concatenate([model.encode_image(one) for one in PICTURES]))
    assert np.asarray(values["tower_hidden"][0][0]).any(axis=1).tolist() == places.tolist()
    blind = model.probe(inputs, edit=zoo.Edit("tower_hidden", lambda x: 0))["logits"]
    assert relative_error(blind, model.logits(inputs)) > 0.01
    assert_close(nnx.jit(lambda module: module(inputs))(model.module()), model.logits(inputs))


def test_a_padded_batch_a_job_and_a_later_turn_equal_single_replies(model, tmp_path):
    images = [PICTURES, PICTURES[1:]]
    expected = [model.generate("What?", images=own, **OPTIONS).logprobs for own in images]
    assert_close([reply.logprobs for reply in model.generate_batch(["What?"] * 2, images=images, **OPTIONS)], expected)
    model.run_job([{"prompt": "What?", "images": own} for own in images], tmp_path / "out.jsonl", **OPTIONS)
    assert_close([record["logprobs"] for record in zoo.read_results(tmp_path / "out.jsonl")], expected)
    talk = model.chat(**OPTIONS)
    talk.send("What?", images=PICTURES[:1])
    later = talk.send("And this?", images=PICTURES[1:])
    assert later.cached_tokens > 6
    assert_close(later.logprobs, model.generate(talk.messages[:-1], **OPTIONS).logprobs)
    one, other = (model.processor.prepare("?", PromptOptions(), images=own).fingerprints() for own in PICTURES)
    assert not np.array_equal(one, other)


def test_a_grown_and_forked_cache(model):
    inputs = model.prepare("What?", images=PICTURES[:1])
    _, cache = model.prefill(model.params, model.init_cache(1, 64), inputs, chunk_size=16)
    logits, _ = model.decode_step(model.params, cache.grown(128).take_rows([0, 0]), [5, 6])
    ids = [
        token
        for place, token in enumerate(inputs.token_ids[0])
        if token != IMAGE_PAD or inputs.token_ids[0, place - 1] != token
    ]
    assert_close(logits[1], model.logits(model.prepare([*ids, 6], images=PICTURES[:1]))[0, -1])


def test_it_trains(model, tmp_path):
    rows = [
        {"prompt": "What?", "completion": answer, "images": [own]} for answer, own in zip("ab", PICTURES, strict=True)
    ]
    trained = zoo.finetune(model, rows, tmp_path, steps=60, batch_size=2, learning_rate=0.02)
    assert [trained.generate("What?", images=[own], max_new_tokens=3).text for own in PICTURES] == ["a", "b"]
    assert all(
        jax.tree.leaves(jax.tree.map(lambda a, b: (a != b).any(), trained.params["tower"], model.params["tower"]))
    )


def test_a_mesh(folder):
    on_devices(2, check_a_mesh, str(folder))


def check_a_mesh(folder):
    on_mesh, alone = (zoo.load(folder, dtype="float32", mesh=mesh) for mesh in ("tensor=2", "single"))
    assert_close(*(model.generate("What?", images=PICTURES, **OPTIONS).logprobs for model in (on_mesh, alone)))
