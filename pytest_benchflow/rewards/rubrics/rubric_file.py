"""A judge's rubric: its criteria, and how their scores become one."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import AliasChoices, Field, model_validator

from pytest_benchflow.core.config import Positive, Settings
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.files import parse_toml, read_text
from pytest_benchflow.core.result import Finite
from pytest_benchflow.rewards.rubrics.rubric import weighted_mean

#: A criterion passes at this share of its scale.
PASS_MARK = 0.5


class Criterion(Settings):
    description: str = Field(min_length=1)
    type: Literal["binary", "likert", "numeric"] = "binary"
    name: str | None = None
    points: int = Field(5, ge=2)
    min: Finite = 0.0
    max: Finite = 100.0
    weight: Finite = Field(1.0, ge=0)
    files: list[str] = []
    #: Only recorded.
    space: str = "output"

    def __init__(self, /, *first: Any, **values: Any) -> None:
        """The fields may also be given in their order."""
        super().__init__(**dict(zip(type(self).model_fields, first, strict=False)), **values)

    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    @model_validator(mode="before")
    @classmethod
    def _from_json_spelling(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        values = dict(values)
        title, match, id_ = (values.pop(key, None) for key in ("title", "match_criteria", "id"))
        spelled = {
            "description": match or values.get("description") or title,
            "name": id_ or values.get("name") or title,
        }
        spelled["files"] = values.pop("deliverables", None) or values.get("files")
        return {**values, **{key: value for key, value in spelled.items() if value is not None}}

    @model_validator(mode="after")
    def _has_range(self) -> Self:
        if self.max <= self.min:
            raise ValueError("`max` must be above `min`")
        return self

    @property
    def id(self) -> str:
        return self.name or self.description[:40]

    @property
    def scale(self) -> tuple[float, float]:
        return {"binary": (0, 1), "likert": (1, self.points), "numeric": (self.min, self.max)}[self.type]

    def normalize(self, raw: float) -> float:
        """From the criterion's own scale to 0..1."""
        low, high = self.scale
        return float(min(1, max(0, (raw - low) / (high - low))))


class JudgeConfig(Settings):
    model: str = "claude-sonnet-4-6"
    mode: Literal["individual", "batched"] = "individual"
    files: list[str] = []
    timeout: Positive = 120


class ScoringConfig(Settings):
    aggregation: Literal["weighted_mean", "all_pass", "any_pass", "threshold"] = "weighted_mean"
    threshold: float = Field(0.7, ge=0, le=1)

    def combine(self, scores: Sequence[float], weights: Sequence[float]) -> float:
        if self.aggregation == "all_pass":
            return float(min(scores) >= PASS_MARK)
        if self.aggregation == "any_pass":
            return float(max(scores) >= PASS_MARK)
        mean = weighted_mean(scores, weights)
        return float(mean >= self.threshold) if self.aggregation == "threshold" else mean


class RubricConfig(Settings):
    judge: JudgeConfig = Field(default_factory=JudgeConfig)
    criteria: list[Criterion] = Field([], validation_alias=AliasChoices("criteria", "criterion"))
    scoring: ScoringConfig = Field(default_factory=ScoringConfig)

    @model_validator(mode="after")
    def _has_weight(self) -> Self:
        if self.criteria and not any(criterion.weight for criterion in self.criteria):
            raise ValueError("every criterion has the weight 0. Give one a weight")
        return self


def load_rubric_toml(path: str | Path) -> RubricConfig:
    """Load a rubric. A file named `.json` is read as JSON, where other keys may stand beside the rubric's."""
    file = Path(path)
    text, is_json = read_text(file), file.suffix.lower() == ".json"
    try:
        values = json.loads(text) if is_json else parse_toml(text, file)
    except (ValueError, RecursionError) as cause:
        problem = "it nests too deeply" if isinstance(cause, RecursionError) else cause
        raise ConfigError(f"{file}: is not valid JSON ({problem}). Correct it.") from None
    if is_json:
        known = {*RubricConfig.model_fields, "criterion"}
        values = {key: values[key] for key in known & values.keys()} if isinstance(values, dict) else {}
    try:
        rubric = RubricConfig(**values)
    except ConfigError as error:
        raise ConfigError(f"{file}: {error}") from None
    if not rubric.criteria:
        raise ConfigError(f"{file}: has no criteria. Add a [[criterion]] with a description.")
    return rubric
