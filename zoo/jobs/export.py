"""A job's records as one table, in Parquet or CSV."""

import collections
import contextlib
import csv
import io
import itertools
import os
import re
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO, Any

from zoo.configs.fields import load_json
from zoo.data.folders import suffix_of
from zoo.data.jsonl import as_text
from zoo.data.storage import exists, explained, put_whole
from zoo.data.tables import parquet_module
from zoo.errors import InputError
from zoo.jobs.outputs import TABLES, read_results
from zoo.jobs.rows import Record

_MOST_ANSWER_COLUMNS = 1000
_ROWS_IN_A_GROUP = 8192
# What makes a spreadsheet run a cell. A negative number is only a number.
_FORMULA = re.compile(r"(?!-[0-9]+([.,][0-9]+)?([eE][+-]?[0-9]+)?\Z)([\t\r]|[\s\0]*[=+\-@＝＋－＠])")

# A field of the records, or with True before it, of their JSON answers.
_Key = tuple[bool, str]


def export_results(output: str | os.PathLike[str], table: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Writes a job's records, finished or not, to a .parquet, .csv or .tsv file, which appears whole or not at all.

    Each key of the answers that are JSON objects gets a column too.
    """
    check_format(table := os.fspath(table))
    if not overwrite and exists(table):
        raise InputError(f"{table} exists; choose another name, or pass overwrite (--overwrite)")
    kinds = _survey(read_results(output))
    names = _names(kinds)
    rows = ([cells.get(key) for key in kinds] for cells in map(_cells, read_results(output)))
    with explained("write", table), tempfile.TemporaryFile() as file:
        if suffix_of(table) == ".parquet":
            _write_parquet(file, dict(zip(names, kinds.values(), strict=True)), rows)
        else:
            _write_sheet(file, itertools.chain([names], rows), "\t" if suffix_of(table) == ".tsv" else ",")
        put_whole(table, file)


def check_format(table: str) -> None:
    if suffix_of(table) not in TABLES:
        raise InputError(f"the name of a table must end in {', '.join(TABLES)}, and {table} does not")
    if suffix_of(table) == ".parquet":
        parquet_module("writing")


def _cells(record: Record) -> dict[_Key, Any]:
    cells = {(False, name): value for name, value in record.items() if name != "row_hash"}
    with contextlib.suppress(ValueError):
        if isinstance(answer := load_json(record.get("text") or "null", strict=False), dict):
            for name, value in _flattened(answer):
                while (True, name) in cells:
                    name += "_"
                cells[True, name] = value
    return cells


def _flattened(values: Mapping[str, Any], above: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        yield from _flattened(value, f"{above}{key}.") if isinstance(value, dict) and value else [(above + key, value)]


def _survey(records: Iterable[Record]) -> dict[_Key, set[str]]:
    """The columns in their order, each with the kinds of value that it has."""
    first: list[_Key] = [(False, "id"), (False, "text")]
    kinds, answers = collections.defaultdict(set, {key: set[str]() for key in first}), set[_Key]()
    for cells in map(_cells, records):
        for key, value in cells.items():
            if key[0] and len(answers) <= _MOST_ANSWER_COLUMNS:
                answers.add(key)
            if not key[0] or key in answers:
                kinds[key] |= _kinds_of(value)
    if len(answers) > _MOST_ANSWER_COLUMNS:
        warnings.warn(f'the answers have over {_MOST_ANSWER_COLUMNS:,} keys, so they are only in "text"', stacklevel=3)
        return {key: found for key, found in kinds.items() if key not in answers}
    return dict(sorted(kinds.items(), key=lambda column: (column[0] not in first, column[0] not in answers)))


def _kinds_of(value: Any, within: str = "") -> set[str]:
    if isinstance(value, list) and not within:
        return {"list"}.union(*(_kinds_of(item, "list of ") for item in value))
    if type(value) is int and abs(value) > 2**53:
        # Beside floats it would be rounded.
        return {within + ("long" if abs(value) < 2**63 else "huge")}
    return set() if value is None else {within + type(value).__name__}


def _names(columns: Iterable[_Key]) -> list[str]:
    """An answer's key gives way to a field of the same name."""
    taken, names = {name for is_answer, name in columns if not is_answer}, []
    for is_answer, name in columns:
        while is_answer and (name in taken or not name):
            name = f"answer_{name}"
        taken.add(name)
        names.append(name)
    return names


def _write_sheet(file: IO[bytes], rows: Iterable[list[Any]], separator: str) -> None:
    # Excel takes a file for UTF-8 only if it has a byte-order mark.
    text = io.TextIOWrapper(file, "utf-8-sig", "backslashreplace", newline="")
    writer = csv.writer(text, delimiter=separator, quoting=csv.QUOTE_ALL)
    writer.writerows([f"'{cell}" if _FORMULA.match(cell) else cell for cell in map(as_text, row)] for row in rows)
    text.detach()


def _write_parquet(file: IO[bytes], kinds: Mapping[str, set[str]], rows: Iterator[list[Any]]) -> None:
    import pyarrow as pa

    columns = [_column(found) for found in kinds.values()]
    schema = pa.schema([(_text(name), kind) for name, (kind, _) in zip(kinds, columns, strict=True)])
    with parquet_module("writing").ParquetWriter(file, schema) as writer:
        while group := list(itertools.islice(rows, _ROWS_IN_A_GROUP)):
            cells = zip(columns, zip(*group, strict=True), strict=True)
            arrays = [pa.array(map(cast, values), kind) for (kind, cast), values in cells]
            writer.write_table(pa.table(arrays, schema=schema))


def _column(kinds: set[str]) -> tuple[Any, Callable[[Any], Any]]:
    """Arrow's type for values of these kinds, and what makes a value of it. Where no other holds them all, text."""
    import pyarrow as pa

    if "list" in kinds and all(kind.startswith("list") for kind in kinds):
        items = {kind.removeprefix("list of ") for kind in kinds - {"list"}}
        if not items & {"list", "dict"}:
            kind, cast = _column(items)
            return pa.list_(kind), lambda values: values and list(map(cast, values))
    for held, kind in (({"bool"}, pa.bool_()), ({"int", "long"}, pa.int64()), ({"int", "float"}, pa.float64())):
        if kinds and kinds <= held:
            return kind, lambda value: value
    return pa.string(), _text


def _text(value: Any) -> str | None:
    """Half of a surrogate pair has no UTF-8."""
    return None if value is None else as_text(value).encode(errors="backslashreplace").decode()
