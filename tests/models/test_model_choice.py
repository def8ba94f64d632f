"""An agent's main conversation stays on the chosen model, and a rollout says when another took part."""

import pytest

from pytest_benchflow.core.config import RunSettings
from pytest_benchflow.core.errors import ProviderError
from pytest_benchflow.core.journal import Journal
from pytest_benchflow.models.dialects.wire import ModelRequest
from pytest_benchflow.models.providers.endpoints import resolve_endpoint
from pytest_benchflow.models.proxy.model_choice import ModelChoice
from tests.support.models import completion, endpoint, proxied

OPUS, OLDER, HAIKU = "claude-opus-4-6", "claude-opus-4-1", "claude-haiku-4-5"
NO_ROOM = {
    "choices": [{"message": {"content": ""}, "finish_reason": "length"}],
    "usage": {"prompt_tokens": 4096, "completion_tokens": 0},
}


@pytest.fixture
def choice_for(folder, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "fake")

    def make(model, allow_fallback=False):
        maker = resolve_endpoint(model, dialect="anthropic", config=RunSettings())
        return ModelChoice(maker, Journal(folder), allow_fallback=allow_fallback)

    return make


def call(choice, model, prompt="Fix it", *, later=(), reported=None):
    """Make a call with tools, and give the name of the model that it went to."""
    messages = [{"role": "user", "content": [{"type": "text", "text": prompt}]}, *later]
    body = {"system": f"You are {model}", "messages": messages, "tools": [{"name": "Bash"}]}
    chosen = choice.choose(ModelRequest("anthropic", "generate", model, False, body))
    if chosen.in_main_conversation:
        choice.on_main_reply(chosen.name, {"model": reported or f"{chosen.name}-20260101"})
    return chosen.name


@pytest.mark.parametrize("model", [OPUS, f"{OPUS}[1m]", "opus", None])
@pytest.mark.parametrize("allowed", [False, True])
def test_only_consent_lets_the_main_conversation_move(choice_for, model, allowed):
    choice = choice_for(model, allowed)
    assert call(choice, OPUS) == OPUS
    assert call(choice, HAIKU, "A subagent's errand") == HAIKU
    later = [{"role": "assistant", "content": "No."}, {"role": "user", "content": "Go on"}]
    assert call(choice, OLDER, later=later) == (OLDER if allowed else OPUS)
    assert choice.other_models == ([OLDER] if allowed else [])


def test_an_agent_that_was_steered_from_its_first_call_is_brought_back(choice_for):
    choice = choice_for(OPUS)
    assert [call(choice, HAIKU), call(choice, HAIKU, "After compaction")] == [OPUS, OPUS]


def test_a_model_that_the_provider_put_in_is_named(choice_for):
    choice = choice_for(OPUS)
    call(choice, OPUS, reported=OLDER)
    assert choice.other_models == [OLDER]


async def test_without_a_chosen_model_the_result_names_those_that_answered(folder):
    async with (
        endpoint(lambda exchange, _: exchange.reply(200, completion())) as (url, _),
        proxied(folder, model=None, base_url=url) as rig,
    ):
        await rig.chat(model="big")
        await rig.chat("A subagent's errand", model="small")
    assert rig.journal.notes == [
        "No model was named, and the agent chose big.",
        "The role agent also called the model small.",
    ]


async def test_a_model_that_is_overruled_at_any_endpoint_is_noted(folder):
    async with (
        endpoint(lambda exchange, _: exchange.reply(200, completion())) as (url, seen),
        proxied(folder, base_url=url) as rig,
    ):
        await rig.chat(model="the-tasks-choice")
    assert seen[0].body["model"] == "some-model"
    assert "asked for the-tasks-choice" in rig.journal.notes[0]


async def test_an_outage_after_a_fallback_is_still_the_providers_fault(folder):
    async def answer(exchange, body):
        await exchange.reply(*((200, completion()) if len(seen) == 1 else (503, {})))

    async with endpoint(answer) as (url, seen), proxied(folder, base_url=url, model_retry_sec=0) as rig:
        await rig.chat()
        await rig.chat(model="an-older-one")
        assert isinstance(rig.proxy.unrecovered_fault("agent"), ProviderError)


@pytest.mark.parametrize(
    ("status", "body", "reached"),
    [
        (200, completion(), True),
        (200, NO_ROOM, False),
        (400, {"error": {"code": "content_filter"}}, True),
        (400, {"error": {"code": "context_length_exceeded"}}, False),
    ],
)
async def test_a_first_call_that_overflows_has_not_reached_the_model(folder, status, body, reached):
    async with (
        endpoint(lambda exchange, _: exchange.reply(status, body)) as (url, _),
        proxied(folder, base_url=url) as rig,
    ):
        assert not rig.proxy.was_called
        await rig.chat()
        assert (rig.proxy.was_called, rig.proxy.reached_model) == (True, reached)


async def test_a_revoked_token_is_refused_and_is_no_fault(folder):
    async with (
        endpoint(lambda exchange, _: exchange.reply(200, completion())) as (url, seen),
        proxied(folder, base_url=url) as rig,
    ):
        await rig.chat()
        rig.route.revoke()
        assert (await rig.chat()).status_code == 403
    assert (len(seen), len(rig.calls), rig.proxy.unrecovered_fault("agent")) == (1, 1, None)
