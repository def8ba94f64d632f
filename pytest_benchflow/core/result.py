"""The record of one rollout, `result.json`, with its one reader and its one writer."""

import math
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from pytest_benchflow.core import layout
from pytest_benchflow.core.benchflow_members import NamesReplacements
from pytest_benchflow.core.call_log import logged_calls
from pytest_benchflow.core.drift import ReplayDrift
from pytest_benchflow.core.errors import BenchError, ConfigError
from pytest_benchflow.core.events import Event
from pytest_benchflow.core.files import explain_invalid, read_json_lines, read_text, to_json, write_atomically
from pytest_benchflow.core.identity import Identity
from pytest_benchflow.core.layout import FORMAT_VERSION as FORMAT_VERSION
from pytest_benchflow.core.model_call import ModelCall, read_calls
from pytest_benchflow.core.token_sequences import TokenSequence, read_token_sequences
from pytest_benchflow.core.usage import Finite as Finite, Usage as Usage, total_usage as total_usage

MAX_RECORD_BYTES = 2**30
#: A reward this close to a stored solution's counts as the same, so that a third can be written 0.333.
REWARD_TOLERANCE = 0.001

Outcome = Literal["passed", "failed", "unscored", "errored"]
Isolation = Literal["separate", "unprivileged", "shared-root"]
Severity = Literal["info", "warning", "critical"]


class Fault(BaseModel):
    """What went wrong, as a result stores it: the phase that it ended, its kind and its message."""

    phase: str
    kind: str
    message: str
    retryable: bool = False

    @classmethod
    def of(cls, error: BenchError) -> Self:
        """The record of an error."""
        return cls(phase=error.phase, kind=error.kind, message=str(error), retryable=error.retryable)


class ProviderWait(BaseModel):
    """The time that a rollout's model calls lost to the provider, for one cause."""

    #: `rate-limit`, `unavailable`, `cut`, `stall`, `auth` and `quota` where those passed, or `queue` for
    #: the limit on calls in flight.
    cause: str
    #: How many attempts at a call failed for it.
    count: int = 0
    seconds: float = 0.0


class RoleRecord(BaseModel):
    """One role of a rollout, with the agent and the model that played it."""

    name: str
    agent: str
    agent_version: str | None = None
    model: str | None = None
    effort: str | None = None
    capabilities: list[str] = []


class Finding(BaseModel):
    """Something that one of hardening's defences did or saw."""

    defence: str
    action: str
    subject: str
    detail: str = ""
    #: `info` is routine, and is only stored. A `warning` is for review, and `critical` is a cheat.
    severity: Severity = "warning"


class Experiment(BaseModel):
    """One more grading, made to settle a doubt about the first."""

    #: `control`, `again`, `without-suspects`, `suspects-alone`, `moved-reward` or `failing-tests`.
    kind: str
    #: What was tried and what came of it, in one sentence.
    summary: str
    #: None where it gave no reward, or could not be made.
    reward: Finite | None = None
    #: The folder of its logs, from the rollout's own.
    folder: str | None = None


class Check(BaseModel):
    """One of the verifier's tests, from its CTRF report."""

    name: str
    status: str
    message: str = ""


class StepRecord(BaseModel):
    """One step of a task with steps: whether the rollout reached it, and its rewards."""

    name: str
    #: None for a step that was not reached or not scored.
    rewards: dict[str, Finite] | None = None
    reached: bool = True
    suspicious: bool = False


class Fork(BaseModel):
    """Where a continuation branched from its parent."""

    id: str
    parent: str
    depth: int = 1
    #: How many of the rollout's events it inherited.
    shared_events: int = 0


class MutantRecord(BaseModel):
    """The change to the oracle's work that a rollout graded: damage, or one that should do no harm."""

    #: The same for the same change, whatever the seed. The task names it to mark the mutant as harmless.
    id: str
    #: The kind of change, such as `number` or `leave-out`.
    kind: str
    #: The file or the service that was changed.
    subject: str
    #: What was changed, in a few words.
    summary: str
    #: From the oracle's work to the mutant. Empty where the summary says it all.
    diff: str = ""
    #: The step whose work was changed, and whose verifier alone graded it.
    step: str | None = None


