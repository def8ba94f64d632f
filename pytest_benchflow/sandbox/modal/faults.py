"""What Modal's errors mean."""

from collections.abc import Iterator
from contextlib import contextmanager

from grpclib.exceptions import GRPCError, StreamTerminatedError
from modal import exception

from pytest_benchflow.core.errors import BenchError, ConfigError, SandboxError

_TRANSIENT = (
    exception.ServiceError,
    exception.InternalError,
    exception.ResourceExhaustedError,
    exception.ConnectionError,
    StreamTerminatedError,
)
_PERMANENT = (
    exception.ImageBuildError,
    exception.InvalidError,
    exception.PermissionDeniedError,
    exception.VersionError,
)


def pause_if_transient(error: Exception) -> float | None:
    """The least pause before a retry, if the error may be transient. Else None.

    Such an error has already outlasted the SDK's own few tries.
    """
    return 0 if isinstance(error, _TRANSIENT) else None


@contextmanager
def translate_errors(doing: str, error_type: type[BenchError] = SandboxError) -> Iterator[None]:
    """Turn the SDK's errors in the block into ours. `doing` completes "Modal could not ..."."""
    try:
        yield
    except exception.AuthError as error:
        raise ConfigError(
            f"Modal refused the token ({error}). Check MODAL_TOKEN_ID and MODAL_TOKEN_SECRET."
        ) from None
    except (exception.Error, GRPCError, StreamTerminatedError, OSError) as error:
        permanent = isinstance(error, _PERMANENT) and not isinstance(error, exception.ConflictError)
        cause = str(error).rstrip(".") or type(error).__name__
        remedy = "Correct what it names" if permanent else "Try again"
        raise error_type(f"Modal could not {doing}: {cause}. {remedy}.", retryable=not permanent) from None
