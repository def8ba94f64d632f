"""What a reward function can reach while a rollout is being graded."""

from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from pytest_benchflow.core import layout
from pytest_benchflow.core.config import RolloutConfig
from pytest_benchflow.core.journal import Journal
from pytest_benchflow.models.proxy.model_proxy import ModelProxy
from pytest_benchflow.sandbox.live import LiveSandbox
from pytest_benchflow.tasks.model import ResolvedStep, Task


class RunScript(Protocol):
    """A function that runs the task's verifier in the sandbox."""

    async def __call__(self, command: str | None = None, cwd: str | None = None) -> dict[str, float]:
        """The rewards from a hardened run of `test.sh`, or of `command`."""


@dataclass(frozen=True)
class ScoringContext:
    """The parts of a running rollout that a scorer needs in order to grade one step."""

    sandbox: LiveSandbox
    task: Task
    step: ResolvedStep
    config: RolloutConfig
    journal: Journal
    proxy: ModelProxy
    run_script: RunScript


#: The rollout being graded, for reward functions, which are passed only a folder. None where one is called
#: on a stored folder.
CURRENT_SCORING: ContextVar[ScoringContext | None] = ContextVar("scoring", default=None)


def workspace_in(rollout_dir: Path) -> Path:
    """The agent's files: a rollout's `workspace/`, or the folder itself where it is not a rollout's."""
    workspace = rollout_dir / layout.WORKSPACE_DIR
    return workspace if workspace.is_dir() or (rollout_dir / layout.CONFIG).is_file() else rollout_dir