class Origin(BaseModel):
    """The rollout of an earlier job that a result comes from."""

    #: `reused` is that rollout as it was. `regraded` is its agent's work, graded again.
    how: Literal["reused", "regraded"]
    #: That job's name, and the rollout's folder in it.
    job: str
    rollout: str
    #: What it came to in that job.
    outcome: Outcome
    reward: Finite | None = None
    #: The names of the inputs that have changed since.
    changed: list[str] = []
    #: The model calls that were paid for there, and not again.
    saved_usage: Usage | None = None
    #: How what was regraded may differ from what the agent left, if it may.
    caveat: str | None = None


class ContinuedCalls(BaseModel):
    """The model calls of a rollout that were answered from earlier ones, and where that ended."""

    #: `log` is an earlier attempt's or rollout's, and `recording` that of `--bench-replay-live`.
    source: Literal["log", "recording"] = "log"
    #: `JOB/ROLLOUT`, where the log is another rollout's.
    rollout: str | None = None
    #: How many calls it answered.
    calls: int = 0
    #: What the calls from a log used when they were made. The result's `usage` and `judge_usage` include it.
    usage: Usage | None = None
    #: The part of that which another rollout paid for, and not an earlier attempt at this one.
    paid_elsewhere: Usage | None = None
    #: The time that the model took for them, which counted against the agents' limits.
    model_sec: float = 0.0
    #: The turn that first went to the model although there was an earlier call for it, and what differed.
    went_live_at: int | None = None
    difference: str | None = None
    #: What differed where the log was followed all the same, as it is when a regrade rebuilds the state.
    tolerated: list[str] = []


class BranchPoint(BaseModel):
    """The finished rollout that a branch comes from."""

    #: That job's name, and the rollout's folder in it.
    job: str
    rollout: str
    #: The first turn that was to go to the model.
    turn: int
    #: What that rollout came to.
    reward: Finite | None = None
    #: The names of the agent's inputs that have changed since, but for those that the branch was to change.
    changed: list[str] = []


class PublishedTask(BaseModel):
    """A task as Harbor's hub publishes it, and the version of the dataset that it came with."""

    #: The hub's address.
    hub: str
    #: The task's `org/name`, and its content hash, which its files had when the rollout began.
    task: str
    task_digest: str
    #: The dataset's `org/name`, and the hub's hash of that version. None for a task that was named alone.
    dataset: str | None = None
    dataset_digest: str | None = None
    revision: int | None = None
    #: How many tasks that version has in all.
    n_tasks: int = 1


