"""`rollout_groups`, and the policy's step from a rollout to its training rows."""

import asyncio
import itertools
import json
import re
from contextlib import aclosing

import pytest

import pytest_benchflow as bf
from pytest_benchflow.core.files import read_json_lines
from pytest_benchflow.jobs.mixed_inputs import mixed_input_lines
from tests.support.agents import ROOT, SOLVE
from tests.support.results import listing, rollouts, store
from tests.support.standin_vllm import calls_in, standin_vllm, tool_call
from tests.support.tool_loop import AGENT


@pytest.fixture
def settings(any_backend, tmp_path):
    return {"sandbox": any_backend, "jobs_dir": tmp_path / "jobs"}


async def collect(tasks, **settings):
    return [group async for group in bf.rollout_groups(tasks, **settings)]


def policy(*first_replies):
    """Opens each new conversation with the next of these, and then ends it."""
    openings = itertools.cycle(first_replies)
    return lambda body: next(openings) if len(body["messages"]) == 2 else "Done."


async def test_a_fault_is_masked_and_moves_no_advantage(make_task, settings):
    solve = tool_call("bash", command=SOLVE)
    async with standin_vllm(policy(solve, 400, "No.", solve)) as server:
        model = {"agent": AGENT, "model": "qwen", "base_url": server.url, "token_ids": True}
        (group,) = await collect(make_task(), group_size=4, policy_step=7, concurrency=1, **model, **settings)
    assert (group.task, group.policy_step, group.rewards) == ("task", 7, [1, None, 0, 1])
    assert (group.mask, group.suspicious) == ([True, False, True, True], [False] * 4)
    assert group.advantages == pytest.approx([1 / 3, None, -2 / 3, 1 / 3])
    assert [len(sequences) for sequences in group.token_sequences()] == [1, 0, 1, 1]
    assert [call for sequences in group.token_sequences() for call in calls_in(sequences)] == server.samples

    with pytest.warns(UserWarning, match="Left out: 1 without a reward"):
        rows = bf.training_rows(group.results, "tokens")
    assert [row["advantage"] for row in rows] == pytest.approx([1 / 3, -2 / 3, 1 / 3])
    assert (rows[0]["policy_step"], rows[0]["loss_mask"]) == (7, group.token_sequences()[0][0].loss_mask)


async def test_a_group_comes_while_others_run_and_closing_stops_them(make_task, settings):
    tasks = [make_task("a-slow", solve="sleep 600"), make_task("b-quick")]
    async with aclosing(bf.rollout_groups(tasks, group_size=2, concurrency=4, **settings)) as groups:
        first = await asyncio.wait_for(anext(groups), 120)
    assert (first.task, first.rewards, [each.trial for each in first.results]) == ("b-quick", [1, 1], [1, 2])
    assert len(list(settings["jobs_dir"].glob("*/*/result.json"))) == 2


async def test_each_policy_and_each_task_of_one_name_has_its_own_group(make_task, settings):
    tasks = [make_task("one/task"), make_task("two/task", solve="true")]
    with pytest.warns(UserWarning, match="listed twice gives one group"):
        groups = await collect([*tasks, tasks[0]], group_size=2, agents=["oracle", "nop"], **settings)
    assert sorted((group.results[0].agent, group.rewards) for group in groups) == [
        *[("nop", [0, 0])] * 2,
        ("oracle", [0, 0]),
        ("oracle", [1, 1]),
    ]


async def test_a_task_that_cannot_run_gives_a_masked_group_and_a_warning(make_task, settings):
    with pytest.warns(UserWarning, match=r"Every rollout of task met a fault, and is masked: .*task.toml"):
        (group,) = await collect(make_task(toml="[[["), group_size=2, **settings)
    assert (group.rewards, group.advantages, group.token_sequences()) == ([None] * 2, [None] * 2, [[], []])


