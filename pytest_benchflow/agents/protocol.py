"""The seam between a rollout and an agent."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol, runtime_checkable

if TYPE_CHECKING:
    from pytest_benchflow.core.backend import Image, Mount
    from pytest_benchflow.core.config import RolloutConfig
    from pytest_benchflow.core.journal import Journal
    from pytest_benchflow.core.scenes import Role
    from pytest_benchflow.models.providers.endpoints import Endpoint
    from pytest_benchflow.models.proxy.model_proxy import Route
    from pytest_benchflow.sandbox.live import LiveSandbox
    from pytest_benchflow.tasks.model import ResolvedStep, Task

#: Holds all that agents bring into a sandbox: their bundles, and a home for each role.
AGENT_ROOT = "/opt/benchflow-agents"
BUNDLE_ROOT = f"{AGENT_ROOT}/bundles"

#: Asks for the image's C library: "glibc", "musl" or "none". The first answer may cost a sandbox.
LibcProbe = Callable[[], Awaitable[str]]


@dataclass(frozen=True)
class AgentSetup:
    """What is known before a sandbox exists. The role holds the model, effort and env to use."""

    task: Task
    config: RolloutConfig
    role: Role
    journal: Journal


@dataclass(frozen=True)
class AgentPlan:
    """What preflight settled. With an `endpoint`, the agent's seat gets a route to it."""

    version: str | None = None
    endpoint: Endpoint | None = None


@dataclass(frozen=True)
class AgentContext:
    """Where an agent works. `user` is None for the image's user, and `skills` are folders with a SKILL.md."""

    sandbox: LiveSandbox
    #: The public name of `step`.
    stage: ResolvedStep
    user: str | None = None
    route: Route | None = None
    skills: Sequence[Path] = ()
    #: Folders of skills that are already in the sandbox.
    skill_roots: Sequence[str] = ()

    @property
    def step(self) -> ResolvedStep:
        """The step of the task that the agent is to work on."""
        return self.stage


#: An older name, which programs may import.
Seat = AgentContext


class Conversation(Protocol):
    """One role's running agent."""

    @property
    def exit_code(self) -> int | None:
        """None unless the agent's program ended by itself."""

    @property
    def last_activity(self) -> float:
        """The `time.monotonic()` of the agent's last sign of life."""

    async def prompt(self, text: str) -> str:
        """Run one turn, write its events to the journal, and return the final message.

        Raises `AgentError` for a crash, a refusal or the agent's own limit, and `AgentInstallError` when
        it never came up. When cancelled, it interrupts the agent and records what that still sends.
        """

    async def close(self) -> None:
        """End the agent and its foreground commands. What it left in the background stays up."""


@runtime_checkable
class Agent(Protocol):
    """A way to solve tasks. One object serves many rollouts at once, so it holds no rollout's state."""

    @property
    def name(self) -> str:
        """Short, for ids and results."""

    @property
    def control(self) -> bool:
        """True for one that tests the task, and enters no score."""

    @property
    def expected(self) -> Literal["passed", "failed"]: ...

    @property
    def uses_model(self) -> bool:
        """False for one that ignores `--model`."""

    def preflight(self, setup: AgentSetup) -> AgentPlan:
        """Refuse settings, tasks and missing credentials that would make the rollout worthless."""

    async def mounts(self, setup: AgentSetup, image: Image, libc: LibcProbe) -> Sequence[Mount]:
        """Install the agent on the host, and return the folders that its sandbox needs."""

    async def start(self, setup: AgentSetup, seat: AgentContext) -> Conversation: ...
