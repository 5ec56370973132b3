"""The one way in for rows: a file, a pattern, a folder, a table or any iterable, streamed."""

import dataclasses
import itertools
import os
import posixpath
import urllib.parse
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from zoo.data.columns import Columns
from zoo.data.folders import files_in, is_pattern, matches, other_kinds, suffix_of
from zoo.data.jsonl import read_lines
from zoo.data.row import Row
from zoo.data.sheets import holds_json_lines, read_sheet
from zoo.data.storage import exists, is_folder, is_local, is_on_web
from zoo.data.tables import count_parquet, is_data_set, numbered, read_parquet, rows_of, rows_of_data_set
from zoo.errors import InputError
from zoo.inputs.cells import from_cell, is_table
from zoo.inputs.sources import source_name

PARQUET, SHEETS = (".parquet", ".parq", ".pq"), (".csv", ".tsv", ".tab")
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
# So many rows are held while the columns are looked for.
_ROWS_LOOKED_AT = 256


@dataclasses.dataclass(frozen=True)
class Source:
    """Its `rows` can be gone through once. Their relative paths start from `root`, and they come from `files`.

    `count` gives their number where that costs little: a pipe can be read just once, and a bucket charges for it.
    """

    name: str
    columns: Columns
    rows: Iterator[Row]
    count: Callable[[], int | None]
    root: str = ""
    files: Sequence[str] = ()
    in_memory: bool = False


Rows = str | os.PathLike[str] | Iterable[Any] | Source


def open_rows(data: Any, columns: Columns) -> Source:
    """Reads just enough to know that the columns are there.

    A command calls this before it loads a model, and passes the `Source` on in place of the data.
    """
    if isinstance(data, Source):
        return data
    if isinstance(data, str | os.PathLike):
        return _open_location(os.fsdecode(data), columns)
    if hasattr(data, "readline"):
        raise InputError("the rows are an open file, whose lines would be taken for prompts; give its path")
    if isinstance(data, Mapping) and any(map(is_data_set, data.values())):
        raise InputError(f"the data set has the splits {', '.join(map(str, data))}; give one of them")
    if is_table(data) or is_data_set(data):
        found = rows_of_data_set(data, columns.stays_as_given) if is_data_set(data) else numbered(rows_of(data))
        rows = columns.without_unread_bytes(columns.arranged(_checked(found, columns, "the table")))
    elif isinstance(data, Iterable) and not isinstance(data, Mapping | bytes):
        # A caller's generator is left alone until its rows are due, unless columns of it were named.
        found = _checked(numbered(data), columns, "the data") if columns.settings else numbered(data)
        rows = columns.arranged(found)
    else:
        raise InputError(f"the rows must be a file, a folder, a table or a list of dicts, not a {type(data).__name__}")
    count = getattr(data, "__len__", lambda: None)
    return Source("the data", columns, rows, count, in_memory=isinstance(data, list | tuple))


def holds_rows(location: str) -> bool:
    """Whether it is a table, a local folder or a pattern, as far as its name tells."""
    is_many = is_local(location) and (is_folder(location) or ("*" in location and not exists(location)))
    return is_many or _suffix(location) in (*PARQUET, *SHEETS, ".jsonl")


def _open_location(location: str, columns: Columns) -> Source:
    if not location:
        raise InputError("the path of the rows is empty")
    name, kinds, path = source_name(location, "file"), columns.needs.media, os.path.expanduser(location)
    if is_folder(path):
        root, files = path, files_in(path)
        tables = [file for file in files if suffix_of(file) in PARQUET and not _is_note(file)]
    elif is_pattern(path) and not is_on_web(path) and not exists(path):
        root, files = matches(path)
        tables = files
    else:
        root, last = os.path.split(path)
        if suffix_of(last) not in kinds or not exists(path):
            return _of_tables(name, root, {path: last}, columns)
        files, tables = [last], []
    if not files:
        raise InputError(f"cannot read {name}: no file is there")
    media = [file for file in files if suffix_of(file) in kinds]
    if not (chosen := set(media or tables)):
        wanted = "media or Parquet" if kinds else "Parquet"
        raise InputError(f"{name} has no {wanted} files: {other_kinds(files)}. Name a file, or a pattern like '*.csv'")
    if others := [file for file in files if file not in chosen and (media or not _is_note(file))]:
        warnings.warn(f"reading {len(chosen):,} files of {name}; {other_kinds(others)}", stacklevel=2)
    if not media:
        return _of_tables(name, root, {posixpath.join(root, file): file for file in tables}, columns)
    rows = _checked((_media_row(file, kinds[suffix_of(file)]) for file in media), columns, name)
    return Source(name, columns, columns.arranged(rows), media.__len__, root)


def _is_note(file: str) -> bool:
    """Writers of Parquet keep what is no part of the table under names that begin with an underscore."""
    return any(part.startswith("_") for part in file.split("/"))


