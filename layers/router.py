"""Choosing experts. Scores are float32 in every mode."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from zoo.configs.decoder import MoeConfig
from zoo.layers.kernels import routing
from zoo.layers.kernels.dispatch import cuda_generation, in_place_of
from zoo.layers.linear import project
from zoo.layers.taps import NO_TAP, Tap
from zoo.layers.weights import Layer, ones, weight, zeros

# Ranking thousands of rows makes XLA pick a tile that takes minutes to compile.
_MOST_RANKED_ROWS = 16


class Routing(NamedTuple):
    """Each token's experts and their float32 weights, both [..., top k]."""

    ids: jax.Array
    weights: jax.Array


def top_k_by_rank(scores: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """As `lax.top_k`, by counting the scores that beat each one: two small GPU kernels in place of a sort."""
    index = jnp.arange(scores.shape[-1])
    own, other = scores[..., :, None], scores[..., None, :]
    ranks = jnp.sum((other > own) | ((other == own) & (index < index[:, None])), axis=-1)
    placed = ranks[..., None, :] == jnp.arange(k)[:, None]
    # A maximum, not a sum: NaN scores all rank first, and the id must still be a real expert's.
    return jnp.sum(jnp.where(placed, other, 0), axis=-1), jnp.max(jnp.where(placed, index, 0), axis=-1)


def top_k(scores: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    few_rows = scores.size <= _MOST_RANKED_ROWS * scores.shape[-1]
    return top_k_by_rank(scores, k) if few_rows and cuda_generation() else lax.top_k(scores, k)


def softmax_of_top(logits: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """[..., experts] -> the ids of the k largest, and the softmax of those alone."""
    chosen, ids = top_k(logits, k)
    # The first choice is the largest, which saves softmax its search for the maximum.
    shares = jnp.exp(chosen - lax.stop_gradient(chosen[..., :1]))
    return ids, shares / jnp.sum(shares, axis=-1, keepdims=True)


def route_in_groups(config: MoeConfig, scores: jax.Array, bias: jax.Array) -> Routing:
    """From scores [..., experts]. The bias [experts] sways the choice, but not the weights."""
    grouped = config.grouped
    assert grouped is not None
    biased = lax.stop_gradient(scores + bias)
    if grouped.kept_groups < grouped.groups:
        by_group = biased.reshape(*scores.shape[:-1], grouped.groups, -1)
        _, best_groups = top_k(jnp.sum(top_k(by_group, 2)[0], axis=-1), grouped.kept_groups)
        kept = jnp.any(best_groups[..., None] == jnp.arange(grouped.groups), axis=-2)
        biased = jnp.where(kept[..., None], by_group, -jnp.inf).reshape(scores.shape)
    _, ids = top_k(biased, config.top_k)
    weights = jnp.take_along_axis(scores, ids, axis=-1)
    if config.normalize:
        weights /= jnp.sum(weights, axis=-1, keepdims=True) + (grouped.eps or 1e-20)
    return Routing(ids, weights * grouped.scale)


class Router(Layer):
    def __init__(self, config: MoeConfig, width: int) -> None:
        self.config = config
        self.weight = weight((config.experts, width), (None, "embed"))
        self.choice_bias = weight((config.experts,), (None,), zeros, precise=True) if config.grouped else None
        self.factors = weight((config.experts,), (None,), ones, precise=True) if config.own_norms else None

    def __call__(self, x: jax.Array, tap: Tap = NO_TAP) -> Routing:
        """From [..., width]."""
        config, logits = self.config, tap("router_logits", project(x, self.weight[...], jnp.float32))
        if config.normalize and not config.grouped and routing.supports(x, config.experts, config.top_k):
            plain, fast = (functools.partial(choose, k=config.top_k) for choose in (softmax_of_top, routing.choose))
            ids, weights = in_place_of(plain, fast)(logits)
        else:
            ids, weights = self.choose(logits)
        return Routing(ids, weights if self.factors is None else weights * self.factors[...][ids])

    def choose(self, logits: jax.Array) -> Routing:
        """From [..., experts]."""
        if self.choice_bias is not None:
            return route_in_groups(self.config, jax.nn.sigmoid(logits), self.choice_bias[...])
        if self.config.normalize:
            return Routing(*softmax_of_top(logits, self.config.top_k))
        chosen, ids = top_k(logits, self.config.top_k)
        return Routing(ids, jnp.exp(chosen - jax.nn.logsumexp(logits, axis=-1, keepdims=True)))
