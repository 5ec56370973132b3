"""What the public steps check when their arguments are concrete. Under a caller's trace, nothing can be raised."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from zoo.configs.decoder import DecoderConfig
from zoo.errors import CapacityError, InputError, NumericsError
from zoo.inputs.batch import is_traced
from zoo.inputs.processor import check_context
from zoo.layers.weights import Params
from zoo.models.cache import Cache


def require_decoder(params: Params) -> None:
    if not isinstance(params, Mapping):
        raise InputError(f"the first argument must be model.params, not a {type(params).__name__}")
    if "decoder" not in params:
        raise InputError('this model was loaded with only="vision", so it has no decoder')


def as_vectors(what: str, values: Any, axes: tuple[str, ...] | None, width: int, dtype: DTypeLike) -> Any:
    """An array [*axes, width] in `dtype`, left on the host if it is there. `axes=None` allows any leading axes."""
    try:
        array = jnp.asarray(values) if isinstance(values, jax.Array) or is_traced(values) else np.asarray(values)
    except (ValueError, TypeError):
        raise InputError(f"the {what} must form a rectangular array") from None
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise InputError(f"the {what} must be floating-point, not {array.dtype}; token_embedding looks up token ids")
    if array.shape[-1:] != (width,) or not array.size or (axes is not None and array.ndim != len(axes) + 1):
        wanted = ", ".join([*(["..."] if axes is None else axes), str(width)])
        raise InputError(f"the {what} must be [{wanted}] and not empty, but the shape is {list(array.shape)}")
    return array if array.dtype == dtype else array.astype(dtype)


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
    cause = "the weights may hold NaN or infinity, or an edit may make them"
    return NumericsError(f"the {what} are not finite in {jnp.dtype(dtype).name}; {cause}")


def check_overflow(what: str, values: Any, dtype: DTypeLike, cache: Cache | None = None) -> jax.Array:
    """Looking means waiting for the device, so only float16, which does overflow in practice, is looked at."""
    in_model, in_cache = jnp.dtype(dtype) == jnp.float16, cache is not None and cache.dtype == jnp.float16
    if not (in_model or in_cache) or is_traced(values) or jnp.isfinite(values).all():
        return values
    if in_model:
        raise non_finite(what, dtype)
    raise NumericsError(f'the {what} are not finite with a float16 cache; keep it in "bfloat16" or "float32"')


def checked_mask(valid: Any, shape: tuple[int, ...]) -> Any:
    if valid is None:
        return np.ones(shape, bool)
    valid = (jnp if is_traced(valid) else np).asarray(valid).astype(bool)
    if valid.shape != shape:
        raise InputError(f"the mask is {list(valid.shape)}, but the embeddings begin {list(shape)}")
    return valid


def checked_columns(positions: Any, batch: int, length: int) -> Any:
    columns = jnp.atleast_1d(jnp.asarray(positions)) if is_traced(positions) else np.atleast_1d(positions)
    if not jnp.issubdtype(columns.dtype, jnp.integer) or columns.shape[:-1] not in ((), (batch,)):
        raise InputError(f"positions must be integers, [n] or [{batch}, n], not {columns.dtype} {list(columns.shape)}")
    if not is_traced(columns) and (outside := columns[(columns < -length) | (columns >= length)]).size:
        raise InputError(f"position {outside[0]} is outside an input of {length} tokens")
    return columns