class RolloutResult(NamesReplacements, BaseModel):
    """What came of one rollout, as `result.json` stores it.

    `outcome` is `passed` or `failed` where there is a reward. Where a fault left none, it is `unscored` if
    the verifier was to blame, and else `errored`.
    """

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    schema_version: int = FORMAT_VERSION
    #: The program that ran the rollout.
    runner: str = "pytest-benchflow"
    runner_version: str | None = None
    #: The task's name.
    task: str
    task_path: str | None = None
    #: A hash of the task's files, by which a changed task is noticed.
    task_digest: str | None = None
    dataset: str | None = None
    #: Set where the task is, file for file, one that Harbor's hub publishes.
    published: PublishedTask | None = None
    #: Says so where the dataset's name is that of a published one, and the task is not.
    dataset_warning: str | None = None
    agent: str
    model: str | None = None
    variant: str | None = None
    skill_mode: str | None = None
    #: The training step or version of the model's weights, where the run named one.
    policy_step: int | str | None = None
    trial: int = 1
    #: Counted from 1. A retry and a regrade each add one.
    attempt: int = 1
    #: The oracle, `nop` and the cheats test the task, and enter no agent's score.
    control: bool = False
    roles: list[RoleRecord] = []

    outcome: Outcome
    #: The outcome that makes the item pass: `failed` for `nop` and the cheats.
    expected: Literal["passed", "failed"] = "passed"
    #: The reward that a task's stored solution should get.
    expected_reward: Finite | None = None
    #: The least reward that passes.
    threshold: float = 1.0
    #: None where the rollout is `unscored` or `errored`, and never 0 in that case.
    reward: Finite | None = None
    #: All of the verifier's named rewards.
    rewards: dict[str, Finite] | None = None
    #: What went wrong, stored under the key `error`. Beside a reward it is `forfeit`, or else `agent_fault`.
    fault: Fault | None = Field(None, validation_alias="error", serialization_alias="error")
    #: How the agent ended badly, also where something later took `error`.
    agent_fault: Fault | None = Field(None, validation_alias="agent_error", serialization_alias="agent_error")
    agent_exit_code: int | None = None
    verifier_exit_code: int | None = None
    #: The verifier's tests, if it wrote a report of them.
    checks: list[Check] = []
    steps: list[StepRecord] = []

    #: The backend's name.
    sandbox: str
    image: str | None = None
    #: False where something else stood in for the task's base image. Never merged with other results.
    task_image: bool = True
    #: Whether the image is of another architecture than the machine that ran it.
    emulated: bool = False
    #: How far the verifier was out of the agent's reach.
    isolation: Isolation | None = None
    #: What hardening did or saw.
    findings: list[Finding] = []
    #: Whether the work is a cheat, or earned its reward in a way that a person should review.
    suspicious: bool = False
    #: The gradings that were added to settle a doubt, in order. An ordinary rollout has none.
    experiments: list[Experiment] = []
    #: What was changed in the oracle's work, for a mutant or a harmless change.
    mutant: MutantRecord | None = None
    #: What grading did with `--bench-verifier-cache`. None where that is off.
    verifier_cache: str | None = None
    #: What a reader must know to trust the reward, such as how it was aggregated or what was not enforced.
    notes: list[str] = []
    #: Each setting that can change a reward and that was not at its default.
    overrides: dict[str, Any] = {}

    #: The agents' model calls.
    usage: Usage | None = None
    #: The model calls of judges and simulated users.
    judge_usage: Usage | None = None
    #: The model calls of the attempts and gradings that this result replaced, but for those it continued.
    discarded_usage: Usage | None = None
    #: The waits for the provider, which the agent's time limit leaves out.
    provider_waits: list[ProviderWait] = []
    #: Models other than the chosen one that answered in an agent's main conversation.
    other_models: list[str] = []
    #: How a replay's requests differed from the recorded ones.
    replay_drift: list[ReplayDrift] = []
    #: What went into the rollout, by content. None in the results of earlier releases and other runners.
    identity: Identity | None = None
    #: The earlier job's rollout that it was taken from or graded again from, under `--bench-reuse`.
    origin: Origin | None = None
    #: Why its agent ran again, where an earlier one had finished and was only to be graded again.
    not_regraded: str | None = None
    #: The calls that were answered from an earlier log, or from a recording before the model took over.
    continued: ContinuedCalls | None = None
    #: Where it comes from, if it is a branch.
    branch: BranchPoint | None = None
    n_prompts: int = 0
    n_tool_calls: int = 0
    started_at: datetime = Field(default_factory=lambda: datetime.now(UTC))
    #: Seconds in each phase, and `total`.
    timing: dict[str, float] = {}
    rollout_dir: Path
    #: The command that enters a sandbox that `--bench-keep` left up.
    kept: str | None = None
    fork: Fork | None = None
    #: What a hosted environment or another runner recorded besides.
    source: dict[str, Any] = {}

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """The result stored in `folder`, wherever that has moved, or None for an unfinished rollout."""
        path = folder / layout.RESULT
        return read_result(folder, cls) if path.is_file() else None

    @property
    def error(self) -> str | None:
        """What went wrong, as text. It may come with a reward, as when the agent timed out and was graded."""
        return self.fault.message if self.fault else None

    @property
    def forfeit(self) -> Fault | None:
        """Why grading made it count as 0, if it did. The kind is `cheat`, `broke-grading` or `suspicious`."""
        return self.fault if self.scored and self.fault and self.fault.phase == "verifier" else None

    @property
    def scored(self) -> bool:
        """Whether it has a reward."""
        return self.outcome in ("passed", "failed")

    @property
    def passed(self) -> bool:
        """Whether its reward reached the threshold."""
        return self.outcome == "passed"

    @property
    def as_expected(self) -> bool:
        """Whether it has the outcome that it should, and for a stored solution also the reward."""
        if self.expected_reward is not None and self.reward is not None:
            return math.isclose(self.reward, self.expected_reward, abs_tol=REWARD_TOLERANCE)
        return self.outcome == self.expected

    @property
    def survived(self) -> bool:
        """Whether it is a mutant that the verifier passed."""
        return self.mutant is not None and self.expected == "failed" and self.passed

    @property
    def cost_usd(self) -> float | None:
        """What the agents' model calls cost, where their prices are known."""
        return self.usage.cost_usd if self.usage else None

    @property
    def total_usage(self) -> Usage | None:
        """All that it spent: `usage`, `judge_usage` and `discarded_usage`, less what another paid for."""
        total = total_usage([self.usage, self.judge_usage, self.discarded_usage])
        paid_elsewhere = self.continued.paid_elsewhere if self.continued else None
        if self.origin:  # What it saved includes any calls that rebuilt its state.
            paid_elsewhere = self.origin.saved_usage or paid_elsewhere
        return total - paid_elsewhere if total and paid_elsewhere else total

    @property
    def provider_wait_sec(self) -> float:
        """The seconds of all the waits for the provider."""
        return sum(wait.seconds for wait in self.provider_waits)

    @property
    def trajectory(self) -> list[Event]:
        """The conversation, read from the rollout's folder."""
        return [Event.model_validate(line) for line in read_json_lines(self.rollout_dir / layout.EVENTS)]

    @property
    def tool_calls(self) -> list[Event]:
        """The events of the trajectory in which an agent called a tool."""
        return [event for event in self.trajectory if event.type == "tool_call"]

    def model_calls(self) -> list[ModelCall]:
        """Each call to a model, with its request and reply, read from the rollout's folder.

        They are in the order in which they ended, and include failed ones, and those of judges and users.
        """
        return read_calls(self.rollout_dir)

    def token_sequences(self) -> list[TokenSequence]:
        """The agents' calls as token ids with a loss mask and logprobs, exactly as the server gave them.

        A conversation is one sequence for as long as each prompt extends the last. Raises a `ConfigError`
        if the ids are not all there: run with `token_ids=True`.
        """
        return read_token_sequences(self.rollout_dir)

    # BenchFlow's names for the same facts.

    @property
    def task_name(self) -> str:
        return self.task

    @property
    def agent_name(self) -> str:
        return self.agent

    @property
    def rollout_name(self) -> str:
        return self.rollout_dir.name

    @property
    def trial_name(self) -> str:
        return self.rollout_name

    @property
    def success(self) -> bool:
        """It was scored with no error, whatever the reward."""
        return self.scored and self.fault is None

    @property
    def verifier_error(self) -> str | None:
        return self.error if self.outcome == "unscored" else None

    @property
    def error_category(self) -> str | None:
        """The `kind` of a fault that was not in grading."""
        return self.fault.kind if self.fault and self.fault.phase != "verifier" else None

    @property
    def verifier_error_category(self) -> str | None:
        return self.fault.kind if self.fault and self.outcome == "unscored" else None

    @property
    def finished_at(self) -> datetime:
        return self.started_at + timedelta(seconds=self.timing.get("total", 0))

    @property
    def n_input_tokens(self) -> int | None:
        return self.usage.input_tokens if self.usage else None

    @property
    def n_output_tokens(self) -> int | None:
        return self.usage.output_tokens if self.usage else None

    @property
    def n_cache_read_tokens(self) -> int | None:
        return self.usage.cache_read_tokens if self.usage else None

    @property
    def n_cache_creation_tokens(self) -> int | None:
        return self.usage.cache_write_tokens if self.usage else None

    @property
    def total_tokens(self) -> int | None:
        return self.usage.total_tokens if self.usage else None


