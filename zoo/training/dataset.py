"""A file of conversations, checked whole before training, and the order in which a run takes them."""

import functools
import hashlib
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from zoo.display import progress_bar
from zoo.errors import InputError
from zoo.inputs.processor import Processor, PromptOptions
from zoo.inputs.row_fields import options_with
from zoo.inputs.sources import source_name
from zoo.jobs.jsonl import Line, rows_in
from zoo.jobs.media import JobProcessor, MediaFiles
from zoo.training.conversations import conversation_of
from zoo.training.examples import Example, chat_example
from zoo.training.recipe import Recipe

Data = str | os.PathLike[str] | Iterable[Mapping[str, Any]]
_MOST_REPORTED = 10


class Dataset:
    """Holds rows, and makes each example when it is due, so that pictures need not fit in memory.

    `digest` is of what the model would see, so it is the same however the file was saved.
    """

    def __init__(self, data: Data, processor: Processor, recipe: Recipe, *, progress: bool | None = None) -> None:
        name, root, lines = _open(data)
        self._processor, self._recipe = JobProcessor(**vars(processor), files=MediaFiles(root)), recipe
        self._rows: list[tuple[str, Any]] = []
        self.has_pictures = False
        problems, digest = [], hashlib.blake2b(digest_size=8)
        for place, line in progress_bar("Checking examples", progress, iterable=lines, unit=" rows"):
            try:
                if line.error is not None:
                    raise InputError(line.error)
                example = self._example(place, line.value)
            except InputError as error:
                problems.append(str(error))
                continue
            self._rows.append((place, line.value))
            self.has_pictures |= bool(example.prompt.pictures)
            digest.update(_content(example))
        if problems:
            heading = f"{len(problems)} of the {len(problems) + len(self)} examples in {name} cannot be used:"
            more = [f"and {len(problems) - _MOST_REPORTED} more"] if len(problems) > _MOST_REPORTED else []
            raise InputError("\n  ".join([heading, *problems[:_MOST_REPORTED], *more]))
        if not self._rows:
            raise InputError(f"there are no examples in {name}")
        self.digest = digest.hexdigest()

    def __len__(self) -> int:
        return len(self._rows)

    def format_1_digest(self) -> str:
        """Those runs did not learn the tokens with which a template opens an answer."""
        digest = hashlib.blake2b(digest_size=8)
        for row in self._rows:
            digest.update(_content(self._example(*row, with_opening=False)))
        return digest.hexdigest()

    def take(self, positions: range) -> list[Example]:
        """From the endless series of epochs, each shuffled by the seed and its own number alone."""
        indices = (_order(len(self), self._recipe.seed, at // len(self))[at % len(self)] for at in positions)
        return [self._example(*self._rows[index]) for index in indices]

    def _example(self, place: str, row: Any, *, with_opening: bool = True) -> Example:
        budget = {"max_pixels": self._recipe.max_pixels}
        try:
            messages, fields = conversation_of(row)
            options = options_with(PromptOptions(image_options=budget, video_options=budget), fields)
            media = {name: fields.get(name) for name in ("images", "videos", "audios")}
            example = chat_example(self._processor, messages, options, **media, with_opening=with_opening)
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
        if len(example) > self._recipe.max_length:
            raise InputError(
                f"{place}: {len(example)} tokens are more than max_length, {self._recipe.max_length}; "
                f"shorten it, or raise max_length{' or lower max_pixels' if example.prompt.pictures else ''}"
            )
        return example


def _open(data: Data) -> tuple[str, str, Iterable[tuple[str, Line]]]:
    """The data's name, the folder that its media are relative to, and each row with its place."""
    rows = rows_in(data)
    if isinstance(data, str | os.PathLike):
        location = os.fsdecode(data)
        root = os.path.dirname(os.path.expanduser(location))
        return source_name(location, "file"), root, ((f"line {line.number}", line) for line in rows)
    return "the data", "", ((f"row {index}", Line(index, row)) for index, row in enumerate(rows))


def _content(example: Example) -> bytes:
    return example.prompt.fingerprints().tobytes() + example.learnt.tobytes()


@functools.lru_cache(maxsize=2)
def _order(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)
