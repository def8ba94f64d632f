"""Reading errors, endings and token counts: every fact in `reply_facts.toml`, and what must not match one."""

import json
import time
import tomllib
from datetime import UTC, datetime
from typing import get_args

import pytest
from hypothesis import given, settings, strategies as st

from pytest_benchflow.models.dialects import reply_facts
from pytest_benchflow.models.dialects.failures import (
    MAX_MESSAGE_LENGTH,
    FailureKind,
    classify,
    failure_in_reply,
    hit_output_limit,
    reports_error,
)
from pytest_benchflow.models.dialects.streams import StreamJoiner, events_of
from pytest_benchflow.models.dialects.usage import usage_of
from pytest_benchflow.models.dialects.wire import DIALECTS

FACTS = tomllib.loads(reply_facts.FACTS_FILE.read_text(encoding="utf-8"))
KEYS = {
    "error": {"kind", "codes", "wording", "headers", "statuses", "busy", "final", "unless_wait_under_sec"},
    "ending": {"means", "reasons"},
    "usage": {"dialect", "paths"},
}


def samples(section):
    return [
        pytest.param(table, sample, id=f"{table.get('kind') or table['dialect']}-{table['endpoints'][0]}")
        for table in FACTS[section]
        for sample in table["samples"]
    ]


def reply_ending(dialect, reason, *, calls=False):
    """A reply with some text, and perhaps a tool call, that ends for `reason`."""
    if dialect == "anthropic":
        call = {"type": "tool_use", "id": "c", "name": "ls", "input": {}}
        return {"content": [{"type": "text", "text": "Hi"}] + [call] * calls, "stop_reason": reason}
    if dialect == "chat":
        call = {"id": "c", "function": {"name": "ls", "arguments": "{}"}}
        return {
            "choices": [{"message": {"content": "Hi", "tool_calls": [call] * calls}, "finish_reason": reason}]
        }
    if dialect == "gemini":
        parts = [{"text": "Hi"}] + [{"functionCall": {"name": "ls"}}] * calls
        return {"candidates": [{"content": {"parts": parts}, "finishReason": reason}]}
    call = {"type": "function_call", "call_id": "c", "name": "ls", "arguments": "{}"}
    message = {"type": "message", "content": [{"type": "output_text", "text": "Hi"}]}
    return {
        "output": [message] + [call] * calls,
        "status": "incomplete",
        "incomplete_details": {"reason": reason},
    }


def kind_of(dialect, reply):
    failure = failure_in_reply(dialect, reply)
    return failure and failure.kind


def test_every_fact_has_a_source_and_only_known_keys():
    for section, tables in FACTS.items():
        for table in tables:
            assert table["source"] and table["endpoints"]
            assert table.keys() <= KEYS[section] | {"source", "endpoints", "samples"}
    assert {table["kind"] for table in FACTS["error"]} <= set(get_args(FailureKind))
    reasons = [reason.lower() for table in FACTS["ending"] for reason in table["reasons"]]
    assert len(reasons) == len(set(reasons))


def test_every_provider_has_facts_of_each_sort():
    providers = tomllib.loads((reply_facts.FACTS_FILE.parents[1] / "providers/providers.toml").read_text())
    for section in ("error", "usage"):
        assert {*providers, "sglang"} <= {name for table in FACTS[section] for name in table["endpoints"]}


@pytest.mark.parametrize(("table", "sample"), samples("error"))
def test_an_error_is_read_as_its_table_says(table, sample):
    text = sample["body"]
    body = json.loads(text) if text.startswith(("{", "[")) else None
    failure = classify(sample.get("status"), body, text, sample.get("headers"))
    assert (failure.kind, failure.busy, failure.final) == (table["kind"], "busy" in table, "final" in table)
    assert failure.retry_after_sec == pytest.approx(sample.get("wait"))
    if "status" not in sample:
        for dialect in DIALECTS:
            assert reports_error(dialect, body)
            joiner = StreamJoiner(dialect)
            joiner.add(body)
            assert (joiner.error, joiner.complete, joiner.has_content) == (body, False, False)


@pytest.mark.parametrize("table", [table for table in FACTS["error"] if "codes" in table])
def test_each_code_is_enough_by_itself(table):
    for code in table["codes"]:
        assert classify(400, {"error": {"code": code.replace("*", "x")}}).kind == table["kind"], code


