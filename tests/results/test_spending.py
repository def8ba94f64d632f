"""What a job says of all that it spent, of its waits for the provider, and of other models' work."""

import asyncio
import csv
import json
import shutil
from xml.etree import ElementTree

import pytest

import pytest_benchflow as bf
from pytest_benchflow.core import layout
from pytest_benchflow.core.journal import Journal
from pytest_benchflow.core.result import Origin, ProviderWait, Usage
from pytest_benchflow.jobs.merge import merge_jobs
from pytest_benchflow.jobs.report.page import write_report
from pytest_benchflow.plugin.reporting.explain import explain, junit_properties
from pytest_benchflow.rollout.regrade import regrade
from tests.support.models import completion, endpoint
from tests.support.results import chat_call, rollout, store

#: An agent that makes three calls of 12 tokens each, and stops at one that fails.
THREE_CALLS = r"""
body='{"model": "m", "messages": [{"role": "user", "content": "hi"}], "tools": [{"type": "function"}]}'
for call in 1 2 3; do
    exec 3<>/dev/tcp/127.0.0.1/${BENCHFLOW_MODEL_URL##*:}
    printf 'POST /v1/chat/completions HTTP/1.1\r\nhost: proxy\r\nconnection: close\r\n' >&3
    printf 'authorization: Bearer %s\r\ncontent-length: %s\r\n\r\n%s' "$OPENAI_API_KEY" ${#body} "$body" >&3
    [[ $(cat <&3) == "HTTP/1.1 200"* ]] || exit 1
done
"""


def usage(tokens, cost):
    return Usage(calls=1, input_tokens=tokens - 10, output_tokens=10, cost_usd=cost)


def log_call(folder, text="hi", tokens=110, cost=0.5):
    call = chat_call([{"role": "user", "content": text}], {"content": "ok"}, usage=usage(tokens, cost))
    Journal(folder).append(layout.MODEL_CALLS, call.model_dump())


async def test_a_job_reports_what_was_billed_through_an_interrupt_a_fault_and_resuming(lab, make_task):
    billed = []

    async def answer(exchange, body):
        if len(seen) == 3:
            evaluation.cancel()
            await asyncio.Event().wait()
        elif len(seen) == 5:
            await exchange.reply(400, {"error": {"message": "The request is malformed."}})
        else:
            billed.append(12)
            await exchange.reply(200, completion())

    task, agent, totals = make_task(), lab.script(THREE_CALLS), []
    async with endpoint(answer) as (url, seen):
        settings = lab.settings(agent=agent, model="gpt-5", base_url=url, model_retry_sec=0.01, resume=True)
        settings["continue"] = False
        for _ in range(4):
            evaluation = bf.Evaluation(task, config=bf.EvaluationConfig(**settings), job_name="job")
            run = await evaluation.run()
            metrics = bf.collect_metrics(run.job_dir)
            totals.append((metrics.total_usage.total_tokens, sum(billed)))
    assert totals == [(24, 24), (36, 36), (72, 72), (72, 72)]
    assert (metrics.usage.total_tokens, metrics.discarded_usage.total_tokens) == (36, 36)
    assert run.total_usage.cost_usd == pytest.approx(2 * run.results[0].cost_usd)


async def test_each_grading_is_counted_once(lab, make_task):
    verdicts = iter([True, True, False, False, True])

    async def answer(exchange, body):
        await exchange.reply(200, completion('{"score": 1}' if next(verdicts) else "Hmm."))

    task = make_task(
        test=None,
        toml='[verifier]\ntype = "llm-judge"\n[verifier.judge]\nmodel = "m"',
        files={"tests/rubric.toml": '[[criterion]]\ndescription = "It greets."'},
    )
    async with endpoint(answer) as (url, seen):
        config = lab.config(task, base_url=url, save_workspace=True)
        result = await bf.run(config)
        for calls in (2, 4, 5):
            await regrade(result.rollout_dir, config=config)
            stored = bf.RolloutResult.read(result.rollout_dir)
            assert (stored.total_usage.calls, len(seen)) == (calls, calls)
    assert (stored.judge_usage.calls, stored.discarded_usage.calls) == (1, 4)


def test_an_earlier_releases_job_gets_its_discarded_attempts_from_their_logs(tmp_path):
    result = rollout(attempt=3, usage=usage(100, 1.0))
    store(tmp_path / "job", [result])
    (result.rollout_dir / layout.RESULT).write_text(result.model_dump_json(exclude={"discarded_usage"}))
    for attempt in "12":
        log_call(result.rollout_dir / "attempts" / attempt, text="A lone \ud800")
    with (result.rollout_dir / "attempts/2" / layout.MODEL_CALLS).open("a") as log:
        log.write('[]\n{"usage": 3}\n{"usage": {"calls": 1, "input_to')
    metrics = bf.collect_metrics(tmp_path / "job")
    assert (metrics.usage.cost_usd, metrics.discarded_usage.cost_usd) == (1.0, 1.0)
    assert metrics.total_usage.total_tokens == 320


