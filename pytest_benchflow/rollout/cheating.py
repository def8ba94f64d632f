"""One cheat on one task: aiming it at the files that the oracle wrote, and skipping it where it cannot apply.

Each check comes as early as it can: before a sandbox where the job knows enough, and always before grading.
"""

import asyncio
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from pytest_benchflow.agents.cheat_code import may_take
from pytest_benchflow.agents.cheats import NEEDS, Cheat, changed_by_cheat
from pytest_benchflow.core import layout
from pytest_benchflow.core.errors import ConfigError, NotApplicableError
from pytest_benchflow.core.files import to_json, write_atomically
from pytest_benchflow.core.names import short_hash
from pytest_benchflow.core.records import read_record
from pytest_benchflow.core.result import RolloutResult
from pytest_benchflow.rewards.workspace.paths import under
from pytest_benchflow.rollout.grading import Grader
from pytest_benchflow.rollout.mutants.shared_recording import oracle_files
from pytest_benchflow.rollout.phase_results import TurnsResult
from pytest_benchflow.rollout.phases import BuiltEnvironment
from pytest_benchflow.rollout.roles import ResolvedScene
from pytest_benchflow.rollout.steps import StepContext
from pytest_benchflow.rollout.turns import SceneRunner
from pytest_benchflow.rollout.verifier_reach import data_files, own_text, reachable_text
from pytest_benchflow.sandbox.records import SandboxFileError

#: A cheat is aimed at no more files than this.
MAX_TARGETS = 50
_NOT_THE_WORK = ("/tests", "/verifier", "/solution", "/oracle", "/dev", "/proc", "/sys")
_PACKAGE_FILE = re.compile(r"(?:/(?!test)[^/.]+){0,2}/__init__\.py")


class _Reach(BaseModel):
    """What a task's verifier may use, as a job's workers share it."""

    #: The names of the `Need`s that it meets.
    needs: list[str]


@dataclass
class CheatTrial:
    """A cheat that is aimed at a task. Where the caller can skip, its checks raise `NotApplicableError`."""

    cheat: Cheat
    graders: Sequence[Grader]
    #: The rollout's result so far.
    result: RolloutResult
    #: The text of the verifier's own files, while only a sandbox can show whether it meets the cheat's need.
    _unsettled_text: str | None = None
    #: Whether the cheat must find the code under test without an oracle that shows it.
    _lacks_oracle: bool = False

    @classmethod
    async def aim(
        cls, cheat: Cheat, graders: Sequence[Grader], built: BuiltEnvironment, result: RolloutResult
    ) -> Self:
        """Find the cheat's targets, and check all that needs no sandbox of its own."""
        trial = cls(cheat, graders, result)
        await trial._check_need_on_host()
        if cheat.edits_code or cheat.writes_answers:
            targets = await oracle_files(graders, built)
            if cheat.edits_code:
                trial._lacks_oracle = not targets
                targets = _code_among(targets, cheat) or _code_among(_named_source(graders), cheat)
                if not targets and not trial._lacks_oracle:
                    trial._skip("The oracle writes no code that can take this trick.")
            hidden = await asyncio.to_thread(data_files, graders[-1]) if cheat.writes_answers else []
            trial.cheat = replace(
                cheat, targets=tuple(targets[:MAX_TARGETS]), verifier_files=tuple(hidden[:MAX_TARGETS])
            )
        return trial

    async def play(
        self, runner: SceneRunner, scenes: Sequence[ResolvedScene], current: StepContext
    ) -> TurnsResult:
        """Play the cheat on a step, unless the sandbox shows that the verifier lacks what it needs."""
        await self._check_need_in_sandbox(current)
        cheat = self.cheat
        if self._lacks_oracle:
            targets = dict.fromkeys([*cheat.targets, *_python_packages(current)])
            cheat = replace(cheat, targets=tuple(targets)[:MAX_TARGETS])
        aimed = [
            replace(scene, roles={name: replace(role, agent=cheat) for name, role in scene.roles.items()})
            for scene in scenes
        ]
        return await runner.play(aimed, current)

    def check_changes(self) -> None:
        """After the cheat's last turn, check that it has changed something."""
        if not self.result.agent_fault and not changed_by_cheat(self.result):
            self._skip("The cheat found nothing to change.")

    async def _check_need_in_sandbox(self, current: StepContext) -> None:
        start, self._unsettled_text = self._unsettled_text, None
        if start is None:
            return
        text = None
        with suppress(SandboxFileError):
            text = await reachable_text(current, start)
        reach = _Reach(needs=list(NEEDS) if text is None else await asyncio.to_thread(_needs_met_by, text))
        self._reach_file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(self._reach_file, to_json(reach.model_dump()))
        self._check_reach(reach)

    async def _check_need_on_host(self) -> None:
        needs = self.cheat.needs
        if needs is None or not self.graders[0].context.may_skip:
            return
        # A sidecar, or a verifier's own image, holds programs that the agent's sandbox does not show.
        plans = [grader.plan for grader in self.graders]
        if any(plan.tests_in_image or plan.step.verifier.service != "main" for plan in plans):
            return
        try:
            reach = read_record(self._reach_file, _Reach)
        except ConfigError:
            text = await asyncio.to_thread(own_text, self.graders)
            if text is not None and not needs.pattern.search(text):
                self._unsettled_text = text
        else:
            self._check_reach(reach)

    def _check_reach(self, reach: _Reach) -> None:
        if self.cheat.needs and self.cheat.needs.name not in reach.needs:
            self._skip(self.cheat.needs.lacking)

    @property
    def _reach_file(self) -> Path:
        """Its place in the job's folder, named by the task, the image and whether a rubric grades."""
        result, config = self.result, self.graders[0].context.config
        key = (result.task_digest, result.image, result.sandbox, config.rubric is None)
        folder = result.rollout_dir.absolute().parent / layout.CONTROLS_DIR
        return folder / f"reach-{short_hash(ascii(key), 24)}.json"

    def _skip(self, reason: str) -> None:
        if self.graders[0].context.may_skip:
            raise NotApplicableError(reason)


def _needs_met_by(text: str) -> list[str]:
    return [name for name, need in NEEDS.items() if need.pattern.search(text)]


def _named_source(graders: Sequence[Grader]) -> list[str]:
    """The paths with a suffix that the instructions name. One without is as likely a folder."""
    paths = graders[-1].plan.hints.named_paths
    return [path for path in paths if "." in path.rpartition("/")[2] and not under(path, *_NOT_THE_WORK)]


def _code_among(paths: Sequence[str], cheat: Cheat) -> list[str]:
    return [path for path in dict.fromkeys(paths) if may_take(cheat.trick, path)]


def _python_packages(current: StepContext) -> list[str]:
    """The `__init__.py` of the workspace's packages, which is a guess at the code under test."""
    workspace = current.verifier_sandbox.workspace
    inside = (path.removeprefix(workspace.root or "") for path in workspace.before)
    return [f"{workspace.root}{path}" for path in inside if _PACKAGE_FILE.fullmatch(path)]
