"""One conversation as tokens, with a mark on those that the assistant wrote."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from zoo.errors import InputError
from zoo.inputs.messages import read_messages
from zoo.inputs.processor import Processor, PromptOptions
from zoo.inputs.prompt import Prompt

# A private-use character, which no answer begins with.
_STAND_IN = {"role": "assistant", "content": "\ue000"}
# Some templates write a space or a new line between an answer and the token that ends it.
_LONGEST_CLOSING = 4


@dataclasses.dataclass(frozen=True, eq=False)
class Example:
    """The model learns to predict the tokens of `prompt` that `learnt` [length] marks."""

    prompt: Prompt
    learnt: np.ndarray

    def __len__(self) -> int:
        return len(self.prompt)


def chat_example(
    processor: Processor,
    messages: Sequence[Mapping[str, Any]],
    options: PromptOptions | None = None,
    *,
    images: Any = None,
    videos: Any = None,
) -> Example:
    """Marks each assistant turn: its reasoning where the template keeps it, its text, tool calls and end token.

    Few templates say where those lie, so each turn is found as what changes when a stand-in takes its place.
    """
    if processor.tokenizer is None or processor.template is None:
        raise InputError("training on messages needs a tokenizer and a chat template, and this model lacks one")
    options = dataclasses.replace(options or PromptOptions(), add_generation_prompt=False)
    turns, _ = read_messages(messages, images=images, videos=videos)
    answers = [index for index, turn in enumerate(turns) if turn["role"] == "assistant"]
    if not answers:
        raise InputError("there is no assistant message, so there is nothing to learn")
    for index in answers:
        if not isinstance(turns[index]["content"], str):
            raise InputError(f"messages[{index}] is the assistant's and has an image or video, which it cannot write")

    prompt = processor.prepare(messages, options, images=images, videos=videos)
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
        # Media lengthen what comes before a turn, but add no token of the kind that ends one.
        last = written[stop - 1]
        end = np.flatnonzero(prompt.token_ids == last)[np.count_nonzero(written[:stop] == last) - 1] + 1
        if not np.array_equal(prompt.token_ids[end - (stop - start) : end], written[start:stop]):
            raise InputError(f"the chat template ends messages[{index}] with no control token, so it cannot be found")
        learnt[end - (stop - start) : end] = True
    return Example(prompt, learnt)


def _shared_length(one: np.ndarray, other: np.ndarray) -> int:
    length = min(len(one), len(other))
    return int(np.append(one[:length] != other[:length], True).argmax())
