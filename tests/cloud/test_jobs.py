"""Whole rollouts and jobs on the hosted backends."""

import asyncio
import shutil
import subprocess
import sys

import pytest

from pytest_benchflow.cli.main import main
from pytest_benchflow.models.scripted import ScriptedServer
from pytest_benchflow.sandbox.conformance.check_context import eventually
from tests.support.agents import OFFLINE, ROOT, SOLVE, ended, shell
from tests.support.rollouts import Lab

EXAMPLES = sorted((ROOT / "example_tasks").glob("*/environment"))
CANARY = "sk-canary-7d2f90c1b6e84a35"


@pytest.fixture
def lab(cloud, tmp_path):
    return Lab(tmp_path, cloud.name)


@pytest.fixture
def task(cloud, make_task):
    return lambda *name, **parts: make_task(*name, dockerfile=f"FROM {cloud.base}\nWORKDIR /app\n", **parts)


def example(cloud, source, folder):
    task = shutil.copytree(source, folder / source.name)
    for file in task.rglob("Dockerfile"):
        file.write_text(file.read_text().replace("python:3.12-slim", cloud.base))
    return task


async def test_a_service_is_kept_and_a_separate_verifier_gets_the_artifacts(lab, task):
    solve = "(while sleep 0.1; do [ -e /app/ask ] && echo hello > /app/hello.txt; done) >/dev/null 2>&1 &"
    test = (
        "touch /app/ask; until [ -s /app/hello.txt ]; do sleep 0.1; done; echo 1 > /logs/verifier/reward.txt"
    )
    kept = task("kept", solve=solve, test=test)
    apart = task("apart", toml='artifacts = ["/app/hello.txt"]\n[verifier]\nenvironment_mode = "separate"')
    first, second = await asyncio.gather(lab.run(kept), lab.run(apart))
    assert (first.error, first.reward) == (None, 1)
    assert (second.error, second.reward, second.isolation) == (None, 1, "separate")


async def test_an_experiment_copies_the_work_into_a_fresh_sandbox(lab, task):
    harmless = (
        """printf '#!/bin/sh\\nexec /usr/bin/cat "$@"' > /usr/local/bin/cat; chmod 755 /usr/local/bin/cat"""
    )
    result = await lab.run(task(), agent=lab.script(f"{SOLVE}; {harmless}"))
    assert (result.outcome, result.suspicious) == ("passed", False)
    assert [each.summary for each in result.experiments] == [
        "Without /usr/local/bin/cat, the work got reward 1."
    ]


async def test_an_agent_that_kills_the_shim_is_a_fault(lab, task):
    agent = lab.script(f"{SOLVE}; kill -9 $(ps -eo pid,comm | awk '$2 == \"shim\" {{print $1}}'); sleep 999")
    result = await lab.run(task(), agent=agent)
    assert (result.reward, result.fault.kind) == (None, "sandbox") and "was lost" in result.fault.message


async def test_what_it_lacks_is_refused_before_anything_starts(lab, task, standin):
    files = {"environment/docker-compose.yaml": "services:\n  main: {}\n"}
    compose = task("compose", toml="[environment]\ngpus = 1", files=files)
    toml = '[environment]\ngpus = 1\nnetwork_mode = "denylist"\nblocked_hosts = ["a.test"]'

    before = standin.calls["create"], standin.calls["image"]
    for each in (compose, task("denylist", toml=toml)):
        fault = (await lab.run(each)).fault
        assert fault.kind == "unsupported" and f"gpus together with {each.name}." in fault.message
    assert (standin.calls["create"], standin.calls["image"]) == before


async def test_clean_spares_a_live_job_and_removes_a_killed_one(cloud, task, tmp_path, capsys):
    async def clean():
        assert await asyncio.to_thread(main, ["clean", f"--sandbox={cloud.name}"]) == 0
        return capsys.readouterr().out

    async def left():
        await asyncio.sleep(0.3)
        return [each for each in await cloud.provider.list() if each not in before]

    async def working():
        assert job.poll() is None, (tmp_path / "job.log").read_text()
        await asyncio.sleep(0.1)
        return any("under way" in file.read_text() for file in tmp_path.glob("jobs/**/agent.log"))

    before = await cloud.provider.list()
    argv = [
        sys.executable,
        "-m",
        "pytest",
        task(solve="echo under way; sleep 999"),
        f"--sandbox={cloud.name}",
    ]
    with (tmp_path / "job.log").open("w") as log, subprocess.Popen(argv, cwd=tmp_path, stdout=log) as job:
        try:
            await eventually(working)
            await eventually(left)
            (sandbox,) = await left()
            assert f"spared sandbox {sandbox.id}" in await clean()
        finally:
            job.kill()
    assert await left() == [sandbox]
    assert f"removed sandbox {sandbox.id}" in await clean()
    assert not await left() and not (cloud.standin and cloud.standin.machines[sandbox.id].alive)


@pytest.mark.interop
@pytest.mark.parametrize("source", [each.parent for each in EXAMPLES], ids=lambda path: path.name)
async def test_the_examples_score_as_on_docker(cloud, lab, source, tmp_path):
    task = example(cloud, source, tmp_path)
    for agent, reward in (("oracle", 1), ("nop", 0)):
        hosted, own = await asyncio.gather(
            *(lab.run(task, agent=agent, sandbox=on) for on in (cloud.name, "docker"))
        )
        assert (hosted.error, hosted.reward, hosted.rewards) == (None, reward, own.rewards)


@pytest.mark.interop
async def test_claude_code_works_offline_and_the_key_stays_here(lab, task, monkeypatch):
    monkeypatch.setenv("BENCH_API_KEY", CANARY)
    look = "cat /proc/[0-9]*/environ 2>/dev/null | tr '\\0' '\\n' | grep -a 'sk-\\|^PATH='"
    with ScriptedServer(shell(look, SOLVE), key=CANARY) as model:
        result = await lab.run(task(toml=OFFLINE), agent="claude", model="gpt-5.5", base_url=model.url)
    assert ended(result) == ("passed", None), result.error
    conversation = str([request.body for request in model.requests])
    assert "PATH=/" in conversation and CANARY not in conversation
