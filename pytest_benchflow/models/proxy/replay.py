"""Answering a rollout's model calls from a recording."""

import time
from pathlib import Path

from pytest_benchflow.core.errors import BenchError, ConfigError
from pytest_benchflow.core.journal import Journal
from pytest_benchflow.models.dialects import failures
from pytest_benchflow.models.dialects.transcript import (
    TranscriptPart,
    is_from_model,
    reply_transcript,
)
from pytest_benchflow.models.dialects.usage import usage_of
from pytest_benchflow.models.dialects.wire import Json, error_body
from pytest_benchflow.models.proxy.calls import ModelCall
from pytest_benchflow.models.proxy.differences import (
    RequestDifference,
    apply_renamings,
    find_renamings,
)
from pytest_benchflow.models.proxy.drift import DriftLog
from pytest_benchflow.models.proxy.faults import GRADED, LOWEST_RANK, CallRank, failure_to_error
from pytest_benchflow.models.proxy.recorded_secrets import (
    has_marker,
    restore_secrets,
    without_markers,
)
from pytest_benchflow.models.proxy.recording import (
    ReplayEntry,
    RequestSummary,
    differences_from,
    read_recording,
    recording_path,
    summarise_request,
)
from pytest_benchflow.models.proxy.recording_key import RecordingKey
from pytest_benchflow.models.proxy.responder import Responder
from pytest_benchflow.models.proxy.route_state import RouteState


class ReplayError(BenchError):
    """The agent asked the model something that the recording does not hold."""

    phase = "agent"
    kind = "replay"


class Replayer:
    """A player of a recording, which answers each call with the one that it repeats, in any order."""

    def __init__(self, folder: Path, key: RecordingKey, journal: Journal) -> None:
        self._path = recording_path(folder, key)
        self._journal = journal
        if not self._path.is_file():
            raise ConfigError(
                f"{self._path}: there is no such recording. "
                f"Run the same task, agent and model with --bench-record={folder} first.",
                kind="replay",
            )
        self._entries = read_recording(self._path)
        #: This run's temporary paths, ports and ids, by those that the recording has in their place.
        self._renamings: dict[str, str] = {}
        self._drift = DriftLog(journal)
        journal.note(f"The model's replies were replayed from {self._path.name}.")

    async def answer(self, route: RouteState, responder: Responder) -> None:
        """Send the recorded answer to a call, and report it to the route as a real call would be."""
        request = responder.request
        rank = route.faults.on_call_start(request)
        route.faults.on_call_end(rank)
        entry = self._take_matching_entry(route, summarise_request(request, self._journal))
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

    def _reply_of(self, entry: ReplayEntry, route: RouteState) -> Json:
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

    def _take_matching_entry(self, route: RouteState, request: RequestSummary) -> ReplayEntry | None:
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
        compared = [(entry, differences_from(entry, request, exact)) for entry in candidates]
        entry, differences = min(compared, key=lambda pair: _distance(pair[1]))
        decisive = [each for each in differences if each.decisive or route.config.replay_strict]
        if decisive:
            if is_side_call:
                return None
            raise self._divergence(route, f"against {self._path}:{entry.line_number}, {decisive[0]}")
        if not is_side_call:
            self._drift.add(entry.line_number, differences)
        entry.used = True
        self._renamings |= find_renamings(entry.parts, request.parts)
        return entry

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


def _mark_side_calls(entries: list[ReplayEntry], route: RouteState) -> CallRank:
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


def _candidates(entries: list[ReplayEntry], request: RequestSummary, is_side_call: bool) -> list[ReplayEntry]:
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


def _distance(differences: list[RequestDifference]) -> tuple[int, int]:
    """A sort key for the closest entry: the fewest decisive differences, and then the fewest of any kind."""
    decisive = [difference for difference in differences if difference.decisive]
    return len(decisive), len(differences)