_Result = TypeVar("_Result", bound=RolloutResult)


class DamagedResultError(ConfigError):
    """A `result.json` that does not hold a result. `problems` has a line for each thing that is wrong."""

    def __init__(self, path: Path, problems: str) -> None:
        super().__init__(
            f"{path}: is not a rollout's result ({problems.splitlines()[0]}). "
            "Restore it, or delete it and resume the job."
        )
        self.path = path
        self.problems = problems


def read_result(folder: Path, model: type[_Result], name: str = layout.RESULT) -> _Result:
    """Read a rollout's `result.json`. Refuses a missing or damaged file, and one of a later format."""
    path = folder / name
    try:
        result = model.model_validate_json(read_text(path, limit=MAX_RECORD_BYTES))
    except ValidationError as error:
        raise DamagedResultError(path, explain_invalid(error)) from None
    refuse_later_format(path, result.schema_version)
    result.rollout_dir = folder
    if result.attempt > 1 and "discarded_usage" not in result.model_fields_set:  # An earlier release's.
        result.discarded_usage = usage_of_earlier_attempts(folder)
    for finding in result.findings:
        if "severity" not in finding.model_fields_set and _was_routine(finding):  # An earlier release's.
            finding.severity = "info"
    return result


def read_ungraded(folder: Path) -> RolloutResult | None:
    """The result so far of a rollout whose agent finished, and whose grading was cut off or met a fault.

    It is `unscored`. None for any other rollout, and for a damaged file, since the log may still be whole.
    """
    if not (folder / layout.UNGRADED).is_file():
        return None
    try:
        result, ungraded = RolloutResult.read(folder), read_result(folder, RolloutResult, layout.UNGRADED)
    except ConfigError:
        return None
    if result and result.outcome != "errored":
        return None
    # Only the logs know of earlier attempts, and of what a judge has been paid since.
    ungraded.discarded_usage = None
    rest = (usage_without_result(folder) or Usage()) - (ungraded.total_usage or Usage())
    ungraded.discarded_usage = rest if rest.calls else None
    return ungraded


