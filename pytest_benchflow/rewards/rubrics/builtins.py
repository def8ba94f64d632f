"""The reward functions that need no model."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from pathlib import Path, PurePath

from pytest_benchflow.core import layout
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.files import MAX_TEXT_BYTES, decode
from pytest_benchflow.rewards.rubrics.scoring import CURRENT, workspace_in
from pytest_benchflow.rewards.verifier.reward_file import MAX_REWARD_BYTES, RewardRules, parse_rewards


def _read(path: Path, limit: int) -> bytes | None:
    if path.is_symlink() or not path.is_file():
        return None
    with path.open("rb") as file:
        return file.read(limit)


class TestRewardFunc:
    """The reward from the task's own `test.sh`, or the one that it left in a stored folder."""

    __test__ = False

    async def score(self, rollout_dir: Path) -> float:
        if scoring := CURRENT.get():
            return (await scoring.run_script())["reward"]
        logs = rollout_dir / layout.VERIFIER_DIR
        folder = logs if logs.is_dir() else rollout_dir
        files = [_read(folder / name, MAX_REWARD_BYTES) for name in ("reward.txt", "reward.json")]
        return parse_rewards(files[0], files[1], RewardRules(note=lambda _: None))["reward"]


class StringMatchRewardFunc:
    """1 where the workspace's `file` is `expected`; with `fuzzy`, where it holds that in any case."""

    def __init__(self, expected: str, fuzzy: bool = False, file: str = "answer.txt") -> None:
        if PurePath(file).is_absolute() or ".." in PurePath(file).parts:
            raise ConfigError(f"{file}: is not a path inside the workspace. Give one like answer.txt.")
        if expected is None or (fuzzy and not str(expected).strip()):
            raise ConfigError(f"{expected!r} cannot tell a right answer from a wrong one. Check `expected`.")
        self.expected, self.fuzzy, self.file = str(expected), fuzzy, file

    async def score(self, rollout_dir: Path) -> float:
        data = _read(workspace_in(rollout_dir) / self.file, MAX_TEXT_BYTES)
        if data is None:
            return 0.0
        answer, expected = decode(data, "replace").strip(), self.expected.strip()
        return float(expected.casefold() in answer.casefold() if self.fuzzy else answer == expected)


class CodeExecRewardFunc:
    """What `func(rollout_dir)` returns. It runs on the host, so it must not run the agent's code."""

    def __init__(self, func: Callable[[Path], float | Awaitable[float]]) -> None:
        self.func = func

    async def score(self, rollout_dir: Path) -> float:
        value = await asyncio.to_thread(self.func, rollout_dir)
        return await value if inspect.isawaitable(value) else value
