"""Sorting what an agent tells its model besides the dialogue: prompts, skills, tools and the like."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from pytest_benchflow.core.drift import DriftKind
from pytest_benchflow.models.dialects.transcript import TranscriptPart, is_from_model
from pytest_benchflow.models.proxy.volatile_text import OUTPUT, PROMPT, VERBATIM, Rules


class Topic(NamedTuple):
    """One thing that the context tells of, and how two accounts of it are compared."""

    kind: DriftKind
    #: What a message calls it.
    subject: str
    rules: Rules
    #: Its lines are a list, whose order is that of the host's disk.
    unordered: bool = False


SYSTEM_PROMPT = Topic("prompt", "the system prompt", PROMPT)
SKILL_TEXT = Topic("skills", "a skill's text", VERBATIM)
_INSTRUCTIONS = Topic("prompt", "an instructions file such as AGENTS.md", VERBATIM)
_SKILL_LIST = Topic("skills", "the list of skills", VERBATIM, unordered=True)
_DEFERRED_TOOLS = Topic("tools", "the list of deferred tools", VERBATIM, unordered=True)
_SANDBOX = Topic("output", "the agent's account of its sandbox", OUTPUT)
_NOTIFICATION = Topic("notification", "a background task's notification", OUTPUT)

_REMINDER_END = r"(?=</system-reminder>|\Z)"
#: How agents mark each topic. The first that starts wins, and what none takes is the system prompt.
_MARKED_TOPICS = (
    (SKILL_TEXT, r"\ABase directory for this skill: .*|\A<skill>.*"),
    (_INSTRUCTIONS, r"\A# AGENTS\.md instructions.*</INSTRUCTIONS>"),
    (_INSTRUCTIONS, rf"^Contents of [^\n]+\.md(?: \([^\n]*\))?:$.*?{_REMINDER_END}"),
    (_INSTRUCTIONS, r"^--- Context from: .*?^--- End of Context from: [^\n]*"),
    (
        _INSTRUCTIONS,
        r"<project_instructions\b.*?</project_instructions>|<loaded_context>.*?</loaded_context>",
    ),
    (_SKILL_LIST, r"^The following skills are available[^\n]*\n\n.*?(?=\n\n|\n</system-reminder>|\Z)"),
    (
        _SKILL_LIST,
        r"<skills_instructions>.*?</skills_instructions>|^<available.skills>.*?</available.skills>",
    ),
    (_DEFERRED_TOOLS, r"^The following deferred tools .*?(?=\n\n|\n</system-reminder>|\Z)"),
    (_DEFERRED_TOOLS, r"^<tools>\nDeferred tool.*?</tools>"),
    (_SANDBOX, r"^Current branch: (?:[^\n]*\n){1,500}?Recent commits:(?:\n[0-9a-f]{7,} [^\n]*)*"),
    (_SANDBOX, r"^<files>\n  .*?^</files>"),
    (_SANDBOX, r"^- \*\*Directory Structure:\*\*.*?(?=</session_context>|^<loaded_context>|^--- Context)"),
    (_SANDBOX, rf"^Note: [^\n]+ (?:was modified|changed on disk).*?{_REMINDER_END}"),
    (_NOTIFICATION, r"<task-notification>.*?</task-notification>"),
    (_SANDBOX, r"<new-diagnostics>.*?</new-diagnostics>"),
)
_MARKED = re.compile("|".join(f"({pattern})" for _, pattern in _MARKED_TOPICS), re.S | re.M)
#: Agents describe their surroundings to the model in tags of their own, inside the user's turn.
_CONTEXT_TAG = re.compile(
    r"\s*<(?:system-reminder|environment_context|session_context|env|skill)>|# AGENTS\.md instructions"
)
_REMINDER = re.compile(r"\n{0,2}<system-reminder>(?:(?!<system-reminder>).)*?</system-reminder>\n?", re.S)
_REMINDER_TAGS = re.compile(r"</?system-reminder>")
#: What an agent says in one run but not in another: as time passes, as tokens are spent, or behind a gateway.
_PASSING = re.compile(
    r"^The date has changed\.[^\n]*|<total_tokens>[^<]*</total_tokens>"
    r"|^This iteration of Claude is Claude [^\n]*\n*"
    r"|<environment_context>\s*(?:<(current_date|timezone)>[^<]*</\1>\s*)+</environment_context>",
    re.M,
)


def is_context(part: TranscriptPart) -> bool:
    """Whether a part is no turn of the dialogue, but the system prompt or something that the agent adds."""
    if part.kind != "user":
        return part.kind == "system"
    if part.text.startswith("Base directory for this skill: "):
        return True
    return bool(_CONTEXT_TAG.match(part.text)) and part.text.rstrip().endswith(">")


def without_reminders(result: str) -> str:
    """A tool's result without the context that the agent has put into it."""
    return (_REMINDER.sub("", result) if "<system-reminder>" in result else result).rstrip("\n")


def context_by_topic(parts: Sequence[TranscriptPart]) -> dict[Topic, str]:
    """All that a request's context says of each topic."""
    texts: dict[Topic, list[str]] = {}
    for text, later in _context_texts(parts):
        for topic, piece in _split_by_topic(text, later):
            texts.setdefault(topic, []).append(piece)
    joined = {topic: "\n".join(pieces) for topic, pieces in texts.items()}
    return {
        topic: "\n".join(sorted(text.splitlines())) if topic.unordered else text
        for topic, text in joined.items()
    }


def _context_texts(parts: Sequence[TranscriptPart]) -> Iterator[tuple[str, bool]]:
    """Each text of the context, and whether it is a remark that the agent made during the work."""
    has_begun = False
    # To its newer models, Claude Code makes such remarks as the system.
    remarks_as_system = bool(parts) and "cc_version=" in parts[0].text[:200]
    for part in parts:
        has_begun = has_begun or is_from_model(part)
        if is_context(part):
            yield part.text, has_begun and (part.kind == "user" or remarks_as_system)
        elif part.kind == "result" and "<system-reminder>" in part.text:
            for reminder in _REMINDER.findall(part.text):
                yield reminder, True


@lru_cache(maxsize=2048)
def _split_by_topic(text: str, later: bool) -> list[tuple[Topic, str]]:
    if later and "</task-id>" in text:
        return [(_NOTIFICATION, text)]
    pieces = [
        (_MARKED_TOPICS[(match.lastindex or 1) - 1][0], match[0].strip()) for match in _MARKED.finditer(text)
    ]
    if rest := _REMINDER_TAGS.sub("", _PASSING.sub("", _MARKED.sub("", text))).strip():
        pieces.append((_SANDBOX if later else SYSTEM_PROMPT, rest))
    return pieces
