"""Parsing Claude Code logs, opentraces records and ATIF trajectories into one model, `Trace`."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.files import read_text
from pytest_benchflow.sources.reading import as_dict, as_dicts, as_text

MAX_TRACE_BYTES = 512 * 2**20

_Record = dict[str, Any]
#: The start of a message that Claude Code logs as the user's, though the user did not type it.
_GENERATED_PROMPT = re.compile(
    r"\s*(<(command-|local-command-|bash-|task-notification|ide_)|\[Request interrupted)"
)


@dataclass
class TraceCall:
    """One tool call in a trace."""

    name: str
    arguments: _Record
    #: False for a call that failed, or whose result the trace lacks.
    succeeded: bool = False
    #: The file as the call found it, where the trace has all of it.
    content_before: str | None = None


@dataclass
class Trace:
    """One recorded session of an agent: what the user asked, and the tools that the agent called."""

    format: str
    prompts: list[str] = field(default_factory=list)
    calls: list[TraceCall] = field(default_factory=list)
    cwd: str = ""
    #: The trace itself says that the work did not succeed.
    failed: bool = False


def read_traces(path: Path) -> list[Trace]:
    """The traces in a JSON or JSON Lines file. Empty where it holds something else."""
    records = list(_read_records(path))
    traces = [trace for record in records if (trace := _parse_whole_trace(record))]
    if not traces and any(_is_claude_code_message(record) for record in records):
        return [_parse_claude_code(records)]
    return traces


def _is_claude_code_message(record: _Record) -> bool:
    return record.get("type") in ("user", "assistant") and "message" in record


def _read_records(path: Path) -> Iterator[_Record]:
    """The objects in a file that is either one JSON document or JSON Lines."""
    content = read_text(path, limit=MAX_TRACE_BYTES)
    try:
        whole = json.loads(content)
    except (ValueError, RecursionError) as error:
        broken_at = getattr(error, "lineno", 1)
    else:
        yield from as_dicts(whole if isinstance(whole, list) else [whole])
        return
    lines = content.split("\n")
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            yield from as_dicts([json.loads(line)])
        except (ValueError, RecursionError):
            # A log that is still being written may end in half a line.
            if number < len(lines) or number == 1:
                # A document of many lines always fails here on line 1. Parsing it whole found the real line.
                at = broken_at if number == 1 else number
                raise ConfigError(f"{path}:{at}: is not valid JSON. Mend or remove that line.") from None


def _parse_whole_trace(record: _Record) -> Trace | None:
    """The trace in a record that holds a whole session, or None for any other record."""
    if str(record.get("schema_version")).startswith("ATIF"):
        return _parse_atif(record)
    if "trace_id" in record and "steps" in record:
        return _parse_opentraces(record)
    if messages := as_dicts(record.get("messages")):
        lines = [{"cwd": record.get("cwd")}]
        for message in messages:
            is_log_line = "message" in message
            lines.append(message if is_log_line else {"type": message.get("role"), "message": message})
        return _parse_claude_code(lines)
    return None


def _parse_claude_code(lines: list[_Record]) -> Trace:
    cwds = (as_text(line.get("cwd")) for line in lines)
    trace = Trace("claude-code", cwd=next((cwd for cwd in cwds if cwd), ""))
    calls: dict[str, TraceCall] = {}
    for line in lines:
        # Lines of other types repeat the messages as they were sent, without what the tools found.
        if line.get("type") not in ("user", "assistant"):
            continue
        content = as_dict(line.get("message")).get("content")
        for block in as_dicts(content):
            if block.get("type") == "tool_use":
                calls.setdefault(
                    str(block.get("id")), TraceCall(as_text(block.get("name")), as_dict(block.get("input")))
                )
            elif block.get("type") == "tool_result" and (call := calls.get(str(block.get("tool_use_id")))):
                call.succeeded = not block.get("is_error")
                call.content_before = _content_before(
                    as_dict(line.get("toolUseResult") or line.get("tool_use_result"))
                )
        hidden = any(map(line.get, ("isMeta", "isSidechain", "isCompactSummary", "parent_tool_use_id")))
        if line.get("type") == "user" and not hidden:
            parts = (
                [content] if isinstance(content, str) else [as_text([block]) for block in as_dicts(content)]
            )
            _add_prompt(trace, "\n".join(part for part in parts if not _GENERATED_PROMPT.match(part)))
    trace.calls = list(calls.values())
    return trace


def _content_before(result: _Record) -> str | None:
    """A file's content before a tool read or edited it, if the tool's result holds all of it."""
    read = as_dict(result.get("file"))
    whole = read.get("startLine") == 1 and read.get("numLines") == read.get("totalLines")
    content = read.get("content") if whole else result.get("originalFile")
    return content if isinstance(content, str) else None


def _parse_atif(record: _Record) -> Trace:
    agent_extra = as_dict(as_dict(record.get("agent")).get("extra"))
    trace = Trace("atif", cwd=as_text(agent_extra.get("cwd")))
    for step in as_dicts(record.get("steps")):
        if step.get("source") == "user" and not step.get("is_copied_context"):
            _add_prompt(trace, as_text(step.get("message")))
        results = as_dicts(as_dict(step.get("observation")).get("results"))
        failed_ids = [
            result.get("source_call_id") for result in results if as_dict(result.get("extra")).get("is_error")
        ]
        for call in as_dicts(step.get("tool_calls")):
            trace.calls.append(
                TraceCall(
                    name=as_text(call.get("function_name")),
                    arguments=as_dict(call.get("arguments")),
                    succeeded=call.get("tool_call_id") not in failed_ids,
                )
            )
    return trace


def _parse_opentraces(record: _Record) -> Trace:
    trace = Trace("opentraces", failed=as_dict(record.get("outcome")).get("success") is False)
    steps = as_dicts(record.get("steps"))
    results = [result for step in steps for result in as_dicts(step.get("observations"))]
    failed_ids = {str(result.get("source_call_id")) for result in results if result.get("error")}
    for step in steps:
        if step.get("role") == "user" and step.get("call_type") in (None, "main"):
            _add_prompt(trace, as_text(step.get("content")))
        for call in as_dicts(step.get("tool_calls")):
            trace.calls.append(
                TraceCall(
                    name=as_text(call.get("tool_name")),
                    arguments=as_dict(call.get("input")),
                    succeeded=str(call.get("tool_call_id")) not in failed_ids,
                )
            )
    if not trace.prompts:
        _add_prompt(trace, as_text(as_dict(record.get("task")).get("description")))
    return trace


def _add_prompt(trace: Trace, prompt: str) -> None:
    """Add what the user typed to the trace's prompts, without any `<system-reminder>` blocks."""
    first, *reminded = prompt.split("<system-reminder>")
    prompt = "".join([first, *(part.partition("</system-reminder>")[2] for part in reminded)]).strip()
    if prompt and not _GENERATED_PROMPT.match(prompt):
        trace.prompts.append(prompt)
