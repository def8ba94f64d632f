"""The last phase of a step: ending the agent's work, saving it, and grading it."""

from dataclasses import replace
from pathlib import Path

from pytest_benchflow.core import layout
from pytest_benchflow.rollout.artifacts import PackedArtifact, collect_artifacts
from pytest_benchflow.rollout.context import RolloutContext
from pytest_benchflow.rollout.grading import check_sidecars
from pytest_benchflow.rollout.phase_results import GradeResult
from pytest_benchflow.rollout.saving import record_changes, saving_workspace
from pytest_benchflow.rollout.steps import StepContext
from pytest_benchflow.rollout.verifier_sandbox import SandboxState


async def grade_step(context: RolloutContext, current: StepContext) -> GradeResult:
    """End the agent's work on a step, save it, and grade it. An error is returned, not raised."""
    grade = GradeResult()
    try:
        with context.journal.phase("verifier"):
            async with current.grader.time_limit(), current.verifier_sandbox.closing_originals():
                lost_sidecar = await current.sandbox.lost_service()
                grade = await _save_and_grade(context, current)
                grade.raise_error()  # So that `time_limit` turns a sandbox's error into a verifier's.
                # A separate verifier has ended the agent's sandbox. A shared one still needed its sidecars.
                if not current.grader.plan.separate_environment:
                    lost_sidecar = lost_sidecar or await current.sandbox.lost_service()
        check_sidecars(context, lost_sidecar, grade)
    except Exception as error:
        grade = grade.with_error(error)
    return replace(grade, isolation=current.isolation)


async def _save_and_grade(context: RolloutContext, current: StepContext) -> GradeResult:
    grader = current.grader
    state = await current.verifier_sandbox.end_agent_work(grader.plan)
    grade = GradeResult()
    try:
        with context.temporary_folder() as scratch:
            async with saving_workspace(context, grader.plan, state, scratch):
                await record_changes(context, current.step, state)
                work = await _collect_work(context, current, state, scratch)
                grade = await grader.grade(work)
                grade.raise_error()  # So that `saving_workspace` saves the work for a regrade.
                await _tidy_after_grading(context, current)
    except Exception as error:
        return grade.with_error(error)
    return grade


async def _collect_work(
    context: RolloutContext, current: StepContext, state: SandboxState, scratch: Path
) -> SandboxState | list[PackedArtifact]:
    """Save the step's artifacts, and return what its verifier grades: the sandbox, or only those."""
    step, sandbox = current.step, current.sandbox
    folder = context.step_folder(step) / layout.ARTIFACTS_DIR
    if not current.grader.plan.separate_environment:
        await collect_artifacts(context, step, sandbox, folder)
        # A collect command may have changed the workspace since it was scanned.
        return replace(state, files=None) if step.verifier.collect else state
    done_with_sandbox = _is_last_step(context, current) and not context.config.keep
    packed = await collect_artifacts(
        context, step, sandbox, folder, pack_in=scratch, stop_main=done_with_sandbox
    )
    if done_with_sandbox:
        await sandbox.stop()
    return packed


async def _tidy_after_grading(context: RolloutContext, current: StepContext) -> None:
    """Where a shared verifier ran, ready the sandbox for the next step, or for a person to enter."""
    plan, verifier_sandbox = current.grader.plan, current.verifier_sandbox
    if plan.separate_environment:
        return
    if not _is_last_step(context, current):
        await verifier_sandbox.remove_tests(plan)
        await verifier_sandbox.restore_agent_files()
    elif context.config.keep:
        # The verifier's private copy of the tests is gone by now, and whoever enters will want them.
        await plan.files.upload(current.sandbox, plan.launch.user)
        await verifier_sandbox.restore_agent_files()


def _is_last_step(context: RolloutContext, current: StepContext) -> bool:
    return current.step is context.task.resolved_steps[-1]
