"""Paths in a sandbox, worked out on the host, since the sandbox's own programs are the agent's to change."""

import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from pytest_benchflow.sandbox.live import LiveSandbox
from pytest_benchflow.sandbox.records import Entry

#: Linux follows no more links than this in one path.
_MAX_LINKS = 40
_ABSOLUTE_PATH = re.compile(r"(?<![\w/:.~$}-])/[\w.+@-]+(?:/[\w.+@-]+)*")


def under(path: str, *folders: str) -> bool:
    """Whether `path` is one of the folders, or inside one."""
    return any(path == folder or path.startswith(folder.rstrip("/") + "/") for folder in folders)


def lineage(path: str) -> list[str]:
    """`/a/b` gives `/a` and `/a/b`."""
    parts = [part for part in path.split("/") if part]
    return ["/" + "/".join(parts[: count + 1]) for count in range(len(parts))]


def paths_in(text: str) -> list[str]:
    """The absolute paths that a text names."""
    found = (posixpath.normpath(path.rstrip(".") or "/") for path in _ABSOLUTE_PATH.findall(text))
    return [path for path in dict.fromkeys(found) if path != "/"]


async def lstat(sandbox: LiveSandbox, paths: Iterable[str], depth: int = 0) -> dict[str, Entry]:
    """The paths that exist, and what lies up to `depth` levels inside them."""
    wanted = sorted(set(paths))
    return await sandbox.scan(wanted, depth=depth) if wanted else {}


@dataclass
class ResolvedPath:
    """Where a path leads. `entry` is None where nothing is there."""

    end: str = "/"
    entry: Entry | None = None
    #: Every link that was followed, in order.
    links: dict[str, Entry] = field(default_factory=dict)
    #: Every path that was passed through, whether or not it exists.
    passed: list[str] = field(default_factory=list)


async def resolve(sandbox: LiveSandbox, paths: Iterable[str]) -> dict[str, ResolvedPath]:
    """Follow links as the kernel would, with one request for each level of links."""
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
    """The route if no path that is still unknown is a link, and those paths."""
    route, unknown, followed = ResolvedPath(), set(), 0
    parts = path.split("/")[::-1]
    while parts and followed <= _MAX_LINKS:
        step = posixpath.normpath(posixpath.join(route.end, parts.pop()))
        route.passed.append(step)
        if step not in known and step != "/":
            unknown.add(step)
        entry = known.get(step)
        if entry and entry.link is not None:
            route.links[step] = entry
            followed += 1
            parts += entry.link.split("/")[::-1]
            route.end = "/" if entry.link.startswith("/") else route.end
        else:
            route.end, route.entry = step, entry
    return route, unknown
