"""What the public steps check when their arguments are concrete. Under a caller's trace, nothing can be raised."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from zoo.configs.decoder import DecoderConfig
from zoo.errors import CapacityError, InputError, NumericsError
from zoo.inputs.batch import is_traced
from zoo.inputs.processor import check_context
from zoo.models.cache import Cache


def check_cache(config: DecoderConfig, cache: Cache, valid: Any) -> None:
    """That the cache is alive, is this model's, and has room for the tokens marked in `valid` [batch, length]."""
    if not isinstance(cache, Cache):
        raise InputError(f"expected a cache from init_cache, not a {type(cache).__name__}")
    if len(cache.layers) != len(config.blocks):
        raise InputError(f"the cache has {len(cache.layers)} layers, but the model has {len(config.blocks)}")
    if len(valid) != cache.batch:
        raise InputError(f"the input has {len(valid)} rows, but the cache has {cache.batch}")
    leaves = jax.tree.leaves(cache)
    if any(
        isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) and leaf.is_deleted() for leaf in leaves
    ):
        raise InputError(
            "this cache was donated to an earlier step (donate=True), which reused its memory; "
            "pass the cache that step returned, or leave donate off to keep the old one"
        )
    if is_traced(cache.lengths, valid):
        return
    held, added = np.asarray(cache.lengths), np.sum(np.asarray(valid), axis=1)
    row = int(np.argmax(held + added))
    check_context(held[row] + added[row], config.context_length)
    if held[row] + added[row] > cache.capacity:
        raise CapacityError(
            f"row {row} holds {held[row]} tokens, and {added[row]} more exceed the cache's capacity of "
            f"{cache.capacity}; use a larger capacity, or cache.grown(capacity)"
        )


def non_finite(what: str, dtype: DTypeLike) -> NumericsError:
    if jnp.dtype(dtype) == jnp.float16:
        return NumericsError(f'the {what} overflowed float16; load the model with dtype="bfloat16" or "float32"')
    return NumericsError(f"the {what} are not finite in {jnp.dtype(dtype).name}; the weights may hold NaN or infinity")


def check_overflow(what: str, values: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Looking means waiting for the device, so only float16, which does overflow in practice, is looked at."""
    if jnp.dtype(dtype) == jnp.float16 and not is_traced(values) and not jnp.isfinite(values).all():
        raise non_finite(what, dtype)
    return values
