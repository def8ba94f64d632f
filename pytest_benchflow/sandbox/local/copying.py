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

from pytest_benchflow.sandbox.context import context_files
from pytest_benchflow.sandbox.live import LiveSandbox
from pytest_benchflow.sandbox.local.dockerfile import CheckedInstruction, expand, split_words
from pytest_benchflow.sandbox.shim.folders import folder_to_records
from pytest_benchflow.sandbox.shim.trees import KEEP_MODE, KEEP_OWNER, Record


class Context:
    """What `.dockerignore` leaves of a build's folder. Making one blocks."""

    def __init__(self, folder: Path, dockerfile: Path) -> None:
        self._folder = folder.resolve()
        names = [Path(name) for name, _ in context_files(folder, dockerfile)]
        self._names = {Path(), *names, *(above for name in names for above in name.parents)}

    def hides(self, path: Path) -> bool:
        return not path.is_relative_to(self._folder) or path.relative_to(self._folder) not in self._names

    def find(self, pattern: str) -> list[tuple[str, Path]]:
        """The name and the real path of each match. A link is followed only within the context."""
        parts = Path(posixpath.normpath(f"/{pattern}").lstrip("/")).parts
        matches = [
            (name.name, (self._folder / name).resolve())
            for name in sorted(self._names)
            if len(name.parts) == len(parts)
            and (name.parts == parts or all(map(fnmatchcase, name.parts, parts)))
        ]
        return [(name, path) for name, path in matches if not self.hides(path)]


async def copy(
    sandbox: LiveSandbox,
    context: Context,
    step: CheckedInstruction,
    flags: Mapping[str, str],
    variables: Mapping[str, str],
    workdir: str,
) -> None:
    words = [expand(word, variables) for word in step.as_list() or ()] or split_words(step.value, variables)
    if len(words) < 2:
        raise step.error("needs a source and a destination. Add the one that is missing.")
    if not re.fullmatch(r"[0-7]{0,4}", flags.get("chmod", "")):
        raise step.refusal("a --chmod that is not octal")
    mode = int(flags["chmod"], 8) if flags.get("chmod") else None
    owner = await sandbox.resolve_user(flags.get("chown") or "0:0")
    target = posixpath.normpath(posixpath.join(workdir, words[-1]))
    into = words[-1].endswith(("/", "/.")) or words[-1] == "." or await _is_folder(sandbox, target)
    sources = await asyncio.to_thread(_sources, context, step, words[:-1])
    if len(sources) + len(step.heredocs) > 1 and not into:
        raise step.error("has several sources. End its destination with a slash.")

    def adjust(record: Record) -> Record:
        bits = record.mode if mode is None else stat.S_IFMT(record.mode) | mode
        if stat.S_ISDIR(bits) and not record.path and mode is None:
            bits = stat.S_IFDIR | 0o755
        return replace(record, mode=bits, uid=owner.uid, gid=owner.gid, flags=KEEP_MODE | KEEP_OWNER)

    for heredoc in step.heredocs:
        text = expand(heredoc.text, variables) if heredoc.expands else heredoc.text
        path = f"{target}/{heredoc.name}" if into else target
        await sandbox.write_file(
            path, text, mode=0o644 if mode is None else mode, owner=f"{owner.uid}:{owner.gid}"
        )
    for name, source in sources:
        if step.name == "ADD" and source.is_file() and await asyncio.to_thread(_is_archive, source):
            await sandbox.make_dir(target)
            await sandbox.unpack(source, target, replace=False)
        else:
            fill = partial(folder_to_records, source, adjust=adjust, ignore=context.hides, any_link=True)
            await sandbox.put_records(f"{target}/{name}" if into and not source.is_dir() else target, fill)


def _sources(context: Context, step: CheckedInstruction, patterns: list[str]) -> list[tuple[str, Path]]:
    sources = []
    for pattern in patterns:
        if not (step.heredocs and pattern.startswith("<<")):
            found = context.find(pattern)
            if not found and not set("*?[").intersection(pattern):
                raise step.error(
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
