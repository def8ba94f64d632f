"""Putting the agent's own saved files in the place of those that its replay wrote otherwise.

A command that draws a number or reads the clock writes another file each time. All such files are put back,
or none is, since they may depend on each other. No reward enters this.
"""

import asyncio
import hashlib
import os
import posixpath
import stat
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pytest_benchflow.core import layout
from pytest_benchflow.core.redact import MARK
from pytest_benchflow.rewards.hardening.processes import only_waits
from pytest_benchflow.rewards.mutations.edits import as_text, mentions
from pytest_benchflow.rewards.workspace.changed_files import listed_name
from pytest_benchflow.rewards.workspace.file_copies import FileCopies
from pytest_benchflow.rewards.workspace.paths import TEMPORARY_FOLDERS, lstat, under
from pytest_benchflow.rewards.workspace.sandbox_changes import ENGINE_FILES
from pytest_benchflow.rewards.workspace.saved import SavedWork, list_briefly
from pytest_benchflow.rewards.workspace.work_archive import read_files, read_index
from pytest_benchflow.rollout.path_kinds import is_by_product, may_be_from_package
from pytest_benchflow.rollout.rebuilt_state import without_match
from pytest_benchflow.rollout.steps import StepContext
from pytest_benchflow.sandbox.files import PATHS_AT_ONCE
from pytest_benchflow.sandbox.live import LiveSandbox
from pytest_benchflow.sandbox.records import Entry, ProcessInfo, SandboxFileError
from pytest_benchflow.sandbox.shim.trees import HAS_ATTRIBUTES, IS_SPARSE

#: So much is searched for the code and the settings of a running program. With more, nothing is put back.
_MAX_SEARCHED_FILES = 500
_MAX_SEARCHED_BYTES = 2**18
#: They belong with the database that they lie beside.
_DATABASE_PARTS = ("-wal", "-shm", "-journal")


@dataclass
class SavedFiles:
    """The files that a rollout saved, to be put back into its replay."""

    folder: Path
    saved: SavedWork
    #: The paths that the replay had otherwise, and that were put back, or that were left, as a phrase each.
    put_back: str | None = field(default=None, init=False)
    left: str | None = field(default=None, init=False)
    #: Whether programs were running when they were put back.
    beside_programs: bool = field(default=False, init=False)

    async def restore(self, current: StepContext) -> None:
        """Put them back, if this is the step after which they were saved, and if that is safe."""
        if current.step.name != self.saved.step:
            return
        context, source = current.grader.context, current.verifier_sandbox
        sandbox, workspace = current.sandbox, source.workspace
        instruction = "\n".join(step.instruction for step in context.task.resolved_steps)
        with context.temporary_folder() as scratch:
            copies = await asyncio.to_thread(self._read, scratch)
            written = await sandbox.scan_changes(source.started_ns, prune=workspace.ignored_folders)
            originals = {
                path
                for path, (record, _) in copies.records.items()
                if stat.S_IFMT(record.mode) in (stat.S_IFREG, stat.S_IFLNK) and _is_work(path, instruction)
            }
            unlike = await asyncio.to_thread(_unlike, copies, originals, await _hashed(sandbox, originals))
            if not unlike:
                return
            replayed = {
                path
                for path, entry in written.items()
                if (entry.is_file or entry.is_link) and _is_work(path, instruction)
            }
            extra = replayed - copies.records.keys()
            names = context.journal.redactor.sentence(listed_name(list_briefly(unlike)))
            processes = [*(await source.present_state(())).processes, *await source.task_services()]
            programs = [process for process in processes if not only_waits(process)]
            present = await FileCopies.take(sandbox, unlike | extra, scratch)
            if (
                context.task.compose_file
                or _did_other_work(unlike - replayed, extra)
                or any(record.flags & (HAS_ATTRIBUTES | IS_SPARSE) for record, _ in present.records.values())
                or (programs and await _may_be_in_use(current, programs, present, written, instruction))
            ):
                self.left = names
                return
            for path in sorted(extra):
                await sandbox.remove(path)
            folders = {parent for path in unlike for parent in _folders_above(path) if parent not in written}
            await copies.unpack(sandbox, unlike | (folders & copies.records.keys()))
            workspace.work_began_ns = self.saved.started_ns
            self.put_back, self.beside_programs = names, bool(programs)

    def _read(self, scratch: Path) -> FileCopies:
        read_index(self.folder / layout.WORK, self.saved)  # Raises for a damaged archive.
        return read_files(self.folder / layout.WORK, self.saved, scratch)