async def test_a_step_is_paid_for_once_and_never_stands_in_for_another(make_task, settings):
    async with standin_vllm(policy("No.")) as server:
        settings |= {"agent": AGENT, "model": "qwen", "base_url": server.url, "group_size": 1}
        task, job = make_task(), {"job_name": "step-1", "resume": True}
        for step in (1, "1"):
            (group,) = await collect(task, policy_step=step, **job, **settings)
        assert (group.policy_step, group.rewards, len(server.samples)) == (1, [0], 1)
        with pytest.raises(bf.ConfigError, match="policy_step was 1, and is now 2"):
            await collect(task, policy_step=2, **job, **settings)
        await collect(task, policy_step=2, reuse=settings["jobs_dir"] / "step-1", **settings)
    assert len(server.samples) == 2


async def test_the_manuals_example_runs(local_backend, tmp_path, capsys, monkeypatch):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/training.md").read_text(), re.S)[1]
    monkeypatch.chdir(tmp_path)
    async with standin_vllm(lambda _: "No.") as server:
        example = example.replace("http://127.0.0.1:8000/v1", server.url).replace("size=4", "size=1")
        await asyncio.to_thread(exec, example.replace("example_tasks", f"{ROOT}/example_tasks"), {})
    (sample,) = server.samples
    counts = f"{len(sample.prompt + sample.sampled)} {len(sample.sampled)}"
    assert capsys.readouterr().out == f"examples/split-bill [0.0]\n0.0 {counts} {sum(sample.logprobs)}\n"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"group_size": 0}, "group_size: should be a whole number"),
        ({"trials": 4}, "trials: a group has `group_size` rollouts"),
        ({"policy_step": 1.5}, "policy_step: should be a whole number, or a version's name"),
        ({"policy_step": "a\nb"}, "policy_step: should be a whole number, or a version's name"),
        ({"policy_stp": 1}, "Did you mean policy_step?"),
    ],
)
async def test_bad_arguments_are_named(tmp_path, given, message):
    with pytest.raises(bf.ConfigError, match=message):
        await collect(tmp_path, **given)


def job_of(folder, marks, **fields):
    results = rollouts(marks, **fields)
    store(folder, results)
    for result in results:
        listing(result)
    return folder


def groups_in(rows):
    return [(row["group_id"], row["policy_step"], row["advantage"]) for row in rows]


def test_advantages_are_measured_within_a_step_also_across_its_jobs(tmp_path):
    steps = [("FF", 0), ("P", 10), ("F", 10), ("PP", 2)]
    jobs = [job_of(tmp_path / f"job{n}", marks, policy_step=step) for n, (marks, step) in enumerate(steps)]
    with pytest.warns(UserWarning, match="Some groups have rollouts of several jobs"):
        rows = bf.training_rows(jobs)
    assert groups_in(rows) == [
        *[("t00::claude::step 0", 0, 0)] * 2,
        ("t00::claude::step 10", 10, 0.5),
        ("t00::claude::step 10", 10, -0.5),
        *[("t00::claude::step 2", 2, 0)] * 2,
    ]


def test_jobs_that_name_no_step_are_pooled_with_a_warning_or_kept_apart(tmp_path):
    jobs = [job_of(tmp_path / "early", "F"), job_of(tmp_path / "late", "P")]
    with pytest.warns(UserWarning, match=r"rollouts of several jobs.*--per-job"):
        assert [row["advantage"] for row in bf.training_rows(jobs)] == [-0.5, 0.5]
    apart = bf.training_rows(jobs, per_job=True)
    assert groups_in(apart) == [("t00::claude::early", None, 0), ("t00::claude::late", None, 0)]


def test_the_python_form_writes_what_it_returns_and_steps_have_one_type(tmp_path):
    jobs = [job_of(tmp_path / "a", "PF", policy_step=3), job_of(tmp_path / "b", "P", policy_step="v2")]
    rows = bf.training_rows(jobs, "trl-sft", output=tmp_path / "rows.jsonl")
    assert read_json_lines(tmp_path / "rows.jsonl") == json.loads(json.dumps(rows))
    assert [row["policy_step"] for row in rows] == ["3", "3", "v2"]
    with pytest.raises(bf.ConfigError, match=r"No rollout gives a tokens row.*2 without whole token ids"):
        bf.training_rows(jobs[0], "tokens")


def test_a_score_over_several_steps_says_so():
    results = [*rollouts("PF", policy_step=0), *rollouts("P", policy_step=1)]
    assert mixed_input_lines(results) == ["The score of claude pools 2 policy steps."]
    assert mixed_input_lines(results[:2]) == []
