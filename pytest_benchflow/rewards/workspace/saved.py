"""The stored forms of an agent's work, from which a rollout can be graded again.

`work.json` describes the agent's changes in `work.tar.gz`, and `workspace.json` the whole workspace in
`workspace.tar.gz`. Each says what of the work its archive lacks. `manifest.json` lists the artifacts.
"""

import stat
import tarfile
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import IO, Annotated, Literal, NamedTuple, Self

from pydantic import BaseModel, Field

from pytest_benchflow.core.redact import Redactor
from pytest_benchflow.core.result import FORMAT_VERSION
from pytest_benchflow.rewards.workspace.copies import copy_redacted
from pytest_benchflow.sandbox.records import Entry

MANIFEST = "manifest.json"
_NAMES_SHOWN = 3
#: A larger file is redacted on the disk, not in memory.
_IN_MEMORY_BYTES = 2**20
_Id = Annotated[int, Field(ge=0, lt=2**32)]


class SavedState(BaseModel):
    """The content of `workspace.json`: what a regrade can restore, and what it cannot."""

    schema_version: int = FORMAT_VERSION
    #: The workspace's path.
    workspace: str | None = None
    step: str | None = None
    #: Whether pre-agent hooks ran. They are Python objects, and are not stored.
    hooks: bool = False
    #: State that was not saved and that a verifier may need. Without it a low reward proves nothing.
    missing: list[str] = []
    #: State that was not saved, and that a verifier is unlikely to need.
    doubts: list[str] = []


class SavedWork(SavedState):
    """The content of `work.json`: what `work.tar.gz` holds of the agent's changes, and what it lacks."""

    #: That of the archive.
    sha256: str = ""
    #: False where the archive only lists the changed paths, as when they were over the limit.
    has_files: bool = False
    #: The size of the changed files, before compression.
    bytes: int = Field(0, ge=0, le=2**40)
    #: The sandbox's clock when the agent started, in nanoseconds.
    started_ns: int = 0
    #: The folders of package indexes and downloads that the agent changed, which are never saved.
    left_out: list[str] = []
    #: The agent's processes that only waited, such as `sleep`. A verifier that looks for them needs them.
    waiting: list[str] = []
    #: The TCP ports on which the agent's processes were listening.
    ports: list[int] = []
    #: Where some of the agent's processes were stopped, the ports of the services that the task kept.
    kept_ports: list[int] | None = None


def list_briefly(names: Collection[str]) -> str:
    """The first few names in order, for a message, as in "a, b, c and 2 more"."""
    shown = ", ".join(sorted(names)[:_NAMES_SHOWN])
    if len(names) > _NAMES_SHOWN:
        return f"{shown} and {len(names) - _NAMES_SHOWN:,} more"
    return shown


def compress_redacted(archive: Path, target: Path, redactor: Redactor) -> list[str]:
    """Write a tar as a gzipped one without secrets, and return the files that held one."""
    redacted = []
    draft = target.with_name(f".{target.name}.tmp")
    with tarfile.open(archive) as source, tarfile.open(draft, "w:gz", compresslevel=3) as saved:
        for member in source:
            reader = source.extractfile(member) if member.isreg() else None
            member.pax_headers = {}
            if add_redacted(saved, member, reader, redactor):
                redacted.append(member.name)
    draft.replace(target)
    return redacted


def add_redacted(
    tar: tarfile.TarFile, member: tarfile.TarInfo, reader: IO[bytes] | None, redactor: Redactor
) -> bool:
    """Add a member, whose content `reader` is at, without its secrets. Returns whether it had any."""
    names = member.name, member.linkname
    member.name, member.linkname = map(redactor.name, names)
    changed = False
    if reader and member.size and redactor.secrets:
        with tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES) as content:
            changed = copy_redacted(reader, content, redactor, member.size)
            member.size = content.tell()
            content.seek(0)
            tar.addfile(member, content)
    else:
        tar.addfile(member, reader)
    return changed or names != (member.name, member.linkname)


class Permissions(NamedTuple):
    """The owner, the group and the permission bits that a file had in its sandbox."""

    uid: _Id
    gid: _Id
    mode: Annotated[int, Field(ge=0, le=0o7777)]

    @classmethod
    def of(cls, entry: Entry) -> Self:
        return cls(entry.uid, entry.gid, stat.S_IMODE(entry.mode))


class ArtifactOwners(BaseModel):
    """Whose an artifact's files were, so that a sandbox with other ids can give them to the same accounts."""

    #: For each id but root's that had a name, the names to look for, in order.
    users: dict[int, list[str]] = {}
    groups: dict[int, list[str]] = {}
    #: The verifier's user, who gets the files of a user that its image lacks. None is the image's user.
    verifier: str | None = None
    #: The folders above the artifact, by their paths, for a sandbox that lacks them.
    parents: dict[str, Permissions] = {}


class SavedArtifact(BaseModel):
    """One file or folder that the task asks to have saved, and how saving it went."""

    source: str
    service: str = "main"
    #: Where the copy is, from the manifest's folder.
    destination: str
    status: Literal["ok", "missing", "failed"] = "ok"
    type: Literal["file", "directory"] | None = None
    exclude: list[str] = []
    #: Links are listed here with their targets, and never made on the host.
    links: dict[str, str] = {}
    #: Files from which a secret was taken out.
    redacted: list[str] = []
    #: Files that were over a limit, or were devices, pipes or sockets.
    left_out: list[str] = []
    #: Those of each file and folder, since the copies on the host do not keep them. "." is the artifact.
    permissions: dict[str, Permissions] = {}
    owners: ArtifactOwners = ArtifactOwners()
    problem: str | None = None


class CollectRun(BaseModel):
    """One run of a command that the task gives to prepare its artifacts."""

    command: str
    service: str = "main"
    exit_code: int | None = None
    problem: str | None = None
    output: str = ""


class ArtifactManifest(BaseModel):
    """The content of `manifest.json`: the artifacts, and the commands that ran before they were saved."""

    schema_version: int = FORMAT_VERSION
    artifacts: list[SavedArtifact] = []
    commands: list[CollectRun] = []
