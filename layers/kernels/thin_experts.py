"""Experts that have few tokens each, on Hopper: two launches, which gather the tokens and dequantise the weights."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from zoo.configs.decoder import Gating
from zoo.layers.kernels import routing, thin_products
from zoo.layers.kernels.thin_products import Product
from zoo.layers.quantized import Matrix, Quantized

# Up to here few choices share an expert, and finding those costs more than reading it twice.
_MOST_UNGROUPED = 64
# Of an expert, on average. With more, tiles are faster, but those need both banks to be quantised, or neither.
_MOST_TOKENS = 16


class Swiglu(NamedTuple):
    """One expert, or a bank of them."""

    gate_up: Matrix
    down: Matrix
    gating: Gating


def supports(x: jax.Array, choices: int, gate_up: Matrix, down: Matrix) -> bool:
    few = choices <= max(_MOST_TOKENS * down.shape[0], _MOST_UNGROUPED)
    quantized = isinstance(gate_up, Quantized) or isinstance(down, Quantized)
    return (few or quantized) and thin_products.supports(x, gate_up, down)


def supports_shared(x: jax.Array, choices: int, *matrices: Matrix) -> bool:
    """With more tokens, a shared expert is better off on its own."""
    return choices <= _MOST_UNGROUPED and thin_products.supports(x, *matrices)


def run(x: jax.Array, ids: jax.Array, bank: Swiglu, shared: Swiglu | None = None, gate: Any = None) -> list[jax.Array]:
    """x [tokens, width], ids [tokens, k] -> each choice's output [tokens, k, width], or anything if it has no expert.

    Then come, if they are given, the shared expert's output and the float32 product with its `gate` [1, width].
    """
    picks: Any = ids.astype(jnp.int32).ravel()
    if ids.size > _MOST_UNGROUPED:
        picks = routing.group(picks, bank.down.shape[0])
    ups = [Product(x, bank.gate_up, picks, ids.shape[1], gated=True, gating=bank.gating)]
    ups += [] if shared is None else [Product(x, shared.gate_up, gated=True, gating=shared.gating)]
    ups += [] if gate is None else [Product(x, gate, out_dtype=jnp.float32)]
    hidden = thin_products.multiply(*ups)
    downs = [Product(hidden[0], bank.down, picks)] + ([] if shared is None else [Product(hidden[1], shared.down)])
    chosen, *rest = thin_products.multiply(*downs)
    return [chosen.reshape(*ids.shape, -1), *rest, *hidden[2:]]
