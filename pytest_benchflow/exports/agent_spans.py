"""Spans that an agent exported itself, joined to its rollout's trace."""

import base64
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PlainSerializer

from pytest_benchflow.core import layout
from pytest_benchflow.core.errors import UnsupportedError
from pytest_benchflow.core.files import read_json_lines

Json = dict[str, Any]


def _as_hex(text: str) -> str:
    """OTLP/JSON spells a span's id in hex, and protobuf's own JSON in base64."""
    if text and len(data := bytes.fromhex(text) if len(text) == 16 else base64.b64decode(text)) == 8:
        return data.hex()
    if text:
        raise ValueError("is not a span's id")
    return text


_Id = Annotated[str, AfterValidator(_as_hex)]
_Nanos = Annotated[int, Field(ge=0, lt=2**64), PlainSerializer(str)]


class _Checked(BaseModel):
    """An agent is free to send anything, and one malformed span makes a collector refuse a whole batch."""

    model_config = ConfigDict(extra="ignore")


class _Value(_Checked):
    stringValue: str | None = None
    boolValue: bool | None = None
    intValue: Annotated[int, Field(ge=-(2**63), lt=2**63), PlainSerializer(str)] | None = None
    doubleValue: Annotated[float, Field(allow_inf_nan=False)] | None = None
    arrayValue: "_Values | None" = None
    kvlistValue: "_Pairs | None" = None


class _Pair(_Checked):
    key: str
    value: _Value = Field(default_factory=_Value)


class _Values(_Checked):
    values: list[_Value] = []


class _Pairs(_Checked):
    values: list[_Pair] = []


class _Described(_Checked):
    name: str | None = None
    attributes: list[_Pair] = []


class _Event(_Described):
    timeUnixNano: _Nanos = 0


class _Status(_Checked):
    code: int = Field(0, ge=0, le=2)
    message: str | None = None


class _AgentSpan(_Described):
    traceId: str
    spanId: _Id = Field(min_length=1)
    parentSpanId: _Id = ""
    kind: int = Field(0, ge=0, le=5)
    startTimeUnixNano: _Nanos
    endTimeUnixNano: _Nanos
    events: list[_Event] = []
    status: _Status = _Status()


class _Scope(_Checked):
    scope: _Described = _Described()
    spans: list[_AgentSpan] = []


class _Resource(_Checked):
    resource: _Described = _Described()
    scopeSpans: list[_Scope] = []


class _Request(_Checked):
    resourceSpans: list[_Resource]


def joined_spans(folder: Path, trace_id: str, agents: Mapping[str, str], root: str) -> tuple[list[Json], int]:
    """The agents' spans, moved under their roles' spans, and how many of their requests were malformed."""
    received: list[tuple[str, _Resource]] = []
    dropped = 0
    for line in read_json_lines(folder / layout.SPANS):
        try:
            request = _Request.model_validate(
                _from_protobuf(line["protobuf"]) if "protobuf" in line else line
            )
        except (ValueError, TypeError):
            dropped += 1
            continue
        only = next(iter(agents.values())) if len(agents) == 1 else root
        received += [
            (agents.get(str(line.get("role")), only), resource) for resource in request.resourceSpans
        ]
    known = {span.spanId for _, resource in received for span in _spans(resource)}
    for parent, resource in received:
        for span in _spans(resource):
            span.traceId = trace_id
            span.parentSpanId = span.parentSpanId if span.parentSpanId in known else parent
    return [resource.model_dump(mode="json", exclude_none=True) for _, resource in received], dropped


def _spans(resource: _Resource) -> Iterator[_AgentSpan]:
    return (span for scope in resource.scopeSpans for span in scope.spans)


def _from_protobuf(encoded: str) -> Json:
    try:
        from google.protobuf.json_format import MessageToDict
        from google.protobuf.message import DecodeError
        from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
    except ImportError:
        raise UnsupportedError(
            "An agent sent its spans as protobuf. Install pytest-benchflow[otlp]."
        ) from None
    try:
        request = ExportTraceServiceRequest.FromString(base64.b64decode(encoded))
    except DecodeError as error:
        raise ValueError(error) from None
    return dict(MessageToDict(request, use_integers_for_enums=True))
