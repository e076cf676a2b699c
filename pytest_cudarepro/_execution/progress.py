"""What the parent tells the user while a test is still running."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable
from contextlib import suppress

import pytest

from pytest_cudarepro._compat import pytest_api
from pytest_cudarepro._isolation.protocol.messages import LiveText
from pytest_cudarepro._util.unpatched import os, time

_PROGRESS_SECONDS = 3.0


class ProgressTimer:
    """Says when the next line of progress is due: every few seconds from the timer's making."""

    def __init__(self) -> None:
        self._due = time.monotonic() + _PROGRESS_SECONDS

    def is_due(self) -> bool:
        """Whether a line is due. If it is, the wait for the next one begins."""
        now = time.monotonic()
        if now < self._due:
            return False
        self._due = now + _PROGRESS_SECONDS
        return True


class Progress:
    """Writes to the user's terminal while a test runs, also from a worker of xdist."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._is_worker = hasattr(config, "workerinput")
        self._controller = os.getppid()
        self._describe: Callable[[], str] | None = None
        self._timer = ProgressTimer()

    def say(self, line: str) -> None:
        self.stream(f"cudarepro: {line}")

    def stream(self, line: str) -> None:
        reporter = self._config.pluginmanager.get_plugin("terminalreporter")
        if reporter is None or self._is_worker:
            with suppress(OSError):  # of a worker's streams, only this one reaches the user
                os.write(2, f"{line}\n".encode(errors="replace"))
            return
        if self._config.get_terminal_writer().width_of_current_line:  # the dots of -q
            reporter.write("\n")
            reporter.currentfspath = None
        reporter.write_line(line)
        reporter.flush()

    def relay(self, live: LiveText, rank: int | None) -> None:
        """Write a rank's text where pytest would have written it in this process."""
        text = live.text
        if rank is not None:
            text = "\n".join(f"[rank {rank}] {line}" for line in text.split("\n"))
        live_log, log_file = pytest_api.log_handlers(self._config)
        if live.sink == "log file" and log_file:
            _emit_as_it_is(log_file, text)
        elif live.sink == "live log" and live_log:
            if pytest_api.phase_of_live_log(live_log) != live.when:
                live_log.set_when(live.when)
            _emit_as_it_is(live_log, text)
        elif live.sink == "setup show":
            writer = self._config.get_terminal_writer()
            writer.write(f"\n{text}", flush=True)

    def show_progress(self, describe: Callable[[], str] | None) -> None:
        """From now on, have `tick` say what `describe` returns, if a terminal is there to see."""
        watched = sys.stderr if self._is_worker else sys.stdout
        self._describe = None
        if watched.isatty():
            self._describe = describe
        self._timer = ProgressTimer()

    def tick(self) -> None:
        """Do what is due. The parent calls this often while it waits."""
        # xdist leaves the workers of a killed controller running for many seconds.
        if self._is_worker and os.getppid() != self._controller:
            raise KeyboardInterrupt
        if self._describe and self._timer.is_due():
            self.say(self._describe())


def _emit_as_it_is(handler: logging.Handler, text: str) -> None:
    formatter = handler.formatter
    handler.formatter = None  # the rank has formatted the text
    try:
        handler.handle(logging.makeLogRecord({"msg": text}))
    finally:
        handler.formatter = formatter
