"""Helpers for paths in a sandbox.

They work on the host, from scans, because the agent may have changed the sandbox's own programs.
"""

import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from pytest_benchflow.sandbox.files import PATHS_AT_ONCE
from pytest_benchflow.sandbox.live import LiveSandbox
from pytest_benchflow.sandbox.records import Entry

TEMPORARY_FOLDERS = ("/tmp", "/var/tmp")
#: Linux follows no more links than this in one path.
_MAX_LINKS = 40
_ABSOLUTE_PATH = re.compile(r"(?<![\w/:.~$}-])/[\w.+@-]+(?:/[\w.+@-]+)*")


def under(path: str, *folders: str) -> bool:
    """Whether `path` is one of the folders, or inside one."""
    return any(path == folder or path.startswith(folder.rstrip("/") + "/") for folder in folders)


def path_prefixes(path: str) -> list[str]:
    """The folders that lead to a path, and then the path itself: `/a/b` gives `/a` and `/a/b`."""
    parts = [part for part in path.split("/") if part]
    return ["/" + "/".join(parts[: count + 1]) for count in range(len(parts))]


def paths_in(text: str) -> list[str]:
    """The absolute paths that a text names."""
    found = (posixpath.normpath(path.rstrip(".") or "/") for path in _ABSOLUTE_PATH.findall(text))
    return [path for path in dict.fromkeys(found) if path != "/"]


async def lstat(sandbox: LiveSandbox, paths: Iterable[str], depth: int = 0) -> dict[str, Entry]:
    """The metadata of the paths that exist, and of what lies up to `depth` levels inside them."""
    wanted = sorted(set(paths))
    found: dict[str, Entry] = {}
    for start in range(0, len(wanted), PATHS_AT_ONCE):
        found |= await sandbox.scan(wanted[start : start + PATHS_AT_ONCE], depth=depth)
    return found


@dataclass
class ResolvedPath:
    """A path with its links followed. It leads to `end`, whose `entry` is None if nothing is there."""

    end: str = "/"
    entry: Entry | None = None
    #: Every link that was followed, in order.
    links: dict[str, Entry] = field(default_factory=dict)
    #: Every path that was passed through, whether or not it exists.
    visited: list[str] = field(default_factory=list)


async def resolve(sandbox: LiveSandbox, paths: Iterable[str]) -> dict[str, ResolvedPath]:
    """Find where each path leads, following links as the kernel would, in one request for each level."""
    known: dict[str, Entry | None] = {}
    routes: dict[str, ResolvedPath] = {}
    pending = set(paths)
    while pending:
        needed: set[str] = set()
        for path in list(pending):
            routes[path], unknown = _follow(path, known)
            needed |= unknown
            if not unknown:
                pending.remove(path)
        found = await lstat(sandbox, needed)
        known |= {path: found.get(path) for path in needed}
    return routes


def _follow(path: str, known: dict[str, Entry | None]) -> tuple[ResolvedPath, set[str]]:
    """Follow a path through the `known` entries, and return the route and the paths not yet known.

    The route assumes that none of those is a link.
    """
    route = ResolvedPath()
    unknown = set()
    followed = 0
    # A stack, with the next part last.
    parts = path.split("/")[::-1]
    while parts and followed <= _MAX_LINKS:
        location = _step(route.end, parts.pop())
        route.visited.append(location)
        if location not in known and location != "/":
            unknown.add(location)
        entry = known.get(location)
        if entry and entry.link is not None:
            route.links[location] = entry
            followed += 1
            parts += entry.link.split("/")[::-1]
            if entry.link.startswith("/"):
                route.end = "/"
        else:
            route.end, route.entry = location, entry
    return route, unknown


def _step(folder: str, name: str) -> str:
    """Where one name of a path leads from a folder, whose own path is absolute and normal."""
    if name == "..":
        return posixpath.dirname(folder)
    return folder if name in ("", ".") else f"{folder.rstrip('/')}/{name}"
