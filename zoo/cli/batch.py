"""`zoo batch`: a table or a folder of media to a file of results, resumable."""

import argparse
import contextlib
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any

from zoo.cli.options import (
    ROWS,
    add_column_argument,
    add_generation_arguments,
    add_model_arguments,
    add_speech_arguments,
    columns_option,
    generation_options,
    load_language_model,
)

SOME_ROWS_FAILED = 3
JOB_OPTIONS = "host_index", "host_count", "save_every", "progress", "media_root", "allow_urls", "retry_errors"
OUTPUT = "a .jsonl, .csv or .parquet file; for records in a bucket or from several hosts, a folder of parts"


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "batch",
        help="answer every row of a table, or every file of a folder",
        description="Answer every row of a table, or ask about every picture, video or recording of a folder. "
        "The same command resumes a job that was stopped.",
        epilog=f"The exit status is 0 if every row was answered, {SOME_ROWS_FAILED} if some have an error record, "
        "and anything else if the job did not reach its end.",
    )
    add_model_arguments(parser)
    parser.add_argument("input", metavar="IN", help=ROWS)
    parser.add_argument("output", metavar="OUT", help=OUTPUT)
    parser.add_argument("--prompt", metavar="TEXT", help='for every row, with its columns: "Is the {part} damaged?"')
    add_column_argument(parser, "image=photo or id=sku")
    parser.add_argument("--slots", type=int, metavar="N", help="rows decoded at once; by default as many as fit")
    add_job_arguments(parser)
    add_media_job_arguments(parser)
    parser.add_argument("--raw", action="store_true", help="continue each prompt, without the chat template")
    parser.add_argument("--pages", action="store_true", help="a record for each page of a row's PDF or TIFF file")
    add_speech_arguments(parser)
    cache = parser.add_mutually_exclusive_group()
    cache.add_argument("--compilation-cache", metavar="DIR", help="where compiled programs are kept for a restart")
    cache.add_argument("--no-compilation-cache", action="store_true", help="keep none")
    add_generation_arguments(parser, stats=False)
    parser.set_defaults(run=run)


def add_job_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--carry", action="append", metavar="FIELD", help="only copy this field; may be repeated")
    parser.add_argument("--host-index", type=int, metavar="I", help="this host's number; by default JAX's")
    parser.add_argument("--host-count", type=int, metavar="N", help="how many hosts share the rows; by default JAX's")
    parser.add_argument("--save-every", type=float, default=30.0, metavar="S", help="seconds between parts (30)")
    parser.add_argument("--progress", action=argparse.BooleanOptionalAction, help="by default terminals get a bar")


def add_media_job_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--media-root", metavar="DIR", help="where relative paths start; by default IN's folder")
    parser.add_argument("--allow-urls", action="store_true", help="fetch the http(s) URLs that rows name")
    parser.add_argument("--retry-errors", action="store_true", help="try again the rows that have an error record")


def run(args: argparse.Namespace) -> int:
    import jax

    from zoo.api.jobs import check_output, rows_to_answer

    source = rows_to_answer(args.input, args.prompt, columns_option(args), args.carry, strict=True)
    check_output(source, args.output, args.host_count or 1)
    if args.no_compilation_cache:
        jax.config.update("jax_enable_compilation_cache", False)
    elif args.compilation_cache:
        _keep_compiled_programs(args.compilation_cache)
    names = *JOB_OPTIONS, "slots", "raw", "system", "pages", "language", "segment_seconds"
    options = {name: getattr(args, name) for name in names} | generation_options(args)
    return run_method("run_job", source, args, options)


def run_method(name: str, source: Any, args: argparse.Namespace, options: dict[str, Any]) -> int:
    """Loads the model, which may take minutes, and runs its job of this name on rows that are already open."""
    import jax

    if args.mesh is None and jax.process_count() > 1 and not (args.disk_experts or args.cpu_expert_layers):
        args.mesh = "local"
    model = load_language_model(args)
    with _saving_when_terminated():
        summary = getattr(model, name)(source, args.output, **options)
    print(summary, file=sys.stderr)
    return SOME_ROWS_FAILED if summary.failed else 0


def _keep_compiled_programs(folder: str) -> None:
    import jax

    from zoo.compiling import keep_programs_in
    from zoo.data.storage import scheme_of

    if not scheme_of(folder):
        try:
            os.makedirs(folder, exist_ok=True)
        except OSError as error:
            warnings.warn(f"compiled programs cannot be kept in {folder}: {error.strerror}", stacklevel=2)
            return
    keep_programs_in(folder)
    # A job has dozens of programs that are each too quick for JAX to keep by default.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@contextlib.contextmanager
def _saving_when_terminated() -> Iterator[None]:
    """A preemptible machine gets SIGTERM shortly before it goes, which is time enough to write a last part."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    earlier = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier)
