"""The next-token loss and the routers' balancing loss."""

import collections
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from zoo.configs.decoder import DecoderConfig
from zoo.configs.model import ModelConfig
from zoo.encoders.encoder import encode
from zoo.errors import InputError
from zoo.layers.mixers.mixer import declared, mixer_class
from zoo.layers.weights import Params, replacements_in
from zoo.models import decoder
from zoo.models.probe import Probe, Recorded, Site, column_positions
from zoo.models.programs import SHARED_PROGRAMS, Programs
from zoo.steps.logprobs import logprobs_of
from zoo.training.batch import Batch
from zoo.training.objectives import predicted_weights

# Small pictures go through the tower side by side, up to this many values of pixels.
_VALUES_TOGETHER = 3 * 2**20


class Losses(NamedTuple):
    """Float32 scalars. `cross_entropy` is the mean over `tokens`, the sum of the weights of those predicted."""

    cross_entropy: jax.Array
    balance: jax.Array
    tokens: jax.Array


class _Rematerialized(Programs):
    """A gradient keeps each program's inputs alone, and works the rest out again."""

    def __init__(self) -> None:
        super().__init__()
        self._checkpointed = functools.cache(lambda function, static: jax.checkpoint(function, static_argnums=static))

    def jit(self, function: Callable[..., Any], *, static: tuple[int, ...] = (), **_: Any) -> Any:
        return super().jit(self._checkpointed(function, static), static=static)


_REMATERIALIZED = _Rematerialized()


def losses(config: ModelConfig, params: Params, batch: Batch, *, remat: bool = True) -> Losses:
    """Pure and differentiable. With `remat` a gradient holds one layer's activations at a time."""
    (logprobs, balance), weights = batch_logprobs(config, params, batch, remat=remat), predicted_weights(batch)
    return Losses(-jnp.sum(logprobs * weights) / jnp.where(weights.any(), weights.sum(), 1), balance, weights.sum())


def batch_logprobs(
    config: ModelConfig,
    params: Params,
    batch: Batch,
    *,
    remat: bool = True,
    temperature: float = 1.0,
    shift: float | jax.Array = 0.0,
) -> tuple[jax.Array, jax.Array]:
    """[batch, length - 1] of each next token, and the balancing loss. `shift` is added to the embeddings."""
    if batch.firsts is not None:
        check_packs(config.decoder, params["decoder"])
    embeddings, *additions = _streams(config, params, batch)
    hidden, _, recorded = decoder.forward(
        config.decoder,
        params["decoder"],
        embeddings + jnp.asarray(shift, embeddings.dtype),
        batch.positions,
        batch.valid,
        additions=additions,
        probe=_router_probe(config.decoder, params["decoder"], batch.valid),
        programs=_REMATERIALIZED if remat else SHARED_PROGRAMS,
        firsts=batch.firsts,
    )
    targets = batch.token_ids[:, 1:]
    logprobs = logprobs_of(config.decoder, params["decoder"], hidden[:, :-1], targets, temperature=temperature)
    return logprobs, balance_loss(config.decoder, recorded, batch.valid)


def check_packs(config: DecoderConfig, params: Params) -> None:
    """A module in the place of a layer, a mixer or a convolution might let one example see another."""
    replaced = replacements_in(params["blocks"])
    for index, block in enumerate(config.blocks):
        is_foreign = replaced.keys() & {(index,), (index, "mixer"), (index, "mixer", "conv")}
        if is_foreign or not declared(mixer_class(block.mixer), "packs"):
            raise InputError(f"layer {index}'s mixer is not known to keep packed examples apart; train without pack")


def balance_loss(config: DecoderConfig, recorded: Recorded, valid: jax.Array) -> jax.Array:
    """Experts times the sum over them of (share of tokens) x (mean probability): top k if the load is even.

    As in transformers, both are averaged over layers before they are multiplied; here, over those of one size.
    """
    share = valid / jnp.maximum(valid.sum(), 1)
    by_size = collections.defaultdict(list)
    routed = {index: moe for index, moe in config.routed_layers.items() if ("router_logits", index) in recorded}
    for index, moe in routed.items():
        logits = recorded["router_logits", index]
        scores = jax.nn.log_sigmoid(logits) if moe.grouped else logits
        chosen = jnp.any(recorded["expert_ids", index][..., None] == jnp.arange(moe.experts), axis=-2)
        by_size[moe.experts].append(jnp.sum(jnp.stack([chosen, jax.nn.softmax(scores)]) * share[..., None], (1, 2)))
    total = jnp.zeros(())
    for experts, layers in by_size.items():
        load, probability = jnp.mean(jnp.stack(layers), axis=0)
        total += experts * jnp.sum(load * probability) * len(layers) / len(routed)
    return total


def _router_probe(config: DecoderConfig, params: Params, valid: jax.Array) -> Probe:
    """A user's own router has no logits that we know of, and so no part in the balancing loss."""
    columns, replaced = column_positions(valid), replacements_in(params["blocks"])
    layers = [i for i in config.routed_layers if not replaced.keys() & {(i,), (i, "feed_forward", "router")}]
    return {(name, index): Site((), {name: columns}) for index in layers for name in ("router_logits", "expert_ids")}


def _streams(config: ModelConfig, params: Params, batch: Batch) -> list[jax.Array]:
    """The embeddings with the pictures in place, and then any deepstack additions, each [batch, length, width]."""
    text = decoder.embed(config.decoder, params["decoder"], batch.token_ids)
    if batch.pictures is None:
        return [text]
    run = functools.partial(encode, config.vision, params["tower"])
    together = max(map(jnp.size, jax.tree.leaves(batch.pictures))) <= _VALUES_TOGETHER
    features = jax.vmap(run)(batch.pictures) if together else lax.map(run, batch.pictures)
    pictures, tokens = jnp.unstack(jnp.asarray(batch.sources), axis=-1)
    placed = jnp.moveaxis(features.at[pictures, :, tokens].get(mode="clip"), 2, 0).astype(text.dtype)
    return decoder.placed([text], placed, pictures >= 0)
