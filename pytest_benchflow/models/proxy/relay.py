"""One call's way through the proxy: sent, retried, translated, streamed back and judged."""

import asyncio
import random
import time
from dataclasses import replace
from typing import TYPE_CHECKING

from pytest_benchflow.core.errors import BenchError
from pytest_benchflow.models.dialects import failures
from pytest_benchflow.models.dialects.streams import DONE, Joiner, read_events
from pytest_benchflow.models.dialects.transcript import outline_reply
from pytest_benchflow.models.dialects.usage import usage_of
from pytest_benchflow.models.dialects.wire import Json, ModelRequest, parse_object
from pytest_benchflow.models.providers.credentials import Credential
from pytest_benchflow.models.proxy import upstream_request
from pytest_benchflow.models.proxy.calls import Failure, ModelCall
from pytest_benchflow.models.proxy.faults import TRANSIENT, explain
from pytest_benchflow.models.proxy.ledger import place_in_flight
from pytest_benchflow.models.proxy.replay import Recorder
from pytest_benchflow.models.proxy.responder import Responder
from pytest_benchflow.models.proxy.route_state import RouteState
from pytest_benchflow.models.proxy.upstream import Unanswered, Upstream, UpstreamResponse

if TYPE_CHECKING:
    from pytest_benchflow.models.dialects.translate import LiveText, Translation

#: The longest Retry-After that is waited out, unless the user's patience is longer.
MAX_RETRY_AFTER_SEC = 60.0
#: An endpoint that says when to come back gets this many tries, however little patience is left.
_INVITED_TRIES = 3


