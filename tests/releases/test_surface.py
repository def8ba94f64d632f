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
    script = f"{before}\nimport runpy\nrunpy.run_path({str(HERE / 'surface.py')!r}, run_name='__main__')"
    done = subprocess.run([sys.executable, "-c", script, record], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.mark.parametrize("record", RECORDS, ids=lambda record: record.parent.name)
def test_all_that_a_release_made_public_is_still_there(record):
    assert len(json.loads(record.read_bytes())) > 300
    assert breaks(record) == []


DAMAGE = """
import sys
import pytest_benchflow as bf
from pytest_benchflow.cli import main, sandboxes
from pytest_benchflow.core import backend
from pytest_benchflow.plugin import fixtures, hookspecs, options
from pytest_benchflow.tasks import write

sys.modules["pytest_benchflow.sandbox.subprocesses"] = None
del backend.Keepable, bf.RolloutResult.passed, bf.RolloutConfig.model_fields["trial"]
del options.OPTIONS["trials"], main._COMMANDS["merge"]
del hookspecs.pytest_bench_result, fixtures.ItemFixtures.bench_agent
write.write_task = lambda folder, settings, instruction, *, author: None
"""


def test_each_kind_of_break_is_noticed():
    found = breaks(HERE / "f05847e" / "surface.json", DAMAGE)
    assert {
        "pytest_benchflow.sandbox.subprocesses:start_subprocess: is gone",
        "pytest_benchflow.core.backend:Keepable: is gone",
        "pytest_benchflow:RolloutResult: lost `has passed`",
        "pytest_benchflow:RolloutConfig: lost `takes trial by keyword`",
        "pytest_benchflow.tasks.write:write_task: lost `takes layout by keyword`",
        "pytest_benchflow.tasks.write:write_task: now demands the argument author",
        "pytest options: lost `--bench-trials`",
        "pytest ini keys: lost `bench_trials`",
        "pytest hooks: lost `pytest_bench_result(nodeid)`",
        "pytest fixtures: lost `bench_agent`",
        "pytest-benchflow merge: is gone",
    } <= set(found)
