"""Replies, embeddings or transcripts beside transformers, with random weights at full size in bfloat16 on one GPU.

python -m benchmarks.families FOLDER

FOLDER has a checkpoint's files, apart from its weights. An embedding model needs its tokenizer among them.
"""

import argparse
import functools
import json
import shutil
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

from benchmarks import harness
from benchmarks.decoder import LONG, SHORT, prefill_rate, prompt, rate_at
from benchmarks.harness import Figures, decode_rate, median_seconds, timed

TEXTS, RECORDINGS, SECONDS, RATE, TRANSCRIPT = 4096, 32, 30, 16_000, 100
# Of a copy on an H200.
BYTES_A_SECOND = 4.1e12


def texts(count: int) -> list[str]:
    """Passages of the Python reference: most have under a hundred words, and a few several hundred."""
    words, rng = " ".join(topics.values()).split(), np.random.default_rng(0)
    lengths = np.clip(rng.lognormal(np.log(60), 0.9, count), 3, 700).astype(int)
    return [" ".join(words[at : at + n]) for at, n in zip(rng.integers(0, 30_000, count), lengths, strict=True)]


def recordings(count: int) -> list[np.ndarray]:
    return list(np.random.default_rng(0).standard_normal((count, SECONDS * RATE), np.float32) / 10)


def config_in(folder: Path) -> Any:
    from zoo.families.registry import read_config

    return read_config(json.loads((folder / "config.json").read_bytes()))


def work_of(folder: Path) -> str:
    tokens = config_in(folder).media_tokens
    return "embed" if (folder / "modules.json").exists() else "transcribe" if tokens and tokens.audio else "reply"


def bytes_of_a_step(model: Any) -> float:
    """Of the weights that one token reads. A table that is only looked up in counts for nothing."""
    from zoo.layers.weights import leaves_of

    config, total = model.config.decoder, 0.0
    for path, leaf in leaves_of(model.params["decoder"]):
        if path[2:4] == ("feed_forward", "experts"):
            total += leaf.nbytes * config.blocks[path[1]].feed_forward.top_k / len(leaf)
        elif leaf.shape[0] != config.vocab_size or path[0] == ("embedding" if config.tied_head else "head"):
            total += leaf.nbytes
    return total


def first_and_again(label: str, amount: float, run: Any) -> Figures:
    return {"first call, s": timed(run), label: amount / median_seconds(run, 3)}


def zoo_side(args: argparse.Namespace) -> Figures:
    import zoo

    model, work = zoo.random(config_in(args.folder), dtype=args.dtype), work_of(args.folder)
    if work == "embed":
        with tempfile.TemporaryDirectory() as folder:
            model.save(folder)
            model = zoo.load(shutil.copytree(args.folder, folder, dirs_exist_ok=True), dtype=args.dtype)
        given = texts(TEXTS // args.fewer)
        return first_and_again("texts/s", len(given), functools.partial(model.embed, given))
    if work == "transcribe":
        audios = [zoo.Audio(samples, RATE) for samples in recordings(RECORDINGS // args.fewer)]
        prompts, options = [[model.config.media_tokens.audio, 11]] * len(audios), {"max_new_tokens": TRANSCRIPT}
        run = functools.partial(model.generate_batch, prompts, audios=audios, ignore_eos=True, **options)
        return first_and_again("seconds of sound a second", SECONDS * len(audios), run)
    return {
        "decode, tok/s": rate_at(model, SHORT, 256),
        "an H200's limit, tok/s": BYTES_A_SECOND / bytes_of_a_step(model),
        f"prefill of {LONG}, tok/s": prefill_rate(model),
    }


def transformers_side(args: argparse.Namespace) -> Figures:
    import torch

    with torch.device(args.device), torch.inference_mode():
        measure = {"embed": peer_embeddings, "transcribe": peer_transcripts, "reply": peer_replies}
        return harness.torch_setting() | measure[work_of(args.folder)](args)


def peer_embeddings(args: argparse.Namespace) -> Figures:
    import sentence_transformers
    import transformers

    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(args.folder, folder, dirs_exist_ok=True)
        config, kind = transformers.AutoConfig.from_pretrained(folder), {"dtype": args.dtype}
        transformers.AutoModel.from_config(config, **kind).save_pretrained(folder)
        model = sentence_transformers.SentenceTransformer(folder, device=args.device, model_kwargs=kind)
    given, figures = texts(TEXTS // args.fewer), {}
    for size in (32, 128):
        run = functools.partial(model.encode, given, batch_size=size)
        run()
        figures[f"texts/s, in batches of {size}"] = len(given) / timed(run)
    return figures


def peer_transcripts(args: argparse.Namespace) -> Figures:
    import torch
    import transformers

    config, given = harness.peer_config(config_in(args.folder)), recordings(RECORDINGS // args.fewer)
    model = transformers.Qwen3ASRForConditionalGeneration._from_config(config, dtype=args.dtype).eval()
    listen = transformers.Qwen3ASRFeatureExtractor()
    ids = torch.tensor([[config.audio_token_id] * (13 * SECONDS) + [11]] * len(given))

    def run() -> None:
        with torch.device("cpu"):
            heard = listen(given, sampling_rate=RATE, return_attention_mask=True, return_tensors="pt")
        heard = heard.to(args.device, model.dtype)
        sound = {"input_features": heard["input_features"], "input_features_mask": heard["attention_mask"]}
        generate(model, ids, TRANSCRIPT, **sound)

    run()
    return {"seconds of sound a second": SECONDS * len(given) / timed(run)}


def peer_replies(args: argparse.Namespace) -> Figures:
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(args.folder).get_text_config()
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=args.dtype).eval()
    short, long = (torch.tensor(prompt(length // args.fewer, config.vocab_size))[None] for length in (SHORT, LONG))
    generate(model, long, 1), generate(model, short, 4)
    return {
        "decode, uncompiled, tok/s": decode_rate(functools.partial(generate, model, short), 16, 3),
        f"prefill of {LONG}, tok/s": long.numel() / median_seconds(lambda: generate(model, long, 1), 3),
    }


def generate(model: Any, ids: Any, tokens: int, **inputs: Any) -> list[int]:
    limits = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    return model.generate(ids, **inputs, **limits, do_sample=False, pad_token_id=0).tolist()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--device", default="cuda", help="for transformers")
    parser.add_argument("--fewer", type=int, default=1, help="divides the work, to try the script anywhere")
    harness.compare(parser, {"zoo": zoo_side, "transformers": transformers_side})
