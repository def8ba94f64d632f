"""`pytest-benchflow resume`: finish a job with the arguments that it was started with."""

import argparse
import os
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import pytest
import yaml

from pytest_benchflow.cli import Handler
from pytest_benchflow.cli.resume_doubts import doubts_about_arguments, doubts_about_folder
from pytest_benchflow.cli.resume_old_jobs import InferredStart, infer_start
from pytest_benchflow.cli.run import find_ini_file
from pytest_benchflow.core import layout
from pytest_benchflow.core.cache import cache_dir
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.files import read_text
from pytest_benchflow.core.hostenv import host_env
from pytest_benchflow.core.job import JobRecord
from pytest_benchflow.core.job_start import JobStart, StartArgument, tasks_digest
from pytest_benchflow.core.names import abridged_list
from pytest_benchflow.core.scratch import scratch_folder
from pytest_benchflow.plugin.reporting.explain import printable
from pytest_benchflow.plugin.resuming import words
from pytest_benchflow.plugin.resuming.hidden_values import with_secrets
from pytest_benchflow.plugin.resuming.places import find_start_folder, find_task, from_folder, tasks_are_gone
from pytest_benchflow.plugin.resuming.recording import MORE_AGENTS, MORE_TRIALS, PLAN_PLUGIN, UNRECORDED

#: pytest takes long over many paths, so more tasks than this are collected by the folders that hold them.
_MAX_TASK_PATHS = 50
#: Those of pytest's options that are written apart from a value that is no path.
_TAKE_A_VALUE = frozenset(
    "-k -m -n -p -o -r -W --deselect --dist --maxfail --tb --numprocesses --durations --color".split()  # noqa: SIM905
)
#: The jobs folder in an ini or a TOML file, as a key or in `addopts`.
_JOBS_DIR_KEY = re.compile(
    r"""^[^#\n]*bench[_-]jobs[_-]dir[\s=]+["']?([^\n"']+?)["']?(?:\s+-|["']|\s*$)""", re.M
)
_NAME_THE_JOB = ("--bench-jobs-dir", "--bench-job")
_ADD_AGENTS = frozenset(
    f"--bench-{name}"
    for name in ("agent", "model", "skill-mode", "controls", "mutants", "max-mutants", "audit")
)


def resume(parser: argparse.ArgumentParser) -> Handler:
    """`resume`: run pytest as it was started for a job, and pass on any further arguments."""
    parser.usage = "%(prog)s JOB [--yes] [pytest's options]"
    parser.epilog = "All other arguments go to pytest, and take the place of the job's own."
    parser.allow_abbrev = False
    parser.add_argument(
        "--yes",
        action="store_true",
        help="trust a job that was started elsewhere to load code and give consent",
    )
    parser.set_defaults(rest=[])

    def handle(arguments: argparse.Namespace) -> int:
        given = list(words.split_arguments(arguments.rest, _takes_value))
        name = next((each for each in given if each.option == words.NO_OPTION), None)
        if name is None:
            parser.error("name the job: its folder, or its name in the jobs folder")
        given.remove(name)
        given = words.overlaid(words.split_arguments(words.added_by_environment(), _takes_value), given)
        job = _find_job(name.value or "", given)
        return _resume(job, [_from_here(each) for each in given], confirmed=arguments.yes)

    return handle


def _takes_value(option: str, word: str) -> bool:
    """Whether one of pytest's options takes the next word. One that we do not know is taken not to."""
    is_path_option = words.path_in(StartArgument(option=option, value=word)) is not None
    return not word.startswith("-") and (option in _TAKE_A_VALUE or is_path_option)


def _from_here(argument: StartArgument) -> StartArgument:
    """The argument with its path, if it has one, independent of the current folder."""
    path = (argument.value or "").partition("::")[0]
    if argument.option == words.NO_OPTION and path and Path(path).exists():
        return argument.model_copy(update={"value": str(from_folder(Path.cwd(), argument.value or ""))})
    return words.with_path_changed(argument, lambda path: str(from_folder(Path.cwd(), path)))


