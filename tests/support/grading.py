"""Rollouts of shell snippets, and tasks that pytest grades."""

import json
from pathlib import Path

from pytest_benchflow.core.config import RolloutConfig
from pytest_benchflow.rollout.run import run
from tests.support.images import BASE_IMAGE, PYTHON_IMAGE, ensure_image
from tests.support.tasks import write_task

BY_STATUS = "if [ $? = 0 ]; then echo 1; else echo 0; fi > /logs/verifier/reward.txt\n"
HELLO_TEST = "def test_hello():\n    assert open('/app/hello.txt').read() == 'hello\\n'\n"


async def attempt(task: Path, script: str | None = None, caller=None, **settings):
    """A rollout whose agent is the bash `script`, or else the one that the settings name."""
    if script is not None:
        file = task.parent / f"agent-{abs(hash(script))}.sh"
        file.write_text(f"#!/bin/bash\nset -e\n{script}\n")
        settings["agent"] = f"script:{file}"
    result = await run(RolloutConfig(task_path=task, jobs_dir=task.parent / "jobs", **settings), caller)
    assert result.outcome != "errored", result.error
    assert result.agent_fault is None, (result.rollout_dir / "agent.log").read_text()
    return result


def prebuilt_task(folder: Path, image=BASE_IMAGE, *, toml="", workspace=None, files=None, **parts):
    """A task that needs no build. `workspace` is copied to /app, and `toml` comes before its last table."""
    own = {f"environment/{name}": content for name, content in (workspace or {}).items()}
    return write_task(
        folder,
        toml=f'{toml}\n[environment]\ndocker_image = "{ensure_image(image)}"\nworkdir = "/app"\n',
        files={"environment/Dockerfile": None, **own, **(files or {})},
        **parts,
    )


def pytest_task(folder: Path, *, command="python3 -m pytest -q /tests/test_it.py", files=None, **parts):
    files = {"tests/test_it.py": HELLO_TEST, **(files or {})}
    return prebuilt_task(folder, PYTHON_IMAGE, test=f"{command}\n{BY_STATUS}", files=files, **parts)


def acts(result):
    """The findings as (defence, action, subject)."""
    return {(each.defence, each.action, each.subject) for each in result.findings}


def output(result):
    return (result.rollout_dir / "verifier/test-stdout.txt").read_text()


def stored(result, name):
    return json.loads((result.rollout_dir / name).read_text())


def kinds(result):
    """The kinds of the result's experiments, in order."""
    return [each.kind for each in result.experiments]
