"""What the page shows of one rollout, cut down to its share of the page."""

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
from pytest_benchflow.jobs.reading import own_file, verifier_logs
from pytest_benchflow.jobs.tables import dollars, duration
from pytest_benchflow.rewards.workspace.changes import Changes

Json = dict[str, Any]

#: No text is cut shorter than this. Rather, entries in the middle of a long list are left out.
_SHORTEST_TEXT = 240
_DIFF_HEADER = re.compile(r"\A--- .*\n\+\+\+ .*\n")
_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def details(result: RolloutResult, budget: int) -> Json:
    """`budget` is roughly how many characters to keep."""
    problems: list[str] = []

    def section(read: Callable[[RolloutResult], list[Json]], share: float) -> list[Json]:
        try:
            return _fitted(read(result), int(budget * share))
        except (BenchError, OSError, ValueError) as error:
            problems.append(f"Part of this rollout's folder could not be read: {error}"[:500])
            return []

    sections = {
        "events": section(_events, 0.55),
        "files": section(_changes, 0.15),
        "checks": section(
            lambda r: [{"name": c.name, "status": c.status, "text": c.message} for c in r.checks], 0.05
        ),
        "verifier": section(lambda r: _logs(r, verifier_logs(r), budget), 0.15),
        "findings": section(
            lambda r: [{**dict(f), "detail": None, "text": f.detail} for f in r.findings], 0.05
        ),
        "logs": section(lambda r: _logs(r, _other_logs(r), budget), 0.05),
    }
    faults = dict.fromkeys(
        f"{f.kind}: {_cut(f.message, 4000)}" for f in (result.fault, result.agent_fault) if f
    )
    return {
        "name": result.rollout_dir.name,
        "task": result.task,
        "outcome": result.outcome,
        "reward": result.reward,
        "faults": list(faults),
        "notes": [*result.notes, *problems],
        "facts": [[name, str(value)] for name, value in _facts(result).items() if value not in (None, "")],
        **sections,
    }


def _facts(result: RolloutResult) -> Json:
    usage, judge = result.usage, result.judge_usage
    return {
        "Agent": " ".join([result.agent, *(role.agent_version or "" for role in result.roles[:1])]),
        "Model": result.model,
        "Trial": f"{result.trial}, attempt {result.attempt}",
        "Expected": result.expected,
        "Threshold": result.threshold,
        "Rewards": ", ".join(f"{name} {value:g}" for name, value in (result.rewards or {}).items()),
        "Tokens": usage
        and f"{usage.input_tokens:,} in ({usage.cache_read_tokens:,} cached), {usage.output_tokens:,} out",
        "Cost": usage and dollars(usage.cost_usd),
        "Judge's cost": judge and dollars(judge.cost_usd),
        "Time": ", ".join(f"{phase} {duration(seconds)}" for phase, seconds in result.timing.items()),
        "Started": f"{result.started_at:%Y-%m-%d %H:%M:%S %Z}",
        "Sandbox": result.sandbox + ("" if result.task_image else ", not the task's image"),
        "Image": result.image,
        "Isolation": result.isolation,
        "Agent's exit code": result.agent_exit_code,
        "Verifier's exit code": result.verifier_exit_code,
        "Overrides": json.dumps(result.overrides, ensure_ascii=False, default=str)
        if result.overrides
        else None,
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
    """Text arguments as they are, so that a script keeps its lines."""
    values = {
        name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for name, value in (event.arguments or {}).items()
    }
    lines = [value if len(values) == 1 else f"{name}: {value}" for name, value in values.items()]
    return "\n".join(lines) or event.text


def _changes(result: RolloutResult) -> list[Json]:
    """Each step's changes, or else the rollout's."""
    places = {f"{step.name}: ": Path(layout.STEPS_DIR, step.name) for step in result.steps} or {"": Path()}
    entries: list[Json] = []
    for prefix, place in places.items():
        if path := own_file(result.rollout_dir, place / layout.CHANGES):
            changes = Changes.model_validate_json(read_text(path, limit=MAX_RECORD_BYTES))
            for file in changes.files:
                diff = _DIFF_HEADER.sub("", file.diff or "")
                entries.append({"name": prefix + file.path, "change": file.change, "text": diff})
            if changes.omitted:
                entries.append({"gap": changes.omitted, "text": ""})
    return entries


def _other_logs(result: RolloutResult) -> list[Path]:
    names = [
        layout.AGENT_LOG,
        "agent/oracle.txt",
        *([] if result.scored else [layout.BUILD_LOG, layout.SETUP_LOG]),
    ]
    return [path for name in names if (path := own_file(result.rollout_dir, name))]


def _logs(result: RolloutResult, paths: Sequence[Path], limit: int) -> list[Json]:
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


def _fitted(entries: list[Json], budget: int) -> list[Json]:
    """The entries within `budget`: short texts stay whole, and the long ones share what is left."""
    most = max(2, budget // _SHORTEST_TEXT)
    if len(entries) > most:
        entries = [
            *entries[: most // 2],
            {"gap": len(entries) - most // 2 * 2, "text": ""},
            *entries[-(most // 2) :],
        ]
    lengths, limit = sorted(len(entry["text"]) for entry in entries), budget
    for index, length in enumerate(lengths):
        limit = budget // (len(lengths) - index)
        if length > limit:
            break
        budget -= length
    limit = max(limit, _SHORTEST_TEXT)
    for entry in entries:
        entry["text"] = _COLOURS.sub("", _cut(entry["text"], limit, entry.pop("unread", None) or 0))
    return [{key: value for key, value in entry.items() if value is not None} for entry in entries]


def _cut(text: str, limit: int, unread: int = 0) -> str:
    if len(text) <= limit and not unread:
        return text
    half = min(limit, len(text)) // 2
    return f"{text[:half]}\n[… {len(text) - 2 * half + unread:,} characters left out …]\n{text[-half:]}"
