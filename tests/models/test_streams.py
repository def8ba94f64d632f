"""Joining a stream into a reply, in the ways that real servers split and end one.

docs/endpoints.md says which server does what.
"""

import copy
import json
from contextlib import suppress

import pytest
from hypothesis import given, settings, strategies as st

from pytest_benchflow.models.dialects.failures import classify, failure_in_reply
from pytest_benchflow.models.dialects.sse import DONE
from pytest_benchflow.models.dialects.streams import StreamJoiner
from pytest_benchflow.models.dialects.usage import usage_of
from pytest_benchflow.models.dialects.wire import DIALECTS

SEEDED = settings(derandomize=True, deadline=None, max_examples=150, database=None)


def joined(dialect, *events):
    """The joiner after these events. It must leave them unchanged, and not mind being read on the way."""
    before = copy.deepcopy(events)
    joiner, read_often = StreamJoiner(dialect), StreamJoiner(dialect)
    for event in events:
        joiner.add(event)
        read_often.add(event)
        json.dumps(read_often.reply)
    assert joiner.reply == read_often.reply
    assert events == before
    return joiner


def chunk(delta=None, finish=None, **beside):
    return {"id": "c", "choices": [{"index": 0, "delta": delta or {}, "finish_reason": finish, **beside}]}


def call(name=None, arguments=None, **labels):
    function = {key: value for key, value in [("name", name), ("arguments", arguments)] if value is not None}
    return chunk({"tool_calls": [labels | {"function": function}]})


def message_of(*events):
    return joined("chat", *events).reply["choices"][0]["message"]


def counts(dialect, *events):
    usage = usage_of(dialect, joined(dialect, *events).reply)
    return usage.input_tokens, usage.cache_read_tokens, usage.output_tokens


def start(**usage):
    return {"type": "message_start", "message": {"role": "assistant", "content": [], "usage": usage}}


def block(index=0, **fields):
    return {"type": "content_block_start", "index": index, "content_block": fields}


def delta(index=0, **fields):
    return {"type": "content_block_delta", "index": index, "delta": fields}


def stop(reason="end_turn", **usage):
    return {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage}


def item(state, **fields):
    return {"type": f"response.output_item.{state}", "item": fields}


def candidate(*parts, **beside):
    return {"candidates": [{"content": {"role": "model", "parts": list(parts)}, **beside}]}


def text(words):
    return {"type": "text", "text": words}


OPENINGS = {
    "anthropic": [start(input_tokens=9), {"type": "ping"}, block(type="text", text=""), delta(text="")],
    "chat": [
        {"id": "", "choices": [], "prompt_filter_results": [{"prompt_index": 0}]},
        chunk({"role": "assistant", "content": "", "refusal": None, "tool_calls": []}),
        chunk({"content": [text("")]}, content_filter_results={"hate": {"severity": "safe"}}),
    ],
    "responses": [
        {"type": "codex.rate_limits", "rate_limits": {"allowed": True}},
        {"type": "response.created", "response": {"status": "in_progress", "error": None, "output": []}},
        item("added", type="reasoning", id="r", summary=[]),
        item("done", type="reasoning", id="r", summary=[]),
        item("added", type="message", id="m", content=[]),
        {"type": "response.output_text.delta", "delta": ""},
    ],
    "gemini": [candidate({"text": ""}), {"usageMetadata": {"promptTokenCount": 9}}],
}


@pytest.mark.parametrize(
    ("dialect", "event"),
    [
        ("anthropic", delta(type="text_delta", text="Hi")),
        ("anthropic", block(1, type="tool_use", id="c", name="ls", input={})),
        ("anthropic", block(1, type="redacted_thinking", data="x")),
        ("chat", chunk({"content": "Hi"})),
        ("chat", chunk({"reasoning": "Hm"})),
        ("chat", chunk({"refusal": "No"})),
        ("chat", call("ls", index=0)),
        ("responses", {"type": "response.reasoning_summary_text.delta", "delta": "Hm"}),
        ("responses", item("added", type="function_call", name="ls")),
        ("responses", item("done", type="message", content=[{"type": "output_text", "text": "Hi"}])),
        ("gemini", candidate({"text": "Hm", "thought": True})),
        ("gemini", candidate({"functionCall": {"name": "ls"}})),
    ],
)
def test_content_begins_when_the_model_produces_something(dialect, event):
    joiner = joined(dialect, *OPENINGS[dialect])
    assert not (joiner.has_content or joiner.complete or joiner.error)
    joiner.add(event)
    assert joiner.has_content and not joiner.complete


