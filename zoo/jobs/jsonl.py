"""JSON Lines: read as people save it, and written so that any reader splits it rightly."""

import codecs
import contextlib
import datetime
import decimal
import gzip
import io
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from zoo.configs.fields import load_json
from zoo.errors import InputError
from zoo.inputs.cells import from_cell, is_gap, is_table, rows_of
from zoo.inputs.sources import source_name
from zoo.jobs.storage import explained, file_system, is_local

MAX_LINE_CHARACTERS = 64 * 2**20
# How a list of objects, or an indented object, begins.
_WHOLE_JSON = re.compile(r"\[\s*(\{|$)|\{$")
# Some readers, such as Python's `splitlines`, end a line at these too.
_LINE_BREAKS = {ord(character): f"\\u{ord(character):04x}" for character in "\x85\u2028\u2029"}


class Line(NamedTuple):
    """A line that is not blank: its value, or else why it has none."""

    number: int
    value: Any
    error: str | None = None


def rows_in(data: Any) -> Iterable[Any]:
    """The `Line`s of a file that is named, the rows of a table, or the items of any other collection."""
    if isinstance(data, str | os.PathLike):
        return read_lines(os.fsdecode(data))
    if is_table(data):
        return rows_of(data)
    if hasattr(data, "readline"):
        raise InputError("the rows are an open file, whose lines would be taken for prompts; give its path")
    if isinstance(data, Mapping | bytes) or not isinstance(data, Iterable):
        raise InputError(f"the rows must be a JSON Lines file, a table or a list of dicts, not a {type(data).__name__}")
    return data


def read_lines(location: str) -> Iterator[Line]:
    """From a path or URL, in UTF-8 or UTF-16, and perhaps gzipped."""
    name = source_name(location, "file")
    with explained("read", location), _open_text(location) as file:
        first = True
        for number, raw in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
            whole = len(raw) <= MAX_LINE_CHARACTERS or raw.endswith("\n")
            # Files that were joined have a byte-order mark in the middle.
            if not (text := raw.strip().lstrip("\ufeff").strip()) and whole:
                continue
            if first and _WHOLE_JSON.match(text):
                raise InputError(f"{name} is JSON, not JSON Lines, which has one row on each line; try `jq -c '.[]'`")
            first = False
            yield _parse(text, number, name) if whole else _too_long(file, number, name)


def encode_line(record: Mapping[str, Any]) -> bytes:
    """NaN and infinity, which JSON lacks, become null."""
    finite = json.loads(json.dumps(record, default=_plain), parse_constant=lambda _: None)
    text = json.dumps(finite, ensure_ascii=False).translate(_LINE_BREAKS)
    # Half of a surrogate pair has no UTF-8, and this writes JSON's own escape for it.
    return text.encode(errors="backslashreplace") + b"\n"


def _plain(value: Any) -> Any:
    if is_gap(value):
        return None
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, os.PathLike | decimal.Decimal):
        return os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)
    if (plain := from_cell(value)) is not value:
        return plain
    raise TypeError(f"a {type(value).__name__} cannot be written as JSON")


def _parse(text: str, number: int, name: str) -> Line:
    try:
        text.encode()
        return Line(number, load_json(text, strict=False))
    except UnicodeEncodeError:
        return Line(number, None, f"line {number} of {name} is not UTF-8; save the file as UTF-8")
    except ValueError as error:
        reason = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        return Line(number, None, f"line {number} of {name} is not valid JSON: {reason}")


def _too_long(file: io.TextIOWrapper, number: int, name: str) -> Line:
    """Passes over the rest of the line."""
    for piece in iter(lambda: file.readline(2**20), ""):
        if piece.endswith("\n"):
            break
    limit = f"the limit of {MAX_LINE_CHARACTERS:,} characters"
    return Line(number, None, f"line {number} of {name} is longer than {limit}; name large media by their paths")


@contextlib.contextmanager
def _open_text(location: str) -> Iterator[io.TextIOWrapper]:
    store, path = file_system(location)
    with open(path, "rb") if is_local(location) else store.open(path, "rb") as source:
        file: Any = io.BufferedReader(_Reader(source), 2**16)
        if file.peek(2).startswith(b"\x1f\x8b"):
            file = gzip.GzipFile(fileobj=file)
        yield io.TextIOWrapper(file, _encoding(file.peek(4)[:4]), errors="surrogateescape")


def _encoding(opening: bytes) -> str:
    if opening.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if opening.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return json.detect_encoding(opening)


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
