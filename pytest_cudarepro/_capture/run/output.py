"""Passing the job's output on, and keeping its start and its end."""

from __future__ import annotations

import fcntl
import math
import os
import select
import subprocess
import sys
import termios
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from pytest_cudarepro._capture.recording import outputs_in
from pytest_cudarepro._inprocess import names

_FILE_BYTES = 4 << 20
_CHUNK = 1 << 16
_POLL_MILLISECONDS = 100
_LAST_SECONDS = 0.3
_LAST_READS = 32
_BLOCKED_SECONDS = 0.1
_OUTPUT_MODES = 1
"""Their place in the settings of a terminal."""


class Log:
    """The job's output in the host's folder, in numbered files of bounded size.

    The first file and the last two are kept, and so are the two before a `cut`. After an error of
    the disk, nothing more is written. The threads of both streams share it.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._number = 0
        self._size = 0
        self._kept = {0}
        self._lock = threading.Lock()
        self._is_off = False

    def add(self, data: bytes) -> None:
        with self._lock:
            if self._size + len(data) > _FILE_BYTES:
                rest_of_line, newline, data = data.partition(b"\n")
                self._append(rest_of_line + newline)
                self._begin_next_file()
            self._append(data)

    def cut(self) -> int:
        """Begin a new file, and give its number."""
        with self._lock:
            self._kept = {0, self._number - 1, self._number}
            self._begin_next_file()
            return self._number

    def _begin_next_file(self) -> None:
        self._number += 1
        self._size = 0
        with suppress(OSError):
            for number, path in outputs_in(self._folder):
                if number < self._number - 1 and number not in self._kept:
                    path.unlink()

    def _append(self, data: bytes) -> None:
        self._size += len(data)
        if self._is_off:
            return
        path = self._folder / names.OUTPUT.format(self._number)
        try:
            with open(path, "ab", opener=partial(os.open, mode=0o600)) as file:
                file.write(data)
        except OSError as error:
            self._is_off = True
            text = f"the job's output is no longer kept, and the job goes on ({error.strerror})"
            names.warn_once(self._folder, text)


class Stream:
    """A pipe between the job and one of our descriptors, or a terminal if that is a terminal.

    The job is started with `for_the_job`. From `start` until `finish`, a thread then copies what it
    writes to the log and to our descriptor. If our reader goes away, as `head` does, the job's end
    is broken too. Any other error only loses output, and sets `has_lost_output`.
    """

    def __init__(self, ours: int, log: Log) -> None:
        self.has_lost_output = False
        self._ours = ours
        self._log = log
        if os.isatty(ours):
            self._reader, self.for_the_job = os.openpty()
            settings = termios.tcgetattr(self.for_the_job)
            settings[_OUTPUT_MODES] &= ~termios.OPOST  # the real terminal does that
            termios.tcsetattr(self.for_the_job, termios.TCSANOW, settings)
            self.resize()
        else:
            self._reader, self.for_the_job = os.pipe()
        self._active_at = time.monotonic()
        self._is_writing = False
        self._has_ended = False
        self._deadline = math.inf
        self._thread = threading.Thread(target=self._copy, daemon=True)

    @property
    def active_at(self) -> float:
        """When the job last printed."""
        return self._active_at

    @property
    def is_blocked(self) -> bool:
        """Whether it waits for a slow reader of ours. A job that waits too has not stalled."""
        return self._is_writing and time.monotonic() - self._active_at > _BLOCKED_SECONDS

    def start(self) -> None:
        os.close(self.for_the_job)
        self._thread.start()

    def resize(self) -> None:
        with suppress(OSError):
            size = fcntl.ioctl(self._ours, termios.TIOCGWINSZ, bytes(8))
            fcntl.ioctl(self._reader, termios.TIOCSWINSZ, size)

    def finish(self) -> None:
        """Stop copying. `cat` takes over for any processes that outlive the job's command."""
        self._deadline = time.monotonic() + _LAST_SECONDS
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
        reads_left = _LAST_READS
        with suppress(OSError):  # a terminal ends with an error, and so does `| head`
            while True:
                has_data = readable.poll(_POLL_MILLISECONDS)
                if time.monotonic() > self._deadline:
                    reads_left -= 1
                    if not has_data or reads_left == 0:
                        return
                if not has_data:
                    continue
                data = os.read(self._reader, _CHUNK)
                if not data:
                    break
                self._log.add(data)
                self._pass_on(data)
        self._has_ended = True
        self._is_writing = False
        os.close(self._reader)

    def _pass_on(self, data: bytes) -> None:
        self._active_at = time.monotonic()
        self._is_writing = True
        try:
            _write_all(self._ours, data)
        except ConnectionError:
            raise
        except OSError as error:
            if not self.has_lost_output:
                self.has_lost_output = True
                text = f"cudarepro: warning: could not pass the job's output on ({error.strerror})"
                with suppress(OSError):
                    _write_all(2, f"{text}\n".encode())
        self._active_at = time.monotonic()
        self._is_writing = False


def fill_closed_descriptors() -> None:
    """Keep our own files from getting the number of a standard stream that the user has closed.

    What takes its place is not inherited, so the job still finds it closed.
    """
    for descriptor in (0, 1, 2):
        try:
            os.fstat(descriptor)
        except OSError:
            os.open(os.devnull, os.O_RDWR)  # which gets the lowest free number
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(descriptor, "w", closefd=False))


def open_streams(log: Log) -> dict[int, Stream]:
    """The streams for descriptors 1 and 2, apart from those that the user has closed."""
    streams = {}
    if os.get_inheritable(1):
        streams[1] = Stream(1, log)
    if os.get_inheritable(2):
        if 1 in streams and os.path.sameopenfile(1, 2):
            streams[2] = streams[1]  # which keeps the order of the lines
        else:
            streams[2] = Stream(2, log)
    return streams


def _write_all(descriptor: int, data: bytes) -> None:
    while data:
        select.select([], [descriptor], [])  # another program may have made it non-blocking
        with suppress(BlockingIOError):
            written = os.write(descriptor, data)
            data = data[written:]
