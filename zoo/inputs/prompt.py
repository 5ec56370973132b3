"""One prompt on the host: its tokens, their three-axis positions, and the pictures that fill its placeholders."""

import dataclasses
import functools
import hashlib
import itertools
import warnings
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from zoo.errors import InputError
from zoo.inputs.calls import Toolbox
from zoo.inputs.tokenizer import Tokenizer

# What an encoder is called with: a pytree of arrays, such as the patches of a picture, or one tile of it.
Piece = Any


class Visual(NamedTuple):
    """A run of placeholder tokens for these pictures, at `offsets` [3, tokens] from the position reached so far."""

    token_id: int
    pictures: Sequence[Piece]
    offsets: np.ndarray
    advance: int

    @classmethod
    def in_a_row(cls, token_id: int, pictures: Sequence[Piece], tokens: int) -> "Visual":
        return cls(token_id, pictures, np.tile(np.arange(tokens), (3, 1)), tokens)


# A token id, text still to be tokenised, or pictures.
Item = int | str | Visual


@dataclasses.dataclass(frozen=True)
class SeenMedia:
    """How the model saw one image or video. `fps` is None for an image. Only a recording has `seconds`, and no size."""

    name: str
    width: int
    height: int
    frames: int
    fps: float | None
    tokens: int
    seconds: float | None = None


class Picture(NamedTuple):
    """Its features take the place of as many `tokens`, from `start`."""

    patches: Piece
    start: int
    tokens: int


@dataclasses.dataclass(frozen=True, eq=False)
class Prompt:
    """`token_ids` [length] lie at `positions` [3, length]; whatever follows them starts at position `advance`."""

    token_ids: np.ndarray
    positions: np.ndarray
    advance: int
    pictures: tuple[Picture, ...] = ()
    media: tuple[SeenMedia, ...] = ()
    toolbox: Toolbox | None = None

    def __len__(self) -> int:
        return len(self.token_ids)

    def position_at(self, index: int) -> int:
        """The position reached before token `index`, which must be text or the end."""
        return self.advance if index == len(self) else int(self.positions[0, index])

    def part(self, start: int, stop: int) -> "Prompt":
        """These tokens as a prompt of their own. Neither end may lie in a picture."""
        origin = self.position_at(start)
        pictures = tuple(p._replace(start=p.start - start) for p in self.pictures if start <= p.start < stop)
        positions = self.positions[:, start:stop] - origin
        return Prompt(self.token_ids[start:stop], positions, self.position_at(stop) - origin, pictures)

    def extended(self, token_ids: Sequence[int]) -> "Prompt":
        """With text after it."""
        positions = np.tile(self.advance + np.arange(len(token_ids), dtype=np.int32), (3, 1))
        return dataclasses.replace(
            self,
            token_ids=np.concatenate([self.token_ids, np.array(token_ids, np.int32)]),
            positions=np.concatenate([self.positions, positions], axis=1),
            advance=self.advance + len(token_ids),
        )

    @functools.cached_property
    def contents(self) -> np.ndarray:
        """As `fingerprints`, in which a picture's negative number also covers the shape that its pixels have."""
        contents = self.fingerprints()
        for patches, start, tokens in self.pictures:
            contents[start : start + tokens, 0] -= zlib.crc32(np.asarray(getattr(patches, "grid", 0)).tobytes())
        return contents

    def fingerprints(self) -> np.ndarray:
        """[length, 4]: what each token is and where. Equal beginnings leave equal caches."""
        identities = self.token_ids.astype(np.int64)
        for picture in self.pictures:
            # Training runs store these digests, and for a grid of patches they have always been of its pixels alone.
            arrays = [picture.patches.pixels] if hasattr(picture.patches, "grid") else jax.tree.leaves(picture.patches)
            digest = hashlib.blake2b(digest_size=7)
            for array in arrays:
                digest.update(np.ascontiguousarray(array).view(np.uint8).data)
            identities[picture.start : picture.start + picture.tokens] = -1 - int.from_bytes(digest.digest())
        return np.column_stack([identities, *self.positions])


def build_prompt(items: Sequence[Item], tokenizer: Tokenizer | None, media: Sequence[SeenMedia] = ()) -> Prompt:
    ids: list[np.ndarray] = []
    positions: list[np.ndarray] = []
    pictures: list[Picture] = []
    length = position = 0
    for run in _runs(items):
        if isinstance(run, list):
            ids.append(np.array(_tokenize(run, tokenizer)))
            offsets, advance = np.tile(np.arange(len(ids[-1])), (3, 1)), len(ids[-1])
        else:
            offsets, advance = run.offsets, run.advance
            ids.append(np.full(offsets.shape[1], run.token_id))
            each = len(ids[-1]) // len(run.pictures)
            pictures += [Picture(p, length + index * each, each) for index, p in enumerate(run.pictures)]
        positions.append(position + offsets)
        length, position = length + len(ids[-1]), position + advance
    if not length:
        raise InputError("the prompt is empty")
    token_ids, all_positions = np.concatenate(ids).astype(np.int32), np.concatenate(positions, 1).astype(np.int32)
    return Prompt(token_ids, all_positions, position, tuple(pictures), tuple(media))


def _runs(items: Sequence[Item]) -> Iterator[Any]:
    """Each `Visual`, and what lies between them as lists."""
    # By type first, which spares each token of a long prompt a call.
    stretch: list[Any] = []
    for kind, group in itertools.groupby(items, key=type):
        run = list(group)
        if kind is Visual:
            yield from [stretch, *run] if stretch else run
            stretch = []
        else:
            stretch += run
    yield from [stretch] if stretch else []


def _tokenize(items: list[Any], tokenizer: Tokenizer | None) -> list[int]:
    """Text that a media rule wrote is tokenised together with its neighbours, as if it had been in the template."""
    if set(map(type, items)) == {int} or not (added := "".join(item for item in items if isinstance(item, str))):
        return items
    if tokenizer is None:
        if not added.isspace():
            raise InputError("this family writes text around its media, which needs a tokenizer, and there is none")
        warnings.warn(
            f"with no tokenizer, the {added!r} after a picture is not added; put its id in the prompt", stacklevel=2
        )
        return [item for item in items if not isinstance(item, str)]
    ids: list[int] = []
    for is_control, group in itertools.groupby(items, key=lambda item: item in tokenizer.control_ids):
        stretch = list(group)
        if not is_control and any(isinstance(item, str) for item in stretch):
            pieces = itertools.groupby(stretch, key=lambda item: isinstance(item, str))
            text = "".join("".join(piece) if written else tokenizer.decode(list(piece)) for written, piece in pieces)
            stretch = tokenizer.encode(text)
        ids += stretch
    return ids
