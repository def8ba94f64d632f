"""Reading what an agent did in one step, from the best of what its rollout stored."""

import posixpath
import tarfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pytest_benchflow.core import layout
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.records import read_record
from pytest_benchflow.rewards.workspace.baseline import UNWATCHED
from pytest_benchflow.rewards.workspace.changed_files import CHANGED_FILES, listed_name
from pytest_benchflow.rewards.workspace.changes import MAX_DIFF_CHARS, Changes, FileChange
from pytest_benchflow.rewards.workspace.paths import path_prefixes, under
from pytest_benchflow.rewards.workspace.saved import (
    MANIFEST,
    ArtifactManifest,
    SavedArtifact,
    SavedState,
    list_briefly,
)

#: A larger file is left out, since a pinned solution is meant to be committed.
MAX_FILE_BYTES = 50 * 2**20
_SAVE_IT = "Run with --bench-save-workspace to keep them."


@dataclass(frozen=True)
class PathChange:
    """What became of one path in the sandbox."""

    kind: Literal["file", "link", "folder", "removed", "diff"]
    #: A file's content, or the unified diff to apply to it.
    data: bytes = b""
    mode: int = 0o644
    #: Where a link leads.
    target: str = ""
    #: The size that a file has after its diff.
    size: int = 0


@dataclass
class StepWork:
    """The work of one step, as far as it was stored."""

    #: By absolute path.
    changes: dict[str, PathChange] = field(default_factory=dict)
    #: Folders that are removed first, since `changes` holds all that was in them.
    replaced: list[str] = field(default_factory=list)
    #: Sentences on what is known to be lacking, each with its remedy.
    missing: list[str] = field(default_factory=list)
    #: Sentences on what may be lacking.
    doubts: list[str] = field(default_factory=list)


def read_work(rollout: Path, step: str | None, whole: Sequence[str] = ()) -> StepWork:
    """Read a step's work. The paths in `whole` are taken entire from the step's saved workspace.

    Each changed file comes from the first of these that has it: `changes.tar.gz`, `workspace.tar.gz`, the
    artifacts, and its diff.
    """
    folder = rollout / layout.STEPS_DIR / step if step else rollout
    if not (folder / layout.CHANGES).is_file():
        raise ConfigError(
            f"{folder}: has no {layout.CHANGES}, so no work was stored. "
            "Give a rollout of ours that got as far as grading."
        )
    listing = read_record(folder / layout.CHANGES, Changes)
    root = listing.workspace or "/"
    saved = _saved_state(rollout, step)
    work = StepWork()
    if (folder / CHANGED_FILES).is_file():
        work.changes = _read_archive(folder / CHANGED_FILES, root, lambda _: True, work)
    exact = {listed_name(path) for path in work.changes}
    removed = [listed_name(path) for path, change in work.changes.items() if change.kind != "folder"]
    wanted = {_absolute(root, change.path): change for change in listing.files}
    wanted = {
        path: change for path, change in wanted.items() if path not in exact and not under(path, *removed)
    }
    if saved:
        _add_from_workspace(
            work, rollout / layout.WORKSPACE, root, wanted, [_absolute(root, p) for p in whole]
        )
    _add_artifacts(work, folder / layout.ARTIFACTS_DIR, listing.workspace, wanted)
    _add_from_diffs(work, wanted)
    _describe_gaps(work, listing, saved)
    return work


def saved_workspace(rollout: Path) -> SavedState | None:
    """The record of the rollout's saved workspace, or None where that was not saved."""
    if (rollout / layout.WORKSPACE).is_file() and (rollout / layout.SAVED_STATE).is_file():
        return read_record(rollout / layout.SAVED_STATE, SavedState)
    return None


def _saved_state(rollout: Path, step: str | None) -> SavedState | None:
    saved = saved_workspace(rollout)
    return saved if saved and saved.step == step else None


def _absolute(root: str, name: str) -> str:
    return "/" + posixpath.normpath(posixpath.join("/", root, name)).lstrip("/")


def _read_archive(
    archive: Path, root: str, is_wanted: Callable[[str], bool], work: StepWork
) -> dict[str, PathChange]:
    found = {}
    with tarfile.open(archive) as tar:
        for member in tar:
            path = _absolute(root, member.name)
            if path == root or not is_wanted(path):
                continue
            if member.size > MAX_FILE_BYTES:
                work.missing.append(_too_large(path))
            elif member.isdir():
                found[path] = PathChange("folder", mode=member.mode)
            elif member.issym():
                found[path] = PathChange("link", target=member.linkname)
            elif member.ischr():
                found[path] = PathChange("removed")
            elif (member.isreg() or member.islnk()) and (content := tar.extractfile(member)):
                found[path] = PathChange("file", content.read(), member.mode)
    return found


def _too_large(path: str) -> str:
    return f"{path} is over {MAX_FILE_BYTES >> 20} MiB. Have solve.sh make it."


