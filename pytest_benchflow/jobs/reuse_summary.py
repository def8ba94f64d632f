"""The lines that say what a job took from earlier ones, which verdicts flipped, and what it saved."""

from collections.abc import Collection

from pytest_benchflow.core.names import abridged_list
from pytest_benchflow.core.result import RolloutResult, total_usage
from pytest_benchflow.jobs.phrases import usage_text

_MAX_FLIPS_LISTED = 50


def reuse_lines(results: Collection[RolloutResult]) -> list[str]:
    """No lines for a job that took nothing."""
    origins = [result.origin for result in results if result.origin]
    if not origins:
        return []
    jobs = abridged_list(sorted({origin.job for origin in origins}))
    reused = sum(origin.how == "reused" for origin in origins)
    others = (result.continued for result in results if not result.origin)
    continued = [each.paid_elsewhere for each in others if each and each.paid_elsewhere]
    counts = f"{reused} reused, {len(origins) - reused} regraded, "
    counts += f"{len(continued)} continued, " if continued else ""
    counts += f"{len(results) - len(origins) - len(continued)} run"
    saved = total_usage([*(origin.saved_usage for origin in origins), *continued])
    lines = [f"From {jobs}: {counts}." + (f" Saved {usage_text(saved)}." if saved else "")]
    flips = sorted(flip for result in results if (flip := _flip(result)))
    if flips:
        lines.append(f"Regrading flipped {len(flips)} of the verdicts:")
    elif reused < len(origins):
        lines.append("Regrading flipped no verdict.")
    lines += [f"  {flip}" for flip in flips[:_MAX_FLIPS_LISTED]]
    if len(flips) > _MAX_FLIPS_LISTED:
        lines.append(f"  and {len(flips) - _MAX_FLIPS_LISTED} more")
    return lines


def _flip(result: RolloutResult) -> str | None:
    origin = result.origin
    if origin is None or origin.outcome == result.outcome:
        return None
    before, after = _verdict(origin.outcome, origin.reward), _verdict(result.outcome, result.reward)
    cause = f", after a change to {abridged_list(origin.changed)}" if origin.changed else ""
    return f"{result.rollout_name}: {before} -> {after}{cause}"


def _verdict(outcome: str, reward: float | None) -> str:
    return outcome if reward is None else f"{outcome} ({reward:g})"
