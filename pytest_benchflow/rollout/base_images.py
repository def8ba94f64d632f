"""What a rollout's images would be made from, found without starting, building or pulling anything."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from pytest_benchflow.agents.skills import SKILL_FILE
from pytest_benchflow.core.backend import KnowsBaseImages, SandboxProvider
from pytest_benchflow.core.config import RolloutConfig
from pytest_benchflow.core.errors import BenchError
from pytest_benchflow.rollout.environment import EnvironmentSpec, image_spec
from pytest_benchflow.rollout.skills import hides_task_skills
from pytest_benchflow.rollout.verifier_plan import separate_environment
from pytest_benchflow.tasks.model import Task


async def known_base_images(
    task: Task, config: RolloutConfig, provider: SandboxProvider
) -> Mapping[str, str]:
    """The `Image.bases` that the agent's image would have, less those that are not known yet."""
    environment = EnvironmentSpec.of(task)
    if hides_task_skills(config) and await asyncio.to_thread(_has_skills, environment):
        environment = replace(environment, must_build=True)
    return await _known_bases(task, config, provider, environment)


async def known_verifier_base_images(
    task: Task, config: RolloutConfig, provider: SandboxProvider
) -> Mapping[str, str]:
    """The same for the images of the task's separate verifiers, over all of its steps."""
    known: dict[str, str] = {}
    for step in task.resolved_steps:
        if environment := separate_environment(task, step):
            known |= await _known_bases(task, config, provider, environment)
    return known


def _has_skills(environment: EnvironmentSpec) -> bool:
    folder = environment.context_dir
    return folder is not None and any(file.parent != folder for file in folder.rglob(SKILL_FILE))


async def _known_bases(
    task: Task, config: RolloutConfig, provider: SandboxProvider, environment: EnvironmentSpec
) -> Mapping[str, str]:
    # A broken task or a missing engine is reported by the rollout that needs it.
    with suppress(BenchError):
        if isinstance(provider, KnowsBaseImages):
            return await provider.base_images(image_spec(task, config, provider, environment))
    return {}
