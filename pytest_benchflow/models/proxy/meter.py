"""Pricing, counting and logging one rollout's model calls, and enforcing the caps on spending."""

import asyncio
from collections.abc import Callable
from pathlib import Path

from pytest_benchflow.core.call_log import CallLogWriter
from pytest_benchflow.core.config import RunSettings
from pytest_benchflow.core.errors import AgentError, BenchError, ConfigError, JobCapError
from pytest_benchflow.core.journal import Journal
from pytest_benchflow.core.result import Usage
from pytest_benchflow.models.dialects.usage import count_at
from pytest_benchflow.models.providers.prices import (
    Price,
    counts_against_cost_cap,
    find_price,
    unknown_price_error,
    users_rates,
)
from pytest_benchflow.models.providers.table import Provider, Rates
from pytest_benchflow.models.proxy import ledger
from pytest_benchflow.models.proxy.calls import ModelCall


class UsageMeter:
    """The running totals of one rollout's calls, and the writer of its log of calls.

    Calls are processed in the background, so an error there stops the rollout through `halt`.
    """

    def __init__(
        self, config: RunSettings, journal: Journal, job_dir: Path | None, halt: Callable[[BenchError], None]
    ) -> None:
        #: The total of the agents' calls, and that of judges and simulated users. None before any call.
        self.usage: Usage | None = None
        self.judge_usage: Usage | None = None
        self._config = config
        self._journal = journal
        self._log = CallLogWriter(journal, compact=config.compact_calls)
        self._halt = halt
        #: Where the job's ledger is. Only a job with a cap has one.
        self._ledger_dir: Path | None = None
        if config.job_max_cost or config.job_max_tokens:
            self._ledger_dir = job_dir or journal.folder
        self._has_cap = bool(self._ledger_dir or config.max_cost or config.max_tokens)
        self._prices: dict[tuple[str | None, Rates | None, str], asyncio.Future[Price | None]] = {}
        self._processing: asyncio.Task[None] | None = None

    def look_up_price(self, provider: Provider, model: str) -> "asyncio.Future[Price | None]":
        """Look up a model's price once, on a thread. Call it early, to have the price when it is needed."""
        key = (provider.priced_as, users_rates(provider, model), model)
        if key not in self._prices:
            self._prices[key] = asyncio.ensure_future(asyncio.to_thread(find_price, provider, model))
        return self._prices[key]

    def add(self, call: ModelCall, provider: Provider) -> None:
        """Price, count and log a call in the background, after those before it."""
        self._processing = asyncio.create_task(self._process(call, provider, self._processing))

    async def flush(self) -> None:
        """Wait until every call added so far has been counted and logged."""
        if self._processing:
            await asyncio.shield(self._processing)

    async def check_caps(self, provider: Provider, model: str) -> None:
        """Raise if an agent may not send a call to `model`: a cap is reached, or could not count the call."""
        if not self._has_cap:
            return
        await self.flush()
        config = self._config
        spent = self.usage or Usage()
        if cap := _reached_cap(spent.cost_usd or 0, spent.total_tokens, config.max_cost, config.max_tokens):
            raise AgentError(f"The agent reached its cap of {cap}.", kind="agent-cap")
        self.check_job_cap()
        # Shielded, because other calls wait for the same look-up, and this one's caller may hang up.
        if counts_against_cost_cap(config, "agent") and not await asyncio.shield(
            self.look_up_price(provider, model)
        ):
            raise unknown_price_error(model)

    def check_job_cap(self) -> None:
        """Raise `JobCapError` if the job's rollouts together have reached its cap."""
        if not self._ledger_dir:
            return
        config = self._config
        spent = ledger.read_ledger(self._ledger_dir)
        if cap := _reached_cap(spent.cost_usd, spent.tokens, config.job_max_cost, config.job_max_tokens):
            raise JobCapError(f"The job reached its cap of {cap}. Raise the cap, and pass --bench-resume.")

    async def _process(
        self, call: ModelCall, provider: Provider, previous: "asyncio.Task[None] | None"
    ) -> None:
        if previous:
            await previous
        try:
            if call.usage:
                call.usage.cost_usd = await self._cost(call, call.usage, provider)
            if call.usage or call.ok:
                await self._add_to_totals(call, call.usage or Usage(calls=1))
            self._log.append(call.as_line())
        except BenchError as error:
            self._halt(error)
        except OSError as cause:
            self._halt(BenchError(f"A model call could not be recorded ({cause}). Check the disk."))

    async def _cost(self, call: ModelCall, usage: Usage, provider: Provider) -> float | None:
        if call.replayed:
            return 0.0
        price = await self.look_up_price(provider, call.model)
        if price is None:
            return None
        cached_for_hour = count_at(call.response, "usage.cache_creation.ephemeral_1h_input_tokens")
        parts = call.usage_by_attempt or [usage]
        costs = [price(part, min(cached_for_hour, part.cache_write_tokens)) for part in parts]
        return None if None in costs else sum(cost or 0 for cost in costs)

    async def _add_to_totals(self, call: ModelCall, usage: Usage) -> None:
        if call.purpose == "agent":
            self.usage = (self.usage or Usage()) + usage
            self._halt_if_cap_is_unenforceable(call)
        else:
            self.judge_usage = (self.judge_usage or Usage()) + usage
        if call.usage is None:
            self._journal.note("The endpoint gave no token counts for some calls, so usage is too low.")
        if self._ledger_dir:
            await asyncio.to_thread(
                ledger.add_to_ledger, self._ledger_dir, usage.cost_usd or 0, usage.total_tokens
            )

    def _halt_if_cap_is_unenforceable(self, call: ModelCall) -> None:
        if not self._has_cap:
            return
        if call.usage is None:
            self._halt(
                ConfigError("The endpoint reports no token counts, so no cap can be kept. Drop the cap.")
            )
        elif call.usage.cost_usd is None and counts_against_cost_cap(self._config, call.purpose):
            self._halt(
                ConfigError(
                    f"The token counts of a call to {call.model} contradict each other, so it has no cost, "
                    "and a cap on cost cannot be kept. Cap tokens instead."
                )
            )


def _reached_cap(cost: float, tokens: int, max_cost: float | None, max_tokens: int | None) -> str | None:
    """A description of the cap that has been reached, or None."""
    if max_cost and cost >= max_cost:
        return f"${max_cost:g} (spent: ${cost:.4g})"
    if max_tokens and tokens >= max_tokens:
        return f"{max_tokens:,} tokens (spent: {tokens:,})"
    return None
