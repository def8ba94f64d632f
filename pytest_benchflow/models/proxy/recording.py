"""A recording of a rollout's model calls: writing it, reading it, and comparing a request with it."""

import json
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel, ValidationError

from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.files import read_text, to_json
from pytest_benchflow.core.journal import Journal
from pytest_benchflow.core.names import short_hash
from pytest_benchflow.core.result import FORMAT_VERSION
from pytest_benchflow.models.dialects.transcript import (
    TranscriptPart,
    is_from_model,
    request_transcript,
)
from pytest_benchflow.models.dialects.wire import Dialect, Json, ModelRequest, Purpose
from pytest_benchflow.models.proxy.access import ModelAccess
from pytest_benchflow.models.proxy.differences import (
    RequestDifference,
    compare_transcripts,
    edited_prompts,
    tool_differences,
)
from pytest_benchflow.models.proxy.recorded_secrets import (
    hide_secrets,
)
from pytest_benchflow.models.proxy.recording_key import (
    RecordedTask,
    RecordingKey,
    recorded_task,
    store_recording,
)
from pytest_benchflow.models.proxy.route_state import RouteState

MAX_RECORDING_BYTES = 512 * 2**20


class RecordedCall(BaseModel):
    """One line of a recording: a call as its caller made it, and what the caller got."""

    schema_version: int = FORMAT_VERSION
    role: str
    purpose: Purpose
    dialect: Dialect
    model: str
    tools: list[str]
    #: A part that the file has given before appears as its number, counted from 0.
    parts: list[int | TranscriptPart]
    status: int
    reply: Json
    #: The description and schema of each tool that no earlier line has given in this form, by its name.
    tool_texts: dict[str, str] = {}
    #: The digest of each skill that the role was given. None if it is as in the role's last line, or unknown.
    skills: dict[str, str] | None = None
    #: In each agent's first line only.
    access: ModelAccess | None = None
    #: In the first line only.
    task: RecordedTask | None = None


@dataclass(frozen=True)
class RequestSummary:
    """What a recording keeps of a request, and what a replay compares."""

    dialect: Dialect
    model: str
    tool_names: list[str]
    parts: list[TranscriptPart]
    tool_texts: dict[str, str] = field(default_factory=dict)
    #: What the user gave: each role's skills by their digests, and the texts of prompts and options.
    skills: dict[str, dict[str, str]] = field(default_factory=dict)
    own_prompts: list[str] = field(default_factory=list)


def summarise_request(request: ModelRequest, journal: Journal) -> RequestSummary:
    tool_names = sorted(map(_tool_name, request.tools))
    parts = [
        TranscriptPart(part.kind, journal.redactor.text(part.text)) for part in request_transcript(request)
    ]
    tool_texts = {_tool_name(tool): journal.redactor.text(_tool_text(tool)) for tool in request.tools}
    own_prompts = [journal.redactor.text(text) for text in journal.own_prompts]
    return RequestSummary(
        request.dialect, request.model, tool_names, parts, tool_texts, journal.given_skills, own_prompts
    )


def _tool_name(tool: Json) -> str:
    return str(tool.get("name") or tool.get("type"))


def _tool_text(tool: Json) -> str:
    """A tool's description, and then the rest of its definition as JSON."""
    rest = {key: value for key, value in tool.items() if key not in ("name", "description", "cache_control")}
    return f"{tool.get('description') or ''}\n{json.dumps(rest, sort_keys=True, ensure_ascii=False)}"


class Recorder:
    """The writer of a rollout's calls to a recording.

    It writes to a draft first, so that a rollout that meets a fault leaves an earlier recording as it was.
    """

    def __init__(self, folder: Path, key: RecordingKey, journal: Journal) -> None:
        self._folder = folder
        self._key = key
        self._journal = journal
        self._draft = folder / f".{secrets.token_hex(6)}.tmp"
        #: The number of each part that has been written, by the part's hash.
        self._part_numbers: dict[str, int] = {}
        self._tool_texts: dict[str, str] = {}
        self._skills: dict[str, dict[str, str]] = {}
        self._agents: set[str] = set()
        self._task = recorded_task(folder, key)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._draft.touch()
        except OSError as cause:
            raise ConfigError(
                f"{folder}: cannot hold recordings ({cause.strerror}). Give a folder."
            ) from None

    def add(self, route: RouteState, request: ModelRequest, status: int, reply: Json) -> None:
        """Append a call, with its request and its reply both in the caller's dialect."""
        summary = summarise_request(request, self._journal)
        stored_parts: list[int | TranscriptPart] = []
        for part in summary.parts:
            digest = short_hash(f"{part.kind} {part.text}", 32)
            if digest in self._part_numbers:
                stored_parts.append(self._part_numbers[digest])
            else:
                stored_parts.append(part)
                self._part_numbers[digest] = len(self._part_numbers)
        line: Json = {
            "schema_version": FORMAT_VERSION,
            "role": route.role,
            "purpose": route.purpose,
            "dialect": request.dialect,
            "model": request.model,
            "tools": summary.tool_names,
            "parts": stored_parts,
            "status": status,
            "reply": hide_secrets(reply, self._journal.redactor, route.token),
        }
        line = self._journal.redactor.value(line) | dict(self._news(route, summary))
        with self._draft.open("ab") as file:
            file.write(to_json(line))

    def _news(self, route: RouteState, summary: RequestSummary) -> Iterator[tuple[str, Json]]:
        """The fields that a line has only where they differ from the earlier lines'."""
        role = route.role
        if route.purpose == "agent" and role not in self._agents:
            yield "access", ModelAccess.of(route.endpoint).model_dump()
            self._agents.add(role)
        if self._task:
            yield "task", self._task.model_dump()
            self._task = None
        if changed := dict(sorted(summary.tool_texts.items() - self._tool_texts.items())):
            yield "tool_texts", changed
            self._tool_texts |= changed
        if role in summary.skills and summary.skills[role] != self._skills.get(role):
            yield "skills", summary.skills[role]
            self._skills[role] = summary.skills[role]

    def close(self, keep: bool) -> None:
        """Make the draft the recording if `keep` is true and it holds a call. Otherwise delete it."""
        if keep and self._draft.exists() and self._draft.stat().st_size:
            store_recording(self._draft, self._folder, self._key)
        self._draft.unlink(missing_ok=True)


