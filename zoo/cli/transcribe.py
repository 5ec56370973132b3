"""`zoo transcribe`: one recording to its text, or many to a file of results."""

import argparse
import sys
from typing import Any

from zoo.cli.batch import JOB_OPTIONS, OUTPUT, add_job_arguments, add_media_job_arguments, run_method
from zoo.cli.options import (
    add_column_argument,
    add_model_arguments,
    add_speech_arguments,
    check_files,
    columns_option,
    load_language_model,
)
from zoo.errors import InputError


def add_parser(commands: Any) -> None:
    description = "Write down a recording. With OUT, all those of a folder or a table, as a job that can be resumed."
    parser = commands.add_parser("transcribe", help="write down recordings", description=description)
    add_model_arguments(parser)
    parser.add_argument("audio", metavar="IN", help="a sound or video file, or its URL; with OUT, a folder or a table")
    parser.add_argument("output", metavar="OUT", nargs="?", help=OUTPUT)
    add_speech_arguments(parser)
    parser.add_argument("--system", help="names and terms that the model should expect")
    parser.add_argument("--start", type=float, metavar="S", help="skip what comes before this second")
    parser.add_argument("--end", type=float, metavar="S", help="skip what comes after this second")
    parser.add_argument("--max-new-tokens", type=int, metavar="N", help="the most for one segment")
    parser.add_argument("--times", action="store_true", help="a line for each segment: start, end and text, by tabs")
    parser.add_argument("--adapter", help="a LoRA adapter in PEFT's format: a hub id or a folder")
    add_column_argument(parser, "audio=clip")
    add_job_arguments(parser)
    add_media_job_arguments(parser)
    parser.set_defaults(run=run, default_of=parser.get_default)


def run(args: argparse.Namespace) -> int:
    options = {name: getattr(args, name) for name in ("language", "segment_seconds", "system", "max_new_tokens")}
    options["audio_options"] = {"start": args.start, "end": args.end}
    return _print_one(args, options) if args.output is None else _run_job(args, options)


def _run_job(args: argparse.Namespace, options: dict[str, Any]) -> int:
    from zoo.api.jobs import check_output
    from zoo.data.columns import TO_TRANSCRIBE, Columns
    from zoo.data.reader import open_rows

    if args.times:
        raise InputError('--times is for one recording; the records in OUT have their times in "segments"')
    source = open_rows(args.audio, Columns(TO_TRANSCRIBE, columns_option(args), args.carry))
    check_output(source, args.output, args.host_count or 1)
    return run_method("run_job", source, args, options | {name: getattr(args, name) for name in JOB_OPTIONS})


def _print_one(args: argparse.Namespace, options: dict[str, Any]) -> int:
    from zoo.data.reader import holds_rows

    if holds_rows(args.audio):
        raise InputError(f"{args.audio} is not one recording, so give OUT too: a file for the transcripts")
    for name in ("column", "carry", *JOB_OPTIONS):
        if getattr(args, name) != args.default_of(name):
            raise InputError(f"--{name.replace('_', '-')} is an option of a job, so give OUT too")
    check_files([args.audio])
    result = load_language_model(args).transcribe(args.audio, **options)
    lines = (f"{one.start:.2f}\t{one.end:.2f}\t{' '.join(one.text.split())}" for one in result.segments)
    print("\n".join(lines) if args.times else result.text)
    for one in result.segments:
        if one.finish_reason == "length":
            print(f"[the text from {one.start:.2f} s on is cut off; see --max-new-tokens]", file=sys.stderr)
    return 0
