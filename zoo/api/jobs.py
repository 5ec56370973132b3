"""Setting a job up for a model: its rows, its slots, and what its output is known by."""

import dataclasses
import functools
import importlib.util
import numbers
import os
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jax

from zoo.arguments import whole_number
from zoo.checkpoint.source import EMBEDDING_FILES, unread_files
from zoo.display import progress_bar
from zoo.engine.settings import split_options
from zoo.errors import InputError, MemoryPlanError
from zoo.inputs.processor import Processor
from zoo.jobs.answering import Answerer
from zoo.jobs.job import Job, Summary, answer_rows
from zoo.jobs.jsonl import rows_in
from zoo.jobs.manifest import Manifest, describe_settings
from zoo.jobs.media import JobProcessor, MediaFiles
from zoo.jobs.outputs import output_at
from zoo.jobs.pages import by_page
from zoo.jobs.rows import REQUEST_KEYS, Record, Task, read_tasks
from zoo.models.fingerprint import bit_sum_fingerprint, digest, fingerprint, format_1_repr
from zoo.retrieval.embedding import Embedder
from zoo.speech import Transcriber

Location = str | os.PathLike[str]


def run_job(
    model: Any,
    rows: Any,
    output: Any,
    share: tuple[Any, Any],
    retry_errors: bool,
    save_every: float,
    progress: bool | None,
    carry: Any,
    options: Mapping[str, Any],
) -> Summary:
    together = model.mesh is not None and model.mesh.is_multi_process
    index, count = _host_share(*((0, 1) if together and share == (None, None) else share))
    _check_saving(output, save_every)
    answerer, tasks = _set_up(model, rows, carry, **options)
    stored, paged = output_at(os.fspath(output), shared=count > 1), bool(options.get("pages"))
    with progress_bar("Rows", progress, unit="row") as bar:
        if not bar.disable:
            bar.reset(None if paged else _row_count(rows))
        job = Job(answerer, stored, bar, index, count, retry_errors, save_every)
        return job.run(tasks, _manifest(model, answerer, paged))


def embed_job(
    model: Any,
    rows: Any,
    output: Any,
    share: tuple[Any, Any],
    save_every: float,
    progress: bool | None,
    embedder: Embedder,
) -> Summary:
    if importlib.util.find_spec("pyarrow") is None:
        raise InputError("writing Parquet needs pyarrow: install the `parquet` extra, or pip install pyarrow")
    if model.mesh is not None and model.mesh.is_multi_process:
        raise InputError('an embedding job takes a copy of the model on each host; load it with mesh="local"')
    from zoo.retrieval.job import EmbeddingJob

    _check_saving(output, save_every)
    found = rows_in(rows)
    identity = _identity(model) | {"tokenizer": _processor_digests(model.processor)["tokenizer"]}
    with progress_bar("Rows", progress, unit="row") as bar:
        if not bar.disable:
            bar.reset(_row_count(rows))
        embed = functools.partial(model._embed_rows, embedder)
        return EmbeddingJob(embedder, embed, os.fspath(output), bar, *_host_share(*share), save_every).run(
            found, identity
        )


def _check_saving(output: Any, save_every: float) -> None:
    if not isinstance(save_every, numbers.Real) or not float(save_every) >= 0:
        raise InputError(f"save_every must be a number of seconds, 0 or more, not {save_every!r}")
    if not isinstance(output, str | os.PathLike) or not os.fspath(output):
        raise InputError(f"output must be a path or a URL, not {output!r}")


def generate_rows(model: Any, rows: Any, carry: Any, options: Mapping[str, Any]) -> Iterator[Record]:
    return answer_rows(*_set_up(model, rows, carry, **options))


