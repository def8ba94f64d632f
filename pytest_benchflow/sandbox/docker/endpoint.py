"""Where an engine is, and how both this process and the `docker` command reach it."""

import asyncio
import functools
import json
import os
import shlex
import socket
import ssl
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from pytest_benchflow.core.cache import cache_dir
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.files import write_atomically
from pytest_benchflow.core.names import short_hash
from pytest_benchflow.sandbox.docker.connection import Connection, dial_tcp, dial_unix
from pytest_benchflow.sandbox.docker.options import DockerOptions

DEFAULT_SOCKET = "/var/run/docker.sock"
SERVER_START_SEC = 60
_TCP_PORT = 2375
_TLS_PORT = 2376
#: How much of the end of a failed server's log is reported.
_LOG_TAIL_CHARS = 1000
# When this process ends, however it ends, the pipe closes, and the server and its folder go too.
_RUN_UNTIL_WE_EXIT = 'exec 3<&0; (read -r _ <&3; rm -rf "$0"; kill 0) & exec "$@" </dev/null 3<&-'


class _ServerProcess:
    """One run of a `SocketServer`'s program."""

    def __init__(self, command: Callable[[str], Sequence[str]]) -> None:
        # A socket's path holds about 100 bytes, which the user's own temporary folder may exceed.
        folder = Path(tempfile.mkdtemp(prefix="benchflow-", dir="/tmp"))
        self.path = str(folder / "engine.sock")
        self._log = folder / "log"
        with self._log.open("wb") as log:
            argv = ["sh", "-c", _RUN_UNTIL_WE_EXIT, str(folder), *command(self.path)]
            self.process = subprocess.Popen(
                argv, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True
            )
        self.failure: str | None = None
        self._listens = False
        self._deadline = time.monotonic() + SERVER_START_SEC

    def is_ready(self) -> bool:
        """Whether the program listens on its socket.

        If it has died or is too late, this sets `failure` and ends what is left of it.
        """
        if self.failure is None and not self._listens:
            with suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
                probe.setblocking(False)
                probe.connect(self.path)
                self._listens = True
        late = not self._listens and time.monotonic() > self._deadline
        if self.failure is None and (late or self.process.poll() is not None):
            self.failure = "no answer"
            with suppress(OSError):
                self.failure = (
                    self._log.read_text(errors="replace").strip()[-_LOG_TAIL_CHARS:] or self.failure
                )
            self.process.kill()
            self.process.communicate()
        return self._listens and self.failure is None


class SocketServer:
    """A program that serves an engine on a private socket: an ssh tunnel, or Podman's API service.

    It starts on demand, and again if it died. `command` gives its arguments for a socket's path.
    """

    def __init__(self, command: Callable[[str], Sequence[str]]) -> None:
        self._command = command
        self._lock = threading.Lock()
        self._running: _ServerProcess | None = None

    async def path(self) -> str:
        """The socket's path, once the program listens there.

        All who wait share one start of it, and hold no thread: a silent host must not hold up the others.
        """
        with self._lock:
            if self._running is None or (not self._running.is_ready() and self._running.failure):
                self._running = _ServerProcess(self._command)
            running = self._running
        while True:
            with self._lock:
                if running.is_ready():
                    return running.path
            if running.failure:
                raise ConnectionRefusedError(running.failure)
            await asyncio.sleep(0.02)


@dataclass(frozen=True)
class TlsFiles:
    """The paths of the certificates and the key for an engine that is reached over TLS."""

    ca: str | None
    cert: str | None
    key: str | None

    @functools.cached_property
    def context(self) -> ssl.SSLContext:
        context = ssl.create_default_context(cafile=self.ca)
        # The certificates that Docker's own guide makes lack extensions that the strict check wants.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if self.cert:
            context.load_cert_chain(self.cert, self.key)
        return context


@dataclass(frozen=True)
class EngineEndpoint:
    """An engine's address, and what it takes to connect to it."""

    url: str
    #: The command that reaches this engine, also after this process has ended.
    command: tuple[str, ...]
    tls: TlsFiles | None = None
    server: SocketServer | None = None
    #: Whether the engine is on the network that this machine's proxy variables are for.
    behind_proxy: bool = True

    async def dial(self) -> Connection:
        """Open a new connection to the engine."""
        url = await self.local_url()
        if url.startswith("unix://"):
            return await dial_unix(url.removeprefix("unix://"))
        parts = urlsplit(url)
        port = parts.port or (_TLS_PORT if self.tls else _TCP_PORT)
        return await dial_tcp(parts.hostname or "localhost", port, self.tls.context if self.tls else None)

    async def local_url(self) -> str:
        """The URL to connect to: that of our own socket if there is a `server`, which is started."""
        return f"unix://{await self.server.path()}" if self.server else self.url

    async def docker(self) -> tuple[str, ...]:
        """A `docker` command for this engine, through our own socket where there is one."""
        if self.command[0] == "docker" and not self.server:
            return self.command
        return ("docker", "--host", await self.local_url())


def find_endpoint(host: str | None, options: DockerOptions) -> EngineEndpoint:
    """The engine at a URL or in a context; by default the one that the `docker` command would use."""
    host = host or default_host()
    if host == "default":
        host = f"unix://{DEFAULT_SOCKET}"
    if "://" not in host:
        return _context_endpoint(host, options)
    tls = None
    if host.startswith(("tcp://", "http://", "https://")):
        host, tls = _parse_tcp_address(host, options)
    command = ["docker", "--host", host]
    if tls:
        files = {"--tlscacert": tls.ca, "--tlscert": tls.cert, "--tlskey": tls.key}
        command += ["--tlsverify", *(f"{flag}={path}" for flag, path in files.items() if path)]
    return _checked_endpoint(host, tuple(command), tls, options)


