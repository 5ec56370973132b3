"""Media settings in and out of a checkpoint's processor files."""

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any

from zoo.configs.fields import Fields, parse_json
from zoo.configs.media import ImageSettings, PatchSettings, VideoSettings

IMAGE_FILE = "preprocessor_config.json"
VIDEO_FILE = "video_preprocessor_config.json"
PROCESSOR_FILE = "processor_config.json"

_BICUBIC = 3
_UNBOUNDED = 2**62
# Qwen2.5-VL's processor states a context length, of which a video may fill this share.
_CONTEXT_SHARE = 0.9


def read_image_settings(files: Mapping[str, bytes], defaults: ImageSettings) -> ImageSettings:
    """The settings in a checkpoint's processor files (name -> content), with `defaults` for what they leave out."""
    fields = find_section(files, "image_processor", IMAGE_FILE)
    if fields is None:
        return defaults
    low, high = read_pixel_range(fields, defaults.min_pixels, defaults.max_pixels)
    return ImageSettings(**_read_patch_settings(fields, defaults), min_pixels=low, max_pixels=high)


def read_video_settings(files: Mapping[str, bytes], defaults: VideoSettings) -> VideoSettings:
    """Like `read_image_settings`. An image processor's file lends its patches and statistics, but not its budgets."""
    fields = find_section(files, "video_processor", VIDEO_FILE)
    if fields is None:
        fields = find_section(files, "image_processor", IMAGE_FILE)
        return defaults if fields is None else dataclasses.replace(defaults, **_read_patch_settings(fields, defaults))

    fields.expect(num_frames=None)
    max_frames = fields.integer("max_frames", defaults.max_frames)
    settings = dataclasses.replace(
        defaults,
        **_read_patch_settings(fields, defaults),
        fps=fields.number("fps", defaults.fps),
        min_frames=min(fields.integer("min_frames", defaults.min_frames), max_frames),
        max_frames=max_frames,
    )
    read_budgets = _read_clip_budgets if settings.rule == "qwen3_vl" else _read_frame_budgets
    return read_budgets(fields, settings)


def find_section(files: Mapping[str, bytes], section: str, own_file: str) -> Fields | None:
    """As in transformers, a section of processor_config.json wins over the separate file."""
    if PROCESSOR_FILE in files:
        processor = Fields(parse_json(files[PROCESSOR_FILE], PROCESSOR_FILE), PROCESSOR_FILE)
        if section in processor:
            return processor.section(section)
    return Fields(parse_json(files[own_file], own_file), own_file) if own_file in files else None


def _read_patch_settings(fields: Fields, defaults: PatchSettings) -> dict[str, Any]:
    for key in ("image_processor_type", "video_processor_type"):
        if key in fields and not str(fields.get(key)).startswith(("Qwen", "Bailing")):
            raise fields.error(key, f"is {fields.get(key)!r}, which is not implemented; only Qwen's and Ling's are")
    fields.expect(do_resize=True, do_center_crop=False, do_pad=False, resample=_BICUBIC)
    sizes = {
        key: fields.integer(key, getattr(defaults, key)) for key in ("patch_size", "merge_size", "temporal_patch_size")
    }
    return sizes | read_statistics(fields, defaults.mean, defaults.std)


def read_statistics(fields: Fields, mean: tuple[float, ...], std: tuple[float, ...]) -> dict[str, Any]:
    """The "mean" and "std" of pixels / 255, with these defaults."""
    fields.expect(do_rescale=True, do_normalize=True)
    if not math.isclose(fields.number("rescale_factor", 1 / 255), 1 / 255, rel_tol=1e-6):
        fields.expect(rescale_factor=1 / 255)
    std = _read_channels(fields, "image_std", std)
    if min(std) <= 0:
        raise fields.error("image_std", f"must be above 0, not {list(std)}")
    return {"mean": _read_channels(fields, "image_mean", mean), "std": std}


def _read_channels(fields: Fields, key: str, default: tuple[float, ...]) -> tuple[float, ...]:
    if isinstance(fields.get(key, default), int | float):
        return (fields.number(key, positive=False),) * 3
    values = fields.numbers(key, default)
    if len(values) != 3:
        raise fields.error(key, f"must have one number for each of 3 channels, not {list(values)}")
    return values


