"""Sizing media by budgets of pixels, and cutting them into the grids of patches that the Qwen tower takes."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from zoo.configs.media import ImageSettings, PatchSettings, VideoSettings
from zoo.configs.model import ModelConfig
from zoo.configs.processor_files import read_image_settings, read_video_settings, settings_files
from zoo.configs.vision import VisionConfig
from zoo.errors import ConfigError, InputError
from zoo.inputs.buckets import patch_bucket
from zoo.inputs.images import load_image
from zoo.inputs.messages import MediaKind
from zoo.inputs.preprocessor import Clip, Preprocessor
from zoo.inputs.prompt import Item
from zoo.inputs.tokenizer import Tokenizer
from zoo.inputs.video import load_video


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
    # Attention's kernels take multiples of 8.
    multiple = (window or merge) ** 2
    spare = patch_bucket(len(valid), multiple * (8 if multiple % 2 else 1)) - len(valid)
    return np.pad(coordinates, ((0, spare), (0, 0))), np.pad(valid, (0, spare))


# A family's position rule: what one image or video becomes in the prompt.
MediaRule = Callable[[ModelConfig, Clip, Sequence[Patches]], list[Item]]
PATCH_SIZES = ("patch_size", "temporal_patch_size", "merge_size")


@dataclasses.dataclass(frozen=True)
class GridPreprocessor(Preprocessor):
    """`video_markers` spells the pair of tokens around a whole video, in families that have one."""

    images: ImageSettings
    videos: VideoSettings
    rule: MediaRule
    video_markers: tuple[str, str] | None = None

    def load(self, kind: MediaKind, source: Any, options: Mapping[str, Any]) -> Clip:
        if kind == "image":
            return load_image(source, self.images.with_options(**options))
        return load_video(source, self.videos.with_options(**options))

    def cut(self, config: ModelConfig, clip: Clip) -> list[Patches]:
        return cut_patches(clip, config.vision, self.images if clip.timestamps is None else self.videos)

    def token_count(self, config: ModelConfig, clip: Clip) -> int:
        return math.prod(token_grid(clip, config.vision))

    def layout(
        self, config: ModelConfig, clip: Clip, pieces: Sequence[Patches], tokenizer: Tokenizer | None
    ) -> list[Item]:
        markers = [] if clip.timestamps is None else self._marker_ids(tokenizer)
        if None in markers:
            needed = " and ".join(self.video_markers or ())
            raise InputError(f"a video for a {config.family} model needs a tokenizer that has {needed}")
        return [*markers[:1], *self.rule(config, clip, pieces), *markers[1:]]

    def wrappers(self, config: ModelConfig, tokenizer: Tokenizer | None) -> tuple[set[int | None], set[int | None]]:
        tokens, markers = config.media_tokens, self._marker_ids(tokenizer)
        assert tokens is not None
        return {tokens.start, *markers[:1]}, {tokens.end, *markers[1:]}

    def check_options(self, kind: MediaKind, options: Mapping[str, Any]) -> None:
        (self.images if kind == "image" else self.videos).with_options(**options)

    def accepts(self, clip: Clip) -> bool:
        return not any(side % self.images.factor for side in clip.frames.shape[1:3])

    def read(self, config: ModelConfig, files: Mapping[str, bytes]) -> "GridPreprocessor":
        sizes = {key: getattr(config.vision, key) for key in PATCH_SIZES}
        images = read_image_settings(files, dataclasses.replace(self.images, **sizes))
        videos = read_video_settings(files, dataclasses.replace(self.videos, **sizes))
        for key, size in sizes.items():
            if wrong := {getattr(images, key), getattr(videos, key)} - {size}:
                raise ConfigError(f"the preprocessor's {key} is {wrong.pop()}, but the tower's is {size}")
        return dataclasses.replace(self, images=images, videos=videos)

    def files(self) -> dict[str, bytes]:
        return settings_files(self.images, self.videos)

    def _marker_ids(self, tokenizer: Tokenizer | None) -> list[Any]:
        return [tokenizer and tokenizer.token_id(marker) for marker in self.video_markers or ()]
