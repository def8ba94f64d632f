"""The commands of a task's author: `init`, `check`, `import` and `export`."""

import argparse
import shlex
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from pytest_benchflow.core.errors import BenchError, ConfigError
from pytest_benchflow.core.files import to_json
from pytest_benchflow.tasks.detect import MANIFESTS, find_tasks

Handler = Callable[[argparse.Namespace], int]
_PATHS_HELP = "a task, its manifest, or a folder with tasks under it"


def init(parser: argparse.ArgumentParser) -> Handler:
    parser.add_argument("folder", type=Path, help="a new or empty folder")
    parser.add_argument(
        "--format", choices=("md", "toml"), default="md", help="task.md (default), or task.toml"
    )
    parser.add_argument("--image", default="python:3.12-slim", help="the base image (default: %(default)s)")

    def run(args: argparse.Namespace) -> int:
        from pytest_benchflow.tasks.scaffold import scaffold_task

        task = scaffold_task(args.folder, args.format, args.image)
        print(f"Wrote {_short(task.manifest)}. Try it with:")
        print(f"  pytest {shlex.quote(str(args.folder))} --bench-controls --sandbox local")
        return 0

    return run


def check(parser: argparse.ArgumentParser) -> Handler:
    parser.add_argument("paths", nargs="*", type=Path, default=[Path()], metavar="PATH", help=_PATHS_HELP)
    parser.add_argument("--context-root", type=Path, metavar="DIR", help="as --bench-context-root")
    parser.add_argument("--strict", action="store_true", help="fail on notes too")
    parser.add_argument("--quiet", "-q", action="store_true", help="leave out the notes")
    parser.add_argument("--json", action="store_true", help="print the findings as a JSON list")
    parser.epilog = (
        "Exits with 0 if there are at most notes, 1 if a task has a problem, and 2 if there is no task."
    )

    def run(args: argparse.Namespace) -> int:
        from pytest_benchflow.rewards.rubrics.lint import check_scoring
        from pytest_benchflow.tasks.check import check_task

        tasks, findings, failed = _tasks(args.paths), [], 0
        for task in tasks:
            found = check_task(task, args.context_root, [check_scoring])
            found = [replace(each, path=_short(each.path)) for each in found]
            found = [each for each in found if each.level != "note" or args.strict or not args.quiet]
            failed += any(each.level != "note" or args.strict for each in found)
            findings += found
            for each in () if args.json else found:
                print(f"{each.place}: {each.level}: {each.message}")
        if args.json:
            print(to_json([asdict(each) for each in findings], indent=2).decode(), end="")
        else:
            counts = ", ".join(
                f"{level}: {count}" for level, count in Counter(each.level for each in findings).items()
            )
            print(
                f"{len(tasks) - failed} of {len(tasks)} tasks passed" + (f" ({counts})." if counts else ".")
            )
        return int(failed > 0)

    return run


def import_(parser: argparse.ArgumentParser) -> Handler:
    parser.add_argument("paths", nargs="+", type=Path, metavar="PATH", help=_PATHS_HELP)
    parser.add_argument(
        "--remove-legacy",
        action="store_true",
        help="delete task.toml and instruction.md, once task.md loads to the same task",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace a task.md that is already there")

    def run(args: argparse.Namespace) -> int:
        from pytest_benchflow.tasks.convert import import_task

        def convert(task: Path) -> None:
            manifest = import_task(task, remove_legacy=args.remove_legacy, overwrite=args.overwrite)
            print(f"{_short(manifest)} is ready.")

        return _for_each(_tasks(args.paths), convert)

    return run


def export(parser: argparse.ArgumentParser) -> Handler:
    parser.add_argument("path", type=Path, metavar="PATH", help=f"{_PATHS_HELP}; or a job")
    parser.add_argument("destination", nargs="?", metavar="OUTPUT", help="the same as --output")
    parser.add_argument("--output", "-o", help="a new folder; for a job, what its format needs")
    parser.add_argument(
        "--report-only", action="store_true", help="list what Harbor will not honour, and write nothing"
    )
    parser.add_argument("--format", help="for a job: harbor (default), inspect, otlp or ors")
    parser.add_argument("--content", action="store_true", help="for a job as otlp: include the conversation")

    def run(args: argparse.Namespace) -> int:
        output = args.output or args.destination
        if args.path.is_dir() and not args.report_only and not _found(args.path):
            from pytest_benchflow.cli.results import export_job

            return export_job(args.path, args.format, output, content=args.content)
        tasks = _tasks([args.path])
        if args.format not in (None, "harbor"):
            raise ConfigError(
                f"A task cannot be exported as {args.format}. Leave out --format, or give a job."
            )
        if output is None and not args.report_only:
            raise ConfigError("Say where the export goes with --output, or pass --report-only.")
        return _for_each(
            tasks,
            lambda task: _export(task, None if args.report_only else output / task.relative_to(args.path)),
        )

    return run


def _export(task: Path, output: Path | None) -> None:
    from pytest_benchflow.tasks.convert import export_task

    losses = export_task(task, output)
    verdict = "it differs in Harbor:" if losses else "Harbor honours all of it."
    print(f"Wrote {output}; {verdict}" if output else f"{task}: {verdict}", *losses, sep="\n  ")


def _found(path: Path) -> list[Path]:
    """A manifest in a folder that the user names is meant as one, however broken it is."""
    if path.is_file():
        return [path] if path.name in MANIFESTS else []
    return find_tasks(path) or ([path] if any((path / name).exists() for name in MANIFESTS) else [])


def _tasks(paths: Sequence[Path]) -> list[Path]:
    tasks: list[Path] = []
    for path in paths:
        if not (found := _found(path)):
            cause = "holds no task.toml or task.md" if path.exists() else "does not exist"
            raise ConfigError(f"{path}: {cause}. Give a task, or a folder of tasks.")
        tasks += found
    return list(dict.fromkeys(tasks))


def _for_each(tasks: Sequence[Path], convert: Callable[[Path], None]) -> int:
    """One bad task does not stop the others."""
    status = 0
    for task in tasks:
        try:
            convert(task)
        except BenchError as error:
            place = "" if task.resolve().name in Path(str(error).partition(":")[0]).parts else f"{task}: "
            print(f"error: {place}{error}", file=sys.stderr)
            status = 1
    return status


def _short(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
