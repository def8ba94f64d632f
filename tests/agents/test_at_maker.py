"""Claude Code and Codex at their makers' own APIs, which a loopback server stands in for."""

import json
from dataclasses import replace

import pytest

from pytest_benchflow.agents import settings
from pytest_benchflow.models.scripted import ScriptedServer
from tests.support.agents import SOLVE, ended, sent, shell, texts
from tests.support.models import endpoint

SUBSCRIPTION = "sk-ant-oat01-canary-5b1e7c0d9f3a4e62"


@pytest.fixture
def move_maker_to(monkeypatch):
    """Sends the calls for the maker's API to a URL. All else is as the endpoint was resolved."""

    def move(url):
        resolve = settings._resolve

        def resolve_moved(*arguments, **keywords):
            found = resolve(*arguments, **keywords)
            return replace(found, apis={name: replace(api, url=url) for name, api in found.apis.items()})

        monkeypatch.setattr(settings, "_resolve", resolve_moved)

    for name in ("ANTHROPIC", "OPENAI"):
        for suffix in ("API_KEY", "AUTH_TOKEN", "BASE_URL"):
            monkeypatch.delenv(f"{name}_{suffix}", raising=False)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-fake-5b1e7c0d9f3a4e62")
    return move


async def test_a_subscription_runs_as_one_and_its_token_stays_outside(
    roll, make_task, move_maker_to, monkeypatch
):
    monkeypatch.setenv("CLAUDE_CODE_OAUTH_TOKEN", SUBSCRIPTION)
    with ScriptedServer(shell(f"{SOLVE}; cat /proc/[0-9]*/environ | grep -ac 'oat01-canar[y]'")) as server:
        move_maker_to(server.url.removesuffix("/v1") + "/v1")
        result = await roll(make_task(), "claude")
    assert ended(result) == ("passed", None)
    assert texts(result, "tool_result")[0].split()[-1] == "0"
    first = server.requests[0]
    assert first.headers["authorization"] == f"Bearer {SUBSCRIPTION}"
    assert first.headers["anthropic-beta"].count("oauth-2025-04-20") == 1
    assert '"ttl": "1h"' in sent(first) and "sonnet" in first.model


async def test_a_recording_made_under_a_subscription_replays_without_one(
    roll, make_task, move_maker_to, monkeypatch, tmp_path
):
    monkeypatch.setenv("CLAUDE_CODE_OAUTH_TOKEN", SUBSCRIPTION)
    task = make_task()
    with ScriptedServer(shell(SOLVE)) as server:
        move_maker_to(server.url.removesuffix("/v1") + "/v1")
        await roll(task, "claude", record=tmp_path / "tapes")
    monkeypatch.delenv("CLAUDE_CODE_OAUTH_TOKEN")
    result = await roll(task, "claude", replay=tmp_path / "tapes", replay_strict=True)
    assert ended(result) == ("passed", None), result.error


def responses_server(headers):
    """OpenAI's Responses API with a context that is always full, and a model that only talks."""

    async def answer(exchange, request):
        item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Hi."}]}
        if request["input"][-1].get("type") == "compaction_trigger":
            item = {"type": "compaction", "encrypted_content": "the-summary"}
        usage = {"input_tokens": 2_000_000, "output_tokens": 5, "total_tokens": 2_000_005}
        response = {"id": "resp_1", "status": "completed", "output": [item], "usage": usage}
        events = [
            {"type": "response.created", "response": {"id": "resp_1"}},
            {"type": "response.output_item.done", "output_index": 0, "item": item},
            {"type": "response.completed", "response": response},
        ]
        body = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
        await exchange.reply(200, body.encode(), {"content-type": "text/event-stream", **headers})

    return endpoint(answer)


async def test_openai_compacts_codexs_context(roll, make_task, move_maker_to):
    async with responses_server({"openai-model": "gpt-5.5-2026-04-23"}) as (url, seen):
        move_maker_to(url)
        result = await roll(make_task(), "codex", model="gpt-5.5", prompts=["One", "Two"])
    assert ended(result) == ("failed", None)
    assert "the-summary" in json.dumps(seen[-1].body)
    assert not result.notes


@pytest.mark.parametrize(("allow", "kind"), [((), "agent-refusal"), (("model-fallback",), None)])
async def test_codex_stops_when_openai_puts_in_another_model(roll, make_task, move_maker_to, allow, kind):
    async with responses_server({"openai-model": "gpt-5.2"}) as (url, _):
        move_maker_to(url)
        result = await roll(make_task(), "codex", model="gpt-5.5", allow=allow)
    assert ended(result) == ("failed", kind)
    assert "answered with gpt-5.2 in place of gpt-5.5" in (result.error or " ".join(result.notes))
