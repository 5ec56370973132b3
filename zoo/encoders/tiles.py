"""SmolVLM's encoder: a SigLIP tower over the square tiles of a picture, and then over a small copy of the whole."""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike
from PIL import Image

from zoo.configs.media import checked_options
from zoo.configs.model import ModelConfig
from zoo.configs.processor_files import IMAGE_FILE, find_section, read_statistics
from zoo.configs.vision import TiledVisionConfig
from zoo.encoders.encoder import Encoder, Watchers
from zoo.errors import InputError
from zoo.inputs.images import shown_image
from zoo.inputs.messages import MediaKind
from zoo.inputs.preprocessor import Clip, Preprocessor
from zoo.inputs.prompt import Item, Visual
from zoo.inputs.sources import source_name
from zoo.inputs.tokenizer import Tokenizer
from zoo.layers.linear import Linear
from zoo.layers.norms import LayerNorm
from zoo.layers.vision_block import VisionBlock, run_block, work_bytes
from zoo.layers.weights import held_dtype, weight

_AROUND, _WHOLE = "<fake_token_around_image>", "<global-img>"
_LONGEST_EDGE = 4096


class Tile(NamedTuple):
    pixels: ArrayLike  # [side, side, 3], from 0 to 255
    mean: ArrayLike  # [3], of pixels / 255
    std: ArrayLike  # [3]

    def normalized(self) -> jax.Array:
        return (jnp.asarray(self.pixels, jnp.float32) / 255 - self.mean) / self.std


class TiledTower(Encoder, config=TiledVisionConfig, kind="tiles"):
    def __init__(self, config: TiledVisionConfig) -> None:
        self.config, width = config, config.width
        self.patch_embedding = Linear(config.patch_size**2 * 3, width, ("embed", None), bias=True)
        self.positions = weight((config.patches_a_side**2, width), (None, "embed"))
        self.blocks = nnx.List([VisionBlock(config.blocks) for _ in range(config.depth)])
        self.norm = LayerNorm(width)
        self.connector = Linear(config.merge_size**2 * width, config.out_width, ("embed", None))

    def __call__(self, tile: Tile, watchers: Watchers | None = None) -> jax.Array:
        config = self.config
        patches = _squares(tile.normalized(), config.patch_size).astype(held_dtype(self.patch_embedding))
        x = self.patch_embedding(patches.reshape(len(patches), -1)) + self.positions[...]
        # Attention does not mind the order, so the patches of each token are put together at once.
        x = _squares(x.reshape(config.patches_a_side, config.patches_a_side, -1), config.merge_size).reshape(x.shape)
        for index, block in enumerate(self.blocks):
            x = run_block(block, x, None, jnp.ones(len(x), bool), None, True)
            if watchers and index in watchers:
                x = watchers[index](x.reshape(config.tokens, -1, config.width)).reshape(x.shape)
        return self.connector(self.norm(x).reshape(1, config.tokens, -1))

    @staticmethod
    def preprocessor(config: ModelConfig) -> "TilePreprocessor":
        side = config.vision.tile_size
        return TilePreprocessor(side, 4 * side)

    @staticmethod
    def value_shapes(config: TiledVisionConfig) -> dict[str, dict[int, tuple[int, ...]]]:
        return {"tower_hidden": dict.fromkeys(range(config.depth), (config.merge_size**2, config.width))}

    @staticmethod
    def work_bytes(config: TiledVisionConfig, pixels: int) -> int:
        return work_bytes(config.blocks, config.patches_a_side**2)


