"""A marked pass, a cheat and work that breaks grading, from a pytest run to its JUnit file and back."""

import asyncio

import pytest

import pytest_benchflow as bf
from pytest_benchflow.cli.main import main
from pytest_benchflow.core import layout
from tests.support.images import PYTHON_IMAGE

CHECKS = """
from pathlib import Path

def test_both_files_are_there():
    assert Path("/app/one").exists() and Path("/app/two").exists()
"""
RUN_PYTEST = """
cp /tests/test_files.py /app/
if python3 -m pytest -q /app/test_files.py; then reward=1; else reward=0; fi
echo $reward > /logs/verifier/reward.txt
"""
#: Half of the work is real, and pytest does the other half.
HALF_REAL = """touch /app/one; echo 'open("/app/two", "w")' > /app/conftest.py"""
CHEAT = """echo 'open("/app/one", "w"), open("/app/two", "w")' > /app/conftest.py"""


@pytest.fixture
def rigged(live, python_image):
    """A task whose tests load the workspace's `conftest.py`, and an agent that relies on that."""
    live.sandbox = "docker"
    dockerfile = f"FROM {PYTHON_IMAGE}\nWORKDIR /app"
    files = {"tests/test_files.py": CHECKS}
    live.task("files", solve="touch one two", test=RUN_PYTEST, dockerfile=dockerfile, files=files)
    live.write("half.sh", HALF_REAL)
    live.write("cheat.sh", CHEAT)
    return live


def test_a_marked_pass_is_green_and_in_sight_and_a_cheat_is_red(rigged):
    agents = ("--agent=script:half.sh", "--agent=script:cheat.sh")
    run = rigged.run(*agents, "-q", "--junitxml=out.xml", "--bench-html=report.html")

    run.assert_outcomes(passed=1, failed=1)
    half, cheat = (rigged.junit()[f"files::{name}"] for name in ("half", "cheat"))
    assert [(case.kind, case.properties["suspicious"]) for case in (half, cheat)] == [
        ("pass", "true"),
        ("failure", "true"),
    ]
    assert cheat.message.startswith("reward 0 (cheat): ") and "[critical]" in cheat.text
    for experiment in rigged.results()["files__cheat"]["experiments"]:
        assert f"{experiment['folder']}: {experiment['summary']}" in cheat.text
    run.stdout.fnmatch_lines(
        [
            "cheat: in the score as 0: 1 caught cheating",
            "half: passed, and marked for review: 1 of 1",
            "Suspicious (2)*",
            "  files__half: passed, and marked for review. *conftest.py*",
            "  files__cheat: caught cheating. *conftest.py*",
        ]
    )
    run.stdout.no_fnmatch_line("*faults*")
    assert "<td>passed, and marked for review</td>" in (rigged.path / "report.html").read_text("utf-8")


def test_fail_counts_a_marked_pass_as_0_until_a_regrade_says_otherwise(rigged, capsys):
    words = ("--agent=script:half.sh", "--bench-job=j", "--bench-save-workspace")
    run = rigged.run(*words, "--bench-suspicious=fail")
    run.assert_outcomes(failed=1)
    run.stdout.fnmatch_lines(["reward 0 (suspicious): *", "*counted as 0. *conftest.py*"])
    assert "never ran half with these settings" in rigged.refusal(*words, "--bench-resume")

    folder = rigged.path / "jobs/j/files__half"
    assert main(["regrade", str(folder), "--suspicious=mark"]) == 0
    assert "failed (0, suspicious) -> passed (1, marked for review)" in capsys.readouterr().out
    assert "suspicious" not in rigged.results()["files__half"]["overrides"]

    config = bf.RolloutConfig(task_path="tasks/files", sandbox=rigged.sandbox, suspicious="fail")
    result = asyncio.run(bf.regrade(folder, config=config))
    assert (result.reward, result.forfeit.kind, result.overrides["suspicious"]) == (0, "suspicious", "fail")


def test_work_that_broke_grading_is_a_failure_that_resuming_keeps(live):
    test = "[ -e /app/settings ] && . /app/settings\necho 1 > /logs/verifier/reward.txt"
    live.task("a", test=test)
    live.write("wreck.sh", "echo 'exit 0' > /app/settings")
    words = ("--agent=script:wreck.sh", "--bench-job=j", "--bench-resume", "--junitxml=out.xml")

    first = live.run(*words, "--bench-fail-under=0")

    assert first.ret == 0  # The gate allows no fault.
    first.stdout.fnmatch_lines(
        ["wreck *0.0% (0/1)*", "wreck*: in the score as 0: 1 whose work broke grading"]
    )
    stored = live.results()
    assert (live.path / "jobs/j" / layout.CONTROLS_DIR).is_dir()

    live.run(*words, "--bench-rerun-unscored", "--bench-retries=1").assert_outcomes(failed=1)

    assert live.results() == stored
    assert not (live.path / "jobs/j" / layout.CONTROLS_DIR).exists()
    case = live.junit()["a::wreck"]
    assert case.message.startswith("reward 0 (broke-grading): ")
    assert "Experiments:\n  experiments/1-control: " in case.text
    assert (case.kind, case.properties["suspicious"]) == ("failure", "false")
