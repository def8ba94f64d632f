"""One attempt at a model call: sending the request once, and passing on the reply if there is one."""

import time
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from pytest_benchflow.core.redact import Redactor
from pytest_benchflow.models.dialects import failures, sse
from pytest_benchflow.models.dialects.failures import Failure
from pytest_benchflow.models.dialects.streams import StreamJoiner
from pytest_benchflow.models.dialects.wire import Dialect, Json, parse_json
from pytest_benchflow.models.proxy.responder import Responder
from pytest_benchflow.models.proxy.stalls import StallTimer
from pytest_benchflow.models.proxy.upstream import NoReplyError, UpstreamResponse

if TYPE_CHECKING:
    from pytest_benchflow.models.dialects.translate import StreamTranslator, Translation

#: A stream's opening events are held back until it has content, so that an early error can be retried unseen.
#: After this long they go out with the next keep-alive, or the caller would take the silence for a stall.
_HOLD_BACK_SEC = 15
#: Waking for each token costs far more than handling it, so a stream is left to gather between reads: for
#: this share of the time that it has run, within bounds. A large chunk shows that enough gathers anyway.
_GATHER_SHARE = 0.15
_SHORTEST_GATHER_SEC = 0.02
_LONGEST_GATHER_SEC = 0.5
_LARGE_CHUNK_BYTES = 2**15
#: How long a stream may stay open after its last event, and how long a chat's usage may follow its reply.
_STREAM_END_SEC = 5
_LATE_USAGE_SEC = 60
_KEEP_ALIVES = ("ping", "keepalive")
#: The dialects in which nothing follows the event that completes a reply.
_ENDED_BY_LAST_EVENT = ("anthropic", "responses")


class AttemptListener(Protocol):
    """The call that an attempt belongs to, which judges its reply and learns how it goes."""

    def on_content(self) -> None:
        """The model has begun its reply."""

    def failure_in(self, reply: Json) -> Failure | None:
        """Why a complete reply is no answer, if it is none."""

    def on_reply(self, reply: Json) -> None:
        """A whole reply came. The caller has not yet seen its end, at which it may hang up."""

    def on_reply_final(self) -> None:
        """Nothing more will be added to that reply, such as its usage. Its end is about to be sent."""


@dataclass(frozen=True)
class EndpointError:
    """What is left to send, for an untranslated caller to meet a failure just as the endpoint made it."""

    status: int
    data: bytes
    is_stream: bool = False
    #: The endpoint dropped the connection, or stalled, and so never ended its response.
    is_cut: bool = False


