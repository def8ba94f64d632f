"""Which failures are the provider's, and which of them stop a rollout at once."""

import asyncio
import socket
import time

import pytest

from pytest_benchflow.core.errors import AgentError, ProviderError
from pytest_benchflow.models.dialects.failures import classify, retry_after
from pytest_benchflow.models.proxy.client import complete
from pytest_benchflow.models.scripted import ScriptedServer
from tests.support.models import CUT, completion, endpoint, halt_of, more_events, piece, proxied, send_events


def script(*replies):
    """A server that gives these replies to the prompt "hi"."""
    return ScriptedServer([{"match": "hi", "replies": list(replies)}])


@pytest.mark.parametrize(
    ("reply", "words", "retryable"),
    [
        ({"status": 401}, "refused the key", False),
        ({"status": 404}, "no such model", False),
        ({"status": 429, "code": "insufficient_quota"}, "quota is spent", False),
        ({"status": 429}, "rate limit", True),
        ({"status": 429, "retry_after": 3600}, "rate limit", True),
        ({"status": 529}, "gave no answer", True),
        ({"cut": True}, "gave no answer", True),
    ],
)
async def test_a_lasting_fault_halts_after_one_call(folder, reply, words, retryable):
    with script(reply) as server:
        async with proxied(folder, base_url=server.url) as rig:
            assert (await rig.chat()).status_code == reply.get("status", 502)
            fault = await halt_of(rig)
    assert isinstance(fault, ProviderError)
    assert words in str(fault)
    assert fault.retryable is retryable
    assert (len(server.requests) > 1) is (retryable and "retry_after" not in reply)
    assert rig.proxy.usage is None
    assert not rig.calls[0].ok


async def test_a_dead_endpoint_halts(folder):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        async with proxied(folder, base_url=f"http://127.0.0.1:{unused.getsockname()[1]}") as rig:
            await rig.messages()
            assert "gave no answer" in str(await halt_of(rig))


async def test_an_agent_on_its_default_model_is_halted_on_its_third_try(folder):
    with script({"status": 401}) as server:
        async with proxied(folder, model=None, base_url=server.url) as rig:
            for _ in range(3):
                assert await halt_of(rig) is None
                await rig.chat(model="its-own")
                assert isinstance(rig.proxy.unrecovered_fault("agent"), ProviderError)
            assert await halt_of(rig)


async def test_a_blip_is_retried_and_retry_after_is_honoured(folder):
    with script(
        {"status": 503, "times": 1}, {"status": 429, "retry_after": 1, "times": 1}, "Fine."
    ) as server:
        async with proxied(folder, base_url=server.url, model_retry_sec=30) as rig:
            start = time.monotonic()
            assert "Fine." in (await rig.chat()).text
            assert time.monotonic() - start >= 1
    assert rig.proxy.unrecovered_fault("agent") is None
    assert [call.attempts for call in rig.calls] == [3]


@pytest.mark.parametrize("side", [{"tools": False}, {"model": "small-model"}])
async def test_failed_side_calls_are_no_fault(folder, side):
    rules = [{"match": "title", "replies": [{"status": 403}]}]
    with ScriptedServer(rules) as server:
        async with proxied(folder, base_url=server.url) as rig:
            await rig.chat("title", **side)
            await rig.chat("work")
            for _ in range(4):
                assert (await rig.chat("title", **side)).status_code == 403
    assert rig.proxy.unrecovered_fault("agent") is None
    assert rig.calls[-1].side


@pytest.mark.parametrize("path", ["/v1/embeddings", "/v1/chat/completions"])
async def test_any_failed_request_explains_a_crash_until_the_next_answer(folder, path):
    with ScriptedServer([{"match": "title", "replies": [{"status": 403}]}]) as server:
        async with proxied(folder, base_url=server.url) as rig:
            await rig.chat("work")
            await rig.http.post(path, json={"messages": [{"role": "user", "content": "title"}]})
            assert rig.proxy.unrecovered_fault("agent") is None
            assert not rig.proxy.unrecovered_fault("agent", "crashed").graded
            await rig.chat("work")
            assert rig.proxy.unrecovered_fault("agent", "crashed") is None


async def test_an_answer_to_a_parallel_call_does_not_excuse_a_crash(folder):
    failed = asyncio.Event()

    async def answer(exchange, body):
        if len(seen) > 1:
            return await exchange.reply(400, {})
        await failed.wait()
        return await exchange.reply(200, completion())

    async with endpoint(answer) as (url, seen), proxied(folder, base_url=url) as rig:
        slow = asyncio.create_task(rig.chat())
        while not seen:
            await asyncio.sleep(0.01)
        await rig.chat()
        failed.set()
        await slow
        assert isinstance(rig.proxy.unrecovered_fault("agent", "crashed"), ProviderError)


