"""Causal grouped-query attention, with optional output gate, q/k norm, biases, sliding window and shared keys."""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from zoo.configs.decoder import AttentionConfig, NormConfig
from zoo.configs.rope import RopeConfig
from zoo.layers.attend import attend, pattern_of, score_bytes, weighted_values
from zoo.layers.linear import Linear, split_segments
from zoo.layers.mixers.mixer import Lending, Mixer
from zoo.layers.norms import RmsNorm, through, unit_rms
from zoo.layers.rope import text_rotation
from zoo.layers.rounding import rounded
from zoo.layers.span import Span
from zoo.layers.taps import NO_TAP, Tap

ATTENTION_VALUES = {
    "queries": "each head's query, after any norm and rotation",
    "keys": "each key head's key, likewise",
    "values": "each value head's value",
    "attention": "how much of each position's value each head takes",
    "head_outputs": "each head's result, before the output projection",
}


class KeyValues(NamedTuple):
    """Both [batch, capacity, kv heads, head dim]. Slots past a row's length are never read.

    With a window there are no more slots than that, and token i lies in slot i % window.
    """

    keys: jax.Array
    values: jax.Array


class Seen(NamedTuple):
    """What a pass attends to, and where in that each row's queries start and end."""

    held: KeyValues
    starts: jax.Array
    ends: jax.Array


class Attention(Mixer, config=AttentionConfig, kind="attention"):
    named_values, packs = ATTENTION_VALUES, True

    def __init__(self, config: AttentionConfig, width: int, norm: NormConfig) -> None:
        self.config, self.eps = config, norm.eps
        inner, kv_inner = config.heads * config.head_dim, config.kv_heads * config.head_dim
        segments = {"query": inner * (2 if config.gated else 1), "key": kv_inner, "value": kv_inner}
        segments = dict(itertools.islice(segments.items(), 1 if config.borrows else 3 - config.keys_as_values))
        self.segments = tuple(segments.values())
        self.qkv = Linear(width, segments, ("heads", "embed"), bias=config.qkv_bias)
        self.query_norm = RmsNorm(config.head_dim, norm) if config.qk_norm else None
        self.key_norm = RmsNorm(config.head_dim, norm) if config.qk_norm and not config.borrows else None
        self.out = Linear(inner, width, ("embed", "heads"), bias=config.out_bias)

    @staticmethod
    def empty_state(config: AttentionConfig, batch: int, capacity: int, dtype: DTypeLike) -> Any:
        shape = (batch, min(capacity, config.window or capacity), config.kv_heads, config.head_dim)
        return () if config.borrows else KeyValues(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype))

    @staticmethod
    def head_axes(config: AttentionConfig) -> tuple[int, Any]:
        return config.kv_heads, () if config.borrows else KeyValues(2, 2)  # type: ignore[arg-type]

    @staticmethod
    def work_bytes(config: AttentionConfig, tokens: int, capacity: int, dtype: DTypeLike) -> int:
        return score_bytes(tokens * config.heads, capacity)

    def __call__(
        self, x: jax.Array, span: Span | None = None, state: KeyValues | None = None, tap: Tap = NO_TAP
    ) -> tuple[jax.Array, Any]:
        config = self.config
        span = span or Span.of(x, RopeConfig(config.head_dim // 2 * 2))
        batch, length, _ = x.shape
        queries, *others = split_segments(self.qkv(x), self.segments)
        # A gated head holds its query channels and then its gate channels.
        queries, gates = jnp.split(queries.reshape(batch, length, config.heads, -1), [config.head_dim], axis=-1)
        turned = functools.partial(_turned, config.rope, span)
        if config.borrows:
            seen = span.borrowed
        else:
            keys, values = (part.reshape(batch, length, config.kv_heads, -1) for part in (others[0], others[-1]))
            values = rounded(unit_rms(values, self.eps).astype(x.dtype)) if config.value_norm else values
            fresh = KeyValues(tap("keys", turned(through(self.key_norm, keys))), tap("values", values))
            seen, state = _with_earlier(state, fresh, span, config)
        positions: Any = span.positions
        ahead = positions[1] - positions[0] if config.looks_ahead and length > 1 else None
        queries, (keys, values) = tap("queries", turned(through(self.query_norm, queries))), seen.held
        options: Any = {"window": config.window, "scale": config.scale, "ahead": ahead}
        if tap.watches("attention"):
            mixed = weighted_values(tap("attention", pattern_of(queries, keys, seen.ends, **options)), values)
        else:
            mixed = attend(queries, keys, values, seen.ends, seen.starts, firsts=span.firsts, **options)
        if config.gated:
            mixed = (rounded(mixed) * rounded(jax.nn.sigmoid(gates.astype(jnp.float32)))).astype(x.dtype)
        output = self.out(tap("head_outputs", rounded(mixed)).reshape(batch, length, -1))
        return output, Lending(state, seen) if config.lends else state


def _turned(own: RopeConfig | None, span: Span, x: jax.Array) -> jax.Array:
    if own is None:
        return rounded(span.rotation.apply(x))
    assert span.positions is not None
    rotation = text_rotation(own, span.positions)
    return rounded(rotation.apply_to_neighbours(x) if own.neighbours else rotation.apply(x))


def _with_earlier(
    state: KeyValues | None, fresh: KeyValues, span: Span, config: AttentionConfig
) -> tuple[Seen, KeyValues | None]:
    """And the new state."""
    if state is not None and state.keys.shape[1] == config.window:
        return _through_window(state, fresh, span)
    state = state and jax.tree.map(span.append, state, fresh)
    return Seen(state or fresh, span.starts, span.starts + span.counts), state


def _through_window(held: KeyValues, fresh: KeyValues, span: Span) -> tuple[Seen, KeyValues]:
    (batch, length), window = fresh.keys.shape[:2], held.keys.shape[1]
    rows, columns = jnp.arange(batch)[:, None], jnp.arange(length)
    stays = span.valid(length) & (columns >= span.counts[:, None] - window)
    slots = jnp.where(stays, (span.starts[:, None] + columns) % window, window)
    state = jax.tree.map(lambda old, new: old.at[rows, slots].set(new.astype(old.dtype), mode="drop"), held, fresh)
    if length == 1:
        # One query sees the whole window, and the order of its keys makes no difference.
        ends = jnp.minimum(span.starts + span.counts, window)
        return Seen(state, ends - span.counts, ends), state
    kept = jnp.minimum(span.starts, window)
    oldest_first = ((span.starts - kept)[:, None] + jnp.arange(window + length)) % window
    seen = jax.tree.map(lambda old, new: span._replace(starts=kept).append(old[rows, oldest_first], new), held, fresh)
    return Seen(seen, kept, kept + span.counts), state
