"""Comparing a request with a recorded one, ignoring what changes on every run, such as dates and ids."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import zip_longest

from pytest_benchflow.models.dialects.transcript import TranscriptPart
from pytest_benchflow.models.dialects.wire import Json

_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*"
#: Volatile text that a later command may need again: temporary paths, ports and ids.
_NAMES = (
    r"/tmp/(?:tmp[\w.-]{4,}|[\w.-]*[-_.](?=[a-z_]*[\dA-Z])\w{6,})|/var/folders/[\w/+-]+"
    r"|(?:localhost|127\.0\.0\.1):[3-6]\d{4}\b"
    r"|\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b"
    r"|\b(?:toolu|call|msg|resp|fc)_\w{8,}|\b(?=\d*[a-f])(?=[a-f]*\d)[0-9a-f]{7,64}\b"
)
#: Volatile text that is only ignored: dates, times, durations, and the ids of processes and output chunks.
_TIMES_AND_PIDS = (
    r"\b\d{4}[-/]\d\d[-/]\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?(?:Z|[+-]\d\d:?\d\d)?)?"
    r"|\b\d\d?:\d\d(?::\d\d(?:\.\d+)?)?\b|\b(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)(?:[a-z]{0,3}day)?\b"
    rf"|\b{_MONTH} +\d\d?(?:,? \d{{4}})?\b|\b(?:\d\d? )?{_MONTH},? \d{{4}}\b"
    r"|\b\d+\.\d+ ?(?:ms|s|secs?|seconds)\b|(?<=Chunk ID: )\w+|(?:(?<=pid )|(?<=PID: )|(?<=session ID ))\d+"
    r'|(?<="chunk_id":")\w+|(?<="wall_time_seconds":)[\d.e-]+|(?:(?<=<duration_ms>)|(?<=duration_ms: ))\d+'
)
#: The id of a command that runs on: Claude Code's background task, or Codex's session. It looks like any word
#: or number, so it is known by the text that announces it, and is then followed wherever it appears.
_COMMAND_ID = re.compile(
    r"(?:\bID: |\(task |<task-id>|/tasks/(?=\w+\.output))([a-z][0-9a-z]{8})\b"
    r'|(?:session ID |"session_id": ?)(\d{4,6})\b'
)
_VOLATILE = re.compile(f"(?P<name>{_NAMES})|{_TIMES_AND_PIDS}")
#: Agents describe their surroundings to the model in tags of their own, inside the user's turn.
_CONTEXT_TAG = re.compile(r"\s*<(system-reminder|environment_context|session_context|env)>")
#: What a message calls each kind of part.
_SUBJECTS = {
    "system": "the system prompt",
    "user": "a prompt",
    "assistant": "the model's earlier text",
    "call": "the model's earlier tool call",
    "result": "a tool's result",
}


#: A message quotes this many characters of each text, starting this far before the first that differs.
_EXCERPT_LENGTH = 140
_EXCERPT_LEAD = 40


@dataclass(frozen=True)
class RequestDifference:
    """One way in which a request differs from a recorded one. Its `str` is a clause for a message."""

    subject: str
    recorded: str
    seen: str
    #: The recorded reply answers another question, so the replay cannot go on.
    decisive: bool
    #: Which part of the new request differs, counted from 1. None or 0 where it is no part of that request.
    part_number: int | None = None

    def __str__(self) -> str:
        start = max(0, _first_mismatch(self.recorded, self.seen) - _EXCERPT_LEAD)
        ellipsis = "…" if start else ""
        recorded = ellipsis + self.recorded[start : start + _EXCERPT_LENGTH]
        seen = ellipsis + self.seen[start : start + _EXCERPT_LENGTH]
        where = f" (part {self.part_number} of the request)" if self.part_number else ""
        return f"{self.subject}{where} was recorded as {recorded!r} and is now {seen!r}"


def compare_transcripts(
    recorded: Sequence[TranscriptPart], seen: Sequence[TranscriptPart], *, with_tools: bool, exact: bool
) -> list[RequestDifference]:
    """The differences in the dialogue, first to last, and then any in the system prompt.

    Those in a command's output or in the system prompt are not decisive. With `exact`, as for a judge,
    every one is.
    """
    recorded = _rename_parts(recorded, _command_renamings(recorded, seen))
    differences = []
    in_opening_prompt = True
    missing = (0, TranscriptPart("user", ""))
    for (_, old), (part_number, new) in zip_longest(_dialogue(recorded), _dialogue(seen), fillvalue=missing):
        if new.kind != "user":
            in_opening_prompt = False
        if old == new:
            continue
        old_text, new_text = _mask_volatile(old.text), _mask_volatile(new.text)
        if old.kind == new.kind and old_text == new_text:
            continue
        # An agent without tools reports its commands' output as the user.
        is_output = new.kind == "result" or (new.kind == "user" and not with_tools and not in_opening_prompt)
        is_missing = part_number == 0
        decisive = exact or old.kind != new.kind or is_missing or not is_output
        subject = _SUBJECTS[old.kind if is_missing else new.kind]
        differences.append(RequestDifference(subject, old_text, new_text, decisive, part_number))

    for subject, notifications in ((_SUBJECTS["system"], False), ("a background task's notification", True)):
        old_context, new_context = _context_text(recorded, notifications), _context_text(seen, notifications)
        if old_context != new_context:
            differences.append(RequestDifference(subject, old_context, new_context, decisive=exact))
    return differences


def find_renamings(recorded: Sequence[TranscriptPart], seen: Sequence[TranscriptPart]) -> dict[str, str]:
    """Each recorded temporary path, port or id, mapped to what stands in its place in this run."""
    renamings = _command_renamings(recorded, seen)
    for old_part, new_part in _pair_parts(_rename_parts(recorded, renamings), seen):
        if old_part == new_part or _mask_volatile(old_part.text) != _mask_volatile(new_part.text):
            continue
        matches = zip(_VOLATILE.finditer(old_part.text), _VOLATILE.finditer(new_part.text), strict=False)
        for old, new in matches:
            if old["name"] and new["name"] and old[0] != new[0]:
                renamings[old[0]] = new[0]
    return renamings


def apply_renamings(reply: Json, renamings: Mapping[str, str]) -> Json:
    """A recorded reply with this run's paths, ports and ids in place of the recorded ones."""
    if not renamings:
        return reply
    renamed: Json = json.loads(_rename(json.dumps(reply), renamings))
    return renamed


