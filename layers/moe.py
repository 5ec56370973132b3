"""The routed feed-forward layer."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from zoo.configs.decoder import MoeConfig
from zoo.layers.experts import Experts, weighted_sum
from zoo.layers.kernels import thin_experts
from zoo.layers.kernels.dispatch import in_place_of
from zoo.layers.linear import Linear, in_float32
from zoo.layers.mlp import GatedMlp, fed_through
from zoo.layers.norms import RmsNorm, through
from zoo.layers.rounding import rounded
from zoo.layers.router import Router, Routing
from zoo.layers.taps import NO_TAP, Tap
from zoo.layers.weights import Layer

_OWN_NORMS = ("router", "experts", "experts_output", "shared", "shared_output")


class MixtureOfExperts(Layer):
    def __init__(self, config: MoeConfig, width: int) -> None:
        self.config = config
        self.router = Router(config, width)
        self.experts = Experts(config, width)
        self.shared = GatedMlp(config.shared, width) if config.shared else None
        self.shared_gate = Linear(width, 1, (None, "embed")) if config.shared and config.shared_gated else None
        norm = config.own_norms
        self.norms = nnx.Dict({name: RmsNorm(width, norm) for name in _OWN_NORMS}) if norm else None

    def __call__(self, x: jax.Array, routing: Routing | None = None, tap: Tap = NO_TAP) -> jax.Array:
        """[..., width] -> the same. A given `routing` takes the place of the router's."""
        routing = Routing(*self.router(self.router_input(x))) if routing is None else routing
        if tap.watches("expert_neurons") and type(self.experts) is Experts:
            return self.complete(x, self.experts.watched(self.experts_input(x), routing, tap), tap)
        if not tap.watches("neurons") and self._fits_one_kernel(x, routing):
            return in_place_of(MixtureOfExperts._in_turn, MixtureOfExperts._side_by_side)(self, x, routing)
        return self._in_turn(x, routing, tap)

    def router_input(self, x: jax.Array) -> jax.Array:
        return x if self.norms is None else self._normed("router", x) * x.shape[-1] ** -0.5

    def experts_input(self, x: jax.Array) -> jax.Array:
        return self._normed("experts", x)

    def complete(self, x: jax.Array, total: jax.Array, tap: Tap = NO_TAP) -> jax.Array:
        """The layer's output, given the sum of the routed experts."""
        total = self._normed("experts_output", total)
        if self.shared is not None:
            gate = 1 if self.shared_gate is None else jax.nn.sigmoid(in_float32(self.shared_gate, x))
            total += gate * self._normed("shared_output", fed_through(self.shared, tap, self._normed("shared", x)))
        return rounded(total.astype(x.dtype))

    def _normed(self, name: str, x: jax.Array) -> jax.Array:
        return x if self.norms is None else through(self.norms[name], jnp.asarray(x))

    def _in_turn(self, x: jax.Array, routing: Routing, tap: Tap = NO_TAP) -> jax.Array:
        return self.complete(x, self.experts(self.experts_input(x), routing), tap)

    def _fits_one_kernel(self, x: jax.Array, routing: Routing) -> bool:
        """The kernel reads the weights, and so would pass over a bias, or a module in the place of one of ours."""
        if self.norms is not None or type(self.shared) is not GatedMlp or type(self.experts) is not Experts:
            return False
        projections = self.shared.gate_up, self.shared.down, self.shared_gate or self.shared.down
        if not all(type(projection) is Linear and projection.bias is None for projection in projections):
            return False
        bank, shared, gate = self._matrices()
        matrices = bank.gate_up, bank.down, shared.gate_up, shared.down, *([] if gate is None else [gate])
        return thin_experts.supports_shared(x, routing.ids.size, *matrices)

    def _side_by_side(self, x: jax.Array, routing: Routing) -> jax.Array:
        """The shared expert joins the routed ones' launches."""
        ids, weights = (part.reshape(-1, part.shape[-1]) for part in routing)
        chosen, shared, *gate = thin_experts.run(x.reshape(len(ids), -1), ids, *self._matrices())
        total = weighted_sum(chosen, weights, ids < self.experts.down.shape[0])
        return (total + (jax.nn.sigmoid(gate[0]) if gate else 1) * shared).astype(x.dtype).reshape(x.shape)

    def _matrices(self) -> tuple[thin_experts.Swiglu, thin_experts.Swiglu, Any]:
        assert self.shared is not None
        return (
            thin_experts.Swiglu(self.experts.gate_up[...], self.experts.down[...], self.experts.gating),
            thin_experts.Swiglu(
                self.shared.gate_up.weight[...], self.shared.down.weight[...], self.shared.config.gating
            ),
            None if self.shared_gate is None else self.shared_gate.weight[...],
        )
