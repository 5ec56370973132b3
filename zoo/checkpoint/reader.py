"""What loading needs of a checkpoint, however it is stored."""

import abc
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from zoo.display import byte_size
from zoo.errors import CheckpointError

# Tensor name -> shape, or None where only an index was read.
Listing = Mapping[str, tuple[int, ...] | None]
READERS: list[type["Reader"]] = []


class Tensor(abc.ABC):
    """A stored array, which is read when it is wanted, and perhaps by several threads."""

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @abc.abstractmethod
    def read(self, rows: range | None = None) -> np.ndarray:
        """A run of the first axis, or the whole."""


class Download(NamedTuple):
    """In bytes. `free` is on the disk that holds the hub's cache."""

    size: int
    free: int

    @property
    def fits(self) -> bool:
        return self.size <= self.free

    def __str__(self) -> str:
        return f"{byte_size(self.size)}, with {byte_size(self.free)} free on the disk"


class Reader(abc.ABC):
    """Subclass it as `class Mine(Reader, suffix=".mine")`, with an `__init__(path)`, for `zoo.load` to use."""

    suffix: str | None = None

    def __init_subclass__(cls, suffix: str | None = None) -> None:
        if suffix is not None:
            cls.suffix = suffix.lower()
            READERS.append(cls)

    @abc.abstractmethod
    def files(self) -> Mapping[str, bytes]:
        """config.json, and any files of a tokenizer, chat template or preprocessor, as transformers would have them."""

    @abc.abstractmethod
    def tensors(self, wanted: Callable[[str], bool]) -> Mapping[str, Tensor]:
        """By the names of the family's checkpoints. Those that are not `wanted` may be left out."""

    def listing(self, *, will_read: bool) -> Listing:
        """Of every tensor. A reader that has to download should do so only if they `will_read`."""
        return {name: tensor.shape for name, tensor in self.tensors(lambda name: True).items()}

    def download(self) -> Download | None:
        """What `tensors` would have to fetch, if that is known."""
        return None


def own_reader(model: object, revision: str | None, subfolder: str | None) -> Reader | None:
    """For a local file or folder whose name has a reader's suffix."""
    path = Path(model).expanduser() if isinstance(model, str | os.PathLike) else Path()
    if not (readers := [reader for reader in READERS if path.name.lower().endswith(str(reader.suffix))]):
        return None
    if not path.exists():
        raise CheckpointError(f"{model} does not exist")
    if revision is not None or subfolder:
        raise CheckpointError(f"{'subfolder' if subfolder else 'revision'} does not apply to {model}")
    return readers[-1](path)  # type: ignore[call-arg]
