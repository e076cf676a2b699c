"""Passing the job's output on, and keeping its start and its end."""

from __future__ import annotations

import fcntl
import os
import select
import subprocess
import termios
import threading
import time
from contextlib import suppress
from pathlib import Path

from pytest_cudarepro._capture.folder import outputs_in
from pytest_cudarepro._inprocess import names

_FILE_BYTES = 4 << 20
"""The first file and the last two are kept."""
_CHUNK = 1 << 16


class Log:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._number = self._size = 0
        self._kept = {0}
        self._lock = threading.Lock()
        self._is_off = False

    def add(self, data: bytes) -> None:
        with self._lock:
            if self._size + len(data) > _FILE_BYTES:
                line, end, data = data.partition(b"\n")
                self._append(line + end)
                self._turn_over()
            self._append(data)

    def cut(self) -> int:
        """Begin a new file, and give its number. The two before it are kept."""
        with self._lock:
            self._kept = {0, self._number - 1, self._number}
            self._turn_over()
            return self._number

    def _turn_over(self) -> None:
        self._number, self._size = self._number + 1, 0
        with suppress(OSError):
            for number, path in outputs_in(self._folder):
                if number < self._number - 1 and number not in self._kept:
                    path.unlink()

    def _append(self, data: bytes) -> None:
        self._size += len(data)
        path = self._folder / names.OUTPUT.format(self._number)
        try:
            if not self._is_off:
                with open(path, "ab", opener=lambda at, flags: os.open(at, flags, 0o600)) as file:
                    file.write(data)
        except OSError as error:
            self._is_off = True
            text = f"the job's output is no longer kept, and the job goes on ({error.strerror})"
            names.warn_once(self._folder, text)


class Stream:
    """Stands between the job and one of our descriptors. A terminal stays a terminal."""

    def __init__(self, ours: int, log: Log) -> None:
        self._ours, self._log = ours, log
        self._reader, self.for_the_job = os.openpty() if os.isatty(ours) else os.pipe()
        if os.isatty(self.for_the_job):
            settings = termios.tcgetattr(self.for_the_job)
            settings[1] &= ~termios.OPOST  # the real terminal does that
            termios.tcsetattr(self.for_the_job, termios.TCSANOW, settings)
            self.resize()
        self._active_at = time.monotonic()
        self._is_writing = self._has_ended = False
        self._deadline: float | None = None
        self._thread = threading.Thread(target=self._copy, daemon=True)

    @property
    def active_at(self) -> float:
        """A job that waits for a slow reader of its output has not stalled."""
        return time.monotonic() if self._is_writing else self._active_at

    def start(self) -> None:
        os.close(self.for_the_job)
        self._thread.start()

    def resize(self) -> None:
        with suppress(OSError):
            size = fcntl.ioctl(self._ours, termios.TIOCGWINSZ, bytes(8))
            fcntl.ioctl(self._reader, termios.TIOCSWINSZ, size)

    def finish(self) -> None:
        """Processes that outlive the job's command keep their output, through `cat`."""
        self._deadline = time.monotonic() + 0.3
        self._thread.join()
        if not self._has_ended:
            with suppress(OSError):
                subprocess.Popen(
                    ["cat"], stdin=self._reader, stdout=self._ours, stderr=subprocess.DEVNULL
                )
            os.close(self._reader)

    def _copy(self) -> None:
        readable = select.poll()
        readable.register(self._reader, select.POLLIN)
        # Our own reader may be slow, so the last of what the job has left is read in any case.
        last_reads = 32
        with suppress(OSError):  # a terminal ends with an error, and so does `| head`
            while True:
                has_data = readable.poll(100)
                if self._deadline and time.monotonic() > self._deadline:
                    last_reads -= 1
                    if not (has_data and last_reads):
                        return
                if has_data:
                    if not (data := os.read(self._reader, _CHUNK)):
                        break
                    self._log.add(data)
                    self._pass_on(data)
        self._has_ended, self._is_writing = True, False
        os.close(self._reader)

    def _pass_on(self, data: bytes) -> None:
        self._is_writing = True
        while data:
            select.select([], [self._ours], [])  # another program may have made it non-blocking
            with suppress(BlockingIOError):
                data = data[os.write(self._ours, data) :]
        self._active_at, self._is_writing = time.monotonic(), False
