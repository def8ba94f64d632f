"""OTLP traces, read by OpenTelemetry's own protobuf classes."""

import base64
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from google.protobuf.json_format import ParseDict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from pytest_benchflow.core import layout
from pytest_benchflow.core.files import read_json_lines
from pytest_benchflow.core.journal import Journal
from pytest_benchflow.exports.spans import to_trace
from tests.support.results import listing, rollouts, store


@pytest.fixture
def results(tmp_path):
    results = rollouts("P E")
    store(tmp_path / "job", results)
    listing(results[0])
    return results


@pytest.fixture
def collector():
    """A collector on loopback, which records requests in `seen` and gives the replies put in `answers`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            server.seen.append((self.path, self.headers, json.loads(body)))
            status, answer = server.answers.pop(0)
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.answers, server.url = [], [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def spans_of(request):
    """The spans of an export request, after checking that it is valid and that their ids are well formed."""
    ParseDict(request, ExportTraceServiceRequest())
    spans = [
        span
        for resource in request["resourceSpans"]
        for scope in resource["scopeSpans"]
        for span in scope["spans"]
    ]
    assert all(re.fullmatch("[0-9a-f]{32} [0-9a-f]{16}", f"{s['traceId']} {s['spanId']}") for s in spans)
    assert len({span["spanId"] for span in spans}) == len(spans)
    return spans


def tree(spans):
    """The names of each parent and child among the spans."""
    names = {span["spanId"]: span["name"] for span in spans}
    return sorted((names[span["parentSpanId"]], span["name"]) for span in spans if "parentSpanId" in span)


def values(span):
    """A span's attributes as a plain dict."""
    return {pair["key"]: next(iter(pair["value"].values())) for pair in span["attributes"]}


def test_a_rollout_is_a_tree_of_genai_spans(cli, results, tmp_path):
    assert cli("export", tmp_path / "job", "--format=otlp", "-o", tmp_path / "traces.jsonl").code == 0
    passed, (errored,) = map(spans_of, read_json_lines(tmp_path / "traces.jsonl"))
    assert tree(passed) == [
        *[("invoke_agent claude", "chat m")] * 3,
        ("invoke_agent claude", "execute_tool bash"),
        ("rollout t00", "chat m"),
        ("rollout t00", "invoke_agent claude"),
    ]
    assert values(passed[0])["gen_ai.evaluation.score.value"] == 1
    assert values(passed[1])["gen_ai.usage.input_tokens"] == "300"
    assert int(passed[-1]["endTimeUnixNano"]) - int(passed[-1]["startTimeUnixNano"]) == 10**9
    assert errored["status"]["code"] == 2 and "gen_ai.evaluation.score.value" not in values(errored)


def test_what_was_said_is_left_out_unless_asked_for(results):
    assert "a.txt" not in json.dumps(to_trace(results[0]))
    tool = values(spans_of(to_trace(results[0], content=True))[-1])
    assert (tool["gen_ai.tool.call.arguments"], tool["gen_ai.tool.call.result"]) == (
        '{"command": "ls"}',
        "a.txt",
    )


def test_an_agents_own_spans_join_the_trace(results):
    def request(name, span_id, **more):
        span = {
            "name": name,
            "traceId": "ab" * 16,
            "spanId": span_id,
            "startTimeUnixNano": 1,
            "endTimeUnixNano": "2",
        }
        return {"resourceSpans": [{"scopeSpans": [{"spans": [{**span, **more}]}]}]}

    binary = ExportTraceServiceRequest()
    spans = binary.resource_spans.add().scope_spans.add().spans
    ids = {"trace_id": b"\xab" * 16, "span_id": b"\x02" * 8, "parent_span_id": b"\x01" * 8}
    spans.add(name="search", kind=1, start_time_unix_nano=1, end_time_unix_nano=2, **ids)
    for line in [
        {"protobuf": base64.b64encode(binary.SerializeToString()).decode(), "role": "agent"},
        request("plan", "01" * 8, unknown=1),
        request("short id", "01"),
        request("bad value", "03" * 8, attributes=[{"key": "k", "value": 1}]),
        {"protobuf": "/w=="},
    ]:
        Journal(results[0].rollout_dir).append(layout.SPANS, line)
    spans = spans_of(to_trace(results[0]))
    assert {("invoke_agent claude", "plan"), ("plan", "search")} < set(tree(spans))
    assert len({span["traceId"] for span in spans}) == 1
    assert values(spans[0])["benchflow.dropped_agent_spans"] == "3"


def test_traces_are_sent_again_to_a_busy_collector(cli, results, tmp_path, collector, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-team=a%20b, x-key=c=")
    collector.answers = [(503, {}), (200, {"partialSuccess": {}})]
    assert cli("export", tmp_path / "job", "--format=otlp", "-o", collector.url).out == "Sent 8 spans.\n"
    path, headers, body = collector.seen[1]
    assert (path, headers["x-team"], headers["x-key"], len(spans_of(body))) == ("/v1/traces", "a b", "c=", 8)


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        ((401, {}), "401"),
        ((302, {}), "302"),
        ((200, {"partialSuccess": {"rejectedSpans": "2"}}), "rejected 2"),
    ],
)
def test_a_refusal_is_reported(cli, results, tmp_path, collector, answer, said):
    collector.answers = [answer]
    ran = cli("export", tmp_path / "job", "--format=otlp", "-o", f"{collector.url}/v1/traces")
    assert (ran.code, len(collector.seen)) == (2, 1) and said in ran.err
