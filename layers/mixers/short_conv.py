"""The causal depthwise convolution of linear-attention and convolution mixers."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from zoo.layers.kernels.dispatch import cuda_generation
from zoo.layers.rounding import rounded
from zoo.layers.weights import Layer, fan_in_uniform, weight, zeros


class ShortConv(Layer):
    def __init__(self, channels: int, kernel: int, *, bias: bool = False, silu: bool = True) -> None:
        self.silu = silu
        self.weight = weight((kernel, channels), (None, "heads"), _tap_uniform)
        self.bias = weight((channels,), ("heads",), zeros) if bias else None

    def __call__(self, x: jax.Array, tail: jax.Array, firsts: jax.Array | None = None) -> jax.Array:
        """The convolution of x [batch, length, channels] in float32, by default followed by SiLU.

        `tail` [batch, kernel - 1, channels] holds the inputs before x. A token sees none before its `firsts`.
        """
        taps, length = self.weight[...].astype(jnp.float32), x.shape[1]
        shifted = [one.astype(jnp.float32) for one in _shifts(x, tail.astype(x.dtype))]
        if firsts is not None:
            earlier = (jnp.arange(length) - firsts)[..., None]
            shifted = [jnp.where(earlier >= len(taps) - 1 - shift, one, 0) for shift, one in enumerate(shifted)]
        mixed = sum(one * tap for one, tap in zip(shifted, taps, strict=True))
        mixed = rounded(jnp.asarray(mixed if self.bias is None else mixed + self.bias[...]))
        return rounded(jax.nn.silu(mixed)) if self.silu else mixed


def _shifts(x: jax.Array, tail: jax.Array) -> list[jax.Array]:
    """What each tap sees [batch, length, channels], the earliest first."""
    taps = range(tail.shape[1] + 1)
    if cuda_generation():
        return [_delayed(x, tail[:, shift:]) for shift in taps]
    history = jnp.concatenate([tail, x], axis=1)
    return [history[:, shift : shift + x.shape[1]] for shift in taps]


def _delayed(x: jax.Array, before: jax.Array) -> jax.Array:
    """The first `length` of `before` and then x. Padded and added, since a GPU would store a concatenation."""
    length, delay, zero = x.shape[1], min(before.shape[1], x.shape[1]), jnp.zeros((), x.dtype)
    if delay in (0, length):
        return before[:, :length] if delay else x
    later = lax.pad(x, zero, [(0, 0, 0), (delay, -delay, 0), (0, 0, 0)])
    return later + lax.pad(before, zero, [(0, 0, 0), (0, length - delay, 0), (0, 0, 0)])


def convolved(conv: Any, x: jax.Array, tail: jax.Array, firsts: jax.Array | None) -> jax.Array:
    """A user's module takes no `firsts`."""
    return conv(x, tail) if firsts is None else conv(x, tail, firsts)


def next_tail(x: jax.Array, tail: jax.Array, counts: jax.Array) -> jax.Array:
    """The tail after x, of which row b has `counts[b]` real tokens."""
    x, kept = x.astype(tail.dtype), tail.shape[1]
    if x.shape[1] == 1:
        return jnp.where(counts[:, None, None] > 0, jnp.concatenate([tail, x], axis=1)[:, 1:], tail)
    # Picked from the two parts, so that the joined history never has to be stored.
    rows, index = jnp.arange(len(x))[:, None], counts[:, None] + jnp.arange(kept)
    older, newer = tail[rows, jnp.minimum(index, kept - 1)], x[rows, jnp.maximum(index - kept, 0)]
    return jnp.where(index[..., None] < kept, older, newer)


def _tap_uniform(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return fan_in_uniform(key, shape[::-1]).T
