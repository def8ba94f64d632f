"""Sending a scripted reply: whole, or broken in one of the ways in which real endpoints break theirs."""

import asyncio
from dataclasses import replace

from pytest_benchflow.models.dialects import wire
from pytest_benchflow.models.dialects.replies import ModelTurn, build_reply
from pytest_benchflow.models.dialects.streams import events_of
from pytest_benchflow.models.dialects.wire import Dialect, Json, ModelRequest
from pytest_benchflow.models.proxy.http_server import HttpExchange
from pytest_benchflow.models.proxy.responder import Responder
from pytest_benchflow.models.scripted.behaviours import Action
from pytest_benchflow.models.scripted.provider_errors import ErrorResponse

#: The actions that report a provider's error.
ERROR_ACTIONS: tuple[Action, ...] = ("error", "error-before-content", "error-after-content")
#: The actions that still send a reply to its end, with its usage.
WHOLE_REPLY_ACTIONS: tuple[Action, ...] = ("answer-late", "pause", "abort", "omit-content-type", "refuse")


class ReplySender:
    """The sender of one turn of the model, or of what a behaviour leaves of it.

    A method that returns without ending the response drops the connection.
    """

    def __init__(
        self, http: HttpExchange, request: ModelRequest, turn: ModelTurn, headers: dict[str, str]
    ) -> None:
        self._http = http
        self._request = request
        self._dialect = request.dialect
        self._turn = turn
        self._headers = headers
        self._responder = Responder(http, request)
        self._responder.keep_headers(headers)
        self._second_half: list[Json] = []

    async def send_first_half(self) -> None:
        """Send a stream as far as its `pause`."""
        events = self._events()
        self._second_half = events[len(events) // 2 :]
        await self._responder.send_events(events[: len(events) // 2])

    async def send_reply(self, action: Action | None) -> None:
        """Send the turn, changed by an action that reports no error."""
        match action:
            case "pause" if self._request.stream:
                await self._responder.send_events(self._second_half)
                await self._responder.end_stream()
            case None | "answer-late" | "pause":
                await self._responder.send_reply(build_reply(self._dialect, self._turn))
            case "refuse":
                refusal = replace(self._turn, text=None, calls=(), stop="refusal")
                await self._responder.send_reply(build_reply(self._dialect, refusal))
            case "abort":
                await self._responder.send_reply(_aborted_reply(self._dialect, self._turn))
            case "omit-content-type":
                await self._http.reply(200, self._whole_body(), self._headers | {"content-type": ""})
            case "stall" | "cut" | "end-early" if self._request.stream:
                await self._responder.send_events(self._events_with_some_content())
                if action == "end-early":
                    await self._http.end_stream()
            case "end-early":
                body = self._whole_body()
                await self._http.reply(200, body[: len(body) // 2], self._headers)
        if action in ("silence", "stall"):
            await asyncio.Event().wait()  # The caller's hanging up cancels this.

    async def send_error(self, action: Action, error: ErrorResponse) -> None:
        """Send an error: inside a stream where the action or the provider puts it there, or else alone."""
        in_stream = action != "error" or (error.in_stream and self._dialect != "chat")
        if not (in_stream and self._request.stream):
            await self._http.reply(error.status, error.http_body(), self._headers | error.headers)
            return
        begun = (
            self._events_with_some_content() if action == "error-after-content" else self._opening_events()
        )
        events = begun + error.events(build_reply(self._dialect, self._turn))
        if self._dialect == "responses":
            events = [event | {"sequence_number": number} for number, event in enumerate(events)]
        await self._responder.send_events(events)
        await self._http.end_stream()

    def _events(self) -> list[Json]:
        return list(events_of(self._dialect, build_reply(self._dialect, self._turn)))

    def _opening_events(self) -> list[Json]:
        """The events with which a stream begins before the model has said anything."""
        first = self._events()[0]
        if self._dialect == "chat":
            choice = {"index": 0, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}
            return [first | {"choices": [choice]}]
        return [] if self._dialect == "gemini" else [first]

    def _events_with_some_content(self) -> list[Json]:
        """The first half of the stream, in which the model has begun to speak and has not stopped."""
        events = self._events()
        if self._dialect == "gemini":  # Its reply is one event.
            del events[0]["candidates"][0]["finishReason"]
            return events
        return events[: len(events) // 2]

    def _whole_body(self) -> bytes:
        """The body of the response that would carry the whole turn."""
        if not self._request.stream:
            return wire.encode(build_reply(self._dialect, self._turn))
        wanted = filter(self._responder.wants_event, self._events())
        frames = b"".join(wire.frame(self._dialect, event) for event in wanted)
        return frames + b"data: [DONE]\n\n" if self._dialect == "chat" else frames


def _aborted_reply(dialect: Dialect, turn: ModelTurn) -> Json:
    """A reply that the server gave up in mid-sentence, marked as vLLM marks it, or else as Gemini does."""
    reply = build_reply(dialect, replace(turn, text="Next I will wri", calls=(), stop="end"))
    if dialect == "chat":
        reply["choices"][0]["finish_reason"] = "abort"
    elif dialect == "responses":
        reply["status"] = "cancelled"
    elif dialect == "anthropic":
        reply["stop_reason"] = None
    else:
        reply["candidates"][0]["finishReason"] = "OTHER"
    return reply
