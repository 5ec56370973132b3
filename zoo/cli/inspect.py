"""`zoo inspect`: a checkpoint's family, size and tensors, without its weights."""

import argparse
from typing import Any

import zoo
from zoo.cli.options import add_model_arguments, model_options
from zoo.errors import CheckpointError


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "inspect",
        help="describe a checkpoint without fetching its weights",
        description="Print a checkpoint's family, parameters and memory. Fails unless every tensor is accounted for.",
    )
    add_model_arguments(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    report = zoo.inspect(args.model, **model_options(args))
    print(report, flush=True)
    if report.problems:
        raise CheckpointError("\n".join(report.problems))
