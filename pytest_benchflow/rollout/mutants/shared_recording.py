"""The oracle's recorded work and its mutants, made once in a run and shared by its workers."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel

from pytest_benchflow.core.cache import locked
from pytest_benchflow.core.config import Conditions
from pytest_benchflow.core.files import write_atomically
from pytest_benchflow.core.names import short_hash
from pytest_benchflow.rewards.mutations.edits import names_file
from pytest_benchflow.rollout.context import RolloutContext
from pytest_benchflow.rollout.grading import Grader
from pytest_benchflow.rollout.mutants.preparing import PreparedMutants, prepare_mutants
from pytest_benchflow.rollout.mutants.rebuilding import RecordedWork
from pytest_benchflow.rollout.mutants.recording import OracleRecording, record_oracle
from pytest_benchflow.rollout.mutants.shared_folder import live_run_id, make_anew, run_folder
from pytest_benchflow.rollout.phases import BuiltEnvironment

_RECORD = "record.json"
_Record = TypeVar("_Record", bound=BaseModel)


async def oracle_files(graders: Sequence[Grader], built: BuiltEnvironment) -> list[str]:
    """The paths that the oracle itself wrote, without caches, logs and packages. Empty if it cannot pass.

    A compiled program counts only where the instruction names it.
    """
    if not all(grader.step.solution_dir for grader in graders):
        return []
    recording = await _shared_recording(graders, built)
    instructions = "\n".join(grader.step.instruction for grader in graders)
    products = {
        path for step in recording.steps for path in step.compiled if not names_file(instructions, path)
    }
    return sorted({path for step in recording.steps for path in step.written} - products)


async def shared_mutants(
    graders: Sequence[Grader], built: BuiltEnvironment
) -> tuple[list[RecordedWork], PreparedMutants]:
    """The oracle's work on each step, and its mutants."""
    context = graders[0].context
    recording = await _shared_recording(graders, built)
    if recording.problem:
        return [], PreparedMutants(problem=recording.problem)
    works = [RecordedWork(graders[: number + 1], built, step) for number, step in enumerate(recording.steps)]
    name = f"mutants-{context.config.mutant_seed}"
    return works, await _made_once(
        context,
        built,
        name,
        PreparedMutants,
        lambda folder: prepare_mutants(works, folder, live_run_id(context)),
    )


async def _shared_recording(graders: Sequence[Grader], built: BuiltEnvironment) -> OracleRecording:
    context = graders[0].context
    return await _made_once(
        context, built, "oracle", OracleRecording, lambda folder: record_oracle(graders, built, folder)
    )


async def _made_once(
    context: RolloutContext,
    built: BuiltEnvironment,
    name: str,
    model: type[_Record],
    make: Callable[[Path], Awaitable[_Record]],
) -> _Record:
    """Return the run's record of this name for the task and settings. The first to ask for it makes it."""
    settings = context.config.model_dump(include={*Conditions.model_fields, "allow"} - {"mutant_seed"})
    key = short_hash(ascii((context.task.path, built.image.ref, settings, name)), 24)
    run_id = live_run_id(context)
    folder = (run_folder(run_id) if run_id else context.scratch) / key
    # As a build, it keeps the scheduler from handing out more rollouts that would only wait for it.
    with context.journal.phase("build"):
        if not (folder / _RECORD).is_file():
            async with locked(f"oracle-work-{key}"):
                if not (folder / _RECORD).is_file():
                    await asyncio.to_thread(make_anew, folder)
                    record = await make(folder)
                    # pydantic's own JSON refuses lone surrogates, which files' names and texts may hold.
                    write_atomically(folder / _RECORD, json.dumps(record.model_dump()).encode())
        return model.model_validate(json.loads((folder / _RECORD).read_bytes()))
