"""Scores for each agent and model, always beside what was not scored."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from statistics import fmean

from pydantic import BaseModel, ConfigDict

from pytest_benchflow.core.job import Planned
from pytest_benchflow.core.result import FORMAT_VERSION, RolloutResult, Usage
from pytest_benchflow.jobs.estimators import (
    CONFIDENCE,
    Interval,
    TaskTrials,
    pass_at_k,
    pass_hat_k,
    score_interval,
)


class Arm(BaseModel):
    """Whose score a rollout enters. Rollouts of different arms are never added up."""

    model_config = ConfigDict(frozen=True)

    agent: str
    model: str | None = None
    variant: str | None = None
    skill_mode: str | None = None
    control: bool = False
    task_image: bool = True
    #: Continuations of another rollout, which are not fresh trials.
    forked: bool = False

    @property
    def label(self) -> str:
        marks = [
            f"skills: {self.skill_mode}" if self.skill_mode else "",
            "control" if self.control else "",
            "" if self.task_image else "not the task's image",
            "forked" if self.forked else "",
        ]
        name = self.variant or (f"{self.agent}+{self.model}" if self.model else self.agent)
        return f"{name} ({', '.join(filter(None, marks))})" if any(marks) else name


class Group(BaseModel):
    """The figures of one arm. A figure that nothing measured is None, never 0."""

    arm: Arm
    label: str
    tasks: int
    planned: int
    scored: int
    passed: int
    failed: int
    unscored: int
    errored: int
    #: Planned rollouts that left no result.
    missing: int
    #: passed ÷ scored
    score: float | None
    #: passed ÷ planned
    score_of_planned: float
    interval: Interval | None
    mean_reward: float | None
    pass_at_k: dict[int, float]
    pass_hat_k: dict[int, float]
    #: The tasks behind each k: those with at least k scored trials.
    tasks_at_k: dict[int, int]
    usage: Usage | None
    judge_usage: Usage | None
    #: The sum of the rollouts' wall-clock times.
    time_sec: float
    #: The same for each phase.
    timing: dict[str, float]
    #: How many rollouts ended with each kind of fault, graded or not.
    faults: dict[str, int]


class Summary(BaseModel):
    """A job's figures: its agents, then its controls."""

    schema_version: int = FORMAT_VERSION
    confidence: float = CONFIDENCE
    groups: list[Group]


def summarise(results: Iterable[RolloutResult], planned: Iterable[Planned] = ()) -> Summary:
    """The figures of each arm. A planned rollout without a result counts as missing."""
    results = list(results)
    arms = split_by_arm(results)
    absent: dict[Arm, list[Planned]] = defaultdict(list)
    for slot in unfinished(results, planned):
        absent[matching_arm(arm_of(slot), arms)].append(slot)
    order = sorted({*arms, *absent}, key=lambda arm: (arm.control, arm.label))
    return Summary(groups=[_group(arm, arms.get(arm, []), absent[arm]) for arm in order])


def unfinished(results: Iterable[RolloutResult], planned: Iterable[Planned]) -> list[Planned]:
    """The planned rollouts that left no result."""
    done = Counter(result.rollout_dir.name for result in results)
    left = []
    for slot in planned:
        done[slot.rollout] -= 1
        if done[slot.rollout] < 0:
            left.append(slot)
    return left


def arm_of(rollout: RolloutResult | Planned) -> Arm:
    return Arm(
        agent=rollout.agent,
        model=rollout.model,
        variant=rollout.variant,
        skill_mode=rollout.skill_mode,
        control=rollout.control,
        task_image=getattr(rollout, "task_image", True),
        forked=getattr(rollout, "fork", None) is not None,
    )


def matching_arm(arm: Arm, known: Iterable[Arm]) -> Arm:
    """The arm of a rollout that never got as far as an image: that of its fellows, whose score it lowers."""
    twin = arm.model_copy(update={"task_image": False})
    return twin if arm not in known and twin in known else arm


