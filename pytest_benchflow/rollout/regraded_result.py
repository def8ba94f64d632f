"""What the result of a regrade has in common, whether it came from saved files or from a replay."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pytest_benchflow.core.config import RolloutConfig
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.identity import GRADING_SETTINGS, Identity
from pytest_benchflow.core.result import RolloutResult, Usage, total_usage, write_result
from pytest_benchflow.rollout.attempt import CUT_OFF, Attempt, CallerContext, overrides_of
from pytest_benchflow.rollout.grading_notes import notes_apart_from_grading

#: The settings that both the agent and grading meet.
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


class UnfaithfulError(ConfigError):
    """An error raised when the state that a rollout's agent left cannot be made again."""

    kind = "unfaithful"


@dataclass(frozen=True)
class Regraded:
    """The new result of a regrade."""

    result: RolloutResult
    #: The note on how what was graded may differ from what the agent left, if it may.
    caveat: str | None


def was_cut_off(stored: RolloutResult) -> bool:
    """Whether a result is that of `ungraded.json`."""
    return stored.fault is not None and stored.fault.kind == CUT_OFF


def begin_regrade(stored: RolloutResult, config: RolloutConfig, caller: CallerContext | None) -> Attempt:
    """An attempt in the stored rollout's folder, whose result is the stored one without its grading."""
    attempt = Attempt(config, caller)
    attempt.start_from(stored, notes_apart_from_grading(stored))
    attempt.record(threshold=config.threshold, overrides=_merged_overrides(stored, config))
    attempt.record(verifier_exit_code=None, checks=[])
    return attempt


def record_grading_inputs(attempt: Attempt, stored: RolloutResult, present: Identity | None) -> None:
    """Give the result the stored identity, if there is one, with the grading part of the `present` one."""
    grading = present.grading if present else {}
    attempt.record(identity=stored.identity and stored.identity.model_copy(update={"grading": grading}))


def note_regrade(attempt: Attempt, stored: RolloutResult, how: str, caveat: str | None) -> None:
    """Add the notes that say how the rollout was graded again."""
    changed = (
        ", with a task that has changed since" if attempt.result.task_digest != stored.task_digest else ""
    )
    attempt.journal.note_grading(f"Regraded {how}{changed}.")
    if caveat:
        attempt.journal.note_grading(caveat)


async def store_regrade(
    attempt: Attempt, stored: RolloutResult, verifier_sec: float, judge_usage: Usage | None
) -> RolloutResult:
    """Write the new result. The agent's usage and times stay the stored ones."""
    attempt.record(timing={**stored.timing, "verifier": verifier_sec})
    if judge_usage:
        discarded = total_usage([stored.discarded_usage, stored.judge_usage])
        attempt.record(judge_usage=judge_usage, discarded_usage=discarded)
    return await attempt.store_result()


def store_discarded_grading(stored: RolloutResult, judge_usage: Usage | None) -> None:
    """Add to the stored result, which stays, what the judge of a failed regrade was paid for."""
    if judge_usage and not was_cut_off(stored):  # For that, `read_ungraded` goes by the log.
        stored.discarded_usage = total_usage([stored.discarded_usage, judge_usage])
        with suppress(OSError):  # The regrade's own error is the one to report.
            write_result(stored, stored.rollout_dir)


def _merged_overrides(stored: RolloutResult, config: RolloutConfig) -> dict[str, Any]:
    """The overrides that the agent ran under, with those that it is graded under now."""
    merged = {name: value for name, value in stored.overrides.items() if name not in GRADING_SETTINGS}
    for name, value in overrides_of(config).items():
        if name in GRADING_SETTINGS | _SHARED_SETTINGS:
            merged.setdefault(name, value)
    return merged
