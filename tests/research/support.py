"""Two small hybrids, which between them have every kind of mixer and of routing."""

import dataclasses

import jax
import numpy as np

import zoo
from tests.support.tiny import token_ids
from zoo.configs.decoder import GroupedRouting, KdaConfig, LatentAttentionConfig, MlpConfig, MoeConfig
from zoo.engine.settings import Settings
from zoo.inputs.processor import Processor
from zoo.language_model import LanguageModel
from zoo.layers.weights import nest, shape_of, weights_of

IDS = token_ids(1, 13)
LING_LIKE = zoo.hybrid(
    vocab_size=256,
    width=24,
    mixers=[KdaConfig(2, 6), LatentAttentionConfig(3, 10, 6, 4, 5)],
    feed_forwards=[MlpConfig(20), MoeConfig(12, 2, 8, grouped=GroupedRouting(3, 2, 2.5))],
)


def without_experts(kept):
    """Edits that make a whole model route as one that has only the `kept` experts."""

    def mask(logits, place):
        return logits + np.where(np.isin(np.arange(len(logits)), kept[place.layer]), 0, -np.inf)

    return zoo.Edit("router_logits", mask, layers=list(kept))


def with_layer(model, layer, change):
    """The model with `change` applied to a copy of one layer's weights."""
    params = jax.tree.map(lambda weight: weight, model.params)
    change(params["decoder"]["blocks"][layer])
    return dataclasses.replace(model, params=params)


def with_blocks(model, layers):
    """Only these layers, because each kind of layer compiles programs of its own."""
    decoder = dataclasses.replace(model.config.decoder, blocks=tuple(model.config.decoder.blocks[i] for i in layers))
    blocks = dict(enumerate(model.params["decoder"]["blocks"][i] for i in layers))
    params = {**model.params, "decoder": {**model.params["decoder"], "blocks": blocks}}
    config = dataclasses.replace(model.config, decoder=decoder)
    return dataclasses.replace(model, config=config, params=params, origin=None)


def drawn_on_host(config):
    """A model with random weights, without the programs that `zoo.random` compiles to draw them."""
    rng, weights = np.random.default_rng(0), weights_of(LanguageModel(config))
    params = nest({path: rng.normal(0, 0.3, shape_of(one)).astype(np.float32) for path, one in weights.items()})
    return zoo.Model(config, jax.device_put(params), np.dtype("float32"), Processor(config), Settings(), None)
