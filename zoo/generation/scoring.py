"""How likely given continuations are. The prompt runs once, and each continuation goes on from a fork of its cache."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from zoo.errors import InputError
from zoo.generation.checks import non_finite
from zoo.generation.engine import Engine
from zoo.inputs.batch import as_token_ids, check_token_ids
from zoo.inputs.buckets import capacity_bucket, length_bucket, power_of_two
from zoo.inputs.prompt import Prompt
from zoo.models import decoder
from zoo.models.cache import Cache
from zoo.models.placing import replicated
from zoo.models.probe import Probe, of_rows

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


def score(
    engine: Engine, prompt: Prompt, continuations: Sequence[list[int]], probe: Probe, batch_size: int
) -> list[Score]:
    """`probe` has the edits, for a batch of one row."""
    cache = engine.empty_cache(1, capacity_bucket(len(prompt) + max(map(len, continuations))))
    logits, cache, _ = engine.probed_prefill(cache, [prompt], probe)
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
            parts += _go_on(engine, cache.take_rows(forks), token_ids, lengths, of_rows(probe, forks))
        parts = jax.device_get(replicated(parts, engine.mesh))
        logprobs, best = (np.concatenate(arrays, axis=1) for arrays in zip(*parts, strict=True))
        for row, ids in enumerate(group):
            if np.isnan(logprobs[row, : len(ids)]).any():
                raise non_finite("logits", engine.dtype)
            scores.append(Score(ids, logprobs[row, : len(ids)].tolist(), bool(best[row, : len(ids)].all())))
    return scores


def _go_on(
    engine: Engine, cache: Cache, token_ids: np.ndarray, lengths: np.ndarray, probe: Probe
) -> list[tuple[jax.Array, jax.Array]]:
    """Judges every token [batch, length] but the first, in runs of columns that may end in padding."""
    config, params, fed = engine.config.decoder, engine.params["decoder"], token_ids.shape[1] - 1
    size = length_bucket(min(fed, max(_MOST_LOGITS // cache.batch, 1)))
    token_ids, parts = np.pad(token_ids, ((0, 0), (0, size))), []
    for start in range(0, fed, size):
        columns = start + np.arange(size)
        positions = jnp.broadcast_to(cache.next_positions[:, None] + np.arange(size), (3, cache.batch, size))
        embeddings, valid = (
            decoder.embed(config, params, jnp.asarray(token_ids[:, columns])),
            columns < lengths[:, None] - 1,
        )
        result = decoder.forward(config, params, embeddings, positions, valid, cache, probe=probe, donate=True)
        assert result.cache is not None
        cache = result.cache
        parts.append(_judge(decoder.head(config, params, result.hidden), token_ids[:, columns + 1]))
    return parts


@jax.jit
def _judge(logits: jax.Array, token_ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Logits [batch or 1, n, vocab] -> the log-probability of each token [batch, n], and whether it is the best."""
    logprobs = jnp.take_along_axis(jax.nn.log_softmax(logits), token_ids[..., None], axis=-1)[..., 0]
    return logprobs, logits.argmax(axis=-1) == token_ids


def continuation_ids(model: Any, index: int, continuation: Any, control_tokens: bool) -> list[int]:
    if isinstance(continuation, str):
        if model.tokenizer is None:
            raise InputError("this model has no tokenizer (tokenizer.json), so continuations must be token ids")
        continuation = model.tokenizer.encode(continuation, control_tokens=control_tokens)
    token_ids = as_token_ids(continuation)
    if token_ids.ndim != 1 or not token_ids.size:
        raise InputError(f"continuation {index} must be a string or a list of token ids, and not empty")
    check_token_ids(token_ids, model.config.decoder.vocab_size)
    return list(token_ids.tolist())
