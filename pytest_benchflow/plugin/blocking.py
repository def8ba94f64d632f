"""What ordinary tests get: sandboxes and rollouts behind blocking calls, in async tests too."""

from __future__ import annotations

import inspect
from collections.abc import Coroutine
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar

import pytest

from pytest_benchflow.core.config import RolloutConfig, RunSettings
from pytest_benchflow.core.errors import BenchError, ConfigError
from pytest_benchflow.core.result import RolloutResult
from pytest_benchflow.plugin.loop import LoopThread
from pytest_benchflow.plugin.reporting.progress import RolloutWatcher
from pytest_benchflow.plugin.session import BenchSession
from pytest_benchflow.rollout.attempt import CallerContext
from pytest_benchflow.rollout.run import run
from pytest_benchflow.rollout.runtime import TaskRuntime
from pytest_benchflow.sandbox import snapshots
from pytest_benchflow.sandbox.live import ExecResult, LiveSandbox

T = TypeVar("T")


def _call(loop: LoopThread, work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on the loop. A `BenchError` is shown at the test's line, without the loop's frames."""
    __tracebackhide__ = True
    try:
        return loop.call(work)
    except BenchError as error:
        raise error.with_traceback(None) from None


class Bench:
    """The value of the `bench` fixture, which runs a task or opens its sandbox from an ordinary test.

    Settings are the run's options, with a call's keywords over them.
    """

    def __init__(self, session: BenchSession, request: pytest.FixtureRequest) -> None:
        if session.refusal:
            pytest.fail(session.refusal, pytrace=False)
        self._session = session
        self._request = request
        self._opened = ExitStack()

    def run(self, task: str | Path, **settings: Any) -> RolloutResult:
        """Run one rollout to its end. A fault is not raised: it is in the result's `outcome` and `error`."""
        __tracebackhide__ = True
        run_settings = self._session.settings
        defaults = {}
        if run_settings.agents:
            defaults["agent"] = run_settings.agents[0]
        if run_settings.models:
            defaults["model"] = run_settings.models[0]
        config = self._config(task, {**defaults, **settings})
        runner = self._session.runner
        with self._watch(config) as watcher:
            return _call(runner.loop, run(config, CallerContext(runner.label, watcher)))

    def open(self, task: str | Path, **settings: Any) -> BlockingSandbox:
        """Start the task's sandbox, as an agent would find it. It is removed when the test ends."""
        __tracebackhide__ = True
        config = self._config(task, settings)
        runner = self._session.runner
        watcher = self._opened.enter_context(self._watch(config))
        runtime = TaskRuntime(config, CallerContext(runner.label, watcher))
        sandbox = self._opened.enter_context(BlockingSandbox(runtime, runner.loop))
        _call(runner.loop, runtime.start())
        return sandbox

    def close(self) -> None:
        """Remove every sandbox that `open` started."""
        self._opened.close()

    def _watch(self, config: RolloutConfig) -> RolloutWatcher:
        node = self._request.node
        return self._session.runner.watch(f"{node.nodeid} {id(config)}", node.name, config)

    def _config(self, task: str | Path, settings: dict[str, Any]) -> RolloutConfig:
        """Return the config of one call: its keywords, and under them the options that the run was given."""
        __tracebackhide__ = True
        places = [self._request.path.parent / task, self._request.config.rootpath / task]
        path = next((place for place in places if place.exists()), None)
        if path is None:
            raise ConfigError(
                f"{task}: is neither beside the test's file nor under the rootdir. Check the path."
            )
        run_settings = self._session.settings
        given = run_settings.model_fields_set & set(RunSettings.model_fields)
        defaults = {name: getattr(run_settings, name) for name in given}
        # All workers share one folder, and with it the job's spending caps.
        scratch = self._request.getfixturevalue("tmp_path_factory").getbasetemp()
        defaults["jobs_dir"] = scratch.parent if self._session.is_worker else scratch
        defaults["job_name"] = "bench"
        config = RolloutConfig(task_path=path, **settings)
        unset = {name: value for name, value in defaults.items() if name not in config.model_fields_set}
        return config.model_copy(update=unset)


class _Runtime(Protocol):
    """What a `BlockingSandbox` drives: a `TaskRuntime`, or under `--pdb` a rollout that has ended."""

    @property
    def sandbox(self) -> LiveSandbox: ...

    async def bash(self, command: str, *, timeout_sec: float | None, user: str | None) -> ExecResult: ...

    async def verify(self) -> RolloutResult: ...

    async def close(self) -> None: ...


class BlockingSandbox:
    """A task's running sandbox, for an ordinary test to work in and then grade.

    Beside the methods here it has all of `LiveSandbox`'s, as blocking calls.
    """

    def __init__(self, runtime: _Runtime, loop: LoopThread) -> None:
        self._runtime = runtime
        self._loop = loop

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("task", "instruction", "rollout_dir"):
            return getattr(self._runtime, name)
        return getattr(_BlockingWrapper(self._runtime.sandbox, self._loop), name)

    def bash(self, command: str, *, timeout_sec: float | None = 30, user: str | None = None) -> ExecResult:
        """Run a command as the task's agent would."""
        __tracebackhide__ = True
        return _call(self._loop, self._runtime.bash(command, timeout_sec=timeout_sec, user=user))

    def read_text(self, path: str, limit: int = 2**24) -> str:
        """Return the text of a file in the sandbox, read as UTF-8. One over `limit` bytes is an error."""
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
        """Put the working folder back as `snapshot` saved it."""
        sandbox = self._runtime.sandbox
        _call(self._loop, snapshots.restore(sandbox, reference, sandbox.workdir))

    def verify(self) -> RolloutResult:
        """Grade the sandbox with the task's verifier, and remove it."""
        __tracebackhide__ = True
        return _call(self._loop, self._runtime.verify())

    def close(self) -> None:
        """Remove the sandbox without grading it."""
        _call(self._loop, self._runtime.close())


class _BlockingWrapper:
    """A wrapper that makes an object's coroutine methods block, and those of its processes and services."""

    def __init__(self, target: object, loop: LoopThread) -> None:
        self._target = target
        self._loop = loop

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._target, name)
        if not inspect.iscoroutinefunction(member):
            return member

        def blocking(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            value = _call(self._loop, member(*args, **kwargs))
            return _BlockingWrapper(value, self._loop) if name in ("spawn", "service") else value

        return blocking
