"""The data that the report shows for one rollout, shortened to fit that rollout's share of the page."""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pytest_benchflow.core import layout
from pytest_benchflow.core.errors import BenchError
from pytest_benchflow.core.events import Event
from pytest_benchflow.core.files import read_text
from pytest_benchflow.core.result import MAX_RECORD_BYTES, RolloutResult
from pytest_benchflow.jobs.phrases import dollars, duration, rollout_remarks, shown_findings, suspicion
from pytest_benchflow.jobs.rollout_files import file_inside, verifier_logs
from pytest_benchflow.rewards.workspace.changes import Changes

Json = dict[str, Any]

#: No text is cut shorter than this. Rather, entries in the middle of a long list are left out.
_SHORTEST_TEXT = 240
_MAX_PROBLEM_LENGTH = 500
_MAX_FAULT_LENGTH = 4000
_DIFF_HEADER = re.compile(r"\A--- .*\n\+\+\+ .*\n")
_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def rollout_details(result: RolloutResult, budget: int) -> Json:
    """The data that `report.js` shows for an opened rollout, cut to roughly `budget` characters."""
    problems: list[str] = []

    def section(read: Callable[[RolloutResult], list[Json]], share: float) -> list[Json]:
        """Read a section and fit it to its share of the budget. One that cannot be read is left empty."""
        try:
            return _fit_to_budget(read(result), int(budget * share))
        except (BenchError, OSError, ValueError) as error:
            problems.append(f"Part of this rollout's folder could not be read: {error}"[:_MAX_PROBLEM_LENGTH])
            return []

    sections = {
        "events": section(_events, share=0.55),
        "files": section(_changes, share=0.15),
        "checks": section(_checks, share=0.05),
        "verifier": section(lambda r: _logs(r, verifier_logs(r), budget), share=0.15),
        "findings": section(_findings, share=0.05),
        "experiments": _experiments(result),
        "logs": section(lambda r: _logs(r, _other_logs(r), budget), share=0.05),
    }
    # The two faults are often the same one, which is shown once.
    faults = dict.fromkeys(
        f"{fault.kind}: {_cut_middle(fault.message, _MAX_FAULT_LENGTH)}"
        for fault in (result.fault, result.agent_fault)
        if fault
    )
    return {
        "name": result.rollout_dir.name,
        "task": result.task,
        "outcome": result.outcome,
        "reward": result.reward,
        "suspicion": suspicion(result),
        "faults": list(faults),
        "notes": [*result.notes, *problems],
        "facts": [[name, str(value)] for name, value in _facts(result).items() if value not in (None, "")],
        **sections,
    }


def _facts(result: RolloutResult) -> Json:
    """The labelled values of the Details tab. Those that are None or empty are not shown."""
    usage, judge = result.usage, result.judge_usage
    agent = result.agent
    if result.roles:
        agent += f" {result.roles[0].agent_version or ''}"
    tokens = None
    if usage:
        tokens = (
            f"{usage.input_tokens:,} in ({usage.cache_read_tokens:,} cached), {usage.output_tokens:,} out"
        )
    overrides = json.dumps(result.overrides, ensure_ascii=False, default=str) if result.overrides else None
    return {
        "Agent": agent,
        "Model": result.model,
        "Trial": f"{result.trial}, attempt {result.attempt}",
        "Expected": result.expected,
        "Threshold": result.threshold,
        "Rewards": ", ".join(f"{name} {value:g}" for name, value in (result.rewards or {}).items()),
        "Tokens": tokens,
        "Cost": dollars(usage.cost_usd) if usage else None,
        "Judge's cost": dollars(judge.cost_usd) if judge else None,
        **rollout_remarks(result),
        "Time": ", ".join(f"{phase} {duration(seconds)}" for phase, seconds in result.timing.items()),
        "Started": f"{result.started_at:%Y-%m-%d %H:%M:%S %Z}",
        "Sandbox": result.sandbox + ("" if result.task_image else ", not the task's image"),
        "Image": result.image,
        "Isolation": result.isolation,
        "Agent's exit code": result.agent_exit_code,
        "Verifier's exit code": result.verifier_exit_code,
        "Overrides": overrides,
        "Task digest": result.task_digest,
        "Runner": f"{result.runner} {result.runner_version or ''}",
    }


def _events(result: RolloutResult) -> list[Json]:
    events = result.trajectory
    start = events[0].time if events else 0
    return [
        {
            "type": event.type,
            "role": None if event.role == "agent" else event.role,
            "at": duration(max(0, event.time - start)) if start else None,
            "name": event.name,
            "failed": event.is_error or None,
            "text": _arguments(event) if event.type == "tool_call" else event.text,
        }
        for event in events
    ]


