"""How likely given continuations are. The prompt runs once, and each continuation goes on from a fork of its cache."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from zoo.engine.runner import Runner
from zoo.errors import InputError
from zoo.inputs.batch import Inputs, as_token_ids, check_token_ids
from zoo.inputs.buckets import capacity_bucket, length_bucket, power_of_two
from zoo.inputs.processor import check_context
from zoo.inputs.prompt import Prompt
from zoo.models import decoder
from zoo.models.cache import Cache, gather_rows
from zoo.models.placing import replicated
from zoo.models.probe import Probe, of_rows
from zoo.probing.plan import Plan
from zoo.probing.requests import Extent, as_edits
from zoo.steps.checks import non_finite
from zoo.steps.tokens import Prefill

# Tokens of all rows whose logits are held at once.
_MOST_LOGITS = 512


@dataclasses.dataclass(frozen=True)
class Score:
    """`logprobs` has one for each of `token_ids`. `greedy` tells whether each was the most likely token."""

    token_ids: list[int]
    logprobs: list[float]
    greedy: bool

    @property
    def total(self) -> float:
        return math.fsum(self.logprobs)

    @property
    def mean(self) -> float:
        return self.total / len(self.logprobs)


def continuation_ids(runner: Runner, continuations: Any, control_tokens: bool) -> list[list[int]]:
    if isinstance(continuations, str | Mapping) or not isinstance(continuations, Iterable):
        raise InputError("score takes a list of continuations, each a string or token ids")
    return [_token_ids(runner, *numbered, control_tokens) for numbered in enumerate(continuations)]


def edits_for(runner: Runner, prompt: Prompt, continuations: Sequence[list[int]], edit: Any) -> Probe:
    """For a batch of one row."""
    total = len(prompt) + max(map(len, continuations))
    check_context(total, runner.config.decoder.context_length)
    extent = Extent(np.array([len(prompt)]), np.array([total]), total, np.arange(1), 1)
    return Plan(runner.config, runner.dtype, extent, (), as_edits(edit), has_pictures=bool(prompt.pictures)).probe({})


def score(
    runner: Runner,
    logits: jax.Array,
    cache: Cache,
    held: int,
    continuations: Sequence[list[int]],
    probe: Probe,
    batch_size: int,
) -> list[Score]:
    """After a prompt of `held` tokens, from its last logits [1, vocab] and its cache."""
    capacity = capacity_bucket(held + max(map(len, continuations)))
    scores = []
    for start in range(0, len(continuations), batch_size):
        group = continuations[start : start + batch_size]
        forks = np.zeros(min(power_of_two(len(group)), batch_size), np.int32)
        token_ids = np.zeros((len(forks), max(map(len, group))), np.int32)
        lengths = np.zeros(len(forks), np.int32)
        for row, ids in enumerate(group):
            token_ids[row, : len(ids)], lengths[row] = ids, len(ids)
        parts = [_judge(logits[None], token_ids[:, :1])]
        if token_ids.shape[1] > 1:
            forked = gather_rows(runner.config.decoder, cache, forks, capacity, runner.mesh)
            parts += _go_on(runner, forked, token_ids, lengths, of_rows(probe, forks))
        parts = jax.device_get(replicated(parts, runner.mesh))
        logprobs, best = (np.concatenate(arrays, axis=1) for arrays in zip(*parts, strict=True))
        for row, ids in enumerate(group):
            if np.isnan(logprobs[row, : len(ids)]).any():
                raise non_finite("logits", runner.dtype)
            scores.append(Score(ids, logprobs[row, : len(ids)].tolist(), bool(best[row, : len(ids)].all())))
    return scores


def _go_on(
    runner: Runner, cache: Cache, token_ids: np.ndarray, lengths: np.ndarray, probe: Probe
) -> list[tuple[jax.Array, jax.Array]]:
    """Judges every token [batch, length] but the first, in runs of columns that may end in padding."""
    fed = token_ids.shape[1] - 1
    size = length_bucket(min(fed, max(_MOST_LOGITS // cache.batch, 1)))
    inputs = Inputs.from_token_ids(token_ids[:, :-1], np.arange(fed) < lengths[:, None] - 1)
    starts, targets = range(0, fed, size), np.pad(token_ids[:, 1:], ((0, 0), (0, size)))
    prefill = Prefill(runner.config, runner.params, cache, inputs, [size] * len(starts), probe)
    head = functools.partial(decoder.head, runner.config.decoder, runner.params["decoder"])
    return [_judge(head(prefill.advance(donate=True)), targets[:, start : start + size]) for start in starts]


@jax.jit
def _judge(logits: jax.Array, token_ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Logits [batch or 1, n, vocab] -> the log-probability of each token [batch, n], and whether it is the best."""
    logprobs = jnp.take_along_axis(jax.nn.log_softmax(logits), token_ids[..., None], axis=-1)[..., 0]
    return logprobs, logits.argmax(axis=-1) == token_ids


def _token_ids(runner: Runner, index: int, continuation: Any, control_tokens: bool) -> list[int]:
    if isinstance(continuation, str):
        if runner.tokenizer is None:
            raise InputError("this model has no tokenizer (tokenizer.json), so continuations must be token ids")
        continuation = runner.tokenizer.encode(continuation, control_tokens=control_tokens)
    token_ids = as_token_ids(continuation)
    if token_ids.ndim != 1 or not token_ids.size:
        raise InputError(f"continuation {index} must be a string or a list of token ids, and not empty")
    check_token_ids(token_ids, runner.config.decoder.vocab_size)
    return list(token_ids.tolist())
