"""The ways in which training sets spell a conversation, as messages."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

from zoo.errors import InputError
from zoo.inputs.cells import from_cell
from zoo.inputs.messages import MediaKind, as_sources, is_given, read_messages
from zoo.inputs.row_fields import PROMPT_FIELDS, given_fields, unread_inputs

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function_call": "assistant"}
_SPELLINGS = (
    *("messages", "conversations", "prompt", "completion"),
    *("instruction", "input", "output", "chosen", "rejected", "text"),
)
# Other trainers weigh or contrast rows by these. They may also be notes on a row that is sound without them.
_NOT_APPLIED = ("weight", "sample_weight", "label", "kto_tag", "rejected", "rejected_response", "completion_mask")


def fields_of(row: Any) -> dict[str, Any]:
    """A row's `PROMPT_FIELDS`."""
    if not isinstance(row, Mapping):
        raise InputError(f"a row must be an object with messages, not {type(row).__name__}")
    fields = given_fields(row, PROMPT_FIELDS)
    for name, remedy in unread_inputs(row, fields).items():
        raise InputError(f'"{name}" is not read: {remedy}')
    return fields


def conversations_of(row: Mapping[Any, Any], *, wants_pairs: bool = False) -> list[list[Any]]:
    """One conversation, or a chosen and a rejected one, or none if the row is plain "text".

    A row that is a whole example without its "chosen" and "rejected" is a pair only for a run that `wants_pairs`.
    """
    values = _spellings(row)
    prompt, answer = _prompt_in(values), _answer_in(values)
    has_turns = bool(values.keys() & {"messages", "conversations"})
    is_whole = _ends_with_answer(prompt) if has_turns else answer is not None
    is_pair = values.keys() >= {"chosen", "rejected"} and (wants_pairs or not is_whole)
    _warn_of_unread(row, values, is_pair=is_pair)
    if is_pair:
        return _pair(prompt, *(_as_messages(values[name], "assistant") for name in ("chosen", "rejected")))
    if wants_pairs:
        raise InputError('beta is a setting of DPO, whose rows need "chosen" and "rejected"')
    if has_turns:
        if is_given(values.get("completion")) and _are_messages(prompt) and not is_whole:
            raise InputError('"completion" is not read beside "messages"; add it to them as the assistant\'s turn')
        return [prompt]
    if prompt is not None and answer is not None:
        return [[*_unlearnt(prompt), *_as_messages(answer, "assistant")]]
    if "text" in values and prompt is None and answer is None:
        return []
    wanted = '"messages", or "prompt" and "completion", or "instruction" and "output", or "text" alone'
    raise InputError(f"a row needs {wanted}, and this one has {_names_in(row)}")


def question_in(row: Mapping[Any, Any]) -> list[Any]:
    """The messages that a reply is to follow."""
    if (prompt := _prompt_in(_spellings(row))) is None:
        raise InputError(f'a row needs "prompt", "messages" or "instruction", and this one has {_names_in(row)}')
    if _ends_with_answer(prompt):
        raise InputError("the messages end with the assistant's turn, so nothing is left to reply to")
    return prompt


def _spellings(row: Mapping[Any, Any]) -> dict[str, Any]:
    values = {key: value for key in _SPELLINGS if (value := from_cell(row.get(key))) is not None}
    if values.keys() >= {"prompt", "completion"}:
        values.pop("conversations", None)
    return values


def _warn_of_unread(row: Mapping[Any, Any], values: Mapping[str, Any], *, is_pair: bool) -> None:
    for name in _NOT_APPLIED:
        value = None if is_pair and name == "rejected" else from_cell(row.get(name))
        if is_given(value) and not (isinstance(value, int | float) and value == 1):
            hint = "; give beta to train by DPO" if name == "rejected" and "chosen" in values else ""
            warnings.warn(f'a row\'s "{name}" is not read, so the row is learnt like any other{hint}', stacklevel=2)
    is_alpaca = "instruction" in values and not values.keys() & {"messages", "conversations", "prompt"}
    for name in ("context",) if is_alpaca else ("context", "input") if "prompt" in values else ():
        if is_given(row.get(name)):
            warnings.warn(
                f'a row\'s "{name}" is not read; if the model should see it, put it in the prompt', stacklevel=2
            )


def _answer_in(values: Mapping[str, Any]) -> Any:
    return values.get("completion", values.get("output") if "instruction" in values else None)


def _ends_with_answer(messages: Any) -> bool:
    return _are_messages(messages) and messages[-1]["role"] == "assistant"


def _names_in(row: Mapping[Any, Any]) -> str:
    return ", ".join(sorted(str(key) for key, value in row.items() if value is not None)) or "nothing"


def _prompt_in(values: Mapping[str, Any]) -> Any:
    """From "messages", ShareGPT's "conversations", "prompt", or Alpaca's "instruction" and "input"."""
    for key in ("messages", "conversations"):
        if key in values and not isinstance(values[key], list | tuple):
            raise InputError(f'"{key}" must be a list of messages, not {type(values[key]).__name__}')
        if key in values:
            return [_from_sharegpt(from_cell(turn)) for turn in values[key]]
    if "prompt" in values:
        return _as_messages(values["prompt"], "user")
    parts = [values[key] for key in ("instruction", "input") if key in values]
    if "instruction" in values and not all(isinstance(part, str) for part in parts):
        raise InputError('"instruction" and "input" must be text')
    return _as_messages("\n\n".join(filter(None, parts)), "user") if "instruction" in values else None


