"""Starting a sandbox as the oracle left it, with one edit to its work, and grading that."""

import asyncio
import re
import stat
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from pydantic import BaseModel

from pytest_benchflow.rewards.mutations.edits import WorkEdit, as_bytes, as_text
from pytest_benchflow.rewards.workspace.paths import lstat
from pytest_benchflow.rollout import phases
from pytest_benchflow.rollout.agent_work import AgentWork
from pytest_benchflow.rollout.context import RolloutContext
from pytest_benchflow.rollout.experiments.controls import control_settings
from pytest_benchflow.rollout.experiments.sandboxes import grader_in, plan_for_grading
from pytest_benchflow.rollout.grading import Grader
from pytest_benchflow.rollout.mutants.recording import RecordedStep
from pytest_benchflow.rollout.mutants.services import start_service, stop_service
from pytest_benchflow.rollout.phase_results import GradeResult
from pytest_benchflow.rollout.roles import resolve_scenes
from pytest_benchflow.rollout.steps import StepContext
from pytest_benchflow.rollout.turns import SceneRunner
from pytest_benchflow.rollout.verifier_sandbox import VerifierSandbox
from pytest_benchflow.sandbox.live import LiveSandbox

#: A script's commands that install from a public index, and nothing else. A path or a variable rules one out.
_INSTALL_COMMAND = re.compile(
    rb"""(?:^|(?<=&&)|(?<=;))[ \t]*(?:\w+=\w+[ ])*(?:sudo[ ])?
    (?: (?: apt(?:-get)?(?:[ ]-[\w-]+)*[ ](?:update|install) | (?:python3?[ ]-m[ ])?pip3?[ ]install )
        (?: (?:[ \t]|\\\n)+
            (?!-[re]\b|--requirement|--editable|\S*\.(?:whl|deb|gz|zip)\b)[\w-][\w.+:=~,\[\]-]* )*
      | curl[ ]-\w+[ ]https://astral\.sh/uv/[\w./]*install\.sh[ ]*\|[ ]*(?:ba)?sh
    )(?=[ \t]*(?:$|&&|\|\||;|\d?>|&>|\#))""",
    re.M | re.X,
)


class Recipe(BaseModel):
    """How the state at the end of one step is made again.

    `warm` copies in the oracle's files and the verifier's tools, and leaves out the verifier's commands that
    install those. `cold` copies in only the oracle's files. `rerun` runs the oracle again.
    """

    method: Literal["warm", "cold", "rerun"]
    #: Whether uv takes its cache as it is, without asking the index what is new.
    uv_is_offline: bool = False
    #: The `ref` of an image that already has the packages and tools.
    image: str | None = None
    #: How long a service may take to listen, and how long a verifier may take where its own limit is longer.
    service_sec: float = 20
    verifier_sec: float | None = None


@dataclass(frozen=True)
class TimedGrade:
    """A grade, with the seconds that starting the services took, and those that the verifier did."""

    grade: GradeResult
    service_sec: float
    verifier_sec: float


