"""A sandbox in which a verifier runs, watched from before the agent's work reaches it."""

import asyncio
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from pytest_benchflow.core.backend import SandboxProvider
from pytest_benchflow.core.errors import VerifierError
from pytest_benchflow.core.journal import Journal, tail_of
from pytest_benchflow.core.result import Check, Finding
from pytest_benchflow.core.scripts import clean_script
from pytest_benchflow.rewards.hardening.folders import VerifierFolders
from pytest_benchflow.rewards.hardening.guard import TamperGuard
from pytest_benchflow.rewards.hardening.hints import TaskHints
from pytest_benchflow.rewards.hardening.processes import ProcessOwners
from pytest_benchflow.rewards.hardening.survey import VerifierEnv
from pytest_benchflow.rewards.verifier.reward_file import LOGS, RewardRules
from pytest_benchflow.rewards.verifier.script import (
    MAX_SCRIPT_BYTES,
    OUTPUT_NAME,
    REPORT,
    VerifierFiles,
    VerifierLaunch,
    checks_in,
    read_rewards,
    run_verifier,
)
from pytest_benchflow.rewards.workspace.baseline import Originals, Workspace, workspace_of
from pytest_benchflow.rewards.workspace.copies import save_tree
from pytest_benchflow.rewards.workspace.paths import resolve
from pytest_benchflow.sandbox.live import LiveSandbox
from pytest_benchflow.sandbox.records import Entry, SandboxFileError

MAX_FINDINGS = 500


@dataclass(frozen=True)
class VerifierPlan:
    """A stage's verifier, ready to run."""

    suite: VerifierFiles
    hints: TaskHints
    launch: VerifierLaunch
    rules: RewardRules
    #: The defences that are on. None where hardening is off altogether.
    features: frozenset[str] | None
    #: The verifier's own image holds the tests.
    built_in: bool = False

    def uses(self, feature: str) -> bool:
        return self.features is not None and feature in self.features


@dataclass
class VerifierRun:
    """One run of the verifier. It is filled in as far as the run gets."""

    folder: Path
    #: The agent, or something that it started, may be running beside the verifier.
    agent_processes_alive: bool = False
    #: The workspace, where it has just been scanned.
    entries: Mapping[str, Entry] | None = None
    exit_code: int | None = None
    checks: list[Check] | None = None


def _record(journal: Journal, finding: Finding) -> None:
    finding = finding.model_copy(update={"subject": finding.subject.encode("utf-8", "replace").decode()})
    if len(journal.findings) < MAX_FINDINGS and finding not in journal.findings:
        journal.findings.append(finding)


