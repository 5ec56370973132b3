"""The tower over a grid of any shape. One call sees a picture or a group of frames; its grid is data, not shape."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from zoo.configs.vision import VisionConfig
from zoo.encoders.encoder import Encoder, Watchers
from zoo.encoders.patches import Patches
from zoo.inputs.buckets import length_bucket, patch_bucket
from zoo.layers.linear import Linear
from zoo.layers.mergers import MERGERS, Merger
from zoo.layers.norms import through
from zoo.layers.rope import patch_rotation
from zoo.layers.vision_block import PositionTable, VisionBlock, run_block, tower_norm, work_bytes
from zoo.layers.weights import held_dtype


class Tower(Encoder, config=VisionConfig, kind="grid"):
    def __init__(self, config: VisionConfig) -> None:
        self.config = config
        patch_values = config.temporal_patch_size * config.patch_size**2 * 3
        self.patch_embedding = Linear(patch_values, config.width, ("embed", None), bias=config.patch_bias)
        self.positions = (
            PositionTable(side, config.width, config.resampling) if (side := config.position_table) else None
        )
        self.blocks = nnx.List([VisionBlock(config) for _ in range(config.depth)])
        self.norm = tower_norm(config, config.width) if config.last_norm else None
        self.merger = MERGERS[config.merger](config)
        self.deepstack_mergers = nnx.List([Merger(config, norm_joined=True) for _ in config.deepstack_blocks])

    def __call__(self, patches: Patches, watchers: Watchers | None = None) -> jax.Array:
        """Features [1 + deepstack blocks, tokens, out width]: the picture's tokens row by row, then zeros."""
        config = self.config
        coordinates, valid, grid = map(jnp.asarray, (patches.coordinates, patches.valid, patches.grid))
        x = self.patch_embedding(patches.normalized().astype(held_dtype(self.patch_embedding)))
        if self.positions is not None:
            x += self.positions(coordinates, grid).astype(x.dtype)
        rotation = patch_rotation(config.head_dim, config.rope_theta, coordinates) if config.rope_theta else None
        deep, places = [], _token_places(config, patches)
        for index, block in enumerate(self.blocks):
            whole = config.window is None or index in config.full_attention_blocks
            x = run_block(block, x, rotation, valid, config.window, whole)
            if watchers and index in watchers:
                tokens = x.reshape(len(places), config.patches_per_token, -1)
                in_order = watchers[index](jnp.zeros_like(tokens).at[places].set(tokens, mode="drop"))
                x = in_order.at[places].get(mode="fill", fill_value=0).reshape(x.shape)
            if index in config.deepstack_blocks:
                deep.append(self.deepstack_mergers[config.deepstack_blocks.index(index)](x))
        features = jnp.stack([self.merger(through(self.norm, x)), *deep])
        return jnp.zeros_like(features).at[:, places].set(features, mode="drop")

    @staticmethod
    def value_shapes(config: VisionConfig) -> dict[str, dict[int, tuple[int, ...]]]:
        return {
            "tower_hidden": dict.fromkeys(range(config.depth), (config.patches_per_token, config.width)),
            "deepstack_features": dict.fromkeys(range(len(config.deepstack_blocks)), (config.out_width,)),
        }

    @staticmethod
    def work_bytes(config: VisionConfig, pixels: int) -> int:
        return work_bytes(config, patch_bucket(pixels // config.patch_size**2, config.patches_per_token))

    @staticmethod
    def alike(config: VisionConfig, pieces: Sequence[Patches]) -> list[Patches]:
        """Finer than the buckets of inference, since a step pays for the padding of every picture three times."""
        needed = max(int(np.flatnonzero(patches.valid)[-1]) + 1 for patches in pieces)
        multiple = (config.window or config.merge_size) ** 2
        slots = -(-length_bucket(needed) // multiple) * multiple

        def fit(array: Any) -> np.ndarray:
            spare = slots - len(array)
            return array[:slots] if spare <= 0 else np.pad(array, [(0, spare)] + [(0, 0)] * (array.ndim - 1))

        return [p._replace(pixels=fit(p.pixels), coordinates=fit(p.coordinates), valid=fit(p.valid)) for p in pieces]


def _token_places(config: VisionConfig, patches: Patches) -> jax.Array:
    """Where each of the tower's tokens lies in the picture, row by row, [tokens]. Padding lies past the end."""
    coordinates, valid, grid = map(jnp.asarray, (patches.coordinates, patches.valid, patches.grid))
    rows, columns = (coordinates[:: config.patches_per_token] // config.merge_size).T
    return jnp.where(valid[:: config.patches_per_token], rows * (grid[1] // config.merge_size) + columns, len(valid))