@dataclass(frozen=True)
class RecordedWork:
    """The oracle's work on one step, which can be graded any number of times, each in a fresh sandbox."""

    #: Those of the steps up to and including this one.
    graders: Sequence[Grader]
    built: phases.BuiltEnvironment
    recorded: RecordedStep

    async def grade(
        self, context: RolloutContext, recipe: Recipe, edit: WorkEdit | None = None
    ) -> TimedGrade:
        """Grade the work with an edit. The sandbox ends with `context`. A verifier's error is not raised."""
        grader = _quick_grader(grader_in(context, self.graders[-1]), recipe)
        stopped = edit.stopped_service if edit else None
        current = await (self._rerun(grader) if recipe.method == "rerun" else self._copy_in(grader, recipe))
        with context.journal.phase("setup"):
            if edit:
                await self._apply(edit, current.sandbox)
            started = time.monotonic()
            for number, service in enumerate(self.recorded.services):
                if recipe.method != "rerun" and number != stopped:
                    await start_service(current.sandbox, service, recipe.service_sec)
                elif recipe.method == "rerun" and number == stopped:
                    await stop_service(current.sandbox, service)
            service_sec = time.monotonic() - started
        with context.journal.phase("verifier"), context.temporary_folder() as scratch:
            work = AgentWork(grader, scratch, current)
            grade = replace(await work.grade(), isolation=current.isolation)
        return TimedGrade(grade, service_sec, work.verifier_sec)

    async def copy_in_packages(self, sandbox: LiveSandbox, recipe: Recipe) -> None:
        """Give a sandbox the oracle's packages, and for a warm recipe the verifier's."""
        await self.recorded.packages.unpack(sandbox)
        if recipe.method == "warm" and self.recorded.tools:
            await self.recorded.tools.unpack(sandbox)

    async def _copy_in(self, grader: Grader, recipe: Recipe) -> StepContext:
        context, built = grader.context, self.built
        if recipe.image:
            built = replace(built, image=replace(built.image, ref=recipe.image))
        sandbox = await phases.start(context, plan_for_grading(grader), built)
        with context.journal.phase("setup"):
            if not recipe.image:
                await self.copy_in_packages(sandbox, recipe)
            verifier_sandbox = VerifierSandbox(context, sandbox)
            await verifier_sandbox.take_baseline(grader.plan)
            await self.recorded.work.unpack(sandbox)
        return StepContext(grader.step, sandbox, None, grader, verifier_sandbox, self.recorded.isolation)

    async def _rerun(self, last: Grader) -> StepContext:
        settings = control_settings(last.context, "oracle")
        context = replace(last.context, config=last.context.config.model_copy(update=settings))
        plan = phases.preflight(context, resolve_scenes(context))
        sandbox = await phases.start(context, plan, self.built)
        scene_runner = SceneRunner(context, None)
        current = None
        for grader in (*self.graders[:-1], last):
            current = await phases.enter_step(context, sandbox, grader, previous=current)
            (await scene_runner.play(plan.scenes, current)).raise_error()
        assert current is not None
        return current

    async def _apply(self, edit: WorkEdit, sandbox: LiveSandbox) -> None:
        """Make the edit. A file that it writes is newer than anything built from it, as after any edit."""
        contents: dict[str, bytes] = {}
        if edit.undone:
            originals = await asyncio.to_thread(self.recorded.originals.reopen)
            await originals.unpack(sandbox, edit.undone)
            contents = {path: data for path in edit.undone if (data := originals.content(path)) is not None}
        for splice in edit.splices:
            before = await sandbox.read_file(splice.path) if splice.start or splice.end is not None else None
            contents[splice.path] = as_bytes(splice.applied_to(as_text(before or b"")))
        if edit.mode is not None:
            contents[edit.subject] = await sandbox.read_file(edit.subject) or b""
        entries = await lstat(sandbox, contents)
        for path, data in contents.items():
            entry = entries.get(path)
            mode = edit.mode or (stat.S_IMODE(entry.mode) if entry else 0o644)
            await sandbox.write_file(
                path, data, mode=mode, owner=f"{entry.uid}:{entry.gid}" if entry else None
            )


def without_installs(script: bytes) -> bytes:
    """A shell script with `true` in the place of each command that only installs from a public index."""
    return _INSTALL_COMMAND.sub(b" true", script)


def _quick_grader(grader: Grader, recipe: Recipe) -> Grader:
    """The grader without the search for cheats, and under a warm recipe without its installs."""
    plan = grader.plan
    if not grader.step.verifier.protect:
        plan = replace(plan, defences=None)
    if recipe.verifier_sec:
        limit_sec = min(plan.launch.timeout_sec, recipe.verifier_sec)
        plan = replace(plan, launch=replace(plan.launch, timeout_sec=limit_sec))
    if recipe.method == "warm":
        scripts = {name: without_installs(script) for name, script in plan.files.scripts.items()}
        replaced = {name: script for name, script in scripts.items() if script != plan.files.scripts[name]}
        plan = replace(plan, files=replace(plan.files, replaced=replaced), cache=None)
    if recipe.uv_is_offline:
        plan = replace(plan, launch=replace(plan.launch, env={**plan.launch.env, "UV_OFFLINE": "1"}))
    return replace(grader, plan=plan)
