"""The proxy logs a reply in time, and answers from that log whatever it did to the call."""

import asyncio
import json
import random
from pathlib import Path

import pytest

from pytest_benchflow.core.continuation import EarlierLogs
from pytest_benchflow.core.journal import Journal
from pytest_benchflow.core.model_call import read_calls
from pytest_benchflow.models.dialects.replies import ModelTurn, build_reply
from pytest_benchflow.models.dialects.streams import events_of
from pytest_benchflow.models.proxy.logged_entries import count_turns
from pytest_benchflow.models.scripted import ScriptedServer
from tests.support.models import completion, endpoint, proxied, send_events

FIRST_RELEASE = Path(__file__).parents[1] / "releases/f05847e"


@pytest.fixture
def earlier(tmp_path):
    """An earlier attempt's folder."""
    return tmp_path / "job" / "earlier"


@pytest.mark.parametrize(("dialect", "end"), [("anthropic", "message_stop"), ("chat", "[DONE]")])
async def test_a_reply_is_on_disk_before_its_caller_has_its_end(folder, dialect, end):
    seen_end, logged = asyncio.Event(), []

    async def answer(exchange, _):
        events = [*events_of(dialect, build_reply(dialect, ModelTurn("m", "ok"))), "[DONE]"]
        await send_events(exchange, events, end=False)
        await seen_end.wait()
        await exchange.end_stream()

    def on_end():
        logged.append([call.ok for call in read_calls(folder)])
        seen_end.set()

    async with endpoint(answer) as (url, _), proxied(folder, base_url=url, dialect=dialect) as rig:
        await rig.streamed(dialect, on={end: on_end})
    assert logged[0] == [True]
    assert len(rig.calls) == 1


async def test_a_request_that_the_endpoint_had_repaired_is_recognised(folder, earlier):
    async def answer(exchange, body):
        if any(message["role"] == "system" for message in body["messages"]):
            return await exchange.reply(400, {"error": {"message": "System role not supported"}})
        return await exchange.reply(200, completion("paid for"))

    messages = [{"role": "system", "content": "Be brief."}, "hi"]
    async with endpoint(answer) as (url, seen):
        async with proxied(earlier, base_url=url) as rig:
            await rig.chat(*messages)
        async with proxied(folder, base_url=url, earlier_logs=EarlierLogs([earlier])) as rig:
            assert "paid for" in (await rig.chat(*messages)).text
    assert (len(seen), rig.calls[0].request["messages"]) == (2, seen[1].body["messages"])


async def test_signed_thinking_comes_back_as_it_was_signed(folder, earlier):
    old, new = "/tmp/tmp.Ab3dEf9hIj", "/tmp/tmp.zzQ81kLmno"
    thinking = {"type": "thinking", "thinking": f"Look at {old}", "signature": "c2lnbmVk"}
    call = {"type": "tool_use", "id": "t2", "name": "bash", "input": {"command": f"cat {old}"}}

    async def answer(exchange, _):
        await exchange.reply(200, build_reply("anthropic", ModelTurn("m")) | {"content": [thinking, call]})

    def conversation(path):
        result = {"type": "tool_result", "tool_use_id": "t1", "content": path}
        return [
            {"role": "user", "content": "hi"},
            {"role": "assistant", "content": [call | {"id": "t1", "input": {"command": "mktemp"}}]},
            {"role": "user", "content": [result]},
        ]

    async with endpoint(answer) as (url, seen):
        settings = {"base_url": url, "dialect": "anthropic"}
        async with proxied(earlier, **settings) as rig:
            await rig.messages(messages=conversation(old))
        async with proxied(folder, earlier_logs=EarlierLogs([earlier]), **settings) as rig:
            reply = (await rig.messages(messages=conversation(new))).json()
    assert (len(seen), reply["content"]) == (1, [thinking, call | {"input": {"command": f"cat {new}"}}])


