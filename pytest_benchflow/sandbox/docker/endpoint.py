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
from pytest_benchflow.sandbox.docker.options import Options

DEFAULT_SOCKET = "/var/run/docker.sock"
SERVER_START_SEC = 60
# When this process ends, however it ends, the pipe closes, and the server and its folder go too.
_WHILE_WE_LIVE = 'exec 3<&0; (read -r _ <&3; rm -rf "$0"; kill 0) & exec "$@" </dev/null 3<&-'


class _Serving:
    """One run of a `SocketServer`'s program."""

    def __init__(self, command: Callable[[str], Sequence[str]]) -> None:
        # A socket's path holds about 100 bytes, which the user's own temporary folder may exceed.
        folder = Path(tempfile.mkdtemp(prefix="benchflow-", dir="/tmp"))
        self.path, self._log = str(folder / "engine.sock"), folder / "log"
        with self._log.open("wb") as log:
            argv = ["sh", "-c", _WHILE_WE_LIVE, str(folder), *command(self.path)]
            self.process = subprocess.Popen(
                argv, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True
            )
        self.failure: str | None = None
        self._listens, self._deadline = False, time.monotonic() + SERVER_START_SEC

    def is_ready(self) -> bool:
        """Also notes a `failure`, and then ends what is left of the program."""
        if self.failure is None and not self._listens:
            with suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
                probe.setblocking(False)
                probe.connect(self.path)
                self._listens = True
        late = not self._listens and time.monotonic() > self._deadline
        if self.failure is None and (late or self.process.poll() is not None):
            self.failure = "no answer"
            with suppress(OSError):
                self.failure = self._log.read_text(errors="replace").strip()[-1000:] or self.failure
            self.process.kill()
            self.process.communicate()
        return self._listens and self.failure is None


class SocketServer:
    """A program that serves the engine on a private socket. It starts on demand, and again if it died."""

    def __init__(self, command: Callable[[str], Sequence[str]]) -> None:
        self._command = command
        self._lock = threading.Lock()
        self._serving: _Serving | None = None

    async def path(self) -> str:
        """All who wait share one attempt, and hold no thread: a silent host must not hold up the others."""
        with self._lock:
            if self._serving is None or (not self._serving.is_ready() and self._serving.failure):
                self._serving = _Serving(self._command)
            serving = self._serving
        while True:
            with self._lock:
                if serving.is_ready():
                    return serving.path
            if serving.failure:
                raise ConnectionRefusedError(serving.failure)
            await asyncio.sleep(0.02)


@dataclass(frozen=True)
class Tls:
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
    url: str
    #: The command that reaches this engine, also after this process has ended.
    command: tuple[str, ...]
    tls: Tls | None = None
    server: SocketServer | None = None
    #: Whether the engine is on the network that this machine's proxy variables are for.
    behind_proxy: bool = True

    async def dial(self) -> Connection:
        url = await self.local_url()
        if url.startswith("unix://"):
            return await dial_unix(url.removeprefix("unix://"))
        parts = urlsplit(url)
        port = parts.port or (2376 if self.tls else 2375)
        return await dial_tcp(parts.hostname or "localhost", port, self.tls.context if self.tls else None)

    async def local_url(self) -> str:
        return f"unix://{await self.server.path()}" if self.server else self.url

    async def docker(self) -> tuple[str, ...]:
        """A `docker` command for this engine, through our own socket where there is one."""
        own = self.command[0] == "docker" and not self.server
        return self.command if own else ("docker", "--host", await self.local_url())


def find_endpoint(host: str | None, options: Options) -> EngineEndpoint:
    """The engine at a URL or in a context; by default the one that the `docker` command would use."""
    host = host or default_host()
    if host == "default":
        host = f"unix://{DEFAULT_SOCKET}"
    if "://" not in host:
        return _in_context(host, options)
    tls = None
    if host.startswith(("tcp://", "http://", "https://")):
        host, tls = _over_tcp(host, options)
    command = ["docker", "--host", host]
    if tls:
        files = {"--tlscacert": tls.ca, "--tlscert": tls.cert, "--tlskey": tls.key}
        command += ["--tlsverify", *(f"{flag}={path}" for flag, path in files.items() if path)]
    return _endpoint(host, tuple(command), tls, options)


