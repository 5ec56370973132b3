"""From texts to rows of tokens, and from those to batches of similar length."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from zoo.arguments import whole_number
from zoo.errors import InputError
from zoo.inputs.batch import Inputs
from zoo.inputs.buckets import default_chunk, length_bucket, power_of_two
from zoo.inputs.tokenizer import Tokenizer


class Frame(NamedTuple):
    """The tokens around each text, and the `most` in a row. A limit that was `asked` for cuts without a warning."""

    tokenizer: Tokenizer
    before: tuple[int, ...]
    after: tuple[int, ...]
    most: int
    asked: bool

    @classmethod
    def of(cls, tokenizer: Tokenizer, around: Any, usual: int, context: int, asked: int | None) -> "Frame":
        before, after = map(tuple, around)
        most = min(usual, context) if asked is None else whole_number("max_tokens", asked)
        if not len(before + after) < most <= context:
            raise InputError(f"max_tokens must be from {len(before + after) + 1} to {context}, not {most}")
        return cls(tokenizer, before, after, most, asked is not None)

    def row(self, text: str) -> tuple[list[int], bool]:
        """And whether the text was cut."""
        return self._framed(self.tokenizer.encode_start(text, self._room + 1))

    def rows(self, texts: Iterable[str]) -> list[list[int]]:
        found = list(map(self._framed, self.tokenizer.encode_starts(list(texts), self._room + 1)))
        if not self.asked and (cut := sum(is_cut for _, is_cut in found)):
            warnings.warn(f"{cut} of {len(found)} texts were cut at {self.most} tokens; see max_tokens", stacklevel=4)
        return [row for row, _ in found]

    @property
    def _room(self) -> int:
        return self.most - len(self.before + self.after)

    def _framed(self, own: list[int]) -> tuple[list[int], bool]:
        if not (row := [*self.before, *own[: self._room], *self.after]):
            raise InputError("an empty text has no tokens for this model")
        return row, len(own) > self._room


def checked_text(name: str, text: Any) -> str:
    if not isinstance(text, str):
        raise InputError(f"{name} must be a string, not {type(text).__name__}")
    return text


def checked_texts(name: str, texts: Any) -> list[str]:
    if isinstance(texts, Mapping) or hasattr(texts, "columns") or not isinstance(texts, Iterable):
        raise InputError(f"{name} must be a string or a list of them, not a {type(texts).__name__}")
    listed = [texts] if isinstance(texts, str) else texts
    return [checked_text(f"{name}[{index}]", text) for index, text in enumerate(listed)]


def as_batch(rows: Sequence[Sequence[int]], shape: tuple[int, int] | None = None) -> Inputs:
    """Padded on the right, and with empty rows, to `shape`."""
    if not rows:
        raise InputError("there are no texts")
    token_ids = np.zeros(shape or (len(rows), max(map(len, rows))), np.int32)
    valid = np.zeros(token_ids.shape, bool)
    for index, row in enumerate(rows):
        token_ids[index, : len(row)], valid[index, : len(row)] = row, True
    return Inputs.from_token_ids(token_ids, valid)


def batches_of(rows: Sequence[Sequence[int]]) -> Iterator[tuple[list[int], tuple[int, int]]]:
    """Each one's rows and shape. The longest go first, and shorter rows fill their batch, so a length has one shape."""
    order, start = sorted(range(len(rows)), key=lambda index: -len(rows[index])), 0
    while start < len(rows):
        length = length_bucket(len(rows[order[start]]))
        size = min(max(default_chunk(1) // power_of_two(length), 1), power_of_two(len(rows) - start))
        yield order[start : start + size], (size, length)
        start += size


def by_length(rows: Sequence[Sequence[int]], run: Callable[[Inputs], jax.Array], each: tuple[int, ...]) -> np.ndarray:
    """Float32 [rows, *each]"""
    results, left, waiting = np.empty((len(rows), *each), np.float32), len(rows), []
    for chosen, shape in batches_of(rows):
        waiting.append((chosen, run(as_batch([rows[index] for index in chosen], shape))))
        left -= len(chosen)
        # The device works on the newest batch while the host takes the one before.
        while len(waiting) > (left > 0):
            chosen, values = waiting.pop(0)
            results[chosen] = np.asarray(values)[: len(chosen)]
    return results
