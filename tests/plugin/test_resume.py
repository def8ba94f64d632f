"""`pytest-benchflow resume`: a job is finished from its own folder alone."""

import json
import shutil
import sys

import pytest
from hypothesis import given, settings, strategies as st

import pytest_benchflow as bf
from pytest_benchflow.cli.main import main
from pytest_benchflow.core.job_start import JobStart, StartArgument
from pytest_benchflow.plugin.resuming import words
from pytest_benchflow.plugin.resuming.hidden_values import with_secrets, without_secrets
from tests.support.suite import WITHOUT, commit_all
from tests.support.tasks import SOLVE, write_task

SECRET = "sk-0123456789abcdef"


@pytest.fixture
def resume(capsys, monkeypatch, tmp_path):
    """Runs the command from a folder far from the job, or from `cwd`. Gives its status and its output."""

    def run(*arguments, cwd=None):
        (tmp_path / "elsewhere").mkdir(exist_ok=True)
        monkeypatch.chdir(cwd or tmp_path / "elsewhere")
        capsys.readouterr()
        status = main(["resume", *map(str, arguments), *(f"-pno:{name}" for name in WITHOUT)])
        sys.modules.pop("conftest", None)
        return status, "".join(capsys.readouterr())

    return run


def finished(job):
    return sorted(file.parent.name for file in job.glob("*/result.json"))


def test_a_job_that_grew_over_runs_is_finished_whole_after_its_checkout_moved(
    live, resume, tmp_path, monkeypatch
):
    for name in ("a", "b", "left-out"):
        live.task(name)
    live.write("my agent.sh", f'[ "$MY_TOKEN" = {SECRET} ] && {SOLVE}')
    live.write("tests/test_own.py", "raise SystemExit")
    agent = ["--agent", f"script:{live.path}/my agent.sh", "--bench-agent-env", f"MY_TOKEN={SECRET}"]
    monkeypatch.setenv("PYTEST_ADDOPTS", "--bench-agent-timeout-sec 99 -k 'not left'")
    assert live.run("tasks", *agent, "--bench-job=j", "--bench-exclude-task=b", "-xq").ret == 0
    assert live.run("tasks/b", *agent, "--bench-resume", "--bench-trials=2", "-k", "t02").ret == 0
    monkeypatch.delenv("PYTEST_ADDOPTS")
    before = finished(live.path / "jobs/j")
    monkeypatch.chdir(tmp_path)
    moved = live.path.rename(tmp_path / "moved")
    job = moved / "jobs/j"
    for result in job.glob("*/result.json"):
        shutil.rmtree(result.parent)
    assert SECRET not in (job / "start.json").read_text()

    status, output = resume(job)
    assert status == 2 and "set MY_TOKEN" in output
    monkeypatch.setenv("MY_TOKEN", SECRET)
    status, output = resume(job, "--junitxml", "out.xml")
    assert status == 0 and "2 passed" in output, output
    assert finished(job) == before and (tmp_path / "elsewhere/out.xml").exists()
    status, output = resume("j", "left-out", "--bench-dry-run", cwd=moved / "tasks")
    assert status == 0 and "4 skipped" in output, output
    shutil.rmtree(moved / "tasks/b")
    assert "leaves out 1 of the job's 2 rollouts: b__" in resume(job)[1]


@pytest.mark.parametrize("option", ["--bench-dataset=demo@1.0", "--bench-config=run.yaml"])
def test_a_datasets_tasks_keep_its_name(live, resume, tmp_path, option):
    write_task(tmp_path / "origin/a", toml="[broken")
    commit_all(tmp_path / "origin")
    tasks = [{"name": "a", "git_url": (tmp_path / "origin").as_uri(), "path": "a"}]
    live.write("registry.json", json.dumps([{"name": "demo", "version": "1.0", "tasks": tasks}]))
    live.write("run.yaml", "dataset: demo@1.0")
    live.run(option, "--bench-registry=registry.json", "--bench-job=j").assert_outcomes(errors=1)
    assert resume(live.path / "jobs/j")[0] == 1
    assert [(each["attempt"], each["dataset"]) for each in live.results().values()] == [(2, "demo@1.0")]


async def test_a_job_of_an_evaluation_is_finished_from_its_rollouts_settings(
    any_backend, suite, resume, tmp_path
):
    root = tmp_path / "project"
    write_task(root / "tasks/a")
    write_task(root / "tasks/unplanned")
    (root / "agent.sh").write_text(f'[ "$WORD" = yes ] && {SOLVE}')
    variants = {"mine": {"agent": f"script:{root}/agent.sh", "agent_env": {"WORD": "yes"}}}
    config = bf.EvaluationConfig(sandbox=any_backend, variants=variants, trials=2, include_tasks=["a"])
    await bf.Evaluation(root / "tasks", root / "jobs", config, "j").run()
    job = root.rename(tmp_path / "moved") / "jobs/j"
    shutil.rmtree(job / "a__mine+t02")
    status, output = resume(job)
    assert status == 0 and "1 from earlier runs, 1 run now" in output, output
    for rollout in job.glob("a__*"):
        shutil.rmtree(rollout)
    status, output = resume(job)
    assert status == 2 and "no rollout of mine began" in output


