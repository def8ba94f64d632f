"""What the proxy lets through, adds, keeps back and writes down."""

import asyncio
import gzip
import json
import subprocess
import sys

import httpx2
import pytest

from pytest_benchflow.core import layout
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.files import read_json_lines
from pytest_benchflow.models.scripted import ScriptedServer
from tests.support.models import completion, endpoint, piece, proxied, send_events

CANARY = "sk-canary-0123456789"


def answering(exchange, body):
    return exchange.reply(200, completion())


async def test_the_key_goes_up_and_never_comes_back(folder, monkeypatch):
    monkeypatch.setenv("BENCH_API_KEY", CANARY)

    async def answer(exchange, body):
        if not body.get("stream"):
            error = {"error": {"message": f"Bad {exchange.headers['authorization']}"}}
            return await exchange.reply(400, error, {"x-request-id": CANARY, "set-cookie": "a=b"})
        error = {"error": {"message": f"Bad {CANARY}", "type": "invalid_request_error"}}
        event = f"data: {json.dumps(error)}\n\n".encode()
        await exchange.start_stream()
        for start in range(0, len(event), 7):
            await exchange.write(event[start : start + 7])
            await asyncio.sleep(0.001)
        return await exchange.end_stream()

    async with endpoint(answer) as (url, seen), proxied(folder, base_url=url, record=folder / "tape") as rig:
        replies = [
            await rig.chat(f"My token is {rig.route.token}", stream=stream) for stream in (False, True)
        ]
    assert seen[0].headers["authorization"] == f"Bearer {CANARY}"
    assert rig.route.token not in str(seen[0].headers)
    assert all(
        "[redacted]" in reply.text and CANARY not in f"{reply.text}{reply.headers}" for reply in replies
    )
    assert "set-cookie" not in replies[0].headers
    stored = "".join(file.read_text() for file in folder.rglob("*.jsonl")) + str(
        rig.proxy.unrecovered_fault("agent")
    )
    assert "My token is [redacted]" in stored
    assert CANARY not in stored


async def test_a_token_opens_only_its_own_rollouts_model_paths_and_dies_with_it(tmp_path):
    async with (
        endpoint(answering) as (url, seen),
        proxied(tmp_path / "a", base_url=url) as rig,
        proxied(tmp_path / "b", base_url=url) as other,
    ):
        for token in (other.route.token, "wrong"):
            reply = await rig.http.post("/v1/messages", json={}, headers={"authorization": f"Bearer {token}"})
            assert reply.json()["error"]["type"] == "authentication_error"
        for path in (
            "/v1/files",
            "/v1/messages/batches",
            "/v1/chat/completions/%2e%2e/files",
            "/v1/traces",
        ):
            assert (await rig.http.post(path, json={})).status_code == 404
        assert (await rig.http.delete("/v1/responses")).status_code == 404
        assert (await rig.http.post("/v1/messages", content=b"[" * 100_000)).status_code == 400
        assert (await rig.http.get("/v1/models")).json()["data"][0]["id"] == "some-model"
        count = await rig.http.post("/v1/messages/count_tokens", json={"messages": ["word " * 800]})
        assert 900 < count.json()["input_tokens"] < 1100
        assert (seen, rig.proxy.unrecovered_fault("agent")) == ([], None)
    with pytest.raises(ConnectionError):
        await asyncio.open_connection("127.0.0.1", rig.route.port)


@pytest.mark.parametrize("speaks", ["chat", "anthropic"])
async def test_text_is_passed_on_before_the_reply_ends(folder, speaks):
    first_text_seen = asyncio.Event()

    async def answer(exchange, body):
        await send_events(exchange, [piece(content="First")], end=False)
        await first_text_seen.wait()
        await exchange.write(f"data: {json.dumps(piece('stop', content=' last'))}\r\n\r\n".encode())
        await exchange.end_stream()

    async with endpoint(answer) as (url, _), proxied(folder, base_url=url, dialect="chat") as rig:
        path = "/v1/messages" if speaks == "anthropic" else "/chat/completions"
        body = {"model": "m", "stream": True, "messages": [{"role": "user", "content": "hi"}]}
        async with rig.http.stream("POST", path, json=body) as reply:
            async for line in reply.aiter_lines():
                if "First" in line:
                    first_text_seen.set()
    assert rig.calls[0].response["choices"][0]["message"]["content"] == "First last"


