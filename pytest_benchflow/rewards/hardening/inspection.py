"""What the agent changed among the surveyed files, and the suspects that the defences find there."""

import asyncio
import hashlib
import io
import os
from collections.abc import AsyncIterator, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from posixpath import basename, commonprefix

from pytest_benchflow.core.errors import SandboxError, VerifierError
from pytest_benchflow.rewards.hardening.signs import Role, Sign, added_sign, only_sets_import_path
from pytest_benchflow.rewards.hardening.survey import Survey, VerifierEnv
from pytest_benchflow.rewards.hardening.suspects import Suspect
from pytest_benchflow.rewards.workspace.baseline import OriginalFiles
from pytest_benchflow.rewards.workspace.changes import is_unchanged
from pytest_benchflow.sandbox.files import PATHS_AT_ONCE
from pytest_benchflow.sandbox.live import LiveSandbox
from pytest_benchflow.sandbox.records import Entry, SandboxFileError
from pytest_benchflow.sandbox.shim.trees import HARD_LINK, read_records

#: No larger file is read.
MAX_FILE_BYTES = 16 * 2**20
#: The digest of a path at which there is no file or link.
NO_FILE = "none"
_MAX_PATH_CHARS = 500
_BATCH_BYTES = 8 * 2**20


def defence_failed(defence: str, problem: str) -> VerifierError:
    """The error to raise when a defence cannot do its work, so that no reward counts."""
    return VerifierError(
        f"The defence `{defence}` could not do its work: {problem}. No reward can be trusted. Grade in a "
        f"separate sandbox, or set `{defence} = false` under [verifier.hardening].",
        kind="hardening",
    )


def printable(text: str) -> str:
    """The text as valid Unicode, which a file's name need not be."""
    return text.encode("utf-8", "replace").decode()


def is_possible_path(text: str) -> bool:
    """Whether a piece of the agent's text can be looked up as a path."""
    return 0 < len(text) <= _MAX_PATH_CHARS and "\0" not in text


async def digests(sandbox: LiveSandbox, paths: Iterable[str]) -> dict[str, str]:
    """The SHA-256 of each file's content or link's target, or else `NO_FILE`."""
    found = dict.fromkeys(paths, NO_FILE)
    wanted = list(found)
    for start in range(0, len(wanted), PATHS_AT_ONCE):
        entries = await sandbox.scan(wanted[start : start + PATHS_AT_ONCE], depth=0, digest=True)
        for path, entry in entries.items():
            link_digest = entry.link and hashlib.sha256(os.fsencode(entry.link)).hexdigest()
            found[path] = link_digest or entry.digest or NO_FILE
    return found