@pytest.mark.parametrize(("tries", "is_fault"), [(3, False), (4, True)])
async def test_a_timeout_is_the_agents_unless_it_was_stuck_on_a_side_call(folder, tries, is_fault):
    rules = [
        {"match": "title", "replies": [{"status": 503}]},
        {"match": "work", "replies": [{"shell": "ls"}]},
    ]
    with ScriptedServer(rules) as server:
        async with proxied(folder, base_url=server.url, model_retry_sec=0) as rig:
            await rig.chat("work")
            for _ in range(tries):
                await rig.chat("title", tools=False)
            assert (rig.proxy.unrecovered_fault("agent", "timed-out") is not None) is is_fault


@pytest.mark.parametrize(
    ("first", "second", "is_fault"), [("stop", None, True), (None, None, False), ("stop", "tool_calls", True)]
)
async def test_a_stream_that_is_cut_short_and_closed_politely_is_a_fault(folder, first, second, is_fault):
    async def answer(exchange, body):
        await send_events(
            exchange, [piece(first if len(seen) == 1 else second, content="Next I wi"), "[DONE]"]
        )

    async with endpoint(answer) as (url, seen), proxied(folder, base_url=url) as rig:
        await rig.streamed()
        await rig.streamed()
        assert (rig.proxy.unrecovered_fault("agent") is not None) is is_fault


async def test_a_final_answer_that_is_asked_for_without_tools_is_needed(folder):
    with ScriptedServer([{"match": "Sum up", "replies": [{"status": 402}]}]) as server:
        async with proxied(folder, base_url=server.url) as rig:
            turn = (await rig.chat("work")).json()["choices"][0]["message"]
            await rig.chat("work", turn, "Sum up", tools=False)
            assert "quota is spent" in str(rig.proxy.unrecovered_fault("agent"))


async def test_stopping_in_mid_work_after_a_failed_summary_is_the_providers_fault(folder):
    rules = [
        {"match": "summarise", "replies": [{"status": 429}]},
        {"match": "work", "replies": [{"shell": "ls"}]},
    ]
    with ScriptedServer(rules) as server:
        async with proxied(folder, base_url=server.url) as rig:
            await rig.chat("work")
            await rig.chat("summarise", tools=False)
            assert await halt_of(rig) is None
            assert isinstance(rig.proxy.unrecovered_fault("agent"), ProviderError)
            await rig.chat("work")
            assert rig.proxy.unrecovered_fault("agent") is None


@pytest.mark.parametrize("dialect", ["anthropic", "chat", "responses", "gemini"])
@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        ({"refuse": True, "text": "No."}, "agent-refusal"),
        ({"status": 400, "text": "prompt is too long: 9 > 8"}, "agent-overflow"),
    ],
)
async def test_a_refusal_or_overflow_is_the_agents_own_end(folder, dialect, reply, kind):
    with script(reply) as server:
        async with proxied(folder, speaks="anthropic", base_url=server.url, dialect=dialect) as rig:
            for _ in range(3):
                answer = await rig.messages(stream=True)
            assert ("prompt is too long" if "status" in reply else '"refusal"') in answer.text
            assert await halt_of(rig) is None
            fault = rig.proxy.unrecovered_fault("agent")
            assert (type(fault), fault.kind) == (AgentError, kind)
            await rig.messages("shorter")
            assert rig.proxy.unrecovered_fault("agent") is None


@pytest.mark.parametrize("ending", [[], [{"error": {"message": "Overloaded", "type": "overloaded_error"}}]])
@pytest.mark.parametrize("speaks", ["chat", "anthropic"])
async def test_a_broken_stream_is_a_fault_unless_the_agent_recovers(folder, ending, speaks):
    async def answer(exchange, body):
        await send_events(exchange, [piece(content="Half")], end=False)
        await half_seen.wait()
        await more_events(exchange, [piece("stop"), "[DONE]"] if len(seen) > 1 else ending)

    half_seen = asyncio.Event()
    async with endpoint(answer) as (url, seen), proxied(folder, base_url=url, dialect="chat") as rig:
        text = await rig.streamed(speaks, on={"Half": half_seen.set})
        assert ('"error"' in text) is (speaks == "anthropic" or bool(ending))
        assert await halt_of(rig) is None
        assert isinstance(rig.proxy.unrecovered_fault("agent"), ProviderError)
        await rig.streamed(speaks)
        assert rig.proxy.unrecovered_fault("agent") is None


async def test_streams_that_always_break_halt(folder):
    async def answer(exchange, body):
        await send_events(exchange, [piece(content="Half")], end=False)

    async with endpoint(answer) as (url, _), proxied(folder, base_url=url, model_retry_sec=0) as rig:
        for _ in range(3):
            assert await halt_of(rig) is None
            assert (await rig.streamed()).endswith(CUT)
        assert "broke off" in str(await halt_of(rig))


@pytest.mark.parametrize(
    "body", [completion("", usage=None), b"<html>Sign in</html>", {"choices": [{"message": 1}]}]
)
async def test_a_200_with_no_reply_in_it_is_a_fault(folder, body):
    async with (
        endpoint(lambda exchange, _: exchange.reply(200, body)) as (url, _),
        proxied(folder, base_url=url) as rig,
    ):
        assert (await rig.chat()).status_code == 502
        assert isinstance(await halt_of(rig), ProviderError)


