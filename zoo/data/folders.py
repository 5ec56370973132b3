"""The files of a folder or a pattern, on a disk or in a bucket."""

import collections
import glob
import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from zoo.data.storage import explained, file_system, is_folder, is_local
from zoo.errors import InputError

PICTURES = (".png", ".jpg", ".jpeg", ".jfif", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff", ".ppm")
VIDEOS = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".wmv", ".flv", ".mpg", ".mpeg", ".mts", ".m2ts", ".3gp")
SOUNDS = (".wav", ".flac", ".mp3", ".m4a", ".aac", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".caf", ".amr")
# The column that a file of each ending goes in. HEIC needs a plug-in, and without it gets an error that says so.
MEDIA = (
    dict.fromkeys((*PICTURES, ".pdf", ".heic", ".heif"), "image")
    | dict.fromkeys(VIDEOS, "video")
    | dict.fromkeys(SOUNDS, "audio")
)
RECORDINGS = dict.fromkeys((*SOUNDS, *VIDEOS), "audio")

_WILDCARD = re.compile(r"[*?\[]")


def files_in(folder: str) -> list[str]:
    """Their paths from the folder, with slashes, in order. Hidden files and folders are left out."""
    store, path = file_system(folder)
    with explained("read", folder):
        return _visible(map(Path.as_posix, _walk(Path(path))) if is_local(folder) else store.find(path), path)


def is_pattern(location: str) -> bool:
    return bool(_WILDCARD.search(location))


def matches(pattern: str) -> tuple[str, list[str]]:
    """The folder in which the wildcards begin, and the files that match, as `files_in` gives them."""
    folder = os.path.dirname(pattern)
    while is_pattern(folder) and not is_folder(folder):
        folder = os.path.dirname(folder)
    store, path = file_system(folder or ".")
    with explained("read", pattern):
        found = store.glob(f"{glob.escape(path)}/{pattern[len(folder) :].lstrip('/')}", detail=True)
    return folder, _visible((name for name, info in found.items() if info["type"] != "directory"), path)


def suffix_of(name: str) -> str:
    return posixpath.splitext(name)[1].lower()


def other_kinds(names: Iterable[str]) -> str:
    """Counts files that are passed over, by their endings."""
    kinds = collections.Counter(suffix_of(name) or posixpath.basename(name) for name in names)
    listed = ", ".join(f"{count} {kind}" for kind, count in kinds.most_common(8))
    return f"passed over {kinds.total()} of other kinds ({listed})"


def _visible(paths: Iterable[str], folder: str) -> list[str]:
    parts = (path.removeprefix(folder).lstrip("/").split("/") for path in paths)
    # A bucket may hold an empty object that stands for a folder.
    return ["/".join(path) for path in sorted(parts) if path[-1] and not any(part.startswith(".") for part in path)]


def _walk(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Links are followed, except back to a folder `above`."""
    if (real := folder.resolve()) in above:
        return
    try:
        entries = [entry for entry in folder.iterdir() if not entry.name.startswith(".")]
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}") from None
    for entry in entries:
        if entry.is_dir():
            yield from _walk(entry, above | {real})
        else:
            yield entry
