"""Linux process control: adopting orphans, and ending only our own descendants."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pytest_cudarepro._util.unpatched import ctypes, fcntl, os, signal, time

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_SMALL_FILE_BYTES = 1 << 14
_HIGH_DESCRIPTOR = 500
_EXIT_STATUS = 49
"""Its place among the fields of `status_fields`."""


@contextmanager
def ignoring_os_errors() -> Iterator[None]:
    """Those of the system. The `TimeoutError` of a job's signal handler is an `OSError` too."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise


def read_small_file(path: str | Path) -> bytes:
    """Nothing if it cannot be read. A test may have patched `pathlib` and `open`."""
    with ignoring_os_errors():
        file = os.open(path, os.O_RDONLY)
        try:
            return os.read(file, _SMALL_FILE_BYTES)
        finally:
            os.close(file)
    return b""


def moved_up(descriptor: int) -> int:
    """The descriptor under a number that a program's own files are unlikely to get."""
    with ignoring_os_errors():
        moved: int = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, _HIGH_DESCRIPTOR)
        os.close(descriptor)
        return moved
    return descriptor


def adopt_orphans() -> None:
    """Become the parent of every descendant that loses its own, even after `setsid`."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def signal_when_orphaned(number: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, number)


def inherited_settings() -> list[str]:
    """The umask, ignored signals, cores and limits that a new child would get, for comparing."""
    status = Path("/proc/self/status").read_text(errors="replace").splitlines()
    settings = [line for line in status if line.startswith(("Umask:", "SigIgn:", "Cpus_allowed:"))]
    with suppress(OSError):  # gVisor may lack this file
        settings.append(Path("/proc/self/limits").read_text())
    return settings


def thread_ids() -> set[int]:
    return set(map(int, os.listdir("/proc/self/task")))


def name_of_thread(thread: int) -> bytes:
    """Nothing if it has ended."""
    return read_small_file(f"/proc/self/task/{thread}/comm").removesuffix(b"\n")


def children() -> set[int]:
    try:
        return _listed_children()
    except OSError:  # The kernel does not keep those lists, or a thread has just ended.
        return {pid for pid in all_pids() if _parent_of(pid) == os.getpid()}


def _listed_children() -> set[int]:
    pids: set[int] = set()
    for thread in thread_ids():
        listed = Path(f"/proc/self/task/{thread}/children").read_bytes()
        pids.update(map(int, listed.split()))
    return {pid for pid in pids if _is_process(pid)}


def is_descendant(pid: int) -> bool:
    ancestor = _parent_of(pid)
    while ancestor != 0:
        if ancestor == os.getpid():
            return True
        ancestor = _parent_of(ancestor)
    return False


def is_gone(pid: int) -> bool:
    """Whether a process has died. It gives up its memory before its peers see its sockets close."""
    try:
        file = os.open(f"/proc/{pid}/statm", os.O_RDONLY)
        try:
            return os.read(file, 2) == b"0 "
        finally:
            os.close(file)
    except (FileNotFoundError, ProcessLookupError):
        return True
    except OSError:
        return False


def unreaped_status(pid: int) -> int | None:
    """The exit code, or minus the signal, of a dead process that its parent has yet to reap."""
    fields = status_fields(pid)
    if len(fields) <= _EXIT_STATUS or fields[0] != b"Z":
        return None
    return os.waitstatus_to_exitcode(int(fields[_EXIT_STATUS]))


def catches(pid: int, number: int) -> bool:
    """Whether a process has a handler for a signal. One that has called `exec` has lost its own."""
    with suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_bytes().splitlines():
            if line.startswith(b"SigCgt:"):
                return bool(int(line.split()[1], 16) >> (number - 1) & 1)
        return True  # gVisor does not say
    return False


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def in_group(group: int) -> list[int]:
    return [pid for pid in all_pids() if status_fields(pid)[2:3] == [b"%d" % group]]


def descendants_of(ancestors: Collection[int]) -> set[int]:
    """These processes, and all below them."""
    children_of: dict[int, list[int]] = {}
    for pid in all_pids():
        children_of.setdefault(_parent_of(pid), []).append(pid)
    found, unvisited = set(), list(ancestors)
    while unvisited:
        pid = unvisited.pop()
        found.add(pid)
        unvisited += children_of.pop(pid, [])
    return found


def end_children(spare: Collection[int] = (), grace: float = 0.5) -> None:
    """End all children but `spare`, and then the orphans that they leave to us.

    Only unreaped children are signalled, so a pid cannot have passed to a stranger. SIGTERM
    comes first: helpers such as multiprocessing's resource tracker ignore it, and use the
    moment to remove shared memory.
    """
    deadline = time.monotonic() + grace
    asked: set[int] = set()
    while doomed := children().difference(spare):
        for pid in doomed:
            # A setuid child cannot be signalled; we can only wait for it.
            with suppress(PermissionError, ProcessLookupError):
                if time.monotonic() >= deadline:
                    os.kill(pid, signal.SIGKILL)
                elif pid not in asked:
                    os.kill(pid, signal.SIGTERM)
            asked.add(pid)
        reaped = [pid for pid in doomed if _reap(pid)]
        if not reaped:
            time.sleep(0.002)


def _reap(pid: int) -> bool:
    with suppress(ChildProcessError):
        reaped_pid, _ = os.waitpid(pid, os.WNOHANG)
        return bool(reaped_pid != 0)
    return False


def _is_process(pid: int) -> bool:
    """Whether it is no mere thread. gVisor lists each thread of a child as a child."""
    with suppress(OSError):
        return f"\nTgid:\t{pid}\n".encode() in Path(f"/proc/{pid}/status").read_bytes()
    return False


def status_fields(pid: int) -> list[bytes]:
    """The fields of `/proc/PID/stat` from the state on, or none if there is no such process."""
    # The program's name comes before them, in brackets, and may hold anything.
    return read_small_file(f"/proc/{pid}/stat").rpartition(b")")[2].split()


def _parent_of(pid: int) -> int:
    """The parent's pid, or 0 if the process has none or is gone."""
    fields = status_fields(pid)
    if len(fields) < 2:
        return 0
    return int(fields[1])


def _prctl(option: int, value: int) -> None:
    arguments = map(ctypes.c_ulong, (value, 0, 0, 0))
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.prctl(option, *arguments) != 0:
        raise OSError(ctypes.get_errno(), "prctl failed")
