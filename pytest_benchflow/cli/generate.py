"""`pytest-benchflow generate`: tasks from agents' traces."""

import argparse
import asyncio
from pathlib import Path

from pytest_benchflow.cli import Handler
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.jobs.tables import printable


def generate(parser: argparse.ArgumentParser) -> Handler:
    """`generate`: make tasks from agents' traces. It fails if it writes none."""
    parser.add_argument(
        "traces",
        nargs="+",
        type=Path,
        metavar="TRACE",
        help="a Claude Code log, an opentraces file, an ATIF trajectory, or a folder of those",
    )
    parser.add_argument("-o", "--output", type=Path, default=Path("tasks"), help="default: %(default)s")
    parser.add_argument("--image", default="python:3.12-slim", help="the base image (default: %(default)s)")
    parser.add_argument("--sandbox", default="docker", help="where the controls run (default: %(default)s)")
    parser.add_argument("--limit", type=int, metavar="N", help="stop after this many tasks")
    return lambda args: asyncio.run(_generate(args))


async def _generate(args: argparse.Namespace) -> int:
    from pytest_benchflow.sources.traces.generate import generate_tasks

    if args.limit is not None and args.limit < 1:
        raise ConfigError("--limit: must be 1 or more.")
    written = seen = 0
    async for each in generate_tasks(args.traces, args.output, image=args.image, sandbox=args.sandbox):
        seen += 1
        if each.folder is not None:
            written += 1
            lines = [f"{each.source}: wrote {each.folder}"]
        else:
            lines = [f"{each.source}: not written. {each.problem}"]
        lines += [f"  {note}" for note in each.notes]
        print(*map(printable, lines), sep="\n", flush=True)
        if written == args.limit:
            break
    advice = " Read them before you share them." if written else ""
    print(f"Tasks written: {written}, from {seen} traces.{advice}")
    return 0 if written else 1
