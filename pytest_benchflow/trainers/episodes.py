"""Episodes: rollouts whose commands come from a trainer, and whose faults are kept rather than raised."""

import asyncio
import logging
import os
import threading
from collections.abc import Coroutine, Iterable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Self, TypeVar

from pytest_benchflow.core.config import RolloutConfig
from pytest_benchflow.core.errors import BenchError, ConfigError, SandboxError
from pytest_benchflow.core.job import job_path, new_job_name
from pytest_benchflow.core.result import RolloutResult
from pytest_benchflow.core.user_code import describe_exception
from pytest_benchflow.plugin.loop import LoopThread
from pytest_benchflow.rollout.additions import with_additions_read
from pytest_benchflow.rollout.attempt import provider_for
from pytest_benchflow.rollout.runtime import TaskRuntime
from pytest_benchflow.sandbox.live import ExecResult
from pytest_benchflow.tasks.detect import find_tasks
from pytest_benchflow.tasks.load import load_task
from pytest_benchflow.tasks.model import Task

DEFAULT_COMMAND_TIMEOUT_SEC = 30.0
DEFAULT_MAX_OUTPUT_CHARS = 8000
#: A folder of tasks, a task's own folder, or several of either.
TaskFolders = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_T = TypeVar("_T")
_log = logging.getLogger("pytest_benchflow")


class Episode:
    """One task in one sandbox, from its start to its reward. Its methods take effect in the order of calling.

    A fault ends the episode with `fault` set and no `reward`, and is never raised.
    """

    def __init__(self, runtime: TaskRuntime, command_timeout_sec: float) -> None:
        self._runtime = runtime
        self._command_timeout_sec = command_timeout_sec
        self._one_at_a_time = asyncio.Lock()
        #: The instruction of the step that is under way.
        self.instruction = ""
        self.is_over = False
        #: The stored result, once the episode has been graded.
        self.result: RolloutResult | None = None
        #: Why the episode ended without a reward.
        self.fault: str | None = None

    @property
    def reward(self) -> float | None:
        """The verifier's reward. None until the episode is over, and after a fault."""
        return self.result.reward if self.result else None

    @property
    def rollout_dir(self) -> Path:
        """The folder of the episode's result and logs."""
        return self._runtime.rollout_dir

    async def start(self) -> None:
        """Build and open the sandbox."""
        await self._unless_over(self._start())

    async def wait(self) -> None:
        """Wait until the earlier calls have ended."""
        async with self._one_at_a_time:
            pass

    async def run(self, command: object) -> ExecResult | None:
        """Run a command in the episode's lasting shell. None if the episode is over, or ends by it."""
        return await self._unless_over(self._run(command))

    async def submit(self) -> None:
        """Grade the present step. That ends the episode, unless another step follows."""
        await self._unless_over(self._submit())

    async def close(self) -> None:
        """Remove the sandbox. An episode that was not graded stores no result."""
        async with self._one_at_a_time:
            self.is_over = True
            await self._runtime.close()

    async def _unless_over(self, work: Coroutine[Any, Any, _T]) -> _T | None:
        try:
            async with self._one_at_a_time:
                try:
                    return None if self.is_over else await work
                except Exception as error:
                    self._end_with(str(error) if isinstance(error, BenchError) else describe_exception(error))
                    await self._runtime.close()
                    return None
        finally:
            work.close()

    async def _start(self) -> None:
        await self._runtime.start()
        self.instruction = self._runtime.instruction

    async def _run(self, command: object) -> ExecResult | None:
        # A command that no shell takes is the policy's mistake. As a fault it would take a failure out of
        # the score.
        if not isinstance(command, str):
            return ExecResult(2, "", "The command must be a string.")
        try:
            return await self._runtime.shell(command, timeout_sec=self._command_timeout_sec)
        except SandboxError:
            # Grading decides whether the policy broke the sandbox, as it does for any agent.
            await self._verify()
            return None

    async def _submit(self) -> None:
        # After a fault between two steps, `verify` would go on and grade steps that the policy never saw.
        if await self._runtime.next_step():
            self.instruction = self._runtime.instruction
        else:
            await self._verify()

    async def _verify(self) -> None:
        self.result = await self._runtime.verify()
        self.is_over = True
        if self.result.reward is None:
            self._end_with(self.result.fault.message if self.result.fault else self.result.outcome)

    def _end_with(self, fault: str) -> None:
        self.is_over, self.fault = True, fault
        _log.warning("%s has no reward: %r", self.rollout_dir, fault)


