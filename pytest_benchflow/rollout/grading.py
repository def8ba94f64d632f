"""Grading: from a given state of the agent's work to a reward, or to the error for which there is none."""

import asyncio
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from pytest_benchflow.core import layout
from pytest_benchflow.core.backend import Image
from pytest_benchflow.core.errors import BenchError, SandboxError, SetupError, VerifierError
from pytest_benchflow.core.reward_math import reaches
from pytest_benchflow.core.user_code import stray_cancellation_as_error
from pytest_benchflow.rewards.verifier.reward_file import finalise_rewards
from pytest_benchflow.rewards.workspace.checkpoint import Checkpoint
from pytest_benchflow.rewards.workspace.file_copies import FileCopies
from pytest_benchflow.rollout.artifacts import PackedArtifact, collect_artifacts
from pytest_benchflow.rollout.context import RolloutContext
from pytest_benchflow.rollout.environment import (
    LIFETIME_MARGIN_SEC,
    build_image,
    open_sandbox,
    switch_network,
)
from pytest_benchflow.rollout.phase_results import GradeResult
from pytest_benchflow.rollout.private_checkout import with_readable_files
from pytest_benchflow.rollout.verifier_plan import VerifierPlan, plan_verifiers, separate_environment
from pytest_benchflow.rollout.verifier_sandbox import SandboxState, VerifierSandbox
from pytest_benchflow.tasks.model import ResolvedStep


