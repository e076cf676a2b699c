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
    """Fork a template, and watch over it. The arguments come from the command line.

    `parent` is pytest's pid, and `channel` is the descriptor of the template's channel.
    """
    template = _fork_guarded(int(parent))
    if template == 0:
        from pytest_cudarepro._isolation.child.template import run_template

        run_template(int(channel), seed, Path(folder), modules)
    os.close(int(channel))
    with suppress(OSError):  # keeps the parent's lease in force until the last rank is gone
        fcntl.lockf(os.open(lease_file, os.O_RDONLY), fcntl.LOCK_SH)
    status = _watch(template)
    if status < 0:
        print(f"[the template ended: {signal.strsignal(-status)}]")
    else:
        print(f"[the template ended: exit {status}]")
    raise SystemExit(_as_exit_code(status))


def guard_command(parent: str, *argv: str) -> None:
    """Run any command, watch over it, and exit as it did."""
    child = _fork_guarded(int(parent))
    if child == 0:
        os.execv(argv[0], argv)
    raise SystemExit(_as_exit_code(_watch(child)))


def _as_exit_code(status: int) -> int:
    """The code that a shell would give. A negative status is minus the number of a signal."""
    if status < 0:
        return 128 - status
    return status


def _fork_guarded(parent: int) -> int:
    """Fork, after making sure that this process hears of its parent's end. Returns as `fork`."""
    # A blocked signal stays pending, so `_watch` misses none that comes before it waits.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _WATCHED)
    # If pytest was started with this signal ignored, children would leave no status.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    processes.adopt_orphans()
    processes.signal_when_orphaned(signal.SIGTERM)
    if os.getppid() != parent:  # it ended before we asked for that signal
        raise SystemExit(1)
    child = os.fork()
    if child == 0:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return child


def _watch(child: int) -> int:
    """Wait until the child ends or we are told to stop, then end every descendant.

    Returns the child's exit code, or minus the signal that has ended it.
    """
    try:
        while signal.sigwait(_WATCHED) == signal.SIGCHLD:
            pid, status = os.waitpid(child, os.WNOHANG)
            if pid:
                return os.waitstatus_to_exitcode(status)
        return -signal.SIGTERM
    finally:
        processes.end_children()
