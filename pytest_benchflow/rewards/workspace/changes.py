"""`changes.json`: what the agent added, changed and removed in the workspace."""

import asyncio
import difflib
from collections.abc import Mapping
from typing import Literal

from pydantic import BaseModel

from pytest_benchflow.core.errors import SandboxError
from pytest_benchflow.core.redact import Redactor
from pytest_benchflow.core.result import FORMAT_VERSION
from pytest_benchflow.rewards.workspace.baseline import SMALL_FILE_BYTES, Workspace
from pytest_benchflow.sandbox.records import Entry

MAX_LISTED = 1000
MAX_DIFFS = 50
MAX_DIFF_CHARS = 16_000
#: difflib's time grows with the square of the lines.
_MAX_DIFF_LINES = 3000


class FileChange(BaseModel):
    """One path that the agent added, changed or removed."""

    #: Relative to the workspace.
    path: str
    change: Literal["added", "changed", "removed"]
    kind: Literal["file", "link", "dir", "other"]
    size: int | None = None
    #: A unified diff. None for a binary or large file, and after the first `MAX_DIFFS`.
    diff: str | None = None


class Changes(BaseModel):
    """What the agent did to its workspace. Folders are listed only when empty."""

    schema_version: int = FORMAT_VERSION
    workspace: str | None
    files: list[FileChange] = []
    #: How many more changes there were.
    omitted: int = 0


def changed_paths(before: Mapping[str, Entry], after: Mapping[str, Entry]) -> list[str]:
    """The paths that were added, removed or written to, shallowest first."""
    paths = [
        path for path in before.keys() | after.keys() if not is_unchanged(before.get(path), after.get(path))
    ]
    return sorted(paths, key=lambda path: (path.count("/"), path))


def is_unchanged(old: Entry | None, new: Entry | None) -> bool:
    """Whether two scans found the same thing at a path. None means that nothing was there.

    Two folders always count as the same. A write to a file always shows, since its ctime, unlike its other
    times, cannot be set back.
    """
    if old is None or new is None:
        return old is new
    return old == new or (old.is_dir and new.is_dir) or old._replace(inode=0) == new._replace(inode=0)


async def describe_changes(workspace: Workspace, after: Mapping[str, Entry], redactor: Redactor) -> Changes:
    """List how the scan `after` differs from the workspace before the agent, with redacted diffs."""
    before = workspace.before
    paths = [path for path in changed_paths(before, after) if "__pycache__" not in path.split("/")]
    parents = {path.rpartition("/")[0] for path in (*before, *after)}
    # A folder with something in it is shown by its contents.
    paths = [path for path in paths if path not in parents or not (after.get(path) or before[path]).is_dir]
    changes = Changes(workspace=workspace.root, omitted=max(0, len(paths) - MAX_LISTED))
    for index, path in enumerate(paths[:MAX_LISTED]):
        old, new = before.get(path), after.get(path)
        relative = path[len(workspace.root or "") + 1 :]
        change = FileChange(
            path=relative.encode("utf-8", "replace").decode(),
            change=_change_type(old, new),
            kind=_entry_kind(new or before[path]),
            size=new.size if new and new.is_file else None,
        )
        texts = await _old_and_new_text(workspace, path, old, new) if index < MAX_DIFFS else None
        if texts:
            old_text, new_text = texts
            if old and new and old_text == new_text and old.mode == new.mode:
                continue
            change.diff = await asyncio.to_thread(
                _diff, change.path, redactor.text(old_text), redactor.text(new_text)
            )
        changes.files.append(change)
    return changes


def _change_type(old: Entry | None, new: Entry | None) -> Literal["added", "changed", "removed"]:
    if old is None:
        return "added"
    return "removed" if new is None else "changed"


def _entry_kind(entry: Entry) -> Literal["file", "link", "dir", "other"]:
    if entry.is_file:
        return "file"
    if entry.is_dir:
        return "dir"
    return "link" if entry.link else "other"


async def _old_and_new_text(
    workspace: Workspace, path: str, old: Entry | None, new: Entry | None
) -> tuple[str, str] | None:
    """The two texts to diff, or None unless each side is a small text file, a link or absent."""
    for entry in (old, new):
        if entry and not entry.link and (not entry.is_file or entry.size > SMALL_FILE_BYTES):
            return None
    texts = []
    for entry, is_old in ((old, True), (new, False)):
        if entry is None or entry.link:
            texts.append(f"-> {entry.link}\n" if entry else "")
            continue
        try:
            if is_old:
                data = await workspace.originals.read(path, entry)
            else:
                data = await workspace.sandbox.read_file(path, SMALL_FILE_BYTES)
        except SandboxError:
            return None
        if data is None or b"\0" in data or data.count(b"\n") > _MAX_DIFF_LINES:
            return None
        texts.append(data.decode("utf-8", "replace"))
    return texts[0], texts[1]


def _diff(name: str, old: str, new: str) -> str:
    lines = difflib.unified_diff(old.splitlines(), new.splitlines(), f"a/{name}", f"b/{name}", lineterm="")
    diff = "\n".join(lines).encode("utf-8", "replace").decode()
    return diff if len(diff) <= MAX_DIFF_CHARS else f"{diff[:MAX_DIFF_CHARS]}\n[the rest is left out]"
