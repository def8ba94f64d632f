"""An untranslated caller gets what the endpoint sent, and no caller's orders are changed by redaction."""

import asyncio
import json

import pytest
from hypothesis import given, settings, strategies as st

from pytest_benchflow.models.dialects import sse
from pytest_benchflow.models.scripted import ScriptedServer
from tests.support.models import completion, endpoint, piece, proxied, send_events

HEADERS = {"x-should-retry": "false", "x-served-by": "node-7", "openai-model": "m"}
CREATED = b'event: response.created\ndata: {"type": "response.created", "response": {}}\n\n'


def failed(code):
    response = {"status": "failed", "error": {"code": code, "message": "Its own words."}}
    return CREATED + b"data: %s\n\n" % json.dumps({"type": "response.failed", "response": response}).encode()


def chat_stream(*events):
    return b"".join(b"data:%s\r\n\r\n" % json.dumps(event, indent=None).encode() for event in events)


def calling(command):
    function = {"name": "bash", "arguments": json.dumps({"command": command})}
    message = {"role": "assistant", "tool_calls": [{"id": "c", "type": "function", "function": function}]}
    return completion() | {"choices": [{"index": 0, "message": message, "finish_reason": "tool_calls"}]}


@pytest.mark.parametrize(
    ("path", "status", "content_type", "data"),
    [
        ("/responses", 200, "text/event-stream", failed("cyber_policy")),
        ("/responses", 200, "text/event-stream", failed("rate_limit_exceeded")),
        (
            "/chat/completions",
            200,
            "text/event-stream; charset=utf-8",
            b": hi\n\n" + chat_stream(piece("stop", content="é")),
        ),
        ("/chat/completions", 429, "application/json", b'[ {"error": {"code": 429, "message": "Slow"}} ]'),
        ("/chat/completions", 502, "text/html", b"<h1>Bad gateway</h1>"),
        ("/messages", 400, "application/json", b'{"error":  {"message": "maximum context length is 9"}}'),
    ],
)
async def test_the_endpoints_own_bytes_and_headers_are_passed_on(folder, path, status, content_type, data):
    headers = HEADERS | {"content-type": content_type}
    async with (
        endpoint(lambda exchange, _: exchange.reply(status, data, headers)) as (url, _),
        proxied(folder, base_url=f"{url}/v1{path}", model_retry_sec=0) as rig,
    ):
        reply = await rig.http.post(f"/v1{path}", json={"model": "some-model", "stream": True})
    assert (reply.status_code, reply.content) == (status, data)
    assert headers.items() <= dict(reply.headers).items()


@pytest.mark.parametrize("dialect", ["chat", "anthropic"])
async def test_half_a_surrogate_pair_and_a_huge_number_get_through(folder, dialect):
    body = {"model": "m", "messages": [{"role": "user", "content": f"cut \ud83d {2**80}"}], "seed": 2**80}
    with ScriptedServer() as server:
        async with proxied(folder, base_url=server.url, dialect=dialect) as rig:
            reply = await rig.http.post("/v1/chat/completions", content=json.dumps(body))
    assert reply.status_code == 200
    assert f"cut \\ud83d {2**80}" in json.dumps(server.requests[0].body)
    assert f"cut ? {2**80}" in json.dumps(rig.calls[0].request)


async def test_a_redirect_never_leads_the_caller_round_the_proxy(folder):
    async with (
        endpoint(lambda exchange, _: exchange.reply(307, b"", {"location": "/elsewhere"})) as (url, seen),
        proxied(folder, base_url=url) as rig,
    ):
        assert "location" not in (await rig.chat()).headers
    assert len(seen) == 1


@pytest.mark.parametrize("content_type", ["", "text/plain", "application/json"])
async def test_a_stream_is_known_by_its_bytes_whatever_its_type(folder, content_type):
    data = chat_stream(piece("stop", content="Done"))
    async with (
        endpoint(lambda exchange, _: exchange.reply(200, data, {"content-type": content_type})) as (
            url,
            seen,
        ),
        proxied(folder, base_url=url) as rig,
    ):
        reply = await rig.chat(stream=True)
    assert (reply.content, reply.headers["content-type"], len(seen)) == (data, "text/event-stream", 1)


