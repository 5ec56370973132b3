"""Gated DeltaNet: linear attention whose state has a fixed size."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from zoo.configs.decoder import DeltaNetConfig, NormConfig
from zoo.layers.attend import weighted_values
from zoo.layers.kernels import delta_inputs, delta_step
from zoo.layers.kernels.dispatch import in_place_of
from zoo.layers.kernels.threads.kernel import FEW_TOKENS
from zoo.layers.linear import Linear, split_segments
from zoo.layers.mixers.attention import ATTENTION_VALUES
from zoo.layers.mixers.delta_rule import delta_rule
from zoo.layers.mixers.mixer import Mixer
from zoo.layers.mixers.short_conv import ShortConv, convolved, next_tail
from zoo.layers.norms import RmsNorm, l2_normalize
from zoo.layers.rounding import rounded
from zoo.layers.span import Span
from zoo.layers.taps import NO_TAP, Tap
from zoo.layers.weights import weight

DELTA_RULE_VALUES = {
    "log_decay": "the logarithm of the share of the state that the token keeps",
    "beta": "how strongly the token writes to the state",
    "state": "the recurrent state after the token",
    **ATTENTION_VALUES,
}
# Nothing is left of a state after it. Unlike -inf, it can be subtracted from itself.
_FORGETTING = -1e4


class RecurrentState(NamedTuple):
    """`conv_tail` [batch, kernel - 1, channels]; `memory` [batch, heads, key dim, value dim], float32."""

    conv_tail: jax.Array
    memory: jax.Array


def _log_rates(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jnp.log(jax.random.uniform(key, shape, minval=1, maxval=16))


def _step_biases(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Steps of 0.001 to 0.1 after softplus, so that heads remember over many time scales."""
    return jnp.log(jnp.expm1(10 ** jax.random.uniform(key, shape, minval=-3, maxval=-1)))


class GatedDeltaNet(Mixer, config=DeltaNetConfig, kind="delta_net"):
    named_values, packs = DELTA_RULE_VALUES, True

    def __init__(self, config: DeltaNetConfig, width: int, norm: NormConfig) -> None:
        self.config = config
        heads, inner = config.value_heads, config.value_heads * config.value_dim
        segments = {"qkv": config.conv_channels, "gate": inner, "beta": heads, "step": heads}
        self.segments = tuple(segments.values())
        self.inputs = Linear(width, segments, ("heads", "embed"))
        self.conv = ShortConv(config.conv_channels, config.conv_kernel)
        self.log_rate = weight((heads,), ("heads",), _log_rates, precise=True)
        self.step_bias = weight((heads,), ("heads",), _step_biases, precise=True)
        # This gain is plain even in models whose other norms are zero-centred.
        self.norm = RmsNorm(config.value_dim, NormConfig(norm.eps))
        self.out = Linear(inner, width, ("embed", "heads"))

    @staticmethod
    def empty_state(config: DeltaNetConfig, batch: int, capacity: int, dtype: DTypeLike) -> RecurrentState:
        return RecurrentState(
            jnp.zeros((batch, config.conv_kernel - 1, config.conv_channels), dtype),
            jnp.zeros((batch, config.value_heads, config.key_dim, config.value_dim), jnp.float32),
        )

    @staticmethod
    def head_axes(config: DeltaNetConfig) -> tuple[int, Any]:
        return config.key_heads, RecurrentState(None, 1)  # type: ignore[arg-type]

    def __call__(
        self, x: jax.Array, span: Span | None = None, state: RecurrentState | None = None, tap: Tap = NO_TAP
    ) -> tuple[jax.Array, RecurrentState]:
        span = span or Span.of(x)
        if state is None:
            state = self.empty_state(self.config, len(x), x.shape[1], x.dtype)
        projected = self.inputs(x)
        unwatched_step = x.shape[1] <= FEW_TOKENS and not tap.watches(*DELTA_RULE_VALUES.keys() - {"head_outputs"})
        if unwatched_step and span.firsts is None and self._suits_kernel(projected, state):
            gated, state = in_place_of(GatedDeltaNet._mix, GatedDeltaNet._step)(self, projected, span, state)
        else:
            gated, state = self._mix(projected, span, state, tap)
        heads = tap("head_outputs", gated.reshape(*x.shape[:2], self.config.value_heads, -1))
        return self.out(heads.reshape(gated.shape)), state

    def _suits_kernel(self, projected: jax.Array, state: RecurrentState) -> bool:
        plain_norm = type(self.norm) is RmsNorm and not self.norm.config.zero_centered
        return _is_usual(self.conv) and plain_norm and delta_step.supports(self.config, projected, state)

    def _step(self, projected: jax.Array, span: Span, state: RecurrentState) -> tuple[jax.Array, RecurrentState]:
        weights = (one[...] for one in (self.conv.weight, self.log_rate, self.step_bias, self.norm.weight))
        eps = self.norm.config.eps
        return delta_step.step(self.config, eps, delta_step.Weights(*weights), projected, span.counts, state)

    def _mix(
        self, projected: jax.Array, span: Span, state: RecurrentState, tap: Tap = NO_TAP
    ) -> tuple[jax.Array, RecurrentState]:
        """Everything between the two projections."""
        (batch, length, _), dtype = projected.shape, projected.dtype
        qkv, gates, beta, step = split_segments(projected, self.segments)
        log_decay = -jnp.exp(self.log_rate[...]) * jax.nn.softplus(step.astype(jnp.float32) + self.step_bias[...])
        heads = convolved_heads(self.config, self.conv, projected, state.conv_tail, span.firsts)
        mixed, memory = recalled(heads, log_decay, beta, state.memory, span, tap)
        gated = self.norm(mixed).reshape(batch, length, -1) * rounded(jax.nn.silu(gates.astype(jnp.float32)))
        conv_tail = next_tail(qkv, state.conv_tail, span.counts)
        return rounded(gated.astype(dtype)), RecurrentState(conv_tail, rounded(memory))


