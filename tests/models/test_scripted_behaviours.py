"""The scripted server's bad days, as plain HTTP shows them and as the makers' own clients understand them."""

import json
import time
from contextlib import suppress

import anthropic
import httpx2
import openai
import pytest
from google import genai
from hypothesis import given, settings, strategies as st

from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.models.dialects.wire import DIALECTS
from pytest_benchflow.models.scripted import ScriptedServer
from pytest_benchflow.models.scripted.behaviours import behaviour_definitions
from pytest_benchflow.models.scripted.script import parse_behaviour
from tests.support.manual import DOCS, command

HELLO = [{"replies": ["Hello."]}]
#: What only the end of a good reply holds.
GOOD_END = {
    "anthropic": '"stop_reason":"end_turn"',
    "chat": '"finish_reason":"stop"',
    "responses": '"status":"completed","model"',
    "gemini": '"finishReason":"STOP"',
}
#: The behaviours that hold or refuse a connection, or give a good reply. Each has a test of its own.
TESTED_APART = {"no-reply", "stalled-stream", "connection-refused", "no-content-type", "refusal"}
TESTED_APART |= {"slow-reply", "slow-stream"}


@pytest.fixture(scope="module")
def http():
    with httpx2.Client(trust_env=False, verify=False, timeout=60) as client:
        yield client


@pytest.fixture
def ask(http):
    """Makes one call, and gives the response with as much of its body as came, in `got`."""

    def ask(server, dialect="chat", stream=True, text="Hi", **options):
        messages = [{"role": "user", "content": text}]
        method = "streamGenerateContent?alt=sse" if stream else "generateContent"
        path, body = {
            "anthropic": ("/v1/messages", {"messages": messages}),
            "chat": ("/v1/chat/completions", {"messages": messages}),
            "responses": ("/v1/responses", {"input": text}),
            "gemini": (f"/v1beta/models/m:{method}", {"contents": [{"parts": [{"text": text}]}]}),
        }[dialect]
        body |= {"model": "m", "stream": stream}
        with http.stream("POST", server.url + path, json=body, **options) as response:
            response.got, response.broke = "", None
            try:
                for piece in response.iter_text():
                    response.got += piece
            except httpx2.TransportError as error:
                response.broke = type(error)
        return response

    return ask


@pytest.fixture
def skip_time(monkeypatch):
    def skip_time(seconds):
        clock = time.monotonic
        monkeypatch.setattr(time, "monotonic", lambda: clock() + seconds)

    return skip_time


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_each_behaviour_spoils_one_reply_and_then_passes(ask, dialect, stream):
    for name in sorted(behaviour_definitions().keys() - TESTED_APART):
        with ScriptedServer(HELLO, behaviours=f"{name}:times=1,delay=0") as server:
            bodies = []
            for _ in range(3):
                try:
                    bodies.append(ask(server, dialect, stream).got)
                except httpx2.RemoteProtocolError:
                    bodies.append("")
        good = [GOOD_END[dialect] in body and (stream or body.endswith("}")) for body in bodies]
        assert good == [True, False, True], (name, bodies[1])
        assert "$" not in bodies[1], name
        assert [request.behaviour for request in server.requests] == [None, name, None]
        assert server.billed.calls == (3 if name == "aborted-reply" else 2), name


def test_anthropics_client_understands_the_errors():
    def error_of(behaviour, max_retries=0):
        with (
            ScriptedServer(HELLO, behaviours=behaviour + ",after=0") as server,
            anthropic.Anthropic(base_url=server.url, api_key="fake", max_retries=max_retries) as client,
            pytest.raises(anthropic.APIStatusError) as raised,
        ):
            messages = [{"role": "user", "content": "Hi"}]
            list(client.messages.create(model="m", max_tokens=9, messages=messages, stream=True))
        return raised.value.status_code, raised.value.body["error"]["type"], len(server.requests)

    assert error_of("overloaded:") == (529, "overloaded_error", 1)
    assert error_of("overloaded-mid-stream:") == (200, "overloaded_error", 1)
    assert error_of("rate-limit:retry_after=0", max_retries=1) == (429, "rate_limit_error", 2)
    assert error_of("server-error-final:", max_retries=1) == (500, "api_error", 1)
    assert error_of("wrong-key:") == (401, "authentication_error", 1)


