"""Requests that strict endpoints refuse. Each stand-in answers in the words of the service that it plays."""

import copy
import json
import re

import pytest
from hypothesis import given, settings, strategies as st

from pytest_benchflow.core.config import RunSettings
from pytest_benchflow.models.dialects import message_edits
from pytest_benchflow.models.dialects.failures import Failure
from pytest_benchflow.models.dialects.replies import ModelTurn, build_reply
from pytest_benchflow.models.dialects.tool_schemas import plain_schemas
from pytest_benchflow.models.dialects.wire import DIALECTS, ModelRequest
from pytest_benchflow.models.providers.endpoints import resolve_endpoint
from pytest_benchflow.models.providers.table import load_table
from pytest_benchflow.models.proxy.repairs import RequestRepairs
from pytest_benchflow.models.proxy.request_facts import request_facts
from pytest_benchflow.models.proxy.upstream_request import body_for_cloud, forwarded_headers, with_settings
from tests.support.models import BASH, completion, endpoint, proxied

SEEDED = settings(derandomize=True, max_examples=60, deadline=None, database=None)
PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def user(content="hi"):
    return {"role": "user", "content": content}


def calling(call_id="call_1"):
    call = {"id": call_id, "type": "function", "function": {"name": "bash", "arguments": "{}"}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def result(content="ok", call_id="call_1"):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def request(dialect="chat", model="m", **body):
    return ModelRequest(dialect, "generate", model, False, {"model": model, "messages": [user()]} | body)


def repairs_for(model="m", dialect="chat", purpose="agent", **chosen):
    """The repairs for a provider in the table, or else for an unknown server."""
    if "/" not in model:
        chosen.setdefault("base_url", "http://127.0.0.1:1")
    config = RunSettings(**chosen)
    with pytest.MonkeyPatch.context() as patch:
        for name in ["AWS_REGION", *(key for provider in load_table().values() for key in provider.keys)]:
            patch.setenv(name, "placeholder")
        return RequestRepairs(resolve_endpoint(model, dialect=dialect, config=config), config, purpose)


def refused(message, kind="request"):
    return Failure(kind=kind, message=message)


def strict(check, status=400):
    """An endpoint that refuses a request in the words that `check` returns for it."""

    async def answer(exchange, body):
        if message := check(body):
            return await exchange.reply(status, {"error": {"message": message}})
        return await exchange.reply(200, completion())

    return endpoint(answer)


def roles(body):
    return [message["role"] for message in body["messages"]]


def fussy_request(dialect):
    """A request that each repair would change."""
    if dialect == "anthropic":
        found = {"type": "tool_reference", "tool_name": "bash"}
        messages = [
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "a:0", "name": "find", "input": {}}],
            },
            user([{"type": "tool_result", "tool_use_id": "a:0", "content": [found]}]),
        ]
        return request(dialect, messages=messages, tools=[{"name": "bash", "defer_loading": True}])
    messages = [
        {"role": "developer", "content": "Rules"},
        {"role": "system", "content": [{"type": "text", "text": "More rules"}]},
        user(""),
        user([PICTURE]),
        calling(),
        result([PICTURE]),
        user(),
    ]
    tool = {"type": "function", "function": {"name": "bash", "parameters": {"anyOf": [{"type": "object"}]}}}
    return request(messages=messages, tools=[tool], max_tokens=9, max_completion_tokens=9)


@pytest.mark.parametrize("fact", request_facts().repairs, ids=lambda fact: fact.repair)
def test_each_wording_on_file_leads_to_its_repair(fact):
    assert fact.sources
    assert fact.known or fact.examples
    assert {provider for need in fact.known for provider in need.providers} <= load_table().keys()
    for example in fact.examples:
        repairs = repairs_for()
        reply = completion()
        reply["choices"][0]["message"] = calling() | {"reasoning_content": "Hm"}
        repairs.reply_received(request(), reply)
        original = fussy_request("chat" if "chat" in fact.dialects else "anthropic")
        if fact.repair == "blank-reasoning":
            original.body["messages"].append({"role": "assistant", "content": "Bye"})
        original.body.update(reasoning_effort="max", thinking={"type": "adaptive"}, max_tokens=9000)
        if fact.repair == "object-arguments":
            original.body["messages"][4]["tool_calls"][0]["function"]["arguments"] = '{"command": "ec'
        if fact.repair == "no-empty-tools":
            original.body["tools"] = []
        untouched, notes = copy.deepcopy(original.body), []
        while len(notes) < 4 and not any(fact.note in note for note in notes):
            sent = repairs.apply(original, translated=False)
            notes.append(repairs.learn(sent, refused(example), translated=False) or "")
        assert fact.note in notes[-1], example
        assert original.body == untouched


