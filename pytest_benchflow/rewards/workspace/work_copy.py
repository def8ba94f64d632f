"""Copying all that the agent changed, anywhere in its sandbox, into a fresh sandbox of the same task.

This happens only on a doubt, and so after the verifier has run. A file's ctime, which nothing in a sandbox
can set back, tells the agent's changes from the verifier's.
"""

import asyncio
from collections.abc import Mapping
from pathlib import Path
from posixpath import dirname

from pytest_benchflow.rewards.workspace.checkpoint import Checkpoint
from pytest_benchflow.rewards.workspace.file_copies import FileCopies
from pytest_benchflow.rewards.workspace.paths import lstat, path_prefixes, under
from pytest_benchflow.rewards.workspace.saved import list_briefly
from pytest_benchflow.sandbox.live import LiveSandbox
from pytest_benchflow.sandbox.records import Entry, TooLargeError

MAX_WORK_BYTES = 2 * 2**30
#: The verifier's own folders, which each grading makes anew.
_NOT_WORK = ("/tests", "/verifier", "/logs/verifier")


async def changed_since(sandbox: LiveSandbox, since_ns: int) -> dict[str, Entry]:
    """All that has been written in a sandbox since a time on its clock, but for the verifier's folders."""
    return await sandbox.scan_changes(since_ns, prune=_NOT_WORK)


async def compare_with_fresh(
    source: LiveSandbox, fresh: LiveSandbox, since_ns: int
) -> tuple[dict[str, Entry], dict[str, Entry], dict[str, Entry]]:
    """All that `source` has gained since a time, and what its changed folders hold there and in `fresh`."""
    changed = await changed_since(source, since_ns)
    folders = [path for path, entry in changed.items() if entry.is_dir]
    listings = await asyncio.gather(lstat(source, folders, depth=1), lstat(fresh, folders, depth=1))
    here, there = (
        {path: entry for path, entry in each.items() if not under(path, *_NOT_WORK)} for each in listings
    )
    # What lies in a folder that was renamed keeps its old ctime.
    for path, entry in here.items():
        if entry.ctime_ns < since_ns and _differs(entry, there.get(path)):
            changed |= await source.scan([path])
    return changed, here, there


async def copy_work(checkpoint: Checkpoint, started_ns: int, target: LiveSandbox, folder: Path) -> bool:
    """Give `target` the files that the checkpoint's sandbox had when that was taken.

    The agent began at `started_ns`. The copies pass through `folder`, on the host. This raises
    `TooLargeError` for work that cannot be copied whole. It returns False where the copy may not be exact:
    outside the workspace, a file of the task's has changed since, and the agent may have changed it first.
    """
    source = checkpoint.workspace.sandbox
    await _check_nothing_is_lost(checkpoint, started_ns)
    changed, here, there = await compare_with_fresh(source, target, started_ns)
    work = {path: entry for path, entry in changed.items() if entry.ctime_ns <= checkpoint.taken_ns}
    if sum(entry.size for entry in work.values()) > MAX_WORK_BYTES:
        raise TooLargeError(f"The agent changed over {MAX_WORK_BYTES >> 30} GiB.")

    removed = _removed(checkpoint, here, there)
    written_since = [path for path, entry in changed.items() if path not in work and not entry.is_dir]
    in_doubt = (await lstat(target, written_since)).keys() | (there.keys() - here.keys() - removed)
    in_doubt -= checkpoint.entries.keys() | checkpoint.top_level
    for path in sorted(await lstat(target, removed), reverse=True):
        await target.remove(path)
    # The folders above come too, for their owners and modes.
    above = {parent for path in work for parent in path_prefixes(path)}
    copies = await FileCopies.take(source, (work.keys() | (above & changed.keys())) - {"/"}, folder)
    try:
        await copies.unpack(target)
    finally:
        copies.file.unlink()
    await checkpoint.copies.unpack(target)
    return all(under(path, *_NOT_WORK) or "/__pycache__/" in path for path in in_doubt)


async def _check_nothing_is_lost(checkpoint: Checkpoint, started_ns: int) -> None:
    """Raise if the verifier has altered a file of the agent's that the checkpoint had no room for."""
    lost = []
    for path in await checkpoint.changed_since():
        entry = checkpoint.entries.get(path)
        was_agents = entry is not None and entry.is_file and entry.ctime_ns >= started_ns
        if was_agents and path not in checkpoint.copies.records:
            lost.append(path)
    if lost:
        raise TooLargeError(f"The verifier altered {list_briefly(lost)}, of which there is no copy.")


def _differs(entry: Entry, other: Entry | None) -> bool:
    if other is None:
        return True
    return entry.is_file and (entry.size, entry.mtime_ns) != (other.size, other.mtime_ns)


def _removed(checkpoint: Checkpoint, here: Mapping[str, Entry], there: Mapping[str, Entry]) -> set[str]:
    """What the agent removed. `here` and `there` list the changed folders in its sandbox and a fresh one.

    Outside the workspace, a removal from a folder that the verifier has also changed may be the verifier's,
    as when it upgrades a library, and does not count.
    """
    workspace = checkpoint.workspace
    removed = workspace.before.keys() - checkpoint.entries.keys()
    for path in there.keys() - here.keys() - checkpoint.entries.keys():
        parent = here.get(dirname(path))
        in_workspace = workspace.root is not None and under(path, workspace.root)
        if dirname(path) == "/":
            removed |= {path} - checkpoint.top_level
        elif in_workspace or (parent and parent.ctime_ns <= checkpoint.taken_ns):
            removed.add(path)
    return {path for path in removed if not under(path, *_NOT_WORK)}
