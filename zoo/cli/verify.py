"""`zoo verify`: a checkpoint beside transformers or diffusers, layer by layer."""

import argparse
from typing import Any

import zoo
from zoo.cli.options import add_checkpoint_arguments

DIFFERS = 3


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "verify",
        help="compare a checkpoint with transformers or diffusers",
        description="Run a checkpoint here and in transformers or diffusers, and name the first layer that differs. "
        "Needs the `reference` extra.",
        epilog=f"The exit status is 0 if every step agrees, {DIFFERS} if one differs, and 1 if nothing was compared.",
    )
    add_checkpoint_arguments(parser)
    parser.add_argument("--prompt", metavar="TEXT", help="in place of the built-in conversation")
    parser.add_argument("--image", metavar="F", help="a file or URL, in place of the built-in picture")
    parser.add_argument("--audio", metavar="F", help="a file or URL, in place of the built-in sound")
    parser.add_argument("--tolerance", type=float, metavar="N", help="the largest relative error of a step (1e-4)")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    names = "prompt", "image", "audio", "tolerance", "revision", "subfolder", "overrides"
    result = zoo.verify(args.model, **{name: value for name in names if (value := getattr(args, name)) is not None})
    print(result)
    return 0 if result.passed else DIFFERS
