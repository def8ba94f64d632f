"""The request to answer a rollout's model calls from the log of an earlier one."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_benchflow.core.result import BranchPoint, Fault


@dataclass(frozen=True)
class EarlierCalls:
    """A rollout, finished or cut off, whose logged model calls answer those of a new one."""

    #: That rollout's folder, in any job. It may be the new rollout's own.
    folder: Path
    #: Whether the calls that the log cannot answer go to the model. If not, the new rollout only rebuilds the
    #: state that the agent left: it needs no key, and is `errored` where it cannot follow the log.
    live: bool = True
    #: For a branch, where the log is left. The prompt and the model may then be others.
    branch: BranchPoint | None = None


@dataclass(frozen=True)
class EarlierLogs:
    """The logs that answer one attempt's model calls, and how they do."""

    #: The folders of the rollout's own earlier attempts, and then another rollout's, each the newest first.
    own: Sequence[Path] = ()
    others: Sequence[Path] = ()
    #: That other rollout, as `JOB/ROLLOUT`.
    other_rollout: str | None = None
    live: bool = True
    branch_turn: int | None = None
    #: How the logged agent ended badly, if it is known to have.
    agent_fault: Fault | None = None
