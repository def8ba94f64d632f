"""Tasks as an environment of OpenEnv's, behind OpenEnv's own server. Importing this needs that extra."""

import asyncio
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from openenv.core.env_server.types import EnvironmentMetadata
from pydantic import Field

from pytest_benchflow import __version__
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.tasks.model import Task
from pytest_benchflow.trainers.episodes import EpisodeRunner
from pytest_benchflow.trainers.sessions import TrainerSession, tasks_by_name

#: The environment's name, and that of its one split, in the paths and requests of OpenEnv's task API.
_NAME, _SPLIT = "benchflow", "train"
#: How long a stopped server waits for commands that still run.
_GRACE_SEC = 1


class ShellAction(Action):  # type: ignore[misc]
    """A command to run, a request to grade the work, or both in that order."""

    command: str | None = Field(None, description="Runs in a shell that lasts for the episode.")
    submit: bool = Field(False, description="Grade the work. This ends the episode, unless a step follows.")


class ShellObservation(Observation):  # type: ignore[misc]
    """What a reset or an action led to. An episode that is done has a reward or else a fault."""

    task: str = Field(description="The task's name.")
    instruction: str | None = Field(description="What to do, at the start of the task and of each step.")
    output: str = Field(description="What the command printed, and how it failed.")
    exit_code: int | None = Field(description="The command's exit code.")
    fault: str | None = Field(description="Why there is no reward. Leave such an episode out of training.")
    rollout: str = Field(description="The name of the episode's folder in the server's job.")


class OpenEnvTasks(Environment):  # type: ignore[misc]
    """The environment of one session. OpenEnv calls each session's methods on a thread of its own."""

    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self, runner: EpisodeRunner, tasks: dict[str, Task]) -> None:
        super().__init__()
        self._tasks = tasks
        self._session = TrainerSession(runner, tasks)
        self._state = State()

    def reset(
        self,
        seed: int | None = None,
        episode_id: str | None = None,
        task: str | None = None,
        policy_step: int | str | None = None,
        **unknown: object,
    ) -> ShellObservation:
        if unknown:
            raise ConfigError(
                f"reset() takes no {next(iter(unknown))!r:.80}. Give task, seed, policy_step or episode_id."
            )
        state = State(episode_id=episode_id or str(uuid.uuid4()))
        observation = ShellObservation(**self._session.reset(task, seed, policy_step))
        self._state = state
        return observation

    def step(self, action: ShellAction) -> ShellObservation:
        observation = ShellObservation(**self._session.step(action.command, action.submit))
        self._state.step_count += 1
        return observation

    @property
    def state(self) -> State:
        return self._state

    def close(self) -> None:
        self._session.close()

    def get_metadata(self) -> EnvironmentMetadata:
        description = "Tasks that are solved in a sandbox's shell, and graded by their own verifiers."
        return EnvironmentMetadata(name=_NAME, description=description, version=__version__)

    # OpenEnv's task API.

    def list_splits(self) -> list[str]:
        return [_SPLIT]

    def list_tasks(self, split: str) -> list[dict[str, str]]:
        """Each task as the arguments of the `reset` that begins it."""
        return [{"task": name} for name in self._tasks] if split == _SPLIT else []

    def num_tasks(self, split: str) -> int:
        return len(self.list_tasks(split))

    def get_task(self, split: str, index: int) -> dict[str, str]:
        return self.list_tasks(split)[index]

    def get_task_range(
        self, split: str, start: int | None = None, stop: int | None = None
    ) -> list[dict[str, str]]:
        return self.list_tasks(split)[start:stop]


def make_server(runner: EpisodeRunner, max_sessions: int) -> Any:
    """A uvicorn server, not yet started, for the runner's tasks."""
    app = create_fastapi_app(
        partial(OpenEnvTasks, runner, tasks_by_name(runner.settings.tasks)),
        ShellAction,
        ShellObservation,
        max_concurrent_envs=max_sessions,
        env_name=_NAME,
    )
    config = uvicorn.Config(
        _without_web_pages(_ending_quietly(app)),
        log_level="warning",
        timeout_graceful_shutdown=_GRACE_SEC,
        # A trainer that is busy with its model answers no ping, and would lose its episodes.
        ws_ping_timeout=None,
    )
    return uvicorn.Server(config)


def _ending_quietly(app: Callable[..., Any]) -> Callable[..., Any]:
    """The ASGI app, changed to print no traceback when a client leaves or the server stops in mid-step."""

    async def quiet(scope: dict[str, Any], receive: Any, send: Any) -> None:
        async def send_unless_gone(message: dict[str, Any]) -> None:
            with suppress(OSError):  # ASGI's way to say that the connection has closed.
                await send(message)

        with suppress(asyncio.CancelledError):
            await app(scope, receive, send_unless_gone)

    return quiet


def _without_web_pages(app: Callable[..., Any]) -> Callable[..., Any]:
    """The ASGI app, changed to refuse web pages. A browser lets any page open a WebSocket to loopback."""

    async def guarded(scope: dict[str, Any], receive: Any, send: Any) -> None:
        if b"origin" not in dict(scope.get("headers", ())):
            await app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await send({"type": "http.response.start", "status": 403})
            await send({"type": "http.response.body", "body": b"Requests from web pages are refused."})

    return guarded
