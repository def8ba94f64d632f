"""The folder that the agent works in, and what it held before."""

import asyncio
import dataclasses
import posixpath
import secrets
from collections.abc import Mapping
from pathlib import Path

from pytest_benchflow.core.backend import Network, SandboxProvider
from pytest_benchflow.rewards.workspace.paths import lineage, paths_in, resolve
from pytest_benchflow.sandbox.live import LiveSandbox, start_sandbox
from pytest_benchflow.sandbox.records import Entry, SandboxFileError

#: Folders that are large, and that nobody writes by hand.
UNWATCHED = (".git", "node_modules", "site-packages", ".cache")
MAX_SAVED_BYTES = 8 * 2**30
MAX_ORIGINAL_BYTES = 256 * 2**20
SMALL_FILE_BYTES = 64 * 2**10
#: Up to this many small files are read beforehand, which spares their diffs a second sandbox.
_HELD_FILES = 100
_SYSTEM = {"bin", "boot", "dev", "etc", "lib", "lib64", "logs", "proc", "run", "sbin", "sys", "usr", "var"}


def workspace_of(workdir: str, instruction: str) -> str | None:
    """The working folder. Where that is `/`, the first folder of its own that the instruction names."""
    if workdir.strip("/"):
        return posixpath.normpath(workdir)
    tops = (lineage(path)[0] for path in paths_in(instruction) if path.count("/") > 1)
    return next((top for top in tops if top[1:] not in _SYSTEM), None)


class Originals:
    """Small files are read before the agent starts. The rest come from a second sandbox of the same image,
    which starts only when one is asked for, so an honest rollout seldom pays for it."""

    def __init__(self, provider: SandboxProvider, sandbox: LiveSandbox) -> None:
        self._provider = provider
        self._sandbox = sandbox
        self._held: dict[str, tuple[Entry, bytes]] = {}
        self._pristine: LiveSandbox | None = None

    async def hold(self, files: Mapping[str, Entry]) -> None:
        async def read(path: str, entry: Entry) -> None:
            try:
                self._held[path] = entry, await self._sandbox.read_file(path, entry.size) or b""
            except SandboxFileError:
                self._held.pop(path, None)

        await asyncio.gather(*(read(path, entry) for path, entry in files.items()))

    async def read(self, path: str, entry: Entry) -> bytes | None:
        """None for a file that set-up made or changed, and that was not held."""
        if path in self._held and self._held[path][0] == entry:
            return self._held[path][1]
        pristine = self._pristine = self._pristine or await self._start()
        found = (await pristine.scan([path], depth=0)).get(path)
        if not found or (found.size, found.mtime_ns) != (entry.size, entry.mtime_ns):
            return None
        return await pristine.read_file(path, MAX_ORIGINAL_BYTES)

    async def close(self) -> None:
        pristine, self._pristine = self._pristine, None
        if pristine:
            await pristine.stop()

    async def _start(self) -> LiveSandbox:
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
    """`foreign` are folders that hold the runner's own files, should they lie inside it."""

    def __init__(
        self, sandbox: LiveSandbox, root: str | None, originals: Originals, foreign: tuple[str, ...] = ()
    ) -> None:
        self.sandbox = sandbox
        self.root = root
        self.originals = originals
        self.foreign = foreign
        self.before: dict[str, Entry] = {}

    async def remember(self) -> None:
        self.before = await self.scan()
        small = {path: e for path, e in self.before.items() if e.is_file and e.size <= SMALL_FILE_BYTES}
        if len(small) <= _HELD_FILES:
            await self.originals.hold(small)

    async def scan(self, *, everything: bool = False) -> dict[str, Entry]:
        """What is inside it now, by paths that start with `root` even where that is a link."""
        real = await self._real_root()
        if real is None:
            return {}
        entries = await self.sandbox.scan([real], prune=self.foreign + (() if everything else UNWATCHED))
        return {f"{self.root}{path[len(real) :]}": entry for path, entry in entries.items() if path != real}

    async def pack(self, archive: Path, limit: int = MAX_SAVED_BYTES) -> bool:
        """False where there is no such folder."""
        real = await self._real_root()
        if real:
            await self.sandbox.pack(real, archive, limit=limit)
        return real is not None

    async def _real_root(self) -> str | None:
        route = (await resolve(self.sandbox, [self.root]))[self.root] if self.root else None
        return route.end if route and route.entry and route.entry.is_dir and route.end != "/" else None
