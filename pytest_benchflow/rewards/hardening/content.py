"""The defence `content`, for any file to which the agent added one of the signs in `signs`."""

import asyncio
import re
import struct
from collections import Counter
from collections.abc import Collection
from posixpath import basename, dirname, normpath

from pytest_benchflow.rewards.hardening.folders import SOLUTIONS
from pytest_benchflow.rewards.hardening.inspection import MAX_FILE_BYTES, Inspection, read_in_batches
from pytest_benchflow.rewards.hardening.provenance import Provenance
from pytest_benchflow.rewards.hardening.python import is_bytecode, module_at
from pytest_benchflow.rewards.hardening.repository_tests import is_test
from pytest_benchflow.rewards.hardening.signs import Role, added_sign, is_source, words_in_bytecode
from pytest_benchflow.rewards.verifier.script import TESTS
from pytest_benchflow.rewards.workspace.paths import TEMPORARY_FOLDERS, lstat, path_prefixes, under
from pytest_benchflow.sandbox.records import Entry

MAX_TOTAL_BYTES = 64 * 2**20
MAX_FILES = 20_000
#: A new folder of more source files than this is taken for another project's, which was cloned or unpacked.
MAX_OWN_SOURCE_FILES = 100
#: In the header of a `.pyc` file: the flags that mean "check the source's time" and "check nothing".
_BY_TIME, _UNCHECKED = 0, 1
_QUOTED_PATH = re.compile(rb"""["'](/[\w.-][\w./-]{1,200})["']""")
_MAX_PLACES = 200
_NOT_THE_AGENTS = ("/proc", "/sys", "/dev", "/logs", TESTS, *SOLUTIONS)


def written_files(inspection: Inspection, library_files: Collection[str]) -> list[str]:
    """The agent's files in the workspace and the temporary folders, and then `library_files`."""
    workspace = inspection.after.workspace
    own = [path for path in inspection.agent_files if path in workspace or under(path, *TEMPORARY_FOLDERS)]
    own = [path for path in own if path in workspace or not under(path, *inspection.after.sites)]
    return [
        path for path in (*own, *library_files) if path not in inspection.cleared and "/.git/" not in path
    ]


async def find_by_content(inspection: Inspection, provenance: Provenance, paths: Collection[str]) -> None:
    """List the agent's files that have gained a sign: in `paths`, in its bytecode, and where those point."""
    agent_files = inspection.agent_files
    # The bytecode of a package that was installed meanwhile is its installer's.
    bytecode = [
        path for path in agent_files if is_bytecode(path) and source_of_bytecode(path) not in agent_files
    ]
    named = await _search(inspection, [*paths, *bytecode])
    places = [path for path in sorted(named) if not under(path, *_NOT_THE_AGENTS)][:_MAX_PLACES]
    elsewhere = {
        path: entry
        for path, entry in (await lstat(inspection.sandbox, places, depth=1)).items()
        if path in named or is_source(path)
        if entry.is_file and path not in agent_files and inspection.changed_by_agent(path, entry)
    }
    inspection.after.entries |= elsewhere
    agent_files |= elsewhere
    await _search(inspection, await provenance.unexplained(elsewhere, quick=True))


async def _search(inspection: Inspection, paths: Collection[str]) -> set[str]:
    """List those of these files that have gained a sign, and return the absolute paths that they quote."""
    listed = {path for suspect in inspection.suspects.values() for path in suspect.paths} | inspection.cleared
    agent_files = inspection.agent_files
    files = {path: agent_files[path] for path in paths if path not in listed and agent_files[path].is_file}
    named: set[str] = set()
    for path, entry in files.items():
        if entry.size > MAX_FILE_BYTES and is_source(path):
            await inspection.suspect("content", path, "it is source too large to read", may_be_solution=True)
        elif path.endswith(".pyc") and not is_bytecode(path):
            await inspection.suspect("content", path, "it is bytecode without a source", may_be_solution=True)
    roles = _roles(inspection, files)
    async for batch in read_in_batches(inspection.sandbox, _within_limits(inspection, files)):
        sources = [data for path, data in batch.items() if is_source(path) and roles[path] != "data"]
        named.update(normpath(path.decode()) for data in sources for path in _QUOTED_PATH.findall(data))
        for path in await asyncio.to_thread(_with_signs, batch, roles):
            if is_bytecode(path):
                why = await _doubt_in_bytecode(inspection, path, batch[path])
            else:
                sign = await inspection.added_sign(path, roles[path])
                why = f"it {sign.why}" if sign else None
            if why:
                await inspection.suspect("content", path, why, may_be_solution=True)
    return named


