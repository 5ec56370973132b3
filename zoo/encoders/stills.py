"""Preprocessors for grid towers that take pictures and no video. Each sizes a picture by its family's rule."""

import dataclasses
import itertools
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from PIL import Image

from zoo.configs.fields import Fields, parse_json
from zoo.configs.media import ImageSettings, checked_options
from zoo.configs.model import ModelConfig
from zoo.configs.processor_files import IMAGE_FILE, PROCESSOR_FILE, find_section, read_pixel_range, read_statistics
from zoo.encoders.patches import Patches, cut_patches, token_grid
from zoo.errors import InputError
from zoo.inputs.images import shown_image
from zoo.inputs.messages import MediaKind
from zoo.inputs.preprocessor import Clip, Preprocessor
from zoo.inputs.prompt import Item, Visual
from zoo.inputs.resampling import resize_frame
from zoo.inputs.sizing import Size, check_picture_size, check_ratio, fit_area, image_size
from zoo.inputs.sources import source_name
from zoo.inputs.tokenizer import Tokenizer

_MOST_TILES = 100


@dataclasses.dataclass(frozen=True)
class Stills(Preprocessor):
    """`classes` names transformers' processor and image processor."""

    images: ImageSettings
    classes: tuple[str, str]
    options: ClassVar[tuple[str, ...]] = ("min_pixels", "max_pixels")

    def size_for(self, size: Size, options: Mapping[str, Any], name: str) -> Size:
        raise NotImplementedError

    def settings_in(self, fields: Fields) -> Self:
        """With what the image processor's file says."""
        raise NotImplementedError

    def settings(self) -> dict[str, Any]:
        """The inverse of `settings_in`."""
        raise NotImplementedError

    def load(self, kind: MediaKind, source: Any, options: Mapping[str, Any]) -> Clip:
        image = shown_image(source, name := source_name(source, "image"), allow_urls=True)
        size = self.size_for(image.size, checked_options(kind, options, self.options), name)
        return Clip(np.array(image.resize(size, Image.Resampling.BICUBIC))[None], None, None, name, 1)

    def cut(self, config: ModelConfig, clip: Clip) -> list[Patches]:
        return cut_patches(clip, config.vision, self.images)

    def token_count(self, config: ModelConfig, clip: Clip) -> int:
        return math.prod(token_grid(clip, config.vision))

    def layout(
        self, config: ModelConfig, clip: Clip, pieces: Sequence[Patches], tokenizer: Tokenizer | None
    ) -> list[Item]:
        tokens: Any = config.media_tokens
        _, rows, columns = token_grid(clip, config.vision)
        visual = Visual.in_a_row(tokens.image, pieces, rows * columns)
        if config.decoder.rope.sections is not None:
            offsets = np.indices((1, rows, columns)).reshape(3, -1)
            visual = visual._replace(offsets=offsets, advance=max(rows, columns))
        elif config.decoder.looks_ahead:
            visual.offsets[1] = rows * columns - 1
        return [tokens.start, visual, tokens.end]

    def wrappers(self, config: ModelConfig, tokenizer: Tokenizer | None) -> tuple[set[int | None], set[int | None]]:
        tokens: Any = config.media_tokens
        return {tokens.start}, {tokens.end}

    def check_options(self, kind: MediaKind, options: Mapping[str, Any]) -> None:
        checked_options(kind, options, self.options)

    def accepts(self, clip: Clip) -> bool:
        return clip.timestamps is None and not any(side % self.images.factor for side in clip.frames.shape[1:3])

    def read(self, config: ModelConfig, files: Mapping[str, bytes]) -> Self:
        sized = self._with(patch_size=config.vision.patch_size, merge_size=config.vision.merge_size)
        sized = sized._with(temporal_patch_size=config.vision.temporal_patch_size)
        if (fields := find_section(files, "image_processor", IMAGE_FILE)) is None:
            return sized
        fields.expect(patch_size=sized.images.patch_size, do_center_crop=False)
        # Older checkpoints keep some settings with the processor.
        shared = parse_json(files.get(PROCESSOR_FILE, b"{}"), PROCESSOR_FILE)
        return sized.settings_in(Fields({**shared, **fields.values}, fields.source, fields.prefix))

    def files(self) -> dict[str, bytes]:
        names = dict(zip(("processor_class", "image_processor_type"), self.classes, strict=True))
        return {IMAGE_FILE: json.dumps(names | self.settings(), indent=2).encode()}

    def _with(self, **changes: Any) -> Self:
        return dataclasses.replace(self, images=dataclasses.replace(self.images, **changes))


