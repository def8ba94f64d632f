"""Comparing two sets of rollouts, A and B, task by task, to see whether they differ by more than noise."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import product
from pathlib import Path, PurePath
from statistics import fmean
from typing import Any, Literal

from pydantic import BaseModel

from pytest_benchflow.core.config import Conditions
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.identity import Identity, settings_of, task_changes, without_ports
from pytest_benchflow.core.result import FORMAT_VERSION, RolloutResult
from pytest_benchflow.jobs.estimators import CONFIDENCE, Interval, difference_interval, sign_flip_p
from pytest_benchflow.jobs.reading import read_results
from pytest_benchflow.jobs.statistics import Arm, split_by_arm, split_by_task

Metric = Literal["score", "reward"]
_ResultsByTask = dict[str, list[RolloutResult]]
#: With fewer tasks than this, even a gain on every one of them could be noise.
MIN_TASKS_FOR_SIGNIFICANCE = 6


class Difference(BaseModel):
    """The difference between B and A in one metric, over the tasks that both scored.

    `difference` is B minus A. Each task counts once, however many trials it had.
    """

    tasks: int
    a: float
    b: float
    difference: float
    interval: Interval
    p_value: float
    #: The test rejects chance, and the interval leaves out 0.
    significant: bool
    improved: list[str]
    regressed: list[str]


class Pairing(BaseModel):
    """The comparison of one arm of A with one arm of B."""

    a: Arm
    b: Arm
    #: None where no task was scored on both sides.
    score: Difference | None
    reward: Difference | None
    #: Tasks that only one side scored, which the differences leave out.
    only_a: list[str]
    only_b: list[str]
    #: Unscored and errored rollouts.
    faults_a: int
    faults_b: int
    #: Tasks whose files were not the same on both sides.
    changed_tasks: list[str]
    #: Each condition that differed, with its values in A and in B.
    conditions: dict[str, tuple[str, str]]


class Comparison(BaseModel):
    """The comparison of two sets of rollouts, A and B: a pairing for each pair of arms that were compared."""

    schema_version: int = FORMAT_VERSION
    confidence: float = CONFIDENCE
    pairings: list[Pairing]
    #: Arms with no counterpart.
    unpaired_a: list[Arm]
    unpaired_b: list[Arm]


def paired_difference(
    a: Iterable[RolloutResult], b: Iterable[RolloutResult], metric: Metric = "score"
) -> Difference | None:
    """B minus A in pass rate or mean reward, or None where no task was scored on both sides."""
    scored_a, scored_b = _scored_by_task(a, b)
    means_a = _task_means(scored_a, metric)
    means_b = _task_means(scored_b, metric)
    # Rounded, so that a float's error does not count as a change.
    changes = {task: round(means_b[task] - means_a[task], 12) for task in means_a if task in means_b}
    if not changes:
        return None
    values = list(changes.values())
    low, high = difference_interval(values)
    p_value = sign_flip_p(values)
    return Difference(
        tasks=len(changes),
        a=fmean(means_a[task] for task in changes),
        b=fmean(means_b[task] for task in changes),
        difference=fmean(values),
        interval=Interval(max(low, -1.0), min(high, 1.0)) if metric == "score" else Interval(low, high),
        p_value=p_value,
        significant=p_value < 1 - CONFIDENCE and not low <= 0 <= high,
        improved=[task for task, change in changes.items() if change > 0],
        regressed=[task for task, change in changes.items() if change < 0],
    )


def compare_results(a: Iterable[RolloutResult], b: Iterable[RolloutResult]) -> Comparison:
    """Compare each arm that both sides have.

    If they share no arm but controls, and one side has a single agent, that agent is compared with each of
    the other side's.
    """
    arms_a, arms_b = split_by_arm(a), split_by_arm(b)
    pairs = [(arm, arm) for arm in arms_a if arm in arms_b]
    if all(arm.control for arm, _ in pairs):
        agents_a, agents_b = _agent_arms(arms_a), _agent_arms(arms_b)
        one_side_has_one = len(agents_a) == 1 or len(agents_b) == 1
        if one_side_has_one and set(agents_a).isdisjoint(agents_b):
            pairs = [*product(agents_a, agents_b), *pairs]
    paired_a = {arm for arm, _ in pairs}
    paired_b = {arm for _, arm in pairs}
    return Comparison(
        pairings=[_pairing(arm_a, arms_a[arm_a], arm_b, arms_b[arm_b]) for arm_a, arm_b in pairs],
        unpaired_a=[arm for arm in arms_a if arm not in paired_a],
        unpaired_b=[arm for arm in arms_b if arm not in paired_b],
    )


def compare_jobs(
    a: str | Path, b: str | Path | None = None, *, arm_a: str | None = None, arm_b: str | None = None
) -> Comparison:
    """Compare two stored jobs task by task, or two arms of one job.

    An arm is the rollouts of one agent and model. Name one by its label, variant, agent, model or skill mode.
    """
    if b is None and not (arm_a and arm_b):
        raise ConfigError("Give a second job, or name two arms of this one with --a and --b.")
    first = read_results(a)
    second = first if b is None else read_results(b)
    comparison = compare_results(_select_arm(first, arm_a, a), _select_arm(second, arm_b, b or a))
    if not comparison.pairings:
        labels_a = ", ".join(arm.label for arm in comparison.unpaired_a)
        labels_b = ", ".join(arm.label for arm in comparison.unpaired_b)
        raise ConfigError(
            f"The jobs have no agent and model in common: {a} has [{labels_a}], and {b} has [{labels_b}]. "
            "Choose one of each with --a and --b."
        )
    return comparison


def _agent_arms(arms: Collection[Arm]) -> list[Arm]:
    """The arms that are neither controls nor forks, or all the arms where that leaves none."""
    return [arm for arm in arms if not arm.control and not arm.forked] or list(arms)


def _select_arm(results: list[RolloutResult], name: str | None, job: str | Path) -> list[RolloutResult]:
    """The results of the one arm that `name` names, or all of them where it is None."""
    if name is None:
        return results
    arms = split_by_arm(results)
    matches = [arm for arm in arms if arm.label == name]
    if not matches:
        matches = [arm for arm in arms if name in (arm.variant, arm.agent, arm.model, arm.skill_mode)]
    if len(matches) != 1:
        choices = ", ".join(repr(arm.label) for arm in matches or arms)
        raise ConfigError(f"{job}: {name!r} names {len(matches)} of its arms. Give one of: {choices}.")
    return arms[matches[0]]


def _scored_by_task(
    a: Iterable[RolloutResult], b: Iterable[RolloutResult]
) -> tuple[_ResultsByTask, _ResultsByTask]:
    """Each side's scored results, by task.

    BenchFlow knows the task `org/name` as `name`. So where the sides have no name in common and one of them
    has no prefixes, the other loses its prefixes, unless two of its tasks would then have the same name.
    """
    tasks_a, tasks_b = split_by_task(a), split_by_task(b)
    if tasks_a.keys().isdisjoint(tasks_b):
        short_a, short_b = _without_prefixes(tasks_a), _without_prefixes(tasks_b)
        names_stay_distinct = len(short_a) == len(tasks_a) and len(short_b) == len(tasks_b)
        one_side_has_no_prefixes = short_a == tasks_a or short_b == tasks_b
        if names_stay_distinct and one_side_has_no_prefixes:
            tasks_a, tasks_b = short_a, short_b
    return _only_scored(tasks_a), _only_scored(tasks_b)


def _without_prefixes(tasks: _ResultsByTask) -> _ResultsByTask:
    return {task.rpartition("/")[2]: trials for task, trials in tasks.items()}


def _only_scored(tasks: _ResultsByTask) -> _ResultsByTask:
    scored = {task: [result for result in trials if result.scored] for task, trials in tasks.items()}
    return {task: trials for task, trials in scored.items() if trials}


def _task_means(tasks: _ResultsByTask, metric: Metric) -> dict[str, float]:
    """Each task's pass rate or mean reward."""
    means = {}
    for task, trials in tasks.items():
        if metric == "score":
            values = [1.0 if result.passed else 0.0 for result in trials]
        else:
            values = [result.reward for result in trials if result.reward is not None]
        if values:
            means[task] = fmean(values)
    return means


