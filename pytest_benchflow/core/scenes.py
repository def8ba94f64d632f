"""Scenes, roles and turns, which say what agents a rollout prompts, with what, and in which order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pytest_benchflow.core.agent_object import AgentSpec, as_agent_spec


@dataclass(frozen=True)
class Role:
    """A named agent in a scene, with its model and settings.

    Roles share the sandbox's files, but never a conversation.
    """

    name: str
    #: An agent's name, or its class, object or function.
    agent: AgentSpec
    model: str | None = None
    reasoning_effort: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    timeout_sec: float | None = None
    idle_timeout_sec: float | None = None
    skills_dir: str | Path | None = None
    #: Labels that are recorded in the result, and have no other effect.
    capabilities: Sequence[str] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "agent", as_agent_spec(self.agent))


@dataclass(frozen=True)
class Turn:
    """One prompt to one role in a scene. Without a prompt, the role gets the task's instruction."""

    role: str
    prompt: str | None = None


@dataclass(frozen=True)
class Scene:
    """A part of a rollout in which some roles are prompted, turn by turn.

    With no turns, each role gets one. Scenes with the same `parallel_group` run at the same time.
    """

    name: str = "default"
    roles: Sequence[Role] = ()
    turns: Sequence[Turn] = ()
    skills_dir: str | Path | None = None
    parallel_group: str | None = None

    @classmethod
    def single(
        cls,
        *,
        agent: AgentSpec,
        model: str | None = None,
        reasoning_effort: str | None = None,
        prompts: Sequence[str | None] | None = None,
        role_name: str = "agent",
        skills_dir: str | Path | None = None,
    ) -> "Scene":
        """Return a scene in which one agent gets each of `prompts`, in one conversation."""
        prompts = [prompts] if isinstance(prompts, str) else prompts
        turns = [Turn(role_name, prompt) for prompt in prompts or [None]]
        return cls(
            roles=[Role(role_name, agent, model, reasoning_effort)], turns=turns, skills_dir=skills_dir
        )