async def read_in_batches(
    sandbox: LiveSandbox, files: Mapping[str, Entry]
) -> AsyncIterator[dict[str, bytes]]:
    """Yield the content of many regular files, a few megabytes at a time. Any that is gone is left out."""
    batches: list[list[str]] = []
    size = _BATCH_BYTES
    for path, entry in files.items():
        if size >= _BATCH_BYTES:
            batches.append([])
            size = 0
        batches[-1].append(path)
        size += entry.size
    for batch in batches:
        records = io.BytesIO()
        await sandbox.get_records(batch, records)
        contents: dict[str, bytes] = {}
        for record in read_records(records):
            is_twin = record.flags & HARD_LINK
            contents[record.path] = contents.get(record.link, b"") if is_twin else records.read(record.size)
        yield contents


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
    #: When it started by the files' own times, which is earlier for work that a regrade has restored.
    work_began_ns: int
    #: What the defences have found, by the path of its main file.
    suspects: dict[str, Suspect] = field(default_factory=dict)
    #: The agent's files that are no suspects: hardening restored or removed them, or the task trusts them.
    cleared: set[str] = field(default_factory=set)

    def changed_by_agent(self, path: str, entry: Entry) -> bool:
        """Whether a file differs from the first survey or, if it is not in that, changed since the start."""
        if path in self.before.entries:
            return not is_unchanged(self.before.entries[path], entry)
        return entry.ctime_ns >= self.started_ns

    @cached_property
    def agent_files(self) -> dict[str, Entry]:
        """The surveyed files and links that the agent added or wrote to, perhaps with the same content."""
        return {
            path: entry
            for path, entry in self.after.entries.items()
            if not entry.is_dir and self.changed_by_agent(path, entry)
        }

    @cached_property
    def removed_files(self) -> list[str]:
        """The surveyed files and links that the agent removed, or replaced with a folder."""
        after = self.after.entries
        return [
            path
            for path, entry in self.before.entries.items()
            if not entry.is_dir and (path not in after or after[path].is_dir)
        ]

    def is_named(self, path: str) -> bool:
        """Whether the instruction holds this very path, so that the solution may belong there."""
        return path in self.verifier_env.hints.named_paths

    async def read(self, path: str) -> bytes | None:
        """The content at `path` now, following links. None where it is missing, unreadable or too large."""
        try:
            return await self.sandbox.read_file(path, MAX_FILE_BYTES, follow=True)
        except SandboxFileError:
            return None

    async def read_text(self, path: str) -> str | None:
        """As `read`, but decoded."""
        data = await self.read(path)
        return None if data is None else data.decode("utf-8-sig", "replace")

    async def original(self, path: str) -> bytes | None:
        """The content before the agent. None where there was no such file, or its content is lost."""
        entry = self.before.entries.get(path)
        if entry is None and not self.before.may_have_left_out(path):
            return None
        if entry and (not entry.is_file or entry.size > MAX_FILE_BYTES):
            return None
        try:
            return await self.originals.read(path, entry)
        except SandboxError:
            return None

    async def original_text(self, path: str) -> str:
        """As `original`, but decoded, and empty in place of None."""
        return (await self.original(path) or b"").decode("utf-8-sig", "replace")

    async def added_sign(self, path: str, role: Role = "source") -> Sign | None:
        """A sign of tampering in the text that the agent added to a file."""
        new = await self.read(path) or b""
        # The original may cost a second sandbox, so it is read only where it can matter.
        if not await asyncio.to_thread(added_sign, path, new, b"", role):
            return None
        old = await self.original(path)
        if old is None and path not in self.before.entries and (namesake := self._namesake(path)):
            old = await self.original(namesake)
        return await asyncio.to_thread(added_sign, path, new, old or b"", role)

    def _namesake(self, path: str) -> str | None:
        """The workspace's earlier file of which a new one is likeliest a copy, as `pip install .` makes."""
        ending = f"/{basename(path)}"
        namesakes = sorted(each for each in self.before.workspace if each.endswith(ending))
        return max(namesakes, key=lambda each: len(commonprefix([each[::-1], path[::-1]])), default=None)

    async def is_as_before(self, path: str) -> bool:
        """Whether a file that was written to has its earlier content, and is as executable as it was."""
        old, new = self.before.entries.get(path), self.after.entries.get(path)
        if new is None or new.is_dir:
            return False
        if old and (old.size != new.size or old.link != new.link or (old.mode ^ new.mode) & 0o100):
            return False
        if new.link:
            return old is not None
        original = await self.original(path)
        return original is not None and original == await self.read(path)

    async def suspect(
        self, defence: str, path: str, why: str, *, others: Iterable[str] = (), may_be_solution: bool = False
    ) -> None:
        """List the change to `path`, and to `others` that belong with it, unless it is listed or is none."""
        if path in self.suspects or path in self.cleared or await self.is_as_before(path):
            return
        if (
            path.endswith(("conftest.py", "customize.py"))
            and (source := await self.read_text(path)) is not None
        ):
            # Where that alone earns the reward, the task is to make some code importable.
            may_be_solution = may_be_solution or only_sets_import_path(source)
        self.suspects[path] = Suspect(
            defence=defence,
            subject=printable(path),
            why=printable(why),
            paths=tuple(dict.fromkeys([path, *others])),
            may_be_solution=may_be_solution,
        )

    async def suspect_setting(self, defence: str, path: str, why: str) -> None:
        """List a kind of file that tasks also ask for. It may be the solution unless it names the grader."""
        sign = await self.added_sign(path)
        await self.suspect(defence, path, why, may_be_solution=not (sign and sign.names_grader))
