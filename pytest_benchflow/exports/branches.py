"""The `branch-tree` training format.

It has a row for each continuation of a forked rollout, valued against its siblings.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from pathlib import Path
from statistics import stdev

from pytest_benchflow.core.result import Fork, RolloutResult
from pytest_benchflow.core.reward_math import mean_reward
from pytest_benchflow.exports import chats
from pytest_benchflow.exports.chats import Json
from pytest_benchflow.jobs.rollout_files import read_trajectories

#: The version of BenchFlow's format that the rows follow.
_SCHEMA_VERSION = 2


def branch_rows(
    results: Sequence[RolloutResult],
    reason_to_leave_out: Callable[[RolloutResult], str | None],
    pairs: bool,
    left_out: Counter[str],
) -> Iterator[Json]:
    """Yield a row for each scored child of a fork, or with `pairs`, for each two whose rewards differ.

    A child for which `reason_to_leave_out` gives a reason is counted in `left_out`. It has no row of its own,
    but may be the rejected side of a pair. A fork's value is the mean reward of all its scored children,
    whether or not they give rows.
    """
    forks: dict[tuple[str, Path, str], list[tuple[RolloutResult, Fork]]] = defaultdict(list)
    for result in results:
        if result.fork:
            forks[result.task, result.rollout_dir.parent, result.fork.id].append((result, result.fork))
        else:
            left_out["not forked"] += 1
    for _, children in sorted(forks.items()):
        rewards = [child.reward for child, _ in children if child.reward is not None]
        scored_rows = []
        selected_rows = []
        for child, fork in children:
            reason = reason_to_leave_out(child)
            if reason:
                left_out[reason] += 1
            if child.scored:
                row = _child_row(child, fork, rewards)
                scored_rows.append(row)
                if not reason:
                    selected_rows.append(row)
        if pairs:
            for chosen, rejected in product(selected_rows, scored_rows):
                if chosen["reward"] > rejected["reward"]:
                    yield _pair_row(chosen, rejected)
        else:
            yield from selected_rows


def _child_row(child: RolloutResult, fork: Fork, rewards: list[float]) -> Json:
    """The row of one child. `rewards` are those of all the fork's children, its own included."""
    ancestors, complete = _ancestors(child)
    prefix = [message for ancestor in ancestors for message in _own_messages(ancestor)]
    continuation = _own_messages(child)
    logged = chats.main_conversation(child)
    value = mean_reward(rewards)
    return {
        "kind": "branch_child",
        "schema_version": _SCHEMA_VERSION,
        "task_name": child.task,
        "rollout": child.rollout_dir.name,
        "prefix": prefix,
        "continuation": continuation,
        "messages": [*prefix, *continuation],
        "tools": logged.tools if logged else [],
        "reward": child.reward,
        "suspicious": child.suspicious,
        "value": value,
        "value_stderr": stdev(rewards) / math.sqrt(len(rewards)) if len(rewards) > 1 else None,
        "advantage": None if child.reward is None else child.reward - value,
        "fork_id": fork.id,
        "fork_kind": "conversation" if fork.shared_events else "workspace",
        "parent_node": fork.parent,
        "depth": fork.depth,
        "agent": child.agent,
        "model": child.model,
        "prefix_complete": complete,
    }


def _ancestors(child: RolloutResult) -> tuple[list[RolloutResult], bool]:
    """The rollouts that led to a fork, oldest first, and whether all are still there."""
    lineage = [child]
    while fork := lineage[0].fork:
        parent = RolloutResult.read(child.rollout_dir.parent / Path(fork.parent).name)
        if parent is None or any(parent.rollout_dir == each.rollout_dir for each in lineage):
            return lineage[:-1], False
        lineage.insert(0, parent)
    return lineage[:-1], True


def _own_messages(result: RolloutResult) -> list[Json]:
    """A rollout's messages, without system messages and the context that it copied from its parent."""
    steps = [step for trajectory in read_trajectories(result) for step in trajectory.steps]
    own = [step for step in steps if step.source != "system" and not step.is_copied_context]
    return [message for step in own for message in chats.step_messages(step)]


def _pair_row(chosen: Json, rejected: Json) -> Json:
    """A preference row from two children's rows. If both were asked the same, that moves into the prompt."""
    requests = [_before_first_reply(row["continuation"]) for row in (chosen, rejected)]
    shared = requests[0] if requests[0] == requests[1] else []
    shared_fields = (
        "schema_version",
        "task_name",
        "tools",
        "fork_id",
        "fork_kind",
        "parent_node",
        "depth",
        "agent",
        "model",
    )
    return {
        "kind": "branch_pair",
        **{name: chosen[name] for name in shared_fields},
        "prompt": [*chosen["prefix"], *shared],
        "chosen": chosen["continuation"][len(shared) :],
        "rejected": rejected["continuation"][len(shared) :],
        "chosen_reward": chosen["reward"],
        "rejected_reward": rejected["reward"],
        "chosen_suspicious": chosen["suspicious"],
        "rejected_suspicious": rejected["suspicious"],
        "margin": chosen["reward"] - rejected["reward"],
        "same_request": requests[0] == requests[1],
    }


def _before_first_reply(messages: list[Json]) -> list[Json]:
    first_reply = next(
        (n for n, message in enumerate(messages) if message["role"] == "assistant"), len(messages)
    )
    return messages[:first_reply]
