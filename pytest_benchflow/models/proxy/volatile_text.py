"""Telling whether two texts differ in more than what changes from run to run, or from host to host.

A prompt is held to few rules, so that no edit to it is hidden. A command's output is held to many, as it is
full of times, process ids and temporary names.
"""

import platform
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from functools import cache
from itertools import zip_longest
from pathlib import Path
from typing import Literal

from pytest_benchflow.models.proxy.interleaving import interleaved_pairs

#: `noise` may be anything. A `name` or a `pid` may be too, but a later command may need it again. A `hex`
#: is a name unless both sides are plain numbers. A `date` in a prompt is noise only if it is today's.
_Sort = Literal["noise", "name", "pid", "hex", "date"]
#: How a process id is spelled among the renamings, as a bare number would match too much.
PID_PREFIX = "pid "
_MASK = "\0"
_PADDING = re.compile(r"(?<!\s)\s*\0[\s\0]*|\s+|=+")

_MONTH = (
    r"(?:Jan(?:uary)?|Feb(?:ruary)?|Mar(?:ch)?|Apr(?:il)?|May|June?|July?|Aug(?:ust)?|Sep(?:t|tember)?"
    r"|Oct(?:ober)?|Nov(?:ember)?|Dec(?:ember)?)"
)
_WEEKDAY = r"(?:(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)(?:[a-z]{0,3}day)?)"
_ZONE = r"(?:Z|[+-]\d\d:?\d\d|(?:UTC|GMT)(?:[+-][\d:]+)?|[A-Z]{1,3}[SDE]T|[A-Z][a-z]+/[A-Z][\w/+-]+)"
_CLOCK = rf"\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[AP]M)?(?: ?{_ZONE}\b)?"
_DAY = (
    rf"\d{{4}}[-/]\d\d[-/]\d\d|\d\d?/\d\d?/\d{{4}}|{_MONTH} +\d\d?(?!\d)(?:,? +\d{{4}})?"
    rf"|(?:\d\d?[ /-])?{_MONTH},?[ /-]\d{{4}}"
)
_MOMENT = rf"\b(?:{_WEEKDAY},? )?(?:{_DAY})(?:(?:T|:|,? +| at ){_CLOCK}(?: \d{{4}}\b)?(?: {_ZONE}\b)?)?(?!\d)"
_UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b"
_TEMPORARY_PATH = (
    r"/tmp/(?:tmp[\w.-]{4,}|pip-[a-z-]+-\w{8}|cc\w{6}\b|pytest-of-\w+/pytest-\d+"
    r"|[\w.-]{0,80}[-_.](?=[a-z_]{0,80}[\dA-Z])\w{6,})|/var/folders/[\w/+-]+"
)
_EPHEMERAL_PORT = r"(?:localhost|127\.0\.0\.1|host\.docker\.internal):[3-6]\d{4}\b"
_SYSTEM = r"(?:Linux|Darwin|macOS|Windows(?:_NT)?)"
_MACHINE = r"(?:x86_64|amd64|x64|aarch64|arm64)"
_RELEASE = r"\d+\.\d+[\w.+~-]*"
#: What `uname -a` and Python's `platform` print.
_KERNEL = (
    rf"\b{_SYSTEM} (?:[\w.-]+ )?{_RELEASE} (?:#|Darwin Kernel)[^\n]{{0,150}}{_MACHINE}(?: GNU/Linux)?"
    rf"|\b(?:Linux|Darwin|macOS)-{_RELEASE}|\b(?:Linux|Darwin) \d+\.{_RELEASE}"
)
#: The facts that agents give of their host: the labels of each, and the shape of its value.
_LABELLED_FACTS = {
    "os|os.version|os.release|operating.system|platform|system|kernel|kernel.version|kernel.release": (
        rf"(?i:{_SYSTEM}|win32)\b(?:[ -]\(?(?:{_RELEASE}|{_MACHINE})\)?){{0,3}}(?: \(WSL[^)]*\))?"
        rf"|\d+\.{_RELEASE}"
    ),
    "arch|architecture|machine": _MACHINE,
    "shell": r"(?:/[\w/]+/)?(?:(?:ba|da|z|k|a|fi)?sh|unknown)\b",
    "host.?name": r"[\w.-]+",
    "time.?zone|tz": rf"(?:Etc/[\w+-]+|{_ZONE})(?: \({_ZONE}\))?",
    r"today|today's.date|current.(?:date|time|month|date.?time|date.(?:and|&).time)": (
        rf"{_MOMENT}|{_CLOCK}"
    ),
}
_HOST_FACT = "|".join(
    rf"\b(?i:{labels})(?:\**:\**|=|>| is(?: now)?:?) ?(?:{value})"
    for labels, value in _LABELLED_FACTS.items()
)
#: What agents put around a command's output.
_AROUND_OUTPUT = (
    r'(?<=Chunk ID: )\w+|(?<="chunk_id":")\w+|(?<=session ID )\d+|(?<=PGID: )\d+'
    r'|(?i:original.token.count|wall.time(?:_seconds)?)"?:? ?[\d.e-]+'
)


