"""Recording a rollout's model calls, and answering a later run of it from the recording."""

import secrets
import time
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ValidationError

from pytest_benchflow.core.errors import BenchError, ConfigError
from pytest_benchflow.core.files import read_text, to_json
from pytest_benchflow.core.journal import Journal
from pytest_benchflow.core.names import short_hash, slug
from pytest_benchflow.core.result import FORMAT_VERSION
from pytest_benchflow.models.dialects import failures
from pytest_benchflow.models.dialects.transcript import (
    TranscriptPart,
    is_from_model,
    reply_transcript,
    request_transcript,
)
from pytest_benchflow.models.dialects.usage import usage_of
from pytest_benchflow.models.dialects.wire import Dialect, Json, ModelRequest, Purpose, error_body
from pytest_benchflow.models.proxy.calls import ModelCall
from pytest_benchflow.models.proxy.differences import (
    RequestDifference,
    apply_renamings,
    compare_transcripts,
    find_renamings,
)
from pytest_benchflow.models.proxy.faults import GRADED, LOWEST_RANK, CallRank, failure_to_error
from pytest_benchflow.models.proxy.recorded_secrets import (
    has_marker,
    hide_secrets,
    restore_secrets,
    without_markers,
)
from pytest_benchflow.models.proxy.responder import Responder
from pytest_benchflow.models.proxy.route_state import RouteState

MAX_RECORDING_BYTES = 512 * 2**20


class ReplayError(BenchError):
    """The agent asked the model something that the recording does not hold."""

    phase = "agent"
    kind = "replay"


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
class _RequestSummary:
    """What a recording keeps of a request, and what a replay compares."""

    dialect: Dialect
    model: str
    tool_names: list[str]
    parts: list[TranscriptPart]


def _summarise(request: ModelRequest, journal: Journal) -> _RequestSummary:
    tool_names = sorted(str(tool.get("name") or tool.get("type")) for tool in request.tools)
    parts = [
        TranscriptPart(part.kind, journal.redactor.text(part.text)) for part in request_transcript(request)
    ]
    return _RequestSummary(request.dialect, request.model, tool_names, parts)


def recording_path(folder: Path, key: str) -> Path:
    """The file in `folder` for the recording that `key` names."""
    return folder / f"{slug(key, limit=150)}.jsonl"


class Recorder:
    """The writer of a rollout's calls to a recording.

    It writes to a draft first, so that a rollout that meets a fault leaves an earlier recording as it was.
    """

    def __init__(self, folder: Path, key: str, journal: Journal) -> None:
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
        summary = _summarise(request, self._journal)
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


@dataclass
class _ReplayEntry:
    """A recorded call during a replay."""

    line_number: int
    recorded: RecordedCall
    #: The request's transcript, with each number replaced by the part that it stands for.
    parts: list[TranscriptPart]
    is_side_call: bool = False
    used: bool = False


class Replayer:
    """A player of a recording, which answers each call with the one that it repeats, in any order."""

    def __init__(self, folder: Path, key: str, journal: Journal) -> None:
        self._path = recording_path(folder, key)
        self._journal = journal
        if not self._path.is_file():
            raise ConfigError(
                f"{self._path}: there is no such recording. "
                f"Run the same task, agent and model with --bench-record={folder} first.",
                kind="replay",
            )
        self._entries = _read_recording(self._path)
        #: This run's temporary paths, ports and ids, by those that the recording has in their place.
        self._renamings: dict[str, str] = {}
        self._noted_subjects: set[str] = set()
        journal.note(f"The model's replies were replayed from {self._path.name}.")

    async def answer(self, route: RouteState, responder: Responder) -> None:
        """Send the recorded answer to a call, and report it to the route as a real call would be."""
        request = responder.request
        rank = route.faults.on_call_start(request)
        route.faults.on_call_end(rank)
        entry = self._take_matching_entry(route, _summarise(request, self._journal))
        if entry is None:
            body = error_body(request.dialect, 400, "The recording has no such side call.")
            await responder.send_error(400, body)
            return

        status = entry.recorded.status
        reply = apply_renamings(self._reply_of(entry, route), self._renamings)
        call = ModelCall(
            model=request.model,
            dialect=request.dialect,
            request=request.body,
            status=status,
            replayed=True,
            side=entry.is_side_call,
            streamed=request.stream,
        )
        if status == 200:
            call.response = reply
            # Whatever else may now be found in a recorded reply, the recorded run took it for an answer.
            failure = failures.failure_in_reply(request.dialect, reply)
            call.error = failure if failure and failure.kind in GRADED else None
            route.faults.on_call_answered(rank, time.monotonic())
        else:
            call.error = failures.classify(status, reply)
        if call.error:
            error = failure_to_error(call.error, status, host="the recording", key_source="")
            if error.graded:
                route.faults.on_graded_failure(rank, call.error, error)
            else:
                route.faults.on_call_failed(
                    rank, call.error, error, retries_exhausted=False, time_is_over=False
                )
        call.usage = usage_of(request.dialect, call.response or {})
        route.log_call(call)

        if status == 200:
            await responder.send_reply(reply)
        else:
            await responder.send_error(status, reply)

    def close(self) -> None:
        """Note the recorded calls that this run never made, side calls apart."""
        unused = [entry for entry in self._entries if not entry.used and not entry.is_side_call]
        if unused:
            self._journal.note(
                f"The replay left out {len(unused)} recorded calls, from line {unused[0].line_number}."
            )

    def _reply_of(self, entry: _ReplayEntry, route: RouteState) -> Json:
        """A recorded reply with its secrets. Raises if a tool call needs one that this run lacks."""
        reply = restore_secrets(entry.recorded.reply, self._journal.redactor, route.token)
        parts = reply_transcript(entry.recorded.dialect, reply)
        if any(part.kind == "call" and has_marker(part.text) for part in parts):
            raise ReplayError(
                f"{self._path}:{entry.line_number}: the model's tool call held a secret that this run does "
                "not have. Give the task the secrets that it had then. If it was the endpoint's key, record "
                "again with another key."
            )
        return without_markers(reply)

    def _take_matching_entry(self, route: RouteState, request: _RequestSummary) -> _ReplayEntry | None:
        """Find the recorded call that a request repeats, and mark it as used.

        A side call that has none gets None, and any other raises `ReplayError`.
        """
        entries = [
            entry
            for entry in self._entries
            if entry.recorded.role == route.role and entry.recorded.purpose == route.purpose
        ]
        main_rank = _mark_side_calls(entries, route)
        is_side_call = route.faults.rank(bool(request.tool_names), request.model) < main_rank
        candidates = _candidates(entries, request, is_side_call)
        if not candidates:
            if is_side_call:
                return None
            raise self._divergence(route, f"{self._path} has no call left, and the agent made another")

        exact = route.purpose != "agent"
        compared = [(entry, _differences(entry, request, exact)) for entry in candidates]
        entry, differences = min(compared, key=lambda pair: _distance(pair[1]))
        decisive = [each for each in differences if each.decisive or route.config.replay_strict]
        if decisive:
            if is_side_call:
                return None
            raise self._divergence(route, f"against {self._path}:{entry.line_number}, {decisive[0]}")
        if not is_side_call:
            self._note_differences(entry, differences)
        entry.used = True
        self._renamings |= find_renamings(entry.parts, request.parts)
        return entry

    def _note_differences(self, entry: _ReplayEntry, differences: list[RequestDifference]) -> None:
        """Note the first difference in each subject that the replay tolerates."""
        for difference in differences:
            if difference.subject not in self._noted_subjects:
                self._noted_subjects.add(difference.subject)
                self._journal.note(
                    f"The replay went on although, against line {entry.line_number}, {difference}."
                )

    def _divergence(self, route: RouteState, detail: str) -> ReplayError:
        replayed = [
            entry
            for entry in self._entries
            if entry.used and not entry.is_side_call and entry.recorded.role == route.role
        ]
        return ReplayError(
            f"The replay diverged at call {len(replayed) + 1} of {route.role}: {detail}. "
            "If the change is meant, record again with --bench-record."
        )


