"""Dense feed-forward layers."""

import functools
import inspect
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
from zoo.layers.taps import NO_TAP, Tap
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

    def __call__(self, x: jax.Array, tap: Tap = NO_TAP) -> jax.Array:
        """[..., width] -> the same"""
        rows, gate_up, gating = x.reshape(-1, x.shape[-1]), self.gate_up, self.config.gating

        def plain(gate_up: Any, x: jax.Array) -> jax.Array:
            gate, up = jnp.split(gate_up(x), 2, axis=-1)
            return rounded(swiglu(gate, up, gating))

        def in_one_kernel(gate_up: Linear, rows: jax.Array) -> jax.Array:
            return multiply(Product(rows, gate_up.weight[...], gated=True, gating=gating))[0]

        # The kernel reads the weight, and so would pass over a bias, or a module in the place of ours.
        if type(gate_up) is Linear and gate_up.bias is None and is_thin(rows, gate_up.weight[...]):
            neurons = in_place_of(plain, in_one_kernel)(gate_up, rows).reshape(*x.shape[:-1], -1)
        else:
            neurons = plain(gate_up, x)
        return self.down(tap("neurons", neurons))


def fed_through(feed_forward: Any, tap: Tap, *operands: Any) -> jax.Array:
    """A user's module takes no tap."""
    is_watched = tap.watches("neurons", "expert_neurons")
    takes_tap = is_watched and "tap" in inspect.signature(feed_forward.__call__).parameters
    return feed_forward(*operands, tap=tap) if takes_tap else feed_forward(*operands)


class Mlp(Layer):
    def __init__(self, inputs: int, hidden: int, outputs: int, activation: Activation, bias: bool = True) -> None:
        self.activation = activation
        self.up = Linear(inputs, hidden, ("mlp", "embed"), bias=bias)
        self.down = Linear(hidden, outputs, ("embed", "mlp"), bias=bias)

    def __call__(self, x: jax.Array) -> jax.Array:
        """[..., inputs] -> [..., outputs]"""
        return self.down(ACTIVATIONS[self.activation](self.up(x).astype(jnp.float32)).astype(x.dtype))
