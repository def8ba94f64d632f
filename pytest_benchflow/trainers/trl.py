"""Tasks as the dataset, the environment and the reward of TRL's `GRPOTrainer`."""

import asyncio
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pytest_benchflow.core.errors import ConfigError, UnsupportedError
from pytest_benchflow.core.registry import how_to_install
from pytest_benchflow.trainers.episodes import (
    DEFAULT_COMMAND_TIMEOUT_SEC,
    DEFAULT_MAX_OUTPUT_CHARS,
    Episode,
    EpisodeRunner,
    EpisodeSettings,
    TaskFolders,
)


class TrlEnvironment:
    """One episode at a time, as TRL wants it. TRL offers each public method but `reset` to the model."""

    def __init__(self, begin: Callable[[Path], tuple[EpisodeRunner, Episode]]) -> None:
        self._begin = begin
        self._current: tuple[EpisodeRunner, Episode] | None = None

    def reset(self, task_path: str | None = None, **_other_columns: object) -> None:
        """Begin an episode of a row's task. TRL resets one by one, so this does not wait for the sandbox."""
        if task_path is None:
            raise ConfigError("A row of the dataset has no task_path. Keep that column of tasks.dataset().")
        if self._current:
            runner, episode = self._current
            runner.end(episode)
        self._current = self._begin(Path(task_path))

    async def bash(self, command: str) -> str:
        """Run a command in a bash shell, and return its output. The folder and variables last between calls.

        Args:
            command: The command to run.
        """
        runner, episode = self._require_current()
        done = await asyncio.shield(asyncio.wrap_future(runner.start(episode.run(command))))
        return runner.settings.output_of(done) if done else "The sandbox is gone. Stop here."

    def _require_current(self) -> tuple[EpisodeRunner, Episode]:
        if self._current is None:
            raise ConfigError("This environment has no episode. Call reset() first.")
        return self._current


class TrlTasks:
    """A folder of tasks, as what TRL's `GRPOTrainer` needs: a `dataset`, an `environment` and a `reward`.

    The model gets each task's instruction and a `bash` tool. `settings` are `RolloutConfig`'s fields.
    Train inside `with tasks.running(trainer):`.
    """

    def __init__(
        self,
        tasks: TaskFolders,
        *,
        command_timeout_sec: float = DEFAULT_COMMAND_TIMEOUT_SEC,
        max_output_chars: int = DEFAULT_MAX_OUTPUT_CHARS,
        **settings: Any,
    ) -> None:
        self._settings = EpisodeSettings(tasks, command_timeout_sec, max_output_chars, settings)
        for task in self._settings.tasks:
            if len(task.resolved_steps) > 1:
                raise UnsupportedError(
                    f"{task.path}: has several steps, and TRL gives a model one instruction. "
                    "Leave it out, or serve it with `pytest-benchflow openenv`."
                )
        self._run: tuple[EpisodeRunner, Any] | None = None

    @property
    def job_dir(self) -> Path:
        """The folder of the job that all the episodes go into."""
        return self._settings.job_dir

    def rows(self) -> list[dict[str, Any]]:
        """A row for each task: its instruction as the `prompt`, and its `task_path`."""
        extra = self._settings.config.extra_instructions
        return [
            {
                "prompt": [
                    {"role": "user", "content": "\n\n".join([task.resolved_steps[0].instruction, *extra])}
                ],
                "task_path": str(task.path),
            }
            for task in self._settings.tasks
        ]

    def dataset(self) -> Any:
        """The rows as a `datasets.Dataset`, for `train_dataset` or `eval_dataset`."""
        try:
            from datasets import Dataset
        except ImportError as error:
            raise UnsupportedError(f"Training needs TRL ({error}). {how_to_install('trl')}") from None
        return Dataset.from_list(self.rows())

    def environment(self) -> TrlEnvironment:
        """Make an environment. Pass this method itself as `environment_factory`."""
        return TrlEnvironment(self._begin)

    def reward(
        self,
        environments: Sequence[TrlEnvironment] | None = None,
        log_metric: Callable[[str, float], None] | None = None,
        **others: object,
    ) -> list[float | None]:
        """Grade a batch's episodes, all at once. Pass this method itself among `reward_funcs`.

        An episode with a fault gets None, and their share is logged as `faults`.
        """
        if environments is None:
            raise ConfigError("The trainer has no environments. Pass environment_factory=tasks.environment.")
        current = [environment._require_current() for environment in environments]
        for runner, grading in [(runner, runner.start(episode.submit())) for runner, episode in current]:
            runner.wait(grading)
        rewards = [episode.reward for _, episode in current]
        if log_metric:
            log_metric("faults", rewards.count(None) / len(rewards))
        return rewards

    @contextmanager
    def running(self, trainer: Any) -> Iterator[None]:
        """The block in which `trainer` trains or evaluates. However it ends, every sandbox is removed.

        Each episode gets the trainer's `global_step` as its `policy_step`.
        """
        if self._run:
            raise ConfigError("These tasks are already running. Leave that `with` block first.")
        functions = trainer.reward_funcs
        if self.reward not in functions:
            raise ConfigError("The trainer would not grade the tasks. Put tasks.reward in its reward_funcs.")
        masked = [each if each == self.reward else self._without_faults(each) for each in functions]
        if trainer.accelerator.num_processes > 1:
            from accelerate.utils import broadcast_object_list

            (self._settings.config.job_name,) = broadcast_object_list([self._settings.config.job_name])
        with EpisodeRunner(self._settings) as runner:
            self._run, trainer.reward_funcs = (runner, trainer), masked
            try:
                yield
            finally:
                self._run, trainer.reward_funcs = None, functions

    def _begin(self, task_path: Path) -> tuple[EpisodeRunner, Episode]:
        if self._run is None:
            raise ConfigError("The tasks are not running. Train inside `with tasks.running(trainer):`.")
        runner, trainer = self._run
        return runner, runner.begin(task_path, trainer.state.global_step)

    def _without_faults(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Another reward function, changed to give None for each episode that had a fault.

        TRL leaves an episode out only if all its rewards are None. Otherwise it counts our None as 0.
        """
        if hasattr(function, "state_dict"):
            raise UnsupportedError(
                "TRL would count a fault as reward 0 beside a reward model. "
                "Call the model from a reward function instead."
            )

        def mask(rewards: Sequence[float | None], environments: Any) -> list[float | None]:
            pairs = zip(rewards, self.reward(environments), strict=True)
            return [None if ours is None else theirs for theirs, ours in pairs]

        def masked(**arguments: Any) -> list[float | None]:
            return mask(function(**arguments), arguments.get("environments"))

        async def masked_async(**arguments: Any) -> list[float | None]:
            return mask(await function(**arguments), arguments.get("environments"))

        is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        return masked_async if is_async else masked