def _arguments(event: Event) -> str:
    """A tool call's arguments as text. Strings are not quoted as JSON, so that a script keeps its lines."""
    values = {
        name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for name, value in (event.arguments or {}).items()
    }
    lines = [value if len(values) == 1 else f"{name}: {value}" for name, value in values.items()]
    return "\n".join(lines) or event.text


def _checks(result: RolloutResult) -> list[Json]:
    return [{"name": check.name, "status": check.status, "text": check.message} for check in result.checks]


def _findings(result: RolloutResult) -> list[Json]:
    # The detail moves to `text`, which is the key that is cut to fit.
    return [{**dict(finding), "detail": None, "text": finding.detail} for finding in shown_findings(result)]


def _experiments(result: RolloutResult) -> list[Json]:
    """Every experiment, whatever the budget: they are few, and each is a part of the verdict."""
    return [
        {"name": each.kind, "folder": each.folder, "text": _cut_middle(each.summary, _MAX_FAULT_LENGTH)}
        for each in result.experiments
    ]


def _changes(result: RolloutResult) -> list[Json]:
    """The files that the agent changed, with their diffs: for each step, or else for the whole rollout."""
    if result.steps:
        folders = {f"{step.name}: ": Path(layout.STEPS_DIR, step.name) for step in result.steps}
    else:
        folders = {"": Path()}
    entries: list[Json] = []
    for prefix, folder in folders.items():
        if path := file_inside(result.rollout_dir, folder / layout.CHANGES):
            changes = Changes.model_validate_json(read_text(path, limit=MAX_RECORD_BYTES))
            for file in changes.files:
                diff = _DIFF_HEADER.sub("", file.diff or "")
                entries.append({"name": prefix + file.path, "change": file.change, "text": diff})
            if changes.omitted:
                entries.append({"gap": changes.omitted, "text": ""})
    return entries


def _other_logs(result: RolloutResult) -> list[Path]:
    names = [layout.AGENT_LOG, "agent/oracle.txt"]
    if not result.scored:
        names += [layout.BUILD_LOG, layout.SETUP_LOG]
    return [path for name in names if (path := file_inside(result.rollout_dir, name))]


def _logs(result: RolloutResult, paths: Sequence[Path], limit: int) -> list[Json]:
    """The first and last `limit` bytes of each log that is not blank. `unread` counts those between."""
    logs = []
    for path in paths:
        size = path.stat().st_size
        with path.open("rb") as file:
            start = file.read(limit)
            file.seek(max(limit, size - limit))
            text = (start + file.read(limit)).decode("utf-8", "replace")
        if text.strip():
            name = path.relative_to(result.rollout_dir).as_posix()
            logs.append({"name": name, "text": text, "unread": max(0, size - 2 * limit) or None})
    return logs


def _fit_to_budget(entries: list[Json], budget: int) -> list[Json]:
    """Shorten a section's entries to about `budget` characters, and drop their keys that are None.

    If there are too many entries, those in the middle are replaced by one whose `gap` says how many they
    were.
    """
    max_entries = max(2, budget // _SHORTEST_TEXT)
    if len(entries) > max_entries:
        kept_at_each_end = max_entries // 2
        gap = {"gap": len(entries) - 2 * kept_at_each_end, "text": ""}
        entries = [*entries[:kept_at_each_end], gap, *entries[-kept_at_each_end:]]
    limit = _length_limit([len(entry["text"]) for entry in entries], budget)
    for entry in entries:
        unread = entry.pop("unread", None) or 0
        entry["text"] = _COLOURS.sub("", _cut_middle(entry["text"], limit, unread))
    return [{key: value for key, value in entry.items() if value is not None} for entry in entries]


def _length_limit(lengths: list[int], budget: int) -> int:
    """The length to cut texts to, so that the short ones stay whole and the long ones share what is left."""
    limit = budget
    for index, length in enumerate(sorted(lengths)):
        limit = budget // (len(lengths) - index)
        if length > limit:
            break
        budget -= length
    return max(limit, _SHORTEST_TEXT)


def _cut_middle(text: str, limit: int, unread: int = 0) -> str:
    """Keep `limit` characters from the two ends of a text, and say how many are left out between them.

    `unread` is how much of the middle was never read.
    """
    if len(text) <= limit and not unread:
        return text
    half = min(limit, len(text)) // 2
    return f"{text[:half]}\n[… {len(text) - 2 * half + unread:,} characters left out …]\n{text[-half:]}"