def _find_job(name: str, given: Sequence[StartArgument]) -> Path:
    """The job in the folder `name`, or that of this name in the jobs folder here or in a folder above."""
    named = [
        Path(each.value).expanduser() for each in given if each.option == "--bench-jobs-dir" and each.value
    ]
    folders = named or list(_jobs_folders())
    path = Path(name).expanduser()
    for job in (path.parent if path.name == layout.JOB else path, *(folder / name for folder in folders)):
        if (job / layout.JOB).is_file():
            return job.resolve()
    known = sorted(
        {file.parent.name for folder in (path, *folders) for file in folder.glob(f"*/{layout.JOB}")}
    )
    advice = f"Choose from: {abridged_list(known)}." if known else "Give its folder, or --bench-jobs-dir."
    raise ConfigError(printable(f"{name}: is no job, here or in the jobs folder. {advice}"))


def _jobs_folders() -> Iterator[Path]:
    """The jobs folder that the ini file names, if it does, and `jobs` here and in each folder above."""
    with suppress(pytest.UsageError):
        ini_file, root = find_ini_file(Path.cwd())
        if ini_file and (found := _JOBS_DIR_KEY.search(read_text(ini_file))):
            yield root / Path(found[1]).expanduser()
    yield from (place / "jobs" for place in (Path.cwd(), *Path.cwd().parents))


@dataclass(frozen=True)
class _JobToResume:
    """A job with what is known of its start, and where its checkout and its tasks are now."""

    path: Path
    start: JobStart
    #: Where the job stored no start, what `start` was worked out with.
    inferred: InferredStart | None
    folder: Path
    #: The tasks as the plan has them, and those to give pytest by their present paths.
    task_paths: list[str]
    tasks: list[Path]

    @classmethod
    def read(cls, path: Path, record: JobRecord) -> Self:
        for name in (each.rollout for each in record.planned):
            if "/" in name or name in ("", ".", ".."):
                raise ConfigError(f"{path / layout.JOB}: {name!r} is no folder in the job. Restore the file.")
        task_paths = list(dict.fromkeys(each.task_path for each in record.planned))
        if start := JobStart.read(path):
            inferred, folder = None, find_start_folder(path, start, task_paths)
        else:
            inferred = infer_start(path, record)
            start, folder = inferred.start, inferred.folder
        if folder is None:
            raise tasks_are_gone(path, task_paths[0])
        tasks = [task for each in task_paths if (task := find_task(folder, start.places, each))]
        # A dataset's tasks get its name only through the option or the run file that names it.
        datasets = cache_dir("datasets").resolve()
        own_tasks = [task for task in tasks if inferred or not task.is_relative_to(datasets)]
        names_datasets = any(each.option == "--bench-dataset" for each in start.arguments)
        tasks = own_tasks if names_datasets or own_tasks == tasks else []
        return cls(path, start, inferred, folder, task_paths, tasks)

    @cached_property
    def is_trusted(self) -> bool:
        """Whether this user started the job, on these tasks, in a folder that is still there or has moved."""
        places = self.start.places
        is_a_copy = str(self.folder) not in places and any(Path(each).exists() for each in places)
        return (
            self.start.is_own and self.start.tasks_digest == tasks_digest(self.task_paths) and not is_a_copy
        )