def _add_from_workspace(
    work: StepWork, archive: Path, root: str, wanted: dict[str, FileChange], whole: list[str]
) -> None:
    """Take the wanted paths that the saved workspace has, and all that lies under the `whole` ones."""
    present = {root}

    def is_wanted(path: str) -> bool:
        present.add(listed_name(path))
        return listed_name(path) in wanted or under(path, *whole)

    found = _read_archive(archive, root, is_wanted, work)
    if absent := [path for path in whole if listed_name(path) not in present]:
        raise ConfigError(f"{archive}: does not hold {absent[0]}. Give --include a path in {root}.")
    work.changes = {path: change for path, change in work.changes.items() if not under(path, *whole)} | found
    work.replaced = whole
    for path, change in list(wanted.items()):
        if change.change == "removed":
            gone = (each for each in path_prefixes(path) if under(each, root) and each not in present)
            work.changes[next(gone, path)] = PathChange("removed")
        if change.change == "removed" or (path in present and change.kind != "other"):
            del wanted[path]


def _add_artifacts(work: StepWork, folder: Path, root: str | None, wanted: dict[str, FileChange]) -> None:
    """Take the artifacts' files that are still wanted, and all that lie outside the workspace."""
    if not (folder / MANIFEST).is_file():
        return
    for artifact in read_record(folder / MANIFEST, ArtifactManifest).artifacts:
        if artifact.status != "ok":
            continue
        if artifact.service != "main":
            work.missing.append(
                f"{artifact.source} is in the service {artifact.service}. Have solve.sh bring that about."
            )
            continue
        for path, change in _artifact_changes(folder, artifact, work).items():
            if wanted.pop(listed_name(path), None) or not (root and under(path, root)):
                work.changes[path] = change


def _artifact_changes(folder: Path, artifact: SavedArtifact, work: StepWork) -> dict[str, PathChange]:
    copy = folder / artifact.destination
    changes = {
        _absolute(artifact.source, name): PathChange("link", target=to) for name, to in artifact.links.items()
    }
    for file in (copy, *copy.rglob("*")):
        name = file.relative_to(copy).as_posix()
        path = _absolute(artifact.source, name)
        if not file.is_file() or not file.resolve().is_relative_to(folder.resolve()):
            continue
        if file.stat().st_size > MAX_FILE_BYTES:
            work.missing.append(_too_large(path))
        else:
            known = artifact.permissions.get(name)
            changes[path] = PathChange("file", file.read_bytes(), known.mode if known else 0o644)
    return changes


def _add_from_diffs(work: StepWork, wanted: dict[str, FileChange]) -> None:
    lost, guessed = [], []
    for path, listed in wanted.items():
        change = _change_from_diff(listed)
        if change is None:
            lost.append(path)
            continue
        work.changes[path] = change
        if change.kind in ("file", "diff"):
            guessed.append(path)
    if lost:
        work.missing.append(f"The content of {list_briefly(lost)} was not stored. {_SAVE_IT}")
    if guessed:
        work.doubts.append(
            f"Only a diff was stored of {list_briefly(guessed)}. A changed file keeps its mode, "
            "and a new one is executable if it starts with #!."
        )


def _change_from_diff(listed: FileChange) -> PathChange | None:
    """What an entry of `changes.json` says by itself. A diff has no line ends, so the size decides."""
    if listed.change == "removed":
        return PathChange("removed")
    if listed.kind == "dir":
        return PathChange("folder", mode=0o755)
    if listed.diff is None or len(listed.diff) > MAX_DIFF_CHARS or "\ufffd" in listed.diff:
        return None
    added = [line[1:] for line in listed.diff.split("\n")[2:] if line.startswith("+")]
    if listed.kind == "link":
        return PathChange("link", target=added[0].removeprefix("-> ")) if added else None
    if listed.change == "changed":
        return PathChange("diff", f"{listed.diff}\n".encode(), size=listed.size or 0) if listed.diff else None
    for end in ("\n", "\r\n"):
        for text in (end.join(added) + end, end.join(added)):
            if len(data := text.encode()) == listed.size:
                return PathChange("file", data, 0o755 if text.startswith("#!") else 0o644)
    return None


def _describe_gaps(work: StepWork, listing: Changes, saved: SavedState | None) -> None:
    include = "--include PATH pins a folder whole" + (
        "" if saved else ", after a run with --bench-save-workspace"
    )
    if listing.omitted and listing.workspace not in work.replaced:
        work.missing.append(f"{listing.omitted:,} more changes were not listed. {include}.")
    if saved:
        by_hand = "Add to solve.sh the commands that matter, from trajectory/events.jsonl."
        work.missing += [f"Not stored: {what}. {by_hand}" for what in saved.missing]
        work.doubts += [f"Not stored: {what}." for what in saved.doubts]
    else:
        where = f"outside {listing.workspace}" if listing.workspace else "to files, as there is no workspace,"
        work.doubts.append(
            f"Changes {where} are stored only as artifacts, and running services never. Add any that matter "
            "to solve.sh, from trajectory/events.jsonl. A run with --bench-save-workspace names them."
        )
    if listing.workspace and not work.replaced:
        work.doubts.append(f"Changes in {', '.join(UNWATCHED)} are not listed. {include}.")
