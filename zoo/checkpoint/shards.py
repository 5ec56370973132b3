"""Which tensors a checkpoint has, and in which of its files."""

import dataclasses
import shutil
from collections.abc import Callable
from pathlib import PurePosixPath, PureWindowsPath

from zoo.checkpoint.reader import Download, Listing, Reader
from zoo.checkpoint.source import Source
from zoo.checkpoint.tensors import StoredTensor, read_header
from zoo.configs.fields import Fields, parse_json
from zoo.errors import CheckpointError


@dataclasses.dataclass(frozen=True)
class SafetensorsReader(Reader):
    source: Source
    stem: str = "model"

    def files(self) -> dict[str, bytes]:
        return self.source.small_files()

    def tensors(self, wanted: Callable[[str], bool]) -> dict[str, StoredTensor]:
        return open_tensors(self.source, self.stem, wanted)

    def listing(self, *, will_read: bool) -> Listing:
        """A checkpoint in one file that will be read is fetched at once."""
        if will_read and read_index(self.source, self.stem) is None:
            return super().listing(will_read=True)
        return _list_tensors(self.source, self.stem)

    def download(self) -> Download | None:
        return _pending_download(self.source, self.stem)


def read_index(source: Source, stem: str) -> dict[str, str] | None:
    """Tensor name -> file name, or None for a checkpoint in one file."""
    name = f"{stem}.safetensors.index.json"
    content = source.small_files([name]).get(name)
    # As in transformers, a whole file wins over an index that an earlier save left behind.
    if content is None or (source.folder / f"{stem}.safetensors").is_file():
        return None
    index = dict(Fields(parse_json(content, name), name).section("weight_map").values)
    for tensor, file in index.items():
        if not isinstance(file, str) or any(
            path.anchor or ".." in path.parts for path in (PurePosixPath(file), PureWindowsPath(file))
        ):
            raise CheckpointError(f"{name} puts tensor {tensor} in {file!r}, which is outside the checkpoint")
    return index


def _list_tensors(source: Source, stem: str) -> Listing:
    """Names, and shapes where they can be had without downloading weights."""
    index, single = read_index(source, stem), f"{stem}.safetensors"
    if all((source.folder / file).is_file() for file in ({single} if index is None else set(index.values()))):
        return {name: tensor.shape for name, tensor in _read_headers(source, index, single).items()}
    if index is not None:
        return dict.fromkeys(index)
    shapes = source.remote_shapes(single)
    if shapes is None:
        raise _no_weights(source, single)
    return shapes


def open_tensors(
    source: Source, stem: str, wanted: Callable[[str], bool] = lambda name: True
) -> dict[str, StoredTensor]:
    """Fetch the files that hold wanted tensors, and read their headers."""
    index, single = read_index(source, stem), f"{stem}.safetensors"
    if index is not None:
        index = {name: file for name, file in index.items() if wanted(name)}
    source.fetch({single} if index is None else set(index.values()))
    return {name: tensor for name, tensor in _read_headers(source, index, single).items() if wanted(name)}


def _read_headers(source: Source, index: dict[str, str] | None, single: str) -> dict[str, StoredTensor]:
    if index is None:
        if not (source.folder / single).is_file():
            raise _no_weights(source, single)
        return read_header(source.folder / single)
    headers = {file: read_header(source.folder / file) for file in sorted(set(index.values()))}
    for name, file in index.items():
        if name not in headers[file]:
            raise CheckpointError(f"tensor {name} is missing from {source.folder / file}, where the index puts it")
    # A tensor that the index forgot still has to be accounted for.
    unlisted = {name: tensor for header in headers.values() for name, tensor in header.items()}
    return unlisted | {name: headers[file][name] for name, file in index.items()}


def _no_weights(source: Source, single: str) -> CheckpointError:
    others = sorted(path.name for kind in ("bin", "pt", "pth", "ckpt") for path in source.folder.glob(f"*.{kind}"))
    hint = f"; {others[0]} is not read, so convert it to safetensors" if others else source.gguf_hint()
    return CheckpointError(f"{source.name} has neither {single} nor {single}.index.json{hint}")


def _pending_download(source: Source, stem: str) -> Download | None:
    """None if nothing is missing, or if no index states the size, as for a checkpoint in one file."""
    if source.repository is None or (index := read_index(source, stem)) is None:
        return None
    metadata = source.read_json(f"{stem}.safetensors.index.json").get("metadata")
    total = metadata.get("total_size") if isinstance(metadata, dict) else None
    files = [source.folder / file for file in set(index.values())]
    if not isinstance(total, int | float) or not 0 < total < 2**63 or all(file.is_file() for file in files):
        return None
    held = sum(file.stat().st_size for file in files if file.is_file())
    return Download(max(int(total) - held, 0), shutil.disk_usage(source.folder).free)
