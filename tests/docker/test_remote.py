"""`remote-docker`, through a real sshd and a TLS server of our own in front of the local engine."""

import asyncio
import getpass
import os
import shutil
import signal
import socket
import subprocess
from collections import Counter

import pytest

from pytest_benchflow.core.backend import ImageSpec
from pytest_benchflow.core.errors import ConfigError, SandboxError
from pytest_benchflow.sandbox.docker.endpoint import SocketServer
from tests.support.backends import skip_without
from tests.support.engines import Relay, is_gone, output, provider_with, running, unique, until, write_files
from tests.support.images import docker


@pytest.fixture
def ssh(ssh_server, engine_socket):
    """The options that reach the engine through an sshd on loopback."""
    return {"host": ssh_server[0] + engine_socket, "ssh-config": ssh_server[1]}


async def round_trip(sandbox):
    """More than any buffer holds, to a command that answers only once its input has ended."""
    data = os.urandom(2**21)
    await sandbox.write_file("/tmp/file", data)
    assert await sandbox.read_file("/tmp/file", len(data)) == data
    process = await sandbox.raw.spawn(["sh", "-c", "wc -c; exit 3"])
    await process.write(data)
    await process.close_stdin()
    assert (await process.read(), await process.wait()) == ((1, b"2097152\n"), 3)


@pytest.fixture
def fresh_image(tmp_path, base_image):
    mark = unique()
    write_files(tmp_path, {"Dockerfile": f"FROM {base_image}\nLABEL {mark}=1\nCOPY note /\n", "note": "sent"})
    yield ImageSpec("t", tmp_path, tmp_path / "Dockerfile")
    docker("rmi", "--force", *docker("images", "-qf", f"label={mark}").split(), check=False)


async def test_ssh_builds_runs_and_comes_back_after_a_cut(ssh, fresh_image):
    provider = provider_with("remote-docker", **ssh)
    async with running(provider, fresh_image) as sandbox:
        assert await output(sandbox, "cat /note") == "sent"
        await round_trip(sandbox)
        # More streams than sshd allows sessions.
        sleepers = await asyncio.gather(*(sandbox.raw.spawn(["sh", "-c", "echo; read x"]) for _ in range(11)))
        assert [await each.read() for each in sleepers] == [(1, b"\n")] * 11
        # What enters a kept sandbox, and removes a killed job's sidecars, does without our tunnel.
        command = provider._hosts[ssh["host"]].engine.endpoint.command
        assert subprocess.check_output([*command, "exec", sandbox.raw.name, "cat", "/note"]) == b"sent"
        tunnel = provider._hosts[ssh["host"]].engine.endpoint.server._running.process
        tunnel.send_signal(signal.SIGKILL)
        tunnel.wait()
        with pytest.raises(SandboxError):
            await sandbox.exec("true")
        await until(lambda: is_gone(provider, sandbox.spec.job_id))


async def test_a_refused_login_is_explained(ssh):
    host = ssh["host"].replace(f"{getpass.getuser()}@", "no-such-user@")
    with pytest.raises(SandboxError, match=r"Permission denied.*without a prompt"):
        await provider_with("remote-docker", **{**ssh, "host": host}).check()


@pytest.fixture
def tls_url(certificates, engine_socket):
    """socat, since asyncio's own TLS server cannot pass on the end of one direction."""
    if not shutil.which("socat"):
        skip_without("tls", "NO SOCAT: remote-docker was not tested over TLS")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    listen = f"OPENSSL-LISTEN:{port},bind=127.0.0.1,fork,reuseaddr,cert=cert.pem,key=key.pem,cafile=ca.pem"
    argv = ["socat", "-dd", "-t60", listen, f"UNIX:{engine_socket}"]
    with subprocess.Popen(argv, cwd=certificates, stderr=subprocess.PIPE) as server:
        assert any(b"listening" in line for line in server.stderr)
        yield f"tcp://127.0.0.1:{port}"
        server.terminate()


async def test_tls_by_url_and_by_context(tls_url, certificates, fresh_image, tmp_path, monkeypatch):
    async with running(
        provider_with("remote-docker", host=tls_url, cert_path=str(certificates)), fresh_image
    ) as sandbox:
        await round_trip(sandbox)
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path / "config"))
    files = ",".join(f"{name}={certificates}/{name}.pem" for name in ("ca", "cert", "key"))
    docker("context", "create", name := unique(), "--docker", f"host={tls_url},{files}")
    await provider_with("remote-docker", host=name).check()
    stranger = tmp_path / "stranger"
    shutil.copytree(certificates, stranger, ignore=shutil.ignore_patterns("ca.*"))
    with pytest.raises(SandboxError, match="CERTIFICATE_VERIFY_FAILED"):
        await provider_with("remote-docker", host=tls_url, cert_path=str(stranger)).check()


async def test_sandboxes_are_spread_and_a_host_that_is_down_is_left_alone(engine_socket, socket_path):
    paths = [f"{socket_path}{n}" for n in range(2)]
    down = asyncio.Event()
    asked = []

    async def serve(reader, writer):
        if down.is_set():
            asked.append(writer)
            writer.close()
        else:
            await Relay(engine_socket).serve(reader, writer)

    async with (
        await asyncio.start_unix_server(Relay(engine_socket).serve, paths[0]),
        await asyncio.start_unix_server(serve, paths[1]),
    ):
        provider = provider_with("remote-docker", host=", ".join(f"unix://{path}" for path in paths))
        chosen = Counter([await provider._choose() for _ in range(20)])
        assert len(chosen) == 2 and min(chosen.values()) >= 5
        down.set()
        assert {await provider._choose() for _ in range(5)} == {f"unix://{paths[0]}"}
        assert len(asked) == 1


async def test_all_who_wait_for_a_tunnel_share_one_attempt(tmp_path):
    script = f"echo >> {tmp_path}/tries; until [ -e {tmp_path}/go ]; do sleep 0.01; done; echo the cause"
    server = SocketServer(lambda _: ["sh", "-c", script])
    waiting = asyncio.gather(*(server.path() for _ in range(40)), return_exceptions=True)
    await asyncio.sleep(0)
    await asyncio.to_thread((tmp_path / "go").touch)
    assert {str(error) for error in await waiting} == {"the cause"}
    assert (tmp_path / "tries").read_text() == "\n"


async def test_no_host_is_an_error_with_the_remedy(monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    for name in ("DOCKER_HOST", "DOCKER_CONTEXT"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(ConfigError, match="host=ssh://"):
        await provider_with("remote-docker", builds="7").check()
