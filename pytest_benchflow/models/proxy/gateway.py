"""The proxy's HTTP server, which checks each request's token and hands the request to what serves it."""

import asyncio
import base64
import secrets
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from pytest_benchflow.core import consent, layout
from pytest_benchflow.core.config import RunSettings
from pytest_benchflow.core.continuation import EarlierLogs
from pytest_benchflow.core.errors import BenchError, UnsupportedError
from pytest_benchflow.core.files import to_json
from pytest_benchflow.core.journal import Journal
from pytest_benchflow.core.result import ContinuedCalls
from pytest_benchflow.core.scratch import scratch_folder
from pytest_benchflow.models.dialects import wire
from pytest_benchflow.models.dialects.web_tools import without_web_tools
from pytest_benchflow.models.dialects.wire import Dialect, Json, ModelRequest, Purpose
from pytest_benchflow.models.providers.endpoints import Endpoint
from pytest_benchflow.models.proxy import upstream_request
from pytest_benchflow.models.proxy.access import ModelAccess
from pytest_benchflow.models.proxy.continuing import LogReplayer, RebuildReplayer, log_replayer
from pytest_benchflow.models.proxy.faults import FaultTracker, TurnEnding
from pytest_benchflow.models.proxy.http_server import BadRequest, HttpExchange, HttpServer
from pytest_benchflow.models.proxy.meter import UsageMeter
from pytest_benchflow.models.proxy.model_choice import ModelChoice
from pytest_benchflow.models.proxy.recording import Recorder
from pytest_benchflow.models.proxy.recording_key import RecordingKey
from pytest_benchflow.models.proxy.relay import Relay
from pytest_benchflow.models.proxy.repairs import RequestRepairs
from pytest_benchflow.models.proxy.replay import RecordingReplayer
from pytest_benchflow.models.proxy.responder import Responder
from pytest_benchflow.models.proxy.route_state import RouteState
from pytest_benchflow.models.proxy.stalls import StallLimits
from pytest_benchflow.models.proxy.upstream import NoReplyError, Upstream

MAX_CONNECTIONS = 256
#: Further calls of one rollout wait unread, which bounds the memory that it can take.
MAX_CONCURRENT_CALLS = 32
#: Limits on the agent's OpenTelemetry spans: for one request, and for the whole rollout.
MAX_SPAN_BYTES = 16 * 2**20
MAX_TOTAL_SPAN_BYTES = 4 * MAX_SPAN_BYTES
#: An endpoint that takes longer to count a request's tokens is replaced by an estimate.
_COUNT_TIMEOUT_SEC = 10