@pytest.mark.parametrize(("field", "examples"), request_facts().fields.examples.items())
def test_a_refused_field_is_left_out_and_no_other(field, examples):
    fields = {
        "temperature": 0.2,
        "top_p": 1,
        "store": False,
        "tool_choice": "auto",
        "reasoning_effort": "low",
    }
    original = request(**fields, messages=[user(), calling() | {"reasoning_content": "Hm"}])
    for example in examples:
        repairs = repairs_for()
        assert field in repairs.learn(original, refused(example), translated=False)
        sent = json.dumps(repairs.apply(original, translated=False).body)
        assert [name for name in [*fields, "reasoning_content"] if f'"{name}"' not in sent] == [field]


@pytest.mark.parametrize(
    "message",
    [
        "messages.1.content.0: Invalid `signature` in `thinking` block",
        "Could not process image",
        '"llama3" does not support tools',
        "Unknown parameter: 'messages'.",
        "Bad request, whose input was {'temperature': 0.2}",
        "See https://developer.example.com/store for help",
    ],
)
def test_an_error_with_no_repair_is_left_for_the_agent(message):
    sent = fussy_request("chat")
    sent.body.update(temperature=0.2, thinking={"type": "enabled"}, store=False)
    assert repairs_for().learn(sent, refused(message), translated=False) is None


def test_a_field_goes_back_if_the_error_came_without_it_too():
    repairs, original = repairs_for(), request(temperature=0.2)
    failure = refused("Invalid temperature of the server room")
    assert repairs.learn(original, failure, translated=False)
    assert repairs.learn(repairs.apply(original, translated=False), failure, translated=False) is None
    assert repairs.apply(original, translated=False) is original
    assert repairs.learn(original, failure, translated=False) is None


def test_what_the_user_set_stays_and_another_field_goes():
    failure = refused("`temperature` and `top_p` cannot both be specified for this model.")
    sent = request(temperature=0, top_p=1)
    assert "top_p" in repairs_for(sampling={"temperature": 0}).learn(sent, failure, translated=False)
    both = {"sampling": {"temperature": 0}, "extra_body": {"top_p": 1}}
    assert repairs_for(**both).learn(sent, failure, translated=False) is None
    assert "temperature" in repairs_for(purpose="judge", **both).learn(sent, failure, translated=False)


def test_a_makers_own_agent_handles_its_makers_errors_itself():
    sent, failure = request("anthropic", thinking={}), refused("thinking is not supported on this model")
    assert repairs_for("anthropic/claude-x", "anthropic").learn(sent, failure, translated=False) is None
    assert repairs_for("anthropic/claude-x", "chat").learn(sent, failure, translated=True)


@pytest.mark.parametrize(
    ("model", "before", "after"),
    [
        ("openai/gpt-5", {"max_tokens": 9, "temperature": 0.2}, {"max_completion_tokens": 9}),
        ("openai/gpt-4o", {"max_tokens": 9, "temperature": 0.2}, {"max_tokens": 9, "temperature": 0.2}),
        ("deepseek/deepseek-chat", {"max_completion_tokens": 9, "store": False}, {"max_tokens": 9}),
        ("moonshot/kimi-k2.6", {"temperature": 0.2}, {}),
        ("mistral/devstral", {"seed": 1}, {"random_seed": 1}),
        ("xai/grok-4", {"stop": ["x"]}, {}),
    ],
)
def test_what_a_provider_is_known_to_refuse_is_never_sent(model, before, after):
    name = model.partition("/")[2]
    at_its_address = {"base_url": load_table()[model.partition("/")[0]].urls["chat"]}
    for repairs in (repairs_for(model), repairs_for(name, **at_its_address)):
        sent = repairs.apply(request(model=name, **before), translated=False)
        assert sent.body == request(model=name, **after).body
        assert bool(repairs.notes) == (before != after)


