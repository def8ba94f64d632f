"""`pytest-benchflow convert`: tasks from another benchmark, through an adapter."""

import argparse
from collections import Counter
from itertools import islice
from pathlib import Path

from pydantic import BaseModel

from pytest_benchflow.cli import Handler
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.files import to_json, write_atomically
from pytest_benchflow.jobs.tables import printable
from pytest_benchflow.sources.adapters.convert import ADAPTERS, Converted, convert_benchmark
from pytest_benchflow.sources.reading import read_model

REPORT_FILE = "conversion.json"


class _Report(BaseModel):
    """The content of conversion.json."""

    schema_version: int = 1
    adapter: str
    tasks: list[Converted]


def convert(parser: argparse.ArgumentParser) -> Handler:
    """`convert`: write another benchmark's tasks, with a report of what became of each."""
    parser.add_argument("adapter", help=", ".join(ADAPTERS.names()))
    parser.add_argument("source", nargs="?", type=Path, help="the benchmark's own files")
    parser.add_argument("-o", "--output", type=Path, help="default: tasks/ADAPTER")
    parser.add_argument("--only", action="append", default=[], metavar="GLOB", help="tasks of this name")
    parser.add_argument("--limit", type=int, metavar="N", help="the first N tasks")
    parser.add_argument("--option", action="append", default=[], metavar="K=V", help="one of the adapter's")
    return _convert


def _convert(args: argparse.Namespace) -> int:
    if not all("=" in option for option in args.option):
        raise ConfigError("--option: takes KEY=VALUE. Give one pair each time.")
    if args.limit is not None and args.limit < 1:
        raise ConfigError("--limit: must be 1 or more.")
    output = args.output or Path("tasks", args.adapter)
    options = dict(option.split("=", 1) for option in args.option)
    earlier = read_model(_Report, output / REPORT_FILE).tasks if (output / REPORT_FILE).is_file() else []
    tasks = list(islice(convert_benchmark(args.adapter, args.source, output, options, args.only), args.limit))
    if not tasks:
        raise ConfigError(f"{args.adapter} found no task to convert. Check the source, and --only.")
    written = sum(task.written for task in tasks)
    lines = [f"{task.name}: not written. {task.problem}" for task in tasks if not task.written]
    lines.append(f"Tasks written: {written} of {len(tasks)}, in {output}")
    unverified: Counter[str] = Counter()
    for task in tasks:
        unverified.update(task.unverified)
    if unverified:
        lines.append("Not verified:")
        lines += [f"  {text} ({count} of {written})" for text, count in unverified.items()]
    if written:
        # The report also covers what earlier runs left in this folder.
        entries = {task.name: task for task in earlier if task.written and (output / task.name).is_dir()}
        entries |= {task.name: task for task in tasks if task.written or task.name not in entries}
        report = _Report(adapter=args.adapter, tasks=list(entries.values())).model_dump()
        write_atomically(output / REPORT_FILE, to_json(report, indent=2))
        lines.append(f"Report: {output / REPORT_FILE}")
    print(*map(printable, lines), sep="\n")
    return 1 if written < len(tasks) else 0
