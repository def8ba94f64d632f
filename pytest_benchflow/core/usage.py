"""The tokens and cost of model calls, and their sums."""

from collections.abc import Iterable
from typing import Annotated

from pydantic import BaseModel, Field

Finite = Annotated[float, Field(allow_inf_nan=False)]


class Usage(BaseModel):
    """The tokens and cost of model calls, as the proxy counted them.

    `input_tokens` includes both kinds of cached token.
    """

    calls: int = 0
    input_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    output_tokens: int = 0
    #: None when any call's price is unknown.
    cost_usd: Finite | None = None

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        """The sum of both. Its cost is unknown if that of either is, unless that one is empty."""
        counts = {name: count + getattr(other, name) for name, count in self if name != "cost_usd"}
        costs = [part.cost_usd for part in (self, other) if part != Usage()]
        if not costs or None in costs:
            return Usage(**counts)
        return Usage(**counts, cost_usd=sum(cost for cost in costs if cost is not None))

    def __sub__(self, part: "Usage") -> "Usage":
        """What is left without a part of it."""
        counts = {name: max(0, count - getattr(part, name)) for name, count in self if name != "cost_usd"}
        if self.cost_usd is None:
            return Usage(**counts)
        return Usage(**counts, cost_usd=max(0.0, round(self.cost_usd - (part.cost_usd or 0), 12)))


def total_usage(usages: Iterable[Usage | None]) -> Usage | None:
    """The sum of the usages, or None where there are none. Its cost is unknown where any part's is."""
    parts = [usage for usage in usages if usage]
    return sum(parts, Usage()) if parts else None
