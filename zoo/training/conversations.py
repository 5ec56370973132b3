"""The ways in which training sets spell a conversation, as messages."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

from zoo.errors import InputError
from zoo.inputs.cells import from_cell
from zoo.inputs.messages import MediaKind, as_sources, is_given, read_messages
from zoo.inputs.row_fields import PROMPT_FIELDS, given_fields, unread_inputs, with_system

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function_call": "assistant"}
# Other trainers weigh or contrast rows by these. They may also be notes on a row that is sound without them.
_NOT_APPLIED = ("weight", "sample_weight", "label", "kto_tag", "rejected", "rejected_response", "completion_mask")


def conversation_of(row: Any) -> tuple[list[Any], dict[str, Any]]:
    """A row's messages, and its other `PROMPT_FIELDS`."""
    if not isinstance(row, Mapping):
        raise InputError(f"a row must be an object with messages, not {type(row).__name__}")
    fields = given_fields(row, PROMPT_FIELDS)
    for name, remedy in unread_inputs(row, fields).items():
        raise InputError(f'"{name}" is not read: {remedy}')
    for name in _NOT_APPLIED:
        if is_given(value := from_cell(row.get(name))) and not (isinstance(value, int | float) and value == 1):
            warnings.warn(f'a row\'s "{name}" is not read, so the row is learnt like any other', stacklevel=2)
    return list(with_system(_messages_of(row), fields.get("system"))), fields


def _messages_of(row: Mapping[Any, Any]) -> list[Any]:
    """From "messages", or from "prompt" and "completion", each of which is one turn's content or a list of messages."""
    values = {key: from_cell(row.get(key)) for key in ("messages", "conversations", "prompt", "completion")}
    given = {key for key, value in values.items() if value is not None}
    for key in [key for key in ("messages", "conversations") if key in given][:1]:
        if not isinstance(values[key], list | tuple):
            raise InputError(f'"{key}" must be a list of messages, not {type(values[key]).__name__}')
        messages = [_from_sharegpt(from_cell(turn)) for turn in values[key]]
        if is_given(values["completion"]) and _are_messages(messages) and messages[-1]["role"] != "assistant":
            raise InputError(f'"completion" is not read beside "{key}"; add it to them as the assistant\'s turn')
        return messages
    if not given >= {"prompt", "completion"}:
        found = ", ".join(sorted(str(key) for key, value in row.items() if value is not None)) or "nothing"
        raise InputError(f'a row needs "messages", or "prompt" and "completion", and this one has {found}')
    prompt, completion = (
        values[key] if _are_messages(values[key]) else [{"role": role, "content": values[key]}]
        for key, role in (("prompt", "user"), ("completion", "assistant"))
    )
    return [*({**turn, "weight": 0} if turn["role"] == "assistant" else turn for turn in prompt), *completion]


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
