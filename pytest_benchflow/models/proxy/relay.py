"""Relaying one model call from its caller to the endpoint, and the reply back.

`Relay` reads in the order of a call's life:

1. Prepare the request: translate it if need be, repair it, and add the user's settings.
2. Make attempts while there is hope and the caller has seen nothing. `CallAttempt` makes one, and `Retries`
   says when.
3. Report the outcome to the route's `FaultTracker`, the recording and the log of calls. A whole reply is
   logged before the caller has its end, so that a rollout which is killed need never pay for it again.
"""

import asyncio
import re
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from pytest_benchflow.core.errors import BenchError, ProviderError
from pytest_benchflow.core.model_call import ModelCall
from pytest_benchflow.core.result import Usage
from pytest_benchflow.models.dialects import failures
from pytest_benchflow.models.dialects.failures import Failure
from pytest_benchflow.models.dialects.transcript import reply_transcript
from pytest_benchflow.models.dialects.usage import usage_of
from pytest_benchflow.models.dialects.wire import Json, parse_object
from pytest_benchflow.models.providers.credentials import Credential
from pytest_benchflow.models.proxy import upstream_request
from pytest_benchflow.models.proxy.call_attempt import CallAttempt, EndpointError
from pytest_benchflow.models.proxy.endpoint_status import EndpointStatus
from pytest_benchflow.models.proxy.faults import ACCOUNT_REFUSED, GRADED, TRANSIENT, failure_to_error
from pytest_benchflow.models.proxy.model_choice import ChosenModel
from pytest_benchflow.models.proxy.recording import Recorder
from pytest_benchflow.models.proxy.responder import Responder
from pytest_benchflow.models.proxy.retries import Retries
from pytest_benchflow.models.proxy.route_state import RouteState
from pytest_benchflow.models.proxy.stalls import StallTimer
from pytest_benchflow.models.proxy.upstream import Upstream

if TYPE_CHECKING:
    from pytest_benchflow.models.dialects.translate import Translation

#: A caller that hangs up after so long a silence has given up on the provider.
_GAVE_UP_AFTER_SEC = 5
#: One call is repaired at most so often. An endpoint may refuse a field under each of its two names.
_MAX_REPAIRS = 24


