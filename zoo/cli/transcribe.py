"""`zoo transcribe`: one recording to its text."""

import argparse
import sys
from typing import Any

from zoo.cli.options import add_model_arguments, add_speech_arguments, check_files, load_language_model


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "transcribe", help="write down a recording", description="Write down a recording. For many, see `zoo batch`."
    )
    add_model_arguments(parser)
    parser.add_argument("audio", metavar="FILE", help="a sound or video file, or its URL")
    add_speech_arguments(parser)
    parser.add_argument("--system", help="names and terms that the model should expect")
    parser.add_argument("--start", type=float, metavar="S", help="skip what comes before this second")
    parser.add_argument("--end", type=float, metavar="S", help="skip what comes after this second")
    parser.add_argument("--max-new-tokens", type=int, metavar="N", help="the most for one segment")
    parser.add_argument("--times", action="store_true", help="a line for each segment: start, end and text, by tabs")
    parser.add_argument("--adapter", help="a LoRA adapter in PEFT's format: a hub id or a folder")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    check_files([args.audio])
    options = {name: getattr(args, name) for name in ("language", "segment_seconds", "system", "max_new_tokens")}
    model = load_language_model(args)
    result = model.transcribe(args.audio, audio_options={"start": args.start, "end": args.end}, **options)
    lines = (f"{one.start:.2f}\t{one.end:.2f}\t{' '.join(one.text.split())}" for one in result.segments)
    print("\n".join(lines) if args.times else result.text)
    for one in result.segments:
        if one.finish_reason == "length":
            print(f"[the text from {one.start:.2f} s on is cut off; see --max-new-tokens]", file=sys.stderr)
