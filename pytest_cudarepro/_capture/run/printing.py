"""Whether a rank, or a process below it, has printed.

A watched Python says so itself. For native code and for other programs, Linux counts the bytes that
each has written, but does not say where to. So those bytes count as printed if the place to which
its output goes has grown as well.
"""

from __future__ import annotations

import re
import stat
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from pytest_cudarepro._inprocess import names
from pytest_cudarepro._util import processes
from pytest_cudarepro._util.unpatched import os

_WRITTEN = re.compile(rb"^wchar: (\d+)", re.MULTILINE)
_PIPED = -1
"""In place of a size, for a pipe, a terminal or a socket."""


class Printing:
    """Each `has_printed` compares the processes with how the last one has found them."""

    def __init__(self) -> None:
        self._touched: dict[str, int] = {}
        self._written: dict[int, int] = {}
        self._sizes: dict[int, tuple[int, ...]] = {}
        self._had_output = False

    def has_printed(
        self, ranks: Collection[str], alive: Collection[str], modified: dict[str, int], output: bool
    ) -> bool:
        """`output` says whether anything has come from the job since the last time."""
        pids = processes.descendants_of(list(filter(None, map(names.local_pid, ranks))))
        of_ranks = {name for name in alive if name in ranks or names.local_pid(name) in pids}
        touched = {name: modified.get(name + names.PRINTED, 0) for name in of_ranks}
        has_printed = any(at != self._touched.get(name, 0) for name, at in touched.items())

        watched = set(map(names.local_pid, of_ranks))
        written = {pid: _bytes_written(pid, is_watched=pid in watched) for pid in pids}
        sizes = {pid: _sizes_of_output(pid) for pid in pids}
        for pid in pids:
            if written[pid] != self._written.get(pid, 0):
                has_grown = sizes[pid] != self._sizes.get(pid, sizes[pid])
                may_be_its_output = _PIPED in sizes[pid] and (output or self._had_output)
                has_printed |= has_grown or may_be_its_output
        self._touched, self._written, self._sizes = touched, written, sizes
        self._had_output = output
        return has_printed


def _bytes_written(pid: int, *, is_watched: bool) -> int:
    """Other threads of a rank write all the time, as those of torch's store do."""
    path = Path(f"/proc/{pid}/io")
    if is_watched:
        path = Path(f"/proc/{pid}/task/{pid}/io")
    with suppress(OSError):
        if count := _WRITTEN.search(path.read_bytes()):
            return int(count[1])
    return 0


def _sizes_of_output(pid: int) -> tuple[int, ...]:
    sizes = []
    for descriptor in (1, 2):
        with suppress(OSError):
            status = os.stat(f"/proc/{pid}/fd/{descriptor}")
            if stat.S_ISREG(status.st_mode):
                sizes.append(status.st_size)
            elif not os.path.samestat(status, os.stat(os.devnull)):
                sizes.append(_PIPED)
    return tuple(sizes)
