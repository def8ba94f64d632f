"""From the agent's finished work to a reward that can be trusted, or else to a `VerifierError`."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_benchflow.core import layout
from pytest_benchflow.core.backend import Image
from pytest_benchflow.core.errors import SandboxError, SetupError, VerifierError
from pytest_benchflow.core.result import Check, Isolation
from pytest_benchflow.rewards.hardening.processes import stop_leftover_processes
from pytest_benchflow.rewards.verifier.sandbox import VerifierPlan, VerifierSandbox
from pytest_benchflow.rewards.verifier.script import VerifierFiles
from pytest_benchflow.rewards.workspace.changes import Changes, describe_changes
from pytest_benchflow.rewards.workspace.copies import save_tree
from pytest_benchflow.rollout.artifacts import Collector, Parcel
from pytest_benchflow.rollout.assignments import assign, separate_blueprint
from pytest_benchflow.rollout.environment import Blueprint, build_image, check_blueprint
from pytest_benchflow.rollout.examiner import Examiner, Grade, in_spite_of, new_station, not_run
from pytest_benchflow.rollout.keeping import Keeper
from pytest_benchflow.rollout.scope import Scope
from pytest_benchflow.sandbox.live import LiveSandbox
from pytest_benchflow.sandbox.records import Entry, ProcessInfo
from pytest_benchflow.tasks.model import ResolvedStep

if TYPE_CHECKING:
    from pytest_benchflow.rewards.rubrics.strategies import Scorer

__all__ = ["Grade", "Grader", "stage_folder"]


def stage_folder(rollout_dir: Path, stage: ResolvedStep) -> Path:
    """Where a stage's `verifier` and `artifacts` folders go."""
    return rollout_dir / layout.STEPS_DIR / stage.name if stage.name else rollout_dir


