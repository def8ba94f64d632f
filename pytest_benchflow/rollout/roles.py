"""Deciding which agents play which roles, before anything is spent."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from pytest_benchflow.agents.protocol import Agent, AgentPlan, AgentSetup
from pytest_benchflow.agents.registry import find_agent, result_name
from pytest_benchflow.agents.solutions import StoredSolutionAgent
from pytest_benchflow.core.config import RolloutConfig, RunSettings
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.result import RoleRecord
from pytest_benchflow.core.scenes import Role, Scene, Turn
from pytest_benchflow.rollout.context import RolloutContext
from pytest_benchflow.tasks.model import ResolvedStep, Task

#: In place of an agent's name: the agents that the task or the config's scenes pin.
ROLES = "roles"


@dataclass(frozen=True)
class ResolvedRole:
    """A role with every default applied, and the agent that plays it, which has passed its preflight."""

    agent: Agent
    setup: AgentSetup
    plan: AgentPlan

    @property
    def role(self) -> Role:
        return self.setup.role

    @property
    def name(self) -> str:
        return self.role.name

    def record(self) -> RoleRecord:
        """The role as `result.json` lists it."""
        return RoleRecord(
            name=self.name,
            agent=result_name(self.role.agent, self.agent),
            agent_version=self.plan.version,
            model=self.role.model,
            effort=self.role.reasoning_effort,
            capabilities=list(self.role.capabilities or ()),
        )


@dataclass(frozen=True)
class ResolvedScene:
    """A scene whose turns are all listed, and the roles that have one of those turns, by name."""

    scene: Scene
    roles: dict[str, ResolvedRole]


@dataclass(frozen=True)
class AgentLabel:
    """How a result names who ran. Each field is the `RolloutResult`'s of the same name."""

    agent: str
    model: str | None = None
    control: bool = False
    expected: Literal["passed", "failed"] = "passed"


def agent_label(config: RolloutConfig) -> AgentLabel:
    """The one agent and model that play all of a rollout, or else `roles`."""
    players = {(role.agent, role.model or config.model) for scene in config.scenes for role in scene.roles}
    name, model = config.agent, config.model
    if len(players) == 1 and config.agent != ROLES:
        [(name, model)] = players
    if name == ROLES or len(players) > 1:
        return AgentLabel(ROLES, config.model)
    agent = find_agent(name)
    return AgentLabel(
        result_name(name, agent), None if agent.control else model, agent.control, agent.expected
    )


def require_agent(settings: RunSettings) -> None:
    """Refuse to let the oracle, which is the default, pass in the place of an agent that was not named."""
    choices = ("scenes", "variants", "agents", "controls", "audit", "mutants")
    if any(getattr(settings, name, None) for name in choices):
        return
    given = [name for name in ("models", "model", "prompts", "user") if getattr(settings, name, None)]
    if given and "agent" not in settings.model_fields_set:
        raise ConfigError(
            f"`{given[0]}` is set but no agent is, so the task's own solution would run. "
            'Name one, as in agent="claude".'
        )


def resolve_scenes(context: RolloutContext) -> list[ResolvedScene]:
    """Return the rollout's scenes, each with its agents. Raises for a role that could not be played."""
    scenes = _choose_scenes(context.task, context.config)
    resolved = []
    controls = set()
    for scene in scenes:
        turns, roles = _turns_and_roles(scene, scenes)
        resolved_roles = {name: _resolve_role(context, role) for name, role in roles.items()}
        controls |= {role.agent.name for role in resolved_roles.values() if role.agent.control}
        resolved.append(ResolvedScene(replace(scene, turns=turns), resolved_roles))
    if controls and not agent_label(context.config).control:
        context.journal.note(f"A control played a role: {', '.join(sorted(controls))}.")
    return resolved


def prompt_limit(context: RolloutContext, role: ResolvedRole, step: ResolvedStep) -> float | None:
    """The seconds that each of a role's prompts may take, or None for no limit."""
    runs_solve_sh = role.agent.name == "oracle" or isinstance(role.agent, StoredSolutionAgent)
    solution_limit = context.task.solution.timeout_sec if runs_solve_sh else None
    limit = (
        role.role.timeout_sec or context.config.agent_timeout_sec or solution_limit or step.agent.timeout_sec
    )
    return context.config.scaled("agent", limit) if limit else None


def _choose_scenes(task: Task, config: RolloutConfig) -> Sequence[Scene]:
    """The config's scenes, or the task's, or one scene of the config's agent."""
    if config.prompts and (config.scenes or config.agent == ROLES):
        raise ConfigError("Scenes have their own prompts, so `prompts` would be ignored. Put them in turns.")
    if config.scenes:
        return config.scenes
    pinned = task.scenes
    if task.roles and not pinned:
        pinned = [Scene(roles=list(task.roles.values()))]
    if config.agent == ROLES:
        if not pinned:
            raise ConfigError(
                f"{task.manifest}: pins no roles, so --agent roles has nothing to run. Name an agent."
            )
        return pinned
    if find_agent(config.agent).control:
        return [Scene.single(agent=config.agent)]
    if pinned:
        raise ConfigError(
            f"{task.manifest}: pins its own agents. Run it with --agent roles, or with a control."
        )
    return [Scene.single(agent=config.agent, prompts=config.prompts)]


def _turns_and_roles(scene: Scene, all_scenes: Sequence[Scene]) -> tuple[list[Turn], dict[str, Role]]:
    """A scene's turns, and the roles that they name: its own, or else those of another scene."""
    own = {role.name: role for role in scene.roles}
    if len(own) < len(scene.roles):
        raise ConfigError(f"The scene {scene.name!r} has two roles of one name. Rename one.")
    known = {role.name: role for other in all_scenes for role in other.roles} | own
    turns = list(scene.turns) or [Turn(role.name) for role in scene.roles]
    if not turns:
        raise ConfigError(f"The scene {scene.name!r} has no roles or turns. Give it one.")
    for turn in turns:
        if turn.role not in known:
            raise ConfigError(
                f"The scene {scene.name!r} names the role {turn.role!r}, which no scene defines. "
                f"Use one of: {', '.join(known)}."
            )
    return turns, {turn.role: known[turn.role] for turn in turns}


def _resolve_role(context: RolloutContext, role: Role) -> ResolvedRole:
    """Fill a role's gaps from the config, and run its agent's preflight."""
    config = context.config
    agent = find_agent(role.agent)
    for name in ("timeout_sec", "idle_timeout_sec"):
        seconds = getattr(role, name)
        if seconds is not None and not seconds > 0:
            raise ConfigError(
                f"The role {role.name!r} has a {name} that is not above 0. Correct or remove it."
            )
    role = replace(
        role,
        model=(role.model or config.model) if agent.uses_model else None,
        reasoning_effort=None if agent.control else role.reasoning_effort or config.effort,
        env={**config.agent_env, **role.env},
        idle_timeout_sec=None if agent.control else role.idle_timeout_sec or config.idle_timeout_sec,
    )
    context.journal.redactor.add_env(role.env)
    setup = AgentSetup(context.task, config, role, context.journal)
    pinned = bool(config.scenes) or config.agent == ROLES
    try:
        plan = agent.preflight(setup)
    except ConfigError as error:
        if pinned:
            raise ConfigError(f"The role {role.name!r}: {error}", kind=error.kind) from None
        raise
    if pinned and plan.endpoint and not role.model:
        raise ConfigError(f"The role {role.name!r} has no model. Give it one, or pass --model.")
    return ResolvedRole(agent, setup, plan)
