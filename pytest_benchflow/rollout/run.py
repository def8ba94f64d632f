"""Running a rollout. The plugin, the command and the Python API all come through here."""

import asyncio
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pytest_benchflow.core import layout
from pytest_benchflow.core.config import RolloutConfig
from pytest_benchflow.core.errors import BenchError, ConfigError, UnsupportedError
from pytest_benchflow.core.files import read_json_lines
from pytest_benchflow.core.result import Fork, RolloutResult
from pytest_benchflow.core.scenes import Role, Scene, Turn
from pytest_benchflow.rollout.attempt import Attempt, CallerContext, config_from
from pytest_benchflow.rollout.cast import ROLES, billing_of, cast_scenes, require_agent
from pytest_benchflow.rollout.folders import placed
from pytest_benchflow.rollout.production import Production
from pytest_benchflow.rollout.retry import retrying

_STRAY_CANCEL = (
    "An agent, hook, user or rubric raised CancelledError, though the rollout was not cancelled. "
    "Catch it where that code awaits a task that it cancelled."
)


async def run(
    config: RolloutConfig | str, _caller: CallerContext | str | None = None, **settings: Any
) -> RolloutResult:
    """Run one rollout. A fault is not raised: it makes the result `errored` or `unscored`.

    It takes a config, or an agent's name and the config's other fields.
    """
    if isinstance(_caller, str):  # BenchFlow's second argument
        _caller, settings = None, {**settings, "env": _caller}
    if "env" in settings:
        settings["sandbox"] = settings.pop("env")
    return await Rollout(config_from(config, "agent", settings), _caller).run()


@dataclass(frozen=True)
class _Branch:
    """The checkpoint that a continuation starts from."""

    parent: Path
    fork: Fork
    #: What its folder's name, and its recording's, has beyond the parent's.
    suffix: str


class Rollout:
    """One rollout, which can also fork into continuations."""

    def __init__(self, config: RolloutConfig, _caller: CallerContext | None = None) -> None:
        require_agent(config)
        self.config = placed(config)
        self.result: RolloutResult | None = None
        self._caller = _caller
        self._checkpoint = False
        self._branch: _Branch | None = None
        self._last_role: Role | None = None

    @classmethod
    async def create(cls, config: RolloutConfig) -> Self:
        return cls(config)

    @classmethod
    def from_yaml(cls, path: str | Path) -> Self:
        return cls(RolloutConfig.from_yaml(path))

    async def run(self) -> RolloutResult:
        """Run it, and again after each fault that another attempt may escape, as `config.retry` allows."""
        self.result = await retrying(self._attempt, self.config.retry)
        return self.result

    async def fork(self, continuations: Sequence[str | Scene | Sequence[Scene]]) -> list[RolloutResult]:
        """Run this rollout, then each continuation at once, in a fresh sandbox with this one's workspace.

        A continuation is a prompt for whoever had the last turn, or scenes. It shares only files.
        """
        if isinstance(continuations, str) or not isinstance(continuations, Sequence):
            raise ConfigError("fork() takes a list of continuations. Give it one, of prompts or scenes.")
        if self.result is None:
            self._checkpoint = True
            await self.run()
        assert self.result is not None
        parent = self.result.rollout_dir
        if not (parent / layout.CHECKPOINT).is_file():
            cause = self.result.error or "Call fork() in place of run(), so that one is saved."
            raise ConfigError(f"{parent}: has no checkpoint to fork from. {cause}")
        taken = len(list(parent.parent.glob(f"{parent.name}__fork*")))
        fork = Fork(id=f"{parent.name}__{taken}", parent=parent.name)
        children = []
        for number, continuation in enumerate(continuations, taken + 1):
            suffix = f"__fork{number}"
            changes = {**self._script(continuation), "rollout_name": parent.name + suffix, "user": None}
            child = Rollout(self.config.model_copy(update=changes), self._caller)
            child._branch = _Branch(parent, fork, suffix)
            children.append(child)
        async with asyncio.TaskGroup() as tasks:
            runs = [tasks.create_task(child.run()) for child in children]
        return [each.result() for each in runs]

    def _script(self, continuation: str | Scene | Sequence[Scene]) -> dict[str, Any]:
        if isinstance(continuation, str):
            if not self.config.scenes and self.config.agent != ROLES:
                return {"agent": self.config.agent, "prompts": [continuation]}
            assert self._last_role is not None
            continuation = Scene(roles=[self._last_role], turns=[Turn(self._last_role.name, continuation)])
        scenes = [continuation] if isinstance(continuation, Scene) else list(continuation)
        if not scenes:
            raise ConfigError("A continuation is empty. Give it a prompt or a scene.")
        return {"scenes": scenes, "prompts": None}

    async def _attempt(self) -> RolloutResult:
        attempt = Attempt(self.config, self._caller)
        try:
            await self._phases(attempt)
        except Exception as error:
            attempt.fail(error)
        except BaseException as error:
            task = asyncio.current_task()
            if not isinstance(error, asyncio.CancelledError) or not task or task.cancelling():
                await attempt.abandon()
                raise
            attempt.fail(BenchError(_STRAY_CANCEL))
        return await attempt.finish()

    async def _phases(self, attempt: Attempt) -> None:
        with attempt.journal.phase("preflight"):
            try:  # First, so that a folder that cannot be written still errors under the right agent.
                attempt.result = attempt.result.model_copy(update=vars(billing_of(self.config)))
            finally:
                attempt.claim_folder()
            scope = await attempt.open_scope(self._branch.suffix if self._branch else "")
            cast = cast_scenes(scope)
            self._last_role = cast[-1].parts[cast[-1].scene.turns[-1].role].role
            production = Production(attempt, scope, cast)
            if self._checkpoint and len(scope.task.resolved_steps) > 1:
                raise UnsupportedError(f"{scope.task.manifest}: a task with steps cannot be forked.")
        await production.start()
        for stage in scope.task.resolved_steps:
            venue = await production.enter(stage)
            if self._branch:
                await venue.sandbox.unpack(self._branch.parent / layout.CHECKPOINT, venue.sandbox.workdir)
                _inherit(attempt, self._branch)
            await production.play(venue)
            if self._checkpoint:
                await venue.sandbox.pack(venue.sandbox.workdir, attempt.journal.folder / layout.CHECKPOINT)
            if not await production.grade(stage):
                break


def _inherit(attempt: Attempt, branch: _Branch) -> None:
    """Start a continuation's trajectory with its parent's."""
    events = attempt.journal.folder / layout.EVENTS
    events.parent.mkdir(exist_ok=True)
    shutil.copyfile(branch.parent / layout.EVENTS, events)
    attempt.journal.n_events = len(read_json_lines(events))
    attempt.result.fork = branch.fork.model_copy(update={"shared_events": attempt.journal.n_events})
