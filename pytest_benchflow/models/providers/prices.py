"""Finding what a model call cost: from the user's rates, else genai-prices, else our `prices.toml`.

The library's whole table takes 75 MB and half a second, so another process picks out one model's entry,
which is then cached. Everything here may block.
"""

import pickle
import re
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache, partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from pytest_benchflow.core.cache import cache_dir
from pytest_benchflow.core.config import RunSettings
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.files import parse_toml, read_text, write_atomically
from pytest_benchflow.core.names import short_hash
from pytest_benchflow.core.result import Usage
from pytest_benchflow.models.dialects.wire import Purpose
from pytest_benchflow.models.providers.table import Provider, Rates, matches_any

#: Gives the dollars for a call, from its usage and how many of its tokens were cached for an hour.
Price = Callable[[Usage, int], float | None]

_LOOK_UP_SCRIPT = """
import pickle, sys, genai_prices
provider, model = sys.argv[1:]
try:
    entry = genai_prices.calc_price(genai_prices.Usage(), model, provider_id=provider or None).model
except LookupError:
    entry = None
sys.stdout.buffer.write(pickle.dumps(entry))
"""
#: Stands for the provider where any that has the model will do.
ANY_PROVIDER = ""
#: Claude Code's mark for a larger context, as in `claude-opus-5-6[1m]`. It is no part of the model's name.
_CONTEXT_MARK = re.compile(r"\[\w+\]$")
_lock = threading.Lock()


class _SourcedRates(BaseModel):
    """An entry of `prices.toml`: the rates of a model that genai-prices lacks, and where they come from."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    models: list[str]
    #: The providers that charge these rates, by their ids in genai-prices.
    providers: list[str]
    rates: Rates
    source: str
    #: The provider's own price list was not seen.
    inferred: bool


def find_price(provider: Provider, model: str) -> Price | None:
    """The function that prices a model's calls, or None if its price is unknown. The user's rates win."""
    if rates := users_rates(provider, model):
        return partial(_cost_at_rates, rates)
    if entry := listed_entry(provider, model):
        return partial(_cost_as_listed, entry)
    for own in _own_prices():
        charged_here = provider.priced_as in (ANY_PROVIDER, *own.providers)
        if charged_here and matches_any(_listed_name(provider, model), own.models):
            return partial(_cost_at_rates, own.rates)
    return None


def users_rates(provider: Provider, model: str) -> Rates | None:
    """The rates that the user gave for a model in a file for `--bench-providers`, if any."""
    return provider.prices.get(model) or provider.prices.get(_CONTEXT_MARK.sub("", model))


def listed_entry(provider: Provider, model: str) -> Any:
    """A model's entry in genai-prices, or None if it has none."""
    if provider.priced_as is None:
        return None
    with _lock:
        return _look_up(provider.priced_as, _listed_name(provider, model))


def counts_against_cost_cap(config: RunSettings, purpose: Purpose) -> bool:
    """Whether calls of this purpose need a price. Only a job's cap counts judges and simulated users."""
    if config.replays_only:
        return False
    return bool(config.job_max_cost or (config.max_cost and purpose == "agent"))


def unknown_price_error(model: str, purpose: Purpose = "agent") -> ConfigError:
    """The error for a cap on cost with a model whose price is unknown."""
    other_model = {
        "agent": "name another --model",
        "judge": "name another --bench-judge-model",
        "user": "give the task's simulated user another model",
    }[purpose]
    return ConfigError(
        f"The price of {model} is unknown, so a cap on cost cannot be kept. "
        f"Give its rates in a file for --bench-providers, {other_model}, or cap tokens instead."
    )


def _listed_name(provider: Provider, model: str) -> str:
    """The name under which price lists know a model."""
    model = _CONTEXT_MARK.sub("", model)
    return model.rpartition("/")[2] if provider.priced_as == ANY_PROVIDER else model


@cache
def _own_prices() -> list[_SourcedRates]:
    file = Path(__file__).with_name("prices.toml")
    return [_SourcedRates.model_validate(entry) for entry in parse_toml(read_text(file), file)["price"]]


@cache
def _look_up(provider: str, model: str) -> Any:
    """A model's entry in genai-prices, or None: from the cache, or else looked up in another process."""
    import genai_prices

    file = cache_dir("prices") / short_hash(f"{genai_prices.__version__} {provider} {model}", 24)
    with suppress(OSError, EOFError, pickle.UnpicklingError):
        return pickle.loads(file.read_bytes())
    try:
        command = [sys.executable, "-P", "-c", _LOOK_UP_SCRIPT, provider, model]
        data = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout
    except (OSError, ValueError, subprocess.SubprocessError):
        return None
    write_atomically(file, data)
    return pickle.loads(data)


def _cost_at_rates(rates: Rates, usage: Usage, cached_for_hour: int) -> float:
    for_hour = 0 if rates.cache_write_1h is None else min(cached_for_hour, usage.cache_write_tokens)
    cached = [
        (usage.cache_read_tokens, rates.cache_read),
        (usage.cache_write_tokens - for_hour, rates.cache_write),
        (for_hour, rates.cache_write_1h),
    ]
    # `input_tokens` includes the cached ones, so those add only the difference between the rates.
    surcharge = sum(count * (rate - rates.input) for count, rate in cached if rate is not None)
    return (usage.input_tokens * rates.input + surcharge + usage.output_tokens * rates.output) / 1e6


def _cost_as_listed(entry: Any, usage: Usage, cached_for_hour: int) -> float | None:
    import genai_prices

    counts = usage.model_dump(exclude={"calls", "cost_usd"})
    if cached_for_hour:
        counts["cache_write_1h_tokens"] = cached_for_hour
    try:
        prices = entry.get_prices(datetime.now(UTC))
        return float(prices.calc_price(genai_prices.Usage(**counts))["total_price"])
    except ValueError:  # The endpoint's counts contradict each other.
        return None
