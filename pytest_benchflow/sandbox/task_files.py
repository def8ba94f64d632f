"""Copying a task's own files so that every user in a sandbox can read them.

Git stores no permission but the execute bit. The others come from the umask of whoever checked the task out,
and must not change a result.
"""

import shutil
import stat
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from pytest_benchflow.sandbox.live import LiveSandbox
from pytest_benchflow.sandbox.shim.folders import folder_to_records
from pytest_benchflow.sandbox.shim.trees import EMPTY_FIRST, KEEP_MODE, KEEP_OWNER, TreeRecord


def readable_mode(mode: int) -> int:
    """A file's or a folder's mode, with leave for everyone to read it, and to run it if its owner may."""
    return mode | (0o555 if mode & stat.S_IXUSR else 0o444)


async def upload_task_files(
    sandbox: LiveSandbox,
    source: Path,
    target: str,
    *,
    owner: str | None = None,
    ignore: Callable[[Path], bool] | None = None,
    empty_first: bool = False,
) -> None:
    """Copy a task's folder into `target` as `LiveSandbox.upload` does, but readable by everyone."""
    user = await sandbox.resolve_user(owner) if owner else None
    uid, gid = (user.uid, user.gid) if user else (0, 0)

    def adjust(record: TreeRecord) -> TreeRecord:
        flags = EMPTY_FIRST if empty_first and not record.path else KEEP_MODE | KEEP_OWNER
        return replace(record, mode=readable_mode(record.mode), uid=uid, gid=gid, flags=flags)

    await sandbox.put_records(target, partial(folder_to_records, source, adjust=adjust, ignore=ignore))


def copy_task_files(source: Path, target: Path) -> None:
    """Copy a task's folder into the host's folder `target`, readable by everyone. Links stay links."""
    shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True)
    for path in (target, *target.rglob("*")):
        if not path.is_symlink():
            path.chmod(readable_mode(path.stat().st_mode))