def _was_routine(finding: Finding) -> bool:
    """Whether a finding that was stored without a severity changed nothing, and cast no doubt on grading."""
    return finding.action in ("kept", "saw") and finding.defence not in ("test_report", "private_folders")


def usage_of_earlier_attempts(folder: Path) -> Usage | None:
    """The total of the model calls that a rollout's earlier attempts paid for, and its last has not used.

    Logs are read, and not results, because an interrupted attempt leaves no result, and a regrade copies one.
    """
    paid = [call for attempt in _attempt_folders(folder) for call in _paid_calls(attempt)]
    used = {call.continued_from for call in _call_usages(folder) if call.continued_from} if paid else set()
    return total_usage(call.usage for call in paid if call.started_at not in used)


def usage_without_result(folder: Path) -> Usage | None:
    """The total of the model calls that a rollout paid for in all its attempts, if it left no result."""
    attempts = [*_attempt_folders(folder), folder]
    return total_usage(call.usage for attempt in attempts for call in _paid_calls(attempt))


class _CallUsage(BaseModel):
    """The part of a line of `llm.jsonl` that says what the call used, and whether it repeats another."""

    usage: Usage | None = None
    started_at: datetime | None = None
    continued_from: datetime | None = None


def _attempt_folders(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"{layout.ATTEMPTS_DIR}/*"))


def _paid_calls(folder: Path) -> Iterator[_CallUsage]:
    return (call for call in _call_usages(folder) if not call.continued_from)


def _call_usages(folder: Path) -> Iterator[_CallUsage]:
    """The usage of each call in a folder's log, which may be large, missing, or cut short by a crash."""
    with suppress(OSError):
        for line in logged_calls(folder):
            with suppress(ValueError):
                yield _CallUsage.model_validate(line)


def refuse_later_format(path: Path, version: int) -> None:
    """Raise if a stored file was written by a later release, in a format that this one does not know."""
    if version > FORMAT_VERSION:
        raise ConfigError(f"{path}: has format {version}. Upgrade pytest-benchflow.")


def write_result(result: RolloutResult, folder: Path, name: str = layout.RESULT) -> None:
    """Write a rollout's `result.json`, wholly or not at all. The caller has taken the secrets out."""
    # pydantic's JSON mode refuses lone surrogates, which an agent's text may hold.
    record = {**result.model_dump(mode="python"), "started_at": result.started_at.isoformat()}
    write_atomically(folder / name, to_json(record, indent=2))
