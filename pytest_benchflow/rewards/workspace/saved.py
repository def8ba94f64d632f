"""`workspace.tar.gz`, and `workspace.json`, which says what of the agent's work it does not hold."""

import re
import tarfile
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from pytest_benchflow.core.redact import Redactor
from pytest_benchflow.core.result import FORMAT_VERSION
from pytest_benchflow.rewards.workspace.baseline import Workspace
from pytest_benchflow.rewards.workspace.copies import copy_redacted
from pytest_benchflow.rewards.workspace.paths import under

#: What the engine or the runner writes, and what no program needs in order to work.
_NOISE = (
    *(
        "/logs",
        "/tests",
        "/verifier",
        "/solution",
        "/oracle",
        "/run",
        "/var/log",
        "/var/cache",
        "/var/lib/apt",
    ),
    *("/etc/hosts", "/etc/hostname", "/etc/resolv.conf", "__pycache__", ".cache", ".npm"),
)
_SCRATCH = re.compile(r"/(var/)?tmp/")


class SavedState(BaseModel):
    """What a regrade can restore, and what it cannot."""

    schema_version: int = FORMAT_VERSION
    #: The folder that the archive holds.
    workspace: str | None = None
    step: str | None = None
    #: Pre-agent hooks ran, which are Python objects and are not stored.
    hooks: bool = False
    #: State that was not saved and that a verifier may need. Without it a low reward proves nothing.
    missing: list[str] = []
    #: State that was not saved, and that a verifier is unlikely to need.
    doubts: list[str] = []


def list_briefly(names: Collection[str]) -> str:
    more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
    return ", ".join(sorted(names)[:3]) + more


def compress(archive: Path, target: Path, redactor: Redactor) -> list[str]:
    """Write a tar as a gzipped one without secrets, and return the files that held one."""
    redacted, draft = [], target.with_name(f".{target.name}.tmp")
    with tarfile.open(archive) as source, tarfile.open(draft, "w:gz", compresslevel=3) as saved:
        for member in source:
            reader = source.extractfile(member) if member.isreg() else None
            names = member.name, member.linkname
            member.name, member.linkname = map(redactor.text, names)
            member.pax_headers = {}
            with tempfile.SpooledTemporaryFile(2**20) as content:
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
    """The files outside the workspace that were written `during` these nanoseconds: those that may matter,
    and temporary ones that the instruction does not name."""
    prune = (*_NOISE, *workspace.foreign, *([workspace.root] if workspace.root else []))
    entries = await workspace.sandbox.scan(["/"], prune=prune, since_ns=during.start, depth=depth)
    entries = {path: entry for path, entry in entries.items() if entry.ctime_ns in during}
    parents = {path.rpartition("/")[0] for path in entries}
    # A folder that changed with nothing new in it lost a file, or is itself new.
    paths = [path for path in entries if path not in parents and not any(under(p, path) for p in prune)]
    named = [path for path in named if path not in ("/tmp", "/var/tmp")]
    scratch = {path for path in paths if _SCRATCH.match(f"{path}/") and not under(path, *named)}
    return [path for path in paths if path not in scratch], sorted(scratch)


MANIFEST = "manifest.json"


class SavedArtifact(BaseModel):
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
    problem: str | None = None


class CollectRun(BaseModel):
    command: str
    service: str = "main"
    exit_code: int | None = None
    problem: str | None = None
    output: str = ""


class ArtifactManifest(BaseModel):
    schema_version: int = FORMAT_VERSION
    artifacts: list[SavedArtifact] = []
    commands: list[CollectRun] = []
