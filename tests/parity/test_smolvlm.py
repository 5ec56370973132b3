"""SmolVLM against transformers: a tiny random model, and the trained one."""

import json

import numpy as np
import pytest
from PIL import Image

import zoo
from tests.support import tokenizer
from tests.support.compare import assert_close
from tests.support.tiny import VOCAB, picture
from tests.support.training import stirred
from zoo.inputs.processor import PromptOptions

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
reference, photographs = pytest.importorskip("tests.support.reference"), pytest.importorskip("skimage.data")

TRAINED = "HuggingFaceTB/SmolVLM-256M-Instruct"
MARKERS = [
    "<image>",
    "<fake_token_around_image>",
    "<global-img>",
    "<end_of_utterance>",
    "<row_1_col_1>",
    "<row_2_col_1>",
]
TEMPLATE = """{% for m in messages %}{{ m.role }}: {% for part in m.content %}{{ part.text or '<image>' }}{% endfor %}
<|im_end|>{% endfor %}{{ 'assistant:' if add_generation_prompt }}"""


def asking(text, images=0):
    return {"role": "user", "content": [*[{"type": "image"}] * images, {"type": "text", "text": text}]}


def their_inputs(processor, messages, images, **options):
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    return processor(text=text, images=images, return_tensors="pt", **options)


def assert_same_prompt(model, theirs, messages, images, **options):
    prompt = model.processor.prepare(messages, PromptOptions(image_options=options), images=images)
    assert prompt.token_ids.tolist() == theirs["input_ids"][0].tolist()
    ours = np.stack([tile.patches.normalized() for tile in prompt.pictures]).transpose(0, 3, 1, 2)
    np.testing.assert_allclose(ours, theirs["pixel_values"][0], atol=1e-6, rtol=0)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tokenizer.write_tokenizer(tmp_path_factory.mktemp("idefics3"), template=None)
    tokens = transformers.AutoTokenizer.from_pretrained(folder)
    tokens.add_special_tokens({"additional_special_tokens": MARKERS})
    sizes = {"size": {"longest_edge": 70}, "max_image_size": {"longest_edge": 24}}
    images = transformers.Idefics3ImageProcessorPil(**sizes, image_mean=[0.5, 0.4, 0.6], image_std=[0.5, 0.3, 0.4])
    processor = transformers.Idefics3Processor(images, tokens, image_seq_len=4, chat_template=TEMPLATE)
    processor.save_pretrained(folder)
    tower = {"hidden_size": 21, "num_attention_heads": 3, "intermediate_size": 26, "num_hidden_layers": 2}
    config = transformers.Idefics3Config(
        text_config=reference.TEXT | {"model_type": "llama", "vocab_size": VOCAB + 9},
        vision_config=tower | {"image_size": 24, "patch_size": 3},
        scale_factor=4,
        image_token_id=tokens.convert_tokens_to_ids("<image>"),
        pad_token_id=None,
    )
    peer = reference.randomize(transformers.AutoModelForImageTextToText.from_config(config))
    peer.save_pretrained(folder)
    return peer, processor, folder, zoo.load(folder, dtype="float32")


@pytest.mark.parametrize("size", [(50, 50), (200, 31), (13, 40), (97, 64), (500, 3), (1, 1)])
@pytest.mark.parametrize("edge", [70, 24, 49])
def test_tokens_and_pixels(tiny, size, edge):
    _, processor, _, model = tiny
    images, messages = [Image.fromarray(picture(*size))], [asking("\nWhat?", 1)]
    theirs = their_inputs(processor, messages, images, size={"longest_edge": edge})
    assert_same_prompt(model, theirs, messages, images, longest_edge=edge)


def test_logits_greedy_tokens_and_verify(tiny):
    peer, processor, folder, model = tiny
    images, messages = [Image.fromarray(picture(40, 90)), Image.fromarray(picture(60, 9))], [asking("Which?", 2)]
    theirs = their_inputs(processor, messages, images)
    assert_close(model.logits(model.prepare(messages, images=images)), peer(**theirs).logits.numpy())
    reply = model.generate("Which?", images=images, max_new_tokens=8, ignore_eos=True)
    assert reply.token_ids == reference.greedy(peer, 8, **theirs)
    features = model.encode_image_fn(model.params, model.prepare_image(images[0]))
    assert_close(features, model.encode_image(images[0]))
    assert len(features) == reply.media[0].tokens == 4 * (3 * 2 + 1) and zoo.verify(folder).passed


