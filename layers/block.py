"""One decoder layer: a mixer and a feed-forward, each behind a norm and inside a residual connection."""

from typing import Any

import jax
from flax import nnx

from zoo.configs.decoder import (
    AttentionConfig,
    BlockConfig,
    DeltaNetConfig,
    KdaConfig,
    LatentAttentionConfig,
    MlpConfig,
    MoeConfig,
    NormConfig,
)
from zoo.layers.attention import Attention, KeyValues
from zoo.layers.delta_net import GatedDeltaNet, RecurrentState
from zoo.layers.kda import Kda
from zoo.layers.latent_attention import LatentAttention, Latents
from zoo.layers.mlp import GatedMlp
from zoo.layers.moe import MixtureOfExperts
from zoo.layers.norms import RmsNorm
from zoo.layers.rounding import rounded
from zoo.layers.router import Routing
from zoo.layers.span import Span
from zoo.layers.taps import NO_TAP, Tap

LayerState = KeyValues | Latents | RecurrentState

MIXERS: dict[type, Any] = {
    AttentionConfig: Attention,
    LatentAttentionConfig: LatentAttention,
    DeltaNetConfig: GatedDeltaNet,
    KdaConfig: Kda,
}
FEED_FORWARDS: dict[type, Any] = {MlpConfig: GatedMlp, MoeConfig: MixtureOfExperts}


class Block(nnx.Module):
    def __init__(self, config: BlockConfig, width: int, norm: NormConfig) -> None:
        self.mixer_norm = RmsNorm(width, norm)
        self.mixer = MIXERS[type(config.mixer)](config.mixer, width, norm)
        self.feed_forward_norm = RmsNorm(width, norm)
        self.feed_forward = FEED_FORWARDS[type(config.feed_forward)](config.feed_forward, width)

    def __call__(
        self, x: jax.Array, span: Span, state: LayerState | None, tap: Tap = NO_TAP
    ) -> tuple[jax.Array, LayerState | None, Routing | None]:
        """[batch, length, width] -> the same, the new state, and the routing if the layer has experts."""
        x, state = self.mix(x, span, state, tap)
        routing = self.route(x, tap)
        return self.feed(x, routing, tap), state, routing

    def mix(
        self, x: jax.Array, span: Span, state: LayerState | None, tap: Tap = NO_TAP
    ) -> tuple[jax.Array, LayerState | None]:
        mixed, new_state = self.mixer(self.mixer_norm(x), span, state, tap)
        return rounded(x + tap("mixer_output", mixed)), None if state is None else new_state

    def route(self, x: jax.Array, tap: Tap = NO_TAP) -> Routing | None:
        if not isinstance(self.feed_forward, MixtureOfExperts):
            return None
        return self.feed_forward.router(self.feed_forward_norm(x), tap)

    def feed(self, x: jax.Array, routing: Routing | None, tap: Tap = NO_TAP) -> jax.Array:
        normed = self.feed_forward_norm(x)
        fed = self.feed_forward(normed) if routing is None else self.feed_forward(normed, routing)
        return rounded(x + tap("feed_forward_output", fed))

    def complete(self, x: jax.Array, routed: jax.Array, tap: Tap = NO_TAP) -> jax.Array:
        """As `feed`, given the sum of routed experts that ran elsewhere."""
        return rounded(x + tap("feed_forward_output", self.feed_forward.complete(self.feed_forward_norm(x), routed)))
