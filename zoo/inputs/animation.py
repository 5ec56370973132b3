"""Animated AVIF and WebP, which FFmpeg reads as one frame, or without their transparency, or not at all."""

import re
from collections.abc import Iterator
from typing import IO

import numpy as np
from PIL import Image

from zoo.errors import InputError
from zoo.inputs.images import decoding, shown_image
from zoo.inputs.sampling import MAX_FRAMES, Timeline

_OPENING = re.compile(rb"(?s)....ftyp(avi[fs]|(....){2,8}avis)|RIFF....WEBP")
# Browsers show a frame for this long if it states no time.
_USUAL_MILLISECONDS = 100


def is_animation(file: IO[bytes]) -> bool:
    opening = file.read(48)
    file.seek(0)
    return _OPENING.match(opening) is not None


class Animation:
    """As `VideoFile`. Pillow tells a frame's duration only by decoding it, so the frames are decoded twice."""

    def __init__(self, file: IO[bytes], name: str, start: float | None, end: float | None) -> None:
        self._name = name
        with decoding(name):
            self._image = Image.open(file, formats=["AVIF", "WEBP"])
            if (count := getattr(self._image, "n_frames", 1)) > MAX_FRAMES:
                raise InputError(f"{name} has {count:,} frames, more than the limit of {MAX_FRAMES:,}")
            self.size = self._shown(0).size
            durations = np.array([self._duration(index) for index in range(count)]) / 1000
        rate = float(1 / durations[0]) if np.all(durations == durations[0]) else None
        whole = Timeline(np.cumsum(durations) - durations, float(durations.sum()), rate)
        self._first, self.timeline = whole.window(start, end, name)

    def frames(self, indices: np.ndarray) -> Iterator[np.ndarray]:
        """uint8 [h, w, 3] for each of the ascending `indices` into the timeline."""
        with decoding(self._name):
            for index in indices + self._first:
                yield np.asarray(self._shown(int(index)))

    def _duration(self, index: int) -> float:
        self._image.seek(index)
        self._image.load()
        return self._image.info.get("duration") or _USUAL_MILLISECONDS

    def _shown(self, index: int) -> Image.Image:
        self._image.seek(index)
        return shown_image(self._image, self._name, allow_urls=False)
