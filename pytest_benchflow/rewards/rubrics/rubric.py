"""Reward functions, and a weighted rubric of them."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Protocol, runtime_checkable

from pytest_benchflow.core.calling import call, describe
from pytest_benchflow.core.errors import BenchError, ConfigError
from pytest_benchflow.core.records import RewardEvent

#: A comparison with it is false for NaN, and spares `float` an integer that it cannot hold.
_HUGE = 1e300


@dataclass(frozen=True)
class VerifyResult:
    """`reward` is None where any part failed, and `error` then says why."""

    reward: float | None
    items: dict[str, float] = field(default_factory=dict)
    events: list[RewardEvent] = field(default_factory=list)
    error: str | None = None


@runtime_checkable
class RewardFunc(Protocol):
    async def score(self, rollout_dir: Path) -> float | VerifyResult:
        """Score a rollout's folder, whose `workspace/` holds the agent's files. Raise if that cannot be done.

        A function may also have `verify(rollout_dir)`, which a rubric then calls for its details.
        """


@dataclass(frozen=True)
class Rubric:
    """The weighted mean of reward functions. A negative weight is a penalty, outside the mean's divisor."""

    reward_funcs: Sequence[RewardFunc]
    weights: Sequence[float] | None = None

    def __post_init__(self) -> None:
        if not self.reward_funcs or not all(isinstance(func, RewardFunc) for func in self.reward_funcs):
            raise ConfigError("A rubric needs one or more objects with a `score` method. Check reward_funcs.")
        weights = self._weights()
        if (
            len(weights) != len(self.reward_funcs)
            or not all(map(math.isfinite, weights))
            or max(weights) <= 0
        ):
            raise ConfigError(
                "A rubric needs one finite weight for each function, and one above 0. Check weights."
            )

    async def score(self, rollout_dir: Path) -> VerifyResult:
        parts = await asyncio.gather(*(_score(func, Path(rollout_dir)) for func in self.reward_funcs))
        items, events, errors = {}, [], []
        for name, part in zip(self._names(), parts, strict=True):
            events += part.events
            if part.reward is None:
                errors.append(f"{name}: {part.error}")
            else:
                items[name] = part.reward
                events.append(RewardEvent("dense", part.reward, name))
        if errors:
            return VerifyResult(None, items, events, "; ".join(errors))
        return VerifyResult(weighted_mean(list(items.values()), self._weights()), items, events)

    def _weights(self) -> Sequence[float]:
        return [1.0] * len(self.reward_funcs) if self.weights is None else self.weights

    def _names(self) -> list[str]:
        kinds = [type(func).__name__ for func in self.reward_funcs]
        return [
            f"{kind}_{seen}" if (seen := kinds[:at].count(kind)) else kind for at, kind in enumerate(kinds)
        ]


def weighted_mean(scores: Sequence[float], weights: Sequence[float]) -> float:
    """Exactly 1 for full marks, and rounded so that 0.1 + 0.7 reaches a threshold of 0.8."""
    total = math.fsum(score * weight for score, weight in zip(scores, weights, strict=True))
    return round(total / math.fsum(weight for weight in weights if weight > 0), 12)


async def _score(func: RewardFunc, folder: Path) -> VerifyResult:
    try:
        value = await call(getattr(func, "verify", func.score), folder)
    except Exception as error:
        return VerifyResult(None, error=str(error) if isinstance(error, BenchError) else describe(error))
    result = value if isinstance(value, VerifyResult) else VerifyResult(value)
    if result.error:
        return VerifyResult(None, result.items, result.events, result.error)
    reward = result.reward
    if reward is None or not issubclass(type(reward), Real) or not abs(reward) < _HUGE:
        return VerifyResult(None, error=f"gave {reward!r:.80}, which is not a finite number")
    return VerifyResult(float(reward), result.items, result.events)
