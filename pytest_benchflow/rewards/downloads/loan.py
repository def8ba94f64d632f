"""Lending a sandbox a copy of the stored downloads, for the length of one run of the verifier.

The cache only saves time, so nothing here raises: after any trouble, the verifier downloads for itself.
"""

import asyncio
import posixpath
import secrets
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from tempfile import TemporaryFile
from typing import IO, Literal

from pytest_benchflow.core.cache import locked
from pytest_benchflow.core.errors import BenchError
from pytest_benchflow.core.names import short_hash
from pytest_benchflow.rewards.downloads import store
from pytest_benchflow.rewards.downloads.store import CachedFile, DamagedCacheError, Listing
from pytest_benchflow.rewards.downloads.tools import DownloadTool, VerifierTraits, tools_called_by
from pytest_benchflow.rewards.hardening.survey import VerifierEnv
from pytest_benchflow.sandbox.live import LiveSandbox
from pytest_benchflow.sandbox.records import SandboxFileError, User

#: What a grading did with the cache, as the result records it.
CacheUse = Literal["used", "partial", "empty", "filled", "unused"]

#: More of one tool's downloads for one verifier are not kept.
MAX_LISTING_BYTES = 2**30
#: The limit on copying the downloads in or out.
COPY_SEC = 120
_TROUBLE = (BenchError, OSError, ValueError, DamagedCacheError)


@dataclass(frozen=True)
class CacheAccess:
    """Which stored downloads are a verifier's, and what a grading may do with them."""

    #: The same only for the same step of a task with the same content, on the same backend.
    key: str
    reads: bool = True
    #: The control whose grading this is. No other grading adds to the cache.
    fills_as: str | None = None


@dataclass
class _Share:
    """One tool's part of a loan."""

    tool: DownloadTool
    listing_name: str
    listing: Listing | None
    folder: str
    will_fill: bool
    was_lent: bool = False
    was_filled: bool = False


@dataclass
class DownloadsLoan:
    """The downloads that one run of the verifier was given."""

    #: The variables that lead the verifier's tools to them.
    env: dict[str, str] = field(default_factory=dict)
    shares: list[_Share] = field(default_factory=list)
    #: Set it once the verifier has ended with no download failed. A control's downloads are then stored.
    is_complete: bool = False

    @property
    def use(self) -> CacheUse:
        """What became of the loan, in one word."""
        if any(share.was_filled for share in self.shares):
            return "filled"
        lacks_some = any(share.listing is None for share in self.shares)
        if any(share.was_lent for share in self.shares):
            return "partial" if lacks_some else "used"
        return "empty" if lacks_some else "unused"


