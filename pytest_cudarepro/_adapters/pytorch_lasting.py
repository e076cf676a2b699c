"""PyTorch's `MultiProcContinuousTest`, whose processes last for a whole class."""

from __future__ import annotations

import sys
import unittest
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

import pytest

from pytest_cudarepro._adapters.interface import (
    HarnessCall,
    Launcher,
    Process,
    Surroundings,
)
from pytest_cudarepro._adapters.pytorch_common import (
    Harness,
    as_in_its_own_process,
    calling_the_body,
    launch,
)


class _ProcessesForEachClass(Harness):
    """The adapter. The harness spawns workers once for a class, and sends them tests by queues.

    One `_Queue` takes the place of all those. It outlasts the test that made it, so it asks the
    adapter for the launcher of the current one.
    """

    name = "MultiProcContinuousTest"

    def __init__(self) -> None:
        self.methods = {
            "_spawn_processes": "world_size",
            "_init_pg": "rank world_size rdvz_file",
            "_worker_loop": "rank world_size rdvz_file task_queue completion_queue",
            "_run_test_given_id": "test_id",
            "_worker_run_main_wait": "self fn",
        }
        self.replaced = "_spawn_processes", "_worker_loop", "_worker_run_main_wait"
        self._launcher: Launcher

    @contextmanager
    def adopting(self, item: Any, launcher: Launcher) -> Iterator[None]:
        base = self.base_of(item.cls)
        self._launcher = launcher

        def spawn(cls: Any, world_size: int) -> None:
            queue = _Queue(cls, base, int(world_size), lambda: self._launcher)
            cls.processes = cls.task_queues = cls.completion_queues = [queue]
            cls.rdvz_file = ""

        # Or a subclass would inherit the queue of its base, and so run the base's methods.
        if getattr(item.cls, "_processes_spawned", False) and "task_queues" not in vars(item.cls):
            item.cls._processes_spawned = False
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(base, "_spawn_processes", classmethod(spawn))
            yield


class _Queue:
    """The parent's stand-in for the processes of a class, and for their queues both ways.

    The harness calls `put` with a test's id, and then `get`, which runs that test in our ranks.
    """

    def __init__(self, cls: type, base: type, ranks: int, launcher: Callable[[], Launcher]) -> None:
        self._cls = cls
        self._module = sys.modules[base.__module__]
        self._launcher = launcher
        self._ranks = ranks
        self._surroundings = Surroundings()
        self._test_id = ""

    def put(self, test_id: str) -> None:
        self._test_id = test_id

    def get(self, timeout: float | None = None) -> str:
        """Run the test, and raise its failure.

        If the failure were returned, the harness would set its `poison_pill` and skip the rest of
        the class.
        """
        __tracebackhide__ = True
        work = HarnessCall(
            function=partial(_in_a_lasting_rank, self._cls, self._test_id),
            module=self._cls.__module__,
            ranks=self._ranks,
            gpus=self._ranks,
            timeout=self._module.get_timeout(self._test_id),
            surroundings=self._surroundings,
            process=Process(name="process {}", is_daemon=True, start_method="spawn"),
            series=self._cls,
        )
        ended = launch(self._launcher(), work)
        if ended.skip is not None:
            raise unittest.SkipTest(ended.skip)
        return self._test_id

    def join(self) -> None:
        pass


class _TestIsOver(BaseException):
    """The way out of the worker's loop, which is entered again for the next test."""


class _OneTest:
    """A rank's stand-in for both queues of a worker. It gives one test, and keeps the result."""

    def __init__(self, test_id: str) -> None:
        self._test_id = test_id
        self.results: list[object] = []

    def get(self) -> str:
        if self.results:
            raise _TestIsOver
        return self._test_id

    def put(self, result: object) -> None:
        self.results.append(result)


def _in_a_lasting_rank(
    cls: Any, test_id: str, ranks: int, rank: int, file: Path, _: int
) -> str | None:
    __tracebackhide__ = True

    def world_size() -> int:
        if _group_ending(cls):  # an earlier test has checked it, and made the group
            return ranks
        return int(cls._get_world_size("cuda"))

    base = _ProcessesForEachClass().base_of(cls)
    run = partial(_through_the_worker_loop, cls, test_id, ranks=ranks, rank=rank, file=file)
    checked = partial(calling_the_body, run, base, "_worker_run_main_wait")
    return as_in_its_own_process(checked, ranks, world_size)


def _through_the_worker_loop(
    cls: Any, test_id: str, *, ranks: int, rank: int, file: Path
) -> str | None:
    """Run one test in the harness's own loop, which decides what is a skip and what a failure."""
    __tracebackhide__ = True
    has_group = _group_ending(cls) is not None
    queues = _OneTest(test_id)
    with pytest.MonkeyPatch.context() as patch, suppress(_TestIsOver):
        if has_group:
            patch.setattr(cls, "_init_pg", lambda *_: None)
        cls._worker_loop(rank, ranks, str(file), queues, queues)
    if not has_group and sys.modules["torch.distributed"].is_initialized():
        # What the loop does at its end, unless a test has failed.
        destroy = sys.modules["torch.distributed"].destroy_process_group
        cls._cudarepro_ending = Finalize(None, destroy, exitpriority=0)
    [result] = queues.results
    if isinstance(result, unittest.SkipTest):
        return str(result)
    if isinstance(result, BaseException):
        if ending := _group_ending(cls):
            ending.cancel()
        raise result.__cause__ or result
    return None


def _group_ending(cls: type) -> Finalize | None:
    """What will destroy the class's group at exit, once a test in this rank has made one."""
    return vars(cls).get("_cudarepro_ending")


ADAPTERS = (_ProcessesForEachClass(),)
