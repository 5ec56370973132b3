"""Arguments that several commands share."""

import argparse
import os
from collections.abc import Iterable
from typing import Any

import zoo
from zoo.configs.fields import load_json
from zoo.errors import InputError

ROWS = "a JSON Lines, CSV or Parquet file, a pattern in quotes, or a folder; on a disk or in a bucket"
_SAMPLING = {
    "max_new_tokens": (int, "the longest reply"),
    "temperature": (float, "0 always takes the likeliest token"),
    "top_k": (int, "draw from this many tokens"),
    "top_p": (float, "draw from the likeliest tokens that have this probability together"),
    "min_p": (float, "drop tokens less likely than this share of the likeliest"),
    "repetition_penalty": (float, "above 1 discourages tokens of the prompt and the reply"),
    "presence_penalty": (float, "above 0 discourages tokens of the reply"),
    "seed": (int, "makes sampling repeatable"),
}
_MEMORY_FLAGS = {
    "disk_experts": "leave routed experts in the checkpoint, behind a cache on the device",
    "pin_experts": "feed that cache from a copy in pinned host memory",
}
_MEMORY_COUNTS = {
    "expert_cache_size": "that cache's experts in each layer",
    "disk_expert_read_threads": "threads that read missed experts",
    "cpu_expert_layers": "compute the routed experts of the first N layers on the CPU",
}


def add_checkpoint_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub id or a folder")
    parser.add_argument("--revision", help="a branch, tag or commit on the hub")
    parser.add_argument("--subfolder", help="the checkpoint's folder inside MODEL")
    parser.add_argument("--overrides", type=json_object, metavar="JSON", help="keys of config.json to change")


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    add_checkpoint_arguments(parser)
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), help="the default suits the device")
    parser.add_argument("--mesh", help='such as "data=2,expert=4", "local" or "single"; by default every device')
    group = parser.add_argument_group("memory (language models)")
    group.add_argument(
        "--quantize", choices=("int8", "mixed4", "int4"), help="hold the decoder's matrices in fewer bits"
    )
    for name, text in _MEMORY_FLAGS.items():
        group.add_argument("--" + name.replace("_", "-"), action="store_true", default=None, help=text)
    for name, text in _MEMORY_COUNTS.items():
        group.add_argument("--" + name.replace("_", "-"), type=int, metavar="N", help=text)
    group.add_argument("--no-check-memory", action="store_true", help="load even if the memory plan does not fit")


def model_options(args: argparse.Namespace) -> dict[str, Any]:
    names = "dtype", "revision", "subfolder", "overrides", "mesh", "quantize", *_MEMORY_FLAGS, *_MEMORY_COUNTS
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def load_model(args: argparse.Namespace) -> Any:
    return zoo.load(args.model, check_memory=not args.no_check_memory, **model_options(args))


def load_language_model(args: argparse.Namespace) -> "zoo.Model":
    model = load_model(args)
    if not isinstance(model, zoo.Model):
        raise InputError(f"{args.model} is a VAE, not a language model; see `zoo vae`")
    return model if args.adapter is None else model.with_adapter(args.adapter)


def add_generation_arguments(parser: argparse.ArgumentParser, *, stats: bool = True) -> None:
    parser.add_argument("--adapter", help="a LoRA adapter in PEFT's format: a hub id or a folder")
    parser.add_argument("--system", help="a system message")
    parser.add_argument("--max-pixels", type=int, help="the largest area at which an image or frame is seen")
    parser.add_argument("--page", type=int, metavar="N", help="the page of a PDF or TIFF file to look at, from 1")
    parser.add_argument("--dpi", type=int, metavar="N", help="how finely a PDF is drawn (200)")
    if stats:
        parser.add_argument("--stats", action="store_true", help="print token counts and speed to stderr")
    group = parser.add_argument_group("generation (the defaults are the checkpoint's)")
    for name, (kind, text) in _SAMPLING.items():
        group.add_argument("--" + name.replace("_", "-"), type=kind, metavar="N", help=text)
    group.add_argument("--stop", action="append", metavar="TEXT", help="end the reply here; may be repeated")
    group.add_argument("--json-schema", type=_schema, metavar="F", help="answer in JSON: a schema's file, or its text")
    group.add_argument("--choice", action="append", dest="choices", metavar="TEXT", help="an allowed answer; repeat it")
    group.add_argument(
        "--speculate", choices=("ngram", "mtp"), help="draft tokens from the prompt, or with the model's head"
    )
    group.add_argument("--thinking", action=argparse.BooleanOptionalAction, help="reason first, shown on stderr")
    group.add_argument("--reasoning-effort", metavar="LEVEL", help="for templates that take one, as Qwen3.8's")


def add_speech_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--language", help="what is spoken, by name or code; by default the model finds it")
    parser.add_argument("--segment-seconds", type=float, metavar="S", help="the longest part of a recording (30)")


def add_column_argument(parser: argparse.ArgumentParser, example: str) -> None:
    text = f"the column that holds a field, such as {example}; may be repeated"
    parser.add_argument("--column", action="append", type=_field_and_column, metavar="FIELD=NAME", help=text)


def columns_option(args: argparse.Namespace) -> dict[str, list[str]]:
    columns: dict[str, list[str]] = {}
    for field, name in args.column or ():
        columns.setdefault(field, []).append(name)
    return columns


def check_files(names: Iterable[str]) -> None:
    """Before the model, which may take minutes to load."""
    for name in names:
        if ":" not in name and not os.path.exists(os.path.expanduser(name)):
            raise InputError(f"cannot read {name}: No such file or directory")


def generation_options(args: argparse.Namespace) -> dict[str, Any]:
    budget = {"max_pixels": args.max_pixels}
    names = *_SAMPLING, "stop", "json_schema", "choices", "speculate", "reasoning_effort"
    options = {name: getattr(args, name) for name in names}
    paging = {"page": args.page, "dpi": args.dpi}
    return options | {"enable_thinking": args.thinking, "image_options": budget | paging, "video_options": budget}


def _field_and_column(text: str) -> tuple[str, str]:
    field, _, name = text.partition("=")
    if not field or not name:
        raise argparse.ArgumentTypeError(f"{text!r} is not a field and its column, such as image=photo")
    return field, name


def _schema(text: str) -> dict[str, Any]:
    if text.lstrip().startswith("{"):
        return json_object(text)
    try:
        with open(text, "rb") as file:
            return json_object(file.read())
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot read {text}: {error.strerror}") from None


def json_object(text: str | bytes) -> dict[str, Any]:
    try:
        value = load_json(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("must be a JSON object")
    return value
