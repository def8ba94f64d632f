"""A job and a recording that a release stored resume and replay, under its node ids and JUnit properties."""

import json
import shutil
from pathlib import Path

import pytest

from pytest_benchflow.cli.main import main
from tests.releases.project import MODEL, OPTIONS, write_project
from tests.support.suite import Suite

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/jobs"))
PROPERTIES = {
    *("task", "outcome", "expected", "reward", "agent", "model", "variant", "sandbox", "dataset"),
    *("env_uid", "hub_url", "task_digest", "rollout_dir", "input_tokens", "output_tokens", "cost_usd"),
}


@pytest.fixture(params=RELEASES, ids=lambda release: release.name)
def project(request, local_backend, monkeypatch):
    """The project, in another folder than when the release ran it, with what that run stored."""
    home = Path.home()
    suite = Suite(request.getfixturevalue("pytester"))
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("MIRROR", "up")
    write_project(suite.path)
    for name in ("jobs", "recordings"):
        shutil.copytree(request.param / name, suite.path / name)
    return suite


def test_a_stored_job_resumes(project):
    scored = project.path / "jobs/stored/sound__mine/result.json"
    # These come only from a dataset and a hosted environment.
    origin = {"dataset": "mine@1", "source": {"env_uid": "org/env@1", "hub_url": "https://hub.example/env"}}
    scored.write_text(json.dumps(json.loads(scored.read_bytes()) | origin))
    before = scored.read_bytes()
    assert project.results()["flaky__mine"]["outcome"] == "unscored"

    # No model is listening, so an agent that ran again would be an error.
    words = [*OPTIONS, MODEL, "--agent=mine", "--agent=nop", "--bench-resume", "--junitxml=out.xml", "-rp"]
    run = project.run_apart(*words)

    assert sorted(line for line in run.outlines if line.startswith("PASSED")) == [
        f"PASSED tasks/{task}/task.toml::{agent}" for task in ("flaky", "sound") for agent in ("mine", "nop")
    ]
    assert scored.read_bytes() == before
    results = project.results()
    assert (results["flaky__mine"]["reward"], results["flaky__mine"]["attempt"]) == (1, 2)
    assert results["flaky__nop"]["outcome"] == "failed"
    assert set(project.junit()["sound::mine"].properties) >= PROPERTIES


def test_a_stored_recording_replays(project):
    words = [*OPTIONS, "--bench-job=again", "--bench-replay=recordings", "--bench-replay-strict"]
    project.run_apart(*words).assert_outcomes(passed=2)
    assert [result["usage"]["calls"] for result in project.results("again").values()] == [2, 2]


def test_a_stored_rollout_that_saved_no_work_is_regraded_by_a_replay(project):
    test = project.path / "tasks/sound/tests/test.sh"
    test.write_text(test.read_text().replace("/app/hello.txt", "/app/hello.txt | sed s/1/0.5/"))
    words = ["jobs/stored/sound__mine", "--task=tasks/sound", "--agent=python:looper.py:Looper"]
    assert main(["regrade", *words]) == 0
    result = project.results()["sound__mine"]
    assert (result["reward"], result["attempt"], result["usage"]["calls"]) == (0.5, 2, 2)
