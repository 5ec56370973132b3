"""What a run's result depends on, as the values of its run.json. They are the same on any mesh."""

import dataclasses
import re
from typing import Any

import jax
import optax

from zoo.configs.model import ModelConfig
from zoo.layers.adapted import Adapted
from zoo.layers.weights import Params, leaves_of
from zoo.models.fingerprint import bit_sum_fingerprint, digest, fingerprint, format_1_repr
from zoo.training.dataset import Dataset
from zoo.training.recipe import Recipe
from zoo.training.trainable import Trainable

# These decide how a run is done, and not what comes of it.
_INCIDENTAL = ("remat", "save_every", "max_length")


def run_settings(
    config: ModelConfig, params: Params, trained: list[str], dataset: Dataset, recipe: Recipe, *, format_1: bool = False
) -> dict[str, Any]:
    adapted = [leaf for _, leaf in leaves_of(params) if isinstance(leaf, Adapted)]
    updates = sorted({(update.b.shape[-1], update.scale) for leaf in adapted for update in leaf.updates})
    lora = "".join(f", LoRA of rank {rank} and alpha {rank * scale:g}" for rank, scale in updates)
    if format_1:
        model, data = digest(format_1_repr(config), bit_sum_fingerprint(params).encode()), dataset.format_1_digest()
    else:
        model, data = fingerprint([config, params]), dataset.digest
    return {
        "base model": f"{model} ({config.family})",
        "trained weights": f"{digest(repr(sorted(trained)).encode())} ({len(trained)} arrays{lora})",
        "data": f"{data} ({len(dataset)} rows)",
        **{name: value for name, value in dataclasses.asdict(recipe).items() if name not in _INCIDENTAL},
    }


def optimizer_digest(optimizer: optax.GradientTransformation, trainable: Trainable) -> str:
    """An optimiser is a pair of closures, so it is known by the numbers in its program: rates, decays and steps."""

    def first_step(weights: Trainable, loss: jax.Array) -> Any:
        extra = {"value": loss, "grad": weights, "value_fn": optax.tree.norm}
        return optax.with_extra_args_support(optimizer).update(weights, optimizer.init(weights), weights, **extra)

    shapes = jax.tree.map(lambda weight: jax.ShapeDtypeStruct(weight.shape, weight.dtype), trainable)
    program = jax.jit(first_step).lower(shapes, jax.ShapeDtypeStruct((), "float32")).as_text()
    return fingerprint(sorted(set(re.findall(r"dense<([^>]+)> : tensor<(?:\d+x)*[fi]32>", program))))