def _mark_side_calls(entries: list[_ReplayEntry], route: RouteState) -> CallRank:
    """Mark the side calls among one role's entries. Returns the rank of its main conversation."""
    chosen_model = route.endpoint.model
    for entry in entries:
        # Only --bench-base-url, which a replay does not need, keeps the provider in the model's name.
        if chosen_model and entry.recorded.model.partition("/")[2] == chosen_model:
            entry.recorded.model = chosen_model
    ranks = [route.faults.rank(bool(entry.recorded.tools), entry.recorded.model) for entry in entries]
    main_rank = max(ranks, default=LOWEST_RANK)
    for entry, rank in zip(entries, ranks, strict=True):
        entry.is_side_call = rank < main_rank
    return main_rank


def _candidates(
    entries: list[_ReplayEntry], request: _RequestSummary, is_side_call: bool
) -> list[_ReplayEntry]:
    """The unused entries that a request may repeat: those as far into the conversation, or else the next."""
    unused = []
    for entry in entries:
        recorded = entry.recorded
        same_kind = (
            recorded.dialect == request.dialect
            and recorded.model == request.model
            and bool(recorded.tools) == bool(request.tool_names)
        )
        both_main = not is_side_call and not entry.is_side_call
        if not entry.used and (same_kind or both_main):
            unused.append(entry)
    progress = _count_model_parts(request.parts)
    return [entry for entry in unused if _count_model_parts(entry.parts) == progress] or unused[:1]


def _count_model_parts(parts: list[TranscriptPart]) -> int:
    return sum(1 for part in parts if is_from_model(part))


def _differences(entry: _ReplayEntry, request: _RequestSummary, exact: bool) -> list[RequestDifference]:
    """How a request differs from a recorded one: in its model, its transcript and its tools."""
    recorded = entry.recorded
    differences = []
    old_model = f"{recorded.dialect} {recorded.model}"
    new_model = f"{request.dialect} {request.model}"
    if old_model != new_model:
        differences.append(RequestDifference("the model", old_model, new_model, decisive=True))
    differences += compare_transcripts(
        entry.parts, request.parts, with_tools=bool(request.tool_names), exact=exact
    )
    if recorded.tools != request.tool_names:
        removed = " ".join(sorted(set(recorded.tools) - set(request.tool_names)))
        added = " ".join(sorted(set(request.tool_names) - set(recorded.tools)))
        one_has_no_tools = not recorded.tools or not request.tool_names
        differences.append(RequestDifference("the list of tools", removed, added, decisive=one_has_no_tools))
    return differences


def _distance(differences: list[RequestDifference]) -> tuple[int, int]:
    """A sort key for the closest entry: the fewest decisive differences, and then the fewest of any kind."""
    decisive = [difference for difference in differences if difference.decisive]
    return len(decisive), len(differences)


def _read_recording(path: Path) -> list[_ReplayEntry]:
    entries: list[_ReplayEntry] = []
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
        entries.append(_ReplayEntry(line_number, recorded, parts))
    return entries
