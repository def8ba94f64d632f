"""`TaskRuntime.model`: the caller's calls go through the rollout's proxy, from the makers' own clients."""

import anthropic
import openai
import pytest

import pytest_benchflow as bf
from pytest_benchflow.core.errors import ConfigError
from tests.support.rollouts import lines
from tests.support.tasks import SOLVE

HELLO = [{"role": "user", "content": "Hello."}]


@pytest.fixture
def runtime_at(lab, make_task):
    def make(server, **settings):
        settings |= {"model": "m", "base_url": server.url, "dialect": "chat", "model_retry_sec": 0}
        return bf.TaskRuntime(lab.config(make_task(), **settings))

    return make


async def ask(link):
    async with openai.AsyncOpenAI(base_url=f"{link.url}/v1", api_key=link.token, max_retries=0) as client:
        reply = await client.chat.completions.create(model=link.model, messages=HELLO)
    return reply.choices[0].message.content


async def test_calls_are_logged_and_counted(runtime_at):
    with bf.ScriptedServer({"default": SOLVE}) as server:
        async with runtime_at(server) as runtime:
            link = runtime.model
            await runtime.shell(await ask(link))
            async with anthropic.AsyncAnthropic(base_url=link.url, api_key=link.token) as client:
                reply = await client.messages.create(model=link.model, max_tokens=99, messages=HELLO)
            assert reply.content[0].text == SOLVE
            result = await runtime.verify()
    assert (result.reward, result.model, len(lines(result, "trajectory/llm.jsonl"))) == (1, "m", 2)
    assert result.usage.output_tokens > 0


async def test_work_is_graded_after_the_callers_own_cap(runtime_at):
    with bf.ScriptedServer({"default": SOLVE}) as server:
        async with runtime_at(server, max_tokens=1) as runtime:
            await runtime.shell(await ask(runtime.model))
            with pytest.raises(openai.APIStatusError):
                await ask(runtime.model)
            result = await runtime.verify()
    assert (result.reward, result.fault.kind, len(server.requests)) == (1, "agent-cap", 1)


@pytest.mark.parametrize("verifies", [True, False])
async def test_a_providers_fault_is_never_reward_0(runtime_at, verifies):
    with bf.ScriptedServer([{"replies": [{"status": 500}]}]) as server:
        async with runtime_at(server) as runtime:
            with pytest.raises(openai.APIStatusError):
                await ask(runtime.model)
            if verifies:
                await runtime.verify()
    result = bf.RolloutResult.read(runtime.rollout_dir)
    assert (result.outcome, result.reward, result.fault.phase) == ("errored", None, "agent")


@pytest.mark.parametrize(
    ("model", "asks", "outcome"),
    [
        (None, "has no model", "failed"),
        ("openai/m", "OPENAI_API_KEY", "errored"),
        ("openai/m", None, "failed"),
    ],
)
async def test_a_model_that_cannot_be_reached_is_a_label_until_asked_for(
    lab, make_task, monkeypatch, model, asks, outcome
):
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    async with bf.TaskRuntime(lab.config(make_task(), model=model)) as runtime:
        if asks:
            with pytest.raises(ConfigError, match=asks):
                _ = runtime.model
        assert (await runtime.verify()).outcome == outcome
