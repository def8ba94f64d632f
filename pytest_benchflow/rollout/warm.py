"""`WarmRuntimes`, which starts a trainer's next sandboxes while it is busy with the present ones."""

import asyncio
from collections import deque
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any, Self

from pytest_benchflow.core.config import RolloutConfig
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.rollout.runtime import TaskRuntime


class WarmRuntimes:
    """An iterator of started `TaskRuntime`s, one for each of `tasks`, which keeps the next `ahead` started.

    Use it as an `async with` block, whose end closes those that were not taken. The caller verifies or closes
    each one that it takes. A fault in a start is raised where that runtime is taken, and the next one can
    still be taken. `tasks` may be endless. Its items and `settings` are what `TaskRuntime` takes.
    Where an item is a config, what it sets comes before `settings`.
    """

    def __init__(self, tasks: Iterable[RolloutConfig | str | Path], *, ahead: int, **settings: Any) -> None:
        if isinstance(tasks, RolloutConfig | str | Path):
            raise ConfigError("WarmRuntimes takes a list of tasks, with one item for each episode.")
        if not isinstance(ahead, int) or ahead < 1:
            raise ConfigError(f"WarmRuntimes: ahead={ahead!r} is no number of sandboxes. Give 1 or more.")
        self._tasks = iter(tasks)
        self._ahead = ahead
        self._settings = settings
        self._starts: deque[asyncio.Task[TaskRuntime]] = deque()
        self._is_open = False

    async def __aenter__(self) -> Self:
        self._is_open = True
        try:
            self._start_up_to(self._ahead)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._is_open = False
        starts, self._starts = self._starts, deque()
        await asyncio.shield(asyncio.gather(*map(_discard, starts)))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> TaskRuntime:
        if not self._is_open:
            raise ConfigError("These WarmRuntimes are not open. Take them inside their `async with` block.")
        self._start_up_to(self._ahead + 1)
        if not self._starts:
            raise StopAsyncIteration
        start = self._starts.popleft()
        try:
            return await asyncio.shield(start)
        except asyncio.CancelledError:
            await _discard(start)
            raise

    def _start_up_to(self, count: int) -> None:
        for task in islice(self._tasks, count - len(self._starts)):
            own = task.model_fields_set if isinstance(task, RolloutConfig) else ()
            settings = {name: value for name, value in self._settings.items() if name not in own}
            self._starts.append(asyncio.create_task(TaskRuntime.create(task, **settings)))


async def _discard(start: asyncio.Task[TaskRuntime]) -> None:
    """Remove the sandbox of a start, whether that is under way or over. A start that fails leaves none."""
    start.cancel()
    await asyncio.wait([start])
    if not start.cancelled() and start.exception() is None:
        await start.result().close()
