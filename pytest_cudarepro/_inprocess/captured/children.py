"""Noting the processes that this one starts, signals and reaps.

Only a parent learns the status of a process that is killed, or that is not Python.
"""

from __future__ import annotations

import re
import stat
import sys
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from pytest_cudarepro._compat import children_api
from pytest_cudarepro._inprocess import names
from pytest_cudarepro._inprocess.captured import labels
from pytest_cudarepro._inprocess.imports import after_import
from pytest_cudarepro._inprocess.ring import Record
from pytest_cudarepro._util import processes
from pytest_cudarepro._util.unpatched import ctypes, os, signal, time

_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGKILL)
_RUNS_PYTHON = re.compile(r"python[\d.]*|torchrun|accelerate|deepspeed|ray")
_MOST_LIVE, _MOST_FAILED, _MOST_SIGNALS = 128, 8, 64
_LAST_BYTES = 2000
_PIPE_BYTES = 1 << 16
_SPLICE_F_NONBLOCK = 2
_DYING_SECONDS = 2.0


class _Child(NamedTuple):
    note: Record
    outputs: dict[int, int]
    """The inode behind each of our descriptors for its output. The job may close them."""


class Children:
    """The hooks that make a `child` note when a process starts, and again when it has ended.

    The notes of the live children and of the last few that have failed stay pinned in the journal.
    The hooks last as long as the process, and a fork calls `begin_again`.
    """

    def __init__(
        self,
        guarded: Callable[..., Callable[..., Any]],
        note: Callable[[Record, str], None],
        unpin: Callable[[str], None],
        variables: Callable[[Mapping[str, str]], dict[str, str]],
    ) -> None:
        """`variables` gives what to add to an environment, for a process to be watched."""
        self._note, self._unpin, self._variables = note, unpin, variables
        self.begin_again()
        reaped = guarded(self._reaped)
        children_api.on_subprocess(
            edit_environ=guarded(self._with_our_variables),
            started=guarded(self._subprocess_started),
            reaped=reaped,
            communicated=guarded(self._communicated),
        )
        children_api.on_signal_sent(guarded(self._signalling))
        on_start = partial(
            children_api.on_process_start,
            name=guarded(children_api.target_of),
            started=guarded(self._process_started),
        )
        after_import("multiprocessing.process", guarded(on_start))
        for module in children_api.POLLING_MODULES:
            after_import(module, guarded(partial(children_api.on_process_reaped, reaped=reaped)))

    def begin_again(self) -> None:
        self._live: dict[int, _Child] = {}
        self._failed: dict[int, Record] = {}
        self._signals: deque[str] = deque()

    @property
    def has_one_failed(self) -> bool:
        return bool(self._failed)

    def has_signalled(self, name: str) -> bool:
        return f"signalled {name}" in self._signals

    def note_unreaped(self) -> None:
        """Note the children that have died unnoticed, while their last output is at hand."""
        deadline = time.monotonic() + _DYING_SECONDS
        for pid, child in list(self._live.items()):
            # A dying process closes its sockets some time before it has a status.
            while processes.is_gone(pid) and names.name_of_process(pid):
                if time.monotonic() > deadline:
                    break
                time.sleep(0.005)
            status = processes.unreaped_status(pid)
            if status:
                self._note_failure(pid, child, {"status": status})

    def _with_our_variables(self, args: Any, environ: Mapping[Any, Any]) -> dict[Any, Any] | None:
        """A Python that is given variables of its own is watched too. Others get no more."""
        is_text = all(isinstance(name, str) for name in environ)
        if not is_text or names.FOLDER_VARIABLE in environ:
            return None
        if not _RUNS_PYTHON.fullmatch(labels.program_of(args)):
            return None
        return {**environ, **self._variables(environ)}

    def _subprocess_started(self, started: children_api.Started) -> None:
        outputs = {}
        for descriptor in started.outputs:
            with processes.ignoring_os_errors():
                outputs[descriptor] = os.fstat(descriptor).st_ino
        label = labels.of_subprocess(started.args, is_a_shell=started.is_a_shell)
        self._started(started.pid, label, outputs, is_a_subprocess=True)

    def _process_started(self, pid: int, target: str) -> None:
        self._started(pid, labels.of_target(target), {}, is_a_subprocess=False)

    def _started(
        self, pid: int, label: str, outputs: dict[int, int], *, is_a_subprocess: bool
    ) -> None:
        name = names.name_of_process(pid, dead_or_alive=True)
        if name is None:
            return
        now = time.time()
        note = {"is": "child", "at": now, "began": now, "name": name, "label": label}
        note["is_a_subprocess"] = is_a_subprocess
        self._live[pid] = _Child(note, outputs)
        self._note(note, name)
        if len(self._live) > _MOST_LIVE:  # the job reaps them in a way of its own
            oldest = self._live.pop(next(iter(self._live)))
            self._unpin(oldest.note["name"])

    def _reaped(self, pid: int, status: int) -> None:
        if status and pid in self._live and children_api.is_reaping_in_passing():
            self._note_failure(pid, self._live[pid], {"status": status})
            return
        child = self._live.pop(pid, None)
        if child is None:
            return
        was_seen = sys.exc_info()[1] is None  # a clean-up after an error does not look
        end = {"status": status, "is_reaped": True, "was_seen": was_seen}
        if status:
            self._note_failure(pid, child, end)
            return
        self._note({**child.note, **end, "at": time.time()}, child.note["name"])
        self._unpin(child.note["name"])

    def _note_failure(self, pid: int, child: _Child, end: Record) -> None:
        unread = [_last_unread(descriptor, inode) for descriptor, inode in child.outputs.items()]
        note = {**child.note, **end, "at": time.time(), "output": _as_output(unread)}
        self._failed[pid] = note
        self._note(note, note["name"])
        if len(self._failed) > _MOST_FAILED:
            self._unpin(self._failed.pop(next(iter(self._failed)))["name"])

    def _communicated(self, pid: int, outputs: tuple[Any, Any]) -> None:
        note = self._failed.get(pid)
        if note is not None and any(outputs):
            self._note({**note, "output": _as_output(list(outputs))}, note["name"])

    def _signalling(self, is_for_a_group: bool, pid: Any = None, number: Any = None) -> None:
        if number not in _ENDING_SIGNALS or not isinstance(pid, int):
            return
        pids = [pid]
        if pid <= 0 or is_for_a_group:
            pids = processes.in_group(abs(pid) or os.getpgrp())
        for target in pids:
            name = names.name_of_process(target)
            # One that kills itself has failed, and so has one that is dying already.
            if name is None or target == os.getpid() or processes.is_gone(target):
                continue
            key = f"signalled {name}"
            if key not in self._signals:
                self._signals.append(key)
                self._note({"is": "signalled", "at": time.time(), "name": name}, key)
            if len(self._signals) > _MOST_SIGNALS:
                self._unpin(self._signals.popleft())


