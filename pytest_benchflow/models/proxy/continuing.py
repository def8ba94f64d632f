"""Answering a rollout's model calls from the log of an earlier attempt or rollout.

`LogReplayer` continues a rollout that was cut off, and leaves what the log cannot answer to the model.
`BranchReplayer` does so up to a turn, and `RebuildReplayer` never calls the model.
"""

import asyncio
import re
import time
from collections import defaultdict
from dataclasses import replace
from datetime import UTC, datetime
from typing import TYPE_CHECKING, NamedTuple

from pytest_benchflow.core.continuation import EarlierLogs
from pytest_benchflow.core.errors import AgentError, AgentTimeoutError
from pytest_benchflow.core.journal import Journal
from pytest_benchflow.core.redact import MARK
from pytest_benchflow.core.result import ContinuedCalls, Usage, total_usage
from pytest_benchflow.models.dialects.transcript import is_from_model, reply_transcript
from pytest_benchflow.models.dialects.wire import Dialect, Json, ModelRequest
from pytest_benchflow.models.proxy.differences import RequestDifference
from pytest_benchflow.models.proxy.logged_entries import LoggedEntry, read_entries
from pytest_benchflow.models.proxy.model_choice import ChosenModel
from pytest_benchflow.models.proxy.recorded_secrets import has_marker, restore_secrets
from pytest_benchflow.models.proxy.recording import Recorder, RequestSummary, summarise_request
from pytest_benchflow.models.proxy.repairs import with_edits
from pytest_benchflow.models.proxy.replay import (
    ClosestCall,
    Replayer,
    ReplayError,
    matters,
    refuse_side_call,
)
from pytest_benchflow.models.proxy.responder import Responder
from pytest_benchflow.models.proxy.route_state import RouteState

if TYPE_CHECKING:
    from pytest_benchflow.models.dialects.translate import Translation

#: The signs of a command that runs on while the model is next asked: in the command, and in its result.
_STARTS_BACKGROUND_WORK = re.compile(
    r"""(?<=\s)&(?![&>\w])|(?<=\w)&(?=$|\\n|["')])|\b(?:nohup|setsid|tmux|systemctl)\b"""
    r"""|\bservice \S+ (?:re)?start|"(?:run_in_|is_)?background": true""",
    re.MULTILINE,
)
_STILL_RUNNING = re.compile(
    r'running with (?:session|cell) ID|"session_id": ?\d|in (?:the )?background with ID'
)
#: Beside such a command, a logged reply takes as long as it did, up to this.
_LONGEST_PAUSE_SEC = 30
_LOST_SECRET = "the model's reply held a secret that the log does not give back"


class _Form(NamedTuple):
    """How the proxy changed a logged request for its endpoint."""

    dialect: Dialect
    #: None in an earlier release's log, which does not name them.
    edits: tuple[str, ...] | None


class _Outgoing(NamedTuple):
    """A caller's request in the form of some logged ones."""

    request: ModelRequest
    summary: RequestSummary
    translation: "Translation | None"


class _Miss(NamedTuple):
    """A call that went to the model, with the entry that it would have repeated and what differed."""

    turn: int
    entry: LoggedEntry
    difference: str


