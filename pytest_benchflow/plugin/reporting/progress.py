"""Showing what long rollouts are doing, and with `-s` all that they print."""

import codecs
import os
import re
import shutil
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Self, TextIO

import pytest

from pytest_benchflow.plugin.reporting.explain import plain

#: How many running rollouts one bulletin names.
MAX_SHOWN = 5
#: Bulletins thin out as a run goes on, to this many times their first interval.
MAX_SLOWDOWN = 8
#: Output without a line break is shown once it is this long.
MAX_HELD = 4096


class Watcher:
    """A rollout's observer, which passes what it sees to the controller."""

    def __init__(
        self, tell: Callable[..., None], key: str, title: str, folder: str | None, *, live: bool
    ) -> None:
        self._tell, self._key, self._title, self._folder, self._live = tell, key, title, folder, live
        self._decoders = defaultdict[str, codecs.IncrementalDecoder](
            lambda: codecs.getincrementaldecoder("utf-8")("replace")
        )
        self._held: dict[str, str] = {}
        self._told = 0.0

    def __enter__(self) -> Self:
        self._tell("begin", self._key, self._title, self._folder)
        return self

    def __exit__(self, *exception: object) -> None:
        self._flush()
        self._tell("end", self._key)

    def phase(self, name: str) -> None:
        self._flush()
        self._told = 0
        self._tell("phase", self._key, name)

    def output(self, source: str, data: bytes) -> None:
        if not source:
            return
        if self._live:
            text = self._held.get(source, "") + self._decoders[source].decode(data)
            *lines, rest = re.split(r"\r\n|\r(?!\Z)|\n", text)
            if len(rest) > MAX_HELD:
                lines, rest = [*lines, rest], ""
            self._held[source] = rest
            if lines:
                self._tell("lines", self._key, source, lines)
        elif time.monotonic() - self._told > 1 and (
            lines := data[-400:].decode(errors="replace").strip().splitlines()
        ):
            self._told = time.monotonic()
            self._tell("latest", self._key, lines[-1])

    def _flush(self) -> None:
        for source, rest in self._held.items():
            if rest:
                self._tell("lines", self._key, source, [rest.rstrip("\r")])
        self._held.clear()


@dataclass
class _Running:
    title: str
    since: float = field(default_factory=time.monotonic)
    phase: str = "starting"
    latest: str = ""


class Progress:
    """The controller's side. Its methods are called from the loop's thread, or from xdist's."""

    def __init__(self, config: pytest.Config, interval: float, count: Callable[[], str]) -> None:
        self._terminal = config.pluginmanager.get_plugin("terminalreporter")
        self._files = ExitStack()
        self._stream = _own_stdout(config, self._files)
        self._interval, self._count = interval, count
        self._running: dict[str, _Running] = {}
        self._lock = threading.Lock()
        self._over = threading.Event()
        self._line_before = ""
        if interval and self._terminal:
            threading.Thread(target=self._keep_telling, name="benchflow-progress", daemon=True).start()

    def begin(self, key: str, title: str) -> None:
        self._running[key] = _Running(title)

    def end(self, key: str) -> None:
        self._running.pop(key, None)

    def phase(self, key: str, name: str) -> None:
        if running := self._running.get(key):
            running.phase, running.latest = name, ""

    def latest(self, key: str, line: str) -> None:
        if running := self._running.get(key):
            running.latest = line

    def lines(self, key: str, source: str, lines: list[str]) -> None:
        if running := self._running.get(key):
            self.say([f"[{running.title} {source}] {line}" for line in lines])

    def say(self, lines: list[str]) -> None:
        if not self._terminal:
            return
        with self._lock, suppress(OSError, ValueError):
            # pytest may be halfway through a line of dots, which one break is enough to leave.
            line = f"{self._terminal.currentfspath} {self._terminal._tw.width_of_current_line}"
            fresh = line == self._line_before or line.endswith(" 0")
            self._line_before = line
            self._stream.write(("" if fresh else "\n") + plain("".join(f"{each}\n" for each in lines)))
            self._stream.flush()

    def close(self) -> None:
        self._over.set()
        with self._lock, suppress(OSError):
            self._terminal = None
            self._files.close()

    def _keep_telling(self) -> None:
        start, pause = time.monotonic(), self._interval
        while not self._over.wait(pause):
            now = time.monotonic()
            running = sorted(self._running.copy().values(), key=lambda each: each.since)
            if running and now - running[0].since >= self._interval / 2:
                width = max(60, shutil.get_terminal_size((120, 24)).columns - 1)
                rows = [
                    f"  {each.title}  {each.phase}  {_clock(now - each.since)}  {each.latest}".rstrip()[
                        :width
                    ]
                    for each in running[:MAX_SHOWN]
                ]
                self.say([f"[{_clock(now - start)}] {self._count()}{len(running)} running", *rows])
                pause = min(max(self._interval, (now - start) / 4), MAX_SLOWDOWN * self._interval)


def _clock(seconds: float) -> str:
    return f"{int(seconds) // 60}:{int(seconds) % 60:02}"


def _own_stdout(config: pytest.Config, files: ExitStack) -> TextIO:
    """A way to the terminal that pytest's capture does not take away while an item runs."""
    capture = config.pluginmanager.get_plugin("capturemanager")
    with capture.global_and_fixture_disabled() if capture else nullcontext():
        try:
            copy = os.dup(sys.stdout.fileno())
            return files.enter_context(os.fdopen(copy, "w", encoding=sys.stdout.encoding, errors="replace"))
        except (OSError, ValueError, AttributeError):
            return sys.stdout
