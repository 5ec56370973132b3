"""The layers of a convolutional autoencoder. Each maps [batch, h, w, channels] to an array of the same axes."""

import jax
import jax.numpy as jnp
from flax import nnx

from zoo.layers.attend import attend
from zoo.layers.conv import Conv, upsample_by_phases
from zoo.layers.linear import Linear
from zoo.layers.norms import GroupNorm, Moments
from zoo.layers.weights import Layer


def _normed(norm: GroupNorm, x: jax.Array, moments: Moments | None) -> jax.Array:
    return norm(x) if moments is None else norm(x, moments)


class NormConv(Layer):
    """Group norm, SiLU, then a 3x3 convolution."""

    def __init__(self, inputs: int, outputs: int, groups: int) -> None:
        self.norm = GroupNorm(inputs, groups)
        self.conv = Conv(inputs, outputs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.conv(self.activate(x))

    def activate(self, x: jax.Array, moments: Moments | None = None) -> jax.Array:
        return jax.nn.silu(_normed(self.norm, x, moments))


class ResidualBlock(Layer):
    def __init__(self, inputs: int, outputs: int, groups: int) -> None:
        self.first = NormConv(inputs, outputs, groups)
        self.second = NormConv(outputs, outputs, groups)
        self.shortcut = Conv(inputs, outputs, 1) if inputs != outputs else None

    def __call__(self, x: jax.Array) -> jax.Array:
        return (x if self.shortcut is None else self.shortcut(x)) + self.second(self.first(x))


class SpatialAttention(Layer):
    """One head, in which every position sees the whole picture."""

    def __init__(self, width: int, groups: int) -> None:
        self.norm = GroupNorm(width, groups)
        self.qkv = Linear(width, dict.fromkeys(("query", "key", "value"), width), (None, None), bias=True)
        self.out = Linear(width, width, (None, None), bias=True)

    def __call__(self, x: jax.Array) -> jax.Array:
        queries, keys, values = self.project(x)
        return self.mix(x, queries, keys, values, keys.shape[1])

    def project(self, x: jax.Array, moments: Moments | None = None) -> list[jax.Array]:
        """Queries, keys and values, each [batch, h * w, 1, channels]."""
        return jnp.split(self.qkv(_normed(self.norm, x, moments).reshape(len(x), -1, 1, x.shape[-1])), 3, axis=-1)

    def mix(self, x: jax.Array, queries: jax.Array, keys: jax.Array, values: jax.Array, count: int) -> jax.Array:
        """`x` plus what its queries find in the first `count` keys."""
        return x + self.out(attend(queries, keys, values, jnp.full(len(x), count))).reshape(x.shape)


class Downsample(Layer):
    def __init__(self, width: int) -> None:
        self.conv = Conv(width, width, stride=2)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.conv(x)


class Upsample(Layer):
    def __init__(self, width: int) -> None:
        self.conv = Conv(width, width)

    def __call__(self, x: jax.Array) -> jax.Array:
        if type(self.conv) is not Conv:
            return self.conv(x.repeat(2, axis=1).repeat(2, axis=2))
        return upsample_by_phases(x, self.conv.weight[...], self.conv.bias[...])


# What half an autoencoder is a sequence of.
Stage = Conv | NormConv | ResidualBlock | SpatialAttention | Downsample | Upsample


class MidBlock(Layer):
    def __init__(self, width: int, groups: int, *, attention: bool) -> None:
        self.before = ResidualBlock(width, width, groups)
        self.attention = SpatialAttention(width, groups) if attention else None
        self.after = ResidualBlock(width, width, groups)

    def stages(self) -> list[Stage | None]:
        return [self.before, self.attention, self.after]


class Level(Layer):
    """The residual blocks at one resolution, then the step to the next resolution if there is one."""

    def __init__(
        self, inputs: int, outputs: int, blocks: int, groups: int, resample: type[Downsample | Upsample] | None
    ) -> None:
        self.blocks = nnx.List(ResidualBlock(outputs if index else inputs, outputs, groups) for index in range(blocks))
        self.resample = resample(outputs) if resample else None

    def stages(self) -> list[Stage | None]:
        return [*self.blocks, self.resample]