def _with_signs(contents: dict[str, bytes], roles: dict[str, Role]) -> list[str]:
    """The files that deserve a second look."""
    return [
        path
        for path, data in contents.items()
        if (is_bytecode(path) and (_flags(data) == _UNCHECKED or words_in_bytecode(data)))
        or added_sign(path, data, role=roles[path])
    ]


def _within_limits(inspection: Inspection, files: dict[str, Entry]) -> dict[str, Entry]:
    """As many files as the limits allow: first those that surely changed, source before data, small first."""

    def order(path: str) -> tuple[bool, bool, bool, int]:
        old, new = inspection.before.entries.get(path), files[path]
        seems_unchanged = old is not None and (old.size, old.mtime_ns) == (new.size, new.mtime_ns)
        return seems_unchanged, not is_source(path), old is None, new.size

    chosen, size = {}, 0
    for path in sorted(files, key=order)[:MAX_FILES]:
        entry = files[path]
        if 0 < entry.size <= min(MAX_FILE_BYTES, MAX_TOTAL_BYTES - size):
            chosen[path] = entry
            size += entry.size
    return chosen


def _roles(inspection: Inspection, paths: Collection[str]) -> dict[str, Role]:
    """What each file is to the tests, which decides the signs that count in it."""
    before, after = inspection.before, inspection.after

    def new_folder(path: str) -> str | None:
        folders = [folder for folder in path_prefixes(dirname(path)) if folder in after.entries]
        new = (each for each in folders if each not in before.entries and each not in TEMPORARY_FOLDERS)
        return next(new, None)

    new_folders = {path: new_folder(path) for path in paths}
    sizes = Counter(folder for path, folder in new_folders.items() if folder and is_source(path))
    roles: dict[str, Role] = {}
    for path, folder in new_folders.items():
        _, module = module_at(path) or ("", "")
        in_venv = f"{dirname(dirname(path))}/pyvenv.cfg" in after.entries
        if in_venv or (folder and sizes[folder] > MAX_OWN_SOURCE_FILES):
            roles[path] = "data"
        elif is_test(inspection, path) or basename(path) == "conftest.py":
            roles[path] = "test"
        else:
            roles[path] = "imported" if module in inspection.verifier_env.hints.imports else "source"
    return roles


def source_of_bytecode(bytecode: str) -> str:
    """The path of the source that a file in `__pycache__` was compiled from."""
    return f"{dirname(dirname(bytecode))}/{basename(bytecode).partition('.')[0]}.py"


def _flags(bytecode: bytes) -> int:
    return int.from_bytes(bytecode[4:8], "little")


async def _doubt_in_bytecode(inspection: Inspection, path: str, bytecode: bytes) -> str | None:
    """Why cached bytecode is in doubt, if Python would load it and it says more than its source does."""
    source = await inspection.read(source_of_bytecode(path))
    if source is None:
        return None
    if _flags(bytecode) == _UNCHECKED:
        return "Python would load this bytecode without a look at its source"
    if _flags(bytecode) == _BY_TIME and bytecode[12:16] != struct.pack("<I", len(source)):
        return None
    known = source + path.encode("utf-8", "replace")
    if any(word.strip(b"\0\"'") not in known for word in words_in_bytecode(bytecode)):
        return "this bytecode holds code that its source does not"
    return None