class CallAttempt:
    """One sending of a request in `dialect`, which is the endpoint's. Its attributes say what came of it."""

    def __init__(
        self,
        dialect: Dialect,
        responder: Responder,
        translation: "Translation | None",
        timer: StallTimer,
        listener: AttemptListener,
        key_redactor: Redactor,
    ) -> None:
        self.dialect = dialect
        self.timer = timer
        self.started_at = time.monotonic()
        self.first_byte_at: float | None = None
        self.status: int | None = None
        self.has_content = False
        #: The response has been read, as far as it went.
        self.has_ended = False
        self.succeeded = False
        self.stalled = False
        #: The whole reply in the caller's dialect, where that is not the endpoint's.
        self.translated_reply: Json | None = None
        self.endpoint_error: EndpointError | None = None
        #: An event that is not JSON was passed on as it came, and the caller may not get over it.
        self.passed_unreadable_event = False

        self._responder = responder
        self._translation = translation
        self._listener = listener
        self._key_redactor = key_redactor

        # For a response that is not a stream.
        self._whole_response: tuple[UpstreamResponse, bytes] | None = None
        self._whole_reply: Json | None = None

        # For a reply that comes as a stream.
        self._joiner = StreamJoiner(dialect)
        self._translator: StreamTranslator | None = None
        #: The caller gets the stream as it comes, in the endpoint's own bytes.
        self._passes_bytes = responder.request.stream and not translation
        #: What has been read for the caller, and not yet sent.
        self._unsent: list[bytes] = []
        self._stream_failure: Failure | None = None
        self._chunk_has_content = False
        #: The stream has given its last content or an error. Only a reply that succeeded is still sent on.
        self._is_ending = False

    @property
    def reply(self) -> Json | None:
        """The reply in the endpoint's dialect, as far as it has come."""
        return self._whole_reply or self._joiner.reply or None

    @property
    def got_whole_reply(self) -> bool:
        """Whether a reply came to its end, though it may be no answer."""
        return self._joiner.complete or self._whole_reply is not None

    @property
    def failed_before_content(self) -> bool:
        """Whether a stream ended in a failure before the model had said anything."""
        return self.has_ended and not (self.has_content or self.got_whole_reply)

    async def run(self, sending: AbstractAsyncContextManager[UpstreamResponse]) -> Failure | None:
        """Make the attempt. Returns None once the caller has the whole reply, and otherwise the failure."""
        try:
            break_off = await self._receive(sending)
            self.has_ended = True
            if self._whole_response:
                return await self._finish_whole(*self._whole_response)
            return await self._finish_stream(break_off)
        except (LookupError, TypeError, AttributeError, ValueError) as cause:
            self.has_ended = True
            message = f"its reply cannot be read in the {self.dialect} dialect: {cause!r:.300}"
            return Failure(kind="unavailable", message=self._key_redactor.text(message))

    # Receiving the response

    async def _receive(self, sending: AbstractAsyncContextManager[UpstreamResponse]) -> Failure | None:
        """Send the request and read the response. Returns why that never came or broke off, if so."""
        try:
            async with self.timer.watching(), sending as response:
                self.status = response.status
                self.first_byte_at = time.monotonic()
                self._responder.keep_headers(response.headers, every=not self._translation)
                data = bytearray()
                while len(data.lstrip()) < sse.BYTES_TO_RECOGNISE and (chunk := await response.read_some()):
                    self.timer.on_bytes()
                    data += chunk
                if response.status == 200 and sse.starts_as_events(bytes(data)):
                    await self._read_stream(response, bytes(data))
                    return None
                while chunk := await response.read_some():
                    self.timer.on_bytes()
                    data += chunk
                self._whole_response = (response, bytes(data))
                return None
        except NoReplyError as error:
            return error.failure
        except TimeoutError:
            self.stalled = not self._is_ending
            message = f"it stalled for {time.monotonic() - self.timer.last_content_at:.0f} s"
            return Failure(kind="cut" if self.has_content else "unavailable", message=message)

    async def _read_stream(self, response: UpstreamResponse, chunk: bytes) -> None:
        """Read a stream to its end, sending on what the caller may have so far."""
        if self._translation and self._responder.request.stream:
            self._translator = self._translation.stream_translator()
        reader = sse.EventReader()
        while True:
            self._chunk_has_content = False
            for raw_event, event in reader.read(chunk):
                self._take_event(raw_event, event)
            if self._unsent and self._may_send():
                self._responder.send_now(b"".join(self._unsent))
                self._unsent.clear()
            if not chunk:
                return
            if self.has_content and not self._is_ending and len(chunk) < _LARGE_CHUNK_BYTES:
                share_sec = (time.monotonic() - self.started_at) * _GATHER_SHARE
                await response.pause(min(max(share_sec, _SHORTEST_GATHER_SEC), _LONGEST_GATHER_SEC))
            chunk = await response.read_some()
            self.timer.on_bytes()

    def _take_event(self, raw_event: bytes, event: Json | None) -> None:
        joiner = self._joiner
        if event is sse.UNREADABLE:
            self._take_unreadable_event()
            event = None
        elif event and not self._stream_failure:
            joiner.add(event)
            if joiner.error:
                error = self._key_redactor.value(joiner.error)
                self._fail_stream(failures.classify(None, error, headers=self._responder.kept_headers))
            elif not self._chunk_has_content and joiner.has_content and event.get("type") not in _KEEP_ALIVES:
                self._chunk_has_content = True
                self._on_content()
            if joiner.complete and not self._is_ending:
                self._on_stream_complete()
            if self._is_ending and (event is sse.DONE or event.get("usage")):
                self.timer.expect_end(_STREAM_END_SEC)
            if self.succeeded and (event is sse.DONE or self.dialect in _ENDED_BY_LAST_EVENT):
                self._listener.on_reply_final()

        if self._stream_failure:
            # An error that follows a whole reply would only make the caller lose that reply.
            if self._passes_bytes and not self.succeeded:
                self._unsent.append(self._key_redactor.data(raw_event))
        elif self._translator:
            if event is not sse.DONE:
                self._unsent.append(self._responder.framed(self._translator.add(event or {})))
        elif self._passes_bytes and (not event or self._responder.wants_event(event)):
            self._unsent.append(raw_event)

    def _take_unreadable_event(self) -> None:
        if self._passes_bytes:
            self.passed_unreadable_event = True
        elif not self._is_ending:
            self._fail_stream(Failure(kind="cut", message="an event in its stream is not JSON"))

    def _on_content(self) -> None:
        self.timer.on_content()
        if not self.has_content:
            self.has_content = True
            self._listener.on_content()

    def _fail_stream(self, failure: Failure) -> None:
        self._stream_failure = failure
        self._is_ending = True
        self.timer.expect_end(_STREAM_END_SEC)

    def _on_stream_complete(self) -> None:
        """Report a good reply before the caller sees its last event. Any other is judged at the end."""
        self._is_ending = True
        self.timer.expect_end(_LATE_USAGE_SEC if self.dialect == "chat" else _STREAM_END_SEC)
        if self._passes_bytes and not self._listener.failure_in(self._joiner.reply):
            self._succeed(self._joiner.reply)

    def _may_send(self) -> bool:
        if self._is_ending:
            return self.succeeded
        return self.has_content or time.monotonic() - self.started_at > _HOLD_BACK_SEC

    # Finishing, once the response has ended

    async def _finish_stream(self, break_off: Failure | None) -> Failure | None:
        if not self.succeeded:
            failure = self._stream_failure
            if not failure and self._joiner.complete:
                failure = self._listener.failure_in(self._joiner.reply)
            elif not failure:
                failure = break_off or Failure(kind="cut", message="the stream ended early")
            if failure:
                if self._passes_bytes and (self._stream_failure or self._responder.http.reply_started):
                    data = b"".join(self._unsent)
                    self.endpoint_error = EndpointError(200, data, is_stream=True, is_cut=bool(break_off))
                return failure
            if not self._responder.request.stream:
                await self._deliver(self._joiner.reply)
                return None
            if self._translator:
                last_events, self.translated_reply = self._translator.finish(self._joiner.reply)
                self._unsent.append(self._responder.framed(last_events))
            self._succeed(self._joiner.reply)
        self._listener.on_reply_final()
        await self._responder.send_bytes(b"".join(self._unsent))
        await (self._responder.end_stream() if self._translator else self._responder.http.end_stream())
        return None

    async def _finish_whole(self, response: UpstreamResponse, data: bytes) -> Failure | None:
        """Deliver the reply in a body that is not a stream, or return its error."""
        body = parse_json(data)
        is_error = response.status != 200 or failures.reports_error(self.dialect, body)
        if not is_error and isinstance(body, dict):
            self._whole_reply = body
            if failure := self._listener.failure_in(body):
                return failure
            await self._deliver(body, data)
            return None

        data = self._key_redactor.data(data)
        if is_error and not self._translation and (response.status == 200 or response.status >= 400):
            self.endpoint_error = EndpointError(response.status, data)
        status = None if response.status == 200 else response.status
        text = data[: failures.MAX_MESSAGE_LENGTH].decode("utf-8", "replace")
        return failures.classify(status, self._key_redactor.value(body), text, response.headers)

    async def _deliver(self, reply: Json, encoded_reply: bytes | None = None) -> None:
        if self._translation:
            self.translated_reply = self._translation.reply_for_caller(reply)
            encoded_reply = None
        self._succeed(reply)
        self._listener.on_reply_final()
        await self._responder.send_reply(self.translated_reply or reply, encoded_reply)

    def _succeed(self, reply: Json) -> None:
        self._on_content()
        self._listener.on_reply(reply)
        self.succeeded = True
