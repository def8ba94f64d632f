"""`--pdb` on a task's item: a prompt with the rollout's result and its sandbox, and none of our frames."""

from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import pytest

from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.result import RolloutResult
from pytest_benchflow.plugin import compat
from pytest_benchflow.plugin.blocking import BlockingSandbox
from pytest_benchflow.plugin.items import BenchItem
from pytest_benchflow.plugin.session import BenchSession
from pytest_benchflow.sandbox.live import ExecResult, LiveSandbox
from pytest_benchflow.tasks.model import ResolvedStep, Task


def red_item(result: RolloutResult | None, sandbox: BlockingSandbox | None) -> NoReturn:
    """The one frame that the debugger shows."""
    raise AssertionError("See `result` and `sandbox`.")


@dataclass
class _EndedRollout:
    """What stands behind the prompt's `sandbox`, where the `bench` fixture has a `TaskRuntime`."""

    sandbox: LiveSandbox
    task: Task
    #: The last one that the rollout reached.
    step: ResolvedStep
    user: str | None
    rollout_dir: Path

    @property
    def instruction(self) -> str:
        return self.step.instruction

    async def bash(self, command: str, *, timeout_sec: float | None, user: str | None) -> ExecResult:
        return await self.sandbox.exec(command, user=user or self.user, timeout_sec=timeout_sec)

    async def verify(self) -> RolloutResult:
        raise ConfigError(
            "This rollout has ended, and `result` has its grade. Run the item again for another."
        )

    async def close(self) -> None:
        await self.sandbox.stop()


class ItemDebugger(compat.HooksOnlyPlugin):
    """The plugin that sets the scene for pytest's debugger, and removes each item's sandbox afterwards."""

    def __init__(self, session: BenchSession) -> None:
        self._session = session
        #: What to say when the prompt opens.
        self._greeting: list[str] = []

    @pytest.hookimpl(wrapper=True)
    def pytest_exception_interact(self, node: Any, call: pytest.CallInfo[Any]) -> Generator[None, Any, Any]:
        """Put `red_item` in place of our own failure. A bug in a user's fixture or hook keeps its frames."""
        original = call.excinfo
        if not (isinstance(node, BenchItem) and original and original.errisinstance(pytest.fail.Exception)):
            return (yield)
        rollout = _ended_rollout(node)
        try:
            red_item(node.result, BlockingSandbox(rollout, self._session.runner.loop) if rollout else None)
        except AssertionError as error:
            assert error.__traceback__
            call.excinfo = pytest.ExceptionInfo.from_exception(
                error.with_traceback(error.__traceback__.tb_next)
            )
        self._greeting = _greeting(node.result, rollout)
        try:
            with self._session.interrupts.at_prompt():
                return (yield)
        finally:
            call.excinfo, self._greeting = original, []

    def pytest_enter_pdb(self, config: pytest.Config) -> None:
        terminal = config.pluginmanager.get_plugin("terminalreporter")
        for line in self._greeting if terminal else ():
            print(line)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        try:
            return (yield)
        finally:
            if isinstance(item, BenchItem) and item.held_sandbox:
                self._session.runner.loop.call(item.hold_sandbox(None))


def _ended_rollout(item: BenchItem) -> _EndedRollout | None:
    sandbox, task, result = item.held_sandbox, item.loaded_task, item.result
    if not (sandbox and task and result):
        return None
    reached = [record.name for record in result.steps if record.reached]
    name = result.mutant.step if result.mutant else reached[-1] if reached else None
    step = next((step for step in task.resolved_steps if step.name == name), task.resolved_steps[0])
    user = item.case.config.sandbox_user or step.agent.user
    return _EndedRollout(sandbox, task, step, user, result.rollout_dir)


def _greeting(result: RolloutResult | None, rollout: _EndedRollout | None) -> list[str]:
    if result is None:
        return ["No rollout ran, so `result` and `sandbox` are None. `continue` goes on, and `quit` stops."]
    if rollout is None:
        why = "the rollout left none, or its result is from an earlier run"
        if result.kept:
            why = f"--bench-keep has it. Enter it with: {result.kept}"
        return [f"`result` is the rollout's result. `sandbox` is None: {why}."]
    lines = [
        "`result` is the rollout's result, and `sandbox` is its live sandbox until `continue` or `quit`. Try:"
    ]
    lines.append('  print(sandbox.bash("ls -l").stdout)')
    if rollout.step.verifier.environment_mode == "separate":
        lines.append("It is the agent's. The verifier had one of its own, which is gone.")
    elif result.scored and rollout.step.test_script:
        command = f"bash {rollout.step.tests_target}/test.sh 2>&1"
        lines.append(f'  print(sandbox.bash("{command}", timeout_sec=None).stdout)')
    return lines
