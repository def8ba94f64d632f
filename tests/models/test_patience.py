"""How long the proxy waits for a provider, how workers wait together, and whose time that is."""

import asyncio
import time

import openai
import pytest

from pytest_benchflow.core.errors import ProviderError
from pytest_benchflow.models.dialects.failures import Failure
from pytest_benchflow.models.proxy import endpoint_status, patience, relay, retries, stalls
from pytest_benchflow.models.proxy.endpoint_status import EndpointStatus
from pytest_benchflow.models.proxy.patience import Patience
from tests.support.models import (
    BASH,
    CUT,
    completion,
    endpoint,
    halt_of,
    more_events,
    piece,
    proxied,
    send_events,
)

OVERLOADED = {"error": {"type": "overloaded_error", "message": "Overloaded"}}
WHOLE_STREAM = [piece(role="assistant"), piece(content="Done"), piece("stop"), "[DONE]"]


def causes(rig):
    return {wait.cause: wait.count for wait in rig.proxy.provider_waits}


@pytest.mark.parametrize(
    ("failure", "before_an_answer", "after_an_answer"),
    [
        ({"kind": "unavailable"}, 10, 600),
        ({"kind": "cut"}, 10, 600),
        ({"kind": "unavailable", "busy": True}, 75, 600),
        ({"kind": "unavailable", "retry_after_sec": 120}, 600, 600),
        ({"kind": "rate-limit"}, 75, 600),
        ({"kind": "auth"}, 0, 5),
        ({"kind": "quota"}, 0, 5),
    ],
)
def test_one_workers_answer_makes_the_whole_job_patient(tmp_path, failure, before_an_answer, after_an_answer):
    def limit_sec(job="job", host="host", model="m"):
        status = EndpointStatus(tmp_path / job, host, model)
        return Patience(status, 10).limit_sec(Failure(message="", **failure), 0, has_answered=False)

    assert limit_sec() == before_an_answer
    EndpointStatus(tmp_path / "job", "host", "m").on_answer(time.time())
    assert limit_sec() == limit_sec(model="a-judge") == after_an_answer
    assert limit_sec(job="another") == limit_sec(host="another") == before_an_answer


@pytest.mark.parametrize(("failing_for_sec", "limit_sec"), [(0, 600), (1000, 1600), (5000, 3600)])
def test_a_rate_limit_is_waited_out_for_longer_while_others_get_through(tmp_path, failing_for_sec, limit_sec):
    status = EndpointStatus(tmp_path, "host", "m")
    status.on_answer(time.time())
    found = Patience(status, 10).limit_sec(
        Failure(kind="rate-limit", message=""), failing_for_sec, has_answered=True
    )
    assert found == pytest.approx(limit_sec, abs=30)


async def test_a_caller_with_a_short_timeout_gets_the_error_and_retries_by_itself(folder):
    async def answer(exchange, body):
        if len(seen) == 1:
            return await exchange.reply(429, {}, {"retry-after": "2"})
        return await exchange.reply(200, completion())

    async with endpoint(answer) as (url, seen), proxied(folder, base_url=url, model_retry_sec=60) as rig:
        async with openai.AsyncOpenAI(base_url=rig.url, api_key=rig.route.token, timeout=3) as client:
            await client.chat.completions.create(model="some-model", messages=[], tools=[BASH])
        assert (await halt_of(rig), rig.proxy.unrecovered_fault("agent")) == (None, None)
    assert [call.status for call in rig.calls] == [429, 200]


async def test_giving_up_during_anothers_pause_is_a_fault_and_shortens_the_next(folder, monkeypatch):
    monkeypatch.setattr(retries, "_SUSPECT_SILENCE_SEC", 0)
    async with (
        endpoint(lambda exchange, _: exchange.reply(200, completion())) as (url, seen),
        proxied(folder, base_url=url, model_retry_sec=60) as rig,
    ):
        EndpointStatus(folder.parent, url.removeprefix("http://"), "some-model").on_failure("rate-limit", 50)
        call = asyncio.create_task(rig.chat())
        while not rig.route.busy():
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.2)
        call.cancel()
        while rig.route.busy():
            await asyncio.sleep(0.01)
        assert (seen, "waiting its turn" in str(rig.proxy.unrecovered_fault("agent"))) == ([], True)
        assert (await asyncio.wait_for(rig.chat(), 30)).status_code == 200


