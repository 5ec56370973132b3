"""Opening a user's file with FFmpeg, so that it reads that file alone. Importing this module imports PyAV."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import IO, Any

import av

from zoo.errors import InputError

# Tags need not be UTF-8. PyAV 19 takes them as they are, and refuses this argument.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.partition(".")[0]) < 19 else {}


class DamageError(Exception):
    """Packets or frames are corrupt or missing."""


def open_container(file: IO[bytes], name: str, formats: Iterable[str], what: str) -> Any:
    """Playlists are never among `formats`, and no protocol is allowed, so a file cannot name another to open."""
    file.seek(0)
    options = {"format_whitelist": ",".join(formats), "protocol_whitelist": "none"}
    try:
        return av.open(_Nameless(file), "r", options=options, **_ANY_TAGS)
    except av.FFmpegError:
        raise InputError(f"{name} is not {what} in a supported format, or is cut off") from None


@contextlib.contextmanager
def reporting_damage(name: str) -> Iterator[None]:
    try:
        yield
    except (av.FFmpegError, OSError, DamageError) as error:
        raise InputError(f"{name} is damaged or cut off: {getattr(error, 'strerror', None) or error}") from None


class _Nameless:
    """Hides a file's name, so that FFmpeg goes by content alone, and its `close`, which is the owner's to call."""

    def __init__(self, file: IO[bytes]) -> None:
        self.read, self.seek, self.tell = file.read, file.seek, file.tell
