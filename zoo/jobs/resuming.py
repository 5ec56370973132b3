"""Whether a stored result still stands for its row."""

import collections
import json
import warnings
from concurrent.futures import Future, ThreadPoolExecutor

from zoo.errors import JobError, ZooError
from zoo.jobs.answering import TOO_LARGE
from zoo.jobs.jsonl import encode_line
from zoo.jobs.ledger import Result
from zoo.jobs.media import MediaFiles
from zoo.jobs.row_hash import RowHasher, carried_hash, request_hash
from zoo.jobs.rows import UNWRITABLE, Task, key_of

# A bucket takes tens of milliseconds to tell an object's version, so many are asked for at once.
_CHECKS_AT_ONCE = 64


class Resumer:
    """An answer to another row is refused with `JobError`: by `keeps`, by a later call of it, or by `finish`."""

    def __init__(self, files: MediaFiles, retry_errors: bool) -> None:
        self._files, self._retry_errors = files, retry_errors
        self._threads = ThreadPoolExecutor(_CHECKS_AT_ONCE, "zoo-resuming")
        self._checks: collections.deque[Future[str | None]] = collections.deque()
        self._unchecked, self._reason = 0, ""

    def keeps(self, known: Result, task: Task) -> bool:
        """False if the row is to be done again."""
        stored, hasher = known.row_hash, RowHasher(task, self._files)
        change = None
        if stored.request != request_hash(task):
            change = "its request differs"
        elif known.carried != carried_hash(json.loads(encode_line(task.record({})))):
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

    def _check(self, known: Result, task: Task, hasher: RowHasher) -> str | None:
        """Returns why the media could not be checked, if so."""
        try:
            if known.row_hash.stamp == hasher.stamp() or known.row_hash.content == hasher.content():
                return None
        except (ZooError, OSError, ValueError) as error:
            return str(error)
        raise _another_row(task, "what its images, videos or options hold differs")

    def _note(self, reason: str | None) -> None:
        if reason is not None:
            self._unchecked, self._reason = self._unchecked + 1, self._reason or reason


def _another_row(task: Task, change: str) -> JobError:
    return JobError(
        f"{task.place} (id {key_of(task.id)}) is not the row that the output has an answer to: {change}; "
        "give it a new id, or use a new output"
    )
