"""Reward functions, and a weighted rubric of them."""

import asyncio
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Protocol, runtime_checkable

from pytest_benchflow.core.errors import BenchError, ConfigError
from pytest_benchflow.core.records import RewardEvent
from pytest_benchflow.core.reward_math import weighted_mean
from pytest_benchflow.core.user_code import call_user_function, describe_exception

#: A reward must be smaller than this. The comparison rejects NaN and infinity, and also an integer too large
#: for a float, on which `math.isfinite` would raise.
_REWARD_LIMIT = 1e300


@dataclass(frozen=True)
class VerifyResult:
    """A reward, with the scores of its parts by name in `items` and their details in `events`.

    `reward` is None where any part failed, and `error` then says why.
    """

    reward: float | None
    items: dict[str, float] = field(default_factory=dict)
    events: list[RewardEvent] = field(default_factory=list)
    error: str | None = None


@runtime_checkable
class RewardFunc(Protocol):
    """The protocol of a reward function: any object with a `score` method for a rollout's folder."""

    async def score(self, rollout_dir: Path) -> float | VerifyResult:
        """Score a rollout's folder, whose `workspace/` holds the agent's files. Raise if that cannot be done.

        A function may also have `verify(rollout_dir)`, which a rubric then calls for its details.
        """


@dataclass(frozen=True)
class Rubric:
    """A reward function that gives the weighted mean of other reward functions.

    The weights are equal by default. A negative weight is a penalty, and is left out of the mean's divisor.
    """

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
        """Score a rollout's folder with all the functions at once. If any fails, the reward is None."""
        parts = await asyncio.gather(*(_score(func, Path(rollout_dir)) for func in self.reward_funcs))
        items = {}
        events = []
        errors = []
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
        """A name for each function: that of its class, with `_1`, `_2` and so on for repeats."""
        names = []
        seen: Counter[str] = Counter()
        for func in self.reward_funcs:
            kind = type(func).__name__
            names.append(f"{kind}_{seen[kind]}" if seen[kind] else kind)
            seen[kind] += 1
        return names


async def _score(func: RewardFunc, folder: Path) -> VerifyResult:
    """Call one reward function. An exception, or a value that is no finite number, becomes an `error`."""
    try:
        value = await call_user_function(getattr(func, "verify", func.score), folder)
    except Exception as error:
        return VerifyResult(
            None, error=str(error) if isinstance(error, BenchError) else describe_exception(error)
        )
    result = value if isinstance(value, VerifyResult) else VerifyResult(value)
    if result.error:
        return VerifyResult(None, result.items, result.events, result.error)
    reward = result.reward
    if reward is None or not issubclass(type(reward), Real) or not abs(reward) < _REWARD_LIMIT:
        return VerifyResult(None, error=f"gave {reward!r:.80}, which is not a finite number")
    return VerifyResult(float(reward), result.items, result.events)
