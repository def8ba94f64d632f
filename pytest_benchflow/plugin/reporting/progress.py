"""Showing what long rollouts are doing, and with `-s` all that they print.

Each rollout's `RolloutWatcher` sends messages, and the controller's `ProgressDisplay` prints from them.
"""

import codecs
import os
import re
import shutil
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Self, TextIO

import pytest

from pytest_benchflow.plugin import compat
from pytest_benchflow.plugin.channel import (
    LatestLine,
    OutputLines,
    PhaseBegan,
    ProgressMessage,
    RolloutBegan,
    RolloutEnded,
)
from pytest_benchflow.plugin.reporting.explain import printable

#: How many running rollouts one status report names.
MAX_SHOWN = 5
#: Status reports thin out as a run goes on, to this many times their first interval.
MAX_SLOWDOWN = 8
#: Output without a line break is shown once it is this long.
MAX_PARTIAL_LINE = 4096

#: Within those bounds, the pause between status reports is this share of the time that has passed.
_PAUSE_SHARE = 0.25
_MIN_COLUMNS = 60
_FALLBACK_TERMINAL_SIZE = (120, 24)
_LATEST_LINE_INTERVAL_SEC = 1
_LATEST_LINE_MAX_BYTES = 400
#: A `\r` at the very end may be the first half of a `\r\n`.
_LINE_BREAK = re.compile(r"\r\n|\r(?!\Z)|\n")


class RolloutWatcher:
    """The observer of one rollout, which sends its phases and output to the controller.

    Entering it says that the rollout has begun, and leaving it that the rollout has ended.
    """

    def __init__(
        self,
        send: Callable[[ProgressMessage], None],
        key: str,
        title: str,
        folder: str | None,
        *,
        send_all_output: bool,
    ) -> None:
        self._send = send
        self._key = key
        self._title = title
        self._folder = folder
        self._send_all_output = send_all_output
        self._decoders: dict[str, codecs.IncrementalDecoder] = {}
        #: For each source, what it has printed since its last line break.
        self._partial_lines: dict[str, str] = {}
        self._latest_line_sent_at = 0.0

    def __enter__(self) -> Self:
        self._send(RolloutBegan(self._key, self._title, self._folder))
        return self

    def __exit__(self, *exception: object) -> None:
        self._send_partial_lines()
        self._send(RolloutEnded(self._key))

    def phase(self, name: str) -> None:
        """Report that the rollout has entered a phase."""
        self._send_partial_lines()
        self._latest_line_sent_at = 0
        self._send(PhaseBegan(self._key, name))

    def output(self, source: str, data: bytes) -> None:
        """Report what the rollout printed: every line under `-s`, and otherwise the latest now and then."""
        if not source:
            return
        if self._send_all_output:
            self._send_whole_lines(source, data)
        elif time.monotonic() - self._latest_line_sent_at > _LATEST_LINE_INTERVAL_SEC:
            self._send_latest_line(data)

    def _send_whole_lines(self, source: str, data: bytes) -> None:
        if source not in self._decoders:
            self._decoders[source] = codecs.getincrementaldecoder("utf-8")("replace")
        text = self._partial_lines.get(source, "") + self._decoders[source].decode(data)
        *lines, partial_line = _LINE_BREAK.split(text)
        if len(partial_line) > MAX_PARTIAL_LINE:
            lines.append(partial_line)
            partial_line = ""
        self._partial_lines[source] = partial_line
        if lines:
            self._send(OutputLines(self._key, source, lines))

    def _send_latest_line(self, data: bytes) -> None:
        lines = data[-_LATEST_LINE_MAX_BYTES:].decode(errors="replace").strip().splitlines()
        if lines:
            self._latest_line_sent_at = time.monotonic()
            self._send(LatestLine(self._key, lines[-1]))

    def _send_partial_lines(self) -> None:
        for source, partial_line in self._partial_lines.items():
            if partial_line:
                self._send(OutputLines(self._key, source, [partial_line.rstrip("\r")]))
        self._partial_lines.clear()


@dataclass
class _DisplayedRollout:
    title: str
    began: float = field(default_factory=time.monotonic)
    phase: str = "starting"
    latest_line: str = ""


