"""Values as NumPy, pandas, Arrow and API clients hold them, in Python's own types. Only NumPy is imported."""

import datetime
import decimal
import math
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np


def is_gap(value: Any) -> bool:
    """Whether this is how a table marks a missing value: None, NaN, or pandas' NA or NaT."""
    if isinstance(value, float | np.floating):
        return math.isnan(value)
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def from_cell(value: Any) -> Any:
    """A list for a column or a list-valued cell, None for a gap, and any other value as it is.

    Columns are Series, Arrow arrays, and arrays that have one axis or hold objects or text. Their gaps become None.
    An array of numbers with more axes is a picture, and stays one.
    """
    if hasattr(value, "model_dump"):  # Messages and tool calls, as API clients return them.
        value = value.model_dump()
    elif hasattr(value, "as_py"):
        value = value.as_py()
    elif hasattr(value, "to_pylist"):
        value = value.to_pylist()
    elif isinstance(value, np.generic):
        value = value.item()
    elif hasattr(value, "__array__") and hasattr(value, "shape"):
        holds_objects = isinstance(value, np.ndarray) and value.dtype.kind in "OUST"
        if len(value.shape) == 1 or holds_objects:
            value = value.tolist() if hasattr(value, "tolist") else list(value)
    # Looking at the types first spares a long list of token ids.
    if isinstance(value, list) and set(map(type, value)) != {int} and any(map(is_gap, value)):
        return [None if is_gap(item) else item for item in value]
    return None if is_gap(value) else value


def file_in(source: Any) -> Any:
    """Hugging Face data sets store a picture or a video as {"bytes", "path"}. Any other source stays as it is."""
    if isinstance(source, Mapping) and source.keys() <= {"bytes", "path"}:
        return next((source[key] for key in ("bytes", "path") if not is_gap(source.get(key))), source)
    return source


def is_table(value: Any) -> bool:
    """Iterating over one gives its columns or their names, and not its rows."""
    return any(hasattr(value, method) for method in ("itertuples", "iter_rows", "to_batches", "to_struct_array"))


def plain_data(value: Any, edit_text: Callable[[str], str] = str.__str__) -> Any:
    """A copy of `value` made of JSON's types, with `edit_text` applied to every string and key.

    Any other object is reduced to the name of its type: the sandbox would let a template call `image.save`.
    """
    if isinstance(value, str):
        return edit_text(value)
    if isinstance(value, int | float) or value is None:
        return value if isinstance(value, bool | None) else int(value) if isinstance(value, int) else float(value)
    if isinstance(value, Mapping):
        return {plain_data(key, edit_text): plain_data(item, edit_text) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [plain_data(item, edit_text) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, datetime.date | datetime.time | decimal.Decimal | os.PathLike):
        return edit_text(str(value))
    if (plain := from_cell(value)) is not value:
        return plain_data(plain, edit_text)
    return f"<{type(value).__name__}>"
