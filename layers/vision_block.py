"""The layers of a vision tower."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from zoo.configs.decoder import MlpConfig, NormConfig
from zoo.configs.vision import VisionConfig
from zoo.layers.attend import attend, score_bytes
from zoo.layers.linear import Linear
from zoo.layers.mlp import GatedMlp, Mlp
from zoo.layers.norms import LayerNorm, RmsNorm
from zoo.layers.rope import Rotation
from zoo.layers.span import real_first
from zoo.layers.weights import Layer, weight

# Queries, keys and values [patches, heads, dim] -> [patches, heads, dim]. It decides who sees whom.
PatchAttention = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


def _norm(config: VisionConfig, width: int) -> LayerNorm | RmsNorm:
    return LayerNorm(width) if config.norm == "layer" else RmsNorm(width, NormConfig())


class PositionTable(Layer):
    """A square table of learnt positions, resampled bilinearly with its corners on the picture's corners."""

    def __init__(self, side: int, width: int) -> None:
        self.side = side
        self.weight = weight((side * side, width), (None, "embed"))

    def __call__(self, coordinates: jax.Array, grid: jax.Array) -> jax.Array:
        """Each patch's (row, column) [patches, 2] in a grid of [2] -> float32 [patches, width]."""
        steps = jnp.maximum(grid - 1, 1)
        before, remainder = jnp.divmod(coordinates * (self.side - 1), steps)
        corners = ((before, 1 - remainder / steps), (jnp.minimum(before + 1, self.side - 1), remainder / steps))
        terms = [
            self.weight[...][rows[:, 0] * self.side + columns[:, 1]] * (row_shares[:, :1] * column_shares[:, 1:])
            for rows, row_shares in corners
            for columns, column_shares in corners
        ]
        return sum(terms[1:], terms[0])


class VisionBlock(Layer):
    def __init__(self, config: VisionConfig) -> None:
        width = config.width
        self.heads = config.heads
        self.attention_norm = _norm(config, width)
        self.qkv = Linear(width, dict.fromkeys(("query", "key", "value"), width), ("heads", "embed"), bias=True)
        self.out = Linear(width, width, ("embed", "heads"), bias=True)
        self.mlp_norm = _norm(config, width)
        self.mlp = (
            GatedMlp(MlpConfig(config.mlp_width, bias=True), width)
            if config.gated_mlp
            else Mlp(width, config.mlp_width, width, config.activation)
        )

    def __call__(self, x: jax.Array, rotation: Rotation | None, attention: PatchAttention) -> jax.Array:
        """[patches, width] -> the same"""
        queries, keys, values = (
            part.reshape(len(x), self.heads, -1) for part in jnp.split(self.qkv(self.attention_norm(x)), 3, axis=-1)
        )
        if rotation is not None:
            queries, keys = rotation.apply(queries), rotation.apply(keys)
        x += self.out(attention(queries, keys, values).reshape(x.shape))
        return x + self.mlp(self.mlp_norm(x))


class Merger(Layer):
    """Joins each square of neighbouring patches into one token. The norm acts on patches, or on the joined token."""

    def __init__(self, config: VisionConfig, *, norm_joined: bool = False) -> None:
        self.norm_width = config.merged_width if norm_joined else config.width
        self.merged_width = config.merged_width
        self.norm = _norm(config, self.norm_width)
        self.mlp = Mlp(config.merged_width, config.merger_width or config.merged_width, config.out_width, "gelu")

    def __call__(self, x: jax.Array) -> jax.Array:
        """[patches, width] -> [tokens, out width]"""
        return self.mlp(self.norm(x.reshape(-1, self.norm_width)).reshape(-1, self.merged_width))


@functools.partial(jax.jit, static_argnums=(4, 5))
@functools.partial(jax.checkpoint, static_argnums=(4, 5))  # A gradient then holds one block's activations at a time.
def run_block(
    block: VisionBlock, x: jax.Array, rotation: Rotation | None, valid: jax.Array, window: int | None, whole: bool
) -> jax.Array:
    def within_runs(size: int, valid: jax.Array, *qkv: jax.Array) -> jax.Array:
        queries, keys, values = (part.reshape(-1, size, *part.shape[1:]) for part in qkv)
        return attend(queries, keys, values, valid.reshape(-1, size).sum(axis=1)).reshape(qkv[0].shape)

    def attention(queries: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
        if window is not None and not whole:
            return within_runs(window**2, valid, queries, keys, values)
        if window is not None:
            order = real_first(valid[None])[0][0]
            keys, values = keys[order], values[order]
        return within_runs(len(x), valid, queries, keys, values)

    return block(x, rotation, attention)


def work_bytes(config: VisionConfig, patches: int) -> int:
    """An estimate for one pass through a tower: three float32 copies of a block's results, and its scores."""
    pixel_values = config.temporal_patch_size * config.patch_size**2 * 3
    return 12 * patches * (pixel_values + 4 * config.width + config.mlp_width) + score_bytes(
        patches * config.heads, patches
    )
