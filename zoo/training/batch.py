"""`Batch`: examples as arrays of a few shapes. Where the pictures lie is data, so moving them compiles nothing."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from zoo.configs.model import ModelConfig
from zoo.errors import InputError
from zoo.inputs.batch import Inputs, is_traced
from zoo.inputs.buckets import length_bucket, power_of_two
from zoo.models.tower import Patches
from zoo.training.examples import Example


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Batch:
    """A pytree of NumPy or JAX arrays, padded on the right."""

    token_ids: Any  # [batch, length]
    valid: Any  # [batch, length]
    positions: Any  # [3, batch, length]
    weights: Any  # [batch, length]: how much predicting each token counts
    pictures: Patches | None = None  # every field begins [pictures]
    sources: Any = None  # [batch, length]: the token among all pictures' that stands here, or -1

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
        pictures = 0 if self.pictures is None else np.shape(self.pictures.valid)[-2]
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
    slots = _slots(config, [picture.patches for example in examples for picture in example.prompt.pictures])
    some = next(picture.patches for example in examples for picture in example.prompt.pictures)
    blank = _resized(some, slots)._replace(valid=np.zeros(slots, bool))
    return [
        _with_pictures(config, batch, group, blank, power_of_two(most_pictures))
        for batch, group in zip(batches, groups, strict=True)
    ]


def stacked_pictures(config: ModelConfig, pictures: Sequence[Patches], slots: int | None = None) -> Patches:
    """Every field begins [pictures]. Each has `slots` patches, by default a bucket for the largest."""
    slots = slots or _slots(config, pictures)
    return Patches(*map(np.stack, zip(*(_resized(patches, slots) for patches in pictures), strict=True)))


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


def _slots(config: ModelConfig, pictures: Sequence[Patches]) -> int:
    """Finer than the buckets of inference, since a step pays for the padding of every picture three times."""
    needed = max(int(np.flatnonzero(patches.valid)[-1]) + 1 for patches in pictures)
    assert config.vision is not None
    multiple = (config.vision.window or config.vision.merge_size) ** 2
    return -(-length_bucket(needed) // multiple) * multiple


def _resized(patches: Patches, slots: int) -> Patches:
    def fit(array: Any) -> np.ndarray:
        spare = slots - len(array)
        return array[:slots] if spare <= 0 else np.pad(array, [(0, spare)] + [(0, 0)] * (array.ndim - 1))

    return patches._replace(pixels=fit(patches.pixels), coordinates=fit(patches.coordinates), valid=fit(patches.valid))


def _with_pictures(config: ModelConfig, batch: Batch, examples: Sequence[Example], blank: Patches, count: int) -> Batch:
    assert config.vision is not None
    slots, sources = np.size(blank.valid), np.full(batch.valid.shape, -1, np.int32)
    pictures: list[Patches] = []
    for row, example in enumerate(examples):
        for patches, start, tokens in example.prompt.pictures:
            first = len(pictures) * slots // config.vision.patches_per_token
            sources[row, start : start + tokens] = first + np.arange(tokens)
            pictures.append(patches)
    pictures += [blank] * (count - len(pictures))
    return dataclasses.replace(batch, pictures=stacked_pictures(config, pictures, slots), sources=sources)
