"""Changing a request so that its endpoint accepts it, and learning from the endpoint's errors how."""

from dataclasses import replace

from pytest_benchflow.core.config import RunSettings
from pytest_benchflow.models.dialects import failures
from pytest_benchflow.models.dialects.failures import Failure
from pytest_benchflow.models.dialects.wire import Json, ModelRequest
from pytest_benchflow.models.providers.endpoints import Endpoint
from pytest_benchflow.models.proxy.upstream_request import merged_fields

#: Fields that an agent chose with its maker's models in mind, which a translated call can do without.
_OPTIONAL_FIELDS = (
    "temperature",
    "top_p",
    "top_k",
    "parallel_tool_calls",
    "include",
    "max_tokens",
    "max_completion_tokens",
    "max_output_tokens",
    "thinking",
)
#: Fields that set the reasoning effort. They are optional too, unless the user chose an effort.
_EFFORT_FIELDS = ("reasoning_effort", "reasoning", "output_config", "thinkingConfig")


class RequestRepairs:
    """The changes that one route's requests need before its endpoint accepts them."""

    def __init__(self, endpoint: Endpoint, config: RunSettings) -> None:
        self._endpoint = endpoint
        self._config = config
        #: Fields that the endpoint refused, which later requests leave out.
        self._refused_fields: set[str] = set()

    def apply(self, request: ModelRequest, *, translated: bool) -> ModelRequest:
        """The request as it should be sent, before the user's settings go over it. It is not edited.

        Top-level values that need no change are the same objects as in `request`, which is how the proxy
        tells cheaply that it can send the caller's own bytes.
        """
        changes: Json = dict.fromkeys(self._refused_fields)
        if request.dialect == "gemini" and changes:
            changes = {"generationConfig": changes}
        if request.dialect == "chat" and request.stream:
            changes.setdefault("stream_options", {"include_usage": True})
        return replace(request, body=merged_fields(request.body, changes))

    def learn(self, sent: ModelRequest, failure: Failure, *, translated: bool) -> str | None:
        """Find a change that may cure `failure`, which `apply` makes from now on.

        Returns a note for the result if there is one, and the call is then prepared and sent again at once.
        The proxy stops when that gives the same request as before.
        """
        if failure.kind not in ("request", "overflow"):
            return None
        droppable = ["stream_options"]
        if translated:
            droppable += _OPTIONAL_FIELDS
            if not self._config.effort:
                droppable += _EFFORT_FIELDS
            if sent.dialect == "anthropic":
                droppable.remove("max_tokens")  # Anthropic requires it.
        sent_fields = sent.body.get("generationConfig", {}) if sent.dialect == "gemini" else sent.body
        name = failures.first_field_named(
            failure.message, [name for name in droppable if name in sent_fields]
        )
        if name is None:
            return None
        self._refused_fields.add(name)
        return f"The endpoint refused the field {name}, so the proxy stopped adding it."

    def reply_received(self, sent: ModelRequest, reply: Json) -> None:
        """Take from a whole reply, in the endpoint's dialect, what later requests must give back."""
