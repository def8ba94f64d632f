"""An asynchronous client of the engine's API.

The SDK blocks a thread for each stream, and loses output that arrives together with an upgrade's reply.
"""

import asyncio
import json
from collections.abc import AsyncIterator, Collection, Coroutine, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

import h11

from pytest_benchflow.core.errors import SandboxError
from pytest_benchflow.sandbox.docker.connection import Connection
from pytest_benchflow.sandbox.docker.endpoint import EngineEndpoint

T = TypeVar("T")
Json = dict[str, Any]
#: How long a busy engine may stay silent over one request.
SILENCE_SEC = 600


class EngineError(SandboxError):
    """The engine answered, and refused."""

    def __init__(self, message: str, status: int = 500) -> None:
        super().__init__(message)
        self.status = status


async def uncancellable(work: Coroutine[Any, Any, T], grace_sec: float = 30) -> T:
    """Let `work` end before a cancellation passes, so that what it makes or removes is accounted for."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        with suppress(Exception):
            await asyncio.wait_for(task, grace_sec)
        raise


class Engine:
    """One connection for each request, so that any event loop can use it."""

    def __init__(self, endpoint: EngineEndpoint) -> None:
        self.endpoint = endpoint
        self.version: tuple[int, ...] = ()
        self.info: Json = {}
        self.is_podman = False
        self._connecting: dict[asyncio.AbstractEventLoop, asyncio.Lock] = {}

    async def connect(self) -> None:
        """Learn the engine's version and abilities, once."""
        if self.info:
            return
        async with self._connecting.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
            if not self.info:
                self.info = await self._learn()
        self._connecting.clear()

    async def _learn(self) -> Json:
        wire, http, reply = await self._ask("GET", "/_ping")
        await self._body(wire, http, reply)
        headers = dict(reply.headers)
        self.version = tuple(map(int, headers.get(b"api-version", b"1.41").split(b".")))
        self.is_podman = b"libpod-api-version" in headers
        info: Json = await self.call("GET", "/info")
        if info.get("Rootless") and info.get("CgroupVersion") == "1":
            # Podman claims these, and then ignores them.
            info |= dict.fromkeys(("MemoryLimit", "CpuCfsQuota", "PidsLimit"), False)
        return info

    async def call(
        self,
        method: str,
        path: str,
        body: Json | AsyncIterator[bytes] | None = None,
        /,
        *,
        ignore: Collection[int] = (),
        **query: Any,
    ) -> Any:
        """The reply as JSON, or as bytes where it is something else. A status in `ignore` gives None."""
        wire, http, reply = await self._ask(method, path, body, query)
        try:
            data = await self._body(wire, http, reply)
        except EngineError as error:
            if error.status in ignore:
                return None
            raise
        is_json = dict(reply.headers).get(b"content-type", b"").startswith(b"application/json")
        return json.loads(data) if is_json and data.strip() else data

    async def attach(self, container: str) -> "AttachedProcess":
        streams = dict.fromkeys(("stream", "stdin", "stdout", "stderr"), 1)
        return AttachedProcess(
            self, *await self._upgrade(f"/containers/{container}/attach", None, streams), container
        )

    async def execute(self, container: str, argv: Sequence[str]) -> "AttachedProcess":
        streams = dict.fromkeys(("AttachStdin", "AttachStdout", "AttachStderr"), True)
        made = await self.call(
            "POST", f"/containers/{container}/exec", {"Cmd": argv, "User": "0:0", **streams}
        )
        upgraded = await self._upgrade(f"/exec/{made['Id']}/start", {"Detach": False, "Tty": False}, {})
        return AttachedProcess(self, *upgraded, container, made["Id"])

    @contextmanager
    def reaching(self) -> Iterator[None]:
        try:
            yield
        except (OSError, h11.ProtocolError) as error:
            reason = str(error) or "no answer in time"
            raise SandboxError(
                f"The connection to the engine at {self.endpoint.url} failed ({reason}). "
                "Check that the engine is up, and run again."
            ) from error

    async def _upgrade(self, path: str, body: Json | None, query: Json) -> tuple[Connection, bytes]:
        upgrade = [("Connection", "Upgrade"), ("Upgrade", "tcp")]
        wire, http, reply = await self._ask("POST", path, body, query, upgrade)
        if reply.status_code >= 300:
            await self._body(wire, http, reply)
        return wire, http.trailing_data[0]

    async def _ask(
        self,
        method: str,
        path: str,
        body: Json | AsyncIterator[bytes] | None = None,
        query: Mapping[str, Any] | None = None,
        headers: Sequence[tuple[str, str]] = (),
    ) -> tuple[Connection, h11.Connection, h11.Response | h11.InformationalResponse]:
        values = {
            key: json.dumps(each) if isinstance(each, dict) else each for key, each in (query or {}).items()
        }
        prefix = "/v{}.{}".format(*self.version) if self.version else ""
        target = f"{prefix}{quote(path, safe='/:@')}?{urlencode({k: v for k, v in values.items() if v})}"
        data = json.dumps(body).encode() if isinstance(body, dict) else b""
        kind = [("Content-Type", "application/json"), ("Content-Length", str(len(data)))]
        if isinstance(body, AsyncIterator):
            kind = [("Content-Type", "application/x-tar"), ("Transfer-Encoding", "chunked")]
        request = h11.Request(method=method, target=target, headers=[("Host", "docker"), *kind, *headers])
        http = h11.Connection(h11.CLIENT)
        with self.reaching():
            async with asyncio.timeout(SILENCE_SEC):
                wire = await self.endpoint.dial()
            try:
                await wire.send(http.send(request) + http.send(h11.Data(data)))
                if isinstance(body, AsyncIterator):
                    async for chunk in body:
                        await wire.send(http.send(h11.Data(chunk)))
                    await wire.send(http.send(h11.EndOfMessage()))
                else:
                    http.send(h11.EndOfMessage())
                return wire, http, await _next_event(wire, http)
            except BaseException:
                wire.close()
                raise

    async def _body(
        self, wire: Connection, http: h11.Connection, reply: h11.Response | h11.InformationalResponse
    ) -> bytes:
        data = bytearray()
        try:
            with self.reaching():
                while isinstance(event := await _next_event(wire, http), h11.Data):
                    data += event.data
        finally:
            wire.close()
        if reply.status_code >= 400:
            message = data.decode(errors="replace").strip()
            with suppress(ValueError, KeyError, TypeError):
                message = json.loads(message)["message"]
            raise EngineError(f"The engine refused: {message}", reply.status_code)
        return bytes(data)


