"""The model proxy as a rollout sees it: `ModelProxy`, and the routes that it gives out.

A sandbox never holds a provider's key, only a route's token, which stops working when the proxy closes.
"""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_benchflow.core.config import RunSettings
from pytest_benchflow.core.continuation import EarlierLogs
from pytest_benchflow.core.errors import BenchError
from pytest_benchflow.core.journal import Journal
from pytest_benchflow.core.result import ContinuedCalls, ProviderWait, Usage
from pytest_benchflow.models.proxy.access import ModelAccess
from pytest_benchflow.models.proxy.recording_key import RecordingKey
from pytest_benchflow.models.proxy.waits import waits_by_cause

if TYPE_CHECKING:
    from pytest_benchflow.models.dialects.wire import Purpose
    from pytest_benchflow.models.providers.endpoints import Endpoint
    from pytest_benchflow.models.proxy.faults import TurnEnding
    from pytest_benchflow.models.proxy.gateway import Gateway
    from pytest_benchflow.models.proxy.route_state import RouteState


@dataclass(frozen=True)
class Route:
    """One caller's access to a model: it sends `token`, in any dialect, to `port` on the host's loopback."""

    token: str = field(repr=False)
    port: int
    #: The name to ask for. None leaves it to the agent.
    model: str | None
    #: Whether a call is in flight.
    busy: Callable[[], bool]
    #: How many calls have had a whole reply.
    answered: Callable[[], int] = lambda: 0
    #: The fault that the caller's conversation has met and not recovered from.
    fault: Callable[[], BenchError | None] = lambda: None
    #: Sleeps for so many seconds, not counting those that the caller's calls wait for the provider.
    sleep_besides_waits: Callable[[float], Awaitable[None]] = asyncio.sleep
    #: Makes the token stop working, and cuts its calls in flight.
    revoke: Callable[[], None] = lambda: None
    #: What the agent is to take its endpoint for. In a replay, that is the recorded one.
    access: ModelAccess = field(default_factory=ModelAccess)