class Relay:
    def __init__(
        self, lane: RouteState, caller: Responder, data: bytes, upstream: Upstream, recorder: Recorder | None
    ) -> None:
        self._lane, self._caller, self._ask, self._data = lane, caller, caller.ask, data
        self._upstream, self._recorder = upstream, recorder
        self._rank = lane.watch.begin(caller.ask)
        self._api = lane.api_for(caller.ask.dialect)
        self._translation: Translation | None = None
        self._start = time.monotonic()
        self._sent = replace(caller.ask, model=lane.endpoint.model_for(caller.ask.model))
        self._call = ModelCall(model=self._sent.model, dialect=self._sent.dialect, request={}, attempts=0)
        #: The last attempt's error as the endpoint wrote it, and the pause that it asked for.
        self._rejection: Json | None = None
        self._retry_after = 0.0
        self._left_out: set[str] = set()
        self._concluded = False

    async def run(self) -> None:
        try:
            if failure := await self._persist():
                await self._fail(failure)
        finally:
            self._lane.watch.end(self._rank)
            self._enter()

    async def _persist(self) -> Failure | None:
        """Try until there is a reply or no hope of one."""
        lane, pause = self._lane, 0.25
        await self._shape()
        while (failure := await self._attempt()) and not self._caller.http.started:
            self._call.error = failure
            if self._gives_way(failure) or self._turns_elsewhere(failure):
                await self._shape()
                continue
            if failure.kind not in TRANSIENT:
                break
            left = lane.watch.stumbled(self._rank, self._explain(failure))
            invited = self._retry_after and self._call.attempts < _INVITED_TRIES
            too_late = self._retry_after > max(MAX_RETRY_AFTER_SEC, lane.config.model_retry_sec)
            if too_late or (left <= 0 and not invited):
                break
            await asyncio.sleep(max(self._retry_after, min(left, pause * random.uniform(0.75, 1.25))))
            pause = min(pause * 2, 15)
        return failure

    async def _shape(self) -> None:
        lane, ask = self._lane, replace(self._ask, model=self._sent.model)
        self._translation = None
        if self._api.dialect != ask.dialect:
            ask = await asyncio.to_thread(self._translate, ask)
        settings = (lane.config.sampling, lane.config.extra_body) if lane.purpose == "agent" else ({}, {})
        self._sent = replace(ask, body=upstream_request.with_settings(ask, lane.refused, *settings))

    def _translate(self, ask: ModelRequest) -> ModelRequest:
        from pytest_benchflow.models.dialects.translate import Translation

        self._translation = Translation(ask, self._api.dialect, self._lane.thoughts)
        body = self._translation.request(for_openai=self._lane.endpoint.provider in ("openai", "azure"))
        return replace(ask, dialect=self._api.dialect, body=body)

    def _gives_way(self, failure: Failure) -> bool:
        """Whether to try again without a field that we added, and that the endpoint names in its error."""
        lane, translated = self._lane, bool(self._translation)
        name = upstream_request.refused_field(
            self._sent, failure.message, translated, bool(lane.config.effort)
        )
        if failure.kind not in ("request", "overflow") or name is None or name in self._left_out:
            return False
        self._left_out.add(name)
        lane.refused.add(name)
        lane.journal.note(f"The endpoint refused the field {name}, so the proxy stopped adding it.")
        return True

    def _turns_elsewhere(self, failure: Failure) -> bool:
        other = self._lane.other_api(self._ask.dialect, self._api, failure)
        self._api = other or self._api
        return other is not None

    async def _attempt(self) -> Failure | None:
        lane, call, http = self._lane, self._call, self._caller.http
        headers = {} if self._translation else upstream_request.forwarded(http.headers)
        beta = not self._translation and http.target.endswith("beta=true")
        data = self._data if self._sent.body == self._ask.body else None
        call.attempts += 1
        call.status = call.response = self._rejection = None
        self._retry_after = 0
        try:
            async with place_in_flight(self._api.host, lane.config.max_inflight):
                lane.watch.sent()
                sending = self._upstream.send(lane.endpoint, self._api, self._sent, headers, beta, data)
                async with sending as answer:
                    call.status, call.first_byte_sec = answer.status, self._elapsed()
                    self._caller.pass_on(answer.headers)
                    streamed = answer.status == 200 and answer.is_stream
                    return await (self._pass_stream(answer) if streamed else self._pass_whole(answer))
        except Unanswered as error:
            return error.failure
        except (LookupError, TypeError, AttributeError, ValueError) as cause:
            message = f"its reply is not in the {self._sent.dialect} dialect: {cause!r:.300}"
            return Failure(kind="unavailable", message=message)

    async def _pass_whole(self, answer: UpstreamResponse) -> Failure | None:
        data = await answer.read()
        reply = parse_object(data)
        if answer.status == 200 and reply is not None and not reply.get("error"):
            return await self._deliver(reply, data)
        self._retry_after = failures.retry_after(answer.headers, reply) or 0
        self._rejection = None if answer.status < 400 or self._translation else reply
        text = data[:1000].decode("utf-8", "replace")
        return failures.classify(None if answer.status == 200 else answer.status, reply, text)

    async def _deliver(self, reply: Json, data: bytes | None = None) -> Failure | None:
        if failure := self._emptiness(reply):
            return failure
        given = self._translation.response(reply) if self._translation else reply
        self._succeed(reply)
        self._record(200, given)
        await self._caller.whole(given, None if self._translation else data)
        return None

    async def _pass_stream(self, answer: UpstreamResponse) -> Failure | None:
        joiner = Joiner(self._sent.dialect)
        live = self._translation.stream() if self._translation and self._ask.stream else None
        try:
            failure = await self._follow(answer, joiner, live)
        except Unanswered as error:
            failure = error.failure
        finally:
            # Callers hang up as soon as they have seen the last event.
            if self._concluded and not live:
                self._record(200, joiner.reply)
        if joiner.complete and not self._ask.stream:
            return await self._deliver(joiner.reply)
        if not self._concluded:
            return failure or Failure(kind="cut", message="the stream ended early")
        if live:
            events, given = live.finish(joiner.reply)
            self._record(200, given)
            await self._caller.events(events)
        await self._caller.end()
        return None

    async def _follow(
        self, answer: UpstreamResponse, joiner: Joiner, live: "LiveText | None"
    ) -> Failure | None:
        async for raw, event in read_events(answer.chunks):
            if event:
                joiner.add(event)
                if joiner.error:
                    return failures.classify(None, joiner.error)
                if not self._concluded:
                    self._call.response, self._call.error = joiner.reply, None
                    self._lane.watch.heard(self._rank)
            if not self._ask.stream:
                continue
            if joiner.complete and not self._concluded:
                failure = self._emptiness(joiner.reply)
                if failure is None:
                    self._succeed(joiner.reply)
                elif self._sent.dialect != "chat" or event is DONE:  # A chat's usage follows its end.
                    return failure
            if live:
                await self._caller.events(live.add(event or {}))
            elif event is not DONE and (self._caller.wants(event) if event else self._caller.http.started):
                await self._caller.write(raw)
        return None

    def _emptiness(self, reply: Json) -> Failure | None:
        """Gateways with a spent quota answer 200 with nothing, which a model does only after its work."""
        dialect = self._sent.dialect
        if outline_reply(dialect, reply) or failures.stopped_by(dialect, reply):
            return None
        usage = usage_of(dialect, reply)
        if usage and (usage.output_tokens or self._lane.watch.ever_answered(self._rank)):
            return None
        return Failure(kind="unavailable", message="its reply was empty")

    def _succeed(self, reply: Json) -> None:
        lane, call, dialect = self._lane, self._call, self._sent.dialect
        self._concluded = True
        call.response, call.error = reply, failures.stopped_by(dialect, reply)
        if lane.endpoint.guessed:
            lane.speaks.setdefault(self._ask.dialect, self._translation is None)
        if self._translation:
            lane.journal.note(f"The proxy translated {self._ask.dialect} calls into {dialect}.")
        lane.watch.answered(self._rank, any(part.kind == "call" for part in outline_reply(dialect, reply)))
        if call.error:
            lane.watch.failed(self._rank, call.error, self._explain(call.error), exhausted=False)

    async def _fail(self, failure: Failure) -> None:
        lane, error = self._lane, self._explain(failure)
        self._call.error = failure
        exhausted = failure.kind in TRANSIENT and not self._caller.http.started
        if lane.watch.failed(self._rank, failure, error, exhausted) and lane.purpose == "agent":
            lane.halt(error)
        status, body = self._caller.error_for(failure, self._call.status)
        if self._rejection and self._call.status:
            status, body = self._call.status, self._rejection
        if error.graded or failure.kind == "request":
            self._record(status, body)
        await self._caller.error(status, body)

    def _explain(self, failure: Failure) -> BenchError:
        credential = self._api.credential
        key = (
            "--bench-api-key-env, since no key was sent" if credential == Credential() else credential.source
        )
        return explain(failure, self._call.status, self._api.host, key)

    def _record(self, status: int, reply: Json) -> None:
        if self._recorder:
            self._recorder.add(self._lane, self._ask, status, reply)

    def _elapsed(self) -> float:
        return round(time.monotonic() - self._start, 4)

    def _enter(self) -> None:
        call, ask, sent = self._call, self._ask, self._sent
        if not self._concluded and call.error is None:
            call.error = Failure(kind="cancelled", message="The caller hung up.")
        call.dialect, call.request, call.streamed = sent.dialect, sent.body, sent.stream
        call.requested_model = ask.model if ask.model != sent.model else None
        call.translated_from = ask.dialect if ask.dialect != sent.dialect else None
        call.side, call.duration_sec = self._lane.watch.is_side(self._rank), self._elapsed()
        self._lane.enter(call)
