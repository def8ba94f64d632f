"""Reading, writing, copying and scanning the files of a live sandbox.

The shim does the work, so no program of the image takes part. Where the last name of a path is a link, it is
not followed.
"""

import asyncio
import dataclasses
import os
import posixpath
import stat
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from contextlib import aclosing
from itertools import takewhile
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, TypeVar

from pytest_benchflow.sandbox.mount_table import SHARED_MEMORY, writable_mounts
from pytest_benchflow.sandbox.records import Entry, SandboxFileError, TooLargeError, User
from pytest_benchflow.sandbox.shim import trees
from pytest_benchflow.sandbox.shim.channel import CHUNK, OUTPUT, Channel, decode
from pytest_benchflow.sandbox.shim.connection import MOUNTS_FOLDER
from pytest_benchflow.sandbox.shim.folders import folder_to_records, records_to_folder
from pytest_benchflow.sandbox.shim.trees import EMPTY_FIRST, KEEP_MODE, KEEP_OWNER, TreeRecord
from pytest_benchflow.sandbox.users import UserAccounts

READ_LIMIT = 64 << 20
DOWNLOAD_LIMIT = 1 << 30
PACK_LIMIT = 16 << 30

_T = TypeVar("_T")
_SPOOL_MEMORY_BYTES = 1 << 20
#: So many of the longest paths fit in one request.
PATHS_AT_ONCE = 1000
#: As many of the longest names as a scan may find.
_MAX_NAMES_BYTES = 256 * trees.MAX_RECORDS
# The options of a scan, as pack.c numbers them.
_DIGEST = 1
_ONLY_FOLDERS = 2
_WITH_LISTINGS = 4
# Linux's numbers, whatever the host is.
_ENOENT = 2
_EIO = 5
_ENOTDIR = 20
_MISSING_ERRNOS = (_ENOENT, _ENOTDIR)
#: From this number on, macOS and Linux give errors different meanings, so `os.strerror` may be wrong.
_FIRST_UNPORTABLE_ERRNO = 35
#: An exit code above this means that a signal ended the process.
_SIGNAL_CODES_ABOVE = 128
_CAUSES = {
    11: "The sandbox can start no more processes",
    22: "Not a regular file, or an owner that the sandbox cannot have",
    36: "File name too long",
    39: "Directory not empty",
    40: "It is a link, or lies behind one, which is not followed",
    122: "Disk quota exceeded",
}


