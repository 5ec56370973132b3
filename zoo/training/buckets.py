"""A run's files on a disk or in a bucket. A bucket's paths are Orbax's own kind, so both see the same listings."""

import os
import shutil
from pathlib import Path
from typing import cast

from etils import epath  # type: ignore[import-untyped]

from zoo.data.storage import is_local, scheme_of
from zoo.errors import CheckpointError
from zoo.files import remove, write_whole
from zoo.inputs.sources import local_path

_SCHEMES = ("gs",)


def run_path(folder: str | os.PathLike[str]) -> Path:
    if is_local(location := os.fspath(folder)):
        return Path(local_path(location) or "")
    if location.partition("://")[0] not in _SCHEMES:
        raise CheckpointError(
            f"a run needs a local folder or a gs:// URL, not {scheme_of(location)}://; mount the bucket"
        )
    return cast(Path, epath.Path(location))


def in_bucket(path: Path) -> bool:
    return not is_local(os.fspath(path))


def make_folder(path: Path) -> None:
    """A bucket has none, and asking for one could create the bucket."""
    if not in_bucket(path):
        path.mkdir(parents=True, exist_ok=True)


def put(path: Path, content: bytes) -> None:
    """An object appears only once it is whole."""
    path.write_bytes(content) if in_bucket(path) else write_whole(path, [content])


def discard(path: Path) -> None:
    epath.Path(path).rmtree(missing_ok=True) if in_bucket(path) else remove(path)


def upload(folder: Path, target: Path, last: str) -> None:
    """In place of what is there. The file named `last` says that the rest has arrived."""
    discard(target)
    for file in sorted(filter(Path.is_file, folder.rglob("*")), key=lambda file: file == folder / last):
        with file.open("rb") as source, (target / file.relative_to(folder).as_posix()).open("wb") as copy:
            shutil.copyfileobj(source, copy, 2**20)
