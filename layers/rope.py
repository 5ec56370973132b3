"""Rotary position embeddings. Angles are float32 in every mode."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from zoo.configs.rope import LinearScaling, Llama3Scaling, LongRopeScaling, ProportionalScaling, RopeConfig, YarnScaling


class Rotation(NamedTuple):
    """Cosine and sine for each token and channel pair, both [..., tokens, pairs]."""

    cos: jax.Array
    sin: jax.Array

    def apply(self, x: jax.Array) -> jax.Array:
        """Turn channels (i, i + pairs) of [..., tokens, heads, dim]; channels beyond 2 * pairs stay."""
        pairs = self.cos.shape[-1]
        cos, sin = self.cos[..., None, :], self.sin[..., None, :]
        first, second = x[..., :pairs].astype(jnp.float32), x[..., pairs : 2 * pairs].astype(jnp.float32)
        turned = [first * cos - second * sin, second * cos + first * sin]
        return jnp.concatenate([*(half.astype(x.dtype) for half in turned), x[..., 2 * pairs :]], axis=-1)

    def apply_to_neighbours(self, x: jax.Array) -> jax.Array:
        """Turn channels (2i, 2i + 1) of [..., tokens, heads, 2 * pairs].

        The even channels come back first. Queries and keys are reordered alike, so their products are unaffected.
        """
        return self.apply(jnp.concatenate([x[..., ::2], x[..., 1::2]], axis=-1))

    def apply_to_halves(self, x: jax.Array) -> jax.Array:
        """For `patch_rotation`: the column turns the first half of a head, within itself, and the row the second.

        The quarters come back in another order, as in `apply_to_neighbours`.
        """
        first, second, third, fourth = jnp.split(x, 4, axis=-1)
        return self.apply(jnp.concatenate([third, first, fourth, second], axis=-1))


def frequencies(config: RopeConfig) -> np.ndarray:
    """Radians per position, [pairs]."""
    # Rounded to float32 at each step, as in training: at position 100,000 the last bit is 0.006 radians.
    exponents = np.arange(0, config.dim, 2, dtype=np.float32) / np.float32(config.dim)
    base = 1 / (config.theta ** exponents.astype(np.float64)).astype(np.float32)
    match config.scaling:
        case None:
            return base
        case LongRopeScaling(factors=factors):
            return base / np.array(factors, np.float32)
        case ProportionalScaling(pairs=pairs):
            return base * (np.arange(len(base)) < pairs)
        case LinearScaling():
            slowed = np.ones_like(base)
        case YarnScaling():
            slowed = _yarn_ramp(config, config.scaling)
        case Llama3Scaling(original_context=context, fast_turns=fast, slow_turns=slow):
            slowed = np.clip((fast - context * base / (2 * math.pi)) / (fast - slow), 0, 1)
    return (base * (1 - slowed) + base / config.scaling.factor * slowed).astype(np.float32)


def _yarn_ramp(config: RopeConfig, yarn: YarnScaling) -> np.ndarray:
    """How far each pair is slowed, from 0 to 1."""

    def pair_that_makes(turns: float) -> float:
        return config.dim / 2 * math.log(yarn.original_context / (2 * math.pi * turns), config.theta)

    first, last = pair_that_makes(yarn.fast_turns), pair_that_makes(yarn.slow_turns)
    if yarn.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, config.dim - 1)
    return np.clip((np.arange(config.dim // 2) - first) / ((last - first) or 1e-3), 0, 1)


def position_axes(config: RopeConfig) -> np.ndarray:
    """The axis (0 time, 1 height, 2 width) that drives each pair, [pairs]."""
    pair = np.arange(config.dim // 2)
    if config.sections is None:
        return np.zeros_like(pair)
    if config.layout == "sectioned":
        return np.repeat(np.arange(3), config.sections)
    if config.layout == "spatial_first":
        return np.where(pair < sum(config.sections[1:]), 1 + pair % 2, 0)
    return np.where(pair // 3 < np.take(config.sections, pair % 3), pair % 3, 0)


def text_rotation(config: RopeConfig, positions: jax.Array) -> Rotation:
    """From integer positions [3, batch, tokens], which may be negative."""
    axes = position_axes(config)
    time, height, width = positions[..., None].astype(jnp.float32)
    angles = jnp.where(axes == 0, time, jnp.where(axes == 1, height, width)) * frequencies(config)
    magnitude = config.scaling.magnitude if isinstance(config.scaling, YarnScaling | LongRopeScaling) else 1.0
    return Rotation(jnp.cos(angles) * magnitude, jnp.sin(angles) * magnitude)


def patch_rotation(head_dim: int, theta: float, coordinates: jax.Array) -> Rotation:
    """From each patch's (row, column), [patches, 2]. Half of the pairs follow each."""
    angles = coordinates[..., None].astype(jnp.float32) * frequencies(RopeConfig(head_dim // 2, theta))
    angles = angles.reshape(len(coordinates), head_dim // 2)
    return Rotation(jnp.cos(angles), jnp.sin(angles))
