"""Saving and restoring snapshots of a workspace. They are kept on the host, out of any agent's reach."""

import functools
import posixpath
import re
import secrets
from pathlib import Path
from tempfile import TemporaryDirectory
from weakref import WeakKeyDictionary

from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.sandbox.live import LiveSandbox

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")
#: For each sandbox, the path of each snapshot's archive by its name.
_archives_by_sandbox: WeakKeyDictionary[LiveSandbox, dict[str, str]] = WeakKeyDictionary()


@functools.cache
def _default_folder() -> TemporaryDirectory[str]:
    return TemporaryDirectory(prefix="benchflow-snapshots-")


def _workspace_path(sandbox: LiveSandbox, workspace: str | None) -> str:
    """Return the workspace's absolute path, ending in "/." so that it may be a link to the folder."""
    path = posixpath.normpath(posixpath.join(sandbox.workdir, workspace or "."))
    if not path.strip("/"):
        raise ConfigError("A snapshot holds a workspace, not the whole system. Name a folder such as /app.")
    return f"{path}/."


async def snapshot(
    sandbox: LiveSandbox, name: str, workspace: str | None = None, *, folder: Path | None = None
) -> str:
    """Save `workspace` (by default the workdir), and return a reference that any sandbox can restore.

    The reference is the path of a tar archive, which lasts as long as this process unless `folder` is given.
    """
    if not _NAME.fullmatch(name):
        raise ConfigError(
            f"{name!r} cannot name a snapshot. Use up to 100 letters, digits, `.`, `_` and `-`, "
            "starting with a letter or digit."
        )
    archive = Path(folder or Path(_default_folder().name, secrets.token_hex(8)), f"{name}.tar").absolute()
    await sandbox.pack(_workspace_path(sandbox, workspace), archive)
    _archives_by_sandbox.setdefault(sandbox, {})[name] = str(archive)
    return str(archive)


async def restore(sandbox: LiveSandbox, ref: str, workspace: str | None = None) -> None:
    """Make `workspace` (by default the workdir) exactly what it was in a snapshot.

    `ref` is what `snapshot` returned, or the name of one of this sandbox's snapshots.
    """
    archive = Path(_archives_by_sandbox.get(sandbox, {}).get(ref, ref))
    if not archive.is_file():
        names = ", ".join(await list_snapshots(sandbox)) or "none"
        raise ConfigError(
            f"{ref!r} is not a snapshot. Pass what `snapshot` returned, or one of its names ({names})."
        )
    await sandbox.unpack(archive, _workspace_path(sandbox, workspace))


async def list_snapshots(sandbox: LiveSandbox) -> list[str]:
    """Return the names of this sandbox's snapshots, oldest first."""
    return list(_archives_by_sandbox.get(sandbox, {}))
