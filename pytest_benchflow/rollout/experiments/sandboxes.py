"""The fresh sandboxes in which experiments and regrades run."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pytest_benchflow.core import layout
from pytest_benchflow.core.backend import Mount
from pytest_benchflow.core.errors import SandboxError
from pytest_benchflow.core.journal import Journal
from pytest_benchflow.rewards.verifier.failing_tests import make_tests_fail
from pytest_benchflow.rollout import phases
from pytest_benchflow.rollout.context import RolloutContext
from pytest_benchflow.rollout.environment import LIFETIME_MARGIN_SEC
from pytest_benchflow.rollout.grading import Grader
from pytest_benchflow.rollout.steps import StepContext
from pytest_benchflow.sandbox.live import LiveSandbox

#: The ways in which an experiment can change the verifier.
VerifierChange = Literal["moved-reward", "failing-tests", "traced"]


@asynccontextmanager
async def experiment_context(
    context: RolloutContext, folder: Path, **settings: Any
) -> AsyncIterator[RolloutContext]:
    """A context like the rollout's, whose logs go to `folder`, and whose sandboxes end with the block."""
    journal = Journal(folder)
    journal.redactor = context.journal.redactor
    unsaved = {"keep": False, "save_workspace": False, "save_limit_mb": 0}
    config = context.config.model_copy(update=unsaved | settings)
    async with AsyncExitStack() as cleanup:

        def remove_at_end(sandbox: LiveSandbox) -> None:
            cleanup.push_async_callback(_stop, sandbox)

        yield replace(context, config=config, journal=journal, remove_at_end=remove_at_end)


async def _stop(sandbox: LiveSandbox) -> None:
    with suppress(SandboxError):  # The job's sweep removes what is left.
        await sandbox.stop()


def grader_in(context: RolloutContext, grader: Grader, change: VerifierChange | None = None) -> Grader:
    """The same grader for another context, with any change to its verifier. It never fills the cache."""
    plan = grader.plan
    launch = replace(plan.launch, move_rewards=change == "moved-reward", trace=change == "traced")
    replaced = make_tests_fail(plan.files.python) if change == "failing-tests" else {}
    rules = replace(plan.rules, note=context.journal.note_grading)
    plan = replace(plan, launch=launch, files=replace(plan.files, replaced=replaced), rules=rules)
    plan = replace(plan, cache=plan.cache and replace(plan.cache, fills_as=None))
    return Grader(context, plan, grader.image, context.step_folder(plan.step) / layout.VERIFIER_DIR)


def plan_for_grading(grader: Grader) -> phases.RolloutPlan:
    """The plan of a sandbox in which no agent works, and which so lives only as long as its gradings may."""
    config = grader.context.config
    n_gradings = 1 + config.retry.max_retries + phases.EXPERIMENT_GRADINGS
    lifetime_sec = n_gradings * grader.plan.launch.timeout_sec + config.scaled("setup", LIFETIME_MARGIN_SEC)
    return replace(phases.preflight(grader.context), lifetime_sec=lifetime_sec)


async def start_untouched(grader: Grader, mounts: Sequence[Mount] = ()) -> StepContext:
    """Start a sandbox as an agent would find it on the grader's step, had it done nothing before."""
    context = grader.context
    sandbox = await phases.start(context, plan_for_grading(grader), await phases.build(context), mounts)
    # A step's health check may ask for what the agent started in an earlier step.
    return await phases.enter_step(context, sandbox, grader, check_health=False)
