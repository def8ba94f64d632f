"""`pytest-benchflow shell` and `build`, and BenchFlow's names on a sandbox."""

import signal
import subprocess
import sys

import pytest

import pytest_benchflow as bf
from pytest_benchflow.core.errors import BenchError
from tests.support.images import docker


def command(*words, stdin=""):
    argv = [sys.executable, "-m", "pytest_benchflow", *map(str, words)]
    return subprocess.run(argv, input=stdin, capture_output=True, text=True, check=False, timeout=180)


def test_the_shell_takes_its_commands_from_a_pipe(backend, make_task):
    script = "bash /solution/solve.sh; bash /tests/test.sh; cat /logs/verifier/reward.txt; exit 7\n"
    done = command("shell", make_task(), "--sandbox", backend, stdin=script)
    assert (done.returncode, done.stdout) == (7, "1\n"), done.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name)
def test_a_shell_that_is_ended_leaves_no_kept_sandbox(base_image, make_task, number, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_BENCHFLOW_CACHE", str(tmp_path / "cache"))
    argv = [sys.executable, "-m", "pytest_benchflow", "shell", make_task()]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as shell:
        shell.stdin.write(b"echo inside\n")
        assert shell.stdout.readline() == b"inside\n"
        (job,) = (tmp_path / "cache/jobs").glob("shell-*")
        shell.send_signal(number)
        shell.wait(180)
    if number == signal.SIGKILL:
        assert "removed sandbox" in command("clean", "--sandbox=docker", "--job", job.name).stdout
    assert not docker("ps", "-aq", "-f", f"label=pytest-benchflow.job={job.name}")


def test_build_refuses_what_a_run_would(make_task):
    done = command("build", make_task(toml="[environment]\ngpus = 1"), "--sandbox=local")
    assert done.returncode == 1 and "FAILED" in done.stdout


def test_doctor_takes_a_backends_options():
    done = command("doctor", "--sandbox=remote-docker", "--sandbox-option=host=nowhere", "--agent=nop")
    assert done.returncode == 1 and "no Docker context 'nowhere'" in done.stdout


def test_build_goes_on_after_a_failure(backend, make_task):
    done = command(
        "build", make_task("bad", dockerfile="RUN exit 3"), make_task("good"), "--sandbox", backend
    )
    assert done.returncode == 1
    assert done.stdout.endswith("1 built, 1 failed\n")


def test_build_names_each_skill_mode_and_builds_it_once(backend, make_task):
    task = make_task()
    modes = [f"--skill-mode={mode}" for mode in ("without", "self-generated", "without", "no-skill")]
    *lines, total = command("build", task, "--sandbox", backend, "-n1", *modes).stdout.splitlines()
    assert [line.partition(": ")[0] for line in lines] == [
        f"built  {task} (skill mode without)",
        f"built  {task} (skill mode self-generated)",
    ]
    assert total == "2 built, 0 failed"
    assert command("build", task, "--sandbox", backend).stdout.startswith(f"built  {task}: ")


def test_build_names_the_flag_of_a_bad_skill_mode(make_task):
    done = command("build", make_task(), "--skill-mode=sometimes")
    assert (done.returncode, done.stdout) == (2, "")
    assert "--skill-mode: " in done.stderr and "'sometimes'" in done.stderr


def test_build_refuses_each_path_without_tasks(make_task, tmp_path):
    done = command("build", make_task(), tmp_path / "misspelt")
    assert (done.returncode, done.stdout) == (2, "")
    assert "misspelt: holds no task" in done.stderr


async def test_a_hook_may_use_benchflows_names(backend, make_task, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "hello.txt").write_text("hello")

    async def hook(sandbox):
        await sandbox.upload_dir(str(tmp_path / "in"), "/app")
        await sandbox.download_file("/app/hello.txt", str(tmp_path / "out.txt"))
        with pytest.raises(BenchError, match="/app/absent"):
            await sandbox.download_dir("/app/absent", tmp_path / "absent")
        assert (await sandbox.exec("sleep 0.1")).elapsed_sec >= 0.05

    settings = {"agent": "nop", "sandbox": backend, "jobs_dir": tmp_path / "jobs", "pre_agent_hooks": [hook]}
    result = await bf.run(bf.RolloutConfig(task_path=make_task(), **settings))
    assert result.reward == 1, result.error
    assert (tmp_path / "out.txt").read_text() == "hello"
