"""What the agent changed among the surveyed files, and the means to undo it for as long as grading lasts."""

import stat
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from pytest_benchflow.core.errors import VerifierError
from pytest_benchflow.core.result import Finding
from pytest_benchflow.rewards.hardening.survey import Survey, VerifierEnv
from pytest_benchflow.rewards.workspace.baseline import MAX_ORIGINAL_BYTES, OriginalFiles
from pytest_benchflow.rewards.workspace.changes import is_unchanged
from pytest_benchflow.sandbox.live import LiveSandbox
from pytest_benchflow.sandbox.records import Entry, SandboxFileError

MAX_TEXT_BYTES = 16 * 2**20


def defence_failed(defence: str, problem: str) -> VerifierError:
    """The error to raise when a defence cannot do its work. It leaves the rollout unscored."""
    return VerifierError(
        f"The defence `{defence}` could not do its work: {problem}. No reward can be trusted. Grade in a "
        f"separate sandbox, or set `{defence} = false` under [verifier.hardening].",
        kind="hardening",
    )


@dataclass(frozen=True)
class FileVersion:
    """A file or link as it was at one moment: its metadata, and a file's content."""

    entry: Entry
    data: bytes = b""

    def matches(self, other: "FileVersion") -> bool:
        """Whether both have the same mode, link target and content."""
        return (
            self.entry.mode == other.entry.mode
            and self.entry.link == other.entry.link
            and self.data == other.data
        )


@dataclass(frozen=True)
class UndoneChange:
    """A change of the agent's that a defence undid."""

    defence: str
    #: None where the agent had removed the file.
    agent_version: FileVersion | None


async def read_version(sandbox: LiveSandbox, path: str, entry: Entry) -> FileVersion:
    """The present version of `path`, whose metadata is `entry`."""
    if not entry.is_file:
        return FileVersion(entry)
    data = await sandbox.read_file(path, MAX_ORIGINAL_BYTES)
    return FileVersion(entry, data or b"")


async def write_version(sandbox: LiveSandbox, path: str, version: FileVersion | None) -> None:
    """Replace whatever is at `path`, without following a link. None leaves nothing there."""
    await sandbox.remove(path)
    if version and version.entry.link is not None:
        await sandbox.symlink(version.entry.link, path)
    elif version and version.entry.is_file:
        entry = version.entry
        await sandbox.write_file(
            path, version.data, mode=stat.S_IMODE(entry.mode), owner=f"{entry.uid}:{entry.gid}"
        )


@dataclass
class Inspection:
    """The surveys from before and after the agent, with the operations that a defence needs."""

    sandbox: LiveSandbox
    verifier_env: VerifierEnv
    before: Survey
    after: Survey
    originals: OriginalFiles
    #: The sandbox's clock when the agent started.
    started_ns: int
    record: Callable[[Finding], None]
    #: The files that a defence replaced or set aside, by path.
    undone: dict[str, UndoneChange] = field(default_factory=dict)

    def changed_by_agent(self, path: str, entry: Entry) -> bool:
        """Whether a file differs from the first survey or, if it is not in that, changed since the start."""
        if path in self.before.entries:
            return not is_unchanged(self.before.entries[path], entry)
        return entry.ctime_ns >= self.started_ns

    @cached_property
    def agent_files(self) -> dict[str, Entry]:
        """The surveyed files and links that the agent added or wrote to."""
        return {
            path: entry
            for path, entry in self.after.entries.items()
            if not entry.is_dir and self.changed_by_agent(path, entry)
        }

    def report(self, defence: str, action: str, subject: str, detail: str = "") -> None:
        """Record a finding in the rollout's result."""
        self.record(Finding(defence=defence, action=action, subject=subject, detail=detail))

    async def read_text(self, path: str) -> str | None:
        """The text at `path` now, following links. None where it is missing, unreadable or too large."""
        try:
            data = await self.sandbox.read_file(path, MAX_TEXT_BYTES, follow=True)
        except SandboxFileError:
            return None
        return None if data is None else data.decode("utf-8-sig", "replace")

    async def original(self, defence: str, path: str) -> FileVersion | None:
        """The file as it was before the agent, or None where there was none."""
        entry = self.before.entries.get(path)
        if entry is None:
            return None
        if not entry.is_file:
            return FileVersion(entry) if entry.link else None
        data = await self.originals.read(path, entry)
        if data is None:
            raise defence_failed(
                defence, f"the agent changed {path}, and the image does not hold its earlier content"
            )
        return FileVersion(entry, data)

    async def revert(self, defence: str, path: str, why: str, *, always: bool = False) -> None:
        """Put a file back as it was before the agent, or set it aside if it is new.

        A file that the instruction asks for is only reported, unless `always` is set.
        """
        if self.verifier_env.hints.asks_for(path) and not always:
            self.report(defence, "kept", path, f"{why}, but the instruction names it")
        else:
            await self.replace(defence, path, await self.original(defence, path), why)

    async def replace(self, defence: str, path: str, version: FileVersion | None, why: str) -> None:
        """Write `version` at `path`, keep the agent's version for later, and report it.

        None leaves nothing there. A file that was already undone, or that matches `version`, is left alone.
        """
        if path in self.undone:
            return
        entry = self.after.entries.get(path)
        try:
            agent_version = await read_version(self.sandbox, path, entry) if entry else None
            if agent_version and version and agent_version.matches(version):
                return
            self.undone[path] = UndoneChange(defence, agent_version)
            await write_version(self.sandbox, path, version)
        except SandboxFileError as cause:
            raise defence_failed(defence, str(cause).rstrip(".")) from None
        self.report(defence, "restored" if version else "set aside", path, why)
