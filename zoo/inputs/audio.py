"""Recordings from files or arrays, as one channel at 16 kHz, and the quiet points at which a long one is cut."""

import dataclasses
import importlib
import importlib.util
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from zoo.arguments import whole_number
from zoo.configs.media import checked_options
from zoo.errors import InputError
from zoo.inputs.cells import file_in
from zoo.inputs.sources import is_file_source, open_source, source_name

RATE = 16_000
MAX_SECONDS = 4 * 3600
MAX_DOWNLOAD_BYTES = 4 * 2**30
# The options of a recording.
SPAN = ("start", "end")
RATES, MOST_CHANNELS = range(1000, 768_001), 64
# Floats may overshoot 1, but not as far as samples that were never divided by 32,768.
_LOUDEST = 100
_PAUSE = RATE // 5


@dataclasses.dataclass(frozen=True, eq=False, init=False)
class Audio:
    """Samples and their rate.

    Args:
        samples: [n], or with channels on the shorter of two axes. Floats run from -1 to 1; int16, int32 and uint8
            fill their range.
        rate: Samples a second.

    Attributes:
        samples: float32 [n], the mean of the channels.
    """

    samples: np.ndarray
    rate: int
    name: str

    def __init__(self, samples: Any, rate: int, name: str = "<audio>") -> None:
        if (rate := whole_number("rate", rate)) not in RATES:
            raise InputError(f"{name} has {rate:,} samples a second; the limits are {RATES[0]:,} and {RATES[-1]:,}")
        for field, value in (("samples", _one_channel(samples, name)), ("rate", rate), ("name", name)):
            object.__setattr__(self, field, value)

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate

    def __repr__(self) -> str:
        return f"Audio({self.seconds:g} s at {self.rate} Hz)"


def audio_in(source: Any) -> Any:
    """Data sets give a decoded recording as {"array", "sampling_rate"}. Any other source stays as it is."""
    if isinstance(source, Mapping) and source.keys() >= {"array", "sampling_rate"}:
        return Audio(source["array"], source["sampling_rate"])
    return source


def read_audio(source: Any, *, start: float | None = None, end: float | None = None, allow_urls: bool = True) -> Audio:
    """The mean of a recording's channels at 16 kHz, from second `start` to second `end`.

    Args:
        source: A sound or video file, as a path, bytes, a binary file, or a data, file or http(s) URL; or an `Audio`.
        allow_urls: Whether http(s) URLs may be fetched.
    """
    span, source = checked_options("audio", {"start": start, "end": end}, SPAN), audio_in(file_in(source))
    name = source_name(source, "audio")
    first, last = round(span.get("start", 0) * RATE), round(span["end"] * RATE) if "end" in span else None
    if isinstance(source, Audio):
        blocks = [source.samples] if source.rate == RATE else _decoding(name).resampled(source)
        return _between(blocks, first, last, name)
    if not is_file_source(source):
        raise InputError(f"{name} is a {type(source).__name__}; a recording is a file, or zoo.Audio(samples, rate)")
    with (
        open_source(source, name, max_bytes=MAX_DOWNLOAD_BYTES, allow_urls=allow_urls) as file,
        _decoding(name).decoded(file, name) as (seconds, blocks),
    ):
        _check_length(min(seconds, span.get("end", seconds)) - first / RATE, name)
        return _between(blocks, first, last, name)


def quiet_spans(samples: np.ndarray, most: int) -> list[tuple[int, int]]:
    """(start, stop) of at most `most` samples each. A span ends in the quietest pause of its later half."""
    cuts = [0]
    while len(samples) - cuts[-1] > most:
        low = cuts[-1] + most // 2
        # No span is a scrap, the last one included.
        high = min(cuts[-1] + most, len(samples) - most // 4)
        energy = np.cumsum(np.square(samples[low:high], dtype=np.float64))
        pauses = energy[_PAUSE:] - energy[:-_PAUSE]
        # Of equally quiet ones, the last.
        cuts.append(low + len(pauses) - int(pauses[::-1].argmin()) + _PAUSE // 2)
    return list(itertools.pairwise([*cuts, len(samples)]))


def _decoding(name: str) -> Any:
    if importlib.util.find_spec("av") is None:
        raise InputError(f"reading {name} needs PyAV: install the `audio` extra, or pip install av")
    return importlib.import_module("zoo.inputs.audio_file")


def _between(blocks: Iterable[np.ndarray], first: int, last: int | None, name: str) -> Audio:
    kept, passed = [], 0
    for block in blocks:
        if len(part := block[max(first - passed, 0) : None if last is None else last - passed]):
            kept.append(part)
        passed += len(block)
        _check_length((min(passed, last or passed) - first) / RATE, name)
        if last is not None and passed >= last:
            break
    if not kept:
        raise InputError(f"{name} has no sound{' between start and end' if first or last is not None else ''}")
    return Audio(np.concatenate(kept), RATE, name)


def _check_length(seconds: float, name: str) -> None:
    if seconds > MAX_SECONDS:
        raise InputError(f"{name} is longer than the limit of {MAX_SECONDS // 3600} hours; take parts by start and end")


def _one_channel(samples: Any, name: str) -> np.ndarray:
    try:
        array = np.asarray(samples)
    except (TypeError, ValueError) as error:
        raise InputError(f"the samples of {name} form no array: {error}") from None
    if array.ndim not in (1, 2) or not array.size or (array.ndim == 2 and min(array.shape) > MOST_CHANNELS):
        raise InputError(f"the samples of {name} must be [n] or [n, channels], and are {list(array.shape)}")
    if array.dtype.name in ("int16", "int32", "uint8"):
        scale = np.float32(2 ** (8 * array.itemsize - 1))
        array = array / scale - (array.dtype.kind == "u")
    if array.dtype.kind != "f" or not -_LOUDEST <= array.min() <= array.max() <= _LOUDEST:
        raise InputError(f"the samples of {name} must be floats from -1 to 1, or int16, int32 or uint8")
    array = array.astype(np.float32, copy=False)
    return array if array.ndim == 1 else array.mean(axis=int(array.shape[0] >= array.shape[1]))
