"""Scoring a finished rollout again, from what it saved, without running the agent."""

import tarfile
import zlib
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from pytest_benchflow.core import layout
from pytest_benchflow.core.config import RolloutConfig
from pytest_benchflow.core.errors import BenchError, ConfigError, VerifierError
from pytest_benchflow.core.records import StoredConfig, damaged_record, read_record
from pytest_benchflow.core.result import (
    DamagedResultError,
    RolloutResult,
    Usage,
    read_result,
    total_usage,
    write_result,
)
from pytest_benchflow.core.reward_math import reaches
from pytest_benchflow.rewards.workspace.saved import SavedState
from pytest_benchflow.rollout.attempt import Attempt, CallerContext, overrides_of
from pytest_benchflow.rollout.context import RolloutContext
from pytest_benchflow.rollout.experiments.verdicts import VERDICT_ACTIONS, forfeit_if_asked
from pytest_benchflow.rollout.folders import EarlierGrading
from pytest_benchflow.rollout.grading import prepare_graders
from pytest_benchflow.rollout.grading_notes import notes_apart_from_grading
from pytest_benchflow.rollout.restoring import grade_saved_work, read_saved_state
from pytest_benchflow.rollout.steps import reaches_min_reward
from pytest_benchflow.tasks.model import ResolvedStep, Task

#: The settings that only grading meets. A regrade replaces them in `overrides`, also with their defaults.
_GRADING_SETTINGS = {"threshold", "hardening", "suspicious", "judge_model", "verifier_timeout_multiplier"}
#: The settings that both the agent and grading meet. Every other setting is the agent's alone.
_SHARED_SETTINGS = {
    "timeout_multiplier",
    "build_timeout_multiplier",
    "setup_timeout_multiplier",
    "cpus",
    "memory_mb",
    "storage_mb",
    "gpus",
    "platform",
    "build",
    "context_root",
    "sandbox_user",
}


@dataclass(frozen=True)
class Regraded:
    """The new result of a regrade."""

    result: RolloutResult
    #: The note that lists what of the agent's work was not saved, if anything was not.
    unsaved_note: str | None


async def regrade(
    rollout_dir: str | Path,
    *,
    config: RolloutConfig | None = None,
    caller: CallerContext | None = None,
    partial: bool = False,
) -> RolloutResult:
    """Grade a stored rollout again from the work that it saved, and return the new result.

    Where it cannot be regraded, this returns the stored result, with a note that says why. A `config` takes
    the place of the stored settings, but for a threshold that it does not set. A low reward is refused when
    some of the agent's work was not saved, unless `partial` accepts it.
    """
    stored = stored_result(Path(rollout_dir))
    try:
        regraded = await regrade_or_raise(stored, config or stored_config(stored), caller, partial=partial)
    except BenchError as error:
        return stored.model_copy(update={"notes": [*stored.notes, f"It was not regraded: {error}"]})
    return regraded.result


def regrade_method(stored: RolloutResult, task: Task) -> Literal["files", "replay"] | None:
    """How a stored rollout can be graded faithfully by the task as it is now, or None where it cannot.

    This is quick, and starts nothing.
    """
    if stored.outcome == "errored" or stored.mutant or len(task.resolved_steps) > 1:
        return None
    file = stored.rollout_dir / layout.SAVED_STATE
    with suppress(BenchError):
        if file.is_file() and not read_record(file, SavedState).missing:
            return "files"
    return None


async def regrade_faithfully(
    stored: RolloutResult, config: RolloutConfig, caller: CallerContext | None
) -> RolloutResult:
    """Grade a stored rollout again, in its own folder, and return the new result, whatever its reward.

    This raises a `BenchError`, and changes nothing, where it cannot. Its kind is `unfaithful` where the
    state that the agent left could not be made again.
    """
    return (await regrade_or_raise(stored, config, caller)).result


def stored_result(folder: Path) -> RolloutResult:
    """The result of the rollout in `folder`."""
    try:
        result = read_result(folder, RolloutResult)
    except DamagedResultError as error:
        raise damaged_record(error.path, error.problems) from None
    return result.model_copy(update={"rollout_dir": folder.absolute()})


