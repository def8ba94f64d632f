"""A script's rules, and which of their replies a request gets."""

import re
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.files import Keys, explain_invalid, read_yaml
from pytest_benchflow.models.dialects.transcript import TranscriptPart


class Reply(BaseModel):
    """One turn of the model. A bare string is its `text`."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    text: str | None = None
    #: A command, for whichever shell tool the agent offers.
    shell: str | None = None
    tool: str | None = None
    arguments: dict[str, Any] = {}
    #: An HTTP error, with `text` as its message.
    status: int | None = Field(None, ge=400, le=599)
    code: str | None = None
    retry_after: int | None = Field(None, ge=0)
    refuse: bool = False
    #: Drop the connection before the reply is whole.
    cut: bool = False
    #: Give this reply to the first so many requests that reach it, and leave it out for the rest.
    times: int | None = Field(None, gt=0)
    delay: float = Field(0, ge=0, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _bare_text(cls, value: Any) -> Any:
        return {"text": value} if isinstance(value, str | int | float) else value

    @model_validator(mode="after")
    def _one_action(self) -> Self:
        if sum(action is not None for action in (self.shell, self.tool, self.status)) > 1:
            raise ValueError("gives more than one of shell, tool and status. Make each a reply of its own")
        return self

    @property
    def acts(self) -> bool:
        return self.shell is not None or self.tool is not None


class Rule(BaseModel):
    """Replies, in order, to a prompt that holds `match` and fits `regex`. With neither, to any prompt."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    match: str = ""
    regex: re.Pattern[str] | None = None
    replies: list[Reply] = Field(min_length=1)

    @property
    def specific(self) -> bool:
        return bool(self.match or self.regex)

    def fits(self, prompt: str) -> bool:
        found = " ".join(self.match.split()) in " ".join(prompt.split())
        return found and (self.regex is None or bool(self.regex.search(prompt)))


class Script(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    rules: list[Rule] = []
    #: The text for a prompt that no rule fits, for side calls, and after a rule's last reply.
    default: str = "Done."


ScriptSource = str | Path | Mapping[str, Any] | Sequence[Mapping[str, Any]] | None


def load_script(source: ScriptSource) -> Script:
    """A script from a YAML file, from the same as a mapping, or from a list of rules."""
    where, values = "The script", source or {}
    if isinstance(values, str | Path):
        where, values = str(values), read_yaml(Path(values), is_text=_is_text)
    try:
        return Script.model_validate(values if isinstance(values, Mapping) else {"rules": values})
    except ValidationError as error:
        raise ConfigError(f"{where}: {explain_invalid(error)}") from None


def _is_text(keys: Keys) -> bool:
    return "arguments" not in keys and keys[-1] in ("text", "shell", "match", "regex", "replies", "default")


def find_place(rules: Sequence[Rule], parts: Sequence[TranscriptPart]) -> tuple[Rule, int] | None:
    """The rule for the latest prompt that has one, and how many turns the model has taken since.

    Both come from the request alone, so one server can serve any number of conversations.
    """
    turns = [list(turn) for _, turn in groupby(parts, _by_model)]
    for specific in (True, False):
        for at in reversed(range(len(turns))):
            prompt = "\n".join(part.text for part in turns[at] if part.kind == "user")
            # What an agent adds to a tool's result is a prompt only to a rule that names it.
            if prompt and (specific or all(part.kind != "result" for part in turns[at])):
                for rule in rules:
                    if rule.specific == specific and rule.fits(prompt):
                        return rule, sum(_by_model(turn[0]) for turn in turns[at:])
    return None


def _by_model(part: TranscriptPart) -> bool:
    return part.kind in ("assistant", "call")
