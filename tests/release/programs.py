"""Programs written against release 5896f11, which run in a copy of `files/` and return plain values.

`write.py` keeps what the release returned when nothing was half done. Since they stand for users' programs, never
adapt one to a change of the interface.
"""

import dataclasses
import json
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from PIL import Image
from safetensors.numpy import load_file

import zoo
import zoo.cli

QUESTION, PICTURES = "What is in the picture?", ["pictures/a.png", "pictures/b.png"]
GREEDY = {"max_new_tokens": 8, "temperature": 0}
SAMPLED = {"max_new_tokens": 8, "temperature": 0.9, "top_k": 40, "top_p": 0.9, "min_p": 0.02, "seed": 7}
RECIPE = {"steps": 6, "batch_size": 2, "learning_rate": 0.01}
ENCODINGS = {
    "latents/moments": "--resize 12 --crop 8 --moments",
    "latents/npy": "--format npy --crop multiple",
    "latents/raw": "--raw --crop 12x8",
}


def load(folder):
    return zoo.load(folder, dtype="float32")


def command(line):
    assert zoo.cli.main(line.split()) == 0


def logits(model):
    """Of a few tokens, after a picture if the model sees."""
    inputs = model.prepare(QUESTION, images=PICTURES[:1]) if model.config.vision else [[3, 1, 4, 1, 5, 9, 2, 6]]
    return np.asarray(model.logits(inputs, positions=[-1]))[0, 0, :32]


def opened(folder):
    return logits(load(folder))


def adapted():
    return logits(load("model").with_adapter("adapter"))


def of_a_new_family():
    """The example of docs/architecture.md."""
    from zoo.configs.model import ModelConfig
    from zoo.families.common import text_config
    from zoo.families.common.rope import read_rope
    from zoo.families.common.text_names import decoder_table
    from zoo.families.family import Family
    from zoo.families.registry import FAMILIES

    def read_config(fields):
        window = fields.integer("sliding_window") if "sliding_window" in fields else None
        attention = dataclasses.replace(text_config.read_attention(fields), window=window)
        layers, rope = [attention] * text_config.layer_count(fields), read_rope(fields, attention.head_dim)
        return ModelConfig("mistral", text_config.read_decoder(fields, layers, text_config.read_mlp(fields), rope))

    def write_config(config):
        window = config.decoder.blocks[0].mixer.window
        return {"model_type": "mistral", **text_config.write_decoder(config.decoder), "sliding_window": window}

    config = Path("llama/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_type": "mistral", "sliding_window": 3}))
    with mock.patch.dict(FAMILIES, mistral=Family(("mistral",), read_config, write_config, decoder_table)):
        return opened("llama")


def _facts(reply):
    names = "text", "token_ids", "finish_reason", "prompt_tokens", "cached_tokens", "logprobs"
    return {name: getattr(reply, name) for name in names}


def replies():
    model, penalties = load("model"), {"repetition_penalty": 1.3, "presence_penalty": 0.5}
    options = GREEDY, SAMPLED, SAMPLED | penalties
    return [_facts(model.generate(QUESTION, images=PICTURES[:1], logprobs=True, **each)) for each in options]


def batch_replies():
    model, prompts = load("llama"), ["One", "Two, and more", "One"]
    return [[_facts(reply) for reply in model.generate_batch(prompts, **each)] for each in (GREEDY, SAMPLED)]


def chat_replies():
    chats = [load("llama").chat(system="Be brief.", **each) for each in (GREEDY, SAMPLED)]
    return [[chat.send(turn).token_ids for turn in ("Hello.", "Why?")] for chat in chats]


def _job(model, output, options):
    summary = model.run_job("rows.jsonl", output, slots=2, save_every=0, logprobs=True, **options)
    records = {json.dumps(record["id"]): record for record in zoo.read_results(output)}
    for record in records.values():
        # A digest and the wording of an error are no results.
        record.pop("row_hash", None)
        record["error"] = "error" in record
    return {"records": records, "answered": summary.answered, "failed": summary.failed, "resumed": summary.resumed}


def job_in_a_file():
    return _job(load("model"), "jobs/results.jsonl", SAMPLED | {"system": "Be brief."})


def job_in_parts():
    options = GREEDY | {"image_options": {"max_pixels": 16 * 16}}
    return _job(load("int4").with_adapter("adapter"), "jobs/parts/", options)


def _log(run):
    entries = [json.loads(line) for line in Path(run, "loss.jsonl").read_text().splitlines()]
    names = "step", "epoch", "loss", "cross_entropy", "balance", "tokens", "gradient_norm"
    return {name: [entry[name] for entry in entries] for name in names}


def lora_run():
    base = load("model")
    model = base.with_lora(2, alpha=6, targets=["all-linear", "experts", "visual"], seed=3)
    zoo.finetune(model, "seeing.jsonl", "runs/lora", save_every=2, **RECIPE)
    return {"log": _log("runs/lora"), "logits": logits(base.with_adapter("runs/lora/adapter"))}


def full_run():
    flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in RECIPE.items())
    command(f"finetune llama talking.jsonl runs/full --dtype float32 --save-every 3 --weight-decay 0.1 {flags}")
    return {"log": _log("runs/full"), "logits": opened("runs/full/model")}


def encoded(folder):
    command(f"vae encode vae pictures {folder} --dtype float32 {ENCODINGS[folder]}")
    return {
        file.relative_to(folder).as_posix(): np.load(file) if file.suffix == ".npy" else load_file(file)
        for file in Path(folder).rglob("*.*")
    }


def decoded(latents, folder):
    command(f"vae decode vae {latents} {folder} --dtype float32")
    return {file.relative_to(folder).as_posix(): np.asarray(Image.open(file)) for file in Path(folder).rglob("*.png")}


def plain(result):
    """As JSON holds it. Arrays become flat lists."""

    def listed(array):
        return [float(f"{value:.7g}") if isinstance(value, float) else value for value in array.ravel().tolist()]

    return json.loads(json.dumps(jax.device_get(result), default=listed))


def assert_same(found, expected, place="result"):
    """Floats to a relative norm of 1e-4, and all else exactly. A dict may have gained keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in found, f"{place} has lost {key}"
            assert_same(found[key], value, f"{place}[{key!r}]")
    elif isinstance(expected, list) and expected and all(isinstance(value, float) for value in expected):
        assert len(found) == len(expected), place
        error = np.linalg.norm(np.subtract(found, expected))
        assert error <= 1e-4 * np.linalg.norm(expected), f"{place} is {found}, and was {expected}"
    elif isinstance(expected, list) and any(isinstance(value, dict | list) for value in expected):
        for index, pair in enumerate(zip(found, expected, strict=True)):
            assert_same(*pair, f"{place}[{index}]")
    else:
        assert found == expected, f"{place} is {found!r}, and was {expected!r}"
