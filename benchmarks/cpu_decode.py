"""Greedy decoding and prefill on the CPU, in float32, beside transformers and llama.cpp.

python -m benchmarks.cpu_decode                                     SmolLM2, with its trained weights
python -m benchmarks.cpu_decode --preset qwen3.5-0.8b --tokens 16   random weights

The llama.cpp side needs `llama-bench` on the PATH (conda-forge's llama.cpp has it) and the `gguf` package.
"""

import argparse
import importlib.util
import os
import shutil
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import harness
from benchmarks.harness import Figures, timed

SHORT, LONG = 32, 512


def prompt(length: int) -> list[int]:
    return np.random.default_rng(length).integers(100, 10_000, length).tolist()


def summary(decode: list[float], prefill: list[float]) -> Figures:
    rates = {"decode, tok/s": decode, f"prefill of {LONG}, tok/s": prefill}
    return {label: f"{statistics.median(x):.1f} ({min(x):.1f} to {max(x):.1f})" for label, x in rates.items()}


def measure(args: argparse.Namespace, generate: Callable[[list[int], int], list[int]]) -> Figures:
    """Decode speed is from the extra time that `args.tokens` more take, so that prefill and setup cancel."""

    def seconds(length: int, tokens: int) -> float:
        return timed(lambda: generate(prompt(length), tokens))

    reply = generate(prompt(SHORT), 2 + args.tokens)
    generate(prompt(SHORT), 2)
    generate(prompt(LONG), 1)
    decode = [args.tokens / (seconds(SHORT, 2 + args.tokens) - seconds(SHORT, 2)) for _ in range(args.repeats)]
    figures = summary(decode, [LONG / seconds(LONG, 1) for _ in range(args.repeats)])
    return figures if args.preset else figures | {"hash of the tokens": hash(tuple(reply))}


def our_model(args: argparse.Namespace) -> Any:
    os.environ["JAX_PLATFORMS"] = "cpu"
    import zoo

    options = {"dtype": "float32", "quantize": args.quantize}
    return zoo.random(args.preset, **options) if args.preset else zoo.load(args.model, **options)


def zoo_side(args: argparse.Namespace) -> Figures:
    model = our_model(args)

    def generate(ids: list[int], tokens: int) -> list[int]:
        return model.generate(ids, max_new_tokens=tokens, temperature=0, ignore_eos=True).token_ids

    return harness.jax_setting() | measure(args, generate)


def transformers_side(args: argparse.Namespace) -> Figures:
    import torch
    import transformers

    if args.preset:
        config = harness.peer_config(harness.preset(args.preset, None)).get_text_config()
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)

    def generate(ids: list[int], tokens: int) -> list[int]:
        options = {"max_new_tokens": tokens, "do_sample": False, "eos_token_id": [], "pad_token_id": 0}
        return model.generate(torch.tensor([ids]), **options)[0, len(ids) :].tolist()

    figures = harness.torch_setting() | {"threads": torch.get_num_threads(), "parameters": model.num_parameters()}
    return figures | measure(args, generate)


def llama_cpp_side(args: argparse.Namespace) -> Figures:
    if not shutil.which("llama-bench") or not importlib.util.find_spec("gguf"):
        return {"skipped": "needs llama-bench and the gguf package"}
    from benchmarks import llama_cpp

    config = harness.preset(args.preset, None) if args.preset else our_model(args).config
    with llama_cpp.random_model(config) as path:
        decode = llama_cpp.bench(path, n_depth=SHORT, n_prompt=0, n_gen=args.tokens, repetitions=args.repeats)
        prefill = llama_cpp.bench(path, n_prompt=LONG, n_gen=0, repetitions=args.repeats)
    return {
        "versions": f"build {decode['build_number']}, {decode['backends']}",
        "threads": decode["n_threads"],
        "parameters": decode["model_n_params"],
    } | summary(decode["samples_ts"], prefill["samples_ts"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--preset", help="time this shape with random weights, in place of a model")
    parser.add_argument("--quantize", choices=("int8", "int4", "mixed4"), help="for our side alone")
    parser.add_argument("--tokens", type=int, default=64, help="how many are decoded for one sample")
    parser.add_argument("--repeats", type=int, default=3)
    harness.compare(parser, {"zoo": zoo_side, "transformers": transformers_side, "llama.cpp": llama_cpp_side})
