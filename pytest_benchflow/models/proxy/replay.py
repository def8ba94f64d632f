"""Answering a rollout's model calls with earlier ones.

`Replayer` finds the earlier call that a request repeats, and sends its reply. Its subclasses say where the
calls come from, which differences are too many, and what happens then: `RecordingReplayer` here, for
`--bench-replay`, and `LogReplayer` in `continuing.py`.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from pytest_benchflow.core.config import RunSettings
from pytest_benchflow.core.errors import BenchError, ConfigError
from pytest_benchflow.core.journal import Journal
from pytest_benchflow.core.model_call import ModelCall
from pytest_benchflow.core.result import ContinuedCalls
from pytest_benchflow.models.dialects import failures
from pytest_benchflow.models.dialects.transcript import TranscriptPart, is_from_model, reply_transcript
from pytest_benchflow.models.dialects.usage import usage_of
from pytest_benchflow.models.dialects.wire import Json, error_body, objects
from pytest_benchflow.models.proxy.access import ModelAccess
from pytest_benchflow.models.proxy.differences import RequestDifference, apply_renamings, find_renamings
from pytest_benchflow.models.proxy.drift import DriftLog
from pytest_benchflow.models.proxy.faults import GRADED, LOWEST_RANK, CallRank, failure_to_error
from pytest_benchflow.models.proxy.model_choice import ChosenModel
from pytest_benchflow.models.proxy.recorded_secrets import has_marker, restore_secrets, without_markers
from pytest_benchflow.models.proxy.recording import (
    Recorder,
    ReplayEntry,
    RequestSummary,
    differences_from,
    read_recording,
    summarise_request,
)
from pytest_benchflow.models.proxy.recording_key import RecordingKey, recording_path
from pytest_benchflow.models.proxy.responder import Responder
from pytest_benchflow.models.proxy.route_state import RouteState

_Entry = TypeVar("_Entry", bound=ReplayEntry)


class ReplayError(BenchError):
    """The agent asked the model something that the recording or the log does not hold."""

    phase = "agent"
    kind = "replay"


@dataclass(frozen=True)
class ClosestCall(Generic[_Entry]):
    """The unused earlier call that is most like a request, and how the two differ."""

    entry: _Entry
    request: RequestSummary
    differences: list[RequestDifference]


class Replayer(ABC, Generic[_Entry]):
    """A player of earlier calls, which answers each new call with the one that it repeats, in any order."""

    def __init__(self, entries: list[_Entry], journal: Journal, recorder: Recorder | None) -> None:
        self._entries = entries
        self._journal = journal
        self._recorder = recorder
        #: This run's temporary paths, ports and ids, by those that the earlier calls have in their place.
        self._renamings: dict[str, str] = {}
        #: How many parts of each entry's request are the model's, by the entry's `id()`.
        self._progress = {id(entry): count_model_parts(entry.parts) for entry in entries}

    @abstractmethod
    async def answer(self, route: RouteState, responder: Responder, model: ChosenModel) -> bool:
        """Answer a call and return True, or return False to leave it to the model."""

    @abstractmethod
    def close(self) -> None:
        """Note what came of the earlier calls."""

    def _entries_for(self, route: RouteState) -> tuple[list[_Entry], CallRank]:
        """The unused entries of a route's caller, and the rank of its main conversation."""
        entries = [
            entry
            for entry in self._entries
            if entry.recorded.role == route.role and entry.recorded.purpose == route.purpose
        ]
        return [entry for entry in entries if not entry.used], _mark_side_calls(entries, route)

    def _closest(
        self,
        route: RouteState,
        entries: Sequence[_Entry],
        summary_for: Callable[[_Entry], RequestSummary],
        is_side_call: bool,
    ) -> ClosestCall[_Entry] | None:
        """The closest of the entries that are as far into the conversation as a request, or else the next.

        `summary_for` gives the request in the form that an entry has.
        """
        entries = [entry for entry in entries if _may_repeat(summary_for(entry), entry, is_side_call)]
        summaries = {id(summary): summary for summary in map(summary_for, entries)}
        progress = {key: count_model_parts(summary.parts) for key, summary in summaries.items()}
        as_far = [entry for entry in entries if self._progress[id(entry)] == progress[id(summary_for(entry))]]
        exact = route.purpose != "agent"
        compared = [
            ClosestCall(entry, summary_for(entry), differences_from(entry, summary_for(entry), exact))
            for entry in as_far or entries[:1]
        ]
        return min(compared, key=_distance, default=None)

    def _take(self, closest: ClosestCall[_Entry], reply: Json) -> Json:
        """Mark an entry as used, and return its reply with this run's paths, ports and ids."""
        closest.entry.used = True
        self._renamings |= find_renamings(closest.entry.parts, closest.request.parts)
        renamed = apply_renamings(without_markers(reply), self._renamings)
        # Anthropic refuses thinking that no longer fits its signature.
        for block, original in zip(
            objects(renamed.get("content")), objects(reply.get("content")), strict=True
        ):
            if "signature" in original:
                block.update(original)
        return renamed

    async def _send(
        self, route: RouteState, responder: Responder, rank: CallRank, call: ModelCall, reply: Json
    ) -> None:
        """Report a call to its route as a real one would be, and send `reply`, in the caller's dialect."""
        request = responder.request
        status = call.status or 200
        if status == 200:
            called_tools = any(part.kind == "call" for part in reply_transcript(request.dialect, reply))
            route.faults.on_call_answered(rank, time.monotonic(), called_tools)
        if call.error:
            error = failure_to_error(call.error, status, host="the recording", key_source="")
            if error.graded:
                route.faults.on_graded_failure(rank, call.error, error)
            else:
                route.faults.on_call_failed(
                    rank, call.error, error, retries_exhausted=False, time_is_over=False
                )
        route.log_call(call)
        if self._recorder:
            self._recorder.add(route, request, status, reply)
        if status == 200:
            await responder.send_reply(reply)
        else:
            await responder.send_error(status, reply)

    def _unused_main_entries(self) -> list[_Entry]:
        return [entry for entry in self._entries if not entry.used and not entry.is_side_call]

    def _next_turn(self, route: RouteState) -> int:
        """The number of the call that a role is making, among those of its main conversations."""
        used = (entry for entry in self._entries if entry.used and not entry.is_side_call)
        return 1 + sum(entry.recorded.role == route.role for entry in used)


