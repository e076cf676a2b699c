"""Passing signals on to the job, each once.

The job stays in our process group, so that it can read the terminal. A signal for the whole group,
such as Ctrl-C, therefore reaches it by itself. Only one for this process alone is passed on.
"""

from __future__ import annotations

import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_PASSED_ON = (*ENDING, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGWINCH)


class Received(NamedTuple):
    number: signal.Signals
    is_for_us_alone: bool
    """Otherwise it was sent to the whole group, and the job has got it already."""


class Signals:
    """The signals for this process, which stay blocked so that `wait` can take them in turn.

    Until `close`, an idle child serves as a witness. It has the same signals blocked, so one that
    was sent to the group stays pending in it. It is replaced after each such signal.
    """

    def __init__(self) -> None:
        self._blocked = {signal.SIGCHLD}
        for number in _PASSED_ON:
            # What `nohup` has us ignore, the job inherits.
            if signal.getsignal(number) != signal.SIG_IGN:
                self._blocked.add(number)
        self._old_mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._blocked)
        self._witness = _start_witness()

    def restore(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._old_mask)

    def wait(self, seconds: float) -> Received | None:
        """The next signal. It is None if none comes in time, or if a child ends first."""
        # `sigtimedwait` returns garbage after Ctrl-Z on some Pythons.
        deadline = time.monotonic() + seconds
        while not (pending := signal.sigpending() & self._blocked):
            if time.monotonic() >= deadline:
                return None
            time.sleep(0.02)
        number = signal.Signals(signal.sigwait(pending))
        if number is signal.SIGCHLD:
            return None
        if not self._witness_has(number):
            return Received(number, is_for_us_alone=True)
        old_witness = self._witness
        self._witness = _start_witness()
        _end(old_witness)
        return Received(number, is_for_us_alone=False)

    def close(self) -> None:
        _end(self._witness)

    def _witness_has(self, number: int) -> bool:
        try:
            status = Path(f"/proc/{self._witness.pid}/status").read_text()
        except OSError:
            return False
        masks = re.findall(r"(?:Sig|Shd)Pnd:\s*([0-9a-f]+)", status)
        bit = 1 << (number - 1)
        return any(int(mask, 16) & bit for mask in masks)


def _start_witness() -> subprocess.Popen[bytes]:
    command = [sys.executable, "-IS", "-c", "import os; os.read(0, 1)"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)


def _end(witness: subprocess.Popen[bytes]) -> None:
    """It ends when its input is closed."""
    witness.communicate()
