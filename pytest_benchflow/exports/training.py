"""Converting scored rollouts to rows of training data, in the formats that trainers read."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.files import to_json
from pytest_benchflow.core.result import RolloutResult
from pytest_benchflow.core.reward_math import mean_reward, reaches
from pytest_benchflow.exports import chats
from pytest_benchflow.exports.branches import branch_rows
from pytest_benchflow.exports.chats import ChatExchange, Json
from pytest_benchflow.jobs.output import new_file
from pytest_benchflow.jobs.statistics import split_by_arm, split_by_task

FORMATS = ("prime-sft", "trl-sft", "branch-tree", "verl-sft", "skyrl-sft", "openenv-episodes")


@dataclass(frozen=True)
class TrainingSelection:
    """The options that choose which rollouts give training rows, and how many rows each gives."""

    min_reward: float | None = None
    controls: bool = False
    #: A row for each call to the model, instead of one for each conversation.
    per_call: bool = False
    #: For `branch-tree`: a row for each pair of siblings that scored differently.
    pairs: bool = False

    def reason_to_leave_out(self, result: RolloutResult) -> str | None:
        """Why a rollout gives no row, as words to follow a count of rollouts. None where it is selected."""
        if not result.scored or result.reward is None:
            return "without a reward"
        if result.control and not self.controls:
            return "controls (--controls keeps them)"
        if self.min_reward is not None and not reaches(result.reward, self.min_reward):
            return "under --min-reward"
        return None


@dataclass
class TrainingRows:
    """An account of one conversion: how many rows were written, and what was left out."""

    rows: int = 0
    #: How many rollouts gave no row, by reason.
    left_out: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)

    @property
    def reasons(self) -> str:
        """`left_out` in words, such as `2 without a reward, 1 under --min-reward`."""
        return ", ".join(f"{count} {reason}" for reason, count in self.left_out.items())


def convert(
    results: Sequence[RolloutResult], format: str, target: Path, selection: TrainingSelection
) -> TrainingRows:
    """Write the results to `target` as training rows, with those of one task together.

    With no row to write, it raises and leaves `target` as it was.
    """
    if format not in FORMATS:
        raise ConfigError(f"{format!r} is not a training format. Give one of: {', '.join(FORMATS)}.")
    if selection.pairs and format != "branch-tree":
        raise ConfigError("--pairs compares forked rollouts. Use it with --format=branch-tree.")
    if selection.per_call and format not in ("prime-sft", "trl-sft", "skyrl-sft"):
        raise ConfigError(f"{format} has rows for whole conversations only. Leave out --per-call.")
    written = TrainingRows()
    if format == "branch-tree":
        rows = branch_rows(results, selection.reason_to_leave_out, selection.pairs, written.left_out)
    else:
        rows = _conversation_rows(results, format, selection, written.left_out)
    with new_file(target) as draft:
        if format == "verl-sft":
            from pytest_benchflow.exports.parquet import write_parquet

            all_rows = list(rows)
            written.rows = len(all_rows)
            if all_rows:
                written.notes = write_parquet(all_rows, draft)
        else:
            with draft.open("wb") as file:
                for row in rows:
                    file.write(to_json(row))
                    written.rows += 1
        if not written.rows:
            raise ConfigError(
                f"No rollout gives a {format} row. Left out: {written.reasons or 'none'}. "
                "Convert another job, or widen the selection."
            )
    return written


def _conversation_rows(
    results: Sequence[RolloutResult], format: str, selection: TrainingSelection, left_out: Counter[str]
) -> Iterator[Json]:
    """The rows of any format but `branch-tree`. Rollouts that give none are counted in `left_out`."""
    for result, labels in _with_labels(results):
        if reason := selection.reason_to_leave_out(result):
            left_out[reason] += 1
            continue
        exchanges = chats.exchanges(result)
        if not exchanges:
            left_out["without a reply from the agent"] += 1
        elif format == "openenv-episodes":
            longest = max(chats.conversations(exchanges), key=lambda exchange: len(exchange.prompt))
            yield _episode_row(result, longest, labels)
        else:
            selected = exchanges if selection.per_call else chats.conversations(exchanges)
            for exchange in selected:
                origin = {"role": exchange.role, "exchange_index": exchange.index, "source": exchange.source}
                yield {**_ROW_BUILDERS[format](exchange, result), **labels, **origin, **exchange.tokens}


def _with_labels(results: Iterable[RolloutResult]) -> Iterator[tuple[RolloutResult, Json]]:
    """Each rollout, with the fields that label all of its rows.

    Its advantage is measured within its group, which is one arm's trials of one task, before any filter.
    """
    for task, same_task in split_by_task(results).items():
        for arm, group in split_by_arm(same_task).items():
            rewards = [result.reward for result in group if result.reward is not None]
            for result in group:
                labels = {
                    "task_name": task,
                    "agent": result.agent,
                    "model": result.model,
                    "reward": result.reward,
                    "rollout": result.rollout_dir.name,
                    "group_id": f"{task}::{arm.label}",
                    "advantage": None if result.reward is None else result.reward - mean_reward(rewards),
                    "suspicious": result.suspicious,
                }
                yield result, labels


def _prime_row(exchange: ChatExchange, result: RolloutResult) -> Json:
    return {
        "messages": exchange.messages,
        "tool_defs": exchange.tools,
        "score": result.reward,
        "token_usage": exchange.usage,
        "source_path": str(result.rollout_dir),
    }


def _trl_row(exchange: ChatExchange, result: RolloutResult) -> Json:
    *prompt, reply = chats.with_object_arguments(exchange.messages)
    return {"prompt": prompt, "completion": [reply], "tools": exchange.tools, "task_id": result.task}


def _chat_row(exchange: ChatExchange, _: RolloutResult) -> Json:
    return {"messages": exchange.messages, "tools": exchange.tools}


_ROW_BUILDERS: dict[str, Callable[[ChatExchange, RolloutResult], Json]] = {
    "prime-sft": _prime_row,
    "trl-sft": _trl_row,
    "verl-sft": _chat_row,
    "skyrl-sft": _chat_row,
}


def _tool_trace(exchange: ChatExchange) -> list[Json]:
    """Each tool call of a conversation with its result, as OpenEnv records them."""
    answers: dict[str, list[str]] = defaultdict(list)
    for message in exchange.prompt:
        if message["role"] == "tool":
            answers[message["tool_call_id"]].append(message["content"])
    calls = [call for message in exchange.messages for call in message.get("tool_calls", ())]
    return [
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
        for call in calls
    ]


def _episode_row(result: RolloutResult, exchange: ChatExchange, labels: Json) -> Json:
    """A rollout as an OpenEnv episode, made from the last exchange of its longest conversation."""
    trace = _tool_trace(exchange)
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
