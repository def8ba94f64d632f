"""Reading `reward.json` and `reward.txt` strictly. What is not plainly a reward is an error, never 0."""

import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pytest_benchflow.core.errors import VerifierError
from pytest_benchflow.core.files import decode
from pytest_benchflow.rewards.verifier.aggregate import aggregate

LOGS = "/logs/verifier"
REWARD_TEXT = f"{LOGS}/reward.txt"
REWARD_JSON = f"{LOGS}/reward.json"
MAX_REWARD_BYTES = 2**20

#: Keys of `reward.json` that may hold anything, as they explain a score and are none themselves.
RESERVED_KEYS = frozenset(
    {"aggregate", "artifacts", "debug", "details", "details_path", "errors", "evidence", "granularity"}
    | {"items", "metadata", "metrics", "participants", "raw", "reason", "reasons", "regressions", "rubric"}
    | {"space", "winner"}
)
_DECIMAL = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?", re.ASCII)


@dataclass(frozen=True)
class RewardRules:
    """What a task declares about its rewards, and where remarks on them go."""

    note: Callable[[str], None]
    range: tuple[float, float] | None = None
    aggregate: Mapping[str, Any] = field(default_factory=dict)


def parse_rewards(text_file: bytes | None, json_file: bytes | None, rules: RewardRules) -> dict[str, float]:
    """Return the named rewards in the two files, always with the key `reward`. A missing file is None."""
    if json_file is None:
        if text_file is None:
            raise VerifierError(f"The verifier wrote neither {REWARD_TEXT} nor {REWARD_JSON}.")
        return finalise_rewards({"reward": _parse_text(text_file)}, rules)
    document = _parse_json(json_file)
    named = {
        key: _number(value, f"{REWARD_JSON}: {key:.80}")
        for key, value in document.items()
        if key not in RESERVED_KEYS
    }
    metrics = _table(document, "metrics")
    parts = {key: _number(value, f"{REWARD_JSON}: metrics.{key:.80}") for key, value in metrics.items()}
    if text_file is not None:
        _reconcile(named, text_file, rules)
    if parts and "reward" not in named:
        parts = finalise_rewards(parts, rules, _table(document, "aggregate"))
    return finalise_rewards(parts | named, rules, _table(document, "aggregate"))


def finalise_rewards(
    named: Mapping[str, Any], rules: RewardRules, declared: Mapping[str, Any] | None = None
) -> dict[str, float]:
    """Check named rewards, and add `reward` where it is missing. The task's aggregate beats `declared`."""
    rewards = {name: _number(value, f"The reward {name:.80}") for name, value in named.items()}
    if not rewards:
        raise _bad_reward(f"{REWARD_JSON} holds no reward")
    if "reward" not in rewards:
        rewards["reward"], how = aggregate(rewards, {**(declared or {}), **rules.aggregate})
        rules.note(how)
    reward = rewards["reward"]
    low, high = rules.range or (0, 1)
    if not low <= reward <= high:
        if rules.range:
            raise _bad_reward(
                f"The reward {reward:g} is outside the task's reward_range, {low:g} to {high:g}"
            )
        rules.note(f"The reward {reward:g} is outside 0 to 1, and the task declares no reward_range.")
    return rewards


def _reconcile(named: dict[str, float], text_file: bytes, rules: RewardRules) -> None:
    """Where both files exist, take `reward` from the text file only if the JSON file lacks it."""
    if "reward" not in named:
        named["reward"] = _parse_text(text_file)
        return
    try:
        agrees = math.isclose(_parse_text(text_file), named["reward"], abs_tol=1e-9)
    except VerifierError:
        agrees = False
    if not agrees:
        rules.note(
            f"The reward files conflict: reward.json says {named['reward']:g}, which counts, "
            f"and reward.txt says {decode(text_file, 'replace').strip()!r:.40}."
        )


def _text(data: bytes, path: str) -> str:
    text = decode(data, "replace").strip()
    if not text:
        raise _bad_reward(f"{path} is empty")
    return text


def _parse_text(data: bytes) -> float:
    text = _text(data, REWARD_TEXT)
    if not _DECIMAL.fullmatch(text) or not math.isfinite(float(text)):
        raise _bad_reward(f"{REWARD_TEXT} holds {text!r:.80}, which is not one finite number")
    return float(text)


def _parse_json(data: bytes) -> dict[str, Any]:
    try:
        document = json.loads(_text(data, REWARD_JSON), object_pairs_hook=_refuse_second_reward)
    except (ValueError, RecursionError) as cause:
        problem = "it nests too deeply" if isinstance(cause, RecursionError) else f"{cause!s:.200}"
        raise _bad_reward(f"{REWARD_JSON} is not valid JSON ({problem})") from None
    return document if isinstance(document, dict) else {"reward": document}


def _refuse_second_reward(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Make a JSON object. Text that a script pastes into the file could take the score by a second key."""
    if sum(key == "reward" for key, _ in pairs) > 1:
        raise ValueError("the key `reward` appears twice")
    return {key.encode("utf-8", "replace").decode(): value for key, value in pairs}


def _table(document: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    table = document.get(key, {})
    if not isinstance(table, dict):
        raise _bad_reward(f"{REWARD_JSON}: {key} is not an object")
    return table


def _number(value: Any, where: str) -> float:
    # True and false count as 1 and 0. The comparison is false for NaN, and for too large an integer.
    if not isinstance(value, int | float) or not abs(value) <= 1e308:
        shown = type(value).__name__ if isinstance(value, list | dict) else f"{value!r:.80}"
        raise _bad_reward(f"{where} is {shown}, which is not a finite number")
    return float(value)


def _bad_reward(problem: str) -> VerifierError:
    return VerifierError(
        f"{problem}. Have the verifier write one number to reward.txt, or an object of numbers to "
        "reward.json, with anything else under `details`.",
        kind="bad-reward",
    )
