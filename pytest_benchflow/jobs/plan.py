"""Which rollouts a job holds: one case for each task × agent × model × skill mode × trial."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

from pytest_benchflow.agents.registry import find_agent
from pytest_benchflow.core.config import RolloutConfig, RunSettings
from pytest_benchflow.core.consent import check_consents
from pytest_benchflow.core.names import short_hash, slug
from pytest_benchflow.jobs.config import EvaluationConfig
from pytest_benchflow.rollout.cast import ROLES
from pytest_benchflow.tasks.model import Task

#: How often an audit runs the oracle, to show a verifier that gives different answers to the same work.
AUDIT_ORACLE_TRIALS = 3

_ID_CHARACTERS = "A-Za-z0-9._/-"
_SKILL_AXES = {"with": "with-skills", "without": "no-skills", "self-generated": "self-generated"}


@dataclass(frozen=True, slots=True)
class Case:
    """One planned rollout. `name` is what follows the manifest in its node id."""

    name: str
    #: Shared by many cases, since a config for each would take 4 MB for a thousand.
    template: RolloutConfig
    #: The agent's short name.
    agent: str
    control: bool = False
    expected: Literal["passed", "failed"] = "passed"
    #: Why the case does not run.
    skip: str | None = None
    #: The task's name.
    task: str = ""
    changes: dict[str, Any] = field(default_factory=dict)

    @property
    def config(self) -> RolloutConfig:
        """A new copy each time."""
        return self.template.model_copy(update=self.changes)

    @property
    def task_path(self) -> Path:
        path: Path = self.changes.get("task_path", self.template.task_path)
        return path

    def changed(self, suffix: str = "", /, **changes: Any) -> Self:
        """With other settings, and `suffix` added to its name."""
        return replace(self, name=self.name + suffix, changes={**self.changes, **changes})


class Matrix:
    """The cases of a job, worked out once and then stamped on each task."""

    def __init__(self, config: EvaluationConfig) -> None:
        check_consents(config.allow)
        self._config = config
        self._shared = {name: getattr(config, name) for name in RunSettings.model_fields}
        columns: dict[str, Case] = {}
        for column in self._columns():
            twin = columns.setdefault(column.name, column)
            if twin.config != column.config:
                name = f"{column.name}-{short_hash(column.config.agent, 6)}"
                columns[name] = replace(column, name=name)
        self._cases = [case for column in columns.values() for case in self._trials(column)]

    def cases(self, task_path: Path, task: Task | None, dataset: str | None = None) -> list[Case]:
        """`task` is None where it did not load: its cases still run, and each reports why."""
        solved = task is None or all(step.solution_dir for step in task.resolved_steps)
        return self.stamp(task_path, task.name if task else task_path.name, solved, dataset)

    def stamp(self, task_path: Path, name: str, solved: bool, dataset: str | None = None) -> list[Case]:
        return [
            replace(
                case,
                changes={**case.changes, "task_path": task_path, "dataset": dataset},
                task=name,
                skip="The task has no solution to run." if not solved and case.agent == "oracle" else None,
            )
            for case in self._cases
        ]

    def _columns(self) -> Iterator[Case]:
        config = self._config
        controls = ["oracle", "nop"] if config.controls or config.audit else []
        if config.audit:
            from pytest_benchflow.agents.cheats import CHEATS

            controls += [f"cheat:{name}" for name in CHEATS]
        models: list[str | None] = [*config.models] or [None]
        for variant in config.variants:
            given = {name: getattr(variant, name) for name in variant.model_fields_set - {"name"}}
            yield from self._skill_arms(self._column(variant=variant.name, **given))
        unnamed = [ROLES] if config.scenes else [] if controls or config.variants else ["oracle"]
        for agent in [*(config.agents or unnamed), *controls]:
            for model in models:
                yield from self._skill_arms(self._column(agent=agent, model=model))

    def _column(self, **values: Any) -> Case:
        agent = None if values["agent"] == ROLES else find_agent(values["agent"])
        if agent and agent.control:
            values["model"] = None
        else:
            values.update(prompts=self._config.prompts, scenes=self._config.scenes)
        config = RolloutConfig(task_path=Path(), **{**self._shared, **values})
        short = agent.name if agent else ROLES
        parts = [config.variant] if config.variant else [short, config.model]
        name = "+".join(slug(part, _ID_CHARACTERS) for part in parts if part)
        return (
            Case(name, config, short, agent.control, agent.expected) if agent else Case(name, config, short)
        )

    def _skill_arms(self, column: Case) -> Iterator[Case]:
        if column.control or not self._config.skill_modes:
            yield column
            return
        for mode in self._config.skill_modes:
            yield column.changed(f"+{_SKILL_AXES[mode]}", skill_mode=mode)

    def _trials(self, column: Case) -> Iterator[Case]:
        audited = self._config.audit and column.agent == "oracle"
        yield column
        for trial in range(2, max(self._config.trials, AUDIT_ORACLE_TRIALS if audited else 1) + 1):
            yield column.changed(f"+t{trial:02}", trial=trial)