def _set_up(
    model: Any,
    rows: Any,
    carry: Any,
    *,
    slots: int | None = None,
    system: str | None = None,
    media_root: Location | None = None,
    allow_urls: bool = False,
    pages: bool = False,
    language: str | None = None,
    segment_seconds: float | None = None,
    **options: Any,
) -> tuple[Answerer, Iterator[Task]]:
    tasks, transcriber = _tasks(rows, carry), Transcriber.of(language, segment_seconds)
    if media_root is None:
        media_root = os.path.dirname(os.path.expanduser(rows)) if isinstance(rows, str | os.PathLike) else ""
    rendering, settings = split_options(model.defaults, options)
    if settings.probed:
        raise InputError("a job cannot record or edit values; generate_batch can")
    if pages and rendering.image_options.get("page") is not None:
        raise InputError("pages=True reads every page, so the image option page does not go with it")
    processor = JobProcessor(**vars(model.processor), files=MediaFiles(os.fspath(media_root), allow_urls))
    engine = model._engine(options, planned=True, slots=None if slots is None else whole_number("slots", slots))
    if slots is not None:
        engine.room.overrule()
    if engine.room.spare([(1, 1)]) < 0:
        plan = model.plan(context=1, pixels=1)
        raise MemoryPlanError(f"not even one short row fits: {plan}\nFree some memory, or set slots to try anyway.")
    settings = dataclasses.replace(settings, seed=settings.seed or 0)
    answerer = Answerer(engine, settings, processor, rendering, system, transcriber)
    return answerer, by_page(tasks, processor.files) if pages else tasks


def _tasks(rows: Any, carry: Any) -> Iterator[Task]:
    names = [carry] if isinstance(carry, str) else carry or ()
    if not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
        raise InputError(f"carry must be a list of the names of fields, not {carry!r}")
    if own := [name for name in names if name in REQUEST_KEYS]:
        raise InputError(f'"{own[0]}" is always read, so it cannot be in carry')
    return read_tasks(rows_in(rows), frozenset(names))


def _row_count(rows: Any) -> int | None:
    """Only where it costs little: a pipe can be read just once, and a bucket charges for it."""
    if isinstance(rows, str | os.PathLike):
        return sum(1 for _ in rows_in(rows)) if os.path.isfile(rows) else None
    return len(rows) if hasattr(rows, "__len__") else None


def _host_share(index: int | None, count: int | None) -> tuple[int, int]:
    if index is None and count is None:
        return jax.process_index(), jax.process_count()
    if index is None or count is None:
        raise InputError("give both the host index and the host count, or neither")
    if not isinstance(index, numbers.Integral) or not 0 <= index < whole_number("host_count", count):
        raise InputError(f"the host index must be from 0 to {count - 1} for {count} hosts, not {index!r}")
    return int(index), int(count)


def _manifest(model: Any, answerer: Answerer, paged: bool) -> Manifest:
    def in_format_1() -> dict[str, Any]:
        files = model.origin.files if model.origin else {"config": format_1_repr(model.config)}
        digests = {name: digest(content) for name, content in files.items() if name not in EMBEDDING_FILES}
        return kind | {"weights": bit_sum_fingerprint(model.params)} | digests

    kind = {"family": model.config.family, "dtype": model.dtype.name}
    vocab = model.config.decoder.vocab_size
    settings = describe_settings(answerer.settings, answerer.rendering, answerer.system, vocab)
    usual = vars(Transcriber())
    settings |= {name: value for name, value in vars(answerer.transcriber).items() if value != usual[name]}
    settings |= {"pages": True} if paged else {}
    # Only the first host would ask for it, and a fingerprint takes all of them.
    earlier = in_format_1().copy if answerer.engine.runner.spans_processes else in_format_1
    return Manifest(_identity(model) | _processor_digests(model.processor), settings, earlier)


def _identity(model: Any) -> dict[str, Any]:
    digests = {"weights": fingerprint(model.params), "config": fingerprint(model.config)}
    return {"family": model.config.family, "dtype": model.dtype.name} | digests


def _processor_digests(processor: Processor) -> dict[str, Any]:
    tokenizer, template, sight = processor.tokenizer, processor.template, processor.sight
    files = tokenizer.files if tokenizer else {}
    return {
        "tokenizer": tokenizer and digest(*(files[name] for name in sorted(files.keys() - unread_files(files)))),
        "chat template": template and fingerprint([template.sources, template.tokens]),
        "media settings": sight and fingerprint(sight),
    }
