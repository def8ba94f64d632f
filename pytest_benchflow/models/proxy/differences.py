"""Comparing a request with a recorded one, but for what changes from run to run or from host to host."""

import json
import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import filterfalse, zip_longest
from typing import NamedTuple

from pytest_benchflow.core.drift import DriftKind
from pytest_benchflow.models.dialects.transcript import TranscriptPart
from pytest_benchflow.models.dialects.wire import Json
from pytest_benchflow.models.proxy.agent_context import (
    SKILL_TEXT,
    SYSTEM_PROMPT,
    Topic,
    context_by_topic,
    is_context,
    without_reminders,
)
from pytest_benchflow.models.proxy.volatile_text import (
    OUTPUT,
    OUTPUT_WITH_PIDS,
    PID_PREFIX,
    PROMPT,
    SKILL_OUTPUT,
    Rules,
    first_difference,
    renamed_in,
)

#: The id of Claude Code's background task or saved output, or of Codex's session. It looks like any word or
#: number, so it is known by the text that announces it, and is then followed wherever it appears.
_COMMAND_ID = re.compile(
    r"(?:\bID: |\(task |<task-id>|/tasks/(?=\w+\.output)|/tool-results/(?=\w+\.txt))([a-z][0-9a-z]{8})\b"
    r'|(?:session ID |"session_id": ?)(\d{4,6})\b'
)
#: A command that prints a process id with no label.
_ASKS_FOR_PID = re.compile(r"\$[$!]|\$(?:BASH|P)PID\b|\b(?:pgrep|pidof|getpid|fuser|jobs -p|lsof -t)|\.pid\b")
#: The commands that take process ids, with those ids.
_USES_PIDS = re.compile(r"(?:\b|(?<=\\n))(?:kill|wait|ps)(?: -\w+)*(?: \d+)+\b|/proc/\d+\b")
#: A call that reads a skill, through a tool for that or by its file's name, and does nothing else.
_READS_SKILL = re.compile(
    r"\A(?i:(?:activate_|invoke_)?skill) "
    r'|\A(?!.*(?:&&|;|\\n))(?=.*\bSKILL\.md\b)(?:(?i:read(?:_file)?) |.*": "(?:cat|sed|head|tail|nl) )'
)

_FIRST_PROMPT = Topic("prompt", "a prompt", PROMPT)
_PROMPT = Topic("prompt", "a prompt", OUTPUT)
_RESULT = Topic("output", "a tool's result", OUTPUT)
_MODEL_PARTS = {
    "assistant": Topic("dialogue", "the model's earlier text", OUTPUT),
    "call": Topic("dialogue", "the model's earlier tool call", OUTPUT),
}

#: A message quotes this many characters of each text, starting this far before the first that differs.
_EXCERPT_LENGTH = 140
_EXCERPT_LEAD = 40
#: Each request repeats the whole conversation, so what was found in a part is kept for the next.
_REMEMBERED_PARTS = 4096


@dataclass(frozen=True)
class RequestDifference:
    """One way in which a request differs from a recorded one. Its `str` is a clause for a message."""

    kind: DriftKind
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
    recorded: Sequence[TranscriptPart],
    seen: Sequence[TranscriptPart],
    *,
    with_tools: bool,
    exact: bool,
    before_any_work: bool = False,
) -> list[RequestDifference]:
    """The differences in the dialogue, first to last, and then any in the context.

    Those in a command's output or in the context are not decisive. With `exact`, as for a judge, every
    one is. A prompt may quote an agent's work, with its times and ids, unless it comes `before_any_work`.
    """
    recorded = _rename_parts(recorded, _command_renamings(recorded, seen))
    differences = []
    old_turns, new_turns = _turns(recorded, with_tools), _turns(seen, with_tools)
    for old, new in zip_longest(old_turns, new_turns):
        if old is None or new is None or old.part.kind != new.part.kind:
            subject = (new or old).topic.subject
            old_text, new_text = (turn.part.text if turn else "" for turn in (old, new))
            differences.append(
                RequestDifference("dialogue", subject, old_text, new_text, True, new.number if new else 0)
            )
        elif old.part != new.part:
            topic = _FIRST_PROMPT if before_any_work and new.topic == _PROMPT else new.topic
            if texts := _difference(old.part.text, new.part.text, topic.rules):
                decisive = exact or topic.kind in ("prompt", "dialogue")
                differences.append(RequestDifference(topic.kind, topic.subject, *texts, decisive, new.number))

    old_context, new_context = context_by_topic(recorded), context_by_topic(seen)
    for topic in old_context | new_context:
        if texts := _difference(old_context.get(topic, ""), new_context.get(topic, ""), topic.rules):
            differences.append(RequestDifference(topic.kind, topic.subject, *texts, decisive=exact))
    return differences


