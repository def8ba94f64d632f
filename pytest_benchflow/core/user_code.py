"""Calling users' functions, which may be sync or async."""

import inspect
from collections.abc import Callable
from typing import Any


async def call_user_function(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a user's function and return its result, awaited if need be. `exit()` becomes a `RuntimeError`."""
    try:
        result = function(*arguments)
        return await result if inspect.isawaitable(result) else result
    except SystemExit as error:
        # It would stop the event loop, and with it every other rollout.
        raise RuntimeError(f"it called exit({error.code!r})").with_traceback(error.__traceback__) from None


def describe_exception(error: BaseException) -> str:
    """Describe an exception from a user's code in one line, with the file and line that raised it."""
    frame = error.__traceback__
    while frame and frame.tb_next:
        frame = frame.tb_next
    place = f" (at {frame.tb_frame.f_code.co_filename}:{frame.tb_lineno})" if frame else ""
    return f"{type(error).__name__}: {error}{place}"
