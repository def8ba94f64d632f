"""`AgentWork`: the work on one step, which is ended, collected and graded, and kept for grading again."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from pytest_benchflow.core import layout
from pytest_benchflow.core.errors import SandboxError
from pytest_benchflow.rewards.workspace.checkpoint import Checkpoint
from pytest_benchflow.rollout.artifacts import PackedArtifact, collect_artifacts
from pytest_benchflow.rollout.grading import Grader, check_sidecars
from pytest_benchflow.rollout.phase_results import GradeResult
from pytest_benchflow.rollout.steps import StepContext
from pytest_benchflow.rollout.verifier_sandbox import SandboxState
from pytest_benchflow.sandbox.live import LiveSandbox

#: A sandbox that takes longer to tell the time counts as lost.
_ANSWER_SEC = 60


@dataclass
class AgentWork:
    """The work on one step. Give it the step as the agent left it, or else a ready `state` or `artifacts`."""

    grader: Grader
    #: A folder on the host for its copies, which the caller removes.
    scratch: Path
    current: StepContext | None = None
    #: What a shared verifier grades. None until the work has been collected.
    state: SandboxState | None = None
    #: What a separate verifier grades. None until the work has been collected.
    artifacts: Sequence[PackedArtifact] | None = None
    #: Called when the agent's processes have been dealt with, before anything is collected.
    on_end: Callable[[SandboxState], Awaitable[None]] | None = None
    #: From just before a shared verifier first ran. None where it could not be taken.
    checkpoint: Checkpoint | None = None
    #: The description of a sidecar of the agent's sandbox that has died.
    lost_sidecar: str | None = None
    #: How long its last grading took.
    verifier_sec: float = 0
    _was_graded: bool = False

    @property
    def sandbox(self) -> LiveSandbox | None:
        """The agent's sandbox, unless a separate verifier has all that it needs of it."""
        if self.state:
            return self.state.verifier_sandbox.sandbox
        return self.current.sandbox if self.current and self.artifacts is None else None

    async def grade(self) -> GradeResult:
        """Grade the work where it is. A second time, what the verifier did there is first taken back.

        An error is returned, not raised.
        """
        grade, started = GradeResult(), time.monotonic()
        try:
            async with self.grader.time_limit():
                await self._look_for_lost_sidecar()
                if self._was_graded:
                    await self.roll_back()
                graded = await self._collect()
                self._was_graded = True
                grade = await self.grader.grade(graded)
                if grade.error is None:
                    await self._look_for_lost_sidecar()
            grade.raise_error()
            check_sidecars(self.grader.context, self.lost_sidecar, grade)
        except Exception as error:
            with suppress(SandboxError):
                await self._look_for_lost_sidecar()
            grade = grade.with_error(error)
        self.verifier_sec = time.monotonic() - started
        return grade

    async def roll_back(self) -> None:
        """Take back what a shared verifier did to the workspace, and end its processes."""
        if self.state is None:
            return
        verifier_sandbox = self.state.verifier_sandbox
        if self.checkpoint:
            async with verifier_sandbox.closing_originals():
                await verifier_sandbox.roll_back(self.grader.plan, self.state, self.checkpoint)
        self.state = replace(self.state, files=None)

    async def sandbox_is_lost(self) -> bool:
        """Whether the work is in a sandbox that no longer answers."""
        try:
            if self.sandbox:
                await asyncio.wait_for(self.sandbox.clock_ns(), _ANSWER_SEC)
        except (SandboxError, TimeoutError):
            return True
        return False

    async def _collect(self) -> SandboxState | Sequence[PackedArtifact]:
        """Return what the verifier grades. The first time, end the agent's work and save its artifacts."""
        if self.state is None and self.artifacts is None:
            assert self.current is not None
            async with self.current.verifier_sandbox.closing_originals():
                await self._end_and_save(self.current)
        if self.state is None:
            assert self.artifacts is not None
            return self.artifacts
        if not self._was_graded:
            workspace = self.state.verifier_sandbox.workspace
            files = await workspace.scan() if self.state.files is None else self.state.files
            self.state = replace(self.state, files=files)
            # Only a doubt needs it, so its failure must not cost the rollout its reward.
            with suppress(SandboxError, OSError):
                started_ns = self.state.verifier_sandbox.started_ns
                self.checkpoint = await Checkpoint.of_changes(workspace, self.scratch, files, started_ns)
        return self.state

    async def _end_and_save(self, current: StepContext) -> None:
        context, step, sandbox = self.grader.context, current.step, current.sandbox
        state = await current.verifier_sandbox.end_agent_work(self.grader.plan)
        if self.on_end:
            await self.on_end(state)
        folder = context.step_folder(step) / layout.ARTIFACTS_DIR
        if not self.grader.plan.separate_environment:
            await collect_artifacts(context, step, sandbox, folder)
            # A collect command may have changed the workspace since it was scanned.
            ran_commands = step.verifier.collect or step.pre_artifacts
            self.state = replace(state, files=None) if ran_commands else state
            return
        done_with_sandbox = step is context.task.resolved_steps[-1] and not context.config.keep
        self.artifacts = await collect_artifacts(
            context, step, sandbox, folder, pack_in=self.scratch, stop_main=done_with_sandbox
        )
        if done_with_sandbox:
            await sandbox.stop()

    async def _look_for_lost_sidecar(self) -> None:
        if self.sandbox and not self.lost_sidecar:
            self.lost_sidecar = await self.sandbox.lost_service()