class ProgressDisplay:
    """Prints rollouts' output as it arrives, and every `interval` seconds or more a report of what runs.

    Its methods are called from the event loop's thread, or from xdist's. `done_count_text` gives the words
    that open a report.
    """

    def __init__(self, config: pytest.Config, interval: float, done_count_text: Callable[[], str]) -> None:
        self._terminal = config.pluginmanager.get_plugin("terminalreporter")
        self._open_files = ExitStack()
        self._stream = _uncaptured_stdout(config, self._open_files)
        self._interval = interval
        self._done_count_text = done_count_text
        self._running: dict[str, _DisplayedRollout] = {}
        self._lock = threading.Lock()
        self._closed = threading.Event()
        #: Where pytest's own output stood when we last wrote.
        self._last_position: tuple[str, int] | None = None
        if interval and self._terminal:
            threading.Thread(target=self._report_until_closed, name="benchflow-progress", daemon=True).start()

    def update(self, message: ProgressMessage) -> None:
        """Take in a message from a rollout's `RolloutWatcher`."""
        if isinstance(message, RolloutBegan):
            self._running[message.key] = _DisplayedRollout(message.title)
            return
        rollout = self._running.get(message.key)
        if rollout is None:
            return
        if isinstance(message, PhaseBegan):
            rollout.phase = message.phase
            rollout.latest_line = ""
        elif isinstance(message, LatestLine):
            rollout.latest_line = message.line
        elif isinstance(message, OutputLines):
            self.write_lines([f"[{rollout.title} {message.source}] {line}" for line in message.lines])
        elif isinstance(message, RolloutEnded):
            self._running.pop(message.key, None)

    def write_lines(self, lines: list[str]) -> None:
        """Print lines on the terminal at once, even while pytest captures output."""
        if not self._terminal:
            return
        with self._lock, suppress(OSError, ValueError):
            text = printable("".join(f"{line}\n" for line in lines))
            position = compat.terminal_position(self._terminal)
            _, column = position
            # pytest may be halfway through a line of dots. Break that line, unless we already have.
            if column != 0 and position != self._last_position:
                text = "\n" + text
            self._last_position = position
            self._stream.write(text)
            self._stream.flush()

    def close(self) -> None:
        """Stop printing. This may be called more than once."""
        self._closed.set()
        with self._lock, suppress(OSError):
            self._terminal = None
            self._open_files.close()

    def _report_until_closed(self) -> None:
        start = time.monotonic()
        pause = self._interval
        while not self._closed.wait(pause):
            now = time.monotonic()
            oldest_first = sorted(self._running.copy().values(), key=lambda rollout: rollout.began)
            if not oldest_first or now - oldest_first[0].began < self._interval / 2:
                continue
            elapsed = now - start
            heading = (
                f"[{_minutes_and_seconds(elapsed)}] {self._done_count_text()}{len(oldest_first)} running"
            )
            self.write_lines([heading, *_status_rows(oldest_first[:MAX_SHOWN], now)])
            pause = min(max(self._interval, elapsed * _PAUSE_SHARE), MAX_SLOWDOWN * self._interval)


def _status_rows(rollouts: list[_DisplayedRollout], now: float) -> list[str]:
    width = max(_MIN_COLUMNS, shutil.get_terminal_size(_FALLBACK_TERMINAL_SIZE).columns - 1)
    rows = []
    for rollout in rollouts:
        age = _minutes_and_seconds(now - rollout.began)
        row = f"  {rollout.title}  {rollout.phase}  {age}  {rollout.latest_line}"
        rows.append(row.rstrip()[:width])
    return rows


def _minutes_and_seconds(seconds: float) -> str:
    return f"{int(seconds) // 60}:{int(seconds) % 60:02}"


def _uncaptured_stdout(config: pytest.Config, open_files: ExitStack) -> TextIO:
    """Return a stream to the terminal that pytest's capture does not take away while an item runs."""
    with compat.capture_suspended(config):
        try:
            descriptor = os.dup(sys.stdout.fileno())
            stream = os.fdopen(descriptor, "w", encoding=sys.stdout.encoding, errors="replace")
            return open_files.enter_context(stream)
        except (OSError, ValueError, AttributeError):
            return sys.stdout
