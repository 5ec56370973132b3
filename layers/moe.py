"""The routed feed-forward layer."""

import jax
import jax.numpy as jnp
from flax import nnx

from zoo.configs.decoder import MoeConfig
from zoo.layers.experts import Experts
from zoo.layers.linear import Linear
from zoo.layers.mlp import GatedMlp
from zoo.layers.rounding import rounded
from zoo.layers.router import Router, Routing


class MixtureOfExperts(nnx.Module):
    def __init__(self, config: MoeConfig, width: int) -> None:
        self.router = Router(config, width)
        self.experts = Experts(config, width)
        self.shared = GatedMlp(config.shared, width) if config.shared else None
        self.shared_gate = Linear(width, 1, (None, "embed")) if config.shared and config.shared_gated else None

    def __call__(self, x: jax.Array, routing: Routing | None = None) -> jax.Array:
        """[..., width] -> the same. A given `routing` takes the place of the router's."""
        return self.complete(x, self.experts(x, self.router(x) if routing is None else routing))

    def complete(self, x: jax.Array, total: jax.Array) -> jax.Array:
        """The layer's output, given the sum of the routed experts."""
        if self.shared is not None:
            gate = 1 if self.shared_gate is None else jax.nn.sigmoid(self.shared_gate(x, jnp.float32))
            total += gate * self.shared(x)
        return rounded(total.astype(x.dtype))
