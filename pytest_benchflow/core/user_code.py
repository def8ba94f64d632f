"""Calling users' functions, which may be sync or async."""

import asyncio
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from pytest_benchflow.core.errors import BenchError


async def call_user_function(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a user's function and return its result, awaited if need be. `exit()` becomes a `RuntimeError`."""
    try:
        result = function(*arguments)
        return await result if inspect.isawaitable(result) else result
    except SystemExit as error:
        # It would stop the event loop, and with it every other rollout.
        raise RuntimeError(f"it called exit({error.code!r})").with_traceback(error.__traceback__) from None


def stray_cancellation_error(error: BaseException | None) -> BenchError | None:
    """The fault for a `CancelledError` from a user's code while nobody cancelled the rollout, else None."""
    task = asyncio.current_task()
    if not isinstance(error, asyncio.CancelledError) or task is None or task.cancelling():
        return None
    return BenchError(
        "An agent, hook, user or rubric raised CancelledError, though the rollout was not cancelled. "
        "Catch it where that code awaits a task that it cancelled."
    )


@contextmanager
def stray_cancellation_as_error() -> Iterator[None]:
    """Raise a stray `CancelledError` from the block as a `BenchError`, which `except Exception` catches."""
    try:
        yield
    except asyncio.CancelledError as cancelled:
        raise stray_cancellation_error(cancelled) or cancelled from None


def describe_exception(error: BaseException) -> str:
    """Describe an exception from a user's code in one line, with the file and line that raised it."""
    frame = error.__traceback__
    while frame and frame.tb_next:
        frame = frame.tb_next
    place = f" (at {frame.tb_frame.f_code.co_filename}:{frame.tb_lineno})" if frame else ""
    return f"{type(error).__name__}: {error}{place}"
