"""The reward functions that need no model."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from pathlib import Path, PurePath

from pytest_benchflow.core import layout
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.files import MAX_TEXT_BYTES, decode
from pytest_benchflow.rewards.rubrics.scoring import CURRENT_SCORING, workspace_in
from pytest_benchflow.rewards.verifier.reward_file import MAX_REWARD_BYTES, RewardRules, parse_rewards


def _read(path: Path, limit: int) -> bytes | None:
    """Up to `limit` bytes of a regular file. None for a link, or where there is no such file."""
    if path.is_symlink() or not path.is_file():
        return None
    with path.open("rb") as file:
        return file.read(limit)


class TestRewardFunc:
    """A reward function that gives the reward of the task's own `test.sh`.

    During a rollout it runs the script. Given a stored folder, it reads the reward that the script left
    there.
    """

    __test__ = False

    async def score(self, rollout_dir: Path) -> float:
        """Return the reward of `test.sh`, and raise if it gave none."""
        if scoring := CURRENT_SCORING.get():
            return (await scoring.run_script())["reward"]
        logs = rollout_dir / layout.VERIFIER_DIR
        folder = logs if logs.is_dir() else rollout_dir
        reward_text = _read(folder / "reward.txt", MAX_REWARD_BYTES)
        reward_json = _read(folder / "reward.json", MAX_REWARD_BYTES)
        return parse_rewards(reward_text, reward_json, RewardRules(note=lambda _: None))["reward"]


class StringMatchRewardFunc:
    """A reward function that compares a file in the workspace with an expected text.

    The text of `file` must equal `expected`, apart from surrounding whitespace. With `fuzzy`, it need only
    contain it, in upper or lower case.
    """

    def __init__(self, expected: str, fuzzy: bool = False, file: str = "answer.txt") -> None:
        if PurePath(file).is_absolute() or ".." in PurePath(file).parts:
            raise ConfigError(f"{file}: is not a path inside the workspace. Give one like answer.txt.")
        if expected is None or (fuzzy and not str(expected).strip()):
            raise ConfigError(f"{expected!r} cannot tell a right answer from a wrong one. Check `expected`.")
        self.expected = str(expected)
        self.fuzzy = fuzzy
        self.file = file

    async def score(self, rollout_dir: Path) -> float:
        """Return 1 for a match, and 0 for any other text or a missing file."""
        data = _read(workspace_in(rollout_dir) / self.file, MAX_TEXT_BYTES)
        if data is None:
            return 0.0
        answer = decode(data, "replace").strip()
        expected = self.expected.strip()
        matches = expected.casefold() in answer.casefold() if self.fuzzy else answer == expected
        return 1.0 if matches else 0.0


class CodeExecRewardFunc:
    """A reward function made from a Python function of the rollout's folder, sync or async.

    `func` runs on the host, so it must not run the agent's code.
    """

    def __init__(self, func: Callable[[Path], float | Awaitable[float]]) -> None:
        self.func = func

    async def score(self, rollout_dir: Path) -> float:
        """Return what `func(rollout_dir)` gives."""
        value = await asyncio.to_thread(self.func, rollout_dir)
        return await value if inspect.isawaitable(value) else value