def _parse_tcp_address(url: str, options: DockerOptions) -> tuple[str, TlsFiles | None]:
    """The `tcp://` form of an address, and its TLS files.

    The Docker SDK parses the address, so that what works for its users works here.
    """
    from docker.errors import DockerException
    from docker.utils import parse_host

    tls = _configured_tls(options)
    try:
        scheme, _, address = str(parse_host(url, tls=bool(tls))).partition("://")
    except (DockerException, ValueError):
        raise ConfigError(f"{url!r} is not an engine's address. Write tcp://HOST:PORT.") from None
    if not tls and scheme == "https":
        tls = TlsFiles(None, None, None)
    return f"tcp://{address}", tls


def _checked_endpoint(
    url: str, command: tuple[str, ...], tls: TlsFiles | None, options: DockerOptions
) -> EngineEndpoint:
    """The endpoint at a URL, which is checked first. An `ssh://` URL gets a tunnel."""
    try:
        parts = urlsplit(url)
        valid = parts.scheme == "unix" or (
            parts.scheme in ("tcp", "ssh") and parts.port != 0 and parts.hostname
        )
    except ValueError:
        valid = False
    if not valid:
        raise ConfigError(
            f"{url!r} is not an engine's address. Write unix://PATH, tcp://HOST:PORT or ssh://HOST."
        )
    if parts.scheme != "ssh":
        return EngineEndpoint(url, command, tls)
    if options.ssh_config:
        command = (*_ssh_config_prefix(Path(options.ssh_config)), *command)
    return EngineEndpoint(url, command, tls, SocketServer(functools.partial(_tunnel_command, url, options)))


def _ssh_config_prefix(config: Path) -> tuple[str, ...]:
    """The words to put before `docker` so that its ssh reads `config`.

    `docker` has no option for that, and could otherwise reach another host. So a wrapper named `ssh` goes
    first on its PATH.
    """
    script = f'#!/bin/sh\nPATH=${{PATH#*:}} exec ssh -F {shlex.quote(str(config.absolute()))} "$@"\n'
    wrapper = cache_dir("ssh", short_hash(script)) / "ssh"
    if not os.access(wrapper, os.X_OK):
        write_atomically(wrapper, os.fsencode(script))
        wrapper.chmod(0o755)
    return "sh", "-c", 'PATH=$0:$PATH exec "$@"', str(wrapper.parent)


def _tunnel_command(url: str, options: DockerOptions, path: str) -> list[str]:
    """The ssh command that forwards the local socket `path` to the engine at `url`.

    One forwarded socket carries any number of streams, where sessions are capped at ten a connection.
    """
    parts = urlsplit(url)
    argv = ["ssh", "-N", "-L", f"{path}:{parts.path.rstrip('/') or DEFAULT_SOCKET}"]
    for setting in (
        "BatchMode=yes",
        "ExitOnForwardFailure=yes",
        "ServerAliveInterval=15",
        "ControlPath=none",
    ):
        argv += ["-o", setting]
    for flag, value in {"-F": options.ssh_config, "-p": parts.port, "-l": parts.username}.items():
        if value:
            argv += [flag, unquote(str(value))]
    # `hostname` is in lower case, and an alias in ssh's configuration need not be.
    start = parts.netloc.lower().rindex(str(parts.hostname))
    return [*argv, "--", parts.netloc[start : start + len(str(parts.hostname))]]


def _config_dir() -> Path:
    return Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker")


def default_host() -> str:
    """The URL or the context's name of the engine that the `docker` command uses by default.

    Contexts are read here: the SDK takes a fifth of a second to import, and finds none without a config.json.
    """
    if host := os.environ.get("DOCKER_HOST") or os.environ.get("DOCKER_CONTEXT"):
        return host
    with suppress(OSError, ValueError, AttributeError):
        return str(
            json.loads((_config_dir() / "config.json").read_bytes()).get("currentContext") or "default"
        )
    return "default"


def _configured_tls(options: DockerOptions) -> TlsFiles | None:
    """The TLS files that the options or Docker's variables name, or None if they do not ask for TLS."""
    if not (options.cert_path or os.environ.get("DOCKER_TLS_VERIFY") or os.environ.get("DOCKER_TLS")):
        return None
    folder = Path(options.cert_path or os.environ.get("DOCKER_CERT_PATH") or _config_dir()).expanduser()
    if tls := _tls_files(folder):
        return tls
    raise ConfigError(
        f"{folder}: holds no ca.pem, cert.pem or key.pem. Name the engine's certificate folder."
    )


def _tls_files(folder: Path) -> TlsFiles | None:
    files = [folder.absolute() / name for name in ("ca.pem", "cert.pem", "key.pem")]
    found = [str(file) if file.is_file() else None for file in files]
    return TlsFiles(*found) if any(found) else None


def _context_endpoint(name: str, options: DockerOptions) -> EngineEndpoint:
    """The endpoint of a Docker context, read from the files that the `docker` command keeps."""
    folder = short_hash(name, 64)
    try:
        meta = json.loads((_config_dir() / "contexts" / "meta" / folder / "meta.json").read_bytes())
        url = meta["Endpoints"]["docker"]["Host"]
    except (OSError, ValueError, KeyError, TypeError):
        raise ConfigError(
            f"There is no Docker context {name!r}. See `docker context ls`, or give a URL."
        ) from None
    tls = _tls_files(_config_dir() / "contexts" / "tls" / folder / "docker")
    return _checked_endpoint(url, ("docker", "--context", name), tls, options)
