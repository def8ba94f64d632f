"""Grading one state of a sandbox more than once."""

from contextlib import asynccontextmanager

import pytest

import pytest_benchflow as bf
from pytest_benchflow.rollout import phases
from pytest_benchflow.rollout.attempt import Attempt
from pytest_benchflow.rollout.grading import prepare_graders
from pytest_benchflow.rollout.step_grading import grade_step
from tests.support.tasks import SOLVE, TEST

SEPARATE = 'artifacts = ["/app/hello.txt"]\n[verifier]\nenvironment_mode = "separate"'


@asynccontextmanager
async def first_step(task, backend, **settings):
    jobs_dir = task.parent / "jobs"
    attempt = Attempt(bf.RolloutConfig(task_path=task, sandbox=backend, jobs_dir=jobs_dir, **settings))
    try:
        context = await attempt.open_context()
        (grader,) = await prepare_graders(context)
        sandbox = await phases.start(context, phases.preflight(context), await phases.build(context))
        yield context, await phases.enter_step(context, sandbox, grader)
    finally:
        await attempt.clean_up()


@pytest.mark.parametrize("toml", ["", SEPARATE], ids=["shared", "separate"])
async def test_the_same_work_gets_the_same_grade_each_time(make_task, backend, tmp_path, toml):
    # A second run of this verifier would fail, if the first one's changes were left.
    task = make_task(toml=toml, test=f"{TEST}cat /app/hello.txt; rm /app/hello.txt; exit 7")
    async with first_step(task, backend) as (context, current):

        async def grade(name):
            result = await current.grader.grade_and_roll_back(current.verifier_sandbox, tmp_path / name)
            return result.rewards_or_raise()["reward"], result.exit_code

        assert await grade("untouched") == (0, 7)
        await current.sandbox.exec(SOLVE)
        assert [await grade("first"), await grade("second")] == [(1, 7), (1, 7)]
        assert (await current.sandbox.exec("test -e /tests")).exit_code == 1
        assert (await grade_step(context, current)).rewards == {"reward": 1}
    assert (tmp_path / "second/test-stdout.txt").read_text() == "hello\n"


async def test_an_error_is_returned_with_what_was_found_before_it(make_task, any_backend, tmp_path):
    report = '{"results": {"tests": [{"name": "test_it", "status": "failed"}]}}'
    task = make_task(
        test=f"[ -e /app/hello.txt ] || {{ echo '{report}' > /logs/verifier/ctrf.json; exit 3; }}\n{TEST}"
    )
    async with first_step(task, any_backend) as (_, current):
        broken = await current.grader.grade_and_roll_back(current.verifier_sandbox, tmp_path / "broken")
        await current.sandbox.exec(SOLVE)
        sound = await current.grader.grade_and_roll_back(current.verifier_sandbox, tmp_path / "sound")
    assert isinstance(broken.error, bf.VerifierError)
    assert (broken.rewards, broken.exit_code, [check.name for check in broken.checks]) == (
        None,
        3,
        ["test_it"],
    )
    assert (sound.error, sound.rewards, sound.exit_code, sound.checks) == (None, {"reward": 1}, 0, None)


async def test_a_second_grading_takes_nothing_of_the_first_for_the_agents_doing(make_task, backend):
    files = {"environment/rules.txt": "the task's"}
    toml = '[verifier]\nprotect = ["rules.txt"]'
    test = f"cat /app/rules.txt\n{TEST}"
    task = make_task(toml=toml, test=test, files=files, dockerfile="COPY rules.txt /app/")
    async with first_step(task, backend) as (context, current):
        await current.sandbox.exec(f"{SOLVE}echo -n agents > /app/rules.txt")
        state = await current.verifier_sandbox.end_agent_work(current.grader.plan)
        first = await current.grader.grade(state)
        findings = list(context.journal.findings)
        assert [finding.subject for finding in findings] == ["/app/rules.txt"]
        assert await current.grader.grade(state) == first
        assert (first.rewards, context.journal.findings) == ({"reward": 1}, findings)
        await current.verifier_sandbox.restore_agent_files()
        assert (await current.sandbox.exec("cat /app/rules.txt")).stdout == "agents"
    for logs in ("verifier", "verifier-attempts/1"):
        assert (context.journal.folder / logs / "test-stdout.txt").read_text() == "the task's"


async def test_a_second_grading_has_its_own_logs_and_retries(make_task, any_backend):
    report = '{"results": {"tests": [{"name": "test_it", "status": "passed"}]}}'
    task = make_task(test=f"[ -e /app/hello.txt ] && echo '{report}' > /logs/verifier/ctrf.json")
    retry = bf.RetryConfig(max_retries=1, min_wait_sec=0)
    async with first_step(task, any_backend, retry=retry) as (context, current):
        await current.sandbox.exec(SOLVE)
        first = await grade_step(context, current)
        await current.sandbox.exec("rm /app/hello.txt")
        second = await grade_step(context, current)
    assert (len(first.checks), second.checks) == (1, None)
    assert isinstance(first.error, bf.VerifierError) and isinstance(second.error, bf.VerifierError)
    earlier = context.journal.folder / "verifier-attempts"
    assert sorted(path.name for path in earlier.iterdir()) == ["1", "2", "3"]
