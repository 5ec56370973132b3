"""Which ids a job has met and which have a result. It is kept in a temporary file, so that memory stays flat."""

import json
import sqlite3
from collections.abc import Iterator
from typing import Any, NamedTuple

from zoo.errors import InputError, JobError
from zoo.jobs.row_hash import RowHash, carried_hash
from zoo.jobs.rows import Record, Task, key_of

_LEFT = "FROM results WHERE error IS NULL AND key NOT IN (SELECT key FROM rows)"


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
            values = str(row_hash), carried_hash(record), error, record.get("finish_reason") == "length"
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
