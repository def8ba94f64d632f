"""Reading the logs of earlier attempts into the entries that a `Replayer` answers from."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from pytest_benchflow.core.call_log import logged_calls
from pytest_benchflow.core.continuation import EarlierLogs
from pytest_benchflow.core.journal import Journal
from pytest_benchflow.core.model_call import ModelCall
from pytest_benchflow.models.dialects.transcript import TranscriptPart
from pytest_benchflow.models.dialects.wire import ModelRequest
from pytest_benchflow.models.proxy.faults import GRADED
from pytest_benchflow.models.proxy.recording import ReplayEntry, recorded_call, summarise_request


@dataclass(kw_only=True)
class LoggedEntry(ReplayEntry):
    """A logged call during a continuation. Its request and its reply are in the endpoint's dialect."""

    #: The line of the log, without its request.
    call: ModelCall

    @property
    def paid_at(self) -> datetime:
        """When the call that was paid for began, by which its copies in later logs are known."""
        return self.call.continued_from or self.call.started_at

    @property
    def model_sec(self) -> float:
        """How long the model took. An earlier release's log has that only with any failed attempts' time."""
        call = self.call
        if call.model_sec is not None:
            return call.model_sec
        return call.duration_sec - ((call.first_byte_sec or 0) if call.attempts > 1 else 0)


def read_entries(logs: EarlierLogs, journal: Journal, *, with_replayed: bool) -> list[LoggedEntry]:
    """The calls that can be answered again, each once, those of the newest attempt first. This blocks."""
    entries: dict[datetime, LoggedEntry] = {}
    # Each request repeats the tools and the conversation so far, which are kept only once.
    known_parts: dict[TranscriptPart, TranscriptPart] = {}
    for folder in (*logs.own, *logs.others):
        for line_number, call in _answered_calls(folder, logs):
            if call.replayed and not with_replayed:
                continue
            call.paid_elsewhere |= folder in logs.others
            entry = _entry_of(line_number, call, journal)
            entry.parts = [known_parts.setdefault(part, part) for part in entry.parts]
            entry.tool_texts = {name: sys.intern(text) for name, text in entry.tool_texts.items()}
            entries.setdefault(entry.paid_at, entry)
    found = list(entries.values())
    return found if logs.branch_turn is None else _before_turn(found, logs.branch_turn)


def count_turns(folder: Path) -> int:
    """How many turns the model took in the agents' conversations of a finished rollout. This blocks."""
    return len(_turns(read_entries(EarlierLogs(others=[folder]), Journal(folder), with_replayed=True)))


def _answered_calls(folder: Path, logs: EarlierLogs) -> Iterator[tuple[int, ModelCall]]:
    """The logged calls that would end in the same way again, with their lines' numbers.

    A provider's failure would not. A request that it rejected is free to send again, where one may be sent.
    """
    kept_failures = GRADED if logs.live else (*GRADED, "request")
    judges_answer_anew = not logs.live or logs.branch_turn is not None
    for line_number, line in enumerate(logged_calls(folder), 1):
        with suppress(ValueError):  # A line that is not a call is paid for again.
            call = ModelCall.model_validate(line)
            is_repeatable = call.ok or (call.error is not None and call.error.kind in kept_failures)
            if is_repeatable and not (call.purpose == "judge" and judges_answer_anew):
                yield line_number, call


def _entry_of(line_number: int, call: ModelCall, journal: Journal) -> LoggedEntry:
    model = call.requested_model or call.model
    summary = summarise_request(ModelRequest(call.dialect, "generate", model, False, call.request), journal)
    call.request = {}
    recorded = recorded_call(summary, call.role, call.purpose, call.status or 200, reply={})
    recorded.parts = []
    return LoggedEntry(
        line_number, recorded, summary.parts, is_side_call=call.side, tool_texts=summary.tool_texts, call=call
    )


def _turns(entries: list[LoggedEntry]) -> list[LoggedEntry]:
    """The replies in the agents' conversations. An agent that has tools makes other calls without them."""
    replies = [entry for entry in entries if entry.call.purpose == "agent" and entry.call.response]
    with_tools = {entry.call.role for entry in replies if entry.recorded.tools}
    return [entry for entry in replies if entry.recorded.tools or entry.call.role not in with_tools]


def _before_turn(entries: list[LoggedEntry], turn: int) -> list[LoggedEntry]:
    later_turns = _turns(entries)[turn - 1 :]
    return [entry for entry in entries if not later_turns or entry.line_number < later_turns[0].line_number]
