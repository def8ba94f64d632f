"""Relaying one model call from its caller to the endpoint, and the reply back.

`Relay` reads in the order of a call's life:

1. Prepare the request: translate it if need be, and add the user's settings.
2. Send it, and retry while there is hope and the caller has seen nothing.
3. Pass the reply on, whole or as a stream.
4. Report the outcome to the route's `FaultTracker`, the recording and the log of calls.
"""

import asyncio
import random
import time
from dataclasses import replace
from typing import TYPE_CHECKING

from pytest_benchflow.core.errors import BenchError
from pytest_benchflow.models.dialects import failures
from pytest_benchflow.models.dialects.failures import Failure
from pytest_benchflow.models.dialects.sse import DONE, read_events
from pytest_benchflow.models.dialects.streams import StreamJoiner
from pytest_benchflow.models.dialects.transcript import reply_transcript
from pytest_benchflow.models.dialects.usage import usage_of
from pytest_benchflow.models.dialects.wire import Json, ModelRequest, parse_object
from pytest_benchflow.models.providers.credentials import Credential
from pytest_benchflow.models.proxy import upstream_request
from pytest_benchflow.models.proxy.calls import ModelCall
from pytest_benchflow.models.proxy.faults import TRANSIENT, failure_to_error
from pytest_benchflow.models.proxy.ledger import in_flight_slot
from pytest_benchflow.models.proxy.replay import Recorder
from pytest_benchflow.models.proxy.responder import Responder
from pytest_benchflow.models.proxy.route_state import RouteState
from pytest_benchflow.models.proxy.upstream import NoReplyError, Upstream, UpstreamResponse

if TYPE_CHECKING:
    from pytest_benchflow.models.dialects.translate import StreamTranslator, Translation

#: The longest Retry-After that is waited out, unless `model_retry_sec` is longer.
MAX_RETRY_AFTER_SEC = 60.0
#: An endpoint that sends Retry-After gets this many attempts, even when the time for retries is over.
_ATTEMPTS_WITH_RETRY_AFTER = 3
#: The pause between attempts doubles from the first of these to the second.
_FIRST_BACKOFF_SEC = 0.25
_MAX_BACKOFF_SEC = 15


