"""The named things that real endpoints do on bad days, and when a scripted server does each."""

import difflib
import math
import time
import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

#: What a behaviour does to a reply. A `ReplySender` does all but the last, which is the server's.
Action = Literal[
    "error",
    "error-before-content",
    "error-after-content",
    "answer-late",
    "pause",
    "silence",
    "stall",
    "cut",
    "end-early",
    "abort",
    "omit-content-type",
    "refuse",
    "refuse-connections",
]
#: The wait that a rate limit asks for when it has no end in time and no `retry_after`.
_DEFAULT_WAIT_SEC = 5


@dataclass(frozen=True)
class BehaviourDefinition:
    """One table of behaviours.toml."""

    description: str
    action: Action
    error: str
    times: int | None = None
    seconds: float | None = None
    retry_after: float | None = None
    delay: float = 0

    @property
    def length(self) -> str:
        """How long the behaviour lasts by default, in words."""
        if self.times:
            return "1 request" if self.times == 1 else f"{self.times} requests"
        return f"{self.seconds:g} s" if self.seconds else "for ever"


@cache
def behaviour_definitions() -> dict[str, BehaviourDefinition]:
    """Every behaviour, by name."""
    tables = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    return {name: BehaviourDefinition(**{"error": name} | table) for name, table in tables.items()}


class Behaviour(BaseModel):
    """A behaviour that a user chose, with its timing. As text it is `NAME` or `NAME:KEY=VALUE,KEY=VALUE`."""

    model_config = ConfigDict(extra="forbid")

    name: str
    #: How many replies the server gives first. By default 1, or 0 for a behaviour that is part of a reply.
    after: int | None = Field(None, ge=0)
    #: How many requests meet it.
    times: int | None = Field(None, gt=0)
    #: How long it lasts, from the first request that meets it. It may be `inf`.
    seconds: float | None = Field(None, gt=0)
    #: The wait that a rate limit asks for. By default, what is left of `seconds`.
    retry_after: float | None = Field(None, ge=0, le=10**9)
    #: Seconds for which each request that meets it is held: before any byte, or in a `pause`.
    delay: float | None = Field(None, ge=0, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        name, _, settings = value.partition(":")
        fields = {}
        for setting in filter(str.strip, settings.split(",")):
            key, equals, text = setting.partition("=")
            if not equals:
                raise ValueError(f"{setting!r} has no value. Write it like overloaded:after=2,seconds=30")
            fields[key.strip().replace("-", "_")] = text.strip()
        return fields | {"name": name.strip()}

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        if self.name not in behaviour_definitions():
            nearest = difflib.get_close_matches(self.name, behaviour_definitions(), n=1)
            raise ValueError(
                f"there is no behaviour {self.name!r:.80}. "
                + "".join(f"Did you mean {name}? " for name in nearest)
                + "See `pytest-benchflow scripted-server --list-behaviours`"
            )
        if self.times and self.definition.action == "refuse-connections":
            raise ValueError(f"{self.name} cannot count the connections that it refuses. Give it seconds")
        return self

    @property
    def definition(self) -> BehaviourDefinition:
        """What the behaviour does, and its default timing."""
        return behaviour_definitions()[self.name]


class BehaviourTimer:
    """The progress of one behaviour in one server, which says whether a request meets it."""

    def __init__(self, behaviour: Behaviour, default_after: int) -> None:
        self.name = behaviour.name
        self.definition = behaviour.definition
        self.delay = self.definition.delay if behaviour.delay is None else behaviour.delay
        self._after = default_after if behaviour.after is None else behaviour.after
        length = behaviour if behaviour.times or behaviour.seconds else self.definition
        self._times_left = length.times or math.inf
        self._seconds = length.seconds or math.inf
        self._retry_after = behaviour.retry_after
        self._end: float | None = None

    def take_request(self, replies_given: int) -> bool:
        """Whether a request that has just come meets the behaviour. If it does, it is counted."""
        if replies_given < self._after:
            return False
        if self._end is None:
            self._end = time.monotonic() + self._seconds
        elif not self._times_left or not self.seconds_left:
            return False
        self._times_left -= 1
        return True

    @property
    def seconds_left(self) -> float:
        """The time until the behaviour ends, which may be infinite."""
        return self._seconds if self._end is None else max(0, self._end - time.monotonic())

    @property
    def wait(self) -> float:
        """The seconds for which a rate limit asks its caller to wait."""
        if self._retry_after is not None:
            return self._retry_after
        if self.seconds_left < 10**9:
            return self.seconds_left
        return self.definition.retry_after or _DEFAULT_WAIT_SEC
