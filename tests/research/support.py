"""Two small hybrids, which between them have every kind of mixer and of routing."""

import dataclasses

import jax
import numpy as np

import zoo
from tests.support.tiny import token_ids
from zoo.configs.decoder import GroupedRouting, KdaConfig, LatentAttentionConfig, MlpConfig, MoeConfig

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