@pytest.mark.parametrize(
    ("status", "message", "kind"),
    [
        (429, "Too many tokens for your context window tier: maximum context length is 8000", "rate-limit"),
        (429, "Quota exceeded for aiplatform.googleapis.com/tokens_per_minute_per_base_model", "rate-limit"),
        (429, "Quota exceeded for metric: requests, limit: 0.5", "rate-limit"),
        (
            429,
            "Rate limit reached. You can increase it by adding a payment method at /billing.",
            "rate-limit",
        ),
        (400, "max_tokens=32000 cannot be greater than max_model_len=8192.", "request"),
        (400, "`max_tokens` must be less than or equal to `8192`, less than the `context_window`", "request"),
        (400, "The long context beta is not yet available for this subscription.", "request"),
        (400, "image exceeds the limit of 5242880 bytes", "request"),
        (400, "[{'type': 'missing', 'msg': 'Field required', 'input': 'prompt is too long'}]", "request"),
        (
            500,
            "error parsing tool call: raw='echo insufficient balance', err=invalid character",
            "unavailable",
        ),
        (500, "model requires more system memory than is available; reduce the context size", "unavailable"),
        (500, "error loading model: missing tensor", "unavailable"),
        (504, "context deadline exceeded", "unavailable"),
        (502, "Bad gateway", "unavailable"),
    ],
)
def test_words_that_only_resemble_another_kind(status, message, kind):
    failure = classify(status, {"error": {"message": message}})
    assert (failure.kind, failure.busy) == (kind, False)


def test_a_failed_response_is_not_judged_by_the_request_that_it_repeats():
    response = {"status": "failed", "error": None, "instructions": "The prompt is too long.", "output": []}
    for body in (response, {"type": "response.completed", "response": response}):
        assert reports_error("responses", body)
        assert classify(None, body).kind == "unavailable"


def test_the_endpoint_says_whether_to_retry():
    assert classify(500, None, "Oops", {"x-should-retry": "false"}).final
    assert classify(400, None, "Oops", {"x-should-retry": "true"}).kind == "unavailable"
    allowed = {
        "anthropic-ratelimit-unified-status": "allowed",
        "anthropic-ratelimit-unified-overage-status": "rejected",
    }
    assert classify(429, None, "Oops", allowed).kind == "rate-limit"


def test_a_message_keeps_the_cause_wherever_it_is():
    def message(error):
        return classify(400, {"error": error}).message

    assert (
        message({"message": "Param Incorrect", "param": "text is not set"})
        == "Param Incorrect: text is not set"
    )
    assert message({"message": json.dumps({"error": {"message": "inner"}})}) == "inner"
    assert message({"message": "Provider returned error", "metadata": {"raw": "why"}}).endswith("error: why")
    assert "'top_k'" in message(
        {"message": {"detail": [{"type": "extra_forbidden", "loc": ["body", "top_k"]}]}}
    )
    long = message({"message": "First " + "x " * 5000 + "last"})
    assert (long[:5], long[-4:], len(long)) == ("First", "last", MAX_MESSAGE_LENGTH)


@pytest.mark.parametrize(
    ("headers", "wait"),
    [
        ({"retry-after-ms": "1500", "retry-after": "2"}, 1.5),
        ({"retry-after": "0", "x-ratelimit-reset-tokens": "9s"}, 0),
        ({"retry-after": "Wed, 21 Oct 2015 07:28:00 GMT"}, 0),
        ({"retry-after": "-1"}, None),
        ({"retry-after": "nan"}, None),
        ({"x-ratelimit-reset-tokens": "7.5s", "x-ratelimit-remaining-tokens": "0"}, 7.5),
        ({"x-ratelimit-reset-tokens": "7.5s", "x-ratelimit-remaining-tokens": "900"}, None),
        ({"x-ratelimit-reset-tokens": "120ms", "x-ratelimit-reset-requests": "3"}, 3),
        ({"x-ratelimit-reset-requests": "6m0s"}, 60),
    ],
)
def test_the_wait_in_a_rate_limits_headers(headers, wait):
    assert classify(429, None, "Slow down", headers).retry_after_sec == wait


