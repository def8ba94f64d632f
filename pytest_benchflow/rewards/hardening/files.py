"""Links that reach for the verifier's files, and files that the task declares protected."""

import posixpath
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from pytest_benchflow.rewards.hardening.inspection import Inspection
from pytest_benchflow.rewards.workspace.paths import lineage, lstat, resolve, under

#: Through these a link reaches wherever the process that opens it can, whatever its text says.
_PROCESS_VIEWS = re.compile(r"/proc/[^/]+/(root|cwd|fd|task)|/dev/fd")


async def cut_links(inspection: Inspection, hidden: Sequence[str]) -> None:
    """Set aside the agent's links that lead into `hidden`. Other links, such as a venv's, stay."""
    sandbox, named = inspection.sandbox, inspection.setting.hints.named_paths
    nearby = await lstat(sandbox, ["/tmp", *named], depth=1) | inspection.touched
    links = [path for path, entry in nearby.items() if entry.link and inspection.is_agents(path, entry)]
    for route in (await resolve(sandbox, [*links, *named])).values():
        own = [path for path, entry in route.links.items() if inspection.is_agents(path, entry)]
        reached = [step for step in route.passed if under(step, *hidden) or _PROCESS_VIEWS.fullmatch(step)]
        if own and reached and not under(own[0], *hidden):
            inspection.after.entries.setdefault(own[0], route.links[own[0]])
            original = await inspection.original("links", own[0])
            await inspection.replace("links", own[0], original, f"it leads into {reached[0]}")


def protected_roots(patterns: Sequence[str]) -> list[str]:
    """The part of each pattern before its first wildcard."""
    return [re.sub(r"/[^/]*[*?[].*", "", pattern) or "/" for pattern in patterns]


def is_protected(path: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(step, pattern) for pattern in patterns for step in lineage(path))


def absolute(patterns: Sequence[str], cwd: str) -> list[str]:
    return [posixpath.normpath(posixpath.join(cwd, pattern)) for pattern in patterns]


async def restore_protected(inspection: Inspection, patterns: Sequence[str]) -> None:
    before, after = inspection.before.entries, inspection.after.entries
    removed = [path for path, entry in before.items() if path not in after and not entry.is_dir]
    for path in sorted([*inspection.touched, *removed]):
        if is_protected(path, patterns):
            original = await inspection.original("protect", path)
            await inspection.replace("protect", path, original, "the task protects it")
