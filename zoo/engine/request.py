"""One reply from its submission to its end: all that the host knows of it."""

import collections
import dataclasses
import functools
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from zoo.configs.decoder import WithDraftHead
from zoo.engine.drafts import FIRST_CREDIT
from zoo.engine.grammar import Guide, grammar_for
from zoo.engine.loop import Choice, Tally
from zoo.engine.reply import FinishReason, Reply
from zoo.engine.runner import Runner
from zoo.engine.settings import Settings
from zoo.engine.transcript import Piece, Transcript
from zoo.errors import CapacityError, InputError
from zoo.inputs.batch import check_token_ids
from zoo.inputs.buckets import capacity_bucket
from zoo.inputs.prompt import Prompt
from zoo.steps.checks import non_finite

# Room for a longer reply than this is added once it is needed.
RESERVED_TOKENS = 1024


def random_keys(prompts: Sequence[Prompt], seed: int | None) -> np.ndarray:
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


@dataclasses.dataclass(eq=False)
class Gang:
    """Requests that start together and keep their rows, because a caller's function knows them by row."""

    size: int
    recording: Any = None


class Request:
    """Made by `Engine.submit`. `token_ids` and `text` grow as the engine steps, and once it is `done` it has a `reply`.

    `key` [2] starts its random stream. Someone reads along with a `watched` request.
    """

    def __init__(
        self, runner: Runner, prompt: Prompt, key: np.ndarray, settings: Settings, *, watched: bool = False
    ) -> None:
        decoder, tokenizer = runner.config.decoder, runner.tokenizer
        if len(prompt) >= (context := decoder.context_length):
            raise CapacityError(f"a prompt of {context} tokens fills the model's context and leaves no room to reply")
        if tokenizer is None and (settings.stop or settings.guided):
            raise InputError("stop strings, choices and json_schema need a tokenizer, and this model has none")
        if settings.speculate == "mtp" and not isinstance(decoder, WithDraftHead):
            raise InputError('the draft head has to see whole prompts, so give speculate="mtp" to model.engine or chat')
        check_token_ids(settings.stop_token_ids, decoder.vocab_size)
        self.prompt, self.settings, self.key, self.watched = prompt, settings, key, watched
        self.budget = min(settings.max_new_tokens, context - len(prompt))
        self.token_ids: list[int] = []
        self.error: Exception | None = None
        self.cancelled = False
        self.cached_tokens: int | None = None
        self.seconds = dict.fromkeys(("prefill_seconds", "decode_seconds", "compile_seconds"), 0.0)
        self.recorded: dict[str, Any] = {}
        # For the scheduler: the lengths at which a later prompt may leave this one, and the longest computed so far.
        self.marks: Sequence[int] | None = None
        self.stem_length = 0
        self.gang: Gang | None = None
        self.guide: Guide | None = None
        self.credit, self._drafted, self._accepted = FIRST_CREDIT[settings.speculate], 0, 0
        self._dtype = runner.dtype
        self._finish_reason: FinishReason | None = None
        self._logprobs: list[float] = []
        self._top_logprobs: list[dict[int, float]] = []
        self._unread: collections.deque[Piece] = collections.deque()
        self._transcript: Transcript | None = None
        if tokenizer is not None:
            ids = prompt.token_ids.tolist()
            self._transcript = Transcript(
                tokenizer, ids, stop_strings=settings.stop, eager=watched, toolbox=prompt.toolbox
            )
            if grammar := grammar_for(settings, tokenizer, decoder.vocab_size):
                self.guide = Guide(grammar, ids, self._transcript.reasoning_open, self.budget)
        self.done = False

    @property
    def text(self) -> str:
        """The answer so far."""
        return self._transcript.text if self._transcript else ""

    def pieces(self) -> Iterator[Piece]:
        """What has been written since the last call, with each piece marked as reasoning or not."""
        while self._unread:
            yield self._unread.popleft()

    @property
    def reply(self) -> Reply:
        """Raises what ended the request, if that was an error."""
        if not self.done:
            raise InputError("this request has not ended; call engine.step() until request.done")
        if self.error is not None:
            raise self.error
        wanted = self.settings.logprobs
        return Reply(
            text=self.text,
            reasoning=self._transcript.reasoning if self._transcript else "",
            token_ids=self.token_ids,
            finish_reason=self._finish_reason or "cancelled",
            prompt_tokens=len(self.prompt),
            cached_tokens=self.cached_tokens or 0,
            logprobs=None if wanted is None else self._logprobs,
            top_logprobs=self._top_logprobs if wanted else None,
            media=self.prompt.media,
            recorded=self.recorded,
            drafted_tokens=self._drafted,
            accepted_tokens=self._accepted,
            tool_calls=self._transcript.tool_calls if self._transcript else [],
            _content=self._transcript.content if self._transcript else "",
            **self.seconds,
        )

    def __repr__(self) -> str:
        state = "done" if self.done else "running" if self.token_ids else "waiting"
        return f"Request({len(self.prompt)} + {len(self.token_ids)} tokens, {state})"

    # The rest is for the engine

    @property
    def running(self) -> bool:
        return self._finish_reason is None and self.error is None and not self.cancelled

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.token_ids)

    @property
    def held(self) -> int:
        """The tokens in its cache. The last one chosen is not there yet."""
        return self.length - 1

    @property
    def capacity(self) -> int:
        """Of the cache that it needs by now."""
        return capacity_bucket(max(len(self.prompt) + min(self.budget, RESERVED_TOKENS), self.length))

    @property
    def lane(self) -> object:
        """Requests can share a batch if this is the same object."""
        return self.gang or self.settings.logits_processor

    @property
    def sequence(self) -> Prompt:
        """With the reply so far, which a request that had to give up its place is prefilled with."""
        return self.prompt.extended(self.token_ids) if self.token_ids else self.prompt

    @property
    def contents(self) -> np.ndarray:
        """As `Prompt.contents`, of the sequence."""
        if not self.token_ids:
            return self.prompt.contents
        positions = self.prompt.advance + np.arange(len(self.token_ids))
        return np.concatenate([self.prompt.contents, np.column_stack([self.token_ids, *[positions] * 3])])

    @functools.cached_property
    def pixels(self) -> int:
        """Of its largest picture."""
        return max([1, *(media.width * media.height for media in self.prompt.media)])

    def take(self, choices: Choice, index: int, step_seconds: float) -> None:
        """Adds column `index` of choices [steps, batch]. Whatever follows a stop string is dropped."""
        for step, token in enumerate(choices.token_ids[:, index].tolist()):
            if not self.running:
                break
            self.seconds["decode_seconds"] += step_seconds
            if token < 0:
                continue
            if not choices.finite[step, index]:
                self.error = non_finite("logits", self._dtype)
            elif not choices.allowed[step, index]:
                among = f" that {self.guide.grammar.option} allows" if self.guide else ""
                self.error = InputError(f"logits_processor returned NaN or +inf, or ruled out every token{among}")
            else:
                self._note_logprobs(choices, step, index)
                self._note_drafts(choices.tally, step, index)
                self._add(token)

    def catch_up(self) -> None:
        """Between steps, gives one that is not `watched` its pieces so far. That decodes once, and not once a token."""
        if self._transcript is not None and self.running:
            self._unread += self._transcript.catch_up()

    def logprobs_from(self, start: int) -> list[tuple[int, float, dict[int, float]]]:
        """Each token so far from the `start`th, with its log-probability and its alternatives."""
        return list(zip(self.token_ids[start:], self._logprobs[start:], self._top_logprobs[start:], strict=False))

    def close(self) -> None:
        if self._finish_reason is None and self._transcript is not None and self.error is None:
            self._unread += self._transcript.finish()
        # A recording refers back to its requests. `done` comes last, for the threads that wait for it.
        self.gang = None
        self.done = True

    def _note_logprobs(self, choices: Any, step: int, index: int) -> None:
        if (wanted := self.settings.logprobs) is not None:
            self._logprobs.append(float(choices.logprobs[step, index]))
            ids, scores = (top[step, index, :wanted].tolist() for top in (choices.top_ids, choices.top_logprobs))
            self._top_logprobs.append(dict(zip(ids, scores, strict=True)))

    def _note_drafts(self, tally: Tally | None, step: int, index: int) -> None:
        if tally is not None:
            self._drafted += int(tally.drafted[step, index])
            self._accepted += int(tally.accepted[step, index])
            self.credit += float(tally.credit[step, index])

    def _add(self, token: int) -> None:
        self.token_ids.append(token)
        stopped, spent = token in self.settings.ending_token_ids, len(self.token_ids) == self.budget
        if (transcript := self._transcript) is not None:
            self._unread += [] if stopped else transcript.push(token)
            if self.guide is not None:
                stopped = self.guide.push(token)
                self.error = self.guide.error
            self._unread += transcript.finish() if stopped or spent else []
            stopped |= transcript.stopped
        self._finish_reason = "stop" if stopped else "length" if spent else None
