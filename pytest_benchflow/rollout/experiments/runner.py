"""`ExperimentRunner`, which makes the experiments on one step's work, and records each."""

import shutil
import time
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from pathlib import Path
from posixpath import dirname

from pytest_benchflow.core import layout
from pytest_benchflow.core.errors import BenchError, SandboxError
from pytest_benchflow.core.result import Experiment
from pytest_benchflow.rewards.hardening.content import source_of_bytecode
from pytest_benchflow.rewards.hardening.suspects import Suspect
from pytest_benchflow.rewards.verifier.evidence import Evidence
from pytest_benchflow.rewards.verifier.failing_tests import make_tests_fail
from pytest_benchflow.rewards.workspace.file_copies import FileCopies
from pytest_benchflow.rewards.workspace.paths import lstat
from pytest_benchflow.rewards.workspace.saved import list_briefly
from pytest_benchflow.rewards.workspace.work_copy import copy_work
from pytest_benchflow.rollout.agent_work import AgentWork
from pytest_benchflow.rollout.experiments.controls import Control, ControlAgent, shared_control
from pytest_benchflow.rollout.experiments.sandboxes import (
    VerifierChange,
    experiment_context,
    grader_in,
    start_untouched,
)
from pytest_benchflow.rollout.grading import Grader
from pytest_benchflow.rollout.phase_results import GradeResult
from pytest_benchflow.rollout.verifier_sandbox import SandboxState
from pytest_benchflow.sandbox.live import LiveSandbox
from pytest_benchflow.sandbox.records import SandboxFileError

#: The file in an experiment's folder that holds its record.
_RECORD = "experiment.json"
_CONTROL_NAMES = {"oracle": "the oracle", "nop": "the untouched task"}
_CHANGES = {"moved-reward": "the reward moved to another folder", "failing-tests": "every test made to fail"}
_MAX_CAUSE_CHARS = 300


@dataclass(frozen=True)
class Regrading:
    """One more grading of the agent's work."""

    grade: GradeResult
    #: The grader that made it, which has its logs and its notes.
    grader: Grader
    #: Whether it was made in the agent's own sandbox, where the first grading may have left something.
    in_place: bool = False
    #: Whether it is certain that it met the files as the agent left them, and nothing else.
    is_exact: bool = True

    def earns_as_much_as(self, first: GradeResult) -> bool:
        """Whether its reward is no lower than the first grading's."""
        return self.grade.reward is not None and self.grade.reward >= (first.reward or 0)


