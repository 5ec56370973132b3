"""The `zoo` command. Its modules import JAX only once a command runs, so that help is instant."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence

from zoo.cli import (
    batch,
    chat,
    demo,
    embed,
    evaluate,
    export,
    finetune,
    generate,
    inspect,
    serve,
    transcribe,
    vae,
    verify,
)
from zoo.errors import ZooError

INTERRUPTED = 130
_COMMANDS = demo, generate, chat, batch, export, serve, embed, transcribe, finetune, evaluate, inspect, verify, vae


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="zoo", description="Run open multimodal models in JAX.")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for command in _COMMANDS:
        command.add_parser(commands)
    args = parser.parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"zoo: warning: {message}", file=sys.stderr)
            return args.run(args) or 0
    except ZooError as error:
        print(f"zoo: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return INTERRUPTED
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would otherwise complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
