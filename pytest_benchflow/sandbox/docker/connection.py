"""A byte stream to an engine, which can close its sending half alone."""

import asyncio
import socket
import ssl
from contextlib import suppress

CHUNK = 2**18


class Connection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    async def receive(self) -> bytes:
        return await self._reader.read(CHUNK)

    async def send(self, data: bytes) -> None:
        self._writer.write(data)
        await self._writer.drain()

    def end(self) -> None:
        self._writer.write_eof()

    def close(self) -> None:
        # The loop that opened the stream may have been closed since.
        with suppress(RuntimeError):
            self._writer.transport.abort()


class TlsConnection(Connection):
    """asyncio's own TLS transport cannot half-close, which is how a command learns that its stdin ended."""

    async def shake_hands(self, context: ssl.SSLContext, host: str) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._held = b""
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=host)
        while True:
            try:
                self._tls.do_handshake()
                return await super().send(self._outgoing.read())
            except ssl.SSLWantReadError:
                await super().send(self._outgoing.read())
                await self._fill()

    async def receive(self) -> bytes:
        while self._decrypt() and not self._held:
            await self._fill()
        data, self._held = self._held, b""
        return data

    def end(self) -> None:
        # OpenSSL refuses to say goodbye while it holds unread data.
        self._decrypt()
        with suppress(ssl.SSLWantReadError):
            self._tls.unwrap()
        self._writer.write(self._outgoing.read())

    def _decrypt(self) -> bool:
        """Whether more can come."""
        try:
            while data := self._tls.read(CHUNK):
                self._held += data
        except ssl.SSLWantReadError:
            return True
        except (ssl.SSLEOFError, ssl.SSLZeroReturnError):
            pass
        return False

    async def send(self, data: bytes) -> None:
        self._tls.write(data)
        await super().send(self._outgoing.read())

    async def _fill(self) -> None:
        if data := await super().receive():
            self._incoming.write(data)
        else:
            self._incoming.write_eof()


async def dial_unix(path: str) -> Connection:
    plug = socket.socket(socket.AF_UNIX)
    plug.setblocking(False)
    try:
        while True:
            try:
                plug.connect(path)
                return Connection(*await asyncio.open_unix_connection(sock=plug, limit=CHUNK))
            except BlockingIOError:
                # The listener's backlog is full. asyncio would take that for a connection in progress.
                await asyncio.sleep(0.02)
    except BaseException:
        plug.close()
        raise


async def dial_tcp(host: str, port: int, context: ssl.SSLContext | None) -> Connection:
    reader, writer = await asyncio.open_connection(host, port, limit=CHUNK)
    plug = writer.get_extra_info("socket")
    plug.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in {"TCP_KEEPIDLE": 30, "TCP_KEEPALIVE": 30, "TCP_KEEPINTVL": 10}.items():
        if hasattr(socket, name):
            plug.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    if context is None:
        return Connection(reader, writer)
    wire = TlsConnection(reader, writer)
    try:
        await wire.shake_hands(context, host)
    except BaseException:
        wire.close()
        raise
    return wire
