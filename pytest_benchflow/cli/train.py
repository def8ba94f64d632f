"""`pytest-benchflow train convert`: stored jobs as rows for trainers."""

import argparse
import sys
from pathlib import Path

from pytest_benchflow.cli import Handler
from pytest_benchflow.exports.training import FORMATS, TrainingSelection, convert, read_rollouts


def train(parser: argparse.ArgumentParser) -> Handler:
    """`train convert`: write the scored rollouts of some jobs as training rows."""
    actions = parser.add_subparsers(dest="action", required=True)
    command = actions.add_parser("convert", help="write scored rollouts as training rows, grouped by task")
    command.add_argument(
        "jobs", nargs="+", type=Path, metavar="JOB", help="of pytest-benchflow, Harbor or BenchFlow"
    )
    command.add_argument("--format", choices=FORMATS, default=FORMATS[0], help="default: %(default)s")
    command.add_argument(
        "-o", "--output", "--out", type=Path, required=True, help="JSON Lines; Parquet for verl-sft"
    )
    command.add_argument(
        "--min-reward", type=float, metavar="X", help="leave out rollouts with a lower reward"
    )
    command.add_argument("--per-call", action="store_true", help="a row for each call to the model")
    command.add_argument("--pairs", action="store_true", help="for branch-tree: chosen and rejected pairs")
    command.add_argument(
        "--controls", action="store_true", help="keep the oracle's and other controls' rollouts"
    )
    command.add_argument(
        "--per-job", action="store_true", help="measure advantages within each job, as within a policy step"
    )

    def handle(args: argparse.Namespace) -> int:
        selection = TrainingSelection(args.min_reward, args.controls, args.per_call, args.pairs, args.per_job)
        done = convert(read_rollouts(args.jobs), args.format, args.output, selection)
        print(
            f"Wrote {done.rows} {args.format} rows to {args.output}.",
            *done.remarks,
            sep="\n",
            file=sys.stderr,
        )
        return 0

    return handle
