"""Chosen frames of a video file, as a player shows them. Importing this module imports PyAV.

A file is read twice. The first pass lists its packets without decoding them, which gives every frame's time whatever
the header claims. The second decodes only the packets between each chosen frame and the keyframe before it.
"""

import contextlib
import itertools
from array import array
from collections.abc import Iterable, Iterator
from typing import IO, Any

import av
import numpy as np

from zoo.errors import InputError
from zoo.inputs.containers import is_cut_off
from zoo.inputs.ffmpeg import DamageError, open_container, reporting_damage
from zoo.inputs.sampling import Timeline
from zoo.inputs.screen import Screen
from zoo.inputs.sizing import MAX_PICTURE_PIXELS, check_picture_size

# In these, each packet carries its frame's presentation time. The others must be decoded to learn the times.
_TIMED_FORMATS = ("mov", "matroska", "mpegts", "flv")
_OTHER_FORMATS = ("avi", "asf", "gif", "apng", "mpeg", "mpegvideo", "h264", "hevc")
_DECODER_OPTIONS = {"max_pixels": str(MAX_PICTURE_PIXELS)}
# FFmpeg's own VP8 and VP9 decoders drop the alpha plane.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
# Some formats land after the time that was asked for, so an earlier time is tried next.
_SEEK_MARGINS_SECONDS = (0, 30)


