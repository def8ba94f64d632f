"""The rollout of one mutant, or of one harmless change."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

from pytest_benchflow.agents.mutants import HarmlessChange, Mutant, Mutation
from pytest_benchflow.core import layout
from pytest_benchflow.core.errors import BenchError, NotApplicableError, TaskError
from pytest_benchflow.core.result import Experiment, MutantRecord
from pytest_benchflow.core.reward_math import reaches
from pytest_benchflow.rewards.mutations.edits import WorkEdit
from pytest_benchflow.rewards.mutations.harmless import forbidding_words
from pytest_benchflow.rollout.attempt import Attempt
from pytest_benchflow.rollout.context import RolloutContext
from pytest_benchflow.rollout.experiments.doubts import download_failed, grading_broke
from pytest_benchflow.rollout.experiments.runner import first_sentence
from pytest_benchflow.rollout.experiments.sandboxes import experiment_context
from pytest_benchflow.rollout.experiments.verdicts import forfeit
from pytest_benchflow.rollout.grading import Grader
from pytest_benchflow.rollout.mutants.diffs import diff_of
from pytest_benchflow.rollout.mutants.preparing import PreparedStep
from pytest_benchflow.rollout.mutants.rebuilding import Recipe, RecordedWork
from pytest_benchflow.rollout.mutants.shared_recording import shared_mutants
from pytest_benchflow.rollout.phase_results import GradeResult
from pytest_benchflow.rollout.phases import BuiltEnvironment
from pytest_benchflow.tasks.mutant_marks import MutantMarks, mutant_marks

_NOTES = {
    "warm": "It was graded with the verifier's tools already installed.",
    "rerun": "The oracle ran again for it, as a copy of the oracle's files and services does not pass.",
}


@dataclass(frozen=True)
class _Choice:
    """An edit, with the work that it changes and the way to rebuild that."""

    work: RecordedWork
    recipe: Recipe
    edit: WorkEdit


async def grade_mutation(
    attempt: Attempt, agent: Mutation, graders: Sequence[Grader], built: BuiltEnvironment
) -> None:
    """Grade the change that `agent` names, and score the attempt by the one step that it belongs to."""
    context = graders[0].context
    marks = mutant_marks(context.task)
    if isinstance(agent, HarmlessChange):
        _skip_if_forbidden(agent.kind, graders[-1].plan.hints.instruction, marks)
    works, prepared = await shared_mutants(graders, built)
    if prepared.problem:
        message = f"{context.task.manifest}: has no mutants, as {prepared.problem}"
        # One error is enough for a task.
        is_first = isinstance(agent, Mutant) and agent.number in (1, None)
        raise TaskError(message, kind="no-mutants") if is_first else NotApplicableError(message)
    steps = list(zip(works, prepared.steps, strict=True))
    assert isinstance(agent, Mutant | HarmlessChange)
    choice = _mutant(agent, steps, marks) if isinstance(agent, Mutant) else _harmless_change(agent, steps)
    step = choice.work.graders[-1].step
    facts = choice.edit.model_dump(include={"id", "kind", "subject", "summary"})
    diff = await asyncio.to_thread(diff_of, choice.edit, choice.work.recorded)
    attempt.record(mutant=MutantRecord(**facts, diff=diff, step=step.name))
    if note := _NOTES.get(choice.recipe.method):
        context.journal.note(note)

    grade = await _grade(context, choice, is_harmless=isinstance(agent, HarmlessChange))
    attempt.record_grade(step, grade)
    if isinstance(grade.error, BenchError):
        # Not as a verifier's error, for which resuming would look for an agent's saved work.
        raise BenchError(str(grade.error), kind=grade.error.kind, retryable=True)
    rewards = grade.rewards_or_raise()
    attempt.score(rewards["reward"], rewards)


def _skip_if_forbidden(kind: str, instruction: str, marks: MutantMarks) -> None:
    if kind in marks.forbidden:
        raise NotApplicableError(f"The task forbids it: {marks.forbidden[kind]}")
    if words := forbidding_words(kind, instruction):
        raise NotApplicableError(f'The instruction may forbid it, as it says "{words}".')


def _mutant(agent: Mutant, steps: Sequence[tuple[RecordedWork, PreparedStep]], marks: MutantMarks) -> _Choice:
    """The mutant with the agent's number or id. The steps take turns."""
    by_step = [[_Choice(work, step.recipe, edit) for edit in step.damage] for work, step in steps]
    choices = [choice for turn in zip_longest(*by_step) for choice in turn if choice]
    if agent.number is None:
        chosen = next((choice for choice in choices if choice.edit.id == agent.which), None)
        if chosen is None:
            raise TaskError(
                f"The task has no mutant {agent.which}. Take an id from a run with --bench-mutants."
            )
        return chosen
    if not choices:
        raise NotApplicableError("The oracle changed nothing that can be damaged.")
    if agent.number > len(choices):
        raise NotApplicableError(f"The oracle's work has only {len(choices)} mutants.")
    chosen = choices[agent.number - 1]
    if chosen.edit.id in marks.harmless:
        raise NotApplicableError(f"{chosen.edit.id} is marked as harmless: {marks.harmless[chosen.edit.id]}")
    return chosen


