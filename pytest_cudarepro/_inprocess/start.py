"""The one way to start watching this process, for a test's rank and for a captured job.

Importing this file does not import torch, which a process may never need.
"""

from __future__ import annotations

from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_cudarepro._inprocess import names, stack_dumps
from pytest_cudarepro._inprocess.captured.process import CapturedProcess, is_worth_watching
from pytest_cudarepro._inprocess.imports import after_import
from pytest_cudarepro._util.unpatched import os

if TYPE_CHECKING:
    from pytest_cudarepro._inprocess.watcher import Watcher


@cache
def prepare() -> Watcher:
    """The one watcher of this process, which does nothing until it has a listener.

    This imports torch, and starts neither CUDA nor a thread. A template calls it, so that its forks
    need not.
    """
    from pytest_cudarepro._inprocess.captured import rank  # noqa: F401
    from pytest_cudarepro._inprocess.watcher import Watcher

    return Watcher()


@cache
def start_if_captured() -> CapturedProcess | None:
    """What `boot/sitecustomize.py` calls as Python starts. A later call gives the same answer."""
    if not is_worth_watching():
        return None
    folder = Path(os.environ[names.FOLDER_VARIABLE])
    if names.is_open(folder):
        with_ops = os.environ.get(names.OPS_VARIABLE) == "1"
        process = CapturedProcess(folder, prepare, with_ops=with_ops)
        process.start()
        return process
    if not os.path.isdir(folder):
        after_import("torch", lambda _: _warn_once_it_is_a_rank())
    return None


def note_failed_test(error: BaseException) -> None:
    """If this process is a pytest that is being watched."""
    has_started = start_if_captured.cache_info().currsize > 0
    if has_started and (process := start_if_captured()):
        process.note_failed_test(error)


def take_stacks_of_rank(descriptor: int) -> None:
    """`descriptor` gets the stacks of all threads at a crash, and on `names.DUMP_SIGNAL`."""
    from pytest_cudarepro._inprocess import native_stack

    stack_dumps.send_to(descriptor, with_crashes=True)
    native_stack.write_to(descriptor)


def log_calls_of_rank(descriptor: int) -> None:
    """`descriptor` is a file of `names.RING_BYTES[names.CALLS]` bytes, for the ring of calls.

    It is emptied if recording turns off, so that the parent takes no old call for the last.
    """

    def turn_off(_: Exception) -> None:
        os.ftruncate(descriptor, 0)

    def log_calls(_: object) -> None:
        try:
            from pytest_cudarepro._inprocess.listeners.call_log import CallLog

            prepare().add(CallLog(descriptor, on_fault=turn_off))
        except Exception as error:
            turn_off(error)  # a newer torch may lack a private name, and the stacks then tell

    os.set_inheritable(descriptor, False)
    after_import("torch", log_calls)


def watch_rank(folder: Path, calls: int, rank: int) -> CapturedProcess:
    """Log this rank's calls, and have every process that it starts recorded in `folder`."""
    log_calls_of_rank(calls)
    os.environ.update(names.variables_to_watch(folder, os.environ))
    process = CapturedProcess(folder, prepare, with_ops=False)
    process.start_as_a_test(rank)
    return process


def _warn_once_it_is_a_rank() -> None:
    with suppress(Exception):
        from pytest_cudarepro._inprocess.captured.rank import Unrecorded

        prepare().add(Unrecorded())
