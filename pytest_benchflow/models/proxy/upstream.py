"""One rollout's connections to its endpoints. No credential leaves here but in a request."""

import base64
import secrets
import ssl
import struct
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

import anyio
import httpx2

from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.hostenv import host_env
from pytest_benchflow.core.redact import Redactor, is_secret
from pytest_benchflow.models.dialects.wire import ModelRequest, encode, frame, parse_object
from pytest_benchflow.models.providers.endpoints import Api, Endpoint, is_loopback_host
from pytest_benchflow.models.proxy import upstream_request
from pytest_benchflow.models.proxy.calls import Failure

MAX_REPLY_BYTES = 256 * 2**20
#: A model may think for long in silence, and the rollout has time limits of its own.
_TIMEOUTS = {"connect": 10.0, "read": 3600.0, "write": 120.0, "pool": None}


class Unanswered(Exception):
    """No reply came, or only part of one."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


@dataclass(frozen=True)
class UpstreamResponse:
    status: int
    headers: Mapping[str, str]
    chunks: AsyncIterator[bytes]

    @property
    def is_stream(self) -> bool:
        kind = self.headers.get("content-type", "")
        return "event-stream" in kind or "eventstream" in kind

    async def read(self) -> bytes:
        return b"".join([chunk async for chunk in self.chunks])


class Upstream:
    def __init__(self, ca_bundle: Path | None, redactor: Redactor) -> None:
        self._ca_bundle = ca_bundle
        self._session = secrets.token_hex(16)
        self._transports: dict[str, httpx2.AsyncHTTPTransport] = {}
        # The journal's also holds the task's own secrets, which a model must be able to repeat to its agent.
        self._keys = Redactor()
        self._redactor = redactor

    def prepare(self, endpoint: Endpoint) -> None:
        """Do what is slow ahead of the first call. It blocks."""
        env = host_env()
        for api in endpoint.apis.values():
            url = urlsplit(api.url)
            named = [*parse_qsl(url.query), *endpoint.settings.headers.items()]
            hidden = [
                value for name, value in named if is_secret(name, value) or name.lower() == "authorization"
            ]
            self._guard(api.credential.secret, unquote(url.password or ""), *hidden)
            if api.host not in self._transports:
                proxy = _proxy_for(url.scheme, url.hostname or "", api.host, env)
                self._guard(unquote(urlsplit(proxy or "").password or ""))
                trust = (
                    _trust(self._ca_bundle)
                    if url.scheme == "https"
                    else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
                )
                limits = httpx2.Limits(max_connections=None, max_keepalive_connections=8, keepalive_expiry=50)
                try:
                    self._transports[api.host] = httpx2.AsyncHTTPTransport(
                        verify=trust, proxy=proxy, limits=limits
                    )
                except (ValueError, ImportError, httpx2.InvalidURL) as cause:
                    problem = self._keys.text(str(cause))
                    raise ConfigError(
                        f"The proxy in {url.scheme.upper()}_PROXY is unusable: {problem}"
                    ) from None

    @asynccontextmanager
    async def send(
        self,
        endpoint: Endpoint,
        api: Api,
        ask: ModelRequest,
        headers: Mapping[str, str],
        beta: bool,
        data: bytes | None,
    ) -> AsyncIterator[UpstreamResponse]:
        """Make one attempt. `data` is `ask.body` already encoded, where the caller has that."""
        cloud = endpoint.settings.cloud
        fields = {
            "content-type": "application/json",
            "accept-encoding": "identity",
            "user-agent": "pytest-benchflow",
        }
        fields |= {"anthropic-version": "2023-06-01"} if ask.dialect == "anthropic" else {}
        fields |= {**headers, upstream_request.SESSION_HEADER: self._session}
        fields |= {name.lower(): value for name, value in endpoint.settings.headers.items()}
        body = upstream_request.for_cloud(cloud, ask, fields)
        data = data if data and body is ask.body else encode(body)
        url = upstream_request.address(api, cloud, ask, beta)
        for name, value in (await self._authorise(api, url, data)).items():
            fields[name] = f"{fields[name]},{value}" if name == "anthropic-beta" and name in fields else value
        try:
            request = httpx2.Request(
                "POST", url, headers=fields, content=data, extensions={"timeout": _TIMEOUTS}
            )
            response = await self._transports[api.host].handle_async_request(request)
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError) as cause:
            raise Unanswered(Failure(kind="unavailable", message=self._describe(cause))) from None
        try:
            chunks = self._chunks(response)
            if "amazon.eventstream" in response.headers.get("content-type", ""):
                chunks = _bedrock_events(chunks)
            received = {name: self._keys.text(value) for name, value in response.headers.items()}
            yield UpstreamResponse(response.status_code, received, self._without_keys(chunks))
        finally:
            await response.aclose()

    async def close(self) -> None:
        for transport in self._transports.values():
            await transport.aclose()

    async def _authorise(self, api: Api, url: str, data: bytes) -> Mapping[str, str]:
        parts = urlsplit(url)
        if parts.password is not None:
            pair = base64.b64encode(unquote(f"{parts.username}:{parts.password}").encode()).decode()
            self._guard(pair)
            return {**api.credential.headers, "authorization": f"Basic {pair}"}
        try:
            headers = await api.credential.authorise(url, data)
        except Exception as cause:  # Each cloud's library has a family of errors with no common base.
            raise Unanswered(
                Failure(kind="unavailable", message=f"signing in: {self._describe(cause)}")
            ) from None
        if api.credential.signer:
            bearer = headers.get("authorization", "").partition("Bearer ")[2]
            self._guard(bearer, headers.get("x-amz-security-token", ""))
        return headers

    async def _chunks(self, response: httpx2.Response) -> AsyncIterator[bytes]:
        size = 0
        try:
            async for chunk in response.aiter_bytes():
                size += len(chunk)
                if size > MAX_REPLY_BYTES:
                    raise Unanswered(Failure(kind="cut", message=f"it passed {MAX_REPLY_BYTES // 2**20} MiB"))
                yield chunk
        except (httpx2.HTTPError, OSError) as cause:
            raise Unanswered(Failure(kind="cut", message=self._describe(cause))) from None

    async def _without_keys(self, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        """Endpoints quote a wrong key in their errors."""
        held = b""
        async for chunk in chunks:
            safe, held = self._keys.split(held + chunk)
            yield safe
        yield held

    def _guard(self, *values: str) -> None:
        for value in values:
            self._keys.add(value)
            self._redactor.add(value)

    def _describe(self, cause: BaseException) -> str:
        while not str(cause) and (deeper := cause.__cause__ or cause.__context__):
            cause = deeper
        return self._keys.text(f"{type(cause).__name__}: {cause}".rstrip(": "))


def _proxy_for(scheme: str, hostname: str, host: str, env: Mapping[str, str]) -> str | None:
    def setting(name: str) -> str:
        return env.get(f"{name}_proxy") or env.get(f"{name.upper()}_PROXY") or ""

    proxy = setting(scheme) or setting("all")
    if not proxy or is_loopback_host(hostname) or proxy_bypass_environment(host, {"no": setting("no")}):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


@cache
def load_http_client() -> None:
    """httpx would do so during the first call."""
    httpx2.AsyncHTTPTransport(verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    anyio.run(anyio.sleep, 0)


@cache
def _trust(ca_bundle: Path | None) -> ssl.SSLContext:
    context: ssl.SSLContext = httpx2.create_ssl_context()
    try:
        if ca_bundle:
            context.load_verify_locations(ca_bundle)
    except OSError as cause:
        raise ConfigError(f"{ca_bundle}: holds no certificates ({cause}). Give a PEM file.") from None
    return context


async def _bedrock_events(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """AWS's binary frames as server-sent events. Each has two lengths and a checksum at either end."""
    held = b""
    async for chunk in chunks:
        held += chunk
        while len(held) >= 12 and len(held) >= (lengths := struct.unpack(">II", held[:8]))[0] >= 16:
            names, payload = (
                held[12 : 12 + lengths[1]],
                parse_object(held[12 + lengths[1] : lengths[0] - 4]) or {},
            )
            held = held[lengths[0] :]
            event = parse_object(base64.b64decode(payload.get("bytes", "")))
            kind = "rate_limit_error" if b"throttlingException" in names else "api_error"
            error = {"type": "error", "error": {"type": kind, "message": payload.get("message", "")}}
            yield frame("anthropic", event or error)
