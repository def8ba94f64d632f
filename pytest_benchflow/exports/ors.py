"""Converting rewards to the Open Reward Standard (ORS)."""

import math
from dataclasses import asdict
from typing import Any

from pytest_benchflow.core.records import RewardEvent
from pytest_benchflow.core.result import RolloutResult
from pytest_benchflow.rewards.rubrics.rubric import VerifyResult


def to_ors_reward(result: VerifyResult | RolloutResult) -> dict[str, Any]:
    """Convert a rollout's or a rubric's result to the Open Reward Standard's final `ToolOutput`.

    Where a fault left no reward, its `reward` is None and its `is_valid` is false.
    """
    if isinstance(result, RolloutResult):
        items = result.rewards or {}
        error = result.error
        reward = result.reward if result.scored else None
        extra_metadata: dict[str, Any] = {
            "task": result.task,
            "rollout": result.rollout_dir.name,
            "outcome": result.outcome,
            "suspicious": result.suspicious,
        }
    else:
        items = result.items
        if result.error:
            reward = None
            error = result.error
        else:
            reward = _finite(result.reward)
            error = f"The reward is {result.reward}." if reward is None else None
        extra_metadata = {"events": [ORSAdapter.reward_event_to_ors(event) for event in result.events]}
    metadata = {
        "is_valid": reward is not None,
        "items": {k: _finite(v) for k, v in items.items()},
        "error": error,
    }
    text = f"No reward: {error}" if reward is None else f"Reward: {reward:g}"
    return {
        "blocks": [{"type": "text", "text": text}],
        "metadata": {**metadata, **extra_metadata},
        "reward": reward,
        "finished": True,
    }


class ORSAdapter:
    """The conversions to the Open Reward Standard, under the names that BenchFlow gives them."""

    verify_result_to_ors = staticmethod(to_ors_reward)

    @staticmethod
    def reward_event_to_ors(event: RewardEvent) -> dict[str, Any]:
        """Convert a reward event to a dict.

        `ts` is renamed `timestamp`, and a reward that is not finite becomes None.
        """
        fields = asdict(event)
        fields.update(reward=_finite(event.reward), timestamp=fields.pop("ts"))
        return fields


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
