"""Ports on a sandbox's loopback whose connections are carried to the host over the shim's channel."""

import asyncio
import errno
from collections.abc import Awaitable, Callable
from contextlib import suppress

from pytest_benchflow.core.backend import Process
from pytest_benchflow.core.errors import SandboxError
from pytest_benchflow.sandbox.shim.channel import CHUNK, Channel, Stream

_OUT_OF_SOCKETS = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.EADDRNOTAVAIL)


async def listen(channel: Channel, serve: Callable[[Stream], Awaitable[None]]) -> int:
    """Open a new port on the sandbox's loopback, and return it. `serve` is run for each connection."""

    async def serve_and_close(connection: Stream) -> None:
        try:
            with suppress(OSError, SandboxError):
                await serve(connection)
        finally:
            connection.drop()

    def accept(connection: Stream) -> None:
        channel.run(serve_and_close(connection))

    request = channel.open("listen")
    channel.listeners[request.id] = accept
    port, _, _ = await channel.answer(request)
    if port <= 0:
        raise SandboxError(
            f"The sandbox {channel.name} cannot listen on its loopback (Linux's error {-port})."
        )
    return port


async def splice(connection: Process, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Copy bytes both ways between a sandbox's connection and a host's socket, until both have closed."""

    async def from_sandbox() -> None:
        while chunk := await connection.read():
            writer.write(chunk[1])
            await writer.drain()
        writer.write_eof()

    async def to_sandbox() -> None:
        with suppress(OSError):
            while data := await reader.read(CHUNK):
                await connection.write(data)
        await connection.close_stdin()

    directions = [asyncio.create_task(from_sandbox()), asyncio.create_task(to_sandbox())]
    try:
        await asyncio.gather(*directions)
    finally:
        writer.close()
        for direction in directions:
            direction.cancel()


async def relay(channel: Channel, host_port: int, on_out_of_sockets: Callable[[OSError], None]) -> int:
    """Open a port in the sandbox that leads to 127.0.0.1:`host_port` on the host, and return it.

    `on_out_of_sockets` is called for each connection that was dropped because the host had no socket for it.
    """

    async def serve(connection: Stream) -> None:
        try:
            reader, writer = await asyncio.open_connection("127.0.0.1", host_port)
        except OSError as error:
            if error.errno in _OUT_OF_SOCKETS:
                on_out_of_sockets(error)
            raise
        await splice(connection, reader, writer)

    return await listen(channel, serve)
