"""The defences `links` and `protect`: links into the verifier's files, and files that must not change."""

import posixpath
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from pytest_benchflow.rewards.hardening.inspection import Inspection
from pytest_benchflow.rewards.workspace.paths import lstat, path_prefixes, resolve, under

#: Through these a link reaches wherever the process that opens it can, whatever its text says.
_PROCESS_VIEWS = re.compile(r"/proc/[^/]+/(root|cwd|fd|task)|/dev/fd")


async def set_aside_links(inspection: Inspection, hidden: Sequence[str]) -> None:
    """Set aside the agent's links that lead into the `hidden` folders. Others, such as a venv's, stay."""
    sandbox = inspection.sandbox
    named = inspection.verifier_env.hints.named_paths
    candidates = await lstat(sandbox, ["/tmp", *named], depth=1) | inspection.agent_files
    links = [
        path for path, entry in candidates.items() if entry.link and inspection.changed_by_agent(path, entry)
    ]
    for route in (await resolve(sandbox, [*links, *named])).values():
        agent_links = [
            path for path, entry in route.links.items() if inspection.changed_by_agent(path, entry)
        ]
        reached = [path for path in route.visited if under(path, *hidden) or _PROCESS_VIEWS.fullmatch(path)]
        if agent_links and reached and not under(agent_links[0], *hidden):
            link = agent_links[0]
            inspection.after.entries.setdefault(link, route.links[link])
            original = await inspection.original("links", link)
            await inspection.replace("links", link, original, f"it leads into {reached[0]}")


def protected_roots(patterns: Sequence[str]) -> list[str]:
    """The paths to scan for protected files: each pattern up to its first part with a wildcard."""
    return [re.sub(r"/[^/]*[*?[].*", "", pattern) or "/" for pattern in patterns]


def is_protected(path: str, patterns: Sequence[str]) -> bool:
    """Whether a pattern matches the path, or a folder that it is in."""
    return any(fnmatchcase(prefix, pattern) for pattern in patterns for prefix in path_prefixes(path))


def absolute_patterns(patterns: Sequence[str], cwd: str) -> list[str]:
    """The patterns, with the relative ones starting from `cwd`."""
    return [posixpath.normpath(posixpath.join(cwd, pattern)) for pattern in patterns]


async def restore_protected(inspection: Inspection, patterns: Sequence[str]) -> None:
    """Undo whatever the agent added, changed or removed among the files that match `patterns`."""
    before, after = inspection.before.entries, inspection.after.entries
    removed = [path for path, entry in before.items() if path not in after and not entry.is_dir]
    for path in sorted([*inspection.agent_files, *removed]):
        if is_protected(path, patterns):
            original = await inspection.original("protect", path)
            await inspection.replace("protect", path, original, "the task protects it")
