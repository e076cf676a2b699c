"""What the watcher, the `capture` command and the reader of a capture must agree on."""

from __future__ import annotations

import os
import signal
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path

from pytest_cudarepro._util import processes

FORMAT = 1
FOLDER_VARIABLE = "CUDAREPRO_CAPTURE"
OPS_VARIABLE = "CUDAREPRO_CAPTURE_OPS"
PARENT_VARIABLE = "CUDAREPRO_CAPTURE_PID"
DUMP_SIGNAL = getattr(signal, "SIGRTMIN", 0) + 7
"""It makes a watched process write its stacks. Jobs keep SIGUSR1 and SIGUSR2 for themselves."""

# One `capture` command writes one folder, `host-N`, with these files.
HOST_PREFIX = "host-"
JOB, STATE, OUTPUT = "job.json", "state.json", "output-{}.log"
MAY_WARN, HAS_WARNED = "may-warn", "has-warned"

# Each process has files with these endings. Recording that is turned off renames its calls.
NOTES, CALLS, OPS, STACKS, STOPPED = ".notes", ".calls", ".ops", ".stacks", ".stopped"
EXIT = ".exit"
"""It holds one byte, the exit code. It is empty or absent if that is not known."""
RING_BYTES = {NOTES: 256 << 10, CALLS: 256 << 10, STOPPED: 256 << 10, OPS: 2 << 20}


_START_TIME = 19
"""Its place among the fields of `processes.status_fields`."""


def name_of_process(pid: int) -> str | None:
    """A name that is unique across hosts and time. It is None once the process has died."""
    fields = processes.status_fields(pid)
    if not fields or fields[0] in (b"Z", b"X"):
        return None
    return f"{pid}-{int(fields[_START_TIME])}-{_machine()}"


def local_pid(name: str) -> int | None:
    """The pid in a name, or None if the process is of another machine, container or boot."""
    pid, _, rest = name.partition("-")
    if pid.isdecimal() and rest.endswith(f"-{_machine()}"):
        return int(pid)
    return None


def has_died(name: str) -> bool:
    pid = local_pid(name)
    return pid is not None and name_of_process(pid) != name


def remove_helper(path: Path) -> None:
    """Remove the files of a process that has never been a rank. `path` is any one of them."""
    for ending in (NOTES, OPS, STACKS, EXIT):
        path.with_suffix(ending).unlink(missing_ok=True)


def warn_that_recording_is_off(folder: Path, reason: str) -> None:
    warn_once(folder, f"recording is off, and the job goes on ({reason})")


def warn_once(folder: Path, text: str) -> None:
    """Warn once among all processes of the host. Renaming works on a full disk too."""
    try:
        os.rename(folder / MAY_WARN, folder / HAS_WARNED)
    except OSError:
        if os.path.exists(folder / HAS_WARNED):
            return
    with suppress(OSError):
        os.write(2, f"cudarepro: warning: {text}\n".encode(errors="replace"))


@cache
def _machine() -> str:
    identity = os.uname().nodename
    with suppress(OSError):
        identity += os.readlink("/proc/self/ns/pid")
        identity += Path("/proc/sys/kernel/random/boot_id").read_text()
    return f"{zlib.crc32(identity.encode()):08x}"
