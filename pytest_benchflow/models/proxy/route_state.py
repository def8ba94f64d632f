"""What one token opens, and what its calls learn about the endpoint."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pytest_benchflow.core.config import RunSettings
from pytest_benchflow.core.errors import BenchError
from pytest_benchflow.core.journal import Journal
from pytest_benchflow.models.dialects.usage import tokens_of, usage_of
from pytest_benchflow.models.dialects.wire import Dialect
from pytest_benchflow.models.providers.endpoints import Api, Endpoint
from pytest_benchflow.models.proxy.calls import Failure, ModelCall, Purpose
from pytest_benchflow.models.proxy.faults import FaultTracker
from pytest_benchflow.models.proxy.meter import UsageMeter


@dataclass
class RouteState:
    endpoint: Endpoint
    role: str
    purpose: Purpose
    watch: FaultTracker
    config: RunSettings
    journal: Journal
    accounts: UsageMeter
    halt: Callable[[BenchError], None]
    #: The task limits the agent's network, so the provider must not browse for it.
    offline: bool = False
    #: Whether a guessed endpoint turned out to speak a dialect.
    speaks: dict[Dialect, bool] = field(default_factory=dict)
    #: Fields that the endpoint does not take.
    refused: set[str] = field(default_factory=set)
    #: The reasoning that came with each translated tool call, by the call's id.
    thoughts: dict[str, Any] = field(default_factory=dict)
    #: A fault of the proxy's own, or a replay's.
    fault: BenchError | None = None

    def verdict(self) -> BenchError | None:
        return self.fault or self.watch.unrecovered()

    def api_for(self, spoken: Dialect) -> Api:
        apis = self.endpoint.apis
        own = spoken in apis and self.speaks.get(spoken, True)
        return apis[spoken] if own else next(iter(apis.values()))

    def other_api(self, spoken: Dialect, tried: Api, failure: Failure) -> Api | None:
        """Where to try next, at an endpoint whose dialects are still a guess."""
        own, first = self.endpoint.apis.get(spoken), next(iter(self.endpoint.apis.values()))
        if not self.endpoint.guessed or own in (None, first) or self.speaks.get(spoken):
            return None
        if tried == own:
            # Many servers have Chat Completions whole, and the other dialects in part or not at all.
            other_key = failure.kind == "auth" and first.credential.secret != tried.credential.secret
            return first if other_key or failure.kind in ("not-found", "request") else None
        if failure.kind == "not-found" and spoken not in self.speaks:
            self.speaks[spoken] = True
            return own
        return None

    def enter(self, call: ModelCall) -> None:
        """Count and log a call that has ended."""
        reply = call.response or {}
        own = {"role": self.role, "purpose": self.purpose, "provider": self.endpoint.provider}
        call = call.model_copy(update=own | tokens_of(reply) | {"usage": usage_of(call.dialect, reply)})
        if call.usage and not call.replayed and self.endpoint.model not in (None, call.model):
            self.journal.note(f"The role {self.role} also called the model {call.model}.")
        self.accounts.add(call, self.endpoint.settings)
