"""Running the oracle once, and keeping on the host all that it changed in each step."""

import asyncio
import re
import stat
from collections.abc import AsyncIterator, Collection, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from posixpath import dirname
from typing import Self

from pydantic import BaseModel

from pytest_benchflow.core.result import Isolation
from pytest_benchflow.core.reward_math import reaches
from pytest_benchflow.rewards.mutations.edits import as_text, mentions
from pytest_benchflow.rewards.workspace.file_copies import FileCopies
from pytest_benchflow.rewards.workspace.paths import TEMPORARY_FOLDERS, path_prefixes, under
from pytest_benchflow.rewards.workspace.sandbox_changes import download_folder_of
from pytest_benchflow.rewards.workspace.work_copy import MAX_WORK_BYTES, changed_since, compare_with_fresh
from pytest_benchflow.rollout import phases
from pytest_benchflow.rollout.agent_work import AgentWork
from pytest_benchflow.rollout.context import RolloutContext
from pytest_benchflow.rollout.experiments.controls import control_settings, enter_next_step
from pytest_benchflow.rollout.experiments.runner import first_sentence
from pytest_benchflow.rollout.experiments.sandboxes import experiment_context, grader_in
from pytest_benchflow.rollout.grading import Grader
from pytest_benchflow.rollout.mutants.services import Service, note_services
from pytest_benchflow.rollout.path_kinds import (
    installed_paths,
    is_by_product,
    is_written_by,
    system_settings,
)
from pytest_benchflow.rollout.roles import resolve_scenes
from pytest_benchflow.rollout.setup import set_up_step
from pytest_benchflow.rollout.steps import StepContext
from pytest_benchflow.rollout.turns import SceneRunner
from pytest_benchflow.rollout.verifier_sandbox import SandboxState
from pytest_benchflow.sandbox.files import READ_LIMIT
from pytest_benchflow.sandbox.live import LiveSandbox
from pytest_benchflow.sandbox.records import Entry, TooLargeError
from pytest_benchflow.tasks.model import ResolvedStep

#: Of the files beside `solve.sh`, only smaller ones are read for the paths that they name.
_MAX_SCRIPT_BYTES = 2**20
_LIBRARY_BYTECODE = re.compile(r"(/(?:usr|opt)/.*lib/python3[^/]*.*)/__pycache__/[^/]+\.pyc")


class SavedCopies(BaseModel):
    """`FileCopies` that another process can open."""

    file: str
    absent: list[str]
    absent_folders: list[str]
    n_paths: int

    @classmethod
    async def take(cls, sandbox: LiveSandbox, paths: Iterable[str], folder: Path) -> Self:
        copies = await FileCopies.take(sandbox, set(paths) - {"/"}, folder)
        return cls(
            file=str(copies.file),
            absent=sorted(copies.absent),
            absent_folders=sorted(copies.absent_folders),
            n_paths=len(copies.records),
        )

    def reopen(self) -> FileCopies:
        """Read the list of the copies. This blocks."""
        return FileCopies.reopen(Path(self.file), self.absent, self.absent_folders)

    async def unpack(self, sandbox: LiveSandbox) -> None:
        if self.n_paths or self.absent:
            await (await asyncio.to_thread(self.reopen)).unpack(sandbox)


class RecordedStep(BaseModel):
    """A sandbox as the oracle left it at the end of one step, in what it differs from a fresh one."""

    #: The packages that the oracle installed, and all its other changes.
    packages: SavedCopies
    work: SavedCopies
    #: The packages that the verifier then installed.
    tools: SavedCopies | None = None
    services: list[Service]
    #: The files and links that the oracle itself wrote in this step, and the paths that it removed.
    written: list[str]
    removed: list[str]
    #: Those of `written` that are compiled programs.
    compiled: list[str]
    #: Those of `written` that came with a package, and that it then edited.
    edited_packages: list[str]
    #: `written` and `removed`, as they were before the step.
    originals: SavedCopies
    workspace: str | None
    isolation: Isolation


class OracleRecording(BaseModel):
    """The oracle's work on each step of a task, or else why it is of no use."""

    steps: list[RecordedStep] = []
    problem: str | None = None


