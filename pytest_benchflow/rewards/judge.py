"""A model that grades deliverables against a rubric."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pytest_benchflow.core.config import RunSettings
from pytest_benchflow.core.errors import BenchError, ConfigError, VerifierError
from pytest_benchflow.core.journal import Journal
from pytest_benchflow.core.records import RewardEvent
from pytest_benchflow.models.providers.endpoints import Endpoint, resolve_endpoint
from pytest_benchflow.models.proxy.client import complete
from pytest_benchflow.models.proxy.model_proxy import ModelProxy, Route
from pytest_benchflow.rewards.documents import read_deliverables, require_readers
from pytest_benchflow.rewards.rubric import VerifyResult
from pytest_benchflow.rewards.rubric_file import Criterion, RubricConfig, load_rubric_toml
from pytest_benchflow.rewards.scoring import CURRENT, workspace_in
from pytest_benchflow.rewards.verdicts import Verdict, brief, evidence, parse_verdicts

QUESTIONS_AT_ONCE = 8
TRIES = 2

#: Gives the texts for a list of file patterns, and whether any was cut.
Reader = Callable[[Sequence[str]], tuple[Mapping[str, str], bool]]


@dataclass(frozen=True)
class _Court:
    route: Route
    journal: Journal
    timeout_sec: float
    turns: asyncio.Semaphore


class LLMJudgeRewardFunc:
    """Judges by `criteria` or a rubric file, for which `prompt` is background; or else by `prompt` alone.

    In a rollout it calls the model through the rollout's proxy. `base_url` replaces the run's endpoint.
    """

    def __init__(
        self,
        prompt: str = "",
        model: str | None = None,
        *,
        rubric_path: str | Path | None = None,
        criteria: Sequence[Criterion | Mapping[str, Any]] | None = None,
        mode: Literal["individual", "batched"] | None = None,
        judge_model: str | None = None,
        base_url: str | None = None,
    ) -> None:
        if rubric_path is None and not criteria:
            if not prompt:
                raise ConfigError("A judge needs a prompt, criteria or a rubric_path. Give it one.")
            criteria, prompt = [Criterion(description=prompt, name="judge", type="numeric", max=1)], ""
        self.rubric = load_rubric_toml(rubric_path) if rubric_path else RubricConfig(criteria=criteria)
        self.model = judge_model or model or self.rubric.judge.model
        self.mode = mode or self.rubric.judge.mode
        #: The criteria's scores and the judge's reasoning, from the latest call.
        self.events: list[RewardEvent] = []
        self._context = prompt
        self._base_url = base_url

    def preflight(self, config: RunSettings) -> Endpoint:
        """Raise for a missing key or document library."""
        require_readers([name for criterion in self.rubric.criteria for name in self._files(criterion)])
        model = config.judge_model or self.model
        if self._base_url and self._base_url != config.base_url:
            # As an agent's would be, so that a model with a known maker's name goes there too.
            own = RunSettings(base_url=self._base_url, providers=config.providers, replay=config.replay)
            return resolve_endpoint(model, dialect="chat", config=own)
        return resolve_endpoint(model, dialect="chat", config=config, purpose="judge")

    async def score(self, rollout_dir: Path) -> float:
        """A judge that fails, or answers nonsense twice, raises: it never scores 0."""
        result = await self.verify(Path(rollout_dir))
        assert result.reward is not None
        return result.reward

    async def verify(self, rollout_dir: Path, read: Reader | None = None) -> VerifyResult:
        criteria, workspace = self.rubric.criteria, workspace_in(rollout_dir)
        read = read or (lambda patterns: read_deliverables(workspace, patterns))
        questions = [criteria] if self.mode == "batched" else [[criterion] for criterion in criteria]
        wanted = [self._patterns(question) for question in questions]
        texts = {patterns: await asyncio.to_thread(read, patterns) for patterns in set(wanted)}
        async with self._court(rollout_dir) as court:
            if any(cut for _, cut in texts.values()):
                court.journal.note("The deliverables were too long, and the judge saw only part of them.")
            asking = [
                self._ask(court, question, texts[key][0])
                for question, key in zip(questions, wanted, strict=True)
            ]
            try:
                async with asyncio.TaskGroup() as tasks:
                    answers = [tasks.create_task(each) for each in asking]
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
        self.events = events = [
            RewardEvent(
                "dense", each.criterion.normalize(each.score), each.criterion.id, reasoning=each.reasoning
            )
            for answer in answers
            for each in answer.result()
        ]
        reward = self.rubric.scoring.combine(
            [event.reward for event in events], [each.weight for each in criteria]
        )
        return VerifyResult(reward, {event.source: event.reward for event in events}, events)

    def _files(self, criterion: Criterion) -> list[str]:
        return criterion.files or self.rubric.judge.files

    def _patterns(self, question: Sequence[Criterion]) -> tuple[str, ...]:
        lists = [self._files(criterion) for criterion in question]
        return tuple(sorted({name for names in lists for name in names})) if all(lists) else ()

    @asynccontextmanager
    async def _court(self, rollout_dir: Path) -> AsyncIterator[_Court]:
        scoring = CURRENT.get()
        config = scoring.config if scoring else RunSettings()
        journal = scoring.journal if scoring else Journal(rollout_dir)
        proxy = scoring.proxy if scoring else ModelProxy(config, journal, job_dir=None, key="judge")
        try:
            route = await proxy.route(self.preflight(config), "judge", purpose="judge")
            limit = config.scaled("verifier", self.rubric.judge.timeout)
            yield _Court(route, journal, limit, asyncio.Semaphore(QUESTIONS_AT_ONCE))
        finally:
            if not scoring:
                await proxy.close()

    async def _ask(
        self, court: _Court, criteria: Sequence[Criterion], files: Mapping[str, str]
    ) -> list[Verdict]:
        if not files:
            return [Verdict(each, each.scale[0], "Nothing was delivered.") for each in criteria]
        system = brief(criteria, self._context)
        async with court.turns:
            for _ in range(TRIES):
                try:
                    answer = await complete(
                        court.route, evidence(files), system=system, timeout_sec=court.timeout_sec
                    )
                    return parse_verdicts(answer, criteria)
                except BenchError as error:
                    raise VerifierError(
                        f"The judge failed. {error}", kind="judge", retryable=error.retryable
                    ) from None
                except ValueError as error:
                    problem = error
        raise VerifierError(
            f"The judge's answer is unusable: {problem}. It was {answer!r:.300}. "
            "Try another --bench-judge-model.",
            kind="judge",
        )
