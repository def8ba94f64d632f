"""Grading the work of an agent that had finished when its rollout was cut off, or met a fault."""

import asyncio
from pathlib import Path

from pytest_benchflow.core import layout
from pytest_benchflow.core.config import RolloutConfig
from pytest_benchflow.core.errors import BenchError
from pytest_benchflow.core.result import RolloutResult, read_ungraded
from pytest_benchflow.rollout.attempt import Attempt, CallerContext
from pytest_benchflow.rollout.regrade import regrade_faithfully
from pytest_benchflow.rollout.regraded_result import UnfaithfulError


def work_to_grade(folder: Path, config: RolloutConfig) -> RolloutResult | None:
    """The ungraded result in a rollout's own folder, unless the settings ask for its agent to run again."""
    # A fault may lie in the work itself, and `--bench-no-continue` is the way past that.
    starts_afresh = not config.continue_rollouts and (folder / layout.RESULT).exists()
    ungraded = None if starts_afresh else read_ungraded(folder)
    # An attempt without a result leaves no recording.
    return None if ungraded and ungraded.usage and config.record and not config.replays_only else ungraded


async def grade_ungraded(
    ungraded: RolloutResult, config: RolloutConfig, caller: CallerContext | None
) -> RolloutResult:
    """Grade the work in its own folder, and return the result, which is also stored.

    This raises `UnfaithfulError` where the agent's state cannot be made again. Any other fault is the
    result's, and leaves the work to be graded later.
    """
    folder = ungraded.rollout_dir
    try:
        return await regrade_faithfully(ungraded, config, caller)
    except (BenchError, OSError) as error:
        if isinstance(error, BenchError) and error.kind == UnfaithfulError.kind:
            raise UnfaithfulError(str(error)) from None
        # Read again, for what a judge has been paid meanwhile.
        latest = await asyncio.to_thread(read_ungraded, folder)
        attempt = Attempt(config, caller)
        attempt.start_from(latest or ungraded, ungraded.notes)
        attempt.fail(error)
    try:
        await attempt.store_result()
    except OSError as error:
        attempt.fail(error)
    return attempt.result