def _over_tcp(url: str, options: Options) -> tuple[str, Tls | None]:
    """The SDK's reading of the address, so that what works for its users works here."""
    from docker.errors import DockerException
    from docker.utils import parse_host

    tls = _tls_in(options)
    try:
        scheme, _, place = str(parse_host(url, tls=bool(tls))).partition("://")
    except (DockerException, ValueError):
        raise ConfigError(f"{url!r} is not an engine's address. Write tcp://HOST:PORT.") from None
    return f"tcp://{place}", tls or (Tls(None, None, None) if scheme == "https" else None)


def _endpoint(url: str, command: tuple[str, ...], tls: Tls | None, options: Options) -> EngineEndpoint:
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
        command = (*_with_ssh_config(Path(options.ssh_config)), *command)
    return EngineEndpoint(url, command, tls, SocketServer(functools.partial(_tunnel, url, options)))


def _with_ssh_config(config: Path) -> tuple[str, ...]:
    """What to put before `docker`, which has no option for its ssh, and could else reach another host."""
    script = f'#!/bin/sh\nPATH=${{PATH#*:}} exec ssh -F {shlex.quote(str(config.absolute()))} "$@"\n'
    wrapper = cache_dir("ssh", short_hash(script)) / "ssh"
    if not os.access(wrapper, os.X_OK):
        write_atomically(wrapper, os.fsencode(script))
        wrapper.chmod(0o755)
    return "sh", "-c", 'PATH=$0:$PATH exec "$@"', str(wrapper.parent)


def _tunnel(url: str, options: Options, path: str) -> list[str]:
    """One forwarded socket carries any number of streams, where sessions are capped at ten a connection."""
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
        argv += [flag, unquote(str(value))] if value else []
    # `hostname` is in lower case, and an alias in ssh's configuration need not be.
    start = parts.netloc.lower().rindex(str(parts.hostname))
    return [*argv, "--", parts.netloc[start : start + len(str(parts.hostname))]]


def _config_dir() -> Path:
    return Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker")


def default_host() -> str:
    """A URL or a context's name.

    Contexts are read here: the SDK takes a fifth of a second to import, and finds none without a config.json.
    """
    if host := os.environ.get("DOCKER_HOST") or os.environ.get("DOCKER_CONTEXT"):
        return host
    with suppress(OSError, ValueError, AttributeError):
        return str(
            json.loads((_config_dir() / "config.json").read_bytes()).get("currentContext") or "default"
        )
    return "default"


def _tls_in(options: Options) -> Tls | None:
    if not (options.cert_path or os.environ.get("DOCKER_TLS_VERIFY") or os.environ.get("DOCKER_TLS")):
        return None
    folder = Path(options.cert_path or os.environ.get("DOCKER_CERT_PATH") or _config_dir()).expanduser()
    if tls := _tls_files(folder):
        return tls
    raise ConfigError(
        f"{folder}: holds no ca.pem, cert.pem or key.pem. Name the engine's certificate folder."
    )


def _tls_files(folder: Path) -> Tls | None:
    files = [folder.absolute() / name for name in ("ca.pem", "cert.pem", "key.pem")]
    found = [str(file) if file.is_file() else None for file in files]
    return Tls(*found) if any(found) else None


def _in_context(name: str, options: Options) -> EngineEndpoint:
    folder = short_hash(name, 64)
    try:
        meta = json.loads((_config_dir() / "contexts" / "meta" / folder / "meta.json").read_bytes())
        url = meta["Endpoints"]["docker"]["Host"]
    except (OSError, ValueError, KeyError, TypeError):
        raise ConfigError(
            f"There is no Docker context {name!r}. See `docker context ls`, or give a URL."
        ) from None
    tls = _tls_files(_config_dir() / "contexts" / "tls" / folder / "docker")
    return _endpoint(url, ("docker", "--context", name), tls, options)
