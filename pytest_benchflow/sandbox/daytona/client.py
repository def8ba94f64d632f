"""The connection to Daytona, and what its errors mean."""

import asyncio
import math
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial

from daytona import AsyncDaytona, AsyncDaytonaV2Client, DaytonaConfig, v2

from pytest_benchflow.core.errors import BenchError, ConfigError, SandboxError
from pytest_benchflow.sandbox.cloud.retry import call_with_retries
from pytest_benchflow.sandbox.cloud.settings import service_env

#: Each sandbox holds a connection for its output, and a call that finds none free times out.
MAX_CONNECTIONS = 4096
_URL_VARIABLE = "DAYTONA_V2_API_URL"


def pause_if_refused(error: Exception) -> float | None:
    """The least pause before a retry, if the error says that nothing was done and may be later. Else None."""
    if isinstance(error, v2.RateLimitError | v2.SandboxWakingError):
        if isinstance(error, v2.LimitExceededError):
            return None
        return error.retry_after_seconds or 0
    return None


def pause_if_transient(error: Exception) -> float | None:
    """The least pause before a retry, if the error may be transient. Else None.

    Use it only for a call that is safe to repeat.
    """
    if isinstance(error, v2.ConnectionError | v2.ClientTimeoutError | v2.RequestTimeoutError):
        return 0
    if isinstance(error, v2.DaytonaError) and error.status_code in (502, 503, 504):
        return error.retry_after_seconds or 0
    return pause_if_refused(error)


@contextmanager
def translate_errors(doing: str, error_type: type[BenchError] = SandboxError) -> Iterator[None]:
    """Turn the SDK's errors in the block into ours. `doing` completes "Daytona could not ..."."""
    try:
        yield
    except v2.AuthenticationError as error:
        raise ConfigError(f"Daytona refused the key ({error}). Check DAYTONA_API_KEY.") from None
    except v2.LimitExceededError as error:
        raise error_type(
            f"Daytona could not {doing}: the account is at a limit ({error}). Run fewer rollouts at once, "
            "or run `pytest-benchflow clean --sandbox daytona`.",
            kind="quota",
        ) from None
    except v2.DaytonaError as error:
        permanent = error.status_code in (400, 402, 403, 413, 422)
        remedy = "Check the task's settings against the account's" if permanent else "Try again"
        message = f"Daytona could not {doing}: {str(error).rstrip('.')}. {remedy}."
        raise error_type(message, retryable=not permanent) from None


async def wait_for_image(client: AsyncDaytonaV2Client, image: v2.Image) -> v2.Image:
    """The image once it is ready or has failed, however long that takes."""
    while image.status not in ("ready", "failed", "error"):
        poll = partial(client.images.get, image.id, wait="ready", timeout=60)
        image = await call_with_retries(poll, pause_if_transient, math.inf)
    return image


@dataclass
class _SharedClient:
    root: AsyncDaytona
    users: int = 0


class DaytonaClients:
    """The SDK's clients for one account.

    A client belongs to one event loop. Each loop has one, for as long as anything there uses it.
    """

    def __init__(self) -> None:
        self._key = ""
        self._shared: dict[asyncio.AbstractEventLoop, _SharedClient] = {}

    def read_credentials(self) -> str:
        """Read the API key, and return a text that identifies the account."""
        self._key = service_env(_URL_VARIABLE).get("DAYTONA_API_KEY", "")
        if not self._key:
            raise ConfigError("DAYTONA_API_KEY is not set. Export it, or put it in .env.")
        return f"{os.environ.get(_URL_VARIABLE)} {self._key}"

    @asynccontextmanager
    async def open(self) -> AsyncIterator[AsyncDaytonaV2Client]:
        """The running loop's client, which is closed when its last user leaves."""
        loop = asyncio.get_running_loop()
        if loop not in self._shared:
            config = DaytonaConfig(
                api_key=self._key,
                connection_pool_maxsize=MAX_CONNECTIONS,
                events=v2.SandboxEventsConfig(enabled=False),
            )
            self._shared[loop] = _SharedClient(AsyncDaytona(config))
        shared = self._shared[loop]
        shared.users += 1
        try:
            yield shared.root.v2
        finally:
            shared.users -= 1
            if not shared.users:
                del self._shared[loop]
                await shared.root.close()
