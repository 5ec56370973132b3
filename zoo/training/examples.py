"""A row of training data as tokens, with a mark on those that are learnt."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from zoo.errors import InputError
from zoo.inputs.cells import from_cell
from zoo.inputs.messages import MediaKind, as_sources, read_messages
from zoo.inputs.processor import Processor, PromptOptions
from zoo.inputs.prompt import Prompt
from zoo.inputs.row_fields import options_with, with_system
from zoo.inputs.tokenizer import Tokenizer
from zoo.training.conversations import conversations_of, fields_of, question_in, with_media_placed

# A private-use character, which no answer begins with.
_STAND_IN = {"role": "assistant", "content": "\ue000"}
# Some templates write a space or a new line between an answer and the token that ends it.
_LONGEST_CLOSING = 4
# How trainers say whether a turn is learnt. "masked" says it the other way round.
_TURN_WEIGHTS = ("weight", "train", "training", "loss", "loss_mask", "loss_weight", "masked")


@dataclasses.dataclass(frozen=True, eq=False)
class Example:
    """The model learns to predict the tokens of `prompt` that `learnt` [length] marks."""

    prompt: Prompt
    learnt: np.ndarray

    def __len__(self) -> int:
        return len(self.prompt)


def examples_of(
    processor: Processor, row: Any, max_pixels: int | None, *, wants_pairs: bool = False, with_opening: bool = True
) -> list[Example]:
    """One, or a chosen and a rejected one."""
    fields = fields_of(row)
    if not (conversations := conversations_of(row, wants_pairs=wants_pairs)):
        if fields:
            raise InputError(f'a row of plain "text" has no place for "{min(fields)}"; write it as "messages"')
        return [text_example(processor, from_cell(row["text"]))]
    (options, media), system = _options_and_media(fields, max_pixels), fields.get("system")
    opened = (list(with_system(messages, system)) for messages in conversations)
    return [chat_example(processor, messages, options, **media, with_opening=with_opening) for messages in opened]


def question_of(processor: Processor, row: Any, max_pixels: int | None) -> Example:
    """A prompt that awaits its reply. A bare string is one too."""
    fields = fields_of(row := {"prompt": row} if isinstance(row, str) else row)
    options, media = _options_and_media(fields, max_pixels)
    messages = with_system(question_in(row), fields.get("system"))
    messages = with_media_placed(messages, {name.removesuffix("s"): sources for name, sources in media.items()})  # type: ignore[misc]
    prompt = processor.prepare(messages, options, **media)
    return Example(prompt, np.zeros(len(prompt), bool))


def _options_and_media(fields: Mapping[str, Any], max_pixels: int | None) -> tuple[PromptOptions, dict[str, Any]]:
    budget = {"max_pixels": max_pixels}
    options = options_with(PromptOptions(image_options=budget, video_options=budget), fields)
    return options, {name: fields.get(name) for name in ("images", "videos", "audios")}


def text_example(processor: Processor, text: Any) -> Example:
    """A document, without the chat template. All of it is learnt, and so is the end token after it."""
    if not isinstance(text, str) or not text.strip():
        raise InputError(f'"text" must be a string with something in it, not {text!r:.40}')
    prompt, tokenizer = processor.prepare(text, PromptOptions(raw=True)), processor.tokenizer
    assert tokenizer is not None
    if any(token in text for token in tokenizer.control_tokens):
        warnings.warn('a control token in "text" is learnt as plain text; write chats as "messages"', stacklevel=2)
    if tokenizer.eos_token_id not in (None, prompt.token_ids[-1]):
        prompt = prompt.extended([tokenizer.eos_token_id])  # type: ignore[list-item]
    return Example(prompt, np.ones(len(prompt), bool))


def chat_example(
    processor: Processor,
    messages: Sequence[Mapping[str, Any]],
    options: PromptOptions | None = None,
    *,
    images: Any = None,
    videos: Any = None,
    audios: Any = None,
    with_opening: bool = True,
) -> Example:
    """Marks what the model would have to write of each assistant turn: from the generation prompt to the end token.

    A turn with "weight": 0 is context only. Few templates say where a turn lies, so it is found as what changes when a
    stand-in takes its place. Only `with_opening` adds what the template writes before any answer, such as `<think>`.
    """
    if processor.tokenizer is None or processor.template is None:
        raise InputError("training on messages needs a tokenizer and a chat template, and this model lacks one")
    options = dataclasses.replace(options or PromptOptions(), add_generation_prompt=False)
    # The sources are gone through more than once.
    given: dict[MediaKind, Any] = {"image": images, "video": videos, "audio": audios}
    given = {kind: as_sources(sources, kind) for kind, sources in given.items()}
    messages, media = with_media_placed(from_cell(messages), given), {f"{kind}s": given[kind] for kind in given}
    turns, _ = read_messages(messages, **media)
    answers = _learnt_turns(turns)
    if processor.takes("audio") and not processor.template.writes_answers and answers == [len(turns) - 1]:
        prompt = processor.prepare(messages[:-1], dataclasses.replace(options, add_generation_prompt=True), **media)
        return _continued(processor.tokenizer, prompt, turns[-1]["content"])
    prompt = processor.prepare(messages, options, **media)
    written = np.array(processor.encode_turns(turns, options))
    learnt = np.zeros(len(prompt), bool)
    for index in answers:
        other = np.array(processor.encode_turns([*turns[:index], _STAND_IN, *turns[index + 1 :]], options))
        start = _shared_length(written, other)
        stop = len(written) - _shared_length(written[start:][::-1], other[start:][::-1])
        closing = np.isin(written[stop : stop + _LONGEST_CLOSING], list(processor.tokenizer.control_ids))
        stop += int(closing.argmax()) + 1 if closing.any() else 0
        if start == stop:
            raise InputError(f"the chat template writes nothing for messages[{index}]")
        if with_opening and (prompted := _prompted_length(processor, turns[:index], options, written)) is not None:
            start = min(prompted, stop - 1)
        # Media lengthen what comes before a turn, but add no token of the kind that ends one.
        last = written[stop - 1]
        end = np.flatnonzero(prompt.token_ids == last)[np.count_nonzero(written[:stop] == last) - 1] + 1
        if not np.array_equal(prompt.token_ids[end - (stop - start) : end], written[start:stop]):
            raise InputError(f"the chat template ends messages[{index}] with no control token, so it cannot be found")
        learnt[end - (stop - start) : end] = True
    return Example(prompt, learnt)


def _continued(tokenizer: Tokenizer, prompt: Prompt, answer: str) -> Example:
    """For a template that has no place for an answer."""
    if tokenizer.eos_token_id is None:
        raise InputError("the chat template writes no answer, and the tokenizer names no eos_token to end one with")
    whole = prompt.extended([*tokenizer.encode(answer), tokenizer.eos_token_id])
    return Example(whole, np.arange(len(whole)) >= len(prompt))


def _prompted_length(
    processor: Processor, before: Sequence[Mapping[str, Any]], options: PromptOptions, written: np.ndarray
) -> int | None:
    """How many of the `written` tokens the prompt for the next answer gives. None if they do not begin with it."""
    assert processor.tokenizer is not None
    text = functools.partial(processor.tokenizer.decode, skip_special_tokens=False)
    is_chosen = options.enable_thinking is not None or "enable_thinking" in options.template_options
    # An answer may be one that the model gives only with its reasoning switched the other way.
    for thinking in [options.enable_thinking] if is_chosen else [None, True, False]:
        asking = dataclasses.replace(options, add_generation_prompt=True, enable_thinking=thinking)
        with contextlib.suppress(InputError):
            prompt = np.array(processor.encode_turns(before, asking))
            shared = _shared_length(written, prompt)
            # The prompt's last token may have merged with the answer's first.
            if text(written[shared : len(prompt) + 1]).startswith(text(prompt[shared:])):
                return shared
    return None


def _learnt_turns(turns: Sequence[Mapping[str, Any]]) -> list[int]:
    weights = {index: _weight(turn, f"messages[{index}]") for index, turn in enumerate(turns)}
    answers = [index for index, turn in enumerate(turns) if turn["role"] == "assistant"]
    for index in answers:
        if not isinstance(turns[index]["content"], str):
            raise InputError(
                f"messages[{index}] is the assistant's and has an image, a video or a sound, which it cannot write"
            )
    if not (learnt := [index for index in answers if weights[index]]):
        raise InputError(
            f"there is no assistant message{' of weight 1' if answers else ''}, so there is nothing to learn"
        )
    return learnt


def _weight(turn: Mapping[str, Any], where: str) -> bool:
    marks = {key: turn[key] for key in _TURN_WEIGHTS if key in turn}
    for key, value in marks.items():
        if value not in (0, 1):
            raise InputError(f"{where} has the {key} {value!r}; it must be 1, or 0 to skip the turn")
    for key in ("train_detail", "training_detail"):
        if turn.get(key):
            raise InputError(f"{where} has a {key}, but a turn is learnt whole or not at all")
    is_learnt = all(bool(value) != (key == "masked") for key, value in marks.items())
    if marks and is_learnt and turn["role"] != "assistant":
        warnings.warn(f"only the assistant's turns are learnt, whatever {min(marks)} another has", stacklevel=2)
    return is_learnt


def _shared_length(one: np.ndarray, other: np.ndarray) -> int:
    length = min(len(one), len(other))
    return int(np.append(one[:length] != other[:length], True).argmax())
