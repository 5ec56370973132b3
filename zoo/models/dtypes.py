"""The floating-point type that a model runs in."""

import jax.numpy as jnp
from jax.typing import DTypeLike

from zoo.errors import InputError
from zoo.layers.kernels.dispatch import cuda_generation, on_cpu

DTYPES = ("float32", "bfloat16", "float16")


def resolve_dtype(dtype: DTypeLike | None) -> jnp.dtype:
    """By default float32 on a CPU, float16 on GPUs without bfloat16 arithmetic (a T4), and otherwise bfloat16."""
    if dtype is None:
        return jnp.dtype("float32" if on_cpu() else "float16" if 0 < cuda_generation() < 8 else "bfloat16")
    try:
        name = jnp.dtype(dtype).name
    except TypeError:
        name = None
    if name not in DTYPES:
        raise InputError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
    return jnp.dtype(name)
