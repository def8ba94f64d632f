"""The errors in provider_errors.toml, as the bodies, headers and events that carry them."""

import json
import math
import time
import tomllib
from dataclasses import dataclass, field
from datetime import date, timedelta
from functools import cache
from pathlib import Path
from string import Template

from pytest_benchflow.models.dialects.replies import new_id
from pytest_benchflow.models.dialects.wire import Dialect, Json, ModelRequest, encode


@dataclass(frozen=True)
class LimitReached:
    """The figures that a provider's error gives about a limit: the seconds to wait, and counts of tokens."""

    wait: float
    limit: int = 30_000
    used: int = 29_150
    requested: int = 1_200


@dataclass(frozen=True)
class ErrorResponse:
    """One error as one provider sends it. It has one of `error`, `body` and `text`."""

    dialect: Dialect
    status: int
    headers: dict[str, str] = field(default_factory=dict)
    #: The fields of the object at the body's `error`.
    error: Json = field(default_factory=dict)
    #: A whole body that is not in the form of an error.
    body: Json | None = None
    #: A whole body, as it is sent.
    text: str | None = None
    #: A caller that asks for a stream gets status 200, and this as an event. Chat Completions never does so.
    in_stream: bool = False

    def http_body(self) -> bytes:
        """The body of an HTTP response with this error."""
        return encode(self._json()) if self.text is None else self.text.encode()

    def events(self, response: Json) -> list[Json]:
        """The events that end a stream with this error. `response` is the reply that the stream began."""
        if self.dialect != "responses":
            return [self._json()]
        brief = {"code": self.error.get("code") or "server_error", "message": self.error["message"]}
        failed: Json = response | {"status": "failed", "error": brief, "output": [], "usage": None}
        return [{"type": "error", **self._json()}, {"type": "response.failed", "response": failed}]

    def _json(self) -> Json:
        if self.body is not None:
            return self.body
        if self.dialect == "anthropic":
            return {"type": "error", "error": self.error, "request_id": new_id("req_")}
        if self.dialect == "gemini":
            return {"error": {"code": self.status, **self.error}}
        return {"error": {"param": None, "code": None, **self.error}}


def provider_error(name: str, request: ModelRequest, reached: LimitReached) -> ErrorResponse:
    """The error called `name`, as the maker of the request's dialect would send it."""
    errors = _errors()[name]
    maker = "openai" if request.dialect in ("chat", "responses") else request.dialect
    table = errors.get(request.dialect) or errors.get(maker) or errors.get("any")
    if table is None:
        return provider_error(errors["like"], request, reached)
    milliseconds = math.ceil(reached.wait * 1000)
    filled = Template(json.dumps(table)).substitute(
        model=json.dumps(request.model)[1:-1],
        limit=reached.limit,
        used=reached.used,
        requested=reached.requested,
        milliseconds=milliseconds,
        seconds=f"{milliseconds / 1000:.3f}".rstrip("0").rstrip("."),
        whole_seconds=math.ceil(reached.wait),
        reset_time=math.ceil(time.time() + reached.wait),
        next_month=(date.today().replace(day=28) + timedelta(days=4)).replace(day=1),
    )
    return ErrorResponse(request.dialect, **json.loads(filled))


@cache
def _errors() -> dict[str, Json]:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
