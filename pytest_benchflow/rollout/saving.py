"""Saving the agent's work in the rollout's folder: what it changed, and the workspace for a later regrade."""

import asyncio
from contextlib import suppress
from pathlib import Path

from pytest_benchflow.core import layout
from pytest_benchflow.core.errors import SandboxError
from pytest_benchflow.rewards.hardening.processes import describe_process
from pytest_benchflow.rewards.workspace.changed_files import CHANGED_FILES, save_changed_files
from pytest_benchflow.rewards.workspace.changes import Changes, changed_paths, describe_changes
from pytest_benchflow.rewards.workspace.copies import save_tree
from pytest_benchflow.rewards.workspace.saved import (
    SavedState,
    changes_outside,
    compress_redacted,
    list_briefly,
)
from pytest_benchflow.rollout.context import RolloutContext
from pytest_benchflow.rollout.verifier_plan import VerifierPlan
from pytest_benchflow.rollout.verifier_sandbox import SandboxState
from pytest_benchflow.tasks.model import ResolvedStep

#: A workspace up to this size is packed before every verifier, in case that one gives no reward.
EARLY_LIMIT_BYTES = 16 * 2**20
#: Where the host's whole system stands in for the image, a search for changes goes only this deep.
_HOST_DEPTH = 3


async def record_changes(context: RolloutContext, step: ResolvedStep, state: SandboxState) -> None:
    """Write `changes.json` and `changes.tar.gz`, and save the agent's own logs.

    With steps, each step's folder gets its own, and the rollout's a list of the latest change to each file.
    """
    journal, verifier_sandbox = context.journal, state.verifier_sandbox
    assert state.files is not None
    changes = await describe_changes(verifier_sandbox.workspace, state.files, journal.redactor)
    archive = context.step_folder(step) / CHANGED_FILES
    await save_changed_files(verifier_sandbox.workspace, state.files, changes, archive, journal.redactor)
    if step.name:
        journal.write(context.step_folder(step) / layout.CHANGES, changes.model_dump())
        changes = _changes_up_to(context, step)
    journal.write(layout.CHANGES, changes.model_dump())
    await save_tree(
        verifier_sandbox.sandbox, "/logs/agent", journal.folder / layout.AGENT_DIR, journal.redactor
    )


def _changes_up_to(context: RolloutContext, last: ResolvedStep) -> Changes:
    """The stored changes of the steps up to and including `last`, as one."""
    steps = context.task.resolved_steps
    files = [context.step_folder(step) / layout.CHANGES for step in steps[: steps.index(last) + 1]]
    stored = [Changes.model_validate_json(file.read_bytes()) for file in files]
    latest = {change.path: change for changes in stored for change in changes.files}
    omitted = sum(changes.omitted for changes in stored)
    return Changes(workspace=stored[-1].workspace, files=list(latest.values()), omitted=omitted)


class WorkspaceSaver:
    """The writer of `workspace.tar.gz`, and of `workspace.json`, which lists the work that it leaves out."""

    def __init__(
        self, context: RolloutContext, plan: VerifierPlan, state: SandboxState, archive: Path
    ) -> None:
        assert state.files is not None
        self._context = context
        self._plan = plan
        self._verifier_sandbox = state.verifier_sandbox
        self._workspace = state.verifier_sandbox.workspace
        self._files = state.files
        self._archive = archive
        self._saved = SavedState(
            workspace=self._workspace.root, step=plan.step.name, hooks=bool(context.config.pre_agent_hooks)
        )
        if state.processes:
            running = list_briefly({describe_process(process) for process in state.processes})
            self._saved.missing.append(f"processes that the agent left running ({running})")
        if context.task.compose_file:
            self._saved.missing.append("the state of the task's other services")
        self._ended_ns = 0
        self._packed = False

    async def before_grading(self) -> None:
        """Pack a small workspace before the verifier can alter it, and save it if the user asked."""
        self._ended_ns = await self._verifier_sandbox.sandbox.clock_ns()
        if sum(entry.size for entry in self._files.values()) < EARLY_LIMIT_BYTES:
            with suppress(SandboxError):
                self._packed = await self._workspace.pack(self._archive, EARLY_LIMIT_BYTES)
        if self._context.config.save_workspace:
            await self._save()

    async def after_no_reward(self) -> None:
        """Save the workspace for a regrade, unless that has been done."""
        if not self._context.config.save_workspace:
            with suppress(SandboxError):
                await self._verifier_sandbox.restore_agent_files()
            await self._save()

    async def _save(self) -> None:
        """Write the archive and what it lacks. A sandbox that is gone by now only lengthens that list."""
        journal, saved = self._context.journal, self._saved
        try:
            if not self._packed:
                await self._pack_late()
            await self._list_changes_outside()
        except SandboxError as error:
            saved.missing.append(f"whatever the agent changed outside the workspace ({error})")
        if not self._packed:
            journal.note(f"The workspace {self._workspace.root or '/'} could not be saved.")
            return
        target = journal.folder / layout.WORKSPACE
        if redacted := await asyncio.to_thread(compress_redacted, self._archive, target, journal.redactor):
            saved.missing.append(f"the secrets that were taken out of {list_briefly(redacted)}")
        journal.write(layout.SAVED_STATE, saved.model_dump())

    async def _pack_late(self) -> None:
        """Pack the workspace now, and list the agent's files that a verifier has altered meanwhile."""
        self._packed = await self._workspace.pack(self._archive)
        changed = changed_paths(self._files, await self._workspace.scan())
        if altered := [path for path in changed if path in self._files]:
            self._saved.missing.append(
                f"the agent's version of {list_briefly(altered)}, which changed during grading"
            )

    async def _list_changes_outside(self) -> None:
        has_task_image = self._context.provider.capabilities.task_image
        lasting, temporary = await changes_outside(
            self._workspace,
            range(self._verifier_sandbox.started_ns, self._ended_ns + 1),
            self._plan.hints.named_paths,
            None if has_task_image else _HOST_DEPTH,
        )
        if lasting:
            self._saved.missing.append(f"changes outside the workspace ({list_briefly(lasting)})")
        if temporary:
            self._saved.doubts.append(f"temporary files ({list_briefly(temporary)})")
        if not has_task_image:
            self._saved.doubts.append(
                f"any change more than {_HOST_DEPTH} folders deep outside the workspace"
            )