class SandboxFiles:
    """The file operations of a `LiveSandbox`.

    Relative paths start at `workdir`. An `owner` is a user as `exec` takes it, and None is root.
    """

    def __init__(self, channel: Channel, workdir: str, mounts: Iterable[str]) -> None:
        #: The folder that commands and relative paths start in.
        self.workdir = workdir
        self._channel = channel
        #: The shim's number for the private view that operations run in, or 0 for the sandbox itself.
        self._view = 0
        self._unscanned = ("/proc", "/sys", "/dev", MOUNTS_FOLDER, *mounts)
        self._accounts = UserAccounts(self)
        #: A time on its clock at which the sandbox did not exist yet, or 0 where none is known.
        self._made_after_ns = 0
        self._writable: tuple[list[str], list[str]] | None = None

    async def read_file(self, path: str, limit: int = READ_LIMIT, *, follow: bool = False) -> bytes | None:
        """Return a file's bytes, or None if it is missing.

        It raises `SandboxFileError` for a special file, or for a link unless `follow` is set, and
        `TooLargeError` for a file of over `limit` bytes.
        """
        data = bytearray()
        try:
            async with aclosing(
                self._run_operation("read", self._absolute(path), limit + 1, follow)
            ) as chunks:
                async for chunk in chunks:
                    data += chunk
                    if len(data) > limit:
                        raise TooLargeError(f"{path} in the sandbox is over the limit of {limit:,} bytes.")
        except SandboxFileError as error:
            if error.errno in _MISSING_ERRNOS:
                return None
            raise
        return bytes(data)

    async def write_file(
        self, path: str, data: bytes | str, *, mode: int = 0o644, owner: str | int | None = None
    ) -> None:
        """Write a file, replacing what is there. Missing folders are made, for the same owner."""
        content = data.encode("utf-8", "replace") if isinstance(data, str) else data
        await self._create(path, stat.S_IFREG | mode, owner, content=content)

    async def make_dir(
        self, path: str, *, mode: int | None = None, owner: str | int | None = None, empty: bool = False
    ) -> None:
        """Make a folder, and any missing folders above it.

        An existing folder keeps its mode and owner, unless they are given. With `empty` it is as if new: its
        content is removed, and a link in its place is replaced.
        """
        flags = 0
        if empty:
            flags = EMPTY_FIRST
        else:
            if mode is None:
                flags |= KEEP_MODE
            if owner is None:
                flags |= KEEP_OWNER
        permissions = 0o755 if mode is None else mode
        await self._create(path, stat.S_IFDIR | permissions, owner, flags)

    async def symlink(self, target: str, path: str, *, owner: str | int | None = None) -> None:
        """Make `path` a symbolic link to `target`."""
        await self._create(path, stat.S_IFLNK | 0o777, owner, link=target)

    async def remove(self, path: str) -> None:
        """Remove a file, a link or a whole folder. A missing one is no error."""
        await self._run_without_output("remove", self._absolute(path))

    async def rename(self, source: str, target: str) -> None:
        """Move a file or folder from `source` to `target`."""
        await self._run_without_output("rename", self._absolute(source), self._absolute(target))

    async def chown(self, path: str, user: str | int) -> None:
        """Make `user` the owner of `path` and of everything under it."""
        owner = await self._resolve_owner(user)
        await self._run_without_output("chown", self._absolute(path), owner.uid, owner.gid)

    async def upload(
        self,
        source: Path,
        target: str,
        *,
        owner: str | int | None = None,
        ignore: Callable[[Path], bool] | None = None,
        replace: bool = False,
    ) -> None:
        """Copy a host file to `target`, or a host folder's content into it.

        `ignore` is asked about each path under `source`. `replace` first clears what is at `target`.
        """
        user = await self._resolve_owner(owner)

        def adjust(record: TreeRecord) -> TreeRecord:
            flags = EMPTY_FIRST if replace and not record.path else KEEP_MODE | KEEP_OWNER
            return dataclasses.replace(record, uid=user.uid, gid=user.gid, flags=flags)

        await self.put_records(
            target, lambda spool: folder_to_records(Path(source), spool, adjust=adjust, ignore=ignore)
        )

    async def download(
        self, source: str, target: Path, *, exclude: Iterable[str] = (), limit: int = DOWNLOAD_LIMIT
    ) -> bool:
        """Copy a file to `target` on the host, or a folder's content into it.

        It returns False if `source` is neither. `exclude` holds patterns as tar takes them. Over `limit`
        bytes, it raises `TooLargeError` and writes nothing.
        """
        origin = self._absolute(source)
        return bool(
            await self._fetch_tree(
                origin, exclude, limit, lambda spool: records_to_folder(spool, Path(target), origin)
            )
        )

    async def upload_file(self, src: str | Path, dst: str) -> None:
        """Copy a host file or folder into the sandbox. This is BenchFlow's name for `upload`."""
        await self.upload(Path(src), dst)

    async def download_file(self, src: str, dst: str | Path) -> None:
        """Copy a file or folder to the host, and raise `SandboxFileError` if there is none.

        This is BenchFlow's name for `download`.
        """
        if not await self.download(src, Path(dst)):
            raise SandboxFileError(f"{src}: is no file or folder in the sandbox.", _ENOENT)

    upload_dir = upload_file
    download_dir = download_file

    async def pack(
        self, path: str, archive: Path, *, exclude: Iterable[str] = (), limit: int = PACK_LIMIT
    ) -> None:
        """Save a tree exactly, as a tar archive on the host.

        A path that ends in "/." may be a link to the folder.
        """

        def save(spool: IO[bytes]) -> bool:
            trees.records_to_tar(spool, Path(archive))
            return True

        if not await self._fetch_tree(self._absolute(path), exclude, limit, save):
            raise SandboxFileError(f"{path} does not exist in the sandbox.", _ENOENT)

    async def unpack(self, archive: Path, path: str, *, replace: bool = True) -> None:
        """Make `path` exactly the tree in a host's tar archive, or without `replace` lay the tree over it."""
        await self.put_records(
            path, lambda spool: trees.tar_to_records(Path(archive), spool, replace_root=replace)
        )

    async def scan(
        self,
        roots: Iterable[str],
        *,
        digest: bool = False,
        depth: int | None = None,
        since_ns: int | None = None,
        prune: Iterable[str] = (),
    ) -> dict[str, Entry]:
        """Return an `Entry` for each file, folder and link under `roots`, by absolute path.

        `depth` limits how far down it goes, and 0 gives only the roots. `since_ns` leaves out entries with an
        earlier `ctime_ns`. `digest` hashes regular files. `prune` holds patterns to leave out: absolute ones,
        or names that match anywhere. Missing roots are skipped.
        """
        return await self._scan(roots, _DIGEST * digest, since_ns or 0, depth=depth, prune=prune)

    async def list_names(self, folders: Iterable[str]) -> dict[str, list[str]]:
        """Return the names in each folder, which costs far less than a `scan`. What is no folder has none."""
        paths = [self._absolute(folder) for folder in folders]
        data = bytearray()
        for start in range(0, len(paths), PATHS_AT_ONCE):
            request = self._run_operation("list", *paths[start : start + PATHS_AT_ONCE])
            async with aclosing(request) as chunks:
                async for chunk in chunks:
                    data += chunk
                    if len(data) > _MAX_NAMES_BYTES:
                        raise TooLargeError(f"The sandbox holds too many files in {', '.join(paths)}.")
        # An empty name ends each folder.
        names = iter(decode(data).split("\0"))
        return {path: list(takewhile(bool, names)) for path in paths}

    async def scan_changes(
        self,
        since_ns: int,
        *,
        prune: Sequence[str] = (),
        only_folders: bool = False,
        with_listings: bool = False,
        limit: int = trees.MAX_RECORDS,
    ) -> dict[str, Entry]:
        """Return an `Entry` for all that has changed since `since_ns`, anywhere that can be written to.

        `with_listings` adds all else that lies directly in a changed folder. Over `limit` entries, it raises
        `TooLargeError`. On an overlay it is quick however large the image is: a change there renews every
        folder above it, so those that are older than the sandbox are not entered.
        """
        if self._writable is None:
            table = await self.read_file("/proc/self/mounts", follow=True) if self._made_after_ns else None
            self._writable = writable_mounts(table or b"", self._unscanned)
        options = _ONLY_FOLDERS * only_folders | _WITH_LISTINGS * with_listings
        overlays, others = self._writable
        groups = ((overlays, self._made_after_ns), (others, 0), ([SHARED_MEMORY], 0))
        entries: dict[str, Entry] = {}
        for roots, enter_since_ns in groups:
            if roots:
                entries |= await self._scan(
                    roots, options, since_ns, enter_since_ns, prune=prune, limit=limit
                )
        return entries

    async def _scan(
        self,
        roots: Iterable[str],
        options: int,
        since_ns: int,
        enter_since_ns: int = 0,
        *,
        depth: int | None = None,
        prune: Iterable[str] = (),
        limit: int = trees.MAX_RECORDS,
    ) -> dict[str, Entry]:
        paths = [self._absolute(root) for root in roots]
        # The kernel's folders and our own mounts are left out, unless a root lies in one.
        all_roots = "".join(f"\0{path}/" for path in paths)
        unscanned = [path for path in self._unscanned if f"\0{path}/" not in all_roots]
        levels = 0 if depth is None else depth + 1  # To the shim, 0 means no limit.
        places = (len(paths), *paths, *unscanned, *_normalise_patterns(prune))
        request = self._run_operation("scan", options, since_ns, enter_since_ns, levels, *places)
        entries: dict[str, Entry] = {}
        pending = b""
        async with aclosing(request) as chunks:
            async for chunk in chunks:
                pending = _parse_entries(pending + chunk, entries)
                if len(entries) > limit or len(pending) > CHUNK:
                    raise TooLargeError(f"The sandbox holds over {limit:,} files under {', '.join(paths)}.")
                await asyncio.sleep(0)
        return entries

    async def put_records(self, target: str, fill: Callable[[IO[bytes]], None]) -> None:
        """Create a tree under `target` from records in the shim's format.

        `fill` is called in a thread, and writes the records to the file that it is given.
        """
        with SpooledTemporaryFile(_SPOOL_MEMORY_BYTES) as spool:
            await asyncio.to_thread(fill, spool)
            spool.seek(0)
            await self._run_without_output(
                "unpack", self._absolute(target), feed=iter(lambda: spool.read(CHUNK), b"")
            )

    async def get_records(self, paths: Sequence[str], target: IO[bytes]) -> None:
        """Write these absolute paths to `target` as records, which `put_records("/", ...)` creates again.

        A folder comes without its content, and a missing path is left out.
        """
        for start in range(0, len(paths), PATHS_AT_ONCE):
            request = self._run_operation("pack-paths", *paths[start : start + PATHS_AT_ONCE])
            async with aclosing(request) as chunks:
                async for chunk in chunks:
                    target.write(chunk)
                    if target.tell() > PACK_LIMIT:
                        raise TooLargeError(f"The files to copy are over the limit of {PACK_LIMIT:,} bytes.")

    async def _fetch_tree(
        self, path: str, exclude: Iterable[str], limit: int, use: Callable[[IO[bytes]], _T]
    ) -> _T | None:
        """Fetch a tree as records, and return what `use` makes of them in a thread. None if it is missing."""
        with SpooledTemporaryFile(_SPOOL_MEMORY_BYTES) as spool:
            try:
                async with aclosing(
                    self._run_operation("pack", path, *_normalise_patterns(exclude))
                ) as chunks:
                    async for chunk in chunks:
                        spool.write(chunk)
                        if spool.tell() > limit + trees.HEADER.size:
                            raise TooLargeError(
                                f"{path} in the sandbox is over the limit of {limit:,} bytes."
                            )
                return await asyncio.to_thread(use, spool)
            except SandboxFileError as error:
                if error.errno in _MISSING_ERRNOS:
                    return None
                raise
            except (OSError, ValueError) as cause:
                raise SandboxFileError(
                    f"{path} could not be saved from the sandbox: {cause}.",
                    getattr(cause, "errno", None) or _EIO,
                ) from None

    async def _create(
        self,
        path: str,
        mode: int,
        owner: str | int | None,
        flags: int = 0,
        content: bytes = b"",
        link: str = "",
    ) -> None:
        """Create one file, folder or link, as the type bits of `mode` say."""
        user = await self._resolve_owner(owner)
        record = TreeRecord("", mode, time.time_ns(), user.uid, user.gid, len(content), link, flags)
        await self._run_without_output("unpack", self._absolute(path), feed=(bytes(record), content))

    async def _resolve_owner(self, owner: str | int | None) -> User:
        return User("root", 0, 0, "/root") if owner is None else await self._accounts.resolve(str(owner))

    def _absolute(self, path: str) -> str:
        return "/" + posixpath.join(self.workdir, path).strip("/")

    async def _run_without_output(self, operation: str, *words: object, feed: Iterable[bytes] = ()) -> None:
        async for _ in self._run_operation(operation, *words, feed=feed):
            pass

    async def _run_operation(
        self, operation: str, *words: object, feed: Iterable[bytes] = ()
    ) -> AsyncGenerator[bytes, None]:
        """Run one of the shim's file operations with `feed` as its input, and yield its output."""
        stream = self._channel.open(operation, self._view, *words)
        failed_path = b""
        try:
            for data in feed:
                await stream.write(data)
            await stream.close_stdin()
            while chunk := await stream.read():
                source, data = chunk
                if source == OUTPUT:
                    yield data
                else:
                    failed_path = (failed_path + data)[-trees.PATH_MAX :]
            if code := abs(await stream.wait()):
                where = failed_path.decode(errors="replace") or _subject_of(words)
                raise SandboxFileError(f"{where} in the sandbox: {_cause_of(code)} (in `{operation}`).", code)
        finally:
            stream.drop()