async def test_a_reply_without_end_is_the_agents_time_though_it_began_slowly(folder, monkeypatch):
    monkeypatch.setattr(retries, "_UNEXPLAINED_SILENCE_SEC", 0.1)

    async def answer(exchange, body):
        await asyncio.sleep(0.5)
        await exchange.start_stream()
        while True:
            await more_events(exchange, [piece(content="and ")], end=False)
            await asyncio.sleep(0.02)

    began = asyncio.Event()
    async with endpoint(answer) as (url, _), proxied(folder, base_url=url) as rig:
        call = asyncio.create_task(rig.streamed(on={"and": began.set}))
        await began.wait()
        await asyncio.wait_for(rig.route.sleep_besides_waits(0.1), 20)
        call.cancel()


async def test_an_outage_outlasts_only_an_endpoint_that_never_answered(tmp_path, monkeypatch):
    monkeypatch.setattr(patience, "_UNPROVEN_SEC", 0)
    statuses = iter([503, 200, 503, 503, 503, 200])

    async def answer(exchange, body):
        status = next(statuses)
        await exchange.reply(status, completion() if status == 200 else {})

    outcomes = []
    async with endpoint(answer) as (url, _):
        for name in "abc":
            async with proxied(tmp_path / name, base_url=url, model_retry_sec=10) as rig:
                outcomes.append(((await rig.chat()).status_code, causes(rig)))
    assert outcomes == [(503, {"unavailable": 1}), (200, {}), (200, {"unavailable": 3})]


async def test_one_workers_retry_after_pauses_the_others(tmp_path):
    arrivals = []

    async def answer(exchange, body):
        arrivals.append(time.monotonic())
        if len(arrivals) == 1:
            return await exchange.reply(429, {}, {"retry-after": "1.5"})
        return await exchange.reply(200, completion())

    async with (
        endpoint(answer) as (url, _),
        proxied(tmp_path / "a", base_url=url, model_retry_sec=60) as first,
        proxied(tmp_path / "b", base_url=url, model_retry_sec=60) as second,
    ):
        limited = asyncio.create_task(first.chat())
        while not EndpointStatus(tmp_path, url.removeprefix("http://"), "some-model").cause_of_pause():
            await asyncio.sleep(0.01)
        await asyncio.gather(second.chat(), limited)
    assert len(arrivals) == 3
    assert "waiting for the model's provider: rate-limit" in (tmp_path / "b/agent.log").read_text()
    assert min(arrivals[1:]) >= arrivals[0] + 1.5
    assert (causes(first), causes(second)) == ({"rate-limit": 1}, {"rate-limit": 0})


async def test_after_a_pause_one_call_goes_first(tmp_path, monkeypatch):
    monkeypatch.setattr(endpoint_status, "_TRIAL_GAP_SEC", 600)
    workers = [EndpointStatus(tmp_path, "host", "m") for _ in range(8)]
    sent_before_the_failure = time.time() - 1
    workers[0].on_failure("unavailable", 0.01)
    waiting = [asyncio.create_task(worker.wait_for_turn(60)) for worker in workers]
    await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
    workers[0].on_answer(sent_before_the_failure)
    done, _ = await asyncio.wait(waiting, timeout=0.4)
    assert len(done) == 1
    workers[0].on_answer(time.time())
    await asyncio.wait_for(asyncio.gather(*waiting), 30)