class LogReplayer(Replayer[LoggedEntry]):
    """The player of a cut-off rollout's log, which answers a call only if nothing that matters differs."""

    def __init__(
        self,
        entries: list[LoggedEntry],
        journal: Journal,
        recorder: Recorder | None,
        continued: ContinuedCalls,
    ) -> None:
        super().__init__(entries, journal, recorder)
        self._continued = continued
        self._misses: list[_Miss] = []
        self._beside_background_work = False
        # By a route's token: when the model worked on the calls answered so far, and how long they paused.
        self._model_times: defaultdict[str, list[tuple[float, float]]] = defaultdict(list)
        self._paused_sec: defaultdict[str, float] = defaultdict(float)

    async def answer(self, route: RouteState, responder: Responder, model: ChosenModel) -> bool:
        request = responder.request
        forms = {_form_of(entry) for entry in self._entries_for(route)[0]}
        outgoing = {form: await self._in_form(form, route, request, model) for form in forms}

        entries, main_rank = self._entries_for(route)  # Other calls may have taken some meanwhile.
        is_side_call = route.faults.rank(bool(request.tools), self._compared_model(request)) < main_rank
        entries = [entry for entry in entries if _form_of(entry) in outgoing]
        closest = self._closest(route, entries, lambda entry: outgoing[_form_of(entry)].summary, is_side_call)
        if closest is None:
            return await self._decline(route, responder, None, is_side_call, "the log has no call left")
        for difference in closest.differences:
            if self._stops_at(difference, closest):
                entry = closest.entry if _is_new(difference, closest.request) else None
                return await self._decline(route, responder, entry, is_side_call, str(difference))
        reply = self._reply_with_secrets(closest.entry, route)
        if reply is None:
            return await self._decline(route, responder, closest.entry, is_side_call, _LOST_SECRET)
        await self._repeat(route, responder, model, closest, reply, outgoing[_form_of(closest.entry)])
        return True

    def close(self) -> None:
        """Note how many calls the log answered, and where the rollout left it."""
        continued = self._continued
        times = self._model_times.values()
        continued.model_sec = round(_length_of_union([span for spans in times for span in spans]), 3)
        if continued.usage:
            self._journal.note(self._summary(continued.usage.calls))
        # A call that missed an entry which another then took was a new one, as a second subagent's is.
        miss = next((miss for miss in self._misses if not miss.entry.used), None)
        if miss and continued.went_live_at is None:
            continued.went_live_at, continued.difference = miss.turn, miss.difference
            self._journal.note(f"It left the log and went live at turn {miss.turn}: {miss.difference}.")
        elif unused := [entry for entry in self._unused_main_entries() if entry.call.purpose == "agent"]:
            self._journal.note(
                f"{len(unused)} of the logged calls were not asked for again: the agent stopped short, "
                "or an earlier attempt had gone live before them."
            )

    def _summary(self, n_calls: int) -> str:
        source = self._continued.rollout or "an attempt that was cut off"
        return f"It continued {source}, whose log answered {n_calls} of its model calls."

    # Comparing

    async def _in_form(
        self, form: _Form, route: RouteState, request: ModelRequest, model: ChosenModel
    ) -> _Outgoing:
        """A request as the proxy would have sent it, had it been logged in that form."""
        sent, translation = replace(request, model=model.name), None
        if form.dialect != request.dialect:
            sent, translation = await asyncio.to_thread(route.translate, sent, form.dialect)
        if form.edits is None:
            sent = route.repairs.apply(sent, translated=translation is not None)
        else:
            sent = with_edits(sent, form.edits)
        sent = route.with_users_settings(sent)
        summary = summarise_request(replace(sent, model=self._compared_model(request)), self._journal)
        return _Outgoing(sent, summary, translation)

    def _compared_model(self, request: ModelRequest) -> str:
        return request.model

    def _stops_at(self, difference: RequestDifference, closest: ClosestCall[LoggedEntry]) -> bool:
        return matters(difference)

    def _reply_with_secrets(self, entry: LoggedEntry, route: RouteState) -> Json | None:
        """A logged reply as the model wrote it, or None if a secret in it cannot be put back."""
        call = entry.call
        reply = restore_secrets(
            call.marked_response or call.response or {}, self._journal.redactor, route.token
        )
        hides_secrets_for_good = call.model_sec is None and not call.replayed  # An earlier release's.
        for part in reply_transcript(call.dialect, reply):
            if has_marker(part.text) or (hides_secrets_for_good and MARK in part.text):
                return None
        return reply

    async def _decline(
        self, route: RouteState, responder: Responder, entry: LoggedEntry | None, is_side_call: bool, why: str
    ) -> bool:
        """Deal with a call that the log cannot answer. `entry` is one that it follows on from, if any."""
        if entry and not is_side_call and route.purpose != "judge":
            self._misses.append(_Miss(self._next_turn(route), entry, why))
        return False

    # Answering

    async def _repeat(
        self,
        route: RouteState,
        responder: Responder,
        model: ChosenModel,
        closest: ClosestCall[LoggedEntry],
        reply: Json,
        outgoing: _Outgoing,
    ) -> None:
        """Answer a call as the model did, and leave the route as that answer left it."""
        entry, request = closest.entry, responder.request
        started_at = datetime.now(UTC)
        reply = self._take(closest, reply)
        rank = route.faults.on_call_start(request, model.in_main_conversation)
        try:
            paused_sec = await self._pause_for_background_work(entry, reply)
        except asyncio.CancelledError:
            entry.used = False
            raise
        finally:
            route.faults.on_call_end(rank)

        logged = entry.call
        call = logged.model_copy(
            update={
                "started_at": started_at,
                "continued_from": entry.paid_at,
                "first_byte_sec": None,
                "duration_sec": round(paused_sec, 4),
                "model_sec": entry.model_sec,
                "side": route.faults.is_side_call(rank),
                "request": outgoing.request.body,
                "response": reply or None,
                "marked_response": None,
            }
        )
        if logged.error and not (logged.status == 200 and reply):
            call.status, caller_reply = responder.error_for(logged.error, logged.status)
        else:
            caller_reply = self._tell_route_of_reply(route, model, entry, reply, outgoing)
        self._count(route, closest, paused_sec)
        await self._send(route, responder, rank, call, caller_reply)

    def _tell_route_of_reply(
        self, route: RouteState, model: ChosenModel, entry: LoggedEntry, reply: Json, outgoing: _Outgoing
    ) -> Json:
        """Have the route keep what later requests must give back. Returns the reply for the caller."""
        route.repairs.reply_received(outgoing.request, reply)
        if model.in_main_conversation:
            self._note_model(route, entry, reply)
        return outgoing.translation.reply_for_caller(reply) if outgoing.translation else reply

    def _note_model(self, route: RouteState, entry: LoggedEntry, reply: Json) -> None:
        route.models.on_main_reply(entry.call.model, reply)

    async def _pause_for_background_work(self, entry: LoggedEntry, reply: Json) -> float:
        """Give a server or a build the time that it had while the model thought. Returns the seconds."""
        if entry.call.purpose != "agent":
            return 0.0
        started_at = time.monotonic()
        if self._beside_background_work or any(_STILL_RUNNING.search(part.text) for part in entry.parts[-1:]):
            self._beside_background_work = True
            await asyncio.sleep(min(entry.model_sec, _LONGEST_PAUSE_SEC))
        # An agent without tools finds its commands in the model's text.
        kind = "call" if entry.recorded.tools else "assistant"
        commands = [part.text for part in reply_transcript(entry.call.dialect, reply) if part.kind == kind]
        self._beside_background_work |= any(map(_STARTS_BACKGROUND_WORK.search, commands))
        return time.monotonic() - started_at

    def _count(self, route: RouteState, closest: ClosestCall[LoggedEntry], paused_sec: float) -> None:
        """Add an answered call to the result's record, and its time to what the agent has had."""
        entry, continued = closest.entry, self._continued
        usage = entry.call.usage or Usage(calls=1 if entry.call.response else 0)
        continued.calls += 1
        continued.usage = total_usage([continued.usage, usage])
        if entry.call.paid_elsewhere:
            continued.paid_elsewhere = total_usage([continued.paid_elsewhere, usage])
        if route.purpose == "agent":
            start = entry.paid_at.timestamp()
            self._model_times[route.token].append((start, start + entry.model_sec))
            self._paused_sec[route.token] += paused_sec
            skipped_sec = _length_of_union(self._model_times[route.token]) - self._paused_sec[route.token]
            route.waits.set_skipped_time(max(0, skipped_sec), counts=self._time_counts_after(route, entry))

    def _time_counts_after(self, route: RouteState, entry: LoggedEntry) -> bool:
        return True


