"""Dense feed-forward layers."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from zoo.configs.decoder import MlpConfig
from zoo.configs.vision import Activation
from zoo.layers.gating import swiglu
from zoo.layers.kernels.dispatch import in_place_of
from zoo.layers.kernels.thin_products import Product, multiply
from zoo.layers.linear import Linear, is_thin
from zoo.layers.rounding import rounded
from zoo.layers.weights import Layer

ACTIVATIONS: dict[Activation, Callable[[jax.Array], jax.Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "silu": jax.nn.silu,
}


class GatedMlp(Layer):
    def __init__(self, config: MlpConfig, width: int, linear: Any = Linear) -> None:
        self.config = config
        self.gate_up = linear(width, {"gate": config.width, "up": config.width}, ("mlp", "embed"), bias=config.bias)
        self.down = linear(config.width, width, ("embed", "mlp"), bias=config.bias)

    def __call__(self, x: jax.Array) -> jax.Array:
        """[..., width] -> the same"""
        rows, gate_up = x.reshape(-1, x.shape[-1]), self.gate_up
        # The kernel reads the weight, and so would pass over a bias, or a module in the place of ours.
        if type(gate_up) is Linear and gate_up.bias is None and is_thin(rows, gate_up.weight[...]):
            hidden = in_place_of(GatedMlp._gated, GatedMlp._gated_in_one_kernel)(self, rows)
            return self.down(hidden.reshape(*x.shape[:-1], -1))
        return self.down(self._gated(x))

    def _gated(self, x: jax.Array) -> jax.Array:
        gate, up = jnp.split(self.gate_up(x), 2, axis=-1)
        return rounded(swiglu(gate, up, self.config.gating))

    def _gated_in_one_kernel(self, rows: jax.Array) -> jax.Array:
        return multiply(Product(rows, self.gate_up.weight[...], gated=True, gating=self.config.gating))[0]


class Mlp(Layer):
    def __init__(self, inputs: int, hidden: int, outputs: int, activation: Activation, bias: bool = True) -> None:
        self.activation = activation
        self.up = Linear(inputs, hidden, ("mlp", "embed"), bias=bias)
        self.down = Linear(hidden, outputs, ("embed", "mlp"), bias=bias)

    def __call__(self, x: jax.Array) -> jax.Array:
        """[..., inputs] -> [..., outputs]"""
        return self.down(ACTIVATIONS[self.activation](self.up(x).astype(jnp.float32)).astype(x.dtype))
