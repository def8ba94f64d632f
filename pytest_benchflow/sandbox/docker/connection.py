"""A byte stream to an engine, which can close its sending half alone."""

import asyncio
import socket
import ssl
from contextlib import suppress

CHUNK = 2**18
#: TCP keep-alive times in seconds. macOS calls the idle time TCP_KEEPALIVE.
_KEEPALIVE_OPTIONS = {"TCP_KEEPIDLE": 30, "TCP_KEEPALIVE": 30, "TCP_KEEPINTVL": 10}


class Connection:
    """An unencrypted connection to an engine."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    async def receive(self) -> bytes:
        """The next bytes, or none at the end of the stream."""
        return await self._reader.read(CHUNK)

    async def send(self, data: bytes) -> None:
        self._writer.write(data)
        await self._writer.drain()

    def close_write(self) -> None:
        """Close the sending half, and go on receiving."""
        self._writer.write_eof()

    def close(self) -> None:
        """Close both halves at once, dropping whatever is unsent."""
        # The loop that opened the stream may have been closed since.
        with suppress(RuntimeError):
            self._writer.transport.abort()


class TlsConnection(Connection):
    """A connection to an engine over TLS.

    asyncio's own TLS transport cannot half-close, which is how a command learns that its stdin ended.
    """

    async def handshake(self, context: ssl.SSLContext, host: str) -> None:
        """Set up TLS. Call it before anything else."""
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._decrypted = b""
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=host)
        while True:
            try:
                self._tls.do_handshake()
                return await super().send(self._outgoing.read())
            except ssl.SSLWantReadError:
                await super().send(self._outgoing.read())
                await self._receive_encrypted()

    async def receive(self) -> bytes:
        while self._decrypt() and not self._decrypted:
            await self._receive_encrypted()
        data, self._decrypted = self._decrypted, b""
        return data

    def close_write(self) -> None:
        # OpenSSL refuses to send its closing alert while it holds unread data.
        self._decrypt()
        with suppress(ssl.SSLWantReadError):
            self._tls.unwrap()
        self._writer.write(self._outgoing.read())

    def _decrypt(self) -> bool:
        """Decrypt all that has arrived, and return whether more can come."""
        try:
            while data := self._tls.read(CHUNK):
                self._decrypted += data
        except ssl.SSLWantReadError:
            return True
        except (ssl.SSLEOFError, ssl.SSLZeroReturnError):
            pass
        return False

    async def send(self, data: bytes) -> None:
        self._tls.write(data)
        await super().send(self._outgoing.read())

    async def _receive_encrypted(self) -> None:
        if data := await super().receive():
            self._incoming.write(data)
        else:
            self._incoming.write_eof()


async def dial_unix(path: str) -> Connection:
    """Connect to a Unix socket, waiting while its listener is too busy to accept."""
    sock = socket.socket(socket.AF_UNIX)
    sock.setblocking(False)
    try:
        while True:
            try:
                sock.connect(path)
                return Connection(*await asyncio.open_unix_connection(sock=sock, limit=CHUNK))
            except BlockingIOError:
                # The listener's backlog is full. asyncio would take that for a connection in progress.
                await asyncio.sleep(0.02)
    except BaseException:
        sock.close()
        raise


async def dial_tcp(host: str, port: int, context: ssl.SSLContext | None) -> Connection:
    """Connect to a TCP port with keep-alive on, and over TLS if there is a `context`."""
    reader, writer = await asyncio.open_connection(host, port, limit=CHUNK)
    sock = writer.get_extra_info("socket")
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE_OPTIONS.items():
        if hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    if context is None:
        return Connection(reader, writer)
    connection = TlsConnection(reader, writer)
    try:
        await connection.handshake(context, host)
    except BaseException:
        connection.close()
        raise
    return connection