TWO_CALLS = [("ls", '{"a":1}'), ("ls", '{"a":2}')]
ONE_CALL = [("list_files", '{"a":{"a":1}}')]


@pytest.mark.parametrize(
    ("events", "calls"),
    [
        pytest.param(
            [
                call("ls", '{"a":', index=0, id="x"),
                call("ls", '{"a":', index=1, id="y"),
                call(None, "1}", index=0),
                call(None, "2}", index=1),
            ],
            TWO_CALLS,
            id="interleaved",
        ),
        pytest.param(
            [call(*TWO_CALLS[0], index=0, id="x"), call(*TWO_CALLS[1], index=0, id="y")],
            TWO_CALLS,
            id="always index 0",
        ),
        pytest.param(
            [call(*TWO_CALLS[0], id=""), call(*TWO_CALLS[1], id="")], TWO_CALLS, id="no index or id"
        ),
        pytest.param(
            [call(*TWO_CALLS[0], index=0, id="x"), call(*TWO_CALLS[1], index=0, id="x")],
            TWO_CALLS,
            id="one id",
        ),
        pytest.param(
            [call("pwd", "{}"), call("pwd"), call(None, "{}")], [("pwd", "{}")] * 2, id="no arguments"
        ),
        pytest.param(
            [
                call("ls", '{"a":', id="x"),
                call("ls", '{"a":', id="y"),
                call(None, "1}", id="x"),
                call(None, "2}", id="y"),
            ],
            TWO_CALLS,
            id="only ids",
        ),
        pytest.param(
            [call("list_files", '{"a":', index=0, id="x"), call(None, '{"a":1}}')],
            ONE_CALL,
            id="index only at first",
        ),
        pytest.param(
            [call("list_files", part, index=0, id="x") for part in ('{"a":', '{"a":', "1}}", "")],
            ONE_CALL,
            id="labels repeated",
        ),
        pytest.param(
            [call("list_files", '{"a":', index=0, id="x"), call("", '{"a":1}}', index=0, id="y")],
            ONE_CALL,
            id="new id in each piece",
        ),
        pytest.param(
            [call("list_", index=0), call("files", ONE_CALL[0][1], index=0)], ONE_CALL, id="name in parts"
        ),
        pytest.param([call("list_", index=0), call(*ONE_CALL[0], index=0)], ONE_CALL, id="name grows"),
        pytest.param([call(*ONE_CALL[0], index=0, id="x")] * 2, ONE_CALL, id="whole call again"),
        pytest.param(
            [call("list_files", "{}", index=0, id="x"), call(None, ONE_CALL[0][1], index=0)],
            ONE_CALL,
            id="placeholder",
        ),
        pytest.param(
            [call("ls", {"a": "b"}), call("ls", {"a": "c"})],
            [("ls", {"a": "b"}), ("ls", {"a": "c"})],
            id="objects",
        ),
    ],
)
def test_tool_calls_are_put_together(events, calls):
    made = message_of(*events)["tool_calls"]
    assert [(one["function"]["name"], one["function"]["arguments"]) for one in made] == calls
    assert made[0].get("id") == events[0]["choices"][0]["delta"]["tool_calls"][0].get("id")


def test_a_signature_that_comes_by_itself_stays_with_its_call():
    signature = {"extra_content": {"google": {"thought_signature": "s"}}}
    (made,) = message_of(call("ls", "{}", id="x"), chunk({"tool_calls": [signature]}))["tool_calls"]
    assert made == {"id": "x", "function": {"name": "ls", "arguments": "{}"}} | signature


def test_content_may_come_as_parts_and_as_text():
    thoughts = [
        chunk({"content": [{"type": "thinking", "thinking": [text(words)]}]}) for words in ("One ", "file.")
    ]
    words = [chunk({"content": content}) for content in ([text("I will")], " write", "", " it.")]
    assert message_of(chunk({"content": ""}), *thoughts, *words)["content"] == [
        {"type": "thinking", "thinking": [text("One file.")]},
        text("I will write it."),
    ]
    assert message_of(*words[1:], words[0])["content"] == [text(" write it.I will")]


def test_reasoning_details_are_joined_but_signed_and_encrypted_ones_are_kept_apart():
    plain = {"type": "reasoning.text", "format": "f", "index": 0}
    secret = {"type": "reasoning.encrypted", "data": "x", "index": 0}
    details = [
        plain | {"text": "a"},
        plain | {"text": "b"},
        plain | {"signature": "s"},
        plain | {"text": "c"},
        secret,
        secret,
    ]
    message = message_of(
        *[chunk({"reasoning": one.get("text"), "reasoning_details": [one]}) for one in details]
    )
    assert message["reasoning"] == "abc"
    assert message["reasoning_details"] == [plain | {"text": "ab", "signature": "s"}, *details[3:]]