class Grader:
    """`prepare` once; then, for each stage, `watch` before the agent and `grade` after it."""

    def __init__(self, scope: Scope) -> None:
        self.exit_code: int | None = None
        self.checks: list[Check] = []
        self.isolation: Isolation | None = None
        self._scope = scope
        self._assignments: dict[str | None, VerifierPlan] = {}
        self._separate: dict[str | None, tuple[Blueprint, Image]] = {}
        self._scorer: Scorer | None = None
        self._station: VerifierSandbox | None = None
        self._running: list[ProcessInfo] = []
        self._changes = Changes(workspace=None)
        self._stages = iter(scope.task.resolved_steps)
        self._soft_checks = count(1)

    async def prepare(self) -> None:
        """Refuse a verifier that cannot run, before anything is spent on the agent."""
        scope, task = self._scope, self._scope.task
        if task.strategy or scope.config.rubric is not None:
            from pytest_benchflow.rewards.rubrics.strategies import scorer_for

            self._scorer = scorer_for(task, scope.config)
        suites = await asyncio.to_thread(
            lambda: [VerifierFiles.read(task, stage) for stage in task.resolved_steps]
        )
        assignments = assign(scope, suites, scripted=self._scorer is None)
        self._assignments = {each.suite.step.name: each for each in assignments}
        for each in assignments:
            if not each.built_in and self._scorer is None:
                await asyncio.to_thread(each.suite.check_links)
        for stage in task.resolved_steps:
            if blueprint := separate_blueprint(task, stage):
                check_blueprint(scope, blueprint)
        await self.build()

    async def build(self) -> None:
        """Build the images of separate verifiers."""
        for stage in self._scope.task.resolved_steps:
            if blueprint := separate_blueprint(self._scope.task, stage):
                self._separate[stage.name] = blueprint, await build_image(self._scope, blueprint)

    async def watch(
        self, sandbox: LiveSandbox, agent_user: str | None, stage: ResolvedStep | None = None
    ) -> None:
        """Note how the sandbox is just before the agent starts on `stage`, by default the next one."""
        stage = stage or next(self._stages)
        in_place = stage.name not in self._separate and stage.verifier.service == "main"
        self._station = station = self._station or new_station(self._scope, sandbox)
        await station.watch(self._assignments[stage.name], guarded=in_place)
        await station.process_owners.adopt(but=self._running)
        privileged = (await sandbox.resolve_user(agent_user)).uid == 0
        self.isolation = "separate" if not in_place else "shared-root" if privileged else "unprivileged"

    async def grade(self, stage: ResolvedStep) -> Grade:
        assert self._station is not None
        sandbox = self._station.sandbox
        async with self._examining(stage) as examiner:
            # A separate verifier ends the agent's sandbox, and one in place still needs its sidecars.
            lost = await sandbox.lost_service()
            grade = await self._grade(self._station, examiner)
            if stage.name not in self._separate:
                lost = lost or await sandbox.lost_service()
        return in_spite_of(lost, grade, self._scope)

    async def check(self, stage: ResolvedStep, idle: Collection[int]) -> Grade:
        """Grade, and leave the agent and its work as they were. `idle` are the agent's own processes."""
        assert self._station is not None
        async with self._examining(stage, soft=True) as examiner:
            examiner.idle = idle
            return await self._check(self._station, examiner)

    async def grade_restored(self, stage: ResolvedStep) -> Grade:
        """Grade a saved workspace that was unpacked after `watch`."""
        assert self._station is not None
        async with self._examining(stage) as examiner:
            return await examiner.in_place(self._station)

    async def grade_parcels(self, stage: ResolvedStep, parcels: Sequence[Parcel]) -> Grade:
        """Grade saved artifacts in the separate verifier's sandbox."""
        async with self._examining(stage) as examiner:
            return await examiner.apart(*self._separate[stage.name], parcels)

    @asynccontextmanager
    async def _examining(self, stage: ResolvedStep, *, soft: bool = False) -> AsyncIterator[Examiner]:
        scope, folder = self._scope, self._scope.journal.folder
        if soft:
            logs, retries = folder / layout.SOFT_CHECKS_DIR / str(next(self._soft_checks)), 0
        else:
            logs, retry = stage_folder(folder, stage) / layout.VERIFIER_DIR, scope.config.retry
            retries = retry.max_retries if retry.retry_on_verifier_infra else 0
        # A cancelled copy may still be writing there, so the rollout's own clean-up has the last word.
        temporary = tempfile.TemporaryDirectory(dir=scope.scratch, ignore_cleanup_errors=True)
        with scope.journal.phase("verifier"), temporary as scratch:
            examiner = Examiner(
                scope, self._assignments[stage.name], self._scorer, Path(scratch), logs, retries
            )
            try:
                async with asyncio.timeout(examiner.deadline_sec):
                    yield examiner
            except TimeoutError:
                hung = f"it took over {examiner.deadline_sec:g} s. Raise --bench-setup-timeout-multiplier."
                raise not_run(SandboxError(hung)) from None
            except (SandboxError, SetupError) as error:
                raise not_run(error) from error
            finally:
                run = examiner.run
                self.exit_code, self.checks = (run.exit_code, run.checks or []) if run else (None, [])
                if self._station:
                    with suppress(SandboxError):
                        await self._station.workspace.originals.close()

    async def _check(self, station: VerifierSandbox, examiner: Examiner) -> Grade:
        stage = examiner.assignment.suite.step
        # One listing can miss a daemon that is just forking away from its parent.
        examiner.running = [*await station.process_owners.others(), *await station.process_owners.others()]
        if stage.name not in self._separate:
            return await examiner.traceless(station)
        collector = Collector(self._scope, stage, examiner.scratch / "artifacts", examiner.scratch)
        await collector.collect(station.sandbox, stop_main=False)
        return await examiner.apart(*self._separate[stage.name], collector.parcels)

    async def _grade(self, station: VerifierSandbox, examiner: Examiner) -> Grade:
        assignment, always = examiner.assignment, self._scope.config.save_workspace
        examiner.running = self._running = await self._settle_processes(station, assignment)
        entries = await station.workspace.scan()
        keeper = Keeper(self._scope, station, assignment, entries, examiner.scratch / "workspace.tar")
        await keeper.hold(self._running)
        if always:
            await keeper.save()
        try:
            await self._record_work(station, assignment.suite.step, entries)
            return await self._examine(station, examiner, entries)
        except (VerifierError, SandboxError, SetupError):
            if not always:
                with suppress(SandboxError):
                    await station.restore_agent_files()
                await keeper.save()
            raise

    async def _examine(
        self, station: VerifierSandbox, examiner: Examiner, entries: dict[str, Entry]
    ) -> Grade:
        scope, assignment, stage = self._scope, examiner.assignment, examiner.assignment.suite.step
        separate, last = self._separate.get(stage.name), stage is scope.task.resolved_steps[-1]
        done_with_agent = last and not scope.config.keep
        folder = stage_folder(scope.journal.folder, stage) / layout.ARTIFACTS_DIR
        collector = Collector(scope, stage, folder, examiner.scratch if separate else None)
        await collector.collect(station.sandbox, stop_main=bool(separate) and done_with_agent)
        if separate:
            if done_with_agent:
                await station.sandbox.stop()
            return await examiner.apart(*separate, collector.parcels)
        grade = await examiner.in_place(station, None if stage.verifier.collect else entries)
        if not last:
            await station.clear(assignment)
        elif scope.config.keep:
            # A private copy is gone by now, and whoever enters the sandbox will want the tests.
            await assignment.suite.upload(station.sandbox, assignment.launch.user)
        if not done_with_agent:
            await station.restore_agent_files()
        return grade

    async def _settle_processes(
        self, station: VerifierSandbox, assignment: VerifierPlan
    ) -> list[ProcessInfo]:
        if assignment.features is None:
            return await station.process_owners.others()
        kept = self._scope.task.keep_services if assignment.uses("stop_processes") else None
        ports = None if kept is None else [each.port for each in kept]
        return await stop_leftover_processes(station.sandbox, station.process_owners, ports, station.record)

    async def _record_work(
        self, station: VerifierSandbox, stage: ResolvedStep, entries: dict[str, Entry]
    ) -> None:
        """A step's folder gets its own changes, and the rollout's the latest change to each file."""
        journal, earlier = self._scope.journal, self._changes
        changes = await describe_changes(station.workspace, entries, journal.redactor)
        files = {each.path: each for each in (*earlier.files, *changes.files)}
        omitted = earlier.omitted + changes.omitted
        self._changes = Changes(workspace=changes.workspace, files=list(files.values()), omitted=omitted)
        journal.write(layout.CHANGES, self._changes.model_dump())
        if stage.name:
            journal.write(stage_folder(journal.folder, stage) / layout.CHANGES, changes.model_dump())
        await save_tree(station.sandbox, "/logs/agent", journal.folder / layout.AGENT_DIR, journal.redactor)
