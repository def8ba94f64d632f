"""Grading the work that a finished rollout saved: its changes, its whole workspace, or its artifacts."""

import asyncio
import posixpath
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from pytest_benchflow.core import layout
from pytest_benchflow.core.identity import input_changes
from pytest_benchflow.core.records import read_record
from pytest_benchflow.core.result import RolloutResult
from pytest_benchflow.rewards.verifier.script import VerifierFiles
from pytest_benchflow.rewards.workspace.changed_files import listed_name
from pytest_benchflow.rewards.workspace.saved import (
    MANIFEST,
    ArtifactManifest,
    SavedArtifact,
    SavedState,
    SavedWork,
    list_briefly,
)
from pytest_benchflow.rewards.workspace.work_archive import read_files, read_index
from pytest_benchflow.rewards.workspace.work_restore import restore_work
from pytest_benchflow.rollout.agent_work import AgentWork
from pytest_benchflow.rollout.artifacts import PUBLISHED, pack_saved_artifacts
from pytest_benchflow.rollout.experiments.sandboxes import start_untouched
from pytest_benchflow.rollout.grading import Grader
from pytest_benchflow.rollout.rebuilt_state import saved_work
from pytest_benchflow.rollout.regraded_result import UnfaithfulError
from pytest_benchflow.rollout.steps import StepContext
from pytest_benchflow.rollout.verifier_sandbox import SandboxState
from pytest_benchflow.sandbox.records import SandboxFileError
from pytest_benchflow.tasks.identity import task_identity
from pytest_benchflow.tasks.model import ResolvedStep, Task
from pytest_benchflow.tasks.settings import Artifact

_LOOKS_AT_PROCESSES = re.compile(
    rb"/proc\b|pid|psutil|\b(ps|pgrep|pstree|p?kill|killall|top|lsof|fuser|flock|fcntl|service|\w+ctl)\b",
    re.I,
)
_ASKS_FOR_ONE = re.compile(rb"\b(process(es)?|running|background|daemon|pid)\b", re.I)
_APT_INSTALL = re.compile(rb"\bapt(-get)?\b.*\binstall\b")
_APT_UPDATE = re.compile(rb"\bapt(-get)?\b.*\bupdate\b")


@dataclass(frozen=True)
class StoredWork:
    """The best of what a rollout saved of one step's work, with what that lacks for the present verifier."""

    form: Literal["changes", "workspace", "artifacts"]
    record: SavedState
    #: As a `SavedState`'s.
    missing: list[str]
    doubts: list[str]

    @property
    def is_complete(self) -> bool:
        """Whether grading it is as good as grading the sandbox that the agent left."""
        return not self.missing and not (self.form == "workspace" and self.doubts)


def find_stored_work(stored: RolloutResult, task: Task, step: ResolvedStep) -> StoredWork | None:
    """What a rollout saved of the last step that it reached, or None. Raises for a damaged record."""
    folder = stored.rollout_dir
    manifest = _artifacts_folder(folder, step) / MANIFEST
    has_artifacts = step.verifier.environment_mode == "separate" and manifest.is_file()
    work = saved_work(folder)
    has_workspace = (folder / layout.WORKSPACE).is_file() and (folder / layout.SAVED_STATE).is_file()
    whole = read_record(folder / layout.SAVED_STATE, SavedState) if has_workspace else None

    found = []
    if work and work.has_files and work.step == step.name:
        missing = work.missing + _needed_now(work, task, step)
        idle = [f"processes that only waited ({list_briefly(work.waiting)})"] if work.waiting else []
        found.append(StoredWork("changes", work, missing, work.doubts + ([] if missing else idle)))
    if has_artifacts:
        missing = _missing_artifacts(read_record(manifest, ArtifactManifest), step)
        if step.pre_artifacts and _script_has_changed(stored, task):
            missing.append(f"what the present {step.pre_artifacts.name} would make")
        found.append(StoredWork("artifacts", SavedState(), missing, []))
    if whole and whole.step == step.name and step.verifier.environment_mode != "separate":
        commands = ["what the collect commands did"] if step.verifier.collect or step.pre_artifacts else []
        found.append(StoredWork("workspace", whole, whole.missing, whole.doubts + commands))
    complete = [each for each in found if each.is_complete and each.form != "workspace"]
    return next(iter(complete + found), None)


def why_nothing_is_stored(stored: RolloutResult) -> str:
    """A sentence on a rollout for which `find_stored_work` finds nothing."""
    file = stored.rollout_dir / layout.WORK_RECORD
    missing = read_record(file, SavedWork).missing if file.is_file() else []
    return f"This was not saved: {'; '.join(missing)}." if missing else "Its work was not saved."