async def test_a_request_goes_up_unchanged_on_one_connection_with_one_session(tmp_path):
    data = b'{"model": "org/m",  "messages": [], "unknown": {"field": 1}}'
    headers = {"x-stainless-lang": "js", "openai-organization": "other", "content-encoding": "gzip"}
    async with endpoint(answering) as (url, seen):
        for name in "ab":
            async with proxied(tmp_path / name, model="org/m", base_url=f"{url}/deep/v2?version=3") as rig:
                for _ in range(2):
                    await rig.http.post(
                        "/v1/chat/completions?x=1", content=gzip.compress(data), headers=headers
                    )
    assert {(each.target, each.data) for each in seen} == {("/deep/v2/chat/completions?version=3", data)}
    assert "openai-organization" not in seen[0].headers
    assert seen[0].headers["x-stainless-lang"] == "js"
    sessions = [each.headers["x-session-id"] for each in seen]
    assert sessions[0] == sessions[1] != sessions[2] == sessions[3]
    assert seen[0]._connection is seen[1]._connection


async def test_a_body_that_unpacks_past_the_limit_is_refused(folder):
    async with endpoint(answering) as (url, seen), proxied(folder, base_url=url) as rig:
        data = gzip.compress(b" " * 65 * 2**20, 1)
        reply = await rig.http.post("/v1/messages", content=data, headers={"content-encoding": "gzip"})
    assert (reply.status_code, seen) == (413, [])


@pytest.mark.parametrize(
    ("dialect", "expected"),
    [
        ("anthropic", {"top_p": 0.5, "max_tokens": 7}),
        ("chat", {"top_p": 0.5, "max_tokens": 7}),
        ("responses", {"top_p": 0.5, "max_output_tokens": 7}),
        ("gemini", {"generationConfig": {"topP": 0.5, "maxOutputTokens": 7}}),
    ],
)
async def test_sampling_is_spelled_for_the_endpoint(folder, dialect, expected):
    settings = {
        "sampling": {"top_p": 0.5, "max_tokens": 7, "temperature": None},
        "extra_body": {"a": {"b": 1}},
    }
    with ScriptedServer() as server:
        async with proxied(folder, base_url=server.url, dialect=dialect, **settings) as rig:
            await rig.messages(temperature=1)
    body = server.requests[0].body
    assert body == body | expected | {"a": {"b": 1}}
    assert "temperature" not in json.dumps(body)


async def test_a_side_calls_model_becomes_the_chosen_one_on_a_foreign_endpoint(folder):
    with ScriptedServer() as server:
        async with proxied(folder, model="Qwen/Qwen3", speaks="anthropic", base_url=server.url) as rig:
            await rig.messages(model="claude-haiku-4-5")
    assert server.requests[0].model == "Qwen/Qwen3"
    assert (rig.calls[0].model, rig.calls[0].requested_model) == ("Qwen/Qwen3", "claude-haiku-4-5")


async def test_token_ids_logprobs_and_usage_are_kept_from_a_stream(folder):
    def token(number, text, finish=None):
        event = piece(finish, content=text)
        event["choices"][0] |= {"token_ids": [number], "logprobs": {"content": [{"logprob": -number / 10}]}}
        return event

    usage = {"choices": [], "usage": {"prompt_tokens": 3, "completion_tokens": 2}}
    events = [token(5, "a") | {"prompt_token_ids": [1, 2, 3]}, token(6, "b", "stop"), usage, "[DONE]"]
    async with (
        endpoint(lambda exchange, _: send_events(exchange, events)) as (url, seen),
        proxied(folder, base_url=url) as rig,
    ):
        assert "prompt_tokens" not in (await rig.chat(stream=True)).text
    (call,) = rig.calls
    assert seen[0].body["stream_options"] == {"include_usage": True}
    assert (call.prompt_token_ids, call.completion_token_ids, call.logprobs) == (
        [1, 2, 3],
        [5, 6],
        [-0.5, -0.6],
    )
    assert (rig.proxy.usage.total_tokens, rig.proxy.usage.cost_usd) == (5, None)


