"""`Batch`: examples as arrays of a few shapes. Where the pictures lie is data, so moving them compiles nothing."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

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
    firsts: Any = None  # [batch, length]: if rows pack several examples, the column at which each token's own begins
    reference: Any = None  # [batch, length - 1]: the log-probabilities under the model that DPO or GRPO stays near
    advantages: Any = None  # [batch]: for GRPO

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


class _Placed(NamedTuple):
    example: Example
    row: int
    start: int


def micro_batches(
    config: ModelConfig, examples: Sequence[Any], rows: int, count: int, *, length: int | None = None, together: int = 1
) -> list[Batch]:
    """`count` batches of one shape, with `rows` rows each. Rows past the last example are padding.

    A row packs `together` examples. An example that is None leaves no trace.
    """
    if not 0 < len(examples) <= (most := rows * count * together):
        raise InputError(f"{count} batches of {rows} rows take 1 to {most} examples, not {len(examples)}")
    groups: list[list[_Placed]] = [[] for _ in range(count)]
    for index, start in enumerate(range(0, len(examples), together)):
        own = [example for example in examples[start : start + together] if example is not None]
        columns = itertools.accumulate(map(len, own), initial=0)
        groups[index // rows] += map(_Placed, own, itertools.repeat(index % rows), columns)
    placed = list(itertools.chain(*groups))
    length = length or length_bucket(max(start + len(example) for example, _, start in placed))
    batches = [_text(group, (rows, length), packed=together > 1) for group in groups]
    most_pictures = max(sum(len(one.example.prompt.pictures) for one in group) for group in groups)
    if not most_pictures:
        return batches
    pieces = [picture.patches for one in placed for picture in one.example.prompt.pictures]
    pieces = encoder_class(config.vision).alike(config.vision, pieces)
    # The spare places repeat a picture, whose features no token takes.
    alike, spare, count = iter(pieces), pieces[0], power_of_two(most_pictures)
    return [_with_pictures(batch, group, alike, spare, count) for batch, group in zip(batches, groups, strict=True)]


def stacked_pictures(config: ModelConfig, pictures: Sequence[Piece]) -> Piece:
    """Every array begins [pictures]."""
    return _stacked(encoder_class(config.vision).alike(config.vision, pictures))


def _stacked(pieces: Sequence[Piece]) -> Piece:
    return jax.tree.map(lambda *arrays: np.stack(arrays), *pieces)


def _text(examples: Sequence[_Placed], shape: tuple[int, int], *, packed: bool) -> Batch:
    token_ids, firsts = np.zeros((2, *shape), np.int32)
    valid, positions, weights = np.zeros(shape, bool), np.zeros((3, *shape), np.int32), np.zeros(shape, np.float32)
    for example, row, start in examples:
        real = slice(start, start + len(example))
        token_ids[row, real], valid[row, real], firsts[row, real] = example.prompt.token_ids, True, start
        positions[:, row, real], weights[row, real] = example.prompt.positions, example.learnt
        # Its first token would be predicted from the example before it.
        weights[row, start] *= not start
    return Batch(token_ids, valid, positions, weights, firsts=firsts if packed else None)


def _with_pictures(
    batch: Batch, examples: Sequence[_Placed], alike: Iterator[Piece], spare: Piece, count: int
) -> Batch:
    sources = np.full((*batch.valid.shape, 2), -1, np.int32)
    pictures: list[Piece] = []
    for example, row, first in examples:
        for _, start, tokens in example.prompt.pictures:
            sources[row, first + start : first + start + tokens] = [(len(pictures), token) for token in range(tokens)]
            pictures.append(next(alike))
    return dataclasses.replace(batch, pictures=_stacked(pictures + [spare] * (count - len(pictures))), sources=sources)