def test_the_users_limit_is_respelled_and_their_temperature_kept():
    sampling = {"max_tokens": 5, "temperature": 0}
    sent = repairs_for("openai/gpt-5", sampling=sampling).apply(request(model="gpt-5"), translated=False)
    assert (
        with_settings(sent, sampling, {})
        == request(model="gpt-5", max_completion_tokens=5, temperature=0).body
    )


def test_claude_on_openrouter_is_asked_to_cache_once():
    repairs = repairs_for("openrouter/anthropic/claude-x")
    sent = repairs.apply(
        request(model="anthropic/claude-x", messages=[user(), calling(), result()]), translated=False
    )
    assert json.dumps(sent.body).count("cache_control") == 2
    assert repairs.apply(sent, translated=False) is sent


async def test_a_request_that_needs_nothing_goes_up_byte_for_byte(folder, monkeypatch):
    data = json.dumps(
        request(messages=[user("é"), calling(), result()], tools=[BASH]).body, indent=3
    ).encode()
    async with strict(lambda _: None) as (url, seen):
        monkeypatch.setenv("MISTRAL_BASE_URL", url)
        async with proxied(folder, model="mistral/m") as rig:
            await rig.http.post("/v1/chat/completions", content=data)
    assert seen[0].data == data
    assert not any("proxy" in note for note in rig.journal.notes)


async def test_openais_refusals_are_learned_once_at_an_unnamed_address(folder):
    def check(body):
        if "max_tokens" in body:
            return "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."
        if "temperature" in body:
            return "Unsupported value: 'temperature' does not support 0.2 with this model."
        return None

    async with strict(check) as (url, seen), proxied(folder, base_url=url) as rig:
        for _ in range(2):
            assert (await rig.chat(max_tokens=99, temperature=0.2)).status_code == 200
    assert [call.attempts for call in rig.calls] == [3, 1]
    assert (seen[-1].body["max_completion_tokens"], len(rig.journal.notes)) == (99, 2)


def template_error(body):
    """What Mistral's chat template raises. It skips tool calls and their results when it counts."""
    messages = body["messages"][1:] if roles(body)[:1] == ["system"] else body["messages"]
    spoken = [each["role"] for each in messages if each["role"] != "tool" and not each.get("tool_calls")]
    if other := set(spoken) - {"user", "assistant"}:
        return f"Only user, assistant and tool roles are supported, got {min(other)}"
    if any((role == "user") != (index % 2 == 0) for index, role in enumerate(spoken)):
        return "After the optional system message, conversation roles must alternate user and assistant roles"
    return None


async def test_a_chat_template_that_raises_a_500_gets_the_roles_that_it_wants(folder):
    system = {"role": "system", "content": "Rules"}
    async with strict(template_error, 500) as (url, seen), proxied(folder, base_url=url) as rig:
        assert (await rig.chat(system, system, "one", "two", calling(), result(), system)).status_code == 200
    assert roles(seen[-1].body) == ["system", "user", "assistant", "tool", "assistant", "user"]
    assert seen[-1].body["messages"][1]["content"] == "one\n\ntwo"


@SEEDED
@given(
    st.lists(st.sampled_from(["system", "developer", "user", "assistant", "call"]), min_size=1, max_size=8)
)
def test_any_order_of_roles_can_be_made_to_alternate_with_no_word_lost(order):
    messages = []
    for index, role in enumerate(order):
        messages += (
            [calling(), result(f"<{index}>")] if role == "call" else [user(f"<{index}>") | {"role": role}]
        )
    body = message_edits.alternate_roles(request(messages=messages))
    assert template_error(body) is None
    assert re.findall(r"<(\d)>", json.dumps(body)) == [str(index) for index in range(len(order))]


