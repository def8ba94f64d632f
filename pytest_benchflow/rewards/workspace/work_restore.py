"""Making the agent's saved changes again, in a fresh sandbox of the same task."""

import asyncio
import posixpath
import stat
from collections.abc import Collection
from dataclasses import dataclass, field

from pytest_benchflow.rewards.workspace.baseline import Workspace
from pytest_benchflow.rewards.workspace.file_copies import FileCopies
from pytest_benchflow.rewards.workspace.paths import lstat, under
from pytest_benchflow.rewards.workspace.sandbox_changes import (
    download_folder_of,
    ends_an_install,
    short_digests,
)
from pytest_benchflow.rewards.workspace.work_archive import WorkIndex
from pytest_benchflow.sandbox.live import LiveSandbox

#: How often a sandbox's clock is asked, a millisecond apart, whether it has ticked. A tick is at most 10 ms.
_CLOCK_POLLS = 30
#: A scan that has `/dev/shm` among its roots shows `/dev` too.
_NEVER_LISTED = ("/", "/dev")


@dataclass
class StartingDifferences:
    """The paths at which a fresh sandbox is not the one that the agent was given."""

    #: In the workspace or in what set-up wrote, or where a removal or a move cannot be made again.
    in_task: set[str] = field(default_factory=set)
    #: Elsewhere, as when the image has been built again with newer packages.
    in_system: set[str] = field(default_factory=set)


async def restore_work(
    workspace: Workspace, index: WorkIndex, copies: FileCopies, *, same_image: bool
) -> StartingDifferences:
    """Put the saved changes into the workspace's sandbox, whose baseline has been taken.

    Without `same_image`, a path outside the workspace that the agent did not leave may be new in the image.
    """
    sandbox = workspace.sandbox
    digests = await short_digests(sandbox, index.digests)
    differences = StartingDifferences(
        {path for path, was in index.digests.items() if digests.get(path) != was}
    )
    folders = {path for path, (record, _) in copies.records.items() if stat.S_ISDIR(record.mode)}
    # First, so that no link is followed where the agent has put a folder in its place.
    in_the_way = [path for path, entry in (await lstat(sandbox, folders)).items() if not entry.is_dir]
    await _remove(sandbox, in_the_way)
    removed = await _removed_paths(workspace, index, copies, folders, differences)
    in_doubt = set() if same_image else {path for path in removed if not workspace.holds(path)}
    differences.in_task |= in_doubt
    await _remove(sandbox, set(removed) - in_doubt)

    batch = set()
    for path in copies.records:
        batch.add(path)
        if ends_an_install(path):
            await copies.unpack(sandbox, batch)
            await _wait_past(sandbox, path)
            batch = set()
    await copies.unpack(sandbox, batch)
    await copies.unpack(sandbox, folders)  # Filling them has changed their times.
    return differences


async def _removed_paths(
    workspace: Workspace,
    index: WorkIndex,
    copies: FileCopies,
    folders: set[str],
    differences: StartingDifferences,
) -> list[str]:
    """What the changed folders hold that they did not when the work was saved. Adds to `differences`."""
    folders = folders | index.unchanged.keys()
    present = await lstat(workspace.sandbox, folders, depth=1)
    expected, unlike = set(copies.records), set()
    for folder, names in index.unchanged.items():
        for name, size in names.items():
            path = posixpath.join(folder, name)
            expected.add(path)
            entry = present.get(path)
            leads_to_our_mounts = any(under(ours, path) for ours in workspace.ignored_folders)
            if leads_to_our_mounts or (entry and size in (None, entry.size)):
                continue
            if entry is None:
                unlike.add(folder)
            is_tasks = folder not in present or workspace.holds(path)
            (differences.in_task if is_tasks else differences.in_system).add(path)
    # Where a file that the agent had is lacking, another name may be its new one, and no removal.
    complete = folders - unlike
    return [
        path
        for path, entry in present.items()
        if path not in expected and path not in _NEVER_LISTED and posixpath.dirname(path) in complete
        if not (stat.S_ISSOCK(entry.mode) or download_folder_of(path))
        if not under(path, *workspace.ignored_folders)
    ]


async def _remove(sandbox: LiveSandbox, paths: Collection[str]) -> None:
    last = None
    for path in sorted(paths, key=lambda path: path.split("/")):
        if last is None or not under(path, last):
            await sandbox.remove(path)
            last = path


async def _wait_past(sandbox: LiveSandbox, path: str) -> None:
    """Wait until whatever is written next counts as newer than a file."""
    written_ns = max((entry.ctime_ns for entry in (await lstat(sandbox, [path])).values()), default=0)
    for _ in range(_CLOCK_POLLS):
        if await sandbox.clock_ns() > written_ns:
            return
        await asyncio.sleep(0.001)
