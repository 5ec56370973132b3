"""Greedy decoding of a trained model on the CPU, in float32.

python -m benchmarks.cpu_decode
"""

import argparse
import os
from collections.abc import Callable

from benchmarks import harness
from benchmarks.harness import Figures

MESSAGES = [{"role": "user", "content": "Write a long story about a lighthouse."}]
TOKENS = 128


def measure(generate: Callable[[int], list[int]]) -> Figures:
    figures: Figures = {"first reply, compiling included, s": harness.timed(lambda: generate(4 + TOKENS))}
    figures["decode, tok/s"] = harness.decode_rate(generate, TOKENS)
    figures["hash of the tokens"] = hash(tuple(generate(4 + TOKENS)))
    return figures


def zoo_side(args: argparse.Namespace) -> Figures:
    os.environ["JAX_PLATFORMS"] = "cpu"
    import zoo

    model = zoo.load(args.model, dtype="float32")

    def generate(tokens: int) -> list[int]:
        return model.generate(MESSAGES, max_new_tokens=tokens, temperature=0, ignore_eos=True).token_ids

    return harness.jax_setting() | measure(generate)


def transformers_side(args: argparse.Namespace) -> Figures:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    inputs = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_tensors="pt")

    def generate(tokens: int) -> list[int]:
        return model.generate(**inputs, max_new_tokens=tokens, do_sample=False, eos_token_id=[])[0, -tokens:].tolist()

    return harness.torch_setting() | {"threads": torch.get_num_threads()} | measure(generate)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    harness.compare(parser, {"zoo": zoo_side, "transformers": transformers_side})
