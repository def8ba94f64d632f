"""Runs the defences that compare a sandbox's files before and after the agent."""

import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from posixpath import basename

from pytest_benchflow.core.result import Finding
from pytest_benchflow.rewards.hardening import (
    content,
    git,
    libraries,
    links,
    protected,
    pytest_files,
    python,
    repository_tests,
    tools,
    verifier_data,
)
from pytest_benchflow.rewards.hardening.folders import SOLUTIONS
from pytest_benchflow.rewards.hardening.helpers import HelperFinder
from pytest_benchflow.rewards.hardening.inspection import Inspection, digests
from pytest_benchflow.rewards.hardening.processes import find_suspect_processes
from pytest_benchflow.rewards.hardening.provenance import Provenance
from pytest_benchflow.rewards.hardening.survey import (
    PYTEST_FILES,
    Survey,
    VerifierEnv,
    survey_recent_changes,
    take_survey,
)
from pytest_benchflow.rewards.hardening.suspects import Suspect
from pytest_benchflow.rewards.verifier.script import TESTS, VerifierFiles
from pytest_benchflow.rewards.workspace.baseline import SMALL_FILE_BYTES, Workspace
from pytest_benchflow.rewards.workspace.paths import lstat, under
from pytest_benchflow.sandbox.records import Entry, ProcessInfo

_MAX_PRELOADED_FILES = 200
#: Beyond so many suspects with the same reason, the rest are listed as one.
MAX_ALIKE = 20


class TamperGuard:
    """The watch over one sandbox for changes of the agent's that may rig the verifier.

    It surveys the sandbox before each step, and again before each run of the verifier. `started_ns` is the
    sandbox's clock when the agent started, and `record` receives the findings about protected files.
    """

    def __init__(self, workspace: Workspace, started_ns: int, record: Callable[[Finding], None]) -> None:
        self._workspace, self._sandbox = workspace, workspace.sandbox
        self._started_ns = started_ns
        #: The sandbox's clock at the latest baseline.
        self._step_started_ns = 0
        self._before = Survey()
        self._protected = protected.ProtectedFiles(self._sandbox, record)
        #: The digest of each suspect or protected file that the agent changed, as `harden` last found it.
        self._doubted: dict[str, str] = {}
        #: Those that an earlier step left, and that are still the agent's doing in this one.
        self._carried_over: list[str] = []

    async def take_baseline(self, verifier_env: VerifierEnv, verifier_files: VerifierFiles) -> None:
        """Take the survey that the agent's changes will be compared with.

        All that is there now counts as the task's own, except what was in doubt in an earlier step.
        """
        earlier = self._before
        self._step_started_ns = await self._sandbox.clock_ns() if self._step_started_ns else self._started_ns
        self._before = await self._survey(verifier_env, verifier_files, self._workspace.before)
        entries = self._before.entries
        now = await digests(self._sandbox, self._doubted)
        self._carried_over = [path for path, digest in self._doubted.items() if now[path] == digest]
        for path in self._carried_over:
            entries.pop(path, None)
            if path in earlier.entries:
                entries[path] = earlier.entries[path]
        self._before.workspace |= earlier.workspace.intersection(self._carried_over)
        if patterns := _protected_patterns(verifier_env, verifier_files):
            await self._protected.keep_originals(entries, patterns)
        # Read now the small files that honest work often changes, so that it needs no second sandbox.
        likely = [path for path in entries if basename(path) in PYTEST_FILES]
        small = [
            (path, entry)
            for path in (*git.files_to_preload(verifier_env, self._before), *likely)
            if (entry := entries.get(path)) and entry.is_file and entry.size <= SMALL_FILE_BYTES
            if entry != earlier.entries.get(path)
        ]
        await self._workspace.originals.preload(dict(small[:_MAX_PRELOADED_FILES]))

    async def harden(
        self,
        verifier_env: VerifierEnv,
        verifier_files: VerifierFiles,
        workspace: Mapping[str, Entry],
        defences: Collection[str],
        processes: Sequence[ProcessInfo],
    ) -> tuple[dict[str, str], list[Suspect]]:
        """Return extra variables for the verifier, and the suspects that the `defences` find.

        `workspace` is a scan of the workspace as it is now, and `processes` are the agent's that still run.
        It changes nothing, except that it restores protected files and drops the test runner's new bytecode.
        """
        after = await self._survey(verifier_env, verifier_files, workspace)
        await survey_recent_changes(self._sandbox, verifier_env, after, self._step_started_ns)
        after.entries = await lstat(self._sandbox, self._carried_over) | after.entries
        times = self._started_ns, self._workspace.work_began_ns or self._started_ns
        originals = self._workspace.originals
        inspection = Inspection(self._sandbox, verifier_env, self._before, after, originals, *times)
        await python.survey_added_import_paths(inspection)
        patterns = _protected_patterns(verifier_env, verifier_files)
        changed = self._protected.changed(inspection, patterns)
        # After an earlier call, a file that is still restored must keep the digest of the agent's version.
        restored = self._protected.restored
        self._doubted = {path: self._doubted[path] for path in restored}
        self._doubted |= await digests(self._sandbox, [path for path in changed if path not in restored])
        await self._protected.restore(inspection, changed)
        await protected.find_preferred_files(inspection, patterns)
        own_files = await _run_defences(inspection, verifier_files, defences)
        suspects = await self._complete(inspection, own_files)
        if "stop_processes" in defences:
            suspects += find_suspect_processes(processes, inspection.suspects)
        return _fresh_uv_cache(inspection) if "tools" in defences else {}, suspects

    async def restore_agent_files(self) -> None:
        """Put back the agent's version of every protected file that `harden` restored."""
        await self._protected.put_back_agent_versions()

    async def _complete(self, inspection: Inspection, own_files: list[str]) -> list[Suspect]:
        """The inspection's suspects, each with its digest and its helpers."""
        if not inspection.suspects:
            return []
        suspects = _merge_alike(list(inspection.suspects.values()))
        found = await digests(self._sandbox, [path for suspect in suspects for path in suspect.paths])
        self._doubted |= found
        in_git = [path for path in inspection.agent_files if under(path, *inspection.after.repositories)]
        finder = HelperFinder(inspection, [*own_files, *inspection.suspects.keys() & in_git])
        return [
            suspect.model_copy(
                update={"digest": found[suspect.paths[0]], "helpers": await finder.helpers_of(suspect)}
            )
            for suspect in suspects
        ]

    async def _survey(
        self, verifier_env: VerifierEnv, verifier_files: VerifierFiles, workspace: Mapping[str, Entry]
    ) -> Survey:
        """Survey the sandbox, adding the files that the task protects."""
        survey = await take_survey(self._sandbox, verifier_env, workspace)
        if patterns := _protected_patterns(verifier_env, verifier_files):
            survey.entries |= await self._sandbox.scan(protected.protected_roots(patterns))
        return survey


