"""Reading the OpenTelemetry spans that an agent exported itself, to add them to its rollout's trace."""

import base64
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PlainSerializer

from pytest_benchflow.core import layout
from pytest_benchflow.core.errors import UnsupportedError
from pytest_benchflow.core.files import read_json_lines

Json = dict[str, Any]

_SPAN_ID_BYTES = 8


def _as_hex(span_id: str) -> str:
    """A span's id in hex, as OTLP/JSON writes it. It may be given in base64, as protobuf's own JSON does."""
    if not span_id:
        return span_id
    is_hex = len(span_id) == 2 * _SPAN_ID_BYTES
    data = bytes.fromhex(span_id) if is_hex else base64.b64decode(span_id)
    if len(data) != _SPAN_ID_BYTES:
        raise ValueError("is not a span's id")
    return data.hex()


_SpanId = Annotated[str, AfterValidator(_as_hex)]
_Nanoseconds = Annotated[int, Field(ge=0, lt=2**64), PlainSerializer(str)]


class _OtlpModel(BaseModel):
    """The base of the models that validate an agent's OTLP messages.

    An agent is free to send anything, and one malformed span makes a collector refuse a whole batch.
    """

    model_config = ConfigDict(extra="ignore")


class _OtlpValue(_OtlpModel):
    stringValue: str | None = None
    boolValue: bool | None = None
    intValue: Annotated[int, Field(ge=-(2**63), lt=2**63), PlainSerializer(str)] | None = None
    doubleValue: Annotated[float, Field(allow_inf_nan=False)] | None = None
    arrayValue: "_OtlpArray | None" = None
    kvlistValue: "_OtlpKeyValueList | None" = None


class _OtlpKeyValue(_OtlpModel):
    key: str
    value: _OtlpValue = Field(default_factory=_OtlpValue)


class _OtlpArray(_OtlpModel):
    values: list[_OtlpValue] = []


class _OtlpKeyValueList(_OtlpModel):
    values: list[_OtlpKeyValue] = []


class _OtlpNamed(_OtlpModel):
    name: str | None = None
    attributes: list[_OtlpKeyValue] = []


class _OtlpEvent(_OtlpNamed):
    timeUnixNano: _Nanoseconds = 0


class _OtlpStatus(_OtlpModel):
    code: int = Field(0, ge=0, le=2)
    message: str | None = None


class _OtlpSpan(_OtlpNamed):
    traceId: str
    spanId: _SpanId = Field(min_length=1)
    parentSpanId: _SpanId = ""
    kind: int = Field(0, ge=0, le=5)
    startTimeUnixNano: _Nanoseconds
    endTimeUnixNano: _Nanoseconds
    events: list[_OtlpEvent] = []
    status: _OtlpStatus = _OtlpStatus()


class _OtlpScopeSpans(_OtlpModel):
    scope: _OtlpNamed = _OtlpNamed()
    spans: list[_OtlpSpan] = []


class _OtlpResourceSpans(_OtlpModel):
    resource: _OtlpNamed = _OtlpNamed()
    scopeSpans: list[_OtlpScopeSpans] = []


class _OtlpRequest(_OtlpModel):
    resourceSpans: list[_OtlpResourceSpans]


def read_agent_spans(
    folder: Path, trace_id: str, role_span_ids: Mapping[str, str], root_span_id: str
) -> tuple[list[Json], int]:
    """The `resourceSpans` that a rollout's agents exported, and how many of their requests were malformed.

    Every span moves into the trace `trace_id`. One whose parent is not among them goes under the span of its
    role. If its role is unknown, it goes under the only role's span, or else under the root.
    """
    default_parent = next(iter(role_span_ids.values())) if len(role_span_ids) == 1 else root_span_id
    received: list[tuple[str, _OtlpResourceSpans]] = []
    malformed = 0
    for line in read_json_lines(folder / layout.SPANS):
        try:
            message = _from_protobuf(line["protobuf"]) if "protobuf" in line else line
            request = _OtlpRequest.model_validate(message)
        except (ValueError, TypeError):
            malformed += 1
            continue
        parent = role_span_ids.get(str(line.get("role")), default_parent)
        received += [(parent, resource) for resource in request.resourceSpans]
    span_ids = {span.spanId for _, resource in received for span in _spans(resource)}
    for parent, resource in received:
        for span in _spans(resource):
            span.traceId = trace_id
            if span.parentSpanId not in span_ids:
                span.parentSpanId = parent
    return [resource.model_dump(mode="json", exclude_none=True) for _, resource in received], malformed


def _spans(resource: _OtlpResourceSpans) -> Iterator[_OtlpSpan]:
    return (span for scope in resource.scopeSpans for span in scope.spans)


def _from_protobuf(encoded: str) -> Json:
    """Decode an export request that was stored as protobuf in base64."""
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