@dataclass(frozen=True)
class Grader:
    """The verifier of one step, ready to grade. It keeps no state, so it can grade any number of times.

    After `grade`, the sandbox still has what the verifier itself did there, and a later grading sees that.
    `grade_and_roll_back` undoes it, so the same work can be graded again, or worked on further.
    """

    context: RolloutContext
    plan: VerifierPlan
    #: The image of a separate verifier's sandbox.
    image: Image | None
    #: Where the verifier's output and reward files are saved. An earlier run's move to `verifier-attempts`.
    logs: Path

    @property
    def step(self) -> ResolvedStep:
        return self.plan.step

    def with_cache(self, *, reads: bool = True, fills_as: str | None = None) -> "Grader":
        """The same grader, with other rights to the cache of downloads. `fills_as` names a control."""
        cache = self.plan.cache and replace(self.plan.cache, reads=reads, fills_as=fills_as)
        return replace(self, plan=replace(self.plan, cache=cache))

    async def grade(self, work: SandboxState | Sequence[PackedArtifact | FileCopies]) -> GradeResult:
        """Grade a sandbox with a shared verifier, or with a separate one the files that it is to get.

        An error is returned, not raised. It is a `VerifierError` where the verifier or its sandbox failed.
        """
        result = GradeResult()
        try:
            async with self.time_limit():
                self.move_logs_aside()
                if isinstance(work, SandboxState):
                    async with work.verifier_sandbox.closing_originals():
                        result = await self._verify_shared(work)
                else:
                    result = await self._verify_separate(work)
                result.raise_error()  # So that `time_limit` turns a sandbox's error into a verifier's.
        except Exception as error:
            return result.with_error(error)
        return result

    async def grade_and_roll_back(
        self, verifier_sandbox: VerifierSandbox, logs: Path, idle_pids: Collection[int] = ()
    ) -> GradeResult:
        """Grade a sandbox as it is now, once, and leave the agent and its work as they were.

        The verifier's output goes to `logs`. `idle_pids` are the agent's own programs, waiting for the next
        prompt. An error is returned, not raised.
        """
        grader = replace(self, logs=logs)
        result = GradeResult()
        try:
            with self.context.temporary_folder() as scratch:
                async with grader.time_limit():
                    state = await verifier_sandbox.present_state(idle_pids)
                    if self.plan.separate_environment:
                        packed = await collect_artifacts(
                            self.context,
                            self.step,
                            verifier_sandbox.sandbox,
                            scratch / "artifacts",
                            pack_in=scratch,
                        )
                        return await grader.grade(packed)
                    async with self._rolling_back(state, scratch):
                        result = await grader.grade(state)
        except Exception as error:
            return result.with_error(error)
        return result

    @asynccontextmanager
    async def time_limit(self) -> AsyncIterator[None]:
        """Bound a block of grading, and raise a `VerifierError` if a sandbox hangs or fails in it."""
        # `_score` bounds a scorer itself. That limit must end first, or the scripts' exit code is lost.
        limit_sec = 2 * self._limit_sec if self.plan.scorer else self._limit_sec
        try:
            async with asyncio.timeout(limit_sec):
                yield
        except TimeoutError:
            cause = f"it took over {self._limit_sec:g} s. Raise --bench-setup-timeout-multiplier."
            raise _verifier_unavailable(cause) from None
        except (SandboxError, SetupError) as error:
            raise _verifier_unavailable(str(error)) from error

    @property
    def _limit_sec(self) -> float:
        """The time for all of grading: the verifier, and the hardening and copying around."""
        config = self.context.config
        collecting = sum(config.scaled("verifier", each.timeout_sec) for each in self.step.verifier.collect)
        return collecting + self.plan.launch.timeout_sec + config.scaled("setup", LIFETIME_MARGIN_SEC)

    async def _verify_shared(self, state: SandboxState) -> GradeResult:
        """Run the verifier once in the agent's sandbox, or in one of its sidecars."""
        verifier, main = self.step.verifier, state.verifier_sandbox
        result = GradeResult()
        try:
            await switch_network(self.context.task, main.sandbox, verifier.network)
            if verifier.service == "main":
                return await self._score(state)
            service = await main.sandbox.service(verifier.service)
            sidecar = VerifierSandbox(self.context, service, agent_never_ran=True)
            try:
                result = await self._score(SandboxState(sidecar))
            finally:
                await sidecar.remove_tests(self.plan)
        except Exception as error:
            return result.with_error(error)
        return result

    async def _verify_separate(self, artifacts: Sequence[PackedArtifact | FileCopies]) -> GradeResult:
        """Run the verifier once in a fresh sandbox, which gets nothing of the agent's but the artifacts."""
        environment, service = self.plan.separate_environment, self.step.verifier.service
        assert environment and self.image
        result = GradeResult()
        try:
            async with AsyncExitStack() as cleanup:
                environment = await with_readable_files(self.context, environment)
                sandbox = await open_sandbox(
                    self.context, environment, self.image, lifetime_sec=self._limit_sec
                )
                cleanup.push_async_callback(sandbox.stop)
                for network in environment.networks:
                    await sandbox.set_network(network)
                place = sandbox if service == "main" else await sandbox.service(service)
                verifier_sandbox = VerifierSandbox(self.context, place, agent_never_ran=True)
                await cleanup.enter_async_context(verifier_sandbox.closing_originals())
                await verifier_sandbox.take_baseline(self.plan)
                for artifact in artifacts:
                    await artifact.unpack(place)
                result = await self._score(SandboxState(verifier_sandbox))
                if result.error is None:
                    check_sidecars(self.context, await sandbox.lost_service(), result)
        except Exception as error:
            return result.with_error(error)
        return result

    async def _score(self, state: SandboxState) -> GradeResult:
        """Get the reward from `test.sh`, or from the plan's scorer, which may run scripts of its own."""
        plan, verifier_sandbox = self.plan, state.verifier_sandbox
        if plan.scorer is None:
            return await verifier_sandbox.verify(
                plan, self.logs, files=state.files, processes=state.processes
            )

        from pytest_benchflow.rewards.rubrics.scoring import ScoringContext

        finished_runs: list[GradeResult] = []
        one_at_a_time = asyncio.Lock()

        async def run_script(command: str | None = None, cwd: str | None = None) -> dict[str, float]:
            async with one_at_a_time:
                run = await verifier_sandbox.verify(
                    plan, self.logs, command=command, cwd=cwd, files=state.files, processes=state.processes
                )
                if run.exit_code is not None:
                    finished_runs.append(run)
                return run.rewards_or_raise()

        context, sandbox = self.context, verifier_sandbox.sandbox
        scoring = ScoringContext(
            sandbox, context.task, self.step, context.config, context.journal, context.proxy, run_script
        )
        try:
            with stray_cancellation_as_error():
                async with asyncio.timeout(self._limit_sec):
                    rewards = await plan.scorer(scoring)
            scored = GradeResult(rewards=finalise_rewards(rewards, plan.rules))
        except TimeoutError:
            cause = f"it took over {self._limit_sec:g} s. Raise --bench-setup-timeout-multiplier."
            message = f"The rubric gave no reward: {cause}"
            scored = GradeResult(error=VerifierError(message, kind="rubric", retryable=True))
        except Exception as error:
            scored = GradeResult(error=error)
        if not finished_runs:
            return scored
        first, last = finished_runs[0], finished_runs[-1]
        scored = replace(scored, suspects=first.suspects, suspect_files=first.suspect_files)
        scored = replace(scored, verifier_cache=first.verifier_cache)
        # A script's evidence says nothing of a reward that was made from more than that script's.
        evidence = last.evidence if len(finished_runs) == 1 and last.rewards == scored.rewards else None
        return replace(scored, exit_code=last.exit_code, checks=last.checks, evidence=evidence)

    def move_logs_aside(self) -> None:
        """Move an earlier run's logs, if any, to the first free `verifier-attempts/N`."""
        if not self.logs.exists():
            return
        attempts_dir = self.logs.with_name(layout.VERIFIER_ATTEMPTS_DIR)
        attempts_dir.mkdir(exist_ok=True)
        places = (attempts_dir / str(number) for number in count(1))
        self.logs.rename(next(place for place in places if not place.exists()))

    @asynccontextmanager
    async def _rolling_back(self, state: SandboxState, scratch: Path) -> AsyncIterator[None]:
        """Return the sandbox to `state` after the block."""
        checkpoint = await Checkpoint.of_workspace(state.verifier_sandbox.workspace, scratch)
        try:
            yield
        finally:
            try:
                await state.verifier_sandbox.roll_back(self.plan, state, checkpoint)
            except SandboxError as error:
                # The agent would go on with the tests in sight, or without a part of its work.
                message = f"A check between rounds could not be undone: {error}"
                raise BenchError(message, kind="verifier-sandbox", retryable=True) from None


