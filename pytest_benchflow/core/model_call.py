"""The record of one model call: a line of `trajectory/llm.jsonl`."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from pytest_benchflow.core.call_log import logged_calls
from pytest_benchflow.core.layout import FORMAT_VERSION
from pytest_benchflow.core.usage import Usage

#: Anthropic Messages, OpenAI Chat Completions, OpenAI Responses and Gemini.
Dialect = Literal["anthropic", "chat", "responses", "gemini"]
#: Who makes a request: an agent, a judge or a simulated user.
Purpose = Literal["agent", "judge", "user"]
FailureKind = Literal[
    "auth",
    "quota",
    "not-found",
    "rate-limit",
    "unavailable",
    "cut",  # The reply broke off.
    "request",  # The endpoint rejected the request for a reason that has no kind of its own.
    "overflow",  # The conversation is too long for the model.
    "refusal",  # The model, or its provider's filter, declined to answer.
    "cancelled",
]


class Failure(BaseModel):
    """The reason that a call brought no whole reply. `cancelled` is the caller hanging up."""

    kind: FailureKind
    message: str

    # What the endpoint said about trying again. The proxy acts on these, and the log leaves them out.
    #: The seconds that it asked us to wait.
    retry_after_sec: float | None = Field(None, exclude=True)
    #: It said that the same request will fail again, whatever the kind.
    final: bool = Field(False, exclude=True)
    #: It said that it is there but cannot serve yet: it is overloaded, or is loading the model.
    busy: bool = Field(False, exclude=True)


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
    marked_response: dict[str, Any] | None = None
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
    #: The tokens that the server saw and sampled, and each sampled one's log probability, where it gave them.
    prompt_token_ids: list[int] | None = None
    completion_token_ids: list[int] | None = None
    logprobs: list[float] | None = None
    request: dict[str, Any]
    response: dict[str, Any] | None = None

    @property
    def ok(self) -> bool:
        """Whether the model gave a whole reply."""
        return self.error is None and self.response is not None

    def as_line(self) -> dict[str, Any]:
        """The call as its line in the log. Unlike `model_dump`, it does not copy the long conversation."""
        bodies = {"request": self.request, "response": self.response}
        return self.model_dump(exclude=set(bodies)) | bodies


def read_calls(rollout_dir: Path) -> list[ModelCall]:
    """Read a rollout's model calls, in the order in which they ended."""
    return [ModelCall.model_validate(line) for line in logged_calls(rollout_dir, strict=True)]
