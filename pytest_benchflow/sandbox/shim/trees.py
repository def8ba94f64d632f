"""The records in which file trees cross the shim's channel, and their conversion to and from tar.

These functions block, so call them in a thread.
"""

import itertools
import os
import stat
import struct
import tarfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.sandbox.shim.channel import CHUNK, decode, encode

# A record's flags, as shim.h numbers them.
#: The file is another name for the earlier one that `link` gives.
HARD_LINK = 1
#: Clear what is at the path first.
EMPTY_FIRST = 4
#: A folder that exists already keeps its mode, or its owner.
KEEP_MODE = 8
KEEP_OWNER = 16
#: It has an ACL, capabilities or a user's extended attributes, which no record holds.
HAS_ATTRIBUTES = 32
#: It has large holes, which a record holds as zeros.
IS_SPARSE = 64

#: mode, uid, gid, flags, the sizes of the path, the link and the content, inode, mtime, ctime.
HEADER = struct.Struct("<6I2Q2q")
PATH_MAX = 4096
MAX_RECORDS = 2_000_000

_TAR_TYPES = {
    stat.S_IFREG: tarfile.REGTYPE,
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
    stat.S_IFIFO: tarfile.FIFOTYPE,
}
_FILE_TYPES = {tar_type: file_type for file_type, tar_type in _TAR_TYPES.items()}


@dataclass(frozen=True)
class TreeRecord:
    """One file, folder or link of a tree, whose bytes are the form that the shim reads and writes.

    `path` is "" for the tree's root, and "/name" below it. `size` bytes of content follow the record.
    """

    path: str
    mode: int
    mtime_ns: int
    uid: int = 0
    gid: int = 0
    size: int = 0
    link: str = ""
    flags: int = 0

    def __bytes__(self) -> bytes:
        path = encode(self.path)
        link = encode(self.link)
        numbers = (
            self.mode,
            self.uid,
            self.gid,
            self.flags,
            len(path),
            len(link),
            self.size,
            0,  # The inode and the ctime matter only in a scan's records.
            self.mtime_ns,
            0,
        )
        return HEADER.pack(*numbers) + path + link


def is_inside(path: str) -> bool:
    """Whether a record's path is "" or "/a/b", with no name in it that could lead out of the tree."""
    first, *names = path.split("/")
    return not first and "\0" not in path and not {"", ".", ".."}.intersection(names)


def read_records(source: IO[bytes]) -> Iterator[TreeRecord]:
    """Yield the records in `source`, and raise `ValueError` for one that is malformed or unsafe.

    While a record is the current one, `source` stands at the start of its content.
    """
    end = source.seek(0, os.SEEK_END)
    position = 0
    for count in itertools.count():
        if position == end:
            return
        if count == MAX_RECORDS:
            raise ValueError(f"it holds over {MAX_RECORDS:,} files")
        source.seek(position)
        header = source.read(HEADER.size).ljust(HEADER.size)
        mode, uid, gid, flags, path_size, link_size, size, _, mtime_ns, _ = HEADER.unpack(header)
        position += HEADER.size + path_size + link_size + size
        if max(path_size, link_size) > PATH_MAX or position > end:
            raise ValueError("a record is cut short")
        path = decode(source.read(path_size))
        link = decode(source.read(link_size))
        if not is_inside(path) or "\0" in link or (flags & HARD_LINK and not is_inside(link)):
            raise ValueError(f"the path {path!r} leaves its tree")
        flags &= HARD_LINK | HAS_ATTRIBUTES | IS_SPARSE
        yield TreeRecord(path, mode, mtime_ns, uid, gid, size, link, flags)


def copy_content(source: IO[bytes], target: IO[bytes], size: int) -> None:
    """Copy exactly `size` bytes, padding with zeros if the source file has shrunk meanwhile."""
    while size:
        data = source.read(min(size, CHUNK)) or bytes(min(size, CHUNK))
        size -= target.write(data)