@dataclasses.dataclass(frozen=True)
class TilePreprocessor(Preprocessor):
    """A picture is scaled up or down to `longest_edge`, and then stretched to whole tiles, or unless `split` to one."""

    side: int
    longest_edge: int | None
    split: bool = True
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    std: tuple[float, ...] = (0.5, 0.5, 0.5)

    def load(self, kind: MediaKind, source: Any, options: Mapping[str, Any]) -> Clip:
        name, edge = source_name(source, "image"), options.get("longest_edge") or self.longest_edge
        image = shown_image(source, name, allow_urls=True)
        if pixels := options.get("max_pixels"):
            edge = min(edge or max(image.size), max(math.isqrt(int(pixels)) // self.side, 1) * self.side)
        if edge is not None:
            size = _scaled(image.size, int(edge), 2)
            image = _resized(image, _scaled(size, _LONGEST_EDGE, 1) if max(size) > _LONGEST_EDGE else size)
        # Each resizing rounds, so the two cannot be merged.
        long = -(-max(image.size) // self.side) * self.side
        image = _resized(image, _scaled(image.size, long, self.side) if self.split else (self.side, self.side))
        return Clip(np.array(image)[None], timestamps=None, fps=None, name=name, frame_count=1)

    def cut(self, config: ModelConfig, clip: Clip) -> list[Tile]:
        (whole,), (mean, std) = clip.frames, np.array([self.mean, self.std], np.float32)
        tiles = list(_squares(whole, self.side))
        overview = [np.array(_resized(Image.fromarray(whole), (self.side, self.side)))] if len(tiles) > 1 else []
        return [Tile(pixels, mean, std) for pixels in (*tiles, *overview)]

    def token_count(self, config: ModelConfig, clip: Clip) -> int:
        tiles = math.prod(self._grid(clip))
        return (tiles + (tiles > 1)) * config.vision.tokens

    def layout(
        self, config: ModelConfig, clip: Clip, pieces: Sequence[Tile], tokenizer: Tokenizer | None
    ) -> list[Item]:
        if tokenizer is None or (around := tokenizer.token_id(_AROUND)) is None:
            raise InputError(f"a picture for a {config.family} model needs a tokenizer that has {_AROUND}")

        def marked(marker: str, tile: Tile) -> list[Item]:
            assert config.media_tokens is not None
            features = Visual.in_a_row(config.media_tokens.placeholders["image"], [tile], config.vision.tokens)
            return [around, tokenizer.token_id(marker) or marker, features]

        items: list[Item] = []
        for index, tile in enumerate(pieces[:-1]):
            row, column = divmod(index, columns := self._grid(clip)[1])
            items += [*marked(f"<row_{row + 1}_col_{column + 1}>", tile), *["\n"] * (column + 1 == columns)]
        return [*items, *["\n"] * bool(items), *marked(_WHOLE, pieces[-1]), around]

    def check_options(self, kind: MediaKind, options: Mapping[str, Any]) -> None:
        checked_options(kind, options, ("longest_edge", "max_pixels"))

    def accepts(self, clip: Clip) -> bool:
        return clip.timestamps is None and not any(length % self.side for length in clip.frames.shape[1:3])

    def read(self, config: ModelConfig, files: Mapping[str, bytes]) -> "TilePreprocessor":
        if (fields := find_section(files, "image_processor", IMAGE_FILE)) is None:
            return self
        fields.expect(max_image_size={"longest_edge": self.side}, resample=Image.Resampling.LANCZOS)
        size = fields.section("size", {})
        size.expect(height=None, width=None)
        edge = size.integer("longest_edge", 4 * self.side) if fields.flag("do_resize", True) else None
        statistics = read_statistics(fields, self.mean, self.std)
        return TilePreprocessor(self.side, edge, fields.flag("do_image_splitting", True), **statistics)

    def files(self) -> dict[str, bytes]:
        values = {
            "image_processor_type": "Idefics3ImageProcessor",
            "processor_class": "Idefics3Processor",
            "max_image_size": {"longest_edge": self.side},
            "size": {"longest_edge": self.longest_edge or 4 * self.side},
            "do_resize": self.longest_edge is not None,
            "do_image_splitting": self.split,
            "image_mean": self.mean,
            "image_std": self.std,
        }
        return {IMAGE_FILE: json.dumps(values, indent=2).encode()}

    def _grid(self, clip: Clip) -> tuple[int, int]:
        return clip.frames.shape[1] // self.side, clip.frames.shape[2] // self.side


def _squares(x: Any, side: int) -> Any:
    """[h, w, channels] -> [squares, side, side, channels], row by row. NumPy or JAX."""
    height, width, channels = x.shape
    return (
        x.reshape(height // side, side, width // side, side, channels).swapaxes(1, 2).reshape(-1, side, side, channels)
    )


def _scaled(size: tuple[int, int], long: int, multiple: int) -> tuple[int, int]:
    """(width, height) with this longer side, and the shorter one rounded down and then up to a multiple."""
    ratio = size[0] / size[1]
    short = max(
        -(-int(long / ratio if ratio >= 1 else long * ratio) // multiple) * multiple, 1 if multiple <= 2 else multiple
    )
    return (long, short) if ratio >= 1 else (short, long)


def _resized(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    return image.resize(size, Image.Resampling.LANCZOS)