async def test_subagents_and_side_calls_come_in_any_order_and_a_new_one_is_no_difference(folder, earlier):
    async def answer(exchange, body):
        await exchange.reply(200, completion(f"About {body['messages'][0]['content']}"))

    calls = [(f"subagent {name}", True) for name in "abc"] + [("a title", False), ("a summary", False)]
    async with endpoint(answer) as (url, seen):
        async with proxied(earlier, base_url=url) as rig:
            for text, tools in calls:
                await rig.chat(text, tools=tools)
        async with proxied(folder, base_url=url, earlier_logs=EarlierLogs([earlier])) as rig:
            for text, tools in [("subagent d", True), *random.Random(0).sample(calls, len(calls))]:
                assert f"About {text}" in (await rig.chat(text, tools=tools)).text
    assert (len(seen), rig.proxy.continued.calls, rig.proxy.continued.went_live_at) == (6, 5, None)


@pytest.mark.parametrize("purpose", ["judge", "user"])
async def test_a_judge_or_a_user_is_answered_only_about_the_same_work(folder, earlier, purpose):
    with ScriptedServer() as server:
        async with proxied(earlier, base_url=server.url, purpose=purpose) as rig:
            await rig.chat("The answer is 42", tools=False)
        async with proxied(
            folder, base_url=server.url, purpose=purpose, earlier_logs=EarlierLogs([earlier])
        ) as rig:
            for text in ("The answer is 43", "The answer is 42", "The answer is 42"):
                await rig.chat(text, tools=False)
    assert [call.continued_from is not None for call in rig.calls] == [False, True, False]
    assert rig.proxy.judge_usage.calls == server.billed.calls == 3


@pytest.mark.parametrize(
    ("reply", "status", "asked"),
    [
        ({"status": 400, "text": "prompt is too long: 9 tokens > 8 maximum"}, 400, 1),
        ({"refuse": True}, 200, 1),
        ({"status": 400}, 200, 2),
        ({"status": 500}, 200, 2),
    ],
    ids=["overflow", "refusal", "rejected", "outage"],
)
async def test_only_the_models_own_failures_are_repeated(folder, earlier, reply, status, asked):
    with ScriptedServer([{"replies": [reply | {"times": 1}, "Fine."]}]) as server:
        async with proxied(earlier, base_url=server.url, dialect="chat", model_retry_sec=0) as rig:
            await rig.chat()
        async with proxied(folder, base_url=server.url, earlier_logs=EarlierLogs([earlier])) as rig:
            assert (await rig.chat()).status_code == status
    fault = rig.proxy.unrecovered_fault("agent")
    assert (len(server.requests), bool(fault and fault.graded)) == (asked, asked == 1)


async def test_a_log_of_the_first_release_answers_its_own_requests(folder):
    logged = next(file.parents[1] for file in sorted(FIRST_RELEASE.rglob("llm.jsonl")) if file.stat().st_size)
    calls = [call for call in read_calls(logged) if call.ok and call.purpose == "agent"]
    path = {"anthropic": "/v1/messages", "chat": "/v1/chat/completions", "responses": "/v1/responses"}
    with ScriptedServer() as server:
        settings = {"model": calls[0].model, "base_url": server.url, "earlier_logs": EarlierLogs([logged])}
        async with proxied(folder, **settings) as rig:
            for call in calls:
                reply = await rig.http.post(path[call.dialect], json=call.request | {"stream": False})
                assert reply.json() == call.response
    assert (server.requests, rig.proxy.usage.calls) == ([], len(calls))


async def test_no_damage_to_a_line_stops_the_log_from_being_read(folder, earlier):
    with ScriptedServer() as server:
        async with proxied(earlier, base_url=server.url) as rig:
            await rig.chat()
    line = json.loads(rig.calls[0].model_dump_json())
    chance = random.Random(0)
    junk = [None, 3, "x", [], [[]], {}, {"messages": 3}, {"choices": [3]}, "2020-01-01T00:00:00"]
    for _ in range(300):
        damage = {chance.choice(list(line)): chance.choice(junk) for _ in range(2)}
        Journal(folder).append("trajectory/llm.jsonl", line | damage)
    assert 1 <= count_turns(folder) <= 300