def solution_text(step: ResolvedStep) -> str:
    """The text of the scripts in a step's solution. This blocks."""
    assert step.solution_dir
    scripts = sorted(
        path for path in step.solution_dir.rglob("*") if path.suffix in (".sh", ".py") and path.is_file()
    )
    return "\n".join(
        as_text(path.read_bytes()) for path in scripts if path.stat().st_size <= _MAX_SCRIPT_BYTES
    )


@asynccontextmanager
async def oracle_context(context: RolloutContext, logs: Path) -> AsyncIterator[RolloutContext]:
    """A context like the rollout's in which the oracle plays, and whose sandboxes end with the block."""
    logs.mkdir(parents=True, exist_ok=True)
    async with experiment_context(context, logs, **control_settings(context, "oracle")) as inner:
        yield inner


async def record_oracle(
    graders: Sequence[Grader], built: phases.BuiltEnvironment, folder: Path
) -> OracleRecording:
    """Run the oracle through every step, and keep its work in `folder`. A fault of the machine is raised."""
    async with oracle_context(graders[0].context, folder / "logs") as context:
        plan = phases.preflight(context, resolve_scenes(context))
        sandbox = await phases.start(context, plan, built)
        started_ns = await sandbox.clock_ns()
        scene_runner = SceneRunner(context, None)
        steps: list[RecordedStep] = []
        current = None
        for grader in (grader_in(context, each) for each in graders):
            current = await enter_next_step(sandbox, grader, current)
            recorder = _StepRecorder(current, built, folder, started_ns, await sandbox.clock_ns(), steps[-1:])
            (await scene_runner.play(plan.scenes, current)).raise_error()
            with context.temporary_folder() as scratch:
                grade = await AgentWork(grader, scratch, current, on_end=recorder.record_work).grade()
            if recorder.problem:
                return OracleRecording(problem=recorder.problem)
            if grade.error and grade.error_kind == "verifier-sandbox":
                raise grade.error
            if grade.reward is None or not reaches(grade.reward, context.config.threshold):
                ending = (
                    f"no reward ({first_sentence(str(grade.error))})"
                    if grade.error
                    else f"reward {grade.reward:g}"
                )
                where = f" in the step {grader.step.name}" if grader.step.name else ""
                advice = "Run the task with --agent oracle to see why."
                return OracleRecording(problem=f"the oracle itself got {ending}{where}. {advice}")
            steps.append(await recorder.with_tools())
    return OracleRecording(steps=steps)


