"""Paths, bytes, file objects and URLs, opened as seekable binary files."""

import base64
import contextlib
import http.client
import io
import os
import re
import tempfile
import time
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator
from typing import IO, Any

from zoo.errors import InputError

SILENCE_TIMEOUT_SECONDS = 30.0
DOWNLOAD_TIMEOUT_SECONDS = 600.0

_CHUNK_BYTES = 2**20
_URL = re.compile(r"([a-z][a-z0-9+.-]+)://|(data):", re.IGNORECASE)


def is_file_source(source: Any) -> bool:
    return isinstance(source, str | os.PathLike | bytes | bytearray | memoryview) or hasattr(source, "read")


def source_name(source: Any, kind: str) -> str:
    """What to call a source in messages. A URL loses its password and query, which may be secret."""
    if isinstance(source, os.PathLike):
        return os.fsdecode(source)
    if isinstance(source, str):
        scheme = _scheme(source)
        if scheme == "data":
            return f"<{kind} in a data URL>"
        name = re.sub(r"(?<=://)[^/]*@|[?#].*", "", source) if scheme else source
        return name if len(name) <= 300 else f"{name[:100]}...{name[-100:]}"
    if isinstance(source, bytes | bytearray | memoryview):
        return f"<{kind} of {len(source):,} bytes>"
    name = getattr(source, "filename", "") or getattr(source, "name", "")
    return name if name and isinstance(name, str) else f"<{kind}>"


@contextlib.contextmanager
def open_source(source: Any, name: str, *, max_bytes: int, allow_urls: bool) -> Iterator[IO[bytes]]:
    """The source as a file at position 0. `max_bytes` bounds downloads and pipes, which must be copied."""
    with contextlib.ExitStack() as stack:
        try:
            file = _open(source, name, stack, max_bytes, allow_urls)
            if not file.seek(0, os.SEEK_END) and not file.tell():
                raise InputError(f"{name} is empty")
            file.seek(0)
        except InputError:
            raise
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise InputError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from None
        yield file


def local_path(source: str | os.PathLike[str]) -> str | None:
    """The file that a path or a file:// URL names. None for any other URL."""
    scheme = _scheme(source) if isinstance(source, str) else None
    if scheme == "file":
        return urllib.request.url2pathname(os.fspath(source)[len("file://") :].removeprefix("localhost"))
    return None if scheme else os.path.expanduser(source)


def _scheme(source: str) -> str | None:
    match = _URL.match(source)
    return (match[1] or match[2]).lower() if match else None


def _open(source: Any, name: str, stack: contextlib.ExitStack, max_bytes: int, allow_urls: bool) -> IO[bytes]:
    scheme = _scheme(source) if isinstance(source, str) else None
    if scheme in ("http", "https"):
        if not allow_urls:
            raise InputError(f"{name} is a URL, and fetching URLs is turned off")
        return _download(source, name, stack, max_bytes)
    if scheme == "data":
        source = _data_url_content(source)
    elif scheme not in (None, "file"):
        raise InputError(f"{name}: {scheme} URLs are not supported; use http, https, file or data")

    if isinstance(source, bytes | bytearray | memoryview):
        return io.BytesIO(source)
    if isinstance(source, str | os.PathLike):
        source = stack.enter_context(open(local_path(source) or "", "rb"))  # noqa: SIM115
    if not isinstance(source.read(0), bytes):
        raise InputError(f"{name} is open in text mode; open it with 'rb'")
    if hasattr(source, "seekable") and source.seekable():
        return source
    return _copy(source.read, name, stack, max_bytes)


def _data_url_content(url: str) -> bytes:
    header, _, payload = url.partition(",")
    content = urllib.parse.unquote_to_bytes(payload)
    # This decoder also takes the standard alphabet, and ignores padding beyond what is needed.
    return base64.urlsafe_b64decode(content + b"==") if header.lower().endswith(";base64") else content


def _download(url: str, name: str, stack: contextlib.ExitStack, max_bytes: int) -> IO[bytes]:
    # Unlike the default opener, this one cannot be redirected to FTP.
    opener = urllib.request.OpenerDirector()
    for handler in (
        urllib.request.ProxyHandler,
        urllib.request.UnknownHandler,
        urllib.request.HTTPHandler,
        urllib.request.HTTPSHandler,
        urllib.request.HTTPDefaultErrorHandler,
        urllib.request.HTTPRedirectHandler,
        urllib.request.HTTPErrorProcessor,
    ):
        opener.add_handler(handler())
    if "@" in urllib.parse.urlsplit(url).netloc:
        raise InputError(f"{name}: URLs that hold a user name or password are not supported")
    quoted = urllib.parse.quote(url, safe="%/:=&?~#+!$,;'@()*[]")
    request = urllib.request.Request(quoted, headers={"User-Agent": "flax-zoo"})
    deadline = time.monotonic() + DOWNLOAD_TIMEOUT_SECONDS

    with opener.open(request, timeout=SILENCE_TIMEOUT_SECONDS) as response:
        if (response.length or 0) > max_bytes:
            raise InputError(f"{name} has {response.length:,} bytes; the limit is {max_bytes:,}")

        def read(size: int) -> bytes:
            if time.monotonic() > deadline:
                raise InputError(f"{name} took more than {DOWNLOAD_TIMEOUT_SECONDS:g} seconds to download")
            return response.read1(size)

        file = _copy(read, name, stack, max_bytes)
        if response.length:
            raise InputError(f"{name} is cut off: the server stopped {response.length:,} bytes early")
    return file


def _copy(read: Callable[[int], bytes], name: str, stack: contextlib.ExitStack, max_bytes: int) -> IO[bytes]:
    file = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    while chunk := read(_CHUNK_BYTES):
        file.write(chunk)
        if file.tell() > max_bytes:
            raise InputError(f"{name} has more than the limit of {max_bytes:,} bytes")
    return file
