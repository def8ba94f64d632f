"""Telling from a sandbox's `/proc/self/mounts` where its files can change."""

import re
from collections.abc import Sequence

from pytest_benchflow.sandbox.shim.channel import decode

#: The one folder of `/dev` in which programs keep files.
SHARED_MEMORY = "/dev/shm"
_OVERLAYS = (b"overlay", b"fuse.fuse-overlayfs")
_MOUNT = re.compile(rb"^\S+ (/\S*) (\S+) (r[ow])", re.M)
_ESCAPE = re.compile(rb"\\([0-3][0-7]{2})")


def writable_mounts(table: bytes, ignored: Sequence[str]) -> tuple[list[str], list[str]]:
    """The places where a writable overlay is mounted, and those of any other writable file system.

    Those in the `ignored` folders are left out. Unless `/` is an overlay, the answer is `/` as a whole.
    """
    is_overlay = {}
    for escaped, kind, access in _MOUNT.findall(table):
        place = decode(_ESCAPE.sub(lambda octal: bytes([int(octal[1], 8)]), escaped))
        if access == b"rw" and not any(f"{place}/".startswith(f"{folder}/") for folder in ignored):
            is_overlay[place] = kind in _OVERLAYS
    if not is_overlay.get("/"):
        return [], ["/"]
    overlays = [place for place in is_overlay if is_overlay[place]]
    return overlays, [place for place in is_overlay if not is_overlay[place]]
