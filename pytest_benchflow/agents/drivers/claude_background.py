"""Claude Code's background work, whose end starts another turn, and deciding how long to wait for it.

Alone, `claude -p` waits for every background command until it ends or reaches its own time limit, which is
half an hour by default. So does this, except for servers.
"""

import time
from collections.abc import Collection
from typing import TYPE_CHECKING

from pytest_benchflow.agents.drivers.channel import Json
from pytest_benchflow.agents.leftovers import AgentProcesses, cpu_ticks

if TYPE_CHECKING:
    from pytest_benchflow.sandbox.live import LiveSandbox

#: The type of a background command's task, and of a monitor's.
_COMMAND = "local_bash"
_SUBAGENTS = ("local_agent", "local_workflow")
#: How long `claude -p` waits for other work, such as a wake-up that the model has scheduled.
OTHER_WORK_WAIT_SEC = 600
#: A wake-up comes at the first whole minute after its delay.
_WAKEUP_SLACK_SEC = 75
#: A job may listen on a port too, so commands count as servers only once they have been quiet for so long.
SERVER_QUIET_SEC = 30
#: They are quiet while they use less than this many hundredths of a core.
_QUIET_TICKS_PER_SEC = 3


class BackgroundWork:
    """The commands, monitors, subagents and wake-ups that Claude Code has reported and not yet finished."""

    def __init__(self, sandbox: "LiveSandbox", origin: int, helpers: Collection[int]) -> None:
        self._sandbox = sandbox
        self._origin = origin
        self._helpers = helpers
        #: By id, the message that announced each task.
        self._tasks: dict[str, Json] = {}
        #: Until when, by `time.monotonic()`, to wait for each wake-up or task of an unknown type.
        self._deadlines: dict[str, float] = {}
        #: The ids of the commands that are no longer waited for, such as servers.
        self._given_up: set[str] = set()
        #: Those of them that were given up at a time limit, and were not all serving then.
        self._overdue: set[str] = set()
        #: When the commands began to be quiet, and their processor time then.
        self._quiet_since: tuple[float, int] | None = None

    @property
    def descriptions(self) -> list[str]:
        """What each awaited task is, in the model's words or as its command."""
        return [str(task.get("description")) for id, task in self._tasks.items() if id not in self._given_up]

    def add_task(self, message: Json) -> None:
        """Record a task from the message that announced it, unless it runs in the foreground or for ever."""
        if (
            message["task_id"] in self._tasks
            or message.get("is_backgrounded") is False
            or message.get("ambient")
        ):
            return
        self._tasks[message["task_id"]] = message
        self._quiet_since = None
        if message.get("task_type") not in (_COMMAND, *_SUBAGENTS):
            self._deadlines[message["task_id"]] = time.monotonic() + OTHER_WORK_WAIT_SEC

    def set_tasks(self, tasks: list[Json]) -> None:
        """Take in the whole list of tasks, which also has those that have been moved to the background."""
        for id in self._tasks.keys() - {task["task_id"] for task in tasks}:
            self.remove_task(id)
        for task in tasks:
            self.add_task(task)

    def remove_task(self, id: str) -> None:
        self._tasks.pop(id, None)
        self._deadlines.pop(id, None)
        self._quiet_since = None

    def set_wakeup(self, delay_sec: float | None) -> None:
        """Record the delay of the one wake-up that can be pending, or None if there is none."""
        self._deadlines.pop("wakeup", None)
        if delay_sec and delay_sec <= OTHER_WORK_WAIT_SEC:
            self._deadlines["wakeup"] = time.monotonic() + delay_sec + _WAKEUP_SLACK_SEC

    def forget(self) -> None:
        """Wait no longer for anything that has begun so far."""
        if self._quiet_since is None:
            self._overdue |= self._commands
        self._given_up |= self._commands
        self._deadlines.clear()

    @property
    def has_overdue_commands(self) -> bool:
        return not self._overdue.isdisjoint(self._tasks)

    @property
    def is_awaited(self) -> bool:
        """Whether something is still to be waited for."""
        has_time_left = any(deadline > time.monotonic() for deadline in self._deadlines.values())
        return bool(self._commands) or self.has_subagents or has_time_left

    @property
    def n_commands(self) -> int:
        """How many commands and monitors are running, servers included."""
        return sum(task.get("task_type") == _COMMAND for task in self._tasks.values())

    @property
    def has_subagents(self) -> bool:
        return any(task.get("task_type") in _SUBAGENTS for task in self._tasks.values())

    async def find_servers(self) -> None:
        """Look at the commands' processes, and stop waiting for them if they have long been only serving."""
        if not self._commands:
            return
        found = await AgentProcesses.of(self._sandbox, self._origin, self._helpers)
        pids = found.commands
        if not pids <= found.servers:
            self._quiet_since = None
            return
        now, ticks = time.monotonic(), await cpu_ticks(self._sandbox, pids)
        since, ticks_then = self._quiet_since or (now, ticks)
        if abs(ticks - ticks_then) > _QUIET_TICKS_PER_SEC * SERVER_QUIET_SEC:
            since, ticks_then = now, ticks
        self._quiet_since = (since, ticks_then)
        if now - since >= SERVER_QUIET_SEC:
            self._given_up |= self._commands

    @property
    def _commands(self) -> set[str]:
        """The ids of the commands and monitors that are still waited for."""
        return {id for id, task in self._tasks.items() if task.get("task_type") == _COMMAND} - self._given_up
