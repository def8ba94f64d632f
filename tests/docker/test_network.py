"""Network modes, tried only against servers in containers of these tests' own."""

import asyncio
import json
import ssl
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings, strategies as st

from pytest_benchflow.core.backend import Image, ImageSpec, Network, SandboxSpec
from pytest_benchflow.core.errors import SandboxError, UnsupportedError
from pytest_benchflow.sandbox.docker import packets
from pytest_benchflow.sandbox.docker.policy import MORE, NO, YES, NetworkPolicy
from tests.support.engines import output, provider_with, running, start_long_command, unique
from tests.support.images import docker

CLIENT = """
import json, socket, ssl, sys

def reach(kind, place, name=None):
    if kind == "raw":
        return socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
    if kind == "dns":
        asker = socket.socket(type=socket.SOCK_DGRAM)
        asker.settimeout(30)
        asker.connect((place, 53))  # Only then is it told of a refusal.
        asker.send(b"id\\1\\0\\0\\1" + bytes(6) + b"\\6secret\\4test\\0\\0\\1\\0\\1")
        return asker.recv(512)[7]
    link = socket.create_connection((place, {"http": 80, "big": 80, "tls": 443, "tcp": 22}[kind]), 30)
    if kind == "tcp":
        return link.recv(5) == b"hello" and link.send(b"ping") and link.recv(4) == b"ping"
    if kind == "tls":
        link = ssl._create_unverified_context().wrap_socket(link, server_hostname=name or place)
    link.sendall(f"GET /{kind} HTTP/1.0\\r\\nHost: {name or place}\\r\\n\\r\\n".encode())
    return link.makefile("rb").read().endswith(b"x" * 2**24 if kind == "big" else b"hello")

def works(attempt):
    try:
        return bool(reach(*attempt.split()))
    except OSError:
        return False

print(json.dumps({attempt: works(attempt) for attempt in sys.argv[1:]}))
"""


@pytest.fixture(scope="module")
def internet(python_image, certificates):
    """Two containers that run internet.py, and a backend whose sandboxes use the near one as resolver."""
    script = Path(__file__).with_name("internet.py").read_text()
    names = [unique(), unique()]
    addresses = []
    try:
        for name in names:
            docker("create", "--name", name, python_image, "python3", "-c", script, *addresses)
            for file in ("cert.pem", "key.pem"):
                docker("cp", certificates / file, f"{name}:/")
            docker("start", name)
            addresses.append(docker("inspect", "-f", "{{.NetworkSettings.Networks.bridge.IPAddress}}", name))
        deadline = time.monotonic() + 120
        while not all("ready" in docker("logs", name) for name in names):
            assert time.monotonic() < deadline
            time.sleep(0.1)
        far, near = addresses
        yield SimpleNamespace(near=near, far=far, resolver=names[1], provider=provider_with(dns=near))
    finally:
        docker("rm", "--force", *names, check=False)


async def expect(sandbox, *, works=(), fails=()):
    """Make these attempts from the sandbox, each written `KIND PLACE [NAME]`, and check which succeed."""
    result = await sandbox.exec(["python3", "-c", CLIENT, *works, *fails], timeout_sec=300)
    expected = dict.fromkeys(works, True) | dict.fromkeys(fails, False)
    assert json.loads(result.stdout or "null") == expected, result


async def test_no_network_has_only_loopback(base_image):
    async with running(network=Network("no-network")) as sandbox:
        assert await output(sandbox, "tail -n +2 /proc/net/route") == ""


async def test_each_mode_in_turn(internet, python_image):
    near, far = internet.near, internet.far
    names = Network("allowlist", ("Good.test", "*.wild.test"))
    denied_names = Network("denylist", ("far.test", "*.bad.test"))
    addresses = Network("allowlist", (f"{far}/32", "fd00::/8"))
    denied_addresses = Network("denylist", (far,))
    later = (addresses, denied_names, denied_addresses, Network(), Network("no-network"))
    async with running(internet.provider, python_image, network=names, later_networks=later) as sandbox:
        await expect(sandbox, fails=[f"http {near}", f"tcp {near}"])
        await expect(
            sandbox,
            works=["http good.test", "tls good.test", "tcp good.test", "big good.test", "tls a.b.wild.test"],
            fails=[
                *("http secret.test", "http wild.test", "http sub.good.test", "http notgood.test"),
                *(f"http {far}", f"tcp {far}", f"http {far} good.test", f"dns {near}", "raw -"),
                *("http good.test secret.test", "tls good.test secret.test", f"tls {near}"),
            ],
        )
        assert "secret" not in docker("logs", internet.resolver)

        await sandbox.set_network(addresses)
        await expect(sandbox, works=[f"tcp {far}"], fails=["http good.test", f"tcp {near}"])

        await sandbox.set_network(denied_names)
        await expect(
            sandbox,
            works=["http good.test", "tls other.test", "tcp other.test"],
            fails=[
                "http far.test",
                "tls www.far.test",
                "http x.bad.test",
                f"tcp {far}",
                "tls ok.test x.bad.test",
            ],
        )

        await sandbox.set_network(denied_addresses)
        await expect(sandbox, works=["http good.test", f"tcp {near}"], fails=["http far.test", f"tcp {far}"])

        await sandbox.set_network(Network())
        await expect(sandbox, works=["tls far.test", f"tcp {far}", f"dns {near}"])
        script = f"exec 3<>/dev/tcp/{far}/22; head -c5 <&3; read; echo -n ping >&3; timeout 20 head -c4 <&3"
        held = await sandbox.spawn(script)
        assert await held.read() == (1, b"hello")

        await sandbox.set_network(Network("no-network"))
        await expect(sandbox, fails=["http good.test", f"tcp {far}", f"dns {near}"])
        await held.close_stdin()
        assert await held.read() != (1, b"ping")


