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
        description="Print a checkpoint's family, size and memory plan. Fails unless every tensor is accounted for.",
    )
    add_model_arguments(parser)
    group = parser.add_argument_group("the workload to plan for")
    group.add_argument("--context", type=int, metavar="N", help="tokens in a row, prompt and reply together")
    group.add_argument("--batch", type=int, metavar="N", help="rows at once")
    group.add_argument("--pixels", type=int, metavar="N", help="the area of the largest picture")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    report = zoo.inspect(args.model, context=args.context, batch=args.batch, pixels=args.pixels, **model_options(args))
    print(report, flush=True)
    if report.problems:
        raise CheckpointError("\n".join(report.problems))
