"""Holding an answer to a JSON schema or to some choices. llguidance says, on the host, which tokens may come next."""

import copy
import functools
import importlib.util
import json
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from zoo.engine.drafts import NO_DRAFT
from zoo.engine.settings import Settings
from zoo.errors import InputError
from zoo.inputs.tokenizer import Tokenizer

# With free whitespace, a model that wants a token the schema forbids writes blanks until its budget is spent.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Reasoning is closed in time to leave the answer half of the budget, or this many tokens if that is less.
_ANSWER_TOKENS = 2048


def grammar_for(settings: Settings, tokenizer: Tokenizer, vocab: int) -> "Grammar | None":
    if settings.guided is None:
        return None
    if importlib.util.find_spec("llguidance") is None:
        raise InputError(f"{settings.guided} needs llguidance: install the `json` extra, or pip install llguidance")
    return _compiled(
        settings.guided, settings.json_schema or settings.choices, tokenizer, vocab, settings.ending_token_ids
    )


class Grammar:
    """The `value` of an `option`, compiled for a tokenizer. Its masks are uint32 [vocab / 32], a bit for each token."""

    def __init__(self, option: str, value: Any, tokenizer: Tokenizer, vocab: int, ending: Sequence[int]) -> None:
        from llguidance import LLMatcher

        self.option, self.ending = option, tuple(token for token in ending if 0 <= token < vocab)
        if not self.ending:
            raise InputError(f"{option} needs a token that ends a reply, and this model names none")
        self.vocab, self.control_ids = vocab, tokenizer.control_ids
        self.think, self.end_think = map(tokenizer.token_id, tokenizer.reasoning_markers)
        words = _vocabulary(tokenizer, max(vocab, tokenizer.vocab_size), self.ending)
        self.words = -(-words.vocab_size // 32)
        try:
            direct, answer = _of_choices(value) if option == "choices" else _of_schema(value)
            self.direct = LLMatcher(words, direct, log_level=0)
        except ValueError as error:
            raise InputError(f"{option} cannot be used: {error}") from None
        if self.direct.is_error():
            raise InputError(f"{option} cannot be used: {_first_line(self.direct)}")
        self.unfinished = ~self.only(*self.ending)
        # Models are trained to leave a blank line after their reasoning, and the transcript drops it.
        self.after_reasoning = LLMatcher(words, f"start: /\\n\\n?/? {answer}", log_level=0)

    def only(self, *token_ids: int) -> np.ndarray:
        mask = np.zeros(self.words, np.uint32)
        for token in token_ids:
            mask[token // 32] |= 1 << token % 32
        return mask


_compiled = functools.lru_cache(maxsize=32)(Grammar)


def _of_schema(schema: str) -> tuple[str, str]:
    """A whole grammar, and the same as a part of another."""
    from llguidance import LLMatcher

    whole, body = LLMatcher.grammar_from_json_schema(schema, _LAYOUT), json.loads(schema)
    if not isinstance(own := body.get("x-guidance", {}), dict):
        raise ValueError("its x-guidance must be an object")
    body["x-guidance"] = _LAYOUT | own
    return whole, f"%json {json.dumps(body)}"


def _of_choices(choices: Sequence[str]) -> tuple[str, str]:
    """As `_of_schema`. They are one terminal, since the lexer would not go back from a longer choice to a shorter."""
    answer = f"CHOICE\nCHOICE: {' | '.join(json.dumps(choice, ensure_ascii=False) for choice in choices)}"
    return f"start: {answer}", answer


class Guide:
    """One row's place in the grammar. Reasoning is free, except that it must end and leave room for an answer."""

    def __init__(self, grammar: Grammar, prompt_ids: Sequence[int], reasoning_open: bool, budget: int) -> None:
        self.error: InputError | None = None
        self.grammar = grammar
        self._thoughts_left = budget - min(-(-budget // 2), _ANSWER_TOKENS) - 1
        self._phase: Literal["undecided", "reasoning", "answer"] = "answer"
        if reasoning_open and grammar.end_think is not None:
            self._phase = "reasoning"
        elif self._thoughts_left > 0 and _may_reason(grammar, prompt_ids):
            self._phase = "undecided"
        self.matcher = grammar.direct.deep_copy()

    @property
    def reasoning(self) -> bool:
        return self._phase == "reasoning"

    @property
    def answering(self) -> bool:
        return self._phase == "answer"

    def fork(self) -> "Guide":
        other = copy.copy(self)
        other.matcher = self.matcher.deep_copy()
        return other

    @property
    def free_steps(self) -> int:
        """How many tokens one mask holds for, given that the loop pauses a row at the end of its reasoning."""
        return max(self._thoughts_left, 1) if self._phase == "reasoning" else 1

    def push(self, token: int) -> bool:
        """Returns whether the answer is complete."""
        grammar = self.grammar
        self._thoughts_left -= 1
        if self._phase == "reasoning":
            if token == grammar.end_think:
                self._phase, self.matcher = "answer", grammar.after_reasoning.deep_copy()
            return False
        if self._phase == "undecided" and token == grammar.think:
            self._phase = "reasoning"
            return False
        self._phase = "answer"
        if not self.matcher.consume_token(token):
            self.error = InputError(f"{grammar.option} could not be followed: {_first_line(self.matcher)}")
        return token in grammar.ending or self.matcher.is_stopped()

    def amend(self, mask: np.ndarray) -> None:
        """Changes the matcher's mask in place, to allow for reasoning."""
        grammar = self.grammar
        if self._phase == "reasoning" and grammar.end_think is not None:
            mask[:] = grammar.unfinished if self._thoughts_left > 0 else grammar.only(grammar.end_think)
        elif self._phase == "undecided" and grammar.think is not None:
            mask |= grammar.only(grammar.think)


def permitted_tokens(words: int, guides: Sequence[Guide | None]) -> np.ndarray:
    """A mask for each row, [rows, words]. A row without a guide may take any token."""
    from llguidance.numpy import fill_next_token_bitmask_par

    masks = np.full((len(guides), words), -1, np.int32)
    present = [(index, guide) for index, guide in enumerate(guides) if guide is not None]
    if matchers := [(guide.matcher, index) for index, guide in present if not guide.reasoning]:
        fill_next_token_bitmask_par(_threads(), matchers, masks)
    for index, guide in present:
        guide.amend(masks[index].view(np.uint32))
    return masks.view(np.uint32)


def follower(words: int, guides: Sequence[Guide | None]) -> Callable[[np.ndarray], np.ndarray]:
    """Answers a running loop, and leaves these guides as they are.

    It is told each row's token plus one, or 0 for none. It says which rows go on, and then gives their masks.
    """
    forks = [guide and guide.fork() for guide in guides]

    def answer(told: np.ndarray) -> np.ndarray:
        going = told > 0
        for row, guide in enumerate(forks):
            if guide is not None and (not going[row] or guide.push(int(told[row]) - 1) or guide.error):
                forks[row], going[row] = None, False
        return np.concatenate([going, permitted_tokens(words, forks).view(np.int32).ravel()], dtype=np.int32)

    return answer


def permitted_along(words: int, guides: Sequence[Guide | None], drafts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Masks [1 + count, rows, words] for before and after each of the drafts [rows, count], and the drafts to use.

    A token that the grammar forces takes its draft's place, and drafts end at one that it forbids.
    """
    drafts, guides = np.array(drafts), [guide and guide.fork() for guide in guides]
    masks = [permitted_tokens(words, guides)]
    for column in range(drafts.shape[1]):
        for row, guide in enumerate(guides):
            if guide is None or guide.reasoning:
                continue
            permitted = np.unpackbits(masks[-1][row].view(np.uint8), bitorder="little") * guide.answering
            draft = int(drafts[row, column])
            token = int(permitted.argmax()) if np.count_nonzero(permitted) == 1 else draft
            if token == NO_DRAFT or not permitted[token] or guide.push(token):
                token, guides[row] = NO_DRAFT, None
            drafts[row, column + 1 :] = drafts[row, column + 1 :] if token == draft != NO_DRAFT else NO_DRAFT
            drafts[row, column] = token
        masks.append(permitted_tokens(words, guides))
    return np.stack(masks), drafts


def _may_reason(grammar: Grammar, prompt_ids: Sequence[int]) -> bool:
    """A template turns reasoning off by closing it in the turn that it opens."""
    if grammar.think is None or grammar.end_think is None:
        return False
    boundaries = (token for token in reversed(prompt_ids) if token == grammar.end_think or token in grammar.control_ids)
    return next(boundaries, None) != grammar.end_think


def _first_line(matcher: Any) -> str:
    return matcher.get_error().strip().partition("\n")[0]


@functools.lru_cache(maxsize=4)
def _vocabulary(tokenizer: Tokenizer, size: int, ending: tuple[int, ...]) -> Any:
    """Building it takes about a second."""
    from llguidance import LLTokenizer

    try:
        return LLTokenizer(tokenizer.to_json(), size, list(ending), LLTokenizer.json_slices())
    except ValueError as error:
        raise InputError(f"json_schema and choices cannot be used with this tokenizer: {error}") from None


@functools.cache
def _threads() -> Any:
    from llguidance import LLExecutor

    return LLExecutor()
