"""The proxy's HTTP client, which sends requests to the endpoints.

A credential leaves this module only in a request: it is redacted from every response and error.
"""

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
from pytest_benchflow.models.dialects.failures import Failure
from pytest_benchflow.models.dialects.wire import ModelRequest, encode, frame, parse_object
from pytest_benchflow.models.providers.endpoints import Api, Endpoint, is_loopback_host
from pytest_benchflow.models.proxy import upstream_request

MAX_REPLY_BYTES = 256 * 2**20
#: A model may think for long in silence, and the rollout has time limits of its own.
_TIMEOUTS = {"connect": 10.0, "read": 3600.0, "write": 120.0, "pool": None}
#: An AWS frame opens with its own length, that of its headers and a checksum. Another checksum closes it.
_AWS_PRELUDE_BYTES = 12
_AWS_CHECKSUM_BYTES = 4


class NoReplyError(Exception):
    """The endpoint sent no reply, or only part of one."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


@dataclass(frozen=True)
class UpstreamResponse:
    """An endpoint's HTTP response, whose body is still to be read."""

    status: int
    headers: Mapping[str, str]
    chunks: AsyncIterator[bytes]

    @property
    def is_stream(self) -> bool:
        content_type = self.headers.get("content-type", "")
        return "event-stream" in content_type or "eventstream" in content_type

    async def read(self) -> bytes:
        """Read the whole body."""
        return b"".join([chunk async for chunk in self.chunks])