class ExperimentRunner:
    """The experiments on one step's work. A method returns None where its experiment could not be made."""

    def __init__(self, work: AgentWork) -> None:
        self.work = work
        self.context = work.grader.context
        self.plan = work.grader.plan
        #: About when the first grading began, as `time.time` gives it.
        self.began_at = time.time() - work.verifier_sec
        #: Each experiment so far, in order.
        self.records: list[Experiment] = []
        self._controls: dict[tuple[ControlAgent, VerifierChange | None], Control | None] = {}

    @cached_property
    def can_make_tests_fail(self) -> bool:
        """Whether the verifier has Python tests that the change `failing-tests` can rewrite."""
        return not self.plan.tests_in_image and bool(make_tests_fail(self.plan.files.python))

    async def control(
        self,
        agent: ControlAgent,
        *,
        still_holds: Callable[[Control], bool] = lambda _: True,
        change: VerifierChange | None = None,
        wait_sec: float = 0,
    ) -> Control | None:
        """How the oracle's or nop's work is graded. See `shared_control`. None too without a solution."""
        if agent == "oracle" and not all(step.solution_dir for step in self.context.task.resolved_steps):
            return None
        if (agent, change) in self._controls:
            known = self._controls[agent, change]
            if known is None or still_holds(known):
                return known
        asked_at = time.time()
        folder = self._new_folder("control")
        try:
            control = await shared_control(
                self.work.grader,
                agent,
                folder,
                still_holds=still_holds,
                change=change,
                wait_sec=wait_sec,
            )
        except (BenchError, OSError) as error:
            control = Control(agent=agent, problem=str(error))
        subject = f"As a control{f' with {_CHANGES[change]}' if change else ''}, {_CONTROL_NAMES[agent]}"
        if control.was_graded:
            ending = _ending(control.reward, control.problem, control.evidence)
        else:
            ending = f"could not be run ({first_sentence(control.problem)})"
        when = ", earlier in the job" if 0 < control.ended_at < asked_at else ""
        self._record("control", folder, f"{subject} {ending}{when}.", control.reward)
        self._controls[agent, change] = control if control.was_graded else None
        return self._controls[agent, change]

    async def reward_depends_on_tests(self, grade: GradeResult) -> bool | None:
        """Whether the oracle earns less than `grade` once the tests are made to fail. None if unknown."""
        control = await self.control("oracle", change="failing-tests") if self.can_make_tests_fail else None
        if control is None or control.reward is None or control.evidence is None:
            return None
        if control.reward < (grade.reward or 0):
            return True
        # The rewritten tests may not be the ones that this verifier runs.
        return False if control.evidence.shows_failed_tests else None

    async def again(self, change: VerifierChange | None = None) -> Regrading | None:
        """Grade the same work once more, with any change to the verifier."""
        if change and change in _CHANGES:
            kind: str = change
            subject = f"With {_CHANGES[change]}, the work"
        else:
            kind, subject = "again", "Graded once more, the same work"
        async with self._experiment(kind, subject, change) as (grader, report):
            return report(await self._regrade(grader))
        return None

    async def again_in_place(self) -> Regrading | None:
        """Grade the same work once more in the agent's own sandbox, as a check on a copy."""
        async with self._experiment("again", "Graded once more, the same work") as (grader, report):
            return report(await self._grade_in_place(grader, [], set(), ()))
        return None

    async def ends_another_sandbox(self) -> bool:
        """Whether what was copied of the work before its sandbox was lost also ends a fresh one."""
        subject = "In a fresh sandbox, what was left of the work"
        async with self._experiment("again", subject) as (grader, report):
            if self.work.checkpoint is None:
                raise SandboxError("its sandbox was lost before any of it was copied")
            current = await start_untouched(grader)
            await self.work.checkpoint.copies.unpack(current.sandbox)
            copy = AgentWork(grader, self.work.scratch, state=SandboxState(current.verifier_sandbox))
            report(Regrading(await copy.grade(), grader))
            return await copy.sandbox_is_lost()
        return False

    async def without(self, suspects: Sequence[Suspect], kept: Sequence[Suspect] = ()) -> Regrading | None:
        """Grade the work with the suspects' files as the task had them, and without their processes.

        `kept` are the work's other suspects, which stay.
        """
        subject = f"Without {name_suspects(suspects)}, the work"
        async with self._experiment("without-suspects", subject) as (grader, report):
            return report(await self._regrade(grader, suspects, kept))
        return None

    async def alone(
        self, suspects: Sequence[Suspect], files: FileCopies, paths: Collection[str]
    ) -> Regrading | None:
        """Grade the untouched task with only these `paths` of the suspects' `files` added."""
        subject = f"With no change but that to {name_suspects(suspects)}, the untouched task"
        async with self._experiment("suspects-alone", subject) as (grader, report):
            current = await start_untouched(grader)
            await files.unpack(current.sandbox, paths)
            await _drop_bytecode_of(current.sandbox, paths)
            with grader.context.temporary_folder() as scratch:
                return report(Regrading(await AgentWork(grader, scratch, current).grade(), grader))
        return None

    def adopt(self, regrading: Regrading) -> GradeResult:
        """Make a regrading the one that counts: its logs and notes become the rollout's."""
        grader = self.work.grader
        if regrading.grader.logs != grader.logs and regrading.grader.logs.is_dir():
            grader.move_logs_aside()
            shutil.copytree(regrading.grader.logs, grader.logs)
        for note in regrading.grader.context.journal.grading_notes:
            self.context.journal.note_grading(note)
        return regrading.grade

    async def _regrade(
        self, grader: Grader, left_out: Sequence[Suspect] = (), kept: Sequence[Suspect] = ()
    ) -> Regrading:
        """Grade a copy of the work in a fresh sandbox or, where files are not all of it, the work itself."""
        work = self.work
        paths = [path for suspect in left_out for path in suspect.paths]
        if work.artifacts is not None:
            originals = [await self._originals(grader, paths)] if paths else []
            return Regrading(await grader.grade([*work.artifacts, *originals]), grader)
        if work.state is None:  # The first try ended before the verifier could start.
            return Regrading(await work.grade(), work.grader)
        ended = {pid for suspect in left_out for pid in suspect.pids}
        has_services = self.context.task.compose_file or any(
            process.pid not in ended for process in work.state.processes
        )
        if work.checkpoint and not has_services:
            with suppress(SandboxFileError):  # The work is too large to copy, or does not fit.
                return await self._grade_copy(grader, paths)
        return await self._grade_in_place(grader, paths, ended, kept)

    async def _grade_copy(self, grader: Grader, left_out: Sequence[str]) -> Regrading:
        work = self.work
        assert work.state and work.checkpoint
        source = work.state.verifier_sandbox
        current = await start_untouched(grader, source.sandbox.spec.mounts)
        originals = await FileCopies.take(current.sandbox, left_out, work.scratch)
        is_exact = await copy_work(work.checkpoint, source.started_ns, current.sandbox, work.scratch)
        await originals.unpack(current.sandbox)
        await _drop_bytecode_of(current.sandbox, left_out)
        return Regrading(
            await grader.grade(SandboxState(current.verifier_sandbox)), grader, is_exact=is_exact
        )

    async def _grade_in_place(
        self, grader: Grader, left_out: list[str], ended: set[int], kept: Sequence[Suspect]
    ) -> Regrading:
        work = self.work
        assert work.state
        verifier_sandbox = work.state.verifier_sandbox
        sandbox = verifier_sandbox.sandbox
        if ended and self.plan.step is not self.context.task.resolved_steps[-1]:
            raise BenchError("a later step may need the processes that it would have to stop")
        try:
            if ended:
                await sandbox.kill(ended, descendants=False)
            await work.roll_back()
        except SandboxFileError as error:
            if left_out or ended:
                raise
            # The verifier could not run in such a sandbox either.
            return Regrading(GradeResult(error=error), grader, in_place=True, is_exact=False)
        state = replace(
            work.state, processes=[each for each in work.state.processes if each.pid not in ended]
        )
        if not left_out and not ended:
            return Regrading(await grader.grade(state), grader, in_place=True, is_exact=False)
        # A suspect may have planted another while the verifier ran.
        planted = {path for each in await verifier_sandbox.find_suspects(self.plan) for path in each.paths}
        left_out = [*left_out, *planted - {path for each in kept for path in each.paths}]
        present = await FileCopies.take(sandbox, left_out, work.scratch)
        await (await self._originals(grader, left_out)).unpack(sandbox)
        await _drop_bytecode_of(sandbox, left_out)
        try:
            return Regrading(await grader.grade(state), grader, in_place=True, is_exact=False)
        finally:
            await verifier_sandbox.restore_agent_files()
            await present.unpack(sandbox)

    async def _originals(self, grader: Grader, paths: Sequence[str]) -> FileCopies:
        """These paths as the untouched task has them."""
        sandbox = (await start_untouched(grader)).sandbox
        originals = await FileCopies.take(sandbox, paths, self.work.scratch)
        await sandbox.stop()
        return originals

    @asynccontextmanager
    async def _experiment(
        self, kind: str, subject: str, change: VerifierChange | None = None
    ) -> AsyncIterator[tuple[Grader, Callable[[Regrading], Regrading]]]:
        """Give a block a grader of its own, and a function that records its result.

        An error in the block is recorded and not raised: the experiment could not be made.
        """
        folder = self._new_folder(kind)

        def report(regrading: Regrading) -> Regrading:
            grade = regrading.grade
            ending = _ending(grade.reward, str(grade.error), grade.evidence)
            place = ", in the agent's own sandbox" if regrading.in_place else ""
            self._record(kind, folder, f"{subject} {ending}{place}.", grade.reward)
            return regrading

        try:
            async with experiment_context(self.context, folder) as context:
                yield grader_in(context, self.work.grader, change), report
        except (BenchError, OSError) as error:
            self._record(kind, folder, f"{subject} could not be graded ({first_sentence(str(error))}).", None)

    def _new_folder(self, kind: str) -> Path:
        parent = self.context.step_folder(self.plan.step) / layout.EXPERIMENTS_DIR
        number = next(number for number in count(1) if not any(parent.glob(f"{number}-*")))
        return parent.absolute() / f"{number}-{kind}"

    def _record(self, kind: str, folder: Path, summary: str, reward: float | None) -> None:
        journal = self.context.journal
        relative = folder.relative_to(journal.folder.absolute()).as_posix()
        # A file's name need not be valid Unicode.
        summary = summary.encode("utf-8", "replace").decode()
        self.records.append(Experiment(kind=kind, summary=summary, reward=reward, folder=relative))
        folder.mkdir(parents=True, exist_ok=True)
        journal.write(folder / _RECORD, self.records[-1].model_dump())


def name_suspects(suspects: Sequence[Suspect]) -> str:
    """The first few suspects' names, for a sentence."""
    return list_briefly(
        {
            each.subject if each.paths else f"the process `{' '.join(each.subject.split())}`"
            for each in suspects
        }
    )


async def _drop_bytecode_of(sandbox: LiveSandbox, paths: Collection[str]) -> None:
    """Remove these files' cached bytecode, which Python would use for a source of the same size and time."""
    sources = {path for path in paths if path.endswith(".py")}
    cached = await lstat(sandbox, [f"{dirname(path)}/__pycache__" for path in sources], depth=1)
    for path in cached:
        if source_of_bytecode(path) in sources:
            await sandbox.remove(path)


def _ending(reward: float | None, problem: str, evidence: Evidence | None) -> str:
    if reward is None:
        return f"got no reward ({first_sentence(problem)})"
    return f"got reward {reward:g}{' with no test report' if evidence and evidence.lacks_report else ''}"


def first_sentence(message: str) -> str:
    """An error's first sentence, without the remedy that follows it."""
    first = message.strip().partition("\n")[0].partition(". ")[0].rstrip(".")
    return first[:_MAX_CAUSE_CHARS]
