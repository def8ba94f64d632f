"""The account of what went into a rollout, by content."""

from typing import Any

from pydantic import BaseModel


class Identity(BaseModel):
    """What went into a rollout, in two parts. Each maps an input's name to its value, or to a digest."""

    #: What the agent met. If any of it changes, the agent has to run again.
    agent: dict[str, Any] = {}
    #: What graded its work.
    grading: dict[str, Any] = {}
