"""The `compact` command, which changes the form of finished jobs' logs of model calls."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from pytest_benchflow.cli import Handler
from pytest_benchflow.core import layout
from pytest_benchflow.core.cache import cache_dir
from pytest_benchflow.core.call_log import compact_log, expand_log, log_in
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.job import JobRecord
from pytest_benchflow.core.names import short_hash
from pytest_benchflow.jobs.store import refuse_running_job
from pytest_benchflow.jobs.tables import printable
from pytest_benchflow.sandbox.sweep import job_state


def compact(parser: argparse.ArgumentParser) -> Handler:
    """`compact`: store each `llm.jsonl` of some jobs in its compact form, or with `--expand` as it was."""
    parser.add_argument("jobs", nargs="+", type=Path, metavar="JOB", help="a job, or a folder of jobs")
    parser.add_argument("--expand", action="store_true", help="bring back each llm.jsonl, byte for byte")

    def handle(args: argparse.Namespace) -> int:
        jobs = list(dict.fromkeys(job for path in args.jobs for job in _jobs_at(path)))
        problems = [problem for job in jobs for problem in _convert(job, args.expand)]
        for problem in problems:
            print(f"error: {printable(problem)}", file=sys.stderr)
        return 2 if problems else 0

    return handle


def _jobs_at(path: Path) -> list[Path]:
    if (path / layout.JOB).is_file():
        return [path]
    if jobs := sorted(record.parent for record in path.glob(f"*/{layout.JOB}")):
        return jobs
    raise ConfigError(f"{path}: is not a job of pytest-benchflow. Give a folder that holds a {layout.JOB}.")


def _convert(job: Path, expand: bool) -> Iterator[str]:
    """Convert a job's logs and print their sizes. Yields what went wrong with any of them."""
    tried = count = before = after = 0
    try:
        planned_ns = (job / layout.JOB).stat().st_mtime_ns
        record = _record_unless_running(job)
        with FileLock(cache_dir("locks") / f"compact-{short_hash(str(job.resolve()), 2)}.lock"):
            for folder in _folders_with_logs(job, record):
                if (job / layout.JOB).stat().st_mtime_ns != planned_ns:  # It has been resumed meanwhile.
                    _record_unless_running(job)
                size, tried = _log_size(folder), tried + 1
                try:
                    (expand_log if expand else compact_log)(folder)
                except ConfigError as error:
                    yield str(error)
                except OSError as error:
                    yield f"{error.filename or folder}: {error.strerror}. The log is left as it was."
                else:
                    count, before, after = count + 1, before + size, after + _log_size(folder)
    except ConfigError as error:
        yield str(error)
    else:
        sizes = f"{before / 1e6:,.2f} MB -> {after / 1e6:,.2f} MB"
        sizes += f". {tried - count} more could not be converted." if tried > count else ""
        print(printable(f"{job}: {count} {'log' if count == 1 else 'logs'} of model calls, {sizes}"))


def _record_unless_running(job: Path) -> JobRecord:
    record = JobRecord.read(job)
    refuse_running_job(job, record)
    return record


def _folders_with_logs(job: Path, record: JobRecord) -> Iterator[Path]:
    """The folders of rollouts and of their earlier attempts. One that a link leads out of the job is left."""
    # Another machine, or a Python program that has no plan, may be at work on a rollout with no result.
    has_ended_here = record.run_id and job_state(record.run_id) == "dead"
    stopped = {entry.rollout for entry in record.planned} if has_ended_here else set()
    for rollout in sorted(job.glob("*/")):
        folders = [rollout, *sorted(rollout.glob(f"{layout.ATTEMPTS_DIR}/*/"))]
        if log_in(rollout) and rollout.name not in stopped and not (rollout / layout.RESULT).exists():
            print(printable(f"{folders.pop(0)}: has no result and may be running, so it is left as it is."))
        for folder in folders:
            if (log := log_in(folder)) and log.resolve().is_relative_to(job.resolve()):
                yield folder


def _log_size(folder: Path) -> int:
    log = log_in(folder)
    return log.stat().st_size if log else 0
