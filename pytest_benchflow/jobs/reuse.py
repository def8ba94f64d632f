"""Finding the rollout of an earlier job that a new one can be taken from, for `--bench-reuse`."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import count, takewhile
from pathlib import Path, PurePath

from pytest_benchflow.core import layout
from pytest_benchflow.core.config import RolloutConfig
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.identity import Identity, InputChange, input_changes
from pytest_benchflow.core.job import JobRecord
from pytest_benchflow.core.records import StoredConfig, read_record
from pytest_benchflow.core.result import RolloutResult, read_ungraded
from pytest_benchflow.jobs.config import EvaluationConfig
from pytest_benchflow.jobs.without_identity import UNKNOWN, inferred_identity
from pytest_benchflow.sandbox.sweep import is_alive

_REMEMBERED_ROLLOUTS = 2048
#: Under another cap an agent does the same until it reaches one, so its log still answers.
_CAPS = ("max_cost", "max_tokens")


def find_jobs_to_reuse(config: EvaluationConfig) -> list[Path]:
    """The folders of the jobs that `reuse` gives, each by its path or by its name in the jobs folder."""
    jobs = []
    for given in config.reuse:
        named = config.jobs_dir / given.name
        job = named if not given.exists() and named.is_dir() else given
        if not (job / layout.JOB).is_file():
            raise ConfigError(
                f"--bench-reuse: {given} holds no {layout.JOB}. Give the folder of a pytest-benchflow job."
            )
        JobRecord.read(job)
        jobs.append(job)
    return jobs


@dataclass(frozen=True)
class _EarlierRollout:
    """A rollout of an earlier job, as that job lists it."""

    folder: Path
    task_path: str
    variant: str | None
    trial: int
    #: Whether its job is running, so that a rollout without a result may yet get one.
    is_under_way: bool = False


@dataclass(frozen=True)
class ReuseMatch:
    """An earlier rollout, and how the inputs of a new one differ from its own."""

    folder: Path
    trial: int
    #: None where it was cut off.
    result: RolloutResult | None
    changes: list[InputChange]

    @property
    def agent_changes(self) -> list[InputChange]:
        """The inputs of the agent's that are known to have changed, so that its log is of no use."""
        changes = (each for each in self.changes if each.part == "agent")
        return [each for each in changes if each.before != UNKNOWN and each.name not in _CAPS]

    @property
    def agent_finished(self) -> bool:
        """Whether its agent worked to the end, on inputs that are all known to be the same."""
        is_certain = all(change.part == "grading" for change in self.changes)
        return is_certain and self.result is not None and self.result.outcome != "errored"


