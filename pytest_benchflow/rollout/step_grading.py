"""The last phase of a step: saving the agent's work, grading it, and settling any doubt about the grade."""

from contextlib import suppress
from dataclasses import replace

from pytest_benchflow.core.errors import SandboxError, VerifierError
from pytest_benchflow.core.result import RolloutResult
from pytest_benchflow.rollout.agent_work import AgentWork
from pytest_benchflow.rollout.change_listing import record_changes
from pytest_benchflow.rollout.context import RolloutContext
from pytest_benchflow.rollout.experiments.doubts import is_in_doubt
from pytest_benchflow.rollout.grading import Grader
from pytest_benchflow.rollout.phase_results import GradeResult
from pytest_benchflow.rollout.saving import WorkSaver
from pytest_benchflow.rollout.steps import StepContext
from pytest_benchflow.rollout.verifier_sandbox import SandboxState


def is_oracles(result: RolloutResult) -> bool:
    """Whether a rollout is the oracle's, whose work is what the others' is compared with."""
    return result.control and result.agent == "oracle"


async def grade_step(
    context: RolloutContext, current: StepContext, *, is_oracle: bool = False
) -> GradeResult:
    """End the agent's work on a step, save it, and grade it. An error is returned, not raised."""

    async def save(state: SandboxState) -> None:
        await saver.before_grading(state)
        await record_changes(context, current.step, state)

    grader, config = current.grader, context.config
    # A scene may go on from another agent's work, as a fork's does.
    if is_oracle and config.agent in ("oracle", "nop") and not config.scenes:
        grader = grader.with_cache(fills_as=config.agent)
    grade = GradeResult()
    try:
        with context.temporary_folder() as scratch:
            async with WorkSaver(context, current.grader.plan, scratch) as saver:
                work = AgentWork(grader, scratch, current, on_end=save)
                grade = await grade_and_settle(work, is_oracle=is_oracle)
                async with current.grader.time_limit():
                    if grade.error is None:
                        await _tidy_after_grading(context, current, grade)
                    elif isinstance(grade.error, VerifierError):
                        await saver.after_no_reward()
    except Exception as error:
        grade = grade.with_error(error)
    return replace(grade, isolation=current.isolation)


async def grade_and_settle(work: AgentWork, *, is_oracle: bool) -> GradeResult:
    """Grade the work as the agent left it. Where that leaves a doubt, settle it by experiment."""
    journal, cache = work.grader.context.journal, work.grader.plan.cache
    with journal.phase("verifier"):
        grade = await work.grade()
    if is_in_doubt(work.grader.plan, grade, is_oracle=is_oracle):
        from pytest_benchflow.rollout.experiments.settle import settle_doubts

        with journal.phase("experiments"):
            grade = await settle_doubts(work, grade, is_oracle=is_oracle)
    # Experiments have their own controls, which fill the cache.
    elif grade.verifier_cache in ("empty", "partial") and cache and not cache.fills_as:
        from pytest_benchflow.rollout.experiments.cache_filling import fill_cache

        await fill_cache(work)
    return grade


async def blame_for_setup(grader: Grader, error: Exception) -> GradeResult:
    """The grade of a later step that could not be set up: 0 if the earlier work did that, else `error`."""
    from pytest_benchflow.rollout.experiments.settle import settle_failed_setup

    with grader.context.journal.phase("experiments"):
        return await settle_failed_setup(grader, error)


async def _tidy_after_grading(context: RolloutContext, current: StepContext, grade: GradeResult) -> None:
    """Where a shared verifier ran, ready the sandbox for the next step, or for a person to enter."""
    plan, verifier_sandbox = current.grader.plan, current.verifier_sandbox
    if plan.separate_environment:
        return
    if current.step is not context.task.resolved_steps[-1] and not grade.forfeit:
        await verifier_sandbox.remove_tests(plan)
        await verifier_sandbox.restore_agent_files()
    elif context.config.keep:
        # The verifier's private copy of the tests is gone by now, and whoever enters will want them.
        with suppress(SandboxError):
            await plan.files.upload(current.sandbox, plan.launch.user)
            await verifier_sandbox.restore_agent_files()