def read_pixel_range(fields: Fields, low: int, high: int, *, only_size: bool = False) -> tuple[int, int]:
    """`shortest_edge` and `longest_edge` are areas despite their names; the older spellings win over them."""
    size = fields.section("size", {})
    size.expect(height=None, width=None, max_height=None, max_width=None)
    low, high = _area(size, "shortest_edge", low, minimum=0), _area(size, "longest_edge", high)
    for section in (size,) if only_size else (size, fields):
        low, high = _area(section, "min_pixels", low, minimum=0), _area(section, "max_pixels", high)
    return min(low, high), high


def _area(fields: Fields, key: str, default: int, *, minimum: int = 1) -> int:
    """A budget may be as large as it likes: the limits are on the pictures that come of it."""
    return fields.integer(key, default, minimum=minimum, maximum=2**63)


def _read_clip_budgets(fields: Fields, settings: VideoSettings) -> VideoSettings:
    """Qwen3-VL's `size` bounds the pixels of all frames together."""
    group = settings.temporal_patch_size
    low, high = read_pixel_range(
        fields, settings.min_total_pixels * group, settings.total_pixels * group, only_size=True
    )
    if fields.flag("cap_pixels_per_frame", False):
        max_pixels = fields.integer("max_video_tokens", 768) * settings.factor**2
        settings = dataclasses.replace(settings, max_pixels=max_pixels)
    return dataclasses.replace(settings, min_total_pixels=low // group, total_pixels=max(high // group, 1))


def _read_frame_budgets(fields: Fields, settings: VideoSettings) -> VideoSettings:
    total = settings.total_pixels
    if fields.flag("cap_pixels_per_frame", False):
        total = int(fields.integer("max_video_tokens", 128_000) * settings.factor**2 * _CONTEXT_SHARE)
    total = _area(fields, "total_pixels", total)
    low, high = read_pixel_range(fields, settings.min_pixels, settings.max_pixels or _UNBOUNDED)
    max_pixels = None if high == _UNBOUNDED else high
    return dataclasses.replace(settings, min_pixels=low, max_pixels=max_pixels, total_pixels=total)


_CLASS_NAMES = {  # Of the processor, the image processor and the video processor.
    "qwen3_vl": ("Qwen3VLProcessor", "Qwen2VLImageProcessor", "Qwen3VLVideoProcessor"),
    "qwen2_5_vl": ("Qwen2_5_VLProcessor", "Qwen2VLImageProcessor", "Qwen2VLVideoProcessor"),
    "ling3_vl": ("BailingMM2Processor", "BailingMM2ImageProcessor", None),
}


def settings_files(images: ImageSettings, videos: VideoSettings) -> dict[str, bytes]:
    """File name -> content of the processor files that describe these settings. `start` and `end` are not saved."""
    processor, image_processor, video_processor = _CLASS_NAMES[videos.rule]
    image_values = {"image_processor_type": image_processor, "size": _size(images.min_pixels, images.max_pixels)}
    video_values = {
        "video_processor_type": video_processor,
        "do_sample_frames": True,
        "fps": videos.fps,
        "min_frames": videos.min_frames,
        "max_frames": videos.max_frames,
        **_video_budgets(videos),
    }

    def content(settings: PatchSettings, values: Mapping[str, Any]) -> bytes:
        shared = {
            "processor_class": processor,
            "patch_size": settings.patch_size,
            "merge_size": settings.merge_size,
            "temporal_patch_size": settings.temporal_patch_size,
            "image_mean": settings.mean,
            "image_std": settings.std,
        }
        present = {key: value for key, value in {**shared, **values}.items() if value is not None}
        return (json.dumps(present, indent=2, sort_keys=True) + "\n").encode()

    return {IMAGE_FILE: content(images, image_values), VIDEO_FILE: content(videos, video_values)}


def _size(low: int, high: int | None) -> dict[str, int | None]:
    return {"shortest_edge": low, "longest_edge": high}


def _video_budgets(videos: VideoSettings) -> dict[str, Any]:
    if videos.rule == "qwen3_vl":
        group = videos.temporal_patch_size
        return {
            "size": _size(videos.min_total_pixels * group, videos.total_pixels * group),
            "cap_pixels_per_frame": videos.max_pixels is not None,
            "max_video_tokens": videos.max_pixels and max(videos.max_pixels // videos.factor**2, 1),
        }
    # transformers can only approximate the total, through a whole number of tokens.
    return {
        "size": _size(videos.min_pixels, videos.max_pixels),
        "total_pixels": videos.total_pixels,
        "cap_pixels_per_frame": True,
        "max_video_tokens": math.ceil(videos.total_pixels / videos.factor**2 / _CONTEXT_SHARE),
    }
