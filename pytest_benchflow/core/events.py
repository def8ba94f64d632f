"""The events of a conversation, in one shape for every agent."""

import time
from typing import Any, Literal

from pydantic import BaseModel, Field


class Event(BaseModel):
    """One thing that happened in a conversation, stored as a line of `trajectory/events.jsonl`.

    A `tool_result` names its `tool_call` by `call_id`.
    """

    type: Literal["prompt", "message", "thought", "tool_call", "tool_result", "notice"]
    time: float = Field(default_factory=time.time)
    role: str = "agent"
    text: str = ""
    call_id: str | None = None
    name: str | None = None
    arguments: dict[str, Any] | None = None
    is_error: bool | None = None