def _as_messages(value: Any, role: str) -> list[Any]:
    """From one turn's content, one message, or a list of them."""
    turns = [_from_sharegpt(from_cell(turn)) for turn in (value if isinstance(value, list | tuple) else [value])]
    return turns if _are_messages(turns) else [{"role": role, "content": value}]


def _pair(prompt: Any, chosen: list[Any], rejected: list[Any]) -> list[list[Any]]:
    """Answers that are whole conversations bring their own prompt."""
    if _gist(chosen) == _gist(rejected):
        warnings.warn('a row\'s "chosen" and "rejected" are the same, so nothing is learnt from it', stacklevel=2)
    if any(turn["role"] == "user" for turn in chosen) and not (_are_messages(prompt) and _only_answers(prompt, chosen)):
        return _with_own_prompt(prompt, chosen, rejected)
    if not _are_messages(prompt):
        raise InputError('beside "chosen" and "rejected", a row needs a "prompt" or "messages"')
    if _ends_with_answer(prompt):
        raise InputError('the prompt ends with the assistant\'s turn, so "chosen" and "rejected" answer nothing')
    return [[*_unlearnt(prompt), *answer] for answer in (chosen, rejected)]


def _only_answers(prompt: list[Any], turns: list[Any]) -> bool:
    """Whether these turns go on from the prompt, and do not repeat it."""
    return turns[0]["role"] == "assistant" and _gist(prompt)[-1] not in _gist(turns)


def _with_own_prompt(given: Any, chosen: list[Any], rejected: list[Any]) -> list[list[Any]]:
    """It is the turns that the two share. A prompt that is `given` too must say nothing else."""
    shared, most = 0, min(len(chosen), len(rejected)) - 1
    while shared < most and _gist(chosen)[shared] == _gist(rejected)[shared]:
        shared += 1
    if not shared or {chosen[shared]["role"], rejected[shared]["role"]} != {"assistant"}:
        raise InputError('"chosen" and "rejected" are whole conversations, and must part at a turn of the assistant')
    if _are_messages(given) and not set(_gist(given)) <= set(_gist(chosen)):
        raise InputError('"chosen" and "rejected" are whole conversations, so both must begin with the prompt')
    return [[*_unlearnt(turns[:shared]), *turns[shared:]] for turns in (chosen, rejected)]


def _gist(turns: list[Any]) -> list[tuple[str, ...]]:
    """What each turn says, however its content is spelt, and without its media."""

    def text_of(content: Any) -> str:
        parts = map(from_cell, content) if isinstance(content := from_cell(content), list | tuple) else [content]
        return "".join(str((part.get("text") if isinstance(part, Mapping) else part) or "") for part in parts)

    return [(str(turn["role"]), text_of(turn.get("content")), str(from_cell(turn.get("tool_calls")))) for turn in turns]


def _unlearnt(turns: list[Any]) -> list[Any]:
    return [{**turn, "weight": 0} if turn["role"] == "assistant" else turn for turn in turns]


def _from_sharegpt(turn: Any) -> Any:
    if not isinstance(turn, Mapping) or turn.get("role") is not None or not isinstance(turn.get("from"), str):
        return turn
    rest = {key: value for key, value in turn.items() if key not in ("from", "value")}
    key = "tool_calls" if turn["from"] == "function_call" else "content"
    value = turn.get("value")
    # One call is the text of an object, and several are that of a list.
    value = [value] if key == "tool_calls" and isinstance(value, str) and value.lstrip().startswith("{") else value
    return rest | {"role": _SHAREGPT_ROLES.get(turn["from"], turn["from"]), key: value}


def with_media_placed(messages: Any, media: Mapping[MediaKind, Any]) -> Any:
    """Where no part says where the media go, they take the places of tags such as <image>, or open the first user turn.

    Generation would put them in the last one, which would teach the earlier answers to speak of what they cannot see.
    """
    kinds = [kind for kind, sources in media.items() if is_given(sources)]
    if not kinds or not _are_messages(messages) or not all(_is_text(turn.get("content")) for turn in messages):
        return messages
    users = [index for index, turn in enumerate(messages) if turn["role"] == "user"]
    if not users:
        return messages
    turns, tag = read_messages(messages)[0], re.compile(f"<({'|'.join(kinds)})>\n?")
    tagged = {kind for index in users for kind in tag.findall(turns[index]["content"])}
    for index in users:
        pieces = enumerate(tag.split(turns[index]["content"]))
        turns[index]["content"] = [{"type": piece} if place % 2 else piece for place, piece in pieces if piece]
    for kind in reversed(kinds):
        if kind not in tagged:
            turns[users[0]]["content"][:0] = [{"type": kind} for _ in as_sources(media[kind], kind)]
    return turns


def _are_messages(value: Any) -> bool:
    is_list = isinstance(value, list | tuple) and len(value) > 0
    return is_list and all(isinstance(item, Mapping) and "role" in item for item in value)


def _is_text(content: Any) -> bool:
    parts = content if isinstance(content := from_cell(content), list | tuple) else ()
    return all(not isinstance(part, Mapping) or part.get("text") is not None for part in parts)
