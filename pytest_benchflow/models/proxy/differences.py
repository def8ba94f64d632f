"""How a request differs from a recorded one, leaving aside what differs between any two honest runs."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import zip_longest

from pytest_benchflow.models.dialects.transcript import TranscriptPart
from pytest_benchflow.models.dialects.wire import Json

_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*"
#: What a later command may need again: temporary paths, ports and ids.
_NAMES = (
    r"/tmp/(?:tmp[\w.-]{4,}|[\w.-]*[-_.](?=[a-z_]*[\dA-Z])\w{6,})|/var/folders/[\w/+-]+"
    r"|(?:localhost|127\.0\.0\.1):[3-6]\d{4}\b"
    r"|\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b"
    r"|\b(?:toolu|call|msg|resp|fc)_\w{8,}|\b(?=\d*[a-f])(?=[a-f]*\d)[0-9a-f]{7,64}\b"
)
_MOMENTS = (
    r"\b\d{4}[-/]\d\d[-/]\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?(?:Z|[+-]\d\d:?\d\d)?)?"
    r"|\b\d\d?:\d\d(?::\d\d(?:\.\d+)?)?\b|\b(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)(?:[a-z]{0,3}day)?\b"
    rf"|\b{_MONTH} +\d\d?(?:,? \d{{4}})?\b|\b(?:\d\d? )?{_MONTH},? \d{{4}}\b"
    r"|\b\d+\.\d+ ?(?:ms|s|secs?|seconds)\b|(?<=Chunk ID: )\w+|(?:(?<=pid )|(?<=PID: )|(?<=session ID ))\d+"
)
_VOLATILE = re.compile(f"(?P<name>{_NAMES})|{_MOMENTS}")
#: Agents describe their surroundings to the model in tags of their own, inside the user's turn.
_CONTEXT = re.compile(r"\s*<(system-reminder|environment_context|session_context|env)>")
_SUBJECTS = {
    "system": "the system prompt",
    "user": "a prompt",
    "assistant": "the model's earlier text",
    "call": "the model's earlier tool call",
    "result": "a tool's result",
}


@dataclass(frozen=True)
class RequestDifference:
    subject: str
    recorded: str
    seen: str
    #: The recorded reply answers another question, so the replay cannot go on.
    decisive: bool
    place: int | None = None

    def __str__(self) -> str:
        pairs = enumerate(zip_longest(self.recorded, self.seen))
        start = max(0, next((at for at, (old, new) in pairs if old != new), 0) - 40)
        recorded, seen = (
            f"{'…' if start else ''}{text[start : start + 140]}" for text in (self.recorded, self.seen)
        )
        place = f" (part {self.place} of the request)" if self.place else ""
        return f"{self.subject}{place} was recorded as {recorded!r} and is now {seen!r}"


def compare(
    recorded: Sequence[TranscriptPart], seen: Sequence[TranscriptPart], *, with_tools: bool, exact: bool
) -> list[RequestDifference]:
    """The differences, first to last. With `exact`, as for a judge, every one is decisive."""
    found, opening = [], True
    pairs = zip_longest(_dialogue(recorded), _dialogue(seen), fillvalue=(0, TranscriptPart("user", "")))
    for (_, before), (place, now) in pairs:
        opening = opening and now.kind == "user"
        if before != now and (before.kind, _steady(before.text)) != (now.kind, _steady(now.text)):
            # An agent without tools reports its commands' output as the user.
            output = now.kind == "result" or (now.kind == "user" and not with_tools and not opening)
            decisive = exact or before.kind != now.kind or not place or not output
            kind = now.kind if place else before.kind
            found.append(
                RequestDifference(_SUBJECTS[kind], _steady(before.text), _steady(now.text), decisive, place)
            )
    old, new = (_steady("\n".join(p.text for p in parts if _is_context(p))) for parts in (recorded, seen))
    return found + ([RequestDifference(_SUBJECTS["system"], old, new, exact)] if old != new else [])


def renamings(recorded: Sequence[TranscriptPart], seen: Sequence[TranscriptPart]) -> dict[str, str]:
    """Each recorded temporary path, port or id, and what stands in its place in this run."""
    found: dict[str, str] = {}
    for before, now in zip(recorded, seen, strict=False):
        if before != now and _steady(before.text) == _steady(now.text):
            pairs = zip(_VOLATILE.finditer(before.text), _VOLATILE.finditer(now.text), strict=False)
            found |= {
                old[0]: new[0] for old, new in pairs if old["name"] and new["name"] and old[0] != new[0]
            }
    return found


def renamed(reply: Json, names: Mapping[str, str]) -> Json:
    """A recorded reply that speaks of this run's paths, ports and ids."""
    if not names:
        return reply
    pattern = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    changed: Json = json.loads(re.sub(pattern, lambda found: names[found[0]], json.dumps(reply)))
    return changed


def _is_context(part: TranscriptPart) -> bool:
    return part.kind == "system" or (
        part.kind == "user" and bool(_CONTEXT.match(part.text)) and part.text.rstrip().endswith(">")
    )


def _dialogue(parts: Sequence[TranscriptPart]) -> list[tuple[int, TranscriptPart]]:
    return [(place, part) for place, part in enumerate(parts, 1) if not _is_context(part)]


@lru_cache(maxsize=256)
def _steady(text: str) -> str:
    return _VOLATILE.sub("*", text)
