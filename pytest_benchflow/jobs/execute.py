"""Running one case of a job, or taking its result from an earlier run."""

from dataclasses import replace

from pytest_benchflow.agents.solutions import solution_version
from pytest_benchflow.core import layout
from pytest_benchflow.core.errors import NotApplicableError
from pytest_benchflow.core.result import RolloutResult
from pytest_benchflow.jobs.plan import Case
from pytest_benchflow.jobs.store import JobFolder
from pytest_benchflow.rollout.attempt import CallerContext
from pytest_benchflow.rollout.run import run


async def run_case(job: JobFolder, case: Case, caller: CallerContext | None = None) -> RolloutResult:
    """Run one case of a job and return its result, reusing what an earlier run of the job stored.

    A scored result is returned as it is. An unscored one is graded again without running the agent, unless
    `rerun_unscored` is set. Any other case is run, as is a stored solution that has been edited. A control
    that turns out not to apply to its task leaves no result, and raises `NotApplicableError`.
    """
    config = job.config_for(case)
    caller = caller or CallerContext(job.id)
    stored = job.stored_result(case)
    if stored and _solution_has_changed(case, stored):
        stored = None
    if stored and stored.scored:
        return stored
    if stored and stored.outcome == "unscored" and not config.retry.rerun_unscored:
        from pytest_benchflow.rollout.regrade import regrade

        return await regrade(stored.rollout_dir, config=config, caller=caller)
    result = await run(config, replace(caller, may_skip=True))
    if result.fault and result.fault.kind == NotApplicableError.kind:
        (result.rollout_dir / layout.RESULT).rename(result.rollout_dir / layout.SKIPPED)
        raise NotApplicableError(result.fault.message)
    return result


def _solution_has_changed(case: Case, stored: RolloutResult) -> bool:
    if not case.stored_solution:
        return False
    version = solution_version(case.task_path, case.stored_solution)
    return all(role.agent_version != version for role in stored.roles)
