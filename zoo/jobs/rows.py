"""A job's rows, and the records that are made of them."""

import dataclasses
import functools
import hashlib
import json
import math
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from zoo.errors import InputError, ZooError
from zoo.generation.reply import Reply
from zoo.jobs.jsonl import Line, encode_line

Record = dict[str, Any]

UNWRITABLE = "cannot be stored"
_REQUEST_KEYS = ("prompt", "messages", "images", "videos", "max_new_tokens")
_RESULT_KEYS = frozenset(
    {"text", "reasoning", "finish_reason", "prompt_tokens", "new_tokens", "token_ids", "logprobs", "top_logprobs"}
    | {"error", "partial_text", "row_hash"}
)


def key_of(row_id: Any) -> str:
    return json.dumps(row_id)


@dataclasses.dataclass(frozen=True)
class Task:
    """One row: what it asks of the model, and the fields that only pass through. `place` says where it stood."""

    id: str | int | float
    place: str
    request: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    extras: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    error: str | None = None

    @functools.cached_property
    def row_hash(self) -> str:
        """Tells whether a stored result answers this very request."""
        try:
            text = json.dumps(self.request, sort_keys=True, default=_described)
        except (TypeError, ValueError, RecursionError):  # Such a request gets an error record anyway.
            text = ""
        return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()

    def host(self, hosts: int) -> int:
        """From the id, so that hosts agree even if each reads the rows in another order."""
        return self._id_number % hosts

    def random_key(self, seed: int) -> np.ndarray:
        return np.random.SeedSequence(seed, spawn_key=(self._id_number,)).generate_state(2)

    def prompt(self) -> Any:
        if self.error is not None:
            raise InputError(self.error)
        given = [key for key in ("prompt", "messages") if key in self.request]
        if len(given) != 1:
            found = "both" if given else f"only {', '.join(map(str, [*self.request, *self.extras])) or 'an id'}"
            raise InputError(f'a row needs either "prompt" or "messages", and this one has {found}')
        return self.request[given[0]]

    def answered(self, reply: Reply, *, with_token_ids: bool, as_json: bool) -> Record:
        fields: Record = {"text": reply.text}
        if as_json and reply.finish_reason == "length":
            error = f"the JSON was not complete after {reply.new_tokens} tokens; raise max_new_tokens"
            fields = {"error": error, "partial_text": reply.text}
        details: Record = {
            "reasoning": reply.reasoning or None,
            "finish_reason": reply.finish_reason,
            "prompt_tokens": reply.prompt_tokens,
            "new_tokens": reply.new_tokens,
            "token_ids": reply.token_ids if with_token_ids or reply.logprobs is not None else None,
            "logprobs": reply.logprobs,
            "top_logprobs": reply.top_logprobs and [list(map(list, top.items())) for top in reply.top_logprobs],
        }
        return self._record(fields | {name: value for name, value in details.items() if value is not None})

    def failed(self, error: Exception) -> Record:
        return self._record({"error": str(error) if isinstance(error, ZooError) else repr(error)})

    def storable(self) -> "Task":
        """This task, or a failed one if one of its extra fields could not be written."""
        task = self
        for name, value in self.extras.items():
            try:
                encode_line({name: value})
            except (TypeError, ValueError, RecursionError) as error:
                extras = {key: kept for key, kept in task.extras.items() if key != name}
                task = dataclasses.replace(task, extras=extras, error=f"field {name!r} {UNWRITABLE}: {error}")
        return task

    @property
    def _id_number(self) -> int:
        return int.from_bytes(hashlib.blake2b(key_of(self.id).encode(), digest_size=16).digest())

    def _record(self, fields: Record) -> Record:
        record = {"id": self.id, **fields}
        for name, value in self.extras.items():
            stored = name
            while stored in _RESULT_KEYS or (stored != name and stored in self.extras):
                stored = f"input_{stored}"
            record[stored] = value
        return record


def read_tasks(rows: Iterable[Any]) -> Iterator[Task]:
    """A row without an id gets its number among the rows, from 0."""
    warned = set()
    for position, row in enumerate(rows):
        place = f"line {row.number}" if isinstance(row, Line) else f"row {position}"
        task = _task(row.value, position, place, row.error) if isinstance(row, Line) else _task(row, position, place)
        for name in ("image", "video", "system", "max_tokens", "temperature", "json_schema"):
            if name in task.extras and f"{name}s" not in task.request and name not in warned:
                warned.add(name)
                used = ", ".join(_REQUEST_KEYS)
                warnings.warn(f'{place}: "{name}" is only passed through; the model gets {used}', stacklevel=2)
        yield task


def _task(row: Any, position: int, place: str, error: str | None = None) -> Task:
    row = {"prompt": row} if isinstance(row, str) else row
    if error is None and not isinstance(row, Mapping):
        error = f"{place} must be an object with a prompt or messages, not {type(row).__name__}"
    if error is None:
        given = {key: value for key in ("id", *_REQUEST_KEYS) if (value := _cell(row.get(key))) is not None}
        row_id = given.pop("id", position)
        if not isinstance(row_id, str | int | float):
            error = f"the id of {place} must be a string or a number, not {row_id!r}"
    if error is not None:
        # Not the bare number, which may well be another row's id.
        return Task(f"unreadable row {position}", place, error=error)
    if isinstance(limit := given.get("max_new_tokens"), str) and re.fullmatch(r"\s*[0-9]{1,18}\s*", limit):
        given["max_new_tokens"] = int(limit)
    return Task(row_id, place, given, {key: row[key] for key in row if key not in ("id", *_REQUEST_KEYS)})


def _cell(value: Any) -> Any:
    """A data frame marks a gap with NaN, and turns the whole numbers of that column into floats."""
    value = value.item() if isinstance(value, np.generic) else value
    if not isinstance(value, float):
        return value
    return None if math.isnan(value) else int(value) if value.is_integer() else value


def _described(value: Any) -> Any:
    """What stands for a value that JSON has no form for. Open files and lazy images are not read for it."""
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return hashlib.blake2b(value).hexdigest()
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist() if value.ndim < 2 else [value.shape, value.tobytes()]
    return dict(value) if isinstance(value, Mapping) else type(value).__name__
