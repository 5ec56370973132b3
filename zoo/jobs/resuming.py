"""Which rows have a stored result, kept in a temporary file so that memory stays flat, and whether it still stands."""

import collections
import dataclasses
import json
import sqlite3
import warnings
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from zoo.data.jsonl import encode_line
from zoo.errors import InputError, JobError, ZooError
from zoo.jobs.answering import TOO_LARGE
from zoo.jobs.media import MediaFiles
from zoo.jobs.row_hash import RowHash, RowHasher, carried_hash, carried_hashes, request_hash
from zoo.jobs.rows import TOOL_CALLS, UNWRITABLE, Record, Task, key_of

_LEFT = "FROM results WHERE error IS NULL AND key NOT IN (SELECT key FROM rows)"

# A bucket takes tens of milliseconds to tell an object's version, so many are asked for at once.
_CHECKS_AT_ONCE = 64


class Span(NamedTuple):
    """Where a record's line is, in the bytes of the whole output."""

    start: int
    size: int


class Result(NamedTuple):
    row_hash: RowHash
    carried: str
    error: str | None
    cut_off: bool
    start: int


class Ledger:
    def __init__(self) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)
        self._run("PRAGMA journal_mode = OFF")
        self._run("CREATE TABLE rows (key TEXT UNIQUE, place TEXT)")
        self._run(
            "CREATE TABLE results (key TEXT PRIMARY KEY, hash, carried, error, cut_off, start, size) WITHOUT ROWID"
        )

    def meet(self, task: Task) -> None:
        key = key_of(task.id)
        if earlier := self._run("SELECT place FROM rows WHERE key = ?", key).fetchone():
            raise InputError(
                f"{earlier[0]} and {task.place} both have the id {key}; ids must differ, "
                "and a row without one has its number among the rows"
            )
        self._run("INSERT INTO rows VALUES (?, ?)", key, task.place)

    def note(self, record: Record, span: Span) -> None:
        """An id keeps its first answer, or else its last error. An answer of format 1 yields to a later one."""
        known, row_hash = self.result(record["id"]), RowHash.parse(record["row_hash"])
        if known is None or known.error is not None or (row_hash.content and not known.row_hash.content):
            error = json.dumps(record["error"]) if "error" in record else None
            values = str(row_hash), carried_hashes(record), error, record.get("finish_reason") == "length"
            self._run(
                "INSERT OR REPLACE INTO results VALUES (?, ?, ?, ?, ?, ?, ?)", key_of(record["id"]), *values, *span
            )

    def result(self, row_id: Any) -> Result | None:
        query = "SELECT hash, carried, error, cut_off, start FROM results WHERE key = ?"
        found = self._run(query, key_of(row_id)).fetchone()
        return found and Result(RowHash.parse(found[0]), found[1], found[2] and json.loads(found[2]), *found[3:])

    def count_left(self) -> int:
        """The answers to rows that have left the input."""
        return self._run(f"SELECT count(*) {_LEFT}").fetchone()[0]

    def spans(self) -> Iterator[Span]:
        """The results in the order of the rows, and then the answers to rows that have left the input."""
        of_rows = "SELECT start, size FROM rows CROSS JOIN results USING (key) ORDER BY rows.rowid"
        for query in (of_rows, f"SELECT start, size {_LEFT} ORDER BY start"):
            yield from map(Span._make, self._run(query))

    def close(self) -> None:
        self._database.close()

    def _run(self, statement: str, *values: Any) -> sqlite3.Cursor:
        try:
            return self._database.execute(statement, values)
        except sqlite3.OperationalError as error:
            raise JobError(f"cannot keep the job's ids in the temporary folder ({error}); see TMPDIR") from error


class Resumer:
    """An answer to another row is refused with `JobError`: by `keeps`, by a later call of it, or by `finish`."""

    def __init__(self, files: MediaFiles, retry_errors: bool, has_tools: bool) -> None:
        self._files, self._retry_errors, self._has_tools = files, retry_errors, has_tools
        self._threads = ThreadPoolExecutor(_CHECKS_AT_ONCE, "zoo-resuming")
        self._checks: collections.deque[Future[str | None]] = collections.deque()
        self._unchecked, self._reason = 0, ""

    def keeps(self, known: Result, task: Task) -> bool:
        """False if the row is to be done again."""
        stored, hasher = known.row_hash, RowHasher(task, self._files)
        change = None
        if stored.request != request_hash(task):
            change = "its request differs"
        elif not self._copies_alike(known, task):
            change = "a field that its record copies differs"
        if known.error is not None:
            # These errors can be cured without changing the row, and cost nothing to meet again.
            curable = any(cause in known.error for cause in (TOO_LARGE, UNWRITABLE))
            return not (change or curable or self._retry_errors or stored.stamp != hasher.stamp())
        if change:
            raise _another_row(task, change)
        if not stored.content:
            return not task.beyond_format_1
        if task.error is not None:
            raise _another_row(task, task.error)
        if not hasher.waits_for_stores():
            self._note(self._check(known, task, hasher))
            return True
        self._checks.append(self._threads.submit(self._check, known, task, hasher))
        while self._checks and (self._checks[0].done() or len(self._checks) > _CHECKS_AT_ONCE):
            self._note(self._checks.popleft().result())
        return True

    def finish(self) -> None:
        while self._checks:
            self._note(self._checks.popleft().result())
        if self._unchecked:
            warnings.warn(
                f"{self._unchecked:,} earlier answers are kept unchecked, since their media cannot be read now: "
                f"{self._reason}",
                stacklevel=2,
            )

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _copies_alike(self, known: Result, task: Task) -> bool:
        """Where tools are offered, a row's own "tool_calls" are renamed. The first release never renamed them."""
        as_is, renamed = known.carried.split(":")
        toolless = dataclasses.replace(task, fields={key: one for key, one in task.fields.items() if key != "tools"})
        if as_is == carried_hash(json.loads(encode_line(toolless.record({})))):
            return True
        is_offered = self._has_tools or "tools" in task.fields
        return is_offered and renamed == carried_hash(json.loads(encode_line(task.record({TOOL_CALLS: None}))))

    def _check(self, known: Result, task: Task, hasher: RowHasher) -> str | None:
        """Returns why the media could not be checked, if so."""
        try:
            if known.row_hash.stamp == hasher.stamp() or known.row_hash.content == hasher.content():
                return None
        except (ZooError, OSError, ValueError) as error:
            return str(error)
        raise _another_row(task, "what its media or options hold differs")

    def _note(self, reason: str | None) -> None:
        if reason is not None:
            self._unchecked, self._reason = self._unchecked + 1, self._reason or reason


def _another_row(task: Task, change: str) -> JobError:
    return JobError(
        f"{task.place} (id {key_of(task.id)}) is not the row that the output has an answer to: {change}; "
        "give it a new id, or use a new output"
    )
