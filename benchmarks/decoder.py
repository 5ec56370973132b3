"""Decode, prefill and memory of a full-size model with random weights, in bfloat16 on one GPU.

python -m benchmarks.decoder
"""

import argparse
import functools
import time
from typing import Any

import numpy as np

from benchmarks import harness
from benchmarks.harness import Figures, decode_rate, median_seconds, timed

SHORT, LONG = 128, 4096


def prompt(length: int, vocab: int) -> np.ndarray:
    return np.random.default_rng(length).integers(0, vocab // 2, length)


def zoo_side(args: argparse.Namespace) -> Figures:
    import jax
    import skimage.data
    from PIL import Image

    import zoo

    began = time.perf_counter()
    model = zoo.random(harness.preset(args.preset, args.layers), dtype="bfloat16")
    weights = sum(leaf.nbytes for leaf in jax.tree.leaves(jax.block_until_ready(model.params)))
    figures = harness.jax_setting() | {"making the weights, s": time.perf_counter() - began}
    short, long = (prompt(length, model.config.decoder.vocab_size) for length in (SHORT, LONG))

    def generate(ids: Any, tokens: int, **options: Any) -> zoo.Reply:
        return model.generate(ids, max_new_tokens=tokens, ignore_eos=True, **options)

    def rate(**options: Any) -> float:
        # Both lengths need a cache of 1,024, so they share one compiled loop.
        longer, shorter = (median_seconds(functools.partial(generate, short, n, **options), 3) for n in (896, 400))
        return (896 - 400) / (longer - shorter)

    figures["first reply, compiling included, s"] = timed(lambda: generate(short, 400))
    figures["decode, greedy, tok/s"] = rate()
    figures["decode, top-k 20 and top-p 0.95, tok/s"] = rate(temperature=1.0, top_k=20, top_p=0.95, seed=0)
    figures[f"first prefill of {LONG}, compiling included, s"] = timed(lambda: generate(long, 1))
    figures[f"prefill of {LONG}, tok/s"] = LONG / median_seconds(lambda: generate(long, 1))

    if (tokens := model.config.media_tokens) is not None:
        photograph = Image.fromarray(skimage.data.astronaut()).resize((1024, 1024))
        ask = functools.partial(generate, [tokens.image, *short[:20].tolist()], 1, images=[photograph])
        figures["tokens of a 1024 px photograph"] = ask().media[0].tokens
        figures["photograph to first token, ms"] = 1e3 * median_seconds(ask)
    figures["weights, GB"] = weights / 1e9
    if stats := jax.devices()[0].memory_stats():
        figures["peak memory beyond the weights, GB"] = (stats["peak_bytes_in_use"] - weights) / 1e9

    # Random routers could favour a few experts, which would flatter the figures above.
    if "expert_load" in model.named_values:
        counts = [
            int(np.count_nonzero(load)) for load in model.expert_use([zoo.Inputs.from_token_ids(long)]).counts.values()
        ]
        figures["distinct experts in a layer's prefill, mean"] = float(np.mean(counts))
        figures["distinct experts in a layer's prefill, least"] = min(counts)
    return figures


def transformers_side(args: argparse.Namespace) -> Figures:
    import torch
    import transformers

    config = harness.peer_config(harness.preset(args.preset, args.layers)).get_text_config()
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    short, long = (torch.tensor(prompt(length, config.vocab_size), device="cuda")[None] for length in (SHORT, LONG))

    def generate(ids: Any, tokens: int, **options: Any) -> list[int]:
        limits = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        return model.generate(ids, **limits, do_sample=False, pad_token_id=0, **options).tolist()

    figures = harness.torch_setting()
    generate(long, 1)
    figures[f"prefill of {LONG}, tok/s"] = LONG / median_seconds(lambda: generate(long, 1), 3)
    compiled = functools.partial(generate, short, cache_implementation="static")
    figures["first reply, compiling included, s"] = timed(lambda: compiled(68))
    compiled(4)
    figures["decode, greedy, static cache and compiled, tok/s"] = decode_rate(compiled, 64, 3)
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", default="qwen3.5-35b-a3b")
    parser.add_argument("--layers", type=int, help="keep only the first layers, for tuning")
    harness.compare(parser, {"zoo": zoo_side, "transformers": transformers_side})