@pytest.mark.parametrize("speaks", ["chat", "anthropic"])
@pytest.mark.parametrize("ending", [[OVERLOADED], [], [piece("abort"), "[DONE]"]])
async def test_a_stream_that_fails_before_its_content_is_retried_unseen(folder, speaks, ending):
    async def answer(exchange, body):
        await send_events(exchange, [piece(role="assistant")], end=False)
        await asyncio.sleep(0.05)
        await more_events(exchange, ending if len(seen) == 1 else WHOLE_STREAM[1:])

    async with (
        endpoint(answer) as (url, seen),
        proxied(folder, base_url=url, dialect="chat", model_retry_sec=60) as rig,
    ):
        text = await rig.streamed(speaks)
    assert (text.count("Done"), text.count('"assistant"'), "error" in text) == (1, 1, False)
    assert (rig.calls[0].attempts, rig.proxy.unrecovered_fault("agent")) == (2, None)


async def test_the_tokens_of_an_aborted_attempt_are_counted(folder):
    async def answer(exchange, body):
        reply = completion()
        reply["choices"][0]["finish_reason"] = "abort" if len(seen) == 1 else "stop"
        await exchange.reply(200, reply)

    async with endpoint(answer) as (url, seen), proxied(folder, base_url=url, model_retry_sec=60) as rig:
        assert (await rig.chat()).json() == completion()
    assert (rig.proxy.usage.calls, rig.proxy.usage.input_tokens) == (1, 20)


async def test_replies_that_are_never_understood_are_not_paid_for_without_end(folder, monkeypatch):
    monkeypatch.setattr(endpoint_status, "_LONGEST_PAUSE_SEC", 0)
    monkeypatch.setattr(endpoint_status, "_TRIAL_GAP_SEC", 0)
    reply = completion()
    reply["choices"][0]["finish_reason"] = "a_new_reason"
    async with (
        endpoint(lambda exchange, _: exchange.reply(200, reply)) as (url, seen),
        proxied(folder, base_url=url, model_retry_sec=600) as rig,
    ):
        await rig.chat()
        assert "a_new_reason" in str(await halt_of(rig))
    assert len(seen) == 8


async def test_repairs_that_undo_each_other_come_to_an_end(folder):
    async def answer(exchange, body):
        names = ["max_tokens", "max_completion_tokens"]
        sent, other = names if "max_tokens" in body else names[::-1]
        message = f"Unsupported parameter: '{sent}' is not supported with this model. Use '{other}' instead."
        await exchange.reply(400, {"error": {"message": message}})

    async with endpoint(answer) as (url, seen), proxied(folder, base_url=url, dialect="chat") as rig:
        await rig.chat(max_tokens=9)
    assert 1 < len(seen) < 30


async def test_an_error_that_the_endpoint_calls_final_is_not_retried(folder):
    async with (
        endpoint(lambda exchange, _: exchange.reply(500, {}, {"x-should-retry": "false"})) as (url, seen),
        proxied(folder, base_url=url, model_retry_sec=60) as rig,
    ):
        assert (await rig.chat()).headers["x-should-retry"] == "false"
        assert isinstance(rig.proxy.unrecovered_fault("agent"), ProviderError)
    assert len(seen) == 1


@pytest.mark.parametrize("start", [None, [piece(role="assistant")]])
async def test_a_stalled_call_is_tried_again(folder, start):
    async def answer(exchange, body):
        if len(seen) > 1:
            return await send_events(exchange, WHOLE_STREAM)
        if start:
            await send_events(exchange, start, end=False)
        return await asyncio.Future()

    async with endpoint(answer) as (url, seen), proxied(folder, base_url=url, model_stall_sec=0.5) as rig:
        assert "Done" in await rig.streamed()
    assert list(causes(rig)) == ["stall"]
    assert rig.proxy.unrecovered_fault("agent") is None


async def test_a_stream_that_stalls_midway_is_cut_so_that_the_agent_retries(folder):
    async def answer(exchange, body):
        await send_events(exchange, [piece(content="Half")], end=False)
        await asyncio.Future()

    async with endpoint(answer) as (url, _), proxied(folder, base_url=url, model_stall_sec=0.5) as rig:
        text = await rig.streamed()
        assert "Half" in text and text.endswith(CUT)
        assert "stalled" in str(rig.proxy.unrecovered_fault("agent"))


