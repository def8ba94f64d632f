"""The records that a rollout stores beside its result: settings, prompts, rounds, messages and rewards."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ValidationError

from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.files import explain_invalid, read_text
from pytest_benchflow.core.identity import Identity
from pytest_benchflow.core.result import FORMAT_VERSION, Finite, refuse_later_format

_Record = TypeVar("_Record", bound=BaseModel)


class StoredConfig(BaseModel):
    """A rollout's settings, as stored in `config.json`.

    It is the `RolloutConfig` without secrets, Python objects and the place of the rollout's own folder.
    """

    schema_version: int = FORMAT_VERSION
    config: dict[str, Any]
    #: What goes into the rollout. It is there before a model is first called, so a cut-off rollout has it.
    identity: Identity | None = None


class Prompt(BaseModel):
    """One prompt that was sent to a role."""

    text: str
    role: str
    scene: str
    step: str | None = None
    #: The user's round, where a user wrote it.
    round: int | None = None


class Prompts(BaseModel):
    """Every prompt of a rollout, as stored in `prompts.json`. Each is written before it is sent."""

    schema_version: int = FORMAT_VERSION
    prompts: list[Prompt] = []


class UserRound(BaseModel):
    """One round between a user and an agent, stored as a line of `user_rounds.jsonl`."""

    round: int
    prompt: str
    role: str
    scene: str
    reply: str = ""
    n_tool_calls: int = 0
    rewards: dict[str, Finite] | None = None
    verifier_output: str | None = None
    verifier_error: str | None = None
    #: How the agent's turn ended badly, such as by a timeout.
    error: str | None = None


class Message(BaseModel):
    """A file that a role left in the outbox and what became of it, stored as a line of `messages.jsonl`."""

    status: Literal["delivered", "undelivered", "malformed"]
    file: str
    sender: str
    to: str | None = None
    content: str = ""
    problem: str | None = None


@dataclass(frozen=True)
class RewardEvent:
    """A reward given during or at the end of a rollout, stored as a line of `rewards.jsonl`.

    `type` is `terminal` for the rollout's reward, and else `dense`.
    """

    type: str
    reward: float
    source: str
    step: int | None = None
    #: A judge's reason for the reward, if it gave one.
    reasoning: str | None = None
    ts: str = field(default_factory=lambda: datetime.now(UTC).isoformat())


def read_record(file: Path, model: type[_Record]) -> _Record:
    """Read a JSON file of a rollout's folder. Refuses a damaged one, and one of a later format."""
    try:
        record = model.model_validate_json(read_text(file))
    except ValidationError as error:
        raise damaged_record(file, explain_invalid(error)) from None
    refuse_later_format(file, getattr(record, "schema_version", FORMAT_VERSION))
    return record


def damaged_record(file: Path, problems: str) -> ConfigError:
    """The error for a file of a rollout's folder that does not hold what it should."""
    return ConfigError(f"{file}: is damaged, or not ours. {problems}")
