"""The proxy's HTTP client, which sends requests to the endpoints.

A credential leaves this module only in a request. Endpoints quote a wrong key in their errors, so it is
redacted from those and from headers. A model's reply is never changed.
"""

import asyncio
import base64
import io
import secrets
import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import cache
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

import aiohttp
from yarl import URL

from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.hostenv import host_env
from pytest_benchflow.core.redact import Redactor, is_placeholder, is_secret
from pytest_benchflow.models.dialects.bedrock import BedrockFrames
from pytest_benchflow.models.dialects.failures import Failure
from pytest_benchflow.models.dialects.wire import ModelRequest, encode
from pytest_benchflow.models.providers.endpoints import Api, Endpoint, is_loopback_host
from pytest_benchflow.models.proxy import upstream_request

MAX_REPLY_BYTES = 256 * 2**20
_MAX_HEADER_BYTES = 2**16
#: Only connecting has a limit here. `StallTimer` bounds the rest of a call.
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10)
_KEEP_ALIVE_SEC = 50


class NoReplyError(Exception):
    """The endpoint sent no reply, or only part of one."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class UpstreamResponse:
    """An endpoint's HTTP response, whose body is still to be read. Header names are in lower case."""

    def __init__(self, response: aiohttp.ClientResponse, key_redactor: Redactor) -> None:
        self.status = response.status
        self.headers: dict[str, str] = {}
        for raw_name, raw_value in response.raw_headers:
            name, value = raw_name.decode("latin-1").lower(), key_redactor.data(raw_value).decode("latin-1")
            earlier = self.headers.get(name, value)
            self.headers[name] = value if earlier == value else f"{earlier}, {value}"
        self._response = response
        self._key_redactor = key_redactor
        self._size = 0
        self._frames = None
        if "amazon.eventstream" in self.headers.get("content-type", ""):
            self._frames = BedrockFrames()

    async def read_some(self) -> bytes:
        """Read all of the body that has come, waiting for at least a byte. It is empty at the end."""
        while True:
            try:
                chunk = await self._response.content.readany()
            except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as cause:
                message = _describe(cause, self._key_redactor)
                raise NoReplyError(Failure(kind="cut", message=message)) from None
            self._size += len(chunk)
            if self._size > MAX_REPLY_BYTES:
                raise NoReplyError(Failure(kind="cut", message=f"it passed {MAX_REPLY_BYTES // 2**20} MiB"))
            if not chunk or not self._frames:
                return chunk
            if events := self._frames.as_events(chunk):
                return events

    async def pause(self, seconds: float) -> None:
        """Leave the body unread in the system's buffer for a moment, unless all of it has come."""
        connection = self._response.connection
        if connection and (transport := connection.transport):
            transport.pause_reading()
            try:
                await asyncio.sleep(seconds)
            finally:
                if not transport.is_closing():
                    transport.resume_reading()

    async def read(self) -> bytes:
        """Read the rest of the body."""
        chunks = []
        while chunk := await self.read_some():
            chunks.append(chunk)
        return b"".join(chunks)


