"""The gates: the checks on a job's results that decide whether a CI run passes."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from pytest_benchflow.core.drift import DRIFT_REMEDY, drift_verdict
from pytest_benchflow.core.job import Planned
from pytest_benchflow.core.names import abridged_list
from pytest_benchflow.core.result import RolloutResult
from pytest_benchflow.jobs.statistics import Group, summarise


@dataclass(frozen=True)
class GateResult:
    """What the gates found, in sentences: the problems that fail the run, and notes that do not."""

    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.problems


def check_gates(
    results: Iterable[RolloutResult],
    planned: Iterable[Planned] = (),
    *,
    fail_under: float | None = None,
    max_errors: int = 0,
    baseline: Sequence[RolloutResult] | None = None,
    max_drop: float | None = None,
    allow: Collection[str] = (),
) -> GateResult:
    """Check a job's results against the gates.

    A failed rollout of an agent fails the run, unless `fail_under` or `baseline` is given: then the scores
    decide. A control that did not end as expected always fails it, and so does replay drift, unless
    `allow` or the rollout's own run allowed that.
    """
    results = list(results)
    groups = summarise(results, planned).groups
    agent_results = [result for result in results if not result.control]
    verdict = GateResult()
    if not results:
        verdict.problems.append("No rollout finished.")
    for group in groups:
        if group.arm.control:
            verdict.problems.extend(_control_problems(group, results))
        elif fail_under is not None and group.score_of_planned < fail_under:
            verdict.problems.append(
                f"{group.label} passed {group.passed} of {group.planned} planned "
                f"({group.score_of_planned:.1%}), under the mark of {fail_under:.1%}."
            )
    verdict.problems.extend(_fault_problems([g for g in groups if not g.arm.control], max_errors))
    verdict.problems.extend(drift_problems(results, allow))
    if baseline is not None:
        _check_baseline(baseline, agent_results, max_drop, verdict)
    elif fail_under is None:
        failures = [result for result in agent_results if result.scored and not result.as_expected]
        if failures:
            verdict.problems.append(f"{len(failures)} of {len(agent_results)} rollouts failed.")
    return verdict


def drift_problems(results: Iterable[RolloutResult], allow: Collection[str] = ()) -> list[str]:
    """A sentence that names the replayed rollouts whose drift nobody allowed, or none if there are none."""
    names = sorted(each.rollout_dir.name for each in results if drift_verdict(each.replay_drift, allow))
    if not names:
        return []
    return [f"Replay drift: a prompt, skill or tool has changed in {abridged_list(names)}. {DRIFT_REMEDY}"]


def _control_problems(group: Group, results: Sequence[RolloutResult]) -> Iterator[str]:
    own_results = [
        r for r in results if r.control and (r.agent, r.variant) == (group.arm.agent, group.arm.variant)
    ]
    # Survivors are left to the kill rate.
    if unexpected := sorted({r.task for r in own_results if not (r.as_expected or r.survived)}):
        yield f"The control {group.arm.agent} did not end as expected on {abridged_list(unexpected)}."
    if group.missing:
        yield f"The control {group.arm.agent} left {group.missing} of its rollouts unfinished."


def _fault_problems(groups: Sequence[Group], allowed: int) -> Iterator[str]:
    counts = {
        "errored": sum(group.errored for group in groups),
        "unscored": sum(group.unscored for group in groups),
        "missing": sum(group.missing for group in groups),
    }
    if sum(counts.values()) > allowed:
        found = ", ".join(f"{count} {name}" for name, count in counts.items() if count)
        yield f"More rollouts have no reward ({found}) than the {allowed} allowed."
    elif never_scored := [group.label for group in groups if not group.scored]:
        yield f"No rollout of {abridged_list(never_scored)} was scored."


def _check_baseline(
    baseline: Sequence[RolloutResult],
    agent_results: Sequence[RolloutResult],
    max_drop: float | None,
    verdict: GateResult,
) -> None:
    """Compare the agents' results with the baseline's, and add the problems and notes to `verdict`."""
    from pytest_benchflow.jobs.compare import MIN_TASKS_FOR_SIGNIFICANCE, compare_results

    comparison = compare_results([result for result in baseline if not result.control], agent_results)
    if not agent_results:
        verdict.notes.append("Only controls ran, so nothing was held against the baseline.")
    # With a baseline, failed rollouts do not fail the run. An agent that is not compared would always pass.
    for arm in comparison.unpaired_b:
        verdict.problems.append(f"The baseline has no rollouts of {arm.label} to hold this job against.")
    for pairing in comparison.pairings:
        label = pairing.b.label
        change = pairing.score
        if change is None:
            verdict.problems.append(f"{label} scored no task that the baseline scored.")
            continue
        figures = (
            f"{change.a:.1%} to {change.b:.1%} on {change.tasks} shared tasks, "
            f"interval {change.interval.low:+.1%} to {change.interval.high:+.1%}, p = {change.p_value:.2g}"
        )
        if change.significant and change.difference < 0:
            verdict.problems.append(f"{label} fell below the baseline by more than noise: {figures}.")
        elif max_drop is not None and round(-change.difference, 9) > max_drop:
            verdict.problems.append(f"{label} fell more than {max_drop:.1%} below the baseline: {figures}.")
        else:
            verdict.notes.append(f"{label} is not measurably below the baseline: {figures}.")
        if change.tasks < MIN_TASKS_FOR_SIGNIFICANCE and max_drop is None:
            verdict.notes.append(
                f"Under {MIN_TASKS_FOR_SIGNIFICANCE} shared tasks, no drop is more than noise. "
                "Set --bench-max-drop."
            )
        if pairing.changed_tasks:
            verdict.notes.append(f"Tasks changed since the baseline: {abridged_list(pairing.changed_tasks)}.")
        if pairing.conditions:
            verdict.notes.append(f"Conditions differ from the baseline's: {', '.join(pairing.conditions)}.")
