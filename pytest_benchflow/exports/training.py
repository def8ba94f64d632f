"""Converting scored rollouts to rows of training data, in the formats that trainers read."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.files import to_json
from pytest_benchflow.core.result import RolloutResult
from pytest_benchflow.core.reward_math import reaches
from pytest_benchflow.core.token_sequences import NoTokenIdsError
from pytest_benchflow.exports import chats
from pytest_benchflow.exports.branches import branch_rows
from pytest_benchflow.exports.chats import ChatExchange, Json
from pytest_benchflow.exports.row_labels import labelled_rollouts
from pytest_benchflow.jobs.output import new_file
from pytest_benchflow.jobs.reading import read_results

FORMATS = ("prime-sft", "trl-sft", "branch-tree", "verl-sft", "skyrl-sft", "openenv-episodes", "tokens")

#: A job's folder, a rollout's, or a result.
RolloutSource = str | PathLike[str] | RolloutResult


@dataclass(frozen=True)
class TrainingSelection:
    """The options that choose which rollouts give training rows, and how many rows each gives."""

    min_reward: float | None = None
    controls: bool = False
    #: A row for each call to the model, instead of one for each conversation.
    per_call: bool = False
    #: For `branch-tree`: a row for each pair of siblings that scored differently.
    pairs: bool = False
    #: Measure advantages within each job, for jobs that are policy steps and do not say so.
    per_job: bool = False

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

    @property
    def remarks(self) -> list[str]:
        """All that the user should be told besides the number of rows."""
        return [f"Left out: {self.reasons}.", *self.notes] if self.left_out else self.notes


def training_rows(
    jobs: RolloutSource | Iterable[RolloutSource],
    format: str = "prime-sft",
    *,
    output: str | PathLike[str] | None = None,
    min_reward: float | None = None,
    per_call: bool = False,
    pairs: bool = False,
    controls: bool = False,
    per_job: bool = False,
) -> list[dict[str, Any]]:
    """The rows that `train convert` writes, from jobs' folders or from results. It has the same options.

    With `output` it also writes them there. It warns of the rollouts that gave no row, and raises a
    `ConfigError` if none gave one.
    """
    selection, account = TrainingSelection(min_reward, controls, per_call, pairs, per_job), TrainingRows()
    results = read_rollouts([jobs] if isinstance(jobs, str | PathLike | RolloutResult) else jobs)
    rows = list(_rows(results, format, selection, account))
    if output is not None:
        _write(rows, format, Path(output), account)
    for remark in account.remarks:
        warnings.warn(remark, stacklevel=2)
    return rows


def convert(
    results: Sequence[RolloutResult], format: str, target: Path, selection: TrainingSelection
) -> TrainingRows:
    """Write the results to `target` as training rows, with those of one task together.

    With no row to write, it raises and leaves `target` as it was.
    """
    account = TrainingRows()
    _write(_rows(results, format, selection, account), format, target, account)
    return account


def read_rollouts(sources: Iterable[RolloutSource]) -> list[RolloutResult]:
    """The results of some jobs and rollouts. Each counts once, however many of the sources lead to it."""
    by_folder = {}
    for source in sources:
        if not isinstance(source, str | PathLike | RolloutResult):
            raise ConfigError(f"{type(source).__name__} is no job. Give jobs' folders, or rollouts' results.")
        for result in [source] if isinstance(source, RolloutResult) else read_results(Path(source)):
            by_folder[result.rollout_dir.resolve()] = result
    return list(by_folder.values())


def _rows(
    results: Sequence[RolloutResult], format: str, selection: TrainingSelection, account: TrainingRows
) -> Iterator[Json]:
    """The rows of a conversion, which are counted in `account`. It ends by raising if there were none."""
    if format not in FORMATS:
        raise ConfigError(f"{format!r} is not a training format. Give one of: {', '.join(FORMATS)}.")
    if selection.pairs and format != "branch-tree":
        raise ConfigError("--pairs compares forked rollouts. Use it with --format=branch-tree.")
    if selection.per_call and format not in ("prime-sft", "trl-sft", "skyrl-sft"):
        raise ConfigError(f"{format} has rows for whole conversations only. Leave out --per-call.")
    if format == "branch-tree":
        rows = branch_rows(results, selection.reason_to_leave_out, selection.pairs, account.left_out)
    else:
        rows = _conversation_rows(results, format, selection, account)
    for row in rows:
        account.rows += 1
        yield row
    if not account.rows:
        raise ConfigError(
            f"No rollout gives a {format} row. Left out: {account.reasons or 'none'}. "
            "Convert another job, or widen the selection."
        )


def _write(rows: Iterable[Json], format: str, target: Path, account: TrainingRows) -> None:
    with new_file(target) as draft:
        if format == "verl-sft":
            from pytest_benchflow.exports.parquet import write_parquet

            account.notes += write_parquet(list(rows), draft)
        else:
            with draft.open("wb") as file:
                file.writelines(map(to_json, rows))


def _conversation_rows(
    results: Sequence[RolloutResult], format: str, selection: TrainingSelection, account: TrainingRows
) -> Iterator[Json]:
    """The rows of any format but `branch-tree`. Rollouts that give none are counted in `account`."""
    for result, labels in labelled_rollouts(results, per_job=selection.per_job, notes=account.notes):
        if reason := selection.reason_to_leave_out(result):
            account.left_out[reason] += 1
            continue
        try:
            rows = (
                _token_rows(result, labels)
                if format == "tokens"
                else _chat_rows(result, format, selection, labels)
            )
        except NoTokenIdsError:
            account.left_out["without whole token ids (--bench-token-ids records them)"] += 1
            continue
        if not rows:
            lacks = "a call through the model proxy" if format == "tokens" else "a reply from the agent"
            account.left_out[f"without {lacks}"] += 1
        yield from rows


def _token_rows(result: RolloutResult, labels: Json) -> list[Json]:
    return [labels | vars(sequence) for sequence in result.token_sequences()]


def _chat_rows(result: RolloutResult, format: str, selection: TrainingSelection, labels: Json) -> list[Json]:
    exchanges = chats.exchanges(result)
    if exchanges and format == "openenv-episodes":
        longest = max(chats.conversations(exchanges), key=lambda exchange: len(exchange.prompt))
        return [_episode_row(result, longest, labels)]
    rows = []
    for exchange in exchanges if selection.per_call else chats.conversations(exchanges):
        origin = {"role": exchange.role, "exchange_index": exchange.index, "source": exchange.source}
        rows.append({**_ROW_BUILDERS[format](exchange, result), **labels, **origin, **exchange.tokens})
    return rows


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


def _tool_trace(result: RolloutResult, exchange: ChatExchange) -> list[Json]:
    """Each tool call of a conversation with its result, as OpenEnv records them."""
    answers: dict[str, list[str]] = defaultdict(list)
    for message in exchange.prompt:
        if message["role"] == "tool":
            answers[message["tool_call_id"]].append(message["content"])
    # The model never saw the results of its last reply's calls, so only the trajectory has them.
    if last_ids := {call["id"] for call in exchange.reply.get("tool_calls", ())} - answers.keys():
        for message in chats.transcript(result):
            if message.get("tool_call_id") in last_ids:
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
    trace = _tool_trace(result, exchange)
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
