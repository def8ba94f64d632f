"""Agents that are Python classes on the host."""

import asyncio
import json
import sys
import urllib.request

import httpx2
import pytest

from pytest_benchflow.agents import registry
from pytest_benchflow.agents.registry import register_agent
from pytest_benchflow.core.errors import SandboxError
from pytest_benchflow.models.scripted import ScriptedServer
from tests.support.agents import ROOT, SOLVE, ended, log_of, texts


@pytest.fixture
def run_class(roll, make_task, monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})

    def run_class(prompt, toml="", **settings):
        register_agent("mine", type("Mine", (), {"prompt": prompt}))
        return roll(make_task(toml=toml), "mine", **settings)

    return run_class


async def test_the_worked_host_agent(roll, make_task):
    agent = f"python:{ROOT}/agents/host_commands.py:Commands"
    task = make_task(instruction=f"$ id -un\n$ {SOLVE}\n")
    result = await roll(task, agent, agent_options={"patience": "30"}, sandbox_user="worker")
    assert (*ended(result), result.roles[0].agent_version) == ("passed", None, "1.0")
    assert (texts(result, "tool_result"), texts(result, "message")) == (["worker\n", ""], ["Ran 2 commands."])


async def test_a_command_with_a_nul_fails_and_the_agent_is_still_graded(run_class):
    async def prompt(self, text, session):
        return str((await session.shell("echo a\0b")).exit_code)

    result = await run_class(prompt)
    assert (ended(result), texts(result, "message")) == (("failed", None), ["2"])


async def test_it_calls_its_model_through_the_proxy(run_class):
    async def prompt(self, text, session):
        body = json.dumps({"model": session.model.model, "messages": [{"role": "user", "content": text}]})
        headers = {"Authorization": f"Bearer {session.model.token}"}
        request = urllib.request.Request(f"{session.model.url}/v1/chat/completions", body.encode(), headers)
        reply = await asyncio.to_thread(lambda: json.load(urllib.request.urlopen(request)))
        await session.sandbox.exec(reply["choices"][0]["message"]["content"])

    result = await run_class(prompt, script=[{"replies": [SOLVE]}], model="any")
    assert (*ended(result), result.usage.calls) == ("passed", None, 1)


@pytest.mark.parametrize(
    ("works", "outcome"), [(True, ("passed", "agent-crash")), (False, ("errored", "agent-install"))]
)
async def test_a_crash_is_graded_once_the_agent_got_going(run_class, works, outcome):
    async def prompt(self, text, session):
        if works:
            await session.shell(SOLVE)
        sys.exit("Enough.")

    result = await run_class(prompt)
    assert ended(result) == outcome
    assert "in prompt" in log_of(result) and "Enough." in result.error


async def test_an_agent_that_swallows_its_cancellation_loses_the_sandbox(run_class, time_runs_out):
    async def prompt(self, text, session):
        try:
            await session.shell("touch began; sleep 600")
        except asyncio.CancelledError:
            await session.shell(SOLVE)

    assert ended(await run_class(prompt, **time_runs_out("/app/began"))) == ("failed", "agent-timeout")


@pytest.mark.parametrize(
    ("settings", "outcome"), [({}, ("passed", None)), ({"idle_timeout_sec": 600}, ("failed", "agent-idle"))]
)
async def test_silence_is_no_fault_unless_an_idle_limit_is_set(run_class, skip_time, settings, outcome):
    async def prompt(self, text, session):
        await session.shell("true")
        skip_time(24 * 3600)
        await asyncio.sleep(0.1)  # Every timer that the jump made due fires before this one.
        await session.shell(SOLVE)

    assert ended(await run_class(prompt, **settings)) == outcome


async def test_waiting_for_the_model_is_not_silence(run_class):
    async def prompt(self, text, session):
        url, token = session.model.url, session.model.token
        async with httpx2.AsyncClient(trust_env=False, verify=False, timeout=None) as http:
            body = {"messages": [{"role": "user", "content": text}]}
            call = asyncio.create_task(http.post(f"{url}/v1/chat/completions?key={token}", json=body))
            while not server.requests:
                session.record("thought", "Sending.")
                await asyncio.sleep(0.01)
            await asyncio.sleep(1.5)
            call.cancel()
            session.record("thought", "Giving up.")
        return "I waited."

    with ScriptedServer([{"replies": [{"delay": 600}]}]) as server:
        settings = {"base_url": server.url, "model": "m", "model_retry_sec": 600}
        result = await run_class(prompt, idle_timeout_sec=1, **settings)
    assert (*ended(result), texts(result, "message")) == ("errored", "provider", ["I waited."])


@pytest.mark.parametrize(
    ("then", "ending"),
    [
        ("stops", ("passed", None)),
        ("crashes", ("errored", "no-model-call")),
        ("calls a wrong path", ("errored", "no-model-call")),
    ],
)
async def test_an_agent_that_reaches_no_model_is_scored_only_if_it_wanted_none(run_class, then, ending):
    async def prompt(self, text, session):
        await session.shell(SOLVE)
        if then == "crashes":
            raise ImportError("No module named 'openai'")
        if then == "calls a wrong path":
            async with httpx2.AsyncClient(trust_env=False, verify=False) as http:
                await http.post(f"{session.model.url}/api/chat?key={session.model.token}", json={})

    result = await run_class(prompt, base_url="http://127.0.0.1:1", model="m")
    assert ended(result) == ending
    assert ("made no call" in str(result.notes)) is (then == "stops")


async def test_a_rate_limit_takes_none_of_the_agents_time(run_class):
    async def prompt(self, text, session):
        url = f"{session.model.url}/v1/chat/completions?key={session.model.token}"
        async with httpx2.AsyncClient(trust_env=False, verify=False, timeout=60) as http:
            await http.post(url, json={"messages": [{"role": "user", "content": text}]})
        await session.shell(SOLVE)

    with ScriptedServer([{"replies": [{"status": 429, "retry_after": 5, "times": 1}, "Go on."]}]) as server:
        result = await run_class(prompt, base_url=server.url, model="m", agent_timeout_sec=4)
    assert ended(result) == ("passed", None)
    assert [(wait.cause, wait.count, wait.seconds >= 5) for wait in result.provider_waits] == [
        ("rate-limit", 1, True)
    ]


async def test_a_rollout_that_meets_a_fault_spares_the_earlier_recording(run_class, tmp_path):
    async def prompt(self, text, session):
        url = f"{session.model.url}/v1/chat/completions?key={session.model.token}"
        async with httpx2.AsyncClient(trust_env=False, verify=False, timeout=60) as http:
            reply = await http.post(url, json={"messages": [{"role": "user", "content": text}]})
        if "Second." in reply.text:
            raise SandboxError("The sandbox was lost.")

    for reply, outcome in (("First.", "failed"), ("Second.", "errored")):
        result = await run_class(prompt, script={"default": reply}, model="m", record=tmp_path / "tapes")
        assert result.outcome == outcome
    (tape,) = (tmp_path / "tapes").iterdir()
    assert "First." in tape.read_text()
