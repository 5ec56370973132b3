"""Float32 activations that keep only bfloat16's precision, to imitate a runtime that stores them in 16 bits."""

import contextlib
from collections.abc import Iterator

import jax
from jax import lax

# A JAX context is part of every jit cache key, so a program never serves the other mode.
_enabled = jax.make_user_context(default_value=False)


@contextlib.contextmanager
def bfloat16_rounding(enabled: bool) -> Iterator[None]:
    """Whether the layers that this thread traces round their results."""
    with _enabled(enabled):
        yield


def rounded(x: jax.Array) -> jax.Array:
    """`x` itself, unless rounding is on."""
    # Not a pair of casts, which XLA is free to remove.
    return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7) if _enabled.value else x