class Upstream:
    """One rollout's connections to its endpoints."""

    def __init__(self, ca_bundle: Path | None, journal_redactor: Redactor) -> None:
        #: Knows only credentials. The journal's also holds the task's secrets, which an agent may be told.
        self.key_redactor = Redactor()
        self._journal_redactor = journal_redactor
        self._ca_bundle = ca_bundle
        self._session_id = secrets.token_hex(16)
        # Each of these is by the endpoint's host.
        self._proxies: dict[str, str | None] = {}
        self._clients: dict[str, aiohttp.ClientSession] = {}

    def prepare(self, endpoint: Endpoint) -> None:
        """Learn an endpoint's secrets and how it is reached, ahead of the first call. It blocks."""
        env = host_env()
        for api in endpoint.apis.values():
            url = urlsplit(api.url)
            self._add_secrets(api.credential.secret, unquote(url.password or ""))
            for name, value in [*parse_qsl(url.query), *endpoint.settings.headers.items()]:
                if is_secret(name, value) or name.lower() == "authorization":
                    self._add_secrets(value)
            proxy = self._proxies[api.host] = _proxy_for(url.scheme, url.hostname or "", api.host, env)
            if proxy:
                _check_proxy(proxy, f"{url.scheme.upper()}_PROXY")
                self._add_secrets(unquote(urlsplit(proxy).password or ""))
            self._tls_for(api)

    @asynccontextmanager
    async def send(
        self,
        endpoint: Endpoint,
        api: Api,
        request: ModelRequest,
        caller_headers: Mapping[str, str],
        *,
        beta: bool = False,
        encoded_body: bytes | None = None,
    ) -> AsyncIterator[UpstreamResponse]:
        """Send a request once, and yield the response. Raises `NoReplyError` if none comes or it breaks off.

        `beta` adds Anthropic's `beta=true` to the URL. `encoded_body` is `request.body` as bytes, where the
        caller has that already.
        """
        cloud = endpoint.settings.cloud
        headers = self._request_headers(endpoint, request, caller_headers)
        body = upstream_request.body_for_cloud(cloud, request, headers)
        data = encoded_body if encoded_body and body is request.body else encode(body)
        url = upstream_request.request_url(api, cloud, request, beta)
        for name, value in (await self._auth_headers(api, url, data)).items():
            if name == "anthropic-beta" and name in headers:
                # A subscription's flag joins the agent's own, which may include it.
                flags = [flag.strip() for flag in f"{headers[name]},{value}".split(",")]
                headers[name] = ",".join(dict.fromkeys(flags))
            else:
                headers[name] = value
        try:
            response = await self._client_for(api).post(
                _as_sent(url), headers=headers, data=io.BytesIO(data), allow_redirects=False
            )
        except Exception as cause:  # aiohttp, SOCKS and TLS each have a family of errors of their own.
            message = _describe(cause, self.key_redactor)
            raise NoReplyError(Failure(kind="unavailable", message=message)) from None
        async with response:
            yield UpstreamResponse(response, self.key_redactor)

    async def close(self) -> None:
        for client in self._clients.values():
            await client.close()

    def _client_for(self, api: Api) -> aiohttp.ClientSession:
        if api.host not in self._clients:
            proxy = self._proxies[api.host]
            tls = self._tls_for(api) or True
            connector: aiohttp.TCPConnector
            if proxy and proxy.startswith("socks"):
                from aiohttp_socks import ProxyConnector

                socks_url, proxy = proxy.replace("socks5h:", "socks5:", 1), None
                connector = ProxyConnector.from_url(socks_url, ssl=tls, keepalive_timeout=_KEEP_ALIVE_SEC)
            else:
                connector = aiohttp.TCPConnector(ssl=tls, keepalive_timeout=_KEEP_ALIVE_SEC)
            self._clients[api.host] = aiohttp.ClientSession(
                connector=connector,
                proxy=proxy,
                timeout=_TIMEOUT,
                cookie_jar=aiohttp.DummyCookieJar(),
                max_line_size=_MAX_HEADER_BYTES,
                max_field_size=_MAX_HEADER_BYTES,
            )
        return self._clients[api.host]

    def _tls_for(self, api: Api) -> ssl.SSLContext | None:
        """The certificates to trust, or None for plain HTTP, since they are slow to load."""
        schemes = {urlsplit(url).scheme for url in (api.url, self._proxies[api.host] or "")}
        return _tls_context(self._ca_bundle) if "https" in schemes else None

    def _request_headers(
        self, endpoint: Endpoint, request: ModelRequest, caller_headers: Mapping[str, str]
    ) -> dict[str, str]:
        """Every header but the credential's: our defaults, then the caller's, then the provider's."""
        headers = {
            "content-type": "application/json",
            "accept-encoding": "identity",
            "user-agent": "pytest-benchflow",
        }
        if request.dialect == "anthropic":
            headers["anthropic-version"] = "2023-06-01"
        headers.update(caller_headers)
        headers[upstream_request.SESSION_HEADER] = self._session_id
        headers.update({name.lower(): value for name, value in endpoint.settings.headers.items()})
        return headers

    async def _auth_headers(self, api: Api, url: str, data: bytes) -> Mapping[str, str]:
        """The headers that authorise a request. The redactors learn any secret made on the way."""
        parts = urlsplit(url)
        if parts.password is not None:
            pair = base64.b64encode(unquote(f"{parts.username}:{parts.password}").encode()).decode()
            self._add_secrets(pair)
            return {**api.credential.headers, "authorization": f"Basic {pair}"}
        try:
            headers = await api.credential.authorise(url, data)
        except Exception as cause:  # Each cloud's library has a family of errors with no common base.
            message = f"signing in: {_describe(cause, self.key_redactor)}"
            raise NoReplyError(Failure(kind="unavailable", message=message)) from None
        if api.credential.signer:
            bearer = headers.get("authorization", "").partition("Bearer ")[2]
            self._add_secrets(bearer, headers.get("x-amz-security-token", ""))
        return headers

    def _add_secrets(self, *values: str) -> None:
        for value in values:
            self.key_redactor.add(value)
            # Outside an error, such a word is the model's own, and the log and the recording must keep it.
            if not is_placeholder(value):
                self._journal_redactor.add(value)


def _as_sent(url: str) -> URL:
    """A URL without its user and password. Its escapes are left as they are, since AWS signs them."""
    parts = urlsplit(url)
    bare = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    return URL(bare, encoded=bare.isascii())


def _describe(cause: BaseException, redactor: Redactor) -> str:
    """The type and text of the first error in the chain that has any text, redacted."""
    while not str(cause) and (deeper := cause.__cause__ or cause.__context__):
        cause = deeper
    return redactor.text(f"{type(cause).__name__}: {cause}".rstrip(": "))


def _proxy_for(scheme: str, hostname: str, host: str, env: Mapping[str, str]) -> str | None:
    """The HTTP proxy that the environment names for a host, or None to connect directly."""

    def setting(name: str) -> str:
        return env.get(f"{name}_proxy") or env.get(f"{name.upper()}_PROXY") or ""

    proxy = setting(scheme) or setting("all")
    if not proxy or is_loopback_host(hostname) or proxy_bypass_environment(host, {"no": setting("no")}):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _check_proxy(proxy: str, variable: str) -> None:
    """Raise if a proxy's address cannot be used. The error leaves it out, since it may hold a password."""
    try:
        url = URL(proxy)
        is_usable = url.host and url.port and url.scheme in ("http", "https", "socks5", "socks5h")
    except ValueError:
        is_usable = False
    if not is_usable:
        raise ConfigError(
            f"The proxy in {variable} is unusable. Write it like http://HOST:PORT or socks5://HOST:PORT."
        )


@cache
def _tls_context(ca_bundle: Path | None) -> ssl.SSLContext:
    """The system's certificates, or those that `SSL_CERT_FILE` names, with those in `ca_bundle`."""
    import httpx2

    context: ssl.SSLContext = httpx2.create_ssl_context()
    try:
        if ca_bundle:
            context.load_verify_locations(ca_bundle)
    except OSError as cause:
        raise ConfigError(f"{ca_bundle}: holds no certificates ({cause}). Give a PEM file.") from None
    return context
