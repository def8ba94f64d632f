"""Comparing a sandbox with how it was before the agent, and undoing what would rig the verifier."""

import secrets
from collections.abc import Callable, Collection, Mapping
from posixpath import basename

from pytest_benchflow.core.result import Finding
from pytest_benchflow.rewards.hardening import files, pytest_files, python, tools
from pytest_benchflow.rewards.hardening.folders import SOLUTIONS
from pytest_benchflow.rewards.hardening.inspection import Inspection, cannot, read_version, write_version
from pytest_benchflow.rewards.hardening.provenance import Provenance
from pytest_benchflow.rewards.hardening.survey import PYTEST_FILES, Survey, VerifierEnv, take_survey
from pytest_benchflow.rewards.verifier.script import TESTS, VerifierFiles
from pytest_benchflow.rewards.workspace.baseline import SMALL_FILE_BYTES, Workspace
from pytest_benchflow.rewards.workspace.paths import lstat
from pytest_benchflow.sandbox.records import Entry

_HELD_FILES = 200


class TamperGuard:
    def __init__(self, workspace: Workspace, started_ns: int, record: Callable[[Finding], None]) -> None:
        self._workspace, self._sandbox = workspace, workspace.sandbox
        self._started_ns, self._record = started_ns, record
        self._before = Survey()
        self._last: Inspection | None = None

    async def remember(self, setting: VerifierEnv, suite: VerifierFiles) -> None:
        """Take all that is there now as the task's own, except what the agent planted in an earlier step."""
        earlier, self._before = self._before, await self._survey(setting, suite, self._workspace.before)
        entries = self._before.entries
        for path in await self._still_planted():
            entries.pop(path, None)
            if path in earlier.entries:
                entries[path] = earlier.entries[path]
        protected = files.absolute(suite.step.verifier.protect, setting.cwd)
        likely = [
            (path, entry)
            for path, entry in entries.items()
            if entry.is_file and entry.size <= SMALL_FILE_BYTES and entry != earlier.entries.get(path)
            if basename(path) in PYTEST_FILES or files.is_protected(path, protected)
        ]
        await self._workspace.originals.hold(dict(likely[:_HELD_FILES]))

    async def undo(
        self,
        setting: VerifierEnv,
        suite: VerifierFiles,
        workspace: Mapping[str, Entry],
        features: Collection[str],
    ) -> dict[str, str]:
        """Undo the agent's tampering, and give the variables that the verifier needs besides."""
        after = await self._survey(setting, suite, workspace)
        self._last = inspection = Inspection(
            self._sandbox,
            setting,
            self._before,
            after,
            self._workspace.originals,
            self._started_ns,
            self._record,
        )
        await python.follow_path_files(inspection)
        provenance, verifier = Provenance(inspection), suite.step.verifier
        await files.restore_protected(inspection, files.absolute(verifier.protect, setting.cwd))
        if "links" in features:
            await files.cut_links(inspection, [TESTS, *suite.folders, *SOLUTIONS])
        if "tools" in features:
            await tools.restore_tools(inspection, provenance)
        if "startup_hooks" in features:
            await python.disarm_hooks(inspection, provenance)
        if "shadowed_modules" in features:
            await python.unshadow_modules(inspection, provenance)
        if "cleanup_conftests" in features:
            await pytest_files.revert_conftests(inspection)
        if "pytest_config" in features:
            await pytest_files.revert_settings(inspection)
        if "plugins" in features:
            await pytest_files.unregister_plugins(inspection, provenance, verifier.pytest_plugins)
        return self._own_cache(inspection) if "tools" in features else {}

    async def confirm(self, suite: VerifierFiles) -> None:
        """After the verifier ran beside the agent's processes: none of them put a planted file back."""
        assert self._last is not None
        for path in await self._still_planted():
            name = basename(path)
            shipped = name in self._last.setting.hints.commands or any(
                any(folder.rglob(name)) for folder in suite.step.tests_dirs
            )
            if name in (*PYTEST_FILES, "sitecustomize.py", "usercustomize.py") and not shipped:
                raise cannot(self._last.undone[path][0], f"{path} came back while the verifier ran")

    async def restore_agent_files(self) -> None:
        """Return the agent's files to it."""
        for path, (_, version) in (self._last.undone if self._last else {}).items():
            await write_version(self._sandbox, path, version)

    async def _still_planted(self) -> list[str]:
        """The files that were undone, and that now hold the agent's version."""
        undone = self._last.undone if self._last else {}
        return [
            path
            for path, entry in (await lstat(self._sandbox, undone)).items()
            if (agents := undone[path][1]) and agents.matches(await read_version(self._sandbox, path, entry))
        ]

    async def _survey(
        self, setting: VerifierEnv, suite: VerifierFiles, workspace: Mapping[str, Entry]
    ) -> Survey:
        survey = await take_survey(self._sandbox, setting, workspace)
        if patterns := files.absolute(suite.step.verifier.protect, setting.cwd):
            survey.entries |= await self._sandbox.scan(files.protected_roots(patterns))
        return survey

    def _own_cache(self, inspection: Inspection) -> dict[str, str]:
        """uv runs what is in its cache without checking it. A cache that the image brought may be needed."""
        cache = inspection.setting.uv_cache
        used = inspection.setting.hints.use(r"\buvx?\b")
        if not used or cache in inspection.before.entries or cache not in inspection.after.entries:
            return {}
        inspection.report("tools", "set aside", cache, "the verifier gets a uv cache of its own")
        return {"UV_CACHE_DIR": f"/tmp/uv-cache-{secrets.token_hex(6)}"}
