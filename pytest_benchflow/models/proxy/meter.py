"""Pricing, counting and logging one rollout's model calls, and enforcing the caps on spending."""

import asyncio
from collections.abc import Callable
from pathlib import Path

from pytest_benchflow.core.call_log import CallLogWriter
from pytest_benchflow.core.config import RunSettings
from pytest_benchflow.core.errors import AgentError, BenchError, ConfigError, JobCapError
from pytest_benchflow.core.journal import Journal
from pytest_benchflow.core.model_call import ModelCall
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


class UsageMeter:
    """The running totals of one rollout's calls, and the writer of its log of calls.

    A call is added in the middle of its reply, so an error in storing it stops the rollout through `halt`.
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
        self._ledger_writes: set[asyncio.Task[None]] = set()

    def look_up_price(self, provider: Provider, model: str) -> "asyncio.Future[Price | None]":
        """Look up a model's price once, on a thread. Call it early, to have the price when it is needed."""
        key = (provider.priced_as, users_rates(provider, model), model)
        if key not in self._prices:
            self._prices[key] = asyncio.ensure_future(asyncio.to_thread(find_price, provider, model))
        return self._prices[key]

    def add(self, call: ModelCall, provider: Provider) -> None:
        """Price, count and log a call, which is on disk when this returns. Wait for its price first."""
        if call.usage and not call.continued_from:
            call.usage.cost_usd = self._cost(call, call.usage, provider)
        if call.usage or call.ok:
            self._add_to_totals(call, call.usage or Usage(calls=1))
        try:
            self._log.append(call.as_line())
        except OSError as cause:
            self._halt(_unrecorded_call_error(cause))

    async def flush(self) -> None:
        """Wait until every call added so far is in the job's ledger."""
        if self._ledger_writes:
            await asyncio.wait(self._ledger_writes)

    def check_agents_cap(self) -> None:
        """Raise if the rollout's agents have reached their own cap."""
        config = self._config
        spent = self.usage or Usage()
        if cap := _reached_cap(spent.cost_usd or 0, spent.total_tokens, config.max_cost, config.max_tokens):
            raise AgentError(f"The agent reached its cap of {cap}.", kind="agent-cap")

    async def check_may_spend(self, provider: Provider, model: str) -> None:
        """Raise if the job's cap is reached, or if a cap could not count an agent's call to `model`."""
        await self.flush()
        self.check_job_cap()
        # Shielded, because other calls wait for the same look-up, and this one's caller may hang up.
        if counts_against_cost_cap(self._config, "agent") and not await asyncio.shield(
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

    def _cost(self, call: ModelCall, usage: Usage, provider: Provider) -> float | None:
        if call.replayed:
            return 0.0
        price = self.look_up_price(provider, call.model).result()
        if price is None:
            return None
        cached_for_hour = count_at(call.response, "usage.cache_creation.ephemeral_1h_input_tokens")
        parts = call.usage_by_attempt or [usage]
        costs = [price(part, min(cached_for_hour, part.cache_write_tokens)) for part in parts]
        return None if None in costs else sum(cost or 0 for cost in costs)

    def _add_to_totals(self, call: ModelCall, usage: Usage) -> None:
        if call.purpose == "agent":
            self.usage = (self.usage or Usage()) + usage
            self._halt_if_cap_is_unenforceable(call)
        else:
            self.judge_usage = (self.judge_usage or Usage()) + usage
        if call.usage is None:
            self._journal.note("The endpoint gave no token counts for some calls, so usage is too low.")
        if self._ledger_dir and not call.continued_from:
            write = asyncio.create_task(self._add_to_ledger(self._ledger_dir, usage))
            self._ledger_writes.add(write)
            write.add_done_callback(self._ledger_writes.discard)

    async def _add_to_ledger(self, job_dir: Path, usage: Usage) -> None:
        try:
            await asyncio.to_thread(ledger.add_to_ledger, job_dir, usage.cost_usd or 0, usage.total_tokens)
        except BenchError as error:
            self._halt(error)
        except OSError as cause:
            self._halt(_unrecorded_call_error(cause))

    def _halt_if_cap_is_unenforceable(self, call: ModelCall) -> None:
        if not self._has_cap or call.continued_from:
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


def _unrecorded_call_error(cause: OSError) -> BenchError:
    return BenchError(f"A model call could not be recorded ({cause}). Check the disk.")


def _reached_cap(cost: float, tokens: int, max_cost: float | None, max_tokens: int | None) -> str | None:
    """A description of the cap that has been reached, or None."""
    if max_cost and cost >= max_cost:
        return f"${max_cost:g} (spent: ${cost:.4g})"
    if max_tokens and tokens >= max_tokens:
        return f"{max_tokens:,} tokens (spent: {tokens:,})"
    return None