class EpisodeSettings:
    """The tasks of a training run, and the settings that all of its episodes share."""

    def __init__(
        self,
        folders: TaskFolders,
        command_timeout_sec: float,
        max_output_chars: int,
        settings: dict[str, Any],
    ) -> None:
        limits = {"command_timeout_sec": command_timeout_sec, "max_output_chars": max_output_chars}
        for name, value in limits.items():
            if not isinstance(value, int | float) or not value > 0:
                raise ConfigError(f"{name}: {value!r} is not a number above 0. Give one that is.")
        for name in ("task_path", "rollout_name", "policy_step"):
            if name in settings:
                raise ConfigError(f"{name}: is set for each episode. Leave it out.")
        self.command_timeout_sec = command_timeout_sec
        self.max_output_chars = int(max_output_chars)
        self.tasks = _load_tasks(folders)
        self.config = with_additions_read(RolloutConfig(task_path=self.tasks[0].path, **settings))
        self.config.job_name = self.config.job_name or new_job_name()
        self.config.jobs_dir = self.job_dir.parent

    @property
    def job_dir(self) -> Path:
        """The folder of the job that all the episodes go into."""
        assert self.config.job_name
        return job_path(self.config.jobs_dir, self.config.job_name)

    def output_of(self, done: ExecResult) -> str:
        """What a command printed, as the policy reads it: cut in the middle if long, with how it failed."""
        text = done.stdout + done.stderr
        if (excess := len(text) - self.max_output_chars) > 0:
            head = self.max_output_chars // 2
            text = f"{text[:head]}\n[{excess} characters left out]\n{text[head + excess :]}"
        if done.timed_out:
            ending = f"[killed after {self.command_timeout_sec:g} s]"
        elif done.exit_code:
            ending = f"[exit code {done.exit_code}]"
        else:
            return text
        return text + ("\n" if text and not text.endswith("\n") else "") + ending


def _load_tasks(folders: TaskFolders) -> list[Task]:
    paths: list[Path] = []
    for folder in [folders] if isinstance(folders, str | os.PathLike) else folders:
        if not (found := find_tasks(folder)):
            raise ConfigError(f"{folder}: holds no task.toml or task.md folder. Check the path.")
        paths += (path.absolute() for path in found)
    if not paths:
        raise ConfigError("The list of tasks is empty. Name a folder of tasks.")
    return [load_task(path) for path in dict.fromkeys(paths)]


class EpisodeRunner:
    """Runs episodes on an event loop of its own, for callers on any other thread.

    It is a `with` block, which checks the backend at its start and removes every sandbox at its end.
    """

    def __init__(self, settings: EpisodeSettings) -> None:
        self.settings = settings
        self._open: set[Episode] = set()
        self._is_closed = False
        #: Keeps work from being started while the block ends.
        self._lock = threading.RLock()

    def __enter__(self) -> Self:
        provider = provider_for(self.settings.config)
        self._loop = LoopThread()
        try:
            self._loop.call(provider.check())
        except BaseException:
            self._loop.close()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._is_closed = True
        try:
            self._loop.cancel(self._loop.unfinished())
            for closing in [self._loop.start(episode.close()) for episode in self._open]:
                self._loop.result(closing)
        finally:
            self._loop.close()

    def begin(self, task_path: Path, policy_step: int | str | None) -> Episode:
        """Return a new episode at once, while its sandbox starts."""
        runtime = TaskRuntime(self.settings.config, task_path=task_path, policy_step=policy_step)
        episode = Episode(runtime, self.settings.command_timeout_sec)
        with self._lock:
            self.start(episode.start())
            self._open.add(episode)
        return episode

    def end(self, episode: Episode) -> None:
        """Remove an episode's sandbox, if it still has one, and forget the episode."""
        with self._lock:
            if self._is_closed:
                return
            closing = self.start(episode.close())
        self.wait(closing)
        with self._lock:
            if not self._is_closed:
                self._open.discard(episode)

    def start(self, work: Coroutine[Any, Any, _T]) -> Future[_T]:
        """Start one of an episode's methods, and return the future of its result."""
        with self._lock:
            if self._is_closed:
                work.close()
                raise ConfigError("The run has ended, and its sandboxes were removed. Start another.")
            return self._loop.start(work)

    def wait(self, future: Future[_T]) -> _T:
        """Wait for a future from `start`. An interrupt cancels its work."""
        return self._loop.result(future)
