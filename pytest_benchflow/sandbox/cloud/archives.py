"""Filters for the entries of the tar archives that go to a hosted builder."""

import stat
import tarfile

#: Not 0, since zip files, and so wheels, can hold no time before 1980.
_MTIME = 1_700_000_000


def reproducible_entry(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    """The entry with a fixed owner and time, which would otherwise differ from one checkout to the next."""
    entry.uid = entry.gid = 0
    entry.uname = entry.gname = ""
    entry.mtime = _MTIME
    return entry


def mount_entry(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    """The entry as a file of a `Mount`: readable by all, and writable by root alone.

    Its time stays, as compiled Python files depend on it.
    """
    mtime = int(entry.mtime)
    entry = reproducible_entry(entry)
    entry.mtime = mtime
    entry.mode = 0o755 if entry.mode & stat.S_IXUSR else 0o644
    return entry
