"""JSON Lines: read as people save it, and written so that any reader splits it rightly."""

import datetime
import decimal
import io
import json
import os
import re
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from zoo.configs.fields import load_json
from zoo.data.row import Row
from zoo.data.storage import explained
from zoo.data.text import MAX_LINE_CHARACTERS, is_text, open_text
from zoo.errors import InputError
from zoo.inputs.cells import from_cell, is_gap
from zoo.inputs.sources import source_name

# How a list of objects, or an indented object, begins.
_WHOLE_JSON = re.compile(r"\[\s*(\{|$)|\{$")
# Some readers, such as Python's `splitlines`, end a line at these too.
_LINE_BREAKS = {ord(character): f"\\u{ord(character):04x}" for character in "\x85\u2028\u2029"}


def read_lines(location: str) -> Iterator[Row]:
    """Those that are not blank."""
    name = source_name(location, "file")
    with explained("read", location), open_text(location) as file:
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


def as_text(value: Any) -> str:
    """A cell as a person would write it. Lists and objects are JSON, and what JSON cannot hold is a `TypeError`."""
    plain = value if isinstance(value, str) else json.loads(encode_line({"": value}))[""]
    if isinstance(plain, str | None):
        return plain or ""
    # A data frame turns the whole numbers of a column with gaps into floats.
    is_whole = isinstance(plain, float) and plain.is_integer() and abs(plain) <= 2**53
    return json.dumps(int(plain) if is_whole else plain, ensure_ascii=False)


def _plain(value: Any) -> Any:
    if is_gap(value):
        return None
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, os.PathLike | decimal.Decimal | uuid.UUID | datetime.timedelta):
        return os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)
    if (plain := from_cell(value)) is not value:
        return plain
    raise TypeError(f"a {type(value).__name__} cannot be written as JSON")


def _parse(text: str, number: int, name: str) -> Row:
    if not is_text(text):
        return Row(f"line {number}", None, f"line {number} of {name} is not UTF-8; save the file as UTF-8")
    try:
        return Row(f"line {number}", load_json(text, strict=False))
    except ValueError as error:
        reason = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        return Row(f"line {number}", None, f"line {number} of {name} is not valid JSON: {reason}")


def _too_long(file: io.TextIOWrapper, number: int, name: str) -> Row:
    """Passes over the rest of the line."""
    for piece in iter(lambda: file.readline(2**20), ""):
        if piece.endswith("\n"):
            break
    limit = f"the limit of {MAX_LINE_CHARACTERS:,} characters"
    return Row(
        f"line {number}", None, f"line {number} of {name} is longer than {limit}; name large media by their paths"
    )
