"""A live sandbox's files. No program of the image takes part, and a path's last name is never followed."""

import asyncio
import os
import posixpath
import stat
import time
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from dataclasses import replace as changed
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, TypeVar

from pytest_benchflow.sandbox.records import Entry, SandboxFileError, TooLargeError, User
from pytest_benchflow.sandbox.shim import trees
from pytest_benchflow.sandbox.shim.channel import CHUNK, OUTPUT, Channel, decode
from pytest_benchflow.sandbox.shim.connection import HOME
from pytest_benchflow.sandbox.shim.folders import folder_to_records, records_to_folder
from pytest_benchflow.sandbox.shim.trees import EMPTY_FIRST, KEEP_MODE, KEEP_OWNER, Record
from pytest_benchflow.sandbox.users import UserAccounts

READ_LIMIT = 64 << 20
DOWNLOAD_LIMIT = 1 << 30
PACK_LIMIT = 16 << 30

_T = TypeVar("_T")
_IN_MEMORY = 1 << 20
# Linux's numbers, whatever the host is.
_MISSING = (2, 20)
_CAUSES = {
    11: "The sandbox can start no more processes",
    22: "Not a regular file, or an owner that the sandbox cannot have",
    36: "File name too long",
    39: "Directory not empty",
    40: "It is a link, or lies behind one, which is not followed",
    122: "Disk quota exceeded",
}