@pytest.mark.parametrize("tokens", [0, 900])
async def test_an_empty_stream_is_a_fault_unless_the_model_spent_tokens_on_it(folder, tokens):
    usage = {"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": tokens}}
    async with (
        endpoint(lambda exchange, _: send_events(exchange, [piece("stop"), usage, "[DONE]"])) as (url, _),
        proxied(folder, base_url=url) as rig,
    ):
        assert (await rig.chat(stream=True)).status_code == (200 if tokens else 502)
        assert ("empty" in str(rig.proxy.unrecovered_fault("agent"))) is (not tokens)


async def test_an_endpoint_that_never_speaks_is_a_fault_and_hanging_up_frees_it(folder):
    freed = asyncio.Event()

    async def answer(exchange, body):
        try:
            await asyncio.Future()
        finally:
            freed.set()

    async with endpoint(answer) as (url, seen), proxied(folder, base_url=url, model_retry_sec=0) as rig:
        call = asyncio.create_task(rig.chat())
        while not seen:
            await asyncio.sleep(0.01)
        assert rig.route.busy()
        call.cancel()
        await asyncio.wait_for(freed.wait(), 30)
    assert not rig.route.busy()
    assert "sent nothing" in str(rig.proxy.unrecovered_fault("agent"))
    assert rig.calls[0].error.kind == "cancelled"


async def test_a_call_that_is_cancelled_midway_keeps_the_tokens_reported_so_far(folder):
    async def answer(exchange, body):
        start = {"type": "message_start", "message": {"usage": {"input_tokens": 700, "output_tokens": 1}}}
        text = {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": "So"}}
        await send_events(exchange, [start, text], end=False)
        await asyncio.Future()

    async with (
        endpoint(answer) as (url, _),
        proxied(folder, base_url=url, dialect="anthropic") as rig,
        rig.http.stream("POST", "/v1/messages", json={"messages": [], "stream": True}) as reply,
    ):
        assert "message_start" in await anext(reply.aiter_text())
    assert (rig.proxy.usage.input_tokens, rig.calls[0].error.kind) == (700, "cancelled")


async def test_a_rate_limit_in_mid_work_is_the_providers_fault(folder):
    with script({"shell": "ls"}, {"status": 429}) as server:
        async with proxied(folder, base_url=server.url, model_retry_sec=0) as rig:
            turn = (await rig.chat()).json()["choices"][0]["message"]
            result = {"role": "tool", "tool_call_id": turn["tool_calls"][0]["id"], "content": "a"}
            assert (await rig.chat("hi", turn, result)).status_code == 429
            assert isinstance(await halt_of(rig), ProviderError)
    assert rig.proxy.usage.calls == 1


async def test_a_judge_gets_text_or_an_error_that_is_not_the_agents(folder):
    rules = [{"match": "rude", "replies": [{"refuse": True}]}, {"match": "key", "replies": [{"status": 401}]}]
    with ScriptedServer({"rules": rules, "default": "PASS"}) as server:
        settings = {"base_url": server.url, "dialect": "anthropic", "sampling": {"temperature": 2}}
        async with proxied(folder, purpose="judge", **settings) as rig:
            assert await complete(rig.route, "Grade it", system="You judge.") == "PASS"
            for prompt, words in [("rude", "declined"), ("key", "refused the key")]:
                with pytest.raises(ProviderError, match=words):
                    await complete(rig.route, prompt)
            assert await halt_of(rig) is None
    assert (rig.proxy.usage, rig.proxy.judge_usage.calls) == (None, 2)
    assert "temperature" not in server.requests[0].body


@pytest.mark.parametrize(
    ("status", "error", "kind"),
    [
        (400, {"code": "context_length_exceeded"}, "overflow"),
        (400, {"type": "exceed_context_size_error", "code": 400}, "overflow"),
        (400, {"message": "The input token count (9) exceeds the maximum"}, "overflow"),
        (400, {"message": "Bad", "details": [{"reason": "API_KEY_INVALID"}]}, "auth"),
        (400, {"message": "Your credit balance is too low to access the API"}, "quota"),
        (400, {"code": "content_filter"}, "refusal"),
        (400, "plain words", "request"),
        (429, {"message": "Too many tokens for your context window tier"}, "rate-limit"),
        (None, {"type": "overloaded_error"}, "unavailable"),
        (None, {"code": 429}, "rate-limit"),
    ],
)
def test_errors_are_told_apart(status, error, kind):
    assert classify(status, {"error": error}).kind == kind


def test_retry_after_in_each_spelling():
    assert retry_after({"retry-after": "Wed, 21 Oct 2015 07:28:00 GMT"}, None) == 0
    assert retry_after({}, {"error": {"details": [{"retryDelay": "7.5s"}]}}) == 7.5
    assert retry_after({"retry-after": "soon"}, None) is None
