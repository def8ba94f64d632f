"""Rollouts of real agents against the scripted server, in Docker."""

import asyncio
import time

import pytest

from pytest_benchflow.core.config import RolloutConfig
from pytest_benchflow.models.scripted import ScriptedServer
from pytest_benchflow.rollout.run import run
from tests.support.agents import log_of

AGENT_LIMIT_SEC = 600


@pytest.fixture
def roll(tmp_path, base_image):
    """Runs one rollout. With `script`, a scripted server is its model, and fills `roll.requests`."""

    async def roll(task, agent, *, script=None, server=None, **settings):
        settings = {"task_path": task, "agent": str(agent), "jobs_dir": tmp_path / "jobs", **settings}
        if script is None:
            result = await run(RolloutConfig(**settings))
        else:
            with ScriptedServer(script, **(server or {})) as model:
                result = await run(RolloutConfig(base_url=model.url, **settings))
            roll.requests = model.requests
        print(result.rollout_dir, result.error, log_of(result)[-2000:], sep="\n")
        return result

    return roll


@pytest.fixture
def skip_time(monkeypatch):
    """Moves `time.monotonic`, and with it the loop's clock, forward by a number of seconds."""

    def skip_time(seconds):
        clock = time.monotonic
        monkeypatch.setattr(time, "monotonic", lambda: clock() + seconds)

    return skip_time


@pytest.fixture
async def time_runs_out(skip_time):
    """Gives the settings of a rollout whose agent reaches its time limit at a known point of its work.

    The clock jumps past the limit once the path `sign` is in the sandbox, or the function `sign` gives true.
    """
    watchers = []

    async def watch(sandbox, sign):
        while not (sign() if callable(sign) else await sandbox.read_file(sign) is not None):
            await asyncio.sleep(0.02)
        skip_time(AGENT_LIMIT_SEC)

    def settings(sign):
        async def start_watching(sandbox):
            if not watchers:  # Later sandboxes are those of experiments.
                watchers.append(asyncio.create_task(watch(sandbox, sign)))

        return {"agent_timeout_sec": AGENT_LIMIT_SEC, "pre_agent_hooks": [start_watching]}

    yield settings
    for watcher in watchers:
        watcher.cancel()
    assert await asyncio.gather(*watchers, return_exceptions=True) == [None], "The clock never jumped."


@pytest.fixture
def python_task(make_task, python_image):
    """`make_task`, on the image that has python3."""
    return lambda dockerfile="", **parts: make_task(
        dockerfile=f"FROM {python_image}\nWORKDIR /app\n{dockerfile}", **parts
    )


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write