def test_openais_client_understands_the_errors():
    behaviours = [f"{name}:after=0,times=1" for name in ("no-credit", "overloaded-mid-stream", "overflow")]
    with (
        ScriptedServer(HELLO, behaviours=behaviours) as server,
        openai.OpenAI(base_url=server.url, api_key="fake", max_retries=0) as client,
    ):
        for code in ("credit_balance_exhausted", "server_is_overloaded", "context_length_exceeded"):
            with pytest.raises(openai.APIError) as raised:
                list(client.chat.completions.create(model="m", messages=[], stream=True))
            assert raised.value.code == code


def test_googles_client_understands_a_rate_limit():
    with ScriptedServer(HELLO, behaviours="rate-limit:after=0,retry_after=26") as server:
        client = genai.Client(api_key="fake", http_options={"base_url": server.url})
        with pytest.raises(genai.errors.ClientError) as raised:
            client.models.generate_content(model="m", contents="Hi")
    assert (raised.value.code, raised.value.status) == (429, "RESOURCE_EXHAUSTED")
    assert raised.value.details["error"]["details"][-1]["retryDelay"] == "26s"


def test_a_limit_inside_a_responses_stream_says_how_long_to_wait(ask):
    with ScriptedServer(HELLO, behaviours="rate-limit-in-stream:after=0,retry_after=11") as server:
        lines = ask(server, "responses").got.splitlines()
    events = [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: ")]
    assert [event["type"] for event in events] == ["response.created", "error", "response.failed"]
    error = events[-1]["response"]["error"]
    assert error["code"] == "rate_limit_exceeded" and error["message"].endswith("try again in 11s.")


def test_a_timed_behaviour_starts_after_some_replies_and_ends_by_the_clock(ask, skip_time):
    with ScriptedServer({"rules": HELLO, "behaviours": [{"name": "outage", "after": 2}]}) as server:
        statuses = []
        for seconds in (0, 1000, 1000, 60, 61):
            skip_time(seconds)
            statuses.append(ask(server).status_code)
    assert statuses == [200, 200, 503, 503, 200]


def test_a_reply_can_have_a_behaviour_of_its_own(ask):
    rules = [{"match": "Go", "replies": [{"text": "Gone.", "behaviour": "rate-limit:times=2"}]}]
    with ScriptedServer(rules) as server:
        responses = [ask(server, text=text) for text in ("Go", "Other", "Go", "Go")]
    assert [response.headers.get("retry-after") for response in responses] == ["5", None, "5", None]
    assert "Gone." in responses[-1].got


def test_connections_are_refused_until_the_server_is_back(ask, skip_time):
    with ScriptedServer(HELLO, behaviours="connection-refused:seconds=600") as server:
        assert ask(server).status_code == 200
        with pytest.raises(httpx2.TransportError):
            ask(server)
        with pytest.raises(httpx2.ConnectError):
            while True:
                with suppress(httpx2.ReadError, httpx2.RemoteProtocolError):
                    ask(server)
        while len(server.requests) == 2:
            skip_time(601)
            server._loop.call_soon_threadsafe(lambda: None)  # Wakes the loop, to see the new time.
            time.sleep(0.02)
            with suppress(httpx2.ConnectError):
                assert ask(server).status_code == 200


def test_silence_and_a_stall_hold_the_connection_until_the_caller_leaves(ask):
    patience = httpx2.Timeout(60, read=0.5)
    with ScriptedServer(HELLO, behaviours=["no-reply:after=0", "stalled-stream:after=0"]) as server:
        with pytest.raises(httpx2.ReadTimeout):
            ask(server, timeout=patience)
        stalled = ask(server, timeout=patience)
        assert ("Hello." in stalled.got, stalled.broke) == (True, httpx2.ReadTimeout)
        assert ask(server).got.endswith("[DONE]\n\n")


def test_a_slow_reply_is_whole_and_is_billed_only_if_the_caller_waits(ask):
    behaviours = ["slow-stream:after=0", "slow-stream:after=0,delay=0.01", "slow-reply:delay=0.01"]
    with ScriptedServer(HELLO, behaviours=behaviours) as server:
        left = ask(server, timeout=httpx2.Timeout(60, read=0.5))
        assert "Hello." in left.got and GOOD_END["chat"] not in left.got
        for dialect in ("anthropic", "chat"):
            whole = ask(server, dialect).got
            assert whole.count("Hello.") == 1 and GOOD_END[dialect] in whole
    assert [request.behaviour for request in server.requests] == ["slow-stream", "slow-stream", "slow-reply"]
    assert server.billed.calls == 2


def test_a_cut_stream_breaks_its_connection_and_an_unfinished_one_does_not(ask):
    with ScriptedServer(HELLO, behaviours=["cut-stream:after=0", "unfinished-stream:after=0"]) as server:
        assert [ask(server).broke for _ in range(2)] == [httpx2.RemoteProtocolError, None]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_stream_with_no_content_type_and_a_refusal_are_whole_replies(ask, dialect):
    with ScriptedServer(HELLO, behaviours=["no-content-type:after=0,times=1", "refusal"]) as server:
        untyped, refusal = ask(server, dialect), ask(server, dialect)
    assert "content-type" not in untyped.headers and GOOD_END[dialect] in untyped.got
    assert any(word in refusal.got for word in ('"refusal"', '"content_filter"', '"SAFETY"'))
    assert server.billed.calls == 2


def test_all_callers_share_the_tokens_of_a_minute_and_only_replies_are_billed(ask, http, skip_time):
    text = "four" * 4000
    with ScriptedServer(HELLO, tokens_per_minute=5000) as server:
        first = ask(server, "chat", stream=False, text=text)
        refused = ask(server, "anthropic", text=text)
        assert refused.status_code == 429 and "5000 input tokens per minute" in refused.got
        assert int(refused.headers["anthropic-ratelimit-tokens-remaining"]) < 4000
        skip_time(int(refused.headers["retry-after"]))
        assert ask(server, "anthropic", text=text).status_code == 200
        skip_time(60)
        assert ask(server, text=text * 2).status_code == 200
        billed = http.get(f"{server.url}/billed").json()
    assert 4000 < json.loads(first.got)["usage"]["prompt_tokens"] < 4200
    assert (billed["calls"], billed["output_tokens"]) == (3, 60) and 16_000 < billed["input_tokens"] < 16_600


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--behaviour=overloded"], "Did you mean overloaded?"),
        (["--behaviour=outage:30"], "'30' has no value"),
        (["--behaviour=outage:secs=3"], "secs: is not a known key"),
        (["--behaviour=outage:seconds=nan"], "seconds: "),
        (["--behaviour=connection-refused:times=2"], "Give it seconds"),
        (["--tokens-per-minute=0"], "out of range"),
    ],
)
def test_a_bad_behaviour_is_named(capsys, options, words):
    code, output = command(capsys, "scripted-server", "--port=0", *options)
    assert code != 0 and words in output


KEYS = st.sampled_from(["after", "times", "seconds", "retry_after", "retry-after", "delay", "name", ""])
SETTINGS = st.tuples(KEYS, (st.floats() | st.integers()).map(str) | st.text()).map("=".join)


@settings(derandomize=True, deadline=None)
@given(st.sampled_from(sorted(behaviour_definitions())) | st.text(), st.lists(SETTINGS, max_size=3))
def test_any_text_is_a_behaviour_or_a_clear_error(name, fields):
    with suppress(ConfigError):
        behaviour = parse_behaviour(f"{name}:{','.join(fields)}")
        assert behaviour.definition.action and (behaviour.seconds is None or behaviour.seconds > 0)


def test_the_command_and_the_manual_list_every_behaviour(capsys):
    _, output = command(capsys, "scripted-server", "--list-behaviours")
    assert [line.split()[0] for line in output.splitlines()] == list(behaviour_definitions())
    page = (DOCS / "replay.md").read_text()
    for name, definition in behaviour_definitions().items():
        assert f"| `{name}` | {definition.description} | {definition.length} |" in page