def test_a_limit_may_reset_at_a_time():
    soon = time.time() + 40
    for headers in (
        {"anthropic-ratelimit-input-tokens-reset": f"{datetime.fromtimestamp(soon, UTC):%FT%TZ}"},
        {"x-ratelimit-reset": str(int(soon))},
        {"x-ratelimit-reset": str(int(soon * 1000))},
    ):
        assert 0 < classify(429, None, "", headers).retry_after_sec <= 40
        assert classify(500, None, "", headers).retry_after_sec is None


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("table", FACTS["ending"], ids=lambda table: table["means"])
def test_an_ending_is_read_as_its_table_says(dialect, table):
    kind = {"refusal": "refusal", "overflow": "overflow", "aborted": "cut"}.get(table["means"])
    for reason in filter(None, table["reasons"]):
        for calls in (True,) if reason in ("tool_calls", "tool_use") else (False, True):
            reply = reply_ending(dialect, reason, calls=calls)
            joiner = StreamJoiner(dialect)
            for event in events_of(dialect, reply):
                joiner.add(event)
            assert kind_of(dialect, reply) == kind_of(dialect, joiner.reply) == kind, reason
            assert hit_output_limit(dialect, reply) is (table["means"] in ("length", "overflow"))
            assert not reports_error(dialect, reply)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_reply_that_is_not_understood_is_a_fault(dialect):
    assert kind_of(dialect, reply_ending(dialect, None)) == (
        "unavailable" if dialect == "anthropic" else None
    )
    assert kind_of(dialect, reply_ending(dialect, None, calls=True)) is None
    assert kind_of(dialect, reply_ending(dialect, "evicted", calls=True)) is None
    for reply, words in [
        (reply_ending(dialect, "evicted"), "unknown reason 'evicted'"),
        ({"id": "1", "result": "Hi"}, f"not in the {dialect} dialect: it has only id, result"),
        ({}, "empty"),
    ]:
        failure = failure_in_reply(dialect, reply)
        assert failure.kind == "unavailable" and words in failure.message


@pytest.mark.parametrize(
    ("choice", "kind"),
    [
        ({"finish_reason": "content_filter: PROHIBITED_CONTENT"}, "refusal"),
        ({"finish_reason": "function_call_filter: MALFORMED_FUNCTION_CALL"}, None),
        ({"finish_reason": "error", "native_finish_reason": "MALFORMED_FUNCTION_CALL"}, None),
        ({"finish_reason": "error", "native_finish_reason": "stop"}, "cut"),
        ({"finish_reason": "stop", "native_finish_reason": "network_error"}, "cut"),
        ({"finish_reason": "stop", "native_finish_reason": "its own word"}, None),
        ({"finish_reason": "stop", "message": {"refusal": "No."}}, "refusal"),
        ({"finish_reason": "error", "error": {"code": 429, "message": "Slow down"}}, "rate-limit"),
        ({"finish_reason": "stop", "error": None}, None),
    ],
)
def test_a_chat_choice_may_say_more_than_its_reason(choice, kind):
    assert kind_of("chat", {"choices": [choice]}) == kind


def test_a_reply_with_no_room_for_a_token_is_an_overflow():
    reply = {"choices": [{"message": {"role": "assistant", "content": ""}, "finish_reason": "length"}]}
    usage = {"prompt_tokens": 262_144, "completion_tokens": 0}
    assert kind_of("chat", reply | {"usage": usage}) == "overflow"
    assert (
        kind_of("chat", reply | {"usage": usage | {"total_tokens": 263_000}}) is None
    )  # It all went on thinking.


def test_an_empty_reply_to_a_short_prompt_is_no_overflow():
    reply = {"choices": [{"message": {}, "finish_reason": "length"}], "usage": {"prompt_tokens": 5}}
    assert kind_of("chat", reply) is None


def test_fields_that_say_that_all_is_well_are_no_error():
    fine = {
        "error": {"code": 0, "message": ""},
        "base_resp": {"status_code": 0},
        "message": "ok",
        "success": True,
    }
    assert not reports_error("chat", reply_ending("chat", "stop") | fine)


@pytest.mark.parametrize(("table", "sample"), samples("usage"))
def test_tokens_are_counted_as_their_table_says(table, sample):
    usage = usage_of(table["dialect"], json.loads(sample["body"]))
    counts = [usage.input_tokens, usage.cache_read_tokens, usage.cache_write_tokens, usage.output_tokens]
    assert counts == sample["counts"]


KNOWN_WORDS = """
error errors message code type status details metadata raw param base_resp status_code response output
choices candidates content parts finish_reason stop_reason finishReason promptFeedback incomplete_details
usage iterations input_tokens prompt_tokens total_tokens cached_tokens cache_read_input_tokens retryDelay
failed length compaction 429 9s {} [1]
"""
WORDS = KNOWN_WORDS.split()
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.sampled_from(WORDS),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=4),
    max_leaves=12,
)


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(ANY_JSON, st.text(max_size=30))
def test_no_body_breaks_a_reader(body, header):
    failure = classify(None, body, headers={"retry-after": header, "x-ratelimit-reset": header})
    assert 0 < len(failure.message) <= MAX_MESSAGE_LENGTH
    assert 0 <= (failure.retry_after_sec or 0) < float("inf")
    for dialect in DIALECTS:
        is_error = reports_error(dialect, body)
        if isinstance(body, dict):
            assert failure_in_reply(dialect, body) or not is_error
            usage = usage_of(dialect, body)
            assert not usage or usage.cache_read_tokens + usage.cache_write_tokens <= usage.input_tokens
