"""Local paths and fsspec URLs, and saying plainly what went wrong with either."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from typing import IO, Any

import fsspec

from zoo.errors import JobError, ZooError
from zoo.files import write_whole
from zoo.inputs.sources import source_name

_SCHEME = re.compile(r"([a-z][a-z0-9+.-]+)://", re.IGNORECASE)


def scheme_of(location: str) -> str | None:
    match = _SCHEME.match(location)
    return match[1].lower() if match else None


def file_system(location: str) -> tuple[Any, str]:
    """The store of a path or URL, and the path within it. No character of it is taken for a pattern."""
    with explained("open", location):
        store = fsspec.filesystem(scheme_of(location) or "file", use_listings_cache=False)
        if is_on_web(location):
            return store, location
        # gcsfs keeps a final slash, and "out//job.json" is another object than "out/job.json".
        return store, store._strip_protocol(location).rstrip("/") or "/"


def is_on_web(location: str) -> bool:
    return scheme_of(location) in ("http", "https")


def is_local(location: str) -> bool:
    return scheme_of(location) in (None, "file")


def open_binary(location: str) -> IO[bytes]:
    store, path = file_system(location)
    return open(path, "rb") if is_local(location) else store.open(path, "rb")


def put_whole(location: str, file: IO[bytes]) -> None:
    """An object store shows an object only once it is whole. A disk has to be made to."""
    store, path = file_system(location)
    file.seek(0)
    if is_local(location):
        write_whole(os.path.realpath(path), iter(lambda: file.read(2**20), b""))
    else:
        with store.open(path, "wb", autocommit=False) as target:
            shutil.copyfileobj(file, target)
        target.commit()


def exists(location: str) -> bool:
    store, path = file_system(location)
    with explained("read", location):
        return bool(store.exists(path))


def is_folder(location: str) -> bool:
    """A web server would call any page with links one."""
    store, path = file_system(location)
    with explained("read", location):
        return not is_on_web(location) and bool(store.isdir(path))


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