class RecordingReplayer(Replayer[ReplayEntry]):
    """The player of a recording. Under `--bench-replay-live`, it leaves a call that differs to the model."""

    def __init__(
        self,
        config: RunSettings,
        key: RecordingKey,
        journal: Journal,
        recorder: Recorder | None,
        continued: ContinuedCalls,
    ) -> None:
        assert config.replay
        self._path = recording_path(config.replay, key)
        self._goes_live = config.replay_live
        self._continued = continued
        self._drift = DriftLog(journal, config.allow)
        exists = self._path.is_file()
        if not (exists or self._goes_live):
            raise ConfigError(
                f"{self._path}: there is no such recording. "
                f"Run the same task, agent and model with --bench-record={config.replay} first.",
                kind="replay",
            )
        super().__init__(read_recording(self._path) if exists else [], journal, recorder)
        if exists:
            journal.note(f"The model's replies were replayed from {self._path.name}.")
        else:
            self._go_live(1, f"there is no recording {self._path.name}")

    async def answer(self, route: RouteState, responder: Responder, model: ChosenModel) -> bool:
        request = responder.request
        summary = summarise_request(request, self._journal)
        entries, main_rank = self._entries_for(route)
        is_side_call = route.faults.rank(bool(request.tools), request.model) < main_rank
        closest = self._closest(route, entries, lambda _: summary, is_side_call)
        problem = self._problem_with(closest, route, is_side_call)
        if problem or not closest:
            if self._goes_live:
                if not is_side_call:
                    self._go_live(self._next_turn(route), problem)
                return False
            if closest and route.purpose == "agent" and not is_side_call:
                self._drift.add_changed_inputs(closest.entry.line_number, closest.differences)
            if not is_side_call:
                raise ReplayError(
                    f"The replay diverged at call {self._next_turn(route)} of {route.role}: {problem}. "
                    "If the change is meant, record again with --bench-record."
                )
            await refuse_side_call(responder)
            return True

        recorded = closest.entry.recorded
        reply = restore_secrets(recorded.reply, self._journal.redactor, route.token)
        if any(
            part.kind == "call" and has_marker(part.text) for part in reply_transcript(request.dialect, reply)
        ):
            return self._without_secret(route, closest.entry)
        count = self._drift.add_changed_inputs if is_side_call else self._drift.add
        count(closest.entry.line_number, closest.differences)
        reply = self._take(closest, reply)
        self._continued.calls += self._goes_live
        call = ModelCall(
            model=request.model,
            dialect=request.dialect,
            request=request.body,
            status=recorded.status,
            replayed=True,
            side=closest.entry.is_side_call,
            streamed=request.stream,
        )
        if recorded.status == 200:
            call.response = reply
            # Whatever else may now be found in a recorded reply, the recorded run took it for an answer.
            failure = failures.failure_in_reply(request.dialect, reply)
            call.error = failure if failure and failure.kind in GRADED else None
        else:
            call.error = failures.classify(recorded.status, reply)
        call.usage = usage_of(request.dialect, call.response or {})
        rank = route.faults.on_call_start(request)
        route.faults.on_call_end(rank)
        await self._send(route, responder, rank, call, reply)
        return True

    def close(self) -> None:
        """Note the recorded calls that this run never made, side calls apart."""
        unused = self._unused_main_entries()
        if unused and self._continued.went_live_at is None:
            self._journal.note(
                f"The replay left out {len(unused)} recorded calls, from line {unused[0].line_number}."
            )

    def access_of(self, role: str) -> ModelAccess | None:
        """How a role's agent reached its model. An earlier release did not record that."""
        calls = (entry.recorded for entry in self._entries)
        return next((call.access for call in calls if call.role == role and call.access), None)

    def _problem_with(
        self, closest: ClosestCall[ReplayEntry] | None, route: RouteState, is_side_call: bool
    ) -> str:
        """Why the closest entry cannot answer a call, as a clause. It is empty if it can."""
        if closest is None:
            return f"{self._path} has no call left, and the agent made another"
        for difference in closest.differences:
            if difference.decisive or route.config.replay_strict or (self._goes_live and matters(difference)):
                return f"against {self._path}:{closest.entry.line_number}, {difference}"
        return ""

    def _without_secret(self, route: RouteState, entry: ReplayEntry) -> bool:
        problem = "the model's tool call held a secret that this run does not have"
        if not self._goes_live:
            raise ReplayError(
                f"{self._path}:{entry.line_number}: {problem}. Give the task the secrets that it had then. "
                "If it was the endpoint's key, record again with another key."
            )
        self._go_live(self._next_turn(route), problem)
        return False

    def _go_live(self, turn: int, difference: str) -> None:
        if self._continued.went_live_at is None:
            self._continued.went_live_at, self._continued.difference = turn, difference
            self._journal.note(f"The replay went live at turn {turn}: {difference}.")