class SandboxFiles:
    """Relative paths start at `workdir`. An owner is a user as `exec` takes it, and None is root."""

    def __init__(self, channel: Channel, workdir: str, mounts: Iterable[str]) -> None:
        self.workdir = workdir
        self._channel = channel
        self._view = 0
        self._unscanned = ("/proc", "/sys", "/dev", HOME, *mounts)
        self._accounts = UserAccounts(self)

    async def read_file(self, path: str, limit: int = READ_LIMIT, *, follow: bool = False) -> bytes | None:
        """None if it is missing. Raises for a link or a special file, and `TooLargeError` over `limit`."""
        data = bytearray()
        try:
            async with aclosing(self._run("read", self._absolute(path), limit + 1, follow)) as chunks:
                async for chunk in chunks:
                    data += chunk
                    if len(data) > limit:
                        raise TooLargeError(f"{path} in the sandbox is over the limit of {limit:,} bytes.")
        except SandboxFileError as error:
            if error.errno in _MISSING:
                return None
            raise
        return bytes(data)

    async def write_file(
        self, path: str, data: bytes | str, *, mode: int = 0o644, owner: str | int | None = None
    ) -> None:
        """Missing folders are made, for the same owner."""
        content = data.encode("utf-8", "replace") if isinstance(data, str) else data
        await self._make(path, stat.S_IFREG | mode, owner, content=content)

    async def make_dir(
        self, path: str, *, mode: int | None = None, owner: str | int | None = None, empty: bool = False
    ) -> None:
        """An existing folder keeps the mode and owner that are not given. `empty` also replaces a link."""
        keep = (KEEP_MODE if mode is None else 0) | (KEEP_OWNER if owner is None else 0)
        await self._make(
            path, stat.S_IFDIR | (0o755 if mode is None else mode), owner, EMPTY_FIRST if empty else keep
        )

    async def symlink(self, target: str, path: str, *, owner: str | int | None = None) -> None:
        await self._make(path, stat.S_IFLNK | 0o777, owner, link=target)

    async def remove(self, path: str) -> None:
        """A file, a link or a whole folder. A missing one is no error."""
        await self._finish("remove", self._absolute(path))

    async def rename(self, source: str, target: str) -> None:
        await self._finish("rename", self._absolute(source), self._absolute(target))

    async def chown(self, path: str, user: str | int) -> None:
        """Give a whole tree to `user`."""
        owner = await self._owner(user)
        await self._finish("chown", self._absolute(path), owner.uid, owner.gid)

    async def upload(
        self,
        source: Path,
        target: str,
        *,
        owner: str | int | None = None,
        ignore: Callable[[Path], bool] | None = None,
        replace: bool = False,
    ) -> None:
        """Copy a file to `target`, or a folder's content into it. `replace` first clears what is there."""
        user = await self._owner(owner)

        def adjust(record: Record) -> Record:
            flags = EMPTY_FIRST if replace and not record.path else KEEP_MODE | KEEP_OWNER
            return changed(record, uid=user.uid, gid=user.gid, flags=flags)

        await self.put_records(
            target, lambda spool: folder_to_records(Path(source), spool, adjust=adjust, ignore=ignore)
        )

    async def download(
        self, source: str, target: Path, *, exclude: Iterable[str] = (), limit: int = DOWNLOAD_LIMIT
    ) -> bool:
        """Copy a file to `target`, or a folder's content into it. False if `source` is neither.

        `exclude` holds patterns as tar takes them. Over `limit`, raises `TooLargeError` and writes nothing.
        """
        origin = self._absolute(source)
        return bool(
            await self._get_records(
                origin, exclude, limit, lambda spool: records_to_folder(spool, Path(target), origin)
            )
        )

    async def upload_file(self, src: str | Path, dst: str) -> None:
        """BenchFlow's name for `upload`."""
        await self.upload(Path(src), dst)

    async def download_file(self, src: str, dst: str | Path) -> None:
        """BenchFlow's name for `download`, which raises where there is nothing to copy."""
        if not await self.download(src, Path(dst)):
            raise SandboxFileError(f"{src}: is no file or folder in the sandbox.", _MISSING[0])

    upload_dir, download_dir = upload_file, download_file

    async def pack(
        self, path: str, archive: Path, *, exclude: Iterable[str] = (), limit: int = PACK_LIMIT
    ) -> None:
        """Save a tree exactly, as a tar archive. A path that ends in "/." may be a link to the folder."""

        def save(spool: IO[bytes]) -> bool:
            trees.records_to_tar(spool, Path(archive))
            return True

        if not await self._get_records(self._absolute(path), exclude, limit, save):
            raise SandboxFileError(f"{path} does not exist in the sandbox.", _MISSING[0])

    async def unpack(self, archive: Path, path: str, *, replace: bool = True) -> None:
        """Make `path` exactly the archive's tree, or without `replace` lay the archive over it."""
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
        """Every path from the roots down to `depth`, whose `ctime_ns` is `since_ns` or later.

        `prune` holds patterns: absolute ones, or names to be left out anywhere. Missing roots are skipped.
        """
        paths = [self._absolute(root) for root in roots]
        unscanned = [
            path for path in self._unscanned if not any(f"{root}/".startswith(f"{path}/") for root in paths)
        ]
        levels = 0 if depth is None else depth + 1
        request = self._run(
            "scan", digest, since_ns or 0, levels, len(paths), *paths, *unscanned, *_patterns(prune)
        )
        entries: dict[str, Entry] = {}
        pending = b""
        async with aclosing(request) as chunks:
            async for chunk in chunks:
                pending = _take_entries(pending + chunk, entries)
                if len(entries) > trees.MAX_RECORDS or len(pending) > CHUNK:
                    raise TooLargeError(
                        f"The sandbox holds over {trees.MAX_RECORDS:,} files under {', '.join(paths)}."
                    )
                await asyncio.sleep(0)
        return entries

    async def put_records(self, target: str, fill: Callable[[IO[bytes]], None]) -> None:
        """Make under `target` the records that `fill` writes, in a thread, to the file that it is given."""
        with SpooledTemporaryFile(_IN_MEMORY) as spool:
            await asyncio.to_thread(fill, spool)
            spool.seek(0)
            await self._finish("unpack", self._absolute(target), feed=iter(lambda: spool.read(CHUNK), b""))

    async def _get_records(
        self, path: str, exclude: Iterable[str], limit: int, use: Callable[[IO[bytes]], _T]
    ) -> _T | None:
        with SpooledTemporaryFile(_IN_MEMORY) as spool:
            try:
                async with aclosing(self._run("pack", path, *_patterns(exclude))) as chunks:
                    async for chunk in chunks:
                        spool.write(chunk)
                        if spool.tell() > limit + trees.HEADER.size:
                            raise TooLargeError(
                                f"{path} in the sandbox is over the limit of {limit:,} bytes."
                            )
                return await asyncio.to_thread(use, spool)
            except SandboxFileError as error:
                if error.errno in _MISSING:
                    return None
                raise
            except (OSError, ValueError) as cause:
                raise SandboxFileError(
                    f"{path} could not be saved from the sandbox: {cause}.",
                    getattr(cause, "errno", None) or 5,
                ) from None

    async def _make(
        self,
        path: str,
        mode: int,
        owner: str | int | None,
        flags: int = 0,
        content: bytes = b"",
        link: str = "",
    ) -> None:
        user = await self._owner(owner)
        record = Record("", mode, time.time_ns(), user.uid, user.gid, len(content), link, flags)
        await self._finish("unpack", self._absolute(path), feed=(bytes(record), content))

    async def _owner(self, owner: str | int | None) -> User:
        return User("root", 0, 0, "/root") if owner is None else await self._accounts.resolve(str(owner))

    def _absolute(self, path: str) -> str:
        return "/" + posixpath.join(self.workdir, path).strip("/")

    async def _finish(self, operation: str, *words: object, feed: Iterable[bytes] = ()) -> None:
        async for _ in self._run(operation, *words, feed=feed):
            pass

    async def _run(
        self, operation: str, *words: object, feed: Iterable[bytes] = ()
    ) -> AsyncGenerator[bytes, None]:
        stream = self._channel.open(operation, self._view, *words)
        subject = b""
        try:
            for data in feed:
                await stream.write(data)
            await stream.close_stdin()
            while chunk := await stream.read():
                if chunk[0] == OUTPUT:
                    yield chunk[1]
                else:
                    subject = (subject + chunk[1])[-trees.PATH_MAX :]
            if code := abs(await stream.wait()):
                cause = _CAUSES.get(code) or (os.strerror(code) if code < 35 else f"Linux's error {code}")
                cause = "Something in the sandbox killed the operation" if code > 128 else cause
                where = subject.decode(errors="replace") or words[0]
                raise SandboxFileError(f"{where} in the sandbox: {cause} (in `{operation}`).", code)
        finally:
            stream.drop()


def _patterns(patterns: Iterable[str]) -> list[str]:
    return [pattern.removeprefix("./").rstrip("/") for pattern in patterns]


def _take_entries(data: bytes, entries: dict[str, Entry]) -> bytes:
    """Returns the bytes of a record that is not yet whole."""
    at, header = 0, trees.HEADER
    while at + header.size <= len(data):
        mode, uid, gid, _, path_size, link_size, size, inode, mtime, ctime = header.unpack_from(data, at)
        middle = at + header.size + path_size
        if middle + link_size > len(data):
            break
        link = digest = None
        if link_size and stat.S_ISLNK(mode):
            link = decode(data[middle : middle + link_size])
        elif link_size:
            digest = data[middle : middle + link_size].hex()
        entries[decode(data[at + header.size : middle])] = Entry(
            mode, uid, gid, size, mtime, ctime, inode, link, digest
        )
        at = middle + link_size
    return data[at:]
