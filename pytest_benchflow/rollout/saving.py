"""Saving the agent's work in the rollout's folder, so that it can be graded again."""

import asyncio
import re
import shutil
import stat
import threading
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Self

from pytest_benchflow.core import layout
from pytest_benchflow.core.errors import SandboxError
from pytest_benchflow.rewards.hardening.processes import describe_process, only_waits
from pytest_benchflow.rewards.workspace.changed_files import listed_name
from pytest_benchflow.rewards.workspace.changes import changed_paths
from pytest_benchflow.rewards.workspace.file_copies import COPIED_TYPES, FileCopies
from pytest_benchflow.rewards.workspace.kernel_state import changed_kernel_state, read_kernel_state
from pytest_benchflow.rewards.workspace.paths import TEMPORARY_FOLDERS, under
from pytest_benchflow.rewards.workspace.sandbox_changes import SandboxChanges
from pytest_benchflow.rewards.workspace.saved import SavedState, SavedWork, compress_redacted, list_briefly
from pytest_benchflow.rewards.workspace.work_archive import WorkIndex, sha256_of, write_archive
from pytest_benchflow.rollout.context import RolloutContext
from pytest_benchflow.rollout.path_kinds import is_by_product
from pytest_benchflow.rollout.verifier_plan import VerifierPlan
from pytest_benchflow.rollout.verifier_sandbox import SandboxState
from pytest_benchflow.sandbox.shim.trees import HAS_ATTRIBUTES, IS_SPARSE

#: A workspace up to this size is packed before every verifier, in case that one gives no reward.
EARLY_LIMIT_BYTES = 16 * 2**20
#: Copying the changes out of the sandbox is given up after this long, which the setup's multiplier stretches.
COPY_SEC = 300
#: An interrupt waits so long for the changes to be compressed.
_INTERRUPT_WAIT_SEC = 20
#: What is lost from this folder is only a doubt. Agents' logs often hold their token for the proxy.
_AGENT_LOGS = "/logs/agent"
#: A change here is no work that `workspace.tar.gz` lacks: this package made it, or no program needs it.
_NO_WORK = re.compile(
    r"/(logs|tests|verifier|solution|oracle|run|var/(log|cache|lib/apt))(/|$)"
    r"|.*/(__pycache__|\.cache|\.npm)(/|$)"
)