def _pairing(arm_a: Arm, a: Sequence[RolloutResult], arm_b: Arm, b: Sequence[RolloutResult]) -> Pairing:
    scored_a, scored_b = _scored_by_task(a, b)
    shared = [task for task in scored_a if task in scored_b]
    return Pairing(
        a=arm_a,
        b=arm_b,
        score=paired_difference(a, b),
        reward=paired_difference(a, b, "reward"),
        only_a=[task for task in scored_a if task not in scored_b],
        only_b=[task for task in scored_b if task not in scored_a],
        faults_a=sum(1 for result in a if not result.scored),
        faults_b=sum(1 for result in b if not result.scored),
        changed_tasks=[task for task in shared if _task_changed(scored_a[task], scored_b[task])],
        conditions=_differing_conditions(
            [r for task in shared for r in scored_a[task]], [r for task in shared for r in scored_b[task]]
        ),
    )


def _task_changed(a: Sequence[RolloutResult], b: Sequence[RolloutResult]) -> bool:
    """Whether a task's files differed between the sides.

    Without identities, it goes by the whole task's digest. Each runner has its own way to make that, so this
    can be known only where the sides share a runner.
    """
    identities_a, identities_b = _identities(a), _identities(b)
    if identities_a and identities_b:
        return any(task_changes(one, other) for one, other in product(identities_a, identities_b))
    digests_a = {(result.runner, result.task_digest) for result in a if result.task_digest}
    digests_b = {(result.runner, result.task_digest) for result in b if result.task_digest}
    shared_runners = {runner for runner, _ in digests_a} & {runner for runner, _ in digests_b}
    return bool(shared_runners) and digests_a != digests_b


