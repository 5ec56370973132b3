"""`zoo export`: a job's records as a table."""

import argparse
from typing import Any

import zoo


def add_parser(commands: Any) -> None:
    description = "Write the records of a job as one table. Each key of its JSON answers gets a column."
    parser = commands.add_parser("export", help="write a job's results as CSV or Parquet", description=description)
    parser.add_argument("results", metavar="RESULTS", help="the job's output: a file, or a folder of parts")
    parser.add_argument("table", metavar="TABLE", help="a path or bucket URL that ends in .csv, .tsv or .parquet")
    parser.add_argument("--overwrite", action="store_true", help="replace the table if it exists")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    zoo.export_results(args.results, args.table, overwrite=args.overwrite)
