"""Planning, running, cancelling and resuming a job from Python."""

import asyncio
import secrets
import shutil

import pytest

import pytest_benchflow as bf
from pytest_benchflow.core.backend import Leftover
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.jobs.plan import Matrix
from pytest_benchflow.sandbox.registry import get_provider
from pytest_benchflow.sandbox.sweep import hold_job
from tests.support.tasks import SOLVE


def evaluation(lab, tasks="tasks", **settings):
    return bf.Evaluation(
        lab.folder / tasks, config=bf.EvaluationConfig(**lab.settings(job_name="j", **settings))
    )


def test_names_of_cases(tmp_path):
    config = bf.EvaluationConfig(agents=["claude", "nop"], models=["a/b", "c@d"], trials=2, controls=True)
    names = [case.name for case in Matrix(config).cases(tmp_path, None)]
    assert names[:2] == ["claude+a/b", "claude+a/b+t02"]
    assert names[2].startswith("claude+c-d-")
    assert names[4:] == ["nop", "nop+t02", "oracle", "oracle+t02"]


def test_variants_replace_the_cross_product(tmp_path):
    variants = {"fast": {"agent": "claude", "model": "m", "effort": "low"}, "slow": {"agent": "codex"}}
    fast, slow = Matrix(bf.EvaluationConfig(variants=variants, effort="high")).cases(tmp_path, None)
    assert [(case.name, case.config.effort) for case in (fast, slow)] == [("fast", "low"), ("slow", "high")]


async def test_figures_keep_faults_and_controls_apart(lab, make_task):
    make_task("tasks/a/same")
    make_task("tasks/b/same", test="echo 0.5 > /logs/verifier/reward.txt")
    make_task("tasks/mute", test="true")
    make_task("tasks/bad", toml="[")
    result = await evaluation(lab, agent=lab.script(SOLVE), controls=True).run()
    assert (result.total, result.passed, result.failed, result.unscored, result.errored) == (4, 1, 1, 1, 1)
    assert (result.score, result.mean_reward, len({each.rollout_dir for each in result.results})) == (
        0.5,
        0.75,
        12,
    )


async def test_rollouts_really_run_at_once(lab, make_task):
    make_task("tasks/t")
    barrier = asyncio.Barrier(24)
    hook = lambda sandbox: asyncio.wait_for(barrier.wait(), 200)  # noqa: E731
    assert (await evaluation(lab, trials=24, concurrency=24, pre_agent_hooks=[hook]).run()).passed == 24


async def test_a_cancelled_job_resumes_without_running_anything_twice(lab, make_task):
    make_task("tasks/t")
    first = evaluation(lab, trials=4, concurrency=1)
    done = []
    async for result in first:
        done.append(result)
        first.cancel()
    assert len(done) == 1
    with pytest.raises(ConfigError, match="--bench-resume"):
        await evaluation(lab, trials=4).run()
    shutil.move(lab.folder / "tasks", lab.folder / "moved")
    status = done[0].rollout_dir.parent / ".endpoint-0123456789ab.json"
    status.write_text("{}")
    second = await evaluation(lab, "moved", trials=4, resume=True).run()
    assert not status.exists()
    assert second.passed == 4 and done[0] in second.results


async def test_resume_refuses_another_configuration_agent_or_task(lab, make_task):
    task, agent = make_task("tasks/t"), lab.script(SOLVE)
    await evaluation(lab, agent=agent).run()
    for change in (
        {"agent": agent, "timeout_multiplier": 2},
        {"agent": agent, "model": "m"},
        {"agent": "nop"},
    ):
        with pytest.raises(ConfigError, match="never ran"):
            await evaluation(lab, resume=True, **change).run()
    (task / "instruction.md").write_text("Something else.")
    with pytest.raises(ConfigError, match="has changed"):
        await evaluation(lab, agent=agent, resume=True).run()


async def test_resume_sees_what_a_build_takes_from_the_context_root(lab, make_task):
    make_task("tasks/t", dockerfile="COPY shared.txt /app/")
    root = lab.folder / "tasks"
    (root / "shared.txt").write_text("first")
    for _ in range(2):
        assert (await evaluation(lab, context_root=root, resume=True).run()).passed == 1
    (root / "shared.txt").write_text("second")
    with pytest.raises(ConfigError, match="has changed"):
        await evaluation(lab, context_root=root, resume=True).run()


async def test_resume_regrades_the_unscored_without_the_agent(lab, make_task, monkeypatch):
    test = '[ "$UP" = yes ] && cp /app/runs /logs/verifier/reward.txt'
    make_task("tasks/t", test=test, toml='[verifier.env]\nUP = "${BF_UP:-no}"')
    agent = lab.script('echo "$RUN_TOKEN" > /app/runs')
    assert (await evaluation(lab, agent=agent, agent_env={"RUN_TOKEN": "1"}).run()).unscored == 1
    monkeypatch.setenv("BF_UP", "yes")
    result = await evaluation(lab, agent=agent, agent_env={"RUN_TOKEN": "0"}, resume=True).run()
    assert (result.passed, result.results[0].attempt) == (1, 2)


async def test_an_evaluation_removes_what_a_killed_job_left(lab, make_task, monkeypatch):
    make_task("tasks/t")
    dead, alive = (
        Leftover(state, f"{state}-{secrets.token_hex(4)}", "sandbox") for state in ("dead", "alive")
    )
    leftovers = [dead, alive]

    async def listed(job_id=None):
        return list(leftovers)

    async def remove(leftover):
        leftovers.remove(leftover)

    monkeypatch.setattr(get_provider(lab.sandbox), "list", listed)
    monkeypatch.setattr(get_provider(lab.sandbox), "remove", remove)
    with hold_job(dead.job_id):
        pass
    with hold_job(alive.job_id):
        assert (await evaluation(lab).run()).passed == 1
    assert leftovers == [alive]


async def test_an_evaluation_loads_from_yaml(lab, make_task):
    make_task("tasks/t")
    (lab.folder / "job.yaml").write_text(
        f"tasks_dir: tasks\njobs_dir: out\nenvironment: {lab.sandbox}\nagent: oracle\n"
    )
    result = await bf.Job.from_yaml(lab.folder / "job.yaml").run()
    assert (result.score, result.job_dir.parent) == (1, lab.folder / "out")