def records_to_tar(source: IO[bytes], archive: Path) -> None:
    """Save the records in `source` as a tar archive, which appears whole or not at all.

    Sockets and devices are left out, and the root is named ".".
    """
    archive.parent.mkdir(parents=True, exist_ok=True)
    draft = archive.with_name(f".{archive.name}.draft")
    zipped = archive.suffix in (".gz", ".tgz")
    try:
        with tarfile.open(draft, "w:gz", compresslevel=1) if zipped else tarfile.open(draft, "w") as tar:
            for record in read_records(source):
                if stat.S_IFMT(record.mode) in _TAR_TYPES:
                    tar.addfile(to_tar_member(record), source)
                    tar.getmembers().clear()  # Otherwise tarfile keeps every member in memory.
        draft.replace(archive)
    finally:
        draft.unlink(missing_ok=True)


def to_tar_member(record: TreeRecord) -> tarfile.TarInfo:
    """The tar header of a file, folder, link or pipe."""
    member = tarfile.TarInfo(record.path[1:] or ".")
    member.type = tarfile.LNKTYPE if record.flags & HARD_LINK else _TAR_TYPES[stat.S_IFMT(record.mode)]
    member.linkname = record.link[1:] if member.islnk() else record.link
    member.mode = stat.S_IMODE(record.mode)
    member.uid = record.uid
    member.gid = record.gid
    member.size = record.size if member.isreg() else 0
    seconds, nanoseconds = divmod(record.mtime_ns, 10**9)
    member.mtime = seconds
    if seconds >= 0 and nanoseconds:  # Build tools compare times to the nanosecond.
        member.pax_headers = {"mtime": f"{seconds}.{nanoseconds:09}"}
    return member


def tar_to_records(archive: Path, target: IO[bytes], *, replace_root: bool, limit: int = 2**63) -> None:
    """Write a tar archive's members to `target` as records.

    With `replace_root`, the first record tells the shim to clear the destination. An archive whose files
    come to over `limit` bytes is refused.
    """
    folders = []
    try:
        with tarfile.open(archive) as tar:
            for index, member in enumerate(tar):
                record = _from_tar_member(member)
                limit -= record.size
                if limit < 0 or index == MAX_RECORDS:
                    raise ValueError("it holds too much")
                if index > 0 or not replace_root:
                    target.write(bytes(record))
                elif record.path:  # The archive does not start with its root, so one is made up.
                    root = TreeRecord("", stat.S_IFDIR | 0o755, record.mtime_ns, flags=EMPTY_FIRST)
                    target.write(bytes(root))
                    target.write(bytes(record))
                else:
                    target.write(bytes(replace(record, flags=EMPTY_FIRST)))
                if record.size and (content := tar.extractfile(member)):
                    while data := content.read(CHUNK):
                        target.write(data)
                if member.isdir():
                    folders.append(record)
    except (OSError, EOFError, ValueError, struct.error, tarfile.TarError, zlib.error) as cause:
        raise ConfigError(f"{archive}: cannot be unpacked ({cause}). Give a whole tar archive.") from None
    # The folders are sent again, because filling them changed their times.
    target.writelines(map(bytes, folders))


def _from_tar_member(member: tarfile.TarInfo) -> TreeRecord:
    def tree_path(name: str) -> str:
        path = "".join(f"/{part}" for part in name.split("/") if part not in ("", "."))
        if not is_inside(path):
            raise ValueError(f"its member {name!r} leaves the tree")
        return path

    kind = stat.S_IFREG if member.isreg() or member.islnk() else _FILE_TYPES.get(member.type)
    if kind is None:
        raise ValueError(f"its member {member.name!r} is a device")
    seconds, _, fraction = member.pax_headers.get("mtime", str(int(member.mtime))).partition(".")
    return TreeRecord(
        path=tree_path(member.name),
        mode=kind | stat.S_IMODE(member.mode),
        mtime_ns=int(seconds + fraction.ljust(9, "0")[:9]),
        uid=member.uid,
        gid=member.gid,
        size=member.size if member.isreg() else 0,
        link=tree_path(member.linkname) if member.islnk() else member.linkname,
        flags=HARD_LINK if member.islnk() else 0,
    )
