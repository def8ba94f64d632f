"""The proxy's listening side: who may call, and on which paths."""

import asyncio
import base64
import secrets
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pytest_benchflow.core import layout
from pytest_benchflow.core.config import RunSettings
from pytest_benchflow.core.errors import BenchError
from pytest_benchflow.core.files import to_json
from pytest_benchflow.core.journal import Journal
from pytest_benchflow.models.dialects import wire
from pytest_benchflow.models.dialects.web_tools import without_web
from pytest_benchflow.models.dialects.wire import Dialect, Json, ModelRequest
from pytest_benchflow.models.providers.endpoints import Endpoint
from pytest_benchflow.models.proxy import upstream_request
from pytest_benchflow.models.proxy.calls import Purpose
from pytest_benchflow.models.proxy.faults import FaultTracker
from pytest_benchflow.models.proxy.http_server import BadRequest, HttpExchange, HttpServer
from pytest_benchflow.models.proxy.meter import UsageMeter
from pytest_benchflow.models.proxy.relay import Relay
from pytest_benchflow.models.proxy.replay import Recorder, Replayer
from pytest_benchflow.models.proxy.responder import Responder
from pytest_benchflow.models.proxy.route_state import RouteState
from pytest_benchflow.models.proxy.upstream import Unanswered, Upstream

MAX_CONNECTIONS = 256
#: Further calls of one rollout wait unread, which bounds the memory that it can take.
MAX_CALLS = 32
MAX_SPAN_BYTES = 16 * 2**20


