"""Generating a task from each trace. A task is kept only if `oracle` passes it and `nop` fails it."""

import asyncio
import re
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pytest_benchflow.core.config import RolloutConfig
from pytest_benchflow.core.errors import BenchError, ConfigError, TaskError
from pytest_benchflow.core.files import FileError
from pytest_benchflow.core.names import short_hash
from pytest_benchflow.core.scratch import scratch_folder
from pytest_benchflow.rollout.run import run
from pytest_benchflow.sources.adapters.protocol import Conversion
from pytest_benchflow.sources.traces.files import WORKDIR, reconstruct_files
from pytest_benchflow.sources.traces.parse import Trace, read_traces
from pytest_benchflow.sources.traces.scrub import Scrubber, is_private

MAX_CHECKED_FILES = 100

_TRACE_SUFFIXES = (".json", ".jsonl", ".ndjson")
_SOLVE = f'#!/bin/bash\ncp -R "$(dirname "$0")/files/." {WORKDIR}/\n'


@dataclass
class TraceOutcome:
    """What became of one trace: a task's folder, or the reason why not."""

    source: str
    folder: Path | None = None
    problem: str = ""
    notes: Sequence[str] = field(default_factory=list)


async def generate_tasks(
    sources: Sequence[Path], output: Path, *, image: str, sandbox: str
) -> AsyncIterator[TraceOutcome]:
    """Write a task into `output` for each trace in these files and folders, and yield each outcome.

    Raises `ConfigError` if the controls cannot run at all, since every other trace would meet the same fault.
    """
    for source, trace in _find_traces(sources):
        if isinstance(trace, BenchError):
            yield TraceOutcome(source, problem=_without_path(trace))
            continue
        try:
            task = task_from_trace(trace, image)
            if (output / task.name).exists():
                raise TaskError(f"{output / task.name} already exists.")
            await _run_controls(task, sandbox)
        except TaskError as error:
            yield TraceOutcome(source, problem=str(error))
        else:
            task.write(output / task.name)
            yield TraceOutcome(source, output / task.name, notes=task.unverified)


def _without_path(error: BenchError) -> str:
    """Why a file cannot be read. The outcome has its path, so that is repeated only to give a line."""
    if isinstance(error, FileError) and error.problems[0].line is None:
        return error.problems[0].message
    return str(error)


def task_from_trace(trace: Trace, image: str) -> Conversion:
    """A task that asks for the files which the trace wrote. Raises `TaskError` if it makes no task."""
    if trace.failed:
        raise TaskError("The trace records that its work failed.")
    if not trace.prompts:
        raise TaskError("The trace has no prompt.")
    trace_files = reconstruct_files(trace)
    scrub = Scrubber(trace_files.root)
    for name in filter(is_private, list(trace_files.final)):
        trace_files.mark_unchecked(name, "such files hold credentials")
    initial = _scrub_files(trace_files.initial, scrub)
    final = _scrub_files(trace_files.final, scrub)
    notes = [f"{scrub(name)} is not checked: {why}." for name, why in trace_files.unchecked.items()]
    if not final:
        raise TaskError(" ".join(["The trace holds no file that it wrote.", *notes[:3]]))
    if len(final) > MAX_CHECKED_FILES:
        raise TaskError(f"The trace wrote {len(final)} files, and the limit is {MAX_CHECKED_FILES}.")
    request = scrub("\n\n".join(trace.prompts))
    listed = "".join(f"\n- `{name}`" for name in sorted(final))
    dockerfile = f"FROM {image}\nWORKDIR {WORKDIR}\n"
    if initial:
        dockerfile += "COPY files/ ./\n"
    files: dict[str, str | bytes | Path] = {
        "environment/Dockerfile": dockerfile,
        "oracle/solve.sh": _SOLVE,
        "verifier/test.sh": Path(__file__).with_name("check.sh"),
    }
    for folder, contents in (
        ("environment/files", initial),
        ("oracle/files", final),
        ("verifier/expected", final),
    ):
        files |= {
            f"{folder}/{name}": content.encode("utf-8", "replace") for name, content in contents.items()
        }
    return Conversion(
        name=_task_name(request, initial, final),
        settings={"metadata": {"tags": ["from-trace", trace.format]}, "agent": {"timeout_sec": 900}},
        instruction=f"{request}\n\nThese files in `{WORKDIR}` will be checked:\n{listed}",
        files=files,
        unverified=notes,
    )


def _scrub_files(files: dict[str, str], scrub: Scrubber) -> dict[str, str]:
    """The files with their names and contents scrubbed, and without those that hold credentials."""
    return {scrub(name): scrub(content) for name, content in files.items() if not is_private(name)}


def _task_name(request: str, initial: dict[str, str], final: dict[str, str]) -> str:
    """The first few words of the request, and a hash of the task's content."""
    words = re.findall(r"[a-z0-9]+", request[:200].lower())[:5] or ["trace"]
    content_hash = short_hash(repr((request, initial, final)))
    return "-".join([*(word[:12] for word in words), content_hash])


def _find_traces(sources: Sequence[Path]) -> Iterator[tuple[str, Trace | BenchError]]:
    """Each trace in these files and folders with a label for it, or the error of an unreadable file."""
    for source in sources:
        if not source.exists():
            raise ConfigError(f"{source}: does not exist. Give a trace, or a folder of traces.")
    for source in sources:
        for file in _json_files(source):
            try:
                traces = read_traces(file)
                # A folder may hold other JSON too, but a file that the user named must be a trace.
                if not traces and file == source:
                    raise ConfigError(
                        "It is not a Claude Code log, an opentraces file or an ATIF trajectory."
                    )
            except ConfigError as error:
                yield str(file), error
                continue
            for number, trace in enumerate(traces, 1):
                label = f"{file}#{number}" if len(traces) > 1 else str(file)
                yield label, trace


def _json_files(source: Path) -> list[Path]:
    """The JSON files under a folder, sorted. A source that is a file stands for itself."""
    if not source.is_dir():
        return [source]
    return sorted(
        path for path in source.rglob("*") if path.suffix.lower() in _TRACE_SUFFIXES and path.is_file()
    )


async def _run_controls(task: Conversion, sandbox: str) -> None:
    """Run `oracle` and `nop` on the task. Raises `TaskError` unless the first passes and the second fails."""
    with scratch_folder() as scratch:
        folder = scratch / task.name
        task.write(folder)
        configs = [
            RolloutConfig(task_path=folder, agent=agent, sandbox=sandbox, jobs_dir=scratch / "jobs")
            for agent in ("oracle", "nop")
        ]
        for result in await asyncio.gather(*map(run, configs)):
            if result.outcome == "errored":
                raise ConfigError(f"The controls could not run. {result.error}")
            if result.outcome != result.expected:
                found = f"scored {result.reward:g}" if result.scored else f"got no reward ({result.error})"
                raise TaskError(f"It fails its controls: {result.agent} {found}.")
