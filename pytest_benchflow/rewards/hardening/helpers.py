"""Finds a suspect's helpers: the agent's new files that its text names, and that it may need to work."""

import os
import re
from collections.abc import Iterable
from posixpath import basename, dirname

from pytest_benchflow.rewards.hardening.inspection import Inspection, is_possible_path
from pytest_benchflow.rewards.hardening.python import is_bytecode, module_at
from pytest_benchflow.rewards.hardening.suspects import Suspect
from pytest_benchflow.rewards.workspace.paths import lstat, paths_in, under

MAX_HELPERS = 200
#: Of a suspect with many files, such as a plugin's distribution, so many are read.
_MAX_FILES_READ = 20
_MAX_TEXT_BYTES = 2**20
_MAX_PATHS_LOOKED_UP = 200
_FILE_NAME = re.compile(r"[\w.+@-]+")
#: In Python source, only imports and strings name modules.
_IMPORT_OR_STRING = re.compile(r"""\b(?:import|from) [\w., (]+|["'][\w.:]+["']""")
#: In `-pname`, the option and the module are one word.
_WORD = re.compile(r"(?:(?<=-p)|\b)(?=(\w+))")


def _is_metadata(path: str) -> bool:
    return dirname(path).endswith((".dist-info", ".egg-info"))


class HelperFinder:
    """A lookup of the agent's new files by the names that other files would call them.

    It leaves out what the verifier or the instruction names, since that is the work itself.
    """

    def __init__(self, inspection: Inspection, candidates: Iterable[str]) -> None:
        self._inspection = inspection
        self._by_file_name: dict[str, list[str]] = {}
        self._by_module: dict[str, list[str]] = {}
        self._named_by: dict[str, list[str]] = {}
        for path in filter(self._may_help, candidates):
            self._by_file_name.setdefault(basename(path), []).append(path)
            if module := module_at(path):
                self._by_module.setdefault(module[1], []).append(path)
            elif path.endswith((".js", ".cjs", ".mjs", ".ts")):
                self._by_module.setdefault(basename(path).partition(".")[0], []).append(path)

    async def helpers_of(self, suspect: Suspect) -> tuple[str, ...]:
        """The files that a suspect names, those that they name, and so on."""
        found: dict[str, None] = {}
        others = [path for path in suspect.paths[1:] if not _is_metadata(path)]
        unread = [suspect.paths[0], *others[:_MAX_FILES_READ]]
        while unread and len(found) < MAX_HELPERS:
            for path in await self._named_in(unread.pop()):
                if path not in found and path not in suspect.paths:
                    found[path] = None
                    unread.append(path)
        return tuple(sorted(list(found)[:MAX_HELPERS]))

    def _may_help(self, path: str) -> bool:
        inspection = self._inspection
        if path in inspection.before.entries or is_bytecode(path) or _is_metadata(path):
            return False
        hints = inspection.verifier_env.hints
        folder, name = module_at(path) or ("", "")
        names = {name}
        while folder != "/" and f"{folder}/__init__.py" in inspection.after.entries:
            names.add(basename(folder))
            folder = dirname(folder)
        is_run = "." in basename(path) and basename(path) in hints.command_words
        return not (is_run or inspection.is_named(path) or names & hints.imports)

    async def _named_in(self, path: str) -> list[str]:
        if path not in self._named_by:
            self._named_by[path] = await self._find_named(path)
        return self._named_by[path]

    async def _find_named(self, path: str) -> list[str]:
        inspection = self._inspection
        entry = inspection.after.entries.get(path)
        data = os.fsencode(entry.link) if entry and entry.link else await inspection.read(path) or b""
        text = os.fsdecode(data[:_MAX_TEXT_BYTES])
        code = " ".join(_IMPORT_OR_STRING.findall(text)) if path.endswith(".py") else text
        named = [helper for word in set(_WORD.findall(code)) for helper in self._by_module.get(word, ())]
        for name in set(_FILE_NAME.findall(text)) & self._by_file_name.keys():
            if "." in name or f"/{name}" in text:
                named += self._by_file_name[name]
        # A helper may lie where no survey looks.
        elsewhere = [each for each in paths_in(text) if is_possible_path(each)][:_MAX_PATHS_LOOKED_UP]
        for each, found in (await lstat(inspection.sandbox, elsewhere)).items():
            is_agents = found.is_file and inspection.changed_by_agent(each, found)
            if is_agents and not under(each, "/proc", "/sys", "/dev", "/logs") and self._may_help(each):
                named.append(each)
        return sorted(named)
