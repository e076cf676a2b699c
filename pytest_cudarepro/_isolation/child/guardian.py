"""The small process above each template, which ends the whole tree when pytest goes.

It has its own session, so a signal to pytest's process group does not reach it, and it imports
nothing heavy, so it is on watch while the template is still importing torch.
"""

from __future__ import annotations

import fcntl
import os
import signal
from contextlib import suppress
from pathlib import Path

from pytest_cudarepro._util import processes

_WATCHED = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCHLD}


def guard_template(
    parent: str, channel: str, lease_file: str, seed: str, folder: str, *modules: str
) -> None:
    template = _fork_guarded(int(parent))
    if template == 0:
        from pytest_cudarepro._isolation.child.template import run_template

        run_template(int(channel), seed, Path(folder), modules)
    os.close(int(channel))
    with suppress(OSError):  # keeps the parent's lease in force until the last rank is gone
        fcntl.lockf(os.open(lease_file, os.O_RDONLY), fcntl.LOCK_SH)
    status = _watch(template)
    print(f"[the template ended: {signal.strsignal(-status) if status < 0 else f'exit {status}'}]")
    raise SystemExit(_as_exit_code(status))


def guard_command(parent: str, *argv: str) -> None:
    child = _fork_guarded(int(parent))
    if child == 0:
        os.execv(argv[0], argv)
    raise SystemExit(_as_exit_code(_watch(child)))


def _as_exit_code(status: int) -> int:
    return 128 - status if status < 0 else status


def _fork_guarded(parent: int) -> int:
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _WATCHED)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    processes.adopt_orphans()
    processes.signal_when_orphaned(signal.SIGTERM)
    if os.getppid() != parent:
        raise SystemExit(1)
    child = os.fork()
    if child == 0:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return child


def _watch(child: int) -> int:
    """Wait until the child ends or we are told to stop, then end every descendant."""
    try:
        while signal.sigwait(_WATCHED) == signal.SIGCHLD:
            pid, status = os.waitpid(child, os.WNOHANG)
            if pid:
                return os.waitstatus_to_exitcode(status)
        return -signal.SIGTERM
    finally:
        processes.end_children()
