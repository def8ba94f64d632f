"""Whole runs under strain. No finished result is lost, and no fault is scored."""

import errno
import json
import os
import subprocess
from importlib.util import find_spec

import pytest

from tests.support.suite import PATIENCE_SEC, wait_until
from tests.support.tasks import SOLVE


@pytest.fixture
def small_disk(suite):
    """`jobs/`, with room for 600 kB."""
    disk = suite.path / "jobs"
    disk.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=600k", "tmpfs", disk]
    if os.geteuid() or subprocess.run(mount, capture_output=True, check=False).returncode:
        pytest.skip("CANNOT MOUNT A TMPFS: a full disk was not tested")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk_is_a_fault_and_the_job_resumes(live, small_disk):
    live.task("a")
    live.task("b", solve=f"{SOLVE}yes | head -c 3000000")
    live.task("c")
    run = live.run("--bench-job=j", "--junitxml=out.xml")
    cases = live.junit()
    assert [case.kind for case in cases.values()] == ["pass", "error", "error"]
    assert all(os.strerror(errno.ENOSPC) in cases[f"{task}::oracle"].text for task in "bc")
    run.stdout.fnmatch_lines(["oracle (control*100.0% (1/1)*33.3% (1/3)*"])
    finished = live.results()["a__oracle"]

    subprocess.run(["mount", "-o", "remount,size=50m", small_disk], check=True)
    live.run("--bench-job=j", "--bench-resume").assert_outcomes(passed=3)
    assert live.results()["a__oracle"] == finished


def test_an_agent_that_floods_its_output_and_never_exits_is_graded(live):
    live.task("a", solve=f"{SOLVE}trap '' TERM INT HUP; yes 0123456789", toml="[agent]\ntimeout_sec = 3")
    live.run("--bench-job=j").assert_outcomes(passed=1)
    assert "agent-timeout" in str(live.results()["a__oracle"])
    assert sum(file.stat().st_size for file in live.path.glob("jobs/j/**/*")) < 80 * 2**20


#: Keeps the task `slow` waiting, with its sandbox up, until the file `go` exists.
WAIT_TO_GO = """
import asyncio
from pathlib import Path

async def wait(sandbox):
    Path("waiting").touch()
    while not Path("go").exists():
        await asyncio.sleep(0.05)

def pytest_bench_configure_rollout(task, rollout):
    if task.name == "slow":
        rollout.pre_agent_hooks.append(wait)
"""


def test_a_second_job_leaves_a_running_one_alone(live):
    live.task("slow")
    live.task("quick")
    live.write("conftest.py", WAIT_TO_GO)
    first = live.start("tasks/slow", "--bench-job=first", "--bench-retries=0")
    wait_until((live.path / "waiting").exists, "the first job's sandbox")
    live.run("tasks/quick", "--bench-job=second").assert_outcomes(passed=1)
    live.write("go", "")
    # Had the second job swept its sandbox, the first would end with a fault.
    assert first.wait(PATIENCE_SEC) == 0, live.output
    assert live.results("first")["slow__oracle"]["outcome"] == "passed"


CENSUS = """
import collections, gc, json, sys

OURS = ("pytest_benchflow", "_pytest.reports")

def census():
    gc.unfreeze()
    kinds = (type(each) for each in gc.get_objects())
    return collections.Counter(kind.__name__ for kind in kinds if str(kind.__module__).startswith(OURS))

def pytest_runtestloop(session):
    if hasattr(session.config, "workerinput"):
        gc.disable()

def pytest_sessionfinish(session):
    if hasattr(session.config, "workerinput"):
        uncollected = census()
        gc.collect()
        with open("census.json", "w") as file:
            classes = [
                each.__name__
                for each in gc.get_objects()
                if isinstance(each, type) and str(each.__module__).startswith(OURS)
            ]
            json.dump([uncollected, census(), classes, list(sys.modules)], file)
"""


def test_a_worker_keeps_nothing_of_its_rollouts_and_loads_only_what_they_need(live):
    live.task("a")
    live.write("conftest.py", CENSUS)
    live.run("-n1", "--bench-trials=6").assert_outcomes(passed=6)
    uncollected, alive, classes, modules = json.loads((live.path / "census.json").read_text())
    assert alive["BenchItem"] == 6
    kinds = (
        "RolloutConfig",
        "RolloutResult",
        "Task",
        "Journal",
        "LiveSandbox",
        "RolloutWatcher",
        "TestReport",
    )
    # A class that was renamed would count as none alive, and pass.
    assert {*kinds, "Survey"} - set(classes) == set()
    assert {kind: alive[kind] for kind in kinds if alive.get(kind, 0) > 3} == {}
    # A survey can be megabytes, and Python is slow to collect the cycles among old objects.
    assert uncollected.get("Survey", 0) <= 2
    unwanted = {"acp", "aiohttp", "docker", "httpx2", "jinja2", "llm_rosetta", "rich"}
    unwanted |= {
        f"pytest_benchflow.{name}" for name in ("models.proxy.gateway", "jobs.statistics", "exports")
    }
    # So would a module of ours that was moved.
    assert all(find_spec(name) for name in unwanted if name.startswith("pytest_benchflow"))
    assert unwanted.intersection(modules) == set()


def test_no_more_run_at_once_than_the_open_files_allow(live):
    live.task("a")
    live.write("conftest.py", "import resource\nresource.setrlimit(resource.RLIMIT_NOFILE, (72, 72))")
    run = live.run_apart("--bench-concurrency=50", "--bench-trials=4")
    run.assert_outcomes(passed=4)
    run.stdout.fnmatch_lines(["*72 open files holds 2 rollouts at once, not 4*"])
