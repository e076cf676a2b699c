"""The one way to start watching this process, for a test's rank and for a captured job.

Importing this file does not import torch, which a rank without peers may never need.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_cudarepro._inprocess import names, stack_dumps
from pytest_cudarepro._util.unpatched import os

if TYPE_CHECKING:
    from pytest_cudarepro._inprocess.watcher import Watcher


@dataclass(frozen=True, kw_only=True)
class CaptureFolder:
    """The folder of a `capture` command, in which each process makes files of its own."""

    path: Path
    with_ops: bool


@dataclass(frozen=True, kw_only=True)
class RankDescriptors:
    """The descriptors that a rank has inherited from its parent."""

    stacks: int
    """It gets the stacks of all threads at a crash, and on `names.DUMP_SIGNAL`."""
    calls: int | None = None
    """A file of `names.RING_BYTES[names.CALLS]` bytes for the ring of calls, if there are peers.

    It is truncated if recording turns off.
    """
    rank: int = 0
    size: int = 1
    """The number of the test's ranks. Only calls in a world of just those are logged."""


@cache
def prepare() -> Watcher:
    """The one watcher of this process, which does nothing until it has a listener.

    This imports torch, and starts neither CUDA nor a thread. A template calls it, so that its forks
    need not.
    """
    from pytest_cudarepro._inprocess.listeners import rank_call_log  # noqa: F401
    from pytest_cudarepro._inprocess.watcher import Watcher

    return Watcher()


def start(destination: CaptureFolder | RankDescriptors) -> None:
    """A rank may call this again, to take `faulthandler` back. Its calls are still logged once."""
    if isinstance(destination, CaptureFolder):
        from pytest_cudarepro._inprocess.captured.process import CapturedProcess

        CapturedProcess(prepare(), destination.path, with_ops=destination.with_ops).start()
        return
    stack_dumps.send_to(destination.stacks, with_crashes=True)
    if destination.calls is not None:
        _log_calls_of_rank(destination.calls, destination.rank, destination.size)


def start_if_captured() -> None:
    """What `boot/sitecustomize.py` calls, once the job has imported torch."""
    folder = os.environ.get(names.FOLDER_VARIABLE)
    if folder:
        with_ops = os.environ.get(names.OPS_VARIABLE) == "1"
        start(CaptureFolder(path=Path(folder), with_ops=with_ops))


@cache
def _log_calls_of_rank(descriptor: int, rank: int, size: int) -> None:
    os.set_inheritable(descriptor, False)
    try:
        from pytest_cudarepro._inprocess.listeners.rank_call_log import RankCallLog

        prepare().add(RankCallLog(descriptor, rank=rank, size=size))
    except Exception:  # a newer torch may lack a private name, and the stacks then tell
        os.ftruncate(descriptor, 0)
