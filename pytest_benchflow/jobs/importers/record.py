"""What the readers of other runners' rollouts share."""

from statistics import fmean
from typing import Any

from pydantic import BaseModel, ConfigDict

from pytest_benchflow.core.events import Event
from pytest_benchflow.core.result import Fault, RolloutResult
from pytest_benchflow.jobs.reading import trajectories

CONTROLS = ("oracle", "nop")


class Lenient(BaseModel):
    """The part of another runner's record that we use."""

    model_config = ConfigDict(extra="ignore", coerce_numbers_to_str=True)


class PeerResult(RolloutResult):
    """Another runner's rollout, whose conversation is in its own ATIF files."""

    @property
    def trajectory(self) -> list[Event]:
        return [event for trajectory in trajectories(self) for event in trajectory.events()]


def usable(rewards: dict[str, Any] | None) -> dict[str, float] | None:
    """The numbers among a runner's named rewards, or None where they give no finite reward."""
    named = rewards or {}
    finite = {k: float(v) for k, v in named.items() if isinstance(v, int | float) and abs(v) < 1e300}
    return finite if "reward" in finite or (finite and len(finite) == len(named)) else None


def verdict(agent: str, rewards: dict[str, Any] | None, fault: Fault | None, graded: bool) -> dict[str, Any]:
    """A result's fields about its outcome. After a fault, a reward counts only where it is `graded`."""
    fields: dict[str, Any] = {
        "control": agent in CONTROLS,
        "expected": "failed" if agent == "nop" else "passed",
    }
    numbers = usable(rewards)
    if fault and not graded:
        notes = [f"Its runner recorded the rewards {numbers}, which the fault voids."] if numbers else []
        return {
            **fields,
            "outcome": "unscored" if fault.phase == "verifier" else "errored",
            "fault": fault,
            "notes": notes,
        }
    if numbers is None:
        silent = Fault(phase="verifier", kind="no-reward", message="Its runner recorded no usable reward.")
        return {**fields, "outcome": "unscored", "fault": silent, "agent_fault": fault}
    reward = numbers.get("reward", fmean(numbers.values()))
    return {
        **fields,
        "outcome": "passed" if reward >= 1 else "failed",
        "reward": reward,
        "rewards": numbers,
        "fault": fault,
        "agent_fault": fault,
        "notes": [] if "reward" in numbers else ["The reward is the mean of the named rewards."],
    }
