"""What playing a step and grading it return.

Each holds its error as a value, beside what was found before it. So an exit code reaches `result.json` also
when the rollout gets no reward: the caller records the result first, and only then raises its error.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from pytest_benchflow.core.errors import AgentError, BenchError
from pytest_benchflow.core.result import Check, Experiment, Fault, Isolation

if TYPE_CHECKING:
    from pytest_benchflow.rewards.hardening.suspects import Suspect
    from pytest_benchflow.rewards.verifier.evidence import Evidence
    from pytest_benchflow.rewards.workspace.file_copies import FileCopies


@dataclass(frozen=True)
class TurnsResult:
    """How the agents' turns of one step ended."""

    #: How many prompts the rollout has sent so far, in all steps.
    n_prompts: int
    #: The exit code of the agent that was last prompted, if its program ended by itself.
    exit_code: int | None
    #: The agent's own failure, such as a crash or a timeout. Its work is still graded.
    agent_error: AgentError | None = None
    #: A fault that was not the agent's, and that ends the attempt.
    error: Exception | None = None

    def raise_error(self) -> None:
        """Raise the fault that ends the attempt, if there is one."""
        if self.error:
            raise self.error


@dataclass(frozen=True)
class GradeResult:
    """What one grading found: the rewards, or the error for which there are none."""

    #: The named rewards, always with the key `reward`. None where there is an `error`.
    rewards: dict[str, float] | None = None
    error: Exception | None = None
    #: The verifier's exit code, if it ran to its end.
    exit_code: int | None = None
    #: The verifier's tests, if it wrote a report of them.
    checks: list[Check] | None = None
    #: What the verifier's run shows besides its reward, if it ran to its end.
    evidence: "Evidence | None" = None
    #: The agent's changes that may have rigged the verifier.
    suspects: tuple["Suspect", ...] = ()
    #: Their files and helpers as they were before the verifier ran. None where they could not be copied.
    suspect_files: "FileCopies | None" = None
    #: How far the verifier was out of the agent's reach. Known only at the end of a step.
    isolation: Isolation | None = None
    #: The gradings that were added to settle a doubt about this one.
    experiments: tuple[Experiment, ...] = ()
    suspicious: bool = False
    #: Why the whole rollout counts as 0, where experiments showed a cheat or work that breaks grading.
    forfeit: Fault | None = None
    #: What was done with the cache of verifiers' downloads. None where that is off.
    verifier_cache: str | None = None

    @property
    def reward(self) -> float | None:
        """The reward that decides the outcome, or None where there is an `error`."""
        return self.rewards["reward"] if self.rewards else None

    @property
    def error_kind(self) -> str | None:
        """The `kind` of the error, if there is one and it is one of ours."""
        return self.error.kind if isinstance(self.error, BenchError) else None

    def with_error(self, error: Exception) -> Self:
        """The same exit code and checks, with `error` in place of any reward."""
        return replace(self, rewards=None, error=error)

    def raise_error(self) -> None:
        """Raise the error, if there is one."""
        if self.error:
            raise self.error

    def rewards_or_raise(self) -> dict[str, float]:
        """Return the named rewards, or raise the error for which there are none."""
        self.raise_error()
        assert self.rewards is not None
        return self.rewards