class VerifierSandbox:
    """`alone` is a sandbox in which the agent never ran anything."""

    def __init__(
        self,
        sandbox: LiveSandbox,
        provider: SandboxProvider,
        journal: Journal,
        scratch: Path,
        *,
        alone: bool = False,
        foreign: tuple[str, ...] = (),
    ) -> None:
        self.sandbox, self._journal, self._alone = sandbox, journal, alone
        # As a method it would make a cycle, which holds every survey until a full collection.
        self.record = partial(_record, journal)
        self.workspace = Workspace(sandbox, None, Originals(provider, sandbox), foreign)
        self.process_owners = ProcessOwners(sandbox)
        #: The sandbox's clock when it was first watched.
        self.started_ns = 0
        self._folders = VerifierFolders(sandbox, scratch, self.record)
        self._guard: TamperGuard | None = None

    async def watch(self, assignment: VerifierPlan, *, guarded: bool = True) -> None:
        """Take what is in the sandbox now as the task's own."""
        if not self.started_ns:
            self.workspace.root = workspace_of(self.sandbox.workdir, assignment.hints.instruction)
            self.started_ns = await self.sandbox.clock_ns()
        await self.workspace.remember()
        if guarded and not assignment.built_in:
            await self._folders.remember(assignment.suite, warn=not self._alone)
        if guarded and assignment.features is not None:
            self._guard = self._guard or TamperGuard(self.workspace, self.started_ns, self.record)
            await self._guard.remember(await self._setting(assignment), assignment.suite)

    async def verify(
        self, assignment: VerifierPlan, run: VerifierRun, command: str | None = None, cwd: str | None = None
    ) -> dict[str, float]:
        """Harden, run `command` or else test.sh, save the logs, and read the reward."""
        suite, launch = assignment.suite, assignment.launch
        await self._ensure_workdir()
        if self._guard and assignment.features is not None:
            entries = await self.workspace.scan() if run.entries is None else run.entries
            run.entries = None
            extra = await self._guard.undo(
                await self._setting(assignment), suite, entries, assignment.features
            )
            launch = replace(launch, env={**launch.env, **extra})
        script = f"{suite.step.tests_target}/test.sh"
        if assignment.built_in:
            await self.sandbox.remove(LOGS)
            await self.sandbox.make_dir(LOGS, mode=0o777)
            if command is None:
                await self._make_runnable(script)
            return await self._run(self.sandbox, assignment, run, command or script, cwd, launch)
        # A private view can cost a second container, which is wasted where nothing else runs.
        private = assignment.uses("private_folders") and not self._alone and not await self.sandbox.alone()
        fresh = assignment.uses("fresh_folders") or self._alone
        async with self._folders.filled(suite, launch.user, fresh=fresh, private=private) as (place, hidden):
            if private and run.agent_processes_alive and not hidden:
                why = "this sandbox cannot hide them from what the agent left running"
                self.record(Finding(defence="private_folders", action="saw", subject=LOGS, detail=why))
            rewards = await self._run(place, assignment, run, command or script, cwd, launch)
        if self._guard and run.agent_processes_alive:
            await self._guard.confirm(suite)
        return rewards

    async def clear(self, assignment: VerifierPlan) -> None:
        """Leave neither tests nor rewards behind."""
        await self._folders.clear(assignment.suite)

    async def restore_agent_files(self) -> None:
        if self._guard:
            await self._guard.restore_agent_files()

    async def _run(
        self,
        place: LiveSandbox,
        assignment: VerifierPlan,
        run: VerifierRun,
        command: str,
        cwd: str | None,
        launch: VerifierLaunch,
    ) -> dict[str, float]:
        journal, output = self._journal, run.folder / OUTPUT_NAME
        try:
            with journal.log(output, "verifier") as log:
                run.exit_code = await run_verifier(place, command, cwd, launch, log)
        except VerifierError:
            await save_tree(place, LOGS, run.folder, journal.redactor, [OUTPUT_NAME])
            raise
        try:
            rewards = await read_rewards(place, assignment.rules)
        except VerifierError as error:
            raise VerifierError(f"{error} It exited with code {run.exit_code}.", kind=error.kind) from None
        finally:
            await save_tree(place, LOGS, run.folder, journal.redactor, [OUTPUT_NAME])
            run.checks = await asyncio.to_thread(checks_in, run.folder)
        if run.checks is None and (run.folder / "ctrf.json").exists():
            journal.note(f"{REPORT} is not a valid CTRF report of at most 32 MiB, so no tests are listed.")
        if assignment.uses("test_report") and rewards["reward"] > 0 and run.checks is None:
            self._require_report(assignment.hints, tail_of(output, 200, 2**16))
        return rewards

    def _require_report(self, hints: TaskHints, output: str) -> None:
        """Code under test that ends pytest with status 0 leaves neither its report nor its summary."""
        asked = len(re.findall(rf"--ctrf[= ]+[\"']?{REPORT}", hints.commands))
        if 0 < asked == hints.commands.count("ctrf.json") and not re.search(r"\d+ (passed|failed)", output):
            why = "pytest was asked for this report, and ended before it wrote one"
            self.record(Finding(defence="test_report", action="saw", subject=REPORT, detail=why))
            raise VerifierError(
                "The verifier gave a reward although pytest never finished, as when the code under test ends "
                "the process. Run that code in a child process, or set `test_report = false` under "
                "[verifier.hardening].",
                kind="hardening",
            )

    async def _ensure_workdir(self) -> None:
        """Without it the verifier cannot start, and an agent could trade a low reward for none."""
        workdir = self.sandbox.workdir
        entry = (await resolve(self.sandbox, [workdir]))[workdir].entry
        if workdir != "/" and not (entry and entry.is_dir):
            await self.sandbox.remove(workdir)
            await self.sandbox.make_dir(workdir, mode=0o777)
            self._journal.note(f"The working folder {workdir} was gone, so the verifier ran in an empty one.")

    async def _make_runnable(self, script: str) -> None:
        data = None
        with suppress(SandboxFileError):
            data = await self.sandbox.read_file(script, MAX_SCRIPT_BYTES, follow=True)
        if data is None:
            raise VerifierError(f"The verifier's image has no {script}. COPY it there in tests/Dockerfile.")
        await self.sandbox.write_file(script, clean_script(data), mode=0o755)

    async def _setting(self, assignment: VerifierPlan) -> VerifierEnv:
        launch = assignment.launch
        env = {**self.sandbox.env, **launch.env}
        home = env.get("HOME") or (await self.sandbox.resolve_user(launch.user)).home
        return VerifierEnv(assignment.hints, env, home, self.sandbox.workdir)
