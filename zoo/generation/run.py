"""The host's side of one generation: prefill, bursts of the decode loop, and the replies that they add up to."""

import collections
import dataclasses
import time
import zlib
from collections.abc import Generator, Iterator, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from zoo.errors import CapacityError, InputError
from zoo.generation import loop
from zoo.generation.checks import non_finite
from zoo.generation.engine import Engine
from zoo.generation.hook import trace_hook
from zoo.generation.reply import Reply
from zoo.generation.settings import History, Settings
from zoo.generation.transcript import Piece, Transcript
from zoo.inputs.batch import check_token_ids
from zoo.inputs.prompt import Prompt
from zoo.models.cache import Cache

# How long the device runs before the host looks: briefly while someone reads along, and else until Ctrl-C should act.
_WATCHED_SECONDS, _UNWATCHED_SECONDS = 0.05, 1.0


def row_keys(prompts: Sequence[Prompt], seed: int | None) -> np.ndarray:
    """Key data [rows, 2] from the seed and the row's own tokens and pixels, so that batching changes no reply.

    A prompt that is repeated gets a new key each time, which is how to draw several replies to it.
    """
    if seed is None:
        return np.random.default_rng().integers(0, 2**32, (len(prompts), 2), dtype=np.uint32)
    repeats: collections.Counter[bytes] = collections.Counter()
    keys = []
    for content in (prompt.fingerprints().tobytes() for prompt in prompts):
        keys.append(
            np.random.SeedSequence(int(seed), spawn_key=(zlib.crc32(content), repeats[content])).generate_state(2)
        )
        repeats[content] += 1
    return np.array(keys, np.uint32)


@dataclasses.dataclass
class _Row:
    prompt: Prompt
    budget: int
    transcript: Transcript | None
    token_ids: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)
    top_logprobs: list[dict[int, float]] = dataclasses.field(default_factory=list)
    finish_reason: Literal["stop", "length"] | None = None
    seconds: float = 0.0