def test_merging_counts_a_replaced_run_and_no_copy(tmp_path):
    errored, passed = rollout(mark="E", usage=usage(110, 0.5)), rollout(usage=usage(200, 1.0))
    store(tmp_path / "first", [errored])
    log_call(errored.rollout_dir, "first")
    store(tmp_path / "again", [passed])
    log_call(passed.rollout_dir, "again", 200, 1.0)
    for name in ("first", "again"):
        shutil.copytree(tmp_path / name, tmp_path / f"{name}-copy")
    (merged,) = merge_jobs(sorted(tmp_path.iterdir()), tmp_path / "merged").results
    assert (merged.outcome, merged.cost_usd, merged.total_usage.cost_usd) == ("passed", 1.0, 1.5)


@pytest.fixture
def eventful():
    return [
        rollout(
            "a",
            usage=usage(1000, 1.0),
            judge_usage=usage(100, 0.25),
            discarded_usage=usage(3000, 3.0),
            provider_waits=[
                ProviderWait(cause="stall", count=1, seconds=10),
                ProviderWait(cause="rate-limit", count=3, seconds=50),
            ],
            other_models=["older"],
        ),
        rollout(
            "b",
            "F",
            usage=usage(1000, 1.0),
            provider_waits=[ProviderWait(cause="rate-limit", count=2, seconds=70)],
            other_models=["older", "oldest"],
        ),
        rollout("c"),
    ]


def test_every_summary_has_the_waits_the_other_models_and_the_whole_cost(tmp_path, eventful):
    metrics = bf.collect_metrics(store(tmp_path / "job", eventful))
    write_report([tmp_path / "job"], tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    for text in (metrics.render(), metrics.render("markdown").replace("\\", ""), page):
        assert "part of the work in 2 of 3 rollouts, of which 1 passed: older in 2, oldest in 1" in text
        assert "over all rollouts: 2m10s (rate-limit 2m00s, stall 10.0s)" in text
        assert "Spent in all: 5,100 tokens ($5.25), of which 3,000 tokens ($3.00) on discarded" in text
    assert "older, oldest" in page
    assert "older, oldest" in metrics.render(rollouts=True)

    (group,) = json.loads(metrics.render("json"))["groups"]
    assert [group[name]["cost_usd"] for name in ("usage", "discarded_usage", "total_usage")] == [2, 3, 5.25]
    assert group["provider_waits"][0] == {"cause": "rate-limit", "count": 5, "seconds": 120}
    row = next(csv.DictReader(metrics.render("csv").splitlines()))
    assert (row["discarded_tokens"], row["provider_wait_sec"], row["other_models"]) == (
        "3000",
        "60.0",
        "older",
    )
    case = ElementTree.fromstring(metrics.render("junit").encode()).find(".//testcase")
    assert "Other models: older" in case.findtext("system-out")


def test_an_item_has_them_as_properties_and_in_its_failure(eventful):
    properties = dict(junit_properties(eventful[0]))
    assert (properties["cost_usd"], properties["discarded_cost_usd"]) == (1.0, 3.0)
    assert (properties["provider_wait_sec"], properties["other_models"]) == (60, "older")
    assert properties["provider_waits"] == "stall=10.0,rate-limit=50.0"
    assert "Other models: older, oldest" in explain(eventful[1])


def test_a_job_without_any_says_nothing_of_them(tmp_path):
    result = rollout(usage=usage(1000, 1.0))
    assert len(bf.collect_metrics(store(tmp_path / "job", [result])).render().splitlines()) == 4
    assert not {"provider_wait_sec", "other_models", "discarded_cost_usd"} & set(
        dict(junit_properties(result))
    )


def test_a_reused_result_keeps_its_cost_and_is_no_part_of_what_this_job_spent(cli, tmp_path):
    origin = Origin(how="regraded", job="old", rollout="a__x", outcome="passed", saved_usage=usage(1000, 4.0))
    taken = rollout("a", "F", usage=usage(1000, 4.0), origin=origin)
    job = store(tmp_path / "job", [taken, rollout("b", "P", usage=usage(100, 0.5))])
    metrics = bf.collect_metrics(job)
    assert (metrics.usage.cost_usd, metrics.total_usage.cost_usd, metrics.saved_usage.cost_usd) == (
        4.5,
        0.5,
        4,
    )
    assert "Spent by this job: 100 tokens ($0.5000)" in cli("results", job).out
    named = {"origin": "regraded", "origin_job": "old", "origin_rollout": "a__x"}
    assert named.items() <= dict(junit_properties(taken)).items()
    write_report([job], tmp_path / "report.html")
    for text in (explain(taken), (tmp_path / "report.html").read_text().replace("\\/", "/")):
        assert "regraded from old/a__x, where it was passed" in text
