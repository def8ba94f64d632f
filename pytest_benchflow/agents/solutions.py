"""The control that runs one of a task's stored solutions, `--agent solution:NAME`."""

from contextlib import suppress
from pathlib import Path

from pytest_benchflow.agents.controls import Nop, solution_env, upload_solution
from pytest_benchflow.agents.protocol import AgentContext, AgentPlan, AgentSetup, Conversation
from pytest_benchflow.agents.script import ScriptConversation
from pytest_benchflow.core import layout
from pytest_benchflow.core.errors import AgentError, ConfigError, SandboxError, TaskError
from pytest_benchflow.core.journal import tail_of
from pytest_benchflow.tasks.digest import tree_digest
from pytest_benchflow.tasks.solutions import (
    FILES_DIR,
    REWARD_FILE,
    SCRIPT,
    SOLUTIONS_DIR,
    STEPS_DIR,
    StoredSolution,
)

SOLUTION_PREFIX = "solution:"
_QUOTED_LINES = 3


class StoredSolutionAgent(Nop):
    """The agent that runs a stored solution. Its work is graded as any agent's, and not as the oracle's.

    The outcome that it should have depends on the task, so `expected` says nothing here.
    """

    def __init__(self, solution: str) -> None:
        if not solution or solution.startswith(".") or "/" in solution or not solution.isprintable():
            raise ConfigError(
                f"A stored solution cannot be called {solution!r}. Give the name of a folder in the task's "
                f"{SOLUTIONS_DIR}/, with no slash or leading dot."
            )
        self.solution = solution
        self.name = f"solution-{solution}"

    def preflight(self, setup: AgentSetup) -> AgentPlan:
        StoredSolution.read(setup.task.path, self.solution).script_folders(setup.task)
        solution_env(setup)  # Raises now for a template that cannot be filled.
        return AgentPlan(solution_version(setup.task.path, self.solution))

    async def start(self, setup: AgentSetup, seat: AgentContext) -> Conversation:
        task = setup.task
        stored = StoredSolution.read(task.path, self.solution)
        source = stored.script_folders(task)[seat.step.name]
        withheld = [stored.folder / REWARD_FILE]
        if task.steps and source == stored.folder:
            withheld.append(source / STEPS_DIR)
        script = await upload_solution(
            seat,
            source,
            ignore=lambda path: path in withheld or task.ignores(path),
            verbatim=source / FILES_DIR,
        )
        label = str(source / SCRIPT)
        return _StoredSolutionConversation(setup, seat, label, f"{script} 2>&1", solution_env(setup))


class _StoredSolutionConversation(ScriptConversation):
    """A conversation that runs the script once, and on closing takes its folder out of the sandbox."""

    _ran = False

    async def prompt(self, text: str) -> str:
        if self._ran:
            return ""
        self._ran = True
        try:
            return await super().prompt("")
        except AgentError:
            # A wrong solution that never did its work would get its 0, and test nothing.
            output = tail_of(self._setup.journal.folder / layout.AGENT_LOG, _QUOTED_LINES)
            raise TaskError(
                f"{self._label}: exited with code {self.exit_code}, so its reward would prove nothing. "
                f"Mend it, or end it with `exit 0` if that is meant.\n{output}".rstrip()
            ) from None

    async def close(self) -> None:
        await super().close()
        with suppress(SandboxError):  # Grading finds out if the sandbox is lost, and whose doing that is.
            await self._context.sandbox.remove(self._context.step.solution_target)


def solution_in(agent: str) -> str | None:
    """The NAME of `solution:NAME`, or None for any other value of `--agent`."""
    return agent.removeprefix(SOLUTION_PREFIX) if agent.startswith(SOLUTION_PREFIX) else None


def solution_version(task_path: Path, name: str) -> str:
    """A short digest of a stored solution's folder, which the task's own digest leaves out."""
    return tree_digest(task_path / SOLUTIONS_DIR / name)[: len("sha256:") + 12]