def _as_output(streams: list[Any]) -> str:
    """The end of each stream. The job may never have shown it, so its credentials are hidden."""
    ends = []
    for stream in streams:
        if isinstance(stream, bytes):
            ends.append(stream[-_LAST_BYTES:].decode(errors="replace"))
        elif isinstance(stream, str):
            ends.append(stream[-_LAST_BYTES:])
    text = "\n".join(dict.fromkeys(filter(None, ends)))
    if not text:
        return ""
    from pytest_cudarepro._util import privacy

    return privacy.credentials_in(os.environ).hide_known(text)


def _last_unread(descriptor: int, inode: int) -> bytes:
    """The end of a file, or of what waits in a pipe. The job can still read all of it."""
    with processes.ignoring_os_errors():
        status = os.fstat(descriptor)
        if status.st_ino != inode:
            return b""
        if stat.S_ISFIFO(status.st_mode):
            return _peek(descriptor)
        if stat.S_ISREG(status.st_mode):
            readable = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
            try:
                return os.pread(readable, _LAST_BYTES, max(status.st_size - _LAST_BYTES, 0))
            finally:
                os.close(readable)
    return b""


def _peek(pipe: int) -> bytes:
    reader, writer = os.pipe()
    try:
        size = ctypes.CDLL(None).tee(pipe, writer, ctypes.c_size_t(_PIPE_BYTES), _SPLICE_F_NONBLOCK)
        if size <= 0:
            return b""
        return os.read(reader, size)
    finally:
        os.close(reader)
        os.close(writer)
