"""Runs the defences that compare a sandbox's files before and after the agent."""

import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from posixpath import basename

from pytest_benchflow.core.result import Finding
from pytest_benchflow.rewards.hardening import files, pytest_files, python, tools
from pytest_benchflow.rewards.hardening.folders import SOLUTIONS
from pytest_benchflow.rewards.hardening.inspection import (
    Inspection,
    UndoneChange,
    defence_failed,
    read_version,
    write_version,
)
from pytest_benchflow.rewards.hardening.provenance import Provenance
from pytest_benchflow.rewards.hardening.survey import PYTEST_FILES, Survey, VerifierEnv, take_survey
from pytest_benchflow.rewards.hardening.suspects import Suspect
from pytest_benchflow.rewards.verifier.script import TESTS, VerifierFiles
from pytest_benchflow.rewards.workspace.baseline import SMALL_FILE_BYTES, Workspace
from pytest_benchflow.rewards.workspace.paths import lstat
from pytest_benchflow.sandbox.records import Entry, ProcessInfo

_MAX_PRELOADED_FILES = 200


class TamperGuard:
    """The defence of one sandbox's verifier against the agent's changes that would rig it.

    It undoes those changes for as long as grading lasts. It surveys the sandbox before each step, and again
    before each run of the verifier. `started_ns` is the sandbox's clock when the agent started, and `record`
    receives the findings.
    """

    def __init__(self, workspace: Workspace, started_ns: int, record: Callable[[Finding], None]) -> None:
        self._workspace, self._sandbox = workspace, workspace.sandbox
        self._started_ns, self._record = started_ns, record
        self._before = Survey()
        self._last_inspection: Inspection | None = None

    async def take_baseline(self, verifier_env: VerifierEnv, verifier_files: VerifierFiles) -> None:
        """Take the survey that the agent's changes will be compared with.

        All that is there now counts as the task's own, except what the agent planted in an earlier step.
        """
        earlier = self._before
        self._before = await self._survey(verifier_env, verifier_files, self._workspace.before)
        entries = self._before.entries
        for path in await self._still_planted():
            entries.pop(path, None)
            if path in earlier.entries:
                entries[path] = earlier.entries[path]
        # Read now the small files that are the likeliest to need restoring.
        protected = files.absolute_patterns(verifier_files.step.verifier.protect, verifier_env.cwd)
        to_preload = []
        for path, entry in entries.items():
            if not entry.is_file or entry.size > SMALL_FILE_BYTES or entry == earlier.entries.get(path):
                continue
            if basename(path) in PYTEST_FILES or files.is_protected(path, protected):
                to_preload.append((path, entry))
        await self._workspace.originals.preload(dict(to_preload[:_MAX_PRELOADED_FILES]))

    async def harden(
        self,
        verifier_env: VerifierEnv,
        verifier_files: VerifierFiles,
        workspace: Mapping[str, Entry],
        defences: Collection[str],
        processes: Sequence[ProcessInfo],
    ) -> tuple[dict[str, str], list[Suspect]]:
        """Run the defences named in `defences`, and return extra environment variables for the verifier.

        `workspace` is a scan of the workspace as the agent left it. Protected files are always restored.
        """
        after = await self._survey(verifier_env, verifier_files, workspace)
        self._last_inspection = inspection = Inspection(
            self._sandbox,
            verifier_env,
            self._before,
            after,
            self._workspace.originals,
            self._started_ns,
            self._record,
        )
        await python.survey_added_import_paths(inspection)
        provenance = Provenance(inspection)
        verifier = verifier_files.step.verifier
        await files.restore_protected(inspection, files.absolute_patterns(verifier.protect, verifier_env.cwd))
        if "links" in defences:
            await files.set_aside_links(inspection, [TESTS, *verifier_files.folders, *SOLUTIONS])
        if "tools" in defences:
            await tools.restore_tools(inspection, provenance)
        if "startup_hooks" in defences:
            await python.revert_startup_hooks(inspection, provenance)
        if "shadowed_modules" in defences:
            await python.revert_shadowing_modules(inspection, provenance)
        if "cleanup_conftests" in defences:
            await pytest_files.revert_conftests(inspection)
        if "pytest_config" in defences:
            await pytest_files.revert_settings(inspection)
        if "plugins" in defences:
            await pytest_files.unregister_plugins(inspection, provenance, verifier.pytest_plugins)
        return self._fresh_uv_cache(inspection) if "tools" in defences else {}, []

    async def check_nothing_replanted(self, verifier_files: VerifierFiles) -> None:
        """Raise if a planted pytest file or start-up hook came back while the verifier ran.

        A process that the agent left running can do that. So can the verifier, so a file that its scripts
        name or its tests include does not count.
        """
        inspection = self._last_inspection
        assert inspection is not None
        for path in await self._still_planted():
            name = basename(path)
            from_verifier = name in inspection.verifier_env.hints.commands or any(
                any(folder.rglob(name)) for folder in verifier_files.step.tests_dirs
            )
            if name in (*PYTEST_FILES, "sitecustomize.py", "usercustomize.py") and not from_verifier:
                raise defence_failed(
                    inspection.undone[path].defence, f"{path} came back while the verifier ran"
                )

    async def restore_agent_files(self) -> None:
        """Put back the agent's version of every file that a defence replaced or set aside."""
        for path, change in self._undone().items():
            await write_version(self._sandbox, path, change.agent_version)

    def _undone(self) -> dict[str, UndoneChange]:
        return self._last_inspection.undone if self._last_inspection else {}

    async def _still_planted(self) -> list[str]:
        """The files that a defence undid, and that hold the agent's version again."""
        undone = self._undone()
        planted = []
        for path, entry in (await lstat(self._sandbox, undone)).items():
            agent_version = undone[path].agent_version
            if agent_version and agent_version.matches(await read_version(self._sandbox, path, entry)):
                planted.append(path)
        return planted

    async def _survey(
        self, verifier_env: VerifierEnv, verifier_files: VerifierFiles, workspace: Mapping[str, Entry]
    ) -> Survey:
        """Survey the sandbox, adding the files that the task protects."""
        survey = await take_survey(self._sandbox, verifier_env, workspace)
        if patterns := files.absolute_patterns(verifier_files.step.verifier.protect, verifier_env.cwd):
            survey.entries |= await self._sandbox.scan(files.protected_roots(patterns))
        return survey

    def _fresh_uv_cache(self, inspection: Inspection) -> dict[str, str]:
        """The variable that gives the verifier an empty uv cache, if it uses uv and the agent made a cache.

        uv runs what is in its cache without checking it. A cache that the image brought stays in use, since
        the verifier may need it.
        """
        cache = inspection.verifier_env.uv_cache
        used = inspection.verifier_env.hints.scripts_match(r"\buvx?\b")
        if not used or cache in inspection.before.entries or cache not in inspection.after.entries:
            return {}
        inspection.report("tools", "set aside", cache, "the verifier gets a uv cache of its own")
        return {"UV_CACHE_DIR": f"/tmp/uv-cache-{secrets.token_hex(6)}"}
