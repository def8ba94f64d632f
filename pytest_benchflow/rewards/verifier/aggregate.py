"""Turning named rewards into the one that decides the outcome."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError, field_validator

from pytest_benchflow.core.errors import VerifierError
from pytest_benchflow.core.files import explain_invalid
from pytest_benchflow.core.reward_math import reaches, without_rounding_error

#: `all_pass` and `any_pass` count a named reward as a pass from here up.
PASS_MARK = 0.5


class _Policy(BaseModel):
    """The rule for combining named rewards, as a task or its `reward.json` gives it."""

    method: Literal["mean", "weighted_mean", "weighted_sum", "threshold", "all_pass", "any_pass"] = "mean"
    weights: dict[str, Annotated[float, Field(ge=0, allow_inf_nan=False, strict=True)]] | None = None
    threshold: float = Field(0.7, allow_inf_nan=False, strict=True)
    criteria: list[str] | None = None

    @field_validator("method", mode="before")
    @classmethod
    def _underscored(cls, method: Any) -> Any:
        return method.replace("-", "_") if isinstance(method, str) else method


def read_policy(declared: Mapping[str, Any]) -> _Policy:
    """Check a declared aggregate. Raises a `VerifierError` for one that cannot be used."""
    given = {key: value for key, value in declared.items() if value is not None}
    if "fallback" in given:
        given.setdefault("method", given["fallback"])
    try:
        return _Policy.model_validate(given)
    except ValidationError as error:
        raise _aggregate_error(explain_invalid(error)) from None


def aggregate(named: Mapping[str, float], declared: Mapping[str, Any]) -> tuple[float, str]:
    """Return the one reward, and a sentence on how it was made. With nothing declared, it is the mean."""
    policy = read_policy(declared)
    for key, names in (("weights", policy.weights), ("criteria", policy.criteria)):
        if names is not None and set(names) != set(named):
            raise _aggregate_error(
                f"its {key} are {_list_names(names)}, and the verifier gave {_list_names(named)}"
            )
    reward = _combine(named, policy)
    if not math.isfinite(reward):
        raise _aggregate_error("the result is not a finite number")
    how = f"the declared {policy.method}" if "method" in policy.model_fields_set else "the mean"
    return reward, f"The verifier gave no `reward`, so the reward is {how} of {_list_names(named)}."


def _combine(named: Mapping[str, float], policy: _Policy) -> float:
    if policy.method in ("all_pass", "any_pass"):
        quantifier = all if policy.method == "all_pass" else any
        return float(quantifier(reaches(value, PASS_MARK) for value in named.values()))
    if policy.method == "weighted_sum" and policy.weights is None:
        raise _aggregate_error("weighted_sum has no weights")
    weights = policy.weights if policy.weights and policy.method != "mean" else dict.fromkeys(named, 1.0)
    try:
        # Plain addition would leave ten weights of 0.1 just short of a pass.
        total = math.fsum(value * weights[name] for name, value in named.items())
        mean = total if policy.method == "weighted_sum" else total / math.fsum(weights.values())
    except (ArithmeticError, ValueError):
        raise _aggregate_error("its weights add up to zero, or the sum overflows") from None
    mean = without_rounding_error(mean)
    return float(reaches(mean, policy.threshold)) if policy.method == "threshold" else mean


def _list_names(names: Mapping[str, Any] | list[str]) -> str:
    return ", ".join(sorted(names))[:300].encode("utf-8", "replace").decode()


def _aggregate_error(cause: str) -> VerifierError:
    return VerifierError(
        f"The named rewards cannot be aggregated: {cause}. Mend the aggregate, or write a `reward` key.",
        kind="bad-reward",
    )
