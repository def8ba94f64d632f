"""Simulated users, which read an agent's work after each round and write its next prompt."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from pytest_benchflow.core.user_code import call_user_function


@dataclass(frozen=True)
class RoundResult:
    """The result of one round, as a user sees it: what the agent did, and how the soft check scored it."""

    round: int
    trajectory: list[dict[str, Any]] = field(default_factory=list)
    #: None where the soft check gave no usable reward; `verifier_error` then says why.
    rewards: dict[str, float] | None = None
    verifier_output: str | None = None
    verifier_error: str | None = None
    n_tool_calls: int = 0
    #: The agent's final message.
    reply: str = ""
    scene: str | None = None
    role: str | None = None


class BaseUser:
    """The base class of users, which prompt an agent round by round until they choose to stop.

    Subclass it and write `run`. Rollouts that are given the same user object share it.
    """

    #: Ask for the task's `solve.sh` in `setup`. The agent never sees it.
    oracle_access: bool = False

    async def setup(self, instruction: str, solution: str | None = None) -> None:
        """Prepare for a task. It is called once, before round 0."""

    async def run(self, round: int, instruction: str, round_result: RoundResult | None = None) -> str | None:
        """Return the next prompt, or None to stop. `round_result` is None in round 0."""
        raise NotImplementedError


class PassthroughUser(BaseUser):
    """A user that sends the task's instruction once, and then stops."""

    async def run(self, round: int, instruction: str, round_result: RoundResult | None = None) -> str | None:
        return instruction if round == 0 else None


class FunctionUser(BaseUser):
    """A user that gets each prompt from `fn(round, instruction, round_result)`, sync or async."""

    def __init__(
        self, fn: Callable[[int, str, RoundResult | None], str | Awaitable[str | None] | None]
    ) -> None:
        self._fn = fn

    async def run(self, round: int, instruction: str, round_result: RoundResult | None = None) -> str | None:
        prompt: str | None = await call_user_function(self._fn, round, instruction, round_result)
        return prompt
