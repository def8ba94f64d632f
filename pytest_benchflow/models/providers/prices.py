"""Finding what a model call cost, from the user's rates or from genai-prices.

That library's whole table takes 75 MB and half a second, so another process picks out one model's entry,
which is then cached. Everything here may block.
"""

import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache, partial
from typing import Any

from pytest_benchflow.core.cache import cache_dir
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.files import write_atomically
from pytest_benchflow.core.names import short_hash
from pytest_benchflow.core.result import Usage
from pytest_benchflow.models.providers.table import Provider, Rates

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
_lock = threading.Lock()


def find_price(provider: Provider, model: str) -> Price | None:
    """The function that prices a model's calls, or None if its price is unknown. The user's rates win."""
    if model in provider.prices:
        return partial(_cost_at_rates, provider.prices[model])
    if provider.priced_as is None:
        return None
    if provider.priced_as == ANY_PROVIDER:
        model = model.rpartition("/")[2]
    with _lock:
        entry = _listed_entry(provider.priced_as, model)
    return partial(_cost_as_listed, entry) if entry else None


def unknown_price_error(model: str) -> ConfigError:
    """The error for a cap on cost with a model whose price is unknown."""
    return ConfigError(
        f"The price of {model} is unknown, so a cap on cost cannot be kept. "
        "Give its rates in a file for --bench-providers, name another --model, or cap tokens instead."
    )


@cache
def _listed_entry(provider: str, model: str) -> Any:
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
    cached = [(usage.cache_read_tokens, rates.cache_read), (usage.cache_write_tokens, rates.cache_write)]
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
