"""The controls that grade a changed copy of the oracle's work: mutants, and changes that should do no harm.

They only name the change. `rollout/mutants/` makes it and grades it.
"""

import re
from typing import Literal, Protocol

from pytest_benchflow.agents.controls import Oracle
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.tasks.mutant_marks import HARMLESS_CHANGES, MUTANT_ID

#: No more than this are made of one step's work.
MAX_MUTANTS = 1000
_MUTANT = re.compile(rf"[1-9][0-9]{{0,3}}|{MUTANT_ID}")


class Mutation(Oracle):
    """The base of both kinds. Like the oracle, each needs the task's solution."""

    expected: Literal["passed", "failed"] = "passed"


class Mutant(Mutation):
    """The oracle's work with one piece of damage, which a sound verifier fails.

    `which` is its place in the seeded order, counted from 1, or its id.
    """

    expected = "failed"

    def __init__(self, which: str) -> None:
        if not _MUTANT.fullmatch(which):
            raise ConfigError(
                f"There is no mutant {which!r}. Give its number, as in mutant:7, "
                "or its id, as in mutant:number-3fa9c1."
            )
        self.which = which
        self.number = int(which) if which.isdecimal() else None
        self.name = f"mutant-{which:0>2}"


class HarmlessChange(Mutation):
    """The oracle's work with a change that no instruction forbids, which a sound verifier passes."""

    def __init__(self, kind: str) -> None:
        if kind not in HARMLESS_CHANGES:
            raise ConfigError(
                f"There is no harmless change {kind!r}. Choose from: {', '.join(HARMLESS_CHANGES)}."
            )
        self.kind = kind
        self.name = f"harmless-{kind}"


class _NamesAgent(Protocol):
    @property
    def agent(self) -> str: ...

    @property
    def control(self) -> bool: ...


def is_mutation(rollout: _NamesAgent) -> bool:
    """Whether a case, a result or an arm is that of a mutant or a harmless change."""
    return rollout.control and rollout.agent.startswith(("mutant-", "harmless-"))
