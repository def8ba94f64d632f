"""Rewards in the Open Reward Standard."""

import math
from dataclasses import asdict
from typing import Any

from pytest_benchflow.core.records import RewardEvent
from pytest_benchflow.core.result import RolloutResult
from pytest_benchflow.rewards.rubrics.rubric import VerifyResult


def to_ors_reward(result: VerifyResult | RolloutResult) -> dict[str, Any]:
    """The `ToolOutput` that ends an episode. After a fault its reward is None, and `is_valid` false."""
    if isinstance(result, RolloutResult):
        items, error = result.rewards or {}, result.error
        reward = result.reward if result.scored else None
        about: dict[str, Any] = {
            "task": result.task,
            "rollout": result.rollout_dir.name,
            "outcome": result.outcome,
        }
    else:
        items, reward = result.items, None if result.error else _finite(result.reward)
        error = result.error or (f"The reward is {result.reward}." if reward is None else None)
        about = {"events": [ORSAdapter.reward_event_to_ors(event) for event in result.events]}
    metadata = {
        "is_valid": reward is not None,
        "items": {k: _finite(v) for k, v in items.items()},
        "error": error,
    }
    text = f"No reward: {error}" if reward is None else f"Reward: {reward:g}"
    return {
        "blocks": [{"type": "text", "text": text}],
        "metadata": {**metadata, **about},
        "reward": reward,
        "finished": True,
    }


class ORSAdapter:
    """The same under BenchFlow's names."""

    verify_result_to_ors = staticmethod(to_ors_reward)

    @staticmethod
    def reward_event_to_ors(event: RewardEvent) -> dict[str, Any]:
        fields = asdict(event)
        fields.update(reward=_finite(event.reward), timestamp=fields.pop("ts"))
        return fields


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
