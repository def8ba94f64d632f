"""Rounds between a user and a role, with a soft check after each."""

from collections.abc import Awaitable, Callable
from dataclasses import asdict
from typing import Any, Self

from pytest_benchflow.core import layout
from pytest_benchflow.core.calling import call, describe
from pytest_benchflow.core.errors import BenchError, ConfigError, VerifierError
from pytest_benchflow.core.files import decode, read_json_lines
from pytest_benchflow.core.records import RewardEvent, UserRound
from pytest_benchflow.core.users import BaseUser, FunctionUser, RoundResult
from pytest_benchflow.rollout.grading import Grade
from pytest_benchflow.rollout.scope import Scope
from pytest_benchflow.tasks.model import ResolvedStep


class Rounds:
    """A user from Python takes over the last turn. One from `task.md` takes over each scene's last."""

    def __init__(self, scope: Scope, user: BaseUser, limit: int, every_scene: bool = False) -> None:
        self._scope = scope
        self._user = user
        self.limit = limit
        self.every_scene = every_scene

    @classmethod
    def of(cls, scope: Scope) -> Self | None:
        config, described = scope.config, scope.task.user
        if config.user is not None:
            user = config.user if hasattr(config.user, "run") else FunctionUser(config.user)
            if isinstance(config.user, type) or not callable(getattr(config.user, "run", config.user)):
                raise ConfigError(f"The user {config.user!r} is not an instance of BaseUser, or a function.")
            return cls(scope, user, config.max_user_rounds)
        if described is None:
            return None
        from pytest_benchflow.rollout.personas import described_user

        overridden = "max_user_rounds" in config.model_dump(
            include={"max_user_rounds"}, exclude_defaults=True
        )
        limit = config.max_user_rounds if overridden else described.max_rounds
        return cls(scope, described_user(scope, described), limit, every_scene=True)

    async def play(
        self,
        stage: ResolvedStep,
        opening: UserRound,
        prompt: Callable[[str, int], Awaitable[str]],
        check: Callable[[], Awaitable[Grade]],
    ) -> None:
        """`opening` holds the scene, the role and the prompt that the role would have had without a user."""
        journal, instruction = self._scope.journal, opening.prompt
        if hasattr(self._user, "setup"):
            await self._ask(self._user.setup, instruction, self._solution(stage))
        previous = None
        for number in range(self.limit):
            text = await self._ask(self._user.run, number, instruction, previous)
            if text is None and not journal.n_events:
                raise BenchError(
                    "The user returned None in round 0, so the agent was never prompted. Return a prompt.",
                    kind="user",
                )
            if text is None:
                return
            if not isinstance(text, str):
                raise BenchError(
                    f"The user returned {text!r:.80}. Return text, or None to stop.", kind="user"
                )
            record = opening.model_copy(update={"round": number, "prompt": text})
            first_event, tool_calls = journal.n_events, journal.n_tool_calls
            try:
                record.reply = await prompt(text, number)
                await self._check(record, check)
            except BenchError as error:
                record.error = str(error)
                raise
            finally:
                record.n_tool_calls = journal.n_tool_calls - tool_calls
                journal.append(layout.USER_ROUNDS, record.model_dump())
            events = read_json_lines(journal.folder / layout.EVENTS)[first_event:]
            previous = RoundResult(trajectory=events, **record.model_dump(exclude={"prompt", "error"}))

    async def _check(self, record: UserRound, check: Callable[[], Awaitable[Grade]]) -> None:
        try:
            grade = await check()
        except VerifierError as error:
            record.verifier_error = str(error)
            return
        record.rewards, record.verifier_output = {**grade.rewards, "reward": grade.reward}, grade.output
        event = RewardEvent("dense", grade.reward, "soft-check", record.round)
        self._scope.journal.append(layout.REWARD_EVENTS, asdict(event))

    async def _ask(self, method: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return await call(method, *arguments)
        except BenchError:
            raise
        except Exception as error:
            raise BenchError(f"The user raised {describe(error)}.", kind="user") from error

    def _solution(self, stage: ResolvedStep) -> str | None:
        wanted = self._scope.config.oracle_access or getattr(self._user, "oracle_access", False)
        if not wanted or stage.solution_dir is None:
            return None
        self._scope.journal.note("The user was shown the task's solution.")
        return decode((stage.solution_dir / "solve.sh").read_bytes(), "replace")
