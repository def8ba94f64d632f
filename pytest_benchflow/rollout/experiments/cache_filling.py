"""Filling the cache of a verifier's downloads for a job without controls, by grading the untouched task."""

import asyncio
from contextlib import suppress
from dataclasses import replace

from pytest_benchflow.core import layout
from pytest_benchflow.core.errors import BenchError
from pytest_benchflow.rollout.agent_work import AgentWork
from pytest_benchflow.rollout.experiments.sandboxes import experiment_context, grader_in, start_untouched

#: The untouched task may hang in its tests. It gets twice the time of the work's grading, and this.
MARGIN_SEC = 60


async def fill_cache(work: AgentWork) -> None:
    """Grade the untouched task in a fresh sandbox, unless a rollout of this job has begun that already.

    The work has its grade by now, and no fault here takes that away. The logs go to the job's controls.
    """
    plan = work.grader.plan
    if plan.cache is None or not (plan.tests_in_image or "test.sh" in plan.files.scripts):
        return
    journal = work.grader.context.journal
    folder = journal.folder.absolute().parent / layout.CONTROLS_DIR / f"verifier-cache-{plan.cache.key}"
    timeout_sec = min(plan.launch.timeout_sec, 2 * work.verifier_sec + MARGIN_SEC)
    # A judge downloads nothing, and would be paid.
    plan = replace(plan, scorer=None, launch=replace(plan.launch, timeout_sec=timeout_sec))
    with suppress(BenchError, OSError):
        await asyncio.to_thread(folder.mkdir, parents=True)  # This fails for all but the first.
        with journal.phase("verifier-cache"):
            async with experiment_context(work.grader.context, folder) as context:
                grader = grader_in(context, replace(work.grader, plan=plan)).with_cache(fills_as="nop")
                with context.temporary_folder() as scratch:
                    await AgentWork(grader, scratch, await start_untouched(grader)).grade()