class Relay:
    """One call on its way through the proxy. `encoded_body` is the caller's request as bytes.

    The methods that send or pass on a reply return None for success, and otherwise the `Failure`.
    """

    def __init__(
        self,
        route: RouteState,
        responder: Responder,
        encoded_body: bytes,
        upstream: Upstream,
        recorder: Recorder | None,
    ) -> None:
        self._route = route
        self._responder = responder
        self._upstream = upstream
        self._recorder = recorder
        #: The request as the caller made it.
        self._request = responder.request
        self._encoded_body = encoded_body
        self._rank = route.faults.on_call_start(self._request)
        self._started_at = time.monotonic()

        # Where and how the request is sent. These may change from one attempt to the next.
        self._api = route.api_for(self._request.dialect)
        self._translation: Translation | None = None
        self._outgoing = replace(self._request, model=route.endpoint.model_for(self._request.model))

        # What the last attempt brought.
        #: The endpoint's own error body, where the caller can be given it as it is.
        self._error_body: Json | None = None
        self._retry_after_sec = 0.0
        self._succeeded = False

        #: The call's line in the log, which is filled in along the way.
        self._call = ModelCall(
            model=self._outgoing.model, dialect=self._outgoing.dialect, request={}, attempts=0
        )

    async def run(self) -> None:
        """Answer the caller with the model's reply or with an error. Even a cancelled call is logged."""
        try:
            await self._prepare_request()
            failure = await self._send_with_retries()
            if failure:
                await self._report_failure(failure)
        finally:
            self._route.faults.on_call_end(self._rank)
            self._log_call()

    # 1. Preparing the request

    async def _prepare_request(self) -> None:
        """Make the outgoing request for the current API, starting again from the caller's."""
        route = self._route
        request = replace(self._request, model=self._outgoing.model)
        self._translation = None
        if self._api.dialect != request.dialect:
            request = await asyncio.to_thread(self._translate, request)
        # The user's settings are for the agents, and not for judges or simulated users.
        sampling = route.config.sampling if route.purpose == "agent" else {}
        extra_body = route.config.extra_body if route.purpose == "agent" else {}
        request = route.repairs.apply(request, translated=self._translation is not None)
        body = upstream_request.with_settings(request, sampling, extra_body)
        self._outgoing = replace(request, body=body)

    def _translate(self, request: ModelRequest) -> ModelRequest:
        from pytest_benchflow.models.dialects.translate import Translation

        self._translation = Translation(request, self._api.dialect, self._route.reasoning_by_call)
        body = self._translation.request_body(for_openai=self._route.endpoint.provider in ("openai", "azure"))
        return replace(request, dialect=self._api.dialect, body=body)

    # 2. Sending it

    async def _send_with_retries(self) -> Failure | None:
        """Make attempts until one succeeds or no other can help. Returns the last one's failure."""
        backoff_sec = _FIRST_BACKOFF_SEC
        while True:
            failure = await self._attempt()
            if failure is None:
                return None
            if self._responder.http.reply_started:  # What the caller has seen cannot be taken back.
                return failure
            self._call.error = failure

            if await self._repair_request(failure):
                continue
            if self._switch_api(failure):
                await self._prepare_request()
                continue

            if failure.kind not in TRANSIENT:
                return failure
            retry_sec_left = self._route.faults.on_attempt_failed(self._rank, self._to_error(failure))
            if not self._may_retry(retry_sec_left):
                return failure
            jittered_sec = backoff_sec * random.uniform(0.75, 1.25)
            await asyncio.sleep(max(self._retry_after_sec, min(retry_sec_left, jittered_sec)))
            backoff_sec = min(backoff_sec * 2, _MAX_BACKOFF_SEC)

    async def _repair_request(self, failure: Failure) -> bool:
        """Change the request as the endpoint's error calls for. Returns whether it is now another."""
        sent = self._outgoing
        note = self._route.repairs.learn(sent, failure, translated=self._translation is not None)
        if note is None:
            return False
        await self._prepare_request()
        if self._outgoing == sent:
            return False
        self._route.journal.note(note)
        return True

    def _switch_api(self, failure: Failure) -> bool:
        """Move to the endpoint's API in another dialect, if that may help. Returns whether it moved."""
        fallback = self._route.fallback_api(self._request.dialect, self._api, failure)
        if fallback is None:
            return False
        self._api = fallback
        return True

    def _may_retry(self, retry_sec_left: float) -> bool:
        """Whether there is time for another attempt after a transient failure."""
        if self._retry_after_sec > max(MAX_RETRY_AFTER_SEC, self._route.config.model_retry_sec):
            return False
        if self._retry_after_sec and self._call.attempts < _ATTEMPTS_WITH_RETRY_AFTER:
            return True
        return retry_sec_left > 0

    async def _attempt(self) -> Failure | None:
        """Send the request once, and pass on the reply if there is one."""
        route = self._route
        self._call.attempts += 1
        self._call.status = None
        self._call.response = None
        self._error_body = None
        self._retry_after_sec = 0

        # The caller's headers and query mean something only in the caller's own dialect.
        headers: dict[str, str] = {}
        beta = False
        if not self._translation:
            headers = upstream_request.forwarded_headers(self._responder.http.headers)
            beta = self._responder.http.target.endswith("beta=true")
        # A body that needed no change goes up byte for byte.
        encoded_body = self._encoded_body if self._outgoing.body == self._request.body else None

        try:
            async with in_flight_slot(self._api.host, route.config.max_inflight):
                route.faults.on_request_sent()
                async with self._upstream.send(
                    route.endpoint, self._api, self._outgoing, headers, beta=beta, encoded_body=encoded_body
                ) as response:
                    self._call.status = response.status
                    self._call.first_byte_sec = self._elapsed_sec()
                    self._responder.keep_headers(response.headers)
                    if response.status == 200 and response.is_stream:
                        return await self._relay_stream(response)
                    return await self._relay_whole(response)
        except NoReplyError as error:
            return error.failure
        except (LookupError, TypeError, AttributeError, ValueError) as cause:
            message = f"its reply is not in the {self._outgoing.dialect} dialect: {cause!r:.300}"
            return Failure(kind="unavailable", message=message)

    # 3. Passing the reply on

    async def _relay_whole(self, response: UpstreamResponse) -> Failure | None:
        """Read a response that is not a stream, and deliver its reply or return its error."""
        data = await response.read()
        body = parse_object(data)
        if response.status == 200 and body is not None and not body.get("error"):
            return await self._deliver_whole(body, data)
        self._retry_after_sec = failures.retry_after(response.headers, body) or 0
        if response.status >= 400 and not self._translation:
            self._error_body = body
        error_status = None if response.status == 200 else response.status
        text = data[: failures.MAX_MESSAGE_LENGTH].decode("utf-8", "replace")
        return failures.classify(error_status, body, text)

    async def _deliver_whole(self, reply: Json, encoded_reply: bytes | None = None) -> Failure | None:
        """Give the caller a complete reply, unless it is empty."""
        if failure := self._failure_if_empty(reply):
            return failure
        caller_reply = reply
        if self._translation:
            caller_reply = self._translation.reply_for_caller(reply)
            encoded_reply = None
        self._report_success(reply)
        self._add_to_recording(200, caller_reply)
        await self._responder.send_reply(caller_reply, encoded_reply)
        return None

    async def _relay_stream(self, response: UpstreamResponse) -> Failure | None:
        """Pass on a streamed reply: as it comes if the caller asked for a stream, and otherwise joined."""
        joiner = StreamJoiner(self._outgoing.dialect)
        translator = None
        if self._translation and self._request.stream:
            translator = self._translation.stream_translator()
        try:
            failure = await self._relay_events(response, joiner, translator)
        except NoReplyError as error:
            failure = error.failure
        finally:
            # Callers hang up as soon as they have seen the last event, which cancels this coroutine.
            if self._succeeded and not translator:
                self._add_to_recording(200, joiner.reply)

        if joiner.complete and not self._request.stream:
            return await self._deliver_whole(joiner.reply)
        if not self._succeeded:
            return failure or Failure(kind="cut", message="the stream ended early")
        if translator:
            last_events, caller_reply = translator.finish(joiner.reply)
            self._add_to_recording(200, caller_reply)
            await self._responder.send_events(last_events)
        await self._responder.end_stream()
        return None

    async def _relay_events(
        self, response: UpstreamResponse, joiner: StreamJoiner, translator: "StreamTranslator | None"
    ) -> Failure | None:
        """Read a stream into `joiner`, passing each event on to a caller that asked for a stream."""
        async for raw_event, event in read_events(response.chunks):
            if event:
                joiner.add(event)
                if joiner.error:
                    return failures.classify(None, joiner.error)
                if not self._succeeded:
                    # A call that is cancelled midway is logged with as much of its reply as has come.
                    self._call.response = joiner.reply
                    self._call.error = None
                    self._route.faults.on_stream_event(self._rank)
            if not self._request.stream:
                continue

            if joiner.complete and not self._succeeded:
                failure = self._failure_if_empty(joiner.reply)
                # A chat's usage follows its last piece, and may yet show that the model did work.
                usage_may_follow = self._outgoing.dialect == "chat" and event is not DONE
                if failure is None:
                    self._report_success(joiner.reply)
                elif not usage_may_follow:
                    return failure

            if translator:
                await self._responder.send_events(translator.add(event or {}))
            elif self._should_forward(event):
                await self._responder.send_bytes(raw_event)
        return None

    def _should_forward(self, event: Json | None) -> bool:
        """Whether an event of an untranslated stream goes to the caller."""
        if event is DONE:  # The responder ends the stream itself.
            return False
        if not event:  # A keep-alive must not start the reply, which would rule out a retry.
            return self._responder.http.reply_started
        return self._responder.wants_event(event)

    def _failure_if_empty(self, reply: Json) -> Failure | None:
        """A failure for a reply with nothing in it, unless its usage shows that a model really made it.

        Gateways whose quota is spent answer 200 with nothing. A model does so only after spending tokens, or
        once its work is done.
        """
        dialect = self._outgoing.dialect
        if reply_transcript(dialect, reply) or failures.failure_in_reply(dialect, reply):
            return None
        usage = usage_of(dialect, reply)
        if usage and (usage.output_tokens or self._route.faults.ever_answered(self._rank)):
            return None
        return Failure(kind="unavailable", message="its reply was empty")

    # 4. Reporting the outcome

    def _report_success(self, reply: Json) -> None:
        """Tell the route that a whole reply came. The reply may itself report a refusal or an overflow."""
        route = self._route
        dialect = self._outgoing.dialect
        self._succeeded = True
        failure = failures.failure_in_reply(dialect, reply)
        self._call.response = reply
        self._call.error = failure
        route.repairs.reply_received(self._outgoing, reply)
        if route.endpoint.guessed:
            route.speaks_dialect.setdefault(self._request.dialect, self._translation is None)
        if self._translation:
            route.journal.note(f"The proxy translated {self._request.dialect} calls into {dialect}.")
        called_tools = any(part.kind == "call" for part in reply_transcript(dialect, reply))
        route.faults.on_call_answered(self._rank, called_tools)
        if failure:
            route.faults.on_call_failed(self._rank, failure, self._to_error(failure), retries_exhausted=False)

    async def _report_failure(self, failure: Failure) -> None:
        """Tell the route and the caller that the call has failed, and halt the rollout if it cannot go on."""
        route = self._route
        error = self._to_error(failure)
        self._call.error = failure
        # A reply that broke off after it had started was never retried.
        retries_exhausted = failure.kind in TRANSIENT and not self._responder.http.reply_started
        must_stop = route.faults.on_call_failed(
            self._rank, failure, error, retries_exhausted=retries_exhausted
        )
        if must_stop and route.purpose == "agent":
            route.halt(error)

        if self._error_body and self._call.status:
            status, body = self._call.status, self._error_body
        else:
            status, body = self._responder.error_for(failure, self._call.status)
        # Only a failure that the request itself caused would happen again, and so belongs in a replay.
        if error.graded or failure.kind == "request":
            self._add_to_recording(status, body)
        await self._responder.send_error(status, body)

    def _to_error(self, failure: Failure) -> BenchError:
        key_source = self._api.credential.source
        if self._api.credential == Credential():
            key_source = "--bench-api-key-env, since no key was sent"
        return failure_to_error(failure, self._call.status, self._api.host, key_source)

    def _add_to_recording(self, status: int, caller_reply: Json) -> None:
        if self._recorder:
            self._recorder.add(self._route, self._request, status, caller_reply)

    def _log_call(self) -> None:
        call = self._call
        if not self._succeeded and call.error is None:
            call.error = Failure(kind="cancelled", message="The caller hung up.")
        call.dialect = self._outgoing.dialect
        call.request = self._outgoing.body
        call.streamed = self._outgoing.stream
        if self._request.model != self._outgoing.model:
            call.requested_model = self._request.model
        if self._request.dialect != self._outgoing.dialect:
            call.translated_from = self._request.dialect
        call.side = self._route.faults.is_side_call(self._rank)
        call.duration_sec = self._elapsed_sec()
        self._route.log_call(call)

    def _elapsed_sec(self) -> float:
        return round(time.monotonic() - self._started_at, 4)
