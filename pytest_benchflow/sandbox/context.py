"""Listing and hashing the files of a build context that `.dockerignore` leaves visible."""

import hashlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from pytest_benchflow.core.dockerignore import IgnoreRules
from pytest_benchflow.core.errors import BuildError
from pytest_benchflow.core.file_hashes import file_hash


def context_files(context: Path, dockerfile: Path | None = None) -> Iterator[tuple[str, os.stat_result]]:
    """Yield the relative name and status of each file, folder and link that a build can see.

    Those that `.dockerignore` excludes are left out. The order is always the same.
    """
    rules = IgnoreRules.of(context, dockerfile)
    pending = [""]
    while pending:
        folder = pending.pop()
        for entry in sorted(os.scandir(context / folder), key=lambda entry: entry.name):
            name = folder + entry.name
            ignored = rules.ignores(name)
            if not ignored:
                yield name, entry.stat(follow_symlinks=False)
            if entry.is_dir(follow_symlinks=False) and (rules.has_exceptions or not ignored):
                pending.append(f"{name}/")


def context_hash(context: Path, dockerfile: Path | None = None, *extra: str) -> str:
    """Return a SHA-256 of everything that decides a build's result, for use as the image's cache key.

    It covers the Dockerfile, the context's names, modes, links and bytes, and `extra`. Times, owners, the
    context's own path and the write permissions that a checkout's umask left do not count. It may read every
    file, so call it in a thread.
    """
    try:
        digest = hashlib.sha256(repr((extra, file_hash(dockerfile).hex() if dockerfile else "")).encode())
        # What the context's own folder allows, a umask allowed for all that is in it.
        top_mode = context.stat().st_mode
        from_umask = top_mode & (stat.S_IWGRP | stat.S_IWOTH)
        for name, status in context_files(context, dockerfile):
            content, mode = "", status.st_mode & ~from_umask
            if stat.S_ISREG(status.st_mode):
                content = file_hash(context / name).hex()
            elif stat.S_ISLNK(status.st_mode):
                content = str((context / name).readlink())
                mode |= 0o777
            elif stat.S_ISDIR(status.st_mode):
                mode &= ~(top_mode & stat.S_ISGID)  # Folders inherit it.
            digest.update(ascii((name, mode, content)).encode())
    except OSError as error:
        raise BuildError(
            f"{error.filename}: cannot be read ({error.strerror}). "
            "Check the path and its permissions, or list it in .dockerignore."
        ) from None
    return digest.hexdigest()
