"""Running our tasks and scenes in Inspect AI, as its tasks."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter

from pytest_benchflow.core.config import RolloutConfig
from pytest_benchflow.core.errors import BenchError, ConfigError, UnsupportedError
from pytest_benchflow.core.events import Event
from pytest_benchflow.core.job import new_job_name
from pytest_benchflow.core.journal import Journal
from pytest_benchflow.core.scenes import Scene
from pytest_benchflow.core.scratch import scratch_folder
from pytest_benchflow.exports.inspect_log import SCORER_NAME, inspect_messages
from pytest_benchflow.rewards.rubrics.rubric import Rubric
from pytest_benchflow.tasks.detect import find_tasks
from pytest_benchflow.tasks.load import load_task

if TYPE_CHECKING:
    from inspect_ai import Task
    from inspect_ai.scorer import Scorer
    from inspect_ai.solver import Generate, Solver, TaskState

Source = Scene | str | Path | Iterable[str | Path]
#: The file in which a rubric finds what Inspect's model answered.
ANSWER_FILE = "answer.txt"


class InspectAdapter:
    """A builder of an `inspect_ai.Task`, from task folders or from a scene's prompts.

    With folders, each sample is a rollout of ours under `settings` (those of `RolloutConfig`), which the
    task's verifier or `rubric` scores. With a scene, Inspect's model answers, and `rubric` scores the answer.
    """

    def __init__(self, scene: Source, rubric: Rubric | None = None, **settings: Any) -> None:
        self.scene = scene
        self.rubric = rubric
        self.settings = settings

    def to_inspect_task(self) -> "Task":
        """Build the `inspect_ai.Task`. It needs the `inspect` extra."""
        try:
            import inspect_ai  # noqa: F401
        except ImportError:
            raise UnsupportedError("This needs Inspect AI. Install pytest-benchflow[inspect].") from None
        if isinstance(self.scene, Scene):
            return self._from_scene(self.scene)
        return self._from_folders([self.scene] if isinstance(self.scene, str | Path) else self.scene)

    def _from_scene(self, scene: Scene) -> "Task":
        from inspect_ai import Task
        from inspect_ai.dataset import Sample

        if self.settings or not scene.turns or not all(turn.prompt for turn in scene.turns):
            raise ConfigError(
                f"The scene {scene.name} needs a prompt in each turn, and takes no settings. "
                "To run it on tasks, pass their folder first and scenes=[scene]."
            )
        samples = [
            Sample(turn.prompt or "", id=n, metadata={"role": turn.role})
            for n, turn in enumerate(scene.turns, 1)
        ]
        return Task(samples, scorer=_rubric_scorer(self.rubric) if self.rubric else None, name=scene.name)

    def _from_folders(self, roots: Iterable[str | Path]) -> "Task":
        from inspect_ai import Task
        from inspect_ai.dataset import Sample

        folders = [Path(root).absolute() for root in roots]
        tasks = [load_task(path) for folder in folders for path in find_tasks(folder)]
        if not tasks:
            raise ConfigError(
                f"{', '.join(map(str, folders))}: holds no task.toml or task.md folder. Check the path."
            )
        config = RolloutConfig(task_path=Path(), rubric=self.rubric, **self.settings)
        # Inspect changes the working directory while it runs a task file.
        job_location = {"jobs_dir": config.jobs_dir.absolute(), "job_name": config.job_name or new_job_name()}
        names_are_unique = len({task.name for task in tasks}) == len(tasks)
        samples = [
            Sample(
                task.resolved_steps[0].instruction,
                id=task.name if names_are_unique else str(task.path),
                metadata={"task_path": str(task.path)},
            )
            for task in tasks
        ]
        solver = _rollout_solver(config.model_copy(update=job_location))
        return Task(
            samples, solver=solver, scorer=_reward_scorer(), name=folders[0].name, fail_on_error=False
        )


def to_inspect_task(scene: Source, rubric: Rubric | None = None, **settings: Any) -> "Task":
    """Build an `inspect_ai.Task` from task folders, or from a scene's prompts. See `InspectAdapter`."""
    return InspectAdapter(scene, rubric, **settings).to_inspect_task()


def _rollout_solver(config: RolloutConfig) -> "Solver":
    """A solver that runs each sample as one of our rollouts, and leaves the reward in its metadata."""
    from inspect_ai.model import ChatMessage
    from inspect_ai.solver import solver

    from pytest_benchflow.rollout.run import run

    async def solve(state: "TaskState", generate: "Generate") -> "TaskState":
        result = await run(
            config.model_copy(update={"task_path": Path(state.metadata["task_path"]), "trial": state.epoch})
        )
        state.messages = TypeAdapter(list[ChatMessage]).validate_python(inspect_messages(result))
        state.metadata.update(
            outcome=result.outcome,
            suspicious=result.suspicious,
            rollout_dir=str(result.rollout_dir),
            rewards=result.rewards,
        )
        if not result.scored:
            # An error keeps the sample out of Inspect's metrics, where a score would count as a loss.
            raise BenchError(f"{result.outcome}: {result.error}")
        state.metadata["reward"] = result.reward
        return state

    return solver(name="pytest_benchflow_rollout")(lambda: solve)()


def _reward_scorer() -> "Scorer":
    """A scorer that reports the reward that `_rollout_solver` left."""
    from inspect_ai.scorer import Score

    async def score(state: Any, target: Any) -> Any:
        return Score(value=state.metadata["reward"], metadata=state.metadata["rewards"])

    return _as_scorer(score)


def _rubric_scorer(rubric: Rubric) -> "Scorer":
    """A scorer that lays out the model's answer as a rollout's folder, and has `rubric` score that."""
    from inspect_ai.scorer import Score

    async def score(state: Any, target: Any) -> Any:
        answer = state.output.completion
        with scratch_folder() as scratch:
            journal = Journal(scratch)
            journal.event(Event(type="prompt", text=state.input_text))
            journal.event(Event(type="message", text=answer))
            for folder in (journal.folder, journal.folder / "workspace"):
                folder.mkdir(exist_ok=True)
                (folder / ANSWER_FILE).write_text(answer, "utf-8", "replace")
            verdict = await rubric.score(journal.folder)
        if verdict.reward is None:
            raise BenchError(f"unscored: {verdict.error}")
        return Score(value=verdict.reward, answer=answer, metadata=verdict.items)

    return _as_scorer(score)


def _as_scorer(score: Any) -> "Scorer":
    """Register a scoring function with Inspect, with the mean and its standard error as metrics."""
    from inspect_ai.scorer import mean, scorer, stderr

    return scorer(metrics=[mean(), stderr()], name=SCORER_NAME)(lambda: score)()