def test_what_is_repeated_in_each_chunk_is_not_added_up():
    safe = {"hate": {"severity": "safe"}}
    piece = chunk(
        {"role": "assistant", "content": "a", "channel": "final"}, content_filter_results=safe, token_ids=[7]
    )
    whole = {"role": "assistant", "content": "aa"}
    (choice,) = joined("chat", piece, piece, chunk(None, "length", message=whole), chunk(None, "stop")).reply[
        "choices"
    ]
    assert choice["message"] == whole | {"channel": "final"}
    assert (choice["content_filter_results"], choice["token_ids"], choice["finish_reason"]) == (
        safe,
        [7, 7],
        "length",
    )
    assert message_of(chunk(None, "stop", message=whole)) == whole


USAGE = {"prompt_tokens": 100, "completion_tokens": 5, "cached_tokens": 90}


@pytest.mark.parametrize(
    "events",
    [
        [chunk(None, "stop") | {"x_groq": {"usage": USAGE}}],
        [chunk(None, "stop", usage=USAGE)],
        [chunk(None, "stop") | {"timings": {"prompt_n": 10, "cache_n": 90, "predicted_n": 5}}],
        [chunk({"content": "a"}) | {"usage": USAGE | {"completion_tokens": count}} for count in (1, 3, 5)],
        [{"choices": [], "usage": USAGE}, chunk(None, "stop") | {"usage": dict.fromkeys(USAGE, 0)}],
        [chunk({"content": "a"}), {"error": {"code": 502, "message": "Gone"}, "usage": USAGE}],
    ],
)
def test_a_chats_usage_is_found_and_counted_once(events):
    assert counts("chat", *events) == (100, 90, 5)


@pytest.mark.parametrize(
    ("first", "last", "cached"),
    [
        ({"input_tokens": 10, "cache_read_input_tokens": 90}, {}, 90),
        (
            {"input_tokens": 10, "cache_read_input_tokens": 90},
            {"input_tokens": 0, "cache_read_input_tokens": 0},
            90,
        ),
        (
            {"input_tokens": 10, "cache_read_input_tokens": 90},
            {"input_tokens": None, "cache_read_input_tokens": 90},
            90,
        ),
        ({"input_tokens": 10, "cache_read_input_tokens": 90}, {"input_tokens": 100}, 90),
        ({"input_tokens": 0}, {"input_tokens": 10, "cache_read_input_tokens": 90}, 90),
        ({"input_tokens": 100}, {"input_tokens": 10, "cache_read_input_tokens": 90}, 90),
        ({"input_tokens": 100}, {"input_tokens": 0, "cache_read_input_tokens": 100}, 100),
        (
            {"input_tokens": 100, "cache_read_input_tokens": 100},
            {"input_tokens": 0, "cache_read_input_tokens": 100},
            100,
        ),
        ({"input_tokens": 100}, {"input_tokens": 0, "cache_creation_input_tokens": 100}, 0),
    ],
)
def test_cached_tokens_in_a_messages_stream_are_counted_once(first, last, cached):
    assert counts("anthropic", start(output_tokens=1, **first), stop(output_tokens=5, **last)) == (
        100,
        cached,
        5,
    )


def test_a_messages_stream_is_whole_once_its_stop_reason_has_come():
    events = [
        start(),
        block(1, type="tool_use", id="x", name="ls", input={}),
        block(2, type="text", text=""),
        delta(1, partial_json='{"a"'),
        delta(2, type="text_delta", text="Hi"),
        delta(1, partial_json=":1}"),
    ]
    assert not joined("anthropic", *events, stop(None), DONE).complete
    joiner = joined("anthropic", *events, stop("tool_use"))
    assert joiner.complete
    assert joiner.reply["content"] == [
        {"type": "tool_use", "id": "x", "name": "ls", "input": {"a": 1}},
        text("Hi"),
    ]


def test_a_chat_is_whole_at_its_reason_or_at_done():
    said = chunk({"content": "Hi"}, "")
    assert not joined("chat", said, chunk(None, "null")).complete
    assert not joined("chat", DONE).complete
    for last in (DONE, chunk(None, "eos")):
        joiner = joined("chat", said, last)
        assert joiner.complete and failure_in_reply("chat", joiner.reply) is None


