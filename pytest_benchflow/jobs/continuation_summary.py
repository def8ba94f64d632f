"""The lines that say which rollouts were continued, and which of them went live early."""

from collections.abc import Collection

from pytest_benchflow.core.result import ContinuedCalls, RolloutResult, total_usage
from pytest_benchflow.jobs.phrases import first_line, usage_text

_MAX_LISTED = 20
_MAX_DIFFERENCE_LENGTH = 400


def continuation_lines(results: Collection[RolloutResult]) -> list[str]:
    """No lines where no rollout was continued. They quote agents, so make them printable."""
    # The calls of a result that comes from another job were continued there, or only rebuilt its state.
    continued = {result.rollout_name: result.continued for result in results if not result.origin}
    from_logs = {name: each for name, each in continued.items() if each and each.source == "log"}
    replayed = {name: each for name, each in continued.items() if each and each.source == "recording"}
    lines = []
    if from_logs:
        answered = total_usage(each.usage for each in from_logs.values())
        saving = (
            f"Not paid for again: {usage_text(answered)}." if answered else "No call could be used again."
        )
        lines += [f"Continued {len(from_logs)} of the rollouts from their logs. {saving}"]
        lines += _went_live_lines(from_logs)
    if replayed:
        n_live = sum(each.went_live_at is not None for each in replayed.values())
        lines += [f"The replay went live in {n_live} of {len(replayed)} rollouts."]
        lines += _went_live_lines(replayed)
    return lines


def _went_live_lines(continued: dict[str, ContinuedCalls]) -> list[str]:
    lines = [
        f"  {name} went live at turn {each.went_live_at}: "
        + first_line(each.difference or "", _MAX_DIFFERENCE_LENGTH)
        for name, each in sorted(continued.items())
        if each.went_live_at is not None
    ]
    left_out = len(lines) - _MAX_LISTED
    return lines[:_MAX_LISTED] + ([f"  and {left_out} more"] if left_out > 0 else [])
