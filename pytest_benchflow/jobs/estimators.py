"""Intervals and tests. The task is the unit throughout, since trials of one task are not independent."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache
from statistics import NormalDist, fmean, stdev
from typing import NamedTuple

CONFIDENCE = 0.95
#: The exact test gives way to its normal approximation beyond this many steps of work.
_EXACT_BUDGET = 500_000
_Z = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)


class Interval(NamedTuple):
    low: float
    high: float


class TaskTrials(NamedTuple):
    """The scored trials of one task."""

    passed: int
    scored: int


@cache
def t_critical(df: int) -> float:
    """The two-sided critical value of Student's t."""
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        angle = (low + high) / 2
        low, high = (angle, high) if _t_central_mass(angle, df) < CONFIDENCE else (low, angle)
    return math.sqrt(df) * math.tan(low)


def _t_central_mass(angle: float, df: int) -> float:
    """P(|T| < √df · tan(angle)), which for whole degrees of freedom is a finite series."""
    odd = df % 2
    term, total = math.cos(angle) if odd else 1.0, 0.0
    for power in range(odd, df - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    total *= math.sin(angle)
    return (angle + total) * 2 / math.pi if odd else total


def clustered_variance(tallies: Sequence[TaskTrials]) -> float:
    """The variance of passed ÷ scored, with each of two or more tasks as a cluster."""
    tasks, scored = len(tallies), sum(tally.scored for tally in tallies)
    rate = sum(tally.passed for tally in tallies) / scored
    return tasks / (tasks - 1) * sum((t.passed - rate * t.scored) ** 2 for t in tallies) / scored**2


def effective_size(tallies: Sequence[TaskTrials]) -> float:
    """How many independent rollouts these are worth: at least one for each task, at most all of them."""
    passed, scored = sum(t.passed for t in tallies), sum(t.scored for t in tallies)
    floor = scored**2 / sum(tally.scored**2 for tally in tallies)
    if len(tallies) == 1 or passed in (0, scored):
        return floor
    rate, variance = passed / scored, clustered_variance(tallies)
    size = rate * (1 - rate) / variance if variance else math.inf
    return max(floor, min(scored, size) * (_Z / t_critical(len(tallies) - 1)) ** 2)


def score_interval(tallies: Sequence[TaskTrials]) -> Interval:
    """Wilson's interval for passed ÷ scored, at the effective sample size."""
    rate = sum(t.passed for t in tallies) / sum(t.scored for t in tallies)
    pull = _Z**2 / effective_size(tallies)
    centre = (rate + pull / 2) / (1 + pull)
    half = math.sqrt(pull * rate * (1 - rate) + pull**2 / 4) / (1 + pull)
    return Interval(0.0 if rate == 0 else centre - half, 1.0 if rate == 1 else centre + half)


def pass_at_k(tally: TaskTrials, k: int) -> float:
    """The chance that at least one of `k` trials passes, estimated without bias."""
    return 1 - math.comb(tally.scored - tally.passed, k) / math.comb(tally.scored, k)


def pass_hat_k(tally: TaskTrials, k: int) -> float:
    """The chance that all of `k` trials pass, estimated without bias."""
    return math.comb(tally.passed, k) / math.comb(tally.scored, k)


def difference_interval(differences: Sequence[float]) -> Interval:
    """A t interval for the mean of per-task differences, after adding one task that gained and one that lost.

    Without those two (Bonett and Price's adjustment), a few tasks that happen to agree would give no width.
    """
    span = max(map(abs, differences)) or 1.0
    padded = [*differences, span, -span]
    half = t_critical(len(padded) - 1) * stdev(padded) / math.sqrt(len(padded))
    return Interval(fmean(padded) - half, fmean(padded) + half)


def sign_flip_p(differences: Sequence[float]) -> float:
    """How often chance alone gives a sum this far from zero. With one trial a task, it is McNemar's test."""
    span = max(map(abs, differences), default=0.0)
    # Whole numbers make equal sums equal. Every count of trials up to 16 divides this unit.
    scaled = [round(value / span * 720_720_000) for value in differences if value]
    observed = abs(sum(scaled)) - len(scaled)
    if observed <= 0:
        return 1.0
    chances, work = {0: 1.0}, 0
    for size, count in Counter(map(abs, scaled)).items():
        work += len(chances) * (count + 1)
        if work > _EXACT_BUDGET:
            return 2 * NormalDist().cdf(-observed / math.hypot(*scaled))
        chances = _with_flips(chances, size, count)
    return min(1.0, sum(chance for total, chance in chances.items() if abs(total) >= observed))


def _with_flips(chances: dict[int, float], size: int, count: int) -> dict[int, float]:
    """The distribution of a sum, after adding `count` terms of ±`size`."""
    result: dict[int, float] = defaultdict(float)
    ways, outcomes = 1, 2**count
    for up in range(count + 1):
        weight = ways / outcomes
        for total, chance in chances.items():
            result[total + size * (2 * up - count)] += chance * weight
        ways = ways * (count - up) // (up + 1)
    return result
