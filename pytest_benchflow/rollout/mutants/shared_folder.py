"""The folder in which a run keeps the oracle's recorded work, and removing that when the run ends.

It is in the cache and not in the job's folder, since no secret has been taken out of what it holds.
"""

import asyncio
import shutil
from contextlib import suppress
from pathlib import Path

from pytest_benchflow.core.cache import cache_dir
from pytest_benchflow.core.config import RunSettings
from pytest_benchflow.core.errors import BenchError
from pytest_benchflow.core.job import JobRecord
from pytest_benchflow.rollout.attempt import provider_for
from pytest_benchflow.rollout.context import RolloutContext
from pytest_benchflow.sandbox.sweep import is_alive, sweep_job


def live_run_id(context: RolloutContext) -> str | None:
    """The id of the job's present run. None for a rollout that was started by itself, and shares nothing."""
    run_id = JobRecord.read(context.journal.folder.parent).run_id
    return run_id if run_id and is_alive(run_id) else None


def run_folder(run_id: str) -> Path:
    """A run's folder, which may not exist."""
    return _all_runs() / run_id


def sweep_recordings(*, dry_run: bool = False) -> list[Path]:
    """Remove the folders that killed runs have left, and return them. This blocks."""
    left = [run for run in _all_runs().iterdir() if not is_alive(run.name)]
    if not dry_run:
        for folder in left:
            shutil.rmtree(folder, ignore_errors=True)
    return left


def make_anew(folder: Path) -> None:
    """Make an empty folder, and remove those that killed runs have left. This blocks."""
    sweep_recordings()
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(mode=0o700, parents=True)


async def remove_shared(settings: RunSettings, run_id: str) -> None:
    """Remove a run's folder, if it has one, and the images that its mutants started from."""
    with suppress(BenchError, OSError):
        if run_folder(run_id).is_dir():
            await asyncio.to_thread(shutil.rmtree, run_folder(run_id), ignore_errors=True)
            await sweep_job(provider_for(settings), run_id)


def _all_runs() -> Path:
    return cache_dir("oracle-work")
