"""A job on a mesh that spans hosts. All of them answer every row together, and the first one keeps the output."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator

import jax
import numpy as np

from zoo.engine.runner import Runner
from zoo.errors import JobError
from zoo.jobs.rows import Task

# What the first host announces, besides the number of the next row that has no result.
_DONE, _FAILED = -1, -2


@contextlib.contextmanager
def alike_on_every_host(runner: Runner) -> Iterator[None]:
    """Leaves Python's call stack out of programs. The first host's is another, and unlike programs wait for ever."""
    name = "jax_traceback_in_locations_limit"
    with contextlib.ExitStack() as stack:
        if runner.spans_processes:
            stack.callback(jax.config.update, name, jax.config.values[name])
            jax.config.update(name, 0)
        yield


def lead(runner: Runner, pending: Iterable[tuple[int, Task]]) -> Iterator[Task]:
    """The tasks, each announced by its number among the rows. On one host that costs nothing."""
    with announcing_failure(runner):
        for number, task in pending:
            announce(runner, number)
            yield task
    announce(runner, _DONE)


def follow(runner: Runner, tasks: Iterable[Task]) -> Iterator[Task]:
    """Those that the first host announces."""
    rows, passed = iter(tasks), 0
    while (number := announce(runner)) != _DONE:
        task = next(itertools.islice(rows, number - passed, None), None)
        passed = number + 1
        yield task.storable() if task else Task(number, "", error="this host's input has fewer rows than the first's")


@contextlib.contextmanager
def announcing_failure(runner: Runner) -> Iterator[None]:
    """Around work of the first host's own, while the others wait for what it announces next."""
    try:
        yield
    except Exception:
        runner.of_first_process(np.array(_FAILED, np.int32))
        raise


def announce(runner: Runner, number: int = 0) -> int:
    """The first host's number, on every host."""
    if (number := int(runner.of_first_process(np.array(number, np.int32)))) == _FAILED:
        raise JobError("the job has stopped on the first host, whose error says why")
    return number
