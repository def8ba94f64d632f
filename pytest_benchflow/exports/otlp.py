"""Rollouts as OpenTelemetry traces in OTLP/JSON: written to a file, or sent to a collector."""

import json
import os
import time
import urllib.request
from collections.abc import Iterable, Iterator
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import unquote, urlsplit

from pytest_benchflow.core.errors import BenchError, ConfigError
from pytest_benchflow.core.files import to_json
from pytest_benchflow.core.result import RolloutResult
from pytest_benchflow.exports.chats import Json
from pytest_benchflow.exports.spans import to_trace
from pytest_benchflow.jobs.output import new_file

#: Under the 4 MiB at which collectors refuse a request by default. One trace is never split.
_BATCH_BYTES = 3 * 2**20
_TIMEOUT_SEC = 30
#: The pause after each try at sending. The last try has none.
_PAUSES_SEC = (0.5, 2.0, None)
_RETRYABLE_STATUSES = (429, 502, 503, 504)
_MAX_ANSWER_BYTES = 2**16


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A handler that follows no redirect.

    A redirected POST would lose its body, seem to succeed, and take the key in its headers to another
    address.
    """

    def redirect_request(self, *_: object) -> None:
        return None


def write_traces(results: Iterable[RolloutResult], target: Path, *, content: bool = False) -> None:
    """Write the rollouts' traces to a file, one export request a line, for the Collector's `otlpjsonfile`."""
    with new_file(target) as draft, draft.open("wb") as file:
        file.writelines(to_json(to_trace(result, content=content)) for result in results)


def send_traces(results: Iterable[RolloutResult], endpoint: str, *, content: bool = False) -> int:
    """Send the rollouts' traces to a collector, and return how many spans it took.

    The requests carry the headers in `OTEL_EXPORTER_OTLP_HEADERS`.
    """
    url = traces_url(endpoint)
    sent = 0
    for batch in _batches(to_trace(result, content=content) for result in results):
        _post(url, to_json({"resourceSpans": batch}))
        sent += sum(len(scope["spans"]) for resource in batch for scope in resource["scopeSpans"])
    return sent


def traces_url(endpoint: str) -> str:
    """Check a collector's address, and return the URL at which it takes traces."""
    try:
        parts = urlsplit(endpoint)
        valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise ConfigError(f"{endpoint!r} is not a collector's address. Give one like http://localhost:4318.")
    if parts.username:
        raise ConfigError("A collector's address cannot hold a password. Use OTEL_EXPORTER_OTLP_HEADERS.")
    return parts._replace(path=parts.path.rstrip("/").removesuffix("/v1/traces") + "/v1/traces").geturl()


def _batches(traces: Iterable[Json]) -> Iterator[list[Json]]:
    """The traces' `resourceSpans`, in lists that are each small enough for one request."""
    batch: list[Json] = []
    size = 0
    for trace in traces:
        trace_size = len(to_json(trace))
        if batch and size + trace_size > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
        batch += trace["resourceSpans"]
        size += trace_size
    if batch:
        yield batch


def _request_headers() -> dict[str, str]:
    """The headers that OpenTelemetry's environment variables ask for, and the content type."""
    given = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_HEADERS")
    if not given:
        given = os.environ.get("OTEL_EXPORTER_OTLP_HEADERS", "")
    headers = {}
    for pair in given.split(","):
        if "=" in pair:
            name, value = pair.split("=", 1)
            headers[name.strip()] = unquote(value).strip()
    headers["Content-Type"] = "application/json"
    return headers


def _post(url: str, body: bytes) -> None:
    """Send one export request, and try again if the collector is busy or cannot be reached."""
    headers = _request_headers()
    for pause in _PAUSES_SEC:
        try:
            request = urllib.request.Request(url, body, headers)
            with urllib.request.build_opener(_NoRedirects).open(request, timeout=_TIMEOUT_SEC) as response:
                problem = _rejection(response.read(_MAX_ANSWER_BYTES))
            if problem is None:
                return
            break
        except HTTPError as error:
            with error:
                problem = f"it answered {error.code} {error.reason}"
            if error.code not in _RETRYABLE_STATUSES:
                break
        except (OSError, HTTPException) as error:
            problem = str(getattr(error, "reason", error))
        except ValueError:
            raise ConfigError(
                "OTEL_EXPORTER_OTLP_HEADERS is malformed. Write it as name=value,name=value."
            ) from None
        if pause:
            time.sleep(pause)
    raise BenchError(
        f"{url}: did not take the traces ({problem}). Check that it serves OTLP over HTTP, "
        "then send the job again with `export`.",
        kind="export",
    )


def _rejection(answer: bytes) -> str | None:
    """What a collector's successful answer says about rejected spans, or None where it took them all."""
    try:
        partial = json.loads(answer)["partialSuccess"]
        count = int(partial["rejectedSpans"])
    except (ValueError, LookupError, TypeError):
        return None
    return f"it rejected {count} spans: {partial.get('errorMessage', 'no reason given')}" if count else None
