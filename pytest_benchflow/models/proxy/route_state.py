"""The proxy's state for one route, which all the calls made with that route's token share."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_benchflow.core.config import RunSettings
from pytest_benchflow.core.errors import BenchError
from pytest_benchflow.core.files import to_json_line
from pytest_benchflow.core.journal import Journal
from pytest_benchflow.core.model_call import ModelCall
from pytest_benchflow.core.token_sequences import NoTokenIdsError, token_problem, was_sampled_for_agent
from pytest_benchflow.models.dialects.failures import Failure
from pytest_benchflow.models.dialects.turn_cache import TurnCache
from pytest_benchflow.models.dialects.usage import token_details
from pytest_benchflow.models.dialects.wire import Dialect, ModelRequest, Purpose
from pytest_benchflow.models.providers.endpoints import Api, Endpoint
from pytest_benchflow.models.proxy.faults import FaultTracker, TurnEnding
from pytest_benchflow.models.proxy.meter import UsageMeter
from pytest_benchflow.models.proxy.model_choice import ModelChoice
from pytest_benchflow.models.proxy.recorded_secrets import hide_secrets
from pytest_benchflow.models.proxy.repairs import RequestRepairs
from pytest_benchflow.models.proxy.stalls import StallLimits
from pytest_benchflow.models.proxy.upstream_request import asking_for_token_ids, with_settings
from pytest_benchflow.models.proxy.waits import WaitLog

if TYPE_CHECKING:
    from pytest_benchflow.models.dialects.translate import Translation


@dataclass
class RouteState:
    """The state of a route: who calls on it, its endpoint, and what its calls have learned of that."""

    token: str = field(repr=False)
    endpoint: Endpoint
    role: str
    purpose: Purpose
    #: The task limits the agent's network, so the provider must not browse for it.
    offline: bool
    faults: FaultTracker
    repairs: RequestRepairs
    models: ModelChoice
    stalls: StallLimits

    # These belong to the rollout, and all its routes share them.
    config: RunSettings
    journal: Journal
    meter: UsageMeter
    #: Where the rollout shares the endpoint's status with the others of its job.
    status_dir: Path
    #: Stops the rollout, with an error as the reason.
    halt: Callable[[BenchError], None]

    #: Something was posted to it for the model, though perhaps nothing that the proxy could pass on.
    was_called: bool = False
    #: How long its caller last waited before it gave up on a call that the proxy was delaying.
    hung_up_after_sec: float | None = None
    #: Its chat replies have given their reasons for ending, so one without a reason was cut short.
    gives_finish_reasons: bool = False
    waits: WaitLog = field(default_factory=WaitLog)
    #: Whether an endpoint whose dialects were guessed turned out to speak a dialect. Absent until known.
    speaks_dialect: dict[Dialect, bool] = field(default_factory=dict)
    #: The reasoning that came with each translated tool call, by the call's id.
    reasoning_by_call: dict[str, Any] = field(default_factory=dict)
    turn_cache: TurnCache = field(default_factory=TurnCache)
    #: The tasks that are serving its requests, or None once its token has been revoked.
    serving: set[asyncio.Task[Any]] | None = field(default_factory=set)
    #: An error that the proxy itself raised during a call: a cap, a replay that diverged, or its own fault.
    proxy_error: BenchError | None = None

    def revoke(self) -> None:
        """Refuse the route's token from now on, and cut its calls in flight."""
        for task in self.serving or ():
            task.cancel()
        self.serving = None

    def api_for(self, caller_dialect: Dialect, model: str) -> Api:
        """The API to try first: the one in the caller's dialect, unless the endpoint is known to lack it."""
        if required := self.repairs.required_dialect(model):
            return self.endpoint.apis[required]
        if caller_dialect in self.endpoint.apis and self.speaks_dialect.get(caller_dialect, True):
            return self.endpoint.apis[caller_dialect]
        return self._default_api

    def fallback_api(self, caller_dialect: Dialect, failed_api: Api, failure: Failure) -> Api | None:
        """Another API to try after a failure, where it is still a guess which dialects the endpoint speaks.

        A call moves from the API in its own dialect to the default one. If that does not exist it moves back,
        and the endpoint is from then on taken to speak the caller's dialect.
        """
        own_api = self.endpoint.apis.get(caller_dialect)
        default_api = self._default_api
        if not self.endpoint.guessed or self.speaks_dialect.get(caller_dialect):
            return None
        if own_api is None or own_api == default_api:
            return None

        if failed_api == own_api:
            # Many servers have Chat Completions whole, and the other dialects in part or not at all.
            if failure.kind in ("not-found", "request"):
                return default_api
            if failure.kind == "auth" and default_api.credential.secret != own_api.credential.secret:
                return default_api
            return None
        if failure.kind == "not-found" and caller_dialect not in self.speaks_dialect:
            self.speaks_dialect[caller_dialect] = True
            return own_api
        return None

    def translate(self, request: ModelRequest, dialect: Dialect) -> "tuple[ModelRequest, Translation]":
        """A request in another dialect, and the translation that brings its reply back. This blocks."""
        from pytest_benchflow.models.dialects.translate import Translation

        translation = Translation(request, dialect, self.reasoning_by_call, self.turn_cache)
        body = translation.request_body(for_openai=self.endpoint.provider in ("openai", "azure"))
        return replace(request, dialect=dialect, body=body), translation

    def with_users_settings(self, request: ModelRequest) -> ModelRequest:
        """A request with the user's settings over it. Those are for agents, and not for judges or users."""
        sampling = self.config.sampling if self.purpose == "agent" else {}
        extra_body = self.config.extra_body if self.purpose == "agent" else {}
        request = replace(request, body=with_settings(request, sampling, extra_body))
        return (
            asking_for_token_ids(request) if self._needs_token_ids and request.dialect == "chat" else request
        )

    def log_call(self, call: ModelCall) -> None:
        """Complete the record of a call that has ended, and give it to the meter to count and store."""
        reply = call.response or {}
        call = call.model_copy(
            update={
                "role": self.role,
                "purpose": self.purpose,
                "provider": self.endpoint.provider,
                **token_details(reply),
            }
        )
        if self.journal.redactor.finds_secret_in(to_json_line(reply)):
            call.marked_response = hide_secrets(reply, self.journal.redactor, self.token)
        if call.usage and not call.replayed and self.models.main_model not in (None, call.model):
            self.journal.note(f"The role {self.role} also called the model {call.model}.")
        self.meter.add(call, self.endpoint.settings)
        if self._needs_token_ids and not call.replayed:
            self._halt_unless_tokens_are_whole(call)

    def unrecovered_fault(self, ending: TurnEnding = "stopped") -> BenchError | None:
        """The error that the route's caller is left with if it stops now. The proxy's own comes first."""
        return self.proxy_error or self.faults.unrecovered_fault(ending)

    def _halt_unless_tokens_are_whole(self, call: ModelCall) -> None:
        """Stop at the first reply that cannot be trained on, before the rest of the episode is paid for."""
        if was_sampled_for_agent(call) and (problem := token_problem(call)):
            self.proxy_error = NoTokenIdsError(
                f"The reply from {self._default_api.host} {problem}. Use a server that knows "
                "`return_token_ids`, such as vLLM or SGLang, or leave out --bench-token-ids."
            )
            self.halt(self.proxy_error)

    @property
    def _needs_token_ids(self) -> bool:
        return self.config.token_ids and self.purpose == "agent"

    @property
    def _default_api(self) -> Api:
        return next(iter(self.endpoint.apis.values()))
