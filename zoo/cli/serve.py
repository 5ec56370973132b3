"""`zoo serve`."""

from typing import Any


def add_parser(commands: Any) -> None:
    """Not offered yet."""