def split_by_arm(results: Iterable[RolloutResult]) -> dict[Arm, list[RolloutResult]]:
    arms: dict[Arm, list[RolloutResult]] = {}
    for result in sorted(results, key=_never_started):
        arm = matching_arm(arm_of(result), arms) if _never_started(result) else arm_of(result)
        arms.setdefault(arm, []).append(result)
    return dict(sorted(arms.items(), key=lambda item: (item[0].control, item[0].label)))


def _never_started(result: RolloutResult) -> bool:
    return result.outcome == "errored" and result.image is None


def split_by_task(results: Iterable[RolloutResult]) -> dict[str, list[RolloutResult]]:
    """By the task's name. Different tasks of one name are told apart by the ends of their paths."""
    named: dict[str, list[RolloutResult]] = defaultdict(list)
    for result in results:
        named[result.task].append(result)
    tasks: dict[str, list[RolloutResult]] = defaultdict(list)
    for name, same in named.items():
        labels = _path_labels(same) if len({r.task_digest for r in same} - {None}) > 1 else {}
        for result in same:
            tasks[labels.get(result.task_path or "", name)].append(result)
    return dict(sorted(tasks.items()))


def _path_labels(results: Sequence[RolloutResult]) -> dict[str, str]:
    parts = {r.task_path: PurePath(r.task_path).parts for r in results if r.task_path}
    if len(parts) < 2:
        return {}
    for length in range(1, max(map(len, parts.values())) + 1):
        labels = {path: PurePath(*pieces[-length:]).as_posix() for path, pieces in parts.items()}
        if len(set(labels.values())) == len(labels):
            return labels
    return {}


def total_usage(usages: Iterable[Usage | None]) -> Usage | None:
    """The sum, whose cost is unknown where any part's is."""
    parts = [usage for usage in usages if usage]
    return sum(parts, Usage()) if parts else None


def _group(arm: Arm, results: Sequence[RolloutResult], absent: Sequence[Planned]) -> Group:
    counts = Counter(result.outcome for result in results)
    tasks = split_by_task(results)
    tallies = [
        TaskTrials(sum(r.passed for r in same), sum(r.scored for r in same)) for same in tasks.values()
    ]
    tallies = [tally for tally in tallies if tally.scored]
    at_k = {k: [tally for tally in tallies if tally.scored >= k] for k in _useful_ks(tallies)}
    rewards = [result.reward for result in results if result.scored and result.reward is not None]
    scored, planned = counts["passed"] + counts["failed"], len(results) + len(absent)
    seen = {PurePath(result.task_path or result.task).name for result in results} if absent else set()
    timing: dict[str, float] = defaultdict(float)
    for result in results:
        for phase, seconds in result.timing.items():
            timing[phase] += seconds
    return Group(
        arm=arm,
        label=arm.label,
        tasks=len(tasks) + len({PurePath(slot.task_path).name for slot in absent} - seen),
        planned=planned,
        scored=scored,
        passed=counts["passed"],
        failed=counts["failed"],
        unscored=counts["unscored"],
        errored=counts["errored"],
        missing=len(absent),
        score=counts["passed"] / scored if scored else None,
        score_of_planned=counts["passed"] / planned,
        interval=score_interval(tallies) if tallies else None,
        mean_reward=fmean(rewards) if rewards else None,
        pass_at_k={k: fmean(pass_at_k(tally, k) for tally in some) for k, some in at_k.items()},
        pass_hat_k={k: fmean(pass_hat_k(tally, k) for tally in some) for k, some in at_k.items()},
        tasks_at_k={k: len(some) for k, some in at_k.items()},
        usage=total_usage(result.usage for result in results),
        judge_usage=total_usage(result.judge_usage for result in results),
        time_sec=round(timing.pop("total", 0.0), 3),
        timing={phase: round(seconds, 3) for phase, seconds in timing.items()},
        faults=dict(Counter(result.fault.kind for result in results if result.fault).most_common()),
    )


def _useful_ks(tallies: Sequence[TaskTrials]) -> list[int]:
    most = max((tally.scored for tally in tallies), default=0)
    return [k for k in range(1, most + 1) if k <= 10 or k in (most, 20, 50, 100) or k.bit_count() == 1]