async def restore_stored_work(
    grader: Grader, work: StoredWork, stored: RolloutResult, scratch: Path
) -> tuple[AgentWork, StoredWork]:
    """Make the work ready for grading. Also returns `work`, with what restoring it showed to be lacking."""
    folder = _artifacts_folder(stored.rollout_dir, grader.step)
    if work.form == "artifacts":
        manifest = read_record(folder / MANIFEST, ArtifactManifest)
        manifest.artifacts = _still_listed(manifest, grader.step)
        packed = await asyncio.to_thread(pack_saved_artifacts, folder, manifest, scratch)
        return AgentWork(grader, scratch, artifacts=packed), work
    if isinstance(work.record, SavedWork):
        current, work = await _restore_changes(grader, work, work.record, stored, scratch)
        ready = AgentWork(grader, scratch, current)
    else:
        current = await start_untouched(grader)
        sandbox = current.sandbox
        await sandbox.unpack(stored.rollout_dir / layout.WORKSPACE, work.record.workspace or sandbox.workdir)
        if (folder / MANIFEST).is_file():
            manifest = read_record(folder / MANIFEST, ArtifactManifest)
            manifest.artifacts = [each for each in manifest.artifacts if each.source == PUBLISHED]
            for artifact in pack_saved_artifacts(folder, manifest, scratch):
                await artifact.unpack(sandbox)
        ready = AgentWork(grader, scratch, state=SandboxState(current.verifier_sandbox))
    if current.sandbox.spec.image.ref != stored.image:
        doubt = "the image that the agent had, which differs from the task's present one"
        work = replace(work, doubts=[*work.doubts, doubt])
    return ready, work


async def _restore_changes(
    grader: Grader, work: StoredWork, saved: SavedWork, stored: RolloutResult, scratch: Path
) -> tuple[StepContext, StoredWork]:
    """Start a sandbox as the agent found it, and make the agent's changes in it."""
    archive = stored.rollout_dir / layout.WORK
    index = await asyncio.to_thread(read_index, archive, saved)
    copies = await asyncio.to_thread(read_files, archive, saved, scratch)
    current = await start_untouched(grader)
    workspace = current.verifier_sandbox.workspace
    workspace.work_began_ns = saved.started_ns
    same_image = current.sandbox.spec.image.ref == stored.image
    try:
        differences = await restore_work(workspace, index, copies, same_image=same_image)
    except SandboxFileError as error:
        message = f"{archive}: does not fit the task's sandbox. {error} Run the rollout again."
        raise UnfaithfulError(message) from None
    finally:
        copies.file.unlink()

    def phrases(paths: set[str]) -> list[str]:
        names = listed_name(list_briefly(paths))
        return [f"how the agent found {names}, which a fresh sandbox now has otherwise"] if paths else []

    missing, doubts = phrases(differences.in_task), phrases(differences.in_system)
    return current, replace(work, missing=work.missing + missing, doubts=work.doubts + doubts)


def _needed_now(work: SavedWork, task: Task, step: ResolvedStep) -> list[str]:
    """A phrase for each thing that was left out on purpose, and that the present verifier may need."""
    missing = []
    kept_now = None if task.keep_services is None else sorted(each.port for each in task.keep_services)
    if work.kept_ports not in (None, kept_now):
        missing.append("the processes that the task had stopped then")
    if work.left_out or work.waiting:
        files = VerifierFiles.read(task, step)
        text = b"\n".join([*files.scripts.values(), *files.python.values()])
        asked = step.instruction.encode("utf-8", "replace")
        if work.waiting and (
            task.strategy or _LOOKS_AT_PROCESSES.search(text) or _ASKS_FOR_ONE.search(asked)
        ):
            missing.append(f"processes that the agent left running ({list_briefly(work.waiting)})")
        uses_old_lists = _APT_INSTALL.search(text) and not _APT_UPDATE.search(text)
        for folder in work.left_out:
            name = "/".join(folder.split("/")[-2:])
            if name.encode("utf-8", "replace") in text or (uses_old_lists and name == "apt/lists"):
                missing.append(f"the downloads in {folder}")
    return missing


def _missing_artifacts(manifest: ArtifactManifest, step: ResolvedStep) -> list[str]:
    """A phrase for each artifact that the step lists now, and that was not saved whole."""
    missing = []
    for wanted in step.artifacts:
        if not any(_is_copy_of(wanted, each) for each in manifest.artifacts):
            missing.append(f"the artifact {wanted.source}, which the task did not list then")
    ran = [(each.command, each.service) for each in manifest.commands]
    script = [(step.pre_artifacts.name, "main")] if step.pre_artifacts else []
    if sorted(ran) != sorted([*script, *((each.command, each.service) for each in step.verifier.collect)]):
        missing.append("what the present collect commands would make")
    for artifact in _still_listed(manifest, step):
        altered = artifact.redacted + artifact.left_out
        if artifact.status == "failed":
            altered.append(".")
        if altered:
            missing.append(f"all or part of {list_briefly(altered)} in the artifact {artifact.source}")
    return missing


def _script_has_changed(stored: RolloutResult, task: Task) -> bool:
    """Whether the task's `pre_artifacts.sh` is known to differ from the one that last graded a rollout."""
    changes = input_changes(stored.identity, task_identity(task)) if stored.identity else []
    return any(change.name.endswith("pre_artifacts") for change in changes)


def _still_listed(manifest: ArtifactManifest, step: ResolvedStep) -> list[SavedArtifact]:
    """The saved artifacts that the step's verifier would be given now."""
    return [
        each
        for each in manifest.artifacts
        if each.source == PUBLISHED or any(_is_copy_of(wanted, each) for wanted in step.artifacts)
    ]


def _is_copy_of(wanted: Artifact, saved: SavedArtifact) -> bool:
    path = posixpath.normpath(wanted.source)
    is_same = (
        saved.source == path if path.startswith("/") else saved.source.endswith(f"/{path}") or path == "."
    )
    return is_same and (saved.service, saved.exclude) == (wanted.service, wanted.exclude)


def _artifacts_folder(rollout: Path, step: ResolvedStep) -> Path:
    return (rollout / layout.STEPS_DIR / step.name if step.name else rollout) / layout.ARTIFACTS_DIR