class Rules:
    """What may differ between two texts of one kind: patterns, each with the sort of thing that it finds."""

    def __init__(self, *rules: tuple[_Sort, str]) -> None:
        self.rules = rules
        groups = (f"(?P<{sort}_{number}>{pattern})" for number, (sort, pattern) in enumerate(rules))
        self._pattern = re.compile("|".join(groups) or "(?!)")

    def masked(self, line: str) -> str:
        """The line with a mask for all that may differ, and without the padding that moves with that."""
        masked, count = self._pattern.subn(_MASK, line)
        return _PADDING.sub(lambda run: run[0].strip()[:1] or " ", masked) if count else line

    def changes(self, recorded: str, seen: str) -> Iterator[tuple[str, str, str]]:
        """For two lines that are equal once masked: the sort and both values of each thing that differs."""
        for old, new in zip(self._pattern.finditer(recorded), self._pattern.finditer(seen), strict=False):
            if old[0] != new[0]:
                yield str(new.lastgroup).partition("_")[0], old[0], new[0]


#: For text that a user wrote, and that holds nothing of the host's.
VERBATIM = Rules()
PROMPT = Rules(
    ("noise", _KERNEL),
    ("noise", _HOST_FACT),
    # Claude Code's checksums of the request.
    ("noise", r"(?<=cc_version=)\d+\.\d+\.\d+\.\w+|(?<= cch=)\w+"),
    ("noise", r"\bhost=[\w.-]+(?= \|)|(?<=\w@)[0-9a-f]{12}(?=:[/~])|(?<=<total_tokens>)\d+"),
    ("noise", r"\b(?i:host|container(?:.id)?|machine|sandbox|on)[ :=`]+[0-9a-f]{12}\b"),
    # The date in a row of `ls -l`.
    ("noise", rf"(?<=\d ){_MONTH} [ \d]\d (?:\d\d:\d\d| \d{{4}})(?= \S+$)"),
    ("name", rf"{_TEMPORARY_PATH}|{_EPHEMERAL_PORT}|(?<=/){_UUID}"),
    ("name", rf"(?:(?<=[Ss]ession )|(?<=[Ss]ession.[Ii][Dd]: )|(?<=sessionId=)){_UUID}"),
    ("date", _MOMENT),
)
#: For a skill's text as a tool returns it.
SKILL_OUTPUT = Rules(("noise", _AROUND_OUTPUT))
OUTPUT = Rules(
    ("noise", _KERNEL),
    ("noise", _HOST_FACT),
    ("name", rf"{_TEMPORARY_PATH}|{_EPHEMERAL_PORT}|\b{_UUID}|\btmp(?=[a-z]*[\d_])[a-z\d_]{{8}}\b"),
    ("name", r"\b(?:toolu|call|msg|resp|fc)_\w{8,}|\b172\.(?:1[7-9]|2\d|3[01])\.\d+\.\d+\b"),
    # Rows of `ps aux`, `ps -ef` and `ps`, and then a process id with a label.
    ("pid", r"(?<=\S) +\d+ +\d+\.\d +\d+\.\d +\d+ +\d+ +\S+ +[A-Z][\w<+]* "),
    ("pid", r"(?<=\S) +\d+ +\d+ +\d+ (?=\d\d:\d\d +(?:\?|pts/))|^ *\d+ (?=(?:\?|pts/\d+) )"),
    ("pid", r"\b(?i:p?pid|process(?: id)?)\"?(?: is | ?\[|[ :=]+)\d+\b|/proc/\d+|^\[\d+\][+-]? +\d+\b"),
    ("pid", r"(?<=\w)\[\d+\](?=: )|(?<=\] )\[\d+\](?= \[)|\b\d+#\d+(?=: )|\b\d+(?= (?:Killed|Terminated))"),
    ("pid", r"\b(?:kill|wait|ps)(?: -\w+)*(?: \d+)+\b|(?<=LISTEN) +\d+(?=/)"),
    ("noise", rf"{_MOMENT}|(?<![\w:]){_CLOCK}(?![\d:])|\b{_WEEKDAY}\b"),
    # Durations, rates and ages.
    ("noise", r"\b(?:\d+h ?)?\d+m ?\d+(?:\.\d+)?s\b|\b\d+(?:\.\d+)? ?(?:[nµum]s|milliseconds)\b"),
    ("noise", r"\b\d+\.\d+(?:e-\d+)? ?(?:s|secs?|seconds?)\b"),
    ("noise", r"\b(?:in|took|after) \d+ ?(?:s|secs?|seconds?)\b"),
    ("noise", r"\b\d[\d.,]{0,12} ?(?:[kKMG]?i?B|it)/s\b"),
    ("noise", r"\b(?:\d+|an?) (?:second|minute|hour|day|week)s? ago\b"),
    ("noise", r"\b(?i:elapsed(?:.time)?|duration(?:_ms)?|took|time_total)\"?[>:= ]+[\d.e-]+"),
    ("noise", _AROUND_OUTPUT),
    # What the host's disks and memory decide, in `ls -l`, `stat`, `df` and `free`.
    ("noise", r"^total [\d.]+[KMG]?$|(?<=^d[rwxsStT-]{9})[.+]? +\d+"),
    ("noise", r"(?<=\w) +[\d.]+K?(?= [A-Z][a-z]{2} +\d+ +[\d:]+ \.\.?$)"),
    ("noise", r"^ *\d+(?= [-dl][rwxsStT-]{9})"),
    ("noise", r"\bDevice: \S+\s+Inode: \d+|^\S+(?: +[\d.]+[KMGT]?){3} +\d+%(?= /)"),
    ("noise", r"^(?:Mem|Swap):(?: +[\d.]+(?:[KMGT]i?|B)?)+$|\bload average:[\d., ]+"),
    ("noise", r"\bup [\w,: ]{1,30}(?=, +\d+ users?,)"),
    # Claude Code's own files, in a row of `ps`.
    ("noise", r"(?<=/shell-snapshots/snapshot-)[\w-]+|(?<=/claude-)\w+(?=-cwd\b)"),
    ("noise", r"\b0x[0-9a-f]{9,16}\b|\b02:42(?::[0-9a-f]{2}){4}\b"),
    # What `sha256sum` and its like print is a result, and no id.
    ("hex", r"\b[0-9a-f]{7,64}\b(?!(?<=[0-9a-f]{32}) [ *][^ ])"),
)  # fmt: skip
#: For the output of a command that asks for a process id, which it then prints with no label.
OUTPUT_WITH_PIDS = Rules(*OUTPUT.rules, ("pid", r"^\d{1,7}(?![\w.:/-])|(?<=[ :=])\d{1,7}$"))

