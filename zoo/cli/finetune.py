"""`zoo finetune`: train on a file of conversations."""

import argparse
import os
from typing import Any

import zoo
from zoo.cli.options import ROWS, add_column_argument, add_model_arguments, columns_option, load_language_model
from zoo.errors import InputError

_RECIPE = {
    "epochs": (float, "passes over the data (1)"),
    "steps": (int, "optimiser steps, in place of --epochs"),
    "batch_size": (int, "examples run together (4)"),
    "accumulate": (int, "batches whose gradients make one step (1)"),
    "learning_rate": (float, "the peak (2e-4 for LoRA, else 2e-5)"),
    "warmup": (float, "the share of steps over which the rate rises (0.05)"),
    "weight_decay": (float, "on matrices (0)"),
    "clip": (float, "the largest gradient norm (1)"),
    "balance_weight": (float, "the weight of the routers' balancing loss (0.001)"),
    "max_length": (int, "a longer example is an error (4096)"),
    "max_pixels": (int, "the largest area at which an image or frame is seen"),
    "seed": (int, "of the data's order and the adapter's start (0)"),
    "save_every": (int, "steps between checkpoints (100)"),
    "validate_every": (int, "steps between passes over --validation (as --save-every)"),
    "beta": (float, "how near DPO stays to the model without its adapter, for rows with chosen and rejected (0.1)"),
}


def add_parser(commands: Any) -> None:
    description = "Train on the assistant's turns of conversations. The same command again carries on where it stopped."
    parser = commands.add_parser("finetune", help="train on a file of conversations", description=description)
    add_model_arguments(parser)
    parser.add_argument("data", metavar="DATA.jsonl", help=ROWS)
    parser.add_argument("out_dir", metavar="OUT_DIR", help="a folder or gs:// URL, for the log, checkpoints and result")
    parser.add_argument("--validation", metavar="ROWS", help="rows whose loss is logged, and not learnt")
    parser.add_argument("--prompt", metavar="TEXT", help='for every row, with its columns: "Is the {part} damaged?"')
    parser.add_argument("--completion", metavar="TEXT", help='the answer to learn, likewise: "{verdict}"')
    add_column_argument(parser, "image=photo")
    existing = parser.add_mutually_exclusive_group()
    existing.add_argument("--resume", action="store_true", help="carry on although the data or settings have changed")
    existing.add_argument("--overwrite", action="store_true", help="remove the run in OUT_DIR and start again")
    group = parser.add_argument_group("what trains (by default every weight)")
    group.add_argument("--adapter", help="train this LoRA adapter further: a hub id or a folder")
    group.add_argument("--lora-rank", type=int, metavar="N", help="train a new LoRA adapter of this rank")
    group.add_argument("--lora-alpha", type=float, metavar="N", help="by default twice the rank")
    targets = "such as q_proj, experts, visual or all-linear (the default); may be repeated"
    group.add_argument("--lora-target", action="append", metavar="PATTERN", help=targets)
    group.add_argument("--freeze", action="append", metavar="PATTERN", help="such as tower or router; may be repeated")
    group = parser.add_argument_group("recipe")
    for name, (kind, text) in _RECIPE.items():
        group.add_argument("--" + name.replace("_", "-"), type=kind, metavar="N", help=text)
    group.add_argument("--pack", action="store_true", help="join a batch's examples, in place of padding each")
    group.add_argument("--no-remat", action="store_true", help="keep every layer's activations: faster, if they fit")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from zoo.api.finetuning import rows_to_learn

    if args.lora_rank is None and (args.lora_alpha is not None or args.lora_target):
        raise InputError("--lora-alpha and --lora-target need --lora-rank")
    # Before the model, which may take minutes to load.
    data, validation = rows_to_learn(args.data, args.validation, args.prompt, args.completion, columns_option(args))
    model = load_language_model(args)
    if args.lora_rank is not None:
        targets = args.lora_target or "all-linear"
        model = model.with_lora(args.lora_rank, alpha=args.lora_alpha, targets=targets, seed=args.seed or 0)
    options = {name: getattr(args, name) for name in (*_RECIPE, "freeze", "resume", "overwrite", "pack")}
    options |= {"validation": validation, "base_model": args.model, "remat": not args.no_remat}
    zoo.finetune(model, data, args.out_dir, **options)
    print(os.path.join(args.out_dir, "adapter" if args.lora_rank or args.adapter else "model"))