class Gateway:
    def __init__(
        self,
        config: RunSettings,
        journal: Journal,
        job_dir: Path | None,
        key: str,
        halt: Callable[[BenchError], None],
    ) -> None:
        self.accounts = UsageMeter(config, journal, job_dir, halt)
        self._config, self._journal, self._key, self._halt = config, journal, key, halt
        self._upstream = Upstream(config.ca_bundle, journal.redactor)
        self._recorder = (
            Recorder(config.record, key, journal) if config.record and not config.replay else None
        )
        self._player: Replayer | None = None
        self._lanes: dict[str, RouteState] = {}
        self._http = HttpServer(self._handle, MAX_CONNECTIONS)
        self._calls = asyncio.Semaphore(MAX_CALLS)
        self._span_bytes = 0

    @property
    def port(self) -> int:
        return self._http.port

    async def start(self) -> None:
        await self._http.start()

    async def open(
        self, token: str, endpoint: Endpoint, role: str, purpose: Purpose, offline: bool
    ) -> RouteState:
        config = self._config
        if config.replay:
            self._player = self._player or await asyncio.to_thread(
                Replayer, config.replay, self._key, self._journal
            )
        else:
            await asyncio.to_thread(self._upstream.prepare, endpoint)
            if endpoint.model:
                self.accounts.price(endpoint.settings, endpoint.model)
        if endpoint.moved_by and not config.replay:
            host = next(iter(endpoint.apis.values())).host
            self._journal.note(f"{endpoint.moved_by} sent the calls for {endpoint.provider} to {host}.")
        watch = FaultTracker(endpoint.model, config.model_retry_sec)
        shared = (config, self._journal, self.accounts, self._halt)
        lane = self._lanes[token] = RouteState(endpoint, role, purpose, watch, *shared, offline)
        return lane

    def unrecovered(self, role: str) -> BenchError | None:
        lanes = [lane for lane in self._lanes.values() if lane.role == role and lane.purpose == "agent"]
        return lanes[-1].verdict() if lanes else None

    async def close(self, finished: bool) -> None:
        sound = all((fault := lane.verdict()) is None or fault.graded for lane in self._lanes.values())
        await self._http.close()
        await self._upstream.close()
        await self.accounts.settled()
        if self._recorder:
            self._recorder.close(keep=sound and finished)
        if self._player:
            self._player.close()

    async def _handle(self, http: HttpExchange) -> None:
        path = wire.api_path(http.target)
        dialect: Dialect = (
            "anthropic" if path.startswith("/messages") else "gemini" if ":" in path else "chat"
        )
        try:
            lane = self._lane_of(http)
            if http.method == "GET" and path == "/models":
                return await http.reply(200, wire.model_list([*filter(None, [lane.endpoint.model])]))
            if "upgrade" in http.headers.get("connection", "").lower() and http.method == "GET":
                raise BadRequest(426, "The proxy has no WebSockets. Use HTTP.")
            async with self._calls:
                if http.method == "POST" and path == "/traces" and self._config.agent_spans:
                    return await self._keep_spans(http, lane)
                return await self._call(http, lane)
        except BadRequest as error:
            status, message = error.status, str(error)
        except BenchError as error:
            status, message = 400, str(error)
        if not http.started:
            await http.reply(status, wire.error_body(dialect, status, message), {"x-should-retry": "false"})
        return None

    def _lane_of(self, http: HttpExchange) -> RouteState:
        for offered in wire.keys_in(http.target, http.headers):
            for token, lane in self._lanes.items():
                if offered.isascii() and secrets.compare_digest(offered, token):
                    return lane
        raise BadRequest(401, "This is not the rollout's token.")

    async def _call(self, http: HttpExchange, lane: RouteState) -> None:
        data = await http.read()
        try:
            ask = wire.parse_ask(http.target, data) if http.method == "POST" else None
        except ValueError as error:
            raise BadRequest(400, str(error)) from None
        if ask is None:
            raise BadRequest(404, "The proxy passes on only calls to the model.")
        if lane.offline and (offline := without_web(ask)) is not ask:
            self._journal.note("The provider's web tools were withheld, since the task limits the network.")
            ask, data = offline, to_json(offline.body)
        if ask.action == "count":
            return await http.reply(
                200, await self._count(http, lane, ask) or wire.token_count(ask.dialect, ask.body)
            )
        try:
            if lane.purpose == "agent":
                await self.accounts.check_caps()
            if self._player:
                return await self._player.play(lane, Responder(http, ask))
            return await Relay(lane, Responder(http, ask), data, self._upstream, self._recorder).run()
        except ConnectionError:
            raise
        except Exception as cause:  # A fault of ours that the agent alone saw would be scored against it.
            lane.fault = (
                cause if isinstance(cause, BenchError) else BenchError(f"The model proxy failed: {cause!r}")
            )
            if lane.purpose == "agent":
                self._halt(lane.fault)
            raise lane.fault from None

    async def _count(self, http: HttpExchange, lane: RouteState, ask: ModelRequest) -> Json | None:
        """The maker's own count of a request's tokens. Other endpoints seldom have one."""
        endpoint, api = lane.endpoint, lane.api_for(ask.dialect)
        if endpoint.native and not self._player and api.dialect == ask.dialect:
            headers = upstream_request.forwarded(http.headers)
            with suppress(Unanswered):
                async with self._upstream.send(endpoint, api, ask, headers, False, None) as answer:
                    return wire.parse_object(await answer.read()) if answer.status == 200 else None
        return None

    async def _keep_spans(self, http: HttpExchange, lane: RouteState) -> None:
        """Take the agent's own OpenTelemetry spans."""
        data, kind = await http.read(MAX_SPAN_BYTES), http.headers.get("content-type", "")
        self._span_bytes += len(data)
        binary = "protobuf" in kind
        spans = (
            {"protobuf": base64.b64encode(data).decode(), "role": lane.role}
            if binary
            else wire.parse_object(data)
        )
        if (
            self._span_bytes > 4 * MAX_SPAN_BYTES
            or spans is None
            or (binary and self._journal.redactor.data(data) != data)
        ):
            self._journal.note(
                "Some of the agent's spans were dropped: too many, unreadable, or holding a secret."
            )
        else:
            self._journal.append(layout.SPANS, spans)
        await http.reply(200, b"" if binary else {}, {"content-type": kind or "application/json"})
