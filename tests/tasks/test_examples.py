"""The examples and `init`'s task, in real sandboxes: the solution passes, and nothing less does."""

import asyncio
import shutil
from pathlib import Path

import pytest

from pytest_benchflow.core.config import RolloutConfig
from pytest_benchflow.rollout.run import run
from pytest_benchflow.tasks.convert import export_task
from pytest_benchflow.tasks.scaffold import scaffold_task
from tests.support.images import PYTHON_IMAGE, ensure_image

EXAMPLES = Path(__file__).parents[2] / "example_tasks"
#: For each task, a replacement that puts one mistake into its solution.
MISTAKES = {
    "log-summary": (">= 500", "> 500"),
    "split-bill": ("-losses[index]", "index"),
    "key-value-server": ("204 if self.path in values else 201", "201"),
    "stock-ledger": ("history.pop()", "history = history[:1]"),
    "lapsed-customers": ("customer_id IS NOT NULL AND", ""),
    "init-md": ("sort -u", "sort"),
    "init-toml": ("sort -u", "sort"),
}


def replace(folder, name, old, new):
    for file in folder.rglob(name):
        file.write_text(file.read_text().replace(old, new))


@pytest.fixture
def reward(backend, tmp_path):
    async def rollout(task, agent="oracle"):
        if backend == "docker":
            replace(task, "Dockerfile", "python:3.12-slim", ensure_image(PYTHON_IMAGE))
        result = await run(
            RolloutConfig(task_path=task, agent=agent, sandbox=backend, jobs_dir=tmp_path / "jobs")
        )
        assert result.error is None
        return result.reward

    return rollout


@pytest.mark.parametrize("name", MISTAKES)
async def test_only_the_solution_passes(reward, tmp_path, name):
    task = tmp_path / name
    if name.startswith("init-"):
        scaffold_task(task, name.removeprefix("init-"))
    else:
        shutil.copytree(EXAMPLES / name, task)
    mistaken = shutil.copytree(task, tmp_path / "mistaken" / name)
    replace(mistaken, "solve.sh", *MISTAKES[name])
    rewards = await asyncio.gather(reward(task), reward(task, "nop"), reward(mistaken))
    assert rewards == [1, 0, 0.5 if name == "stock-ledger" else 0]


async def test_an_export_runs_although_its_scripts_name_the_old_mounts(reward, tmp_path):
    task = scaffold_task(tmp_path / "task").path
    for folder, script in (("verifier", "test.sh"), ("oracle", "solve.sh")):
        (task / folder / script).rename(task / folder / "inner.sh")
        (task / folder / script).write_text(f"#!/bin/bash\nbash /{folder}/inner.sh\n")
    export_task(task, tmp_path / "exported")
    assert await reward(tmp_path / "exported") == 1
