"""Turning a host's folder into the shim's records, and records into a host's folder.

No link can lead a read or a write out of the folder. These functions block, so call them in a thread.
"""

import os
import stat
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import IO

from pytest_benchflow.core.errors import TaskError
from pytest_benchflow.sandbox.shim.trees import HARD_LINK, TreeRecord, copy_content, read_records


def folder_to_records(
    source: Path,
    target: IO[bytes],
    *,
    adjust: Callable[[TreeRecord], TreeRecord],
    ignore: Callable[[Path], bool] | None = None,
    any_link: bool = False,
) -> None:
    """Write the records of the tree at `source` to `target`, passing each through `adjust`.

    `source` may also be a file, or a link to either. Links under it stay links. One that leads out of the
    tree raises `TaskError`, unless `any_link` is set.
    """
    root = Path(os.path.realpath(source))
    pending = [(source, "")]
    try:
        while pending:
            path, name = pending.pop()
            status = path.lstat() if name else path.stat()
            record = TreeRecord(name, status.st_mode, status.st_mtime_ns)
            if stat.S_ISDIR(status.st_mode):
                target.write(bytes(adjust(record)))
                children = (child for child in sorted(path.iterdir()) if not (ignore and ignore(child)))
                pending += [(child, f"{name}/{child.name}") for child in children]
            elif stat.S_ISLNK(status.st_mode):
                link = os.readlink(path) if any_link else _link_within(path, root)  # noqa: PTH115
                target.write(bytes(adjust(replace(record, link=link))))
            elif stat.S_ISREG(status.st_mode):
                with path.open("rb") as content:
                    target.write(bytes(adjust(replace(record, size=status.st_size))))
                    copy_content(content, target, status.st_size)
    except OSError as cause:
        raise TaskError(
            f"{cause.filename or source}: cannot be copied to the sandbox ({cause.strerror}). "
            "Check the path and its permissions."
        ) from None


def _link_within(path: Path, root: Path) -> str:
    """Return a link's target as a relative path, or raise `TaskError` if it leads out of `root`."""
    link = os.readlink(path)  # noqa: PTH115
    destination = Path(os.path.realpath(path))
    if not destination.is_relative_to(root):
        raise TaskError(f"{path}: is a link to {link}, outside {root}. Put a copy of the file in its place.")
    return os.path.relpath(destination, os.path.realpath(path.parent)) if link.startswith("/") else link


def records_to_folder(source: IO[bytes], target: Path, origin: str) -> bool:
    """Create at `target` the tree in the records of `source`, which was at `origin` in the sandbox.

    Special files, and links that lead out of the tree, are left out. It returns False if the tree's root is
    neither a file nor a folder.
    """
    folders: set[str] = set()
    files: set[str] = set()
    links: dict[Path, str] = {}
    target.parent.mkdir(parents=True, exist_ok=True)
    for record in read_records(source):
        if record.path and record.path.rpartition("/")[0] not in folders:
            raise ValueError(f"{record.path!r} lies in no folder of the tree")
        path = target / record.path[1:]
        if stat.S_ISDIR(record.mode):
            if record.path and (path.is_symlink() or path.is_file()):
                path.unlink()
            path.mkdir(exist_ok=True)
            folders.add(record.path)
        elif stat.S_ISREG(record.mode):
            path.unlink(missing_ok=True)
            if not record.flags & HARD_LINK:
                _write_file(source, path, record)
            elif record.link in files:
                path.hardlink_to(target / record.link[1:])
            files.add(record.path)
        elif stat.S_ISLNK(record.mode) and record.path:
            if record.link.startswith("/"):
                folder_in_sandbox = (origin + record.path).rpartition("/")[0] or "/"
                links[path] = os.path.relpath(record.link, folder_in_sandbox)
            else:
                links[path] = record.link
    _make_links(links, Path(os.path.realpath(target)))
    return bool(folders or files)


def _write_file(source: IO[bytes], path: Path, record: TreeRecord) -> None:
    with path.open("xb") as file:
        copy_content(source, file, record.size)
    # No setuid bit, and only the owner may write. The owner can always read and write.
    path.chmod((record.mode & 0o755) | 0o600)
    os.utime(path, ns=(record.mtime_ns, record.mtime_ns))


def _make_links(links: dict[Path, str], root: Path) -> None:
    """Create the links, then remove those that lead out of `root`.

    This comes last, so that nothing is written through a link. The removal repeats, because where one link
    leads depends on the others.
    """
    made = []
    for path, link in links.items():
        with suppress(OSError):
            path.unlink(missing_ok=True)
            path.symlink_to(link)
            made.append(path)
    while outward := {path for path in made if not _stays_within(path, root)}:
        made = [path for path in made if path not in outward]
        for path in outward:
            path.unlink(missing_ok=True)


def _stays_within(link: Path, root: Path) -> bool:
    try:
        return Path(os.path.realpath(link, strict=True)).is_relative_to(root)
    except FileNotFoundError:
        return Path(os.path.realpath(link)).is_relative_to(root)
    except (OSError, RecursionError):
        return False
