"""Deciding how and where each step of a task is graded, before anything is spent on the agent."""

import asyncio
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_benchflow.core.errors import TaskError
from pytest_benchflow.core.names import short_hash
from pytest_benchflow.rewards.downloads.loan import CacheAccess
from pytest_benchflow.rewards.hardening.hints import TaskHints
from pytest_benchflow.rewards.verifier.reward_file import RewardRules
from pytest_benchflow.rewards.verifier.script import OUTPUT_NAME, VerifierFiles, VerifierLaunch
from pytest_benchflow.rollout.context import RolloutContext
from pytest_benchflow.rollout.environment import EnvironmentSpec, check_environment, resolve_env
from pytest_benchflow.tasks.digest import task_digest
from pytest_benchflow.tasks.model import HARDENING_FEATURES, ResolvedStep, Task

if TYPE_CHECKING:
    from pytest_benchflow.rewards.rubrics.strategies import Scorer


@dataclass(frozen=True)
class VerifierPlan:
    """One step's verifier, checked and ready to run."""

    files: VerifierFiles
    hints: TaskHints
    launch: VerifierLaunch
    rules: RewardRules
    #: The defences that are on. None where hardening is off altogether.
    defences: frozenset[str] | None
    #: A judge, a rubric or a `verifier.md` strategy that gives the reward. None where `test.sh` alone does.
    scorer: "Scorer | None"
    #: What the verifier's own sandbox is made from. None where it shares the agent's.
    separate_environment: EnvironmentSpec | None
    #: Whether the verifier's own image holds the tests, so that they are not uploaded.
    tests_in_image: bool
    #: Its part of `--bench-verifier-cache`. None where that is off, or where a verifier has no network.
    cache: CacheAccess | None = None

    @property
    def step(self) -> ResolvedStep:
        return self.files.step

    @property
    def runs_beside_agent(self) -> bool:
        """Whether it runs in the agent's own container, and not in a sidecar or a sandbox of its own."""
        return self.separate_environment is None and self.step.verifier.service == "main"

    def uses(self, defence: str) -> bool:
        """Whether one of `HARDENING_FEATURES` is on."""
        return self.defences is not None and defence in self.defences


async def plan_verifiers(context: RolloutContext) -> list[VerifierPlan]:
    """Return a plan for each step of the task. Raises for a verifier that could not run."""
    task, config = context.task, context.config
    scorer = None
    if task.strategy or config.rubric is not None:
        from pytest_benchflow.rewards.rubrics.strategies import scorer_for

        scorer = scorer_for(task, config)
    all_files = await asyncio.to_thread(
        lambda: [VerifierFiles.read(task, step) for step in task.resolved_steps]
    )
    scripts = "\n".join(
        data.decode("utf-8", "replace") for files in all_files for data in files.scripts.values()
    )
    plans = []
    instructions = ""  # A step's verifier may check what an earlier step asked for.
    for files in all_files:
        instructions += f"{files.step.instruction}\n"
        python = b"\n".join(files.python.values()).decode("utf-8", "replace")
        hints = TaskHints(instructions, scripts, files.imports, python)
        plans.append(_plan_step(context, files, hints, scorer))
    for plan in plans:
        if scorer is None and not plan.tests_in_image:
            await asyncio.to_thread(plan.files.check_links)
    for plan in plans:
        if plan.separate_environment:
            check_environment(context, plan.separate_environment)
    # One step's verifier may rely on what an earlier one's left in a tool's own cache.
    if config.verifier_cache and all(map(_has_network, plans)):
        digest = await asyncio.to_thread(task_digest, task.path, config.context_root)
        keys = (short_hash(ascii((digest, plan.step.name, context.provider.name)), 32) for plan in plans)
        plans = [replace(plan, cache=CacheAccess(key)) for plan, key in zip(plans, keys, strict=True)]
    return plans


def separate_environment(task: Task, step: ResolvedStep) -> EnvironmentSpec | None:
    """What a step's separate verifier runs in, or None for a verifier that shares the agent's sandbox."""
    verifier = step.verifier
    if verifier.environment_mode != "separate":
        return None
    environment = _own_environment(task, step)
    if environment is None:
        settings = (verifier.environment or task.environment).model_copy(
            update={"docker_image": task.environment.docker_image}
        )
        environment = replace(EnvironmentSpec.of(task), settings=settings, networks=())
    if verifier.network and verifier.network != environment.settings.network:
        environment = replace(environment, networks=(verifier.network,))
    return environment


def _plan_step(
    context: RolloutContext, files: VerifierFiles, hints: TaskHints, scorer: "Scorer | None"
) -> VerifierPlan:
    task, step, verifier = context.task, files.step, files.step.verifier
    tests_in_image = verifier.environment_mode == "separate" and _own_environment(task, step) is not None
    if scorer is None and not tests_in_image and "test.sh" not in files.scripts:
        which = f" for the step {step.name}" if step.name else ""
        raise TaskError(f"{task.manifest}: the task has no verifier{which}. Add tests/test.sh.")
    defences = _defences(context, step)
    launch = VerifierLaunch(
        verifier.user,
        resolve_env(context, verifier.env, "verifier.env"),
        context.config.scaled("verifier", verifier.timeout_sec),
        logs_inside=OUTPUT_NAME in hints.commands,
    )
    rules = RewardRules(context.journal.note_grading, verifier.reward_range, task.aggregate_policy)
    return VerifierPlan(
        files, hints, launch, rules, defences, scorer, separate_environment(task, step), tests_in_image
    )


def _has_network(plan: VerifierPlan) -> bool:
    environment = plan.separate_environment
    default = environment.settings.network if environment else plan.files.task.environment.network
    return (plan.step.verifier.network or default).mode != "no-network"


def _defences(context: RolloutContext, step: ResolvedStep) -> frozenset[str] | None:
    """The defences that are on for a step, or None where the user turned hardening off."""
    if not context.config.hardening:
        return None
    off = {name for name, on in step.verifier.hardening.items() if not on}
    if off:
        context.journal.note(f"The task turns these defences off: {', '.join(sorted(off))}.")
    compose_file = context.task.compose_file
    if compose_file and b"VERIFIER_LOGS_PATH" in compose_file.read_bytes():
        # A sidecar writes where the reward goes, which a private folder would hide.
        off.add("private_folders")
    return frozenset(HARDENING_FEATURES) - off


def _own_environment(task: Task, step: ResolvedStep) -> EnvironmentSpec | None:
    """The verifier's own image, which holds the tests, or None where it has none."""
    settings = step.verifier.environment or task.environment.model_copy(
        update={"docker_image": None, "healthcheck": None, "setup_commands": []}
    )
    for folder in reversed(step.tests_dirs):
        dockerfile = _if_exists(folder / "Dockerfile")
        compose_file = _if_exists(folder / "docker-compose.yaml")
        if dockerfile or compose_file:
            return EnvironmentSpec(settings, folder, dockerfile, compose_file)
    return EnvironmentSpec(settings, None, None, None) if settings.docker_image else None


def _if_exists(file: Path) -> Path | None:
    return file if file.is_file() else None
