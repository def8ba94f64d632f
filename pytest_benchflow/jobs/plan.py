"""Which rollouts a job holds: one case for each task × agent × model × skill mode × trial."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

from pytest_benchflow.agents.mutants import is_mutation
from pytest_benchflow.agents.registry import find_agent, result_name
from pytest_benchflow.agents.solutions import SOLUTION_PREFIX, solution_in
from pytest_benchflow.core.agent_object import AgentObject
from pytest_benchflow.core.config import RolloutConfig, RunSettings
from pytest_benchflow.core.consent import check_consents
from pytest_benchflow.core.errors import ConfigError, TaskError
from pytest_benchflow.core.names import short_hash, slug
from pytest_benchflow.core.reward_math import reaches
from pytest_benchflow.jobs.config import EvaluationConfig
from pytest_benchflow.jobs.review.during_run import check_review_settings
from pytest_benchflow.rollout.additions import with_additions_read
from pytest_benchflow.rollout.roles import ROLES
from pytest_benchflow.tasks.model import Task
from pytest_benchflow.tasks.mutant_marks import HARMLESS_CHANGES
from pytest_benchflow.tasks.solutions import (
    REWARD_FILE,
    SOLUTIONS_DIR,
    StoredSolution,
    has_reward,
    no_such_solution,
    solution_names,
)

#: How often an audit runs the oracle, to show a verifier that gives different answers to the same work.
AUDIT_ORACLE_TRIALS = 3

#: The characters that a case's name keeps of an agent's, a model's or a variant's.
_ID_CHARACTERS = "A-Za-z0-9._/-"
_SKILL_MODE_SUFFIXES = {"with": "with-skills", "without": "no-skills", "self-generated": "self-generated"}


@dataclass(frozen=True, slots=True)
class Case:
    """One planned rollout: a task, and the agent and settings to run it with.

    `name` is the part of its pytest node id that follows the task's file.
    """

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
    #: The settings in which this case differs from `template`.
    changes: dict[str, Any] = field(default_factory=dict)
    #: The settings of its job, which say how the finished rollout is reviewed.
    job_settings: EvaluationConfig | None = field(default=None, compare=False, repr=False)

    @property
    def config(self) -> RolloutConfig:
        """The case's full config, as a new copy each time."""
        return self.template.model_copy(update=self.changes)

    @property
    def task_path(self) -> Path:
        path: Path = self.changes.get("task_path", self.template.task_path)
        return path

    @property
    def needs_solution(self) -> bool:
        """Whether it runs the task's solution, or grades a changed copy of that work."""
        return self.agent == "oracle" or is_mutation(self)

    @property
    def stored_solution(self) -> str | None:
        """The name of the stored solution that it runs, if it runs one."""
        return solution_in(self.template.agent)

    def changed(self, suffix: str = "", /, **changes: Any) -> Self:
        """A copy of the case with other settings, and with `suffix` added to its name."""
        return replace(self, name=self.name + suffix, changes={**self.changes, **changes})