class VideoFile:
    """The frames of a file from `start` to `end` seconds: their `timeline`, and the `size` at which they are shown."""

    _timed: bool

    def __init__(self, file: IO[bytes], name: str, start: float | None, end: float | None) -> None:
        self._file, self._name = file, name
        with reporting_damage(self._name):
            self._read_header()
            whole = self._list_packets(start, end) if self._timed else None
            self._timed = whole is not None
            self._first, self.timeline = (whole or self._list_frames()).window(start, end, name)

    def frames(self, indices: np.ndarray) -> Iterator[np.ndarray]:
        """uint8 [h, w, 3] for each of the ascending `indices` into the timeline; upright, but not yet at `size`."""
        distinct, repeats = np.unique(indices + self._first, return_counts=True)
        with reporting_damage(self._name):
            decoded = self._frames_by_time(distinct) if self._timed else self._frames_by_count(distinct)
            for frame, count in zip(decoded, repeats, strict=True):
                yield from itertools.repeat(self._screen.show(frame), count)

    @contextlib.contextmanager
    def _open(self) -> Iterator[Any]:
        """The video stream, at its start."""
        with open_container(self._file, self._name, _TIMED_FORMATS + _OTHER_FORMATS, "a video") as container:
            streams = [one for one in container.streams.video if not one.disposition & one.disposition.attached_pic]
            if not streams:
                raise InputError(f"{self._name} has no video stream")
            # A still that stands for the video may come first, as in an image sequence.
            stream = max(streams, key=lambda one: (one.frames != 1, bool(one.disposition & one.disposition.default)))
            if stream.codec_context is None:
                raise InputError(f"{self._name} uses a video codec that this build of FFmpeg cannot decode")
            yield stream

    def _read_header(self) -> None:
        with self._open() as stream:
            format_name = stream.container.format.name
            self._tick = float(stream.time_base)
            self._stated_rates = [float(rate) for rate in (stream.average_rate, stream.guessed_rate) if rate]
            pixel_aspect = stream.sample_aspect_ratio or 1
            frame = next(_decode(_decoder(stream), _from_first_keyframe(stream)), None)
        if is_cut_off(self._file, format_name):
            raise DamageError("it ends in the middle of its data")
        if frame is None:
            raise DamageError("it has no frames")
        self._origin = frame.pts or 0
        self._timed = frame.pts is not None and format_name.split(",")[0] in _TIMED_FORMATS
        self._screen = Screen(frame, pixel_aspect, self._name)
        self.size = self._screen.size
        check_picture_size(self.size, self._name)

    def _packets(self, start: float | None) -> Iterator[tuple[Any, Any]]:
        """(stream, packet), from a keyframe at or before `start`. The same `start` gives the same packets."""
        for margin in _SEEK_MARGINS_SECONDS:
            if start is None or start <= margin:
                break
            with self._open() as stream:
                try:
                    stream.container.seek(self._origin + min(int((start - margin) / self._tick), 2**60), stream=stream)
                except av.FFmpegError:
                    break
                packets = _from_first_keyframe(stream)
                first = next(packets, None)
                if first is not None and first.pts is not None and (first.pts - self._origin) * self._tick <= start:
                    yield from ((stream, packet) for packet in itertools.chain([first], packets))
                    return
        with self._open() as stream:
            yield from ((stream, packet) for packet in _from_first_keyframe(stream))

    def _list_packets(self, start: float | None, end: float | None) -> Timeline | None:
        """None if some packet lacks a time after all."""
        ticks, keyframes, shown = array("q"), array("q"), array("q")
        last, outlasts_end = (self._origin, 0), False
        for index, (_, packet) in enumerate(self._packets(start)):
            if packet.pts is None:
                return None
            if packet.is_corrupt:
                raise DamageError("a frame is incomplete")
            # No frame is shown before it is decoded, so nothing after this packet falls before `end`.
            if end is not None and packet.dts is not None and (packet.dts - self._origin - 1) * self._tick > end:
                outlasts_end = True
                break
            ticks.append(packet.pts)
            if packet.is_keyframe:
                keyframes.append(index)
            if not packet.is_discard and packet.pts >= max(self._origin, ticks[0]):
                shown.append(index)
                last = max(last, (packet.pts, packet.duration or 0))
        if not shown:
            return None
        self._start, self._packet_ticks, self._keyframes = start, np.array(ticks), np.array(keyframes)
        self._frame_ticks, first_of_each = np.unique(self._packet_ticks[shown], return_index=True)
        self._frame_packets = np.array(shown)[first_of_each]
        times = (self._frame_ticks - self._origin) * self._tick
        if end is not None and (outlasts_end or times[-1] >= end):
            # Past `end`, frames that are decoded early but shown late would look like gaps in a constant rate.
            times = times[: max(int(np.searchsorted(times, end)), 1)]
            return self._timeline(times, end - times[-1])
        return self._timeline(times, last[1] * self._tick)

    def _list_frames(self) -> Timeline:
        ticks: list[Any] = []
        last_duration = 0
        for frame in self._every_frame():
            ticks.append(frame.pts)
            last_duration = getattr(frame, "duration", 0)
        if None in ticks or len(set(ticks)) < len(ticks):
            rate = self._stated_rates[-1] if self._stated_rates else 25.0
            return Timeline(np.arange(len(ticks)) / rate, len(ticks) / rate, rate)
        # A decoder returns frames in the order shown, even where their times were stored in the order decoded.
        return self._timeline((np.sort(ticks) - min(ticks)) * self._tick, (last_duration or 0) * self._tick)

    def _timeline(self, times: np.ndarray, last_duration: float) -> Timeline:
        """Where the times are those of a constant rate rounded to the file's clock, the rounding is undone."""
        measured = [(len(times) - 1) / (times[-1] - times[0])] if len(times) > 1 else []
        for rate in self._stated_rates + measured:
            numbers = round(times[0] * rate) + np.arange(len(times) + 1)
            # A last frame that is held, as GIFs often have, counts as a change of rate.
            held = last_duration * rate > 2
            if not held and np.abs(times - numbers[:-1] / rate).max() <= min(1.01 * self._tick, 0.25 / rate):
                return Timeline(numbers[:-1] / rate, numbers[-1] / rate, float(rate))
        last_duration = last_duration or (times[-1] - times[-2] if measured else 1.0)
        return Timeline(times, float(times[-1] + last_duration), None)

    def _every_frame(self) -> Iterator[av.VideoFrame]:
        with self._open() as stream:
            yield from _decode(_decoder(stream), _from_first_keyframe(stream))

    def _frames_by_count(self, indices: np.ndarray) -> Iterator[av.VideoFrame]:
        wanted = set(indices.tolist())
        frames = itertools.islice(self._every_frame(), max(wanted) + 1)
        return (frame for index, frame in enumerate(frames) if index in wanted)

    def _frames_by_time(self, indices: np.ndarray) -> Iterator[av.VideoFrame]:
        done = 0
        try:
            for frame in self._match(self._decode_around(indices), indices):
                yield frame
                done += 1
        except (av.FFmpegError, DamageError):
            # Not every packet marked as a keyframe is one. Real damage will be met again.
            yield from self._match(self._every_frame(), indices[done:])

    def _decode_around(self, indices: np.ndarray) -> Iterator[av.VideoFrame]:
        needed = np.zeros(len(self._packet_ticks), bool)
        keyframe_ticks = self._packet_ticks[self._keyframes]
        for index in indices:
            # Going by time, a frame stored after a keyframe but shown before it gets the earlier one that it needs.
            keyframe = self._keyframes[np.searchsorted(keyframe_ticks, self._frame_ticks[index], "right") - 1]
            # One packet more, for the second field of an interlaced frame.
            needed[keyframe : self._frame_packets[index] + 2] = True

        decoder = None
        packets = zip(np.trim_zeros(needed, "b").tolist(), self._packets(self._start), strict=False)
        for is_needed, run in itertools.groupby(packets, key=lambda item: item[0]):
            if is_needed:
                _, (stream, first) = next(run)
                decoder = decoder or _decoder(stream, threads="AUTO")
                yield from _decode(decoder, itertools.chain([first], (packet for _, (_, packet) in run)))
                decoder.flush_buffers()

    def _match(self, frames: Iterator[av.VideoFrame], indices: np.ndarray) -> Iterator[av.VideoFrame]:
        """The frame on show at the time of each index. A packet may give no frame, but two in a row is damage."""
        showing, upcoming = None, next(frames, None)
        for index in indices:
            while upcoming is not None and (upcoming.pts or 0) <= self._frame_ticks[index]:
                showing, upcoming = upcoming, next(frames, None)
            if showing is None or (showing.pts or 0) < self._frame_ticks[max(index - 1, 0)]:
                raise DamageError("frames are missing")
            yield showing


def _from_first_keyframe(stream: Any) -> Iterator[Any]:
    packets = (packet for packet in stream.container.demux(stream) if packet.size)
    return itertools.dropwhile(lambda packet: not packet.is_keyframe, packets)


def _decoder(stream: Any, threads: str = "SLICE") -> Any:
    """`threads="AUTO"` works on several frames at once, which is quicker but may overlook damage."""
    decoder = stream.codec_context
    alpha_decoder = _ALPHA_DECODERS.get(decoder.name)
    tags = {key.lower(): value for key, value in stream.metadata.items()}
    if tags.get("alpha_mode") == "1" and alpha_decoder in av.codecs_available:
        decoder = av.CodecContext.create(alpha_decoder, "r")
    decoder.options, decoder.thread_type = dict(_DECODER_OPTIONS), threads
    return decoder


def _decode(decoder: Any, packets: Iterable[Any]) -> Iterator[av.VideoFrame]:
    for packet in itertools.chain(packets, [None]):
        if packet is not None and packet.is_corrupt:
            raise DamageError("a frame is incomplete")
        for frame in decoder.decode(packet):
            if frame.is_corrupt:
                raise DamageError("a frame cannot be decoded in full")
            yield frame
