"""Leases on GPUs, shared by one user's runs through a folder of locked files.

Each parent has one file, which holds its current request. The request counts for as long as any
process has a shared lock on the file. The parent has one, and so has each of its guardians, so
the lease of a killed parent lasts just until its ranks are gone. These are POSIX locks: they
die with their holder, and forks do not inherit them.
"""

from __future__ import annotations

import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from pytest_cudarepro._hardware.inventory import Gpu
from pytest_cudarepro._hardware.placement import Placement
from pytest_cudarepro._hardware.queueing import LeaseRequest, blocked
from pytest_cudarepro._util.errors import BadInput
from pytest_cudarepro._util.unpatched import fcntl, os, time

_RETRY_SECONDS = 0.01


def lock_folder(environ: Mapping[str, str]) -> Path:
    # Not TMPDIR: runs that differ in it must still see each other.
    folder = Path(environ.get("CUDAREPRO_LOCK_DIR") or f"/tmp/cudarepro-{os.getuid()}").absolute()
    remedy = "set CUDAREPRO_LOCK_DIR to a folder of your own"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        owners = {folder.lstat().st_uid, folder.stat().st_uid}
    except OSError as error:
        raise BadInput(f"cannot use the lock folder {folder}: {error.strerror}; {remedy}") from None
    if owners != {os.getuid()}:
        raise BadInput(f"the lock folder {folder} is owned by another user; {remedy}")
    if folder.stat().st_mode & stat.S_IWOTH:
        raise BadInput(f"other users can write to the lock folder {folder}; {remedy}")
    return folder


class Leases:
    """One parent's leases on GPUs. Only parents of the same `scope` contend.

    Its file exists from when it is made until `close`. The file is blank between tests, holds a
    waiting request while `acquire` waits, and a granted one from then until `release`. Files are
    read, and requests are granted, only under the folder's mutex, so no GPU is given out twice.
    """

    def __init__(self, folder: Path, scope: str) -> None:
        self.token = os.urandom(8).hex()
        self.path = folder / f"{scope}.{self.token}.lease"
        self._scope = scope + "."
        self._folder = str(folder)
        # A nested pytest in this very process would drop our POSIX lock by closing the mutex,
        # but never while we hold it: it runs between our turns.
        self._mutex = os.open(folder / "mutex", os.O_RDWR | os.O_CREAT, 0o600)
        with self._turn():
            self._file = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
            fcntl.lockf(self._file, fcntl.LOCK_SH)

    def acquire(self, placement: Placement, waiting: Callable[[float], None]) -> tuple[Gpu, ...]:
        """Wait for GPUs, calling `waiting` with the seconds waited so far."""
        request = None
        while True:
            with self._turn():
                if request is None:
                    request = LeaseRequest(
                        arrival=time.monotonic_ns(),
                        uuids=frozenset(gpu.uuid for gpu in placement.pool),
                        exclusive=placement.exclusive,
                    )
                taken = blocked(request, self._others())
                gpus = placement.pick([gpu for gpu in placement.pool if gpu.uuid not in taken])
                if gpus is not None:
                    uuids = frozenset(gpu.uuid for gpu in gpus)
                    self._write(replace(request, uuids=uuids, granted=True))
                    return gpus
                self._write(request)
            waiting((time.monotonic_ns() - request.arrival) / 1e9)
            time.sleep(_RETRY_SECONDS)

    def release(self) -> None:
        os.pwrite(self._file, b"\n", 0)

    def anyone_waiting(self) -> bool:
        with self._turn():
            return any(not request.granted for request in self._others())

    def close(self) -> None:
        os.close(self._file)
        # Clears our own file away too, unless a guardian is still waiting for a rank to die.
        with self._turn(), suppress(OSError):
            self._read_if_held(str(self.path))
        os.close(self._mutex)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        fcntl.lockf(self._mutex, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.lockf(self._mutex, fcntl.LOCK_UN)

    def _write(self, request: LeaseRequest) -> None:
        uuids = " ".join(request.uuids)
        line = f"{request.arrival} {request.exclusive:d} {request.granted:d} {uuids}\n"
        # Only the first line counts, so one write replaces the request.
        os.pwrite(self._file, line.encode(), 0)

    def _others(self) -> Iterator[LeaseRequest]:
        for name in os.listdir(self._folder):
            if not name.startswith(self._scope) or self.token in name:
                continue
            fields = self._read_if_held(f"{self._folder}/{name}").split()
            if not fields:
                continue
            arrival, exclusive, granted, *uuids = fields
            yield LeaseRequest(
                arrival=int(arrival),
                uuids=frozenset(uuids),
                exclusive=exclusive == "1",
                granted=granted == "1",
            )

    @staticmethod
    def _read_if_held(path: str) -> str:
        """A file's request, as text. A file that nobody holds is removed."""
        file = os.open(path, os.O_RDWR)
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return os.pread(file, 16384, 0).partition(b"\n")[0].decode()
        else:
            os.unlink(path)
            return ""
        finally:
            os.close(file)
