"""What the agent changed among the surveyed files, and the means to undo it for as long as grading lasts."""

import stat
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from pytest_benchflow.core.errors import VerifierError
from pytest_benchflow.core.result import Finding
from pytest_benchflow.rewards.hardening.survey import Survey, VerifierEnv
from pytest_benchflow.rewards.workspace.baseline import MAX_ORIGINAL_BYTES, Originals
from pytest_benchflow.rewards.workspace.changes import same
from pytest_benchflow.sandbox.live import LiveSandbox
from pytest_benchflow.sandbox.records import Entry, SandboxFileError

MAX_TEXT_BYTES = 16 * 2**20


def cannot(defence: str, problem: str) -> VerifierError:
    return VerifierError(
        f"The defence `{defence}` could not do its work: {problem}. No reward can be trusted. Grade in a "
        f"separate sandbox, or set `{defence} = false` under [verifier.hardening].",
        kind="hardening",
    )


@dataclass(frozen=True)
class Version:
    """A file's content, or a link."""

    entry: Entry
    data: bytes = b""

    def matches(self, other: "Version") -> bool:
        return (self.entry.mode, self.entry.link, self.data) == (
            other.entry.mode,
            other.entry.link,
            other.data,
        )


async def read_version(sandbox: LiveSandbox, path: str, entry: Entry) -> Version:
    return Version(entry, await sandbox.read_file(path, MAX_ORIGINAL_BYTES) or b"" if entry.is_file else b"")


async def write_version(sandbox: LiveSandbox, path: str, version: Version | None) -> None:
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
    sandbox: LiveSandbox
    setting: VerifierEnv
    before: Survey
    after: Survey
    originals: Originals
    #: The sandbox's clock when the agent started.
    started_ns: int
    record: Callable[[Finding], None]
    #: For each file that was acted on: the defence, and the agent's version (None where it removed the file).
    undone: dict[str, tuple[str, Version | None]] = field(default_factory=dict)

    def is_agents(self, path: str, entry: Entry) -> bool:
        if path in self.before.entries:
            return not same(self.before.entries[path], entry)
        return entry.ctime_ns >= self.started_ns

    @cached_property
    def touched(self) -> dict[str, Entry]:
        """The files and links that the agent added or wrote to."""
        entries = self.after.entries.items()
        return {path: e for path, e in entries if not e.is_dir and self.is_agents(path, e)}

    def report(self, defence: str, action: str, subject: str, detail: str = "") -> None:
        self.record(Finding(defence=defence, action=action, subject=subject, detail=detail))

    async def text(self, path: str) -> str | None:
        """What a program that opens `path` reads now. None where that is not a text of a sane size."""
        try:
            data = await self.sandbox.read_file(path, MAX_TEXT_BYTES, follow=True)
        except SandboxFileError:
            return None
        return None if data is None else data.decode("utf-8-sig", "replace")

    async def original(self, defence: str, path: str) -> Version | None:
        """The file as it was before the agent, or None where there was none."""
        entry = self.before.entries.get(path)
        if entry is None or not entry.is_file:
            return Version(entry) if entry and entry.link else None
        data = await self.originals.read(path, entry)
        if data is None:
            raise cannot(
                defence, f"the agent changed {path}, and the image does not hold its earlier content"
            )
        return Version(entry, data)

    async def revert(self, defence: str, path: str, why: str, *, always: bool = False) -> None:
        """Show the verifier what was there before the agent, unless the task asks for this very file."""
        if self.setting.hints.asks_for(path) and not always:
            self.report(defence, "kept", path, f"{why}, but the instruction names it")
        else:
            await self.replace(defence, path, await self.original(defence, path), why)

    async def replace(self, defence: str, path: str, version: Version | None, why: str) -> None:
        if path in self.undone:
            return
        entry = self.after.entries.get(path)
        try:
            agents = await read_version(self.sandbox, path, entry) if entry else None
            if agents and version and agents.matches(version):
                return
            self.undone[path] = defence, agents
            await write_version(self.sandbox, path, version)
        except SandboxFileError as cause:
            raise cannot(defence, str(cause).rstrip(".")) from None
        self.report(defence, "restored" if version else "set aside", path, why)
