"""The scripted server: every dialect, streamed or not, on a thread of its own."""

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
from pytest_benchflow.models.dialects.replies import ModelTurn, ReplyToolCall, compose
from pytest_benchflow.models.dialects.streams import events_of
from pytest_benchflow.models.dialects.transcript import outline
from pytest_benchflow.models.dialects.wire import DIALECTS, Dialect, Json, ModelRequest
from pytest_benchflow.models.proxy.http_server import BadRequest, HttpExchange, HttpServer
from pytest_benchflow.models.proxy.responder import Responder
from pytest_benchflow.models.scripted.script import Reply, ScriptSource, find_place, load_script
from pytest_benchflow.models.scripted.shells import shell_call, tool_call

#: What every reply reports.
USAGE = Usage(input_tokens=130, cache_read_tokens=30, output_tokens=20)


@dataclass(frozen=True)
class SeenRequest:
    """A request for a reply, and the reply that the script chose."""

    dialect: Dialect
    path: str
    headers: dict[str, str]
    body: Json
    model: str
    reply: Reply


class ScriptedServer:
    """A model endpoint for as long as its `with` block lasts. Give `url` to `--bench-base-url`.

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
        #: Why each task under `solve` that has no rule has none.
        self.unsolved: list[str] = []
        if solve:
            from pytest_benchflow.models.scripted.solutions import solving_rules

            rules, self.unsolved = solving_rules(
                map(Path, [solve] if isinstance(solve, str | Path) else solve)
            )
            self._script.rules += rules
        self._dialects, self._key, self._address = dialects, key, (host, port)
        self._seen: deque[SeenRequest] = deque(maxlen=keep)
        self._on_request = on_request
        self._given: Counter[int] = Counter()
        self._http = HttpServer(self._handle)

    @property
    def url(self) -> str:
        host = self._address[0]
        return f"http://{f'[{host}]' if ':' in host else host}:{self._http.port}"

    @property
    def requests(self) -> list[SeenRequest]:
        return list(self._seen.copy())

    def __enter__(self) -> Self:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="scripted-server", daemon=True)
        self._thread.start()
        try:
            asyncio.run_coroutine_threadsafe(self._http.start(*self._address), self._loop).result()
        except (OSError, OverflowError) as cause:
            self.__exit__()
            host, port = self._address
            raise ConfigError(f"Cannot listen on {host}:{port} ({cause}). Choose another port.") from None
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
            ask = wire.parse_ask(http.target, await http.read()) if http.method == "POST" else None
            if ask is None or ask.dialect not in self._dialects:
                raise BadRequest(404, "There is no such path.")
            if ask.action == "count":
                return await http.reply(200, wire.token_count(ask.dialect, ask.body))
            reply, call = self._choose(ask)
        except (BadRequest, ValueError, TypeError, AttributeError) as error:
            status = error.status if isinstance(error, BadRequest) else 400
            return await http.reply(status, wire.error_body("chat", status, str(error)))
        if self._key and self._key not in wire.keys_in(http.target, http.headers):
            reply = Reply(status=401, text="The key is wrong.")
        seen = SeenRequest(ask.dialect, http.target, http.headers, ask.body, ask.model, reply)
        self._seen.append(seen)
        if self._on_request:
            self._on_request(seen)
        await asyncio.sleep(reply.delay)
        return await _send(http, ask, reply, call)

    def _choose(self, ask: ModelRequest) -> tuple[Reply, ReplyToolCall | None]:
        default = Reply(text=self._script.default)
        place = find_place(self._script.rules, outline(ask))
        if place is None:
            return default, None
        rule, turns = place
        # A side call, such as one for a title, repeats the prompt but offers no tools.
        if not ask.tools and any(reply.acts for reply in rule.replies):
            return default, None
        for reply in rule.replies:
            if reply.times is None:
                turns -= 1
                if turns < 0:
                    return self._acted(ask, reply)
            elif turns == 0 and self._given[id(reply)] < reply.times:
                self._given[id(reply)] += 1
                return self._acted(ask, reply)
        return default, None

    def _acted(self, ask: ModelRequest, reply: Reply) -> tuple[Reply, ReplyToolCall | None]:
        if reply.shell is None:
            return reply, tool_call(ask, reply.tool, reply.arguments) if reply.tool else None
        call = shell_call(ask, reply.shell)
        return (reply, call) if call else (Reply(text="I was offered no shell tool."), None)


async def _send(http: HttpExchange, ask: ModelRequest, reply: Reply, call: ReplyToolCall | None) -> None:
    if reply.status:
        error = wire.error_body(ask.dialect, reply.status, reply.text or "A scripted error.", reply.code)
        wait = {} if reply.retry_after is None else {"retry-after": str(reply.retry_after)}
        return await http.reply(reply.status, error, wait)
    turn = ModelTurn(
        ask.model, reply.text, (call,) if call else (), "refusal" if reply.refuse else "end", USAGE
    )
    whole = compose(ask.dialect, turn)
    if not reply.cut:
        return await Responder(http, ask).whole(whole)
    events = list(events_of(ask.dialect, whole)) if ask.stream else []
    return await Responder(http, ask).events(events[: len(events) // 2])