#: A progress bar, curl's meter or apt's list of downloads. Their number and order depend on the network.
_PROGRESS = re.compile(r"━━|\d%\|.*\||--:--:--|^\(Reading database \.\.\.|^(?:Get|Hit):\d+ ")
#: A line of `find`, `rg` or `grep -r`, which come in the order of the disk or of threads.
_STARTS_WITH_PATH = re.compile(r"(?=[^\s:]*(?:/|\.[A-Za-z]))[^\s:]+(?::|$)")
_ANY_PATH = r"[/\0](?:[^\s/]*(?: [^\s/]+){0,3}/)*[^\s/]*"
_ANY_WORD = r"[\w.+~\0-]+"
#: Longer lines, and lines with more of the host's values, are not tried against a pattern.
_MAX_PATTERN_LINE = 2000
_MAX_HOST_VALUES = 3
_DAY_SEC = 86_400


def first_difference(recorded: str, seen: str, rules: Rules) -> tuple[str, str] | None:
    """Both texts from the first line that really differs, or None if there is none."""
    if recorded == seen:
        return None
    old_lines, new_lines = _lines(recorded, rules), _lines(seen, rules)
    for index, (old, new) in enumerate(zip_longest(old_lines, new_lines)):
        if old is None or new is None or not _is_same_line(old, new, rules):
            rest = (old_lines[index:], new_lines[index:], rules)
            if _is_output(rules) and (_only_paths_moved(*rest) or _only_streams_moved(*rest, seen)):
                return None
            return "\n".join(old_lines[index:]), "\n".join(new_lines[index:])
    return None


def renamed_in(recorded: str, seen: str, rules: Rules) -> dict[str, str]:
    """Each temporary path, port or id of the recorded text, mapped to the one in its place in the other."""
    all_old, all_new = _lines(recorded, rules), _lines(seen, rules)
    unchanged = set(all_old) & set(all_new)
    old_lines, new_lines = (_by_mask(lines, unchanged, rules) for lines in (all_old, all_new))
    renamings = {}
    for mask, olds in old_lines.items():
        news = new_lines.get(mask, [])
        if len(olds) != len(news):
            continue
        for old_line, new_line in zip(olds, news, strict=True):
            for sort, old, new in rules.changes(old_line, new_line):
                if sort == "name" or (sort == "hex" and not (old + new).isdigit()):
                    renamings[old] = new
                elif sort == "pid" and (old_pid := _pid_in(old)) != (new_pid := _pid_in(new)):
                    renamings[PID_PREFIX + old_pid] = PID_PREFIX + new_pid
    return renamings


