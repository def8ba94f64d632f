"""COPY and ADD, with Docker's rules for wildcards, folders and archives."""

import asyncio
import posixpath
import re
import stat
import tarfile
from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from pytest_benchflow.core.dockerfile_words import expand, split_words
from pytest_benchflow.sandbox.context import context_files
from pytest_benchflow.sandbox.live import LiveSandbox
from pytest_benchflow.sandbox.local.dockerfile import CheckedInstruction
from pytest_benchflow.sandbox.shim.folders import folder_to_records
from pytest_benchflow.sandbox.shim.trees import KEEP_MODE, KEEP_OWNER, TreeRecord


class LocalBuildContext:
    """The files of a build's folder that `.dockerignore` leaves visible. Making one reads the disk."""

    def __init__(self, folder: Path, dockerfile: Path) -> None:
        self._folder = folder.resolve()
        names = [Path(name) for name, _ in context_files(folder, dockerfile)]
        self._names = {Path(), *names}
        for name in names:
            self._names.update(name.parents)

    def excludes(self, path: Path) -> bool:
        """Whether an absolute path lies outside the context, or is ignored."""
        return not path.is_relative_to(self._folder) or path.relative_to(self._folder) not in self._names

    def find(self, pattern: str) -> list[tuple[str, Path]]:
        """Return the last name and the real path of each match of a COPY's source.

        A link is followed only within the context.
        """
        wanted = Path(posixpath.normpath(f"/{pattern}").lstrip("/")).parts
        matches = []
        for name in sorted(self._names):
            if len(name.parts) != len(wanted):
                continue
            if name.parts == wanted or all(map(fnmatchcase, name.parts, wanted)):
                real_path = (self._folder / name).resolve()
                if not self.excludes(real_path):
                    matches.append((name.name, real_path))
        return matches


async def copy_files(
    sandbox: LiveSandbox,
    context: LocalBuildContext,
    instruction: CheckedInstruction,
    flags: Mapping[str, str],
    variables: Mapping[str, str],
    workdir: str,
) -> None:
    """Apply one COPY or ADD in the sandbox. `flags` are its options, with their variables replaced."""
    if json_words := instruction.as_list():
        words = [expand(word, variables) for word in json_words]
    else:
        words = split_words(instruction.value, variables)
    if len(words) < 2:
        raise instruction.error("needs a source and a destination. Add the one that is missing.")
    if not re.fullmatch(r"[0-7]{0,4}", flags.get("chmod", "")):
        raise instruction.refusal("a --chmod that is not octal")
    mode = int(flags["chmod"], 8) if flags.get("chmod") else None
    owner = await sandbox.resolve_user(flags.get("chown") or "0:0")
    *patterns, destination = words
    target = posixpath.normpath(posixpath.join(workdir, destination))
    into_folder = destination.endswith(("/", "/.")) or destination == "." or await _is_folder(sandbox, target)
    sources = await asyncio.to_thread(_find_sources, context, instruction, patterns)
    if len(sources) + len(instruction.heredocs) > 1 and not into_folder:
        raise instruction.error("has several sources. End its destination with a slash.")

    def adjust(record: TreeRecord) -> TreeRecord:
        if mode is not None:
            bits = stat.S_IFMT(record.mode) | mode
        elif stat.S_ISDIR(record.mode) and not record.path:
            bits = stat.S_IFDIR | 0o755  # Only a folder's content is copied, and not its own mode.
        else:
            bits = record.mode
        return replace(record, mode=bits, uid=owner.uid, gid=owner.gid, flags=KEEP_MODE | KEEP_OWNER)

    for heredoc in instruction.heredocs:
        text = expand(heredoc.text, variables) if heredoc.expands else heredoc.text
        path = f"{target}/{heredoc.name}" if into_folder else target
        await sandbox.write_file(
            path, text, mode=0o644 if mode is None else mode, owner=f"{owner.uid}:{owner.gid}"
        )
    for name, source in sources:
        if instruction.name == "ADD" and source.is_file() and await asyncio.to_thread(_is_archive, source):
            await sandbox.make_dir(target)
            await sandbox.unpack(source, target, replace=False)
        else:
            fill = partial(folder_to_records, source, adjust=adjust, ignore=context.excludes, any_link=True)
            path = f"{target}/{name}" if into_folder and not source.is_dir() else target
            await sandbox.put_records(path, fill)


def _find_sources(
    context: LocalBuildContext, instruction: CheckedInstruction, patterns: list[str]
) -> list[tuple[str, Path]]:
    """Return the matches of every source but the heredocs. Only a wildcard may match nothing."""
    sources = []
    for pattern in patterns:
        if instruction.heredocs and pattern.startswith("<<"):
            continue
        found = context.find(pattern)
        has_wildcard = any(character in pattern for character in "*?[")
        if not found and not has_wildcard:
            raise instruction.error(
                f"cannot find {pattern!r} in the context. Check the path, links and .dockerignore."
            )
        sources += found
    return sources


def _is_archive(path: Path) -> bool:
    try:
        with tarfile.open(path) as archive:
            return archive.next() is not None
    except (tarfile.TarError, EOFError, OSError):
        return False


async def _is_folder(sandbox: LiveSandbox, path: str) -> bool:
    return any(entry.is_dir for entry in (await sandbox.scan([f"{path}/."], depth=0)).values())
