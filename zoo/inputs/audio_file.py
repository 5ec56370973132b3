"""The sound of a file, block by block, as one channel at 16 kHz. Importing this module imports PyAV."""

import contextlib
import itertools
import warnings
from collections.abc import Iterable, Iterator
from typing import IO, Any

import av
import numpy as np

from zoo.errors import InputError
from zoo.inputs.audio import MOST_CHANNELS, RATE, RATES, Audio
from zoo.inputs.containers import is_cut_off
from zoo.inputs.ffmpeg import DamageError, open_container, reporting_damage

# FFmpeg guesses the length of these from their first frames, and players pass over tags between the frames.
_BARE_STREAMS = ("mp3", "aac")
_SOUND_FORMATS = ("wav", "w64", "flac", "ogg", "aiff", "caf", "amr", *_BARE_STREAMS)
_VIDEO_FORMATS = ("mov", "matroska", "mpegts", "flv", "avi", "asf", "mpeg")
_SAMPLES_AT_ONCE = 2**16


@contextlib.contextmanager
def decoded(file: IO[bytes], name: str) -> Iterator[tuple[float, Iterator[np.ndarray]]]:
    """The seconds that the file states, or else 0, and float32 blocks of its default track."""
    with reporting_damage(name), open_container(file, name, _SOUND_FORMATS + _VIDEO_FORMATS, "a recording") as opened:
        if not opened.streams.audio:
            raise InputError(f"{name} has no sound track")
        stream = max(opened.streams.audio, key=lambda one: bool(one.disposition & one.disposition.default))
        if stream.codec_context is None:
            raise InputError(f"{name} uses an audio codec that this build of FFmpeg cannot decode")
        position = file.tell()
        if is_cut_off(file, opened.format.name):
            raise DamageError("it ends in the middle of its data")
        file.seek(position)
        stated = 0 if opened.format.name in _BARE_STREAMS else (stream.duration or 0) * stream.time_base
        yield float(stated), _at_our_rate(_frames(stream, name))


def resampled(audio: Audio) -> Iterator[np.ndarray]:
    def frame(start: int) -> av.AudioFrame:
        block = np.ascontiguousarray(audio.samples[None, start : start + _SAMPLES_AT_ONCE])
        made = av.AudioFrame.from_ndarray(block, "flt", "mono")
        made.sample_rate = audio.rate
        return made

    return _at_our_rate(map(frame, range(0, len(audio.samples), _SAMPLES_AT_ONCE)))


def _frames(stream: Any, name: str) -> Iterator[av.AudioFrame]:
    kind, samples, skipped = stream.container.format.name, 0, 0
    for packet in stream.container.demux(stream):
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            if kind not in _BARE_STREAMS:
                raise
            frames, skipped = [], skipped + 1
        for frame in frames:
            if frame.sample_rate not in RATES or frame.layout.nb_channels > MOST_CHANNELS:
                raise InputError(
                    f"{name} has {frame.layout.nb_channels} channels at {frame.sample_rate:,} Hz; "
                    f"the limits are {MOST_CHANNELS}, and {RATES[0]:,} to {RATES[-1]:,}"
                )
            samples += frame.samples
            yield frame
    if kind == "flac" and samples < (stream.duration or 0):
        raise DamageError("it has fewer samples than it states")
    if skipped:
        warnings.warn(f"{skipped} frames of {name} cannot be decoded, and are left out", stacklevel=2)


def _at_our_rate(frames: Iterable[av.AudioFrame]) -> Iterator[np.ndarray]:
    # Files that were joined change their rate or their channels on the way.
    for _, run in itertools.groupby(frames, lambda frame: (frame.sample_rate, frame.layout.name, frame.format.name)):
        resampler = av.AudioResampler("flt", rate=RATE)
        for frame in itertools.chain(run, [None]):
            for block in resampler.resample(frame):
                yield block.to_ndarray().reshape(block.samples, -1).mean(axis=1)