class _StepRecorder:
    """The maker of one `RecordedStep`: first of the work, and after grading of the verifier's tools."""

    def __init__(
        self,
        current: StepContext,
        built: phases.BuiltEnvironment,
        folder: Path,
        started_ns: int,
        step_started_ns: int,
        previous: Sequence[RecordedStep],
    ) -> None:
        self._current, self._sandbox = current, current.sandbox
        self._built = built
        self._folder = folder
        self._started_ns, self._step_started_ns = started_ns, step_started_ns
        self._previous = previous
        self._workspace = current.verifier_sandbox.workspace.root
        self._recorded: RecordedStep | None = None
        self._ended_ns = 0
        #: Why the work could not be recorded.
        self.problem: str | None = None

    async def record_work(self, state: SandboxState) -> None:
        """Copy the sandbox's changes. A fresh sandbox shows what was removed, and what was there before."""
        context = self._current.grader.context
        async with experiment_context(context, context.journal.folder) as inner:
            fresh = await phases.start(inner, phases.preflight(inner), self._built)
            try:
                self._recorded = await self._record(state, fresh)
            except TooLargeError as error:
                self.problem = f"the oracle's work is too large to copy. {error}"
        self._ended_ns = await self._sandbox.clock_ns()

    async def _record(self, state: SandboxState, fresh: LiveSandbox) -> RecordedStep:
        sandbox, folder = self._sandbox, self._folder
        changed, here, there = await compare_with_fresh(sandbox, fresh, self._started_ns)
        changed = {path: entry for path, entry in changed.items() if not download_folder_of(path)}
        if sum(entry.size for entry in changed.values()) > MAX_WORK_BYTES:
            raise TooLargeError(f"It changed over {MAX_WORK_BYTES >> 30} GiB.")
        gone = {path: there[path] for path in there.keys() - here.keys() if not download_folder_of(path)}
        installed = await installed_paths(sandbox, changed, self._workspace, self._started_ns)
        uninstalled = await installed_paths(sandbox, gone, self._workspace, self._started_ns)
        solution = await asyncio.to_thread(solution_text, self._current.step)
        edited = {path for path in installed if self._is_edited(path, changed[path], solution)}
        installed -= edited
        uninstalled = {path for path in uninstalled if not mentions(solution, path)}
        instruction = self._current.grader.plan.hints.instruction
        written = [
            path
            for path, entry in changed.items()
            if (entry.is_file or entry.is_link)
            and path not in installed
            and not is_by_product(path, instruction)
            if not self._started_ns <= entry.ctime_ns < self._step_started_ns
        ]
        removed = [path for path in gone.keys() - uninstalled if not is_by_product(path, instruction)]
        for earlier in self._previous:
            await earlier.work.unpack(fresh)
        await set_up_step(self._current.grader.context, fresh, self._current.step, check_health=False)
        removed_trees = {path: await fresh.scan([path]) for path in removed}
        work = await SavedCopies.take(
            sandbox, (changed.keys() - installed) | (gone.keys() - uninstalled), folder
        )
        return RecordedStep(
            packages=await SavedCopies.take(sandbox, _with_folders(installed, changed) | uninstalled, folder),
            work=work,
            services=await note_services(sandbox, state.processes),
            written=sorted(written),
            compiled=await asyncio.to_thread(_compiled_programs, work, written),
            removed=sorted(path for path in removed if removed_trees[path]),
            edited_packages=sorted(await system_settings(sandbox, written) | edited),
            originals=await SavedCopies.take(
                fresh, [*written, *(path for tree in removed_trees.values() for path in tree)], folder
            ),
            workspace=self._workspace,
            isolation=self._current.isolation,
        )

    def _is_edited(self, path: str, entry: Entry, solution: str) -> bool:
        """Whether a file among the packages is new, and the solution's text writes to it."""
        return entry.is_file and entry.mtime_ns >= self._step_started_ns and is_written_by(solution, path)

    async def with_tools(self) -> RecordedStep:
        """Return the step, with copies of the packages that its verifier has installed since."""
        recorded, plan = self._recorded, self._current.grader.plan
        assert recorded is not None
        if plan.runs_beside_agent and plan.hints.may_download:
            changed = await changed_since(self._sandbox, self._ended_ns)
            installed = await installed_paths(
                self._sandbox, changed, self._workspace, self._ended_ns, from_index_only=True
            )
            # Slim images come without the bytecode of Python's own library.
            own_folders = {dirname(path) for path in recorded.written}
            installed |= {
                path
                for path in changed
                if (found := _LIBRARY_BYTECODE.fullmatch(path)) and found[1] not in own_folders
            }
            tools = {
                path
                for path in installed.difference(recorded.written)
                if not download_folder_of(path) and not under(path, *TEMPORARY_FOLDERS, "/var/log")
            }
            if tools and sum(changed[path].size for path in tools) <= MAX_WORK_BYTES:
                recorded.tools = await SavedCopies.take(
                    self._sandbox, _with_folders(tools, changed), self._folder
                )
        return recorded


def _with_folders(paths: Collection[str], changed: Mapping[str, Entry]) -> set[str]:
    """The paths, and the changed folders above them, for their owners and modes."""
    return {prefix for path in paths for prefix in path_prefixes(path) if prefix in changed}


def _compiled_programs(work: SavedCopies, paths: Iterable[str]) -> list[str]:
    """Those of these paths whose copies are ELF programs. This blocks."""
    copies = work.reopen()
    records = (copies.records[path][0] for path in paths if path in copies.records)
    executable = (each.path for each in records if each.mode & stat.S_IXUSR and each.size <= READ_LIMIT)
    return sorted(path for path in executable if (copies.content(path) or b"").startswith(b"\x7fELF"))