class Run:
    """Iterate over it for (row, piece of text); then `replies` has the results and `cache` what was computed.

    A given `cache`, which is consumed, already holds the first `done` tokens of the one prompt.
    """

    def __init__(
        self,
        engine: Engine,
        prompts: Sequence[Prompt],
        settings: Settings,
        *,
        keys: np.ndarray | None = None,
        streaming: bool = False,
        cache: Cache | None = None,
        done: int = 0,
    ) -> None:
        context, tokenizer = engine.config.decoder.context_length, engine.tokenizer
        if tokenizer is None and (streaming or settings.stop):
            raise InputError("streaming and stop strings need a tokenizer, and this model has none")
        if max(map(len, prompts)) >= context:
            raise CapacityError(f"a prompt of {context} tokens fills the model's context and leaves no room to reply")
        check_token_ids(settings.stop_token_ids, engine.config.decoder.vocab_size)
        self.engine, self.settings, self.cache = engine, settings, cache
        self._keys = row_keys(prompts, settings.seed) if keys is None else keys
        self._done = done
        self._patience = _WATCHED_SECONDS if streaming or settings.stop else _UNWATCHED_SECONDS
        self._rows = [
            _Row(
                prompt,
                min(settings.max_new_tokens, context - len(prompt)),
                Transcript(tokenizer, prompt.token_ids.tolist(), stop_strings=settings.stop) if tokenizer else None,
            )
            for prompt in prompts
        ]
        self._prefill_seconds = 0.0

    def __iter__(self) -> Iterator[tuple[int, Piece]]:
        engine, began = self.engine, time.perf_counter()
        prompts = [row.prompt for row in self._rows]
        cache, self.cache = engine.cache_for(prompts, self.settings, self.cache), None
        logits, cache = engine.prefill(cache, [prompt.part(self._done, len(prompt)) for prompt in prompts])
        history = self._history(cache)
        variant, controls = self._program(history)
        rows, choices = loop.first_tokens(variant, controls, history, logits)
        choices = jax.device_get(choices)
        self._prefill_seconds = time.perf_counter() - began
        yield from self._take(choices, 0.0)

        length, steps_taken, step_seconds = 4, 0, 0.0
        while unfinished := [row for row in self._rows if row.finish_reason is None]:
            began = time.perf_counter()
            longest = max(len(row.prompt) for row in unfinished) + steps_taken
            if longest == cache.capacity:
                cache = cache.grown(2 * cache.capacity)
                token_ids = jnp.pad(rows.history.token_ids, ((0, 0), (0, longest)))
                rows = rows._replace(history=rows.history._replace(token_ids=token_ids))
                variant, controls = self._program(rows.history)
            length = min(length, cache.capacity - longest)
            active = np.zeros(cache.batch, bool)
            active[: len(self._rows)] = [row.finish_reason is None for row in self._rows]
            rows = rows._replace(active=jax.device_put(active))
            cache, rows, choices = engine.burst(variant, controls, cache, rows, length)
            choices = jax.device_get(choices)
            seconds = time.perf_counter() - began
            steps_taken, step_seconds = steps_taken + length, seconds / length
            length = int(np.clip(self._patience / step_seconds, 1, loop.LONGEST_BURST))
            yield from self._take(choices, step_seconds)
        self.cache = cache

    def replies(self) -> list[Reply]:
        wanted = self.settings.logprobs
        return [
            Reply(
                text=row.transcript.text if row.transcript else "",
                reasoning=row.transcript.reasoning if row.transcript else "",
                token_ids=row.token_ids,
                finish_reason=row.finish_reason or "length",
                prompt_tokens=len(row.prompt),
                cached_tokens=self._done,
                prefill_seconds=self._prefill_seconds,
                decode_seconds=row.seconds,
                logprobs=None if wanted is None else row.logprobs,
                top_logprobs=row.top_logprobs if wanted else None,
                media=row.prompt.media,
            )
            for row in self._rows
        ]

    def follow(self) -> Generator[Piece, None, Reply]:
        """The pieces of a run with one row, and at the end its reply."""
        for _, piece in self:
            yield piece
        return self.replies()[0]

    def complete(self) -> list[Reply]:
        collections.deque(self, maxlen=0)
        return self.replies()

    def _program(self, history: History) -> tuple[loop.Variant, loop.Controls]:
        settings, spare = self.settings, len(history.lengths) - len(self._rows)
        vocab = self.engine.config.decoder.vocab_size
        hook, hook_arrays = trace_hook(settings.logits_processor, history, vocab)
        ending = np.zeros(vocab, bool)
        ending[[token for token in settings.ending_token_ids if 0 <= token < vocab]] = True
        controls: Any = (
            np.pad(self._keys, ((0, spare), (0, 0))),
            np.array([row.budget for row in self._rows] + [0] * spare, np.int32),
            ending,
            np.float32(settings.temperature),
            np.int32(min(settings.top_k, vocab)),
            *map(np.float32, (settings.top_p, settings.min_p, settings.repetition_penalty, settings.presence_penalty)),
        )
        return loop.Variant(settings.logprobs, hook), loop.Controls(*jax.device_put((*controls, hook_arrays)))

    def _history(self, cache: Cache) -> History:
        token_ids, lengths = np.zeros((cache.batch, cache.capacity + 1), np.int32), np.zeros(cache.batch, np.int32)
        for index, row in enumerate(self._rows):
            token_ids[index, : len(row.prompt)], lengths[index] = row.prompt.token_ids, len(row.prompt)
        return History(token_ids, lengths, lengths)  # type: ignore[arg-type]

    def _take(self, choices: loop.Choice, step_seconds: float) -> Iterator[tuple[int, Piece]]:
        """Adds choices [steps, batch] to the rows. Whatever follows a stop string is dropped."""
        ending = self.settings.ending_token_ids
        made = choices.token_ids >= 0
        if not choices.finite[made].all():
            raise non_finite("logits", self.engine.dtype)
        if not choices.allowed[made].all():
            raise InputError("logits_processor returned NaN or +inf, or ruled out every token")
        for step, index in zip(*np.nonzero(made), strict=True):
            row, token = self._rows[index], int(choices.token_ids[step, index])
            if row.finish_reason is not None:
                continue
            row.token_ids.append(token)
            row.seconds += step_seconds
            if choices.logprobs is not None and choices.top_ids is not None and choices.top_logprobs is not None:
                row.logprobs.append(float(choices.logprobs[step, index]))
                ids, scores = choices.top_ids[step, index].tolist(), choices.top_logprobs[step, index].tolist()
                row.top_logprobs.append(dict(zip(ids, scores, strict=True)))
            stopped, spent = token in ending, len(row.token_ids) == row.budget
            pieces: list[Piece] = []
            if row.transcript is not None:
                pieces = [] if stopped else row.transcript.push(token)
                pieces += row.transcript.finish() if stopped or spent else []
                stopped |= row.transcript.stopped
            row.finish_reason = "stop" if stopped else "length" if spent else None
            yield from ((int(index), piece) for piece in pieces)
