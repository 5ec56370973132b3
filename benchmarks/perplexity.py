"""What quantising costs a trained model, on real prose: the Python language reference, which ships with Python.

python -m benchmarks.perplexity
"""

import argparse
import pydoc_data.topics
from typing import Any

import jax
import numpy as np

import zoo

TOPICS = "execmodel", "objects", "types", "specialnames", "compound", "import", "formatstrings"


def passages(model: Any, count: int, length: int) -> np.ndarray:
    """Token ids [count, length], spread evenly over the text."""
    text = " ".join(" ".join(pydoc_data.topics.topics[topic] for topic in TOPICS).split())
    starts = np.linspace(0, len(text), count, endpoint=False, dtype=int)
    return np.stack([model.prepare(text[at : at + 10 * length], raw=True).token_ids[0, :length] for at in starts])


def perplexity(model: Any, rows: np.ndarray) -> float:
    scores = [jax.nn.log_softmax(model.logits(row[None])[0])[np.arange(len(row) - 1), row[1:]] for row in rows]
    return float(np.exp(-np.mean(scores)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args, figures = parser.parse_args(), {}
    for quantize in (None, "int8", "int4"):
        model = zoo.load(args.model, dtype="float32", quantize=quantize)
        figures[quantize] = perplexity(model, passages(model, 16, 512))
        print(f"{model}: {figures[quantize]:.3f} ({figures[quantize] / figures[None] - 1:+.2%})", flush=True)
