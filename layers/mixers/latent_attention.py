"""Gated latent attention. Every head's keys and values are projections of one latent, which is all that is cached."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from zoo.configs.decoder import LatentAttentionConfig, NormConfig
from zoo.configs.rope import RopeConfig
from zoo.layers.adapted import as_array
from zoo.layers.attend import attend, pattern_of, score_bytes, weighted_values
from zoo.layers.kernels import causal_attention, cudnn_attention
from zoo.layers.linear import Linear, contract, split_segments
from zoo.layers.mixers.attention import ATTENTION_VALUES
from zoo.layers.mixers.mixer import Mixer
from zoo.layers.norms import RmsNorm
from zoo.layers.rounding import rounded
from zoo.layers.span import Span
from zoo.layers.taps import NO_TAP, Tap

# Expanding a key costs as much as about a hundred queries save by meeting it expanded.
_MOST_ABSORBED_QUERIES = 64


class Latents(NamedTuple):
    """[batch, capacity, latent dim + rope dim]: the normed latent, then the turned key that all heads share.

    They lie side by side because decoding uses the two as one key.
    """

    entries: jax.Array


class LatentAttention(Mixer, config=LatentAttentionConfig, kind="latent_attention"):
    named_values, packs = ATTENTION_VALUES, True

    def __init__(self, config: LatentAttentionConfig, width: int, norm: NormConfig) -> None:
        self.config = config
        heads, rank = config.heads, config.query_rank
        segments = {"latent": config.latent_dim + config.rope_dim, "gate": heads} | ({"query": rank} if rank else {})
        self.segments = tuple(segments.values())
        self.inputs = Linear(width, segments, (None, "embed"))
        # The norms of latents keep the default epsilon whatever the model's other norms use.
        self.query_norm = RmsNorm(rank, NormConfig()) if rank else None
        self.latent_norm = RmsNorm(config.latent_dim, NormConfig())
        self.query = Linear(rank or width, heads * config.key_dim, ("heads", None if rank else "embed"))
        self.key_value = Linear(config.latent_dim, heads * (config.plain_dim + config.value_dim), ("heads", None))
        self.out = Linear(heads * config.value_dim, width, ("embed", "heads"))

    @staticmethod
    def empty_state(config: LatentAttentionConfig, batch: int, capacity: int, dtype: DTypeLike) -> Latents:
        return Latents(jnp.zeros((batch, capacity, config.latent_dim + config.rope_dim), dtype))

    @staticmethod
    def work_bytes(config: LatentAttentionConfig, tokens: int, capacity: int, dtype: DTypeLike) -> int:
        expanded = capacity * config.heads * (config.key_dim + config.value_dim) * jnp.dtype(dtype).itemsize
        return score_bytes(tokens * config.heads, capacity) + 2 * expanded

    def __call__(
        self, x: jax.Array, span: Span | None = None, state: Latents | None = None, tap: Tap = NO_TAP
    ) -> tuple[jax.Array, Latents | None]:
        config = self.config
        span = span or Span.of(x, RopeConfig(config.rope_dim))
        batch, length, _ = x.shape
        entries, gates, *query_latent = split_segments(self.inputs(x), self.segments)
        queries = self.query(x if self.query_norm is None else self.query_norm(*query_latent))
        plain, turned = jnp.split(queries.reshape(batch, length, config.heads, -1), [config.plain_dim], axis=-1)
        turned = rounded(span.rotation.apply_to_neighbours(turned))
        if tap.watches("queries"):
            queries = tap("queries", jnp.concatenate([plain, turned], axis=-1))
            plain, turned = jnp.split(queries, [config.plain_dim], axis=-1)
        latents, shared_keys = jnp.split(entries, [config.latent_dim], axis=-1)
        shared_keys = rounded(span.rotation.apply_to_neighbours(shared_keys[:, :, None])[:, :, 0])
        entries = jnp.concatenate([self.latent_norm(latents), shared_keys], axis=-1)
        if state is not None:
            state = Latents(span.append(state.entries, entries))
            entries = state.entries.astype(x.dtype)
        is_matrix = type(self.key_value) is Linear and self.key_value.bias is None
        absorbs = is_matrix and length <= _MOST_ABSORBED_QUERIES and not tap.watches("attention")
        mix = self.absorbed if absorbs else functools.partial(self.expanded, tap=tap)
        gated = mix(plain, turned, entries, span) * jax.nn.sigmoid(gates.astype(jnp.float32))[..., None]
        return self.out(tap("head_outputs", rounded(gated.astype(x.dtype))).reshape(batch, length, -1)), state

    def absorbed(self, plain: jax.Array, turned: jax.Array, entries: jax.Array, span: Span) -> jax.Array:
        """Query parts [batch, length, heads, dim] and `Latents.entries` -> [batch, length, heads, value dim].

        The key projection moves to the queries and the value projection to the result, so the cache is read as it is.
        """
        config = self.config
        by_head = as_array(self.key_value.weight[...]).reshape(config.heads, -1, config.latent_dim)
        to_keys, to_values = jnp.split(by_head, [config.plain_dim], axis=1)
        queries = jnp.concatenate([contract("bqhd,hdl->bqhl", plain, to_keys), turned], axis=-1)
        # Whole entries serve as values too: cutting the result is free, where cutting the cache would copy it.
        mixed = self._attend(queries, entries[:, :, None], entries[:, :, None], span)
        return contract("bqhl,hdl->bqhd", mixed[..., : config.latent_dim], to_values)

    def expanded(
        self, plain: jax.Array, turned: jax.Array, entries: jax.Array, span: Span, tap: Tap = NO_TAP
    ) -> jax.Array:
        """As `absorbed`, through each head's own keys and values."""
        config = self.config
        by_head = (*entries.shape[:2], config.heads)
        latents, shared_keys = jnp.split(entries, [config.latent_dim], axis=-1)
        keys, values = jnp.split(self.key_value(latents).reshape(*by_head, -1), [config.plain_dim], axis=-1)
        shared_keys = jnp.broadcast_to(shared_keys[:, :, None], (*by_head, config.rope_dim))
        queries, keys = jnp.concatenate([plain, turned], axis=-1), jnp.concatenate([keys, shared_keys], axis=-1)
        if tap.watches("attention"):
            return weighted_values(tap("attention", pattern_of(queries, keys, span.counts, scale=self._scale)), values)
        by_cudnn = cudnn_attention.supports(queries, keys) and not causal_attention.supports(queries, values)
        if by_cudnn and config.value_dim < config.key_dim:
            # It takes only values that are as wide as the keys.
            values = jnp.pad(values, ((0, 0), (0, 0), (0, 0), (0, config.key_dim - config.value_dim)))
        return self._attend(queries, keys, values, span)[..., : config.value_dim]

    def _attend(self, queries: jax.Array, keys: jax.Array, values: jax.Array, span: Span) -> jax.Array:
        ends = span.starts + span.counts
        return attend(queries, keys, values, ends, span.starts, scale=self._scale, firsts=span.firsts)

    @property
    def _scale(self) -> float:
        return self.config.score_gain * self.config.key_dim**-0.5