class ModelProxy:
    """The proxy through which one rollout's agents, judges and simulated users call their models.

    It imports no HTTP library and listens nowhere until it is first needed, when it starts a `Gateway`.
    `key` and `task_path` name the rollout's recording, and `earlier_logs` answer the calls that they can.
    """

    def __init__(
        self,
        config: RunSettings,
        journal: Journal,
        *,
        job_dir: Path | None,
        key: str,
        task_path: Path | None = None,
        earlier_logs: EarlierLogs | None = None,
    ) -> None:
        self._config = config
        self._journal = journal
        self._job_dir = job_dir
        self._recording_key = RecordingKey(key, task_path)
        self._earlier_logs = earlier_logs
        self._gateway: Gateway | None = None
        self._start_lock = asyncio.Lock()
        self._halted = asyncio.Event()
        self._halt_reason: BenchError | None = None

    @property
    def usage(self) -> Usage | None:
        """The total of the agents' calls. It is complete once the proxy has closed."""
        return self._gateway.meter.usage if self._gateway else None

    @property
    def judge_usage(self) -> Usage | None:
        """The total of the calls of judges and simulated users."""
        return self._gateway.meter.judge_usage if self._gateway else None

    @property
    def continued(self) -> ContinuedCalls | None:
        """The calls that earlier ones answered, where others could go to the model. Complete once closed."""
        continued = self._gateway.continued if self._gateway else None
        return continued if continued and (continued.calls or continued.went_live_at) else None

    @property
    def provider_waits(self) -> list[ProviderWait]:
        """The time that all the calls lost to their providers, by cause."""
        return waits_by_cause(route.waits for route in self._routes())

    @property
    def other_models(self) -> list[str]:
        """The models other than the chosen ones that answered in the agents' main conversations."""
        return sorted({model for route in self._routes("agent") for model in route.models.other_models})

    @property
    def was_called(self) -> bool:
        """Whether any agent has tried to call its model."""
        return any(route.was_called for route in self._routes("agent"))

    @property
    def reached_model(self) -> bool:
        """Whether a call of any agent's main conversation has reached its model."""
        return any(route.faults.reached_model() for route in self._routes("agent"))

    async def route(
        self,
        endpoint: "Endpoint",
        role: str,
        *,
        purpose: "Purpose" = "agent",
        offline: bool = False,
        time_limit_sec: float | None = None,
    ) -> Route:
        """Open a route to `endpoint` for `role`. With `offline`, the provider's web tools are withheld.

        `time_limit_sec` is the caller's own, which bounds how long a silent call is waited for.
        """
        gateway = await self._running_gateway()
        if purpose == "agent":
            await self.check_job_cap()
        token = f"sk-bench-{secrets.token_hex(20)}"
        self._journal.redactor.add(token)
        state = await gateway.add_route(token, endpoint, role, purpose, offline, time_limit_sec)
        return Route(
            token=token,
            port=gateway.port,
            model=endpoint.model,
            busy=state.faults.busy,
            answered=lambda: state.faults.answer_count,
            fault=state.unrecovered_fault,
            sleep_besides_waits=state.waits.sleep_besides_waits,
            revoke=state.revoke,
            access=gateway.recorded_access(role) or ModelAccess.of(endpoint),
        )

    def start_imports(self) -> None:
        """Begin the first route's imports on a thread. They take as long as a sandbox does to start."""
        if self._gateway is None:
            asyncio.get_running_loop().run_in_executor(None, _import_gateway)

    async def check_job_cap(self) -> None:
        """Raise if the job's cap is spent, before anything is built for this rollout."""
        only_rebuilds = self._earlier_logs is not None and not self._earlier_logs.live
        if (self._config.job_max_cost or self._config.job_max_tokens) and not only_rebuilds:
            gateway = await self._running_gateway()
            gateway.meter.check_job_cap()

    def check_log_was_followed(self) -> None:
        """Raise if the agents were to rebuild their state from a log, and have ended before its end."""
        if self._gateway:
            self._gateway.check_log_was_followed()

    async def wait_for_halt(self) -> BenchError:
        """Wait until the proxy finds that the rollout must stop at once, and return the reason."""
        await self._halted.wait()
        assert self._halt_reason
        return self._halt_reason

    def unrecovered_fault(self, role: str, ending: "TurnEnding" = "stopped") -> BenchError | None:
        """The reason for a halt, or else the fault that the role's conversation has not recovered from.

        It is known even where the agent hid the fault, or reported it as something else.
        """
        if self._halt_reason:
            return self._halt_reason
        return self._gateway.unrecovered_fault(role, ending) if self._gateway else None

    async def close(self, *, finished: bool = True) -> None:
        """Stop the proxy. The calls of a rollout that was not `finished` replace no earlier recording."""
        if self._gateway:
            await self._gateway.close(finished)

    def _routes(self, purpose: "Purpose | None" = None) -> "list[RouteState]":
        routes = self._gateway.routes if self._gateway else []
        return [route for route in routes if purpose in (None, route.purpose)]

    def _halt(self, reason: BenchError) -> None:
        self._halt_reason = self._halt_reason or reason
        self._halted.set()

    async def _running_gateway(self) -> "Gateway":
        async with self._start_lock:
            if self._gateway is None:
                gateway_class = await asyncio.to_thread(_import_gateway)
                self._gateway = gateway_class(
                    self._config,
                    self._journal,
                    self._job_dir,
                    self._recording_key,
                    self._earlier_logs,
                    self._halt,
                )
                await self._gateway.start()
        return self._gateway


def _import_gateway() -> "type[Gateway]":
    """Import the gateway and its HTTP libraries. It is slow, so it runs on a thread."""
    from pytest_benchflow.models.proxy.gateway import Gateway

    return Gateway