class ReusableJobs:
    """The rollouts of some earlier jobs. `variants` are the names of the new job's."""

    def __init__(self, jobs: Sequence[Path], variants: Collection[str | None] = ()) -> None:
        self.jobs = jobs
        self._variants = variants
        # Each trial of a task looks at all of that task's rollouts.
        self._read = lru_cache(_REMEMBERED_ROLLOUTS)(_read_rollout)

    def match(self, config: RolloutConfig, identity: Identity, task_digest: str) -> ReuseMatch | None:
        """The earlier rollout that stands for this one's trial. This blocks.

        Where none had the same agent's inputs, it is the one most like it, whose `agent_changes` say why not.
        """
        found = [each for job in self._rollouts for each in self._in_job(job, config, identity, task_digest)]
        usable = [each for each in found if not each.agent_changes]
        if chosen := _one_for_trial(usable, config.trial):
            return chosen
        return None if usable else min(found, key=lambda each: len(each.agent_changes), default=None)

    def _in_job(
        self, by_task: dict[str, list[_EarlierRollout]], config: RolloutConfig, now: Identity, digest: str
    ) -> list[ReuseMatch]:
        """A job's rollouts of the task. Of several tasks of its name, the one in the most similar place."""
        path = config.task_path.absolute()
        by_likeness: dict[tuple[bool, int], list[ReuseMatch]] = defaultdict(list)
        for rollout in by_task.get(path.name) or self._of_renamed_task(by_task, digest):
            # A variant that has been renamed is still the same one.
            is_anothers = rollout.variant != config.variant and rollout.variant in self._variants
            if not is_anothers and (match := self._compare(rollout, config, now, digest)):
                by_likeness[not match.agent_changes, _shared_ending(rollout.task_path, path)].append(match)
        return by_likeness[max(by_likeness)] if by_likeness else []

    def _compare(
        self, rollout: _EarlierRollout, config: RolloutConfig, now: Identity, digest: str
    ) -> ReuseMatch | None:
        """Hold an earlier rollout against a new one's identity. None for one that left nothing to go by."""
        result, before = self._read(rollout.folder)
        if rollout.is_under_way and not (rollout.folder / layout.RESULT).is_file():
            return None
        before = before or inferred_identity(rollout.folder, result, config, now, digest)
        if before is None:
            return None
        return ReuseMatch(rollout.folder, rollout.trial, result, input_changes(before, now))

    def _of_renamed_task(
        self, by_task: dict[str, list[_EarlierRollout]], digest: str
    ) -> list[_EarlierRollout]:
        """The rollouts of a task that had these very files, and that is no longer where it was."""
        for rollouts in by_task.values():
            if self._digests_of_gone_tasks.get(rollouts[0].folder) == digest:
                return rollouts
        return []

    @cached_property
    def _digests_of_gone_tasks(self) -> dict[Path, str | None]:
        """The digest of each task that is not where it was, by the folder of its first rollout."""
        firsts = (rollouts[0] for job in self._rollouts for rollouts in job.values())
        results = (_read_result(each.folder) for each in firsts if not Path(each.task_path).exists())
        return {result.rollout_dir: result.task_digest for result in results if result}

    @cached_property
    def _rollouts(self) -> list[dict[str, list[_EarlierRollout]]]:
        """For each job, its rollouts by the name of their task's folder."""
        jobs = []
        for job in self.jobs:
            by_task = defaultdict(list)
            for rollout in _rollouts_of(job):
                by_task[PurePath(rollout.task_path).name].append(rollout)
            jobs.append(dict(by_task))
        return jobs


def _shared_ending(one: str, other: Path) -> int:
    """How many of their last parts two paths have in common."""
    pairs = zip(reversed(PurePath(one).parts), reversed(other.parts), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _rollouts_of(job: Path) -> Iterator[_EarlierRollout]:
    """Those that the job planned, and those that were started from Python. Forks and branches are neither."""
    record = JobRecord.read(job)
    is_running = bool(record.run_id and is_alive(record.run_id))
    for entry in record.planned:
        if (job / entry.rollout).resolve().parent == job:
            yield _EarlierRollout(
                job / entry.rollout, entry.task_path, entry.variant, entry.trial, is_running
            )
    planned = {entry.rollout for entry in record.planned}
    for folder in sorted(job.iterdir()):
        result = None if folder.name in planned or folder.name.startswith(".") else _read_result(folder)
        if result and not (result.fork or result.branch):
            yield _EarlierRollout(folder, result.task_path or "", result.variant, result.trial)


def _read_result(folder: Path) -> RolloutResult | None:
    """A rollout's result. One that is damaged counts as none, as its log may still be whole."""
    with suppress(ConfigError):
        return RolloutResult.read(folder)
    return None


def _read_rollout(folder: Path) -> tuple[RolloutResult | None, Identity | None]:
    """A rollout's result, or its result so far if only its grading is missing, and its identity."""
    result = read_ungraded(folder) or _read_result(folder)
    if result and result.identity:
        return result, result.identity
    with suppress(ConfigError):
        return result, read_record(folder / layout.CONFIG, StoredConfig).identity
    return result, None


def _one_for_trial(matches: Sequence[ReuseMatch], trial: int) -> ReuseMatch | None:
    """The match that has this trial's number. Those whose numbers are taken fill the lowest that are free.

    Of several, one whose agent finished comes first, then one that needs no grading, and then the first
    job's. No reward enters this, and copies of one run count once.
    """
    runs: dict[object, ReuseMatch] = {}
    for match in sorted(matches, key=lambda each: (not each.agent_finished, bool(each.changes))):
        runs.setdefault(match.result.started_at if match.result else match.folder, match)
    by_trial: dict[int, ReuseMatch] = {}
    spare = [match for match in runs.values() if by_trial.setdefault(match.trial, match) is not match]
    free = (number for number in count(1) if number not in by_trial)
    by_trial |= dict(zip(free, [each for each in spare if each.agent_finished], strict=False))
    return by_trial.get(trial)
