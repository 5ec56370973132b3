"""Rows of typed tables: Parquet files, data frames, Arrow's tables, and the sets of the `datasets` library."""

import dataclasses
import importlib
import importlib.util
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from zoo.data.row import Row
from zoo.data.storage import explained, open_binary
from zoo.errors import InputError
from zoo.inputs.cells import is_gap

_ROWS_AT_ONCE = 64
# Without a buffer a whole row group is read at once, and one of pictures may hold gigabytes.
_BUFFER_BYTES = 4 * 2**20


def parquet_module(action: str) -> Any:
    if importlib.util.find_spec("pyarrow") is None:
        raise InputError(f"{action} Parquet needs pyarrow: install the `tables` extra, or pip install pyarrow")
    return importlib.import_module("pyarrow.parquet")


def read_parquet(location: str) -> Iterator[Row]:
    parquet = parquet_module("reading")
    with explained("read", location), open_binary(location) as file:
        table = parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        yield from numbered(_of_batches(table.iter_batches(_ROWS_AT_ONCE, use_threads=False)))


def count_parquet(location: str) -> int:
    with explained("read", location), open_binary(location) as file:
        return int(parquet_module("reading").read_metadata(file).num_rows)


def numbered(values: Iterable[Any]) -> Iterator[Row]:
    return (Row(f"row {index}", value) for index, value in enumerate(values))


def rows_of(table: Any) -> Iterator[dict[Any, Any]]:
    """Of a pandas or Polars data frame, or an Arrow table, batch or data set. A named index counts as a column."""
    if hasattr(table, "itertuples"):
        if named := [name for name in table.index.names if name is not None and name not in table.columns]:
            table = table.reset_index(named)
        _check_unique(list(table.columns))
        for values in table.itertuples(index=False, name=None):
            yield {name: None if is_gap(value) else value for name, value in zip(table.columns, values, strict=True)}
    elif hasattr(table, "iter_rows"):
        yield from table.iter_rows(named=True)
    else:
        yield from _of_batches(table.to_batches() if hasattr(table, "to_batches") else [table])


def is_data_set(value: Any) -> bool:
    return hasattr(value, "cast_column") and hasattr(value, "features")


def rows_of_data_set(data: Any, stays_decoded: Callable[[str], bool]) -> Iterator[Row]:
    """Media stay files, so that they need none of that library's decoders, and a broken one fails only its row."""
    # A transform of the user's expects them decoded.
    features = {} if getattr(data, "format", {}).get("type") == "custom" else data.features or {}
    for name, feature in features.items():
        # Stored outputs know a row's "images" in the form in which the set gives them.
        is_decoded = type(feature).__name__ in ("Image", "Video", "Audio", "Pdf") and feature.decode
        if is_decoded and name != "images" and not stays_decoded(name):
            data = data.cast_column(name, dataclasses.replace(feature, decode=False))
    if not hasattr(data, "__len__"):
        yield from numbered(data)
        return
    for index in range(len(data)):
        try:
            row = Row(f"row {index}", data[index])
        except (OSError, ValueError) as error:  # Lists of pictures are still decoded there.
            row = Row(f"row {index}", None, f"row {index} of the data set cannot be read: {error}")
        yield row


def _of_batches(batches: Iterable[Any]) -> Iterator[dict[Any, Any]]:
    for batch in batches:
        _check_unique(batch.schema.names)
        for start in range(0, len(batch), _ROWS_AT_ONCE):
            yield from batch.slice(start, _ROWS_AT_ONCE).to_pylist()


def _check_unique(names: Sequence[Any]) -> None:
    if len(set(names)) < len(names):
        raise InputError(f"the table has two columns named {max(names, key=names.count)!r}")
