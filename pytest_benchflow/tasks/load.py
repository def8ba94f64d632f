"""Loading a task from its folder. Nothing of the task's is ever run or imported."""

import os
from pathlib import Path
from typing import Any

from pytest_benchflow.core.errors import TaskError
from pytest_benchflow.core.files import read_text
from pytest_benchflow.tasks.detect import MANIFESTS, find_manifest
from pytest_benchflow.tasks.document import Document, drop_canary, parse_markdown, read_toml, trim
from pytest_benchflow.tasks.findings import Report, TaskProblem
from pytest_benchflow.tasks.folder import Folder
from pytest_benchflow.tasks.model import Strategy, Task
from pytest_benchflow.tasks.review import kept_services, review, warn_unknown
from pytest_benchflow.tasks.settings import Judge, TaskSettings
from pytest_benchflow.tasks.spelling import dig, respell
from pytest_benchflow.tasks.steps import find_part, resolve_steps

CAST_KEYS = ("agents", "scenes", "user", "benchflow")
_SHARED_KEYS = frozenset(TaskSettings.model_fields)


def load_task(path: str | os.PathLike[str]) -> Task:
    """The task in this folder, or of this manifest. Raises `TaskError`."""
    return inspect_task(path, thorough=False)[0]


def inspect_task(path: str | os.PathLike[str], *, thorough: bool = True) -> tuple[Task, Document]:
    """The task, and its manifest as read, with the settings respelled and the findings in its report."""
    manifest = locate_manifest(path)
    folder = Folder(manifest.parent)
    document = read_document(manifest, folder)
    report = document.report
    report.thorough = thorough
    document.settings = respell(document)
    task = report.validate(Task, _fields(document, folder))
    if not task.instruction and not task.steps:
        where = manifest.with_name("instruction.md") if document.layout == "toml" else manifest
        state = "is missing" if document.instruction is None else "holds no instruction"
        raise TaskError(f"{where}: {state}. Write there what the agent should do.")
    review(task, report)
    _add_folders(task, document, folder)
    if (services := kept_services(task, report)) is not None:
        task.keep_services = services
    if report.findings:
        task.warnings = [str(finding) for finding in report.findings if finding.level == "warning"]
        task.unsupported = [_brief(each, task) for each in report.findings if each.level == "unsupported"]
    return task, document


def locate_manifest(path: str | os.PathLike[str]) -> Path:
    given = Path(os.path.abspath(path))  # noqa: PTH100 - unlike `resolve`, this keeps the name of a linked folder
    try:
        if given.name in MANIFESTS and given.is_file():
            return given
        manifest = find_manifest(given) or next(
            (given / name for name in MANIFESTS if (given / name).exists()), None
        )
        cause = (
            "holds no task.toml or task.md"
            if manifest or given.is_dir()
            else "is not a task's folder or manifest"
        )
    except (OSError, ValueError) as error:
        manifest, cause = None, f"cannot be read ({getattr(error, 'strerror', error)})"
    if manifest is None:
        raise TaskError(
            f"{given}: {cause}. Give the path of a task, or make one with `pytest-benchflow init`."
        )
    return manifest


def read_document(manifest: Path, folder: Folder) -> Document:
    folder.file(manifest.name)  # Refuses a link out of the task.
    if manifest.name == "task.toml":
        document = read_toml(manifest)
        document.instruction = folder.text("instruction.md")
    elif (text := read_text(manifest, TaskError)).startswith("---"):
        document = parse_markdown(text, manifest)
    else:
        from pytest_benchflow.tasks.fenced import parse_fenced

        document = parse_fenced(text, manifest)
    # Beside a task.toml that declares no cast, `prompts/` is just a folder.
    has_cast = document.layout != "toml" or any(key in document.settings for key in CAST_KEYS)
    if has_cast and (prompts := folder.folder("prompts")):
        for name in sorted(prompts.entries):
            heading = name.removesuffix(".md").replace(".", ":", 1)
            if name.endswith(".md") and (
                heading == "user-persona" or heading.startswith(("role:", "scene:"))
            ):
                document.sections[heading] = trim(prompts.text(name) or "")
    return document


def _fields(document: Document, folder: Folder) -> dict[str, Any]:
    settings, report = document.settings, document.report
    fields = {key: value for key, value in settings.items() if key in _SHARED_KEYS}
    cast = {key: settings[key] for key in CAST_KEYS if key in settings}
    for key in settings:
        if key not in fields and key not in cast:
            warn_unknown((key,), [*_SHARED_KEYS, *CAST_KEYS, "sandbox", "oracle"], report)
    if cast or document.sections:
        from pytest_benchflow.tasks.roles import RoleSettings, cast_fields

        fields |= cast_fields(report.validate(RoleSettings, cast), document.sections, folder, report)
        fields["benchflow"] = cast.get("benchflow", {})
    name = dig(settings, "task", "name")
    return fields | {
        "path": folder.path,
        "manifest": report.path,
        "name": str(name) if name and isinstance(name, str | int | float) else folder.path.name,
        "instruction": drop_canary(document.instruction or ""),
    }


def _add_folders(task: Task, document: Document, folder: Folder) -> None:
    report = document.report
    context = folder.folder("environment")
    if document.layout == "fenced" or context is None:
        context = folder.folder("sandbox") or context
    if context:
        task.context_dir = context.path
        task.dockerfile = context.file("Dockerfile")
        task.compose_file = context.file("docker-compose.yaml")
    tests = find_part("verifier", folder, document, dig(task.benchflow, "verifier", "path"))
    solution = find_part("solution", folder, document, dig(task.benchflow, "oracle", "path"))
    task.stages = resolve_steps(task, document, folder, tests, solution)
    if strategy := _strategy(task, folder, tests, report):
        task.strategy = strategy
    if document.layout == "fenced" and tests and (rubric := tests.file("rubric.json")):
        report.add_file(
            "unsupported",
            rubric,
            "scoring by a rubric of this kind is not supported. Have test.sh write the reward.",
        )
    homes = [folder, *filter(None, (folder.folder(f"steps/{step.name}") for step in task.steps))]
    for seed in filter(None, (home.file("trajectory.json") for home in homes)):
        report.add_file(
            "unsupported",
            seed,
            "an agent cannot start from a recorded conversation. Remove the file to start afresh.",
        )


def _strategy(task: Task, folder: Folder, tests: Folder | None, report: Report) -> Strategy | None:
    spec = tests and tests.file("verifier.md")
    if not spec and task.verifier.type == "test-script":
        kind = dig(task.benchflow, "verifier", "implementation", "type")
        if kind not in (None, "test-script", "script", "deterministic"):
            report.add(
                "unsupported",
                ("benchflow", "verifier", "implementation"),
                f"{kind} needs a strategy. Declare it in verifier.md.",
            )
        return None
    from pytest_benchflow.tasks.strategy import judge_strategy, read_strategy

    if spec and tests:
        return read_strategy(spec, tests, report)
    return judge_strategy(task.verifier.judge or Judge(), folder, tests, report)


def _brief(finding: TaskProblem, task: Task) -> str:
    return str(finding).removeprefix(f"{task.path}{os.sep}")
