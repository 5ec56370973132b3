"""The layers of a convolutional autoencoder. Each maps [batch, h, w, channels] to an array of the same axes."""

import jax
import jax.numpy as jnp
from flax import nnx

from zoo.layers.attend import attend
from zoo.layers.conv import Conv
from zoo.layers.group_norm import GroupNorm
from zoo.layers.linear import Linear


class NormConv(nnx.Module):
    """Group norm, SiLU, then a 3x3 convolution."""

    def __init__(self, inputs: int, outputs: int, groups: int) -> None:
        self.norm = GroupNorm(inputs, groups)
        self.conv = Conv(inputs, outputs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.conv(jax.nn.silu(self.norm(x)))


class ResidualBlock(nnx.Module):
    def __init__(self, inputs: int, outputs: int, groups: int) -> None:
        self.first = NormConv(inputs, outputs, groups)
        self.second = NormConv(outputs, outputs, groups)
        self.shortcut = Conv(inputs, outputs, 1) if inputs != outputs else None

    def __call__(self, x: jax.Array) -> jax.Array:
        return (x if self.shortcut is None else self.shortcut(x)) + self.second(self.first(x))


class SpatialAttention(nnx.Module):
    """One head, in which every position sees the whole picture."""

    def __init__(self, width: int, groups: int) -> None:
        self.norm = GroupNorm(width, groups)
        self.qkv = Linear(width, dict.fromkeys(("query", "key", "value"), width), (None, None), bias=True)
        self.out = Linear(width, width, (None, None), bias=True)

    def __call__(self, x: jax.Array) -> jax.Array:
        batch, rows, columns, width = x.shape
        queries, keys, values = self.qkv.split(self.norm(x).reshape(batch, rows * columns, 1, width))
        mixed = attend(queries, keys, values, jnp.full(batch, rows * columns))
        return x + self.out(mixed).reshape(x.shape)


class MidBlock(nnx.Module):
    def __init__(self, width: int, groups: int, *, attention: bool) -> None:
        self.before = ResidualBlock(width, width, groups)
        self.attention = SpatialAttention(width, groups) if attention else None
        self.after = ResidualBlock(width, width, groups)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.before(x)
        return self.after(x if self.attention is None else self.attention(x))


class Downsample(nnx.Module):
    def __init__(self, width: int) -> None:
        self.conv = Conv(width, width, stride=2)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.conv(x)


class Upsample(nnx.Module):
    def __init__(self, width: int) -> None:
        self.conv = Conv(width, width)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.conv(x.repeat(2, axis=1).repeat(2, axis=2))


class Level(nnx.Module):
    """The residual blocks at one resolution, then the step to the next resolution if there is one."""

    def __init__(
        self, inputs: int, outputs: int, blocks: int, groups: int, resample: type[Downsample | Upsample] | None
    ) -> None:
        self.blocks = nnx.List(ResidualBlock(outputs if index else inputs, outputs, groups) for index in range(blocks))
        self.resample = resample(outputs) if resample else None

    def __call__(self, x: jax.Array) -> jax.Array:
        for block in self.blocks:
            x = block(x)
        return x if self.resample is None else self.resample(x)