def _identities(results: Sequence[RolloutResult]) -> list[Identity]:
    """The distinct identities of the results, or none unless each has one."""
    known = [result.identity for result in results if result.identity]
    return list({repr(each): each for each in known}.values()) if len(known) == len(results) else []


#: How to read each condition that a result has a field for. The others are in its `overrides`.
_CONDITIONS: Mapping[str, Callable[[RolloutResult], Any]] = {
    "runner": lambda r: r.runner,
    "dataset": lambda r: r.dataset,
    "sandbox": lambda r: r.sandbox,
    "threshold": lambda r: r.threshold,
    "task_image": lambda r: r.task_image,
    "emulated": lambda r: r.emulated,
    "isolation": lambda r: r.isolation,
    "agent_version": lambda r: r.roles[0].agent_version if r.roles else None,
}


def _differing_conditions(
    a: Sequence[RolloutResult], b: Sequence[RolloutResult]
) -> dict[str, tuple[str, str]]:
    """Each condition whose values were not the same on both sides, with its values in A and in B."""
    by_content = all(result.identity for result in (*a, *b))
    same_agent = {result.agent for result in a} == {result.agent for result in b}
    conditions_a, conditions_b = ([_conditions(r, by_content, same_agent) for r in side] for side in (a, b))
    others = {name for conditions in (*conditions_a, *conditions_b) for name in conditions} - set(_CONDITIONS)
    differing = {}
    for name in [*_CONDITIONS, *sorted(others)]:
        values_a, values_b = _distinct_values(conditions_a, name), _distinct_values(conditions_b, name)
        if values_a != values_b:
            differing[name] = (values_a, values_b)
    return differing


def _conditions(result: RolloutResult, by_content: bool, same_agent: bool) -> dict[str, Any]:
    """A result's conditions. `by_content` puts the content of files and code in the place of their paths."""
    conditions = {name: without_ports(str(value)) for name, value in result.overrides.items()}
    for name in conditions.keys() & {"skills_dir", "context_root", "replay"}:
        conditions[name] = "set" if by_content else PurePath(conditions[name]).name
    if by_content and result.identity:
        settings = settings_of(result.identity)
        inputs = settings.agent | settings.grading
        told_elsewhere = {*Conditions.model_fields, "model", *(() if same_agent else ("agent",))}
        conditions |= {
            name: value for name, value in inputs.items() if name.partition(".")[0] not in told_elsewhere
        }
    return conditions | {name: read(result) for name, read in _CONDITIONS.items()}


def _distinct_values(conditions: Sequence[Mapping[str, Any]], name: str) -> str:
    """The distinct values that a condition had, as text."""
    return ", ".join(sorted({"unset" if each.get(name) is None else str(each[name]) for each in conditions}))
