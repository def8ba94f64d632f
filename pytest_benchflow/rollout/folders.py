"""A rollout's folder: naming it, and moving what an earlier attempt left there to `attempts/N`."""

import os
import secrets
import threading
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from pytest_benchflow.core import layout
from pytest_benchflow.core.config import RolloutConfig
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.job import JobRecord, ignore_in_git, job_path, new_job_name
from pytest_benchflow.core.names import slug


@dataclass
class _SharedJob:
    """The job that this process's runtimes go to, in one jobs folder, where they name no job."""

    name: str = field(default_factory=new_job_name)
    #: The names that callers chose. In lower case, since some file systems take two spellings for one folder.
    rollout_names: set[str] = field(default_factory=set)


#: By the real path of the jobs folder.
_shared_jobs: defaultdict[str, _SharedJob] = defaultdict(_SharedJob)
_shared_jobs_lock = threading.Lock()


def in_shared_job(config: RolloutConfig) -> RolloutConfig:
    """The config with the job that this process's runtimes share, unless it names a job.

    One whose rollout's name is taken there stays as it is, or it would count as another attempt at that one.
    """
    if config.job_name:
        return config
    with _shared_jobs_lock:
        job = _shared_jobs[os.path.realpath(config.jobs_dir)]
        if config.rollout_name:
            if config.rollout_name.lower() in job.rollout_names:
                return config
            job.rollout_names.add(config.rollout_name.lower())
    return config.model_copy(update={"job_name": job.name})


def with_folder_names(config: RolloutConfig) -> RolloutConfig:
    """A copy of the config with a name for its job and for its rollout, new ones where it has none."""
    path = config.task_path.absolute()
    task_name = (path.parent if path.is_file() else path).name
    names = {
        "job_name": config.job_name or new_job_name(),
        # Long enough for a job with millions of rollouts of one task, from processes that share no lock.
        "rollout_name": config.rollout_name or f"{slug(task_name)}__{secrets.token_hex(8)}",
    }
    return config.model_copy(update=names)


def folder_of(config: RolloutConfig) -> Path:
    """The rollout's folder, for a config that has been through `with_folder_names`."""
    assert config.job_name and config.rollout_name
    if config.rollout_name in (".", "..") or "/" in config.rollout_name:
        raise ConfigError(f"{config.rollout_name!r} cannot name a rollout's folder. Give a plain name.")
    return job_path(config.jobs_dir, config.job_name) / config.rollout_name


def prepare_folder(folder: Path) -> int:
    """Make the folder ready for a new attempt, and return that attempt's number."""
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder.parent / layout.JOB).is_file():
        JobRecord(name=folder.parent.name).write(folder.parent)
        ignore_in_git(folder.parent)
    attempt_dir = next_attempt_dir(folder)
    earlier = [path for path in folder.iterdir() if path.name != layout.ATTEMPTS_DIR]
    if not earlier:
        return int(attempt_dir.name)
    attempt_dir.mkdir(parents=True)
    # The result moves first, so that a kill in between never leaves one without its files.
    for path in sorted(earlier, key=lambda path: (path.name != layout.UNGRADED, path.name != layout.RESULT)):
        path.rename(attempt_dir / path.name)
    return int(attempt_dir.name) + 1


def next_attempt_dir(folder: Path) -> Path:
    """The `attempts/N` that is next to be filled."""
    attempts = folder / layout.ATTEMPTS_DIR
    taken = (int(path.name) for path in attempts.glob("*") if path.name.isdecimal())
    return attempts / str(max(taken, default=0) + 1)
