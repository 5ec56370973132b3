"""All the weights of a language model, under the keys that `params` has."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh

from zoo.configs.model import OWN_FAMILY, ModelConfig
from zoo.configs.quantization import INT8, Format
from zoo.layers.quantized import quantize
from zoo.layers.weights import Params, Path, Weight, draw_weights, nest, shape_of, weights_of
from zoo.models.decoder import Decoder
from zoo.models.initial import scale_for_training
from zoo.models.placing import distribute, split_axis
from zoo.models.tower import Tower


class ModelWeights(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        self.decoder = Decoder(config.decoder)
        self.tower = Tower(config.vision) if config.vision else None


def quantized_formats(weights: Mapping[Path, Weight], target: Format | None) -> dict[Path, Format]:
    """The format of each weight that `quantize=` changes: the decoder's matrices, but for its routers and gates.

    int4 goes to the bulk, which is the experts if there are any and else the layers. The rest gets int8.
    """
    if target is None:
        return {}
    matrices = [p for p, w in weights.items() if p[0] == "decoder" and w.quantizable and shape_of(w)[-2] > 1]
    bulk = "experts" if any("experts" in path for path in matrices) else "blocks"
    return {path: target if bulk in path else INT8 for path in matrices}


def random_params(config: ModelConfig, seed: int, dtype: jnp.dtype, target: Format | None, mesh: Mesh | None) -> Params:
    """The same values on any mesh. A device has at most one weight whole and in full precision."""
    module, made = ModelWeights(config), {}
    weights = weights_of(module)
    if config.family == OWN_FAMILY:
        scale_for_training(config.decoder, weights)
    formats = quantized_formats(weights, target)
    for path, drawn in draw_weights(module, jax.random.key(seed), dtype):
        leaf: Any = jax.block_until_ready(quantize(drawn, formats[path], dtype)) if path in formats else drawn
        made[path] = leaf if mesh is None else distribute(mesh, split_axis(path, weights[path]), leaf)
    return nest(made)
