"""Scored rollouts as rows for trainers."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.files import to_json
from pytest_benchflow.core.result import RolloutResult
from pytest_benchflow.exports import chats
from pytest_benchflow.exports.branches import branch_rows
from pytest_benchflow.exports.chats import ChatExchange, Json
from pytest_benchflow.jobs.output import new_file
from pytest_benchflow.jobs.statistics import split_by_arm, split_by_task

FORMATS = ("prime-sft", "trl-sft", "branch-tree", "verl-sft", "skyrl-sft", "openenv-episodes")


@dataclass(frozen=True)
class Selection:
    """Which rollouts give rows, and how many each."""

    min_reward: float | None = None
    controls: bool = False
    #: A row for each call to the model, instead of one for each conversation.
    per_call: bool = False
    #: For `branch-tree`: a row for each pair of siblings that scored differently.
    pairs: bool = False

    def objection(self, result: RolloutResult) -> str | None:
        if not result.scored or result.reward is None:
            return "without a reward"
        if result.control and not self.controls:
            return "controls (--controls keeps them)"
        return (
            "under --min-reward" if self.min_reward is not None and result.reward < self.min_reward else None
        )


@dataclass
class TrainingRows:
    rows: int = 0
    #: How many rollouts gave no row, by reason.
    left_out: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)

    @property
    def reasons(self) -> str:
        return ", ".join(f"{count} {reason}" for reason, count in self.left_out.items())


def convert(
    results: Sequence[RolloutResult], format: str, target: Path, selection: Selection
) -> TrainingRows:
    """Write the rows to `target`, those of one task together. With no row to write, nothing is written."""
    if format not in FORMATS:
        raise ConfigError(f"{format!r} is not a training format. Give one of: {', '.join(FORMATS)}.")
    if selection.pairs and format != "branch-tree":
        raise ConfigError("--pairs compares forked rollouts. Use it with --format=branch-tree.")
    if selection.per_call and format not in ("prime-sft", "trl-sft", "skyrl-sft"):
        raise ConfigError(f"{format} has rows for whole conversations only. Leave out --per-call.")
    done = TrainingRows()
    if format == "branch-tree":
        rows = branch_rows(results, selection.objection, selection.pairs, done.left_out)
    else:
        rows = _rows(results, format, selection, done.left_out)
    with new_file(target) as draft:
        if format == "verl-sft":
            from pytest_benchflow.exports.parquet import write_parquet

            done.rows = len(everything := list(rows))
            done.notes = write_parquet(everything, draft) if everything else []
        else:
            with draft.open("wb") as file:
                done.rows = sum(bool(file.write(to_json(row))) for row in rows)
        if not done.rows:
            raise ConfigError(
                f"No rollout gives a {format} row. Left out: {done.reasons or 'none'}. Convert another job, "
                "or widen the selection."
            )
    return done


def _rows(
    results: Sequence[RolloutResult], format: str, selection: Selection, left_out: Counter[str]
) -> Iterator[Json]:
    for result, labels in _grouped(results):
        if objection := selection.objection(result):
            left_out[objection] += 1
            continue
        found = chats.exchanges(result)
        if not found:
            left_out["without a reply from the agent"] += 1
        elif format == "openenv-episodes":
            yield _episode(result, max(chats.conversations(found), key=lambda each: len(each.prompt)), labels)
        else:
            for exchange in found if selection.per_call else chats.conversations(found):
                origin = {"role": exchange.role, "exchange_index": exchange.index, "source": exchange.source}
                yield {**_SHAPES[format](exchange, result), **labels, **origin, **exchange.tokens}


def _grouped(results: Iterable[RolloutResult]) -> Iterator[tuple[RolloutResult, Json]]:
    """Each rollout with its labels. A group is one arm's trials of one task, before any filter."""
    for task, same_task in split_by_task(results).items():
        for arm, group in split_by_arm(same_task).items():
            rewards = [result.reward for result in group if result.reward is not None]
            for result in group:
                yield (
                    result,
                    {
                        "task_name": task,
                        "agent": result.agent,
                        "model": result.model,
                        "reward": result.reward,
                        "rollout": result.rollout_dir.name,
                        "group_id": f"{task}::{arm.label}",
                        "advantage": None if result.reward is None else result.reward - fmean(rewards),
                    },
                )


def _prime(exchange: ChatExchange, result: RolloutResult) -> Json:
    return {
        "messages": exchange.messages,
        "tool_defs": exchange.tools,
        "score": result.reward,
        "token_usage": exchange.usage,
        "source_path": str(result.rollout_dir),
    }


def _trl(exchange: ChatExchange, result: RolloutResult) -> Json:
    *prompt, reply = chats.with_object_arguments(exchange.messages)
    return {"prompt": prompt, "completion": [reply], "tools": exchange.tools, "task_id": result.task}


def _chat(exchange: ChatExchange, _: RolloutResult) -> Json:
    return {"messages": exchange.messages, "tools": exchange.tools}


_SHAPES: dict[str, Callable[[ChatExchange, RolloutResult], Json]] = {
    "prime-sft": _prime,
    "trl-sft": _trl,
    "verl-sft": _chat,
    "skyrl-sft": _chat,
}


def _episode(result: RolloutResult, exchange: ChatExchange, labels: Json) -> Json:
    answers: dict[str, list[str]] = defaultdict(list)
    for message in exchange.prompt:
        if message["role"] == "tool":
            answers[message["tool_call_id"]].append(message["content"])
    trace = [
        {
            "tool_name": call["function"]["name"],
            "arguments": chats.arguments_of(call),
            "result": {
                "data": answers[call["id"]].pop(0) if answers[call["id"]] else None,
                "done": False,
                "metadata": {"tool_call_id": call["id"]},
                "error": None,
            },
        }
        for message in exchange.messages
        for call in message.get("tool_calls", ())
    ]
    return {
        "episode_id": f"{result.rollout_dir.absolute().parent.name}/{result.rollout_dir.name}",
        "messages": exchange.messages,
        "reward": result.reward,
        "done": True,
        "tool_trace": trace,
        "metrics": {
            "tool_calls": len(trace),
            "time_sec": result.timing.get("total"),
            "cost_usd": result.cost_usd,
        },
        "verify_metrics": result.rewards or {},
        "artifacts": {"rollout_dir": str(result.rollout_dir)},
        "task": result.task,
        "extra": {**labels, "tools": exchange.tools, "source": exchange.source, **exchange.tokens},
    }
