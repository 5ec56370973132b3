"""Setting a job up for a model: its rows, its slots, and what its output is known by."""

import dataclasses
import functools
import numbers
import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from zoo.arguments import whole_number
from zoo.checkpoint.source import EMBEDDING_FILES, unread_files
from zoo.data.columns import TO_ANSWER, TO_EMBED, Columns
from zoo.data.folders import suffix_of
from zoo.data.reader import WORKBOOKS, Source, open_rows
from zoo.data.storage import exists, file_system
from zoo.data.tables import parquet_module
from zoo.display import progress_bar
from zoo.engine.settings import split_options
from zoo.errors import InputError, MemoryPlanError
from zoo.inputs.processor import Processor
from zoo.jobs.answering import Answerer
from zoo.jobs.export import check_format, export_results
from zoo.jobs.job import Job, Summary, answer_rows
from zoo.jobs.manifest import Manifest, describe_settings
from zoo.jobs.media import JobProcessor, MediaFiles
from zoo.jobs.outputs import output_at, records_of
from zoo.jobs.pages import by_page
from zoo.jobs.rows import REQUEST_KEYS, Record, Task, read_tasks
from zoo.models.fingerprint import bit_sum_fingerprint, digest, fingerprint, format_1_repr
from zoo.retrieval.embedding import Embedder
from zoo.speech import Transcriber

Location = str | os.PathLike[str]


def rows_to_answer(
    rows: Any, prompt: str | None, columns: Any, carry: Any, *, stored: bool = True, strict: bool = False
) -> Source:
    """Being `strict` is for a command, which can still spare itself the loading of a model."""
    layout = Columns(
        TO_ANSWER._replace(copies=stored, as_given=not stored, strict=strict), columns, carry, prompt=prompt
    )
    for name in layout.carry.intersection(REQUEST_KEYS):
        raise InputError(f'"{name}" is always read, so it cannot be in carry')
    return open_rows(rows, layout)


def rows_to_embed(rows: Any, text: str | None, columns: Any, carry: Any) -> Source:
    parquet_module("writing")
    return open_rows(rows, Columns(TO_EMBED, columns, carry, text=text))


def check_output(source: Source, output: Any, hosts: int = 1) -> str:
    """Returns where the records go. If that is not `output`, they are exported to it at the end."""
    records = records_of(output := _location(output))
    if file_system(records) in map(file_system, source.files):
        raise InputError(f"{records} is the output, so it cannot be among the input files")
    if suffix_of(output) in WORKBOOKS:
        warnings.warn(f"{output} will hold JSON Lines; for a spreadsheet, end its name in .csv", stacklevel=2)
    if records != output:
        check_format(output)
        if hosts > 1:
            raise InputError(f"several hosts write a folder, not {output}; make a table of it with `zoo export`")
        if exists(output) and not exists(records):
            raise InputError(f"{output} exists, but no {records} shows that a job made it; use a new output")
    return records


def run_job(
    model: Any,
    source: Source,
    output: Any,
    share: tuple[Any, Any],
    retry_errors: bool,
    save_every: float,
    progress: bool | None,
    options: Mapping[str, Any],
) -> Summary:
    together = model.mesh is not None and model.mesh.is_multi_process
    index, count = _host_share(*((0, 1) if together and share == (None, None) else share))
    _check_saving(save_every)
    records = check_output(source, output, count)
    answerer, tasks = _set_up(model, source, **options)
    stored, paged = output_at(records, shared=count > 1), bool(options.get("pages"))
    with progress_bar("Rows", progress, unit="row") as bar:
        if not bar.disable:
            bar.reset(None if paged else source.count())
        job = Job(answerer, stored, bar, index, count, retry_errors, save_every)
        summary = job.run(tasks, _manifest(model, answerer, source, paged))
    if records != os.fspath(output) and not (together and jax.process_index()):
        export_results(records, output, overwrite=True)
    return summary


def embed_job(
    model: Any,
    source: Source,
    output: Any,
    share: tuple[Any, Any],
    save_every: float,
    progress: bool | None,
    embedder: Embedder,
) -> Summary:
    if model.mesh is not None and model.mesh.is_multi_process:
        raise InputError('an embedding job takes a copy of the model on each host; load it with mesh="local"')
    from zoo.retrieval.job import EmbeddingJob

    _check_saving(save_every)
    identity = _identity(model) | {"tokenizer": _processor_digests(model.processor)["tokenizer"]}
    with progress_bar("Rows", progress, unit="row") as bar:
        if not bar.disable:
            bar.reset(source.count())
        embed = functools.partial(model._embed_rows, embedder)
        job = EmbeddingJob(embedder, embed, source, _location(output), bar, *_host_share(*share), save_every)
        return job.run(identity)


def _check_saving(save_every: float) -> None:
    if not isinstance(save_every, numbers.Real) or not float(save_every) >= 0:
        raise InputError(f"save_every must be a number of seconds, 0 or more, not {save_every!r}")


def _location(output: Any) -> str:
    if not isinstance(output, str | os.PathLike) or not os.fspath(output):
        raise InputError(f"output must be a path or a URL, not {output!r}")
    return os.fsdecode(output)


def generate_rows(model: Any, source: Source, options: Mapping[str, Any]) -> Iterator[Record]:
    return answer_rows(*_set_up(model, source, **options))


def _set_up(
    model: Any,
    source: Source,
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
    tasks, transcriber = read_tasks(source.rows, source.columns.only_data), Transcriber.of(language, segment_seconds)
    media_root = source.root if media_root is None else media_root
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


def _host_share(index: int | None, count: int | None) -> tuple[int, int]:
    if index is None and count is None:
        return jax.process_index(), jax.process_count()
    if index is None or count is None:
        raise InputError("give both the host index and the host count, or neither")
    if not isinstance(index, numbers.Integral) or not 0 <= index < whole_number("host_count", count):
        raise InputError(f"the host index must be from 0 to {count - 1} for {count} hosts, not {index!r}")
    return int(index), int(count)


def _manifest(model: Any, answerer: Answerer, source: Source, paged: bool) -> Manifest:
    def in_format_1() -> dict[str, Any]:
        files = model.origin.files if model.origin else {"config": format_1_repr(model.config)}
        digests = {name: digest(content) for name, content in files.items() if name not in EMBEDDING_FILES}
        return kind | {"weights": bit_sum_fingerprint(model.params)} | digests

    kind = {"family": model.config.family, "dtype": model.dtype.name}
    vocab = model.config.decoder.vocab_size
    settings = describe_settings(answerer.settings, answerer.rendering, answerer.system, vocab)
    usual = vars(Transcriber())
    settings |= {name: value for name, value in vars(answerer.transcriber).items() if value != usual[name]}
    settings |= source.columns.settings | ({"pages": True} if paged else {})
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
