"""One decoder layer: a mixer and a feed-forward, each behind a norm and inside a residual connection."""

import jax
import jax.numpy as jnp

from zoo.configs.decoder import BlockConfig, MoeConfig, NormConfig
from zoo.errors import InputError
from zoo.layers.layer_inputs import InputGate
from zoo.layers.mixers.mixer import MIXERS, Lending, State, mixer_class
from zoo.layers.mlp import GatedMlp, fed_through
from zoo.layers.moe import MixtureOfExperts
from zoo.layers.norms import RmsNorm, through
from zoo.layers.rounding import rounded
from zoo.layers.router import Router, Routing
from zoo.layers.span import Span
from zoo.layers.taps import NO_TAP, Tap
from zoo.layers.weights import Layer, ones, weight

__all__ = ["MIXERS", "Block"]


class Block(Layer):
    def __init__(self, config: BlockConfig, width: int, norm: NormConfig) -> None:
        self.config, feed = config, config.feed_forward
        self.mixer_norm = RmsNorm(width, norm)
        self.mixer = mixer_class(config.mixer)(config.mixer, width, norm)
        self.feed_forward_norm = None if getattr(feed, "own_norms", None) else RmsNorm(width, norm)
        self.feed_forward = MixtureOfExperts(feed, width) if isinstance(feed, MoeConfig) else GatedMlp(feed, width)
        self.mixer_output_norm = RmsNorm(width, norm) if config.output_norms else None
        self.feed_forward_output_norm = RmsNorm(width, norm) if config.output_norms else None
        self.input_gate = InputGate(width, config.input_width, norm) if config.input_width else None
        self.scale = weight((1,), (None,), ones, precise=True) if config.learnt_scale else None

    def __call__(
        self, x: jax.Array, span: Span | None = None, state: State | None = None, tap: Tap = NO_TAP
    ) -> tuple[jax.Array, State | None, Routing | None]:
        """[batch, length, width] -> the same, the new state, and the routing if the layer has experts."""
        x, normed, state = self.mix(x, span, state, tap)
        with jax.named_scope("feed_forward"):
            routing = self.route(normed, tap)
            fed = fed_through(self.feed_forward, tap, normed, *([] if routing is None else [routing]))
        return self._finish(x, fed, span, tap), state, routing

    @jax.named_scope("mixer")
    def mix(
        self, x: jax.Array, span: Span | None, state: State | None, tap: Tap = NO_TAP
    ) -> tuple[jax.Array, jax.Array, State | None]:
        """The residual stream after the mixer, the feed-forward's input, and the new state."""
        mixed, new_state = self.mixer(self.mixer_norm(x).astype(x.dtype), span, state, tap)
        mixed = tap("mixer_output", self._branch(through(self.mixer_output_norm, mixed), x))
        norm = self.feed_forward_norm
        x, normed = norm.of_sum(x, mixed) if type(norm) is RmsNorm else (x + mixed, through(norm, x + mixed))
        return x, normed, None if state is None and not isinstance(new_state, Lending) else new_state

    @jax.named_scope("router")
    def route(self, normed: jax.Array, tap: Tap = NO_TAP) -> Routing | None:
        if not isinstance(self.feed_forward, MixtureOfExperts):
            return None
        router, normed = self.feed_forward.router, self.feed_forward.router_input(normed)
        ids, weights = router(normed, tap) if isinstance(router, Router) else router(normed)
        return Routing(tap("expert_ids", ids), tap("expert_weights", weights))

    def complete(
        self, x: jax.Array, normed: jax.Array, routed: jax.Array, tap: Tap = NO_TAP, span: Span | None = None
    ) -> jax.Array:
        """The layer's output, from what `mix` gave and the sum of routed experts that ran elsewhere."""
        assert isinstance(self.feed_forward, MixtureOfExperts)
        return self._finish(x, self.feed_forward.complete(normed, routed, tap), span, tap)

    def _finish(self, x: jax.Array, fed: jax.Array, span: Span | None, tap: Tap) -> jax.Array:
        x = rounded(x + tap("feed_forward_output", self._branch(through(self.feed_forward_output_norm, fed), x)))
        if self.input_gate is not None:
            if span is None or span.own_input is None:
                raise InputError("this layer takes an input of its own, in span.own_input")
            x = rounded(x + self.input_gate(x, span.own_input))
        return x if self.scale is None else rounded((x * self.scale[...]).astype(x.dtype))

    def _branch(self, y: jax.Array, stream: jax.Array) -> jax.Array:
        scale = self.config.branch_scale
        return (
            y.astype(stream.dtype) if scale is None else rounded((y.astype(jnp.float32) * scale).astype(stream.dtype))
        )
