"""Writing a reply or an error to the caller of a model, in the form that the caller asked for."""

import re
from collections.abc import Iterable, Mapping

from pytest_benchflow.models.dialects import wire
from pytest_benchflow.models.dialects.failures import Failure
from pytest_benchflow.models.dialects.streams import events_of
from pytest_benchflow.models.dialects.wire import Json, ModelRequest
from pytest_benchflow.models.proxy.http_server import HttpExchange

#: The endpoint's headers that agents act on, whatever the dialect.
_MEANINGFUL_HEADERS = re.compile(
    r"retry-after(-ms)?|x-should-retry|(x-)?request-id|(x|anthropic)-ratelimit-.*|x-codex-.*|openai-model"
)
#: Headers that are about the connection to the endpoint, or that would lead a caller round the proxy.
_CONNECTION_HEADERS = re.compile(
    r"connection|keep-alive|proxy-.*|te|trailer|transfer-encoding|upgrade|content-(length|encoding)"
    r"|set-cookie|location|alt-svc"
)
#: The status for a failure that came with none.
_STATUSES = {"auth": 401, "quota": 402, "not-found": 404, "rate-limit": 429, "unavailable": 502, "cut": 502}
#: OpenAI's code for each failure, by which Codex chooses whether to wait, to compact or to stop.
_CODES = {
    "refusal": "invalid_prompt",
    "quota": "insufficient_quota",
    "overflow": "context_length_exceeded",
    "rate-limit": "rate_limit_exceeded",
}
_ANTHROPIC_OVERLOADED = 529
_JSON = "application/json"
_EVENTS = "text/event-stream"
#: The words that agents look for in an error before they shorten their conversation.
_OVERFLOW_PREFIX = "prompt is too long for the model's maximum context length: "


class Responder:
    """The writer of the answer to one model request, in the request's dialect, whole or as a stream."""

    def __init__(self, http: HttpExchange, request: ModelRequest) -> None:
        self.http = http
        self.request = request
        #: The endpoint's headers that go out with the answer.
        self.kept_headers: dict[str, str] = {}

    def keep_headers(self, headers: Mapping[str, str], *, every: bool = False) -> None:
        """Keep those of an endpoint's headers that agents act on, or `every` one that can be passed on."""
        self.kept_headers = {
            name: value
            for name, value in headers.items()
            if _MEANINGFUL_HEADERS.fullmatch(name) or (every and not _CONNECTION_HEADERS.fullmatch(name))
        }

    def _headers_for(self, content_type: str) -> dict[str, str]:
        """The kept headers, with the endpoint's own content type only if that is the right one."""
        if self.kept_headers.get("content-type", "").startswith(content_type):
            return self.kept_headers
        return self.kept_headers | {"content-type": content_type}

    async def send_reply(self, reply: Json, encoded_reply: bytes | None = None) -> None:
        """Send a complete reply, as a stream if the caller asked for one."""
        if self.request.stream:
            await self.send_events(events_of(self.request.dialect, reply))
            await self.end_stream()
        else:
            await self.http.reply(200, encoded_reply or reply, self._headers_for(_JSON))

    async def send_events(self, events: Iterable[Json]) -> None:
        """Send those of `events` that the caller wants, as server-sent events."""
        await self.send_bytes(self.framed(events))

    def framed(self, events: Iterable[Json]) -> bytes:
        """Those of `events` that the caller wants, as the bytes of server-sent events."""
        return b"".join(
            wire.frame(self.request.dialect, event) for event in events if self.wants_event(event)
        )

    def wants_event(self, event: Json) -> bool:
        """Whether the caller can take an event.

        The usage at the end of a chat stream has no choices, which breaks clients that did not ask for it.
        """
        if self.request.dialect != "chat" or event.get("choices") or not event.get("usage"):
            return True
        options = self.request.body.get("stream_options")
        return isinstance(options, dict) and bool(options.get("include_usage"))

    async def send_bytes(self, data: bytes) -> None:
        """Send part of a stream. The first bytes start the HTTP response."""
        if data and not self.http.reply_started:
            await self.http.start_stream(self._headers_for(_EVENTS))
        await self.http.write(data)

    def send_now(self, data: bytes) -> None:
        """Send part of a stream without waiting for the caller, whose slowness must not look like a stall."""
        if data:
            self.http.write_now(data, {} if self.http.reply_started else self._headers_for(_EVENTS))

    async def end_stream(self) -> None:
        """End a stream in the way that its dialect does."""
        if self.request.dialect == "chat":
            await self.send_bytes(b"data: [DONE]\n\n")
        await self.http.end_stream()

    def error_for(self, failure: Failure, status: int | None) -> tuple[int, Json]:
        """The status and body with which the caller's own provider would report a failure."""
        if not status or status < 400 or failure.kind == "overflow":
            status = _STATUSES.get(failure.kind, 400)
        if failure.busy and failure.kind == "unavailable" and self.request.dialect == "anthropic":
            status = _ANTHROPIC_OVERLOADED
        message = failure.message
        if failure.kind == "overflow":
            message = _OVERFLOW_PREFIX + message
        return status, wire.error_body(self.request.dialect, status, message, _CODES.get(failure.kind))

    async def send_error(self, status: int, body: Json) -> None:
        """Send an error: as the HTTP response, or as the last event of a stream that has started."""
        if not self.http.reply_started:
            await self.http.reply(status, body, self._headers_for(_JSON))
            return
        if self.request.dialect == "responses":
            error = body["error"] | {"code": body["error"]["code"] or "server_error"}
            response = {"id": "resp_failed", "object": "response", "status": "failed", "output": []}
            body = {"type": "response.failed", "response": response | {"error": error}}
        await self.send_events([body])
        await self.http.end_stream()
