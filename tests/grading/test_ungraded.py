"""An agent that has finished is graded, and not run again, whatever became of its first grading."""

import asyncio

import pytest

import pytest_benchflow as bf
from pytest_benchflow.core.errors import BenchError
from pytest_benchflow.core.result import Origin
from pytest_benchflow.jobs.reuse_summary import reuse_lines
from pytest_benchflow.rollout import step_grading
from tests.support.agents import shell
from tests.support.tasks import SOLVE, TEST
from tests.support.tool_loop import AGENT

STEPS = {
    "toml": '[[steps]]\nname = "a"\n[[steps]]\nname = "b"',
    "files": {"steps/a/instruction.md": "a", "steps/b/instruction.md": "b"},
}


@pytest.fixture
def server():
    """A model whose first command prints what no later run does, so that continuing would pay again."""
    with bf.ScriptedServer(shell("echo $RANDOM", SOLVE)) as server:
        yield server


@pytest.fixture
def evaluate(lab, server):
    """Runs a job of one task, and returns its result."""

    async def evaluate(task, job="job", **settings):
        model = {"agent": AGENT, "model": "gpt-5", "base_url": server.url}
        config = bf.EvaluationConfig(**lab.settings(job_name=job, **model | settings))
        await bf.Evaluation(task, config=config).run()
        [file] = (lab.folder / "jobs" / job).glob("*/result.json")
        return bf.RolloutResult.read(file.parent)

    return evaluate


def end_grading(monkeypatch, error, step=None):
    """Make the first grading of a step raise `error`, as soon as the work has been copied."""
    record_changes = step_grading.record_changes

    async def record_and_raise(context, graded, state):
        await record_changes(context, graded, state)
        if graded.name == step:
            monkeypatch.setattr(step_grading, "record_changes", record_changes)
            await error()

    monkeypatch.setattr(step_grading, "record_changes", record_and_raise)


async def interrupt(monkeypatch, work, step=None):
    async def cancel():
        running.cancel()
        await asyncio.sleep(60)

    end_grading(monkeypatch, cancel, step)
    running = asyncio.ensure_future(work)
    with pytest.raises(asyncio.CancelledError):
        await running


@pytest.mark.parametrize(("limit", "how"), [(1024, "the saved workspace"), (0, "a replay")])
async def test_an_interrupted_grading_is_resumed_and_reused_for_free(
    lab, make_task, evaluate, server, monkeypatch, limit, how
):
    task = make_task()
    await interrupt(monkeypatch, evaluate(task, save_limit_mb=limit))
    assert not list(lab.folder.rglob("result.json"))
    reused = await evaluate(task, "new", reuse=["job"])
    resumed = await evaluate(task, resume=True)
    for result in (reused, resumed):
        assert (result.outcome, result.fault, result.usage.calls) == ("passed", None, 3)
        assert any(f"Regraded from {how}" in note for note in result.notes) and result.timing["agent"]
    assert (server.billed.calls, resumed.total_usage.calls, reused.total_usage.calls) == (3, 3, 0)
    assert not list(lab.folder.rglob("ungraded.json"))


async def test_an_agent_without_a_model_keeps_its_earlier_steps(make_task, evaluate, monkeypatch, tmp_path):
    (tmp_path / "agent.sh").write_text(f"#!/bin/bash\necho $RANDOM$RANDOM >> drawn\n{SOLVE}")
    task, agent = make_task(**STEPS), {"agent": f"script:{tmp_path}/agent.sh", "model": None}
    await interrupt(monkeypatch, evaluate(task, **agent), "b")
    result = await evaluate(task, resume=True, **agent)
    assert [step.rewards["reward"] for step in result.steps] == [1, 1]
    assert "Regraded the step b alone" in result.notes[-1]


async def test_a_retry_after_a_fault_in_grading_only_grades(make_task, evaluate, server, monkeypatch):
    async def fail():
        raise BenchError("The machine hiccuped.", retryable=True)

    end_grading(monkeypatch, fail)
    result = await evaluate(make_task(), retry=bf.RetryConfig(max_retries=1, min_wait_sec=0))
    assert (result.outcome, result.attempt, result.total_usage.calls, server.billed.calls) == (
        "passed",
        2,
        3,
        3,
    )


async def test_work_for_another_instruction_is_not_graded(make_task, evaluate, monkeypatch):
    task = make_task()
    await interrupt(monkeypatch, evaluate(task))
    (task / "instruction.md").write_text("Something else.")
    result = await evaluate(task, resume=True)
    assert "task.instruction was" in result.not_regraded and result.discarded_usage.calls == 3


async def test_the_summary_says_why_work_was_not_regraded_and_what_differed(make_task, evaluate):
    task = make_task()
    first = await evaluate(task)
    (first.rollout_dir / "work.tar.gz").write_bytes(b"damaged")
    (task / "tests/test.sh").write_text(f"true\n{TEST}")
    result = await evaluate(task, "new", reuse=["job"])
    cause = f"{first.rollout_dir}/work.tar.gz: is damaged"
    assert result.passed and any(cause in note for note in result.notes)
    first.origin = Origin(how="regraded", job="j", rollout="r", outcome="failed", caveat="It drew anew.")
    lines = reuse_lines([first, result])
    assert lines[2].endswith("failed -> passed (1). It drew anew.") and cause in lines[4]