def _harmless_change(agent: HarmlessChange, steps: Sequence[tuple[RecordedWork, PreparedStep]]) -> _Choice:
    """The change to the last step that has a file for it. It gets the verifier's whole time limit."""
    for work, step in reversed(steps):
        if edit := step.harmless.get(agent.kind):
            return _Choice(work, step.recipe.model_copy(update={"verifier_sec": None}), edit)
    raise NotApplicableError("The oracle wrote no file that this change fits.")


async def _grade(context: RolloutContext, choice: _Choice, *, is_harmless: bool) -> GradeResult:
    """Grade the edited work. A failure in doubt counts only if the oracle's own work still passes."""
    grader, threshold = choice.work.graders[-1], context.config.threshold
    grade = (await choice.work.grade(context, choice.recipe, choice.edit)).grade
    if grade.error_kind == "verifier-sandbox" or (
        grade.reward is not None and reaches(grade.reward, threshold)
    ):
        return grade
    if not (is_harmless or grading_broke(grader.plan, grade) or download_failed(grader.plan, grade)):
        return grade

    unlimited = choice.recipe.model_copy(update={"verifier_sec": None})
    folder = context.step_folder(grader.step) / layout.EXPERIMENTS_DIR / "1-control"
    with context.journal.phase("experiments"):
        async with experiment_context(context, folder) as inner:
            control = await choice.work.grade(inner, unlimited)
    reward = control.grade.reward
    ending = (
        f"no reward ({first_sentence(str(control.grade.error))})" if reward is None else f"reward {reward:g}"
    )
    experiment = Experiment(
        kind="control",
        summary=f"As a control, the oracle's work got {ending}.",
        reward=reward,
        folder=folder.relative_to(context.journal.folder).as_posix(),
    )
    limit_sec = choice.recipe.verifier_sec
    if reward is None or not reaches(reward, threshold):
        message = (
            f"The verifier gave the oracle's own work {ending} this time, so this failure proves nothing."
        )
        grade = grade.with_error(BenchError(f"{message} Run it again.", kind="flaky-verifier"))
    elif grade.error_kind == "verifier-timeout" and limit_sec and control.verifier_sec > limit_sec / 2:
        # The machine has become slower than it was when the limit was set.
        async with experiment_context(context, folder.with_name("2-again")) as inner:
            grade = (await choice.work.grade(inner, unlimited, choice.edit)).grade
    if grade.error and grade.error_kind not in ("flaky-verifier", "verifier-sandbox"):
        cause = f"It left no reward, unlike the oracle's work. {first_sentence(str(grade.error))}."
        grade = forfeit(grader, grade, "broke-grading", cause)
    return replace(grade, experiments=(experiment,))
