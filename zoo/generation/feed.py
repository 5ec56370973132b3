"""Preparing rows on host threads, a bounded distance ahead of the device."""

import concurrent.futures
import os
import time
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from zoo.generation.row import Row

Task = TypeVar("Task")

_MOST_WAITING, _MOST_PREPARING = 128, 32
# A picture's token stands for about 6 KB of pixels.
_MOST_WAITING_TOKENS = 2**17
# How long a busy device is kept waiting for more rows to choose a group from.
_PATIENCE_SECONDS = 0.02


class Feed(Generic[Task]):
    """`waiting` holds prepared rows, oldest first, and `failed` the tasks that could not become one.

    The tasks are read on the caller's thread. If reading raises, they count as ended and `error` keeps the reason.
    """

    def __init__(self, tasks: Iterable[Task], prepare: Callable[[Task], Row]) -> None:
        self.waiting: list[tuple[Task, Row]] = []
        self.failed: list[tuple[Task, Exception]] = []
        self.error: Exception | None = None
        self._tasks, self._prepare, self._ended = iter(tasks), prepare, False
        self._preparing: dict[concurrent.futures.Future[Row], Task] = {}
        self._threads = concurrent.futures.ThreadPoolExecutor(min((os.cpu_count() or 1) + 2, 16), "zoo-rows")

    @property
    def all_prepared(self) -> bool:
        return self._ended and not self._preparing

    def fill(self) -> None:
        """Wait for as many rows as may be held."""
        while self._exchange():
            concurrent.futures.wait(self._preparing)

    def top_up(self, *, idle: bool) -> None:
        """Wait a moment if few rows are ready. An `idle` caller has nothing else to do, and waits for at least one."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while self._exchange() and len(self.waiting) < _MOST_PREPARING:
            left = None if idle and not self.waiting and not self.failed else deadline - time.monotonic()
            if left is not None and left <= 0:
                return
            concurrent.futures.wait(self._preparing, left, concurrent.futures.FIRST_COMPLETED)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _exchange(self) -> bool:
        """Collects what is prepared and hands out more. Returns whether anything is being prepared."""
        for future in [future for future in self._preparing if future.done()]:
            task = self._preparing.pop(future)
            try:
                self.waiting.append((task, future.result()))
            except Exception as error:  # Whatever a row holds, it must not end the others.
                self.failed.append((task, error))
        room = min(_MOST_WAITING - len(self.waiting) - len(self.failed), _MOST_PREPARING)
        if sum(len(row.prompt) for _, row in self.waiting) >= _MOST_WAITING_TOKENS:
            room = 0
        while not self._ended and len(self._preparing) < room:
            try:
                task = next(self._tasks)
            except Exception as error:
                self._ended, self.error = True, None if isinstance(error, StopIteration) else error
            else:
                self._preparing[self._threads.submit(self._prepare, task)] = task
        return bool(self._preparing)
