"""The one routine that every family of `tests.support.families` goes through, from photographs or sound to tokens."""

import dataclasses
import json
import re
from typing import Any, NamedTuple

import jax
import numpy as np
import pytest
from PIL import Image

import zoo
from tests.support.compare import assert_close
from tests.support.devices import on_devices
from tests.support.engine import assert_drafts_change_nothing
from tests.support.sound import RATE, sound
from tests.support.tiny import picture, token_ids
from tests.support.training import stirred
from zoo.configs.model import OWN_FAMILY
from zoo.layers.quantized import bytes_of

torch, photographs = pytest.importorskip("torch"), pytest.importorskip("skimage.data")
families, reference = pytest.importorskip("tests.support.families"), pytest.importorskip("tests.support.reference")

IMAGES = [Image.fromarray(photographs.coffee()), Image.fromarray(photographs.astronaut()[100:130, :47])]
# The first fills one of the encoder's windows, and ends in the middle of a chunk of the next.
MEDIA = {"image": IMAGES, "audio": [zoo.Audio(sound(9.37), RATE), zoo.Audio(sound(1.2), RATE)]}


class Case(NamedTuple):
    peer: Any
    processor: Any
    folder: Any
    model: Any
    medium: str

    def messages(self, turns=3):
        asked = {"role": "user", "content": [{"type": self.medium}, {"type": "text", "text": "What is this?"}]}
        return [asked, {"role": "assistant", "content": "A cup."}, asked][:turns]

    def media(self, turns=3):
        return {f"{self.medium}s": MEDIA[self.medium][: (turns + 1) // 2]}

    def our_inputs(self, turns=3, **media):
        return self.model.prepare(self.messages(turns), **(media or self.media(turns)))

    def their_inputs(self, turns=3, **media):
        text = self.processor.apply_chat_template(self.messages(turns), add_generation_prompt=True)
        (given,) = (media or self.media(turns)).values()
        if self.medium == "image":
            typed = self.model.config.family != "lfm2_vl"
            return self.processor(text=[text], images=[given], return_tensors="pt", return_mm_token_type_ids=typed)
        # Their processor takes one recording for each text, and in a batch the padding changes the last frame.
        parts = re.split(r"(?=<\|vision_start\|>)", text)
        parts[:2] = [parts[0] + parts[1]]
        made = [self.processor(text=[part], audio=[one.samples]) for part, one in zip(parts, given, strict=True)]
        inputs = {"input_ids": torch.cat([one["input_ids"] for one in made], 1)}
        for key in ("input_features", "input_features_mask"):
            frames = torch.nn.utils.rnn.pad_sequence([one[key][0].movedim(-1, 0) for one in made], batch_first=True)
            inputs[key] = frames.movedim(1, -1)
        return inputs


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    made = {}

    def case(name):
        if name not in made:
            folder = tmp_path_factory.mktemp(name)
            theirs, medium = families.save(name, folder), families.FAMILIES[name].medium
            made[name] = Case(*theirs, folder, zoo.load(folder, dtype="float32"), medium)
        return made[name]

    return case


@pytest.fixture(params=families.FAMILIES)
def case(request, cases):
    return cases(request.param)


def test_tokens_logits_and_greedy_tokens(case):
    model, theirs = case.model, case.their_inputs()
    ours, expected = case.our_inputs(), case.peer(**theirs).logits.numpy()
    assert ours.token_ids.tolist() == theirs["input_ids"].tolist()
    assert_close(model.logits(ours), expected)
    assert_close(model.prefill(model.params, model.init_cache(1, 512), ours, chunk_size=32)[0], expected[:, -1])
    assert_close(model.module()(ours), expected)
    # The second prompt goes on from the first, past the window and after a picture.
    engine = model.engine()
    for turns in (1, 3):
        reply = engine.generate(case.messages(turns), **case.media(turns), max_new_tokens=10, ignore_eos=True)
    assert reply.cached_tokens > 20 and reply.token_ids == reference.greedy(case.peer, 10, **theirs)


@pytest.mark.parametrize("size", [(50, 50), (200, 31), (5, 40), (97, 64), (450, 3), (1, 1), (700, 900)])
@pytest.mark.parametrize("name", [name for name, tiny in families.FAMILIES.items() if tiny.medium == "image"])
def test_pictures_of_any_size(cases, name, size):
    case, images = cases(name), [Image.fromarray(picture(*size))]
    theirs = case.their_inputs(1, images=images)
    assert case.our_inputs(1, images=images).token_ids.tolist() == theirs["input_ids"].tolist()
    seen = {key: value for key, value in theirs.items() if key not in ("input_ids", "attention_mask")}
    seen.pop("mm_token_type_ids", None)
    found = case.peer.model.get_image_features(**seen).pooler_output
    features = found if torch.is_tensor(found) else torch.cat(list(found))
    assert_close(case.model.encode_image(images[0]), features.numpy())


@pytest.mark.parametrize("samples", [1, 8000, 8159, 16_000, 16_160, 128_000, 128_160, 300_001])
def test_sound_of_any_length(cases, samples):
    case, audios = cases("qwen3_asr"), [zoo.Audio(sound(19)[1 : samples + 1], RATE)]
    theirs = case.their_inputs(1, audios=audios)
    assert case.our_inputs(1, audios=audios).token_ids.tolist() == theirs.pop("input_ids").tolist()
    assert_close(case.model.encode_audio(audios[0]), case.peer.model.get_audio_features(**theirs).pooler_output.numpy())


def test_it_is_inspected_and_verified(case):
    report = zoo.inspect(case.folder)
    assert not report.problems and report.weight_bytes == bytes_of(case.model.params)
    result = zoo.verify(case.folder)
    assert result.passed, result


def test_transformers_and_peft_open_what_we_save(case, tmp_path):
    fresh = dataclasses.replace(zoo.random(case.model.config, dtype="float32"), processor=case.model.processor)
    fresh.save(tmp_path / "model")
    assert zoo.load(tmp_path / "model").processor.sight == fresh.processor.sight
    options = {"experts_implementation": "eager", "output_loading_info": True}
    opened, report = type(case.peer).from_pretrained(tmp_path / "model", **options)
    assert not any(report.values())
    adapted = stirred(fresh.with_lora(2))
    adapted.save_adapter(tmp_path / "adapter")
    theirs = pytest.importorskip("peft").PeftModel.from_pretrained(opened, tmp_path / "adapter")
    expected = theirs(**case.their_inputs()).logits.detach().numpy()
    assert_close(adapted.logits(case.our_inputs()), expected)


@pytest.mark.slow
def test_a_lora_step_starts_from_the_references_loss(case, tmp_path):
    rows = [{"messages": case.messages(2), **case.media(1)}]
    zoo.finetune(
        case.model.with_lora(2), rows, tmp_path, steps=2, batch_size=1, learning_rate=1e-2, warmup=0, balance_weight=0
    )
    first, second = (json.loads(line)["loss"] for line in (tmp_path / "loss.jsonl").read_text().splitlines())
    scores = case.model.score(case.messages(1), [[*b"A cup.", 258]], **case.media(1))
    assert second < first == pytest.approx(-scores[0].total / 7, rel=1e-4)


def test_it_is_saved_in_our_own_format(case, tmp_path):
    config = dataclasses.replace(case.model.config, family=OWN_FAMILY)
    zoo.random(config, dtype="float32").save(tmp_path)
    assert zoo.load(tmp_path).config == config


def check_on_a_mesh(*folders):
    for folder in folders:
        spread, single = (zoo.load(folder, mesh=mesh) for mesh in ("expert=2,tensor=2", "single"))
        inputs = single.prepare("What is this?", images=IMAGES[:1])
        assert_close(*(one.prefill(one.params, one.init_cache(1, 256), inputs)[0] for one in (spread, single)))


@pytest.mark.slow
def test_gemma_is_sharded(cases):
    on_devices(4, check_on_a_mesh, str(cases("gemma4_e").folder), str(cases("gemma4_moe").folder))


def test_gemma_keeps_only_the_keys_that_it_needs(cases):
    layers = cases("gemma4_e").model.init_cache(1, 256).layers
    assert [[leaf.shape[1] for leaf in jax.tree.leaves(layer)] for layer in layers] == [
        [21] * 2,
        [256] * 2,
        [21] * 2,
        [],
        [],
    ]


@pytest.mark.slow
def test_gemma_drafts_and_runs_from_embeddings(cases):
    model, ids = cases("gemma4_e").model, token_ids(1, 30)
    assert_drafts_change_nothing(model)
    hidden, _ = model.forward_embeddings(model.params, model.token_embedding(model.params, ids))
    assert_close(model.lm_head(model.params, hidden), model.logits(ids))
    assert model.probe(ids, "head_outputs")["head_outputs"][4].shape == (1, 30, 6, 16)


@pytest.mark.slow
def test_gemmas_experts_are_offloaded_and_pruned(cases, tmp_path):
    (_, _, folder, model, _), ids = cases("gemma4_moe"), token_ids(1, 30)
    offloaded = zoo.load(folder, disk_experts=True, expert_cache_size=3, cpu_expert_layers=1)
    assert_close(offloaded.logits(ids), model.logits(ids))
    used = np.unique(model.probe(ids[:, :1], "expert_ids")["expert_ids"][1])
    model.prune_experts({1: used}).save(tmp_path)
    assert_close(zoo.load(tmp_path).logits(ids[:, :1]), model.logits(ids[:, :1]))
