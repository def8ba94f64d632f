"""What the Harbor and BenchFlow importers share: base classes, and how an outcome is decided."""

from typing import Any

from pydantic import BaseModel, ConfigDict

from pytest_benchflow.core.events import Event
from pytest_benchflow.core.result import Fault, RolloutResult
from pytest_benchflow.core.reward_math import mean_reward, reaches
from pytest_benchflow.jobs.rollout_files import read_trajectories

CONTROL_AGENTS = ("oracle", "nop")
#: A reward must be smaller than this to count as finite. The test also leaves out NaN.
_REWARD_LIMIT = 1e300


class ForeignRecord(BaseModel):
    """A model of another runner's JSON, which declares the fields that we use and ignores the rest."""

    model_config = ConfigDict(extra="ignore", coerce_numbers_to_str=True)


class ImportedResult(RolloutResult):
    """The result of another runner's rollout, whose conversation is read from that runner's ATIF files."""

    @property
    def trajectory(self) -> list[Event]:
        return [event for trajectory in read_trajectories(self) for event in trajectory.events()]


def finite_rewards(rewards: dict[str, Any] | None) -> dict[str, float] | None:
    """The finite numbers among a runner's named rewards, or None where they do not make a reward.

    They make one if `reward` is among them, or if every named reward is, so that their mean can stand in.
    """
    named = rewards or {}
    finite = {
        name: float(value)
        for name, value in named.items()
        if isinstance(value, int | float) and abs(value) < _REWARD_LIMIT
    }
    if "reward" in finite or (finite and len(finite) == len(named)):
        return finite
    return None


def outcome_fields(
    agent: str, rewards: dict[str, Any] | None, fault: Fault | None, reward_counts: bool
) -> dict[str, Any]:
    """The fields of a `RolloutResult` that describe its outcome, from another runner's rewards and fault.

    `reward_counts` says whether a recorded reward still stands after `fault`.
    """
    fields: dict[str, Any] = {
        "control": agent in CONTROL_AGENTS,
        "expected": "failed" if agent == "nop" else "passed",
    }
    numbers = finite_rewards(rewards)
    if fault and not reward_counts:
        notes = [f"Its runner recorded the rewards {numbers}, which the fault voids."] if numbers else []
        return {
            **fields,
            "outcome": "unscored" if fault.phase == "verifier" else "errored",
            "fault": fault,
            "notes": notes,
        }
    if numbers is None:
        no_reward = Fault(phase="verifier", kind="no-reward", message="Its runner recorded no usable reward.")
        return {**fields, "outcome": "unscored", "fault": no_reward, "agent_fault": fault}
    reward = numbers.get("reward", mean_reward(list(numbers.values())))
    return {
        **fields,
        "outcome": "passed" if reaches(reward, 1) else "failed",
        "reward": reward,
        "rewards": numbers,
        "fault": fault,
        "agent_fault": fault,
        "notes": [] if "reward" in numbers else ["The reward is the mean of the named rewards."],
    }
