"""Grading a stored rollout again by running its agent once more, answered from its own logged calls.

The run has a scratch folder of its own. Only its grading enters the stored rollout, and only once the state
that it made has been compared with the one that the agent first left.
"""

import asyncio
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

from pytest_benchflow.core import layout
from pytest_benchflow.core.call_log import CallLogWriter, log_in
from pytest_benchflow.core.config import RolloutConfig
from pytest_benchflow.core.continuation import EarlierCalls
from pytest_benchflow.core.errors import BenchError, NotApplicableError
from pytest_benchflow.core.journal import Journal
from pytest_benchflow.core.model_call import read_calls
from pytest_benchflow.core.result import RolloutResult, Usage, total_usage
from pytest_benchflow.core.scratch import scratch_folder
from pytest_benchflow.rollout.attempt import CallerContext, with_retries
from pytest_benchflow.rollout.grading_notes import notes_apart_from_grading
from pytest_benchflow.rollout.putting_back import SavedFiles
from pytest_benchflow.rollout.rebuilt_state import compare_states, saved_work
from pytest_benchflow.rollout.regraded_result import (
    Regraded,
    UnfaithfulError,
    begin_regrade,
    note_regrade,
    record_grading_inputs,
    store_discarded_grading,
    store_regrade,
)
from pytest_benchflow.rollout.replaced_grading import (
    ROLLOUT_GRADING_FILES,
    STEP_GRADING_FILES,
    ReplacedGrading,
)
from pytest_benchflow.rollout.run_attempt import run_attempt
from pytest_benchflow.tasks.model import Task

#: The fields of a result that its task and its grading decide.
_GRADED_FIELDS = (
    "task",
    "task_digest",
    "outcome",
    "expected",
    "expected_reward",
    "reward",
    "rewards",
    "verifier_exit_code",
    "checks",
    "steps",
    "isolation",
    "suspicious",
    "experiments",
    "verifier_cache",
)


def why_no_replay(stored: RolloutResult) -> str | None:
    """A sentence on why a rollout's agent cannot be run again without its model, or None if it can."""
    folder = stored.rollout_dir
    if stored.fork or stored.source or stored.runner != "pytest-benchflow":
        return "It did not start from a task's own sandbox, so it cannot be replayed."
    if stored.control:
        return None
    if (folder / layout.USER_ROUNDS).is_file():
        return "A user answered its agent, so it cannot be replayed."
    if not (stored.usage and stored.usage.calls and log_in(folder)):
        return "Its agent has no logged model calls to replay."
    return None


async def regrade_by_replay(
    stored: RolloutResult, config: RolloutConfig, caller: CallerContext, task: Task
) -> Regraded:
    """Run the rollout again without its model, and take that grading. Where this raises, nothing has changed.

    `config` names the agent, and the stored rollout's folder.
    """
    with scratch_folder() as scratch:
        settings = {
            "jobs_dir": scratch,
            "job_name": "replay",
            "save_workspace": False,
            "save_limit_mb": 1,  # Of more, only the paths are listed, which is all that is compared.
        }
        calls = None if stored.control else EarlierCalls(stored.rollout_dir, live=False)
        saved = saved_work(stored.rollout_dir)
        files = SavedFiles(stored.rollout_dir, saved) if saved and saved.has_files else None
        caller = replace(caller, earlier_calls=calls, take_sandbox=None, job_dir=stored.rollout_dir.parent)
        caller = replace(caller, before_grading=files.restore if files else None, not_regraded=None)
        once = partial(run_attempt, config.model_copy(update=settings), caller)
        rebuilt = await with_retries(once, config.retry.model_copy(update={"rerun_unscored": False}))
        judge_usage = None
        try:
            judge_usage = await asyncio.to_thread(_log_new_calls, stored, rebuilt)
            _refuse_failed_run(stored, rebuilt)
            differences = await asyncio.to_thread(compare_states, stored, rebuilt, task)
            caveat, put_back = _caveat(differences, files), files.put_back if files else None
            result = await _take_grading(stored, rebuilt, config, task, caveat, put_back, judge_usage)
            return Regraded(result, caveat)
        except BaseException as error:
            store_discarded_grading(stored, judge_usage)
            if isinstance(error, OSError):
                raise BenchError(f"{stored.rollout_dir}: cannot be written ({error}).", kind="host") from None
            raise


