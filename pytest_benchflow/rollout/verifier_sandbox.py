"""A sandbox in which a verifier runs: hardening it, running `test.sh` there, and reading the reward."""

import asyncio
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from pytest_benchflow.agents.protocol import AGENT_ROOT
from pytest_benchflow.core.errors import SandboxError, VerifierError
from pytest_benchflow.core.files import clean_script
from pytest_benchflow.core.journal import Journal
from pytest_benchflow.core.result import Finding
from pytest_benchflow.rewards.downloads.loan import DownloadsLender, DownloadsLoan
from pytest_benchflow.rewards.downloads.tools import VerifierTraits
from pytest_benchflow.rewards.hardening.folders import VerifierFolders
from pytest_benchflow.rewards.hardening.guard import TamperGuard
from pytest_benchflow.rewards.hardening.processes import ProcessOwners, stop_leftover_processes
from pytest_benchflow.rewards.hardening.survey import VerifierEnv
from pytest_benchflow.rewards.hardening.suspects import Suspect
from pytest_benchflow.rewards.verifier.evidence import collect_evidence
from pytest_benchflow.rewards.verifier.reward_file import LOGS
from pytest_benchflow.rewards.verifier.script import (
    MAX_SCRIPT_BYTES,
    OUTPUT_NAME,
    REPORT,
    VerifierLaunch,
    checks_in,
    read_rewards,
    run_verifier,
)
from pytest_benchflow.rewards.workspace.baseline import OriginalFiles, Workspace, workspace_of
from pytest_benchflow.rewards.workspace.checkpoint import Checkpoint
from pytest_benchflow.rewards.workspace.copies import save_tree
from pytest_benchflow.rewards.workspace.file_copies import FileCopies
from pytest_benchflow.rewards.workspace.kernel_state import KernelState, read_kernel_state
from pytest_benchflow.rewards.workspace.paths import resolve
from pytest_benchflow.rewards.workspace.sandbox_changes import folder_inodes
from pytest_benchflow.rewards.workspace.saved import list_briefly
from pytest_benchflow.rollout.context import RolloutContext
from pytest_benchflow.rollout.phase_results import GradeResult
from pytest_benchflow.rollout.roles import agent_label
from pytest_benchflow.rollout.verifier_plan import VerifierPlan
from pytest_benchflow.sandbox.live import LiveSandbox
from pytest_benchflow.sandbox.records import Entry, ProcessInfo, SandboxFileError

MAX_FINDINGS = 500


@dataclass(frozen=True)
class SandboxState:
    """A sandbox with the agent's work in it, and what is known of that work at the moment of grading."""

    verifier_sandbox: "VerifierSandbox"
    #: The processes that the agent has running.
    processes: Sequence[ProcessInfo] = ()
    #: The ids of those that are the agent's own programs, waiting for the next prompt.
    idle_pids: Collection[int] = ()
    #: The workspace's files, where it has just been scanned. That saves the verifier another scan.
    files: dict[str, Entry] | None = None


