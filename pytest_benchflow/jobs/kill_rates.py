"""What the mutants show of each task's verifier: how many it failed, and which harmless changes too."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import PurePath

from pytest_benchflow.agents.mutants import is_mutation
from pytest_benchflow.core.names import abridged_list
from pytest_benchflow.core.result import RolloutResult
from pytest_benchflow.jobs.statistics import split_by_task
from pytest_benchflow.jobs.tables import printable

#: How many of a task's survivors the summary names.
_MAX_NAMED_SURVIVORS = 10


@dataclass(frozen=True)
class MutantResults:
    """The results of one task's mutants and harmless changes, by how they ended."""

    killed: list[RolloutResult]
    survivors: list[RolloutResult]
    #: The harmless changes that the verifier failed.
    too_strict: list[RolloutResult]
    #: Those that a fault left without a reward. They are in no rate.
    faults: list[RolloutResult]

    @property
    def n_graded(self) -> int:
        return len(self.killed) + len(self.survivors)

    @property
    def kill_rate(self) -> float | None:
        """The share of the graded mutants that the verifier failed. None where none was graded."""
        return len(self.killed) / self.n_graded if self.n_graded else None

    def __str__(self) -> str:
        """The figures in one phrase, such as `kill rate 85% (17 of 20 mutants)`."""
        parts = ["no mutant was graded"]
        if self.kill_rate is not None:
            parts = [f"kill rate {self.kill_rate:.0%} ({len(self.killed)} of {self.n_graded} mutants)"]
        if self.too_strict:
            kinds = ", ".join(result.mutant.kind for result in self.too_strict if result.mutant)
            parts.append(f"too strict about {kinds}")
        if self.faults:
            parts.append(f"{len(self.faults)} without a reward")
        return "; ".join(parts)

    def survivor_lines(self) -> Iterator[str]:
        """An indented line for each of the first survivors, and one that counts the rest."""
        for result in self.survivors[:_MAX_NAMED_SURVIVORS]:
            assert result.mutant
            yield f"  survived: {result.mutant.id}, {result.mutant.summary}"
        if unnamed := self.survivors[_MAX_NAMED_SURVIVORS:]:
            yield f"  and {len(unnamed)} more"


def mutants_by_task(results: Iterable[RolloutResult]) -> dict[str, MutantResults]:
    """Sort out the mutants and harmless changes among `results`, for each task that has any."""
    by_task = split_by_task(sorted(filter(is_mutation, results), key=lambda result: result.agent))
    return {
        task: MutantResults(
            killed=[each for each in own if each.expected == each.outcome == "failed"],
            survivors=[each for each in own if each.survived],
            too_strict=[each for each in own if each.expected == "passed" and each.outcome == "failed"],
            faults=[each for each in own if not each.scored],
        )
        for task, own in by_task.items()
    }


def kill_rate_lines(results: Iterable[RolloutResult]) -> list[str]:
    """Lines for a terminal: each task's kill rate, and its first survivors."""
    lines = []
    for task, mutants in mutants_by_task(results).items():
        lines += [f"{task}: {mutants}", *mutants.survivor_lines()]
    return [printable(line) for line in lines]


def kill_rate_problems(
    results: Collection[RolloutResult], task_paths: Collection[str], minimum: float
) -> Iterator[str]:
    """A sentence for each task whose kill rate is under `minimum`, and one for the tasks that have none."""
    for task, mutants in mutants_by_task(results).items():
        if mutants.kill_rate is not None and mutants.kill_rate < minimum:
            yield (
                f"The verifier of {task} killed {len(mutants.killed)} of {mutants.n_graded} mutants "
                f"({mutants.kill_rate:.1%}), under the mark of {minimum:.1%}."
            )
    graded = {r.task_path for r in results if r.mutant and r.expected == "failed" and r.scored}
    if minimum and (ungraded := sorted(PurePath(path).name for path in task_paths if path not in graded)):
        yield f"No mutant of {abridged_list(ungraded)} was graded, so there is no kill rate to hold."
