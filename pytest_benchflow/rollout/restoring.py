"""Grading the work that a finished rollout saved: its workspace in a fresh sandbox, or its artifacts."""

import asyncio
from pathlib import Path

from pytest_benchflow.core import layout
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.records import read_record
from pytest_benchflow.core.result import RolloutResult
from pytest_benchflow.rewards.workspace.saved import MANIFEST, ArtifactManifest, SavedState, list_briefly
from pytest_benchflow.rollout.agent_work import AgentWork
from pytest_benchflow.rollout.artifacts import PUBLISHED, pack_saved_artifacts
from pytest_benchflow.rollout.context import RolloutContext
from pytest_benchflow.rollout.experiments.sandboxes import start_untouched
from pytest_benchflow.rollout.grading import Grader
from pytest_benchflow.rollout.phase_results import GradeResult
from pytest_benchflow.rollout.step_grading import grade_and_settle, is_oracles
from pytest_benchflow.rollout.verifier_sandbox import SandboxState
from pytest_benchflow.tasks.model import ResolvedStep


def read_saved_state(context: RolloutContext, step: ResolvedStep) -> SavedState:
    """What of the agent's work on a step was saved, and what was not. Raises where nothing was."""
    if step.verifier.environment_mode == "separate":
        return SavedState(missing=_missing_artifacts(context, step))
    folder = context.journal.folder
    if not (folder / layout.WORKSPACE).is_file() or not (folder / layout.SAVED_STATE).is_file():
        raise ConfigError("Its workspace was not saved. Run it again with --bench-save-workspace.")
    saved = read_record(folder / layout.SAVED_STATE, SavedState)
    if saved.step != step.name:
        raise ConfigError(f"The saved workspace is that of the step {saved.step}. Run the rollout again.")
    if saved.hooks and not context.config.pre_agent_hooks:
        saved.missing.append("what the pre-agent hooks did")
    return saved


async def grade_saved_work(
    context: RolloutContext, grader: Grader, saved: SavedState, stored: RolloutResult
) -> tuple[GradeResult, SavedState]:
    """Restore the saved work and grade it.

    Also returns `saved`, with one more doubt if the task's image is no longer that of the `stored` result.
    """
    with context.temporary_folder() as scratch:
        if grader.plan.separate_environment:
            folder, manifest = _artifacts_folder(context, grader.step), _read_manifest(context, grader.step)
            packed = await asyncio.to_thread(pack_saved_artifacts, folder, manifest, scratch)
            work = AgentWork(grader, scratch, artifacts=packed)
        else:
            state = await _restore_workspace(context, grader, saved, scratch)
            work = AgentWork(grader, scratch, state=state)
            if state.verifier_sandbox.sandbox.spec.image.ref != stored.image:
                doubt = "the image that the agent had, which differs from the task's present one"
                saved = saved.model_copy(update={"doubts": [*saved.doubts, doubt]})
        return await grade_and_settle(work, is_oracle=is_oracles(stored)), saved


async def _restore_workspace(
    context: RolloutContext, grader: Grader, saved: SavedState, scratch: Path
) -> SandboxState:
    """Start a sandbox as the agent found it, and put in the saved workspace and `/logs/artifacts`."""
    step = grader.step
    current = await start_untouched(grader)
    sandbox = current.sandbox
    await sandbox.unpack(context.journal.folder / layout.WORKSPACE, saved.workspace or sandbox.workdir)
    folder = _artifacts_folder(context, step)
    if (folder / MANIFEST).is_file():
        manifest = _read_manifest(context, step)
        manifest.artifacts = [each for each in manifest.artifacts if each.source == PUBLISHED]
        for artifact in pack_saved_artifacts(folder, manifest, scratch):
            await artifact.unpack(sandbox)
    return SandboxState(current.verifier_sandbox)


def _missing_artifacts(context: RolloutContext, step: ResolvedStep) -> list[str]:
    """A phrase for each artifact that the step lists now, and that was not saved whole."""
    saved = _read_manifest(context, step).artifacts
    missing = []
    for wanted in step.artifacts:
        path = wanted.source.removeprefix("./").rstrip("/")
        if not any(artifact.source.endswith(path) for artifact in saved):
            missing.append(f"the artifact {wanted.source}, which the task did not list then")
    for artifact in saved:
        altered = artifact.redacted + artifact.left_out
        if artifact.status == "failed":
            altered.append(".")
        if altered:
            missing.append(f"all or part of {list_briefly(altered)} in the artifact {artifact.source}")
    return missing


def _read_manifest(context: RolloutContext, step: ResolvedStep) -> ArtifactManifest:
    file = _artifacts_folder(context, step) / MANIFEST
    if not file.is_file():
        raise ConfigError("Its artifacts were not saved. Run the rollout again.")
    return read_record(file, ArtifactManifest)


def _artifacts_folder(context: RolloutContext, step: ResolvedStep) -> Path:
    return context.step_folder(step) / layout.ARTIFACTS_DIR
