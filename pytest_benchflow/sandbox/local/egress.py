"""The HTTP proxy that is a local sandbox's only way to the network.

It listens on the sandbox's loopback, and is served from the host's event loop. Since the sandbox has a
network namespace of its own, its ports clash with no other's, and the host's services are out of its reach.
"""

import asyncio
import base64
import socket
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from urllib.parse import SplitResult, unquote, urlsplit

from pytest_benchflow.core.backend import Network
from pytest_benchflow.core.hostenv import host_env
from pytest_benchflow.sandbox.local.system import HOSTNAME
from pytest_benchflow.sandbox.relay import listen, splice
from pytest_benchflow.sandbox.shim.channel import Channel, Stream

MAX_HEAD_BYTES = 64 << 10
CONNECT_SEC = 60

_SocketStreams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
_HOP_HEADERS = (b"connection:", b"proxy-connection:", b"proxy-authorization:", b"keep-alive:")


class _ProxyRefusal(Exception):
    """A request that the proxy answers with 403. The message says why."""


def is_host_only(address: IPv4Address | IPv6Address) -> bool:
    """Whether an address is this machine's own, or one that only it should ask, like a metadata service."""
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_link_local or address.is_unspecified or address.is_multicast


def permits(network: Network, name: str, address: IPv4Address | IPv6Address | None) -> bool:
    """Whether a network policy lets through a host name, and its address where that is known."""
    if network.mode in ("public", "no-network"):
        return network.mode == "public"
    from pytest_benchflow.sandbox.docker.policy import NetworkPolicy

    if address:
        for entry in network.hosts:
            with suppress(ValueError):  # The entry is a name, and no subnet.
                if address in ip_network(entry.strip("[]"), strict=False):
                    return network.mode == "allowlist"
    return NetworkPolicy(network, {}, ()).permits(name.lower().removesuffix("."))


class EgressProxy:
    """The HTTP proxy of one sandbox, which applies its network policy to each connection."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._open_connections: set[asyncio.Task[object]] = set()

    async def start(self, channel: Channel) -> dict[str, str]:
        """Open the proxy's port in the sandbox, and return the variables that lead programs to it."""
        url = f"http://127.0.0.1:{await listen(channel, self._serve)}"
        env = {
            "http_proxy": url,
            "https_proxy": url,
            "no_proxy": f"localhost,127.0.0.1,::1,0.0.0.0,{HOSTNAME}",
        }
        return env | {name.upper(): value for name, value in env.items()} | {"NODE_USE_ENV_PROXY": "1"}

    def switch(self, network: Network) -> None:
        """Change the policy, and cut every connection that the old one let through."""
        if network != self._network:
            self._network = network
            for task in self._open_connections:
                task.cancel()

    async def _serve(self, connection: Stream) -> None:
        task = asyncio.current_task()
        assert task
        self._open_connections.add(task)
        task.add_done_callback(self._open_connections.discard)
        data = b""
        while b"\r\n\r\n" not in data:
            chunk = await connection.read()
            if not chunk or len(data) > MAX_HEAD_BYTES:
                return
            data += chunk[1]
        head, _, rest = data.partition(b"\r\n\r\n")
        try:
            reader, writer = await asyncio.wait_for(self._forward(connection, head), CONNECT_SEC)
        except (_ProxyRefusal, OSError, ValueError) as error:
            status = "403 Forbidden" if isinstance(error, _ProxyRefusal) else "502 Bad Gateway"
            reply = f"HTTP/1.1 {status}\r\nConnection: close\r\n\r\nThe local sandbox's proxy: {error}\n"
            await connection.write(reply.encode())
        else:
            writer.write(rest)
            await splice(connection, reader, writer)

    async def _forward(self, connection: Stream, head: bytes) -> _SocketStreams:
        """Check a request's head, connect to its host or the host's own proxy, and pass the head on."""
        request_line, *headers = head.split(b"\r\n")
        method, target, version = request_line.decode("ascii").split(" ")
        tunnel = method == "CONNECT"
        url = urlsplit(f"https://{target}" if tunnel else target)
        if not url.hostname or url.scheme != ("https" if tunnel else "http"):
            raise _ProxyRefusal("this is not a request for a proxy.")
        # Each connection carries one request, so that the next one's host is checked too.
        headers = [line for line in headers if not line.lower().startswith(_HOP_HEADERS)]
        if not tunnel:
            headers.append(b"Connection: close")
        if proxy := _host_proxy_for(url):
            self._check(url.hostname, _as_ip_address(url.hostname))
            reader, writer = await asyncio.open_connection(
                proxy.hostname, proxy.port or 80, ssl=proxy.scheme == "https"
            )
            if proxy.username:
                secret = f"{unquote(proxy.username)}:{unquote(proxy.password or '')}".encode()
                headers.append(b"Proxy-Authorization: Basic " + base64.b64encode(secret))
        else:
            reader, writer = await self._connect(url.hostname, url.port or (443 if tunnel else 80))
            if tunnel:
                await connection.write(b"HTTP/1.1 200 Connected\r\n\r\n")
                return reader, writer
            path = url.path or "/"
            if url.query:
                path += f"?{url.query}"
            request_line = f"{method} {path} {version}".encode()
        writer.write(b"\r\n".join([request_line, *headers, b"", b""]))
        return reader, writer

    def _check(self, name: str, address: IPv4Address | IPv6Address | None) -> None:
        """Raise `_ProxyRefusal` unless the sandbox may reach this name, at this address if there is one."""
        if name == "localhost" or (address and is_host_only(address)):
            raise _ProxyRefusal(f"{name} is the host's own, and out of a sandbox's reach.")
        if not permits(self._network, name, address):
            raise _ProxyRefusal(
                f"the task's network mode ({self._network.mode}) does not let {name} through."
            )

    async def _connect(self, name: str, port: int) -> _SocketStreams:
        """Connect to the very address that was checked. A name that is refused is not even looked up."""
        self._check(name, _as_ip_address(name))
        problem: Exception = OSError(f"{name} has no address.")
        for *_, peer in await asyncio.get_running_loop().getaddrinfo(name, port, type=socket.SOCK_STREAM):
            try:
                self._check(name, ip_address(peer[0]))
                return await asyncio.open_connection(str(peer[0]), port)
            except (_ProxyRefusal, OSError) as error:
                problem = error
        raise problem


def _as_ip_address(name: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(name)
    except ValueError:
        return None


def _host_proxy_for(url: SplitResult) -> SplitResult | None:
    """Return the proxy that the host itself would use, if any. Its password never enters the sandbox."""
    env = host_env()
    proxy = env.get(f"{url.scheme}_proxy") or env.get(f"{url.scheme.upper()}_PROXY", "")
    exempt = env.get("no_proxy") or env.get("NO_PROXY", "")
    domains = [domain.strip().lstrip(".") for domain in exempt.lower().split(",")]
    if not proxy or any(domain == "*" or f".{url.hostname}".endswith(f".{domain}") for domain in domains):
        return None
    return urlsplit(proxy if "://" in proxy else f"http://{proxy}")
