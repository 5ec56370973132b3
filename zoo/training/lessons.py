"""A run's data as the batches of each step, in at most three lengths."""

import collections
import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh

from zoo.configs.model import ModelConfig
from zoo.inputs.buckets import length_bucket
from zoo.layers.mesh import ROW_AXES, dividing, ways
from zoo.layers.weights import Params
from zoo.training.batch import Batch, micro_batches
from zoo.training.dataset import Dataset
from zoo.training.hosts import from_own_rows, own_rows
from zoo.training.objectives import CROSS_ENTROPY, Dpo, Objective
from zoo.training.recipe import Recipe

_MOST_LENGTHS = 3
# The lengths are chosen for this many of a run's examples, or for two epochs if those have more.
_FORESEEN = 10**6


class Lessons:
    """Positions count the rows of data that a run has taken, up to `total`. With `in_order`, that is one plain pass."""

    def __init__(
        self, config: ModelConfig, mesh: Mesh | None, dataset: Dataset, recipe: Recipe, *, in_order: bool = False
    ) -> None:
        self.dataset, self.total = dataset, len(dataset) if in_order else recipe.total_examples(len(dataset))
        beta = recipe.beta or Dpo.beta
        self.objective: Objective = Dpo(beta) if dataset.has_pairs else CROSS_ENTROPY
        # What the result depends on, beside the recipe.
        self.settings: dict[str, Any] = {"objective": "DPO", "beta": beta} if dataset.has_pairs else {}
        self._config, self._mesh, self._recipe, self._in_order = config, mesh, recipe, in_order
        self._rows = examples = recipe.batch_size * (1 + dataset.has_pairs)
        if mesh is not None and examples % (split := ways(mesh, ROW_AXES)) and not in_order:
            warnings.warn(
                f"a batch of {examples} rows does not split {split} ways, so devices repeat one another's work; "
                "change batch_size",
                stacklevel=4,
            )
        if recipe.pack:
            self._rows = 1 if mesh is None else ways(mesh, dividing(mesh, examples, ROW_AXES))
        self._together = examples // self._rows
        self._lengths = few_lengths(self._needs(range(min(self.total, max(_FORESEEN, 2 * len(dataset))))).tolist())

    def ahead(self, position: int) -> Any:
        """What can be made of the step from `position` on while the one before it runs. None after the last."""
        if not (positions := self._step_from(position)):
            return None
        indices, length = self._indices(positions), fitting(self._lengths, int(self._needs(positions)[0]))
        # Pictures go to every device, so only of text does a process read its share alone.
        in_shares = self._mesh is not None and self._mesh.is_multi_process and not self.dataset.has_pictures
        own, each = own_rows(self._mesh if in_shares else None, self._rows), 1 + self.dataset.has_pairs
        examples: list[Any] = []
        for index in indices:
            wanted = any((len(examples) + part) // self._together % self._rows in own for part in range(each))
            examples += self.dataset[index] if wanted else [None] * each
        shape = self._rows, self._recipe.accumulate
        batches = micro_batches(self._config, examples, *shape, length=length, together=self._together)
        return [from_own_rows(self._mesh, batch) for batch in batches] if in_shares else batches  # type: ignore[arg-type]

    def batches(self, ahead: Any, weights: Callable[[], Params], step: int) -> tuple[list[Batch], dict[str, float]]:
        """The step's, now that its `weights` can be had, and any figures for the log."""
        return ahead, {}

    def _step_from(self, position: int) -> range:
        return range(position, min(position + self._recipe.examples_a_step, self.total))

    def _indices(self, positions: range) -> np.ndarray:
        return np.array(positions) if self._in_order else self.dataset.shuffled(positions)

    def _needs(self, positions: range) -> np.ndarray:
        """The longest row of each step."""
        lengths = self.dataset.lengths[self._indices(positions)].ravel()
        shape = self._recipe.accumulate * self._rows, self._together
        return np.pad(lengths, (0, -len(lengths) % math.prod(shape))).reshape(-1, *shape).sum(axis=2).max(axis=1)


def few_lengths(needs: Iterable[int]) -> tuple[int, ...]:
    """The buckets that hold rows of these lengths with the least padding. Each is a program to compile."""
    counts = collections.Counter(map(length_bucket, needs))
    *shorter, longest = sorted(counts)
    choices = ((*some, longest) for some in itertools.combinations(shorter, min(_MOST_LENGTHS - 1, len(shorter))))
    return min(choices, key=lambda lengths: sum(fitting(lengths, need) * count for need, count in counts.items()))


def fitting(lengths: Sequence[int], need: int) -> int:
    return next((length for length in lengths if length >= need), length_bucket(need))
