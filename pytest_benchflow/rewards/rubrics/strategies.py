"""Ways to score other than a plain `test.sh`: a task's `verifier.md`, and the user's own rubric."""

import asyncio
import posixpath
import shlex
import shutil
from collections.abc import Awaitable, Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from pytest_benchflow.core import layout
from pytest_benchflow.core.config import RolloutConfig
from pytest_benchflow.core.errors import ConfigError, VerifierError
from pytest_benchflow.core.files import MAX_TEXT_BYTES, decode
from pytest_benchflow.core.registry import Registry, import_object
from pytest_benchflow.rewards.rubrics.documents import MAX_CHARACTERS, NOT_DELIVERABLES
from pytest_benchflow.rewards.rubrics.episodes import read_episode
from pytest_benchflow.rewards.rubrics.rubric import RewardFunc, Rubric, VerifyResult
from pytest_benchflow.rewards.rubrics.scoring import CURRENT, Scoring
from pytest_benchflow.rewards.verifier.reward_file import LOGS, REWARD_JSON, REWARD_TEXT
from pytest_benchflow.rewards.workspace.copies import save_tree
from pytest_benchflow.rewards.workspace.paths import resolve
from pytest_benchflow.sandbox.records import SandboxFileError
from pytest_benchflow.tasks.model import Strategy, Task

if TYPE_CHECKING:
    from pytest_benchflow.rewards.rubrics.judge import LLMJudgeRewardFunc

__all__ = ["Scorer", "Scoring", "scorer_for"]

Scorer = Callable[[Scoring], Awaitable[dict[str, float]]]
REWARDS = Registry(
    "reward function", "rewards", {"tests": "pytest_benchflow.rewards.rubrics.builtins:TestRewardFunc"}
)


def scorer_for(task: Task, config: RolloutConfig) -> Scorer | None:
    """None for a plain `test.sh`. Raises for a bad rubric, or a judge without a key."""
    strategy = task.strategy
    if config.rubric is not None:
        return partial(_by_rubric, _users_rubric(config))
    if strategy is None:
        return None
    if strategy.type in ("llm-judge", "agent-judge"):
        by_inputs = strategy.type == "agent-judge"
        context = (strategy.brief if by_inputs else strategy.context) or task.instruction
        judge = _judge(context, strategy.model, None if by_inputs else strategy.rubric)
        judge.preflight(config)
        return partial(_by_inputs if by_inputs else _by_deliverables, judge, strategy)
    return partial(
        {"script": _by_script, "reward-kit": _by_kit, "ors-episode": _by_episode}[strategy.type], strategy
    )


def _judge(prompt: str, model: str | None, rubric: Path | None) -> "LLMJudgeRewardFunc":
    from pytest_benchflow.rewards.rubrics.judge import LLMJudgeRewardFunc

    return LLMJudgeRewardFunc(prompt, model, rubric_path=rubric)


def _users_rubric(config: RolloutConfig) -> Rubric:
    given = _named(str(config.rubric)) if isinstance(config.rubric, str | Path) else config.rubric
    given = given() if isinstance(given, type) else given
    rubric = given if isinstance(given, Rubric) else Rubric([given])
    _preflight(rubric, config)
    return rubric


def _named(name: str) -> Any:
    if name.lower().endswith((".toml", ".json")):
        return _judge("", None, Path(name))
    if ":" not in name:
        return REWARDS.load(name)
    try:
        return import_object(name)
    except (ImportError, AttributeError, OSError, ValueError) as error:
        raise ConfigError(f"The rubric {name} cannot be imported ({error}). Check --bench-rubric.") from None


def _preflight(func: RewardFunc, config: RolloutConfig) -> None:
    for part in func.reward_funcs if isinstance(func, Rubric) else ():
        _preflight(part, config)
    if hasattr(func, "preflight"):
        func.preflight(config)


async def _by_rubric(rubric: Rubric, scoring: Scoring) -> dict[str, float]:
    scoring.journal.note("A rubric of the user's gave the reward, in place of the task's verifier.")
    await _fetch_workspace(scoring, scoring.sandbox.workdir)
    tests: dict[tuple[str | None, str | None], asyncio.Future[dict[str, float]]] = {}

    async def run_once(command: str | None = None, cwd: str | None = None) -> dict[str, float]:
        if (command, cwd) not in tests:
            tests[command, cwd] = asyncio.ensure_future(scoring.run_script(command, cwd))
        return await tests[command, cwd]

    return await _recorded(replace(scoring, run_script=run_once), rubric.score)


async def _by_deliverables(
    judge: "LLMJudgeRewardFunc", strategy: Strategy, scoring: Scoring
) -> dict[str, float]:
    await _fetch_workspace(scoring, strategy.input_dir)
    return await _recorded(scoring, judge.verify)


