"""Writing a checkpoint folder. It appears whole or not at all, and the host holds one shard at a time."""

import dataclasses
import json
import os
import re
import shutil
import uuid
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from zoo.checkpoint.names import NameTable
from zoo.checkpoint.read import progress_bar
from zoo.checkpoint.source import SMALL_FILES
from zoo.checkpoint.tensors import FORMAT_KEY, FORMAT_VERSION, StoredTensor, read_header
from zoo.errors import CheckpointError
from zoo.layers.weights import Params, leaves_of

SHARD_BYTES = 2_000_000_000


@dataclasses.dataclass(frozen=True, eq=False)
class Origin:
    """What saving needs besides the weights: the small files, the tensor names, and the tensors as they were read."""

    files: Mapping[str, bytes]
    table: NameTable
    tensors: Mapping[str, StoredTensor] = dataclasses.field(default_factory=dict)
    stem: str = "model"


def write_checkpoint(
    folder: str | os.PathLike[str],
    origin: Origin,
    params: Params,
    *,
    overwrite: bool = False,
    shard_bytes: int = SHARD_BYTES,
    progress: bool | None = None,
) -> None:
    """With `overwrite`, an earlier checkpoint in the folder is replaced, and the folder's other files stay."""
    target = Path(folder).expanduser().resolve()
    if target.exists() and not target.is_dir():
        raise CheckpointError(f"{folder} is a file, not a folder")
    if target.exists() and not overwrite and any(target.iterdir()):
        raise CheckpointError(f"{folder} is not empty; choose another folder, or pass overwrite=True")
    try:
        # Staged inside a folder that exists, which may be a mount point, and otherwise beside it.
        staging_parent = target if target.exists() else target.parent
        staging_parent.mkdir(parents=True, exist_ok=True)
        staging = staging_parent / f".saving-{uuid.uuid4().hex}"
        staging.mkdir()
        try:
            for name, content in origin.files.items():
                (staging / name).write_bytes(content)
            total = sum(leaf.nbytes for _, leaf in leaves_of(params))
            _write_shards(staging, origin.stem, _tensors(origin, params, total, progress), shard_bytes)
            _publish(staging, target, origin.stem)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"cannot save to {folder}: {error}") from None


def _tensors(origin: Origin, params: Params, total: int, progress: bool | None) -> Iterator[tuple[str, np.ndarray]]:
    leaves = dict(leaves_of(params))
    with progress_bar("Saving weights", total, progress) as bar:
        for path, entries in origin.table.entries.items():
            # A fresh array over the same buffer: JAX keeps the host copy of whichever array it fetched.
            weight = np.asarray(leaves[path][...])
            for entry in entries:
                yield entry.name, _as_stored(entry.from_weight(weight), origin.tensors.get(entry.name))
            bar.update(weight.nbytes)
    yield from _unused_tensors(origin)


def _as_stored(tensor: np.ndarray, stored: StoredTensor | None) -> np.ndarray:
    """In the type it came in, if that is narrower and loses nothing."""
    if stored is not None and stored.dtype.itemsize < tensor.dtype.itemsize:
        with np.errstate(over="ignore"):
            narrow = tensor.astype(stored.dtype)
        if np.array_equal(narrow.astype(tensor.dtype), tensor, equal_nan=True):
            tensor = narrow
    return np.ascontiguousarray(tensor)


def _unused_tensors(origin: Origin) -> Iterator[tuple[str, np.ndarray]]:
    """Tensors that the model has no use for, such as a multi-token head, copied so that other engines keep them."""
    used = origin.table.by_name()
    unused = [tensor for name, tensor in origin.tensors.items() if name not in used]
    # Looked up again, because the files may have been saved over or deleted since they were loaded.
    present = {
        name: tensor
        for folder in {tensor.file.parent for tensor in unused}
        for file in sorted(folder.glob(f"{origin.stem}*.safetensors"))
        for name, tensor in read_header(file).items()
    }
    for tensor in unused:
        if tensor.name in present:
            yield tensor.name, present[tensor.name].read()
    if lost := [tensor.name for tensor in unused if tensor.name not in present]:
        warnings.warn(f"{len(lost)} unused tensors ({lost[0]}, ...) are not saved: their files are gone", stacklevel=2)


def _write_shards(folder: Path, stem: str, tensors: Iterable[tuple[str, np.ndarray]], shard_bytes: int) -> None:
    shards: list[list[str]] = []
    pending: dict[str, np.ndarray] = {}
    pending_bytes = total = 0

    def flush() -> None:
        save_file(pending, folder / str(len(shards)), metadata={"format": "pt", FORMAT_KEY: str(FORMAT_VERSION)})
        shards.append(list(pending))
        pending.clear()

    for name, tensor in tensors:
        if pending and pending_bytes + tensor.nbytes > shard_bytes:
            flush()
            pending_bytes = 0
        pending[name] = tensor
        pending_bytes += tensor.nbytes
        total += tensor.nbytes
    flush()

    if len(shards) == 1:
        (folder / "0").rename(folder / f"{stem}.safetensors")
        return
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards):
        file = f"{stem}-{number + 1:05d}-of-{len(shards):05d}.safetensors"
        (folder / str(number)).rename(folder / file)
        weight_map |= dict.fromkeys(names, file)
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _publish(staging: Path, target: Path, stem: str) -> None:
    if not target.exists():
        staging.rename(target)
        return
    weights = re.compile(rf"{re.escape(stem)}(\.safetensors)?(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
    written = {file.name for file in staging.iterdir()}
    # The config goes last, so that a first save into this folder never looks complete too early.
    for name in sorted(written, key=lambda name: name == "config.json"):
        (staging / name).replace(target / name)
    for file in target.iterdir():
        if file.name not in written and (file.name in SMALL_FILES or weights.fullmatch(file.name)):
            file.unlink()
