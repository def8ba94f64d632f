"""Each maker's own client, through the proxy, against an endpoint of each dialect."""

import json

import anthropic
import openai
import pytest
from google import genai

from pytest_benchflow.models.dialects.wire import DIALECTS
from pytest_benchflow.models.proxy.calls import as_chat
from pytest_benchflow.models.scripted import ScriptedServer
from tests.support.models import BASH, SCHEMA, proxied

PROMPT, COMMAND, LAST = "Greet the wörld", "echo 'héllo'", "Finished ✓"
SCRIPT = [{"match": PROMPT, "replies": [{"text": "On it.", "shell": COMMAND}, LAST]}]


async def talk_anthropic(rig, stream):
    messages = [{"role": "user", "content": PROMPT}]
    async with anthropic.AsyncAnthropic(base_url=rig.url, api_key=rig.route.token, max_retries=0) as client:

        async def ask():
            tools = [{"name": "bash", "input_schema": SCHEMA}]
            request = {
                "model": "m",
                "max_tokens": 99,
                "system": "Be brief.",
                "messages": messages,
                "tools": tools,
            }
            if not stream:
                return await client.messages.create(**request)
            async with client.messages.stream(**request) as events:
                return await events.get_final_message()

        first = await ask()
        text, call = first.content
        assert (first.stop_reason, first.usage.input_tokens, first.usage.cache_read_input_tokens) == (
            "tool_use",
            100,
            30,
        )
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "héllo"}
        messages += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
        return text.text, call.input, (await ask()).content[0].text


async def talk_chat(rig, stream):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": PROMPT}]
    async with openai.AsyncOpenAI(base_url=f"{rig.url}/v1", api_key=rig.route.token, max_retries=0) as client:

        async def ask():
            request = {"model": "m", "messages": messages, "tools": [BASH]}
            if not stream:
                return await client.chat.completions.create(**request)
            async with client.chat.completions.stream(
                **request, stream_options={"include_usage": True}
            ) as events:
                return await events.get_final_completion()

        first = await ask()
        assert (first.choices[0].finish_reason, first.usage.prompt_tokens) == ("tool_calls", 130)
        message = first.choices[0].message
        (call,) = message.tool_calls
        messages += [message.to_dict(), {"role": "tool", "tool_call_id": call.id, "content": "héllo"}]
        return message.content, json.loads(call.function.arguments), (await ask()).choices[0].message.content


async def talk_responses(rig, stream):
    items = [{"role": "user", "content": PROMPT}]
    async with openai.AsyncOpenAI(base_url=f"{rig.url}/v1", api_key=rig.route.token, max_retries=0) as client:

        async def ask():
            tools = [{"type": "function", **BASH["function"]}]
            request = {"model": "m", "instructions": "Be brief.", "input": items, "tools": tools}
            if not stream:
                return await client.responses.create(**request)
            async with client.responses.stream(**request) as events:
                return await events.get_final_response()

        first = await ask()
        assert first.usage.input_tokens == 130
        call = first.output[-1]
        items += [item.to_dict() for item in first.output]
        items.append({"type": "function_call_output", "call_id": call.call_id, "output": "héllo"})
        return first.output_text, json.loads(call.arguments), (await ask()).output_text


async def talk_gemini(rig, stream):
    contents = [{"role": "user", "parts": [{"text": PROMPT}]}]
    tools = [{"function_declarations": [{"name": "bash", "parameters_json_schema": SCHEMA}]}]
    async with genai.Client(api_key=rig.route.token, http_options={"base_url": rig.url}).aio as client:

        async def ask():
            request = {
                "model": "m",
                "contents": contents,
                "config": {"tools": tools, "system_instruction": "Be brief."},
            }
            if stream:
                pieces = [each async for each in await client.models.generate_content_stream(**request)]
            else:
                pieces = [await client.models.generate_content(**request)]
            assert pieces[-1].usage_metadata.prompt_token_count == 130
            return [part for each in pieces for part in each.candidates[0].content.parts]

        parts = await ask()
        call = parts[-1].function_call
        result = {"function_response": {"name": call.name, "response": {"output": "héllo"}}}
        contents += [{"role": "model", "parts": parts}, {"role": "user", "parts": [result]}]
        return parts[0].text, call.args, "".join(part.text for part in await ask())


TALKS = {"anthropic": talk_anthropic, "chat": talk_chat, "responses": talk_responses, "gemini": talk_gemini}


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("served", DIALECTS)
@pytest.mark.parametrize("spoken", DIALECTS)
async def test_a_tool_is_called_and_answered(folder, spoken, served, stream):
    with ScriptedServer(SCRIPT, dialects=[served]) as server:
        async with proxied(folder, model="m", speaks=spoken, base_url=server.url, dialect=served) as rig:
            assert await TALKS[spoken](rig, stream) == ("On it.", {"command": COMMAND}, LAST)
    usage = rig.proxy.usage
    assert (usage.calls, usage.input_tokens, usage.cache_read_tokens, usage.output_tokens) == (2, 260, 60, 40)
    assert rig.proxy.unrecovered_fault("agent") is None
    last = rig.calls[-1]
    assert (last.dialect, last.streamed, last.request) == (served, stream, server.requests[-1].body)
    messages, tools, reply = as_chat(last)
    assert [message["role"] for message in messages] == ["system", "user", "assistant", "tool"]
    assert messages[2]["tool_calls"][0]["id"] == messages[3]["tool_call_id"]
    assert "héllo" in messages[3]["content"]
    assert (tools[0]["function"]["parameters"], reply["content"]) == (SCHEMA, LAST)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("spoken", DIALECTS)
async def test_a_recording_of_a_translated_talk_replays(tmp_path, spoken, stream):
    settings = {"model": "m", "speaks": spoken, "dialect": "chat"}
    with ScriptedServer(SCRIPT) as server:
        async with proxied(tmp_path / "a", base_url=server.url, record=tmp_path / "tapes", **settings) as rig:
            recorded = await TALKS[spoken](rig, stream)
    async with proxied(tmp_path / "b", replay=tmp_path / "tapes", replay_strict=True, **settings) as rig:
        assert await TALKS[spoken](rig, stream) == recorded
    assert (rig.proxy.usage.input_tokens, rig.proxy.usage.cost_usd) == (260, 0)
