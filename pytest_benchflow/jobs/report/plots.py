"""The numbers behind the report's two plots: score against cost, and the time spent in each phase."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from pytest_benchflow.jobs.phrases import duration
from pytest_benchflow.jobs.statistics import Group

#: The phases in the order of a rollout. Whatever else took time is `other`.
PHASES = ("build", "sandbox", "setup", "agent-setup", "agent", "verifier", "other")
#: The height of a label, as a share of the plot's.
_LABEL_HEIGHT = 0.085
#: The scatter plot's horizontal axis is divided into this many steps.
_AXIS_STEPS = 4
#: The axis reaches at least this many times as far as the largest value.
_AXIS_HEADROOM = 1.05


@dataclass(frozen=True)
class Point:
    """One arm's point in the scatter plot. `x` runs from 0 to 1 along the horizontal axis."""

    #: The arm's position among the report's groups.
    index: int
    group: Group
    x: float
    value: str
    #: The height of its label, from 0 to 1: the score's, unless that would cover another label.
    label_y: float


@dataclass(frozen=True)
class Scatter:
    """The scatter plot of each arm's score against `measure`, which is cost, tokens or time."""

    measure: str
    points: list[Point]
    #: Each tick's position from 0 to 1, and its label.
    ticks: list[tuple[float, str]]
    #: How many scored arms have no figure for the measure.
    unplaced: int


def scatter(groups: Sequence[Group]) -> Scatter:
    """Plot each arm's score against what one rollout cost: in dollars, or else in tokens, or else in time.

    Controls are plotted only where no agent was scored.
    """
    scored = {index: group for index, group in enumerate(groups) if group.score is not None}
    plotted = {index: group for index, group in scored.items() if not group.arm.control} or scored
    measure = _choose_measure(list(plotted.values()))
    means = {}
    for index, group in plotted.items():
        total = _total(group, measure)
        if total is not None:
            means[index] = total / _finished_rollouts(group)
    step = _tick_step(max(means.values(), default=0) or 1)
    label_heights = _spread_labels({index: groups[index].score or 0.0 for index in means})
    points = [
        Point(
            index, groups[index], mean / (_AXIS_STEPS * step), _as_text(mean, measure), label_heights[index]
        )
        for index, mean in means.items()
    ]
    ticks = [(tick / _AXIS_STEPS, _as_text(tick * step, measure)) for tick in range(_AXIS_STEPS + 1)]
    return Scatter(measure, points, ticks, unplaced=len(plotted) - len(means))


def _choose_measure(groups: Sequence[Group]) -> str:
    for measure in ("cost", "tokens"):
        if any(_total(group, measure) for group in groups):
            return measure
    return "time"


def _total(group: Group, measure: str) -> float | None:
    """What all of an arm's rollouts cost in this measure, or None where that is not known."""
    if measure == "time":
        return group.time_sec
    if group.usage is None:
        return None
    return group.usage.cost_usd if measure == "cost" else group.usage.total_tokens


def _as_text(value: float, measure: str) -> str:
    if measure == "cost":
        return f"${value:.3g}"
    if measure == "tokens":
        return f"{value:,.0f}"
    return duration(value)


def mean_phases(group: Group) -> dict[str, float]:
    """The mean seconds that one of the arm's rollouts spent in each phase."""
    seconds = {phase: group.timing.get(phase, 0.0) for phase in PHASES[:-1]}
    seconds["other"] = max(0.0, group.time_sec - sum(seconds.values()))
    return {phase: total / _finished_rollouts(group) for phase, total in seconds.items() if total > 0}


def _spread_labels(heights: dict[int, float]) -> dict[int, float]:
    """Move labels down until none covers another, but keep each high enough for those below it to fit."""
    moved = {}
    label_above = math.inf
    for rank, index in enumerate(sorted(heights, key=lambda index: -heights[index])):
        room_below = (len(heights) - 1 - rank) * _LABEL_HEIGHT
        moved[index] = max(room_below, min(heights[index], label_above - _LABEL_HEIGHT))
        label_above = moved[index]
    return moved


def _finished_rollouts(group: Group) -> int:
    """How many of the arm's rollouts left a result, but at least 1, since it is used to divide."""
    return max(1, group.planned - group.missing)


def _tick_step(largest: float) -> float:
    """A round distance between ticks, with which the axis reaches a little past `largest`."""
    power_of_ten = 10.0 ** math.floor(math.log10(largest / _AXIS_STEPS))
    round_steps = [power_of_ten * factor for factor in (1, 1.5, 2, 3, 5, 10, 15)]
    return next(step for step in round_steps if step * _AXIS_STEPS >= largest * _AXIS_HEADROOM)
