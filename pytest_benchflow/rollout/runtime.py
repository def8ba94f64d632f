"""A task that the caller drives itself, as a trainer does. It takes the agent's place in a rollout."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pytest_benchflow.agents.environment import ModelLink
from pytest_benchflow.core.config import RolloutConfig
from pytest_benchflow.core.errors import ConfigError, SandboxError
from pytest_benchflow.core.events import Event
from pytest_benchflow.core.result import Fault, RolloutResult
from pytest_benchflow.rollout import phases
from pytest_benchflow.rollout.attempt import Attempt, CallerContext
from pytest_benchflow.rollout.context import RolloutContext
from pytest_benchflow.rollout.folders import in_shared_job
from pytest_benchflow.rollout.grading import Grader, prepare_graders
from pytest_benchflow.rollout.run import config_from
from pytest_benchflow.rollout.runtime_model import RuntimeModel
from pytest_benchflow.rollout.scoring import prepare_reviewer, score_rollout
from pytest_benchflow.rollout.shell import LastingShell
from pytest_benchflow.rollout.step_grading import grade_step
from pytest_benchflow.rollout.steps import StepContext, reaches_min_reward
from pytest_benchflow.sandbox.live import ExecResult, LiveSandbox
from pytest_benchflow.tasks.model import Task

if TYPE_CHECKING:
    from pytest_benchflow.rollout.weighted_review import WeightedReviewer


@dataclass
class _OpenTask:
    """A runtime's state between `start` and `verify`."""

    context: RolloutContext
    current: StepContext
    #: The graders of the steps after the current one.
    later_graders: list[Grader]
    reviewer: "WeightedReviewer | None"
    #: The current step's. It is closed before each grading, so that hardening never meets it.
    shell: LastingShell
    model: RuntimeModel
    step_rewards: list[dict[str, float]] = field(default_factory=list)
    #: True between the grading of the current step and the start of the next, whose setup may fail.
    current_is_graded: bool = False


