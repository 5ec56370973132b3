"""What quantising costs a trained model, on real prose: the Python language reference, which ships with Python.

python -m benchmarks.perplexity [--model NAME] [--gguf FILE ...]
"""

import argparse
import math
import pydoc_data.topics
from typing import Any

import jax
import numpy as np

import zoo
from zoo.layers.quantized import Quantized, bytes_of

TOPICS = "execmodel", "objects", "types", "specialnames", "compound", "import", "formatstrings"


def prose() -> str:
    return " ".join(" ".join(pydoc_data.topics.topics[topic] for topic in TOPICS).split())


def passages(model: Any, count: int, length: int) -> np.ndarray:
    """Token ids [count, length], spread evenly over the text."""
    text = prose()
    starts = np.linspace(0, len(text), count, endpoint=False, dtype=int)
    return np.stack([model.prepare(text[at : at + 10 * length], raw=True).token_ids[0, :length] for at in starts])


def perplexity(model: Any, rows: np.ndarray, context: int = 0) -> float:
    """The tokens up to position `context` are read and not scored."""
    scores = [jax.nn.log_softmax(model.logits(row[None])[0])[np.arange(len(row) - 1), row[1:]] for row in rows]
    return float(np.exp(-np.mean(np.stack(scores)[:, context:])))


def bits_per_weight(model: Any) -> float:
    """Over all of the decoder, with scales, and with what is not quantised."""
    leaves = jax.tree.leaves(model.params["decoder"], is_leaf=lambda node: isinstance(node, Quantized))
    return 8 * bytes_of(leaves) / sum(math.prod(leaf.shape) for leaf in leaves)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantize", nargs="*", default=("int8", "int4", "mixed4"))
    parser.add_argument("--gguf", nargs="*", default=(), help="files of the same model, to put beside ours")
    args, figures = parser.parse_args(), []
    sides = [(args.model, kind) for kind in (None, *args.quantize)] + [(file, None) for file in args.gguf]
    for source, quantize in sides:
        model = zoo.load(source, dtype="float32", quantize=quantize)
        figures.append(perplexity(model, passages(model, 16, 512)))
        loss = f"{figures[-1]:.3f} ({figures[-1] / figures[0] - 1:+.2%})"
        print(f"{quantize or source}: {bits_per_weight(model):.2f} bits a weight, {loss}", flush=True)
        del model
