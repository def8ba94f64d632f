"""The proxy of one rollout. The sandbox holds only a token for it, which dies when the proxy closes."""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_benchflow.core.config import RunSettings
from pytest_benchflow.core.errors import BenchError
from pytest_benchflow.core.journal import Journal
from pytest_benchflow.core.result import Usage

if TYPE_CHECKING:
    from pytest_benchflow.models.providers.endpoints import Endpoint
    from pytest_benchflow.models.proxy.calls import Purpose
    from pytest_benchflow.models.proxy.gateway import Gateway


@dataclass(frozen=True)
class Route:
    """A way to a model, in any dialect, at `port` on the host's loopback."""

    token: str = field(repr=False)
    port: int
    #: The name to ask for. None leaves it to the agent.
    model: str | None
    #: Whether a call is in flight.
    busy: Callable[[], bool]
    #: How many calls have had a whole reply.
    answered: Callable[[], int] = lambda: 0
    #: The fault that the last call ended in.
    fault: Callable[[], BenchError | None] = lambda: None


class ModelProxy:
    """It loads nothing and listens nowhere until the first route. `key` names the rollout's recording."""

    def __init__(self, config: RunSettings, journal: Journal, *, job_dir: Path | None, key: str) -> None:
        self._config, self._journal, self._job_dir, self._key = config, journal, job_dir, key
        self._gateway: Gateway | None = None
        self._starting = asyncio.Lock()
        self._halted = asyncio.Event()
        self._reason: BenchError | None = None

    @property
    def usage(self) -> Usage | None:
        """The agents' calls. It is complete once the proxy has closed."""
        return self._gateway.accounts.usage if self._gateway else None

    @property
    def judge_usage(self) -> Usage | None:
        """The calls of judges and simulated users."""
        return self._gateway.accounts.judge_usage if self._gateway else None

    async def route(
        self, endpoint: "Endpoint", role: str, *, purpose: "Purpose" = "agent", offline: bool = False
    ) -> Route:
        gateway = await self._started()
        if purpose == "agent":
            gateway.accounts.check_job_cap()
        token = f"sk-bench-{secrets.token_hex(20)}"
        self._journal.redactor.add(token)
        lane = await gateway.open(token, endpoint, role, purpose, offline)
        return Route(
            token, gateway.port, endpoint.model, lane.watch.busy, lambda: lane.watch.answers, lane.verdict
        )

    def load_meanwhile(self) -> None:
        """Begin the imports of the first route, which take as long as a sandbox does to start."""
        if self._gateway is None:
            asyncio.get_running_loop().run_in_executor(None, _gateway_class)

    async def check_job_cap(self) -> None:
        """Raise if the job's cap is spent, before anything is built for this rollout."""
        if self._config.job_max_cost or self._config.job_max_tokens:
            (await self._started()).accounts.check_job_cap()

    async def halted(self) -> BenchError:
        """Resolves, with the reason, when the rollout must stop now."""
        await self._halted.wait()
        assert self._reason
        return self._reason

    def unrecovered(self, role: str) -> BenchError | None:
        """What the role's conversation last met, if that was no answer, whatever its agent made of it."""
        return self._reason or (self._gateway.unrecovered(role) if self._gateway else None)

    async def close(self, *, finished: bool = True) -> None:
        """The calls of a rollout that was not `finished` do not replace an earlier recording."""
        if self._gateway:
            await self._gateway.close(finished)

    def _halt(self, reason: BenchError) -> None:
        self._reason = self._reason or reason
        self._halted.set()

    async def _started(self) -> "Gateway":
        async with self._starting:
            if self._gateway is None:
                gateway = (await asyncio.to_thread(_gateway_class))(
                    self._config, self._journal, self._job_dir, self._key, self._halt
                )
                self._gateway = gateway
                await gateway.start()
        return self._gateway


def _gateway_class() -> "type[Gateway]":
    from pytest_benchflow.models.proxy.gateway import Gateway
    from pytest_benchflow.models.proxy.upstream import load_http_client

    load_http_client()
    return Gateway
