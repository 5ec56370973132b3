"""Videos from files or loose frames, as a player shows them and at the size and rate a model wants them."""

import contextlib
import dataclasses
import importlib.util
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from zoo.configs.media import QWEN3_VL_VIDEOS, VideoSettings
from zoo.errors import InputError
from zoo.inputs.animation import Animation, is_animation
from zoo.inputs.cells import file_in, from_cell
from zoo.inputs.images import shown_image
from zoo.inputs.preprocessor import Clip
from zoo.inputs.resampling import resize_frame
from zoo.inputs.sampling import Timeline, sample_frames
from zoo.inputs.sizing import Size, frame_size
from zoo.inputs.sources import is_file_source, open_source, source_name

MAX_DOWNLOAD_BYTES = 4 * 2**30
MAX_KEPT_PIXELS = 2**31
DEFAULT_FPS = 2.0


@dataclasses.dataclass(frozen=True, eq=False, init=False)
class Video:
    """Frames and their times. A model that is given one sees every frame, with no further sampling.

    Args:
        frames: An array [n, h, w, channels], or a list of anything `read_image` takes, all of one size.
        timestamps: Ascending seconds [n]. By default the frames are 1 / `fps` apart, starting at 0.
        fps: Frames a second. By default the mean rate of `timestamps`, or 2 without them.

    Attributes:
        frames: uint8 [n, h, w, 3].
        timestamps: float64 [n].
    """

    frames: np.ndarray
    timestamps: np.ndarray
    fps: float

    def __init__(self, frames: Any, timestamps: Any = None, fps: float | None = None) -> None:
        frames = _frame_sequence(frames, "<video>")
        if not (isinstance(frames, np.ndarray) and frames.dtype == np.uint8 and frames.shape[3] == 3):
            frames = np.stack(list(_read_frames(frames, range(len(frames)), "<video>", allow_urls=True)))
        rate = QWEN3_VL_VIDEOS.with_options(fps=DEFAULT_FPS if fps is None else fps).fps
        times = np.arange(len(frames)) / rate if timestamps is None else _checked_timestamps(timestamps, len(frames))
        if fps is None and times[-1] > times[0]:
            rate = float((len(times) - 1) / (times[-1] - times[0]))
        for field, value in (("frames", frames), ("timestamps", times), ("fps", rate)):
            object.__setattr__(self, field, value)

    def __repr__(self) -> str:
        count, height, width, _ = self.frames.shape
        return f"Video({count} frames of {width}x{height}, {self.timestamps[0]:g} to {self.timestamps[-1]:g} s)"


def read_video(
    source: Any,
    *,
    fps: float | None = DEFAULT_FPS,
    min_frames: int | None = None,
    max_frames: int = 768,
    max_pixels: int | None = None,
    start: float | None = None,
    end: float | None = None,
    allow_urls: bool = True,
) -> Video:
    """Frames spread evenly over a video, as a player shows them.

    Args:
        source: A path, bytes, a binary file, or a data, file or http(s) URL; or a `Video`, a list of images or
            an array [n, h, w, channels], whose frames are all kept.
        fps: Frames to take from each second of a file, or None for all of them. For loose frames, their rate.
        min_frames: Take this many (4 by default) from a short file, if it has them.
        max_frames: Spread no more than this many over a long file.
        max_pixels: Shrink larger frames to this area as they are decoded.
        start: Skip what is shown before this second. Timestamps still count from the video's first frame.
        end: Skip what is shown from this second on.
        allow_urls: Whether http(s) URLs may be fetched.
    """
    name = source_name(source, "video")
    if fps is None and is_file_source(file_in(source)):
        min_frames = max_frames
    settings = QWEN3_VL_VIDEOS.with_options(
        fps=fps, min_frames=min_frames, max_frames=max_frames, max_pixels=max_pixels, start=start, end=end
    )
    with _select(source, settings, name, allow_urls) as chosen:
        width, height = chosen.size
        shrink = min(math.sqrt((settings.max_pixels or math.inf) / (width * height)), 1)
        size = max(int(width * shrink), 1), max(int(height * shrink), 1)
        frames = _collect(chosen.frames, len(chosen.timestamps), size, name, antialias=True)
    return Video(frames, chosen.timestamps, chosen.fps)


def load_video(source: Any, settings: VideoSettings) -> Clip:
    """The frames that the model sees. Loose frames are taken to be `settings.fps` a second."""
    name = source_name(source, "video")
    with _select(source, settings, name, allow_urls=True) as chosen:
        count = len(chosen.timestamps)
        repeats = -count % settings.temporal_patch_size
        size = frame_size(chosen.size, count, settings, name)
        frames = _collect(chosen.frames, count + repeats, size, name, antialias=settings.rule != "ling3_vl")
    timestamps = np.pad(chosen.timestamps, (0, repeats), "edge")
    return Clip(frames, timestamps, chosen.fps, name, frame_count=count)


