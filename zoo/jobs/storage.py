"""Local paths and fsspec URLs, and saying plainly what went wrong with either."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import fsspec

from zoo.errors import JobError, ZooError
from zoo.inputs.sources import source_name

_SCHEME = re.compile(r"([a-z][a-z0-9+.-]+)://", re.IGNORECASE)


def scheme_of(location: str) -> str | None:
    match = _SCHEME.match(location)
    return match[1].lower() if match else None


def file_system(location: str) -> tuple[Any, str]:
    """The store of a path or URL, and the path within it. No character of it is taken for a pattern."""
    with explained("open", location):
        store = fsspec.filesystem(scheme_of(location) or "file", use_listings_cache=False)
        if scheme_of(location) in ("http", "https"):
            return store, location
        # gcsfs keeps a final slash, and "out//job.json" is another object than "out/job.json".
        return store, store._strip_protocol(location).rstrip("/") or "/"


def is_local(location: str) -> bool:
    return scheme_of(location) in (None, "file")


@contextlib.contextmanager
def explained(action: str, location: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except ZooError:
        raise
    except Exception as error:  # Each store's client has exception types of its own.
        missing = "No such file or directory" if isinstance(error, FileNotFoundError) else None
        reason = getattr(error, "strerror", None) or missing or str(error) or type(error).__name__
        raise JobError(f"cannot {action} {source_name(location, 'file')}: {reason}{advice}") from error