def stored_config(stored: RolloutResult, **changes: Any) -> RolloutConfig:
    """The settings that a stored rollout ran under, with `changes` on top."""
    values = read_record(stored.rollout_dir / layout.CONFIG, StoredConfig).config
    values["task_path"] = stored.task_path or values.get("task_path")
    values["threshold"] = stored.threshold  # An earlier regrade may have changed it.
    # Consent is the present user's to give, and is not taken from a file that someone else may have sent.
    return RolloutConfig(**{**values, "allow": [], "scenes": [], **changes})


def refuse_mutant(stored: RolloutResult) -> None:
    """Raise for the result of a mutant or a harmless change, which stores no work."""
    if stored.mutant:
        agent = f"{'mutant' if stored.expected == 'failed' else 'harmless'}:{stored.mutant.id}"
        raise ConfigError(
            "A mutant stores no work, as it is made anew from the task's solution. "
            f"To grade it again, run pytest on the task with --agent {agent}."
        )


async def regrade_or_raise(
    stored: RolloutResult,
    config: RolloutConfig,
    caller: CallerContext | None = None,
    *,
    partial: bool = False,
) -> Regraded:
    """Do as `regrade` does, but raise where it refuses. The earlier result is kept under `attempts/`."""
    if stored.outcome == "errored":
        raise ConfigError("The rollout errored before it could be graded. Run it again with --bench-resume.")
    refuse_mutant(stored)
    config = _config_for_regrade(stored, config)
    attempt = Attempt(config, caller)
    attempt.start_from(stored, notes_apart_from_grading(stored))
    attempt.record(threshold=config.threshold, overrides=_merged_overrides(stored, config))
    attempt.record(verifier_exit_code=None, checks=[])
    context = saved = None
    try:
        context = await attempt.open_context()
        saved = await _grade_again(attempt, context, stored, partial)
    except (OSError, EOFError, tarfile.TarError, zlib.error) as cause:
        raise ConfigError(
            f"{attempt.journal.folder}: what it saved cannot be read ({cause}). Run the rollout again."
        ) from None
    finally:
        await attempt.clean_up()
        if context and saved is None and context.proxy.judge_usage:
            _store_discarded_grading(stored, context.proxy.judge_usage)
    attempt.record(timing={**stored.timing, "verifier": attempt.journal.timing.get("verifier", 0)})
    if context.proxy.judge_usage:
        attempt.record(
            judge_usage=context.proxy.judge_usage,
            discarded_usage=total_usage([stored.discarded_usage, stored.judge_usage]),
        )
    unsaved_note = _unsaved_note(saved)
    if unsaved_note:
        unsaved_note = attempt.journal.redactor.text(unsaved_note)
    return Regraded(await attempt.store_result(), unsaved_note)


def _store_discarded_grading(stored: RolloutResult, judge_usage: Usage) -> None:
    """Add to the stored result, which stays, what the judge of a failed regrade was paid for."""
    stored.discarded_usage = total_usage([stored.discarded_usage, judge_usage])
    with suppress(OSError):  # The regrade's own error is the one to report.
        write_result(stored, stored.rollout_dir)


async def _grade_again(
    attempt: Attempt, context: RolloutContext, stored: RolloutResult, partial: bool
) -> SavedState:
    """Grade the last step that the rollout reached, and score the attempt. Returns what had been saved."""
    earlier_rewards = _rewards_of_earlier_steps(context, stored)
    step = context.task.resolved_steps[len(earlier_rewards)]
    had_rubric = (context.journal.folder / layout.WORKSPACE_DIR).is_dir()
    if had_rubric and not (context.config.rubric or context.task.strategy):
        raise ConfigError("A rubric scored it, and none was given now. Pass the rubric in the config.")
    saved = read_saved_state(context, step)
    grader = (await prepare_graders(context))[len(earlier_rewards)]

    _forget_experiments(attempt, context, step)
    earlier_grading = EarlierGrading(context.journal.folder, context.step_folder(step))
    try:
        grade, saved = await grade_saved_work(context, grader, saved, stored)
        if attempt.result.suspicious:  # An earlier step's mark.
            grade = forfeit_if_asked(grader, replace(grade, suspicious=True))
        attempt.record_grade(step, grade)
        rewards = grade.rewards_or_raise()
        _refuse_doubtful_rewards(context, step, rewards, [] if partial else saved.missing)
        if saved.missing and not partial and not (grade.forfeit or grade.suspicious):
            _refuse_to_clear(stored, saved.missing)
        attempt.score_steps(context, [*earlier_rewards, rewards])
    except BaseException as error:
        # Only a verifier that had all of the work, and failed for good, replaces the stored result.
        if not isinstance(error, VerifierError) or error.retryable or saved.missing:
            earlier_grading.put_back()
            raise
        attempt.fail(error)
    attempt.record(attempt=earlier_grading.attempt + 1)

    source = "artifacts" if grader.plan.separate_environment else "workspace"
    changed = (
        ", with a task that has changed since" if attempt.result.task_digest != stored.task_digest else ""
    )
    context.journal.note_grading(f"Regraded from the saved {source}{changed}.")
    if unsaved_note := _unsaved_note(saved):
        context.journal.note_grading(unsaved_note)
    if earlier_rewards:
        context.journal.note_grading(
            f"Regraded the step {step.name} alone. Earlier steps keep their rewards."
        )
    return saved


