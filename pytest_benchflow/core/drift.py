"""The record of how a replayed rollout differed from its recording."""

from pydantic import BaseModel


class ReplayDrift(BaseModel):
    """One way in which a replay's requests differed from the recorded ones."""

    subject: str