@dataclasses.dataclass(frozen=True)
class ByArea(Stills):
    """Qwen's rule, once a picture is a token wide. The file's budgets count each of a patch's frames."""

    rounds_down: bool = False

    def size_for(self, size: Size, options: Mapping[str, Any], name: str) -> Size:
        factor, (width, height) = self.images.factor, size
        if (short := min(size)) < factor and self.rounds_down:
            size = int(width * (factor / short)), int(height * (factor / short))
        elif short < factor:
            size = round(width * factor / short), round(height * factor / short)
        return image_size(size, self.images.with_options(**options), name)

    def settings_in(self, fields: Fields) -> Self:
        images, frames = self.images, self.images.temporal_patch_size
        fields.expect(do_resize=True, resample=Image.Resampling.BICUBIC)
        fields.expect(merge_size=images.merge_size, temporal_patch_size=frames)
        low, high = read_pixel_range(fields, images.min_pixels * frames, images.max_pixels * frames)
        statistics = read_statistics(fields, images.mean, images.std)
        return self._with(min_pixels=low // frames, max_pixels=max(high // frames, 1), **statistics)

    def settings(self) -> dict[str, Any]:
        images, frames = self.images, self.images.temporal_patch_size
        sizes = {key: getattr(images, key) for key in ("patch_size", "merge_size", "temporal_patch_size")}
        budgets = {"shortest_edge": images.min_pixels * frames, "longest_edge": images.max_pixels * frames}
        return sizes | {"size": budgets, "image_mean": images.mean, "image_std": images.std}


@dataclasses.dataclass(frozen=True)
class ToBudget(Stills):
    """Gemma's rule: every picture is scaled, up or down, to as many tokens as it may have."""

    max_tokens: int = 280
    longest_side: int = 0
    options: ClassVar[tuple[str, ...]] = ("max_soft_tokens", "max_pixels")

    def size_for(self, size: Size, options: Mapping[str, Any], name: str) -> Size:
        side, tokens = self.images.factor, options.get("max_soft_tokens", self.max_tokens)
        tokens = min(tokens, max(options.get("max_pixels", math.inf) // side**2, 1))
        check_ratio(size, name)
        scale = math.sqrt(tokens * side**2 / math.prod(size))
        columns, rows = (math.floor(length * scale / side) for length in size)
        if not columns * rows:
            columns, rows = (max(min(length // min(size), tokens), 1) for length in size)
        if max(columns, rows) * side > self.longest_side:
            raise InputError(f"{name} would be longer than the tower's table of positions; lower max_soft_tokens")
        check_picture_size(fitted := (columns * side, rows * side), f"{name}, once resized,")
        return fitted

    def read(self, config: ModelConfig, files: Mapping[str, bytes]) -> Self:
        longest = config.vision.position_table * config.vision.patch_size
        return dataclasses.replace(super().read(config, files), longest_side=longest)

    def settings_in(self, fields: Fields) -> Self:
        fields.expect(do_resize=True, do_rescale=True, do_normalize=False, resample=Image.Resampling.BICUBIC)
        fields.expect(pooling_kernel_size=self.images.merge_size, rescale_factor=1 / 255)
        return dataclasses.replace(self, max_tokens=fields.integer("max_soft_tokens", self.max_tokens))

    def settings(self) -> dict[str, Any]:
        sizes = {"patch_size": self.images.patch_size, "pooling_kernel_size": self.images.merge_size}
        return sizes | {"max_soft_tokens": self.max_tokens}


@dataclasses.dataclass(frozen=True)
class WholeOrTiled(Stills):
    """LFM2-VL's rule: a picture of more than `max_pixels_tolerance` times its budget is stretched to whole tiles."""

    do_image_splitting: bool = True
    min_image_tokens: int = 64
    max_image_tokens: int = 256
    min_tiles: int = 2
    max_tiles: int = 10
    tile_size: int = 512
    max_pixels_tolerance: float = 2.0
    use_thumbnail: bool = True
    resample: int = Image.Resampling.BILINEAR.value
    options: ClassVar[tuple[str, ...]] = ("max_image_tokens", "max_tiles", "max_pixels")

    def load(self, kind: MediaKind, source: Any, options: Mapping[str, Any]) -> Clip:
        image = shown_image(source, name := source_name(source, "image"), allow_urls=True)
        check_ratio(image.size, name)
        given, side = checked_options(kind, options, self.options), self.images.factor
        cap, linear = given.get("max_pixels", math.inf), self.resample == Image.Resampling.BILINEAR
        most = min(given.get("max_image_tokens", self.max_image_tokens) * side**2, cap)
        tiles = int(min(given.get("max_tiles", self.max_tiles), cap // self.tile_size**2, _MOST_TILES))
        area = math.prod(max(round(length / side) * side, self.images.patch_size) for length in image.size)
        small = fit_area(image.size, side, min(self.min_image_tokens * side**2, most), most, name, least=1)
        whole = resize_frame(pixels := np.asarray(image), small, linear=linear)
        if not self.do_image_splitting or tiles < 2 or area <= most * self.max_pixels_tolerance:
            return Clip(whole[None], None, None, name, 1)
        columns, rows = self._tiling(image.size, tiles)
        stretched = resize_frame(pixels, (columns * self.tile_size, rows * self.tile_size), linear=linear)
        return Clip(stretched[None], None, None, name, 1, overview=whole)

    def cut(self, config: ModelConfig, clip: Clip) -> list[Patches]:
        return [cut_patches(part, config.vision, self.images)[0] for part in self._parts(clip).values()]

    def token_count(self, config: ModelConfig, clip: Clip) -> int:
        return sum(self.piece_tokens(config, clip, ()))

    def piece_tokens(self, config: ModelConfig, clip: Clip, pieces: Sequence[Patches]) -> list[int]:
        return [math.prod(token_grid(part, config.vision)) for part in self._parts(clip).values()]

    def layout(
        self, config: ModelConfig, clip: Clip, pieces: Sequence[Patches], tokenizer: Tokenizer | None
    ) -> list[Item]:
        def marker(text: str) -> int:
            if tokenizer is None or (token := tokenizer.token_id(text)) is None:
                raise InputError(f"this picture needs a tokenizer that has {text}")
            return token

        tokens: Any = config.media_tokens
        items: list[Item] = [marker("<|image_start|>")]
        for text, piece, count in zip(self._parts(clip), pieces, self.piece_tokens(config, clip, pieces), strict=True):
            items += [*map(marker, filter(None, [text])), Visual.in_a_row(tokens.image, [piece], count)]
        return [*items, marker("<|image_end|>")]

    def wrappers(self, config: ModelConfig, tokenizer: Tokenizer | None) -> tuple[set[int | None], set[int | None]]:
        return set(), set()

    def settings_in(self, fields: Fields) -> Self:
        images = self.images
        fields.expect(downsample_factor=images.merge_size, encoder_patch_size=images.patch_size)
        fields.expect(use_image_special_tokens=True)
        readers: Any = {bool: fields.flag, int: fields.integer, float: fields.number}
        own = {key: readers[type(value)](key, value) for key, value in self._own().items()}
        if own["resample"] not in (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC):
            fields.expect(resample=self.resample)
        if own["tile_size"] % images.factor or own["tile_size"] > 4096:
            raise fields.error("tile_size", f"must be a multiple of {images.factor} up to 4096")
        return dataclasses.replace(self, **own)._with(**read_statistics(fields, images.mean, images.std))

    def settings(self) -> dict[str, Any]:
        sizes = {"downsample_factor": self.images.merge_size, "encoder_patch_size": self.images.patch_size}
        return sizes | self._own() | {"image_mean": self.images.mean, "image_std": self.images.std}

    def _own(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("images", "classes")}

    def _tiling(self, size: Size, most: int) -> tuple[int, int]:
        """The columns and rows nearest in shape. Of two as near, the larger if the picture half fills it."""
        counts = range(1, most + 1)
        grids = [
            grid for grid in itertools.product(counts, counts) if min(self.min_tiles, most) <= math.prod(grid) <= most
        ]
        errors = {grid: abs(size[0] / size[1] - grid[0] / grid[1]) for grid in sorted(grids, key=math.prod)}
        first, *others = (grid for grid, error in errors.items() if error == min(errors.values()))
        return [first, *(grid for grid in others if 2 * math.prod(size) > math.prod(grid) * self.tile_size**2)][-1]

    def _parts(self, clip: Clip) -> dict[str, Clip]:
        """What the tower sees, by the marker before it."""
        if clip.overview is None:
            return {"": clip}
        side, (_, height, width, _) = self.tile_size, clip.frames.shape
        frames = {
            f"<|img_row_{top // side + 1}_col_{left // side + 1}|>": clip.frames[
                :, top : top + side, left : left + side
            ]
            for top, left in itertools.product(range(0, height, side), range(0, width, side))
        }
        frames |= {"<|img_thumbnail|>": clip.overview[None]} if self.use_thumbnail else {}
        return {marker: dataclasses.replace(clip, frames=part) for marker, part in frames.items()}
