"""One rollout's calls: priced, counted, logged, and held against the caps."""

import asyncio
from collections.abc import Callable
from pathlib import Path

from pytest_benchflow.core import layout
from pytest_benchflow.core.config import RunSettings
from pytest_benchflow.core.errors import AgentError, BenchError, ConfigError, JobCapError
from pytest_benchflow.core.journal import Journal
from pytest_benchflow.core.result import Usage
from pytest_benchflow.models.dialects.usage import count_at
from pytest_benchflow.models.providers.prices import Price, find_price, unpriced
from pytest_benchflow.models.providers.table import Provider
from pytest_benchflow.models.proxy import ledger
from pytest_benchflow.models.proxy.calls import ModelCall


class UsageMeter:
    def __init__(
        self, config: RunSettings, journal: Journal, job_dir: Path | None, halt: Callable[[BenchError], None]
    ) -> None:
        self.usage: Usage | None = None
        self.judge_usage: Usage | None = None
        self._config, self._journal, self._halt = config, journal, halt
        self._job_dir = (job_dir or journal.folder) if config.job_max_cost or config.job_max_tokens else None
        self._capped = bool(self._job_dir or config.max_cost or config.max_tokens)
        self._prices: dict[tuple[str | None, str], asyncio.Future[Price | None]] = {}
        self._last_entry: asyncio.Task[None] | None = None

    def price(self, provider: Provider, model: str) -> "asyncio.Future[Price | None]":
        """Starts to look it up, so that it is known before it is needed."""
        key = (provider.priced_as, model)
        if key not in self._prices:
            self._prices[key] = asyncio.ensure_future(asyncio.to_thread(find_price, provider, model))
        return self._prices[key]

    def add(self, call: ModelCall, provider: Provider) -> None:
        """Enter a call in the background, after those before it."""
        self._last_entry = asyncio.create_task(self._enter(call, provider, self._last_entry))

    async def settled(self) -> None:
        if self._last_entry:
            await asyncio.shield(self._last_entry)

    async def check_caps(self) -> None:
        """Raise if the agent may start no further call."""
        if not self._capped:
            return
        await self.settled()
        spent = self.usage or Usage()
        if cap := _reached(
            spent.cost_usd or 0, spent.total_tokens, self._config.max_cost, self._config.max_tokens
        ):
            raise AgentError(f"The agent reached its cap of {cap}.", kind="agent-cap")
        self.check_job_cap()

    def check_job_cap(self) -> None:
        if self._job_dir:
            spent, config = ledger.read_ledger(self._job_dir), self._config
            if cap := _reached(spent.cost_usd, spent.tokens, config.job_max_cost, config.job_max_tokens):
                raise JobCapError(
                    f"The job reached its cap of {cap}. Raise the cap, and pass --bench-resume."
                )

    async def _enter(self, call: ModelCall, provider: Provider, earlier: "asyncio.Task[None] | None") -> None:
        if earlier:
            await earlier
        try:
            if call.usage:
                call.usage.cost_usd = await self._cost(call, call.usage, provider)
            if call.usage or call.ok:
                await self._count(call, call.usage or Usage(calls=1))
            self._journal.append(layout.MODEL_CALLS, call.model_dump())
        except BenchError as error:
            self._halt(error)
        except OSError as cause:
            self._halt(BenchError(f"A model call could not be recorded ({cause}). Check the disk."))

    async def _cost(self, call: ModelCall, usage: Usage, provider: Provider) -> float | None:
        if call.replayed:
            return 0.0
        price = await self.price(provider, call.model)
        return price and price(
            usage, count_at(call.response, "usage.cache_creation.ephemeral_1h_input_tokens")
        )

    async def _count(self, call: ModelCall, usage: Usage) -> None:
        if call.purpose != "agent":
            self.judge_usage = (self.judge_usage or Usage()) + usage
        else:
            self.usage = (self.usage or Usage()) + usage
            by_cost = self._config.max_cost or self._config.job_max_cost
            if self._capped and call.usage is None:
                self._halt(
                    ConfigError("The endpoint reports no token counts, so no cap can be kept. Drop the cap.")
                )
            elif by_cost and usage.cost_usd is None:
                self._halt(unpriced(call.model))
        if call.usage is None:
            self._journal.note("The endpoint gave no token counts for some calls, so usage is too low.")
        if self._job_dir:
            await asyncio.to_thread(
                ledger.add_to_ledger, self._job_dir, usage.cost_usd or 0, usage.total_tokens
            )


def _reached(cost: float, tokens: int, max_cost: float | None, max_tokens: int | None) -> str | None:
    if max_cost and cost >= max_cost:
        return f"${max_cost:g} (spent: ${cost:.4g})"
    return f"{max_tokens:,} tokens (spent: {tokens:,})" if max_tokens and tokens >= max_tokens else None