async def _next_event(wire: Connection, http: h11.Connection) -> Any:
    while (event := http.next_event()) is h11.NEED_DATA:
        async with asyncio.timeout(SILENCE_SEC):
            data = await wire.receive()
        if not data and http.their_state is h11.SEND_RESPONSE:
            raise ConnectionResetError("closed without an answer")
        http.receive_data(data)
    return event


def take_frame(buffer: bytearray) -> tuple[int, bytes] | None:
    """Remove the first whole frame of output: its stream, three spare bytes, a length and the data."""
    end = 8 + int.from_bytes(buffer[4:8])
    if len(buffer) < end:
        return None
    frame = buffer[0], bytes(buffer[8:end])
    del buffer[:end]
    return frame


class AttachedProcess:
    """The `Process` of a container's first program, or of an exec in it."""

    def __init__(
        self, engine: Engine, wire: Connection, early: bytes, container: str, exec_id: str = ""
    ) -> None:
        self._engine = engine
        self._wire = wire
        self._buffer = bytearray(early)
        self._container = container
        self._exec_id = exec_id
        self.closed = False

    async def write(self, data: bytes) -> None:
        with self._engine.reaching():
            await self._wire.send(data)

    async def close_stdin(self) -> None:
        # A command that has already ended needs no telling.
        with suppress(OSError):
            self._wire.end()

    async def read(self) -> tuple[int, bytes] | None:
        while True:
            if frame := take_frame(self._buffer):
                if frame[1]:
                    return min(frame[0], 2), frame[1]
                continue
            with self._engine.reaching():
                try:
                    data = b"" if self.closed else await self._wire.receive()
                except (BrokenPipeError, ConnectionResetError):
                    # Also how a command ends that left input unread. `wait` tells that from a lost engine.
                    data = b""
            if not data:
                self.close()
                return None
            self._buffer += data

    async def wait(self) -> int:
        """The exit code. Where the stream was cut or the container went, there is none to trust."""
        pause, waited = 0.005, 0.0
        while waited < 10:
            state = await self._state()
            if not state["Running"] and state["ExitCode"] is not None:
                return int(state["ExitCode"])
            await asyncio.sleep(pause)
            waited += pause * self.closed
            pause = min(pause * 2, 0.5)
        raise SandboxError("The stream of a running command was cut. Check the engine, and run again.")

    async def _state(self) -> Json:
        state = None
        if self._exec_id:
            state = await self._engine.call("GET", f"/exec/{self._exec_id}/json", ignore=[404])
            if state and state["ExitCode"] != 137:
                return dict(state)
            # A dying container kills its commands a moment before the engine marks it as stopped.
            await asyncio.sleep(0.5)
        found = await self._engine.call("GET", f"/containers/{self._container}/json", ignore=[404])
        if found and not self._exec_id:
            return dict(found["State"])
        if found and state and found["State"]["Running"]:
            return dict(state)
        raise SandboxError("The sandbox's container was stopped or removed from outside. Run again.")

    def close(self) -> None:
        self.closed = True
        self._wire.close()
