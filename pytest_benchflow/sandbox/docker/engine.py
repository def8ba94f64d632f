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
#: How long the engine may still report a process as running after its stream has closed.
_EXIT_WAIT_SEC = 10
_FRAME_HEADER_BYTES = 8
#: The exit code of a process that got SIGKILL.
KILLED_EXIT_CODE = 137
STDERR = 2


class EngineError(SandboxError):
    """The engine answered a request with an error. `status` is the HTTP status."""

    def __init__(self, message: str, status: int = 500) -> None:
        super().__init__(message)
        self.status = status


async def uncancellable(work: Coroutine[Any, Any, T], grace_sec: float = 30) -> T:
    """Await `work`, and if cancelled, give it `grace_sec` to end before passing the cancellation on.

    That way, what it makes or removes is accounted for.
    """
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        with suppress(Exception):
            await asyncio.wait_for(task, grace_sec)
        raise


class Engine:
    """A client of one Docker or Podman engine.

    It opens a connection for each request, so that any event loop can use it.
    """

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
                self.info = await self._read_info()
        self._connecting.clear()

    async def _read_info(self) -> Json:
        """Note the API's version and whether this is Podman, and return the engine's `/info`."""
        connection, http, reply = await self._send_request("GET", "/_ping")
        await self._read_body(connection, http, reply)
        headers = dict(reply.headers)
        self.version = tuple(map(int, headers.get(b"api-version", b"1.41").split(b".")))
        self.is_podman = b"libpod-api-version" in headers
        info: Json = await self.call("GET", "/info")
        if info.get("Rootless") and info.get("CgroupVersion") == "1":
            # Podman claims to enforce these limits here, and then ignores them.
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
        """Send a request, and return the reply as JSON, or as bytes where it is something else.

        A `body` of chunks is sent as a tar archive. `query` values that are false are left out. An error
        status raises `EngineError`, but one in `ignore` gives None.
        """
        connection, http, reply = await self._send_request(method, path, body, query)
        try:
            data = await self._read_body(connection, http, reply)
        except EngineError as error:
            if error.status in ignore:
                return None
            raise
        is_json = dict(reply.headers).get(b"content-type", b"").startswith(b"application/json")
        return json.loads(data) if is_json and data.strip() else data

    async def attach(self, container: str) -> "AttachedProcess":
        """Connect to the streams of a container's first process."""
        streams = dict.fromkeys(("stream", "stdin", "stdout", "stderr"), 1)
        connection, early_output = await self._upgrade(f"/containers/{container}/attach", None, streams)
        return AttachedProcess(self, connection, early_output, container)

    async def execute(self, container: str, argv: Sequence[str]) -> "AttachedProcess":
        """Start `argv` as root in a running container, and connect to its streams."""
        streams = dict.fromkeys(("AttachStdin", "AttachStdout", "AttachStderr"), True)
        created = await self.call(
            "POST", f"/containers/{container}/exec", {"Cmd": argv, "User": "0:0", **streams}
        )
        connection, early_output = await self._upgrade(
            f"/exec/{created['Id']}/start", {"Detach": False, "Tty": False}, {}
        )
        return AttachedProcess(self, connection, early_output, container, created["Id"])

    @contextmanager
    def connection_errors(self) -> Iterator[None]:
        """Turn a failure of the connection in the block into a `SandboxError`."""
        try:
            yield
        except (OSError, h11.ProtocolError) as error:
            reason = str(error) or "no answer in time"
            raise SandboxError(
                f"The connection to the engine at {self.endpoint.url} failed ({reason}). "
                "Check that the engine is up, and run again."
            ) from error

    async def _upgrade(self, path: str, body: Json | None, query: Json) -> tuple[Connection, bytes]:
        """Send a request that turns its connection into a raw stream.

        Returns the connection, and the output that arrived together with the reply.
        """
        upgrade = [("Connection", "Upgrade"), ("Upgrade", "tcp")]
        connection, http, reply = await self._send_request("POST", path, body, query, upgrade)
        if reply.status_code >= 300:
            await self._read_body(connection, http, reply)
        return connection, http.trailing_data[0]

    async def _send_request(
        self,
        method: str,
        path: str,
        body: Json | AsyncIterator[bytes] | None = None,
        query: Mapping[str, Any] | None = None,
        headers: Sequence[tuple[str, str]] = (),
    ) -> tuple[Connection, h11.Connection, h11.Response | h11.InformationalResponse]:
        """Send a request on a new connection. Returns that, its HTTP state and the head of the reply."""
        prefix = "/v{}.{}".format(*self.version) if self.version else ""
        target = prefix + quote(path, safe="/:@") + "?" + _query_string(query or {})
        data = json.dumps(body).encode() if isinstance(body, dict) else b""
        content_headers = [("Content-Type", "application/json"), ("Content-Length", str(len(data)))]
        if isinstance(body, AsyncIterator):
            content_headers = [("Content-Type", "application/x-tar"), ("Transfer-Encoding", "chunked")]
        request = h11.Request(
            method=method, target=target, headers=[("Host", "docker"), *content_headers, *headers]
        )
        http = h11.Connection(h11.CLIENT)
        with self.connection_errors():
            async with asyncio.timeout(SILENCE_SEC):
                connection = await self.endpoint.dial()
            try:
                await connection.send(http.send(request) + http.send(h11.Data(data)))
                if isinstance(body, AsyncIterator):
                    async for chunk in body:
                        await connection.send(http.send(h11.Data(chunk)))
                    await connection.send(http.send(h11.EndOfMessage()))
                else:
                    http.send(h11.EndOfMessage())
                return connection, http, await _next_event(connection, http)
            except BaseException:
                connection.close()
                raise

    async def _read_body(
        self, connection: Connection, http: h11.Connection, reply: h11.Response | h11.InformationalResponse
    ) -> bytes:
        """Read the rest of a reply and close its connection. An error status raises `EngineError`."""
        data = bytearray()
        try:
            with self.connection_errors():
                while isinstance(event := await _next_event(connection, http), h11.Data):
                    data += event.data
        finally:
            connection.close()
        if reply.status_code >= 400:
            message = data.decode(errors="replace").strip()
            with suppress(ValueError, KeyError, TypeError):
                message = json.loads(message)["message"]
            raise EngineError(f"The engine refused: {message}", reply.status_code)
        return bytes(data)