class Matrix:
    """The combinations of agent, model, skill mode and trial that a job runs on every task.

    They are worked out once, as cases without a task, and then copied for each task.
    """

    def __init__(self, config: EvaluationConfig) -> None:
        check_consents(config.allow)
        check_review_settings(config)
        _refuse_look_alike_objects(config)
        self._config = config
        self._shared_settings = {name: getattr(config, name) for name in RunSettings.model_fields}
        first_trials: dict[str, Case] = {}
        for case in self._first_trials():
            # A case that is given twice runs once. Different cases with one name are told apart by a hash.
            same_name = first_trials.setdefault(case.name, case)
            if same_name.config != case.config:
                name = f"{case.name}-{short_hash(case.config.agent, 6)}"
                first_trials[name] = replace(case, name=name)
        self._cases = [trial for case in first_trials.values() for trial in self._all_trials(case)]

    def cases(self, task_path: Path, task: Task | None, dataset: str | None = None) -> list[Case]:
        """The cases of one task.

        `task` is None where it did not load: its cases still run, and each reports why.
        """
        solved = task is None or all(step.solution_dir for step in task.resolved_steps)
        return self.cases_without_loading(task_path, task.name if task else task_path.name, solved, dataset)

    def cases_without_loading(
        self, task_path: Path, name: str, solved: bool, dataset: str | None = None
    ) -> list[Case]:
        """The cases of one task, for a caller that has not loaded it.

        `name` is the task's name, and `solved` says whether every step has a solution. If not, the cases
        that need one are skipped.
        """
        cases = [
            replace(
                case,
                changes={**case.changes, "task_path": task_path, "dataset": dataset},
                task=name,
                skip="The task has no solution to run." if not solved and case.needs_solution else case.skip,
            )
            for case in (*self._cases, *self._stored_solution_cases(task_path))
        ]
        return [_fitted_to_solution(case, each) if (each := case.stored_solution) else case for case in cases]

    def _stored_solution_cases(self, task_path: Path) -> Iterator[Case]:
        """With the controls, the cases of each of the task's stored solutions that was not asked for by name.

        The folder is listed each time, since no cached summary of the task would show a changed reward.
        """
        if not (self._config.controls or self._config.audit):
            return
        for name in solution_names(task_path):
            if name.isprintable() and not any(case.stored_solution == name for case in self._cases):
                case = self._new_case(agent=SOLUTION_PREFIX + name)
                if not has_reward(task_path / SOLUTIONS_DIR / name):
                    reason = (
                        f"{SOLUTIONS_DIR}/{name} has no {REWARD_FILE} with the reward that it should get."
                    )
                    case = replace(case, skip=reason)
                yield from self._all_trials(case)

    def _first_trials(self) -> Iterator[Case]:
        """The first trial of each variant, agent and control, with each model and skill mode."""
        config = self._config
        controls = ["oracle", "nop"] if config.controls or config.audit else []
        if config.audit:
            from pytest_benchflow.agents.cheats import CHEATS

            controls += [f"cheat:{name}" for name in CHEATS]
        if config.mutants or config.audit:
            controls += [f"mutant:{number}" for number in range(1, config.max_mutants + 1)]
            controls += [f"harmless:{name}" for name in HARMLESS_CHANGES]
        for variant in config.variants:
            given = {name: getattr(variant, name) for name in variant.model_fields_set - {"name"}}
            yield from self._in_each_skill_mode(self._new_case(variant=variant.name, **given))
        if config.agents:
            agents = config.agents
        elif config.scenes:
            agents = [ROLES]
        elif controls or config.variants:
            agents = []
        else:
            agents = ["oracle"]
        models: list[str | None] = [*config.models] or [None]
        for agent in [*agents, *controls]:
            for model in models:
                yield from self._in_each_skill_mode(self._new_case(agent=agent, model=model))

    def _new_case(self, **settings: Any) -> Case:
        """A case with `settings` on top of the job's. A control gets no model, prompts or scenes."""
        agent = None if settings["agent"] == ROLES else find_agent(settings["agent"])
        if agent and agent.control:
            settings["model"] = None
        else:
            settings.update(prompts=self._config.prompts, scenes=self._config.scenes)
        config = with_additions_read(RolloutConfig(task_path=Path(), **{**self._shared_settings, **settings}))
        agent_name = result_name(config.agent, agent) if agent else ROLES
        parts = [config.variant] if config.variant else [agent_name, config.model]
        name = "+".join(slug(part, _ID_CHARACTERS) for part in parts if part)
        if agent:
            return Case(name, config, agent_name, agent.control, agent.expected, job_settings=self._config)
        return Case(name, config, agent_name, job_settings=self._config)

    def _in_each_skill_mode(self, case: Case) -> Iterator[Case]:
        if case.control or not self._config.skill_modes:
            yield case
            return
        for mode in self._config.skill_modes:
            yield case.changed(f"+{_SKILL_MODE_SUFFIXES[mode]}", skill_mode=mode)

    def _all_trials(self, first_trial: Case) -> Iterator[Case]:
        trials = 1 if is_mutation(first_trial) else self._config.trials
        if self._config.audit and first_trial.agent == "oracle":
            trials = max(trials, AUDIT_ORACLE_TRIALS)
        yield first_trial
        for trial in range(2, trials + 1):
            yield first_trial.changed(f"+t{trial:02}", trial=trial)


def _refuse_look_alike_objects(config: EvaluationConfig) -> None:
    """Raise for two agent objects with the same code and visible data, whose rollouts would be mixed."""
    sources: dict[str, Any] = {}
    for agent in config.agents:
        if isinstance(agent, AgentObject) and sources.setdefault(agent, agent.source) is not agent.source:
            raise ConfigError(
                f"Two agents cannot be told apart: both are {agent.name}. Give each its own `name` attribute."
            )


def _fitted_to_solution(case: Case, name: str) -> Case:
    """A stored solution's case with the outcome that its task expects, or skipped if the task lacks it."""
    if name not in solution_names(case.task_path):
        return replace(case, skip=no_such_solution(case.task_path, name))
    with suppress(TaskError):  # Its rollout says what is wrong.
        reward = StoredSolution.read(case.task_path, name).reward
        return replace(case, expected="passed" if reaches(reward, case.template.threshold) else "failed")
    return case
