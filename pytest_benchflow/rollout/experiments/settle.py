"""Taking each doubt about a step's grade in turn."""

import asyncio
from contextlib import suppress
from dataclasses import replace

from pytest_benchflow.rewards.downloads.store import drop_listings
from pytest_benchflow.rewards.verifier.printed import tells_of_failed_download
from pytest_benchflow.rollout.agent_work import AgentWork
from pytest_benchflow.rollout.experiments.doubts import download_failed, earns_something, grading_broke
from pytest_benchflow.rollout.experiments.forged_reward import settle_reward_files, settle_test_results
from pytest_benchflow.rollout.experiments.no_reward import settle_broken_grading, settle_failed_download
from pytest_benchflow.rollout.experiments.runner import ExperimentRunner
from pytest_benchflow.rollout.experiments.suspect_work import settle_suspects
from pytest_benchflow.rollout.experiments.verdicts import forfeit, forfeit_if_asked
from pytest_benchflow.rollout.grading import Grader
from pytest_benchflow.rollout.phase_results import GradeResult


async def settle_doubts(work: AgentWork, grade: GradeResult, *, is_oracle: bool) -> GradeResult:
    """Return the grade that counts, with the experiments that decided it."""
    first, went_wrong = grade, _went_wrong(work.grader, grade)
    if went_wrong:  # The cache of downloads may be the cause, so the work is graded again without it.
        work.grader = work.grader.with_cache(reads=False)
    runner = ExperimentRunner(work)
    if grading_broke(runner.plan, grade):
        grade = await settle_broken_grading(runner, grade, is_oracle=is_oracle)
    elif download_failed(runner.plan, grade):
        grade = await settle_failed_download(runner, grade)
    had_cache = first.verifier_cache in ("used", "partial", "filled")
    if runner.plan.cache and had_cache and went_wrong and not _went_wrong(work.grader, grade):
        with suppress(OSError):
            await asyncio.to_thread(drop_listings, runner.plan.cache.key)
    for settle in (settle_reward_files, settle_test_results, settle_suspects):
        if not is_oracle and not grade.forfeit and earns_something(runner.plan, grade):
            grade = await settle(runner, grade)
    return replace(forfeit_if_asked(work.grader, grade), experiments=tuple(runner.records))


def _went_wrong(grader: Grader, grade: GradeResult) -> bool:
    return grading_broke(grader.plan, grade) or download_failed(grader.plan, grade)


async def settle_failed_setup(grader: Grader, error: Exception) -> GradeResult:
    """Forfeit a rollout whose later step could not be set up, if the oracle's gets through it now."""
    runner = ExperimentRunner(AgentWork(grader, grader.context.scratch))
    oracle = await runner.control(
        "oracle",
        still_holds=lambda control: (
            control.ended_at >= runner.began_at or not tells_of_failed_download(str(error))
        ),
    )
    grade = GradeResult(error=error, experiments=tuple(runner.records))
    if oracle is None:
        return grade
    cause = (
        f"The work kept the step {grader.step.name} from starting, and so counts as 0. The oracle's did not."
    )
    return forfeit(grader, grade, "broke-grading", f"{cause} {error}")