def test_transformers_and_peft_open_what_we_save(tiny, tmp_path):
    peer, processor, _, model = tiny
    fresh, images = zoo.random(model.config, dtype="float32"), [Image.fromarray(picture(40, 40))]
    fresh.save(tmp_path / "model")
    assert json.loads((tmp_path / "model/preprocessor_config.json").read_text())["max_image_size"] == {
        "longest_edge": 24
    }
    opened, report = type(peer).from_pretrained(tmp_path / "model", output_loading_info=True)
    adapted = stirred(fresh.with_lora(2, targets=["all-linear", "vision_model", "connector"]))
    adapted.save_adapter(tmp_path / "adapter")
    theirs = pytest.importorskip("peft").PeftModel.from_pretrained(opened, tmp_path / "adapter")
    expected = theirs(**their_inputs(processor, [asking("What?", 1)], images)).logits.detach().numpy()
    assert not any(report.values())
    assert_close(adapted.logits(model.prepare("What?", images=images)), expected)


@pytest.fixture(scope="module")
def trained():
    processor = transformers.AutoProcessor.from_pretrained(TRAINED, backend="pil")
    peer = transformers.AutoModelForImageTextToText.from_pretrained(TRAINED, dtype=torch.float32).requires_grad_(False)
    return peer, processor, zoo.load(TRAINED, dtype="float32")


def photograph(name):
    return Image.fromarray(getattr(photographs, name)()).convert("RGB")


def their_reply(peer, theirs):
    return peer.generate(**theirs, max_new_tokens=12, do_sample=False)[0, theirs["input_ids"].shape[1] :].tolist()


@pytest.mark.large
@pytest.mark.parametrize("name", ["astronaut", "chelsea", "rocket", "page"])
def test_trained_pixels_of_photographs_upright_and_on_their_side(trained, name):
    _, processor, model = trained
    for images in ([photograph(name)], [photograph(name).rotate(90, expand=True)]):
        assert_same_prompt(model, their_inputs(processor, [asking("What?", 1)], images), [asking("What?", 1)], images)


@pytest.mark.large
def test_trained_answer_about_a_photograph_at_full_size(trained):
    peer, processor, model = trained
    images, question = [photograph("chelsea").crop((0, 80, 451, 190))], "What animal is this?"
    reply = model.generate(question, images=images, max_new_tokens=12)
    assert reply.token_ids == their_reply(peer, their_inputs(processor, [asking(question, 1)], images))
    assert "cat" in reply.text.lower() and reply.media[0].tokens == 5 * 64


@pytest.mark.large
def test_trained_two_pictures_and_a_later_turn(trained):
    peer, processor, model = trained
    images = [photograph("astronaut"), photograph("rocket").crop((220, 0, 420, 427))]
    talk, messages = model.chat(max_new_tokens=12, image_options={"longest_edge": 600}), []
    for question, own in (("Describe both.", images), ("What is the person wearing?", [])):
        reply = talk.send(question, images=own)
        messages.append(asking(question, len(own)))
        assert reply.token_ids == their_reply(
            peer, their_inputs(processor, messages, images, size={"longest_edge": 600})
        )
        messages.append({"role": "assistant", "content": [{"type": "text", "text": reply.text}]})
    assert reply.cached_tokens > 8 * 64


@pytest.mark.large
def test_trained_job_and_lora(trained, tmp_path):
    *_, model = trained
    small = {"image_options": {"longest_edge": 512}}
    rows = [{"prompt": "What is this?", "images": [photograph(name)], **small} for name in ("chelsea", "coffee")]
    model.run_job(rows, tmp_path / "out.jsonl", max_new_tokens=12)
    cat, cup = (record["text"].lower() for record in zoo.read_results(tmp_path / "out.jsonl"))
    assert "cat" in cat and "coffee" in cup
    examples = [row | {"completion": word} for row, word in zip(rows, ("Miaow", "Slurp"), strict=True)]
    zoo.finetune(model.with_lora(4), examples, tmp_path / "run", steps=4, batch_size=2, learning_rate=2e-3)
    losses = [json.loads(line)["loss"] for line in (tmp_path / "run/loss.jsonl").read_text().splitlines()]
    assert losses[-1] < losses[0] / 2