def _pid_in(text: str) -> str:
    """The process id in what a `pid` rule found. A row of `ps` starts with it, and a label precedes it."""
    numbers = re.findall(r"\d+", text) or [""]
    return str(numbers[0] if text.startswith(" ") or "#" in text else numbers[-1])


def _is_output(rules: Rules) -> bool:
    return rules in (OUTPUT, OUTPUT_WITH_PIDS)


def _lines(text: str, rules: Rules) -> list[str]:
    """A text's lines. A checkout's line ends do not count, and in output nor do progress bars."""
    lines = text.replace("\r\n", "\n").split("\n")
    if not _is_output(rules):
        return lines
    return [piece for line in lines for piece in _lines_within(line) if not _PROGRESS.search(piece)]


def _lines_within(line: str) -> list[str]:
    """The lines of the output that an agent has wrapped in JSON. Any other line is itself."""
    if not line.startswith('{"'):
        return [line]
    return re.split(r'\\n|(?<=(?<!_id)":")|(?<=": ")', line.replace("\\t", "\t"))


def _by_mask(lines: list[str], left_out: set[str], rules: Rules) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for line in lines:
        if line not in left_out:
            groups[rules.masked(line)].append(line)
    return groups


def _is_same_line(old: str, new: str, rules: Rules) -> bool:
    if old == new:
        return True
    if rules.masked(old) != rules.masked(new):
        return rules is not VERBATIM and _is_from_another_host(old, new, rules)
    return not any(_matters(*change) for change in rules.changes(old, new))


def _matters(sort: str, old: str, new: str) -> bool:
    if sort == "hex" and (old + new).isdigit():
        seconds_since_epoch = len(old) == len(new) >= 10 and abs(int(new[:10]) - time.time()) < _DAY_SEC
        return not seconds_since_epoch
    return sort == "date" and not _is_today(new)


def _is_today(moment: str) -> bool:
    """Whether a date is today's in any time zone."""
    words = {word.lstrip("0") for word in re.findall(r"\d+|[A-Z][a-z]{2}", moment)}
    days = (datetime.now(UTC) + timedelta(hours=hours) for hours in (-12, 0, 14))
    return any(
        f"{day:%Y-%m-%d}" in moment.replace("/", "-")
        or re.search(rf"\b0?{day.month}/0?{day.day}/{day.year}", moment)
        or {f"{day:%b}", str(day.day), str(day.year)} <= words
        for day in days
    )


def _is_from_another_host(old: str, new: str, rules: Rules) -> bool:
    """Whether `old` is `new` with another host's name, kernel or folders in place of this one's."""
    folders = [str(path) for path in (Path.cwd(), Path.home()) if len(path.parts) > 2]
    shapes = dict.fromkeys(folders, _ANY_PATH) | dict.fromkeys(_host_words(), _ANY_WORD)
    values = [re.escape(value) for value in sorted(shapes, key=len, reverse=True) if value in new]
    if not values or max(len(old), len(new)) > _MAX_PATTERN_LINE:
        return False
    pieces = re.split(rf"(?<![\w/-])({'|'.join(values)})(?![\w-])", new)
    if not 0 < len(pieces) // 2 <= _MAX_HOST_VALUES:
        return False
    pattern = "".join(
        shapes[piece] if index % 2 else " *".join(map(re.escape, re.split(" +", rules.masked(piece))))
        for index, piece in enumerate(pieces)
    )
    return re.fullmatch(pattern, rules.masked(old)) is not None


@cache
def _host_words() -> list[str]:
    """This host's name and its kernel's release. A name that is a plain word may be anybody's text."""
    return [word for word in (platform.node(), platform.release()) if re.search(r"[\d.-]", word)]


def _only_paths_moved(old_lines: list[str], new_lines: list[str], rules: Rules) -> bool:
    """Whether two outputs have the same lines, and only those that start with a path are in another order."""
    if len(old_lines) != len(new_lines):
        return False
    old_paths, new_paths = (Counter(filter(_STARTS_WITH_PATH.match, each)) for each in (old_lines, new_lines))
    old_rest = [line for line in old_lines if line not in old_paths]
    new_rest = [line for line in new_lines if line not in new_paths]
    return old_paths == new_paths and all(
        _is_same_line(old, new, rules) for old, new in zip(old_rest, new_rest, strict=True)
    )


def _only_streams_moved(old_lines: list[str], new_lines: list[str], rules: Rules, whole: str) -> bool:
    """Whether two outputs have the same lines, with those of stdout and stderr joined in another order."""
    if len(old_lines) != len(new_lines):
        return False
    pairs = interleaved_pairs([*map(rules.masked, old_lines)], [*map(rules.masked, new_lines)], whole)
    return pairs is not None and all(
        _is_same_line(old_lines[old], new_lines[new], rules) for old, new in pairs
    )