def edited_prompts(
    recorded: Sequence[TranscriptPart], seen: Sequence[TranscriptPart], own_prompts: Sequence[str]
) -> list[RequestDifference]:
    """The user's own texts that a request holds and the recorded one did not, to the letter.

    This finds an edit that looks like a fact about the host, such as one to "Today is 1 May 2026".
    """

    def holder(parts: Sequence[TranscriptPart], text: str) -> TranscriptPart | None:
        prompts = (part for part in parts if part.kind in ("system", "user"))
        return next((part for part in prompts if text in part.text.replace("\r\n", "\n")), None)

    differences = []
    for text in dict.fromkeys(prompt.strip().replace("\r\n", "\n") for prompt in own_prompts):
        # An option of one word, such as a number, may be found anywhere by chance.
        if " " in text and (new := holder(seen, text)) and not holder(recorded, text):
            old = next((old for old, paired in _pair_parts(recorded, seen) if paired is new), None)
            topic = SYSTEM_PROMPT if is_context(new) else _PROMPT
            old_text = old.text if old else ""
            differences.append(
                RequestDifference("prompt", topic.subject, old_text, new.text, topic == _PROMPT)
            )
    return differences


def tool_differences(recorded: Mapping[str, str], seen: Mapping[str, str]) -> Iterator[RequestDifference]:
    """The differences in the descriptions and schemas of the tools that both requests offer."""
    for name, text in seen.items():
        if texts := _difference(recorded.get(name, text), text, PROMPT):
            yield RequestDifference("tools", f"the tool {name}", *texts, decisive=False)


def find_renamings(recorded: Sequence[TranscriptPart], seen: Sequence[TranscriptPart]) -> dict[str, str]:
    """Each recorded temporary path, port or id, mapped to what stands in its place in this run."""
    renamings = _command_renamings(recorded, seen)
    recorded = _rename_parts(recorded, renamings)
    old_context, new_context = context_by_topic(recorded), context_by_topic(seen)
    for topic, text in new_context.items():
        renamings |= _renamed(old_context.get(topic, text), text, topic.rules)
    for old, new in zip(_turns(recorded, with_tools=False), _turns(seen, with_tools=False), strict=False):
        if new.topic.kind != "dialogue":
            renamings |= _renamed(old.part.text, new.part.text, new.topic.rules)
    return renamings


def apply_renamings(reply: Json, renamings: Mapping[str, str]) -> Json:
    """A recorded reply with this run's paths, ports and ids in place of the recorded ones."""
    if not renamings:
        return reply

    def with_new_pids(command: re.Match[str]) -> str:
        return re.sub(
            r"(?<=[ /])\d+",
            lambda pid: renamings.get(PID_PREFIX + pid[0], pid[0]).removeprefix(PID_PREFIX),
            command[0],
        )

    names = {old: new for old, new in renamings.items() if not old.startswith(PID_PREFIX)}
    renamed: Json = json.loads(_USES_PIDS.sub(with_new_pids, _rename(json.dumps(reply), names)))
    return renamed


class _DialoguePart(NamedTuple):
    """A part of the dialogue, with its number among all the parts of its request."""

    number: int
    part: TranscriptPart
    topic: Topic


def _turns(parts: Sequence[TranscriptPart], with_tools: bool) -> list[_DialoguePart]:
    """The parts that are not context, each with what it is about."""
    turns = []
    unanswered: deque[str] = deque()
    model_text = None
    for number, part in enumerate(parts, 1):
        if is_context(part):
            continue
        if part.kind == "call":
            unanswered.append(part.text)
        if part.kind in _MODEL_PARTS:
            topic, model_text = _MODEL_PARTS[part.kind], part.text
        elif part.kind == "result":
            topic = _topic_of_result(unanswered.popleft() if unanswered else "")
        elif model_text is not None and not with_tools:
            topic = _topic_of_result(model_text)  # An agent without tools reports output as the user.
        else:
            topic = _PROMPT
        text = without_reminders(part.text) if part.kind == "result" else part.text
        turns.append(_DialoguePart(number, TranscriptPart(part.kind, text), topic))
    return turns


@lru_cache(maxsize=_REMEMBERED_PARTS)
def _topic_of_result(call: str) -> Topic:
    if _READS_SKILL.search(call):
        return SKILL_TEXT._replace(rules=SKILL_OUTPUT)
    return _RESULT._replace(rules=OUTPUT_WITH_PIDS) if _ASKS_FOR_PID.search(call) else _RESULT


@lru_cache(maxsize=_REMEMBERED_PARTS)
def _difference(recorded: str, seen: str, rules: Rules) -> tuple[str, str] | None:
    return first_difference(recorded, seen, rules)


@lru_cache(maxsize=_REMEMBERED_PARTS)
def _renamed(recorded: str, seen: str, rules: Rules) -> dict[str, str]:
    return {} if recorded == seen else renamed_in(recorded, seen, rules)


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
    yield from zip(filterfalse(is_context, recorded), filterfalse(is_context, seen), strict=False)
    yield from zip(filter(is_context, recorded), filter(is_context, seen), strict=False)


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


def _first_mismatch(old: str, new: str) -> int:
    """The index of the first character that differs, or 0 if none does."""
    for index, (old_character, new_character) in enumerate(zip_longest(old, new)):
        if old_character != new_character:
            return index
    return 0
