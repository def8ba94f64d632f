"""Answering a call in the form that it asked for."""

import re
from collections.abc import Iterable, Mapping

from pytest_benchflow.models.dialects import wire
from pytest_benchflow.models.dialects.streams import events_of
from pytest_benchflow.models.dialects.wire import Json, ModelRequest
from pytest_benchflow.models.proxy.calls import Failure
from pytest_benchflow.models.proxy.http_server import HttpExchange

_RETURNED = re.compile(
    r"retry-after(-ms)?|(x-)?request-id|(x|anthropic)-ratelimit-.*|x-codex-.*|openai-model"
)
#: The status for a failure that came with none.
_STATUSES = {"auth": 401, "quota": 402, "not-found": 404, "rate-limit": 429, "unavailable": 502, "cut": 502}
_CODES = {"refusal": "content_filter", "quota": "insufficient_quota", "overflow": "context_length_exceeded"}
#: The words that agents look for in an error before they shorten their conversation.
_OVERFLOW = "prompt is too long for the model's maximum context length: "


class Responder:
    def __init__(self, http: HttpExchange, ask: ModelRequest) -> None:
        self.http, self.ask = http, ask
        self._headers: dict[str, str] = {}

    def pass_on(self, headers: Mapping[str, str]) -> None:
        """Keep those of an endpoint's headers that agents act on."""
        self._headers = {name: value for name, value in headers.items() if _RETURNED.fullmatch(name)}

    async def whole(self, reply: Json, data: bytes | None = None) -> None:
        """Give a reply that is already whole. `data` is the same, encoded."""
        if not self.ask.stream:
            return await self.http.reply(200, data or reply, self._headers)
        await self.events(events_of(self.ask.dialect, reply))
        return await self.end()

    async def events(self, events: Iterable[Json]) -> None:
        wanted = [event for event in events if self.wants(event)]
        await self.write(b"".join(wire.frame(self.ask.dialect, event) for event in wanted))

    def wants(self, event: Json) -> bool:
        """The last piece of a chat stream has no choices, which breaks clients that did not ask for it."""
        options = self.ask.body.get("stream_options")
        asked = isinstance(options, dict) and options.get("include_usage")
        return bool(self.ask.dialect != "chat" or asked or event.get("choices") or not event.get("usage"))

    async def write(self, data: bytes) -> None:
        if data and not self.http.started:
            await self.http.start_stream(self._headers)
        await self.http.write(data)

    async def end(self) -> None:
        await self.write(b"data: [DONE]\n\n" if self.ask.dialect == "chat" else b"")
        await self.http.end_stream()

    def error_for(self, failure: Failure, status: int | None) -> tuple[int, Json]:
        """A failure as the caller's own provider would report it."""
        if not status or status < 400 or failure.kind == "overflow":
            status = _STATUSES.get(failure.kind, 400)
        message = (_OVERFLOW if failure.kind == "overflow" else "") + failure.message
        return status, wire.error_body(self.ask.dialect, status, message, _CODES.get(failure.kind))

    async def error(self, status: int, body: Json) -> None:
        if not self.http.started:
            return await self.http.reply(status, body, self._headers)
        if self.ask.dialect == "responses":
            error = body["error"] | {"code": body["error"]["code"] or "server_error"}
            response = {"id": "resp_failed", "object": "response", "status": "failed", "output": []}
            body = {"type": "response.failed", "response": response | {"error": error}}
        await self.events([body])
        return await self.http.end_stream()
