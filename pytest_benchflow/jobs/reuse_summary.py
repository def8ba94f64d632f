"""The lines that say what a job took from earlier ones, which verdicts flipped, and what it saved."""

from collections.abc import Collection
from textwrap import shorten

from pytest_benchflow.core.names import abridged_list
from pytest_benchflow.core.result import RolloutResult, total_usage
from pytest_benchflow.jobs.phrases import usage_text

_MAX_LISTED = 50
_MAX_REASON_LENGTH = 600


def reuse_lines(results: Collection[RolloutResult]) -> list[str]:
    """No lines for a job that took nothing, and regraded all that it was to. Make them printable."""
    reasons = sorted(
        f"{result.rollout_name}: {_one_line(result.not_regraded)}"
        for result in results
        if result.not_regraded
    )
    heading = f"The agent ran again in {len(reasons)} of the rollouts, whose work could not be regraded:"
    return [*_taken_lines(results), *([heading] if reasons else []), *_listed(reasons)]


def _taken_lines(results: Collection[RolloutResult]) -> list[str]:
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
    return lines + _listed(flips)


def _listed(items: list[str]) -> list[str]:
    more = [f"and {len(items) - _MAX_LISTED} more"] if len(items) > _MAX_LISTED else []
    return [f"  {item}" for item in items[:_MAX_LISTED] + more]


def _one_line(text: str) -> str:
    return shorten(text, _MAX_REASON_LENGTH, placeholder=" ...")


def _flip(result: RolloutResult) -> str | None:
    origin = result.origin
    if origin is None or origin.outcome == result.outcome:
        return None
    before, after = _verdict(origin.outcome, origin.reward), _verdict(result.outcome, result.reward)
    cause = f", after a change to {abridged_list(origin.changed)}" if origin.changed else ""
    caveat = f". {_one_line(origin.caveat)}" if origin.caveat else ""
    return f"{result.rollout_name}: {before} -> {after}{cause}{caveat}"


def _verdict(outcome: str, reward: float | None) -> str:
    return outcome if reward is None else f"{outcome} ({reward:g})"
