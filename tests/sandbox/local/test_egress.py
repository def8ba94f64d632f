"""The proxy that is a local sandbox's way to the network. Every server here is the test's own."""

import asyncio
from ipaddress import ip_address

import pytest

from pytest_benchflow.core.backend import Network
from pytest_benchflow.sandbox.local.egress import is_host_only, permits
from tests.support.local import build, opened, sh


@pytest.fixture
async def server(monkeypatch):
    """A server that records the head of any request and accepts it, and so can act as a company's proxy."""

    async def answer(reader, writer):
        server.heads.append((await reader.readuntil(b"\r\n\r\n")).decode())
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        writer.close()

    for name in ("http_proxy", "https_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        server.heads, server.port = [], server.sockets[0].getsockname()[1]
        yield server


async def status(sandbox, request):
    """Send a request line to the sandbox's proxy from inside, and return the reply's status."""
    script = "exec 3<>/dev/tcp/127.0.0.1/${http_proxy##*:}; "
    script += 'printf "%s HTTP/1.1\\r\\n\\r\\n" "$REQUEST" >&3; cat <&3'
    return int((await sh(sandbox, script, env={"REQUEST": request})).split()[1])


async def test_the_hosts_loopback_is_out_of_reach(tmp_path, server):
    async with opened(await build(tmp_path)) as sandbox:
        assert (await sandbox.exec(f"echo > /dev/tcp/127.0.0.1/{server.port}")).exit_code == 1
        for host in ("127.0.0.1", "localhost", "127.1", "[::ffff:127.0.0.1]"):
            assert await status(sandbox, f"GET http://{host}:{server.port}/") == 403
            assert await status(sandbox, f"CONNECT {host}:{server.port}") == 403
    assert server.heads == []


async def test_the_hosts_network_is_an_option_that_opens_no_offline_task(tmp_path, server):
    image = await build(tmp_path)
    ask = rf"printf 'GET /\r\n\r\n' > /dev/tcp/127.0.0.1/{server.port}"
    for mode, code in (("public", 0), ("no-network", 1)):
        async with opened(image, {"network": "host"}, network=Network(mode)) as sandbox:
            assert (await sandbox.exec(ask)).exit_code == code


async def test_policies_switch_and_the_hosts_proxy_is_used(tmp_path, server, monkeypatch):
    for name in ("http_proxy", "https_proxy"):
        monkeypatch.setenv(name, f"http://user:canary@127.0.0.1:{server.port}")
    allowlist = Network("allowlist", ("good.test",))
    async with opened(await build(tmp_path), network=allowlist) as sandbox:
        assert "canary" not in await sh(sandbox, "env")
        assert await status(sandbox, "GET http://good.test/a?b") == 200
        assert await status(sandbox, "CONNECT good.test:443") == 200
        assert await status(sandbox, "GET http://bad.test/") == 403
        await sandbox.set_network(Network("no-network"))
        assert await status(sandbox, "GET http://good.test/") == 403
        await sandbox.set_network(Network("public"))
        assert await status(sandbox, "GET http://bad.test/") == 200
    assert [head.split()[1] for head in server.heads] == [
        "http://good.test/a?b",
        "good.test:443",
        "http://bad.test/",
    ]
    assert all("Proxy-Authorization: Basic dXNlcjpjYW5hcnk=" in head for head in server.heads)


@pytest.mark.parametrize(
    ("mode", "name", "address", "expected"),
    [
        ("allowlist", "a.good.test", None, True),
        ("allowlist", "evilgood.test", None, False),
        ("allowlist", "192.0.2.7", "192.0.2.7", True),
        ("allowlist", "198.51.100.1", "198.51.100.1", False),
        ("denylist", "A.GOOD.test.", None, False),
        ("denylist", "other.test", "192.0.2.7", False),
        ("denylist", "other.test", "198.51.100.1", True),
    ],
)
def test_lists(mode, name, address, expected):
    network = Network(mode, ("*.good.test", "192.0.2.0/24"))
    assert permits(network, name, ip_address(address) if address else None) is expected


def test_which_addresses_are_the_hosts_own():
    assert all(
        is_host_only(ip_address(text)) for text in ("127.0.0.2", "0.0.0.0", "169.254.0.7", "::1", "fe80::7")
    )
    assert not is_host_only(ip_address("192.0.2.7"))