class WorkSaver:
    """The writer of `work.tar.gz` and `workspace.tar.gz`, each with the record of what it lacks.

    The agent's changes are copied before the verifier can alter them, and compressed and stored while it
    runs. The `async with` block waits for that. A failure to save them never costs the rollout its reward.
    """

    def __init__(self, context: RolloutContext, plan: VerifierPlan, scratch: Path) -> None:
        self._context, self._journal = context, context.journal
        self._plan = plan
        self._scratch = scratch
        self._state: SandboxState | None = None
        #: What no archive of files can hold.
        self._not_files: list[str] = []
        self._ended_ns = 2**63
        self._packed, self._is_packed = scratch / "workspace.tar", False
        self._changes: SandboxChanges | None = None
        self._compressing: asyncio.Task[None] | None = None
        self._stop = threading.Event()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if self._compressing is None:
            return
        try:
            is_interrupted = error is not None and not isinstance(error, Exception)
            await asyncio.wait([self._compressing], timeout=_INTERRUPT_WAIT_SEC if is_interrupted else None)
            if self._compressing.done() and not self._compressing.cancelled():
                self._compressing.result()
        except OSError as cause:
            self._forget_work()
            self._journal.note(f"The agent's changes could not be saved ({cause.strerror}).")
        finally:
            self._stop.set()
            self._compressing.cancel()

    async def before_grading(self, state: SandboxState) -> None:
        """Copy the agent's changes, and save the whole workspace if the user asked."""
        if self._state:  # Grading is being tried again.
            return
        self._state = state
        self._forget_work()  # An earlier step's.
        if not all(map(only_waits, state.processes)):
            self._not_files.append(_left_running(state))
        if self._context.task.compose_file:
            self._not_files.append("the state of the task's other services")
        if state.verifier_sandbox.folder_inodes is not None and not self._plan.separate_environment:
            await self._copy_changes(state)
        elif not self._context.config.save_workspace:  # They may be looked for after the verifier.
            self._ended_ns = await state.verifier_sandbox.sandbox.clock_ns()
        if self._context.config.save_workspace:
            await self._save_workspace(state, is_late=False)
        elif sum(entry.size for entry in (state.files or {}).values()) < EARLY_LIMIT_BYTES:
            with suppress(SandboxError):
                self._is_packed = await state.verifier_sandbox.workspace.pack(self._packed, EARLY_LIMIT_BYTES)

    async def after_no_reward(self) -> None:
        """Save the whole workspace too, unless that has been done, for a person to look into."""
        if self._state and not self._context.config.save_workspace:
            with suppress(SandboxError):
                await self._state.verifier_sandbox.restore_agent_files()
            await self._save_workspace(self._state, is_late=True)

    @property
    def _draft(self) -> Path:
        return self._scratch / layout.WORK

    def _forget_work(self) -> None:
        for name in (layout.WORK_RECORD, layout.WORK):
            (self._journal.folder / name).unlink(missing_ok=True)

    def _new_record(self, state: SandboxState) -> SavedState:
        return SavedState(
            workspace=state.verifier_sandbox.workspace.root,
            step=self._plan.step.name,
            hooks=bool(self._context.config.pre_agent_hooks),
            missing=list(self._not_files),
        )

    async def _find_changes(self, state: SandboxState) -> SandboxChanges:
        source = state.verifier_sandbox
        may_vary = partial(is_by_product, instruction=self._plan.hints.instruction)
        self._changes = self._changes or await SandboxChanges.find(
            source.workspace, source.started_ns, source.folder_inodes or {}, may_vary
        )
        return self._changes

    async def _copy_changes(self, state: SandboxState) -> None:
        """Copy the changes to the host if they are within the limit, and begin to compress them."""
        source, config = state.verifier_sandbox, self._context.config
        saved = SavedWork(**self._new_record(state).model_dump(), started_ns=source.started_ns)
        if all(map(only_waits, state.processes)):
            saved.waiting = sorted({listed_name(describe_process(process)) for process in state.processes})
        saved.ports = sorted({port for process in state.processes for port in process.ports})
        if any(
            (each.defence, each.action) == ("stop_processes", "stopped") for each in self._journal.findings
        ):
            saved.kept_ports = sorted(service.port for service in self._context.task.keep_services or ())
        index, copies, twins = WorkIndex(), None, {}
        try:
            async with asyncio.timeout(config.scaled("setup", COPY_SEC)):
                if services := await source.task_services():
                    running = _listed({describe_process(process) for process in services})
                    saved.missing.append(f"the state of the task's own programs ({running})")
                now = await read_kernel_state(source.sandbox)
                if altered := changed_kernel_state(source.kernel_state, now):
                    saved.missing.append(f"what the agent did to {_listed(altered)}")
                changes = await self._find_changes(state)
                if changes.sockets:
                    saved.missing.append(f"the sockets {_listed(changes.sockets)}")
                index.paths = [path for path, entry in changes.changed.items() if not entry.is_dir]
                twins = changes.hard_links()
                saved.bytes = sum(changes.changed[path].size for path in index.paths if path not in twins)
                if saved.bytes > config.save_limit_mb * 2**20:
                    saved.missing.append(
                        f"the agent's changes, whose {saved.bytes / 2**20:,.1f} MiB are over "
                        f"--bench-save-limit-mb={config.save_limit_mb}"
                    )
                else:
                    paths = changes.changed.keys() - twins.keys()
                    copies = await FileCopies.take(source.sandbox, paths, self._scratch)
                    index.unchanged, index.digests = changes.unchanged, changes.digests
                    saved.has_files, saved.left_out = True, changes.left_out
                    saved.bytes = sum(record.size for record, _ in copies.records.values())
                    saved.missing += _what_copies_lack(copies, source.workspace.ignored_folders)
        except (SandboxError, OSError, ValueError) as error:
            cause = str(error).rstrip(".") or f"it took over {config.scaled('setup', COPY_SEC):g} s"
            saved.missing.append(listed_name(f"the agent's changes, which could not be copied ({cause})"))
        order = {path: twins.get(path) for path in self._changes.changed} if self._changes else {}
        self._compressing = asyncio.create_task(asyncio.to_thread(self._store, saved, index, copies, order))

    def _store(
        self, saved: SavedWork, index: WorkIndex, copies: FileCopies | None, order: dict[str, str | None]
    ) -> None:
        """Write the archive, and then its record, without which it does not count. This blocks."""
        redacted = write_archive(self._draft, index, copies, order, self._journal.redactor, self._stop)
        if copies:
            copies.file.unlink()
        for gaps, in_logs in ((saved.missing, False), (saved.doubts, True)):
            if paths := [path for path in redacted if under(path, _AGENT_LOGS) == in_logs]:
                gaps.append(f"the secrets that were taken out of {_listed(paths)}")
        saved.sha256 = sha256_of(self._draft)
        if not self._stop.is_set():
            shutil.move(self._draft, self._journal.folder / layout.WORK)
            self._journal.write(layout.WORK_RECORD, saved.model_dump())

    async def _save_workspace(self, state: SandboxState, *, is_late: bool) -> None:
        """Write the workspace's archive and what it lacks. A lost sandbox only lengthens that list."""
        workspace, saved = state.verifier_sandbox.workspace, self._new_record(state)
        if state.processes and all(map(only_waits, state.processes)):
            saved.missing.insert(0, _left_running(state))
        is_late = is_late and not self._is_packed
        try:
            self._is_packed = self._is_packed or await workspace.pack(self._packed)
            if is_late and state.files:
                changed = changed_paths(state.files, await workspace.scan())
                if altered := [path for path in changed if path in state.files]:
                    saved.missing.append(
                        f"the agent's version of {_listed(altered)}, which changed during grading"
                    )
            self._list_changes_outside(await self._find_changes(state), saved)
        except SandboxError as error:
            saved.missing.append(f"whatever the agent changed outside the workspace ({error})")
        if not self._is_packed:
            if self._compressing is None:
                self._journal.note(f"The workspace {workspace.root or '/'} could not be saved.")
            return
        target, redactor = self._journal.folder / layout.WORKSPACE, self._journal.redactor
        if redacted := await asyncio.to_thread(compress_redacted, self._packed, target, redactor):
            saved.missing.append(f"the secrets that were taken out of {_listed(redacted)}")
        self._journal.write(layout.SAVED_STATE, saved.model_dump())

    def _list_changes_outside(self, changes: SandboxChanges, saved: SavedState) -> None:
        assert self._state is not None
        source, hints = self._state.verifier_sandbox, self._plan.hints
        elsewhere = (*source.workspace.ignored_folders, *filter(None, [saved.workspace]))
        # A folder is listed only if nothing in it changed: then it lost a file, or is itself new.
        parents = {path.rpartition("/")[0] for path in (*changes.changed, *elsewhere)}
        paths = {
            path
            for path, entry in changes.changed.items()
            if path not in parents and entry.ctime_ns <= self._ended_ns
            if not (under(path, *elsewhere) or _NO_WORK.match(path))
        }
        named = [path for path in hints.named_paths if path not in TEMPORARY_FOLDERS]
        temporary = {path for path in paths if under(path, *TEMPORARY_FOLDERS) and not under(path, *named)}
        if lasting := paths - temporary:
            saved.missing.append(f"changes outside the workspace ({_listed(lasting)})")
        if temporary:
            saved.doubts.append(f"temporary files ({_listed(temporary)})")


def _listed(names: Collection[str]) -> str:
    return listed_name(list_briefly(names))


def _left_running(state: SandboxState) -> str:
    return f"processes that the agent left running ({_listed(set(map(describe_process, state.processes)))})"


def _what_copies_lack(copies: FileCopies, unsaved_folders: Collection[str]) -> list[str]:
    """A phrase for each kind of thing among the changes that a sandbox cannot be given again."""
    records = [record for record, _ in copies.records.values()]
    kinds = {
        "the ACLs or extended attributes of": [each for each in records if each.flags & HAS_ATTRIBUTES],
        # `useradd` leaves holes in the log of logins.
        "the holes in": [
            each for each in records if each.flags & IS_SPARSE and not under(each.path, "/var/log")
        ],
        "the devices": [each for each in records if stat.S_IFMT(each.mode) not in COPIED_TYPES],
        "the agent program's own files, to which lead": [
            each for each in records if stat.S_ISLNK(each.mode) and under(each.link, *unsaved_folders)
        ],
    }
    return [f"{what} {_listed([each.path for each in found])}" for what, found in kinds.items() if found]
