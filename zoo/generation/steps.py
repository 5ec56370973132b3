"""Prefill, one decode step, and logits without a cache: pure functions of (config, params, cache, inputs)."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from zoo.configs.model import ModelConfig
from zoo.encoders.encoder import encode, encode_probed, tower_part
from zoo.inputs.batch import Inputs, is_traced
from zoo.inputs.buckets import default_chunk, length_bucket
from zoo.layers.weights import Params
from zoo.models import decoder
from zoo.models.cache import Cache
from zoo.models.offloaded import offloaded_experts
from zoo.models.probe import Probe, Recorded, at_positions, joined


def prefill(
    config: ModelConfig, params: Params, cache: Cache, inputs: Inputs, *, chunk: int | None = None, donate: bool = False
) -> tuple[jax.Array, Cache]:
    """Append the inputs, `chunk` columns at a time. Returns each row's last logits [batch, vocab]."""
    return probed_prefill(config, params, cache, inputs, {}, chunk=chunk, donate=donate)[:2]


def probed_prefill(
    config: ModelConfig,
    params: Params,
    cache: Cache,
    inputs: Inputs,
    probe: Probe,
    *,
    chunk: int | None = None,
    donate: bool = False,
) -> tuple[jax.Array, Cache, Recorded]:
    """As `prefill`, with what the probe recorded."""
    origins, last = _origins(cache.lengths, cache.position_offsets), None
    recorded: Recorded = {}
    chunks = _chunks(config, params, inputs, chunk or default_chunk(cache.batch), probe, cache.lengths)
    for embeddings, additions, valid, positions, in_tower in chunks:
        hidden, cache, in_decoder = decoder.forward(  # type: ignore[assignment]
            config.decoder,
            params["decoder"],
            embeddings,
            _shifted(positions, origins),
            valid,
            cache,
            additions=additions,
            probe=probe,
            donate=donate,
        )
        recorded = joined(recorded, in_tower | in_decoder)
        # From here on the cache is our own.
        last, donate = _last_real(hidden, valid, last), True
    assert last is not None
    offsets = _offsets(origins, inputs.advance, cache.lengths)
    return (
        decoder.head(config.decoder, params["decoder"], last),
        dataclasses.replace(cache, position_offsets=offsets),
        recorded,
    )


def decode_step(
    config: ModelConfig,
    params: Params,
    cache: Cache,
    token_ids: jax.Array,
    active: jax.Array | None = None,
    *,
    donate: bool = False,
) -> tuple[jax.Array, Cache]:
    """Append one token [batch] to each row, or to the `active` ones. Returns logits [batch, vocab]."""
    return probed_decode_step(config, params, cache, token_ids, active, {}, donate=donate)[:2]


def probed_decode_step(
    config: ModelConfig,
    params: Params,
    cache: Cache,
    token_ids: jax.Array,
    active: jax.Array | None,
    probe: Probe | None,
    *,
    donate: bool = False,
) -> tuple[jax.Array, Cache, Recorded]:
    """As `decode_step`. The probe records this token, [batch, 1, ...], whichever positions it names."""
    probe = probe and at_positions(probe, cache.lengths[:, None])
    valid = jnp.ones(token_ids.shape, bool) if active is None else active
    positions = jnp.broadcast_to(cache.next_positions[:, None], (3, cache.batch, 1))
    embeddings = decoder.embed(config.decoder, params["decoder"], token_ids[:, None])
    result = decoder.forward(
        config.decoder, params["decoder"], embeddings, positions, valid[:, None], cache, probe=probe, donate=donate
    )
    assert result.cache is not None
    return decoder.head(config.decoder, params["decoder"], result.hidden[:, 0]), result.cache, result.recorded


def run_decode_step(
    config: ModelConfig, params: Params, cache: Cache, token_ids: jax.Array, *, donate: bool
) -> tuple[jax.Array, Cache]:
    """`decode_step` as one program, unless the host has to step in for offloaded experts."""
    if offloaded_experts(params["decoder"]):
        return decode_step(config, params, cache, token_ids, donate=donate)
    return (_donating_decode_step if donate else _jitted_decode_step)(config, params, cache, token_ids)


_jitted_decode_step = jax.jit(decode_step, static_argnums=0)
_donating_decode_step = jax.jit(decode_step, static_argnums=0, donate_argnames="cache")


def forward(config: ModelConfig, params: Params, inputs: Inputs, probe: Probe | None = None) -> decoder.Forward:
    """One pass without a cache. Its results are padded to a bucket of lengths."""
    whole = length_bucket(inputs.token_ids.shape[1])
    embeddings, additions, valid, positions, in_tower = next(_chunks(config, params, inputs, whole, probe or {}))
    result = decoder.forward(
        config.decoder, params["decoder"], embeddings, positions, valid, additions=additions, probe=probe
    )
    return result._replace(recorded=in_tower | result.recorded)


def logits(config: ModelConfig, params: Params, inputs: Inputs, columns: Any = None) -> jax.Array:
    """[batch, length, vocab], or only at `columns` [n] or [batch, n], which count from the end if negative."""
    batch, length = inputs.token_ids.shape
    hidden = forward(config, params, inputs).hidden
    if columns is not None:
        return decoder.head(config.decoder, params["decoder"], hidden[np.arange(batch)[:, None], columns % length])
    return decoder.head(config.decoder, params["decoder"], hidden)[:, :length]


def _chunks(
    config: ModelConfig, params: Params, inputs: Inputs, chunk: int, probe: Probe, held: Any = 0
) -> Iterator[tuple[jax.Array, list[jax.Array], Any, Any, Recorded]]:
    """For each run of columns: embeddings with the pictures in place, deepstack additions, mask and positions.

    Last comes what the probe recorded in the tower. `held` [batch] counts the tokens before the inputs.
    """
    (batch, length), probe = inputs.token_ids.shape, tower_part(probe)
    features: dict[int, jax.Array] = {}
    for start in range(0, length, chunk):
        size = min(length_bucket(length - start), chunk)
        token_ids, valid, positions = inputs.columns(start, size)
        streams = [decoder.embed(config.decoder, params["decoder"], token_ids)]
        recorded: Recorded = {}
        for index, (patches, row, first, count) in enumerate(inputs.pictures):
            if not is_traced(first, count) and not start - count < first < start + size:
                features.pop(index, None)
                continue
            if index not in features and probe:
                starts = held + jnp.sum(inputs.valid & (jnp.arange(length) < first), axis=1)
                counts = jnp.where(jnp.arange(batch) == row, count, 0)
                features[index], seen = encode_probed(config.vision, params["tower"], patches, probe, starts, counts)
                recorded = joined(recorded, seen)
            elif index not in features:
                features[index] = encode(config.vision, params["tower"], patches)
            streams = decoder.with_features(streams, features[index], row, first - start, count)
        yield streams[0], streams[1:], valid, positions, recorded


@jax.jit
def _last_real(hidden: jax.Array, valid: jax.Array, earlier: jax.Array | None) -> jax.Array:
    column = jnp.max(jnp.where(valid, jnp.arange(valid.shape[1]), 0), axis=1)
    last = hidden[jnp.arange(len(hidden)), column]
    return last if earlier is None else jnp.where(valid.any(axis=1, keepdims=True), last, earlier)


_origins = jax.jit(jnp.add)
_shifted = jax.jit(lambda positions, origins: positions + origins[:, None])
_offsets = jax.jit(lambda origins, advance, lengths: origins + advance - lengths)
