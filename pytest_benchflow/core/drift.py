"""The record of how a replayed rollout differed from its recording."""

from typing import Literal

from pydantic import BaseModel

#: What a difference is in. `output` is what the sandbox answered, `notification` the news that a background
#: command has ended, and `dialogue` the model's own earlier turns or their order.
DriftKind = Literal["prompt", "skills", "tools", "output", "notification", "dialogue", "model"]


class ReplayDrift(BaseModel):
    """One way in which a replay's requests differed from the recorded ones."""

    subject: str
