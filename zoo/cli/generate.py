"""`zoo generate`: one prompt, one reply."""

import argparse
import io
import sys
from typing import Any

import zoo
from zoo.cli.options import (
    add_generation_arguments,
    add_model_arguments,
    check_files,
    generation_options,
    load_language_model,
)
from zoo.errors import InputError

MAX_PROMPT_BYTES = 64 * 2**20


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("generate", help="answer one prompt", description="Answer one prompt.")
    add_model_arguments(parser)
    parser.add_argument("prompt", metavar="PROMPT", help="the text, or - to read it from standard input")
    for kind in ("--image", "--video", "--audio"):
        parser.add_argument(kind, action="append", metavar="F", help="a file or URL; may be repeated")
    parser.add_argument("--raw", action="store_true", help="continue the text, without the chat template")
    add_generation_arguments(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    prompt: Any = _read_stdin(raw=args.raw) if args.prompt == "-" else args.prompt
    if args.system is not None:
        prompt = [{"role": "system", "content": args.system}, {"role": "user", "content": prompt}]
    check_files([*(args.image or ()), *(args.video or ()), *(args.audio or ())])
    model = load_language_model(args)
    media = {"images": args.image, "videos": args.video, "audios": args.audio}
    stream = model.stream(prompt, **media, raw=args.raw, **generation_options(args))
    print_reply(stream, stats=args.stats)


def print_reply(stream: "zoo.Stream", *, stats: bool) -> None:
    """The answer goes to stdout, and everything else to stderr."""
    reasoning = False
    for piece in stream.pieces():
        if reasoning and not piece.reasoning:
            print("\n", file=sys.stderr)
        reasoning = piece.reasoning
        print(piece.text, end="", flush=True, file=sys.stderr if reasoning else sys.stdout)
    print(flush=True)
    reply = stream.reply
    if reply.finish_reason == "length":
        print(f"[cut off after {reply.new_tokens} tokens; see --max-new-tokens]", file=sys.stderr)
    if stats and reply.drafted_tokens:
        print(f"[{reply.accepted_tokens} of {reply.drafted_tokens} drafted tokens were right]", file=sys.stderr)
    if stats:
        print(
            f"[{reply.prompt_tokens} prompt tokens in {reply.prefill_seconds:.2f} s, {reply.new_tokens} new tokens "
            f"at {reply.tokens_per_second:.1f} tok/s, compiling included]",
            file=sys.stderr,
        )


def _read_stdin(*, raw: bool) -> str:
    """The line ends that close a file are no part of a question, but they are of a text to be continued."""
    content = sys.stdin.buffer.read(MAX_PROMPT_BYTES + 1)
    if len(content) > MAX_PROMPT_BYTES:
        raise InputError(f"standard input has more than the limit of {MAX_PROMPT_BYTES:,} bytes")
    encoding = "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    try:
        text = io.TextIOWrapper(io.BytesIO(content), encoding).read()
    except UnicodeDecodeError as error:
        raise InputError(f"standard input is not UTF-8 text (byte {error.start})") from None
    return text if raw else text.rstrip("\n")
