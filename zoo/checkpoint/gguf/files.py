"""Which GGUF files a path or a hub id means."""

import dataclasses
import glob
import importlib.util
import os
import re
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath

from zoo.checkpoint import hub
from zoo.checkpoint.reader import Download
from zoo.checkpoint.source import HUB_FILE, HUB_ID
from zoo.display import byte_size
from zoo.errors import CheckpointError

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)


@dataclasses.dataclass
class Folder:
    """The GGUF files of a local folder, or of a repository at one commit. That has a `path` once they are fetched."""

    name: str
    sizes: Mapping[str, int]
    path: Path
    commit: str | None = None
    is_remote: bool = False

    def read(self, file: str, start: int, count: int) -> bytes:
        count = min(count, self.sizes[file] - start)
        try:
            if self.is_remote and not (self.path / file).is_file():
                content = hub.remote_bytes(self.name, self.commit, file, start, count) if count else b""
            else:
                with (self.path / file).open("rb") as stream:
                    stream.seek(start)
                    content = stream.read(count)
        except OSError as error:
            raise CheckpointError(f"cannot read {self.path / file}: {error.strerror}") from None
        if len(content) != count:
            raise CheckpointError(f"{file} gave {len(content):,} bytes where its size promises {count:,}")
        return content

    def fetch(self, files: Collection[str]) -> None:
        if self.pending(files):
            hub.download(self.name, self.commit, "", [glob.escape(file) for file in files])

    def pending(self, files: Collection[str]) -> Download | None:
        size = sum(self.sizes[file] for file in files if self.is_remote and not (self.path / file).is_file())
        disk = next(folder for folder in (self.path, *self.path.parents) if folder.exists())
        return Download(size, shutil.disk_usage(disk).free) if size else None

    def parts_of(self, file: str) -> list[str]:
        """All the files of a split model, from any one of them."""
        count = int(match[2]) if (match := _PART.search(file)) else 1
        parts = [_PART.sub(f"-{number + 1:05d}-of-{count:05d}", file) for number in range(count)]
        if missing := [part for part in parts or [file] if part not in self.sizes]:
            raise CheckpointError(f"{self.name} has no file {missing[0]}; {self.choices()}")
        return parts or [file]

    def towers_for(self, file: str) -> list[str]:
        """The mmproj files beside it, or else at the top."""
        towers = [PurePosixPath(name) for name in self.sizes if _is_tower(name)]
        beside = [tower for tower in towers if tower.parent == PurePosixPath(file).parent]
        return [str(tower) for tower in beside or towers if beside or len(tower.parts) == 1]

    def models(self) -> dict[str, int]:
        """The first file of each, with the size of all of them."""
        sizes: dict[str, int] = {}
        for name in sorted(name for name in self.sizes if not _is_tower(name) and "imatrix" not in name.lower()):
            first = _PART.sub(r"-00001-of-\2", name)
            sizes[first] = sizes.get(first, 0) + self.sizes[name]
        return sizes

    def choices(self) -> str:
        models = sorted(self.models().items(), key=lambda model: model[1])
        lines = [f"{self.name}/{name}  {byte_size(size)}" for name, size in models]
        return "\n  ".join(["give one of its GGUF models:", *lines]) if lines else "it has no GGUF model"


def find_gguf(model: object, revision: str | None, subfolder: str | None) -> tuple[Folder, str] | None:
    """The folder and the file, if `model` names a GGUF file, or a place that holds such files and no other weights."""
    if not isinstance(model, str | os.PathLike):
        return None
    name, subfolder = os.fspath(model), (subfolder or "").strip("/")
    local, names_file = Path(name).expanduser(), name.lower().endswith(".gguf")
    on_hub = isinstance(model, str) and not local.exists()
    if local.is_dir():
        if not _only_gguf([file.name for file in (local / subfolder).glob("*")]):
            return None
        folder = _local(local / subfolder)
        file, subfolder = "", ""
    elif names_file and local.exists():
        folder, file = _local(local.parent), local.name
    elif names_file and on_hub and not Path(local.parts[0]).exists() and (match := HUB_FILE.fullmatch(name)):
        folder, file = _remote(match[1], revision), match[2]
    elif on_hub and HUB_ID.fullmatch(name) and "gguf" in name.lower() and not (names_file and local.parent.exists()):
        try:
            folder = _remote(name, revision, subfolder)
        except CheckpointError:
            return None  # It may be any repository, and opening it as one explains the failure.
        file, subfolder = "", ""
    elif names_file:
        raise CheckpointError(f"{name} does not exist")
    else:
        return None
    if subfolder or (revision is not None and folder.commit is None):
        raise CheckpointError(f"{'subfolder' if subfolder else 'revision'} does not apply to {name}")
    if not file and len(folder.models()) != 1:
        raise CheckpointError(f"{name} is not one model; {folder.choices()}")
    if importlib.util.find_spec("gguf") is None:
        raise CheckpointError(f"{name} needs the gguf package: install the `gguf` extra, or pip install gguf")
    return folder, file or min(folder.models())


def _is_tower(name: str) -> bool:
    return "mmproj" in PurePosixPath(name).name.lower()


def _local(path: Path, pattern: str = "*") -> Folder:
    files = [file for file in path.glob(pattern) if _is_gguf(file.name) and file.is_file()]
    sizes = {file.relative_to(path).as_posix(): file.stat().st_size for file in files}
    return Folder(str(path), sizes, path.absolute())


def _only_gguf(names: Collection[str]) -> bool:
    return any(map(_is_gguf, names)) and not any(".safetensors" in name or name == "model_index.json" for name in names)


def _is_gguf(name: str) -> bool:
    """macOS leaves a hidden twin of each file on other systems' disks."""
    return name.lower().endswith(".gguf") and not PurePosixPath(name).name.startswith("._")


def _remote(repository: str, revision: str | None, subfolder: str | None = None) -> Folder:
    """With a `subfolder`, which may be the top, that must hold GGUF files and no other weights."""
    try:
        snapshot, sizes = hub.list_files(repository, revision)
    except CheckpointError:
        if (cached := hub.cached_snapshot(repository, revision)) is None or not (held := _local(cached, "**/*")).sizes:
            raise
        return dataclasses.replace(held, name=repository, commit=cached.name)
    inside = {name for name in sizes if PurePosixPath(name).is_relative_to(subfolder or "")}
    if subfolder is not None and not _only_gguf(inside):
        raise CheckpointError(f"{repository} has other weights than GGUF files")
    wanted = {name: size for name, size in sizes.items() if _is_gguf(name) and (name in inside or _is_tower(name))}
    return Folder(repository, wanted, snapshot, snapshot.name, is_remote=True)
