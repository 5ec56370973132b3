"""Latents packed into patches and whitened by stored statistics."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from zoo.layers.weights import Layer, ones, weight, zeros


def pack_patches(x: jax.Array, patch: tuple[int, int]) -> jax.Array:
    """[batch, h, w, c] -> [batch, h / rows, w / columns, c * rows * columns], with `c` varying slowest."""
    (batch, height, width, channels), (rows, columns) = x.shape, patch
    cells = x.reshape(batch, height // rows, rows, width // columns, columns, channels)
    return cells.transpose(0, 1, 3, 5, 2, 4).reshape(batch, height // rows, width // columns, -1)


def unpack_patches(x: jax.Array, patch: tuple[int, int]) -> jax.Array:
    """The inverse of `pack_patches`."""
    (batch, height, width, _), (rows, columns) = x.shape, patch
    cells = x.reshape(batch, height, width, -1, rows, columns)
    return cells.transpose(0, 1, 4, 2, 5, 3).reshape(batch, height * rows, width * columns, -1)


class LatentNorm(Layer):
    """A frozen batch norm without gains, over the channels of packed latents."""

    def __init__(self, channels: int, patch: tuple[int, int], eps: float) -> None:
        self.eps = eps
        self.mean = weight((channels * math.prod(patch),), (None,), zeros, precise=True)
        self.variance = weight((channels * math.prod(patch),), (None,), ones, precise=True)

    def offset_and_scale(self) -> tuple[jax.Array, jax.Array]:
        """Each [packed channels]. They were measured, not learnt, so they get no gradient."""
        return lax.stop_gradient((self.mean[...], 1 / jnp.sqrt(self.variance[...] + self.eps)))
