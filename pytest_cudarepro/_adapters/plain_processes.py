"""Running `multiprocessing` processes in our ranks, for harnesses that only start and join some."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NamedTuple

import pytest

from pytest_cudarepro._adapters.interface import (
    HarnessCall,
    Launcher,
    Process,
    RanksFailed,
    Surroundings,
)
from pytest_cudarepro._compat import spawn_api
from pytest_cudarepro._isolation.child.ending.shutdown import status_after
from pytest_cudarepro._plan.names import MAX_RANKS
from pytest_cudarepro._util.unpatched import threading


class CannotAdopt(Exception):
    """The processes would not behave in our ranks as they do when spawned. None has started.

    Its message completes the word "because".
    """


class FailedProcess(NamedTuple):
    """The process whose failure came first, as its own parent would have found it."""

    rank: int
    pid: int
    exit_code: int
    summary: str


def obstacle_of(item: pytest.Item) -> str | None:
    """Why none of the processes that this test starts here can be adopted."""
    if threading.current_thread() is not threading.main_thread():
        return "they were started from a thread"
    if {"capfd", "capfdbinary"}.intersection(getattr(item, "fixturenames", ())):
        return "the test reads their output through capfd"
    return None


def run(
    processes: Sequence[BaseProcess],
    *,
    function: object,
    item: pytest.Item,
    launcher: Launcher,
    gpus: int,
) -> FailedProcess | None:
    """Run processes that have not been started, each in one rank, until they end or one fails.

    `function` is the user's, which they call. A failure that no process would have shown in its
    exit code, such as a hang, is raised as `RanksFailed`.
    """
    __tracebackhide__ = True
    if obstacle := obstacle_of(item):
        raise CannotAdopt(obstacle)
    if not 1 <= len(processes) <= MAX_RANKS:
        raise CannotAdopt(f"their number is not from 1 to {MAX_RANKS}")
    with tempfile.TemporaryDirectory() as name, spawn_api.Handover(_refuse_gpu_memory) as handover:
        folder = Path(name)
        for rank, process in enumerate(processes):
            (folder / f"{rank}.pickle").write_bytes(_pickled(process, handover))
        work = HarnessCall(
            function=partial(_in_a_rank, folder),
            module=_module_to_import(function, item, handover.modules),
            ranks=len(processes),
            gpus=gpus,
            timeout=None,
            surroundings=Surroundings(),
            process=Process(
                name="SpawnProcess-{}",
                is_daemon=processes[0].daemon,
                start_method="spawn",
                is_plain=True,
            ),
            may_exit_with=frozenset({0}),
        )
        try:
            launcher.launch(work)
        except RanksFailed as error:
            failed = _as_its_parent_finds_it(error, folder)
            if failed is None:
                raise
            return failed
    return None


def _pickled(process: BaseProcess, handover: spawn_api.Handover) -> bytes:
    try:
        return handover.pickled(process)
    except CannotAdopt:
        raise
    except OSError:
        raise CannotAdopt(
            "an argument holds a socket, or another descriptor that cannot be shared"
        ) from None
    except Exception:  # the real start then raises it where the test expects it
        raise CannotAdopt("their function or an argument cannot be pickled") from None


def _refuse_gpu_memory(value: object) -> None:
    """torch shares it by the number of its GPU, and a lease may give the ranks other numbers."""
    torch = sys.modules.get("torch")
    if torch is None:
        return
    is_on_a_gpu = isinstance(value, torch.Tensor) and value.is_cuda
    if is_on_a_gpu or isinstance(value, torch.cuda.Event):
        raise CannotAdopt("an argument is on a GPU")


def _module_to_import(function: object, item: pytest.Item, pickled_modules: set[str]) -> str:
    """The module to import once for many ranks. A spawned process imports only what it is sent."""
    test_module = getattr(item, "module", None)
    if test_module is not None and test_module.__name__ in pickled_modules:
        return str(test_module.__name__)
    while isinstance(function, partial):
        function = function.func
    return getattr(function, "__module__", None) or "builtins"


def _as_its_parent_finds_it(error: RanksFailed, folder: Path) -> FailedProcess | None:
    if error.first is None:
        return None
    rank, pid, exit_code = error.first
    if exit_code is None:
        noted = folder / f"{rank}.code"
        if not noted.exists():  # the error is of the imports, or of one of the plugin's checks
            return None
        exit_code = int(noted.read_text())
    return FailedProcess(rank=rank, pid=pid, exit_code=exit_code, summary=str(error))


def _in_a_rank(folder: Path, rank: int, *_: object) -> None:
    """Run one process. If it fails, note the code that it would have exited with."""
    __tracebackhide__ = True
    try:
        spawn_api.take_over((folder / f"{rank}.pickle").read_bytes()).run()
    except BaseException as error:
        exit_code = 1
        if isinstance(error, SystemExit):
            exit_code = status_after(error)
        if exit_code != 0:
            (folder / f"{rank}.code").write_text(str(exit_code))
            raise
