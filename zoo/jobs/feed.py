"""Preparing a job's rows on host threads, a bounded distance ahead of the device."""

import collections
import concurrent.futures
import os
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from zoo.engine.request import Request
from zoo.engine.runner import Runner
from zoo.errors import InputError
from zoo.jobs.rows import Task
from zoo.speech import Cut


class Asked(NamedTuple):
    """A row's one request, or those of the segments into which its recording was `cut`."""

    requests: list[Request]
    cut: Cut | None = None


# A row that is ready, or the reason that it cannot be.
Prepared = tuple[Task, Asked | Exception]

_MOST_AHEAD, _MOST_PREPARING = 128, 32
# A recording may be hours long.
_MOST_RECORDINGS = 8
# A picture's token stands for about 6 KB of pixels.
_MOST_WAITING_TOKENS = 2**17
# How long a busy device is kept waiting for more rows to choose a group from.
_PATIENCE_SECONDS = 0.02


class Feed:
    """Tasks are read on the caller's thread. If reading raises, they count as ended and `error` keeps the reason."""

    def __init__(self, runner: Runner, tasks: Iterable[Task], prepare: Callable[[Task], Asked]) -> None:
        self.error: Exception | None = None
        self.all_read = False
        self._runner, self._tasks, self._prepare = runner, iter(tasks), prepare
        self._read: collections.deque[Task] = collections.deque()
        self._preparing: dict[concurrent.futures.Future[Asked], Task] = {}
        self._threads = concurrent.futures.ThreadPoolExecutor(min((os.cpu_count() or 1) + 2, 16), "zoo-rows")
        self._started = False

    def __len__(self) -> int:
        """The rows that have been read, and not yet taken."""
        return len(self._read) + len(self._preparing)

    def take(self, waiting: Sequence[Request], *, needed: bool, idle: bool) -> list[Prepared]:
        """What is ready to join those that are `waiting`.

        If they are few and more are `needed` now, it waits a moment. An `idle` caller waits for at least one.
        """
        self._hand_out(waiting)
        if self._runner.spans_processes or not self._started:
            concurrent.futures.wait(self._preparing)
        elif needed and len(waiting) < _MOST_PREPARING:
            if idle:
                concurrent.futures.wait(self._preparing, return_when=concurrent.futures.FIRST_COMPLETED)
            concurrent.futures.wait(self._preparing, _PATIENCE_SECONDS)
        self._started, ready = True, list[Prepared]()
        for future in [future for future in self._preparing if future.done()]:
            task = self._preparing.pop(future)
            try:
                ready.append((task, future.result()))
            except Exception as error:  # Whatever a row holds, it must not end the others.
                ready.append((task, error))
        ready = self._agreed(ready) if self._runner.spans_processes and ready else ready
        self._hand_out([*waiting, *(one for _, asked in ready if isinstance(asked, Asked) for one in asked.requests)])
        return ready

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _hand_out(self, waiting: Sequence[Request]) -> None:
        while not self.all_read and len(waiting) + len(self) < _MOST_AHEAD:
            try:
                self._read.append(next(self._tasks))
            except Exception as error:
                self.all_read, self.error = True, None if isinstance(error, StopIteration) else error
        if sum(len(request.prompt) for request in waiting) < _MOST_WAITING_TOKENS:
            while self._read and len(self._preparing) < _MOST_PREPARING:
                if "audios" in self._read[0].fields and len(self._preparing) >= _MOST_RECORDINGS:
                    break
                task = self._read.popleft()
                self._preparing[self._threads.submit(self._prepare, task)] = task

    def _agreed(self, ready: list[Prepared]) -> list[Prepared]:
        """A row runs only if every process made the same request of it. One may lack a file that the others have."""
        digests = np.zeros(_MOST_PREPARING, np.uint32)
        for index, (_, asked) in enumerate(ready):
            for request in asked.requests if isinstance(asked, Asked) else ():
                told = repr((request.key.tolist(), request.budget, request.settings.reals, request.settings.stop))
                digests[index] = zlib.crc32(request.contents.tobytes() + told.encode(), int(digests[index])) | 1
        alike = (self._runner.of_each_process(digests) == digests).all(axis=0)
        unlike = InputError("the hosts did not all make the same prompt of this row; do they see the same files?")
        return [
            (task, outcome if same or isinstance(outcome, Exception) else unlike)
            for (task, outcome), same in zip(ready, alike, strict=False)
        ]
