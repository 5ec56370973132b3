"""How likely given continuations are. A context runs once, and each continuation goes on from a fork of its cache."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from zoo.engine.room import Room, Shape, shortest_stem
from zoo.engine.runner import Runner
from zoo.engine.sharing import Part, branches, tree_of
from zoo.errors import InputError
from zoo.inputs.batch import Inputs, as_token_ids, check_token_ids
from zoo.inputs.buckets import capacity_bucket, default_chunk, power_of_two
from zoo.inputs.processor import check_context
from zoo.inputs.prompt import Prompt
from zoo.layers.kernels.dispatch import on_cpu
from zoo.models import decoder
from zoo.models.cache import Cache, gather_rows
from zoo.models.explicit import with_auto_axes
from zoo.models.placing import replicated
from zoo.models.probe import Probe, of_rows
from zoo.probing.plan import Plan
from zoo.probing.requests import Extent, as_edits
from zoo.steps.checks import non_finite
from zoo.steps.tokens import Prefill

# The two numbers of tokens whose logits are computed at once.
_CPU_LOGITS, _ACCELERATOR_LOGITS = (16, 64), (16, 512)
# Every shape is a program to compile, so rows and columns each shrink by this factor or not at all.
_STEP = 4
# A batch's cache holds about this many passes' tokens, so long contexts go in few rows and wide passes.
_CHUNKS_IN_A_CACHE = 16
_SMALLEST_CPU_CACHE = 64

# The log-probability of each of some tokens, and whether it is the best.
Verdict = tuple[jax.Array, jax.Array]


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


# Is given each continuation's number and score, as soon as that is complete.
Report = Callable[[int, Score], None]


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
    scorer = _Scorer(runner, Room(runner, None), continuations, batch_size, probe)
    firsts = np.zeros((1, power_of_two(len(continuations))), np.int32)
    firsts[0, : len(continuations)] = [token_ids[0] for token_ids in continuations]
    scorer.note([(np.arange(len(continuations)), _judge(logits, firsts))])
    scorer.run([(part, 0) for part in branches(held, dict(enumerate(map(tuple, continuations))))], cache)
    return scorer.scores


@with_auto_axes
def score_pairs(
    runner: Runner,
    room: Room,
    pairs: Sequence[tuple[Sequence[int], Sequence[int]]],
    batch_size: int | None = None,
    report: Report | None = None,
) -> list[Score]:
    """Of each continuation after its context, both as token ids. At most `batch_size` rows run at once."""
    config = runner.config.decoder
    for number, (context, continuation) in enumerate(pairs):
        if not len(context) or not len(continuation):
            raise InputError(f"the {'continuation' if len(context) else 'context'} of pair {number} has no tokens")
        check_token_ids([*context, *continuation], config.vocab_size)
        check_context(len(context) + len(continuation) - 1, config.context_length)
    scorer = _Scorer(runner, room, [list(continuation) for _, continuation in pairs], batch_size, {}, report)
    scorer.run([(part, 0) for part in tree_of(pairs, shortest_stem())], None)
    return scorer.scores


class _Scorer:
    """Runs parts in batches, and then their children on forks of the batch's cache. A `probe` is for one row."""

    def __init__(
        self,
        runner: Runner,
        room: Room,
        continuations: Sequence[list[int]],
        batch_size: int | None,
        probe: Probe,
        report: Report | None = None,
    ) -> None:
        self._runner, self._room, self._probe, self._report = runner, room, probe, report
        self._most_rows = batch_size or default_chunk(1) // (_STEP * _narrowest())
        self.scores = [Score(token_ids, [], True) for token_ids in continuations]

    def run(self, parts: Sequence[tuple[Part, int]], source: Cache | None, held: Sequence[Shape] = ()) -> None:
        """Each part goes on from its row of `source`. Caches of the shapes `held` stay on the device meanwhile."""
        # The longest first, so that a lack of memory shows at once.
        waiting = sorted(parts, key=lambda one: (_capacity(one[0].reach), len(one[0].token_ids)))
        levels = max((part.levels for part, _ in parts), default=0)
        while waiting:
            rows, capacity = shape = self._shape(_capacity(waiting[-1][0].reach), len(waiting), levels, held)
            batch = [waiting.pop() for _ in range(min(rows, len(waiting)))]
            if source is None:
                cache = self._runner.empty_cache(rows, capacity)
            else:
                forks = np.pad(np.array([row for _, row in batch], np.int32), (0, rows - len(batch)))
                cache = gather_rows(self._runner.config.decoder, source, forks, capacity, self._runner.mesh)
            cache = self._feed([part for part, _ in batch], cache)
            children = [(child, row) for row, (part, _) in enumerate(batch) for child in part.children]
            self.run(children, cache, [*held, shape])
            del cache

    def note(self, judged: Sequence[tuple[np.ndarray, Verdict]]) -> None:
        """The next token of each numbered continuation. A verdict may end in padding."""
        verdicts = jax.device_get(replicated([verdict for _, verdict in judged], self._runner.mesh))
        for (numbers, _), (logprobs, best) in zip(judged, verdicts, strict=True):
            if np.isnan(logprobs[: len(numbers)]).any():
                raise non_finite("logits", self._runner.dtype)
            for number, logprob, is_best in zip(numbers.tolist(), logprobs.tolist(), best.tolist(), strict=False):
                one = self.scores[number]
                one.logprobs.append(logprob)
                if one.greedy and not is_best:
                    one = self.scores[number] = dataclasses.replace(one, greedy=False)
                if self._report and len(one.logprobs) == len(one.token_ids):
                    self._report(number, one)

    def _shape(self, capacity: int, count: int, levels: int, held: Sequence[Shape]) -> Shape:
        """For the next of `count` parts, with room for a cache like it at each of their `levels`."""
        rows = min(self._most_rows, max(_CHUNKS_IN_A_CACHE * default_chunk(1) // capacity, 1))
        while rows // _STEP >= count:
            rows //= _STEP
        while rows > 1 and self._room.spare([*held, *[(rows, capacity)] * levels]) < 0:
            rows //= 2
        return rows, capacity

    def _feed(self, parts: Sequence[Part], cache: Cache) -> Cache:
        """Appends each part to its row of the cache, which is consumed, and judges what they predict."""
        runner, length = self._runner, max(len(part.token_ids) for part in parts)
        token_ids, valid = np.zeros((cache.batch, length), np.int32), np.zeros((cache.batch, length), bool)
        wanted = []
        for row, part in enumerate(parts):
            token_ids[row, : len(part.token_ids)], valid[row, : len(part.token_ids)] = part.token_ids, True
            wanted += [(one.number, row, *at) for one in part.judged for at in enumerate(one.token_ids, one.column)]
        numbers, rows, columns, targets = np.array(wanted, np.int32).reshape(-1, 4).T

        size = _chunk_size(cache.batch, length)
        starts, probe = range(0, length, size), of_rows(self._probe, np.zeros(cache.batch, np.int32))
        inputs, sizes = Inputs.from_token_ids(token_ids, valid), [size] * len(starts)
        prefill = Prefill(runner.config, runner.params, cache, inputs, sizes, probe, programs=runner.prefill_programs)
        judged = []
        for start in starts:
            hidden, here = prefill.advance(donate=True), np.flatnonzero((start <= columns) & (columns < start + size))
            for some, padded in _in_blocks(here):
                picked = _pick(hidden, rows[padded], columns[padded] - start)
                logits = decoder.head(runner.config.decoder, runner.params["decoder"], picked)
                judged.append((numbers[some], _judge(logits, targets[padded, None])))
        self.note(judged)
        return prefill.cache


def _narrowest() -> int:
    """The fewest columns of a pass. A CPU pays for every token of padding."""
    return 4 if on_cpu() else 16


def _capacity(tokens: int) -> int:
    """A CPU would spend longer on forking the usual smallest cache than on a short continuation."""
    return max(power_of_two(tokens), _SMALLEST_CPU_CACHE) if on_cpu() else capacity_bucket(tokens)


def _chunk_size(rows: int, length: int) -> int:
    """One size for all the passes of a batch: the widest of which the last is not mostly padding."""
    size = max(default_chunk(1) // power_of_two(rows), _narrowest())
    while size // _STEP >= _narrowest() and length <= size - size // _STEP:
        size //= _STEP
    return size


def _in_blocks(indices: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """As many as have their logits computed at once, and the same padded to one of two sizes."""
    few, most = _CPU_LOGITS if on_cpu() else _ACCELERATOR_LOGITS
    for start in range(0, len(indices), most):
        some = indices[start : start + most]
        yield some, np.resize(some, few if len(some) <= few else most)


@jax.jit
def _pick(hidden: jax.Array, rows: jax.Array, columns: jax.Array) -> jax.Array:
    return hidden[rows, columns]


@jax.jit
def _judge(logits: jax.Array, token_ids: jax.Array) -> Verdict:
    """Of tokens [n, k] under logits [n, vocab]."""
    logprobs = jnp.take_along_axis(logits, token_ids, axis=-1) - jax.nn.logsumexp(logits, axis=-1, keepdims=True)
    return logprobs.ravel(), (logits.argmax(axis=-1, keepdims=True) == token_ids).ravel()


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
