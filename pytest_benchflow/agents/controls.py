"""The controls, two agents that test a task: `oracle` must pass it, and `nop` must not."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pytest_benchflow.agents.environment import role_env
from pytest_benchflow.agents.protocol import AgentContext, AgentPlan, AgentSetup, Conversation, LibcProbe
from pytest_benchflow.agents.script import ScriptConversation
from pytest_benchflow.core import layout
from pytest_benchflow.core.backend import Image, Mount
from pytest_benchflow.core.errors import TaskError
from pytest_benchflow.core.files import clean_script
from pytest_benchflow.core.templates import resolve_env
from pytest_benchflow.sandbox.records import SandboxFileError
from pytest_benchflow.sandbox.task_files import upload_task_files

_ORACLE_LOG = "oracle.txt"


class Nop:
    """The agent that does nothing. A sound task fails it."""

    name = "nop"
    control = True
    expected: Literal["passed", "failed"] = "failed"
    uses_model = False

    def preflight(self, setup: AgentSetup) -> AgentPlan:
        return AgentPlan()

    async def mounts(self, setup: AgentSetup, image: Image, libc: LibcProbe) -> Sequence[Mount]:
        return ()

    async def start(self, setup: AgentSetup, seat: AgentContext) -> Conversation:
        return _NopConversation()


class Oracle(Nop):
    """The agent that runs the task's own solution, which no other agent's sandbox ever holds."""

    name = "oracle"
    expected: Literal["passed", "failed"] = "passed"

    def preflight(self, setup: AgentSetup) -> AgentPlan:
        for step in setup.task.resolved_steps:
            if step.solution_dir is None:
                subject = f"the step {step.name}" if step.name else "the task"
                raise TaskError(
                    f"{setup.task.manifest}: {subject} has no solve.sh for the oracle to run. "
                    "Add solution/solve.sh, or choose another --agent.",
                    kind="no-solution",
                )
        solution_env(setup)  # Raises now for a template that cannot be filled.
        return AgentPlan()

    async def start(self, setup: AgentSetup, seat: AgentContext) -> Conversation:
        assert seat.step.solution_dir is not None
        script = await upload_solution(seat, seat.step.solution_dir, ignore=setup.task.ignores)
        env = solution_env(setup)
        return _OracleConversation(setup, seat, "The oracle's solve.sh", f"{script} 2>&1", env)


class _NopConversation:
    exit_code = None

    def __init__(self) -> None:
        self.last_activity = time.monotonic()

    async def prompt(self, text: str) -> str:
        return ""

    async def close(self) -> None:
        pass


class _OracleConversation(ScriptConversation):
    """A conversation that runs the solution once, however many prompts come.

    On closing it leaves the solution's output in the sandbox, since some verifiers read it there.
    """

    _ran = False

    async def prompt(self, text: str) -> str:
        if self._ran:
            return ""
        self._ran = True
        with self._setup.journal.log(f"{layout.AGENT_DIR}/{_ORACLE_LOG}", None) as log:
            self._second_log = log
            return await super().prompt("")

    async def close(self) -> None:
        await super().close()
        if self._ran:
            with suppress(SandboxFileError):
                await self._context.sandbox.write_file(f"/logs/agent/{_ORACLE_LOG}", bytes(self._stdout))


def solution_env(setup: AgentSetup) -> dict[str, str]:
    """The variables that a `solve.sh` runs with."""
    where = f"{setup.task.manifest} [solution.env]"
    own = resolve_env(setup.task.solution.env, setup.config.allow, setup.journal, where)
    return {"DEBIAN_FRONTEND": "noninteractive", **role_env(setup), **own}


async def upload_solution(
    context: AgentContext, source: Path, *, ignore: Callable[[Path], bool], verbatim: Path | None = None
) -> str:
    """Put a folder with a `solve.sh` where the step's solution goes, and return that script's path there.

    Scripts in the folder `verbatim` keep their line ends.
    """
    target = context.step.solution_target
    await upload_task_files(context.sandbox, source, target, ignore=ignore, empty_first=True)

    def is_left_alone(path: Path) -> bool:
        return any(map(ignore, (path, *path.parents))) or verbatim in path.parents

    for name, script in (await asyncio.to_thread(_cleaned_scripts, source, is_left_alone)).items():
        await context.sandbox.write_file(f"{target}/{name}", script, mode=0o755)
    return f"{target}/solve.sh"


def _cleaned_scripts(folder: Path, is_left_alone: Callable[[Path], bool]) -> dict[str, bytes]:
    """The cleaned text of the solution's scripts that must be written again, by their paths in `folder`.

    Those are solve.sh, which may lack its execute bit, and each other one that an editor on Windows saved.
    """
    scripts = {"solve.sh": clean_script((folder / "solve.sh").read_bytes())}
    for path in folder.rglob("*.sh"):
        if path.is_file() and not path.is_symlink() and not is_left_alone(path):
            saved = path.read_bytes()
            clean = clean_script(saved)
            if clean != saved:
                scripts[path.relative_to(folder).as_posix()] = clean
    return scripts