def _command_renamings(recorded: Sequence[TranscriptPart], seen: Sequence[TranscriptPart]) -> dict[str, str]:
    """Each recorded id of a running command, mapped to this run's, whatever the command has printed."""
    first_seen: dict[str, str] = {}
    for old_part, new_part in _pair_parts(recorded, seen):
        for old, new in zip(_command_ids(old_part.text), _command_ids(new_part.text), strict=False):
            if old.isdigit() == new.isdigit():
                first_seen.setdefault(old, new)
    return {old: new for old, new in first_seen.items() if old != new}


@lru_cache(maxsize=1024)
def _command_ids(text: str) -> tuple[str, ...]:
    return tuple(task or session for task, session in _COMMAND_ID.findall(text))


def _pair_parts(
    recorded: Sequence[TranscriptPart], seen: Sequence[TranscriptPart]
) -> Iterator[tuple[TranscriptPart, TranscriptPart]]:
    """Each recorded part with this run's: the dialogue, and then the context, whose place in it may vary."""
    for (_, old), (_, new) in zip(_dialogue(recorded), _dialogue(seen), strict=False):
        yield old, new
    yield from zip(filter(_is_context, recorded), filter(_is_context, seen), strict=False)


def _rename_parts(parts: Sequence[TranscriptPart], renamings: Mapping[str, str]) -> Sequence[TranscriptPart]:
    if not renamings:
        return parts
    return [TranscriptPart(part.kind, _rename(part.text, renamings)) for part in parts]


def _rename(text: str, renamings: Mapping[str, str]) -> str:
    """The text with each name replaced. A number is left alone inside a longer one, decimal or hex."""
    longest_first = sorted((name for name in renamings if name in text), key=len, reverse=True)
    patterns = [
        rf"(?<![\da-f.]){name}(?![\da-f])" if name.isdigit() else re.escape(name) for name in longest_first
    ]
    return re.sub("|".join(patterns), lambda match: renamings[match[0]], text) if patterns else text


def _is_context(part: TranscriptPart) -> bool:
    """Whether a part is the system prompt, or the agent's description of its surroundings."""
    if part.kind == "user":
        return bool(_CONTEXT_TAG.match(part.text)) and part.text.rstrip().endswith(">")
    return part.kind == "system"


def _context_text(parts: Sequence[TranscriptPart], notifications: bool) -> str:
    """The context's text: either the notifications of background tasks, or all the rest."""
    texts = [part.text for part in parts if _is_context(part)]
    return _mask_volatile("\n".join(text for text in texts if ("</task-id>" in text) == notifications))


def _dialogue(parts: Sequence[TranscriptPart]) -> list[tuple[int, TranscriptPart]]:
    """The parts that are not context, each with its number among all the parts."""
    return [(number, part) for number, part in enumerate(parts, 1) if not _is_context(part)]


def _first_mismatch(old: str, new: str) -> int:
    """The index of the first character that differs, or 0 if none does."""
    for index, (old_character, new_character) in enumerate(zip_longest(old, new)):
        if old_character != new_character:
            return index
    return 0


@lru_cache(maxsize=256)
def _mask_volatile(text: str) -> str:
    return _VOLATILE.sub("*", text)