@pytest.fixture
def foreign_job(suite):
    """A job that nobody has run here, of one rollout. Gives a function that stores its arguments."""
    job = suite.path / "jobs/j"
    entry = {"rollout": "a__nop", "task": "a", "task_path": str(suite.task("a")), "agent": "nop"}
    suite.write("jobs/j/job.json", json.dumps({"name": "j", "planned": [entry | {"control": True}]}))

    def store(*arguments):
        JobStart(folder="../..", places=[str(suite.path)], arguments=arguments).write(job, is_own=False)
        return job

    return store


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("-p", "plugin"),
        ("-q", "code.py"),
        ("", "code.py"),
        ("--basetemp", "precious"),
        ("-o", "addopts=-pplugin"),
        ("--bench-allow", "host-secrets"),
        ("--bench-agent", "python:code.py:Agent"),
        ("--bench-agent", "script:../outside.sh"),
        ("--bench-base-url", "http://localhost.invalid"),
        ("--bench-html", "page.html"),
        ("--bench-config", "run.yaml"),
    ],
)
def test_another_users_job_is_shown_and_not_run_if_an_argument_could_do_harm(
    foreign_job, resume, option, value
):
    status, output = resume(foreign_job(StartArgument(option=option, value=value)), "--collect-only")
    assert status == 2 and value in output and "--yes" in output and "collected" not in output


def test_another_users_job_loads_code_only_when_confirmed_or_in_the_users_own_folder(
    foreign_job, resume, suite
):
    job = foreign_job(StartArgument(option="--bench-agent", value="nop"))
    assert resume(job, "--collect-only")[0] == 0
    suite.write("conftest.py", "print('conftest ran')")
    status, output = resume(job, "--collect-only", "-s")
    assert status == 2 and "conftest.py" in output and "conftest ran" not in output
    assert "conftest ran" in resume(job, "--collect-only", "-s", "--yes")[1]
    assert "conftest ran" in resume(job, "--collect-only", "-s", cwd=suite.path)[1]


def test_an_edited_record_is_no_longer_the_users_own(tmp_path):
    JobStart(folder=".", run_id="edited-later").write(tmp_path, is_own=True)
    assert JobStart.read(tmp_path).is_own
    file = tmp_path / "start.json"
    file.write_text(
        json.dumps(json.loads(file.read_text()) | {"arguments": [{"option": "-p", "value": "x"}]})
    )
    assert not JobStart.read(tmp_path).is_own


def test_a_missing_or_damaged_job_is_named(foreign_job, resume, suite):
    job = foreign_job()
    assert "k: is no job, here or in the jobs folder. Choose from: j." in resume("k", cwd=suite.path)[1]
    (job / "start.json").write_text("[")
    status, output = resume(job)
    assert status == 2 and "start.json: is not the record" in output


@pytest.mark.parametrize(
    ("option", "value", "is_found_again"),
    [
        ("--bench-agent-env", f"OTHER_KEY={SECRET}", True),
        ("--bench-agent-env", f"HEADERS=x-api-key: {SECRET}", True),
        ("--bench-agent-env", "HOST_KEY=meant-for-the-agent", False),
        ("--bench-agent", "acp:agent --api-key 0123456789", False),
        ("--bench-prompt", f"Use {SECRET} here", True),
        ("--bench-base-url", "https://me:01234@example.com/v1", False),
        ("--bench-base-url", "https://example.com/v1?api_key=0123456789", False),
        ("--bench-dataset", "https://0123456789@example.com/tasks.git", False),
        ("--bench-extra-body", 'headers={"Authorization": "Bearer 0123456789"}', False),
        ("--bench-sandbox-option", "api-key=0123456789", False),
        ("--upload-token", "0123456789", False),
    ],
)
def test_no_secret_is_stored_and_each_is_found_again_or_asked_for(option, value, is_found_again):
    argument, host = StartArgument(option=option, value=value), {"HOST_KEY": SECRET}
    stored = without_secrets(argument, host)
    assert "01234" not in stored.value and "[redacted]" in stored.value
    if is_found_again:
        assert with_secrets([stored], host) == [argument]
    else:
        with pytest.raises(bf.ConfigError, match=f"pass {option} .* again"):
            with_secrets([stored], host)


def test_what_only_looks_like_a_secret_is_stored():
    plain = ["--bench-api-key-env=OPENAI_API_KEY", "--bench-prompt=Find the key: somewhere"]
    plain += ["--bench-sandbox-option=host=ssh://builder@host", "--bench-sampling=max_tokens=100000000"]
    arguments = list(words.split_arguments(plain, lambda *_: False))
    assert [without_secrets(each, {}) for each in arguments] == arguments


WORDS = ["-n", "4", "-n2", "-xvs", "--agent", "--model=a=b", "--bench-keep", "a b", "--tb", "--bench-prompt="]


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(st.sampled_from(WORDS), max_size=8))
def test_arguments_mean_the_same_when_written_out_again(given_words):
    def split(words_given):
        return list(
            words.split_arguments(words_given, lambda option, word: option == "-n" and word[0] != "-")
        )

    assert split(words.as_words(split(given_words))) == split(given_words)
