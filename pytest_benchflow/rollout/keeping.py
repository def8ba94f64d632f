"""Saving the agent's work, so that it can be graded again."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pytest_benchflow.core import layout
from pytest_benchflow.core.errors import SandboxError
from pytest_benchflow.rewards.hardening.processes import describe_process
from pytest_benchflow.rewards.verifier.sandbox import VerifierPlan, VerifierSandbox
from pytest_benchflow.rewards.workspace.changes import differing
from pytest_benchflow.rewards.workspace.saved import SavedState, changes_outside, compress, list_briefly
from pytest_benchflow.rollout.scope import Scope
from pytest_benchflow.sandbox.records import Entry, ProcessInfo

#: A workspace up to this size is packed before every verifier, in case that one gives no reward.
EARLY_LIMIT_BYTES = 16 * 2**20
#: Where the host's whole system stands in for the image, a search for changes goes only this deep.
_HOST_DEPTH = 3


class Keeper:
    """Made as the agent's work ends, before the verifier can alter it."""

    def __init__(
        self,
        scope: Scope,
        station: VerifierSandbox,
        assignment: VerifierPlan,
        entries: dict[str, Entry],
        archive: Path,
    ) -> None:
        self._scope, self._station, self._assignment = scope, station, assignment
        self._entries, self._archive = entries, archive
        self._state = SavedState(
            workspace=station.workspace.root,
            step=assignment.suite.step.name,
            hooks=bool(scope.config.pre_agent_hooks),
        )
        self._ended_ns = 0
        self._packed = False

    async def hold(self, running: Sequence[ProcessInfo]) -> None:
        if running:
            self._state.missing.append(
                f"processes that the agent left running ({list_briefly(set(map(describe_process, running)))})"
            )
        if self._scope.task.compose_file:
            self._state.missing.append("the state of the task's other services")
        self._ended_ns = await self._station.sandbox.clock_ns()
        if sum(entry.size for entry in self._entries.values()) < EARLY_LIMIT_BYTES:
            with suppress(SandboxError):
                self._packed = await self._station.workspace.pack(self._archive, EARLY_LIMIT_BYTES)

    async def save(self) -> None:
        """Write the archive and what it lacks. A sandbox that is gone by now only lengthens that list."""
        journal, state, workspace = self._scope.journal, self._state, self._station.workspace
        try:
            if not self._packed:
                await self._pack_late()
            await self._look_outside()
        except SandboxError as error:
            state.missing.append(f"whatever the agent changed outside the workspace ({error})")
        if not self._packed:
            journal.note(f"The workspace {workspace.root or '/'} could not be saved.")
            return
        target = journal.folder / layout.WORKSPACE
        if redacted := await asyncio.to_thread(compress, self._archive, target, journal.redactor):
            state.missing.append(f"the secrets that were taken out of {list_briefly(redacted)}")
        journal.write(layout.SAVED_STATE, state.model_dump())

    async def _pack_late(self) -> None:
        workspace = self._station.workspace
        self._packed = await workspace.pack(self._archive)
        altered = [path for path in differing(self._entries, await workspace.scan()) if path in self._entries]
        if altered:
            self._state.missing.append(
                f"the agent's version of {list_briefly(altered)}, which changed during grading"
            )

    async def _look_outside(self) -> None:
        station, state = self._station, self._state
        system, scratch = await changes_outside(
            station.workspace,
            range(station.started_ns, self._ended_ns + 1),
            self._assignment.hints.named_paths,
            None if self._scope.provider.capabilities.task_image else _HOST_DEPTH,
        )
        if system:
            state.missing.append(f"changes outside the workspace ({list_briefly(system)})")
        if scratch:
            state.doubts.append(f"temporary files ({list_briefly(scratch)})")
        if not self._scope.provider.capabilities.task_image:
            state.doubts.append(f"any change more than {_HOST_DEPTH} folders deep outside the workspace")
