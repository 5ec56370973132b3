"""A model's calls for many rows."""

import dataclasses
import functools
import numbers
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax

from zoo.api.memory import MemoryPlan
from zoo.api.options import split_options
from zoo.arguments import whole_number
from zoo.errors import InputError, MemoryPlanError
from zoo.generation.row import RowMaker
from zoo.generation.scheduler import largest_group
from zoo.jobs.answering import Answerer
from zoo.jobs.job import Job, answer_rows
from zoo.jobs.jsonl import read_lines
from zoo.jobs.manifest import Manifest, describe_settings
from zoo.jobs.media import JobProcessor
from zoo.jobs.outputs import output_at
from zoo.jobs.rows import Record
from zoo.jobs.summary import Summary
from zoo.models.explicit import steps_with_auto_axes, with_auto_axes
from zoo.models.fingerprint import bit_sum_fingerprint, digest
from zoo.progress import progress_bar

Location = str | os.PathLike[str]


class RunsJobs:
    """The part of `Model` that batches continuously.

    `rows` is the path or URL of a JSON Lines file, or any iterable of dicts with "id", "prompt" or "messages",
    "images", "videos" and "max_new_tokens". A row's other fields are copied to its record.
    """

    def generate_rows(self: Any, rows: Location | Iterable[Any], **options: Any) -> Iterator[Record]:
        """Yields a record for each row as it ends, with "text" and "finish_reason" or else with "error".

        The options are those of `generate`, with `seed` 0 by default, and:
            slots: The most rows to decode at once. By default as many as the memory plan allows.
            system: A system message for the rows that have none.
            media_root: Where relative paths start. By default the file's folder, or else the current one.
            allow_urls: Whether to fetch http(s) URLs that rows name.
        """
        return steps_with_auto_axes(answer_rows(_answerer(self, rows, **options), _rows_in(rows)))

    @with_auto_axes
    def run_job(
        self: Any,
        rows: Location | Iterable[Any],
        output: Location,
        *,
        host_index: int | None = None,
        host_count: int | None = None,
        retry_errors: bool = False,
        save_every: float = 30.0,
        progress: bool | None = None,
        **options: Any,
    ) -> Summary:
        """As `generate_rows`, storing the records. The same call resumes a job that was stopped.

        Args:
            output: A local file; or a folder of parts, if it is a URL or a folder or there are several hosts.
            host_index, host_count: This host's share of the rows. By default JAX's process index and count.
            retry_errors: Try again the rows that have an error record.
            save_every: Seconds between parts, or between flushes of the file to its disk.
            progress: Whether to show a progress bar. By default terminals and notebooks get one.
        """
        index, count = _host_share(host_index, host_count)
        if not isinstance(save_every, numbers.Real) or not float(save_every) >= 0:
            raise InputError(f"save_every must be a number of seconds, 0 or more, not {save_every!r}")
        if not isinstance(output, str | os.PathLike) or not os.fspath(output):
            raise InputError(f"output must be a path or a URL, not {output!r}")
        answerer, stored = _answerer(self, rows, **options), output_at(os.fspath(output), shared=count > 1)
        with progress_bar("Rows", progress, unit="row") as bar:
            if not bar.disable:
                bar.reset(_row_count(rows))
            job = Job(answerer, stored, bar, index, count, retry_errors, save_every)
            return job.run(_rows_in(rows), _manifest(self, answerer))


def _answerer(
    model: Any,
    rows: Any,
    *,
    slots: int | None = None,
    system: str | None = None,
    media_root: Location | None = None,
    allow_urls: bool = False,
    **options: Any,
) -> Answerer:
    if isinstance(rows, Mapping | bytes) or not isinstance(rows, Iterable | os.PathLike):
        raise InputError(f"rows must be a JSON Lines file or an iterable of dicts, not a {type(rows).__name__}")
    if model.mesh is not None and model.mesh.is_multi_process:
        raise InputError('in a job each host runs its own copy of the model; load it with mesh="local"')
    if media_root is None:
        media_root = os.path.dirname(os.path.expanduser(rows)) if isinstance(rows, str | os.PathLike) else ""
    rendering, settings = split_options(model.defaults, options)
    if settings.probed:
        raise InputError("a job cannot record or edit values; generate_batch can")
    maker = RowMaker(model._engine, dataclasses.replace(settings, seed=settings.seed or 0))
    processor = JobProcessor(**vars(model.processor), root=os.fspath(media_root), allow_urls=allow_urls)
    slots = None if slots is None else whole_number("slots", slots)
    plan = model.plan(context=1, pixels=1)
    if slots is None and not plan.fits:
        raise MemoryPlanError(f"not even one short row fits: {plan}\nFree some memory, or set slots to try anyway.")
    return Answerer(maker, processor, rendering, system, _slot_planner(plan), slots)


def _slot_planner(before: MemoryPlan) -> Callable[[int, int], int]:
    """From a plan made before the job, whose own cache would otherwise count as taken."""
    lock = threading.Lock()

    @functools.cache
    def planned(context: int, pixels: int) -> int:
        plan = before.for_workload(context=context, pixels=pixels)
        slots = plan.most_rows
        while slots:
            # Beside the slots waits a group of short prompts, or a long one.
            group = plan.for_workload(batch=largest_group(slots), context=1).cache + plan.cache
            if dataclasses.replace(plan.for_workload(batch=slots), available=plan.available - group).fits:
                break
            slots //= 2
        return slots

    def rows_that_fit(context: int, pixels: int) -> int:
        with lock:
            return planned(context, pixels)

    return rows_that_fit


def _rows_in(rows: Any) -> Iterable[Any]:
    return read_lines(os.fspath(rows)) if isinstance(rows, str | os.PathLike) else rows


def _row_count(rows: Any) -> int | None:
    """Only where it costs little: a pipe can be read just once, and a bucket charges for it."""
    if isinstance(rows, str | os.PathLike):
        return sum(1 for _ in _rows_in(rows)) if os.path.isfile(rows) else None
    return len(rows) if hasattr(rows, "__len__") else None


def _host_share(index: int | None, count: int | None) -> tuple[int, int]:
    if index is None and count is None:
        return jax.process_index(), jax.process_count()
    if index is None or count is None:
        raise InputError("give both the host index and the host count, or neither")
    if not isinstance(index, numbers.Integral) or not 0 <= index < whole_number("host_count", count):
        raise InputError(f"the host index must be from 0 to {count - 1} for {count} hosts, not {index!r}")
    return int(index), int(count)


def _manifest(model: Any, answerer: Answerer) -> Manifest:
    files = model.origin.files if model.origin else {"config": repr(model.config).encode()}
    identity = {
        "family": model.config.family,
        "dtype": model.dtype.name,
        "weights": bit_sum_fingerprint(model.params),
        **{name: digest(content) for name, content in sorted(files.items())},
    }
    vocab = model.config.decoder.vocab_size
    return Manifest(identity, describe_settings(answerer.maker.settings, answerer.rendering, answerer.system, vocab))
