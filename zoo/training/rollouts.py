"""GRPO's batches: groups of replies that the present weights draw, marked by the caller's reward functions."""

import dataclasses
import inspect
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from zoo.configs.model import ModelConfig
from zoo.engine.engine import Engine
from zoo.engine.settings import Settings
from zoo.errors import InputError
from zoo.layers.weights import Params
from zoo.training.batch import Batch, micro_batches
from zoo.training.dataset import Dataset
from zoo.training.examples import Example
from zoo.training.lessons import Lessons, few_lengths, fitting
from zoo.training.objectives import Grpo
from zoo.training.recipe import Recipe, checked_number

# A reply's text and its row -> how good it is.
Reward = Callable[[str, Mapping[str, Any]], float]
# Keeps a group whose rewards hardly differ from being blown up.
_LEAST_SPREAD = 1e-4


@dataclasses.dataclass(frozen=True)
class Sampling:
    group_size: int = 8
    max_new_tokens: int = 256
    temperature: float = 1.0

    def __post_init__(self) -> None:
        for name in ("group_size", "max_new_tokens", "temperature"):
            object.__setattr__(self, name, checked_number(name, getattr(self, name), whole=name != "temperature"))
        if self.group_size < 2:
            raise InputError("group_size must be 2 or more, since a reply is judged against the others of its group")


def named_rewards(given: Any) -> dict[str, Reward]:
    """From a function, a list of them, or a dict of them by name."""
    listed = given.values() if isinstance(given, Mapping) else given if isinstance(given, list | tuple) else [given]
    names = [getattr(function, "__name__", type(function).__name__).strip("<>") for function in listed]
    if not names or not all(map(callable, listed)):
        raise InputError(f"reward must be a function of a reply's text and its row, or a list of them, not {given!r}")
    for name, function in zip(names, listed, strict=True):
        try:
            if {"prompts", "completions"} & (signature := inspect.signature(function)).parameters.keys():
                raise InputError(f"the reward {name} takes a batch, as in TRL; here it takes one reply: (text, row)")
            signature.bind("", {})
        except InputError:
            raise
        except (TypeError, ValueError):
            raise InputError(f"the reward {name} must take (text, row)") from None
    unique = [name if names.count(name) == 1 else f"{name}_{index}" for index, name in enumerate(names)]
    return dict(given) if isinstance(given, Mapping) else dict(zip(unique, listed, strict=True))


def advantages_of(rewards: np.ndarray) -> np.ndarray:
    """[groups, group size] -> the same, in standard deviations from each group's mean."""
    spread = rewards.std(axis=1, ddof=1, keepdims=True)
    return ((rewards - rewards.mean(axis=1, keepdims=True)) / (spread + _LEAST_SPREAD)).astype(np.float32)


class Rollouts(Lessons):
    """`engine_for(params)` makes a new engine for each step, so that no prefix outlives its weights."""

    def __init__(
        self,
        config: ModelConfig,
        dataset: Dataset,
        recipe: Recipe,
        sampling: Sampling,
        rewards: Mapping[str, Reward],
        engine_for: Callable[[Params], Engine],
    ) -> None:
        super().__init__(config, None, dataset, recipe)
        self.objective = Grpo(recipe.beta or 0.0, temperature=sampling.temperature)
        self.settings = {
            "objective": "GRPO",
            "beta": recipe.beta or 0.0,
            "rewards": list(rewards),
            **dataclasses.asdict(sampling),
        }
        self._sampling, self._rewards, self._engine_for = sampling, rewards, engine_for
        # How long the replies will be is not known.
        budgets = {math.ceil(sampling.max_new_tokens / share) for share in (1, 2, 4)}
        self._lengths = few_lengths(length + budget for length in self._lengths for budget in budgets)

    def ahead(self, position: int) -> Any:
        indices = self._indices(self._step_from(position)) if position < self.total else ()
        return [(*self.dataset.row(index), self.dataset[index][0].prompt) for index in indices] or None

    def batches(self, ahead: Any, weights: Callable[[], Params], step: int) -> tuple[list[Batch], dict[str, float]]:
        engine, size = self._engine_for(weights()), self._sampling.group_size
        # No filter and no penalty, since the gradient is that of the model's own distribution.
        settings = Settings(
            max_new_tokens=self._sampling.max_new_tokens,
            temperature=self._sampling.temperature,
            eos_token_ids=engine.defaults.eos_token_ids,
            seed=int(np.random.SeedSequence([self._recipe.seed, step]).generate_state(1)[0]),
        )
        asked = [question for question in ahead for _ in range(size)]
        replies = engine.complete(engine.requests_for([prompt for *_, prompt in asked], settings, watched=False))
        examples, marks = [], []
        for (place, row, prompt), reply in zip(asked, replies, strict=True):
            whole = prompt.extended(reply.token_ids)
            examples.append(Example(whole, np.arange(len(whole)) >= len(prompt)))
            marks.append([self._mark(name, reply.text, row, f"{place} in step {step}") for name in self._rewards])
        rewards = np.sum(marks, axis=1).reshape(-1, size)
        figures = {"reward": rewards.mean(), "reward_spread": rewards.std(axis=1, ddof=1).mean()}
        if len(self._rewards) > 1:
            figures |= {f"reward_of_{name}": mean for name, mean in zip(self._rewards, np.mean(marks, 0), strict=True)}
        figures["reply_tokens"] = np.mean([reply.new_tokens for reply in replies])

        shape = self._recipe.accumulate, self._recipe.batch_size * size
        length = fitting(self._lengths, max(map(len, examples)))
        advantages = np.pad(advantages_of(rewards).ravel(), (0, math.prod(shape) - len(examples))).reshape(shape)
        batches = zip(micro_batches(self._config, examples, *shape[::-1], length=length), advantages, strict=True)
        marked = [dataclasses.replace(batch, advantages=own) for batch, own in batches]
        return marked, {name: float(figure) for name, figure in figures.items()}

    def _mark(self, name: str, text: str, row: Any, where: str) -> float:
        what = f"the reward {name}, given {text[:200]!r} for {where},"
        try:
            mark = self._rewards[name](text, {"prompt": row} if isinstance(row, str) else row)
        except Exception as error:
            raise InputError(f"{what} raised {error!r}") from error
        number = mark.item() if np.ndim(mark) == 0 and hasattr(mark, "item") else mark
        if not isinstance(number, numbers.Real) or not math.isfinite(number):
            raise InputError(f"{what} returned {mark!r}, which is no finite number")
        return float(number)