@pytest.mark.parametrize(
    ("last", "kind"), [("completed", None), ("done", None), ("incomplete", None), ("cancelled", "cut")]
)
def test_a_response_is_whole_at_any_last_event(last, kind):
    done = item("done", type="message", content=[{"type": "output_text", "text": "Hi"}])
    joiner = joined("responses", done, {"type": f"response.{last}", "response": {"output": None}})
    assert joiner.complete and joiner.reply["output"] == [done["item"]]
    assert getattr(failure_in_reply("responses", joiner.reply), "kind", None) == kind


def test_geminis_text_is_joined_but_not_across_thoughts_or_signatures():
    parts = (
        [{"text": "a", "thought": True}] * 2 + [{"text": "b"}] * 2 + [{"text": "", "thoughtSignature": "s"}]
    )
    usage = {"usageMetadata": {"promptTokenCount": 100, "candidatesTokenCount": 5}}
    events = [candidate(part) | usage for part in parts]
    joiner = joined(
        "gemini", *events, candidate(finishReason="STOP") | {"usageMetadata": {"trafficType": "ON_DEMAND"}}
    )
    assert joiner.complete and usage_of("gemini", joiner.reply).total_tokens == 105
    assert joiner.reply["candidates"][0]["content"]["parts"] == [
        {"text": "aa", "thought": True},
        {"text": "bb"},
        parts[-1],
    ]


@pytest.mark.parametrize(
    "event",
    [
        {"error": "Gone"},
        {"object": "error", "message": "Gone", "code": 500},
        {"code": "InternalError", "message": "Gone"},
        chunk(None, "error") | {"error": {"code": "server_error", "message": "Gone"}},
        chunk(None, "error", error={"code": 502, "message": "Gone"}),
        chunk(None, "stop") | {"x_groq": {"error": "Gone"}},
        chunk(None, "stop") | {"base_resp": {"status_code": 1000, "status_msg": "Gone"}},
    ],
)
def test_an_error_in_a_stream_is_never_its_normal_end(event):
    joiner = joined("chat", chunk({"content": "Hi"}), event, DONE)
    failure = classify(None, joiner.error)
    assert (joiner.complete, failure.kind, failure.message) == (False, "unavailable", "Gone")


@SEEDED
@given(
    st.lists(
        st.dictionaries(st.text("a{}", max_size=2), st.just({}) | st.text('{}"', max_size=3), min_size=1),
        min_size=1,
        max_size=3,
    ),
    st.data(),
)
def test_calls_are_the_same_however_their_arguments_are_split(inputs, data):
    has_index, has_id, repeats_name = data.draw(st.tuples(st.booleans(), st.booleans(), st.booleans()))
    events = []
    for number, arguments in enumerate(map(json.dumps, inputs)):
        labels = ({"index": number} if has_index else {}) | ({"id": f"c{number}"} if has_id else {})
        cuts = sorted(data.draw(st.sets(st.integers(1, len(arguments) - 1), max_size=4)))
        for begin, end in zip([0, *cuts], [*cuts, None], strict=True):
            events.append(call("ls" if repeats_name or not begin else None, arguments[begin:end], **labels))
    assert [json.loads(one["function"]["arguments"]) for one in message_of(*events)["tool_calls"]] == inputs


def damaged(value, data):
    """A copy of some JSON, in which one value has been replaced by one of any type."""
    if not value or not isinstance(value, dict | list) or data.draw(st.integers(0, 4)) == 0:
        return data.draw(st.sampled_from([None, 0, 7, True, "", "x", [], ["x"], [{}], {}, {"type": "text"}]))
    key = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    changed = value.copy()
    changed[key] = damaged(value[key], data)
    return changed


@SEEDED
@given(st.sampled_from(DIALECTS), st.data())
def test_a_damaged_stream_always_leaves_a_reply_that_can_be_read(dialect, data):
    body = {
        "anthropic": [
            delta(text="a"),
            block(1, type="tool_use", input={}),
            delta(1, partial_json="{}"),
            stop(input_tokens=9),
        ],
        "chat": [
            chunk({"content": "a"}),
            call("ls", "{}", index=0, id="x"),
            chunk(None, "stop", usage=USAGE),
        ],
        "responses": [{"type": "response.completed", "response": {"output": [{"type": "message"}]}}],
        "gemini": [candidate({"text": "a"}, finishReason="STOP")],
    }[dialect]
    joiner = StreamJoiner(dialect)
    for event in (OPENINGS[dialect] + body) * 2:
        if isinstance(event := damaged(event, data) if data.draw(st.booleans()) else event, dict):
            with suppress(LookupError, TypeError, AttributeError):  # The relay reports these as a fault.
                joiner.add(event)
    assert json.loads(json.dumps(joiner.reply)) == joiner.reply
    failure_in_reply(dialect, joiner.reply)
    usage_of(dialect, joiner.reply)