class Gateway:
    """The running proxy of one rollout: its server, its routes, and all that those routes share.

    A call to the model goes to a `Relay`, unless a `Replayer` answers it from a recording or from an earlier
    log. The gateway itself answers requests for the list of models and for token counts, and stores the
    agent's spans.
    """

    def __init__(
        self,
        config: RunSettings,
        journal: Journal,
        job_dir: Path | None,
        recording_key: RecordingKey,
        earlier_logs: EarlierLogs | None,
        halt: Callable[[BenchError], None],
    ) -> None:
        self._only_rebuilds = earlier_logs is not None and not earlier_logs.live
        self._uses_recording = config.replay is not None and not self._only_rebuilds
        self._earlier_logs = None if self._uses_recording and config.replays_only else earlier_logs
        self.continued = ContinuedCalls(source="recording" if self._uses_recording else "log")
        self.meter = UsageMeter(config, journal, job_dir, halt)
        self._config = config
        self._journal = journal
        self._scratch = ExitStack()
        self._status_dir = job_dir or self._scratch.enter_context(scratch_folder())
        self._recording_key = recording_key
        self._halt = halt
        self._upstream = Upstream(config.ca_bundle, journal.redactor)
        self._recorder: Recorder | None = None
        if config.record and not config.replays_only:
            self._recorder = Recorder(config.record, recording_key, journal)
        #: In the order in which they are asked. None until the first route is added.
        self._replayers: list[RecordingReplayer | LogReplayer] | None = None
        self._replayers_lock = asyncio.Lock()
        self._routes_by_token: dict[str, RouteState] = {}
        self._server = HttpServer(self._handle, MAX_CONNECTIONS)
        self._call_slots = asyncio.Semaphore(MAX_CONCURRENT_CALLS)
        self._span_bytes = 0

    @property
    def port(self) -> int:
        return self._server.port

    @property
    def routes(self) -> list[RouteState]:
        """Every route that has been added, the oldest first."""
        return list(self._routes_by_token.values())

    async def start(self) -> None:
        """Listen on a free port of the host's loopback."""
        await self._server.start()

    async def add_route(
        self,
        token: str,
        endpoint: Endpoint,
        role: str,
        purpose: Purpose,
        offline: bool,
        time_limit_sec: float | None,
    ) -> RouteState:
        """Let calls that carry `token` reach `endpoint`, or the earlier calls that stand in for it."""
        if self.may_call_model(purpose):
            await self._prepare_endpoint(endpoint)
        async with self._replayers_lock:
            if self._replayers is None:
                self._replayers = await self._load_replayers()
        route = RouteState(
            token=token,
            endpoint=endpoint,
            role=role,
            purpose=purpose,
            offline=offline,
            faults=FaultTracker(endpoint.model),
            repairs=RequestRepairs(endpoint, self._config, purpose),
            models=ModelChoice(
                endpoint, self._journal, allow_fallback=consent.MODEL_FALLBACK in self._config.allow
            ),
            stalls=StallLimits(self._config.model_stall_sec, time_limit_sec),
            status_dir=self._status_dir,
            config=self._config,
            journal=self._journal,
            meter=self.meter,
            halt=self._halt,
        )
        self._routes_by_token[token] = route
        return route

    def may_call_model(self, purpose: Purpose) -> bool:
        """Whether calls of this purpose can reach an endpoint."""
        return not self._config.replays_only and not (self._only_rebuilds and purpose != "judge")

    async def _load_replayers(self) -> list[RecordingReplayer | LogReplayer]:
        shared = (self._journal, self._recorder, self.continued)
        replayers: list[RecordingReplayer | LogReplayer] = []
        if self._earlier_logs:
            replayers.append(await asyncio.to_thread(log_replayer, self._earlier_logs, *shared))
        if self._config.replay and (self._uses_recording or self._config.replays_only):
            recording = await asyncio.to_thread(RecordingReplayer, self._config, self._recording_key, *shared)
            # In a rebuild, it is only the judges that get as far as the recording.
            replayers.insert(0 if self._uses_recording else 1, recording)
        return replayers

    def recorded_access(self, role: str) -> ModelAccess | None:
        """In a replay that never goes live, how a role's agent reached its model when it was recorded."""
        for replayer in self._replayers or ():
            if isinstance(replayer, RecordingReplayer) and self._config.replays_only:
                return replayer.access_of(role)
        return None

    def check_log_was_followed(self) -> None:
        """Raise if the agents were to repeat all of a log, and have ended before that."""
        for replayer in self._replayers or ():
            if isinstance(replayer, RebuildReplayer):
                replayer.check_followed_to_end()

    async def _prepare_endpoint(self, endpoint: Endpoint) -> None:
        """Do the slow set-up ahead of the first call, and note an address that a variable has changed."""
        await asyncio.to_thread(self._upstream.prepare, endpoint)
        if endpoint.model:
            self.meter.look_up_price(endpoint.settings, endpoint.model)
        if endpoint.url_variable:
            host = next(iter(endpoint.apis.values())).host
            self._journal.note(f"{endpoint.url_variable} sent the calls for {endpoint.provider} to {host}.")

    def unrecovered_fault(self, role: str, ending: TurnEnding) -> BenchError | None:
        """The error that the agent in `role` is left with, on its newest route."""
        for route in reversed(self._routes_by_token.values()):
            if route.role == role and route.purpose == "agent":
                return route.unrecovered_fault(ending)
        return None

    async def close(self, finished: bool) -> None:
        """Stop serving. A new recording is kept if the rollout `finished` with no fault but its agent's."""
        faults = [route.unrecovered_fault() for route in self._routes_by_token.values()]
        gradable = all(fault is None or fault.graded for fault in faults)
        await self._server.close()
        await self._upstream.close()
        await self.meter.flush()
        self._scratch.close()
        if self._recorder:
            self._recorder.close(keep=gradable and finished)
        for replayer in self._replayers or ():
            replayer.close()

    # Serving a request

    async def _handle(self, http: HttpExchange) -> None:
        """Serve one request, and turn an error that is raised on the way into an HTTP error."""
        path = wire.api_path(http.target)
        try:
            await self._dispatch(http, path)
        except (BadRequest, BenchError) as error:
            if not http.reply_started:
                status = error.status if isinstance(error, BadRequest) else 400
                body = wire.error_body(_error_dialect(path), status, str(error))
                await http.reply(status, body, {"x-should-retry": "false"})

    async def _dispatch(self, http: HttpExchange, path: str) -> None:
        route = self._authenticate(http)
        if http.method == "GET" and path == "/models":
            models = [route.endpoint.model] if route.endpoint.model else []
            await http.reply(200, wire.model_list(models))
            return
        if http.method == "GET" and "upgrade" in http.headers.get("connection", "").lower():
            raise BadRequest(426, "The proxy has no WebSockets. Use HTTP.")
        serving, task = route.serving, asyncio.current_task()
        if serving is None or task is None:
            raise BadRequest(403, "The agent's conversation is over.")
        serving.add(task)
        try:
            async with self._call_slots:
                if http.method == "POST" and path == "/traces" and self._config.agent_spans:
                    await self._store_spans(http, route)
                else:
                    route.was_called |= http.method == "POST"
                    await self._serve_model_request(http, route)
        except BadRequest as refusal:
            # A body that is not JSON is the agent's own mistake. The endpoint might have taken the rest.
            if http.method == "POST" and refusal.status != 400:
                problem = f"The agent crashed after its request for {path:.100} was refused. {refusal}"
                route.faults.on_request_lost(UnsupportedError(problem))
            raise
        finally:
            serving.discard(task)

    def _authenticate(self, http: HttpExchange) -> RouteState:
        """The route whose token the request carries."""
        for offered in wire.keys_in(http.target, http.headers):
            for token, route in self._routes_by_token.items():
                if offered.isascii() and secrets.compare_digest(offered, token):
                    return route
        raise BadRequest(401, "This is not the rollout's token.")

    async def _serve_model_request(self, http: HttpExchange, route: RouteState) -> None:
        encoded_body = await http.read()
        try:
            request = wire.parse_request(http.target, encoded_body) if http.method == "POST" else None
        except ValueError as error:
            raise BadRequest(400, str(error)) from None
        if request is None:
            raise BadRequest(404, "The proxy passes on only calls for a model's reply or a count of tokens.")

        if route.offline:
            offline_request = without_web_tools(request)
            if offline_request is not request:
                self._journal.note(
                    "The provider's web tools were withheld, since the task limits the network."
                )
                request = offline_request
                encoded_body = to_json(request.body)

        if request.action == "count":
            count = await self._count_at_endpoint(http, route, request)
            await http.reply(200, count or wire.estimate_token_count(request.dialect, request.body))
        else:
            await self._call_model(route, Responder(http, request), encoded_body)

    async def _call_model(self, route: RouteState, responder: Responder, encoded_body: bytes) -> None:
        """Relay or replay a call. An error raised in the proxy becomes the route's, and halts an agent."""
        try:
            model = route.models.choose(responder.request)
            # A rebuild ends where its log does, whichever of several calls in flight passed a cap.
            if route.purpose == "agent" and not self._only_rebuilds:
                self.meter.check_agents_cap()
                await self.meter.check_may_spend(route.endpoint.settings, model.name)
            for replayer in self._replayers or ():
                if await replayer.answer(route, responder, model):
                    return
            await Relay(route, responder, encoded_body, model, self._upstream, self._recorder).run()
        except ConnectionError:  # The caller hung up.
            raise
        except Exception as cause:  # A fault of ours that the agent alone saw would be scored against it.
            if isinstance(cause, BenchError):
                route.proxy_error = cause
            else:
                route.proxy_error = BenchError(f"The model proxy failed: {cause!r}")
            if route.purpose == "agent":
                self._halt(route.proxy_error)
            raise route.proxy_error from None

    async def _count_at_endpoint(
        self, http: HttpExchange, route: RouteState, request: ModelRequest
    ) -> Json | None:
        """The maker's own count of a request's tokens, or None. Other endpoints seldom can count."""
        api = route.api_for(request.dialect, request.model)
        if (
            not (route.endpoint.native and self.may_call_model(route.purpose))
            or api.dialect != request.dialect
        ):
            return None
        headers = upstream_request.forwarded_headers(http.headers)
        with suppress(NoReplyError, TimeoutError):
            async with (
                asyncio.timeout(_COUNT_TIMEOUT_SEC),
                self._upstream.send(route.endpoint, api, request, headers) as response,
            ):
                if response.status == 200:
                    return wire.parse_object(await response.read())
        return None

    async def _store_spans(self, http: HttpExchange, route: RouteState) -> None:
        """Store the OpenTelemetry spans that the agent exports, as JSON or as protobuf."""
        data = await http.read(MAX_SPAN_BYTES)
        self._span_bytes += len(data)
        content_type = http.headers.get("content-type", "")
        is_protobuf = "protobuf" in content_type
        spans: Json | None
        if not is_protobuf:
            spans = wire.parse_object(data)
        elif self._journal.redactor.data(data) != data:
            spans = None  # It holds a secret, which cannot be redacted without breaking the encoding.
        else:
            spans = {"protobuf": base64.b64encode(data).decode(), "role": route.role}

        if spans is None or self._span_bytes > MAX_TOTAL_SPAN_BYTES:
            self._journal.note(
                "Some of the agent's spans were dropped: too many, unreadable, or holding a secret."
            )
        else:
            self._journal.append(layout.SPANS, spans)
        await http.reply(
            200, b"" if is_protobuf else {}, {"content-type": content_type or "application/json"}
        )


def _error_dialect(path: str) -> Dialect:
    """The dialect in which to write an error for a request that may not have been parsed."""
    if path.startswith("/messages"):
        return "anthropic"
    if ":" in path:  # As in /models/NAME:generateContent.
        return "gemini"
    return "chat"  # Responses has the same form of error.