class BranchReplayer(LogReplayer):
    """The player of a finished rollout's first turns, to an agent with perhaps another prompt or model."""

    def __init__(
        self,
        entries: list[LoggedEntry],
        journal: Journal,
        recorder: Recorder | None,
        continued: ContinuedCalls,
    ) -> None:
        for entry in entries:
            entry.recorded.model = ""
        super().__init__(entries, journal, recorder, continued)

    def _summary(self, n_calls: int) -> str:
        return (
            f"It is a branch of {self._continued.rollout}, whose log answered {n_calls} of its model calls."
        )

    def _compared_model(self, request: ModelRequest) -> str:
        return ""

    def _stops_at(self, difference: RequestDifference, closest: ClosestCall[LoggedEntry]) -> bool:
        if closest.entry.is_side_call or closest.entry.call.purpose != "agent":
            return matters(difference)
        return difference.kind in ("output", "dialogue")

    def _note_model(self, route: RouteState, entry: LoggedEntry, reply: Json) -> None:
        """The parent's model is meant to have done the first part of the work."""


class RebuildReplayer(LogReplayer):
    """The player of a finished rollout's log to an agent that is only to leave the same state again."""

    def __init__(
        self,
        entries: list[LoggedEntry],
        journal: Journal,
        recorder: Recorder | None,
        continued: ContinuedCalls,
        logs: EarlierLogs,
    ) -> None:
        super().__init__(entries, journal, recorder, continued)
        self._agent_fault = logs.agent_fault
        self._tolerated_subjects: set[str] = set()
        #: The tokens of the routes whose last answer was the last of its conversation.
        self._at_end: set[str] = set()

    def check_followed_to_end(self) -> None:
        """Raise if the agents have ended before they made every call that they made then."""
        if unused := [entry for entry in self._unused_main_entries() if entry.call.purpose == "agent"]:
            raise ReplayError(
                f"The agent's state could not be rebuilt: it ended with {len(unused)} of its logged calls "
                "not made. Run the rollout again."
            )

    def _summary(self, n_calls: int) -> str:
        return f"The agent's state was rebuilt by running it on the {n_calls} model calls in its log."

    def _stops_at(self, difference: RequestDifference, closest: ClosestCall[LoggedEntry]) -> bool:
        return difference.decisive

    async def _decline(
        self, route: RouteState, responder: Responder, entry: LoggedEntry | None, is_side_call: bool, why: str
    ) -> bool:
        if route.purpose == "judge":
            return False
        if is_side_call and why != _LOST_SECRET:
            await refuse_side_call(responder)
            return True
        fault = self._agent_fault
        if fault and route.token in self._at_end:
            if fault.kind == AgentTimeoutError.kind and route.waits.end_limit():
                await asyncio.Event().wait()  # Until the agent is stopped.
            if fault.kind in (AgentTimeoutError.kind, "agent-cap"):
                raise AgentError(fault.message, kind=fault.kind)
        raise ReplayError(
            f"The agent's state could not be rebuilt: at call {self._next_turn(route)} of {route.role}, "
            f"{why}. Run the rollout again."
        )

    def _count(self, route: RouteState, closest: ClosestCall[LoggedEntry], paused_sec: float) -> None:
        entry = closest.entry
        if not entry.is_side_call:
            for difference in filter(matters, closest.differences):
                if difference.subject not in self._tolerated_subjects:
                    self._tolerated_subjects.add(difference.subject)
                    self._continued.tolerated.append(str(difference))
                    self._journal.note(f"The log was followed although {difference}.")
            later = [each for each in self._entries_for(route)[0] if not each.is_side_call]
            goes_on = later and self._progress[id(later[0])] > self._progress[id(entry)]
            (self._at_end.discard if goes_on else self._at_end.add)(route.token)
        super()._count(route, closest, paused_sec)

    def _time_counts_after(self, route: RouteState, entry: LoggedEntry) -> bool:
        """Only an agent that timed out may do so again, and not before it has come as far."""
        timed_out = self._agent_fault is not None and self._agent_fault.kind == AgentTimeoutError.kind
        return timed_out and route.token in self._at_end