async def test_losing_the_gate_is_a_fault_and_not_a_failed_attempt(base_image):
    # With no `dns` option, the engine's resolvers are looked up. None is asked anything.
    async with running(network=Network("allowlist", ("good.test",))) as sandbox:
        waiting = await start_long_command(sandbox)
        (gate,) = [each.id for each in await provider_with().list(sandbox.spec.job_id) if "-gate-" in each.id]
        docker("kill", gate)
        with pytest.raises(SandboxError):
            await waiting


async def test_an_allowlist_binds_sidecars_too_and_leaves_them_in_reach(
    internet, python_image, tmp_path, has_compose
):
    # Bridges are cut off from each other, so the stand-in joins the project's own.
    server = "mkdir /w; cd /w; echo -n hello > http; exec python3 -m http.server 80"
    healthy = {"test": ["CMD", "bash", "-c", ": </dev/tcp/127.0.0.1/80"], "interval": "0.3s", "retries": 400}
    side = {"image": python_image, "command": ["sh", "-c", server], "healthcheck": healthy}
    file = tmp_path / "docker-compose.yaml"
    file.write_text(json.dumps({"services": {"side": side}}))
    image = ImageSpec("t", prebuilt=python_image, compose=file)
    closed = Network("allowlist", ("good.test",))
    async with running(internet.provider, image, network=closed, later_networks=(Network(),)) as sandbox:
        (network,) = [e.id for e in await internet.provider.list(sandbox.spec.job_id) if e.kind == "network"]
        docker("network", "connect", network, internet.resolver)
        try:
            joined = json.loads(docker("inspect", internet.resolver))[0]["NetworkSettings"]["Networks"]
            outside = f"tcp {joined[network]['IPAddress']}"
            sidecar = await sandbox.service("side")
            await expect(sandbox, works=["http side"], fails=[outside, "http secret.test"])
            await expect(sidecar, fails=[outside])
            await sandbox.set_network(Network())
            await expect(sidecar, works=[outside, "http side"])
        finally:
            docker("network", "disconnect", network, internet.resolver)


@pytest.mark.parametrize("shared", ["host", "container:other"])
async def test_no_firewall_is_set_in_a_network_that_is_not_the_sandboxs_own(socket_path, shared):
    """Against an engine that can start nothing, so that a failure here cannot close this machine."""

    async def serve(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b'HTTP/1.0 200 OK\r\nContent-Type: application/json\r\n\r\n{"OSType": "linux"}')
        writer.close()

    spec = SandboxSpec("t", Image("none", "x86_64"), unique(), network=Network("allowlist", ("good.test",)))
    async with await asyncio.start_unix_server(serve, socket_path):
        with pytest.raises(UnsupportedError, match="cannot be limited on the shared network"):
            await provider_with(host=f"unix://{socket_path}", network=shared).create(spec, print)


def client_hello(name):
    outgoing = ssl.MemoryBIO()
    client = ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=name)
    with suppress(ssl.SSLWantReadError):
        client.do_handshake()
    return outgoing.read()


@pytest.mark.parametrize(
    ("opening", "verdict"),
    [
        (client_hello("good.test"), YES),
        (client_hello("bad.test"), NO),
        (b"GET / HTTP/1.1\r\nhOsT:  Good.test.:80 \r\n\r\n", YES),
        (b"GET / HTTP/1.1\r\nHost: good.test\r\nHost: bad.test\r\n\r\n", NO),
        (b"GET http://bad.test/ HTTP/1.1\r\nHost: good.test\r\n\r\n", NO),
        (b"CONNECT bad.test:443 HTTP/1.1\r\nHost: good.test\r\n\r\n", NO),
        (b"GET /key\r\n", YES),
    ],
    ids=range(7),
)
def test_an_opening_is_judged_only_when_whole(opening, verdict):
    policy = NetworkPolicy(Network("allowlist", ("good.test",)), {}, [])
    assert {policy.connect(opening[:size]).verdict for size in range(1, len(opening), 7)} == {MORE}
    assert policy.connect(opening).verdict == verdict


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.sampled_from([b"", b"id\1\0\0\1\0\1\0\0\0\0", b"\x16\x03\x01\0\5", b"GET / HTTP/1.1\n"]),
    st.binary(max_size=60),
)
def test_any_traffic_is_read_or_refused(start, rest):
    with suppress(ValueError):
        assert (start + rest).startswith(packets.read_dns_message(start + rest).header_and_question)
    with suppress(ValueError, packets.IncompleteData):
        assert all(name == name.lower() for name in packets.names_in_opening(start + rest))