async def prepare_graders(context: RolloutContext) -> list[Grader]:
    """Return a grader for each step of the task. Raises for a verifier that could not run."""
    plans = await plan_verifiers(context)
    images = await build_verifier_images(context)
    return [
        Grader(context, plan, image, context.step_folder(plan.step) / layout.VERIFIER_DIR)
        for plan, image in zip(plans, images, strict=True)
    ]


async def build_verifier_images(context: RolloutContext) -> list[Image | None]:
    """Build the image of each step's separate verifier. A step with a shared verifier gives None."""
    images = []
    for step in context.task.resolved_steps:
        environment = separate_environment(context.task, step)
        if environment:
            environment = await with_readable_files(context, environment)
        images.append(await build_image(context, environment) if environment else None)
    return images


def check_sidecars(context: RolloutContext, lost_sidecar: str | None, result: GradeResult) -> None:
    """If a sidecar died, keep a pass, but raise for a failure, which may have been the sidecar's.

    The error is not retried, since the agent may have ended the sidecar itself.
    """
    if not lost_sidecar:
        return
    reward = result.rewards_or_raise()["reward"]
    if not reaches(reward, context.config.threshold):
        raise SandboxError(
            f"A sidecar was lost, so the reward of {reward:g} does not count. Check the service, "
            f"and whether the agent ended it. {lost_sidecar}",
            kind="sidecar",
            retryable=False,
        )
    context.journal.note(f"A sidecar was lost. {lost_sidecar}")


def _verifier_unavailable(cause: str) -> VerifierError:
    message = f"The verifier could not be run: {cause}"
    return VerifierError(message, kind="verifier-sandbox", retryable=True)
