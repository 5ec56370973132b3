"""A set of rows, checked whole before training, and the order in which a run takes them."""

import array
import functools
import hashlib
import os
import pickle
import tempfile
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from zoo.data.columns import TO_LEARN, TO_REWARD, Columns
from zoo.data.reader import Rows, open_rows
from zoo.display import progress_bar
from zoo.errors import InputError
from zoo.inputs.cells import plain_data
from zoo.inputs.processor import Processor
from zoo.jobs.media import JobProcessor, MediaFiles
from zoo.training.examples import Example, examples_of, question_of
from zoo.training.recipe import Recipe

_MOST_REPORTED = 10


class Dataset:
    """Rows wait in a temporary file, and each becomes its examples when it is due, so none need fit in memory.

    A row is one example, or a chosen and a rejected one, or else, for `questions`, a prompt with nothing to learn.
    `lengths` is [rows, examples of each]. `digest` is of what the model would see, however the file was saved.
    """

    def __init__(
        self, data: Rows, processor: Processor, recipe: Recipe, *, questions: bool = False, progress: bool | None = None
    ) -> None:
        source = open_rows(data, Columns(TO_REWARD if questions else TO_LEARN))
        name, self._only_data = source.name, source.columns.only_data
        self._processor, self._recipe = JobProcessor(**vars(processor), files=MediaFiles(source.root)), recipe
        self._rows: Any = [] if source.in_memory else _Spool()
        self._questions, self.has_pictures, self.has_pairs = questions, False, False
        problems, failed, lengths, digest = list[str](), 0, array.array("i"), hashlib.blake2b(digest_size=8)
        for place, row, problem in progress_bar("Checking examples", progress, iterable=source.rows, unit=" rows"):
            try:
                if problem is not None:
                    raise InputError(problem if row is None else f"{place}: {problem}")
                examples = self._examples(place, row)
                if len(self) and self.has_pairs != (len(examples) == 2):
                    raise InputError(f'{place}: "chosen" and "rejected" must be in every row, or in none')
            except InputError as error:
                problems, failed = [*problems, str(error)][:_MOST_REPORTED], failed + 1
                continue
            self._rows.append((place, row))
            self.has_pairs = len(examples) == 2
            for example in examples:
                self.has_pictures |= bool(example.prompt.pictures)
                lengths.append(len(example))
                digest.update(_content(example) + (_columns(row) if questions else b""))
        if problems:
            heading = f"{failed} of the {failed + len(self)} examples in {name} cannot be used:"
            more = [f"and {failed - _MOST_REPORTED} more"] if failed > _MOST_REPORTED else []
            raise InputError("\n  ".join([heading, *problems, *more]))
        if not len(self):
            raise InputError(f"there are no examples in {name}")
        self.lengths, self.digest = np.reshape(lengths, (len(self), -1)), digest.hexdigest()

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> list[Example]:
        return self._examples(*self.row(index))

    def row(self, index: int) -> tuple[str, Any]:
        """Its place, and the row as it was given."""
        return self._rows[index]

    def format_1_digest(self) -> str:
        """Those runs did not learn the tokens with which a template opens an answer."""
        digest = hashlib.blake2b(digest_size=8)
        for index in range(len(self)):
            digest.update(_content(self._examples(*self.row(index), with_opening=False)[0]))
        return digest.hexdigest()

    def shuffled(self, positions: range) -> np.ndarray:
        """Indices from the endless series of epochs, each shuffled by the seed and its own number alone."""
        count, first, stop = len(self), positions.start, positions.stop
        epochs = range(first // count, (stop - 1) // count + 1)
        orders = ((_order(count, self._recipe.seed, epoch), epoch * count) for epoch in epochs)
        return np.concatenate([order[max(first - start, 0) : stop - start] for order, start in orders])

    def _examples(self, place: str, row: Any, *, with_opening: bool = True) -> list[Example]:
        recipe = self._recipe
        if self._only_data and isinstance(row, Mapping):
            row = {name: cell for name, cell in row.items() if name not in self._only_data}
        try:
            if self._questions:
                examples = [question_of(self._processor, row, recipe.max_pixels)]
            else:
                options = {"wants_pairs": recipe.beta is not None, "with_opening": with_opening}
                examples = examples_of(self._processor, row, recipe.max_pixels, **options)
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
        if len(longest := max(examples, key=len)) > recipe.max_length:
            raise InputError(
                f"{place}: {len(longest)} tokens are more than max_length, {recipe.max_length}; "
                f"shorten it, or raise max_length{' or lower max_pixels' if longest.prompt.pictures else ''}"
            )
        return examples


class _Spool:
    """A list on the disk. What cannot be pickled, such as an open file, stays in memory."""

    def __init__(self) -> None:
        self._file, self._starts, self._held = tempfile.TemporaryFile(), array.array("q"), dict[int, Any]()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, item: Any) -> None:
        try:
            content = pickle.dumps(item)
        except (pickle.PicklingError, TypeError, AttributeError):
            content, self._held[len(self)] = b"", item
        self._starts.append(self._file.seek(0, os.SEEK_END))
        self._file.write(content)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> Any:
        self._file.seek(self._starts[index])
        return self._held[index] if index in self._held else pickle.load(self._file)


def _content(example: Example) -> bytes:
    return example.prompt.fingerprints().tobytes() + example.learnt.tobytes()


def _columns(row: Any) -> bytes:
    """What a reward may read. Media count by their pixels already."""
    return repr(plain_data(row)).encode()


@functools.lru_cache(maxsize=2)
def _order(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)
