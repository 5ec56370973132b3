"""A job's rows, and the records that are made of them."""

import dataclasses
import hashlib
import json
import os
import re
import uuid
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from zoo.data.jsonl import encode_line
from zoo.data.row import Row
from zoo.engine.reply import Reply
from zoo.errors import InputError, ZooError
from zoo.inputs.cells import from_cell, is_gap, plain_data
from zoo.inputs.messages import is_given
from zoo.inputs.row_fields import PROMPT_FIELDS, given_fields, unread_inputs
from zoo.speech import Transcription

Record = dict[str, Any]

UNWRITABLE = "cannot be stored"
RESULT_KEYS = frozenset(
    {"text", "reasoning", "finish_reason", "prompt_tokens", "new_tokens", "token_ids", "logprobs", "top_logprobs"}
    | {"error", "partial_text", "row_hash"}
)
# A result of the rows that have sound, and a field like any other in the rest.
SEGMENTS = "segments"
# Likewise, of the rows that are offered tools.
TOOL_CALLS = "tool_calls"
# These are never copied to a record. They are all that format 1 read.
REQUEST_KEYS = ("prompt", "messages", "images", "videos", "max_new_tokens")
# A row's own, in place of the job's.
SETTING_FIELDS = (
    *("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "stop", "stop_token_ids"),
    *("ignore_eos", "json_schema", "choices"),
)
_OTHER_NAMES = {"json_schema": ("guided_json",), "choices": ("guided_choice",)}
_FIELDS = (
    *PROMPT_FIELDS,
    ("max_new_tokens", "max_completion_tokens", "max_tokens"),
    *((name,) for name in ("seed", "raw", "add_generation_prompt", "continue_final_message")),
    *((name, *_OTHER_NAMES.get(name, ())) for name in SETTING_FIELDS),
)
_REFUSED = {
    "control_tokens": "it is an option of the whole job",
    "response_format": 'use "json_schema"',
    **dict.fromkeys(("sampling_params", "generation_config", "do_sample"), 'use fields such as "temperature"'),
    **dict.fromkeys(
        ("frequency_penalty", "logit_bias", "min_tokens", "tool_choice", "guided_regex"), "there is no such option"
    ),
}
_NEUTRAL = {"tool_choice": "auto", "frequency_penalty": 0, "min_tokens": 0, "n": 1, "logprobs": False}
# Requests have these, but so does plain data.
_DOUBTFUL = ("n", "model", "logprobs", "top_logprobs")


def key_of(row_id: Any) -> str:
    return json.dumps(row_id)


@dataclasses.dataclass(frozen=True)
class Task:
    """One row. `place` says where it stood.

    `fields` is all that it asks of the model, under our names. `request` holds its `REQUEST_KEYS` as they were written,
    and `extras` what its record copies. `beyond_format_1` says that a field counts which format 1 passed over.
    """

    id: str | int | float
    place: str
    fields: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    request: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    extras: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    error: str | None = None
    beyond_format_1: bool = False

    def host(self, hosts: int) -> int:
        """From the id, so that hosts agree even if each reads the rows in another order."""
        return self._id_number % hosts

    def random_key(self, seed: int) -> np.ndarray:
        return np.random.SeedSequence(seed, spawn_key=(self._id_number,)).generate_state(2)

    def prompt(self) -> Any:
        if self.error is not None:
            raise InputError(self.error)
        given = [key for key in ("prompt", "messages") if key in self.fields]
        if len(given) != 1:
            found = "both" if given else f"only {', '.join(map(str, [*self.request, *self.extras])) or 'an id'}"
            raise InputError(f'a row needs either "prompt" or "messages", and this one has {found}')
        return self.fields[given[0]]

    def answered(self, reply: Reply, *, with_token_ids: bool, whole: str | None, with_calls: bool = False) -> Record:
        """`whole` names what the answer must be all of, if it is of no use cut off."""
        fields: Record = {"text": reply.text}
        if whole and reply.finish_reason == "length":
            error = f"the {whole} was not complete after {reply.new_tokens} tokens; raise max_new_tokens"
            fields = {"error": error, "partial_text": reply.text}
        details: Record = {
            "reasoning": reply.reasoning or None,
            TOOL_CALLS: reply.tool_calls if with_calls else None,
            "finish_reason": reply.finish_reason,
            "prompt_tokens": reply.prompt_tokens,
            "new_tokens": reply.new_tokens,
            "token_ids": reply.token_ids if with_token_ids or reply.logprobs is not None else None,
            "logprobs": reply.logprobs,
            "top_logprobs": reply.top_logprobs and [list(map(list, top.items())) for top in reply.top_logprobs],
        }
        return self.record(fields | {name: value for name, value in details.items() if value is not None})

    def transcribed(self, result: Transcription, replies: Sequence[Reply]) -> Record:
        counts = {name: sum(getattr(reply, name) for reply in replies) for name in ("prompt_tokens", "new_tokens")}
        segments = [segment._asdict() for segment in result.segments]
        return self.record({"text": result.text, "finish_reason": result.finish_reason, **counts, SEGMENTS: segments})

    def failed(self, error: Exception) -> Record:
        return self.record({"error": str(error) if isinstance(error, ZooError) else repr(error)})

    def storable(self) -> "Task":
        """Without the extra fields that cannot be written. That is an error, unless the model reads the field."""
        task = self
        for name, value in self.extras.items():
            try:
                encode_line({name: value})
            except (TypeError, ValueError, RecursionError) as error:
                extras = {key: kept for key, kept in task.extras.items() if key != name}
                is_read = any(name in names and names[0] in self.fields for names in _FIELDS)
                problem = task.error if is_read or task.error else f"field {name!r} {UNWRITABLE}: {error}"
                task = dataclasses.replace(task, extras=extras, error=problem)
        return task

    def record(self, fields: Record) -> Record:
        record = {"id": self.id, **fields}
        taken = RESULT_KEYS | {SEGMENTS} if "audios" in self.fields else RESULT_KEYS
        taken |= {TOOL_CALLS} if TOOL_CALLS in fields or "tools" in self.fields else set()
        for name, value in self.extras.items():
            stored = name
            while stored in taken or (stored != name and stored in self.extras):
                stored = f"input_{stored}"
            record[stored] = value
        return record

    @property
    def _id_number(self) -> int:
        return int.from_bytes(hashlib.blake2b(key_of(self.id).encode(), digest_size=16).digest())


def read_tasks(rows: Iterable[Row], carry: Collection[str] = (), *, interpreted: bool = True) -> Iterator[Task]:
    """A row without an id gets its number among the rows, from 0. The fields in `carry` are only copied.

    Rows that are not `interpreted` as requests for a reply get no `fields`, and a bare string is their "text".
    """
    doubtful = [name for name in _DOUBTFUL if interpreted and name not in carry]
    for position, (place, value, error) in enumerate(rows):
        task = _task(from_cell(value), position, place, error, carry if interpreted else None)
        for name in [name for name in doubtful if _is_set(task.extras, name)]:
            doubtful.remove(name)
            warnings.warn(f'{place}: "{name}" is only copied to the record; name it in carry to say so', stacklevel=2)
        yield task


def _task(row: Any, position: int, place: str, error: str | None, carry: Collection[str] | None) -> Task:
    row = {"text" if carry is None else "prompt": row} if isinstance(row, str) else row
    # Not the bare number, which may well be another row's id.
    unreadable = f"unreadable row {position}"
    if not isinstance(row, Mapping):
        wanted = f"an object with {'a text' if carry is None else 'a prompt or messages'}"
        return Task(unreadable, place, error=error or f"{place} must be {wanted}, not {type(row).__name__}")
    request = {key: value for key in ("id", *REQUEST_KEYS) if (value := _number(row.get(key))) is not None}
    row_id = request.pop("id", position)
    row_id = str(row_id) if isinstance(row_id, uuid.UUID) else row_id
    if not isinstance(row_id, str | int | float):
        return Task(unreadable, place, error=f"the id of {place} must be a string or a number, not {row_id!r}")
    if "max_new_tokens" in request:
        request["max_new_tokens"] = _count(request["max_new_tokens"])
    extras = {key: row[key] for key in row if key not in ("id", *REQUEST_KEYS)}
    if carry is None or error is not None:
        return Task(row_id, place, {}, request, extras, error)
    try:
        fields = _fields(request | {key: value for key, value in extras.items() if key not in carry})
    except InputError as problem:
        return Task(row_id, place, {}, request, extras, str(problem), beyond_format_1=True)
    # A record says which file was heard, but does not hold the sound.
    for name in extras.keys() & {"audio", "audios"} - set(carry):
        sources = value if isinstance(value := from_cell(extras[name]), list | tuple) else [value]
        if not all(isinstance(source, str | os.PathLike | None) for source in sources):
            del extras[name]
    return Task(row_id, place, fields, request, extras, beyond_format_1=not fields.keys() <= _given_in(request))


def _fields(row: dict[Any, Any]) -> dict[str, Any]:
    fields = {key: row[key] for key in ("prompt", "messages") if key in row}
    if row.keys() == fields.keys():
        return fields
    # Data sets have a column of this name for a text as it was found.
    if not isinstance(from_cell(row.get("raw")), bool):
        row.pop("raw", None)
    fields |= given_fields(row, _FIELDS)
    fields |= given_fields(row, (("language",),)) if "audios" in fields else {}
    refused = {name: _REFUSED[name] for name in row if name in _REFUSED and _is_set(row, name)}
    for name, remedy in (unread_inputs(row, fields) | refused).items():
        raise InputError(f'a row\'s "{name}" is not read: {remedy}. If it is only data, name it in carry (--carry)')
    if "json_schema" in fields:
        fields["json_schema"] = plain_data(fields["json_schema"])
    return fields | {name: _count(fields[name]) for name in ("max_new_tokens", "seed", "top_k") if name in fields}


def _given_in(request: Mapping[str, Any]) -> set[str]:
    return {key for key, value in request.items() if key in ("prompt", "messages") or is_given(value)}


def _is_set(row: Mapping[Any, Any], name: str) -> bool:
    if name not in row or not is_given(row[name]):
        return False
    return not (isinstance(value := from_cell(row[name]), str | int | float) and value == _NEUTRAL.get(name))


def _number(value: Any) -> Any:
    """A data frame marks a gap with NaN, and turns the whole numbers of that column into floats."""
    value = value.item() if isinstance(value, np.generic) else value
    return None if is_gap(value) else int(value) if isinstance(value, float) and value.is_integer() else value


def _count(value: Any) -> Any:
    return int(value) if isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,18}\s*", value) else _number(value)