async def _next_event(connection: Connection, http: h11.Connection) -> Any:
    while (event := http.next_event()) is h11.NEED_DATA:
        async with asyncio.timeout(SILENCE_SEC):
            data = await connection.receive()
        if not data and http.their_state is h11.SEND_RESPONSE:
            raise ConnectionResetError("closed without an answer")
        http.receive_data(data)
    return event


def take_frame(buffer: bytearray) -> tuple[int, bytes] | None:
    """Remove the first whole frame of output from `buffer`, and return its stream's number and its data.

    A frame is the stream's number in one byte, three unused bytes, a length in four, and the data.
    """
    end = _FRAME_HEADER_BYTES + int.from_bytes(buffer[4:_FRAME_HEADER_BYTES])
    if len(buffer) < end:
        return None
    frame = buffer[0], bytes(buffer[_FRAME_HEADER_BYTES:end])
    del buffer[:end]
    return frame


class AttachedProcess:
    """The `Process` of a container's first program, or of an exec in it."""

    def __init__(
        self, engine: Engine, connection: Connection, early_output: bytes, container: str, exec_id: str = ""
    ) -> None:
        self._engine = engine
        self._connection = connection
        self._buffer = bytearray(early_output)
        self._container = container
        self._exec_id = exec_id
        self.closed = False

    async def write(self, data: bytes) -> None:
        with self._engine.connection_errors():
            await self._connection.send(data)

    async def close_stdin(self) -> None:
        # This fails if the command has already ended, which does no harm.
        with suppress(OSError):
            self._connection.close_write()

    async def read(self) -> tuple[int, bytes] | None:
        while True:
            if frame := take_frame(self._buffer):
                stream, output = frame
                if output:
                    return min(stream, STDERR), output
                continue
            with self._engine.connection_errors():
                try:
                    data = b"" if self.closed else await self._connection.receive()
                except (BrokenPipeError, ConnectionResetError):
                    # A command that ends with input unread causes this too. `wait` detects a lost engine.
                    data = b""
            if not data:
                self.close()
                return None
            self._buffer += data

    async def wait(self) -> int:
        """The exit code. Raises if the stream was cut or the container is gone: no code can be trusted."""
        pause = 0.005
        waited_since_close = 0.0
        while waited_since_close < _EXIT_WAIT_SEC:
            state = await self._state()
            if not state["Running"] and state["ExitCode"] is not None:
                return int(state["ExitCode"])
            await asyncio.sleep(pause)
            if self.closed:
                waited_since_close += pause
            pause = min(pause * 2, 0.5)
        raise SandboxError("The stream of a running command was cut. Check the engine, and run again.")

    async def _state(self) -> Json:
        """The engine's record of the process. Raises if its container was taken away from under it."""
        state = None
        if self._exec_id:
            state = await self._engine.call("GET", f"/exec/{self._exec_id}/json", ignore=[404])
            if state and state["ExitCode"] != KILLED_EXIT_CODE:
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
        self._connection.close()


def _query_string(query: Mapping[str, Any]) -> str:
    """Encode the query of a request. A dict is sent as JSON, and any other false value is left out."""
    parameters = {}
    for name, value in query.items():
        if isinstance(value, dict):
            parameters[name] = json.dumps(value)
        elif value:
            parameters[name] = value
    return urlencode(parameters)