def _subject_of(words: Sequence[object]) -> str:
    """The first path among a file operation's words."""
    return next((word for word in words if isinstance(word, str) and word.startswith("/")), "/")


def _cause_of(code: int) -> str:
    """Put a file operation's exit code into words."""
    if code > _SIGNAL_CODES_ABOVE:
        return "Something in the sandbox killed the operation"
    if code in _CAUSES:
        return _CAUSES[code]
    if code < _FIRST_UNPORTABLE_ERRNO:
        return os.strerror(code)
    return f"Linux's error {code}"


def _normalise_patterns(patterns: Iterable[str]) -> list[str]:
    return [pattern.removeprefix("./").rstrip("/") for pattern in patterns]


def _parse_entries(data: bytes, entries: dict[str, Entry]) -> bytes:
    """Add a scan's whole records to `entries`, and return the bytes of a last one that is not yet whole."""
    header = trees.HEADER
    start = 0
    while start + header.size <= len(data):
        mode, uid, gid, _, path_size, link_size, size, inode, mtime, ctime = header.unpack_from(data, start)
        path_start = start + header.size
        link_start = path_start + path_size
        end = link_start + link_size
        if end > len(data):
            break
        # A regular file's digest comes where a link's target would.
        link = digest = None
        if link_size and stat.S_ISLNK(mode):
            link = decode(data[link_start:end])
        elif link_size:
            digest = data[link_start:end].hex()
        path = decode(data[path_start:link_start])
        entries[path] = Entry(mode, uid, gid, size, mtime, ctime, inode, link, digest)
        start = end
    return data[start:]
