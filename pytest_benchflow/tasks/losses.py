"""What Harbor does not honour in an exported task. The export keeps all of it, and it still runs here."""

import re
from collections.abc import Iterator
from pathlib import Path

from pytest_benchflow.tasks.model import Task
from pytest_benchflow.tasks.review import has_package_name
from pytest_benchflow.tasks.settings import Environment, Table, VerifierSettings

_VERIFIER_KEYS = ("service", "reward_range", "pytest_plugins", "protect", "memory")
_MCP_KEYS = ("cwd", "env", "tools", "include_tags", "exclude_tags")


def harbor_losses(task: Task) -> list[str]:
    """A sentence for each difference that Harbor makes to this task."""
    ignored = [
        *_changed(task.agent, "agent", "prompt_prefix"),
        *_changed(task.solution, "solution", "timeout_sec"),
        *_environment(task.environment, "environment"),
        *_verifier(task.verifier, "verifier"),
        *(
            key
            for index, step in enumerate(task.steps)
            for key in _verifier(step.verifier, f"steps.{index}.verifier")
        ),
        *(
            f"benchflow.{key}"
            for key in task.benchflow
            if key not in ("compat", "verifier", "oracle", "document_version")
        ),
    ]
    return [*(f"{key}: Harbor ignores it." for key in ignored), *_behaviour(task), *_changes(task)]


def _behaviour(task: Task) -> Iterator[str]:
    if task.roles or task.role_prompts or task.scene_prompts:
        yield "agents, scenes: Harbor gives the instruction to one agent, once."
    if task.user:
        yield "user: Harbor runs no simulated user from a task."
    if task.strategy and task.strategy.command in ("./test.sh", "bash test.sh"):
        yield "verifier: Harbor starts test.sh in the working directory, and not in the verifier's folder."
    elif task.strategy:
        yield f"verifier: Harbor runs test.sh in place of the {task.strategy.type} strategy."
    if task.aggregate_policy:
        yield "verifier: Harbor does not aggregate named rewards."
    if task.keep_services is not None:
        yield "metadata.x-keep-services: Harbor leaves every process running."
    if missing := next(_missing(task), None):
        yield f"{missing}: is missing, so Harbor refuses the task."
    if task.environment.network_mode == "denylist":
        yield "environment.network_mode: Harbor refuses a task with a denylist."


def _missing(task: Task) -> Iterator[str]:
    for stage in task.resolved_steps:
        if not stage.instruction:
            yield f"steps/{stage.name}/instruction.md"
        if not (task.strategy or stage.test_script or stage.verifier.environment_mode == "separate"):
            yield "test.sh"


def _changes(task: Task) -> Iterator[str]:
    if task.task and not has_package_name(task):
        yield "task: Harbor refuses this name, so the table moves to benchflow.compat.extra."
    for script, (old, new) in moved_mounts(task).items():
        yield f"{old}: scripts name this path, and Harbor uses {new}. {script} links it, which needs root."


def moved_mounts(task: Task) -> dict[str, tuple[str, str]]:
    """By script: a mount that the task's files name and Harbor lacks, and Harbor's own."""
    first = task.resolved_steps[0]
    parts = (
        (
            "test.sh",
            first.tests_target,
            "/tests",
            [folder for stage in task.resolved_steps for folder in stage.tests_dirs],
        ),
        (
            "solve.sh",
            first.solution_target,
            "/solution",
            [stage.solution_dir for stage in task.resolved_steps if stage.solution_dir],
        ),
    )
    return {
        script: (old, new) for script, old, new, folders in parts if old != new and _mention(folders, old)
    }


def _mention(folders: list[Path], path: str) -> bool:
    pattern = re.compile(rb"(?<![\w.])" + path.encode() + rb"\b")
    files = (
        file for folder in folders for file in folder.rglob("*") if file.is_file() and not file.is_symlink()
    )
    return any(file.stat().st_size < 2**20 and pattern.search(file.read_bytes()) for file in files)


def _changed(table: Table, under: str, *names: str) -> Iterator[str]:
    fields = type(table).model_fields
    return (
        f"{under}.{name}"
        for name in names
        if getattr(table, name) != fields[name].get_default(call_default_factory=True)
    )


def _environment(environment: Environment, under: str) -> Iterator[str]:
    yield from _changed(environment, under, "setup_commands", "bugswarm_image_tag")
    for index, server in enumerate(environment.mcp_servers):
        yield from _changed(server, f"{under}.mcp_servers.{index}", *_MCP_KEYS)


def _verifier(verifier: VerifierSettings, under: str) -> Iterator[str]:
    yield from _changed(verifier, under, *_VERIFIER_KEYS)
    if verifier.environment:
        yield from _environment(verifier.environment, f"{under}.environment")