def _resume(path: Path, given: list[StartArgument], *, confirmed: bool) -> int:
    record = JobRecord.read(path)
    if not record.planned:
        print(printable(f"{path} planned no rollouts, so there is nothing to finish."))
        return 0
    job = _JobToResume.read(path, record)
    arguments = [
        each for each in words.overlaid(job.start.arguments, given) if each.option not in _NAME_THE_JOB
    ]
    is_trusted = confirmed or job.is_trusted
    if not is_trusted:
        _refuse_if_in_doubt(job, [each for each in arguments if each not in given])
    ours = [*_pytest_setup(job.start, job.folder, given), "-p", PLAN_PLUGIN, "--bench-resume"]
    ours += [f"--bench-jobs-dir={path.parent}", f"--bench-job={path.name}"]
    ours += [f"--bench-beyond-plan={each}" for each in _beyond_plan(given)]
    if job.inferred or not is_trusted:
        ours.append(UNRECORDED)
    if not is_trusted and job.folder != Path.cwd():
        ours += ["--noconftest", "-p", "no:cacheprovider"]
    by_parent = is_trusted and len(job.tasks) > _MAX_TASK_PATHS
    ours += map(str, dict.fromkeys(task.parent if by_parent else task for task in job.tasks))
    at_the_prompt = host_env()
    with chdir(job.folder), scratch_folder() as scratch:
        ours += words.as_words(with_secrets(arguments, at_the_prompt | host_env()))
        if job.inferred:
            (scratch / "run.yaml").write_text(yaml.safe_dump(job.inferred.settings), "utf-8")
            ours.insert(0, f"--bench-config={scratch / 'run.yaml'}")
        with _as_when_started(job.folder if job.start.imports_from_folder and is_trusted else None):
            return int(pytest.main(ours))


def _refuse_if_in_doubt(job: _JobToResume, stored: list[StartArgument]) -> None:
    """Raise, with the command that would run, unless nothing that the job brings could do harm."""
    stored = [*(job.inferred.settings_as_arguments if job.inferred else ()), *stored]
    doubts = [] if job.start.is_own else [*doubts_about_arguments(stored, job.folder)]
    doubts += doubts_about_folder(job.start, job.folder, job.tasks)
    if doubts:
        lines = [
            f"{job.path} is not known as a job that you started in {job.folder}. It would run there:",
            f"  pytest TASKS {shlex.join(words.as_words(stored))}",
            "That needs your say, because of:",
            *(f"  {doubt}" for doubt in dict.fromkeys(doubts)),
            "If you trust all of that, run this again with --yes.",
        ]
        raise ConfigError("\n".join(printable(line).replace("\n", "\\n") for line in lines))


def _pytest_setup(start: JobStart, folder: Path, given: Sequence[StartArgument]) -> list[str]:
    """The options that give pytest the job's rootdir, and its ini file unless the user names another."""
    root = from_folder(folder, start.rootdir)
    if any(each.option in ("-c", "--config-file") for each in given):
        return [f"--rootdir={root}"]
    if start.ini_file and (ini_file := from_folder(folder, start.ini_file)).is_file():
        return [f"--rootdir={root}", f"--config-file={ini_file}"]
    return [f"--rootdir={root}", f"--config-file={os.devnull}", f"--confcutdir={root}"]


def _beyond_plan(given: Sequence[StartArgument]) -> Iterator[str]:
    """In which ways the user's further arguments may add to the job."""
    for each in given:
        if each.option == "--bench-trials":
            yield MORE_TRIALS
        elif each.option in _ADD_AGENTS:
            yield MORE_AGENTS
        elif each.option in (words.NO_OPTION, "--bench-tasks") and (each.value or "").startswith("/"):
            path = Path((each.value or "").partition("::")[0])
            yield str(path.parent if path.is_file() else path)


@contextmanager
def _as_when_started(imports_from: Path | None) -> Iterator[None]:
    """Let Python import from a folder, and hide `PYTEST_ADDOPTS`, whose words are among the arguments."""
    addopts, path = os.environ.pop("PYTEST_ADDOPTS", None), [*sys.path]
    sys.path[:0] = [str(imports_from)] if imports_from else []
    try:
        yield
    finally:
        sys.path[:] = path
        if addopts is not None:
            os.environ["PYTEST_ADDOPTS"] = addopts