def recalled(
    heads: Sequence[jax.Array], log_decay: jax.Array, beta: jax.Array, memory: jax.Array, span: Span, tap: Tap
) -> tuple[jax.Array, jax.Array]:
    """The delta rule over the real tokens, from `convolved_heads` and from beta before its sigmoid."""
    dtype, (batch, length, count, _) = heads[2].dtype, heads[2].shape
    named = zip(("queries", "keys", "values"), heads, strict=True)
    queries, keys, values = (tap(name, x.astype(dtype)) if tap.watches(name) else x for name, x in named)
    valid, each_decay = span.valid(length), range(2, log_decay.ndim)
    log_decay = jnp.where(jnp.expand_dims(valid, each_decay), tap("log_decay", log_decay), 0)
    if span.firsts is not None:
        begins = valid & (span.firsts == jnp.arange(length))
        log_decay = jnp.where(jnp.expand_dims(begins, each_decay), _FORGETTING, log_decay)
    beta = jnp.where(valid[..., None], tap("beta", rounded(jax.nn.sigmoid(beta.astype(jnp.float32)))), 0)
    mixed, last = tap.recurrence("state", delta_rule)(queries, keys, values, log_decay, beta, memory)
    if tap.watches("attention"):
        # The outputs are linear in the values, so values that mark their own positions give the weights.
        marks = jnp.broadcast_to(jnp.eye(length, dtype=jnp.float32)[:, None], (batch, length, count, length))
        blank = jnp.zeros((*memory.shape[:-1], length), jnp.float32)
        mixed = weighted_values(tap("attention", delta_rule(queries, keys, marks, log_decay, beta, blank)[0]), values)
    return mixed, last


def convolved_heads(
    config: DeltaNetConfig, conv: Any, projected: jax.Array, tail: jax.Array, firsts: jax.Array | None
) -> tuple[jax.Array, ...]:
    """Queries, keys and values [batch, length, heads, dim], from the leading channels of `projected`.

    A single step keeps the first two in float32.
    """
    length, dtype = projected.shape[1], projected.dtype
    key_width, key_type = config.key_heads * config.key_dim, jnp.float32 if length == 1 else dtype

    def plain(conv: Any, projected: jax.Array, tail: jax.Array) -> tuple[jax.Array, ...]:
        mixed = convolved(conv, projected[..., : config.conv_channels], tail, firsts)
        queries, keys, values = jnp.split(mixed, [key_width, 2 * key_width], axis=-1)
        queries, keys = (
            l2_normalize(part.reshape(*projected.shape[:2], config.key_heads, -1)) for part in (queries, keys)
        )
        values = values.reshape(*projected.shape[:2], config.value_heads, -1)
        return (queries * config.key_dim**-0.5).astype(key_type), keys.astype(key_type), values.astype(dtype)

    def in_one_pass(conv: Any, projected: jax.Array, tail: jax.Array) -> tuple[jax.Array, ...]:
        return delta_inputs.heads(config, conv.weight[...], projected, tail)

    fast = length > 1 and firsts is None and _is_usual(conv) and delta_step.supports(config, projected, tail)
    return (in_place_of(plain, in_one_pass) if fast else plain)(conv, projected, tail)


def _is_usual(conv: Any) -> bool:
    """A kernel reads the weight, and so would pass over a module in its place."""
    return type(conv) is ShortConv and conv.silu and conv.bias is None
