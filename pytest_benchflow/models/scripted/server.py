"""The scripted model server. It speaks every dialect, streamed or not, on a thread of its own."""

import asyncio
import threading
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.result import Usage
from pytest_benchflow.models.dialects import wire
from pytest_benchflow.models.dialects.replies import ModelTurn, ReplyToolCall, build_reply
from pytest_benchflow.models.dialects.streams import events_of
from pytest_benchflow.models.dialects.transcript import request_transcript
from pytest_benchflow.models.dialects.wire import DIALECTS, Dialect, Json, ModelRequest
from pytest_benchflow.models.proxy.http_server import BadRequest, HttpExchange, HttpServer
from pytest_benchflow.models.proxy.responder import Responder
from pytest_benchflow.models.scripted.script import Reply, ScriptSource, find_rule, load_script
from pytest_benchflow.models.scripted.shells import shell_call, tool_call

#: The usage that every reply reports.
USAGE = Usage(input_tokens=130, cache_read_tokens=30, output_tokens=20)


@dataclass(frozen=True)
class SeenRequest:
    """A request that the scripted server received, and the reply that its script chose."""

    dialect: Dialect
    path: str
    headers: dict[str, str]
    body: Json
    model: str
    reply: Reply


class ScriptedServer:
    """A local model server that answers from a script, so that real agents can run with no model or key.

    It serves for as long as its `with` block lasts. Give `url` to `--bench-base-url`.

    `script` is a YAML file, the same as a mapping, or a list of rules. `solve` names folders of tasks whose
    instructions are answered with their own solutions. `dialects` limits what it speaks, and `key` makes it
    refuse other keys. `requests` holds the last `keep` requests.
    """

    def __init__(
        self,
        script: ScriptSource = None,
        *,
        solve: str | Path | Iterable[str | Path] = (),
        dialects: Collection[Dialect] = DIALECTS,
        key: str | None = None,
        host: str = "127.0.0.1",
        port: int = 0,
        keep: int = 1000,
        on_request: Callable[[SeenRequest], None] | None = None,
    ) -> None:
        self._script = load_script(script)
        #: For each task under `solve` that the server cannot solve, the reason.
        self.unsolved: list[str] = []
        if solve:
            from pytest_benchflow.models.scripted.solutions import solving_rules

            roots = [solve] if isinstance(solve, str | Path) else solve
            rules, self.unsolved = solving_rules(map(Path, roots))
            self._script.rules += rules
        self._dialects = dialects
        self._key = key
        self._host = host
        self._port = port
        self._seen: deque[SeenRequest] = deque(maxlen=keep)
        self._on_request = on_request
        #: How often each reply with `times` has been given, by its `id()`.
        self._times_given: Counter[int] = Counter()
        self._http = HttpServer(self._handle)

    @property
    def url(self) -> str:
        """The server's base URL, once it has started."""
        host = f"[{self._host}]" if ":" in self._host else self._host
        return f"http://{host}:{self._http.port}"

    @property
    def requests(self) -> list[SeenRequest]:
        """The latest requests for a reply, oldest first."""
        return list(self._seen.copy())

    def __enter__(self) -> Self:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="scripted-server", daemon=True)
        self._thread.start()
        try:
            asyncio.run_coroutine_threadsafe(self._http.start(self._host, self._port), self._loop).result()
        except (OSError, OverflowError) as cause:
            self.__exit__()
            raise ConfigError(
                f"Cannot listen on {self._host}:{self._port} ({cause}). Choose another port."
            ) from None
        return self

    def __exit__(self, *_: object) -> None:
        asyncio.run_coroutine_threadsafe(self._http.close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _handle(self, http: HttpExchange) -> None:
        if http.method == "GET" and wire.api_path(http.target) == "/models":
            return await http.reply(200, wire.model_list(["scripted"]))
        try:
            request = wire.parse_request(http.target, await http.read()) if http.method == "POST" else None
            if request is None or request.dialect not in self._dialects:
                raise BadRequest(404, "There is no such path.")
            if request.action == "count":
                return await http.reply(200, wire.estimate_token_count(request.dialect, request.body))
            reply, call = self._choose_reply(request)
        except (BadRequest, ValueError, TypeError, AttributeError) as error:
            status = error.status if isinstance(error, BadRequest) else 400
            return await http.reply(status, wire.error_body("chat", status, str(error)))
        if self._key and self._key not in wire.keys_in(http.target, http.headers):
            reply = Reply(status=401, text="The key is wrong.")
        seen = SeenRequest(request.dialect, http.target, http.headers, request.body, request.model, reply)
        self._seen.append(seen)
        if self._on_request:
            self._on_request(seen)
        await asyncio.sleep(reply.delay)
        return await _send_reply(http, request, reply, call)

    def _choose_reply(self, request: ModelRequest) -> tuple[Reply, ReplyToolCall | None]:
        """The script's reply to a request, and the tool call in it, fitted to the tools on offer."""
        reply = self._next_reply(request)
        if reply is None:
            return Reply(text=self._script.default), None
        if reply.shell is not None:
            call = shell_call(request, reply.shell)
            if call is None:
                return Reply(text="I was offered no shell tool."), None
            return reply, call
        if reply.tool:
            return reply, tool_call(request, reply.tool, reply.arguments)
        return reply, None

    def _next_reply(self, request: ModelRequest) -> Reply | None:
        """The reply that is next under the request's rule, or None where the script's default applies."""
        found = find_rule(self._script.rules, request_transcript(request))
        if found is None:
            return None
        rule, turns_to_skip = found
        # A side call, such as one for a title, repeats the prompt but offers no tools.
        if not request.tools and any(reply.acts for reply in rule.replies):
            return None
        for reply in rule.replies:
            if reply.times is None:
                if turns_to_skip == 0:
                    return reply
                turns_to_skip -= 1
            elif turns_to_skip == 0 and self._times_given[id(reply)] < reply.times:
                self._times_given[id(reply)] += 1
                return reply
        return None


async def _send_reply(
    http: HttpExchange, request: ModelRequest, reply: Reply, call: ReplyToolCall | None
) -> None:
    if reply.status:
        error = wire.error_body(request.dialect, reply.status, reply.text or "A scripted error.", reply.code)
        headers = {} if reply.retry_after is None else {"retry-after": str(reply.retry_after)}
        await http.reply(reply.status, error, headers)
        return
    turn = ModelTurn(
        model=request.model,
        text=reply.text,
        calls=(call,) if call else (),
        stop="refusal" if reply.refuse else "end",
        usage=USAGE,
    )
    body = build_reply(request.dialect, turn)
    responder = Responder(http, request)
    if not reply.cut:
        await responder.send_reply(body)
    elif request.stream:
        # Returning without ending the reply drops the connection: here halfway, and otherwise at once.
        events = list(events_of(request.dialect, body))
        await responder.send_events(events[: len(events) // 2])
