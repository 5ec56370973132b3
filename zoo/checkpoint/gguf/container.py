"""The keys and the tensors of one GGUF file, which may come from anybody and may not be downloaded yet."""

import dataclasses
import math
import struct
import tempfile
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from zoo.checkpoint.foreign import OpenFile
from zoo.checkpoint.gguf.files import Folder
from zoo.errors import CheckpointError

# Drama3's header has 28 MB, and Qwen3.5's 250,000 tokens and as many merges.
_LONGEST_HEADER, _MOST_TEXTS, _MOST_ENTRIES = 2**27, 2**21, 2**15
_FIRST_BYTES = 2**20


class Container:
    def __init__(self, folder: Folder, name: str) -> None:
        self.folder, self.name, size = folder, name, folder.sizes[name]
        head = folder.read(name, 0, _FIRST_BYTES)
        if not head.startswith(b"GGUF"):
            is_pointer = head.startswith(b"version https://git-lfs")
            raise CheckpointError(
                f"{name} is {'a Git LFS pointer; run `git lfs pull`' if is_pointer else 'no GGUF file'}"
            )
        while (header := _parse(name, head, size)) is None:
            head += folder.read(name, len(head), 3 * len(head))
        self.keys, described = header
        self.tensors = {key: Stored(key, kind, shape, start, self) for key, (kind, shape, start) in described.items()}

    def open(self) -> None:
        """For its tensors to be read, once it has been fetched."""
        self.file = OpenFile(self.folder.path / self.name)


@dataclasses.dataclass(frozen=True)
class Stored:
    name: str
    type: gguf.GGMLQuantizationType
    shape: tuple[int, ...]
    offset: int
    container: Container

    @property
    def _byte_shape(self) -> tuple[int, int]:
        return math.prod(self.shape[:-1]), gguf.quant_shape_to_byte_shape(self.shape, self.type)[-1]

    def rows(self, numbers: np.ndarray) -> np.ndarray:
        """Bytes [rows, bytes of a row]."""
        return self.container.file.array(self.offset, np.uint8, self._byte_shape)[numbers]

    def peek(self) -> bytes:
        """All of a small tensor, without fetching the file."""
        return self.container.folder.read(self.container.name, self.offset, math.prod(self._byte_shape))


class _Unread(Exception):
    """The header goes on past the bytes at hand."""


def _parse(name: str, head: bytes, size: int) -> tuple[dict[str, Any], dict[str, Any]] | None:
    """The keys, and each tensor's type, shape and offset, from the start of a file of this size."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        (path := Path(scratch, "head")).write_bytes(head)  # The package takes only a path.
        try:
            header = _Header(path, head, size)
        except _Unread:
            return None
        except CheckpointError:
            raise
        except (ValueError, KeyError, OverflowError) as error:
            raise CheckpointError(f"{name} is cut off or damaged: {error}") from None
    keys = [key for key in header.fields if not key.startswith("GGUF.")]
    return dict(zip(keys, header.values, strict=True)), header.places


class _Header(gguf.GGUFReader):
    """The package's reader believes every count, makes an array of each element of a list, and maps every tensor."""

    def __init__(self, path: Path, head: bytes, size: int) -> None:
        self.head, self.size, self.texts_left = head, size, _MOST_TEXTS
        self.values: list[Any] = []
        self.places: dict[str, Any] = {}
        super().__init__(path)

    def _reach(self, end: int) -> None:
        if end > min(self.size, _LONGEST_HEADER):
            limit = "the end of the file" if end > self.size else f"the limit of {_LONGEST_HEADER:,}"
            raise ValueError(f"its header runs to byte {end:,}, past {limit}")
        if end > len(self.head):
            raise _Unread

    def _get(self, offset: int, dtype: Any, count: Any = 1, override_order: Any = None) -> np.ndarray:
        self._reach(offset + np.dtype(dtype).itemsize * int(count))
        return np.frombuffer(self.head, dtype, int(count), offset)

    def _build_fields(self, offs: int, count: Any) -> int:
        if self.byte_order != "I":
            raise CheckpointError("big-endian GGUF files are not supported")
        if (most := max(count, self.fields["GGUF.tensor_count"].contents())) > _MOST_ENTRIES:
            raise ValueError(f"it counts {most:,} keys or tensors, more than the limit of {_MOST_ENTRIES:,}")
        return super()._build_fields(offs, count)

    def _get_field_parts(self, orig_offs: int, raw_type: Any) -> Any:
        kind, start, count = gguf.GGUFValueType(raw_type), orig_offs, 1
        if is_list := kind == gguf.GGUFValueType.ARRAY:
            kind = gguf.GGUFValueType(self._get(start, np.uint32)[0])
            start, count = start + 12, int(self._get(start + 4, np.uint64)[0])
        if kind == gguf.GGUFValueType.STRING:
            texts, end = self._texts(start, count)
            self.values.append(texts if is_list else texts[0])
            return end - orig_offs, [], [], [kind]
        numbers = self._get(start, self.gguf_scalar_to_np[kind], count)
        # The shortest spelling of a float32 is the number that the config had: 1e-06, not 9.99999997e-07.
        self.values.append(
            numbers if is_list else float(str(numbers[0])) if numbers.dtype.kind == "f" else numbers.item()
        )
        return start + numbers.nbytes - orig_offs, [numbers], [0], [kind]

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        for field in fields:
            sizes, number, offset = field.parts[3:]
            if number.item() not in gguf.GGML_QUANT_SIZES:
                raise CheckpointError(f"tensor {field.name} has the unsupported type number {number.item()}")
            if not 0 < len(sizes) <= 8 or 0 in sizes or field.name in self.places:
                raise ValueError(f"tensor {field.name} is listed twice, or has no possible shape")
            kind, shape = gguf.GGMLQuantizationType(number.item()), tuple(sizes[::-1].tolist())
            start = int(start_offs) + offset.item()
            if start + math.prod(gguf.quant_shape_to_byte_shape(shape, kind)) > self.size:
                raise ValueError(f"tensor {field.name} runs past the end of the file")
            self.places[field.name] = kind, shape, start

    def _texts(self, start: int, count: int) -> tuple[list[str], int]:
        self.texts_left -= count
        if self.texts_left < 0:
            raise ValueError(f"it counts more texts than the limit of {_MOST_TEXTS:,}")
        texts = []
        for _ in range(count):
            self._reach(start + 8)
            end = start + 8 + struct.unpack_from("<Q", self.head, start)[0]
            self._reach(end)
            texts.append(self.head[start + 8 : end].decode())
            start = end
        return texts, start