async def test_a_translated_call_gets_mistrals_order_of_roles_and_ids(folder):
    def check(body):
        if "tool user" in " ".join(roles(body)):
            return "Unexpected role 'user' after role 'tool'"
        if len(call_id := body["messages"][2]["tool_call_id"]) != 9:
            return f"Tool call id was {call_id} but must be a-z, A-Z, 0-9, with a length of 9."
        return None

    messages = [
        user(),
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "toolu_1", "name": "bash", "input": {}}],
        },
        user(
            [
                {"type": "tool_result", "tool_use_id": "toolu_1", "content": "ok"},
                {"type": "text", "text": "Skill"},
            ]
        ),
    ]
    async with strict(check) as (url, seen), proxied(folder, base_url=url, dialect="chat") as rig:
        assert (await rig.messages(messages=messages)).status_code == 200
    _, called, answered, _, last = seen[-1].body["messages"]
    assert (called["tool_calls"][0]["id"], last) == (answered["tool_call_id"], user("Skill"))


async def test_a_model_without_eyes_is_told_of_the_picture(folder):
    def check(body):
        return "No endpoints found that support image input" if "image_url" in json.dumps(body) else None

    async with strict(check, 404) as (url, seen), proxied(folder, base_url=url) as rig:
        assert (await rig.chat("hi", calling(), result([PICTURE]))).status_code == 200
    assert "cannot see pictures" in json.dumps(seen[-1].body)


async def test_signatures_and_reasoning_that_the_agent_dropped_go_back(folder):
    async def answer(exchange, body):
        earlier = [message for message in body["messages"] if message["role"] == "assistant"]
        if not all(message.get("reasoning_content") for message in earlier):
            words = "The `reasoning_content` in the thinking mode must be passed back to the API."
            return await exchange.reply(400, {"error": {"message": words}})
        message = calling() | {"reasoning_content": f"thought {len(earlier)}"}
        message["tool_calls"][0]["extra_content"] = {"google": {"thought_signature": f"seal {len(earlier)}"}}
        choice = {"index": 0, "message": message, "finish_reason": "tool_calls"}
        return await exchange.reply(200, completion(choices=[choice]))

    async with endpoint(answer) as (url, seen), proxied(folder, base_url=url) as rig:
        for turns in range(3):
            assert (await rig.chat("hi", *[calling(), result()] * turns)).status_code == 200
    assert re.findall(r"(?:seal|thought) \d", json.dumps(seen[-1].body)) == [
        *("seal 0", "thought 0"),
        *("seal 1", "thought 1"),
    ]


@pytest.mark.parametrize(
    "message",
    [
        "Invalid max_tokens value, the valid range of max_tokens is [1, 8192]",
        "InternalError.Algo.InvalidParameter: Range of max_tokens should be [1, 8192]",
        "max_tokens is too large: 32000. This model supports at most 8192 completion tokens",
        "max_tokens: 32000 > 8192, which is the maximum allowed number of output tokens for claude-x",
        "`max_tokens` must be less than or equal to `8192`, the maximum value for `max_tokens` is less than",
        "invalid params, model[m] does not support max tokens > 8192 (2013)",
    ],
)
def test_a_limit_above_the_models_own_is_lowered_to_that(message):
    repairs = repairs_for()
    sent = request("anthropic", max_tokens=32000, thinking={"type": "enabled", "budget_tokens": 31999})
    assert repairs.learn(sent, refused(message), translated=False)
    body = repairs.apply(sent, translated=False).body
    assert (body["max_tokens"], body["thinking"]) == (8192, {"type": "enabled", "budget_tokens": 4096})


OVERFLOWS = [
    (
        "This model's maximum context length is 40000 tokens. However, you requested {limit} output "
        "tokens and your prompt contains {prompt} input tokens."
    ),
    (
        "This model's maximum context length is 40000 tokens. However, you requested {limit} output "
        "tokens and your prompt contains at least {least} input tokens, for a total of at least 40001 "
        "tokens."
    ),
    (
        "This model's maximum context length is 40000 tokens. However, you requested {total} tokens "
        "({prompt} in the messages, {limit} in the completion)."
    ),
    (
        "'max_tokens' or 'max_completion_tokens' is too large: {limit}. This model's maximum context "
        "length is 40000 tokens and your request has {prompt} input tokens"
    ),
    (
        "Requested token count exceeds the model's maximum context length of 40000 tokens. You requested"
        " a total of {total} tokens: {prompt} tokens from the input messages and {limit} tokens for the "
        "completion."
    ),
    (
        "This endpoint's maximum context length is 40000 tokens. However, you requested about {total} "
        "tokens ({prompt} of text input, {limit} in the output)."
    ),
    (
        "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 40000. Given: {prompt} "
        "`inputs` tokens and {limit} `max_new_tokens`"
    ),
    "input length and `max_tokens` exceed context limit: {prompt} + {limit} > 40000",
    "Your request exceeded model token limit: 40000 (requested: {total})",
    "Please reduce the length of the messages or completion.",
]


