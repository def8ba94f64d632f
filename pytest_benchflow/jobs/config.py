"""The settings of a job: which rollouts it holds, and when it passes."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from pytest_benchflow.agents.mutants import MAX_MUTANTS
from pytest_benchflow.core.agent_object import AgentSpec, as_agent_spec
from pytest_benchflow.core.config import (
    ANY_SPELLING_OF_MODE,
    LISTED_OR_BY_NAME,
    ONE_OR_MANY,
    Conditions,
    Count,
    RunSettings,
    Settings,
    SkillMode,
)
from pytest_benchflow.core.scenes import Scene

#: How many trials of each task a leaderboard asks for.
LEADERBOARD_TRIALS = 5


def _only(field: str) -> Any:
    """A property for the one entry of a list, which is None where the list is empty."""

    def read(config: Settings) -> str | None:
        entries: list[str] = getattr(config, field)
        if len(entries) > 1:
            raise AttributeError(field)  # `NamesReplacements` then words it.
        return entries[0] if entries else None

    return property(read, lambda config, value: setattr(config, field, [value] if value else []))


class Variant(Conditions):
    """A named agent, model and settings. What it leaves out comes from the job."""

    name: str = Field(min_length=1)
    agent: AgentSpec
    model: str | None = None


class TaskFilter(Settings):
    """Which of the tasks of one folder or dataset run, in a job that has several."""

    include_tasks: Annotated[list[str], ONE_OR_MANY] = []
    exclude_tasks: Annotated[list[str], ONE_OR_MANY] = []
    n_tasks: Count | None = None


class EvaluationConfig(RunSettings):
    """The settings of a job: which tasks, agents and models it runs, how, and when it passes.

    The job has a rollout for every task × agent × model × skill mode × trial. `variants` can take the place
    of agent × model.
    """

    tasks: Annotated[list[Path], ONE_OR_MANY] = Field([], validation_alias=AliasChoices("tasks", "tasks_dir"))
    datasets: Annotated[list[str], ONE_OR_MANY] = Field(
        [], validation_alias=AliasChoices("datasets", "dataset")
    )
    registry: str | None = None
    #: A Verifiers environment: `owner/name[@version]` on the hub, or the folder of its package.
    source_env: str | None = None
    source_env_version: str | None = None
    source_env_args: dict[str, Any] = {}
    source_env_examples: Count = 1
    source_env_runtime: str | None = None

    agents: Annotated[list[AgentSpec], ONE_OR_MANY, BeforeValidator(as_agent_spec)] = Field(
        [], validation_alias=AliasChoices("agents", "agent")
    )
    models: Annotated[list[str], ONE_OR_MANY] = Field([], validation_alias=AliasChoices("models", "model"))
    variants: Annotated[list[Variant], LISTED_OR_BY_NAME] = []
    skill_modes: Annotated[list[Annotated[SkillMode, ANY_SPELLING_OF_MODE]], ONE_OR_MANY] = []
    prompts: list[str | None] | None = None
    scenes: list[Scene] = []
    trials: Count = 1
    controls: bool = False
    audit: bool = False
    mutants: bool = False
    #: Run by the rules of Terminal-Bench's leaderboard, and refuse a run that breaks one.
    leaderboard: bool = False
    #: The most mutants of one task.
    max_mutants: int = Field(20, gt=0, le=MAX_MUTANTS)

    concurrency: Count = 4
    resume: bool = False
    #: Earlier jobs whose rollouts are taken, or graded again, where their inputs allow it.
    reuse: Annotated[list[Path], ONE_OR_MANY] = []
    dry_run: bool = False
    fail_under: float | None = Field(None, ge=0, le=1)
    min_kill_rate: float | None = Field(None, ge=0, le=1)
    max_errors: int = Field(0, ge=0)
    baseline: Path | None = None
    max_drop: float | None = Field(None, ge=0, le=1)
    stop_early: bool = False
    #: The model that labels each agent's rollout as it finishes, and the rubric that it labels by.
    review_model: str | None = None
    review_rubric: Path | None = None
    #: The names of the review's flags that fail the run.
    review_fail_on: Annotated[list[str], ONE_OR_MANY] = []

    #: Names of task folders, or patterns such as `fix-*`.
    include_tasks: Annotated[list[str], ONE_OR_MANY] = []
    exclude_tasks: Annotated[list[str], ONE_OR_MANY] = []
    #: Run only so many of the chosen tasks, the first in their order.
    n_tasks: Count | None = None
    #: The same three for one source alone, by its entry in `datasets` or its absolute path in `tasks`.
    task_filters: dict[str, TaskFilter] = {}
    shard: str | None = None
    changed: str | None = None
    #: A file that lists the names of the tasks to run, and one to write the sound tasks' names to.
    select: Path | None = None
    sound_list: Path | None = None
    html: Path | None = None
    otlp_endpoint: str | None = None

    # BenchFlow's names.
    agent = _only("agents")  # type: ignore[pydantic-field]
    model = _only("models")  # type: ignore[pydantic-field]

    @classmethod
    def from_yaml(cls, path: str | Path) -> Self:
        """Load a run file, in YAML or JSON: ours, BenchFlow's, or Harbor's job file.

        Relative paths start at the file's own folder in ours, and at the current folder in theirs.
        """
        from pytest_benchflow.jobs.run_files.translate import translated_settings

        values = translated_settings(Path(path))
        if values is None:
            return super().from_yaml(path)
        return cls._from_values_of(Path(path), values).anchored(Path.cwd())

    @model_validator(mode="before")
    @classmethod
    def _expand_retry_shorthands(cls, values: Any) -> Any:
        """Move the top-level keys `retries` and `rerun_unscored` into `retry`."""
        if not isinstance(values, dict):
            return values
        values = dict(values)
        shorthands = {
            "max_retries": values.pop("retries", None),
            "rerun_unscored": values.pop("rerun_unscored", None),
        }
        given = {key: value for key, value in shorthands.items() if value is not None}
        if given:
            values["retry"] = {**dict(values.get("retry") or {}), **given}
        return values

    @model_validator(mode="after")
    def _default_to_leaderboard_trials(self) -> Self:
        if self.leaderboard and "trials" not in self.model_fields_set:
            self.trials = LEADERBOARD_TRIALS
            self.model_fields_set.discard("trials")  # It is a default, which an ini file's number beats.
        return self

    @model_validator(mode="after")
    def _refuse_reuse_of_hosted(self) -> Self:
        if self.source_env and self.reuse:
            raise ValueError("reuse: a hosted environment's inputs are not known by content. Leave it out")
        return self

    @model_validator(mode="after")
    def _distinct_variants(self) -> Self:
        names = [variant.name for variant in self.variants]
        if len(set(names)) < len(names):
            raise ValueError("two variants have the same name. Rename one")
        return self
