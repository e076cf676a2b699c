"""Recording one process of a captured job, from its import of torch to its end."""

from __future__ import annotations

import multiprocessing
import platform
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch

from pytest_cudarepro._compat import nccl_version, python_api
from pytest_cudarepro._facts.settings import settings_in
from pytest_cudarepro._facts.stacks import Stacks, Thread, frames_from
from pytest_cudarepro._inprocess import names
from pytest_cudarepro._inprocess.captured.endings import Endings
from pytest_cudarepro._inprocess.captured.journal import Journal
from pytest_cudarepro._inprocess.listeners.base import Listener, World
from pytest_cudarepro._inprocess.listeners.call_log import CallLog
from pytest_cudarepro._inprocess.listeners.op_log import OpLog
from pytest_cudarepro._inprocess.ring import Record
from pytest_cudarepro._inprocess.watcher import Watcher
from pytest_cudarepro._util import privacy
from pytest_cudarepro._util.unpatched import os, thread, threading, time

_LAUNCHER = re.compile(r"torchrun|torch\.distributed\.(?:run|launch)|deepspeed|accelerate")
_LOOK_SECONDS = 0.5
_MOST_FRAMES = 12
_MOST_VARIABLES = 200
_LONGEST_NUMBER = 6


class CapturedProcess(Listener):
    """The listener that keeps a process's journal, and adds the logs of its calls and ops.

    It opens the journal when it starts. In a fork, and in a child of multiprocessing, it waits for
    a default group first, or else each epoch's loader workers would add to the folder. The first
    default group makes the process a rank. From then on its calls are logged, and a thread notes
    where it is while it makes none. A process that ends well, and is neither a rank nor the job's
    first, was only a helper, and removes its files. Where only its exit code can show that, the
    supervisor removes them.

    A fault of its own ends all recording in this process and its forks.
    """

    follows_forks = True

    def __init__(self, watcher: Watcher, folder: Path, *, with_ops: bool) -> None:
        self._watcher = watcher
        self._folder = folder
        self._with_ops = with_ops
        self._began = time.time()
        self._is_first_of_the_job = os.environ.get(names.PARENT_VARIABLE) == str(os.getppid())
        self._journal = Journal(folder)
        self._call_log: CallLog | None = None
        self._op_log: OpLog | None = None
        self._is_off = False
        self._endings = Endings(self._guarded, self._end)

    def start(self) -> None:
        # What a rank has printed is a sign of life, and must not be lost when it is killed.
        with suppress(AttributeError, ValueError, OSError):
            sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        self._watcher.add(self)
        is_a_worker = multiprocessing.parent_process() or python_api.is_being_spawned()
        if not (is_a_worker or self._journal.is_open):
            rank, size = _number_in("RANK"), _number_in("WORLD_SIZE")
            self._watcher.run_for(self, self._introduce, rank, size, None)

    def new_world(self, world: World) -> None:
        if self._call_log is None:
            self._become_a_rank()
        self._introduce(world.rank, world.size, world.backend)

    def after_fork(self) -> None:
        self._began = time.time()
        self._is_first_of_the_job = False
        self._call_log = None
        self._op_log = None
        self._journal.leave_to_parent()
        self._journal = Journal(self._folder)
        self._endings.begin_again()

    def after_fault(self, error: Exception) -> None:
        self._is_off = True
        for log in (self._call_log, self._op_log):
            if log is not None:
                self._watcher.remove(log)
        self._journal.give_up_calls(error)

    def _guarded(self, function: Callable[..., object]) -> Callable[..., object]:
        return partial(self._watcher.run_for, self, function)

    def _open_journal(self) -> None:
        if self._journal.is_open:
            return
        self._journal.open()
        if self._with_ops:
            descriptor = self._journal.create_ring(names.OPS)
            self._op_log = OpLog(descriptor, on_fault=self._journal.give_up_ops)
            self._watcher.add(self._op_log)

    def _become_a_rank(self) -> None:
        self._open_journal()
        descriptor = self._journal.create_ring(names.CALLS)
        self._call_log = CallLog(descriptor, on_fault=self._journal.give_up_calls)
        self._watcher.add(self._call_log)
        # Below `threading`, so that the job does not see it.
        sample = self._guarded(self._sample_stacks)
        thread.start_new_thread(sample, (self._call_log, thread.get_ident()))

    def _introduce(self, rank: int | None, size: int | None, backend: str | None) -> None:
        self._open_journal()
        settings = list(settings_in(os.environ).items())[:_MOST_VARIABLES]
        self._journal.note(
            {
                "is": "process",
                "began": self._began,
                "rank": rank,
                "size": size,
                "backend": backend,
                "is_launcher": _is_launcher(),
                "versions": _versions(),
                "variables": {name: privacy.shown(name, value) for name, value in settings},
            }
        )

    def _sample_stacks(self, call_log: CallLog, thread_id: int) -> None:
        """Note where the rank is while it makes no call. A signal could disturb a healthy job."""
        time.sleep(_LOOK_SECONDS)
        while not (self._is_off or self._endings.has_ended):
            if time.time() - call_log.last_call_at > _LOOK_SECONDS:
                self._journal.note(_stack_note(thread_id))
            time.sleep(_LOOK_SECONDS)

    def _end(self, ending: Record, has_ended_well: bool) -> None:
        self._journal.note(ending)
        if self._op_log is not None:
            self._watcher.remove(self._op_log)
        is_a_helper = self._call_log is None and not self._is_first_of_the_job
        if has_ended_well and is_a_helper and self._journal.is_open:
            self._journal.remove()


def _frames_of(thread_id: int) -> Thread:
    """The stack of that thread, or of the main thread once that one has ended.

    A live frame keeps the job's tensors and groups alive, so none is held while files are read.
    """
    main_id = threading.main_thread().ident or 0
    innermost = sys._current_frames()
    return frames_from(innermost.get(thread_id) or innermost.get(main_id))


def _stack_note(thread_id: int) -> Record:
    stacks = Stacks.of_threads([_frames_of(thread_id)])
    lines = []
    for frame in stacks.threads[0][:_MOST_FRAMES]:
        folder_and_file = "/".join(frame.file.split("/")[-2:])
        lines.append(f"{folder_and_file}:{frame.line} in {frame.function}")
    return {
        "is": "stack",
        "at": time.time(),
        "where": stacks.where,
        "frames": lines,
        "is_idle": stacks.is_idle,
        "may_wait": stacks.may_wait,
        "collective": stacks.collective,
    }


def _is_launcher() -> bool:
    return any(_LAUNCHER.fullmatch(os.path.basename(word)) for word in sys.orig_argv[:4])


def _versions() -> dict[str, str]:
    versions = {
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "nccl": nccl_version.loaded(),
        "python": platform.python_version(),
        "linux": platform.release().partition("-")[0],
    }
    return {name: version for name, version in versions.items() if version}


def _number_in(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    if text.isdecimal() and len(text) <= _LONGEST_NUMBER:
        return int(text)
    return None
