"""A task's `pre_artifacts.sh`, which prepares artifacts from the agent's work."""

import sys

import pytest

import pytest_benchflow as bf
from pytest_benchflow.tasks.check import check_task
from pytest_benchflow.tasks.convert import export_task, import_task
from pytest_benchflow.tasks.digest import task_digest
from tests.support.grading import attempt, output, prebuilt_task, stored
from tests.support.tasks import write_task

SCRIPT = "pre_artifacts.sh"
CAPTURE = 'echo "$(cat hello.txt) $(id -un) $PWD" > /logs/artifacts/patch\n'
#: Published scripts change git's settings, which is not the agent's doing.
TRUST = "echo '[safe] directory = /app' >> ~/.gitconfig\n"
SHOW = "cat /logs/artifacts/patch && echo 1 > /logs/verifier/reward.txt"


@pytest.mark.parametrize("mode", ["shared", "separate"])
async def test_it_runs_as_the_images_user_before_the_collect_commands(tmp_path, base_image, mode):
    collect = (
        'collect = [{command = "ls -A /tmp >> /logs/artifacts/patch; echo end >> /logs/artifacts/patch"}]'
    )
    task = prebuilt_task(
        tmp_path / "task",
        toml=f'[verifier]\nenvironment_mode = "{mode}"\n{collect}',
        files={SCRIPT: f"\ufeff#!/bin/bash\n{CAPTURE}{TRUST}".replace("\n", "\r\n")},
        test=SHOW,
    )
    result = await attempt(task, sandbox_user="agent")
    assert (result.outcome, output(result)) == ("passed", "hello root /app\nend\n")
    assert (result.suspicious, result.experiments) == (False, [])


@pytest.mark.parametrize(("ending", "problem"), [("exit 3", "exited with 3"), ("sleep 60", "timed out")])
async def test_its_failure_is_noted_and_the_work_is_still_graded(
    tmp_path, base_image, monkeypatch, ending, problem
):
    monkeypatch.setattr("pytest_benchflow.rollout.artifacts.PRE_ARTIFACTS_SEC", 1)
    result = await attempt(prebuilt_task(tmp_path / "task", files={SCRIPT: f"echo why; {ending}"}))
    assert result.outcome == "passed"
    assert f"The collect command `{SCRIPT}` {problem}." in result.notes
    [run] = stored(result, "artifacts/manifest.json")["commands"]
    assert (run["command"], run["output"]) == (SCRIPT, "why\n")


async def test_it_runs_after_each_step_as_the_agents_user(tmp_path, base_image):
    files = {f"steps/{name}/instruction.md": "Work." for name in ("one", "two")}
    toml = '[agent]\nuser = "nobody"\n[[steps]]\nname = "one"\n[[steps]]\nname = "two"'
    task = prebuilt_task(
        tmp_path / "task", toml=toml, files={**files, SCRIPT: "id -un >> /logs/artifacts/patch"}, test=SHOW
    )
    result = await attempt(task, "true")
    assert (result.rollout_dir / "steps/two/verifier/test-stdout.txt").read_text() == "nobody\nnobody\n"


def test_it_counts_in_the_digest_and_survives_conversion(tmp_path):
    task = write_task(tmp_path / "task", files={SCRIPT: "true\n"})
    before = task_digest(task)
    (task / SCRIPT).write_text(CAPTURE)
    assert task_digest(task) != before
    import_task(task, remove_legacy=True)
    losses = export_task(task, tmp_path / "out")
    assert bf.load_task(tmp_path / "out").resolved_steps[0].pre_artifacts.read_text() == CAPTURE
    assert [loss.partition(":")[0] for loss in losses] == [SCRIPT]


def test_check_reads_it_and_finds_one_that_never_runs(tmp_path):
    files = {SCRIPT: "true\r\nif\r\n", f"steps/a/{SCRIPT}": "true\n", "steps/a/instruction.md": "Work."}
    task = write_task(tmp_path / "task", toml='[[steps]]\nname = "a"', files=files)
    found = {
        (each.path.relative_to(task).as_posix(), each.message.split()[1])
        for each in check_task(task)
        if each.path.name == SCRIPT
    }
    assert found >= {(SCRIPT, "CRLF"), (f"steps/a/{SCRIPT}", "never")}
    assert (SCRIPT, "cannot") in found or sys.platform != "linux"


def test_a_link_to_the_host_in_its_place_is_refused(tmp_path):
    task = write_task(tmp_path / "task")
    (tmp_path / "other.sh").write_text("true\n")
    (task / SCRIPT).symlink_to(tmp_path / "other.sh")
    with pytest.raises(bf.TaskError, match="outside the task"):
        bf.load_task(task)