class TaskRuntime:
    """A task's live sandbox, in which the caller runs commands and which it then has graded.

    Call `start`, `shell`, `verify` and `close`, or use it as an `async with` block. It takes a
    `RolloutConfig`, or a task's path and that config's fields. Without a `job_name`, the runtimes of a
    process share one job in each `jobs_dir`.
    """

    def __init__(
        self, config: RolloutConfig | str | Path, _caller: CallerContext | None = None, **settings: Any
    ) -> None:
        self.config = config_from(config, "task_path", settings)
        self._attempt = Attempt(in_shared_job(self.config), _caller)
        if "agent" not in self.config.model_fields_set:
            self._attempt.record(agent="runtime")
        self._open: _OpenTask | None = None
        self._started = False

    @classmethod
    async def create(cls, config: RolloutConfig | str | Path, **settings: Any) -> Self:
        """Make a runtime and start it."""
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
        """The loaded task."""
        return self._require_open().context.task

    @property
    def sandbox(self) -> LiveSandbox:
        """The live sandbox."""
        return self._require_open().current.sandbox

    env = sandbox

    @property
    def instruction(self) -> str:
        """The instruction of the step that is under way."""
        return self._require_open().current.step.instruction

    @property
    def workspace(self) -> str:
        """The sandbox's working folder."""
        return self.sandbox.workdir

    @property
    def model(self) -> ModelLink:
        """The rollout's model proxy, for an async client on the host: its `url`, `token` and `model`.

        OpenAI's client wants `/v1` after the URL. Calls are logged, counted and capped as an agent's are, and
        a provider's fault makes the rollout `errored`. Raises `ConfigError` if the config has no `model`.
        """
        return self._require_open().model.link()

    @property
    def rollout_dir(self) -> Path:
        """The folder on the host that the result and the logs go to."""
        return self._attempt.journal.folder

    async def start(self) -> None:
        """Build and open the sandbox. A fault is recorded and raised."""
        if self._started:
            return
        self._started = True
        attempt = self._attempt
        try:
            attempt.claim_folder()
            context = await attempt.open_context()
            plan = phases.preflight(context)
            attempt.record_steps(context.task)
            reviewer = prepare_reviewer(context, attempt.result)
            first, *later = await prepare_graders(context)
            built = await phases.build(context)
            attempt.record(image=built.image.ref, emulated=built.image.emulated)
            mounts = await phases.install_agents(context, plan.agents, built.image)
            sandbox = await phases.start(context, plan, built, mounts)
            current = await phases.enter_step(context, sandbox, first)
            shell, model = LastingShell(sandbox, current.user), await RuntimeModel.open(context)
            self._open = _OpenTask(context, current, later, reviewer, shell, model)
            self._record_instruction()
        except Exception as error:
            attempt.fail(error)
            await attempt.finish()
            raise
        except BaseException:
            await attempt.clean_up()
            raise

    async def bash(
        self, command: str, *, timeout_sec: float | None = 30, user: str | None = None
    ) -> ExecResult:
        """Run a command as the agent would, in a new shell, and record it as a tool call.

        The next call knows nothing of this one's `cd` or variables. For a shell that lasts, use `shell`.
        """
        current = self._require_open().current
        run = partial(current.sandbox.exec, command, user=user or current.user, timeout_sec=timeout_sec)
        return await self._call_tool(command, run)

    async def shell(self, command: str, *, timeout_sec: float | None = 30) -> ExecResult:
        """Run a command as the agent would, in a shell that lasts, and record it as a tool call.

        The working folder, variables, functions and background jobs stay for the next call. Calls run one at
        a time, with an empty stdin. A timeout or a cancellation kills only what this command started. If the
        shell ends, as at `exit`, a new one takes over its state, and the result's `stderr` says so.
        """
        return await self._call_tool(command, partial(self._require_open().shell.run, command, timeout_sec))

    async def next_step(self) -> bool:
        """In a task with steps, grade this one and begin the next. False when it is time to `verify`."""
        task = self._require_open()
        if not task.later_graders or self._attempt.result.scored:
            return False
        if not task.current_is_graded:
            await self._grade_step(task)
        if self._attempt.result.scored:
            return False
        task.current = await phases.enter_step(
            task.context, task.current.sandbox, task.later_graders[0], previous=task.current
        )
        task.shell = LastingShell(task.current.sandbox, task.current.user, await task.shell.close())
        del task.later_graders[0]
        task.current_is_graded = False
        self._record_instruction()
        return True

    async def verify(self) -> RolloutResult:
        """Grade the work as any rollout's, write the result and remove the sandbox."""
        task = self._require_open()
        try:
            while await self.next_step():
                pass
            if not self._attempt.result.scored:
                await self._grade_step(task)
        except Exception as error:
            if self._open is None:  # It was closed meanwhile.
                raise
            self._attempt.fail(error)
        self._open = None
        return await self._attempt.finish()

    async def close(self) -> None:
        """Remove the sandbox. A runtime that was not verified leaves no result, unless its model failed."""
        task, self._open = self._open, None
        # A provider's fault reaches the caller as an exception of their client, which skips `verify`.
        error = task.model.error() if task and not task.model.is_busy else None
        if error and not error.graded:
            self._attempt.fail(error)
            await self._attempt.finish()
        else:
            await self._attempt.clean_up()

    async def _grade_step(self, task: _OpenTask) -> None:
        """Grade the current step, and score the rollout if no other follows."""
        step = task.current.step
        if error := task.model.error():
            if not error.graded:
                raise error
            self._attempt.record(agent_fault=self._attempt.result.agent_fault or Fault.of(error))
        with suppress(SandboxError):  # Grading meets a lost sandbox too, and decides whose fault that is.
            await task.shell.close()
        grade = await grade_step(task.context, task.current)
        self._attempt.record_grade(step, grade)
        task.step_rewards.append(grade.rewards_or_raise())
        task.current_is_graded = True
        if grade.forfeit or not task.later_graders or not reaches_min_reward(step, task.step_rewards[-1]):
            await score_rollout(self._attempt, task.context, task.reviewer, task.step_rewards)

    async def _call_tool(self, command: str, run: Callable[[], Awaitable[ExecResult]]) -> ExecResult:
        """Run a command with `run`, and put it in the trajectory as a call of the tool `bash`."""
        journal = self._attempt.journal
        call_id = f"call_{journal.n_tool_calls + 1}"
        journal.event(Event(type="tool_call", call_id=call_id, name="bash", arguments={"command": command}))
        with journal.phase("agent"):
            result = await run()
        output = result.stdout + result.stderr
        journal.event(Event(type="tool_result", call_id=call_id, text=output, is_error=result.exit_code != 0))
        return result

    def _record_instruction(self) -> None:
        self._attempt.journal.event(Event(type="prompt", text=self.instruction))

    def _require_open(self) -> _OpenTask:
        if self._open is None:
            raise ConfigError(
                "This runtime is not running. Call start() first, and use a new one after verify()."
            )
        return self._open
