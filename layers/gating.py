"""The product of a gate and a value in a gated feed-forward. Kernels share these formulas."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from zoo.configs.decoder import SWIGLU, Gating


def activated(gate: Any, gating: Gating, sigmoid: Callable[[Any], Any] = jax.nn.sigmoid) -> Any:
    """Of float32. GELU's tanh form is a sigmoid too."""
    if gating.activation == "silu":
        return gate * sigmoid(gate)
    return gate * sigmoid((gate * gate * 0.044715 + 1.0) * gate * math.sqrt(8 / math.pi))


def swiglu(gate: jax.Array, up: jax.Array, gating: Gating = SWIGLU) -> jax.Array:
    gate = activated(gate.astype(jnp.float32), gating)
    if (limit := gating.limit) is not None:
        gate, up = jnp.minimum(gate, limit), jnp.clip(up, -limit, limit)
    return (gate * up).astype(up.dtype)