def _caveat(differences: list[str], files: SavedFiles | None) -> str | None:
    """The sentence on how the state that was graded differs from the one that the agent left, if it does."""
    if files and files.left and (phrase := f"the replay wrote {files.left} otherwise") not in differences:
        differences = [phrase, *differences]
    if files and files.put_back and files.beside_programs:
        differences = [*differences, f"its programs were started beside another {files.put_back}"]
    return f"The state that was graded differs: {'; '.join(differences)}." if differences else None


def _log_new_calls(stored: RolloutResult, rebuilt: RolloutResult) -> Usage | None:
    """Add to the stored log the judge's calls that the replay paid for, and return their usage."""
    if not rebuilt.judge_usage:
        return None
    calls = read_calls(rebuilt.rollout_dir)
    paid = [call for call in calls if call.purpose == "judge" and call.continued_from is None]
    log = CallLogWriter(Journal(stored.rollout_dir), compact=False)
    for call in paid:
        log.append(call.as_line())
    return total_usage(call.usage for call in paid)


def _refuse_failed_run(stored: RolloutResult, rebuilt: RolloutResult) -> None:
    """Raise unless the same agent ran to the same kind of end, and only a broken verifier left no reward."""
    fault = rebuilt.fault
    if fault and not rebuilt.scored and (rebuilt.outcome == "errored" or fault.retryable):
        if fault.kind in ("replay", UnfaithfulError.kind, NotApplicableError.kind):
            raise UnfaithfulError(f"Its replay failed. {fault.message}")
        raise BenchError(f"Its replay failed. {fault.message}", kind=fault.kind, retryable=fault.retryable)
    if (rebuilt.agent, rebuilt.model) != (stored.agent, stored.model):
        raise UnfaithfulError(f"The settings name the agent {rebuilt.agent}, which is not the one that ran.")
    if rebuilt.agent_fault and not stored.agent_fault:
        raise UnfaithfulError(f"Its agent ended badly only in the replay: {rebuilt.agent_fault.message}")


async def _take_grading(
    stored: RolloutResult,
    rebuilt: RolloutResult,
    config: RolloutConfig,
    task: Task,
    caveat: str | None,
    put_back: str | None,
    judge_usage: Usage | None,
) -> RolloutResult:
    """Put the rebuilt rollout's verdict, and the files of its grading, in the place of the stored ones."""
    attempt = begin_regrade(stored, config, None)
    attempt.record(**{name: getattr(rebuilt, name) for name in _GRADED_FIELDS}, task_path=rebuilt.task_path)
    is_agents = rebuilt.scored and not rebuilt.forfeit
    attempt.record(fault=stored.agent_fault if is_agents else rebuilt.fault)
    record_grading_inputs(attempt, stored, rebuilt.identity)
    attempt.journal.findings[:] = rebuilt.findings
    about_the_run = notes_apart_from_grading(rebuilt)
    for note in rebuilt.notes:
        if note not in about_the_run:
            attempt.journal.note_grading(note)
    how = f"by running {stored.agent} again" if stored.control else "from a replay of the agent's own calls"
    how += f", with the saved {put_back} in place of what that wrote" if put_back else ""
    note_regrade(attempt, stored, how, caveat)

    steps = [Path(layout.STEPS_DIR, step.name) if step.name else Path() for step in task.resolved_steps]
    names = [
        *map(Path, ROLLOUT_GRADING_FILES),
        *(step / name for step in steps for name in STEP_GRADING_FILES),
    ]
    folder = attempt.journal.folder
    earlier = ReplacedGrading(folder)
    try:
        earlier.move_aside(folder / name for name in names)
        for name in names:
            if (rebuilt.rollout_dir / name).exists():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(rebuilt.rollout_dir / name, folder / name)
        attempt.record(attempt=earlier.attempt + 1)
        return await store_regrade(attempt, stored, rebuilt.timing.get("verifier", 0), judge_usage)
    except BaseException:
        earlier.put_back()
        raise