def matters(difference: RequestDifference) -> bool:
    """Whether a difference may have changed the model's reply. When a background task reports does not."""
    return difference.decisive or difference.kind != "notification"


async def refuse_side_call(responder: Responder) -> None:
    """Answer a side call that has no earlier one, where it may not go to the model."""
    await responder.send_error(
        400, error_body(responder.request.dialect, 400, "No such side call was recorded.")
    )


def count_model_parts(parts: list[TranscriptPart]) -> int:
    """How far a conversation has come: how many of its parts are the model's."""
    return sum(1 for part in parts if is_from_model(part))


def _mark_side_calls(entries: Sequence[ReplayEntry], route: RouteState) -> CallRank:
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


def _may_repeat(request: RequestSummary, entry: ReplayEntry, is_side_call: bool) -> bool:
    """Whether a request is of an entry's kind, or both belong to a main conversation."""
    recorded = entry.recorded
    return (not is_side_call and not entry.is_side_call) or (
        recorded.dialect == request.dialect
        and recorded.model == request.model
        and bool(recorded.tools) == bool(request.tool_names)
    )


def _distance(closest: ClosestCall[_Entry]) -> tuple[int, int]:
    """A sort key for the closest entry: the fewest decisive differences, and then the fewest of any kind."""
    return sum(difference.decisive for difference in closest.differences), len(closest.differences)