@dataclasses.dataclass(frozen=True, eq=False)
class _Selection:
    """What is known of the chosen frames before they are decoded, and an iterator that decodes them."""

    frames: Iterator[np.ndarray]
    timestamps: np.ndarray
    fps: float
    size: Size


@contextlib.contextmanager
def _select(source: Any, settings: VideoSettings, name: str, allow_urls: bool) -> Iterator[_Selection]:
    if not is_file_source(source := file_in(source)):
        yield _select_loose(source, settings, name, allow_urls)
        return
    with open_source(source, name, max_bytes=MAX_DOWNLOAD_BYTES, allow_urls=allow_urls) as file:
        reader = Animation if is_animation(file) else _video_reader(name)
        video = reader(file, name, settings.start, settings.end)
        sample = sample_frames(video.timeline, settings, name)
        yield _Selection(video.frames(sample.indices), sample.timestamps, sample.fps, video.size)


def _video_reader(name: str) -> Any:
    if importlib.util.find_spec("av") is None:
        raise InputError(f"reading {name} needs PyAV: pip install av, or pass a list of frames")
    from zoo.inputs.video_file import VideoFile

    return VideoFile


def _select_loose(source: Any, settings: VideoSettings, name: str, allow_urls: bool) -> _Selection:
    frames: Sequence[Any] | np.ndarray
    if isinstance(source, Video):
        frames, times, fps = source.frames, source.timestamps, source.fps
    else:
        frames, fps = _frame_sequence(source, name), settings.fps
        times = np.arange(len(frames)) / fps
    first, timeline = Timeline(times, times[-1] + 1 / fps, fps).window(settings.start, settings.end, name)
    count = len(timeline.times)
    if count > settings.max_frames:
        raise InputError(
            f"{name} has {count} frames, more than max_frames ({settings.max_frames}); "
            "loose frames are never dropped, so pass fewer or raise max_frames"
        )
    shown = _read_frames(frames, range(first, first + count), name, allow_urls)
    first_frame = next(shown)
    size = first_frame.shape[1], first_frame.shape[0]
    return _Selection(itertools.chain([first_frame], shown), timeline.times, fps, size)


def _frame_sequence(source: Any, name: str) -> Sequence[Any] | np.ndarray:
    if hasattr(source := from_cell(source), "__array__"):
        source = np.asarray(source)
        if source.ndim != 4 or not 1 <= source.shape[3] <= 4:
            raise InputError(f"{name} has shape {source.shape}; a video array is [frames, height, width, channels]")
    elif not isinstance(source, list | tuple):
        raise InputError(
            f"{name} is a {type(source).__name__}; a video is a path, URL, bytes, binary file, list of frames or array"
        )
    if not len(source):
        raise InputError(f"{name} has no frames")
    return source


def _read_frames(
    frames: Sequence[Any] | np.ndarray, indices: range, name: str, allow_urls: bool
) -> Iterator[np.ndarray]:
    size = None
    for index in indices:
        frame_name = f"frame {index} of {name}"
        if is_file_source(frames[index]):
            frame_name += f" ({source_name(frames[index], 'image')})"
        image = shown_image(frames[index], frame_name, allow_urls=allow_urls)
        size = size or image.size
        if image.size != size:
            raise InputError(f"{frame_name} is {image.width}x{image.height}, but the first is {size[0]}x{size[1]}")
        yield np.asarray(image)


def _checked_timestamps(timestamps: Any, count: int) -> np.ndarray:
    with contextlib.suppress(TypeError, ValueError):
        times = np.array(timestamps, np.float64)
        if times.shape == (count,) and np.isfinite(times).all() and (np.diff(times, prepend=0) >= 0).all():
            return times
    raise InputError(f"timestamps must be {count} ascending numbers of seconds, 0 or more: one for each frame")


def _collect(frames: Iterable[np.ndarray], count: int, size: Size, name: str, *, antialias: bool) -> np.ndarray:
    """uint8 [count, h, w, 3]: each frame resized as it arrives, and the last repeated to fill what is left."""
    width, height = size
    if count * width * height > MAX_KEPT_PIXELS:
        raise InputError(
            f"{name}: {count} frames of {width}x{height} are more than the limit of {MAX_KEPT_PIXELS:,} pixels; "
            "lower max_frames or max_pixels"
        )
    kept = np.empty((count, height, width, 3), np.uint8)
    for index, frame in enumerate(frames):
        kept[index] = resize_frame(frame, size, antialias=antialias)
    kept[index + 1 :] = kept[index]
    return kept