@pytest.mark.parametrize(("has_answered", "tries"), [(True, 3), (False, 2)])
async def test_keep_alives_without_content_end_as_a_fault(folder, monkeypatch, has_answered, tries):
    monkeypatch.setattr(stalls, "_LEAST_SILENCE_SEC", 0)

    async def answer(exchange, body):
        await exchange.start_stream()
        while True:
            await exchange.write(b": still here\n\n")
            await asyncio.sleep(0.02)

    async with endpoint(answer) as (url, seen), proxied(folder, base_url=url, time_limit_sec=0.3) as rig:
        if has_answered:
            EndpointStatus(folder.parent, url.removeprefix("http://"), "some-model").on_answer(time.time())
        await rig.streamed()
        assert "stalled" in str(await halt_of(rig))
    assert len(seen) == tries


def test_the_limit_on_silence_doubles_up_to_the_agents_own():
    limits, tries = stalls.StallLimits(300, agent_limit_sec=900), []
    while not limits.exhausted:
        tries.append(limits.silence_sec(streamed=True))
        limits.on_stall(tries[-1])
    assert tries == [300, 600, 900]
    limits.on_answer()
    assert (limits.silence_sec(streamed=True), limits.silence_sec(streamed=False)) == (300, 900)


async def test_an_agent_that_gives_up_on_a_silent_call_has_met_a_fault(folder, monkeypatch):
    monkeypatch.setattr(relay, "_GAVE_UP_AFTER_SEC", 0)

    async def answer(exchange, body):
        await (exchange.reply(200, completion()) if len(seen) == 1 else asyncio.Future())

    async with endpoint(answer) as (url, seen), proxied(folder, base_url=url) as rig:
        await rig.chat()
        call = asyncio.create_task(rig.chat())
        while len(seen) < 2:
            await asyncio.sleep(0.01)
        call.cancel()
        while rig.route.busy():
            await asyncio.sleep(0.01)
        assert isinstance(rig.proxy.unrecovered_fault("agent"), ProviderError)


@pytest.mark.parametrize("trouble", ["rate-limit", "unavailable", "stall", "slow start"])
async def test_a_time_limit_does_not_end_while_the_provider_keeps_a_call_waiting(
    folder, trouble, monkeypatch
):
    monkeypatch.setattr(retries, "_SUSPECT_SILENCE_SEC", 0)
    monkeypatch.setattr(retries, "_UNEXPLAINED_SILENCE_SEC", 0.2)

    async def answer(exchange, body):
        if len(seen) == 2 and trouble == "rate-limit":
            return await exchange.reply(429, {}, {"retry-after": "1"})
        if len(seen) == 2:
            await asyncio.sleep(60 if trouble == "stall" else 1)
        if len(seen) == 2 and trouble == "unavailable":
            return await exchange.reply(504, {})
        return await exchange.reply(200, completion())

    settings = {"model_retry_sec": 60, "model_stall_sec": 0.5}
    async with endpoint(answer) as (url, seen), proxied(folder, base_url=url, **settings) as rig:
        await rig.chat()
        call = asyncio.create_task(rig.chat())
        while len(seen) < 2:
            await asyncio.sleep(0.01)
        await rig.route.sleep_besides_waits(0.5)
        assert (await asyncio.wait_for(call, 0.2)).status_code == 200
    assert list(causes(rig)) == ["stall" if trouble == "slow start" else trouble]


async def test_a_side_call_that_waits_beside_the_work_earns_no_time(folder):
    async def answer(exchange, body):
        if body.get("tools"):
            return await exchange.reply(200, completion())
        return await exchange.reply(429, {}, {"retry-after": "50"})

    async with endpoint(answer) as (url, seen), proxied(folder, base_url=url) as rig:
        await rig.chat()
        title = asyncio.create_task(rig.chat(tools=False))
        while len(seen) < 2:
            await asyncio.sleep(0.01)
        await rig.chat()
        await asyncio.wait_for(rig.route.sleep_besides_waits(0.1), 20)
        title.cancel()
