"""A language model as one module, whose attributes are the keys of `params`, and its random weights."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from zoo.configs.model import OWN_FAMILY, ModelConfig
from zoo.configs.quantization import INT8, Format
from zoo.errors import InputError
from zoo.layers.quantized import quantize
from zoo.layers.weights import Layer, Params, Path, Weight, draw_weights, nest, shape_of, weights_of
from zoo.models.decoder import Decoder, with_features
from zoo.models.initial import scale_for_training
from zoo.models.placing import distribute, split_axis
from zoo.models.tower import Tower


class LanguageModel(Layer):
    def __init__(self, config: ModelConfig) -> None:
        self.decoder = Decoder(config.decoder)
        self.tower = Tower(config.vision) if config.vision else None

    def __call__(self, inputs: Any, valid: Any = None) -> jax.Array:
        """`Inputs`, or token ids [batch, length] with a mask of the real ones -> float32 logits for each."""
        if not hasattr(inputs, "token_ids"):
            return self.decoder(inputs, valid)
        streams = [self.decoder.embedding(jnp.asarray(inputs.token_ids))]
        for patches, *place in inputs.pictures:
            if self.tower is None:
                raise InputError("these inputs have pictures, but this module has no vision tower")
            streams = with_features(streams, self.tower(patches), *place)
        positions, valid = jnp.asarray(inputs.positions), jnp.asarray(inputs.valid)
        return self.decoder.logits(self.decoder.hidden(streams[0], positions, valid, streams[1:]))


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
    module, made = LanguageModel(config), {}
    weights = weights_of(module)
    if config.family == OWN_FAMILY:
        scale_for_training(config.decoder, weights)
    formats = quantized_formats(weights, target)
    for path, drawn in draw_weights(module, jax.random.key(seed), dtype):
        leaf: Any = jax.block_until_ready(quantize(drawn, formats[path], dtype)) if path in formats else drawn
        made[path] = leaf if mesh is None else distribute(mesh, split_axis(path, weights[path]), leaf)
    return nest(made)
