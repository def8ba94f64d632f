"""How each stage of a task is to be graded, and in what."""

from dataclasses import replace

from pytest_benchflow.core.errors import TaskError
from pytest_benchflow.rewards.hardening.hints import TaskHints
from pytest_benchflow.rewards.verifier.reward_file import RewardRules
from pytest_benchflow.rewards.verifier.sandbox import VerifierPlan
from pytest_benchflow.rewards.verifier.script import OUTPUT_NAME, VerifierFiles, VerifierLaunch
from pytest_benchflow.rollout.environment import Blueprint, resolve_env
from pytest_benchflow.rollout.scope import Scope
from pytest_benchflow.tasks.model import HARDENING_FEATURES, ResolvedStep, Task


def assign(scope: Scope, suites: list[VerifierFiles], *, scripted: bool) -> list[VerifierPlan]:
    """`scripted` is a task that test.sh alone grades."""
    task, config = scope.task, scope.config
    scripts = "\n".join(
        data.decode("utf-8", "replace") for suite in suites for data in suite.scripts.values()
    )
    assignments, instruction = [], ""
    for suite in suites:
        stage, verifier = suite.step, suite.step.verifier
        instruction += f"{stage.instruction}\n"
        built_in = verifier.environment_mode == "separate" and _own_image(task, stage) is not None
        if scripted and not built_in and "test.sh" not in suite.scripts:
            step = f" for the step {stage.name}" if stage.name else ""
            raise TaskError(f"{task.manifest}: the task has no verifier{step}. Add tests/test.sh.")
        off = {name for name, on in verifier.hardening.items() if not on}
        if off and config.hardening:
            scope.journal.note(f"The task turns these defences off: {', '.join(sorted(off))}.")
        if task.compose_file and b"VERIFIER_LOGS_PATH" in task.compose_file.read_bytes():
            # A sidecar writes where the reward goes, which a private folder would hide.
            off.add("private_folders")
        launch = VerifierLaunch(
            verifier.user,
            resolve_env(scope, verifier.env, "verifier.env"),
            config.scaled("verifier", verifier.timeout_sec),
            logs_inside=OUTPUT_NAME in TaskHints("", scripts).commands,
        )
        rules = RewardRules(scope.journal.note, verifier.reward_range, task.aggregate_policy)
        features = frozenset(HARDENING_FEATURES) - off if config.hardening else None
        hints = TaskHints(instruction, scripts, suite.nested_pytest, suite.imports)
        assignments.append(VerifierPlan(suite, hints, launch, rules, features, built_in))
    return assignments


def separate_blueprint(task: Task, stage: ResolvedStep) -> Blueprint | None:
    """None for a verifier that shares the agent's sandbox."""
    verifier = stage.verifier
    if verifier.environment_mode != "separate":
        return None
    blueprint = _own_image(task, stage)
    if blueprint is None:
        settings = (verifier.environment or task.environment).model_copy(
            update={"docker_image": task.environment.docker_image}
        )
        blueprint = replace(Blueprint.of(task), settings=settings, networks=())
    if verifier.network and verifier.network != blueprint.settings.network:
        blueprint = replace(blueprint, networks=(verifier.network,))
    return blueprint


def _own_image(task: Task, stage: ResolvedStep) -> Blueprint | None:
    """The verifier's own image, which holds the tests, where it has one."""
    settings = stage.verifier.environment or task.environment.model_copy(
        update={"docker_image": None, "healthcheck": None, "setup_commands": []}
    )
    for folder in reversed(stage.tests_dirs):
        dockerfile, compose = (
            folder / name if (folder / name).is_file() else None
            for name in ("Dockerfile", "docker-compose.yaml")
        )
        if dockerfile or compose:
            return Blueprint(settings, folder, dockerfile, compose)
    return Blueprint(settings, None, None, None) if settings.docker_image else None
