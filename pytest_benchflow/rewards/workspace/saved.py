"""The stored forms of an agent's work, from which a rollout can be graded again.

`workspace.tar.gz` holds the workspace, and `workspace.json` says what of the work it lacks. `manifest.json`
lists the artifacts that were collected.
"""

import re
import stat
import tarfile
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import BaseModel, Field

from pytest_benchflow.core.redact import Redactor
from pytest_benchflow.core.result import FORMAT_VERSION
from pytest_benchflow.rewards.workspace.baseline import Workspace
from pytest_benchflow.rewards.workspace.copies import copy_redacted
from pytest_benchflow.rewards.workspace.paths import TEMPORARY_FOLDERS, under
from pytest_benchflow.sandbox.records import Entry

MANIFEST = "manifest.json"
#: Changes here are not lost work: the engine or this package made them, or no program needs them.
_IGNORED_OUTSIDE = (
    "/logs",
    "/tests",
    "/verifier",
    "/solution",
    "/oracle",
    "/run",
    "/var/log",
    "/var/cache",
    "/var/lib/apt",
    "/etc/hosts",
    "/etc/hostname",
    "/etc/resolv.conf",
    "__pycache__",
    ".cache",
    ".npm",
)
_NAMES_SHOWN = 3
#: A larger file is redacted on the disk, not in memory.
_IN_MEMORY_BYTES = 2**20
_TEMPORARY_PATH = re.compile(r"/(var/)?tmp/")
_Id = Annotated[int, Field(ge=0, lt=2**32)]


class SavedState(BaseModel):
    """The content of `workspace.json`: what a regrade can restore, and what it cannot."""

    schema_version: int = FORMAT_VERSION
    #: The folder that the archive holds.
    workspace: str | None = None
    step: str | None = None
    #: Whether pre-agent hooks ran. They are Python objects, and are not stored.
    hooks: bool = False
    #: State that was not saved and that a verifier may need. Without it a low reward proves nothing.
    missing: list[str] = []
    #: State that was not saved, and that a verifier is unlikely to need.
    doubts: list[str] = []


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
            names = member.name, member.linkname
            member.name, member.linkname = map(redactor.name, names)
            member.pax_headers = {}
            with tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES) as content:
                changed = reader is not None and copy_redacted(reader, content, redactor)
                member.size = content.tell()
                content.seek(0)
                saved.addfile(member, content if reader else None)
            if changed or names != (member.name, member.linkname):
                redacted.append(member.name)
    draft.replace(target)
    return redacted


async def changes_outside(
    workspace: Workspace, during: range, named: Sequence[str], depth: int | None
) -> tuple[list[str], list[str]]:
    """Find the files outside the workspace that were written `during` a range of the sandbox's clock.

    Returns those that may matter, and then the temporary ones that are not under a path in `named`, which are
    the paths that the instruction names.
    """
    prune = [*_IGNORED_OUTSIDE, *workspace.ignored_folders]
    if workspace.root:
        prune.append(workspace.root)
    entries = await workspace.sandbox.scan(["/"], prune=prune, since_ns=during.start, depth=depth)
    entries = {path: entry for path, entry in entries.items() if entry.ctime_ns in during}
    parents = {path.rpartition("/")[0] for path in entries}
    # A changed folder is listed only if nothing in it changed: then it lost a file, or is itself new.
    # A folder that holds a pruned path is left out, since the change may lie there.
    paths = [
        path for path in entries if path not in parents and not any(under(pruned, path) for pruned in prune)
    ]
    named = [path for path in named if path not in TEMPORARY_FOLDERS]
    temporary = {path for path in paths if _TEMPORARY_PATH.match(f"{path}/") and not under(path, *named)}
    return [path for path in paths if path not in temporary], sorted(temporary)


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