class Upstream:
    """One rollout's connections to its endpoints."""

    def __init__(self, ca_bundle: Path | None, journal_redactor: Redactor) -> None:
        self._ca_bundle = ca_bundle
        self._session_id = secrets.token_hex(16)
        self._transports: dict[str, httpx2.AsyncHTTPTransport] = {}
        self._journal_redactor = journal_redactor
        # Responses get a redactor of their own, which knows only credentials. The journal's also holds the
        # task's secrets, which a model must be able to repeat to its agent.
        self._key_redactor = Redactor()

    def prepare(self, endpoint: Endpoint) -> None:
        """Learn an endpoint's secrets and make its transports, ahead of the first call. It blocks."""
        env = host_env()
        for api in endpoint.apis.values():
            url = urlsplit(api.url)
            self._add_secrets(api.credential.secret, unquote(url.password or ""))
            for name, value in [*parse_qsl(url.query), *endpoint.settings.headers.items()]:
                if is_secret(name, value) or name.lower() == "authorization":
                    self._add_secrets(value)
            if api.host not in self._transports:
                self._transports[api.host] = self._make_transport(api, env)

    def _make_transport(self, api: Api, env: Mapping[str, str]) -> httpx2.AsyncHTTPTransport:
        url = urlsplit(api.url)
        proxy = _proxy_for(url.scheme, url.hostname or "", api.host, env)
        self._add_secrets(unquote(urlsplit(proxy or "").password or ""))
        # Loading certificates is slow, and plain HTTP needs none.
        tls = (
            _tls_context(self._ca_bundle)
            if url.scheme == "https"
            else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        )
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=8, keepalive_expiry=50)
        try:
            return httpx2.AsyncHTTPTransport(verify=tls, proxy=proxy, limits=limits)
        except (ValueError, ImportError, httpx2.InvalidURL) as cause:
            problem = self._key_redactor.text(str(cause))
            raise ConfigError(f"The proxy in {url.scheme.upper()}_PROXY is unusable: {problem}") from None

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
                headers[name] += f",{value}"  # A subscription's flag joins the agent's own.
            else:
                headers[name] = value
        try:
            http_request = httpx2.Request(
                "POST", url, headers=headers, content=data, extensions={"timeout": _TIMEOUTS}
            )
            response = await self._transports[api.host].handle_async_request(http_request)
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError) as cause:
            raise NoReplyError(Failure(kind="unavailable", message=self._describe(cause))) from None
        try:
            chunks = self._read_chunks(response)
            if "amazon.eventstream" in response.headers.get("content-type", ""):
                chunks = _bedrock_events(chunks)
            received = {name: self._key_redactor.text(value) for name, value in response.headers.items()}
            yield UpstreamResponse(response.status_code, received, self._redact_chunks(chunks))
        finally:
            await response.aclose()

    async def close(self) -> None:
        for transport in self._transports.values():
            await transport.aclose()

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
            raise NoReplyError(
                Failure(kind="unavailable", message=f"signing in: {self._describe(cause)}")
            ) from None
        if api.credential.signer:
            bearer = headers.get("authorization", "").partition("Bearer ")[2]
            self._add_secrets(bearer, headers.get("x-amz-security-token", ""))
        return headers

    async def _read_chunks(self, response: httpx2.Response) -> AsyncIterator[bytes]:
        size = 0
        try:
            async for chunk in response.aiter_bytes():
                size += len(chunk)
                if size > MAX_REPLY_BYTES:
                    raise NoReplyError(
                        Failure(kind="cut", message=f"it passed {MAX_REPLY_BYTES // 2**20} MiB")
                    )
                yield chunk
        except (httpx2.HTTPError, OSError) as cause:
            raise NoReplyError(Failure(kind="cut", message=self._describe(cause))) from None

    async def _redact_chunks(self, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        """A body without credentials, since endpoints quote a wrong key in their errors."""
        held = b""
        async for chunk in chunks:
            safe, held = self._key_redactor.split(held + chunk)
            yield safe
        yield held

    def _add_secrets(self, *values: str) -> None:
        for value in values:
            self._key_redactor.add(value)
            self._journal_redactor.add(value)

    def _describe(self, cause: BaseException) -> str:
        """The type and text of the first error in the chain that has any text, redacted."""
        while not str(cause) and (deeper := cause.__cause__ or cause.__context__):
            cause = deeper
        return self._key_redactor.text(f"{type(cause).__name__}: {cause}".rstrip(": "))


def _proxy_for(scheme: str, hostname: str, host: str, env: Mapping[str, str]) -> str | None:
    """The HTTP proxy that the environment names for a host, or None to connect directly."""

    def setting(name: str) -> str:
        return env.get(f"{name}_proxy") or env.get(f"{name.upper()}_PROXY") or ""

    proxy = setting(scheme) or setting("all")
    if not proxy or is_loopback_host(hostname) or proxy_bypass_environment(host, {"no": setting("no")}):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


@cache
def load_http_client() -> None:
    """Trigger the imports that httpx and anyio would otherwise make during the first call."""
    httpx2.AsyncHTTPTransport(verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    anyio.run(anyio.sleep, 0)


@cache
def _tls_context(ca_bundle: Path | None) -> ssl.SSLContext:
    context: ssl.SSLContext = httpx2.create_ssl_context()
    try:
        if ca_bundle:
            context.load_verify_locations(ca_bundle)
    except OSError as cause:
        raise ConfigError(f"{ca_bundle}: holds no certificates ({cause}). Give a PEM file.") from None
    return context


async def _bedrock_events(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Convert Bedrock's stream of binary frames into Anthropic's server-sent events."""
    held = b""
    async for chunk in chunks:
        held += chunk
        while len(held) >= _AWS_PRELUDE_BYTES:
            frame_length, headers_length = struct.unpack_from(">II", held)
            if len(held) < frame_length or frame_length < _AWS_PRELUDE_BYTES + _AWS_CHECKSUM_BYTES:
                break
            payload_start = _AWS_PRELUDE_BYTES + headers_length
            headers = held[_AWS_PRELUDE_BYTES:payload_start]
            payload = parse_object(held[payload_start : frame_length - _AWS_CHECKSUM_BYTES]) or {}
            held = held[frame_length:]
            event = parse_object(base64.b64decode(payload.get("bytes", "")))
            if not event:  # A frame without an event is an exception, whose type is among its headers.
                kind = "rate_limit_error" if b"throttlingException" in headers else "api_error"
                event = {"type": "error", "error": {"type": kind, "message": payload.get("message", "")}}
            yield frame("anthropic", event)
