"""One role's conversation, held to its time limits and to the proxy's verdicts."""

import asyncio
import time
from contextlib import suppress
from typing import Self

from pytest_benchflow.agents.protocol import AgentContext, Conversation
from pytest_benchflow.core.errors import AgentError, AgentTimeoutError, BenchError, SandboxError
from pytest_benchflow.rollout.cast import Part
from pytest_benchflow.rollout.scope import Scope
from pytest_benchflow.tasks.model import ResolvedStep


def prompt_limit(scope: Scope, part: Part, stage: ResolvedStep) -> float | None:
    """The seconds that each of this role's prompts may take."""
    own = scope.task.solution.timeout_sec if part.agent.name == "oracle" else None
    limit = part.role.timeout_sec or scope.config.agent_timeout_sec or own or stage.agent.timeout_sec
    return scope.config.scaled("agent", limit) if limit else None


class Player:
    def __init__(self, scope: Scope, part: Part, seat: AgentContext, conversation: Conversation) -> None:
        self._scope = scope
        self._part = part
        self._seat = seat
        self.conversation = conversation

    @classmethod
    async def start(cls, scope: Scope, part: Part, seat: AgentContext) -> Self:
        try:
            return cls(scope, part, seat, await part.agent.start(part.setup, seat))
        except BenchError as error:
            raise (seat.route and scope.proxy.unrecovered(part.role.name)) or error from None

    async def prompt(self, text: str) -> str:
        """The agent's final message. A provider's fault wins over whatever the agent made of it."""
        proxy = self._scope.proxy
        turn = asyncio.ensure_future(self.conversation.prompt(text))
        guards = [asyncio.ensure_future(self._time_out())]
        if self._seat.route:
            guards.append(asyncio.ensure_future(proxy.halted()))
        try:
            done, _ = await asyncio.wait([turn, *guards], return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in (turn, *guards):
                task.cancel()
            await asyncio.gather(turn, *guards, return_exceptions=True)

        # A turn that ended just as its time ran out has ended.
        causes = [guard.result() for guard in guards[1 if turn in done else 0 :] if guard in done]
        hidden = proxy.unrecovered(self._part.role.name) if self._seat.route else None
        own = turn.exception() if turn in done else None
        errors = [error for error in (self._dropped(), hidden, *causes, own) if error is not None]
        if errors:
            raise min(errors, key=lambda error: isinstance(error, AgentError))
        return turn.result()

    def _dropped(self) -> BenchError | None:
        """The proxy never saw these calls, so it cannot say whether the agent got over them."""
        if not (errors := self._seat.sandbox.relay_errors):
            return None
        return SandboxError(
            f"This machine could not pass on a model call ({errors[0].strerror}). "
            "Run fewer rollouts at once, or raise `ulimit -Hn`."
        )

    async def _time_out(self) -> BenchError:
        limit, idle = (
            prompt_limit(self._scope, self._part, self._seat.step),
            self._part.role.idle_timeout_sec,
        )
        with suppress(TimeoutError):
            async with asyncio.timeout(limit):
                await (self._fall_silent(idle) if idle else asyncio.Event().wait())
                return AgentTimeoutError(
                    f"The agent was silent for {idle:g} s, and was stopped.", kind="agent-idle"
                )
        return AgentTimeoutError(f"The agent timed out after {limit:g} s, and was stopped.")

    async def _fall_silent(self, seconds: float) -> None:
        """Waiting for the model is not silence."""
        route, heard = self._seat.route, time.monotonic()
        while time.monotonic() - heard < seconds:
            await asyncio.sleep(min(1, seconds / 10))
            heard = (
                time.monotonic() if route and route.busy() else max(heard, self.conversation.last_activity)
            )
