"""A program that was written against a release keeps working: nothing that the release made public goes."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
RECORDS = sorted(HERE.glob("*/surface.json"))


def breaks(record, before=""):
    """What `surface.py` finds, in a process of its own that has first run the code `before`."""
    script = f"""{before}
import runpy, sys
sys.path.insert(0, {str(HERE)!r})
runpy.run_module("surface", run_name="__main__")
"""
    done = subprocess.run([sys.executable, "-c", script, record], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.mark.parametrize("record", RECORDS, ids=lambda record: record.parent.name)
def test_all_that_a_release_made_public_is_still_there(record):
    released = json.loads(record.read_bytes())
    assert len(released) > 300
    # A sample that the release refused would be recorded with no lines, and guard nothing.
    assert [path for path, lines in released.items() if not lines and " " in path] == []
    assert breaks(record) == []


DAMAGE = """
import argparse, sys, typing
import pytest_benchflow as bf
from pytest_benchflow.cli import main, regrade, sandboxes
from pytest_benchflow.core import backend, config, errors
from pytest_benchflow.jobs import plan
from pytest_benchflow.plugin import fixtures, hookspecs, options
from pytest_benchflow.rewards.rubrics.strategies import REWARDS
from pytest_benchflow.sandbox.registry import BACKENDS
from pytest_benchflow.tasks import write

sys.modules["pytest_benchflow.sandbox.subprocesses"] = None
del backend.Keepable, bf.RolloutResult.passed, bf.ScoringConfig.model_fields["threshold"]
del options.OPTIONS["html"], main._COMMANDS["merge"]
del hookspecs.pytest_bench_result, fixtures.ItemFixtures.bench_agent
write.write_task = lambda folder, settings, instruction, *, author: None

plan._SKILL_MODE_SUFFIXES["without"] = "without-skills"
del BACKENDS._builtin["podman"], config._BENCHFLOW_KEYS["timeout"]
REWARDS._group = "pytest_benchflow.reward_functions"
bf.TaskRuntime.workspace = bf.TaskRuntime.workspace.fget
bf.RetryConfig.wait_sec = bf.TaskRuntime.verify
backend.NetworkMode = typing.Literal["public", "added"]
errors.JobCapError.kind = "cap"
errors.JobCapError.__bases__ = (errors.ProviderError,)
options.OPTIONS["gpus"] = options.OPTIONS["gpus"]._replace(kind="flag")


def changed_regrade(parser):
    parser.add_argument("path")
    parser.add_argument("--partial")
    parser.add_argument("--allow")
    parser.add_argument("--rubric", choices=["tests"])


regrade.regrade = changed_regrade
"""


def test_each_kind_of_break_is_noticed():
    found = breaks(HERE / "f05847e" / "surface.json", DAMAGE)
    assert {
        "pytest_benchflow.sandbox.subprocesses:start_subprocess: is gone",
        "pytest_benchflow.core.backend:Keepable: is gone",
        "pytest_benchflow:RolloutResult: lost `has passed`",
        "pytest_benchflow:ScoringConfig: lost `takes threshold by keyword`",
        "pytest_benchflow.tasks.write:write_task: lost `takes layout by keyword`",
        "pytest_benchflow.tasks.write:write_task: now demands the argument author",
        "pytest_benchflow:TaskRuntime: lost `workspace is a value`",
        "pytest_benchflow:RetryConfig.wait_sec: lost `is not async`",
        "pytest_benchflow.core.backend:NetworkMode: lost `its value can be 'denylist'`",
        "pytest_benchflow.core.errors:JobCapError: lost `kind is 'job-cap'`",
        "pytest_benchflow.core.errors:JobCapError: lost `is not a ProviderError`",
        "pytest options: lost `--bench-html`",
        "pytest option values: lost `--bench-gpus has a value count of 1`",
        "pytest ini keys: lost `bench_html`",
        "pytest hooks: lost `pytest_bench_result(nodeid)`",
        "pytest fixtures: lost `bench_agent`",
        "pytest-benchflow merge: is gone",
        "pytest-benchflow regrade: lost `argument 0 has a value count of many`",
        "pytest-benchflow regrade: lost `--partial has a value count of 0`",
        "pytest-benchflow regrade: lost `--allow adds up when repeated`",
        "pytest-benchflow regrade: lost `--rubric is not limited to choices`",
        "node ids of skill modes: lost `tasks/md/task.md::claude+a+no-skills`",
        "names of backends: lost `podman`",
        "names of reward functions: lost `outside`",
        "keywords of RolloutConfig: lost `timeout=7 sets agent_timeout_sec=7.0`",
    } - set(found) == set()
    # A value that is added is no break, and the damage leaves alone what is beside it.
    spared = ("added", "md::claude+a+with-", "lost `docker`", "lost `tests`", "agent_idle_timeout")
    assert [line for line in found if any(text in line for text in spared)] == []
