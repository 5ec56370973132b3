"""Cutting frames into the patches that a tower takes."""

import functools

import numpy as np

from zoo.configs.media import PatchSettings
from zoo.configs.vision import VisionConfig
from zoo.inputs.buckets import patch_bucket
from zoo.inputs.clip import Clip
from zoo.models.tower import Patches


def token_grid(clip: Clip, config: VisionConfig) -> tuple[int, int, int]:
    """The number of frame groups, and the rows and columns of tokens in each."""
    frames, height, width, _ = clip.frames.shape
    side = config.patch_size * config.merge_size
    return -(-frames // config.temporal_patch_size), height // side, width // side


def cut_patches(clip: Clip, config: VisionConfig, settings: PatchSettings) -> list[Patches]:
    """One `Patches` for each group of frames. An image fills every frame of its group."""
    side, depth = config.patch_size, config.temporal_patch_size
    frames, height, width, _ = clip.frames.shape
    grid = np.array([height // side, width // side], np.int32)
    coordinates, valid = _patch_order(*grid.tolist(), config.merge_size, config.window)
    # Indexed [row, column, frame, y, (x, channel)].
    cells = clip.frames.reshape(frames, grid[0], side, grid[1], side * 3).transpose(1, 3, 0, 2, 4)
    rows, columns = coordinates[valid].T
    mean, std = np.array([settings.mean, settings.std], np.float32)
    groups = []
    for first in range(0, frames, depth):
        pixels = np.zeros((len(valid), depth, side, side * 3), np.uint8)
        pixels[valid] = cells[rows, columns, first : first + depth]
        groups.append(Patches(pixels.reshape(len(valid), -1), coordinates, valid, grid, mean, std))
    return groups


@functools.lru_cache(maxsize=32)
def _patch_order(rows: int, columns: int, merge: int, window: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Each slot's (row, column) [slots, 2], and whether it holds a patch [slots]."""
    high, wide = (rows, columns) if window is None else (window, window)
    covered = np.indices((-(-rows // high) * high, -(-columns // wide) * wide), np.int32)
    nested = covered.reshape(2, covered.shape[1] // high, high // merge, merge, -1, wide // merge, merge)
    windows = nested.transpose(1, 4, 2, 5, 3, 6, 0).reshape(-1, high * wide, 2)
    inside = (windows < (rows, columns)).all(axis=-1)
    real_first = np.argsort(~inside, axis=1, kind="stable")
    valid = np.take_along_axis(inside, real_first, axis=1).reshape(-1)
    coordinates = np.take_along_axis(windows, real_first[..., None], axis=1).reshape(-1, 2) * valid[:, None]
    spare = patch_bucket(len(valid), (window or merge) ** 2) - len(valid)
    return np.pad(coordinates, ((0, spare), (0, 0))), np.pad(valid, (0, spare))
