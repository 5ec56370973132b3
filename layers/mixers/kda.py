"""KDA: the gated delta rule with a bounded decay for each key channel."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from zoo.configs.decoder import DeltaNetConfig, KdaConfig, NormConfig
from zoo.layers.linear import Linear, split_segments
from zoo.layers.mixers.delta_net import DELTA_RULE_VALUES, RecurrentState, convolved_heads, recalled
from zoo.layers.mixers.mixer import Mixer
from zoo.layers.mixers.short_conv import ShortConv, next_tail
from zoo.layers.norms import RmsNorm
from zoo.layers.rounding import rounded
from zoo.layers.span import Span
from zoo.layers.taps import NO_TAP, Tap
from zoo.layers.weights import weight, zeros


def _step_biases(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Mostly far below 0, so that channels remember over many time scales."""
    return jax.random.uniform(key, shape, minval=-9, maxval=-1)


class Kda(Mixer, config=KdaConfig, kind="kda"):
    named_values, packs = DELTA_RULE_VALUES, True

    def __init__(self, config: KdaConfig, width: int, norm: NormConfig) -> None:
        self.config = config
        inner = config.heads * config.head_dim
        segments = dict.fromkeys(("query", "key", "value", "step", "gate"), inner) | {"beta": config.heads}
        self.segments = tuple(segments.values())
        self.inputs = Linear(width, segments, ("heads", "embed"))
        self.conv = ShortConv(3 * inner, config.conv_kernel)
        self.log_rate = weight((config.heads,), ("heads",), zeros, precise=True)
        self.step_bias = weight((inner,), ("heads",), _step_biases, precise=True)
        self.norm = RmsNorm(config.head_dim, norm)
        self.out = Linear(inner, width, ("embed", "heads"))

    @staticmethod
    def empty_state(config: KdaConfig, batch: int, capacity: int, dtype: DTypeLike) -> RecurrentState:
        return RecurrentState(
            jnp.zeros((batch, config.conv_kernel - 1, 3 * config.heads * config.head_dim), dtype),
            jnp.zeros((batch, config.heads, config.head_dim, config.head_dim), jnp.float32),
        )

    @staticmethod
    def head_axes(config: KdaConfig) -> tuple[int, Any]:
        return config.heads, RecurrentState(None, 1)  # type: ignore[arg-type]

    def __call__(
        self, x: jax.Array, span: Span | None = None, state: RecurrentState | None = None, tap: Tap = NO_TAP
    ) -> tuple[jax.Array, RecurrentState]:
        config, span = self.config, span or Span.of(x)
        batch, length, _ = x.shape
        by_head = (batch, length, config.heads, config.head_dim)
        if state is None:
            state = self.empty_state(config, batch, length, x.dtype)
        projected = self.inputs(x)
        *qkv, step, gates, beta = split_segments(projected, self.segments)
        conv_tail = next_tail(jnp.concatenate(qkv, axis=-1), state.conv_tail, span.counts)
        as_delta_net = DeltaNetConfig(config.heads, config.heads, config.head_dim, config.head_dim, config.conv_kernel)

        step = (step.astype(jnp.float32) + self.step_bias[...]).reshape(by_head)
        log_decay = config.min_log_decay * jax.nn.sigmoid(jnp.exp(self.log_rate[...])[:, None] * step)
        heads = convolved_heads(as_delta_net, self.conv, projected, state.conv_tail, span.firsts)
        mixed, memory = recalled(heads, log_decay, beta, state.memory, span, tap)
        gated = self.norm(mixed).reshape(gates.shape) * rounded(jax.nn.sigmoid(gates.astype(jnp.float32)))
        outputs = tap("head_outputs", rounded(gated.astype(x.dtype)).reshape(mixed.shape))
        return self.out(outputs.reshape(gated.shape)), RecurrentState(conv_tail, rounded(memory))
