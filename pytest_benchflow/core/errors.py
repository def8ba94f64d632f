"""The package's errors. Each says which phase of a rollout it ends, and whether trying again can help."""

from typing import ClassVar


class BenchError(Exception):
    """The base of the package's errors: a fault whose cause is known.

    Its message says what to do next, and is shown without a traceback.
    """

    #: The phase of the rollout that it ends.
    phase: str = "rollout"
    #: A short name for the cause, for code to branch on.
    kind: str = "internal"
    #: Whether another attempt can help.
    retryable: bool = False
    #: Whether the agent caused it. If so its work is still graded, and it gets no second attempt.
    graded: ClassVar[bool] = False

    def __init__(self, message: str, *, kind: str | None = None, retryable: bool | None = None) -> None:
        super().__init__(message)
        if kind is not None:
            self.kind = kind
        if retryable is not None:
            self.retryable = retryable


class ConfigError(BenchError):
    """An error in an option, a run file, a credential or another input of the user's."""

    phase = "preflight"
    kind = "config"


class TaskError(BenchError):
    """An error in a task's files."""

    phase = "load"
    kind = "task"


class UnsupportedError(BenchError):
    """An error raised when a task or option asks for what this backend, agent or machine cannot do."""

    phase = "preflight"
    kind = "unsupported"


class BuildError(BenchError):
    """An error raised when an image cannot be built or pulled."""

    phase = "build"
    kind = "build"


class SandboxError(BenchError):
    """An error raised when a sandbox does not start, or is lost."""

    phase = "sandbox"
    kind = "sandbox"
    retryable = True


class SetupError(BenchError):
    """An error raised when a health check, setup command or hook fails before the agent starts."""

    phase = "setup"
    kind = "setup"


class AgentInstallError(BenchError):
    """An error raised when the agent cannot be installed or launched."""

    phase = "agent-setup"
    kind = "agent-install"


class ProviderError(BenchError):
    """An error raised when the model's endpoint refuses the key, stays rate-limited or does not answer."""

    phase = "agent"
    kind = "provider"
    retryable = True


class JobCapError(BenchError):
    """An error raised when the job's cost or token cap is reached before this rollout finishes."""

    phase = "agent"
    kind = "job-cap"


class AgentError(BenchError):
    """An error raised when the agent crashes, refuses, overflows its context or hits its own cap.

    `kind` says which. The agent's work is still graded.
    """

    phase = "agent"
    kind = "agent-crash"
    graded = True


class AgentTimeoutError(AgentError):
    """An error raised when the agent passes its wall-clock or idle limit."""

    kind = "agent-timeout"


class VerifierError(BenchError):
    """An error raised when the agent has run, but grading gives no usable reward."""

    phase = "verifier"
    kind = "no-reward"


class NotApplicableError(BenchError):
    """An error raised when a control has nothing to try on a task. A job then skips it."""

    kind = "not-applicable"
