"""A remote trainer's session, in which it plays one episode after another. `openenv.py` serves these."""

import random
from collections import Counter
from typing import Any

from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.sandbox.live import ExecResult
from pytest_benchflow.tasks.model import Task
from pytest_benchflow.trainers.episodes import Episode, EpisodeRunner


def tasks_by_name(tasks: list[Task]) -> dict[str, Task]:
    """The tasks by the names that clients ask for. Raises `ConfigError` if two share one."""
    name, count = Counter(task.name for task in tasks).most_common(1)[0]
    if count > 1:
        paths = " and ".join(str(task.path) for task in tasks if task.name == name)
        raise ConfigError(f"{paths} are both named {name}. Rename one, or leave it out.")
    return {task.name: task for task in tasks}


class TrainerSession:
    """One client's episodes. Its methods block, and each returns the fields of an observation."""

    def __init__(self, runner: EpisodeRunner, tasks: dict[str, Task]) -> None:
        self._runner = runner
        self._tasks = tasks
        self._episode: Episode | None = None
        #: The name of the present episode's task.
        self.task: str | None = None

    def reset(self, task: object, seed: int | None, policy_step: int | str | None) -> dict[str, Any]:
        """Drop the present episode, and begin one of the named task, or else of the one that `seed` draws."""
        name = random.Random(seed).choice(list(self._tasks)) if task is None else task
        if not isinstance(name, str) or name not in self._tasks:
            some = ", ".join(list(self._tasks)[:5])
            raise ConfigError(f"There is no task {name!r:.80}. Name one that is served, such as: {some}.")
        self.close()
        self._episode, self.task = self._runner.begin(self._tasks[name].path, policy_step), name
        self._runner.wait(self._runner.start(self._episode.wait()))
        return self._observe(self._episode, instruction=self._episode.instruction)

    def step(self, command: str | None, submit: bool) -> dict[str, Any]:
        """Run the command if there is one, and then have the work graded if `submit`."""
        episode = self._episode
        if episode is None or episode.is_over:
            raise ConfigError("No episode is under way in this session. Call reset() first.")
        if command is None and not submit:
            raise ConfigError("The action does nothing. Give it a command, or submit=True.")
        done = None if command is None else self._runner.wait(self._runner.start(episode.run(command)))
        if submit:
            self._runner.wait(self._runner.start(episode.submit()))
        return self._observe(episode, done, episode.instruction if submit else None)

    def close(self) -> None:
        """Remove the present episode's sandbox, without grading."""
        if episode := self._episode:
            self._episode = None
            self._runner.end(episode)

    def _observe(
        self, episode: Episode, done: ExecResult | None = None, instruction: str | None = None
    ) -> dict[str, Any]:
        return {
            "task": self.task,
            "instruction": None if episode.is_over else instruction,
            "output": self._runner.settings.output_of(done) if done else "",
            "exit_code": done.exit_code if done else None,
            "done": episode.is_over,
            "reward": episode.reward,
            "fault": episode.fault,
            "rollout": episode.rollout_dir.name,
        }
