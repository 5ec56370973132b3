"""Values as NumPy, pandas and Arrow hold them, in Python's own types. Neither pandas nor Arrow is imported."""

import math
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
    if hasattr(value, "as_py"):
        value = value.as_py()
    elif hasattr(value, "to_pylist"):
        value = value.to_pylist()
    elif isinstance(value, np.generic):
        value = value.item()
    elif hasattr(value, "__array__") and hasattr(value, "shape"):
        holds_objects = isinstance(value, np.ndarray) and value.dtype.kind in "OUST"
        if len(value.shape) == 1 or holds_objects:
            value = value.tolist() if hasattr(value, "tolist") else list(value)
    if isinstance(value, list) and any(item is not None and is_gap(item) for item in value):
        return [None if is_gap(item) else item for item in value]
    return None if is_gap(value) else value
