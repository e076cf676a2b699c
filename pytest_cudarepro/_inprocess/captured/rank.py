"""What a watched process records once it has imported torch: its world, its calls and its ops."""

from __future__ import annotations

import platform
import re
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

import torch

from pytest_cudarepro._compat import nccl_version
from pytest_cudarepro._facts.settings import settings_in
from pytest_cudarepro._inprocess import names
from pytest_cudarepro._inprocess.captured import descriptions  # noqa: F401 (so it need not be late)
from pytest_cudarepro._inprocess.listeners.base import Listener, SharedGroup, World
from pytest_cudarepro._inprocess.listeners.call_log import CallLog
from pytest_cudarepro._inprocess.listeners.op_log import OpLog
from pytest_cudarepro._inprocess.watcher import Watcher
from pytest_cudarepro._util import privacy
from pytest_cudarepro._util.unpatched import os

if TYPE_CHECKING:
    from pytest_cudarepro._inprocess.captured.process import CapturedProcess

_LAUNCHER = re.compile(r"torchrun|torch\.distributed\.(?:run|launch)|deepspeed|accelerate")
_MOST_VARIABLES = 200
_LONGEST_NUMBER = 6


class CapturedRank(Listener):
    """The listener that adds the logs of a process's calls and ops to its journal.

    Its first group makes the process a rank. From then on its calls are logged, and a thread notes
    where it is while it makes none. Ops are logged from the start, but in a worker only once it is
    a rank, or else each epoch's loader workers would add to the folder. In a test's own process
    this waits for a fork, as that process has a call log already.
    """

    follows_forks = True

    def __init__(self, watcher: Watcher, process: CapturedProcess, *, with_ops: bool) -> None:
        self._watcher = watcher
        self._process = process
        self._with_ops = with_ops
        self._call_log: CallLog | None = None
        self._op_log: OpLog | None = None

    def start(self) -> None:
        process = self._process
        process.at_the_end = self._stop_logging_ops
        self._watcher.add(self)
        if process.is_a_worker or self._call_log:
            return
        port = os.environ.get("MASTER_PORT", "")[:_LONGEST_NUMBER]
        process.introduce(rank=_number_in("RANK"), size=_number_in("WORLD_SIZE"), port=port)
        if not process.is_a_test:
            self._begin()

    def new_world(self, world: World) -> None:
        if self._become_a_rank():
            self._process.introduce(rank=world.rank, size=world.size, backend=world.backend)

    def new_shared_group(self, group: SharedGroup) -> None:
        was_a_rank = self._call_log is not None
        if self._become_a_rank() and self._call_log and not was_a_rank:
            self._watcher.run_for(self._call_log, self._call_log.new_shared_group, group)

    def after_fork(self) -> None:
        self._call_log = None
        self._op_log = None

    def after_fault(self, error: Exception) -> None:
        for log in (self._call_log, self._op_log):
            if log is not None:
                self._watcher.remove(log)
        self._process.turn_off(error)

    def _begin(self) -> None:
        # What a rank has printed must not be lost when it is killed.
        with suppress(AttributeError, ValueError, OSError):
            sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        settings = list(settings_in(os.environ).items())[:_MOST_VARIABLES]
        self._process.introduce(
            is_launcher=_is_launcher(),
            versions=_versions(),
            variables={name: privacy.shown(name, value) for name, value in settings},
        )
        journal = self._process.journal
        if self._with_ops and self._op_log is None:
            self._op_log = OpLog(journal.create_ring(names.OPS), on_fault=journal.give_up_ops)
            self._watcher.add(self._op_log)

    def _become_a_rank(self) -> bool:
        process = self._process
        if process.is_a_test or process.is_off or not process.is_still_wanted():
            return False
        self._begin()
        if self._call_log is None:
            journal = process.journal
            call_log = CallLog(journal.create_ring(names.CALLS), on_fault=journal.give_up_calls)
            self._call_log = call_log
            self._watcher.add(call_log)
            process.last_call_at = lambda: call_log.last_call_at
            process.sample_stacks()
        return True

    def _stop_logging_ops(self) -> None:
        if self._op_log is not None:
            self._watcher.remove(self._op_log)


class Unrecorded(Listener):
    """The listener of a process that cannot see the folder. Only a rank is worth a warning."""

    def new_world(self, world: World) -> None:
        names.warn(
            f"rank {world.rank} is not recorded, as its machine cannot see"
            f" {os.environ.get(names.FOLDER_VARIABLE)}; choose a folder that all nodes share"
        )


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
