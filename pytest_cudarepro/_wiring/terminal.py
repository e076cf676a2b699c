"""What the parent tells the user while a test is still running."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress

import pytest

_PROGRESS_SECONDS = 3.0


class Terminal:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._is_worker = hasattr(config, "workerinput")
        self._controller = os.getppid()
        self._progress: Callable[[], str] | None = None
        self._next_progress = 0.0

    def say(self, line: str) -> None:
        self.stream(f"cudarepro: {line}")

    def stream(self, line: str) -> None:
        reporter = self._config.pluginmanager.get_plugin("terminalreporter")
        if reporter is None or self._is_worker:
            with suppress(OSError):  # of a worker's streams, only this one reaches the user
                os.write(2, f"{line}\n".encode(errors="replace"))
        else:
            reporter.write_line(line)
            reporter.flush()

    def show_progress(self, describe: Callable[[], str] | None) -> None:
        watched = sys.stderr if self._is_worker else sys.stdout
        self._progress = describe if watched.isatty() else None
        self._next_progress = time.monotonic() + _PROGRESS_SECONDS

    def tick(self) -> None:
        """Called often while the parent waits."""
        # xdist leaves the workers of a killed controller running for many seconds.
        if self._is_worker and os.getppid() != self._controller:
            raise KeyboardInterrupt
        if self._progress and time.monotonic() >= self._next_progress:
            self._next_progress = time.monotonic() + _PROGRESS_SECONDS
            self.say(self._progress())
