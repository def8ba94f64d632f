"""The record of one model call: a line of `trajectory/llm.jsonl`."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, Field

from pytest_benchflow.core.call_log import logged_calls
from pytest_benchflow.core.result import FORMAT_VERSION, Usage
from pytest_benchflow.models.dialects.failures import Failure
from pytest_benchflow.models.dialects.wire import Dialect, Json, ModelRequest, Purpose


class ModelCall(BaseModel):
    """One model call: the request as the endpoint got it, and the reply, joined if it was streamed."""

    schema_version: int = FORMAT_VERSION
    role: str = "agent"
    purpose: Purpose = "agent"
    provider: str = "custom"
    #: The name that was sent to the endpoint.
    model: str
    #: The name that the caller asked for, where the proxy sent another.
    requested_model: str | None = None
    #: The form of `request` and `response`.
    dialect: Dialect
    #: What the caller spoke, where the proxy translated.
    translated_from: Dialect | None = None
    #: It was outside the main conversation, as a call for a title is, as far as was known when it ended.
    side: bool = False
    replayed: bool = False
    #: For a call that was answered from an earlier log, the `started_at` of the call that was paid for.
    continued_from: datetime | None = None
    #: That call was paid for by another rollout, and not by an earlier attempt at this one.
    paid_elsewhere: bool = False
    #: How long the model took to answer, without waits and failed attempts. None in earlier releases' logs.
    model_sec: float | None = None
    #: Where `response` held a secret: it with a slow hash in the secret's place, as a recording has it.
    marked_response: Json | None = None
    #: The names of the repairs that the proxy made to the request's messages or tools for this endpoint.
    edits: list[str] = []
    streamed: bool = False
    started_at: datetime = Field(default_factory=lambda: datetime.now(UTC))
    first_byte_sec: float | None = None
    duration_sec: float = 0.0
    #: How many times the proxy sent it.
    attempts: int = 1
    #: None when the endpoint never answered.
    status: int | None = None
    error: Failure | None = None
    #: None when the endpoint reported none.
    usage: Usage | None = None
    #: The parts of `usage`, one for each attempt that was billed. Each is priced alone, as rates have tiers.
    usage_by_attempt: list[Usage] = Field([], exclude=True)
    prompt_token_ids: list[int] | None = None
    completion_token_ids: list[int] | None = None
    logprobs: list[float] | None = None
    request: Json
    response: Json | None = None

    @property
    def ok(self) -> bool:
        """Whether the model gave a whole reply."""
        return self.error is None and self.response is not None

    def as_line(self) -> Json:
        """The call as its line in the log. Unlike `model_dump`, it does not copy the long conversation."""
        bodies = {"request": self.request, "response": self.response}
        return self.model_dump(exclude=set(bodies)) | bodies


class CallAsChat(NamedTuple):
    """A call in the form of OpenAI's Chat Completions. Tool arguments are JSON strings."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]
    #: The assistant's message, or None for a failed call.
    reply: dict[str, Any] | None


def as_chat(call: ModelCall) -> CallAsChat:
    """A call of any dialect in the form of Chat Completions."""
    request = call.request
    response = call.response if call.ok else None
    if call.dialect != "chat":
        from pytest_benchflow.models.dialects.translate import Translation

        original = ModelRequest(call.dialect, "generate", call.model, stream=False, body=request)
        translation = Translation(original, "chat")
        request = translation.request_body()
        if response:
            response = translation.reply_as_chat(response)
    choices = (response or {}).get("choices") or [{}]
    return CallAsChat(request.get("messages") or [], request.get("tools") or [], choices[0].get("message"))


def read_calls(rollout_dir: Path) -> list[ModelCall]:
    """Read a rollout's model calls, in the order in which they ended."""
    return [ModelCall.model_validate(line) for line in logged_calls(rollout_dir, strict=True)]
