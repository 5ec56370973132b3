"""`zoo chat`: a conversation in the terminal."""

import argparse
import contextlib
import os
import sys
from typing import Any

from zoo.cli.generate import print_reply
from zoo.cli.options import add_generation_arguments, add_model_arguments, generation_options, load_language_model
from zoo.errors import InputError

_HELP = "/image F and /video F attach a file to the next message; /reset starts again; /quit or Ctrl-D leaves."


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("chat", help="talk with a model", description=f"Talk with a model. {_HELP}")
    add_model_arguments(parser)
    add_generation_arguments(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  Importing it gives `input` line editing.
    conversation = load_language_model(args).chat(system=args.system, **generation_options(args))
    opening = list(conversation.messages)
    attached: dict[str, list[str]] = {"/image": [], "/video": []}
    print(_HELP, file=sys.stderr)
    while (line := _next_line()) != "/quit":
        command, _, argument = line.partition(" ")
        if command in attached:
            # Terminals quote a file that is dragged in.
            attached[command].append(os.path.expanduser(argument.strip().strip("'\"")))
        elif line:
            images, videos = attached.values()
            attached = {command: [] for command in attached}
            try:
                if line == "/reset":
                    conversation.messages = list(opening)
                else:
                    print_reply(conversation.stream(line, images=images, videos=videos), stats=args.stats)
            except InputError as error:
                print(f"zoo: {error}", file=sys.stderr)
            except KeyboardInterrupt:
                print("\n[interrupted; that turn is forgotten]", file=sys.stderr)


def _next_line() -> str:
    try:
        return input("> " if sys.stdin.isatty() else "").strip()
    except EOFError:
        return "/quit"
