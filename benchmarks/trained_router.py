"""What only a trained router can show: the expert cache's hit rate, and what pruning and quantising cost.

python -m benchmarks.trained_router
"""

import argparse
import itertools

import numpy as np

import zoo
from benchmarks.perplexity import passages, perplexity

QUESTIONS = "Explain how tides work.", "Write a Python function that merges two sorted lists.", "Was ist ein Gletscher?"


def hit_rate(name: str, size: int, tokens: int) -> float:
    """Of decoding alone: a reply of one token, which is all prefill, is taken off."""
    model, totals = zoo.load(name, dtype="float32", disk_experts=True, expert_cache_size=size), np.zeros(2)
    for question in QUESTIONS:
        for sign, count in ((1, 1 + tokens), (-1, 1)):
            model.clear_expert_cache()
            model.generate(question, max_new_tokens=count, ignore_eos=True)
            counts = model.expert_cache_counts()
            totals += sign * np.array([sum(counts.hits.values()), sum(counts.misses.values())])
    return float(totals[0] / totals.sum())


def main(name: str, tokens: int) -> None:
    model = zoo.load(name, dtype="float32")
    rows, experts = passages(model, 8, 256), model.config.decoder.routed[0].experts
    # Experts are chosen on one half of the text, and scored on the other.
    use, rows = model.expert_use(list(rows[::2])), rows[1::2]
    print(f"perplexity in float32: {perplexity(model, rows):.2f}", flush=True)
    for count, by in itertools.product((experts * 3 // 4, experts // 2), ("weights", "outputs")):
        score = perplexity(model.prune_experts(use.top(count, by=by)), rows)
        print(f"  with {count} of {experts} experts, by {by}: {score:.2f}", flush=True)
    del model
    for quantize in ("int8", "int4"):
        print(
            f"  in {quantize}: {perplexity(zoo.load(name, dtype='float32', quantize=quantize), rows):.2f}", flush=True
        )
    size = experts * 3 // 8
    print(f"hits with {size} of {experts} experts cached: {hit_rate(name, size, tokens):.0%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--tokens", type=int, default=32, help="of each reply")
    args = parser.parse_args()
    main(args.model, args.tokens)
