"""What every reader yields."""

import unicodedata
from typing import Any, NamedTuple


class Row(NamedTuple):
    """`place` is where it stood, such as "line 3". A row with an `error` has as much of its `value` as is known."""

    place: str
    value: Any
    error: str | None = None


def folded(name: Any) -> str:
    """A column's name, however it was typed."""
    return " ".join(unicodedata.normalize("NFC", str(name)).replace("\ufeff", "").lower().split())