async def test_http_proxy_is_used_unless_no_proxy_names_the_host(folder, monkeypatch):
    from pytest_benchflow.models.proxy.upstream import _proxy_for

    monkeypatch.setenv("BENCH_API_KEY", CANARY)
    async with endpoint(answering) as (url, seen):
        monkeypatch.setenv("HTTP_PROXY", url)
        async with proxied(folder, base_url="http://models.invalid/v1") as rig:
            assert (await rig.chat()).status_code == 200
    assert seen[0].target == "http://models.invalid/v1/chat/completions"
    env = {"HTTPS_PROXY": "corp.invalid:3128", "no_proxy": ".inside.invalid"}
    chosen = [_proxy_for("https", host, host, env) for host in ("a.invalid", "a.inside.invalid", "localhost")]
    assert chosen == ["http://corp.invalid:3128", None, None]


async def test_a_private_certificate_is_trusted_only_with_the_bundle(tmp_path):
    import ssl

    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*request, *names, "-out", cert, "-keyout", key], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(cert, key)

    async def answer(reader, writer):
        await reader.readuntil(b"}]}")
        data = json.dumps(completion()).encode()
        writer.write(
            b"HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: %d\r\n\r\n%s" % (len(data), data)
        )
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0, ssl=context) as server:
        url = f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        async with proxied(tmp_path / "a", base_url=url, model_retry_sec=0) as rig:
            assert "CERTIFICATE_VERIFY_FAILED" in (await rig.chat(tools=False)).text
        async with proxied(tmp_path / "b", base_url=url, ca_bundle=cert) as rig:
            assert (await rig.chat(tools=False)).json() == completion()


async def test_an_agents_spans_are_kept_unless_they_hide_a_secret(folder):
    async with proxied(folder, base_url="http://127.0.0.1:1", agent_spans=True) as rig:
        await rig.http.post("/v1/traces", json={"resourceSpans": [rig.route.token]})
        for data in (b"\x00ok", rig.route.token.encode()):
            await rig.http.post(
                "/v1/traces", content=data, headers={"content-type": "application/x-protobuf"}
            )
    kept = read_json_lines(folder / layout.SPANS)
    assert kept == [{"resourceSpans": ["[redacted]"]}, {"protobuf": "AG9r", "role": "agent"}]
    assert "dropped" in rig.journal.notes[0]


def test_a_rollout_without_a_model_loads_no_client():
    modules = "pytest_benchflow.models.proxy.model_proxy, pytest_benchflow.models.providers.endpoints"
    code = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {httpx2.__name__, "aiohttp", "h11", "llm_rosetta", "genai_prices"} & set(loaded.split())


async def test_a_socks_proxy_carries_the_calls(folder, monkeypatch):
    asked_for = []

    async def socks(reader, writer):
        """A SOCKS 5 server that leads every connection to the test's endpoint."""
        await reader.readexactly((await reader.readexactly(2))[1])
        writer.write(b"\x05\x00")
        asked_for.append((await reader.readexactly((await reader.readexactly(5))[4] + 2))[:-2])
        writer.write(b"\x05\x00\x00\x01" + bytes(6))
        up_reader, up_writer = await asyncio.open_connection("127.0.0.1", int(url.rpartition(":")[2]))
        up_writer.write(await reader.readuntil(b"}]}"))
        writer.write(await up_reader.readuntil(b"}}"))
        writer.close()
        up_writer.close()

    monkeypatch.setenv("BENCH_API_KEY", CANARY)
    async with endpoint(answering) as (url, _), await asyncio.start_server(socks, "127.0.0.1") as server:
        monkeypatch.setenv("ALL_PROXY", f"socks5h://127.0.0.1:{server.sockets[0].getsockname()[1]}")
        async with proxied(folder, base_url="http://models.invalid/v1") as rig:
            assert (await rig.chat(tools=False)).json() == completion()
    assert asked_for == [b"models.invalid"]


async def test_an_unusable_proxy_is_named_without_its_password(folder, monkeypatch):
    monkeypatch.setenv("BENCH_API_KEY", CANARY)
    monkeypatch.setenv("HTTP_PROXY", "ftp://me:hunter2@proxy.invalid")
    with pytest.raises(ConfigError, match="HTTP_PROXY is unusable") as raised:
        async with proxied(folder, base_url="http://models.invalid/v1"):
            pass
    assert "hunter2" not in str(raised.value)
