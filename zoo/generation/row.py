"""What the host knows of one reply while it is being written."""

import dataclasses
from typing import Literal

import numpy as np

from zoo.errors import CapacityError, InputError, ZooError
from zoo.generation.checks import non_finite
from zoo.generation.engine import Engine
from zoo.generation.grammar import Grammar, Guide
from zoo.generation.loop import Choice
from zoo.generation.reply import Reply
from zoo.generation.settings import Settings
from zoo.generation.transcript import Piece, Transcript
from zoo.inputs.batch import check_token_ids
from zoo.inputs.prompt import Prompt


class RowMaker:
    """Checks the settings against the model once, and then starts any number of rows, from any thread."""

    def __init__(self, engine: Engine, settings: Settings, *, streaming: bool = False) -> None:
        self.engine, self.settings = engine, settings
        # Whether the text is needed as it comes.
        self.watched = streaming or bool(settings.stop)
        vocab = engine.config.decoder.vocab_size
        if engine.tokenizer is None and (self.watched or settings.json_schema):
            raise InputError("streaming, stop strings and json_schema need a tokenizer, and this model has none")
        check_token_ids(settings.stop_token_ids, vocab)
        self.grammar = None
        if settings.json_schema and engine.tokenizer:
            self.grammar = Grammar(settings.json_schema, engine.tokenizer, vocab, settings.ending_token_ids)

    def __call__(self, prompt: Prompt, key: np.ndarray, max_new_tokens: int | None = None) -> "Row":
        context, tokenizer = self.engine.config.decoder.context_length, self.engine.tokenizer
        if len(prompt) >= context:
            raise CapacityError(f"a prompt of {context} tokens fills the model's context and leaves no room to reply")
        row = Row(self, prompt, key, min(max_new_tokens or self.settings.max_new_tokens, context - len(prompt)))
        if tokenizer is not None:
            ids = prompt.token_ids.tolist()
            row.transcript = Transcript(tokenizer, ids, stop_strings=self.settings.stop, eager=self.watched)
            if self.grammar is not None:
                row.guide = Guide(self.grammar, ids, row.transcript.reasoning_open, row.budget)
        return row


@dataclasses.dataclass(eq=False)
class Row:
    """`key` [2] starts its random stream. It ends with a `finish_reason` or with an `error`."""

    maker: RowMaker
    prompt: Prompt
    key: np.ndarray
    budget: int
    transcript: Transcript | None = None
    guide: Guide | None = None
    token_ids: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)
    top_logprobs: list[dict[int, float]] = dataclasses.field(default_factory=list)
    finish_reason: Literal["stop", "length"] | None = None
    error: ZooError | None = None
    cached_tokens: int = 0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0

    @property
    def running(self) -> bool:
        return self.finish_reason is None and self.error is None

    @property
    def held(self) -> int:
        """The tokens in its cache. The last one chosen is not there yet."""
        return len(self.prompt) + len(self.token_ids) - 1

    def take(self, choices: Choice, index: int, step_seconds: float) -> list[Piece]:
        """Adds column `index` of choices [steps, batch]. Whatever follows a stop string is dropped."""
        pieces: list[Piece] = []
        for step, token in enumerate(choices.token_ids[:, index].tolist()):
            if token < 0 or not self.running:
                break
            if not choices.finite[step, index]:
                self.error = non_finite("logits", self.maker.engine.dtype)
            elif not choices.allowed[step, index]:
                among = " that json_schema allows" if self.guide else ""
                self.error = InputError(f"logits_processor returned NaN or +inf, or ruled out every token{among}")
            else:
                self.decode_seconds += step_seconds
                self._note_logprobs(choices, step, index)
                pieces += self._add(token)
        return pieces

    def reply(self) -> Reply:
        wanted = self.maker.settings.logprobs
        return Reply(
            text=self.transcript.text if self.transcript else "",
            reasoning=self.transcript.reasoning if self.transcript else "",
            token_ids=self.token_ids,
            finish_reason=self.finish_reason or "length",
            prompt_tokens=len(self.prompt),
            cached_tokens=self.cached_tokens,
            prefill_seconds=self.prefill_seconds,
            decode_seconds=self.decode_seconds,
            logprobs=None if wanted is None else self.logprobs,
            top_logprobs=self.top_logprobs if wanted else None,
            media=self.prompt.media,
        )

    def _note_logprobs(self, choices: Choice, step: int, index: int) -> None:
        if choices.logprobs is not None and choices.top_ids is not None and choices.top_logprobs is not None:
            self.logprobs.append(float(choices.logprobs[step, index]))
            ids, scores = choices.top_ids[step, index].tolist(), choices.top_logprobs[step, index].tolist()
            self.top_logprobs.append(dict(zip(ids, scores, strict=True)))

    def _add(self, token: int) -> list[Piece]:
        self.token_ids.append(token)
        stopped, spent = token in self.maker.settings.ending_token_ids, len(self.token_ids) == self.budget
        pieces: list[Piece] = []
        if self.transcript is not None:
            pieces = [] if stopped else self.transcript.push(token)
            if self.guide is not None:
                stopped = self.guide.push(token)
                self.error = self.guide.error
            pieces += self.transcript.finish() if stopped or spent else []
            stopped |= self.transcript.stopped
        self.finish_reason = "stop" if stopped else "length" if spent else None
        return pieces
