"""Exporting a job as Inspect AI's JSON logs, one for each arm. Writing them does not need Inspect."""

from collections.abc import Sequence
from pathlib import Path

from pytest_benchflow.core.files import to_json
from pytest_benchflow.core.names import short_hash, slug
from pytest_benchflow.core.result import RolloutResult, Usage
from pytest_benchflow.exports.chats import Json, arguments_of, transcript
from pytest_benchflow.jobs.output import write_file
from pytest_benchflow.jobs.reading import StoredJob
from pytest_benchflow.jobs.statistics import Group, split_by_arm, split_by_task, summarise

SCORER_NAME = "reward"
#: The length of the ids that Inspect makes itself.
_ID_LENGTH = 22


def export_logs(job: StoredJob, log_dir: Path) -> list[Path]:
    """Write an Inspect log into `log_dir` for each arm that has results, and return their paths."""
    arms = split_by_arm(job.results)
    written = []
    for group in summarise(job.results, job.planned).groups:
        if results := arms.get(group.arm):
            started = min(result.started_at for result in results)
            # Inspect lists only the JSON files that are named in this way.
            name = (
                f"{started:%Y-%m-%dT%H-%M-%S}_{slug(group.label, 'A-Za-z0-9.-')}_{short_hash(job.name)}.json"
            )
            write_file(log_dir / name, to_json(_eval_log(job.name, group, results), indent=1))
            written.append(log_dir / name)
    return written


def inspect_messages(result: RolloutResult) -> list[Json]:
    """The conversation in the shape of Inspect's chat messages."""
    messages = []
    tool_names = {}
    for chat_message in transcript(result):
        message = {"role": chat_message["role"], "content": chat_message["content"]}
        if thought := chat_message.get("reasoning_content"):
            message["content"] = [
                {"type": "reasoning", "reasoning": thought},
                {"type": "text", "text": chat_message["content"]},
            ]
        if calls := chat_message.get("tool_calls"):
            tool_names.update({call["id"]: call["function"]["name"] for call in calls})
            message["tool_calls"] = [
                {"id": c["id"], "function": tool_names[c["id"]], "arguments": arguments_of(c)} for c in calls
            ]
        if chat_message["role"] == "tool":
            message.update(
                tool_call_id=chat_message["tool_call_id"],
                function=tool_names.get(chat_message["tool_call_id"]),
            )
        messages.append(message)
    return messages


def _eval_log(job: str, group: Group, results: Sequence[RolloutResult]) -> Json:
    """One arm's log, in which the trials of a task are the epochs of a sample."""
    tasks = split_by_task(results)
    model = group.arm.model or "none/none"
    started = min(result.started_at for result in results)
    ended = max(result.finished_at for result in results)
    identity = short_hash(f"{job} {group.label} {started}", _ID_LENGTH)
    figures = {"mean": group.mean_reward, "score": group.score, "score_of_planned": group.score_of_planned}
    metrics = {name: {"name": name, "value": value} for name, value in figures.items() if value is not None}
    return {
        "version": 2,
        "status": "cancelled" if group.missing else "success",
        "eval": {
            **dict.fromkeys(("eval_id", "run_id", "task_id"), identity),
            "created": started.isoformat(),
            "task": job,
            "solver": group.label,
            "dataset": {"name": results[0].dataset or job, "samples": len(tasks), "sample_ids": list(tasks)},
            "model": model,
            "config": {"epochs": max(map(len, tasks.values()))},
            "metadata": {
                "runner": results[0].runner,
                **group.arm.model_dump(),
                "overrides": results[0].overrides,
            },
        },
        "results": {
            "total_samples": group.planned,
            "completed_samples": group.scored,
            "scores": [
                {
                    "name": SCORER_NAME,
                    "scorer": SCORER_NAME,
                    "scored_samples": group.scored,
                    "metrics": metrics,
                }
            ],
        },
        "stats": {
            "started_at": started.isoformat(),
            "completed_at": ended.isoformat(),
            "model_usage": _usage(model, group.usage),
        },
        "samples": [
            _sample(task, epoch, model, result)
            for task, trials in tasks.items()
            for epoch, result in enumerate(sorted(trials, key=lambda result: result.trial), 1)
        ],
    }


def _sample(task: str, epoch: int, model: str, result: RolloutResult) -> Json:
    messages = inspect_messages(result)
    score = {"value": result.reward, "explanation": result.error, "metadata": result.rewards}
    problem = result.error or result.outcome
    error = {"message": problem, "traceback": problem, "traceback_ansi": problem}
    return {
        "id": task,
        "epoch": epoch,
        "input": next((message["content"] for message in messages if message["role"] == "user"), task),
        "target": "",
        "messages": messages,
        "scores": {SCORER_NAME: score} if result.scored else None,
        "error": None if result.scored else error,
        "metadata": {
            "outcome": result.outcome,
            "suspicious": result.suspicious,
            "rollout": result.rollout_dir.name,
            "task_digest": result.task_digest,
        },
        "model_usage": _usage(model, result.usage),
        "total_time": result.timing.get("total"),
    }


def _usage(model: str, usage: Usage | None) -> Json:
    if usage is None:
        return {}
    counts = {
        # Inspect counts cached tokens apart from the rest of the input.
        "input_tokens": usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens,
        "input_tokens_cache_read": usage.cache_read_tokens,
        "input_tokens_cache_write": usage.cache_write_tokens,
        "output_tokens": usage.output_tokens,
        "total_tokens": usage.total_tokens,
        "total_cost": usage.cost_usd,
    }
    return {model: counts}
