"""Running a rollout. The plugin, the command and the Python API all come through here.

`Rollout` adds retries and forks to `run_attempt`, and `run` is the short way to one.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from pytest_benchflow.core import layout
from pytest_benchflow.core.agent_object import AgentSpec
from pytest_benchflow.core.benchflow_members import NamesReplacements
from pytest_benchflow.core.config import RolloutConfig
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.result import Fork, RolloutResult
from pytest_benchflow.core.scenes import Role, Scene, Turn
from pytest_benchflow.rollout import phases
from pytest_benchflow.rollout.attempt import CallerContext, with_retries
from pytest_benchflow.rollout.folders import folder_of, with_folder_names
from pytest_benchflow.rollout.regraded_result import UnfaithfulError
from pytest_benchflow.rollout.roles import ROLES, require_agent
from pytest_benchflow.rollout.run_attempt import ForkPoint, run_attempt
from pytest_benchflow.sandbox.live import LiveSandbox


class Rollout(NamesReplacements):
    """One run of an agent on a task, which can also fork into continuations."""

    def __init__(self, config: RolloutConfig, _caller: CallerContext | None = None) -> None:
        require_agent(config)
        #: Its settings, with the names of its folders filled in.
        self.config = with_folder_names(config)
        #: None until it has run.
        self.result: RolloutResult | None = None
        self._caller = _caller
        self._will_fork = False
        self._last_role: Role | None = None
        self._forked_from: ForkPoint | None = None

    @classmethod
    async def create(cls, config: RolloutConfig) -> Self:
        """Make a rollout, as BenchFlow's scripts do. It is the same as `Rollout(config)`."""
        return cls(config)

    @classmethod
    def from_yaml(cls, path: str | Path) -> Self:
        """Make a rollout from a YAML file of `RolloutConfig`'s fields."""
        return cls(RolloutConfig.from_yaml(path))

    async def run(self) -> RolloutResult:
        """Run it, and again after each fault that another attempt may escape, as `config.retry` allows."""
        return await self._run(grades_first=False)

    async def _run(self, *, grades_first: bool) -> RolloutResult:
        """Do as `run` does. With `grades_first`, finished work in its folder is its own from the start."""
        may_grade, caller = grades_first, self._caller or CallerContext()

        async def once() -> RolloutResult:
            nonlocal may_grade, caller
            folder = folder_of(self.config) if may_grade else None
            if folder and (folder / layout.UNGRADED).is_file():
                from pytest_benchflow.rollout.ungraded import grade_ungraded, work_to_grade

                try:
                    if ungraded := await asyncio.to_thread(work_to_grade, folder, self.config):
                        return await grade_ungraded(ungraded, self.config, caller)
                except UnfaithfulError as error:
                    caller = replace(caller, not_regraded=str(error))
            may_grade = True
            save_checkpoint = self._save_checkpoint if self._will_fork else None
            return await run_attempt(
                self.config, caller, forked_from=self._forked_from, save_checkpoint=save_checkpoint
            )

        self.result = await with_retries(once, self.config.retry)
        return self.result

    async def fork(self, continuations: Sequence[str | Scene | Sequence[Scene]]) -> list[RolloutResult]:
        """Run this rollout, then each continuation at once, in a fresh sandbox with this one's workspace.

        A continuation is a prompt for whoever had the last turn, or scenes. It shares only files.
        """
        if isinstance(continuations, str) or not isinstance(continuations, Sequence):
            raise ConfigError("fork() takes a list of continuations. Give it one, of prompts or scenes.")
        if self.result is None:
            self._will_fork = True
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
            changes = {**self._settings_for(continuation), "rollout_name": parent.name + suffix, "user": None}
            child = Rollout(self.config.model_copy(update=changes), self._caller)
            child._forked_from = ForkPoint(parent, fork, suffix)
            children.append(child)
        async with asyncio.TaskGroup() as tasks:
            runs = [tasks.create_task(child.run()) for child in children]
        return [each.result() for each in runs]

    async def _save_checkpoint(self, plan: phases.RolloutPlan, sandbox: LiveSandbox) -> None:
        """Keep what the continuations start from: the workspace, and the role that had the last turn."""
        last = plan.scenes[-1]
        self._last_role = last.roles[last.scene.turns[-1].role].role
        await sandbox.pack(sandbox.workdir, folder_of(self.config) / layout.CHECKPOINT)

    def _settings_for(self, continuation: str | Scene | Sequence[Scene]) -> dict[str, Any]:
        """The config's fields that make a rollout play `continuation`."""
        if isinstance(continuation, str):
            if not self.config.scenes and self.config.agent != ROLES:
                return {"agent": self.config.agent, "prompts": [continuation]}
            role = self._last_role
            assert role is not None
            continuation = Scene(roles=[role], turns=[Turn(role.name, continuation)])
        scenes = [continuation] if isinstance(continuation, Scene) else list(continuation)
        if not scenes:
            raise ConfigError("A continuation is empty. Give it a prompt or a scene.")
        return {"scenes": scenes, "prompts": None}


async def run(
    config: RolloutConfig | AgentSpec, _caller: CallerContext | str | None = None, **settings: Any
) -> RolloutResult:
    """Run one rollout, and return its result. A fault is not raised: it makes that `errored` or `unscored`.

    It takes a config, or an agent (its name, class, object or function) and the config's other fields.
    """
    if isinstance(_caller, str):  # BenchFlow's second argument is the sandbox, which it calls `env`.
        settings["env"] = _caller
        _caller = None
    if "env" in settings:
        settings["sandbox"] = settings.pop("env")
    return await Rollout(config_from(config, "agent", settings), _caller).run()


async def grade_or_run(config: RolloutConfig, caller: CallerContext) -> RolloutResult:
    """Grade the finished work in the rollout's folder. Only where that is impossible, do as `run` does."""
    return await Rollout(config, caller)._run(grades_first=True)


def config_from(given: object, field: str, settings: dict[str, Any]) -> RolloutConfig:
    """A config with `settings` on top of `given`, which is a config or else the value of `field`."""
    if not isinstance(given, RolloutConfig):
        return RolloutConfig(**{field: given, **settings})
    if not settings:
        return given
    changes = RolloutConfig(**{"task_path": given.task_path, **settings})
    return given.model_copy(update={name: getattr(changes, name) for name in changes.model_fields_set})