async def _by_inputs(judge: "LLMJudgeRewardFunc", strategy: Strategy, scoring: Scoring) -> dict[str, float]:
    texts, share = await _inputs(scoring, strategy), MAX_CHARACTERS // max(1, len(strategy.inputs))
    shown = {name: text[:share] for name, text in texts.items()}
    return await _recorded(scoring, partial(judge.verify, read=lambda _: (shown, shown != texts)))


async def _by_episode(strategy: Strategy, scoring: Scoring) -> dict[str, float]:
    texts = await _inputs(scoring, strategy)
    events = [event for name, text in texts.items() for event in read_episode(name, text)]
    final = [event.reward for event in events if event.type == "terminal"]
    for event in events:
        scoring.journal.append(layout.REWARD_EVENTS, asdict(replace(event, type="dense")))
    if not final or len(texts) < len(strategy.inputs):
        raise VerifierError(
            f"The episode in {', '.join(strategy.inputs)} is missing, or has no final reward."
        )
    scoring.journal.note("The reward was read from a recorded episode, and is only as safe as that file.")
    return {"reward": final[-1]}


async def _by_script(strategy: Strategy, scoring: Scoring) -> dict[str, float]:
    command = strategy.command or "./test.sh"
    # Scripts often lose their execute bit on the way into a repository.
    ready = f"chmod +x ./{shlex.quote(command.split()[0])} 2>/dev/null"
    return await scoring.run_script(f"{ready}\n{command}", scoring.step.tests_target)


async def _by_kit(strategy: Strategy, scoring: Scoring) -> dict[str, float]:
    folder = PurePosixPath(scoring.step.tests_target)
    root = folder / (strategy.root or "")
    env = {
        "VERIFIER_DIR": folder,
        "REWARD_KIT_ROOT": root,
        "REWARD_KIT_CRITERIA": strategy.criteria and folder / strategy.criteria,
        "REWARD_TEXT": REWARD_TEXT,
        "REWARD_JSON": REWARD_JSON,
        "REWARD_DETAILS_JSON": f"{LOGS}/reward-details.json",
    }
    exports = " ".join(f"BENCHFLOW_{name}={shlex.quote(str(value))}" for name, value in env.items() if value)
    python = '"$(command -v python || command -v python3)"'
    return await scoring.run_script(
        f"{exports} {python} {shlex.quote(str(root / strategy.entrypoint))}", str(folder)
    )


async def _fetch_workspace(scoring: Scoring, source: str) -> None:
    """Before any test is uploaded, so that the copy holds the agent's work alone."""
    target = scoring.journal.folder / layout.WORKSPACE_DIR
    await asyncio.to_thread(shutil.rmtree, target, ignore_errors=True)
    source = posixpath.join(scoring.sandbox.workdir, source)
    real = (await resolve(scoring.sandbox, [source]))[source].end
    copy = await save_tree(scoring.sandbox, real, target, scoring.journal.redactor, NOT_DELIVERABLES)
    if copy.left_out:
        scoring.journal.note(
            f"{len(copy.left_out)} files of {source} were too large or too many to be scored."
        )


async def _inputs(scoring: Scoring, strategy: Strategy) -> dict[str, str]:
    """An absolute input is in the sandbox, and a relative one in the rollout's folder."""
    texts, folder = {}, scoring.journal.folder.resolve()
    for name in strategy.inputs:
        stored = (folder / (layout.EVENTS if name.endswith("acp_trajectory.jsonl") else name)).resolve()
        data = None
        if stored.is_relative_to(folder) and stored.is_file():
            with stored.open("rb") as file:
                data = file.read(MAX_TEXT_BYTES)
        elif name.startswith("/"):
            try:
                data = await scoring.sandbox.read_file(name, MAX_TEXT_BYTES)
            except SandboxFileError:
                data = b"[This is not a regular file of at most 16 MiB.]"
        if data is not None:
            texts[name] = scoring.journal.redactor.text(decode(data, "replace"))
    return texts


async def _recorded(scoring: Scoring, score: Callable[[Path], Awaitable[VerifyResult]]) -> dict[str, float]:
    token = CURRENT.set(scoring)
    try:
        result = await score(scoring.journal.folder)
    finally:
        CURRENT.reset(token)
    for event in result.events:
        scoring.journal.append(layout.REWARD_EVENTS, asdict(event))
    reasons = [
        f"{event.source}: {event.reward:g}. {event.reasoning}\n" for event in result.events if event.reasoning
    ]
    with scoring.journal.log(layout.VERIFIER_LOG, "verifier") as log:
        log("".join(reasons).encode("utf-8", "replace"))
    if result.reward is None:
        raise VerifierError(f"The rubric gave no reward. {result.error}", kind="rubric")
    return {**result.items, "reward": result.reward}
