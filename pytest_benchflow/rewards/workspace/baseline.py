"""The folder that the agent works in, and what it held before."""

import asyncio
import dataclasses
import posixpath
import secrets
from collections.abc import Mapping
from pathlib import Path

from pytest_benchflow.core.backend import Network, SandboxProvider
from pytest_benchflow.rewards.workspace.paths import path_prefixes, paths_in, resolve, under
from pytest_benchflow.sandbox.live import LiveSandbox, start_sandbox
from pytest_benchflow.sandbox.records import Entry, SandboxFileError

#: Folders that a scan normally leaves out, since they are large and nobody writes them by hand.
UNWATCHED = (".git", "node_modules", "site-packages", ".cache")
MAX_SAVED_BYTES = 8 * 2**30
MAX_ORIGINAL_BYTES = 256 * 2**20
SMALL_FILE_BYTES = 64 * 2**10
#: Up to this many small files are read beforehand, so that their diffs need no second sandbox.
_MAX_PRELOADED_FILES = 100
_SYSTEM_FOLDERS = {
    "bin",
    "boot",
    "dev",
    "etc",
    "lib",
    "lib64",
    "logs",
    "proc",
    "run",
    "sbin",
    "sys",
    "usr",
    "var",
}


def workspace_of(workdir: str, instruction: str) -> str | None:
    """The path of a task's workspace, which is normally the sandbox's working folder.

    Where that is `/`, it is the first top-level folder, other than the system's, in which the instruction
    names a path. None where there is no such folder.
    """
    if workdir.strip("/"):
        return posixpath.normpath(workdir)
    for path in paths_in(instruction):
        if path.count("/") > 1:
            top = path_prefixes(path)[0]
            if top.removeprefix("/") not in _SYSTEM_FOLDERS:
                return top
    return None


class OriginalFiles:
    """The content that a sandbox's files had before the agent changed them.

    Small files are read before the agent starts. The rest come from a second sandbox of the same image, which
    starts only when one is asked for, so an honest rollout seldom pays for it.
    """

    def __init__(self, provider: SandboxProvider, sandbox: LiveSandbox) -> None:
        self._provider = provider
        self._sandbox = sandbox
        self._preloaded: dict[str, tuple[Entry, bytes]] = {}
        self._image_sandbox: LiveSandbox | None = None

    async def preload(self, files: Mapping[str, Entry]) -> None:
        """Read these files now, and keep their content in memory."""

        async def read(path: str, entry: Entry) -> None:
            try:
                data = await self._sandbox.read_file(path, entry.size)
                self._preloaded[path] = (entry, data or b"")
            except SandboxFileError:
                self._preloaded.pop(path, None)

        await asyncio.gather(*(read(path, entry) for path, entry in files.items()))

    async def read(self, path: str, entry: Entry | None) -> bytes | None:
        """The content that `path` had when its metadata was `entry`, or for None that in the image.

        None for a file that set-up made or changed, unless `preload` read it beforehand.
        """
        if path in self._preloaded:
            preloaded_entry, data = self._preloaded[path]
            if preloaded_entry == entry:
                return data
        if self._image_sandbox is None:
            self._image_sandbox = await self._start_image_sandbox()
        image_sandbox = self._image_sandbox
        found = (await image_sandbox.scan([path], depth=0)).get(path)
        if not found or not found.is_file:
            return None
        if entry and (found.size, found.mtime_ns) != (entry.size, entry.mtime_ns):
            return None
        return await image_sandbox.read_file(path, MAX_ORIGINAL_BYTES)

    async def close(self) -> None:
        """Stop the second sandbox, if it was started. A later `read` starts another."""
        image_sandbox, self._image_sandbox = self._image_sandbox, None
        if image_sandbox:
            await image_sandbox.stop()

    async def _start_image_sandbox(self) -> LiveSandbox:
        """Start a sandbox of the same image, without its entrypoint, mounts, variables or sidecars."""
        spec = self._sandbox.spec
        bare = dataclasses.replace(
            spec,
            name=f"original-{secrets.token_hex(4)}",
            image=dataclasses.replace(spec.image, entrypoint=()),
            gpus=0,
            gpu_types=(),
            network=Network(),
            later_networks=(),
            env={},
            mounts=(),
            compose=None,
            keepable=False,
        )
        return await start_sandbox(self._provider, bare, lambda _: None)


class Workspace:
    """The folder of a sandbox that the agent works in, with a scan of it from before the agent.

    `root` is None where the task has no such folder. `ignored_folders` hold this package's own
    files, and scans leave them out should they lie inside it.
    """

    def __init__(
        self,
        sandbox: LiveSandbox,
        root: str | None,
        originals: OriginalFiles,
        ignored_folders: tuple[str, ...] = (),
    ) -> None:
        self.sandbox = sandbox
        self.root = root
        self.originals = originals
        self.ignored_folders = ignored_folders
        self.before: dict[str, Entry] = {}
        #: For work that was restored, and whose files have their old times, when its agent started.
        self.work_began_ns = 0

    def holds(self, path: str) -> bool:
        """Whether a path is the workspace, or lies in it."""
        return self.root is not None and under(path, self.root)

    async def take_baseline(self) -> None:
        """Scan the workspace into `before`, and read its small files if there are few of them."""
        self.before = await self.scan()
        small = {
            path: entry
            for path, entry in self.before.items()
            if entry.is_file and entry.size <= SMALL_FILE_BYTES
        }
        if len(small) <= _MAX_PRELOADED_FILES:
            await self.originals.preload(small)

    async def scan(self, *, everything: bool = False) -> dict[str, Entry]:
        """What the workspace holds now, by paths that start with `root` even where that is a link.

        `everything` includes the `UNWATCHED` folders.
        """
        real = await self._real_root()
        if real is None:
            return {}
        prune = self.ignored_folders if everything else self.ignored_folders + UNWATCHED
        entries = await self.sandbox.scan([real], prune=prune)
        return {f"{self.root}{path[len(real) :]}": entry for path, entry in entries.items() if path != real}

    async def pack(self, archive: Path, limit: int = MAX_SAVED_BYTES) -> bool:
        """Write the workspace to a tar file on the host. Returns False where there is no such folder."""
        real = await self._real_root()
        if real:
            await self.sandbox.pack(real, archive, limit=limit)
        return real is not None

    async def _real_root(self) -> str | None:
        """The folder that `root` leads to. None where it leads to no folder, or to `/`."""
        if not self.root:
            return None
        route = (await resolve(self.sandbox, [self.root]))[self.root]
        if route.entry and route.entry.is_dir and route.end != "/":
            return route.end
        return None
