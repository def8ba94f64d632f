"""The record of how a replayed rollout differed from its recording."""

from collections.abc import Collection, Iterable
from typing import Literal

from pydantic import BaseModel

from pytest_benchflow.core.consent import REPLAY_DRIFT

#: What a difference is in. `output` is what the sandbox answered, `notification` the news that a background
#: command has ended, and `dialogue` the model's own earlier turns or their order.
DriftKind = Literal["prompt", "skills", "tools", "output", "notification", "dialogue", "model"]
#: The kinds that change what the model is asked, so that its recorded replies no longer say what it would do.
INPUT_KINDS: tuple[DriftKind, ...] = ("prompt", "skills", "tools")
DRIFT_REMEDY = (
    "A replay cannot tell what the model would do now. Record again with --bench-record, or pass "
    f"--bench-allow={REPLAY_DRIFT}."
)


class ReplayDrift(BaseModel):
    """One way in which a replay's requests differed from the recorded ones."""

    kind: DriftKind
    #: What differed, such as `the system prompt`.
    subject: str
    #: A clause that quotes both texts where they first differ.
    detail: str = ""
    #: The line of the recording at which it was first seen.
    line: int = 0
    #: The run had `--bench-allow=replay-drift`.
    allowed: bool = False


def changed_inputs(drift: Iterable[ReplayDrift]) -> list[DriftKind]:
    """Which of the prompt, the skills and the tools were not the recorded ones."""
    kinds = {each.kind for each in drift}
    return [kind for kind in INPUT_KINDS if kind in kinds]


def drift_verdict(drift: Iterable[ReplayDrift], allow: Collection[str] = ()) -> str | None:
    """Why a replayed rollout fails whatever its reward, or None if it does not.

    `allow` holds consents that are given now, besides those of the run that made the rollout.
    """
    subjects = [each.subject for each in drift if each.kind in INPUT_KINDS and not each.allowed]
    if not subjects or REPLAY_DRIFT in allow:
        return None
    return f"replay drift: the recording was made before a change to {' and '.join(subjects)}"
