"""The request to answer a rollout's model calls from the log of an earlier one."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class EarlierCalls:
    """A rollout, finished or cut off, whose logged model calls answer those of a new one."""

    #: That rollout's folder, in any job. It may be the new rollout's own.
    folder: Path
    #: Whether the calls that the log cannot answer go to the model. If not, the new rollout only rebuilds the
    #: state that the agent left: it needs no key, and is `errored` where it cannot follow the log.
    live: bool = True
    #: For a branch, the first turn that goes to the model. Its prompt and its model may then be others.
    branch_turn: int | None = None
