"""Fields that configs gained after the first release, whose jobs and training runs knew a config by its `repr`."""

import dataclasses
from typing import Any, TypeVar

T = TypeVar("T")


def added(default: T) -> T:
    """A field that is left out of what is stored while it has its default."""
    return dataclasses.field(default=default, metadata={"added": True})


def is_unused(config: Any, field: dataclasses.Field[Any]) -> bool:
    return "added" in field.metadata and getattr(config, field.name) == field.default
