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

ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_PASSED_ON = (*ENDING, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGWINCH)


class Signals:
    def __init__(self) -> None:
        # What `nohup` has us ignore, the job inherits.
        self._wanted = {each for each in _PASSED_ON if signal.getsignal(each) != signal.SIG_IGN}
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*self._wanted, signal.SIGCHLD})
        self._witness = _start_witness()

    def restore(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

    def wait(self, seconds: float) -> tuple[signal.Signals, bool] | None:
        """The next signal, and whether the job still has to be sent it."""
        # `sigtimedwait` returns garbage after Ctrl-Z on some Pythons.
        deadline = time.monotonic() + seconds
        while not (pending := signal.sigpending() & {*self._wanted, signal.SIGCHLD}):
            if time.monotonic() >= deadline:
                return None
            time.sleep(0.02)
        if (number := signal.sigwait(pending)) == signal.SIGCHLD:
            return None
        is_for_the_group = self._witness_has(number)
        if is_for_the_group:
            witness, self._witness = self._witness, _start_witness()
            _end(witness)
        return signal.Signals(number), not is_for_the_group

    def close(self) -> None:
        _end(self._witness)

    def _witness_has(self, number: int) -> bool:
        try:
            status = Path(f"/proc/{self._witness.pid}/status").read_text()
        except OSError:
            return False
        masks = re.findall(r"(?:Sig|Shd)Pnd:\s*([0-9a-f]+)", status)
        return any(int(mask, 16) >> (number - 1) & 1 for mask in masks)


def _start_witness() -> subprocess.Popen[bytes]:
    """It inherits our blocked signals, so one that was sent to the group stays pending in it."""
    command = [sys.executable, "-IS", "-c", "import os; os.read(0, 1)"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)


def _end(witness: subprocess.Popen[bytes]) -> None:
    witness.communicate()
