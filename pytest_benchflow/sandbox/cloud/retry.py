"""Repeating a call to a service that may answer later."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

T = TypeVar("T")
#: For how long a call is repeated, unless its caller says otherwise.
PATIENCE_SEC = 90
#: The same for the first call to a service, so that a user who cannot reach it hears of that soon.
SIGN_IN_PATIENCE_SEC = 15
_FIRST_BACKOFF_SEC = 0.25
_MAX_BACKOFF_SEC = 10


async def call_with_retries(
    call: Callable[[], Awaitable[T]],
    pause_after: Callable[[Exception], float | None],
    patience_sec: float = PATIENCE_SEC,
) -> T:
    """Await `call`, and repeat it after errors, with growing pauses, for up to `patience_sec`.

    `pause_after` gives the least wait that an error asks for, or None if the call must not be repeated.
    """
    deadline = time.monotonic() + patience_sec
    backoff = _FIRST_BACKOFF_SEC
    while True:
        try:
            return await call()
        except Exception as error:
            least_pause = pause_after(error)
            if least_pause is None:
                raise
            # Hundreds of rollouts are refused at the same moment, and must not return together.
            pause = least_pause + backoff * random.uniform(0.5, 1)
            if time.monotonic() + pause > deadline:
                raise
        await asyncio.sleep(pause)
        backoff = min(backoff * 2, _MAX_BACKOFF_SEC)