def recorded_call(
    request: RequestSummary, role: str, purpose: Purpose, status: int, reply: Json
) -> RecordedCall:
    """A call as a recording would hold it if it were the first, with nothing left out as given before."""
    return RecordedCall(
        role=role,
        purpose=purpose,
        dialect=request.dialect,
        model=request.model,
        tools=request.tool_names,
        parts=list(request.parts),
        status=status,
        reply=reply,
    )


@dataclass
class ReplayEntry:
    """A recorded call during a replay."""

    line_number: int
    recorded: RecordedCall
    #: The request's transcript, with each number replaced by the part that it stands for.
    parts: list[TranscriptPart]
    is_side_call: bool = False
    used: bool = False
    #: No model had answered yet, so its prompt is all the user's and the agent's own.
    before_any_work: bool = False
    #: The tools' texts and the role's skills as they then were. An earlier release recorded neither.
    tool_texts: dict[str, str] = field(default_factory=dict)
    skills: dict[str, str] | None = None


def differences_from(entry: ReplayEntry, request: RequestSummary, exact: bool) -> list[RequestDifference]:
    """How a request differs from a recorded one: in its model, transcript, tools and skills."""
    recorded = entry.recorded
    differences = []
    old_model = f"{recorded.dialect} {recorded.model}"
    new_model = f"{request.dialect} {request.model}"
    if old_model != new_model:
        differences.append(RequestDifference("model", "the model", old_model, new_model, decisive=True))
    differences += compare_transcripts(
        entry.parts,
        request.parts,
        with_tools=bool(request.tool_names),
        exact=exact,
        before_any_work=entry.before_any_work,
    )
    if all(difference.kind != "prompt" for difference in differences):
        differences += edited_prompts(entry.parts, request.parts, request.own_prompts)
    if recorded.tools != request.tool_names:
        removed = " ".join(sorted(set(recorded.tools) - set(request.tool_names)))
        added = " ".join(sorted(set(request.tool_names) - set(recorded.tools)))
        one_has_no_tools = not recorded.tools or not request.tool_names
        differences.append(RequestDifference("tools", "the list of tools", removed, added, one_has_no_tools))
    differences += tool_differences(entry.tool_texts, request.tool_texts)
    if entry.skills is not None and recorded.role in request.skills:
        differences += _skill_differences(entry.skills, request.skills[recorded.role])
    return differences


def _skill_differences(recorded: dict[str, str], given: dict[str, str]) -> Iterator[RequestDifference]:
    for name in sorted(recorded | given):
        old, new = recorded.get(name, "absent"), given.get(name, "absent")
        if old != new:
            yield RequestDifference("skills", f"the skill {name}", old, new, decisive=False)


def read_recording(path: Path) -> list[ReplayEntry]:
    entries: list[ReplayEntry] = []
    numbered_parts: list[TranscriptPart] = []
    tool_texts: dict[str, str] = {}
    skills: dict[str, dict[str, str]] = {}
    for line_number, line in enumerate(read_text(path, limit=MAX_RECORDING_BYTES).split("\n"), 1):
        if not line.strip():
            continue
        try:
            recorded = RecordedCall.model_validate_json(line)
            numbered_parts += [part for part in recorded.parts if not isinstance(part, int)]
            parts = [numbered_parts[part] if isinstance(part, int) else part for part in recorded.parts]
        except (ValidationError, IndexError):
            raise ConfigError(
                f"{path}:{line_number}: is not a recorded call. Record it again.", kind="replay"
            ) from None
        if recorded.tool_texts:
            tool_texts = tool_texts | recorded.tool_texts
        if recorded.skills is not None:
            skills[recorded.role] = recorded.skills
        entries.append(
            ReplayEntry(line_number, recorded, parts, tool_texts=tool_texts, skills=skills.get(recorded.role))
        )
    _mark_opening_calls(entries)
    return entries


def _mark_opening_calls(entries: list[ReplayEntry]) -> None:
    """Mark the first call of the first agent, and any side call that it made at the same time."""
    sorts = set()
    for entry in entries:
        call = entry.recorded
        sort = (call.model, bool(call.tools))
        is_first_agent = call.purpose == "agent" and call.role == entries[0].recorded.role
        if sort in sorts or not is_first_agent or any(map(is_from_model, entry.parts)):
            return
        sorts.add(sort)
        entry.before_any_work = True
