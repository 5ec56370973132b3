"""`Batch`: examples as arrays of a few shapes. Where the pictures lie is data, so moving them compiles nothing."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from zoo.configs.model import ModelConfig
from zoo.encoders.encoder import encoder_class
from zoo.errors import InputError
from zoo.inputs.batch import Inputs, is_traced
from zoo.inputs.buckets import length_bucket, power_of_two
from zoo.inputs.prompt import Piece
from zoo.training.examples import Example


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Batch:
    """A pytree of NumPy or JAX arrays, padded on the right."""

    token_ids: Any  # [batch, length]
    valid: Any  # [batch, length]
    positions: Any  # [3, batch, length]
    weights: Any  # [batch, length]: how much predicting each token counts
    pictures: Piece = None  # every array begins [pictures]
    sources: Any = None  # [batch, length, 2]: the picture, and the token of it, that stands here; or -1

    @classmethod
    def from_token_ids(cls, token_ids: Any, valid: Any = None, weights: Any = None) -> "Batch":
        """Text from ids [batch, length]. By default every real token counts alike."""
        inputs = Inputs.from_token_ids(token_ids, valid)
        if weights is None:
            weights = inputs.valid
        weights = weights if is_traced(weights) else np.asarray(weights)
        if weights.shape != inputs.valid.shape:
            raise InputError(f"the weights are {list(weights.shape)}, but the token ids are {list(inputs.valid.shape)}")
        return cls(inputs.token_ids, inputs.valid, inputs.positions, weights.astype(np.float32))

    @classmethod
    def from_examples(cls, config: ModelConfig, examples: Sequence[Example]) -> "Batch":
        return micro_batches(config, examples, len(examples), 1)[0]

    def __repr__(self) -> str:
        pictures = 0 if self.pictures is None else len(jax.tree.leaves(self.pictures)[0])
        return f"Batch(token_ids={list(np.shape(self.token_ids))}, pictures={pictures})"


def micro_batches(config: ModelConfig, examples: Sequence[Example], rows: int, count: int) -> list[Batch]:
    """`count` batches of one shape, with `rows` rows each. Rows past the last example are padding."""
    if not 0 < len(examples) <= rows * count:
        raise InputError(f"{count} batches of {rows} rows take 1 to {rows * count} examples, not {len(examples)}")
    groups = [examples[start : start + rows] for start in range(0, rows * count, rows)]
    length = length_bucket(max(map(len, examples)))
    batches = [_text(group, rows, length) for group in groups]
    most_pictures = max(sum(len(example.prompt.pictures) for example in group) for group in groups)
    if not most_pictures:
        return batches
    pieces = [picture.patches for example in examples for picture in example.prompt.pictures]
    pieces = encoder_class(config.vision).alike(config.vision, pieces)
    # The spare places repeat a picture, whose features no token takes.
    alike, spare, count = iter(pieces), pieces[0], power_of_two(most_pictures)
    return [_with_pictures(batch, group, alike, spare, count) for batch, group in zip(batches, groups, strict=True)]


def stacked_pictures(config: ModelConfig, pictures: Sequence[Piece]) -> Piece:
    """Every array begins [pictures]."""
    return _stacked(encoder_class(config.vision).alike(config.vision, pictures))


def _stacked(pieces: Sequence[Piece]) -> Piece:
    return jax.tree.map(lambda *arrays: np.stack(arrays), *pieces)


def _text(examples: Sequence[Example], rows: int, length: int) -> Batch:
    shape = rows, length
    batch = Batch(
        np.zeros(shape, np.int32), np.zeros(shape, bool), np.zeros((3, *shape), np.int32), np.zeros(shape, np.float32)
    )
    for row, example in enumerate(examples):
        real = slice(len(example))
        batch.token_ids[row, real], batch.valid[row, real] = example.prompt.token_ids, True
        batch.positions[:, row, real], batch.weights[row, real] = example.prompt.positions, example.learnt
    return batch


def _with_pictures(
    batch: Batch, examples: Sequence[Example], alike: Iterator[Piece], spare: Piece, count: int
) -> Batch:
    sources = np.full((*batch.valid.shape, 2), -1, np.int32)
    pictures: list[Piece] = []
    for row, example in enumerate(examples):
        for _, start, tokens in example.prompt.pictures:
            sources[row, start : start + tokens] = [(len(pictures), token) for token in range(tokens)]
            pictures.append(next(alike))
    return dataclasses.replace(batch, pictures=_stacked(pictures + [spare] * (count - len(pictures))), sources=sources)
