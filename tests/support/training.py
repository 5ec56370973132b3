"""Conversations and adapters for the tests of training."""

import dataclasses
import json

import jax
import numpy as np

import zoo
from zoo.training import combine, partition


def chat(*texts):
    """The user and the assistant take turns."""
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def logged(folder, key="loss"):
    """Of the steps that have it."""
    records = map(json.loads, (folder / "loss.jsonl").read_text().splitlines())
    return [record[key] for record in records if key in record]


def failing_at(step):
    """A callback that has lost its server."""

    def callback(record):
        if record["step"] == step:
            raise ConnectionError

    return callback


def stirred(model, seed=0):
    """A new adapter changes nothing, which would hide mistakes. A mesh's spare experts stay empty."""
    trainable, frozen = partition(model.params)
    rng = np.random.default_rng(seed)
    for name in sorted(name for name in trainable if name.endswith(".b")):
        b, a = trainable[name], np.asarray(trainable[name[:-1] + "a"])
        noise = np.random.default_rng(rng.integers(2**32)).normal(0, 0.1, b.shape) * a.any((-2, -1), keepdims=True)
        trainable[name] = jax.device_put(noise.astype(np.float32), b.sharding)
    return dataclasses.replace(model, params=combine(trainable, frozen))


def gradients_as_params(peer, folder):
    """Saved as if they were weights, a PyTorch model's gradients load into our layout. The model is spoilt."""
    for weight in peer.parameters():
        weight.data = weight.grad
    peer.save_pretrained(folder)
    return zoo.load(folder, dtype="float32").params
