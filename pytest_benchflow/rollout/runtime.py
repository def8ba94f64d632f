"""A task that the caller drives itself, as a trainer does."""

from pathlib import Path
from typing import Any, Self

from pytest_benchflow.core.config import RolloutConfig
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.events import Event
from pytest_benchflow.core.result import RolloutResult
from pytest_benchflow.rollout.attempt import Attempt, CallerContext, config_from
from pytest_benchflow.rollout.director import Venue
from pytest_benchflow.rollout.production import Production
from pytest_benchflow.sandbox.live import ExecResult, LiveSandbox
from pytest_benchflow.tasks.model import Task


class TaskRuntime:
    """`start`, `bash`, `verify`, `close`. Takes a `RolloutConfig`, or a path and that config's fields."""

    def __init__(
        self, config: RolloutConfig | str | Path, _caller: CallerContext | None = None, **settings: Any
    ) -> None:
        self.config = config = config_from(config, "task_path", settings)
        self._attempt = Attempt(config, _caller)
        self._attempt.result.agent = config.agent if "agent" in config.model_fields_set else "runtime"
        self._live: tuple[Task, Production, Venue] | None = None
        self._started = False

    @classmethod
    async def create(cls, config: RolloutConfig | str | Path, **settings: Any) -> Self:
        runtime = cls(config, **settings)
        await runtime.start()
        return runtime

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    @property
    def task(self) -> Task:
        return self._running()[0]

    @property
    def sandbox(self) -> LiveSandbox:
        return self._running()[2].sandbox

    env = sandbox

    @property
    def instruction(self) -> str:
        """The instruction of the step that is under way."""
        return self._running()[2].stage.instruction

    @property
    def workspace(self) -> str:
        return self.sandbox.workdir

    @property
    def rollout_dir(self) -> Path:
        return self._attempt.journal.folder

    async def start(self) -> None:
        """Build and open the sandbox. A fault is recorded and raised."""
        if self._started:
            return
        self._started, attempt = True, self._attempt
        try:
            attempt.claim_folder()
            scope = await attempt.open_scope()
            production = Production(attempt, scope)
            await production.start()
            self._begin(scope.task, production, await production.enter(scope.task.resolved_steps[0]))
        except Exception as error:
            attempt.fail(error)
            await attempt.finish()
            raise
        except BaseException:
            await attempt.abandon()
            raise

    async def bash(
        self, command: str, *, timeout_sec: float | None = 30, user: str | None = None
    ) -> ExecResult:
        """Run a command as the agent would, and record it as a tool call."""
        venue, journal = self._running()[2], self._attempt.journal
        call_id = f"call_{journal.n_tool_calls + 1}"
        journal.event(Event(type="tool_call", call_id=call_id, name="bash", arguments={"command": command}))
        with journal.phase("agent"):
            result = await venue.sandbox.exec(command, user=user or venue.user, timeout_sec=timeout_sec)
        output = result.stdout + result.stderr
        journal.event(Event(type="tool_result", call_id=call_id, text=output, is_error=result.exit_code != 0))
        return result

    async def next_step(self) -> bool:
        """In a task with steps, grade this one and begin the next. False when it is time to `verify`."""
        task, production, venue = self._running()
        if venue.stage is task.resolved_steps[-1] or self._attempt.result.scored:
            return False
        if not await production.grade(venue.stage):
            return False
        self._begin(
            task,
            production,
            await production.enter(task.resolved_steps[task.resolved_steps.index(venue.stage) + 1]),
        )
        return True

    async def verify(self) -> RolloutResult:
        """Grade the work as any rollout's, write the result and remove the sandbox."""
        try:
            while await self.next_step():
                pass
            _, production, venue = self._running()
            if not self._attempt.result.scored:
                await production.grade(venue.stage)
        except Exception as error:
            if self._live is None:
                raise
            self._attempt.fail(error)
        self._live = None
        return await self._attempt.finish()

    async def close(self) -> None:
        self._live = None
        await self._attempt.abandon()

    def _begin(self, task: Task, production: Production, venue: Venue) -> None:
        self._live = task, production, venue
        self._attempt.journal.event(Event(type="prompt", text=venue.stage.instruction))

    def _running(self) -> tuple[Task, Production, Venue]:
        if self._live is None:
            raise ConfigError(
                "This runtime is not running. Call start() first, and use a new one after verify()."
            )
        return self._live
