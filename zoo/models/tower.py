"""The vision tower. One call sees one picture, or one group of video frames; its grid is data, not shape."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from zoo.configs.vision import VisionConfig
from zoo.layers.attend import attend
from zoo.layers.linear import Linear
from zoo.layers.rope import Rotation, patch_rotation
from zoo.layers.span import real_first
from zoo.layers.vision_block import Merger, PositionTable, VisionBlock
from zoo.layers.weights import Layer, Params, bind, held_dtype


class Patches(NamedTuple):
    """A picture cut into patches and padded to a bucket.

    The patches of one token are adjacent. For a windowed tower so are those of one window, which is filled up
    with padding; otherwise all padding comes last.
    """

    pixels: ArrayLike  # [patches, frames * side * side * 3], from 0 to 255; floats if they are to be differentiated
    coordinates: ArrayLike  # [patches, 2]: row and column
    valid: ArrayLike  # [patches]
    grid: ArrayLike  # [2]: rows and columns
    mean: ArrayLike  # [3], of pixels / 255
    std: ArrayLike  # [3]

    def normalized(self) -> jax.Array:
        repeats = jnp.shape(self.pixels)[-1] // 3
        return (jnp.asarray(self.pixels, jnp.float32) / 255 - jnp.tile(self.mean, repeats)) / jnp.tile(
            self.std, repeats
        )


class Tower(Layer):
    def __init__(self, config: VisionConfig) -> None:
        self.config = config
        patch_values = config.temporal_patch_size * config.patch_size**2 * 3
        self.patch_embedding = Linear(patch_values, config.width, ("embed", None), bias=config.patch_bias)
        self.positions = PositionTable(config.position_table, config.width) if config.position_table else None
        self.blocks = nnx.List([VisionBlock(config) for _ in range(config.depth)])
        self.merger = Merger(config)
        self.deepstack_mergers = nnx.List([Merger(config, norm_joined=True) for _ in config.deepstack_blocks])

    @jax.named_scope("tower")
    def __call__(self, patches: Patches, after_block: Callable[[int, jax.Array], jax.Array] | None = None) -> jax.Array:
        """Features [1 + deepstack blocks, tokens, out width]: the picture's tokens row by row, then zeros.

        `after_block(index, x)` may replace each block's output [patches, width].
        """
        config = self.config
        coordinates, valid, grid = map(jnp.asarray, (patches.coordinates, patches.valid, patches.grid))
        x = self.patch_embedding(patches.normalized().astype(held_dtype(self.patch_embedding)))
        if self.positions is not None:
            x += self.positions(coordinates, grid).astype(x.dtype)
        rotation = patch_rotation(config.head_dim, config.rope_theta, coordinates)
        deep = []
        for index, block in enumerate(self.blocks):
            whole = config.window is None or index in config.full_attention_blocks
            x = _run_block(block, x, rotation, valid, config.window, whole)
            x = x if after_block is None else after_block(index, x)
            if index in config.deepstack_blocks:
                deep.append(self.deepstack_mergers[config.deepstack_blocks.index(index)](x))
        features = jnp.stack([self.merger(x), *deep])
        return jnp.zeros_like(features).at[:, token_places(config, patches)].set(features, mode="drop")


def token_places(config: VisionConfig, patches: Patches) -> jax.Array:
    """Where each of the tower's tokens lies in the picture, row by row, [tokens]. Padding lies past the end."""
    coordinates, valid, grid = map(jnp.asarray, (patches.coordinates, patches.valid, patches.grid))
    rows, columns = (coordinates[:: config.patches_per_token] // config.merge_size).T
    return jnp.where(valid[:: config.patches_per_token], rows * (grid[1] // config.merge_size) + columns, len(valid))


@functools.partial(jax.jit, static_argnums=0)
def encode(config: VisionConfig, params: Params, patches: Patches) -> jax.Array:
    """As `Tower.__call__`."""
    return bind(Tower, config, params=params)(patches)


@functools.partial(jax.jit, static_argnums=(4, 5))
@functools.partial(jax.checkpoint, static_argnums=(4, 5))  # A gradient then holds one block's activations at a time.
def _run_block(
    block: VisionBlock, x: jax.Array, rotation: Rotation, valid: jax.Array, window: int | None, whole: bool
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
