"""Initial weights for training a decoder from scratch.

Left alone, every matrix keeps the variance of its input. The branches then drown the embedding and one another, the
more so the deeper the model. Here they are scaled so that what they add together does not grow with depth.
"""

import dataclasses
import math
from collections.abc import Mapping

import jax

from zoo.configs.decoder import DecoderConfig
from zoo.layers.weights import Initializer, Path, Weight


@dataclasses.dataclass(frozen=True)
class _Scaled:
    init: Initializer
    factor: float

    def __call__(self, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        return self.factor * self.init(key, shape)


def scale_for_training(config: DecoderConfig, weights: Mapping[Path, Weight]) -> None:
    """Changes the initialisers of a model's described weights."""
    for path, described in weights.items():
        if (factor := _factor(config, path)) != 1:
            described.set_metadata(init=_Scaled(described.init, factor))


def _factor(config: DecoderConfig, path: Path) -> float:
    if path[:2] == ("decoder", "blocks") and path[-1] != "bias" and {"out", "down"} & set(path):
        return (2 * len(config.blocks)) ** -0.5
    # A tied embedding is the head too, and at unit variance would make its logits huge.
    return math.sqrt(config.width) if path[:2] == ("decoder", "embedding") and not config.tied_head else 1
