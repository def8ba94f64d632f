"""Turning Ctrl-C, SIGTERM and SIGHUP into one orderly stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import pytest

_DEFAULT_HANDLERS: dict[signal.Signals, Any] = {
    signal.SIGTERM: signal.SIG_DFL,
    signal.SIGHUP: signal.SIG_DFL,
    signal.SIGINT: signal.default_int_handler,
}


class Interrupts:
    """The run's signal handler. It raises `KeyboardInterrupt` once, so a repeat cannot cut the cleanup short.

    Signals do come twice: `timeout` sends one to the process and one to its group, and a worker gets
    Ctrl-C from the terminal and from the controller. A person's second Ctrl-C still ends any wait.
    """

    def __init__(self, *, worker: bool) -> None:
        #: Whether the run is already stopping, so that a signal counts as a repeat.
        self.stopping = False
        self._worker = worker
        self._held = False
        self._at_prompt = False
        self._postponed: str | None = None
        self._replaced_handlers: dict[signal.Signals, Any] = {}
        if threading.current_thread() is threading.main_thread():
            for number, default in _DEFAULT_HANDLERS.items():
                if signal.getsignal(number) is default:
                    self._replaced_handlers[number] = signal.signal(number, self._interrupt)

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        __tracebackhide__ = True
        if self._at_prompt and not self.stopping:
            if number == signal.SIGINT:
                raise KeyboardInterrupt
            self.stopping = True
            self._postponed = signal.Signals(number).name
            pytest.exit(self._postponed, pytest.ExitCode.INTERRUPTED)
        first = not self.stopping
        self.stopping = True
        if first and self._held:
            self._postponed = signal.Signals(number).name
        elif first or (number == signal.SIGINT and not self._worker):
            raise KeyboardInterrupt(signal.Signals(number).name)

    def hold(self) -> None:
        """Hold the first signal back until `release`, while a finished rollout is being reported.

        Half a report would be a nameless case in the JUnit file.
        """
        self._held = True

    @contextmanager
    def at_prompt(self) -> Iterator[None]:
        """While the debugger waits, leave Ctrl-C to it. It would swallow that of another signal, so exit."""
        self._at_prompt = True
        try:
            yield
        finally:
            self._at_prompt = False

    def postpone(self, interrupt: KeyboardInterrupt) -> None:
        """Keep an interrupt that has already been raised and caught, to raise it again at `release`."""
        self._held = True
        self._postponed = str(interrupt) or "SIGINT"

    def release(self) -> None:
        """Stop holding signals back, and raise the interrupt that was postponed, if any."""
        __tracebackhide__ = True
        self._held = False
        postponed, self._postponed = self._postponed, None
        if postponed:
            raise KeyboardInterrupt(postponed)

    def interrupt_main_thread(self) -> None:
        """From another thread, send the main one a signal that we handle, unless it is already stopping."""
        main = threading.main_thread().ident
        if main and not self.stopping:
            signal.pthread_kill(main, next(iter(self._replaced_handlers), signal.SIGINT))

    def close(self) -> None:
        """Put the earlier signal handlers back."""
        self.stopping = True
        for number, handler in self._replaced_handlers.items():
            signal.signal(number, handler)