@pytest.mark.parametrize("words", OVERFLOWS, ids=range(len(OVERFLOWS)))
def test_only_a_prompt_that_leaves_no_room_overflows(words):
    repairs = repairs_for()

    def limit_that_fits(prompt, turns, opening="hi"):
        original = request(max_tokens=32000, messages=[user(opening), *[calling(), result()] * turns])
        for _ in range(6):
            sent = repairs.apply(original, translated=False)
            limit = sent.body["max_tokens"]
            if prompt + limit <= 40000:
                return limit
            message = words.format(limit=limit, prompt=prompt, total=prompt + limit, least=40001 - limit)
            if not repairs.learn(sent, refused(message, "overflow"), translated=False):
                return None
        raise AssertionError("it never gave up")

    assert limit_that_fits(5000, 0) == 32000
    assert limit_that_fits(9000, 1) >= 16000
    assert limit_that_fits(35000, 2) >= 4096
    assert limit_that_fits(39000, 3) is None
    assert limit_that_fits(5000, 4, "A summary") == 32000


async def test_a_real_overflow_and_the_users_own_limit_are_not_repaired(tmp_path):
    for prompt, chosen in [(41000, {}), (9000, {"sampling": {"max_tokens": 32000}})]:
        words = OVERFLOWS[0].format(limit=32000, prompt=prompt)
        async with (
            strict(lambda _, words=words: words) as (url, seen),
            proxied(tmp_path / "r", base_url=url, **chosen) as rig,
        ):
            response = await rig.chat(max_tokens=32000)
        assert (response.json()["error"]["message"], len(seen)) == (words, 1)


async def test_an_effort_is_translated_as_it_is_and_lowered_only_with_a_note(tmp_path):
    def check(body):
        return (
            "reasoning_effort: Input should be 'low', 'medium' or 'high'"
            if body["reasoning_effort"] != "high"
            else None
        )

    async with strict(check) as (url, seen):
        async with proxied(tmp_path / "a", base_url=url, dialect="chat", effort="max") as rig:
            assert (await rig.messages(output_config={"effort": "max"})).status_code == 200
            assert "lowers the reasoning effort to high" in rig.journal.notes[0]
        async with proxied(tmp_path / "b", base_url=url, dialect="chat", effort="max") as rig:
            assert (await rig.chat(reasoning_effort="max")).status_code == 400
    assert [each.body["reasoning_effort"] for each in seen] == ["max", "high", "max"]


def test_an_older_claude_gets_a_budget_for_the_effort():
    repairs = repairs_for(effort="medium")
    sent = request(
        "anthropic", max_tokens=32000, thinking={"type": "adaptive"}, output_config={"effort": "medium"}
    )
    assert repairs.learn(sent, refused("adaptive thinking is not supported on this model"), translated=True)
    expected = request("anthropic", max_tokens=32000, thinking={"type": "enabled", "budget_tokens": 8192})
    assert repairs.apply(sent, translated=True) == expected


async def test_a_chat_agent_is_moved_to_responses_when_the_endpoint_says_so(folder):
    async def answer(exchange, body):
        if "messages" in body:
            words = "This model is only supported in v1/responses and not in v1/chat/completions."
            return await exchange.reply(404, {"error": {"message": words}})
        if "temperature" in body:
            words = "Unsupported parameter: 'temperature' is not supported with this model."
            return await exchange.reply(400, {"error": {"message": words}})
        return await exchange.reply(200, build_reply("responses", ModelTurn("m", "Hello")))

    async with endpoint(answer) as (url, _), proxied(folder, base_url=url) as rig:
        for _ in range(2):
            assert (await rig.chat(temperature=0.2)).json()["choices"][0]["message"]["content"] == "Hello"
    assert [call.attempts for call in rig.calls] == [3, 1]


