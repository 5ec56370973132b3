"""How each family wants its images and videos sized, sampled and normalised."""

import dataclasses
import numbers
from collections.abc import Collection, Mapping
from typing import Any, Literal

from zoo.errors import InputError

Channels = tuple[float, float, float]
VideoRule = Literal["qwen3_vl", "qwen2_5_vl", "ling3_vl"]

# Sides are rounded up to reach a minimum area. Were that equal to the maximum, they would overshoot the maximum.
_ROUNDING_MARGIN = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class PatchSettings:
    """What images and videos share. The tower takes (pixels / 255 - mean) / std."""

    patch_size: int
    merge_size: int
    temporal_patch_size: int
    mean: Channels
    std: Channels

    @property
    def factor(self) -> int:
        """The side, in pixels, of the square that becomes one token."""
        return self.patch_size * self.merge_size


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageSettings(PatchSettings):
    """An image is resized to multiples of `factor`, with an area between `min_pixels` and `max_pixels`."""

    min_pixels: int
    max_pixels: int

    def with_options(self, **options: Any) -> "ImageSettings":
        """These settings under one call's `min_pixels` and `max_pixels`. None leaves a budget as it is."""
        changes = checked_options("image", options, ("min_pixels", "max_pixels"))
        _keep_ordered(self, changes, "min_pixels", "max_pixels", margin=_ROUNDING_MARGIN)
        return dataclasses.replace(self, **changes)


@dataclasses.dataclass(frozen=True, kw_only=True)
class VideoSettings(PatchSettings):
    """Budgets for a video, and the `rule` by which a family spends them.

    `min_pixels` and `max_pixels` bound one frame. `min_total_pixels` and `total_pixels` bound the whole clip and
    count each group of `temporal_patch_size` frames once, so every budget is a number of tokens times `factor`².
    `start` and `end` are seconds from the first frame.
    """

    rule: VideoRule
    fps: float
    min_frames: int
    max_frames: int
    total_pixels: int
    min_total_pixels: int = 0
    min_pixels: int = 0
    max_pixels: int | None = None
    start: float | None = None
    end: float | None = None

    def with_options(self, **options: Any) -> "VideoSettings":
        """These settings under one call's budgets. None leaves a budget as it is."""
        known = ("fps", "min_frames", "max_frames", "min_pixels", "max_pixels", "total_pixels", "start", "end")
        changes = checked_options("video", options, known)
        _keep_ordered(self, changes, "min_pixels", "max_pixels", margin=_ROUNDING_MARGIN)
        _keep_ordered(self, changes, "min_frames", "max_frames")
        ceilings = [changes[key] for key in ("max_pixels", "total_pixels") if key in changes]
        settings = dataclasses.replace(self, min_total_pixels=min([self.min_total_pixels, *ceilings]), **changes)
        if settings.end is not None and settings.end <= (settings.start or 0):
            raise InputError(f"video option end ({settings.end:g}) must be after start ({settings.start or 0:g})")
        return settings


def checked_options(kind: str, options: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    checked: dict[str, Any] = {}
    for key, value in options.items():
        if key not in known:
            raise InputError(f"unknown {kind} option {key!r}; the options are {', '.join(known)}")
        if value is None:
            continue
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool) and value < 2**63
        cast: type
        if key in ("start", "end"):
            valid, wanted, cast = is_number and value >= 0, "a number of seconds, 0 or more", float
        elif key == "fps":
            valid, wanted, cast = is_number and value > 0, "a number above 0", float
        else:
            valid, wanted, cast = is_number and value >= 1 and value % 1 == 0, "a whole number of at least 1", int
        if not valid:
            raise InputError(f"{kind} option {key} must be {wanted}, not {value!r}")
        checked[key] = cast(value)
    return checked


def _keep_ordered(settings: PatchSettings, changes: dict[str, Any], low: str, high: str, margin: int = 1) -> None:
    """Where a call moves one bound past the other, move the other along, to `margin` times beyond it."""
    minimum, maximum = (changes.get(key, getattr(settings, key)) for key in (low, high))
    if maximum is None or minimum <= maximum:
        return
    if low in changes and high in changes:
        raise InputError(f"option {low} ({minimum}) is above {high} ({maximum})")
    changes.update({low: max(maximum // margin, 1)} if high in changes else {high: minimum * margin})


_CLIP_STATISTICS: dict[str, Any] = {
    "mean": (0.48145466, 0.4578275, 0.40821073),
    "std": (0.26862954, 0.26130258, 0.27577711),
}
_PAIRS: dict[str, Any] = {"merge_size": 2, "temporal_patch_size": 2}
_QWEN3_VL: dict[str, Any] = _PAIRS | {"patch_size": 16, "mean": (0.5, 0.5, 0.5), "std": (0.5, 0.5, 0.5)}
_QWEN2_5_VL: dict[str, Any] = _PAIRS | {"patch_size": 14} | _CLIP_STATISTICS
_LING3_VL: dict[str, Any] = _PAIRS | {"patch_size": 16} | _CLIP_STATISTICS

QWEN3_VL_IMAGES = ImageSettings(**_QWEN3_VL, min_pixels=64 * 32**2, max_pixels=16_384 * 32**2)
QWEN2_5_VL_IMAGES = ImageSettings(**_QWEN2_5_VL, min_pixels=4 * 28**2, max_pixels=16_384 * 28**2)
LING3_VL_IMAGES = ImageSettings(**_LING3_VL, min_pixels=4 * 32**2, max_pixels=4_096 * 32**2)
GLM_OCR_IMAGES = ImageSettings(**_QWEN2_5_VL, min_pixels=8 * 28**2, max_pixels=7_500 * 28**2)
PADDLEOCR_IMAGES = dataclasses.replace(QWEN2_5_VL_IMAGES, temporal_patch_size=1, min_pixels=384**2, max_pixels=1536**2)
# For towers that take pixels from -1 to 1, and whose budgets are counted in tokens.
HALVES = ImageSettings(**_QWEN3_VL, min_pixels=1, max_pixels=1)

QWEN3_VL_VIDEOS = VideoSettings(
    **_QWEN3_VL,
    rule="qwen3_vl",
    fps=2.0,
    min_frames=4,
    max_frames=768,
    min_total_pixels=2 * 32**2,
    total_pixels=12_288 * 32**2,
)
QWEN2_5_VL_VIDEOS = VideoSettings(
    **_QWEN2_5_VL,
    rule="qwen2_5_vl",
    fps=2.0,
    min_frames=4,
    max_frames=768,
    min_pixels=128 * 28**2,
    max_pixels=768 * 28**2,
    total_pixels=24_576 * 28**2,
)
LING3_VL_VIDEOS = VideoSettings(
    **_LING3_VL,
    rule="ling3_vl",
    fps=2.0,
    min_frames=1,
    max_frames=256,
    min_pixels=42 * 32**2,
    total_pixels=4_608 * 32**2,
)
