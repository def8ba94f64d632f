"""Making a task's images and its agents' bundles ahead of a job. It needs no model and no key."""

from collections.abc import Sequence

from pytest_benchflow.agents.protocol import AgentSetup
from pytest_benchflow.agents.registry import find_agent
from pytest_benchflow.core.config import RolloutConfig
from pytest_benchflow.core.scenes import Role
from pytest_benchflow.rollout import phases
from pytest_benchflow.rollout.attempt import Attempt
from pytest_benchflow.rollout.environment import EnvironmentSpec, check_features
from pytest_benchflow.rollout.grading import build_verifier_images


async def prebuild(config: RolloutConfig, agent_names: Sequence[str]) -> str:
    """Build what a rollout with this config would, and return the name of the task's image.

    The agents that the task pins are installed as well as those that are named.
    """
    attempt = Attempt(config)
    try:
        context = await attempt.open_context()
        check_features(context, EnvironmentSpec.of(context.task))
        built = await phases.build(context)
        await build_verifier_images(context)
        roles = [*(Role("agent", name) for name in agent_names), *context.task.roles.values()]
        agents = [
            (find_agent(role.agent), AgentSetup(context.task, config, role, context.journal))
            for role in roles
        ]
        await phases.install_agents(context, agents, built.image)
        return built.image.ref
    finally:
        await attempt.clean_up()
