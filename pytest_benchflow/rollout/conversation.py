"""One role's conversation with its agent: its time limits, and whose fault it is when a turn ends badly."""

import asyncio
import time
from typing import TYPE_CHECKING, Self

from pytest_benchflow.agents.protocol import AgentContext, Conversation, WaitsForBackground
from pytest_benchflow.core.errors import AgentError, AgentTimeoutError, BenchError, SandboxError
from pytest_benchflow.rollout.context import RolloutContext
from pytest_benchflow.rollout.roles import ResolvedRole, prompt_limit

if TYPE_CHECKING:
    from pytest_benchflow.models.proxy.faults import TurnEnding

#: How long a turn may take to return once it has stopped waiting for background work.
_STOP_WAITING_SEC = 10


class TimedConversation:
    """A `Conversation` whose turn also ends when its time is up, or when the proxy stops the rollout."""

    def __init__(
        self, context: RolloutContext, role: ResolvedRole, agent_context: AgentContext, inner: Conversation
    ) -> None:
        self._context = context
        self._role = role
        self._agent_context = agent_context
        self._inner = inner

    @classmethod
    async def start(cls, context: RolloutContext, role: ResolvedRole, agent_context: AgentContext) -> Self:
        """Start the role's agent. If it fails to start after a provider's fault, that fault is raised."""
        try:
            return cls(context, role, agent_context, await role.agent.start(role.setup, agent_context))
        except BenchError as error:
            model_error = context.proxy.unrecovered_fault(role.name) if agent_context.route else None
            raise model_error or error from None

    @property
    def exit_code(self) -> int | None:
        return self._inner.exit_code

    @property
    def overrun(self) -> AgentTimeoutError | None:
        """The timeout to report if a background command has outlasted a time limit and is still running."""
        if not (isinstance(self._inner, WaitsForBackground) and self._inner.has_overdue_commands()):
            return None
        return AgentTimeoutError(
            "The agent timed out while it waited for a background command. That was left running, since it "
            "may be a daemon, so the reward may include work done after the limit."
        )

    async def close(self) -> None:
        await self._inner.close()

    async def prompt(self, text: str) -> str:
        """Run one turn, and return the agent's final message.

        Where several things went wrong, a fault of ours or the provider's wins over the agent's own failure.
        """
        proxy = self._context.proxy
        calls_a_model = self._agent_context.route is not None
        turn = asyncio.ensure_future(self._inner.prompt(text))
        timer = asyncio.ensure_future(self._wait_for_timeout())
        halt = asyncio.ensure_future(proxy.wait_for_halt()) if calls_a_model else None
        racing = [turn, timer, halt] if halt else [turn, timer]
        try:
            done, _ = await asyncio.wait(racing, return_when=asyncio.FIRST_COMPLETED)
            if done == {timer} and self._stop_waiting(timer.result()):
                done |= (await asyncio.wait([turn], timeout=_STOP_WAITING_SEC))[0]
        finally:
            for task in racing:
                task.cancel()
            await asyncio.gather(*racing, return_exceptions=True)

        turn_error = turn.exception() if turn in done else None
        # A turn that ended just as its time ran out has not timed out.
        timeout = timer.result() if timer in done and turn not in done else None
        crashed = isinstance(turn_error, AgentError) and turn_error.kind == AgentError.kind
        ending: TurnEnding = "timed-out" if timeout else "crashed" if crashed else "stopped"
        possible_errors = [
            self._relay_error(),
            proxy.unrecovered_fault(self._role.name, ending) if calls_a_model else None,
            timeout,
            halt.result() if halt and halt in done else None,
            turn_error,
        ]
        errors = [error for error in possible_errors if error is not None]
        if errors:
            faults = [error for error in errors if not isinstance(error, AgentError)]
            raise (faults or errors)[0]
        return turn.result()

    def _stop_waiting(self, limit: BenchError) -> bool:
        """Let the turn end normally at its limit, if the agent had finished and only its daemons ran on."""
        inner = self._inner
        return (
            isinstance(limit, AgentError) and isinstance(inner, WaitsForBackground) and inner.stop_waiting()
        )

    def _relay_error(self) -> BenchError | None:
        """The fault, if this machine dropped a model call.

        The proxy never saw such a call, so it cannot say whether the agent got over it.
        """
        errors = self._agent_context.sandbox.relay_errors
        if not errors:
            return None
        return SandboxError(
            f"This machine could not pass on a model call ({errors[0].strerror}). "
            "Run fewer rollouts at once, or raise `ulimit -Hn`."
        )

    async def _wait_for_timeout(self) -> BenchError:
        """Wait until the turn has passed its time limit or its idle limit, and return the error for that.

        Time that the agent spends waiting for its provider counts towards neither.
        """
        limit_sec = prompt_limit(self._context, self._role, self._agent_context.step)
        idle_sec = self._role.role.idle_timeout_sec
        route = self._agent_context.route
        sleep = route.sleep_besides_waits if route else asyncio.sleep
        time_limit = asyncio.ensure_future(sleep(limit_sec) if limit_sec else asyncio.Event().wait())
        limits = [
            time_limit,
            *([asyncio.ensure_future(self._wait_for_silence(idle_sec))] if idle_sec else []),
        ]
        try:
            done, _ = await asyncio.wait(limits, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for limit in limits:
                limit.cancel()
        if time_limit not in done:
            message = f"The agent was silent for {idle_sec:g} s, and was stopped."
            return AgentTimeoutError(message, kind="agent-idle")
        if isinstance(error := time_limit.exception(), BenchError):
            return error
        return AgentTimeoutError(f"The agent timed out after {limit_sec:g} s, and was stopped.")

    async def _wait_for_silence(self, seconds: float) -> None:
        """Return once the agent has given no sign of life for so long. Waiting for its model is one."""
        route = self._agent_context.route
        last_sign = time.monotonic()
        while time.monotonic() - last_sign < seconds:
            await asyncio.sleep(min(1, seconds / 10))
            if route and route.busy():
                last_sign = time.monotonic()
            else:
                last_sign = max(last_sign, self._inner.last_activity)
