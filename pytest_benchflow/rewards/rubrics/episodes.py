"""Reads the rewards that an Open Reward Standard episode has already recorded."""

import json
from collections.abc import Iterator
from typing import Any

from pytest_benchflow.core.errors import VerifierError
from pytest_benchflow.core.records import RewardEvent


def read_episode(name: str, text: str) -> list[RewardEvent]:
    """The rewards in a JSON or JSON Lines file, in order. `terminal` marks one that ended the episode."""
    by_line = name.lower().endswith((".jsonl", ".ndjson"))
    try:
        lines = [line for line in text.split("\n") if line.strip()] if by_line else [text]
        records = list(_flatten([json.loads(line) for line in lines]))
    except (ValueError, RecursionError):
        raise _bad_episode(name, "is not valid JSON") from None
    events = []
    for step, record in enumerate(records):
        if not isinstance(record, dict) or record.get("is_valid") is False:
            raise _bad_episode(name, f"has an invalid record (number {step + 1})")
        reward = record.get("reward")
        if reward is None:
            continue
        if isinstance(reward, bool) or not isinstance(reward, int | float) or not 0 <= reward <= 1:
            raise _bad_episode(name, f"has the reward {reward!r:.40}, which is not a number from 0 to 1")
        final = record.get("finished") is True or record.get("is_valid") or record.get("type") == "terminal"
        source = str(record.get("source", name))
        events.append(RewardEvent("terminal" if final else "dense", float(reward), source, step))
    return events


def _flatten(value: Any) -> Iterator[Any]:
    """The records in a JSON value, which may nest them in lists and under the key `events`."""
    nested = value.get("events") if isinstance(value, dict) and "reward" not in value else value
    if isinstance(nested, list):
        for item in nested:
            yield from _flatten(item)
    else:
        yield value


def _bad_episode(name: str, problem: str) -> VerifierError:
    return VerifierError(f"The episode {name} {problem}. Check what records it.", kind="bad-reward")