def _media_row(file: str, kind: str) -> Row:
    folder, last = posixpath.split(file)
    return Row(file, {"id": file, kind: file, "folder": folder or None, "name": posixpath.splitext(last)[0]})


def _of_tables(name: str, root: str, files: Mapping[str, str], columns: Columns) -> Source:
    """`files` has each location with its path from `root`."""

    def rows_in(location: str) -> Iterator[Row]:
        format = _format(location)
        rows, path = _read(location, format, columns), files[location]
        if format in PARQUET and (partition := _partition(path)):
            rows = (row._replace(value=partition | row.value) for row in rows)
        file = source_name(location, "file")
        is_lines = format not in (*PARQUET, *SHEETS, *WORKBOOKS)
        rows = _checked_lines(rows, columns, location) if is_lines else _checked(rows, columns, file)
        rows = (row._replace(place=f"{row.place} of {path}") for row in rows) if len(files) > 1 else rows
        if format in SHEETS:
            return columns.typed(columns.arranged(rows))
        rows = columns.arranged(rows)
        return columns.without_unread_bytes(rows) if format in PARQUET else rows

    def count_in(location: str) -> int:
        if (format := _format(location)) in PARQUET:
            return count_parquet(location)
        return sum(1 for _ in _read(location, format, columns, quiet=True))

    def count() -> int | None:
        return sum(map(count_in, files)) if all(is_local(file) and os.path.isfile(file) for file in files) else None

    first, *later = files
    rows = itertools.chain(rows_in(first), itertools.chain.from_iterable(map(rows_in, later)))
    return Source(name, columns, rows, count, root, list(files))


def _suffix(location: str) -> str:
    path = urllib.parse.urlsplit(location).path if is_on_web(location) else location
    return suffix_of(path.lower().removesuffix(".gz"))


def _format(location: str) -> str:
    """The suffix that it should have. This may open the file."""
    suffix = _suffix(location)
    return ".jsonl" if suffix in SHEETS and holds_json_lines(location) else suffix


def _read(location: str, format: str, columns: Columns, *, quiet: bool = False) -> Iterator[Row]:
    if format in WORKBOOKS:
        raise InputError(f"{source_name(location, 'file')} is a workbook; save its sheet as CSV UTF-8")
    if format in SHEETS:
        return read_sheet(location, columns, quiet=quiet)
    return read_parquet(location) if format in PARQUET else read_lines(location)


def _partition(path: str) -> dict[str, str | None]:
    """A table that was split by a column has it only in the names of its folders: site=north/part-0.parquet."""
    pairs = (folder.split("=", 1) for folder in path.split("/")[:-1] if "=" in folder)
    return {key: None if value == "__HIVE_DEFAULT_PARTITION__" else urllib.parse.unquote(value) for key, value in pairs}


def _checked(rows: Iterator[Row], columns: Columns, name: str) -> Iterator[Row]:
    """The same rows, once the first of them are seen to have the columns."""
    rows, first = itertools.tee(rows)
    if problem := _complaint(itertools.islice(first, _ROWS_LOOKED_AT), columns, name):
        raise InputError(problem)
    return rows


def _checked_lines(rows: Iterator[Row], columns: Columns, location: str) -> Iterator[Row]:
    """JSON Lines have no header, so a column is missing only if every row lacks it. A pipe cannot be read to see."""
    name, (rows, first) = source_name(location, "file"), itertools.tee(rows)
    if not (problem := _complaint(itertools.islice(first, _ROWS_LOOKED_AT), columns, name)):
        return rows
    is_certain = next(first, None) is None
    if not (columns.needs.strict or columns.settings) or not (is_certain or _is_stored(location)):
        warnings.warn(problem if is_certain else f"by its first {_ROWS_LOOKED_AT} rows, {problem}", stacklevel=2)
    elif is_certain or _complaint(read_lines(location), columns, name):
        raise InputError(problem)
    return rows


def _is_stored(location: str) -> bool:
    return not is_local(location) or os.path.isfile(location.removeprefix("file://"))


def _complaint(rows: Iterable[Row], columns: Columns, name: str) -> str | None:
    """Reads until the rows have shown all the columns."""
    names, error, is_empty = dict[Any, None](), None, True
    for row in rows:
        value, error, is_empty = from_cell(row.value), error or row.error, False
        names |= dict.fromkeys(value if isinstance(value, Mapping) else ())
        # A bare string is a whole prompt or text.
        if (isinstance(value, str) and not columns.settings) or (names and not columns.complaint(name, names)):
            columns.warn_of_unread_media(value)
            return None
    if error and not names:
        hint = " (only a file whose name ends in .csv, .tsv or .parquet is read as such)"
        return f"no row can be read: {error}{hint if 'not valid JSON' in error else ''}"
    return None if is_empty else columns.complaint(name, names)
