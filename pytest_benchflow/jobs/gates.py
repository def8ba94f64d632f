"""Whether a job's rollouts let a CI run pass."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from pytest_benchflow.core.job import Planned
from pytest_benchflow.core.result import RolloutResult
from pytest_benchflow.jobs.statistics import Group, summarise


@dataclass(frozen=True)
class GateResult:
    """Why the run fails, if it does, and what else the gates saw. Each entry is a sentence."""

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
) -> GateResult:
    """Judge a job. `fail_under` and `baseline` forgive failed rollouts. Nothing forgives a red control."""
    results = list(results)
    groups = summarise(results, planned).groups
    agents = [result for result in results if not result.control]
    verdict = GateResult()
    if not results:
        verdict.problems.append("No rollout finished.")
    for group in groups:
        if group.arm.control:
            verdict.problems.extend(_red_control(group, results))
        elif fail_under is not None and group.score_of_planned < fail_under:
            verdict.problems.append(
                f"{group.label} passed {group.passed} of {group.planned} planned "
                f"({group.score_of_planned:.1%}), under the mark of {fail_under:.1%}."
            )
    verdict.problems.extend(_too_many_faults([g for g in groups if not g.arm.control], max_errors))
    if baseline is not None:
        _hold_against(baseline, agents, max_drop, verdict)
    elif fail_under is None and (red := sum(r.scored and r.outcome != r.expected for r in agents)):
        verdict.problems.append(f"{red} of {len(agents)} rollouts failed.")
    return verdict


def _red_control(group: Group, results: Sequence[RolloutResult]) -> Iterator[str]:
    mine = [r for r in results if r.control and (r.agent, r.variant) == (group.arm.agent, group.arm.variant)]
    if red := sorted({result.task for result in mine if result.outcome != result.expected}):
        yield f"The control {group.arm.agent} did not end as expected on {some_of(red)}."
    if group.missing:
        yield f"The control {group.arm.agent} left {group.missing} of its rollouts unfinished."


def _too_many_faults(groups: Sequence[Group], allowed: int) -> Iterator[str]:
    counts = {name: sum(getattr(g, name) for g in groups) for name in ("errored", "unscored", "missing")}
    if sum(counts.values()) > allowed:
        found = ", ".join(f"{count} {name}" for name, count in counts.items() if count)
        yield f"More rollouts have no reward ({found}) than the {allowed} allowed."
    elif groups and (dark := [group.label for group in groups if not group.scored]):
        yield f"No rollout of {some_of(dark)} was scored."


def _hold_against(
    baseline: Sequence[RolloutResult],
    agents: Sequence[RolloutResult],
    max_drop: float | None,
    verdict: GateResult,
) -> None:
    from pytest_benchflow.jobs.compare import MIN_TELLING_TASKS, compare_results

    comparison = compare_results([result for result in baseline if not result.control], agents)
    if not agents:
        verdict.notes.append("Only controls ran, so nothing was held against the baseline.")
    # A baseline forgives failed rollouts, so an agent that escapes the comparison would always pass.
    for arm in comparison.unpaired_b:
        verdict.problems.append(f"The baseline has no rollouts of {arm.label} to hold this job against.")
    for pairing in comparison.pairings:
        label, change = pairing.b.label, pairing.score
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
        if change.tasks < MIN_TELLING_TASKS and max_drop is None:
            verdict.notes.append(
                f"Under {MIN_TELLING_TASKS} shared tasks, no drop is more than noise. Set --bench-max-drop."
            )
        if pairing.changed_tasks:
            verdict.notes.append(f"Tasks changed since the baseline: {some_of(pairing.changed_tasks)}.")
        if pairing.conditions:
            verdict.notes.append(f"Conditions differ from the baseline's: {', '.join(pairing.conditions)}.")


def some_of(names: Sequence[str], most: int = 8) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
