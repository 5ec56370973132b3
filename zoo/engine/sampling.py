"""Choosing tokens from logits. Every setting is data, so changing one compiles nothing."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from zoo.engine.settings import check_setting
from zoo.errors import InputError
from zoo.layers.kernels.dispatch import on_cpu

# (each token's gap to the best logit [vocab], temperature, top-k, top-p) -> the widest gap that is kept.
Reach = Callable[[jax.Array, ArrayLike, ArrayLike, ArrayLike], jax.Array]

FEW = 64
# What a GPU sorts in one kernel.
_MOST_SORTED = 2048


def reach_among_few(gaps: jax.Array, temperature: ArrayLike, top_k: ArrayLike, top_p: ArrayLike) -> jax.Array:
    """For a top-k from 1 to `FEW`."""
    nearest = _smallest(gaps, min(FEW, len(gaps)))
    by_count = nearest[jnp.clip(jnp.asarray(top_k, jnp.int32), 1, len(nearest)) - 1]
    # Over all tokens, because any number may tie with the last.
    total = jnp.sum(jnp.where(gaps <= by_count, jnp.exp(-gaps / temperature), 0))
    enough = (jnp.cumsum(jnp.exp(-nearest / temperature)) >= top_p * total) & (jnp.asarray(top_p) < 1)
    return jnp.min(jnp.where(enough, jnp.minimum(nearest, by_count), by_count))


def _smallest(numbers: jax.Array, count: int) -> jax.Array:
    """In order. They all lie in the `count` runs whose own least numbers are smallest."""
    if len(numbers) <= _MOST_SORTED:
        return -lax.top_k(-numbers, count)[0]
    size = 1 << (math.ceil(len(numbers) / _MOST_SORTED) - 1).bit_length()
    runs = jnp.pad(numbers, (0, -len(numbers) % size), constant_values=jnp.inf).reshape(-1, size)
    return _smallest(runs[lax.top_k(-runs.min(axis=1), count)[1]].ravel(), count)


def reach_by_search(gaps: jax.Array, temperature: ArrayLike, top_k: ArrayLike, top_p: ArrayLike) -> jax.Array:
    """For any top-k. 0 keeps all."""
    by_count = lax.select(jnp.asarray(top_k) > 0, _search(gaps, jnp.ones_like(gaps), top_k), np.float32(np.inf))
    mass = jnp.where(gaps <= by_count, jnp.exp(-gaps / temperature), 0)
    return jnp.where(jnp.asarray(top_p) < 1, jnp.minimum(_search(gaps, mass, top_p * mass.sum()), by_count), by_count)


def _search(gaps: jax.Array, mass: jax.Array, target: ArrayLike) -> jax.Array:
    """The least gap within which the mass reaches `target`, a few bits at a time."""
    # Floats that are not negative are ordered as their bits are.
    distances = lax.bitcast_convert_type(gaps, jnp.uint32)
    # An accelerator pays for each pass, and a CPU for each comparison.
    bits = 1 if on_cpu() else 4

    def refine(reach: jax.Array, shift: jax.Array) -> tuple[jax.Array, None]:
        # One reduction with many results. Given an axis for the digits, XLA stores every comparison.
        masses = [jnp.where(distances < reach | jnp.uint32(digit) << shift, mass, 0) for digit in range(1, 2**bits)]
        nearer = lax.reduce(masses, [np.float32(0)] * len(masses), functools.partial(jax.tree.map, lax.add), [0])
        return reach | sum((one < target).astype(jnp.uint32) for one in nearer) << shift, None

    reach = lax.scan(refine, jnp.uint32(0), jnp.arange(0, 32, bits, dtype=jnp.uint32)[::-1])[0]
    return lax.bitcast_convert_type(jnp.minimum(reach, np.float32(np.inf).view(np.uint32)), jnp.float32)


def sample(
    key: jax.Array,
    logits: ArrayLike,
    temperature: ArrayLike = 1.0,
    *,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
) -> jax.Array:
    """Token ids [...] from logits [..., vocab]. Temperature 0 takes the most likely token.

    `key` is one key, or one for each row. A setting is a number, or an array with one for each row. The filters
    apply in transformers' order: temperature, top-k, top-p, min-p. Tokens that tie with the last one kept stay.
    """
    settings = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    for name, value in settings.items():
        if isinstance(value, int | float | np.generic):
            check_setting(name, value)
    neutral = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
    if not hasattr(key, "dtype") or not np.ndim(logits):
        raise InputError("sample takes a key, such as jax.random.key(0), and then logits [..., vocab]")
    if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.wrap_key_data(key)
    return _sample(key, logits, *(neutral[name] if value is None else value for name, value in settings.items()))


@jax.jit
def _sample(key: jax.Array, logits: jax.Array, *settings: jax.Array) -> jax.Array:
    rows = logits.shape[:-1]
    keys = key if key.shape == rows else jax.random.split(key, rows)
    per_row = [jnp.broadcast_to(setting, rows).reshape(-1) for setting in settings]
    logits = logits.reshape(-1, logits.shape[-1]).astype(jnp.float32)
    likeliest = jnp.argmax(logits, axis=-1).astype(jnp.int32)

    def draw(reach: Reach) -> jax.Array:
        filtered = jax.vmap(functools.partial(filtered_logits, reach=reach))(logits, *per_row)
        drawn = jax.vmap(jax.random.categorical)(keys.reshape(-1), filtered).astype(jnp.int32)
        return jnp.where(per_row[0] > 0, drawn, likeliest)

    sampled, few = per_row[0] > 0, (per_row[1] > 0) & (per_row[1] <= FEW)
    ways = (lambda: likeliest), functools.partial(draw, reach_among_few), functools.partial(draw, reach_by_search)
    return lax.switch(sampled.any().astype(jnp.int32) + jnp.any(sampled & ~few), ways).reshape(rows)


def filtered_logits(
    logits: jax.Array,
    temperature: ArrayLike,
    top_k: ArrayLike,
    top_p: ArrayLike,
    min_p: ArrayLike,
    reach: Reach = reach_by_search,
) -> jax.Array:
    """[vocab] -> the logits to draw from, with -inf for each token that a filter removes."""
    gaps, temperature = jnp.abs(logits.max() - logits), jnp.maximum(temperature, 1e-30)
    kept = (gaps <= reach(gaps, temperature, top_k, top_p)) & (-gaps / temperature >= jnp.log(min_p))
    return jnp.where(kept, -gaps / temperature, -jnp.inf)


def penalize(
    logits: jax.Array, in_prompt: jax.Array, in_reply: jax.Array, repetition: ArrayLike, presence: ArrayLike
) -> jax.Array:
    """All [batch, vocab]. Repetition scales tokens of the prompt or reply; presence lowers those of the reply."""
    scaled = jnp.where(logits > 0, logits / repetition, logits * repetition)
    return jnp.where(in_prompt | in_reply, scaled, logits) - presence * in_reply
