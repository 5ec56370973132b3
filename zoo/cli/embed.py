"""`zoo embed`: a file of texts to a folder of vectors, resumable."""

import argparse
from typing import Any

from zoo.cli.batch import SOME_ROWS_FAILED, add_job_arguments, run_method
from zoo.cli.options import ROWS, add_column_argument, add_model_arguments, columns_option


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "embed",
        help="embed every row of a file",
        description="Embed every row of a table. The same command resumes a job that was stopped.",
        epilog=f"The exit status is {SOME_ROWS_FAILED} if some rows could not be embedded.",
    )
    add_model_arguments(parser)
    parser.add_argument("input", metavar="IN", help=ROWS)
    parser.add_argument("output", metavar="OUT", help="a folder, which gets Parquet files")
    parser.add_argument("--text", metavar="TEXT", help='make each text of its row\'s columns: "{title}: {body}"')
    add_column_argument(parser, "text=body or id=sku")
    parser.add_argument("--prompt-name", metavar="NAME", help='one of the checkpoint\'s prompts, such as "query"')
    parser.add_argument("--prompt", metavar="TEXT", help="put this before each text instead")
    parser.add_argument("--dimensions", type=int, metavar="N", help="keep only the first of them")
    parser.add_argument(
        "--max-tokens", type=int, metavar="N", help="cut longer texts; by default the checkpoint's limit"
    )
    parser.add_argument("--adapter", help="a LoRA adapter in PEFT's format: a hub id or a folder")
    add_job_arguments(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from zoo.api.jobs import rows_to_embed

    source = rows_to_embed(args.input, args.text, columns_option(args), args.carry)
    names = "prompt_name prompt dimensions max_tokens host_index host_count save_every progress"
    return run_method("embed_job", source, args, {name: getattr(args, name) for name in names.split()})
