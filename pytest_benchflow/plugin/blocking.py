"""What ordinary tests get: sandboxes and rollouts behind blocking calls, in async tests too."""

from __future__ import annotations

import inspect
from collections.abc import Coroutine
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

import pytest

from pytest_benchflow.core.config import RolloutConfig, RunSettings
from pytest_benchflow.core.errors import BenchError, ConfigError
from pytest_benchflow.core.result import RolloutResult
from pytest_benchflow.plugin.loop import LoopThread
from pytest_benchflow.plugin.reporting.progress import Watcher
from pytest_benchflow.rollout.attempt import CallerContext
from pytest_benchflow.rollout.run import run
from pytest_benchflow.rollout.runtime import TaskRuntime
from pytest_benchflow.sandbox import snapshots
from pytest_benchflow.sandbox.live import ExecResult

if TYPE_CHECKING:
    from pytest_benchflow.plugin.session import BenchSession

T = TypeVar("T")


def _call(loop: LoopThread, work: Coroutine[Any, Any, T]) -> T:
    """A typed error is shown at the test's own line, without the loop's frames."""
    __tracebackhide__ = True
    try:
        return loop.call(work)
    except BenchError as error:
        raise error.with_traceback(None) from None


class Bench:
    """The `bench` fixture. Settings are the run's options, with a call's keywords over them."""

    def __init__(self, run: BenchSession, request: pytest.FixtureRequest) -> None:
        if run.refusal:
            pytest.fail(run.refusal, pytrace=False)
        self._run, self._request = run, request
        self._opened = ExitStack()

    def run(self, task: str | Path, **settings: Any) -> RolloutResult:
        """Run one rollout to its end. A fault is not raised: it is in the result's `outcome` and `error`."""
        __tracebackhide__ = True
        job = self._run.settings
        agent = {"agent": job.agents[0]} if job.agents else {}
        model = {"model": job.models[0]} if job.models else {}
        config = self._config(task, {**agent, **model, **settings})
        with self._watch(config) as watcher:
            return _call(self._run.runner.loop, run(config, CallerContext(self._run.runner.label, watcher)))

    def open(self, task: str | Path, **settings: Any) -> BlockingSandbox:
        """Start the task's sandbox, as an agent would find it. It is removed when the test ends."""
        __tracebackhide__ = True
        config, runner = self._config(task, settings), self._run.runner
        watcher = self._opened.enter_context(self._watch(config))
        runtime = TaskRuntime(config, CallerContext(runner.label, watcher))
        sandbox = self._opened.enter_context(BlockingSandbox(runtime, runner.loop))
        _call(runner.loop, runtime.start())
        return sandbox

    def close(self) -> None:
        self._opened.close()

    def _watch(self, config: RolloutConfig) -> Watcher:
        node = self._request.node
        return self._run.runner.watch(f"{node.nodeid} {id(config)}", node.name, config)

    def _config(self, task: str | Path, settings: dict[str, Any]) -> RolloutConfig:
        __tracebackhide__ = True
        places = [self._request.path.parent / task, self._request.config.rootpath / task]
        path = next((place for place in places if place.exists()), None)
        if path is None:
            raise ConfigError(
                f"{task}: is neither beside the test's file nor under the rootdir. Check the path."
            )
        job = self._run.settings
        given = job.model_fields_set & set(RunSettings.model_fields)
        # All workers share one folder, and with it the job's spending caps.
        scratch = self._request.getfixturevalue("tmp_path_factory").getbasetemp()
        place = {"jobs_dir": scratch.parent if self._run.workerinput else scratch, "job_name": "bench"}
        own = RolloutConfig(task_path=path, **settings)
        shared = {**{name: getattr(job, name) for name in given}, **place}
        return own.model_copy(update={k: v for k, v in shared.items() if k not in own.model_fields_set})


class BlockingSandbox:
    """A live sandbox. Beside the methods here it has all of `LiveSandbox`'s, as blocking calls."""

    def __init__(self, runtime: TaskRuntime, loop: LoopThread) -> None:
        self._runtime, self._loop = runtime, loop

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        own = name in ("task", "instruction", "rollout_dir")
        return getattr(self._runtime if own else _Blocking(self._runtime.sandbox, self._loop), name)

    def bash(self, command: str, *, timeout_sec: float | None = 30, user: str | None = None) -> ExecResult:
        """Run a command as the task's agent would."""
        __tracebackhide__ = True
        return _call(self._loop, self._runtime.bash(command, timeout_sec=timeout_sec, user=user))

    def read_text(self, path: str, limit: int = 2**24) -> str:
        __tracebackhide__ = True
        data = _call(self._loop, self._runtime.sandbox.read_file(path, limit))
        if data is None:
            raise FileNotFoundError(f"{path}: there is no such file in the sandbox.")
        return data.decode("utf-8", "replace")

    def snapshot(self, name: str) -> str:
        """Save the working folder, and return the reference that `restore` takes."""
        sandbox = self._runtime.sandbox
        return _call(self._loop, snapshots.snapshot(sandbox, name, sandbox.workdir))

    def restore(self, reference: str) -> None:
        sandbox = self._runtime.sandbox
        _call(self._loop, snapshots.restore(sandbox, reference, sandbox.workdir))

    def verify(self) -> RolloutResult:
        """Grade the sandbox with the task's verifier, and remove it."""
        __tracebackhide__ = True
        return _call(self._loop, self._runtime.verify())

    def close(self) -> None:
        _call(self._loop, self._runtime.close())


class _Blocking:
    """An object of the loop's whose coroutine methods block, as do those of its processes and services."""

    def __init__(self, target: object, loop: LoopThread) -> None:
        self._target, self._loop = target, loop

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._target, name)
        if not inspect.iscoroutinefunction(member):
            return member

        def blocking(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            value = _call(self._loop, member(*args, **kwargs))
            return _Blocking(value, self._loop) if name in ("spawn", "service") else value

        return blocking
