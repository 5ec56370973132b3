"""DPO and GRPO teach SmolLM2 to answer with an order's number and nothing else, which a program can mark.

python -m benchmarks.post_training
"""

import argparse
import difflib
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from benchmarks import harness
from benchmarks.harness import Figures

MODEL, HELD_OUT, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 32, 8
NOTES = "Order {} is late.", "Ship order {} today.", "Anna paid for order {}.", "Cancel order {}, please."


def rows(count: int) -> list[dict[str, Any]]:
    """No two have the same number."""
    numbers = enumerate(100 + np.random.default_rng(0).permutation(900)[:count])
    asked = ((f"{NOTES[index % 4].format(number)} Number?", str(number)) for index, number in numbers)
    return [{"prompt": chat(question), "answer": answer} for question, answer in asked]


def chat(question: str) -> list[dict[str, str]]:
    return [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]


def likeness(text: str, row: Mapping[str, Any]) -> float:
    return difflib.SequenceMatcher(None, text, row["answer"]).ratio()


def replies_to(model: Any, asked: list[dict[str, Any]], **options: Any) -> list[str]:
    prompts = [row["prompt"] for row in asked]
    return [reply.text for reply in model.generate_batch(prompts, max_new_tokens=NEW_TOKENS, **options)]


def improvement(train: Callable[[Any, list[dict[str, Any]], str], Any], count: int) -> Iterator[Figures]:
    import zoo

    model, data = zoo.load(MODEL, dtype="float32"), rows(HELD_OUT + count)

    def right(model: Any) -> int:
        texts = replies_to(model, data[:HELD_OUT], temperature=0)
        return sum(text == row["answer"] for text, row in zip(texts, data, strict=False))

    yield {f"right of {HELD_OUT} unseen, before": right(model)}
    with tempfile.TemporaryDirectory() as folder:
        yield {"after": right(train(model, data[HELD_OUT:], folder))}


def dpo_side(args: argparse.Namespace) -> Iterator[Figures]:
    import zoo

    def train(model: Any, data: list[dict[str, Any]], folder: str) -> Any:
        """The model's own wrong replies are the rejected ones."""
        drawn = zip(data, replies_to(model, data, temperature=0.7, seed=0), strict=True)
        pairs = [row | {"chosen": row["answer"], "rejected": text} for row, text in drawn if text != row["answer"]]
        return zoo.finetune(model.with_lora(8), pairs, folder, learning_rate=3e-4, beta=0.02)

    yield from improvement(train, 4 * args.steps)


def grpo_side(args: argparse.Namespace) -> Iterator[Figures]:
    import zoo

    def train(model: Any, data: list[dict[str, Any]], folder: str) -> Any:
        recipe = {"max_new_tokens": NEW_TOKENS, "accumulate": 2, "learning_rate": 1e-3}
        return zoo.grpo(model.with_lora(8), data, likeness, folder, callback=show, **recipe)

    def show(record: dict[str, float]) -> None:
        print(f"  step {record['step']}: reward {record['reward']:.2f}", flush=True)

    yield from improvement(train, 2 * args.steps)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=20)
    harness.compare(parser, {"dpo": dpo_side, "grpo": grpo_side})