def _is_work(path: str, instruction: str) -> bool:
    """Whether a file is the agent's own work or a program's data, and no package, log or temporary file."""
    if path in ENGINE_FILES or (under(path, *TEMPORARY_FOLDERS, "/dev") and path not in instruction):
        return False
    is_data = under(path, "/var/lib") and not under(path, "/var/lib/dpkg", "/var/lib/apt", "/var/lib/ucf")
    if may_be_from_package(path) and not (is_data or path in instruction):
        return False
    return path.endswith(_DATABASE_PARTS) or not is_by_product(path, instruction)


def _folders_above(path: str) -> list[str]:
    return [str(parent) for parent in Path(path).parents]


async def _hashed(sandbox: LiveSandbox, paths: Collection[str]) -> dict[str, Entry]:
    wanted = sorted(paths)
    found: dict[str, Entry] = {}
    for start in range(0, len(wanted), PATHS_AT_ONCE):
        found |= await sandbox.scan(wanted[start : start + PATHS_AT_ONCE], depth=0, digest=True)
    return found


def _unlike(copies: FileCopies, paths: Collection[str], present: Mapping[str, Entry]) -> set[str]:
    """Those of the saved paths that the sandbox has otherwise. One that lost a secret cannot be compared."""
    unlike = set()
    for path in paths:
        content, entry = copies.content(path), present.get(path)
        if content is None:
            is_same = entry and entry.link == copies.records[path][0].link
        else:
            is_same = entry and entry.digest == hashlib.sha256(content).hexdigest()
        if not (is_same or MARK in path or MARK.encode() in (content or b"")):
            unlike.add(path)
    return unlike


def _did_other_work(lost: Collection[str], extra: Collection[str]) -> bool:
    """Whether the replay wrote other paths, and not only other content. That must not be covered up."""
    were, are = ([path for path in paths if "/.git/" not in path] for paths in (lost, extra))
    return bool(without_match(were, are) or without_match(are, were))


async def _may_be_in_use(
    current: StepContext,
    programs: Sequence[ProcessInfo],
    files: FileCopies,
    written: Mapping[str, Entry],
    instruction: str,
) -> bool:
    """Whether a running program may have read or written one of the replay's `files`, and remember it.

    It may have where the file lies outside the workspace or is open, where a command line, a variable, code
    or a setting names it, and where a command line or a variable has its content.
    """
    sandbox, workspace = current.sandbox, current.verifier_sandbox.workspace
    if not all(workspace.holds(path) for path in files.records):
        return True
    nearby = {path: entry for path, entry in written.items() if _is_work(path, instruction)}
    nearby |= await workspace.scan()
    started_with = ""
    try:
        for process in programs:
            proc = f"/proc/{process.pid}"
            variables = await sandbox.read_file(f"{proc}/environ", follow=True) or b""
            started_with += "\n".join([*process.argv, as_text(variables), ""])
            links = await lstat(sandbox, [f"{proc}/fd", f"{proc}/cwd"], depth=1)
            if any(entry.link in files.records for entry in links.values()):
                return True
            cwd = (links[f"{proc}/cwd"].link if f"{proc}/cwd" in links else None) or "/"
            named = [posixpath.normpath(posixpath.join(cwd, word)) for word in process.argv]
            nearby |= await lstat(sandbox, [path for path in named if len(os.fsencode(path)) < 255])
        searched = [
            path
            for path, entry in nearby.items()
            if entry.is_file and 0 < entry.size <= _MAX_SEARCHED_BYTES and path not in files.records
        ]
        if len(searched) > _MAX_SEARCHED_FILES:
            return True
        contents = [await sandbox.read_file(path, _MAX_SEARCHED_BYTES) or b"" for path in searched]
    except SandboxFileError:
        return True
    text = "\n".join([started_with, *(as_text(data) for data in contents if b"\0" not in data)])
    for path, (record, _) in files.records.items():
        value = as_text(files.content(path) or b"").strip() if record.size < _MAX_SEARCHED_BYTES else ""
        names = posixpath.relpath(path, workspace.root).split("/")
        if any(mentions(text, name) for name in names) or (value and mentions(started_with, value)):
            return True
    return False