def _forget_experiments(attempt: Attempt, context: RolloutContext, step: ResolvedStep) -> None:
    """Take a step's experiments, and their verdicts, out of the result. Those of earlier steps stay."""
    journal, result = context.journal, attempt.result
    own = (context.step_folder(step) / layout.EXPERIMENTS_DIR).relative_to(journal.folder)
    kept = [each for each in result.experiments if Path(each.folder or "").parent != own]
    marked_earlier = any(each.suspicious for each in result.steps if each.name != step.name)
    attempt.record(experiments=kept, suspicious=marked_earlier)
    if not marked_earlier:
        journal.findings[:] = [each for each in journal.findings if each.action not in VERDICT_ACTIONS]


def _config_for_regrade(stored: RolloutResult, config: RolloutConfig) -> RolloutConfig:
    folder = stored.rollout_dir.resolve()
    return config.model_copy(
        update={
            "jobs_dir": folder.parent.parent,
            "job_name": folder.parent.name,
            "rollout_name": folder.name,
            "skill_mode": stored.skill_mode,  # It decides which image the agent had.
            "threshold": config.threshold if "threshold" in config.model_fields_set else stored.threshold,
            "keep": False,
            "record": None,  # A recording of the judge's calls alone would replace the agent's.
        }
    )


def _merged_overrides(stored: RolloutResult, config: RolloutConfig) -> dict[str, Any]:
    """The overrides that the agent ran under, with those that it is graded under now."""
    merged = {name: value for name, value in stored.overrides.items() if name not in _GRADING_SETTINGS}
    for name, value in overrides_of(config).items():
        if name in _GRADING_SETTINGS | _SHARED_SETTINGS:
            merged.setdefault(name, value)
    return merged


def _rewards_of_earlier_steps(context: RolloutContext, stored: RolloutResult) -> list[dict[str, float]]:
    """The stored rewards of the steps before the last one that was reached."""
    names = [step.name for step in context.task.resolved_steps if step.name]
    if [record.name for record in stored.steps] != names:
        raise ConfigError(f"{context.task.manifest}: its steps have changed. Run the rollout again.")
    reached = [record for record in stored.steps if record.reached]
    return [{"reward": 0, **(record.rewards or {})} for record in reached[:-1]]


def _refuse_doubtful_rewards(
    context: RolloutContext, step: ResolvedStep, rewards: dict[str, float], missing: list[str]
) -> None:
    """Refuse a low reward that `missing` work may explain, and a reward that would have led to more steps."""
    if missing and not reaches(rewards["reward"], context.config.threshold):
        raise ConfigError(
            f"The reward would be {rewards['reward']:g}, perhaps only because this was not saved: "
            f"{'; '.join(missing)}. Run the rollout again, or accept the reward with --partial."
        )
    if step is not context.task.resolved_steps[-1] and reaches_min_reward(step, rewards):
        raise ConfigError(f"The agent never got the steps after {step.name}. Run the rollout again.")


def _refuse_to_clear(stored: RolloutResult, missing: list[str]) -> None:
    """Refuse to lift a forfeit or a mark, since its cause may be among the `missing` work."""
    if stored.forfeit or stored.suspicious:
        raise ConfigError(
            f"Its {'forfeit' if stored.forfeit else 'mark'} would be lifted, perhaps only because this was "
            f"not saved: {'; '.join(missing)}. Run the rollout again, or accept that with --partial."
        )


def _unsaved_note(saved: SavedState) -> str | None:
    unsaved = saved.missing + saved.doubts
    return f"Regraded without what was not saved: {'; '.join(unsaved)}." if unsaved else None