async def test_a_whole_reply_is_known_by_its_bytes_after_blank_keep_alives(folder):
    async def answer(exchange, body):
        await exchange.start_stream()
        for data in (b"\n" * 12, b" \n", json.dumps(completion()).encode()):
            await exchange.write(data)
            await asyncio.sleep(0.01)
        await exchange.end_stream()

    async with endpoint(answer) as (url, _), proxied(folder, base_url=url) as rig:
        assert (await rig.chat()).json() == completion()


@pytest.mark.parametrize("speaks", ["chat", "anthropic"])
async def test_an_event_that_is_not_json_is_a_fault_for_an_agent_that_stops_at_it(folder, speaks):
    call = calling("ls")["choices"][0]["message"]
    events = ['{"choices": [{"delta', piece("tool_calls", **call), "[DONE]"]
    async with (
        endpoint(lambda exchange, _: send_events(exchange, events)) as (url, _),
        proxied(folder, base_url=url, dialect="chat") as rig,
    ):
        await rig.streamed(speaks)
        assert "not JSON" in str(rig.proxy.unrecovered_fault("agent"))


@pytest.mark.parametrize("key", ["placeholder", "not-needed", "token-abc123", "k3y-0f-mine"])
@pytest.mark.parametrize("stream", [False, True])
async def test_a_key_that_the_model_also_writes_reaches_the_agent(folder, monkeypatch, key, stream):
    monkeypatch.setenv("BENCH_API_KEY", key)
    async with (
        endpoint(lambda exchange, _: exchange.reply(200, calling(f"echo {key}"))) as (url, _),
        proxied(folder, base_url=url) as rig,
    ):
        assert f"echo {key}" in (await rig.chat(stream=stream)).text
    assert (key in json.dumps(rig.calls[0].response)) is (key != "k3y-0f-mine")


async def test_a_replay_restores_the_secrets_in_a_tool_call_or_says_that_it_cannot(tmp_path):
    secret, tapes = 'pa"ss-0123456789', tmp_path / "tapes"

    async def answer(exchange, body):
        await exchange.reply(200, calling(f"login {secret} {rig.route.token}"))

    async with endpoint(answer) as (url, _), proxied(tmp_path / "a", base_url=url, record=tapes) as rig:
        rig.journal.redactor.add(secret)
        await rig.chat()
    assert "0123456789" not in next(tapes.iterdir()).read_text()

    async with proxied(tmp_path / "b", replay=tapes) as rig:
        rig.journal.redactor.add(secret)
        assert (await rig.chat()).json() == calling(f"login {secret} {rig.route.token}")
    async with proxied(tmp_path / "c", replay=tapes) as rig:
        assert (await rig.chat()).status_code == 400
        assert "held a secret that this run does not have" in str(rig.proxy.unrecovered_fault("agent"))


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    events=st.lists(st.dictionaries(st.sampled_from(["a", "b"]), st.text(), min_size=1), max_size=5),
    newline=st.sampled_from([b"\n", b"\r\n"]),
    start=st.sampled_from([b"", b"\xef\xbb\xbf"]),
    ends_with_blank_line=st.booleans(),
    size=st.integers(1, 40),
)
def test_events_are_read_alike_however_they_are_split(events, newline, start, ends_with_blank_line, size):
    lines = [b"data: " + json.dumps(event, ensure_ascii=False).encode() for event in events]
    data = start + (newline * 2).join(lines) + newline * 2 * ends_with_blank_line
    reader = sse.EventReader()
    chunks = [data[at : at + size] for at in range(0, len(data), size)]
    read = [each for chunk in [*chunks, b""] for each in reader.read(chunk)]
    assert b"".join(raw for raw, _ in read) == data
    assert [event for _, event in read if event] == events


@pytest.mark.parametrize(
    "data", [b'error: {"message": "No slot"}\n\n', b'event: error\ndata: {"message": "No slot"}\n\n']
)
def test_an_error_is_read_from_the_name_of_its_event_or_field(data):
    assert sse.EventReader().read(data) == [(data, {"error": {"message": "No slot"}})]
