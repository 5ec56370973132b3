"""The size at which a model sees an image or a video frame. Sizes are (width, height), as in Pillow."""

import math

from zoo.configs.media import ImageSettings, VideoSettings
from zoo.errors import InputError

MAX_ASPECT_RATIO = 200
MAX_PICTURE_PIXELS = 150_000_000

Size = tuple[int, int]

# A frame's share of the clip's budget stays this far above the minimum, leaving room to round its sides down.
_HEADROOM = 1.05


def check_picture_size(size: Size, name: str) -> None:
    width, height = size
    if min(size) < 1:
        raise InputError(f"{name} is {width}x{height}: it has no pixels")
    if width * height > MAX_PICTURE_PIXELS:
        raise InputError(f"{name} is {width}x{height}, more than the limit of {MAX_PICTURE_PIXELS:,} pixels")


def image_size(size: Size, settings: ImageSettings, name: str) -> Size:
    check_ratio(size, name)
    return fit_area(size, settings.factor, settings.min_pixels, settings.max_pixels, name)


def frame_size(size: Size, frame_count: int, settings: VideoSettings, name: str) -> Size:
    """The size of each frame in a clip of `frame_count`, counted before the last is repeated."""
    check_ratio(size, name)
    if settings.rule == "qwen3_vl":
        return _fit_whole_clip(size, frame_count, settings, name)
    return fit_area(
        size, settings.factor, settings.min_pixels, _share(frame_count, settings.min_pixels, settings), name
    )


def _share(frame_count: int, min_pixels: int, settings: VideoSettings) -> int:
    """One frame's even share of the clip's pixels, held between the bounds on a frame."""
    group = settings.temporal_patch_size
    share = max(settings.total_pixels * group // max(frame_count, group), int(min_pixels * _HEADROOM))
    return min(share, settings.max_pixels or share)


def _fit_whole_clip(size: Size, frame_count: int, settings: VideoSettings, name: str) -> Size:
    group, factor = settings.temporal_patch_size, settings.factor
    padded_count = math.ceil(frame_count / group) * group
    low = max(settings.min_total_pixels * group, settings.min_pixels * padded_count)
    high = max(settings.total_pixels * group, low)
    if settings.max_pixels is not None:
        floor = max(settings.min_total_pixels * group, settings.min_pixels)
        high = _share(frame_count, floor, settings) * max(frame_count, group)
    if min(size) < factor:
        scale = factor / min(size)
        size = int(size[0] * scale), int(size[1] * scale)
    return fit_area(size, factor, min(low, high), high, name, padded_count)


def check_ratio(size: Size, name: str) -> None:
    if max(size) > MAX_ASPECT_RATIO * min(size):
        raise InputError(f"{name} is {size[0]}x{size[1]}: one side is more than {MAX_ASPECT_RATIO} times the other")


def fit_area(
    size: Size, factor: int, min_pixels: int, max_pixels: int, name: str, frames: int = 1, least: int = 0
) -> Size:
    """Sides in multiples of `factor` that keep the shape and bring the area of all `frames` within the budget.

    A side is first taken to be at `least` that many multiples. The order of the divisions is the published one:
    another order rounds some sizes differently.
    """
    source_pixels = frames * size[0] * size[1]
    columns, rows = (max(round(side / factor), least) for side in size)
    pixels = frames * columns * rows * factor**2
    if pixels > max_pixels:
        shrink = math.sqrt(source_pixels / max_pixels)
        columns, rows = (math.floor(side / shrink / factor) for side in size)
    elif pixels < min_pixels:
        grow = math.sqrt(min_pixels / source_pixels)
        columns, rows = (math.ceil(side * grow / factor) for side in size)
    fitted = max(columns, 1) * factor, max(rows, 1) * factor
    check_picture_size(fitted, f"{name}, once resized,")
    return fitted
