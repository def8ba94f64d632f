"""A recording of a rollout's model calls: writing it, reading it, and comparing a request with it."""

import secrets
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ValidationError

from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.files import read_text, to_json
from pytest_benchflow.core.journal import Journal
from pytest_benchflow.core.names import short_hash, slug
from pytest_benchflow.core.result import FORMAT_VERSION
from pytest_benchflow.models.dialects.transcript import (
    TranscriptPart,
    is_from_model,
    request_transcript,
)
from pytest_benchflow.models.dialects.wire import Dialect, Json, ModelRequest, Purpose
from pytest_benchflow.models.proxy.differences import (
    RequestDifference,
    compare_transcripts,
)
from pytest_benchflow.models.proxy.recorded_secrets import (
    hide_secrets,
)
from pytest_benchflow.models.proxy.recording_key import RecordingKey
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


@dataclass(frozen=True)
class RequestSummary:
    """What a recording keeps of a request, and what a replay compares."""

    dialect: Dialect
    model: str
    tool_names: list[str]
    parts: list[TranscriptPart]


def summarise_request(request: ModelRequest, journal: Journal) -> RequestSummary:
    tool_names = sorted(str(tool.get("name") or tool.get("type")) for tool in request.tools)
    parts = [
        TranscriptPart(part.kind, journal.redactor.text(part.text)) for part in request_transcript(request)
    ]
    return RequestSummary(request.dialect, request.model, tool_names, parts)


def recording_path(folder: Path, key: RecordingKey) -> Path:
    """The file in `folder` for the recording that `key` names."""
    return folder / f"{slug(key.name, limit=150)}.jsonl"


class Recorder:
    """The writer of a rollout's calls to a recording.

    It writes to a draft first, so that a rollout that meets a fault leaves an earlier recording as it was.
    """

    def __init__(self, folder: Path, key: RecordingKey, journal: Journal) -> None:
        self._path = recording_path(folder, key)
        self._journal = journal
        self._draft = folder / f".{secrets.token_hex(6)}.tmp"
        #: The number of each part that has been written, by the part's hash.
        self._part_numbers: dict[str, int] = {}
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
        line = {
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
        with self._draft.open("ab") as file:
            file.write(to_json(self._journal.redactor.value(line)))

    def close(self, keep: bool) -> None:
        """Make the draft the recording if `keep` is true and it holds a call. Otherwise delete it."""
        if keep and self._draft.exists() and self._draft.stat().st_size:
            self._draft.replace(self._path)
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


def differences_from(entry: ReplayEntry, request: RequestSummary, exact: bool) -> list[RequestDifference]:
    """How a request differs from a recorded one: in its model, its transcript and its tools."""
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
    if recorded.tools != request.tool_names:
        removed = " ".join(sorted(set(recorded.tools) - set(request.tool_names)))
        added = " ".join(sorted(set(request.tool_names) - set(recorded.tools)))
        one_has_no_tools = not recorded.tools or not request.tool_names
        differences.append(
            RequestDifference("tools", "the list of tools", removed, added, decisive=one_has_no_tools)
        )
    return differences


def read_recording(path: Path) -> list[ReplayEntry]:
    entries: list[ReplayEntry] = []
    numbered_parts: list[TranscriptPart] = []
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
        entries.append(ReplayEntry(line_number, recorded, parts))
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
