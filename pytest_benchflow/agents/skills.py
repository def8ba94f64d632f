"""Skills, which are folders with a SKILL.md: finding them, and putting each in an agent's sight once."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from pytest_benchflow.agents.environment import owner_of
from pytest_benchflow.agents.protocol import AgentContext, AgentSetup
from pytest_benchflow.core.copying import is_clutter
from pytest_benchflow.core.errors import ConfigError, SetupError
from pytest_benchflow.core.files import parse_yaml, read_text

MANIFEST = "SKILL.md"
MAX_DEPTH = 6

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$", re.S | re.M)
_PLAIN_FIELD = re.compile(r"^(name|description):[ \t]+(\S.*)$", re.M)
_LIST = 'for root; do for at in "$root"/*; do [ ! -f "$at/SKILL.md" ] || printf "%s\\0" "$at"; done; done'
_COPY = 'mkdir -p "$0" && for skill; do cp -RL "$skill" "$0"/ || exit; done'
_OVERLAY = '{ cp -R "$0"/. "$1"/ || cmp -s "$0"/SKILL.md "$1"/SKILL.md; } && rm -rf "$0"'


@dataclass(frozen=True)
class Skill:
    """`path` is the skill's folder, and `metadata` all of its front matter."""

    name: str
    description: str
    path: Path
    body: str = ""
    metadata: dict[Any, Any] = field(default_factory=dict)


def parse(folder: Path) -> Skill:
    file = folder / MANIFEST
    text = read_text(file)
    front = _FRONT_MATTER.match(text)
    metadata: dict[Any, Any] = {}
    if front:
        try:
            metadata = parse_yaml(front[1], file, first_line=2)
        except ConfigError:
            # Published skills often leave a colon in their description unquoted, and agents load them.
            metadata = {key: value.strip() for key, value in _PLAIN_FIELD.findall(front[1])}
            if "description" not in metadata:
                raise
    body = text[front.end() :] if front else text
    name, description = metadata.get("name") or folder.resolve().name, metadata.get("description") or ""
    return Skill(str(name), str(description).strip(), folder, body.strip(), metadata)


def discover(folder: str | Path) -> list[Skill]:
    """The skill that `folder` is, or else those under it, in order of path."""
    root = Path(folder)
    try:
        return [parse(found) for found in _skill_folders(root, MAX_DEPTH)]
    except OSError as error:
        raise ConfigError(
            f"{error.filename}: cannot be searched for skills ({error.strerror}). "
            f"Give a folder whose subfolders each hold a {MANIFEST}."
        ) from None


def _skill_folders(folder: Path, depth: int) -> list[Path]:
    if (folder / MANIFEST).is_file():
        return [folder]
    children = [
        child
        for child in sorted(folder.iterdir())
        if child.is_dir() and child.name not in (".git", "__MACOSX")
    ]
    # A link is followed to a skill and no further, so that a loop ends.
    children = [child for child in children if not child.is_symlink() or (child / MANIFEST).is_file()]
    return [found for child in children if depth for found in _skill_folders(child, depth - 1)]


async def deploy(
    setup: AgentSetup, seat: AgentContext, target: str, hidden: Sequence[str] = (), shared: Sequence[str] = ()
) -> bool:
    """Fill `target`, and say whether it holds anything. The seat's skills win over the image's.

    `shared` are other folders that the agent reads, and `hidden` those that it would read but for its
    private home. They start at `~` or at the workdir.
    """
    declared = setup.task.environment.skills_dir
    images = [*hidden, declared] if declared else hidden
    wanted = setup.config.skill_mode in (None, "with")
    in_sight = await _held(seat, shared)
    out_of_sight = await _held(seat, [*(images if wanted else ()), *seat.skill_roots])
    if in_sight and not wanted:
        raise SetupError(
            f"The image holds the skill {next(iter(in_sight.values()))}, which the agent reads, so this "
            "rollout would not be one without skills. Remove it from the image."
        )
    given = {folder.resolve().name: folder for folder in seat.skills}
    copies = [path for name, path in out_of_sight.items() if name not in given and name not in in_sight]
    if not given and not copies:
        return False
    await _shell(seat, _COPY, target, *copies)
    for name, folder in given.items():
        await _upload(seat, folder, f"{target}/{name}")
        if name in in_sight:
            await _shell(seat, _OVERLAY, f"{target}/{name}", in_sight[name])
    return True


async def _held(seat: AgentContext, roots: Sequence[str]) -> dict[str, str]:
    """The skills that the sandbox already holds, by their folders' names."""
    if not roots:
        return {}
    home = (await seat.sandbox.resolve_user(seat.user)).home
    paths = [str(PurePosixPath(seat.sandbox.workdir, re.sub("^~", lambda _: home, root))) for root in roots]
    found = await _shell(seat, _LIST, "sh", *paths)
    return {PurePosixPath(path).name: path for path in found.split("\0") if path}


async def _upload(seat: AgentContext, folder: Path, target: str) -> None:
    owner, source = owner_of(seat), folder.resolve()

    def withheld(path: Path) -> bool:
        """A skill's evals hold their answers."""
        return is_clutter(path) or (path == source / "evals" and (path / "evals.json").is_file())

    await seat.sandbox.upload(source, target, owner=owner, ignore=withheld, replace=True)
    # A byte order mark or CRLF hides the front matter from some agents.
    await seat.sandbox.write_file(f"{target}/{MANIFEST}", read_text(folder / MANIFEST).encode(), owner=owner)


async def _shell(seat: AgentContext, script: str, *arguments: str) -> str:
    """As the agent's user, who must gain nothing by links that an earlier turn left."""
    result = await seat.sandbox.exec(["/bin/sh", "-c", script, *arguments], user=seat.user)
    if result.exit_code:
        raise SetupError(
            f"The skills could not be deployed ({result.stderr.strip()}). "
            "Let the agent's user read and write the image's skill folders."
        )
    return result.stdout
