"""Rounds between a user and an agent. After each, a soft check grades the work and leaves it as it was."""

from collections.abc import Awaitable, Callable, Collection
from dataclasses import asdict
from typing import Any, Self

from pytest_benchflow.core import layout
from pytest_benchflow.core.errors import BenchError, ConfigError, VerifierError
from pytest_benchflow.core.files import decode, read_json_lines
from pytest_benchflow.core.journal import tail_of
from pytest_benchflow.core.records import RewardEvent, UserRound
from pytest_benchflow.core.scenes import Scene
from pytest_benchflow.core.user_code import call_user_function, describe_exception
from pytest_benchflow.core.users import BaseUser, FunctionUser, RoundResult
from pytest_benchflow.rewards.verifier.script import OUTPUT_NAME
from pytest_benchflow.rollout.context import RolloutContext
from pytest_benchflow.rollout.environment import switch_network
from pytest_benchflow.rollout.steps import StepContext
from pytest_benchflow.tasks.model import ResolvedStep


class UserRounds:
    """A user who turns one turn into several rounds, by answering the agent after each.

    A user from Python takes over the rollout's last turn. One from `task.md` takes over each scene's last.
    """

    def __init__(
        self, context: RolloutContext, user: BaseUser, limit: int, every_scene: bool = False
    ) -> None:
        self._context = context
        self._user = user
        self._n_checks = 0
        #: The most rounds that one turn may become.
        self.limit = limit
        self.every_scene = every_scene

    @classmethod
    def of(cls, context: RolloutContext) -> Self | None:
        """The rounds of the config's user, or else of the task's. None where neither has a user."""
        config, described = context.config, context.task.user
        if config.user is not None:
            return cls(context, _as_user(config.user), config.max_user_rounds)
        if described is None:
            return None
        from pytest_benchflow.rollout.simulated_users import simulated_user

        overridden = config.max_user_rounds != type(config).model_fields["max_user_rounds"].default
        limit = config.max_user_rounds if overridden else described.max_rounds
        return cls(context, simulated_user(context, described), limit, every_scene=True)

    def takes_over(self, scene: Scene, *, is_last: bool) -> bool:
        """Whether the user takes over this scene's last turn."""
        return (is_last or self.every_scene) and scene.parallel_group is None

    async def play(
        self,
        current: StepContext,
        opening: UserRound,
        prompt: Callable[[str, int], Awaitable[str]],
        agent_pids: Collection[int],
    ) -> None:
        """Play rounds until the user stops or the limit is reached.

        `opening` holds the scene, the role, and the prompt that the role would have had without a user.
        `prompt` sends a round's text to the agent, whose own processes are `agent_pids`.
        """
        journal, instruction = self._context.journal, opening.prompt
        if hasattr(self._user, "setup"):
            await self._call_user(self._user.setup, instruction, self._solution(current.step))
        previous = None
        for number in range(self.limit):
            text = await self._next_prompt(number, instruction, previous)
            if text is None:
                return
            record = opening.model_copy(update={"round": number, "prompt": text})
            events_before, tool_calls_before = journal.n_events, journal.n_tool_calls
            try:
                record.reply = await prompt(text, number)
                record = record.model_copy(update=await self._soft_check(current, agent_pids, number))
            except BenchError as error:
                record.error = str(error)
                raise
            finally:
                record.n_tool_calls = journal.n_tool_calls - tool_calls_before
                journal.append(layout.USER_ROUNDS, record.model_dump())
            events = read_json_lines(journal.folder / layout.EVENTS)[events_before:]
            previous = RoundResult(trajectory=events, **record.model_dump(exclude={"prompt", "error"}))

    async def _next_prompt(self, number: int, instruction: str, previous: RoundResult | None) -> str | None:
        """Ask the user for a round's prompt. None ends the rounds."""
        text = await self._call_user(self._user.run, number, instruction, previous)
        if text is None and not self._context.journal.n_events:
            raise BenchError(
                "The user returned None in round 0, so the agent was never prompted. Return a prompt.",
                kind="user",
            )
        if text is not None and not isinstance(text, str):
            raise BenchError(f"The user returned {text!r:.80}. Return text, or None to stop.", kind="user")
        return text

    async def _soft_check(
        self, current: StepContext, agent_pids: Collection[int], round: int
    ) -> dict[str, Any]:
        """Grade the work so far, and return what the user is told of that, as fields of `UserRound`."""
        context = self._context
        self._n_checks += 1
        logs = context.journal.folder / layout.SOFT_CHECKS_DIR / str(self._n_checks)
        with context.journal.phase("verifier"):
            grade = await current.grader.grade_and_roll_back(current.verifier_sandbox, logs, agent_pids)
        await switch_network(context.task, current.sandbox, current.step.agent.network)
        if isinstance(grade.error, VerifierError):
            return {"verifier_error": str(grade.error)}
        rewards = grade.rewards_or_raise()
        event = RewardEvent("dense", rewards["reward"], "soft-check", round)
        context.journal.append(layout.REWARD_EVENTS, asdict(event))
        return {"rewards": rewards, "verifier_output": tail_of(logs / OUTPUT_NAME, lines=400, limit=2**16)}

    async def _call_user(self, method: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return await call_user_function(method, *arguments)
        except BenchError:
            raise
        except Exception as error:
            raise BenchError(f"The user raised {describe_exception(error)}.", kind="user") from error

    def _solution(self, step: ResolvedStep) -> str | None:
        """The text of `solve.sh`, for a user who may see it."""
        wanted = self._context.config.oracle_access or getattr(self._user, "oracle_access", False)
        if not wanted or step.solution_dir is None:
            return None
        self._context.journal.note("The user was shown the task's solution.")
        return decode((step.solution_dir / "solve.sh").read_bytes(), "replace")


def _as_user(given: Any) -> BaseUser:
    """The config's `user`, which is an object with a `run` method or a plain function."""
    user: BaseUser = given if hasattr(given, "run") else FunctionUser(given)
    function = getattr(given, "run", given)
    if isinstance(given, type) or not callable(function):
        raise ConfigError(f"The user {given!r} is not an instance of BaseUser, or a function.")
    return user