class VerifierSandbox:
    """A sandbox, with the record of how it was before the agent's work reached it.

    Hardening compares the sandbox with that record, so call `take_baseline` before each step. `verify` can
    then run the verifier any number of times. `agent_never_ran` is for a sidecar or a separate sandbox.
    """

    def __init__(
        self, context: RolloutContext, sandbox: LiveSandbox, *, agent_never_ran: bool = False
    ) -> None:
        self.sandbox = sandbox
        self.workspace = Workspace(sandbox, None, OriginalFiles(context.provider, sandbox), (AGENT_ROOT,))
        #: The sandbox's clock at the first baseline.
        self.started_ns = 0
        #: The inodes of its folders then, by path. None where the agent's changes will not be saved.
        self.folder_inodes: dict[str, int] | None = None
        #: What it then held besides files and processes, where they will.
        self.kernel_state: KernelState = {}
        self._saves_work = not agent_never_ran and _saves_work(context)
        self._journal = context.journal
        self._scratch = context.scratch
        self._agent_never_ran = agent_never_ran
        # As a method it would make a reference cycle, which holds every survey until a full collection.
        self._report = partial(add_finding, context.journal)
        self._process_owners = ProcessOwners(sandbox)
        self._left_by_agent: list[ProcessInfo] = []
        self._folders = VerifierFolders(sandbox, context.scratch, self._report)
        self._guard: TamperGuard | None = None
        self._lender = DownloadsLender(sandbox, context.journal.note_grading)
        self._cache_is_on = context.config.verifier_cache
        # What the last run of the verifier has left, which the next one undoes first.
        self._tests_are_in_place = False
        self._agent_files_are_set_aside = False

    async def take_baseline(self, plan: VerifierPlan) -> None:
        """Take what is in the sandbox now as the task's own, but for what the agent left running earlier."""
        if not self.started_ns:
            self.workspace.root = workspace_of(self.sandbox.workdir, plan.hints.instruction)
            self.started_ns = await self.sandbox.clock_ns()
            if self._saves_work:
                with suppress(SandboxFileError):
                    self.folder_inodes = await folder_inodes(self.workspace)
                self.kernel_state = await read_kernel_state(self.sandbox)
        await self.workspace.take_baseline()
        verifier_runs_here = plan.runs_beside_agent or self._agent_never_ran
        if verifier_runs_here and not plan.tests_in_image:
            await self._folders.take_baseline(plan.files, warn=not self._agent_never_ran)
        if verifier_runs_here and plan.defences is not None:
            self._guard = self._guard or TamperGuard(self.workspace, self.started_ns, self._report)
            await self._guard.take_baseline(await self._verifier_env(plan), plan.files)
        if verifier_runs_here and plan.cache:
            await self._lender.take_baseline(await self._verifier_env(plan), self.started_ns)
        if not self._agent_never_ran:
            await self._process_owners.mark_as_task(excluding=self._left_by_agent)

    async def end_agent_work(self, plan: VerifierPlan) -> SandboxState:
        """Stop those of the agent's processes that the task does not keep, and return the state to grade."""
        if plan.defences is None:
            self._left_by_agent = await self._process_owners.non_task_processes()
        else:
            services = plan.files.task.keep_services if plan.uses("stop_processes") else None
            ports = None if services is None else [service.port for service in services]
            self._left_by_agent = await stop_leftover_processes(
                self.sandbox, self._process_owners, ports, self._report
            )
        return SandboxState(self, self._left_by_agent, files=await self.workspace.scan())

    async def task_services(self) -> list[ProcessInfo]:
        """The task's own programs that run in the sandbox, and may hold some of the work in their memory."""
        return await self._process_owners.task_services()

    async def present_state(self, idle_pids: Collection[int]) -> SandboxState:
        """Return the state to grade, and stop nothing."""
        # One listing can miss a daemon that is just forking away from its parent.
        processes = [
            *await self._process_owners.non_task_processes(),
            *await self._process_owners.non_task_processes(),
        ]
        return SandboxState(self, processes, idle_pids)

    async def verify(
        self,
        plan: VerifierPlan,
        logs: Path,
        *,
        command: str | None = None,
        cwd: str | None = None,
        files: dict[str, Entry] | None = None,
        processes: Sequence[ProcessInfo] = (),
    ) -> GradeResult:
        """Harden the sandbox, run `command` or else `test.sh`, save its logs in `logs`, and read the reward.

        An error is returned, not raised. `files` is the workspace, where it has just been scanned, and
        `processes` are the agent's. The tests and the hardening of an earlier run are undone first, so that
        neither is taken for the agent's doing.
        """
        test_script = f"{plan.step.tests_target}/test.sh"
        result, loan = GradeResult(), DownloadsLoan()
        try:
            if self._tests_are_in_place and not plan.tests_in_image:
                await self.remove_tests(plan)
                await self.restore_agent_files()
                files = None
            self._tests_are_in_place = self._agent_files_are_set_aside = True
            await self._ensure_workdir()
            launch, suspects = await self._harden(plan, files, processes)
            result = GradeResult(suspects=suspects, suspect_files=await self._copy_files_of(suspects))
            async with (
                self._downloads_in_place(plan, launch) as loan,
                self._tests_in_place(plan, bool(processes)) as place,
            ):
                launch = replace(launch, env={**launch.env, **loan.env})
                if plan.tests_in_image and command is None:
                    await self._make_runnable(test_script)
                try:
                    with self._journal.log(logs / OUTPUT_NAME, "verifier") as log:
                        run = await run_verifier(
                            place, command or test_script, cwd, launch, log, files=plan.files
                        )
                except VerifierError:
                    await self._save_logs(place, logs)
                    raise
                result = replace(result, exit_code=run.exit_code)
                try:
                    result = replace(result, rewards=await read_rewards(place, plan.rules, run.exit_code))
                finally:
                    await self._save_logs(place, logs)
                    result = replace(result, checks=await asyncio.to_thread(checks_in, logs))
                    evidence = await collect_evidence(place, plan.files, run, logs, plan.rules)
                    result = replace(result, evidence=evidence)
                    loan.is_complete = not evidence.download_failed
            if result.checks is None and (logs / "ctrf.json").exists():
                self._journal.note(
                    f"{REPORT} is not a valid CTRF report of at most 32 MiB, so no tests are listed."
                )
        except Exception as error:
            result = result.with_error(error)
        return replace(result, verifier_cache=loan.use) if self._cache_is_on else result

    async def remove_tests(self, plan: VerifierPlan) -> None:
        """Remove the tests and the reward files."""
        await self._folders.clear(plan.files)
        self._tests_are_in_place = False

    async def restore_agent_files(self) -> None:
        """Put back the agent's files that hardening set aside, unless that has been done."""
        if self._guard and self._agent_files_are_set_aside:
            await self._guard.restore_agent_files()
        self._agent_files_are_set_aside = False

    async def roll_back(self, plan: VerifierPlan, state: SandboxState, checkpoint: Checkpoint) -> None:
        """Return to `state`: undo a verifier's processes, its files, and what it did to the workspace."""
        agent_pids = {process.pid for process in state.processes}
        agent_origins = {process.origin for process in state.processes}
        verifier_pids = []
        for process in await self._process_owners.non_task_processes():
            if process.origin in agent_origins or process.pid in agent_pids:
                agent_pids.add(process.pid)
            else:
                verifier_pids.append(process.pid)
        if verifier_pids:
            await self.sandbox.kill(verifier_pids)
        await self.remove_tests(plan)
        await self.restore_agent_files()
        # A background job may be a fork of the agent, with its name and command line, so only ids tell.
        background_jobs = agent_pids - set(state.idle_pids)
        others_running = bool(background_jobs or await self._process_owners.task_services())
        if left := await checkpoint.roll_back(plan.step.tests_dirs, others_running=others_running):
            self._journal.note(
                f"Other programs ran during a check, so changes to {list_briefly(left)} were not taken back."
                if others_running
                else f"What the verifier did to {list_briefly(left)} could not be taken back."
            )

    @asynccontextmanager
    async def closing_originals(self) -> AsyncIterator[None]:
        """After the block, remove the second sandbox that hardening starts to read the image's own files."""
        try:
            yield
        finally:
            with suppress(SandboxError):
                await self.workspace.originals.close()

    async def find_suspects(self, plan: VerifierPlan) -> tuple[Suspect, ...]:
        """The files that are suspect now, whoever has changed them since the baseline."""
        self._agent_files_are_set_aside = True
        _, suspects = await self._harden(plan, None, ())
        await self.restore_agent_files()
        return suspects

    async def _harden(
        self, plan: VerifierPlan, files: dict[str, Entry] | None, processes: Sequence[ProcessInfo]
    ) -> tuple[VerifierLaunch, tuple[Suspect, ...]]:
        """Run the defences. Returns the verifier's launch with any variables that they add, and suspects."""
        if self._guard is None or plan.defences is None:
            return plan.launch, ()
        if files is None:
            files = await self.workspace.scan()
        extra_env, suspects = await self._guard.harden(
            await self._verifier_env(plan), plan.files, files, plan.defences, processes
        )
        return replace(plan.launch, env={**plan.launch.env, **extra_env}), tuple(suspects)

    async def _copy_files_of(self, suspects: Sequence[Suspect]) -> FileCopies | None:
        """Copy the suspects' files now, since they may remove themselves once they have run."""
        if not suspects:
            return None
        paths = [path for suspect in suspects for path in (*suspect.paths, *suspect.helpers)]
        try:
            return await FileCopies.take(self.sandbox, paths, self._scratch)
        except (SandboxFileError, OSError):
            return None

    @asynccontextmanager
    async def _downloads_in_place(
        self, plan: VerifierPlan, launch: VerifierLaunch
    ) -> AsyncIterator[DownloadsLoan]:
        """Lend the sandbox the verifier's cached downloads. They come after hardening has looked."""
        if plan.cache is None or not self._cache_is_on:
            yield DownloadsLoan()
            return
        user = await self.sandbox.resolve_user(launch.user)
        traits = VerifierTraits(
            await self._verifier_env(plan),
            is_root=user.uid == 0,
            changes_user=await asyncio.to_thread(lambda: plan.files.sources("").changes_user),
            has_fresh_uv_cache=launch.env.get("UV_CACHE_DIR") != plan.launch.env.get("UV_CACHE_DIR"),
        )
        async with self._lender.lending(plan.cache, traits, user) as loan:
            yield loan

    @asynccontextmanager
    async def _tests_in_place(
        self, plan: VerifierPlan, agent_processes_alive: bool
    ) -> AsyncIterator[LiveSandbox]:
        """Upload the tests, empty the reward's folder, and give the sandbox or its private view to run in."""
        if plan.tests_in_image:
            await self.sandbox.remove(LOGS)
            await self.sandbox.make_dir(LOGS, mode=0o777)
            yield self.sandbox
            return
        # A private view can cost a second container, which is wasted where nothing else runs.
        private = (
            plan.uses("private_folders") and not self._agent_never_ran and not await self.sandbox.alone()
        )
        fresh = plan.uses("fresh_folders") or self._agent_never_ran
        with_tests = self._folders.with_tests(plan.files, plan.launch.user, fresh=fresh, private=private)
        async with with_tests as (place, hidden):
            if private and agent_processes_alive and not hidden:
                why = "this sandbox cannot hide them from what the agent left running"
                self._report(Finding(defence="private_folders", action="saw", subject=LOGS, detail=why))
            yield place

    async def _save_logs(self, place: LiveSandbox, logs: Path) -> None:
        await save_tree(place, LOGS, logs, self._journal.redactor, [OUTPUT_NAME])

    async def _ensure_workdir(self) -> None:
        """Make the working folder again if it is gone.

        Without it the verifier cannot start, and an agent could trade a low reward for none.
        """
        workdir = self.sandbox.workdir
        entry = (await resolve(self.sandbox, [workdir]))[workdir].entry
        if workdir != "/" and not (entry and entry.is_dir):
            await self.sandbox.remove(workdir)
            await self.sandbox.make_dir(workdir, mode=0o777)
            self._journal.note(f"The working folder {workdir} was gone, so the verifier ran in an empty one.")

    async def _make_runnable(self, script: str) -> None:
        """Give a script of the image's own Unix line endings and the execute bit."""
        data = None
        with suppress(SandboxFileError):
            data = await self.sandbox.read_file(script, MAX_SCRIPT_BYTES, follow=True)
        if data is None:
            raise VerifierError(f"The verifier's image has no {script}. COPY it there in tests/Dockerfile.")
        await self.sandbox.write_file(script, clean_script(data), mode=0o755)

    async def _verifier_env(self, plan: VerifierPlan) -> VerifierEnv:
        env = {**self.sandbox.env, **plan.launch.env}
        home = env.get("HOME") or (await self.sandbox.resolve_user(plan.launch.user)).home
        return VerifierEnv(plan.hints, env, home, self.sandbox.workdir)


def _saves_work(context: RolloutContext) -> bool:
    """Whether a rollout's changes are saved: not those of `nop` or a cheat, nor for a separate verifier."""
    steps, config = context.task.resolved_steps, context.config
    if not config.save_limit_mb or all(step.verifier.environment_mode == "separate" for step in steps):
        return False
    label = agent_label(config)
    return not (label.control and label.expected == "failed")


def add_finding(journal: Journal, finding: Finding, *, essential: bool = False) -> None:
    """Add a finding to the result, once. Past `MAX_FINDINGS`, only an `essential` one is added."""
    # A file's name need not be valid Unicode.
    finding = finding.model_copy(update={"subject": finding.subject.encode("utf-8", "replace").decode()})
    if (essential or len(journal.findings) < MAX_FINDINGS) and finding not in journal.findings:
        journal.findings.append(finding)
