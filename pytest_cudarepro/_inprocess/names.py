"""What the watcher, the `capture` command and the reader of a capture must agree on."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from pytest_cudarepro._util import processes
from pytest_cudarepro._util.unpatched import os, signal

FORMAT = 2
FOLDER_VARIABLE = "CUDAREPRO_CAPTURE"
OPS_VARIABLE = "CUDAREPRO_CAPTURE_OPS"
PARENT_VARIABLE = "CUDAREPRO_CAPTURE_PID"
DUMP_SIGNAL = getattr(signal, "SIGRTMIN", 0) + 7
"""It makes a watched process write its stacks. Jobs keep SIGUSR1 and SIGUSR2 for themselves."""

# One `capture` command writes one folder, `host-N`, with these files.
HOST_PREFIX = "host-"
JOB, STATE, OUTPUT = "job.json", "state.json", "output-{}.log"
MAY_WARN, HAS_WARNED = "may-warn", "has-warned"
OF_A_TEST = "processes"
"""The folder, beside its ranks' logs, of the processes below a test."""
SANITIZERS = "sanitizers"
"""The folder that `sanitizers/asked.py` describes. It is there only if some are asked for."""
OWNER = "owner"
"""It names the process that looks after the folder, and is removed when that one is done."""

# Each process has files with these endings. Recording that is turned off renames its calls.
NOTES, CALLS, OPS, STACKS, STOPPED = ".notes", ".calls", ".ops", ".stacks", ".stopped"
EXIT = ".exit"
"""It holds one byte, the exit code. It is empty or absent if that is not known."""
PRINTED = ".printed"
"""It is empty, and is touched when the process prints."""
RING_BYTES = {NOTES: 256 << 10, CALLS: 256 << 10, STOPPED: 256 << 10, OPS: 2 << 20}


_BOOT = Path(__file__).with_name("boot")
_PARENT, _START_TIME = 1, 19
"""Their places among the fields of `processes.status_fields`."""
_MOST_ANCESTORS = 12


def variables_to_watch(folder: Path, environ: Mapping[str, str]) -> dict[str, str]:
    """What to add to `environ`, so that the processes which get it are recorded in `folder`."""
    paths = environ.get("PYTHONPATH", "")
    if not paths:
        paths = str(_BOOT)
    elif str(_BOOT) not in paths.split(os.pathsep):
        paths = f"{_BOOT}{os.pathsep}{paths}"
    return {"PYTHONPATH": paths, FOLDER_VARIABLE: str(folder)}


def open_folder(folder: Path) -> None:
    """Let processes record in this folder, until this one dies or calls `close_folder`."""
    # In one step, since ext4 flushes a file that was there already and has been truncated.
    descriptor = os.open(folder / OWNER, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
    try:
        os.write(descriptor, (name_of_process(os.getpid()) or "").encode())
    finally:
        os.close(descriptor)


def close_folder(folder: Path) -> None:
    with suppress(OSError):
        (folder / OWNER).unlink()


def is_open(folder: Path) -> bool:
    """Whether anyone still looks after the folder. A Ray cluster keeps its variables for longer."""
    owner = processes.read_small_file(folder / OWNER).decode(errors="replace")
    return bool(owner) and not has_died(owner)


def name_of_process(pid: int, *, dead_or_alive: bool = False) -> str | None:
    """A name that is unique across hosts and time. It is None once the process has died.

    With `dead_or_alive`, it has its name until its parent has reaped it.
    """
    fields = processes.status_fields(pid)
    if not fields or (fields[0] in (b"Z", b"X") and not dead_or_alive):
        return None
    return _name(pid, fields)


def ancestors() -> list[str]:
    """The names of this process's parent, of that one's, and so on."""
    found: list[str] = []
    pid = os.getppid()
    while len(found) < _MOST_ANCESTORS and (fields := processes.status_fields(pid)):
        found.append(_name(pid, fields))
        pid = int(fields[_PARENT])
    return found


def pid_in(name: str) -> str:
    return name.partition("-")[0]


def _name(pid: int, fields: list[bytes]) -> str:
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


def remove_files(path: Path) -> None:
    """Remove the files of a process. `path` is any one of them."""
    for ending in (NOTES, CALLS, STOPPED, OPS, STACKS, EXIT, PRINTED):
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
    warn(text)


def warn(text: str) -> None:
    with suppress(OSError):
        os.write(2, f"cudarepro: warning: {text}\n".encode(errors="replace"))


@cache
def _machine() -> str:
    identity = os.uname().nodename
    with suppress(OSError):
        identity += os.readlink("/proc/self/ns/pid")
        identity += processes.read_small_file("/proc/sys/kernel/random/boot_id").decode()
    return f"{zlib.crc32(identity.encode()):08x}"
