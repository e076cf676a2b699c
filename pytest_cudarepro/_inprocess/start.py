"""Arming the recorder in a process that has just imported torch."""

from __future__ import annotations

import _thread
import linecache
import multiprocessing
import os
import platform
import re
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from pytest_cudarepro._compat import dispatch_api, nccl_version, python_api
from pytest_cudarepro._inprocess import names
from pytest_cudarepro._inprocess.collectives import Collectives
from pytest_cudarepro._inprocess.endings import Endings
from pytest_cudarepro._inprocess.journal import Journal, Record
from pytest_cudarepro._inprocess.ops import Ops
from pytest_cudarepro._util import places, privacy

_SETTINGS = ("NCCL_", "CUDA_", "CUBLAS_", "TORCH_", "PYTORCH_", "GLOO_")
_LAUNCHER = re.compile(r"torchrun|torch\.distributed\.(?:run|launch)|deepspeed|accelerate")
_LOOK_SECONDS = 0.5
_MOST_FRAMES = 12
_sleep = time.sleep


def start() -> None:
    if folder := os.environ.get(names.FOLDER_VARIABLE):
        journal = Journal(Path(folder), os.environ.get(names.OPS_VARIABLE) == "1")
        journal.guarded(_Recorder)(journal)


class _Recorder:
    """A fork, and a child of multiprocessing, gets files only if it makes a group.

    Otherwise each epoch's loader workers would add to the folder.
    """

    def __init__(self, journal: Journal) -> None:
        self._journal, self._began = journal, time.time()
        self._is_first_of_the_job = os.environ.get(names.PARENT_VARIABLE) == str(os.getppid())
        self._collectives = Collectives(journal)
        self._endings = Endings(journal, self._tidy_up)
        self._mode = Ops(journal).mode if journal.with_ops else None
        dispatch_api.on_default_group(journal.guarded(self._join_world))
        os.register_at_fork(after_in_child=journal.guarded(self._begin_again))
        # What a rank has printed is a sign of life, and must not be lost when it is killed.
        with suppress(AttributeError, ValueError, OSError):
            sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        if self._mode:
            python_api.around_each_thread(self._mode.while_in_thread)
        if not (multiprocessing.parent_process() or python_api.is_being_spawned()):
            journal.open()
            self._introduce(_number(os.environ.get("RANK")), _number(os.environ.get("WORLD_SIZE")))

    def _introduce(self, rank: int | None, size: int | None, backend: str | None = None) -> None:
        variables = sorted(item for item in os.environ.items() if item[0].startswith(_SETTINGS))
        self._journal.note(
            {
                "is": "process",
                "began": self._began,
                "rank": rank,
                "size": size,
                "backend": backend,
                "is_launcher": _is_launcher(),
                "versions": _versions(),
                "variables": {name: privacy.shown(name, value) for name, value in variables[:200]},
            }
        )
        if self._mode:
            self._mode.enter()

    def _join_world(self, rank: int, size: int, backend: str) -> None:
        is_first = self._journal.calls is None
        self._collectives.begin_world(is_first=is_first)
        self._introduce(rank, size, backend)
        if is_first:
            # Below `threading`, so that the job does not see it.
            _thread.start_new_thread(self._journal.guarded(self._watch), (threading.get_ident(),))

    def _begin_again(self) -> None:
        self._began, self._is_first_of_the_job = time.time(), False
        self._journal.leave_to_parent()
        self._endings.begin_again()
        if self._mode:
            self._mode.leave()

    def _tidy_up(self, has_ended_well: bool) -> None:
        if self._mode:
            self._mode.leave()
        is_helper = not (self._journal.calls or self._is_first_of_the_job)
        if has_ended_well and is_helper and self._journal.notes:
            self._journal.remove()

    def _watch(self, thread: int) -> None:
        """Note where the rank is while it makes no call. A signal could disturb a healthy job."""
        while self._journal.notes and not self._endings.has_ended:
            if time.time() - self._collectives.last_call_at > _LOOK_SECONDS:
                self._journal.note(_stack(thread))
            _sleep(_LOOK_SECONDS)


def _stack(thread: int) -> Record:
    top = sys._current_frames()
    innermost = top.get(thread) or top.get(threading.main_thread().ident or 0)
    walk = traceback.walk_stack(innermost) if innermost else ()
    frames = [(frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in walk]
    file, line, _ = frames[0] if frames else ("", 0, "")
    return {
        "is": "stack",
        "at": time.time(),
        "where": places.location((file, line) for file, line, _ in frames),
        "frames": [
            f"{'/'.join(file.split('/')[-2:])}:{line} in {function}"
            for file, line, function in frames[:_MOST_FRAMES]
        ],
        "is_idle": places.is_standard_library(file)
        or bool(re.search(r"\bsleep\(", linecache.getline(file, line))),
    }


def _is_launcher() -> bool:
    words = map(os.path.basename, sys.orig_argv[:4])
    return any(_LAUNCHER.fullmatch(word) for word in words)


def _versions() -> dict[str, str]:
    versions: dict[str, Any] = {"torch": str(torch.__version__), "cuda": torch.version.cuda}
    versions["nccl"] = nccl_version.loaded()
    versions |= {"python": platform.python_version(), "linux": platform.release().partition("-")[0]}
    return {name: version for name, version in versions.items() if version}


def _number(text: str | None) -> int | None:
    return int(text) if text and text.isdecimal() and len(text) < 7 else None