class DownloadsLender:
    """The link between one sandbox and the cache. `note` gets a sentence about each trouble."""

    def __init__(self, sandbox: LiveSandbox, note: Callable[[str], None]) -> None:
        self._sandbox, self._note = sandbox, note
        self._started_ns = 0
        #: By tool, its settings before the agent began. A sandbox that no agent works in has none.
        self._settings_before: dict[str, object] = {}

    async def take_baseline(self, env: VerifierEnv, started_ns: int) -> None:
        """Note the tools' settings, before the agent's first step."""
        if not self._started_ns:
            self._started_ns = started_ns
            for tool in tools_called_by(env):
                self._settings_before[tool.name] = await self._settings(tool, env)

    @asynccontextmanager
    async def lending(
        self, access: CacheAccess, verifier: VerifierTraits, user: User
    ) -> AsyncIterator[DownloadsLoan]:
        """Have the downloads in the sandbox during the block, which runs the verifier as `user`."""
        root = f"/.downloads-{secrets.token_hex(6)}"
        loan = DownloadsLoan()
        try:
            async with asyncio.timeout(COPY_SEC):
                loan = await self._copy_in(root, access, verifier, user)
        except _TROUBLE as error:
            self._note(f"The verifier ran without its cache, which could not be copied in. {error}".strip())
            await self._remove(root)
        try:
            yield loan
        except Exception:  # Not a cancellation, after which the sandbox is removed and may not answer.
            await self._end(loan, root, access)
            raise
        await self._end(loan, root, access)

    async def _end(self, loan: DownloadsLoan, root: str, access: CacheAccess) -> None:
        if loan.is_complete and access.fills_as:
            await self._copy_out(loan, access.fills_as)
        if loan.env:
            await self._remove(root)

    async def _settings(self, tool: DownloadTool, env: VerifierEnv) -> object:
        """Something that changes whenever one of the tool's settings does."""
        with suppress(SandboxFileError):
            entries = await self._sandbox.scan(dict.fromkeys(tool.settings(env)))
            return {
                path: (entry.mode, entry.size, entry.mtime_ns, entry.ctime_ns, entry.link)
                for path, entry in entries.items()
                if not entry.is_dir
            }
        return object()

    async def _applies(self, tool: DownloadTool, verifier: VerifierTraits) -> bool:
        before = self._settings_before.get(tool.name)
        if before is not None and before != await self._settings(tool, verifier.env):
            return False
        return await tool.can_use_cache(self._sandbox, verifier)

    async def _copy_in(
        self, root: str, access: CacheAccess, verifier: VerifierTraits, user: User
    ) -> DownloadsLoan:
        loan, image = DownloadsLoan(), self._sandbox.image
        for tool in tools_called_by(verifier.env):
            if not await self._applies(tool, verifier):
                continue
            name = f"{access.key}-{short_hash(f'{image.ref} {image.arch}', 24)}-{tool.name}"
            listing = await asyncio.to_thread(store.read_listing, name)
            # The other control may download more, and adds that to what it was lent.
            may_add = listing is None or (access.reads and access.fills_as not in listing.filled_by)
            share = _Share(tool, name, listing, f"{root}/{tool.name}", bool(access.fills_as) and may_add)
            if listing and access.reads:
                await self._lend(share, listing, user)
                share.will_fill = bool(access.fills_as) and (may_add or share.listing is None)
            if share.was_lent or share.will_fill:
                await self._sandbox.make_dir(root, mode=0o755)
                await self._sandbox.make_dir(share.folder, owner=f"{user.uid}:{user.gid}")
                loan.env |= await tool.point_at(self._sandbox, share.folder, will_fill=share.will_fill)
            loan.shares.append(share)
        return loan

    async def _lend(self, share: _Share, listing: Listing, user: User) -> None:
        """Copy in one tool's files. A listing with a damaged one is dropped, before anything is sent."""
        started_ns = self._started_ns or await self._sandbox.clock_ns()
        files = await share.tool.worth_copying(self._sandbox, listing.files, started_ns)
        if not files:
            return
        try:
            await self._sandbox.put_records(
                share.folder, lambda spool: store.write_records(files, spool, user.uid, user.gid)
            )
            share.was_lent = True
        except DamagedCacheError as error:
            self._note(f"The verifier's cached downloads for {share.tool.name} were dropped. {error}")
            await asyncio.to_thread(store.drop_listings, share.listing_name)
            share.listing = None

    async def _copy_out(self, loan: DownloadsLoan, control: str) -> None:
        try:
            async with asyncio.timeout(COPY_SEC):
                for share in loan.shares:
                    if share.will_fill:
                        await self._fill(share, control)
        except _TROUBLE as error:
            self._note(f"The verifier's downloads could not be cached. {error}".strip())

    async def _fill(self, share: _Share, control: str) -> None:
        """Store one tool's downloads. Where they cannot be kept, a listing without files says so."""
        found = await self._sandbox.scan([share.folder])
        entries = {path.removeprefix(share.folder): entry for path, entry in found.items()}
        paths = share.tool.downloads(share.folder, entries)
        if sum(entries[path].size for path in paths) > MAX_LISTING_BYTES:
            self._note(f"The verifier's downloads for {share.tool.name} are too large to cache.")
            paths = []
        with TemporaryFile() as records:
            await self._sandbox.get_records([share.folder + path for path in paths], records)
            async with locked(store.LOCK):
                share.listing = await asyncio.to_thread(_store, share, records, control)
        share.was_filled = bool(share.listing.files)

    async def _remove(self, root: str) -> None:
        with suppress(BenchError):  # A lost sandbox is for grading itself to find.
            await self._sandbox.remove(root)


def _store(share: _Share, records: IO[bytes], control: str) -> Listing:
    """Store the downloads that were fetched from a share's folder, and return their listing. This blocks."""
    files = _relative_to(share.folder, store.store_contents(records))
    if share.tool.came_from_the_task(files):
        files = []
    earlier = share.listing
    listing = Listing(
        files=files,
        filled_by=[*(earlier.filled_by if earlier else ()), control],
        created_at=earlier.created_at if earlier else time.time(),
    )
    store.write_listing(share.listing_name, listing)
    return listing


def _relative_to(folder: str, files: Sequence[CachedFile]) -> list[CachedFile]:
    """The files with paths and links that hold in any folder."""
    moved = []
    for file in files:
        changes = {"path": file.path.removeprefix(folder)}
        if file.link.startswith(f"{folder}/"):
            changes["link"] = posixpath.relpath(file.link, posixpath.dirname(file.path))
        moved.append(file.model_copy(update=changes))
    return moved