def test_a_model_that_chat_does_not_serve_moves_to_responses_if_there_is_that():
    failure = refused(
        "This model is only supported in v1/responses and not in v1/chat/completions.", "not-found"
    )
    assert (
        repairs_for(dialect="chat", base_url="http://127.0.0.1:1/v1/chat/completions").learn(
            request(), failure, translated=False
        )
        is None
    )
    repairs = repairs_for()
    assert repairs.learn(request(), failure, translated=False)
    assert (repairs.required_dialect("m"), repairs.required_dialect("other")) == ("responses", None)
    assert repairs.learn(request("responses"), refused("Not Found", "not-found"), translated=True)
    assert repairs.required_dialect("m") is None


def test_clouds_get_only_the_beta_flags_that_they_take():
    flags = (
        "claude-code-20250219,advanced-tool-use-2025-11-20,effort-2025-11-24,prompt-caching-scope-2026-01-05"
    )
    repairs = repairs_for("bedrock/anthropic.claude-x", "anthropic")
    headers = repairs.headers(request("anthropic"), {"anthropic-beta": flags})
    body = body_for_cloud("aws", request("anthropic"), headers)
    assert (body["anthropic_beta"], headers) == (["tool-search-tool-2025-10-19", "effort-2025-11-24"], {})
    assert "advanced-tool-use" in repairs.notes[0]


def test_a_gateway_that_refuses_a_beta_flag_gets_the_others():
    repairs, sent, headers = repairs_for(), request("anthropic"), {"anthropic-beta": "one-1, two-2"}
    assert repairs.headers(sent, headers) == headers
    assert repairs.learn(
        sent, refused("Unexpected value(s) `two-2` for the `anthropic-beta` header."), translated=False
    )
    assert repairs.headers(sent, headers) == {"anthropic-beta": "one-1"}


def test_headers_that_keep_a_cache_warm_are_forwarded_and_those_of_accounts_are_not():
    kept = {"x-affinity": "1", "x-session-affinity": "1", "accept": "text/event-stream"}
    assert (
        forwarded_headers(kept | {"openai-organization": "1", "x-goog-user-project": "1", "cookie": "1"})
        == kept
    )


def test_a_plain_schema_keeps_what_the_model_needs():
    schema = {
        "$schema": "x",
        "$defs": {"name": {"type": "string", "pattern": "^a"}},
        "properties": {
            "pattern": {"$ref": "#/$defs/name", "description": "What to find"},
            "size": {"type": "integer", "anyOf": [{"enum": [1, 2]}, {"type": "null"}]},
            "rest": {"type": "array"},
        },
        "required": ["pattern", "gone"],
    }
    assert plain_schemas(request(tools=[{"input_schema": schema}]))["tools"][0]["input_schema"] == {
        "type": "object",
        "properties": {
            "pattern": {"type": "string", "description": "What to find"},
            "size": {"type": "integer", "description": "One of [1, 2]."},
            "rest": {"type": "array", "items": {"type": "string"}},
        },
        "required": ["pattern"],
    }


WORDS = st.sampled_from(
    [
        "role",
        "content",
        "parts",
        "type",
        "text",
        "tool_calls",
        "id",
        "user",
        "assistant",
        "system",
        "tool",
        "image_url",
        "tool_reference",
        "tool_addition",
        "definition",
        "name",
        "function",
        "parameters",
        "properties",
        "anyOf",
        "allOf",
        "$ref",
        "#",
        "items",
        "enum",
        "array",
    ]
)
ANY_JSON = st.recursive(
    st.none() | st.integers(0, 1) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=4),
    max_leaves=12,
)
OBJECTS = st.lists(st.dictionaries(WORDS, ANY_JSON, max_size=4), max_size=3)


@SEEDED
@given(st.sampled_from(DIALECTS), OBJECTS, OBJECTS)
def test_no_body_makes_a_repair_raise_or_edit_it(dialect, messages, schemas):
    tools = [{"parameters": schema} for schema in schemas] + schemas
    original = ModelRequest(
        dialect, "generate", "m", False, {message_edits.MESSAGES_KEY[dialect]: messages, "tools": tools}
    )
    untouched = copy.deepcopy(original.body)
    repairs = repairs_for()
    for example in (example for fact in request_facts().repairs for example in fact.examples[:1]):
        repairs.learn(original, refused(example), translated=False)
    repairs.apply(original, translated=False)
    assert original.body == untouched
