"""Compiling, decode, prefill and memory of a full-size model with random weights, in bfloat16 on one GPU.

python -m benchmarks.decoder

The side "restart" is a second process, which finds the programs that "zoo" compiled in JAX's persistent cache.
"""

import argparse
import functools
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import harness
from benchmarks.harness import Figures, decode_rate, median_seconds, timed

SHORT, LONG, LONGEST = 1024, 4096, 32_000
SAMPLED = {"temperature": 1.0, "top_k": 20, "top_p": 0.95, "seed": 0}


def prompt(length: int, vocab: int) -> np.ndarray:
    return np.random.default_rng(length).integers(0, vocab // 2, length)


def replier(model: Any, length: int, **options: Any) -> Any:
    """A function from a number of tokens to a reply of that length."""
    ids = prompt(length, model.config.decoder.vocab_size)
    return lambda tokens: model.generate(ids, max_new_tokens=tokens, ignore_eos=True, **options)


def rate_at(model: Any, length: int, tokens: int = 512, repeats: int = 3, **options: Any) -> float:
    """Of decoding after a prompt of this length. Both replies need one size of cache, and so share a program."""
    reply = replier(model, length, **options)
    reply(4)
    return decode_rate(reply, tokens, repeats)


def prefill_rate(model: Any, repeats: int = 5) -> float:
    reply = replier(model, LONG)
    reply(1)
    return LONG / median_seconds(lambda: reply(1), repeats)


def random_model(args: argparse.Namespace, quantize: str | None = None) -> Any:
    import jax

    import zoo

    model = zoo.random(harness.preset(args.preset, args.layers), dtype="bfloat16", quantize=quantize)
    jax.block_until_ready(model.params)
    return model


def starting_figures(model: Any, args: argparse.Namespace) -> Figures:
    import jax
    from jax.experimental.compilation_cache import compilation_cache

    compilation_cache.reset_cache()
    jax.config.update("jax_compilation_cache_dir", args.programs)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    reply = replier(model, SHORT)
    first = timed(lambda: reply(1))
    return {"to the first token, s": first, "to the second, with the decode loop, s": first + timed(lambda: reply(2))}


def speed_figures(model: Any) -> Figures:
    return {
        f"decode after {SHORT}, greedy, tok/s": rate_at(model, SHORT),
        f"decode after {SHORT}, top-k 20 and top-p 0.95, tok/s": rate_at(model, SHORT, **SAMPLED),
        f"decode after {LONGEST}, greedy, tok/s": rate_at(model, LONGEST),
        f"prefill of {LONG}, tok/s": prefill_rate(model),
    }


def other_figures(model: Any) -> Figures:
    import jax
    import skimage.data
    from PIL import Image

    import zoo

    figures, long = {}, prompt(LONG, model.config.decoder.vocab_size)
    if (tokens := model.config.media_tokens) is not None:
        photograph = Image.fromarray(skimage.data.astronaut()).resize((1024, 1024))
        ask = functools.partial(model.generate, [tokens.image, *long[:20]], max_new_tokens=1, images=[photograph])
        figures["tokens of a 1024 px photograph"] = ask().media[0].tokens
        figures["photograph to first token, ms"] = 1e3 * median_seconds(ask)
    figures["weights, GB"] = (weights := sum(leaf.nbytes for leaf in jax.tree.leaves(model.params))) / 1e9
    if stats := jax.devices()[0].memory_stats():
        figures["peak memory beyond the weights, GB"] = (stats["peak_bytes_in_use"] - weights) / 1e9

    # Random routers could favour a few experts, which would flatter the other figures.
    if "expert_load" in model.named_values:
        loads = model.expert_use([zoo.Inputs.from_token_ids(long)]).counts.values()
        figures["distinct experts in a layer's prefill, least"] = min(int(np.count_nonzero(load)) for load in loads)
    return figures


def zoo_side(args: argparse.Namespace) -> Figures:
    model = random_model(args)
    return harness.jax_setting() | starting_figures(model, args) | speed_figures(model) | other_figures(model)


def restart_side(args: argparse.Namespace) -> Figures:
    return starting_figures(random_model(args), args)


def plain_side(args: argparse.Namespace) -> Figures:
    import zoo

    with zoo.use_kernels(False):
        return speed_figures(random_model(args))


def loading_side(args: argparse.Namespace) -> Figures:
    """The files have just been written, so they come from the page cache. The disk needs room for them."""
    import zoo

    with tempfile.TemporaryDirectory() as folder:
        random_model(args).save(folder)
        size = sum(file.stat().st_size for file in Path(folder).iterdir())
        seconds = median_seconds(lambda: zoo.load(folder, dtype="bfloat16"), 3)
    return {"checkpoint, GB": size / 1e9, "loading, GB/s": size / 1e9 / seconds}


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
    sides = {"zoo": zoo_side, "restart": restart_side, "kernels-off": plain_side, "transformers": transformers_side}
    with tempfile.TemporaryDirectory() as folder:
        parser.set_defaults(programs=folder)
        harness.compare(parser, sides, {"loading": loading_side})
