"""Causal grouped-query attention, with optional output gate, q/k norm, biases and sliding window."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from zoo.configs.decoder import AttentionConfig, NormConfig
from zoo.configs.rope import RopeConfig
from zoo.layers.attend import attend, score_bytes
from zoo.layers.linear import Linear, split_segments
from zoo.layers.mixers.mixer import Mixer
from zoo.layers.norms import RmsNorm
from zoo.layers.rounding import rounded
from zoo.layers.span import Span
from zoo.layers.taps import NO_TAP, Tap

HEAD_OUTPUTS = {"head_outputs": "each head's result, before the output projection"}


class KeyValues(NamedTuple):
    """Both [batch, capacity, kv heads, head dim]. Slots past a row's length are never read.

    With a window there are no more slots than that, and token i lies in slot i % window.
    """

    keys: jax.Array
    values: jax.Array


class Attention(Mixer, config=AttentionConfig, kind="attention"):
    named_values = HEAD_OUTPUTS

    def __init__(self, config: AttentionConfig, width: int, norm: NormConfig) -> None:
        self.config = config
        inner, kv_inner = config.heads * config.head_dim, config.kv_heads * config.head_dim
        segments = {"query": inner * (2 if config.gated else 1), "key": kv_inner, "value": kv_inner}
        self.segments = tuple(segments.values())
        self.qkv = Linear(width, segments, ("heads", "embed"), bias=config.qkv_bias)
        self.query_norm = RmsNorm(config.head_dim, norm) if config.qk_norm else None
        self.key_norm = RmsNorm(config.head_dim, norm) if config.qk_norm else None
        self.out = Linear(inner, width, ("embed", "heads"), bias=config.out_bias)

    @staticmethod
    def empty_state(config: AttentionConfig, batch: int, capacity: int, dtype: DTypeLike) -> KeyValues:
        shape = (batch, min(capacity, config.window or capacity), config.kv_heads, config.head_dim)
        return KeyValues(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))

    @staticmethod
    def head_axes(config: AttentionConfig) -> tuple[int, Any]:
        return config.kv_heads, KeyValues(2, 2)  # type: ignore[arg-type]

    @staticmethod
    def work_bytes(config: AttentionConfig, tokens: int, capacity: int, dtype: DTypeLike) -> int:
        return score_bytes(tokens * config.heads, capacity)

    def __call__(
        self, x: jax.Array, span: Span | None = None, state: KeyValues | None = None, tap: Tap = NO_TAP
    ) -> tuple[jax.Array, KeyValues | None]:
        config = self.config
        span = span or Span.of(x, RopeConfig(config.head_dim // 2 * 2))
        batch, length, _ = x.shape
        queries, keys, values = split_segments(self.qkv(x), self.segments)
        # A gated head holds its query channels and then its gate channels.
        queries, gates = jnp.split(queries.reshape(batch, length, config.heads, -1), [config.head_dim], axis=-1)
        keys, values = (part.reshape(batch, length, config.kv_heads, -1) for part in (keys, values))
        if self.query_norm is not None and self.key_norm is not None:
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        queries, keys = rounded(span.rotation.apply(queries)), rounded(span.rotation.apply(keys))
        starts, ends = span.starts, span.starts + span.counts
        if state is not None and state.keys.shape[1] == config.window:
            (keys, values), state, starts, ends = _through_window(state, KeyValues(keys, values), span)
        elif state is not None:
            keys, values = state = KeyValues(span.append(state.keys, keys), span.append(state.values, values))
        mixed = attend(queries, keys, values, ends, starts, window=config.window, scale=config.scale)
        if config.gated:
            mixed = (rounded(mixed) * rounded(jax.nn.sigmoid(gates.astype(jnp.float32)))).astype(x.dtype)
        return self.out(tap("head_outputs", rounded(mixed)).reshape(batch, length, -1)), state


def _through_window(held: KeyValues, fresh: KeyValues, span: Span) -> tuple[KeyValues, KeyValues, jax.Array, jax.Array]:
    """What the queries attend to, the new state, and where among the former each row's queries start and end."""
    (batch, length), window = fresh.keys.shape[:2], held.keys.shape[1]
    rows, columns = jnp.arange(batch)[:, None], jnp.arange(length)
    stays = span.valid(length) & (columns >= span.counts[:, None] - window)
    slots = jnp.where(stays, (span.starts[:, None] + columns) % window, window)
    state = jax.tree.map(lambda old, new: old.at[rows, slots].set(new.astype(old.dtype), mode="drop"), held, fresh)
    if length == 1:
        # One query sees the whole window, and the order of its keys makes no difference.
        ends = jnp.minimum(span.starts + span.counts, window)
        return state, state, ends - span.counts, ends
    kept = jnp.minimum(span.starts, window)
    oldest_first = ((span.starts - kept)[:, None] + jnp.arange(window + length)) % window
    seen = jax.tree.map(lambda old, new: span._replace(starts=kept).append(old[rows, oldest_first], new), held, fresh)
    return seen, state, kept, kept + span.counts
