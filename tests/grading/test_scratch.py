"""Nothing of a rollout stays in the host's temporary folder."""

import asyncio
import subprocess
import sys
import tempfile

import pytest

import pytest_benchflow as bf
from pytest_benchflow.core.scratch import scratch_folder
from pytest_benchflow.rollout.attempt import CallerContext
from tests.support.manual import command
from tests.support.rollouts import OnOutput

#: Tests that the image has are kept on the host from before the agent starts.
OWN_TESTS = '[[environment.setup_commands]]\ncommand = "mkdir /tests; touch /tests/data"'
KILLED = """
import os
from pytest_benchflow.core.scratch import scratch_folder
with scratch_folder() as folder:
    (folder / "work").touch()
    os.kill(os.getpid(), 9)
"""


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    folder = tmp_path / "temporary"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder


async def test_after_its_end(lab, make_task, temporary):
    async with bf.TaskRuntime(lab.config(make_task(toml=OWN_TESTS))) as runtime:
        assert list(temporary.rglob("tests.tar"))
        await runtime.verify()
        assert not list(temporary.iterdir())


async def test_after_a_cancel_while_it_is_graded(lab, make_task, temporary):
    grading = asyncio.Event()
    config = lab.config(make_task(toml=OWN_TESTS, test="echo grading; sleep 600"))
    rollout = asyncio.ensure_future(bf.run(config, CallerContext(observer=OnOutput(b"grading", grading.set))))
    await asyncio.wait_for(grading.wait(), 120)
    assert list(temporary.rglob("workspace.tar"))
    rollout.cancel()
    with pytest.raises(asyncio.CancelledError):
        await rollout
    assert not list(temporary.iterdir())


def test_after_a_kill_by_the_next_run_or_by_clean(temporary, capsys, monkeypatch):
    def left_by_a_killed_run():
        subprocess.run([sys.executable, "-c", KILLED], check=False)
        return set(temporary.iterdir())

    monkeypatch.setattr("pytest_benchflow.cli.clean.BACKENDS.names", list)
    with scratch_folder() as live:
        [first] = left_by_a_killed_run() - {live}
        [second] = left_by_a_killed_run() - {live}
        assert first != second
        assert command(capsys, "clean", "--list") == (0, f"host: would remove folder {second}\n")
        assert command(capsys, "clean") == (0, f"host: removed folder {second}\n")
        assert set(temporary.iterdir()) == {live}
