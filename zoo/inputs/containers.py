"""Whether a video or sound file is all there. FFmpeg plays most cut-off files as far as they go, without a word."""

import os
from collections.abc import Callable
from typing import IO

_MATROSKA_SEGMENT = bytes.fromhex("18538067")
_ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_GIF_TRAILER = b";"


def is_cut_off(file: IO[bytes], format_name: str) -> bool:
    """Whether the file ends before its own structure does. `format_name` is FFmpeg's."""
    check = _CHECKS.get(format_name.split(",")[0])
    return check is not None and check(file, file.seek(0, os.SEEK_END))


def _read_at(file: IO[bytes], position: int, count: int) -> bytes:
    file.seek(position)
    return file.read(count)


def _mp4_is_cut_off(file: IO[bytes], size: int) -> bool:
    position = 0
    while position + 8 <= size:
        header = _read_at(file, position, 16)
        length = int.from_bytes(header[:4])
        if length == 1:
            length = int.from_bytes(header[8:])
        if length < 8:
            return False
        position += length
        if position > size:
            # Phones append data of their own, which is not a box and need not add up.
            return header[4:8] in (b"mdat", b"moov", b"moof")
    return False


def _matroska_is_cut_off(file: IO[bytes], size: int) -> bool:
    position, end = 0, size
    while position < end:
        header = _read_at(file, position, 12).ljust(12, b"\0")
        # The leading zero bits of an element's id, and of its length, say how many bytes each takes.
        id_bytes = 9 - header[0].bit_length()
        length_bytes = 9 - header[id_bytes].bit_length()
        if id_bytes > 4 or length_bytes > 8:
            return True
        unknown = 2 ** (7 * length_bytes) - 1
        length = int.from_bytes(header[id_bytes : id_bytes + length_bytes]) & unknown
        position += id_bytes + length_bytes
        if length == unknown:  # A live recording: its children follow directly.
            continue
        if position + length > size:
            return True
        if header.startswith(_MATROSKA_SEGMENT):
            end = position + length
        else:
            position += length
    return False


def _avi_is_cut_off(file: IO[bytes], size: int) -> bool:
    position = 0
    while (header := _read_at(file, position, 8)).startswith(b"RIFF"):
        length = int.from_bytes(header[4:], "little")
        if length == 2**32 - 1:  # Written to a pipe, so never filled in.
            return False
        position += 8 + length
    return position > size


def _wav_is_cut_off(file: IO[bytes], size: int) -> bool:
    """Programs that write to a pipe state about 2 or 4 GiB, and some others miscount their header."""
    return size + 64 < int.from_bytes(_read_at(file, 4, 4), "little") < 2**31 - 2**16


def _asf_is_cut_off(file: IO[bytes], size: int) -> bool:
    _, _, properties = _read_at(file, 0, 2**16).partition(_ASF_FILE_PROPERTIES)
    return int.from_bytes(properties[24:32], "little") > size


def _flv_is_cut_off(file: IO[bytes], size: int) -> bool:
    """A whole file ends with the length of its last tag, whose 11-byte header states the length of the rest."""
    length = int.from_bytes(_read_at(file, size - 4, 4))
    return length > size - 4 or int.from_bytes(_read_at(file, size - 3 - length, 3)) != length - 11


def _gif_is_cut_off(file: IO[bytes], size: int) -> bool:
    return not _read_at(file, max(size - 1024, 0), 1024).rstrip(b"\0\r\n ").endswith(b"\0" + _GIF_TRAILER)


def _transport_stream_is_cut_off(file: IO[bytes], size: int) -> bool:
    return all(size % packet_bytes for packet_bytes in (188, 192, 204))


_CHECKS: dict[str, Callable[[IO[bytes], int], bool]] = {
    "mov": _mp4_is_cut_off,
    "matroska": _matroska_is_cut_off,
    "avi": _avi_is_cut_off,
    "wav": _wav_is_cut_off,
    "asf": _asf_is_cut_off,
    "flv": _flv_is_cut_off,
    "gif": _gif_is_cut_off,
    "mpegts": _transport_stream_is_cut_off,
}
