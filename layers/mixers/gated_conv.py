"""LFM2's mixer: a short convolution between two gates."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from zoo.configs.decoder import GatedConvConfig, NormConfig
from zoo.layers.linear import Linear
from zoo.layers.mixers.mixer import Mixer
from zoo.layers.mixers.short_conv import ShortConv, convolved, next_tail
from zoo.layers.rounding import rounded
from zoo.layers.span import Span
from zoo.layers.taps import NO_TAP, Tap


class GatedConv(Mixer, config=GatedConvConfig, kind="gated_conv"):
    """Its state is the convolution's last inputs, [batch, kernel - 1, channels]."""

    named_values: ClassVar = {"conv_output": "the convolution's result, before the output gate"}
    packs = True

    def __init__(self, config: GatedConvConfig, width: int, norm: NormConfig) -> None:
        self.config = config
        self.inputs = Linear(width, 3 * config.channels, ("heads", "embed"), bias=config.bias)
        self.conv = ShortConv(config.channels, config.kernel, bias=config.bias, silu=False)
        self.out = Linear(config.channels, width, ("embed", "heads"), bias=config.bias)

    @staticmethod
    def empty_state(config: GatedConvConfig, batch: int, capacity: int, dtype: DTypeLike) -> jax.Array:
        return jnp.zeros((batch, config.kernel - 1, config.channels), dtype)

    def __call__(
        self, x: jax.Array, span: Span | None = None, state: jax.Array | None = None, tap: Tap = NO_TAP
    ) -> tuple[jax.Array, jax.Array]:
        span = span or Span.of(x)
        tail = self.empty_state(self.config, len(x), x.shape[1], x.dtype) if state is None else state
        input_gate, output_gate, values = jnp.split(self.inputs(x), 3, axis=-1)
        gated = rounded(input_gate * values)
        mixed = tap("conv_output", convolved(self.conv, gated, tail, span.firsts).astype(x.dtype))
        return self.out(rounded(output_gate * mixed)), next_tail(gated, tail, span.counts)
