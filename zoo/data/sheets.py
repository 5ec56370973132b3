"""CSV and TSV as spreadsheets save them. Every cell is text, so that 007 stays 007.

pyarrow's reader will not do: after a quote that is never closed, it takes all later rows for one cell without a word.
"""

import collections
import csv
import itertools
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, NamedTuple

from zoo.data.columns import Columns
from zoo.data.row import Row, folded
from zoo.data.storage import explained
from zoo.data.text import MAX_LINE_CHARACTERS, is_text, open_text
from zoo.errors import InputError
from zoo.inputs.sources import source_name

_SEPARATORS = ",;\t|"
# In a file of one column, commas and semicolons are part of the text.
_NO_SEPARATOR = "\x1f"
_HEADER_WITHIN_LINES = 50
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_JSON_OBJECT = re.compile(r'\s*\{\s*"[^"\n]*"\s*:')


class _Header(NamedTuple):
    """It takes the lines from `start` up to `stop`, counted from 0."""

    separator: str
    cells: list[str]
    start: int
    stop: int

    @property
    def width(self) -> int:
        return sum(1 for cell in self.cells if cell.strip())


def holds_json_lines(location: str) -> bool:
    """The first release read those under any name. Only a file on a disk can be looked into before it is read."""
    if not os.path.isfile(location):
        return False
    with explained("read", location), open_text(location) as file:
        return bool(_JSON_OBJECT.match(file.read(2**12)))


def read_sheet(location: str, columns: Columns, *, quiet: bool = False) -> Iterator[Row]:
    """Column names come in lower case, and an empty cell is None."""
    name = source_name(location, "file")
    # The module has one limit for the whole process, and its own is shorter than many a document.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    with explained("read", location), open_text(location) as file:
        lines = _lines(file, name)
        head = list(itertools.islice(lines, _HEADER_WITHIN_LINES))
        if _JSON_OBJECT.match("".join(head)):
            raise InputError(f"{name} holds JSON Lines, not a table; end its name in .jsonl")
        if (header := _find_header(head, columns)) is None:
            return
        names = _names(header, name)
        if problem := columns.complaint(name, names):
            raise InputError(problem)
        above = [line for line in head[: header.start] if line.strip(f'{_SEPARATORS}" \n')]
        if not quiet and (titles := [line for line in above if not _EXCEL_HINT.fullmatch(line)]):
            title = titles[0].strip(f"{_SEPARATORS} \n")[:60]
            where = f"the header of {name} is on line {header.start + 1}"
            warnings.warn(f"{where}, and what is above it is not read: {title!r}", stacklevel=2)
        yield from _rows(itertools.chain(head[header.stop :], lines), header, names, name)


def _lines(file: IO[str], name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
        if len(line.removesuffix("\n")) > MAX_LINE_CHARACTERS:
            raise InputError(f"line {number} of {name} is longer than the limit of {MAX_LINE_CHARACTERS:,} characters")
        # Files that were joined have a byte-order mark in the middle.
        yield line.lstrip("\ufeff")


def _find_header(head: Sequence[str], columns: Columns) -> _Header | None:
    """The first of the longest rows that have the wanted columns. Failing that, the first of the usual length."""
    hint = _EXCEL_HINT.fullmatch(head[0]) if head else None
    readings = [rows for separator in (hint[1] if hint else _SEPARATORS) if (rows := _read_head(head, separator))]
    found = []
    for rows in readings:
        for row, below in zip(rows, [*rows[1:], rows[-1]], strict=True):
            if columns.is_header([folded(cell) for cell in row.cells]):
                # A title may be the very name of a column, so a row that heads several columns comes first.
                heads_several = row.width > 1 and len(below.cells) > 1
                found.append((not heads_several, -len(row.cells), row.start, row))
    header = min(found)[-1] if found else max(map(_likeliest_header, readings), default=(None,))[-1]
    return header._replace(separator=_NO_SEPARATOR) if header and len(header.cells) == 1 and not hint else header


def _read_head(head: Sequence[str], separator: str) -> list[_Header]:
    reader, rows, start = csv.reader(head, delimiter=separator, skipinitialspace=True), [], 0
    for cells in reader:
        row, start = _Header(separator, cells, start, reader.line_num), reader.line_num
        rows += [row] if row.width and not _EXCEL_HINT.fullmatch(head[row.start]) else []
    return rows


def _likeliest_header(rows: Sequence[_Header]) -> tuple[bool, int, int, _Header]:
    """With what speaks for this separator: that it splits rows, how many of them alike, and into how many cells."""
    count, length = max((n, length) for length, n in collections.Counter(len(row.cells) for row in rows).items())
    usual = [row for row in rows if len(row.cells) == length]
    return length > 1, count, length, next((row for row in usual if row.width > 1), usual[0])


def _names(header: _Header, file: str) -> list[str]:
    if not is_text("".join(header.cells)) or "\0" in "".join(header.cells):
        raise InputError(f"{file} is not text in UTF-8; save it as CSV UTF-8")
    names = [folded(cell) for cell in header.cells]
    while not names[-1]:
        names.pop()
    names = [name or f"column_{number}" for number, name in enumerate(names, 1)]
    if len(set(names)) < len(names):
        twice = max(names, key=names.count)
        raise InputError(f'line {header.start + 1} of {file}, its header, has two columns named "{twice}"; rename one')
    return names


def _rows(lines: Iterable[str], header: _Header, names: list[str], file: str) -> Iterator[Row]:
    # The second copy has each row as it was written.
    parsed, written = itertools.tee(lines)
    reader, done = csv.reader(parsed, delimiter=header.separator, skipinitialspace=True, strict=True), 0
    while True:
        cells, problem = [], None
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            problem = f'cannot be read as CSV ({error}); a cell with a " must be in quotes, with its own doubled'
        first, last = header.stop + done + 1, header.stop + reader.line_num
        text, done = "".join(itertools.islice(written, reader.line_num - done)), reader.line_num
        cells = [_trimmed(cell, text) for cell in cells]
        # Files that were joined repeat their header.
        if not problem and (not any(cells) or _is_repeat(cells, header)):
            continue
        if problem := problem or _problem(cells, len(names), text):
            span = f"line {first}" if first == last else f"the row on lines {first} to {last}"
            yield Row(f"line {first}", None, f"{span} of {file} {problem}")
        else:
            yield Row(f"line {first}", {name: cell or None for name, cell in zip(names, cells, strict=False)})


def _trimmed(cell: str, text: str) -> str:
    """Spaces around a cell count only within quotes."""
    trimmed = cell.strip()
    return cell if trimmed and trimmed != cell and '"{}"'.format(cell.replace('"', '""')) in text else trimmed


def _is_repeat(cells: list[str], header: _Header) -> bool:
    return header.width > 1 and cells == [cell.strip() for cell in header.cells]


def _problem(cells: list[str], columns: int, text: str) -> str | None:
    if not is_text(text):
        return "is not UTF-8; save the file as CSV UTF-8"
    if any(cells[columns:]):
        return f"has more cells than its header's {columns} names; a cell that holds the separator must be in quotes"
    return f"has only {len(cells)} of its header's {columns} cells" if len(cells) < columns else None
