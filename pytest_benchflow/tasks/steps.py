"""A task's steps, with every fallback applied."""

from typing import Any

from pytest_benchflow.tasks.document import Document, drop_canary
from pytest_benchflow.tasks.findings import Level
from pytest_benchflow.tasks.folder import Folder
from pytest_benchflow.tasks.model import ResolvedStep, Task
from pytest_benchflow.tasks.settings import AgentSettings, StepSettings, VerifierSettings

#: Each part's name in the split layout, then in task.md's. Either layout may use either.
FOLDER_NAMES = {"verifier": ("tests", "verifier"), "solution": ("solution", "oracle")}


def find_part(part: str, folder: Folder, document: Document, path: str | None = None) -> Folder | None:
    """The folder of the `verifier` or the `solution`: at `path`, else under one of its two names."""
    report = document.report
    if path and path.rstrip("/") not in FOLDER_NAMES[part]:
        if (found := folder.folder(path)) is None:
            raise report.error((part,), f"the task has no folder {path!r}. Add it, or correct the path.")
        return found
    names = FOLDER_NAMES[part][:: 1 if document.layout == "toml" else -1]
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
    task: Task, document: Document, folder: Folder, tests: Folder | None, solution: Folder | None
) -> list[ResolvedStep]:
    tests_target = _target("verifier", tests, document)
    solution_target = _target("solution", solution, document)

    def stage(tests_dirs: list[Folder | None], oracle: Folder | None, **own: Any) -> ResolvedStep:
        return ResolvedStep(
            tests_dirs=tuple(each.path for each in tests_dirs if each),
            tests_target=tests_target,
            solution_dir=oracle.path if oracle and oracle.file("solve.sh") else None,
            solution_target=solution_target,
            **own,
        )

    if not task.steps:
        own = {"instruction": task.instruction, "agent": task.agent, "verifier": task.verifier}
        return [stage([tests], solution, name=None, artifacts=tuple(task.artifacts), **own)]
    stages = []
    steps = folder.folder("steps")
    for index, step in enumerate(task.steps):
        home = steps.folder(step.name) if steps else None
        instruction = drop_canary((home and home.text("instruction.md")) or "")
        if not instruction:
            document.report.add(
                "unsupported",
                ("steps", index),
                f"has no instruction. Write steps/{step.name}/instruction.md.",
            )
        workdir = home and home.folder("workdir")
        stages.append(
            stage(
                [tests, home and find_part("verifier", home, document)],
                (home and find_part("solution", home, document)) or solution,
                name=step.name,
                instruction=instruction,
                agent=_agent(task.agent, step),
                verifier=_verifier(task.verifier, step),
                artifacts=(*task.artifacts, *step.artifacts),
                healthcheck=step.healthcheck,
                min_reward=step.min_reward,
                workdir_dir=workdir.path if workdir else None,
            )
        )
    return stages


def _target(part: str, folder: Folder | None, document: Document) -> str:
    split, native = FOLDER_NAMES[part]
    uses_split = folder.path.name == split if folder else document.layout == "toml"
    return document.mounts.get(part) or f"/{split if uses_split else native}"


def _given(settings: AgentSettings | VerifierSettings) -> dict[str, Any]:
    """A step's own keys. A network policy is replaced whole, hosts and all."""
    given = {name: getattr(settings, name) for name in settings.model_fields_set}
    return {"allowed_hosts": [], **given} if "network_mode" in given else given


def _agent(task: AgentSettings, step: StepSettings) -> AgentSettings:
    return task.model_copy(update=_given(step.agent))


def _verifier(task: VerifierSettings, step: StepSettings) -> VerifierSettings:
    own = step.verifier
    update = _given(own) | {
        # As in Harbor, a step without a time limit gets the default one, and not the task's.
        "timeout_sec": own.timeout_sec,
        "env": task.env | own.env,
        "hardening": task.hardening | own.hardening,
        "protect": task.protect + own.protect,
        "collect": task.collect + own.collect,
    }
    if update.get("environment_mode") == "shared":
        update["environment"] = None
    return task.model_copy(update=update)
