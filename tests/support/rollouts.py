"""Configs and script agents for tests of the Python API."""

import asyncio
import json

import pytest_benchflow as bf
from pytest_benchflow.core.files import read_json_lines
from pytest_benchflow.rollout.attempt import CallerContext


class Lab:
    """Runs rollouts into one temporary jobs folder."""

    def __init__(self, folder, sandbox):
        self.folder, self.sandbox = folder, sandbox
        self._scripts = 0

    def script(self, body):
        """An agent that runs `body` in bash for each prompt, which it finds in `$prompt`."""
        self._scripts += 1
        path = self.folder / f"agent{self._scripts}.sh"
        path.write_text(f"#!/bin/bash\nprompt=$(cat)\n{body}\n")
        return f"script:{path}"

    def config(self, task, **settings):
        return bf.RolloutConfig(task_path=task, **self.settings(**settings))

    def settings(self, **settings):
        return {"sandbox": self.sandbox, "jobs_dir": self.folder / "jobs", **settings}

    async def run(self, task, **settings):
        return await bf.run(self.config(task, **settings))


class OnOutput:
    """An observer that calls `then` once, when `text` has been printed."""

    def __init__(self, text, then):
        self._text, self._then, self._printed = text, then, b""

    def phase(self, name):
        pass

    def output(self, source, data):
        seen, self._printed = self._text in self._printed, self._printed + data
        if self._text in self._printed and not seen:
            self._then()


def skipping(seconds, once_printed):
    """A caller under which the loop's clock jumps, so that a limit ends at a known point of the work."""
    loop = asyncio.get_running_loop()
    clock = loop.time
    return CallerContext(
        observer=OnOutput(once_printed, lambda: setattr(loop, "time", lambda: clock() + seconds))
    )


def lines(result, name):
    return read_json_lines(result.rollout_dir / name)


def prompts(result):
    return json.loads((result.rollout_dir / "prompts.json").read_text())["prompts"]
