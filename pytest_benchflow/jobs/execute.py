"""Running one case of a job, or taking its result from an earlier run."""

from pytest_benchflow.core.result import RolloutResult
from pytest_benchflow.jobs.plan import Case
from pytest_benchflow.jobs.store import JobFolder
from pytest_benchflow.rollout.attempt import CallerContext
from pytest_benchflow.rollout.run import run


async def run_case(job: JobFolder, case: Case, caller: CallerContext | None = None) -> RolloutResult:
    """Run one case of a job and return its result, reusing what an earlier run of the job stored.

    A scored result is returned as it is. An unscored one is graded again without running the agent, unless
    `rerun_unscored` is set. Any other case is run.
    """
    config = job.config_for(case)
    caller = caller or CallerContext(job.id)
    stored = job.stored_result(case)
    if stored and stored.scored:
        return stored
    if stored and stored.outcome == "unscored" and not config.retry.rerun_unscored:
        from pytest_benchflow.rollout.regrade import regrade

        return await regrade(stored.rollout_dir, config=config, caller=caller)
    return await run(config, caller)
