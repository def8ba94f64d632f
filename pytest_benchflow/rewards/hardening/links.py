"""The defence `links`, for links that lead into the verifier's files."""

import re
from collections.abc import Sequence

from pytest_benchflow.rewards.hardening.inspection import Inspection
from pytest_benchflow.rewards.workspace.paths import lstat, resolve, under

#: Through these a link reaches wherever the process that opens it can, whatever its text says.
_PROCESS_VIEWS = re.compile(r"/proc/[^/]+/(root|cwd|fd|task)|/dev/fd")


async def find_links(inspection: Inspection, hidden: Sequence[str]) -> None:
    """List the agent's links that lead into the `hidden` folders. Others, such as a venv's, are fine."""
    sandbox = inspection.sandbox
    named = inspection.verifier_env.hints.named_paths
    candidates = await lstat(sandbox, named, depth=1) | inspection.agent_files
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
            await inspection.suspect("links", link, f"it leads into {reached[0]}")