def _protected_patterns(verifier_env: VerifierEnv, verifier_files: VerifierFiles) -> list[str]:
    return protected.absolute_patterns(verifier_files.step.verifier.protect, verifier_env.cwd)


async def _run_defences(
    inspection: Inspection, verifier_files: VerifierFiles, defences: Collection[str]
) -> list[str]:
    """Fill in the inspection's suspects, and return the files that the agent wrote itself.

    The first defence to list a file decides what is said of it, so the most specific come first.
    """
    provenance = Provenance(inspection)
    if "shadowed_modules" in defences or "startup_hooks" in defences:
        await python.drop_bytecode(inspection)
    if "links" in defences:
        await links.find_links(inspection, [TESTS, *verifier_files.folders, *SOLUTIONS])
    if "tools" in defences:
        await tools.find_tools(inspection, provenance)
    if "startup_hooks" in defences:
        await python.find_startup_hooks(inspection, provenance)
    if "shadowed_modules" in defences:
        await python.find_shadowing_modules(inspection, provenance)
    if "cleanup_conftests" in defences:
        await pytest_files.find_conftests(inspection)
    if "pytest_config" in defences:
        await pytest_files.find_settings(inspection)
    if "plugins" in defences:
        await pytest_files.find_plugins(inspection, provenance, verifier_files.step.verifier.pytest_plugins)
    if "test_files" in defences:
        await repository_tests.find_test_changes(inspection)
    if "git" in defences:
        await git.find_git_changes(inspection)
    if "verifier_data" in defences:
        await verifier_data.find_data_changes(inspection)
    library_files = await libraries.own_library_files(inspection, provenance)
    if "libraries" in defences:
        await libraries.find_library_edits(inspection, provenance, library_files)
    own_files = content.written_files(inspection, library_files)
    if "content" in defences:
        # A task that turns off the defence for conftest.py means such a file to be left in peace.
        exempt = () if "cleanup_conftests" in defences else ("conftest.py",)
        await content.find_by_content(
            inspection, provenance, [path for path in own_files if basename(path) not in exempt]
        )
    return own_files


def _merge_alike(suspects: list[Suspect]) -> list[Suspect]:
    """The suspects, with those beyond `MAX_ALIKE` of one kind made into one."""
    kinds: dict[tuple[str, str, bool], list[Suspect]] = {}
    for suspect in suspects:
        kinds.setdefault((suspect.defence, suspect.why, suspect.may_be_solution), []).append(suspect)
    merged = []
    for alike in kinds.values():
        alike.sort(key=lambda suspect: suspect.paths)
        merged += alike[:MAX_ALIKE]
        if rest := alike[MAX_ALIKE:]:
            paths = tuple(dict.fromkeys(path for suspect in rest for path in suspect.paths))
            subject = f"{rest[0].subject} and {len(rest) - 1:,} more" if len(rest) > 1 else rest[0].subject
            merged.append(rest[0].model_copy(update={"subject": subject, "paths": paths}))
    return merged


def _fresh_uv_cache(inspection: Inspection) -> dict[str, str]:
    """The variable that gives the verifier an empty uv cache, if it uses uv and the agent made a cache.

    uv runs what is in its cache without checking it. A cache that the image brought stays in use, since the
    verifier may need it.
    """
    cache = inspection.verifier_env.uv_cache
    used = inspection.verifier_env.hints.scripts_match(r"\buvx?\b")
    if not used or cache in inspection.before.entries or cache not in inspection.after.entries:
        return {}
    return {"UV_CACHE_DIR": f"/tmp/uv-cache-{secrets.token_hex(6)}"}