class Relay:
    """One call on its way through the proxy. `encoded_body` is the caller's request as bytes."""

    def __init__(
        self,
        route: RouteState,
        responder: Responder,
        encoded_body: bytes,
        model: ChosenModel,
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
        self._model = model
        self._started_at = time.monotonic()

        # Where and how the request is sent. These may change from one attempt to the next.
        self._api = route.api_for(self._request.dialect, model.name)
        self._translation: Translation | None = None
        self._outgoing = replace(self._request, model=model.name)
        self._headers: dict[str, str] = {}
        self._repair_count = 0

        self._rank = route.faults.on_call_start(self._request, model.in_main_conversation)
        self._answers_before = route.faults.answer_count
        status = EndpointStatus(route.status_dir, self._api.host, model.name)
        self._retries = Retries(route, self._rank, status, _stated_timeout_sec(responder.http.headers))
        if model.carries_on_work:
            route.faults.on_work_carried_on()
        self._attempt: CallAttempt | None = None
        self._failure_was_reported = False
        self._end_was_reported = False
        #: What the attempts before the last cost, where the model had begun their replies.
        self._discarded_usage: list[Usage] = []
        #: The call's line in the log, which is filled in along the way.
        self._call = ModelCall(model=model.name, dialect=self._outgoing.dialect, request={}, attempts=0)

    async def run(self) -> None:
        """Answer the caller with the model's reply or with an error. Even a cancelled call is logged."""
        try:
            with self._route.waits.call_in_flight(self._retries.is_held_up):
                await self._prepare_request()
                await self._wait_for_price()
                await self._retries.wait_for_turn()
                failure = await self._send_with_retries()
                if failure:
                    await self._report_failure(failure)
        finally:
            self._route.faults.on_call_end(self._rank)
            self._report_end()

    # 1. Preparing the request

    async def _prepare_request(self) -> None:
        """Make the outgoing request for the current API, starting again from the caller's."""
        route = self._route
        request = replace(self._request, model=self._model.name)
        self._translation = None
        if self._api.dialect != request.dialect:
            request, self._translation = await asyncio.to_thread(route.translate, request, self._api.dialect)
        self._call.edits = route.repairs.edits_for(request, translated=self._translation is not None)
        request = route.repairs.apply(request, translated=self._translation is not None)
        self._outgoing = route.with_users_settings(request)
        # The caller's headers mean something only in the caller's own dialect.
        self._headers = {}
        if not self._translation:
            forwarded = upstream_request.forwarded_headers(self._responder.http.headers)
            self._headers = route.repairs.headers(self._outgoing, forwarded)
        for note in route.repairs.notes:
            route.journal.note(note)

    async def _wait_for_price(self) -> None:
        """Have the model's price at hand, so that nothing delays the logging of its reply."""
        route = self._route
        # Shielded, because other calls wait for the same look-up, and this one's caller may hang up.
        await asyncio.shield(route.meter.look_up_price(route.endpoint.settings, self._model.name))

    # 2. Making attempts

    async def _send_with_retries(self) -> Failure | None:
        """Make attempts until one succeeds or no other can help. Returns the last one's failure."""
        while True:
            attempt, failure = await self._make_attempt()
            if failure is None:
                return None
            self._call.error = failure
            # What the caller has seen cannot be taken back.
            can_repeat = not self._responder.http.reply_started
            if can_repeat and (await self._repair_request(failure) or await self._switch_api(failure)):
                continue
            if failure.kind not in (*TRANSIENT, *ACCOUNT_REFUSED):
                return failure
            self._route.faults.on_attempt_failed(self._rank, self._to_error(failure))
            self._retries.on_attempt_failed(failure, stalled=attempt.stalled)
            if not can_repeat:
                return failure
            if not await self._retries.pause_for_retry(failure, self._call.attempts, stalled=attempt.stalled):
                return failure

    async def _make_attempt(self) -> tuple[CallAttempt, Failure | None]:
        route = self._route
        async with self._retries.in_flight_slot(self._api.host):
            self._keep_usage_of_last_attempt()
            self._call.attempts += 1
            self._responder.keep_headers({})
            timer = StallTimer(route.stalls.silence_sec(self._outgoing.stream), route.stalls.longest_sec)
            attempt = self._attempt = CallAttempt(
                self._outgoing.dialect,
                self._responder,
                self._translation,
                timer,
                self,
                self._upstream.key_redactor,
            )
            self._retries.on_attempt_start(attempt)
            route.faults.on_request_sent()
            sending = self._upstream.send(
                route.endpoint,
                self._api,
                self._outgoing,
                self._headers,
                beta=not self._translation and self._responder.http.target.endswith("beta=true"),
                # A body that needed no change goes up byte for byte.
                encoded_body=self._encoded_body if self._outgoing.body == self._request.body else None,
            )
            return attempt, await attempt.run(sending)

    def _keep_usage_of_last_attempt(self) -> None:
        if usage := self._billed_usage():
            self._discarded_usage.append(usage)

    def _billed_usage(self) -> Usage | None:
        """The tokens of the last attempt. One that failed before the model said anything is not billed."""
        attempt = self._attempt
        reply = attempt.reply if attempt else None
        if not attempt or not reply or attempt.failed_before_content:
            return None
        return usage_of(attempt.dialect, reply)

    async def _repair_request(self, failure: Failure) -> bool:
        """Change the request as the endpoint's error calls for. Returns whether it is now another."""
        route = self._route
        if self._repair_count == _MAX_REPAIRS:
            return False
        sent = (self._outgoing, self._headers)
        required_before = route.repairs.required_dialect(self._model.name)
        note = route.repairs.learn(self._outgoing, failure, translated=self._translation is not None)
        if note is None:
            return False
        if required_before or route.repairs.required_dialect(self._model.name):
            self._api = route.api_for(self._request.dialect, self._model.name)
        await self._prepare_request()
        if (self._outgoing, self._headers) == sent:
            return False
        self._repair_count += 1
        route.journal.note(note)
        return True

    async def _switch_api(self, failure: Failure) -> bool:
        """Move to the endpoint's API in another dialect, if that may help. Returns whether it moved."""
        if self._route.repairs.required_dialect(self._model.name):
            return False
        fallback = self._route.fallback_api(self._request.dialect, self._api, failure)
        if fallback is None:
            return False
        self._api = fallback
        await self._prepare_request()
        return True

    # What an attempt asks and tells: see `AttemptListener`.

    def on_content(self) -> None:
        self._call.error = None
        self._route.faults.on_reply_begun(self._rank)
        self._retries.on_content()

    def failure_in(self, reply: Json) -> Failure | None:
        """The failure in a reply that the endpoint aborted, that we cannot read, or that is empty.

        Gateways whose quota is spent answer 200 with nothing. A model does so only after spending tokens, or
        once its work is done.
        """
        dialect = self._outgoing.dialect
        if failure := failures.failure_in_reply(dialect, reply):
            # Some servers answer a prompt that never fitted with an empty reply.
            never_ran = failure.kind == "overflow" and not self._route.faults.reached_model()
            if failure.kind in GRADED and not (never_ran and not reply_transcript(dialect, reply)):
                return None
            return failure.model_copy(update={"message": self._upstream.key_redactor.text(failure.message)})
        expects_reason = dialect == "chat" and self._route.gives_finish_reasons
        if (
            expects_reason
            and not failures.has_finish_reason(reply)
            and not failures.has_whole_tool_calls(reply)
        ):
            return Failure(kind="cut", message="its reply has no reason for ending, unlike those before")
        if reply_transcript(dialect, reply):
            return None
        usage = usage_of(dialect, reply)
        if usage and (usage.output_tokens or self._route.faults.ever_answered(self._rank)):
            return None
        return Failure(kind="unavailable", message="its reply was empty")

    def on_reply(self, reply: Json) -> None:
        """Tell the route that a whole reply came. The reply may itself report a refusal or an overflow."""
        route = self._route
        dialect = self._outgoing.dialect
        failure = self._call.error = failures.failure_in_reply(dialect, reply)
        route.gives_finish_reasons |= dialect == "chat" and failures.has_finish_reason(reply)
        route.repairs.reply_received(self._outgoing, reply)
        if route.endpoint.guessed:
            route.speaks_dialect.setdefault(self._request.dialect, self._translation is None)
        if self._translation:
            route.journal.note(f"The proxy translated {self._request.dialect} calls into {dialect}.")
        if self._model.in_main_conversation:
            route.models.on_main_reply(self._model.name, reply)
        called_tools = any(part.kind == "call" for part in reply_transcript(dialect, reply))
        route.faults.on_call_answered(self._rank, self._started_at, called_tools)
        if failure:
            route.faults.on_graded_failure(self._rank, failure, self._to_error(failure))
        elif self._attempt and self._attempt.passed_unreadable_event:
            flaw = Failure(kind="cut", message="an event in its stream is not JSON")
            route.faults.on_flawed_reply(self._to_error(flaw))

    def on_reply_final(self) -> None:
        self._report_end()

    # 3. Reporting the outcome

    async def _report_failure(self, failure: Failure) -> None:
        """Tell the route and the caller that the call has failed, and halt the rollout if it cannot go on."""
        assert self._attempt
        self._failure_was_reported = True
        route = self._route
        error = self._to_error(failure)
        if failure.kind in GRADED:
            route.faults.on_graded_failure(self._rank, failure, error)
        else:
            caller_may_retry = (
                self._responder.http.reply_started or failure.final or self._retries.left_to_caller
            )
            must_stop = route.faults.on_call_failed(
                self._rank,
                failure,
                error,
                retries_exhausted=failure.kind in TRANSIENT and not caller_may_retry,
                time_is_over=self._retries.seconds_left(failure) <= 0,
            )
            if must_stop and route.purpose == "agent":
                route.halt(error)
            self._retries.on_failure_passed_on(failure)

        own_error = self._attempt.endpoint_error
        status, body = self._responder.error_for(failure, self._attempt.status)
        # Only a failure that the request itself caused would happen again, and so belongs in a replay.
        if failure.kind in (*GRADED, "request"):
            own_body = parse_object(own_error.data) if own_error and own_error.status != 200 else None
            if own_error and own_body:
                status, body = own_error.status, own_body
            self._add_to_recording(status, body)
        if own_error:
            await self._pass_on(own_error)
        else:
            await self._responder.send_error(status, body)

    async def _pass_on(self, error: EndpointError) -> None:
        http = self._responder.http
        if not error.is_stream:
            await http.reply(error.status, error.data, self._responder.kept_headers)
            return
        await self._responder.send_bytes(error.data)
        if not error.is_cut:
            await http.end_stream()

    def _report_end(self) -> None:
        """Record and log the call, once. Callers hang up at a reply's last event, which cancels it."""
        if self._end_was_reported:
            return
        self._end_was_reported = True
        call, attempt = self._call, self._attempt
        usage = self._billed_usage()
        if attempt and attempt.succeeded:
            self._retries.on_reply(usage.output_tokens if usage else 0)
            self._add_to_recording(200, attempt.translated_reply or attempt.reply or {})
        elif not self._failure_was_reported:
            self._report_hang_up()
        if attempt:
            call.status = attempt.status
            call.response = attempt.reply
            call.model_sec = round(time.monotonic() - attempt.started_at, 4)
            if attempt.first_byte_at:
                call.first_byte_sec = round(attempt.first_byte_at - self._started_at, 4)
        if call.error is None and not (attempt and attempt.succeeded):
            call.error = Failure(kind="cancelled", message="The caller hung up.")
        if usages := [*self._discarded_usage, *([usage] if usage else [])]:
            call.usage = sum(usages, Usage()).model_copy(update={"calls": 1})
            call.usage_by_attempt = usages
        call.dialect = self._outgoing.dialect
        call.request = self._outgoing.body
        call.streamed = self._outgoing.stream
        if self._request.model != self._outgoing.model:
            call.requested_model = self._request.model
        if self._request.dialect != self._outgoing.dialect:
            call.translated_from = self._request.dialect
        call.side = self._route.faults.is_side_call(self._rank)
        call.duration_sec = round(time.monotonic() - self._started_at, 4)
        self._route.log_call(call)

    def _report_hang_up(self) -> None:
        """Count it as a fault where the caller's own timeout ended a call that was silent or delayed."""
        faults, attempt = self._route.faults, self._attempt
        is_under_way = attempt is not None and not attempt.has_ended
        silent_sec = time.monotonic() - attempt.timer.last_content_at if attempt and is_under_way else 0
        error: BenchError
        if silent_sec > _GAVE_UP_AFTER_SEC:
            failure = Failure(kind="unavailable", message=f"it sent nothing for {silent_sec:.0f} s")
            error = self._to_error(failure)
            self._retries.on_attempt_failed(failure, stalled=True)
        elif self._retries.was_delayed and not (attempt and is_under_way and attempt.has_content):
            self._retries.on_hang_up()
            error = ProviderError(
                f"The agent gave up on a model call that was waiting its turn at {self._api.host}. "
                "Lengthen the agent's own timeout, or run fewer rollouts at once."
            )
            if self._call.error:
                error = self._to_error(self._call.error)
        else:
            return
        faults.on_request_lost(error)
        # A caller whose other calls were answered meanwhile may have gone on without this one.
        if faults.answer_count == self._answers_before:
            faults.on_attempt_failed(self._rank, error)

    def _to_error(self, failure: Failure) -> BenchError:
        key_source = self._api.credential.source
        if self._api.credential == Credential():
            key_source = "--bench-api-key-env, since no key was sent"
        status = self._attempt.status if self._attempt else None
        return failure_to_error(failure, status, self._api.host, key_source)

    def _add_to_recording(self, status: int, caller_reply: Json) -> None:
        if self._recorder:
            self._recorder.add(self._route, self._request, status, caller_reply)


def _stated_timeout_sec(headers: Mapping[str, str]) -> float | None:
    """How long a caller waits for a response, as OpenAI's and Anthropic's SDKs say in a header."""
    text = headers.get("x-stainless-read-timeout") or headers.get("x-stainless-timeout", "")
    return float(text) if re.fullmatch(r"\d+(\.\d+)?", text, re.ASCII) else None