def log_replayer(
    logs: EarlierLogs, journal: Journal, recorder: Recorder | None, continued: ContinuedCalls
) -> LogReplayer:
    """Read the logs, and return the player that they call for. This blocks."""
    # A replay that was cut off takes its free calls from the recording again.
    entries = read_entries(logs, journal, with_replayed=continued.source == "log")
    continued.rollout = logs.other_rollout
    if not logs.live:
        return RebuildReplayer(entries, journal, recorder, continued, logs)
    player = LogReplayer if logs.branch_turn is None else BranchReplayer
    return player(entries, journal, recorder, continued)


def _form_of(entry: LoggedEntry) -> _Form:
    call = entry.call
    names_its_edits = call.model_sec is not None or call.replayed
    return _Form(call.dialect, tuple(call.edits) if names_its_edits else None)


def _is_new(difference: RequestDifference, request: RequestSummary) -> bool:
    """Whether a difference has come about since the model last spoke. If not, it is another conversation."""
    return not (
        difference.part_number and any(map(is_from_model, request.parts[difference.part_number - 1 :]))
    )


def _length_of_union(spans: list[tuple[float, float]]) -> float:
    """The time that some spans cover, where that of calls made side by side counts once."""
    total, covered_until = 0.0, 0.0
    for start, end in sorted(spans):
        total += max(0, end - max(start, covered_until))
        covered_until = max(covered_until, end)
    return total
