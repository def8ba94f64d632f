"""Resolving a task's steps: each step's own settings and folders, merged with the task's."""

from pathlib import Path
from typing import Any

from pytest_benchflow.tasks.document import ManifestDocument, drop_canary
from pytest_benchflow.tasks.folder import TaskFolder
from pytest_benchflow.tasks.model import ResolvedStep, Task
from pytest_benchflow.tasks.problems import Level
from pytest_benchflow.tasks.settings import AgentSettings, StepSettings, VerifierSettings

#: The two names of the verifier's folder and of the solution's: the one usual with task.toml, then the one
#: usual with task.md. Both layouts accept both names.
FOLDER_NAMES = {"verifier": ("tests", "verifier"), "solution": ("solution", "oracle")}
PRE_ARTIFACTS = "pre_artifacts.sh"


def folder_names(part: str, *, toml_first: bool) -> tuple[str, str]:
    """The two names of the `verifier`'s or the `solution`'s folder, in the order to try them."""
    toml_name, md_name = FOLDER_NAMES[part]
    return (toml_name, md_name) if toml_first else (md_name, toml_name)


def find_part(
    part: str, folder: TaskFolder, document: ManifestDocument, path: str | None = None
) -> TaskFolder | None:
    """The folder of the `verifier` or the `solution`: at `path`, else under one of its two names."""
    report = document.report
    if path and path.rstrip("/") not in FOLDER_NAMES[part]:
        if (found := folder.folder(path)) is None:
            raise report.error((part,), f"the task has no folder {path!r}. Add it, or correct the path.")
        return found
    names = folder_names(part, toml_first=document.layout == "toml")
    first, second = folder.folder(names[0]), folder.folder(names[1])
    if first and second:
        from pytest_benchflow.tasks.digest import tree_digest

        if tree_digest(first.path) != tree_digest(second.path):
            level: Level = "warning" if document.layout == "toml" else "unsupported"
            report.add_file(
                level, second.path, f"differs from {names[0]}/, which it stands for. Keep one of the two."
            )
    return first or second


def resolve_steps(
    task: Task,
    document: ManifestDocument,
    folder: TaskFolder,
    tests: TaskFolder | None,
    solution: TaskFolder | None,
) -> list[ResolvedStep]:
    """The steps that a rollout runs. `tests` and `solution` are the folders of the task as a whole."""
    tests_target = _sandbox_path("verifier", tests, document)
    solution_target = _sandbox_path("solution", solution, document)
    pre_artifacts = folder.file(PRE_ARTIFACTS)
    if not task.steps:
        only_step = ResolvedStep(
            name=None,
            instruction=task.instruction,
            agent=task.agent,
            verifier=task.verifier,
            tests_dirs=(tests.path,) if tests else (),
            tests_target=tests_target,
            solution_dir=_solution_dir(solution),
            solution_target=solution_target,
            artifacts=tuple(task.artifacts),
            pre_artifacts=pre_artifacts,
        )
        return [only_step]
    resolved = []
    steps_folder = folder.folder("steps")
    for index, step in enumerate(task.steps):
        step_folder = steps_folder.folder(step.name) if steps_folder else None
        instruction = drop_canary(step_folder.text("instruction.md") or "") if step_folder else ""
        if not instruction:
            document.report.add(
                "unsupported",
                ("steps", index),
                f"has no instruction. Write steps/{step.name}/instruction.md.",
            )
        workdir = step_tests = step_solution = None
        if step_folder:
            workdir = step_folder.folder("workdir")
            step_tests = find_part("verifier", step_folder, document)
            step_solution = find_part("solution", step_folder, document)
        resolved.append(
            ResolvedStep(
                name=step.name,
                instruction=instruction,
                agent=_merge_agent(task.agent, step),
                verifier=_merge_verifier(task.verifier, step),
                tests_dirs=tuple(each.path for each in (tests, step_tests) if each),
                tests_target=tests_target,
                solution_dir=_solution_dir(step_solution or solution),
                solution_target=solution_target,
                artifacts=(*task.artifacts, *step.artifacts),
                healthcheck=step.healthcheck,
                min_reward=step.min_reward,
                workdir_dir=workdir.path if workdir else None,
                pre_artifacts=pre_artifacts,
            )
        )
    return resolved


def _solution_dir(solution: TaskFolder | None) -> Path | None:
    """The folder's path, provided that it holds a `solve.sh`."""
    return solution.path if solution and solution.file("solve.sh") else None


def _sandbox_path(part: str, folder: TaskFolder | None, document: ManifestDocument) -> str:
    """Where the `verifier`'s or the `solution`'s folder goes in the sandbox."""
    toml_name, md_name = FOLDER_NAMES[part]
    uses_toml_name = folder.path.name == toml_name if folder else document.layout == "toml"
    return document.mounts.get(part) or f"/{toml_name if uses_toml_name else md_name}"


def _overrides(settings: AgentSettings | VerifierSettings) -> dict[str, Any]:
    """The keys that a step sets itself. Its `network_mode` also replaces the task's allowed hosts."""
    given = {name: getattr(settings, name) for name in settings.model_fields_set}
    return {"allowed_hosts": [], **given} if "network_mode" in given else given


def _merge_agent(task_agent: AgentSettings, step: StepSettings) -> AgentSettings:
    return task_agent.model_copy(update=_overrides(step.agent))


def _merge_verifier(task_verifier: VerifierSettings, step: StepSettings) -> VerifierSettings:
    step_verifier = step.verifier
    update = _overrides(step_verifier) | {
        # As in Harbor, a step without a time limit gets the default one, and not the task's.
        "timeout_sec": step_verifier.timeout_sec,
        "env": task_verifier.env | step_verifier.env,
        "hardening": task_verifier.hardening | step_verifier.hardening,
        "protect": task_verifier.protect + step_verifier.protect,
        "collect": task_verifier.collect + step_verifier.collect,
    }
    if update.get("environment_mode") == "shared":
        update["environment"] = None
    return task_verifier.model_copy(update=update)
