"""Dense feed-forward layers."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from zoo.configs.decoder import MlpConfig
from zoo.configs.vision import Activation
from zoo.layers.linear import Linear
from zoo.layers.rounding import rounded
from zoo.layers.weights import Layer

ACTIVATIONS: dict[Activation, Callable[[jax.Array], jax.Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "silu": jax.nn.silu,
}


def swiglu(gate: jax.Array, up: jax.Array, limit: float | None = None) -> jax.Array:
    """A `limit` applies to the gate after its activation."""
    gate = jax.nn.silu(gate.astype(jnp.float32))
    if limit is not None:
        gate, up = jnp.minimum(gate, limit), jnp.clip(up, -limit, limit)
    return (gate * up).astype(up.dtype)


class GatedMlp(Layer):
    def __init__(self, config: MlpConfig, width: int) -> None:
        self.config = config
        self.gate_up = Linear(width, {"gate": config.width, "up": config.width}, ("mlp", "embed"), bias=config.bias)
        self.down = Linear(config.width, width, ("embed", "mlp"), bias=config.bias)

    def __call__(self, x: jax.Array) -> jax.Array:
        """[..., width] -> the same"""
        gate, up = jnp.split(self.gate_up(x), 2, axis=-1)
        return self.down(rounded(swiglu(gate, up, self.config.limit)))


class Mlp(Layer):
    def __init__(self, inputs: int, hidden: int, outputs: int, activation: Activation) -> None:
        self.activation = activation
        self.up = Linear(inputs, hidden, ("mlp", "embed"), bias=True)
        self.down = Linear(hidden, outputs, ("embed", "mlp"), bias=True)

    def __call__(self, x: jax.Array) -> jax.Array:
        """[..., inputs] -> [..., outputs]"""
        return self.down(ACTIVATIONS[self.activation](self.up(x).astype(jnp.float32)).astype(x.dtype))
