"""Combining and comparing rewards, so that the rounding errors of binary floats decide no outcome."""

import math
from collections.abc import Sequence

#: A reward may fall short of a mark by this share of it. That covers a sum of some thousand floats.
_TOLERANCE = 1e-12


def reaches(reward: float, mark: float) -> bool:
    """Whether a reward reaches a mark, such as a threshold. 0.1 + 0.7 reaches 0.8, and 0.7999999 does not."""
    return reward >= mark or math.isclose(reward, mark, rel_tol=_TOLERANCE)


def without_rounding_error(value: float) -> float:
    """The short decimal that a computed value stands for, as 0.7 for 0.6999999999999998. A third stays."""
    short = round(value, 12)
    return short + 0.0 if math.isclose(short, value, rel_tol=1e-15, abs_tol=1e-15) else value  # Never -0.0.


def mean_reward(rewards: Sequence[float]) -> float:
    """The mean of one or more rewards."""
    return weighted_mean(rewards, [1.0] * len(rewards))


def advantages(rewards: Sequence[float | None]) -> list[float | None]:
    """Each reward less the mean of the group's. A missing reward is in no mean, and has no advantage."""
    scored = [reward for reward in rewards if reward is not None]
    mean = mean_reward(scored) if scored else 0.0
    return [None if reward is None else reward - mean for reward in rewards]


def weighted_mean(scores: Sequence[float], weights: Sequence[float]) -> float:
    """The weighted sum of the scores, divided by the sum of the positive weights. Full marks give 1."""
    total = math.fsum(score * weight for score, weight in zip(scores, weights, strict=True))
    return without_rounding_error(total / math.fsum(weight for weight in weights if weight > 0))
