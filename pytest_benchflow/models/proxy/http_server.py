"""A small HTTP/1.1 server that streams its replies and notices when a caller hangs up."""

import asyncio
import zlib
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

import h11

from pytest_benchflow.models.dialects.wire import encode

MAX_BODY_BYTES = 64 * 2**20
_READ_BYTES = 2**18
_EVENT_STREAM = {"content-type": "text/event-stream", "cache-control": "no-cache"}


class BadRequest(Exception):
    """A request that is refused, with the HTTP status to answer it with."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class HttpExchange:
    """One HTTP request, with the methods that read its body and answer it."""

    def __init__(self, head: h11.Request, connection: "_HttpConnection") -> None:
        self.method = head.method.decode()
        self.target = head.target.decode("latin-1")
        self.headers = {name.decode(): value.decode("latin-1") for name, value in head.headers}
        self._connection = connection

    @property
    def reply_started(self) -> bool:
        """Whether the status and headers have been sent, after which they cannot be changed."""
        return self._connection.http.our_state is not h11.SEND_RESPONSE

    async def read(self, limit: int = MAX_BODY_BYTES) -> bytes:
        """Read the body, decompressed. From then on, the handler is cancelled if the caller hangs up."""
        too_large = BadRequest(413, f"The request is over the limit of {limit // 2**20} MiB.")
        if int(self.headers.get("content-length", 0)) > limit:
            raise too_large
        if self._connection.http.they_are_waiting_for_100_continue:
            await self._connection.send(h11.InformationalResponse(status_code=100, headers=[]))
        body = bytearray()
        while isinstance(event := await self._connection.next_event(), h11.Data):
            body += event.data
            if len(body) > limit:
                raise too_large
        self._connection.watch_for_hang_up()
        data = _decompress(bytes(body), self.headers.get("content-encoding", "identity"), limit + 1)
        if len(data) > limit:
            raise too_large
        return data

    async def reply(self, status: int, body: Any, headers: Mapping[str, str] | None = None) -> None:
        """Send a whole reply: bytes as they are, and anything else as JSON. An empty header is left out."""
        data = body if isinstance(body, bytes) else encode(body)
        fields = {"content-type": "application/json", **(headers or {}), "content-length": str(len(data))}
        content = [] if self.method == "HEAD" else [h11.Data(data=data)]
        await self._connection.send(_head(status, fields), *content, h11.EndOfMessage())

    async def start_stream(self, headers: Mapping[str, str] | None = None) -> None:
        """Send the status and headers of a stream of server-sent events."""
        await self._connection.send(_head(200, {**_EVENT_STREAM, **(headers or {})}))

    def write_now(self, data: bytes, headers: Mapping[str, str]) -> None:
        """Send part of a stream without waiting for the caller to read it. The first starts the stream."""
        head = [] if self.reply_started else [_head(200, {**_EVENT_STREAM, **headers})]
        self._connection.send_now(*head, h11.Data(data=data))

    async def write(self, data: bytes) -> None:
        """Send part of a stream that has started."""
        if data:
            await self._connection.send(h11.Data(data=data))

    async def end_stream(self) -> None:
        """End a stream cleanly. Without this, the connection is cut when the handler returns."""
        await self._connection.send(h11.EndOfMessage())


class HttpServer:
    """An HTTP server that calls `handler` for each request.

    Connections past `max_connections` are closed at once.
    """

    def __init__(
        self, handler: Callable[[HttpExchange], Awaitable[None]], max_connections: int = 4096
    ) -> None:
        self._handler = handler
        self._max_connections = max_connections
        self._connections: set[asyncio.Task[None]] = set()
        self._server: asyncio.Server | None = None
        self.port = 0

    async def start(self, host: str = "127.0.0.1", port: int = 0) -> None:
        """Start listening, and set `self.port`. Port 0 picks a free one."""
        self._server = await asyncio.start_server(self._accept, host, port, backlog=1024, limit=_READ_BYTES)
        self.port = self._server.sockets[0].getsockname()[1]

    async def close(self) -> None:
        """Stop listening, and cancel the requests that are being served."""
        if self._server:
            self._server.close()
            self._server = None
        for task in self._connections:
            task.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if self._server is None or len(self._connections) >= self._max_connections:
            writer.close()
            return
        task = asyncio.create_task(self._serve(_HttpConnection(reader, writer)))
        self._connections.add(task)
        task.add_done_callback(self._connections.discard)
        task.add_done_callback(lambda _: writer.close())

    async def _serve(self, connection: "_HttpConnection") -> None:
        with suppress(h11.ProtocolError, ConnectionError):
            while isinstance(head := await connection.next_event(), h11.Request):
                try:
                    await self._handler(HttpExchange(head, connection))
                finally:
                    await connection.stop_watching()
                # Closing with an unread body would reset the connection, and lose the reply with it.
                while connection.http.their_state is h11.SEND_BODY:
                    await connection.next_event()
                connection.http.start_next_cycle()


class _HttpConnection:
    """One caller's socket, with the state of the HTTP protocol on it."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.http = h11.Connection(h11.SERVER)
        self._reader = reader
        self._writer = writer
        self._watcher: asyncio.Task[None] | None = None

    async def next_event(self) -> object:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            self.http.receive_data(await self._reader.read(_READ_BYTES))
        return event

    async def send(self, *events: h11.Event) -> None:
        self.send_now(*events)
        await self._writer.drain()

    def send_now(self, *events: h11.Event) -> None:
        if self._writer.is_closing():
            raise ConnectionResetError
        self._writer.write(b"".join(self.http.send(event) or b"" for event in events))

    def watch_for_hang_up(self) -> None:
        """Cancel the current task if the caller closes the connection."""
        handler = asyncio.current_task()

        async def cancel_on_hang_up() -> None:
            with suppress(ConnectionError):
                if data := await self._reader.read(_READ_BYTES):
                    self.http.receive_data(data)  # The start of its next request.
                    return
            if handler:
                handler.cancel()

        self._watcher = asyncio.create_task(cancel_on_hang_up())

    async def stop_watching(self) -> None:
        if watcher := self._watcher:
            self._watcher = None
            watcher.cancel()
            await asyncio.wait([watcher])


def _head(status: int, fields: Mapping[str, str]) -> h11.Response:
    headers = [(name.encode(), value.encode("latin-1", "replace")) for name, value in fields.items() if value]
    return h11.Response(status_code=status, headers=headers)


def _decompress(data: bytes, encoding: str, limit: int) -> bytes:
    if encoding == "identity":
        return data
    try:
        # Adding 32 makes zlib accept both its own header and gzip's.
        return zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(data, limit)
    except zlib.error:
        raise BadRequest(
            415, f"The body cannot be read as {encoding}. Send it plain, or with gzip."
        ) from None
