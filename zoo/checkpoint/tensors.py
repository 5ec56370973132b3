"""Reading safetensors files one tensor at a time, by offset, so that nothing else of a file stays in memory."""

import json
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from zoo.checkpoint.reader import Tensor
from zoo.errors import CheckpointError

FORMAT_KEY, FORMAT_VERSION = "zoo_format", 1

DTYPES: dict[str, np.dtype] = {
    code: np.dtype(kind)
    for code, kind in {
        "F64": np.float64,
        "F32": np.float32,
        "F16": np.float16,
        "BF16": ml_dtypes.bfloat16,
        "F8_E4M3": ml_dtypes.float8_e4m3fn,
        "F8_E5M2": ml_dtypes.float8_e5m2,
        "F8_E8M0": ml_dtypes.float8_e8m0fnu,
        "BOOL": np.bool_,
        **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
        **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    }.items()
}
# One thread fills fresh memory at a fraction of the speed at which a device takes it.
_READ_THREADS, _LEAST_PIECE = 8, 2**22
_LONGEST_HEADER = 100_000_000
_OTHER_FORMATS = {
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull`",
    b"GGUF": "a GGUF file; give it a name that ends in .gguf",
    b"PK\x03\x04": "a pickled PyTorch file, which could run code; convert it to safetensors",
}


@dataclass(frozen=True)
class StoredTensor(Tensor):
    name: str
    file: Path
    dtype: np.dtype
    shape: tuple[int, ...]
    offset: int

    def part(self, rows: range | None) -> "StoredTensor":
        """A run of the first axis, or the whole."""
        if rows is None:
            return self
        offset = self.offset + rows.start * (self.nbytes // self.shape[0])
        return replace(self, shape=(len(rows), *self.shape[1:]), offset=offset)

    def read(self, rows: range | None = None) -> np.ndarray:
        part = self.part(rows)
        content = np.empty(part.nbytes, np.uint8)
        step = max(-(-part.nbytes // _READ_THREADS), _LEAST_PIECE)

        def read_piece(start: int) -> None:
            piece = content[start : start + step]
            try:
                with self.file.open("rb") as stream:
                    stream.seek(part.offset + start)
                    found = stream.readinto(piece.data)
            except OSError as error:
                raise CheckpointError(f"cannot read tensor {self.name} from {self.file}: {error.strerror}") from None
            if found != len(piece):
                raise _truncated(self)

        on_threads(read_piece, range(0, part.nbytes, step))
        return content.view(self.dtype).reshape(part.shape)


def on_threads(read: Callable[[Any], None], pieces: Sequence[Any]) -> None:
    if len(pieces) == 1:
        return read(pieces[0])
    with ThreadPoolExecutor(_READ_THREADS, "zoo-reading") as threads:
        list(threads.map(read, pieces))


class MappedFiles:
    """Reads as `StoredTensor.read` does, through memory maps. These outlive a file that is deleted or replaced."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        files = {tensor.file for tensor in tensors if isinstance(tensor, StoredTensor)}
        try:
            self._maps = {file: np.asarray(np.memmap(file, mode="r")) for file in files}
        except OSError as error:
            raise CheckpointError(f"cannot map {error.filename} into memory: {error.strerror}") from None

    def __call__(self, tensor: Tensor, rows: range | None) -> np.ndarray:
        if not isinstance(tensor, StoredTensor):
            return tensor.read(rows)
        part = tensor.part(rows)
        return self._maps[part.file][part.offset : part.offset + part.nbytes].view(part.dtype).reshape(part.shape)


def read_header(file: Path) -> dict[str, StoredTensor]:
    """The tensors of a safetensors file, by name, each checked to lie wholly inside it."""
    try:
        size = file.stat().st_size
        with file.open("rb") as stream:
            opening = stream.read(32)
            length = int.from_bytes(opening[:8], "little")
            if not 0 < length <= min(size - 8, _LONGEST_HEADER):
                kind = next((kind for magic, kind in _OTHER_FORMATS.items() if opening.startswith(magic)), None)
                raise CheckpointError(f"{file} is {kind or 'cut off, or no safetensors file'}")
            stream.seek(8)
            header = json.loads(stream.read(length))
        version = int((header.pop("__metadata__", None) or {}).get(FORMAT_KEY, FORMAT_VERSION))
        tensors = {name: _describe(name, entry, file, 8 + length) for name, entry in header.items()}
    except OSError as error:
        raise CheckpointError(f"cannot read {file}: {error.strerror}") from None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"{file} has a damaged safetensors header ({error!r})") from None
    if version > FORMAT_VERSION:
        raise CheckpointError(f"{file} has format version {version}, written by a later zoo; upgrade flax-zoo")
    for tensor in sorted(tensors.values(), key=lambda tensor: tensor.offset):
        if tensor.offset + tensor.nbytes > size:
            raise _truncated(tensor)
    return tensors


def _describe(name: str, entry: dict[str, Any], file: Path, data_start: int) -> StoredTensor:
    if entry["dtype"] not in DTYPES:
        raise CheckpointError(f"tensor {name} in {file} has the unsupported type {entry['dtype']}")
    start, end = map(int, entry["data_offsets"])
    tensor = StoredTensor(name, file, DTYPES[entry["dtype"]], tuple(map(int, entry["shape"])), data_start + start)
    if min(start, end, *tensor.shape) < 0 or end - start != tensor.nbytes:
        raise CheckpointError(f"tensor {name} in {file} has shape {list(tensor.shape)} but {end - start} bytes")
    return tensor


def _truncated(tensor: StoredTensor) -> CheckpointError:
    return CheckpointError(f"{tensor.file} is truncated inside tensor {tensor.name}; download or copy it again")
