"""Text files, from a path or a URL."""

import contextlib
import gzip
import io
import json
from collections.abc import Iterator
from typing import Any

from zoo.data.storage import open_binary

MAX_LINE_CHARACTERS = 64 * 2**20


@contextlib.contextmanager
def open_text(location: str) -> Iterator[io.TextIOWrapper]:
    """In UTF-8 or UTF-16, and perhaps gzipped. Bytes that are neither fail `is_text`, so only their row is lost."""
    with open_binary(location) as source:
        file: Any = io.BufferedReader(_Reader(source), 2**16)
        if file.peek(2).startswith(b"\x1f\x8b"):
            file = gzip.GzipFile(fileobj=file)
        yield io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), errors="surrogateescape")


def is_text(line: str) -> bool:
    try:
        line.encode()
    except UnicodeEncodeError:
        return False
    return True


class _Reader(io.RawIOBase):
    """Lets any store's file be buffered. It keeps its own place, since the in-memory store shares one among readers."""

    def __init__(self, source: Any) -> None:
        self._source, self._position = source, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._source.seekable():
            self._source.seek(self._position)
        content = self._source.read(len(buffer))
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)
